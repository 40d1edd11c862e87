import csv
import json
import shlex
import sys
from pathlib import Path

import manual
import networks
import pytest
import tiny
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import run_on_two_ranks
from runs import FLAGS, get_next_command, read_logged_metrics, read_run_predictions

from inrole import Chatbot, configs
from inrole.cli import main
from inrole.datamodules import HistoryDataModule, PersonaDataModule
from inrole.evaluation.comparison import compare
from inrole.lightning_modules import ResponseGenerator
from inrole.models import EncoderSettings, Past, baselines, initialize_from_data

RECIPES = [name for name, path in configs.list_configs().items() if path.read_text().startswith("# Baseline")]
TINY_NETWORK_FLAGS = [
    "--model.network.width",
    "16",
    "--model.network.vocabulary",
    "320",
    "--decoding.max_new_tokens",
    "3",
]


@pytest.fixture
def log():
    return tiny.write_messages(Path("log.jsonl"), tiny.generate_messages(chats=16, people=8))


def test_each_baseline_has_a_recipe():
    network_names = [configs.find_config(name).read_text().partition("network: ")[2].split()[0] for name in RECIPES]
    assert sorted(network_names) == sorted(networks.NAMES)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_trains_and_chat_matches_evaluation(log, capsys, recipe):
    main(["fit", "--config", recipe, "--data.source", log, *TINY_NETWORK_FLAGS, *FLAGS])
    test = get_next_command(capsys)
    main(test)
    bot = Chatbot.load(test[-1])
    scores = read_logged_metrics(1)
    assert {f"train/{name}" for name in bot.model.penalties} <= read_logged_metrics(0).keys() and len(
        bot.model.tokenizer
    ) > 257
    assert ("wrong_speaker_perplexity" in " ".join(scores)) == (recipe not in ("seq2seq", "mmi-antilm", "mmi-bidi"))
    table = compare(["runs/version_1"]).table()
    latent = recipe in ("persona-wae", "per-cvae", "vhred-p")
    assert (
        latent == ("≤" in table.rows[1][1]) == ("upper bounds" in str(table)) == ("bounds" in capsys.readouterr().out)
    )
    if not latent:  # a latent code is seeded by the example's index
        batch = next(iter(HistoryDataModule(log).loader("test", bot.model)))
        example = batch.examples[-1]
        past = batch.pasts[-1] if bot.model.uses_past else None
        [row] = (row for row in read_run_predictions(1) if row["message"] == example.message)
        assert bot.reply([example.query], history=past, max_new_tokens=3) == row["prediction"]
        expected = float(batch.sum_per_reply(bot.model.log_probs(batch))[-1])
        assert bot.log_prob(example.reference, [example.query], history=past) == pytest.approx(expected, abs=1e-3)


def test_baseline_supports_personas_and_order_audit(capsys):
    data = tiny.generate_dialogues(24, sentences=(2, 3))
    for dialogue in data:
        dialogue.candidates = [["no no", dialogue.turns[1]]]
    Path("data.jsonl").write_text("".join(json.dumps(tiny.to_record(d)) + "\n" for d in data))
    flags = ["--config", "persona", "--data.source", "data.jsonl", "--model.backbone", "null", *FLAGS]
    main(
        [
            "fit",
            *flags,
            "--model.network",
            "DHAP",
            *TINY_NETWORK_FLAGS,
            "--model.persona_order",
            "given",
            "--model.losses.kl",
            "ConsistencyKL",
        ]
    )
    main([*get_next_command(capsys), "--config", "audit"])
    assert (
        read_logged_metrics(0)["train/kl"] > 0
        and read_logged_metrics(1)["audit/token_kl"] > 0
        and "test/hits_at_1" in read_logged_metrics(1)
    )
    with pytest.raises(ValueError, match="needs a message log"):
        tiny.create_trainer().fit(ResponseGenerator(network=baselines.SpeakerModel()), PersonaDataModule(data))


def test_resume_restores_vocabulary_and_annealing(log):
    def create_module(seed):
        torch.manual_seed(seed)
        return ResponseGenerator(network=baselines.PerCVAE(**networks.SIZE, anneal=1.0), lr=1e-2)

    callbacks = [ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)]
    data = HistoryDataModule(log, batch_replies=16)
    uninterrupted = create_module(0)
    resumed = create_module(1)
    tiny.create_trainer(max_steps=4, callbacks=callbacks, enable_checkpointing=True).fit(uninterrupted, data)
    tiny.create_trainer(max_steps=4).fit(resumed, data, ckpt_path="saved/step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())
    tested = [
        tiny.create_trainer().test(*args, verbose=False)
        for args in ((uninterrupted, data), (create_module(2), data, "saved/step=4.ckpt"))
    ]
    assert tested[0] == tested[1]


def test_saved_network_takes_new_decoding_weight_and_keeps_vocabulary(log):
    trainer = tiny.create_trainer(max_steps=1)
    trainer.fit(ResponseGenerator(network=baselines.AntiLM(**networks.SIZE), context_turns=2), HistoryDataModule(log))
    trainer.save_checkpoint("a.ckpt")
    tuned = ResponseGenerator("a.ckpt", network=baselines.AntiLM(**networks.SIZE, weight=0.9))
    torch.testing.assert_close(tuned.state_dict(), trainer.lightning_module.state_dict())
    tiny.create_trainer(max_steps=1).fit(tuned, PersonaDataModule(tiny.generate_dialogues(30)))
    assert tuned.model.tokenizer.get_vocab() == Chatbot.load("a.ckpt").model.tokenizer.get_vocab()
    assert (tuned.model.network.weight, tuned.model.layout.context_turns) == (0.9, 2)
    with pytest.raises(ValueError, match="do not fit"):
        ResponseGenerator("a.ckpt", network=baselines.AntiLM())


def test_vocabulary_excludes_held_out_text():
    log = tiny.generate_messages(chats=1, length=(200, 200))
    for message in log[-15:]:
        message["text"] = "zzzz zzzz zzzz"
    module = ResponseGenerator(network=baselines.Seq2Seq())
    initialize_from_data(module, HistoryDataModule(log))
    tokens = module.model.tokenizer.get_vocab()
    assert "cat" in str(tokens) and "zz" not in tokens


def test_unsupported_network_settings_are_rejected(backbone, log):
    for settings, message in (({"retrieve": 2}, "retrieve is a setting"), ({"backbone": backbone()}, "from scratch")):
        with pytest.raises(ValueError, match=message):
            ResponseGenerator(network=baselines.DHAP(), **settings)
    module = ResponseGenerator(network=baselines.Seq2Seq())
    with pytest.raises(ValueError, match="initialize_from_data"):
        tiny.create_trainer().fit(module, HistoryDataModule(log).loader("train", module.model))


def test_two_ranks_match_gradient_accumulation(log):
    flags = [
        "fit",
        "--config",
        "speaker",
        "--data.source",
        log,
        *TINY_NETWORK_FLAGS,
        *FLAGS,
        "--data.batch_replies",
        "40",
    ]
    main([*flags, "--trainer.accumulate_grad_batches", "2"])
    run_on_two_ranks(*flags, "--config", "ddp", "--trainer.devices", "2")
    one, two = (Chatbot.load(f"runs/version_{run}/checkpoints/best.ckpt").model.state_dict() for run in (0, 1))
    torch.testing.assert_close(two, one, atol=1e-3, rtol=0)


def test_extending_guide_examples_run(log, capsys, monkeypatch):
    Path("mine.py").write_text("\n".join(manual.find_code_blocks("docs/extending.md", "python")))
    Path("mine.yaml").write_text(*manual.find_code_blocks("docs/extending.md", "yaml"))
    with Path("messages.csv").open("w") as file:
        writer = csv.DictWriter(file, tiny.generate_messages()[0])
        writer.writeheader()
        writer.writerows(tiny.generate_messages())
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    main([*shlex.split(*manual.find_code_blocks("docs/extending.md", "sh"))[1:], *FLAGS])
    test = get_next_command(capsys)
    main(test)
    assert {"train/entropy", "val/asks"} <= read_logged_metrics(0).keys()
    asks = compare(["runs/version_1"], ["asks"]).estimates
    rows = read_run_predictions(1)
    assert asks["floor: echo the query"]["asks"].value == pytest.approx(
        sum(r["query"][-1] == "?" for r in rows) / len(rows)
    )
    bot = Chatbot.load(test[-1])
    assert bot.log_prob("yes", ["what ?"], history=["no"]) != bot.log_prob("yes", ["what ?"], history=Past(["tea"]))


def test_new_transformer_initializes_bias_from_token_frequencies(log):
    size = {"layers": 1, "width": 8, "heads": 2, "vocabulary": 320}
    data = HistoryDataModule(log)
    module = ResponseGenerator(from_scratch=size, encoder=EncoderSettings(from_scratch=size), lr=0.0)
    tiny.create_trainer(max_steps=1).fit(module, data)
    counts = (
        torch.cat([batch.labels.targets for batch in data.loader("train", module.model)]).bincount(minlength=320) + 1
    )
    torch.testing.assert_close(module.model.network.final_logits_bias[0].exp(), counts / counts.sum())
    Chatbot(module.model).save("saved")
    log_prob_args = ("the cat", ["what ?"], None, ["i like tea"])
    assert Chatbot.load("saved").log_prob(*log_prob_args) == pytest.approx(
        Chatbot(module.model).log_prob(*log_prob_args)
    )


def test_bias_with_given_tokenizer_is_initialized_only_from_a_datamodule(log, backbone):
    size = {"layers": 1, "width": 8, "heads": 2}
    data = HistoryDataModule(log)
    module = ResponseGenerator(backbone("bart"), from_scratch=size, lr=0.0)
    loader = data.loader("train", module.model)
    bias = module.model.network.final_logits_bias[0]
    tiny.create_trainer(max_steps=1).fit(module, loader)
    assert not bias.any()
    tiny.create_trainer(max_steps=1).fit(module, data)
    counts = torch.cat([batch.labels.targets for batch in loader]).bincount(minlength=len(bias)) + 1
    torch.testing.assert_close(bias.exp(), counts / counts.sum())

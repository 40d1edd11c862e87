from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from ranks import run_on_two_ranks
from runs import FLAGS, get_next_command, read_logged_metrics, read_run_predictions

from inrole import Chatbot, configs
from inrole.cli import main
from inrole.lightning_modules import ProfilePretrainer

TASKS = {"response", "sequence", "user"}
DDP_FLAGS = ["--trainer.devices", "2", "--trainer.strategy", "ddp"]
SHORT_EPOCH_FLAGS = ["--data.epoch_batches", "6"]
TINY_MODEL_FLAGS = ["--model.from_scratch", "{layers: 1, width: 16, heads: 2}"]


@pytest.fixture
def source(tmp_path):
    return [
        "--data.source",
        tiny.write_messages(tmp_path / "log.jsonl", tiny.generate_messages(chats=24, people=8)),
        *FLAGS,
    ]


@pytest.fixture
def encoder(bert):
    return ["--model.encoder.backbone", bert, "--model.encoder.max_tokens", "16"]


def get_checkpoint_path(version, name="last"):
    return f"runs/version_{version}/checkpoints/{name}.ckpt"


@pytest.mark.parametrize("recipe", ["history", "mcp", "mcp-zh"])
def test_both_stages_run_from_printed_commands(source, encoder, bert, backbone, capsys, recipe):
    is_paper_recipe = recipe != "history"
    flags = [*SHORT_EPOCH_FLAGS, *source, "--data.test_fraction", "0.2"]
    if is_paper_recipe:
        flags += encoder
    main(["fit", "--config", f"{recipe}-pretrain", *flags])
    tasks = TASKS if is_paper_recipe else ["sample"]
    assert {"val/recall_at_1", *(f"train/{task}_accuracy" for task in tasks)} <= read_logged_metrics(0).keys()
    stage_2_command = get_next_command(capsys)
    assert stage_2_command[2] == recipe
    model = ["--model.backbone", bert, *TINY_MODEL_FLAGS] if is_paper_recipe else ["--model.backbone", backbone()]
    main([*stage_2_command, *FLAGS, *model, "--decoding.max_new_tokens", "3"])
    test = get_next_command(capsys)
    Path(get_checkpoint_path(0)).unlink()
    main(test)
    assert read_logged_metrics(2)["test/perplexity"] > 1 and any(
        row["history"] and row["author"] for row in read_run_predictions(2)
    )
    assert any(row["retrieved"] for row in read_run_predictions(2)) != is_paper_recipe
    main([*test, "--data.history_from", "other_user"])
    assert [row["history"] for row in read_run_predictions(3)] != [row["history"] for row in read_run_predictions(2)]
    assert isinstance(Chatbot.load(test[-1]).reply(["what ?"], history=["a stranger"], max_new_tokens=3), str)


@pytest.mark.parametrize("overlay", [name for name in configs.list_configs() if name.startswith("no-")])
def test_each_ablation_removes_one_component(source, encoder, bert, overlay):
    if overlay == "no-pretraining":
        flags = [*source, *encoder, "--model.backbone", bert, *TINY_MODEL_FLAGS, "--decoding.max_new_tokens", "2"]
        main(["fit", "--config", "mcp", "--config", overlay, *flags])
        assert Chatbot.load(get_checkpoint_path(0, "best")).model.speaker.encoder.settings.history_layers == 6
        return
    main(["fit", "--config", "mcp-pretrain", "--config", overlay, *source, *encoder])
    module = ProfilePretrainer.load_from_checkpoint(get_checkpoint_path(0))
    absent = {f"no-{task}-pairs" for task in TASKS - {*module.losses}}
    absent |= set() if module.encoder.utterances.contextual else {"no-utterance-encoder"}
    absent |= set() if module.encoder.history.layers else {"no-history-encoder"}
    assert absent == {overlay} and module.encoder.habits is None


def test_predicted_vectors_match_python_api(source):
    flags = ["--config", "history-pretrain", *SHORT_EPOCH_FLAGS, *source]
    main(["fit", *flags])
    module = ProfilePretrainer.load_from_checkpoint(get_checkpoint_path(0))
    assert module.hparams["lr"] == ProfilePretrainer().hparams["lr"]  # not the default of the CLI's default class
    restored = ["--config", "runs/version_0/config.yaml", "--ckpt_path", get_checkpoint_path(0)]
    main(["predict", *restored, "--data.predict", "utterances"])
    replies = pq.read_table("runs/version_1/vectors").sort_by("turn").to_pydict()
    torch.testing.assert_close(torch.tensor(replies["vector"]), module.encoder.utterance_vectors(replies["text"]))
    run_on_two_ranks("predict", *restored, *DDP_FLAGS, "--data.batch_users", "3")
    profiles = pq.read_table("runs/version_2/vectors").to_pydict()
    assert sorted(profiles["author"]) == sorted({*replies["author"]})
    for author, vector in zip(profiles["author"], profiles["vector"], strict=True):
        history = [
            text
            for text, reply_author in zip(replies["text"], replies["author"], strict=True)
            if reply_author == author
        ]
        if len(history) <= 20:
            torch.testing.assert_close(torch.tensor([vector]), module.encoder.profile_vectors([history]))


def test_import_writes_messages_unaltered(capsys):
    Path("chat.csv").write_text("Wer;Wann;Was\nAna;3/4/2024 10:00; Hi 😀\nBo;3/4/2024 10:01;=1+1\n", "utf-8")
    command = ["import", "chat.csv", "--out", "out", "--columns", "author=Wer", "time=Wann", "text=Was"]
    with pytest.raises(SystemExit):
        main(command)
    assert "day or its month first" in capsys.readouterr().err and not Path("out").exists()
    main([*command, "--day-first"])
    table = pq.read_table("out/messages.parquet")
    assert table.column_names == ["id", "conversation", "author", "time", "text", "reply_to"]
    assert table["text"].to_pylist() == [" Hi 😀", "=1+1"] and table["time"][0].as_py().month == 4
    assert get_next_command(capsys) == ["fit", "--config", "history-pretrain", "--data.source", "out/messages.parquet"]

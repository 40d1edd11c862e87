"""No score on training examples is reported as held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from runs import FLAGS, read_record, read_run_predictions

from inrole import Chatbot
from inrole.callbacks import GenerationMetrics, HistoryLength, UserMatching
from inrole.cli import main
from inrole.datamodules import ContrastiveDataModule, HistoryDataModule, PersonaDataModule
from inrole.datamodules.fingerprints import fingerprint_dialogues
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.models import Decoding, Dialogue

DIALOGUES = tiny.generate_dialogues(40, sentences=(2, 3))
LOG = tiny.generate_messages(chats=20, length=(20, 30))
CHECKPOINT = "runs/version_0/checkpoints/best.ckpt"
FORMAT_1 = Path(__file__).parents[1] / "formats/1"


def run_test(module, data, *callbacks):
    metrics = GenerationMetrics(Decoding(2))
    tiny.create_trainer(callbacks=[metrics, *callbacks]).test(module, data, verbose=False)
    return metrics


def fit_and_reload(module, data):
    trainer = tiny.create_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(module, data)
    trainer.save_checkpoint("trained.ckpt", weights_only=False)
    return type(module).load_from_checkpoint("trained.ckpt")


@pytest.fixture
def trained_run(backbone):
    source = tiny.write_jsonl(Path("chats.jsonl"), DIALOGUES)
    options = ["--model.backbone", backbone(), "--model.persona_order", "given", "--decoding.max_new_tokens", "2"]
    main(["fit", "--config", "persona", "--data.source", source, *options, *FLAGS])
    return ["--config", "runs/version_0/config.yaml", "--ckpt_path", CHECKPOINT]


def test_a_larger_test_split_leaves_out_and_counts_the_training_replies(trained_run, capsys):
    main(["test", *trained_run, "--data.test_fraction", "0.5", "--config", "audit"])
    held_out = PersonaDataModule("chats.jsonl").splits["test"]
    enlarged = PersonaDataModule("chats.jsonl", test_fraction=0.5).splits["test"]
    expected = sorted(dialogue.turns[turn] for dialogue, turn in tiny.list_replies(held_out))
    assert sorted(row["reference"] for row in read_run_predictions(1)) == expected
    assert sorted(row["reference"] for row in read_record(1, "audit")["examples"]) == expected
    left_out = len(tiny.list_replies(enlarged)) - len(expected)
    assert read_record(1)["held_out"] == {"left_out": left_out, "verified": True}
    assert f"{left_out} replies were left out, because the model was trained on them." in capsys.readouterr().out


@pytest.mark.parametrize("model", [CHECKPOINT, "exported", "plain"])
def test_training_data_under_another_name_is_refused_and_other_data_is_not(trained_run, capsys, model):
    main(["export", CHECKPOINT, "--out", "exported"])
    main(["export", CHECKPOINT, "--out", "plain", "--plain"])
    tiny.write_jsonl(Path("copy.jsonl"), PersonaDataModule("chats.jsonl").splits["train"][:5])
    tiny.write_jsonl(Path("other.jsonl"), tiny.generate_dialogues(3, seed=5, sentences=(2, 2)))
    with pytest.raises(SystemExit):
        main(["audit", model, "--test-data", "copy.jsonl"])
    assert "The model was trained on all" in capsys.readouterr().err

    def audit_other_data():
        main(["audit", model, "--test-data", "other.jsonl", "--max-new-tokens", "2", "--json"])
        return json.loads(capsys.readouterr().out)["held_out"]

    assert audit_other_data() == {"left_out": 0, "verified": True}
    shutil.rmtree("cache")  # as on another machine
    assert audit_other_data() == {"left_out": 0, "verified": model == CHECKPOINT}


@pytest.mark.parametrize("options", [{}, {"pause": 10}, {"mask_private": False}, {"split_by": "user"}])
def test_no_training_message_of_a_log_is_scored_under_other_settings(backbone, options):
    data = HistoryDataModule(LOG)
    module = fit_and_reload(ResponseGenerator(backbone(), retrieve=1), data)
    trained = {line for text in data.turns.get_texts(np.flatnonzero(data.split == 0)) for line in text.split("\n")}
    assert run_test(module, data).results["held_out"] == {"left_out": 0, "verified": True}
    enlarged, lengths = HistoryDataModule(LOG, test_fraction=0.5, **options), HistoryLength([1])
    metrics = run_test(module, enlarged, lengths)
    assert not trained & {line for row in metrics.predictions for line in row["reference"].split("\n")}
    assert 0 < metrics.results["held_out"]["left_out"] == enlarged.counts["test"] - len(metrics.predictions)
    assert lengths.results["signature"]["count"] == len(metrics.predictions)


def test_the_record_of_pre_training_reaches_its_own_test_and_stage_2(backbone):
    pretrainer = fit_and_reload(ProfilePretrainer(), ContrastiveDataModule(LOG, val_fraction=0))
    enlarged = ContrastiveDataModule(LOG, val_fraction=0, test_fraction=0.5)
    tiny.create_trainer(callbacks=[UserMatching()]).test(pretrainer, enlarged, verbose=False)
    assert enlarged.held_out["test"]["left_out"] == enlarged.counts["test"] - ContrastiveDataModule(LOG).counts["test"]
    overlapping = HistoryDataModule([m for m in LOG if m["conversation"] != "c0"], test_fraction=0.5)
    assert run_test(ResponseGenerator(backbone(), init_from="trained.ckpt"), overlapping).results["held_out"][
        "left_out"
    ]


def test_the_record_accumulates_over_runs(backbone):
    first, second = (
        PersonaDataModule(part, val_fraction=0, test_fraction=0) for part in (DIALOGUES[:9], DIALOGUES[9:20])
    )
    Chatbot(fit_and_reload(ResponseGenerator(backbone()), first).model).save("first")
    module = fit_and_reload(ResponseGenerator("first"), second)
    metrics = run_test(module, PersonaDataModule(test_source=DIALOGUES))
    assert {row["dialogue"] for row in metrics.predictions} == set(range(20, 40))


def test_a_checkpoint_without_a_record_is_tested_only_on_its_own_split_or_on_other_data():
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    for path, make_data, source in (
        ("generator.ckpt", HistoryDataModule, "messages.parquet"),
        ("lora.ckpt", PersonaDataModule, "dialogues.parquet"),
    ):
        module = ResponseGenerator.load_from_checkpoint(path)
        assert run_test(module, make_data(source)).results["held_out"]["verified"]
        with pytest.raises(ValueError, match="does not record"):
            run_test(module, make_data(source, test_fraction=0.5))
    assert not run_test(module, PersonaDataModule(test_source=DIALOGUES)).results["held_out"]["verified"]


def test_fingerprints_never_change():
    fingerprints, keys = fingerprint_dialogues([Dialogue([], ["", "Hi!", "a" * 70, "no"])])
    assert keys == [(0, 1), (0, 2), (0, 3)] and fingerprints.tolist() == [
        3880768588897673064,
        5841054059040417969,
        668100178846393810,
    ]
    assert HistoryDataModule(str(FORMAT_1 / "messages.parquet")).turns.fingerprints[:3].tolist() == [
        -515898950276188940,
        -4027782387007590674,
        6669265479173919389,
    ]

"""Files of each stored format, from tiny random models and synthetic text. Never regenerate: add a directory."""

import shutil
from pathlib import Path

import pytest
import tiny

from inrole import Chatbot
from inrole.datamodules import ContrastiveDataModule, HistoryDataModule, PersonaDataModule
from inrole.datamodules.readers import get_own_name, read_dialogues, read_messages
from inrole.evaluation.ratings import read_ratings
from inrole.evaluation.report import render_report
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.models import Past

REPLY_AND_CONTEXT = ("yes", ["what ?"])


@pytest.fixture(autouse=True)
def copy_format_1_files(tmp_path):
    shutil.copytree(Path(__file__).parent / "formats" / "1", tmp_path, dirs_exist_ok=True)


def test_format_1_hf_models_and_encoder_keep_their_outputs():
    log_prob = Chatbot.load("generator.ckpt").log_prob(*REPLY_AND_CONTEXT, ["i sing"], ["the old dog", "no !"])
    assert [log_prob, Chatbot.load("export").log_prob(*REPLY_AND_CONTEXT)] == pytest.approx([-10.34995] * 2, abs=1e-3)
    assert Chatbot.load("lora.ckpt").log_prob(*REPLY_AND_CONTEXT) == pytest.approx(-11.01624, abs=1e-3)
    encoder = ProfilePretrainer.load_from_checkpoint("pretrainer.ckpt").encoder
    assert float(encoder.profile_vectors([["no !"]]).sum()) == pytest.approx(-3.09980, abs=1e-4)


def test_format_1_network_keeps_its_log_prob():
    scores = [
        Chatbot.load(path).log_prob(*REPLY_AND_CONTEXT, history=Past([], author="p1"))
        for path in ("network.ckpt", "network")
    ]
    assert scores == pytest.approx([-21.29794] * 2, abs=1e-3)


def test_format_1_checkpoints_resume():
    for path, module_class, datamodule in (
        (
            "pretrainer.ckpt",
            ProfilePretrainer,
            ContrastiveDataModule("messages.parquet", batch_users=2, epoch_batches=2),
        ),
        ("generator.ckpt", ResponseGenerator, HistoryDataModule("messages.parquet")),
        ("network.ckpt", ResponseGenerator, HistoryDataModule("messages.parquet")),
        ("lora.ckpt", ResponseGenerator, PersonaDataModule("dialogues.parquet")),
    ):
        trainer = tiny.create_trainer(max_epochs=2, limit_val_batches=0)
        trainer.fit(module_class.load_from_checkpoint(path), datamodule, ckpt_path=path)
        assert trainer.global_step == 2 * len(trainer.train_dataloader)


def test_format_1_tables_results_and_ratings_load():
    messages = read_messages("messages.parquet")
    assert (len(messages), get_own_name(messages), len(read_dialogues("dialogues.parquet")[""])) == (52, "p0", 6)
    assert all(title in render_report(["run"]) for title in ("Scores", "Persona order", "Replies"))
    assert read_ratings("study").means == {"run": {"fluency": 0.5, "coherence": 1, "consistency": 2}}

import functools
import logging
from pathlib import Path

import pytest
import tiny
import torch

from inrole.models import EncoderSettings
from inrole.models.checkpoint import load_pretrained

torch.set_num_threads(1)  # tiny models lose time to more
TEMPLATES = {"llama": tiny.CHATML, "qwen2": tiny.CHATML, "qwen3": tiny.REWRITING}


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The directory of a tiny model of some kind."""

    @functools.cache
    def build(kind="gpt2", **overrides):
        return tiny.save_model(tmp_path_factory.mktemp(kind), kind, TEMPLATES.get(kind), **overrides)

    return build


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """The directory of a tiny encoder."""
    return tiny.save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def settings(bert):
    """Settings of a tiny speaker encoder that has every part."""
    return lambda **given: EncoderSettings(**{"backbone": bert, "history": 6, "history_heads": 2, "habits": 64} | given)


@pytest.fixture
def load(backbone):
    return lambda kind="gpt2", **settings: load_pretrained(backbone(kind), dropout=0.0, **settings)


@pytest.fixture
def real_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real corpora are not beside this checkout")
    return directory


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INROLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    log = logging.getLogger("inrole")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)

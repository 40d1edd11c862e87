from types import SimpleNamespace

import pytest

from inrole.models import builder


@pytest.mark.parametrize(("has_gpu", "memory_gib", "size"), [(False, 8, 135), (False, 15.5, 360), (True, 8, 360)])
def test_the_chat_backbone_follows_the_hardware(monkeypatch, has_gpu, memory_gib, size):
    monkeypatch.setattr(builder, "has_gpu", lambda: has_gpu)
    monkeypatch.setattr(builder.psutil, "virtual_memory", lambda: SimpleNamespace(total=memory_gib * 2**30))
    assert builder.select_chat_backbone() == f"HuggingFaceTB/SmolLM2-{size}M-Instruct"

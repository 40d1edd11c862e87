from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from inrole.callbacks import ReuseMemory
from inrole.utils import malloc


@pytest.fixture
def libc(monkeypatch):
    mock = Mock()
    monkeypatch.setattr(malloc, "_load_glibc", lambda: mock)
    return mock


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_callback_calls_mallopt_only_for_cpu_runs(libc, device):
    trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device(device)))
    callback = ReuseMemory()
    for hook, argument in ((callback.setup, "fit"), (callback.teardown, "fit"), (callback.on_exception, ValueError())):
        libc.reset_mock()
        hook(trainer, None, argument)
        assert libc.mallopt.called == (device == "cpu")


@pytest.mark.parametrize("enabled", [True, False])
def test_context_manager_calls_mallopt_only_if_enabled(libc, enabled):
    with malloc.reuse_freed_memory(enabled):
        assert not libc.malloc_trim.called
    assert libc.mallopt.called == libc.malloc_trim.called == enabled

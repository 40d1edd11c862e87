import multiprocessing
import os
import signal
from pathlib import Path

import torch

from inrole.lightning_modules.checkpoint_io import AtomicCheckpointIO
from inrole.utils.atomic_io import write_atomically


def die_while_saving(path):
    def write_and_die(checkpoint, file):
        file.write(b"partial")
        file.flush()
        signal.raise_signal(signal.SIGKILL)

    torch.save = write_and_die
    AtomicCheckpointIO().save_checkpoint({}, path)


def test_checkpoint_is_fsynced_before_the_rename_and_owner_only(monkeypatch):
    path = Path("checkpoints/a.ckpt")
    fsync_calls = []
    monkeypatch.setattr(os, "fsync", lambda fd: fsync_calls.append((os.fstat(fd).st_size, path.exists())))
    AtomicCheckpointIO().save_checkpoint({"step": 1}, path)
    assert fsync_calls == [(path.stat().st_size, False)]
    assert path.stat().st_mode & 0o777 == 0o600
    assert torch.load(path) == {"step": 1}


def test_killed_saves_leave_no_checkpoint_and_do_not_accumulate():
    directory = Path("checkpoints")
    for step in range(3):
        process = multiprocessing.get_context("fork").Process(
            target=die_while_saving, args=(directory / f"step={step}.ckpt",)
        )
        process.start()
        process.join(60)
        assert process.exitcode == -signal.SIGKILL
        assert not list(directory.rglob("*.ckpt"))
        assert len(list(directory.iterdir())) == 1
    AtomicCheckpointIO().save_checkpoint({}, directory / "last.ckpt")
    assert [path.name for path in directory.iterdir()] == ["last.ckpt"]


def test_save_keeps_the_partial_file_of_a_running_writer():
    with write_atomically(Path("checkpoints/a.ckpt"), durable=True) as temporary_path:
        temporary_path.write_text("a")
        AtomicCheckpointIO().save_checkpoint({}, "checkpoints/b.ckpt")
    assert Path("checkpoints/a.ckpt").read_text() == "a"

"""Restoring the best checkpoint of a resumed run."""

import shutil
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from inrole.models.checkpoint import CHECKPOINT_KEY, read_checkpoint
from inrole.utils.atomic_io import write_atomically


class RestoreBestCheckpoint(Callback):
    """Restores the best checkpoint from before the resume, for each `ModelCheckpoint` with `save_top_k=1`.

    Lightning drops it if the log directory changes, and the resumed checkpoint may be older than the best one.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.ckpt_path:
            return
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.monitor and callback.save_top_k == 1:
                _restore_best_checkpoint(trainer, callback, pl_module.resumed_run_id)


def _restore_best_checkpoint(trainer: Trainer, callback: ModelCheckpoint, run_id: str | None) -> None:
    best = _copy_best_checkpoint(trainer, callback, run_id) if trainer.is_global_zero else None
    best = trainer.strategy.broadcast(best)
    if best:
        path, score = best
        callback.best_model_path = callback.kth_best_model_path = path
        callback.best_model_score = callback.kth_value = score
        callback.best_k_models = {path: score}


def _copy_best_checkpoint(trainer: Trainer, callback: ModelCheckpoint, run_id: str | None) -> tuple[str, Tensor] | None:
    """Copy the run's best file into the directory of `callback`, and return its new path and its score."""
    if "://" in f"{callback.dirpath}{trainer.ckpt_path}":
        return None
    scores = {}
    for path in {Path(callback.best_model_path), *Path(trainer.ckpt_path or "").parent.glob("*.ckpt")}:
        try:
            checkpoint = read_checkpoint(path)
        except OSError, ValueError:
            continue  # it was deleted, or is not an inrole checkpoint
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        is_same_run = checkpoint[CHECKPOINT_KEY].get("run_id") == run_id
        if is_same_run and Path(state.get("best_model_path", "")).name == path.name:
            scores[path.resolve()] = state["best_model_score"].clone()
    if not scores:
        return None
    select_best = min if callback.mode == "min" else max
    source = select_best(scores, key=lambda path: float(scores[path]))
    destination = Path(callback.dirpath or "").resolve() / source.name
    if destination != source and destination.exists():  # it belongs to another run
        return str(source), scores[source]
    if destination != source:
        with write_atomically(destination, durable=True) as temporary_path:
            shutil.copyfile(source, temporary_path)
    return str(destination), scores[source]

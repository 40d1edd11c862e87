"""Sharding work and gathering results across ranks. Every rank must make each call that gathers or logs."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer


def shard_by_rank[T](trainer: Trainer, items: list[T]) -> list[T]:
    """Return the shard of `items` for this rank of `trainer`."""
    return items[trainer.global_rank :: trainer.world_size]


def all_gather_objects[T](trainer: Trainer, local_items: Iterable[T]) -> list[T]:
    """Concatenate the `local_items` of all ranks of `trainer`, in rank order."""
    shards: list[Any] = [list(local_items)] * trainer.world_size
    if trainer.world_size > 1:
        with torch.inference_mode(False):
            dist.all_gather_object(shards, shards[0])
    return [item for shard in shards for item in shard]


def log_replicated_scores(module: LightningModule, scores: Mapping[str, float], progress_bar_name: str = "") -> None:
    """Log scores that are equal on all ranks. `sync_dist` only suppresses Lightning's warning.

    Args:
        module: The module that logs.
        scores: The values by name.
        progress_bar_name: The score to show in the progress bar.
    """
    for name, score in scores.items():
        module.log(name, float(score), prog_bar=name == progress_bar_name, sync_dist=True)

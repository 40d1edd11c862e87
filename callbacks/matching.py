"""Measuring how well a profile identifies its user."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from inrole.callbacks.distributed import all_gather_objects, log_replicated_scores
from inrole.metrics import match_ranks


class UserMatching(Callback):
    """Logs how often the profile of a user's held-out replies is closest to that of their training replies.

    `recall_at_1` is that fraction, and `mrr` the mean reciprocal rank. Chance is one in `users`. These users were
    trained on, so unseen users are harder.
    """

    def __init__(self) -> None:
        self.profiles: list[Tensor] = []

    def _reset_state(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.profiles = []

    def _record_batch(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.profiles.append(outputs.cpu())

    def _log_scores(self, trainer: Trainer, pl_module: LightningModule) -> None:
        profiles = torch.cat(all_gather_objects(trainer, self.profiles))
        ranks = match_ranks(profiles[::2], profiles[1::2]).float()
        scores: dict[str, Any] = {
            "recall_at_1": (ranks == 1).float().mean(),
            "mrr": (1 / ranks).mean(),
            "users": len(ranks),
        }
        stage = "test" if trainer.testing else "val"
        log_replicated_scores(
            pl_module, {f"{stage}/{name}": score for name, score in scores.items()}, f"{stage}/recall_at_1"
        )

    on_validation_epoch_start = on_test_epoch_start = _reset_state
    on_validation_batch_end = on_test_batch_end = _record_batch
    on_validation_epoch_end = on_test_epoch_end = _log_scores

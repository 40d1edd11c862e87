"""Checkpointing at a time interval and on SIGTERM."""

import signal
import threading
import time
from types import FrameType
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException


class LatestCheckpoint(ModelCheckpoint):
    """Keeps the run's latest state: at the end of each epoch, in between by time, and before SIGTERM ends the run.

    It saves only between optimizer steps, so that no accumulated gradient is lost.

    Args:
        minutes: The interval between checkpoints within an epoch.
        dirpath: By default `checkpoints` in the log directory.
    """

    def __init__(self, minutes: float = 15.0, dirpath: str | None = None) -> None:
        super().__init__(dirpath, save_on_train_epoch_end=True)
        self.seconds = 60 * minutes
        self._received_sigterm = False
        self._is_between_steps = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._user_handler = signal.getsignal(signal.SIGTERM)
        self._received_sigterm = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._saved_at = time.monotonic()
        self._previous_step = trainer.global_step
        self._received_sigterm = trainer.received_sigterm
        if threading.current_thread() is threading.main_thread():
            # Lightning's handler would exit between accumulated batches. It restores the user's handler afterwards.
            signal.signal(signal.SIGTERM, self._handle_sigterm)

    def _handle_sigterm(self, signal_number: int, frame: FrameType | None) -> None:
        self._received_sigterm = True
        if callable(self._user_handler):
            self._user_handler(signal_number, frame)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._is_between_steps = trainer.global_step > self._previous_step
        self._previous_step = trainer.global_step
        if not self._is_between_steps or trainer.is_last_batch or trainer.fast_dev_run:
            return  # an epoch's end saves after validating
        is_due = time.monotonic() - self._saved_at >= self.seconds
        if trainer.strategy.reduce_boolean_decision(is_due or self._received_sigterm, all=False):
            self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))
            self._saved_at = time.monotonic()
            self._exit_on_sigterm(trainer)

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # Several ranks finish the validation, because loaders of the user's may give them unequal batch counts.
        if self._received_sigterm and self._is_between_steps and trainer.world_size == 1:
            # Mark the validation as interrupted in its first batch, so that a resumed run repeats all of it.
            progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
            progress.reset_on_run()
            progress.total.processed -= 1
            self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))
            raise SIGTERMException

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._exit_on_sigterm(trainer)

    def _exit_on_sigterm(self, trainer: Trainer) -> None:
        if trainer.strategy.reduce_boolean_decision(self._received_sigterm, all=False):
            raise SIGTERMException

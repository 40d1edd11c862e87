"""Ending a test or a prediction on SIGTERM."""

import signal
import threading
from functools import partial
from types import FrameType

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException


class ExitOnSigterm(Callback):
    """Exits from a test or a prediction as soon as SIGTERM arrives, since neither has a state to save.

    Lightning checks for the signal only between test batches, not while callbacks score or audit, and never in predict.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._user_handler = signal.getsignal(signal.SIGTERM)

    def _install_handler(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            # Lightning restores the user's handler afterwards.
            signal.signal(signal.SIGTERM, partial(self._handle_sigterm, trainer))

    def _handle_sigterm(self, trainer: Trainer, signal_number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal would interrupt the cleanup
        if launcher := trainer.strategy.launcher:
            launcher.kill(signal_number)  # forward it to the ranks that this process started
        if callable(self._user_handler):
            self._user_handler(signal_number, frame)
        raise SIGTERMException

    on_test_start = on_predict_start = _install_handler

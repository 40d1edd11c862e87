"""Lightning's Trainer with this project's defaults."""

import subprocess
import sys
from typing import Any

import lightning
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Checkpoint

from inrole.callbacks import LatestCheckpoint, ReuseMemory
from inrole.callbacks.memory import OutOfMemoryAdvice
from inrole.callbacks.termination import ExitOnSigterm
from inrole.lightning_modules.run_logging import redirect_study_logs

_BF16_PROBE_CODE = "import sys, torch; sys.exit(not torch.cuda.is_bf16_supported(including_emulation=False))"


def select_precision(accelerator: Any = "auto") -> str:
    """Return "bf16-mixed" if `accelerator` selects a GPU with native bf16, else "32-true".

    Emulated bf16 is far slower than fp32, and fp16 overflows.
    """
    on_cuda = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    if not on_cuda or not torch.cuda.device_count():
        return "32-true"
    if torch.cuda.is_initialized() or not hasattr(sys, "ps1"):
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # the query initializes CUDA, after which a notebook cannot fork its ranks
        has_native_bf16 = subprocess.run([sys.executable, "-c", _BF16_PROBE_CODE], capture_output=True).returncode == 0
    return "bf16-mixed" if has_native_bf16 else "32-true"


class Trainer(lightning.Trainer):
    """A `lightning.Trainer` whose precision follows the hardware, unless `precision` or a plugin sets it.

    Without a limit on epochs, steps or time it trains for one epoch, not a thousand. It also adds `ReuseMemory`,
    and `LatestCheckpoint` unless one of `callbacks` saves checkpoints without monitoring a metric.

    Args:
        **kwargs: The arguments of `lightning.Trainer`.
    """

    def __init__(self, **kwargs: Any) -> None:
        if kwargs.get("precision") is None and not kwargs.get("plugins"):
            kwargs["precision"] = select_precision(kwargs.get("accelerator", "auto"))
        if all(kwargs.get(limit) is None for limit in ("max_epochs", "max_time")) and kwargs.get("max_steps", -1) == -1:
            kwargs["max_epochs"] = 1
        callbacks = kwargs.get("callbacks") or []
        callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
        checkpoint_callbacks = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
        is_checkpointing = kwargs.get("enable_checkpointing") is not False and not kwargs.get("barebones")
        if is_checkpointing and all(getattr(callback, "monitor", None) for callback in checkpoint_callbacks):
            directory = getattr(checkpoint_callbacks[0], "dirpath", None) if checkpoint_callbacks else None
            callbacks.append(LatestCheckpoint(dirpath=directory))
        kwargs["callbacks"] = callbacks
        super().__init__(**kwargs)
        redirect_study_logs(self)
        self.callbacks[:0] = [ReuseMemory(), OutOfMemoryAdvice(), ExitOnSigterm()]  # type: ignore[attr-defined]

"""Writing the vectors of `inrole predict`."""

import logging
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from lightning import Callback, LightningModule, Trainer

from inrole.callbacks.paths import get_unused_log_path
from inrole.models.inputs.histories import ContrastiveBatch
from inrole.utils.atomic_io import write_atomically

log = logging.getLogger(__name__)


class VectorWriter(Callback):
    """Streams a pretrainer's predictions to `vectors/` in the log directory, with one Parquet file per rank."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()  # keeps the atomic write open between hooks
        self._writer: pq.ParquetWriter | None = None

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.directory = get_unused_log_path(trainer, "vectors")
        trainer.strategy.barrier()  # every rank chooses the name before any creates the directory
        self.directory.mkdir(0o700, parents=True, exist_ok=True)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: ContrastiveBatch, *_: Any, **__: Any
    ) -> None:
        if not batch.rows:
            return
        vectors = pa.FixedSizeListArray.from_arrays(outputs.flatten().cpu().numpy(), outputs.shape[1])
        table = pa.Table.from_pylist(batch.rows).append_column("vector", vectors)
        if self._writer is None:
            path = self.directory / f"part-{trainer.global_rank}.parquet"
            temporary_path = self._exit_stack.enter_context(write_atomically(path))
            self._writer = pq.ParquetWriter(temporary_path, table.schema, use_dictionary=False)
            self._exit_stack.callback(self._writer.close)
        self._writer.write_table(table)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._writer = None
        self._exit_stack.close()
        log.info("Wrote the vectors to %s", self.directory)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Discard the partial file."""
        self._writer = None
        self._exit_stack.__exit__(type(exception), exception, exception.__traceback__)

"""Paths in a run's log directory. Every rank must call these functions, because `Trainer.log_dir` broadcasts."""

import logging
from pathlib import Path
from typing import Any

from lightning import Trainer

from inrole.evaluation.records import get_unused_path, write_record

log = logging.getLogger(__name__)


def get_unused_log_path(trainer: Trainer, name: str) -> Path:
    """Return the path of `name` in the log directory of `trainer`, with a numeric suffix if it exists."""
    return get_unused_path(Path(trainer.log_dir or trainer.default_root_dir) / name)


def write_record_on_rank_zero(trainer: Trainer, kind: str, content: dict[str, Any]) -> None:
    """Write a JSON record to the log directory.

    Args:
        trainer: Only its rank zero writes.
        kind: The record's type, and the stem of its file name.
        content: The record's fields.
    """
    path = get_unused_log_path(trainer, f"{kind}.json")
    if trainer.is_global_zero:
        write_record(path, kind, content)
        log.info("Wrote %s", path)

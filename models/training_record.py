"""Which examples a model was trained on, without their text, so that none is scored as held out."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from inrole.utils.atomic_io import get_cache_directory, write_atomically

UNKNOWN_DATA = ""

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The training data of every run that led to a model's weights.

    Attributes:
        fingerprints: Sorted and distinct 64-bit hashes, each of a training message together with the two before it.
        unrecorded: For each run whose fingerprints are missing, the digest of its training split or `UNKNOWN_DATA`.
    """

    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    unrecorded: tuple[str, ...] = ()

    def merge(self, other: Self) -> Self:
        """The union of this record and `other`."""
        fingerprints = np.sort(np.concatenate([self.fingerprints, other.fingerprints]), kind="stable")
        is_first = np.ones(len(fingerprints), bool)
        is_first[1:] = fingerprints[1:] != fingerprints[:-1]
        return type(self)(fingerprints[is_first], tuple(sorted({*self.unrecorded, *other.unrecorded})))

    def find_trained(self, fingerprints: np.ndarray, get_training_split: Callable[[], np.ndarray]) -> np.ndarray:
        """Which of these held-out `fingerprints` were trained on.

        One that is also in `get_training_split()` does not count: the data itself repeats that exchange.
        """
        if not len(self.fingerprints):
            return np.zeros(len(fingerprints), bool)
        indices = np.searchsorted(self.fingerprints, fingerprints).clip(max=len(self.fingerprints) - 1)
        is_trained: np.ndarray = self.fingerprints[indices] == fingerprints
        if is_trained.any():
            is_trained[is_trained] = ~np.isin(fingerprints[is_trained], get_training_split())
        return is_trained

    def to_checkpoint(self) -> dict[str, Any]:
        return {"fingerprints": torch.from_numpy(self.fingerprints), "unrecorded": list(self.unrecorded)}

    @classmethod
    def from_checkpoint(cls, manifest: Mapping[str, Any]) -> Self:
        """Read a checkpoint's `manifest`. One without a record has only the digest in its recipe."""
        if saved := manifest.get("training_record"):
            return cls(saved["fingerprints"].numpy(force=True).copy(), tuple(saved["unrecorded"]))
        return cls(unrecorded=((manifest.get("recipe") or {}).get("training data", UNKNOWN_DATA),))

    def to_export(self) -> dict[str, Any]:
        """Write the fingerprints to the cache, and return a reference. In an export they would confirm guesses."""
        key = hashlib.sha256(self.fingerprints.tobytes()).hexdigest()[:32] if len(self.fingerprints) else None
        try:
            if key and not _get_cache_path(key).exists():
                with write_atomically(_get_cache_path(key)) as temporary_path:
                    np.save(temporary_path, self.fingerprints)
        except OSError as error:
            log.warning("Tests of this export cannot leave out its training examples: %s. Set INROLE_CACHE.", error)
        return {"key": key, "complete": not self.unrecorded}

    @classmethod
    def from_export(cls, reference: Mapping[str, Any] | None) -> Self:
        """Resolve a `reference` from `to_export`. That succeeds only with the cache that it wrote to."""
        if not reference:
            return cls(unrecorded=(UNKNOWN_DATA,))
        unrecorded = () if reference["complete"] else (UNKNOWN_DATA,)
        if not reference["key"]:
            return cls(unrecorded=unrecorded)
        try:
            return cls(np.load(_get_cache_path(reference["key"])), unrecorded)
        except OSError, ValueError, EOFError:
            return cls(unrecorded=(UNKNOWN_DATA,))


def _get_cache_path(key: str) -> Path:
    return get_cache_directory() / "training-records" / f"{int(key, 16):032x}.npy"

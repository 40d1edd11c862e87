"""The hashes by which a `TrainingRecord` identifies examples. Checkpoints store them, so they must never change."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from inrole.datamodules.splits import MIN_DISTINCTIVE_LENGTH, normalize_turn
from inrole.models.inputs.dialogue import Dialogue

WINDOW_SIZE = 3  # a message and the two before it
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def fingerprint_messages(texts: pa.Array, conversation: np.ndarray, time: np.ndarray) -> np.ndarray:
    """One fingerprint for each message of a log.

    Args:
        texts: The messages, by conversation and then in order.
        conversation: The conversation index of each message.
        time: The time of each message, which distinguishes identical short exchanges.
    """
    return _fingerprint_windows(texts, conversation, time.astype(np.float64).view(np.uint64))


def fingerprint_dialogues(dialogues: Sequence[Dialogue]) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """One fingerprint for each non-blank turn of `dialogues`, and the turn's `(dialogue index, turn index)`."""
    keys = []
    texts: list[str] = []
    salts = []
    for dialogue_index, dialogue in enumerate(dialogues):
        turns = {index: normalize_turn(turn) for index, turn in enumerate(dialogue.turns) if turn.strip()}
        keys += [(dialogue_index, index) for index in turns]
        texts += turns.values()
        salts += [xxh3_64_intdigest("".join(turns.values()).encode())] * len(turns)
    conversation = np.array([dialogue_index for dialogue_index, _ in keys], np.int64)
    return _fingerprint_windows(pa.array(texts, pa.large_string()), conversation, np.array(salts, np.uint64)), keys


def _fingerprint_windows(texts: pa.Array, conversation: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Hash each text with those before it. A window as short as `hi`, `hello` is not unique, so it is salted."""
    hashes = np.fromiter(map(xxh3_64_intdigest, texts.cast(pa.large_binary()).to_pylist()), np.uint64, len(texts))
    lengths = np.asarray(pc.binary_length(texts))
    fingerprints = hashes.copy()
    window_lengths = lengths.copy()
    for distance in range(1, WINDOW_SIZE):
        indices = distance + np.flatnonzero(conversation[distance:] == conversation[:-distance])
        fingerprints[indices] = fingerprints[indices] * _MULTIPLIER + hashes[indices - distance]
        window_lengths[indices] += lengths[indices - distance]
    salted = fingerprints * _MULTIPLIER + salts
    return np.where(window_lengths < MIN_DISTINCTIVE_LENGTH, salted, fingerprints).view(np.int64)

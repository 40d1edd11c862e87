"""Training, validation and test dialogues that share no conversation."""

import hashlib
import logging
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from inrole.models.inputs.dialogue import Dialogue

MIN_DISTINCTIVE_LENGTH = 64  # characters; unrelated conversations can share a shorter exchange
MIN_DISTINCTIVE_TURNS = 6  # unrelated conversations can share a scripted opening of fewer turns
MAX_ALTERNATIVE_ENDINGS = 8

log = logging.getLogger(__name__)


def normalize_turn(turn: str) -> str:
    """`turn` without the case, spacing and punctuation in which copies of a data set differ."""
    return re.sub(r"[\s.,!?']", "", turn.casefold()) + "\n"


def compute_conversation_keys(dialogues: Sequence[Dialogue]) -> list[bytes]:
    """A key for each of `dialogues`, equal for the copies of one conversation.

    ConvAI2 repeats each dialogue from the other side, after a silence and without its last turn, and other sets
    hold a dialogue at several lengths. So a dialogue takes the key of the shortest one that it starts with, unless
    that one is only a common opening.
    """
    texts = ["".join(normalize_turn(turn) for turn in dialogue.turns if turn.strip()) for dialogue in dialogues]
    sorted_texts = sorted(set(texts))  # the texts that start with a text follow it directly
    is_ending = [not following.startswith(text) for text, following in pairwise([*sorted_texts, "\0"])]
    endings_before = [0, *accumulate(is_ending)]
    keys: dict[str, bytes] = {}
    start = 0
    while start < len(sorted_texts):
        prefix = sorted_texts[start]
        end = bisect_right(sorted_texts, prefix, start, key=lambda text: text[: len(prefix)])
        if _is_common_opening(prefix, endings_before[end] - endings_before[start]):
            end = start + 1
        keys |= dict.fromkeys(sorted_texts[start:end], hashlib.sha256(prefix.encode()).digest())
        start = end
    return [keys[text] for text in texts]


def _is_common_opening(text: str, ending_count: int) -> bool:
    """Whether the `ending_count` different dialogues that start with `text` are separate conversations."""
    if len(text) < MIN_DISTINCTIVE_LENGTH:
        return ending_count > 1
    return ending_count > MAX_ALTERNATIVE_ENDINGS and text.count("\n") < MIN_DISTINCTIVE_TURNS


def make_splits(
    source_splits: Mapping[str, list[Dialogue]], val_fraction: float, test_fraction: float
) -> dict[str, list[Dialogue]]:
    """Return "train", "valid" and "test". A missing held-out split is taken from the training dialogues.

    The selection depends on the text alone, so runs with different seeds hold out the same dialogues.

    Args:
        source_splits: The splits that the source defines.
        val_fraction: The fraction of training conversations that becomes "valid", if that is missing.
        test_fraction: The same for "test".
    """
    splits = {name: list(source_splits.get(name, ())) for name in ("train", "valid", "test")}
    train_dialogues = splits["train"]
    all_keys = compute_conversation_keys(train_dialogues + splits["valid"] + splits["test"])
    train_keys = all_keys[: len(train_dialogues)]
    held_out_keys = set(all_keys[len(train_dialogues) :])
    duplicate_count = sum(key in held_out_keys for key in train_keys)
    if duplicate_count:
        log.warning("Left %d dialogues out of training, since they are also held out.", duplicate_count)

    def select_dialogues(keys: set[bytes]) -> list[Dialogue]:
        return [dialogue for dialogue, key in zip(train_dialogues, train_keys, strict=True) if key in keys]

    remaining_keys = sorted(set(train_keys) - held_out_keys)
    conversation_count = len(remaining_keys)
    for name, fraction in (("valid", val_fraction), ("test", test_fraction)):
        if not splits[name] and fraction and len(remaining_keys) > 1:
            requested_count = max(1, round(conversation_count * fraction))
            count = min(requested_count, len(remaining_keys) - 1)
            splits[name] = select_dialogues(set(remaining_keys[:count]))
            remaining_keys = remaining_keys[count:]
    splits["train"] = select_dialogues(set(remaining_keys))
    return splits

"""Assigns turns to splits, and orders each user's replies by time."""

from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from inrole.datamodules.loading.cache import UNCACHED, CacheEntry, MmapAttributesMixin
from inrole.datamodules.loading.negatives import draw_indices
from inrole.datamodules.messages.turns import Turns, compute_checksums
from inrole.datamodules.readers.apps.common import APPS

SplitBy = Literal["conversation", "user"]
SPLITS = ("train", "valid", "test")
_INVERSE_GOLDEN_RATIO = 0.6180339887498949  # maps integers evenly to [0, 1)


def split_turns(turns: Turns, split_by: SplitBy, val_fraction: float, test_fraction: float) -> np.ndarray:
    """Each turn's index into `SPLITS`.

    Counts are rounded up or down by a hash of the name, so that short conversations are held out at the same rate.
    By conversation, a turn that is not a reply joins the reply before it, so no turn answers one of a later split.

    Args:
        turns: All turns of the log.
        split_by: Hold out the last replies of each `conversation`, or of each `user`.
        val_fraction: The fraction of those replies for validation.
        test_fraction: The fraction for the test, which come last.
    """
    if split_by == "user":
        group = turns.author
        checksums = turns.author_checksums
    else:
        group = turns.conversation
        checksums = _get_conversation_checksums(turns)
    rounding_offset = (checksums * _INVERSE_GOLDEN_RATIO % 1)[group]
    order = np.argsort(group * (turns.ends.max() + 1) + turns.ends)
    reply_counts = np.bincount(group, turns.is_reply).astype(np.int64)
    later_reply_counts = np.empty(len(group), np.int64)  # replies of the group after this turn
    later_reply_counts[order] = np.cumsum(reply_counts)[group[order]] - np.cumsum(turns.is_reply[order])

    def is_in_tail(fraction: float) -> np.ndarray:
        return np.asarray(later_reply_counts < np.floor(reply_counts[group] * fraction + rounding_offset))

    split = np.full(len(group), SPLITS.index("train"), np.int8)
    split[is_in_tail(test_fraction + val_fraction)] = SPLITS.index("valid")
    split[is_in_tail(test_fraction)] = SPLITS.index("test")
    return split


def _get_conversation_checksums(turns: Turns) -> np.ndarray:
    """An app's chat is hashed by its first turn instead of its name, so that two apps' exports are split alike."""
    checksums = turns.conversation_checksums.copy()
    chats = np.flatnonzero(pc.match_substring_regex(turns.conversations, f"^({'|'.join(APPS)}): "))
    first_turns = np.searchsorted(turns.conversation, chats)
    checksums[chats] = compute_checksums(turns.get_texts(first_turns))
    return checksums


class Timeline(MmapAttributesMixin):
    """Replies, sorted by user and then by their last message.

    Args:
        turns: All turns of the log.
        mask: True for the turns to include, if they are replies.
        cache_entry: Stores the result.

    Attributes:
        replies: Turn indices.
        offsets: User u has `replies[offsets[u] : offsets[u + 1]]`.
    """

    replies: np.ndarray
    offsets: np.ndarray
    _keys: np.ndarray  # `author * _span + ends` of each reply, ascending
    _span: int

    def __init__(self, turns: Turns, mask: np.ndarray, cache_entry: CacheEntry = UNCACHED) -> None:
        self.turns = turns
        arrays = cache_entry.get_or_build(lambda: self._sort_replies(np.flatnonzero(turns.is_reply & mask)))
        self.attach_arrays(arrays)

    def _sort_replies(self, replies: np.ndarray) -> dict[str, Any]:
        span = int(self.turns.ends.max()) + 1
        keys = self.turns.author[replies].astype(np.int64) * span + self.turns.ends[replies]
        order = np.argsort(keys)
        offsets = np.searchsorted(keys[order], np.arange(len(self.turns.authors) + 1) * span)
        return {"replies": replies[order], "offsets": offsets, "_keys": keys[order], "_span": span}

    def get_replies(self, user: int) -> np.ndarray:
        """The turn indices of the replies of `user`, oldest first."""
        return self.replies[self.offsets[user] : self.offsets[user + 1]]

    def draw_replies(self, speaker: int, is_same_speaker: bool, count: int, rng: np.random.Generator) -> list[str]:
        """See `ReplyPool.draw_replies`."""
        span = range(self.offsets[speaker], self.offsets[speaker + 1])
        return self.turns.get_texts(self.replies[draw_indices(span, len(self.replies), is_same_speaker, count, rng)])

    def get_history(self, turn: int, max_length: int, other_conversations: bool = False) -> np.ndarray:
        """The latest replies of a turn's author that ended before it began.

        Args:
            turn: The turn's index.
            max_length: The maximum number of replies.
            other_conversations: Exclude the turn's own conversation.
        """
        user = int(self.turns.author[turn])
        stop = np.searchsorted(self._keys, user * self._span + self.turns.begins[turn])
        history = self.replies[self.offsets[user] : stop]
        if other_conversations:
            conversation = self.turns.conversation
            # At most this many replies are of the turn's conversation, which bounds the slice to filter.
            max_excluded = turn - np.searchsorted(conversation, conversation[turn])
            history = history[max(0, len(history) - max_length - max_excluded) :]
            in_other_conversation = conversation[history] != conversation[turn]
            history = history[in_other_conversation]
        return history[max(0, len(history) - max_length) :]

"""Splits a tree of turns into dialogue segments, each with a run of consecutive replies of one speaker."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from inrole.datamodules.loading.cache import CacheEntry, MmapAttributesMixin
from inrole.datamodules.messages.turns import Turns
from inrole.models.inputs.dialogue import Dialogue

MAX_TURN_GAP = 4  # the maximum turns of other authors between two replies of a run


class DialogueSegment(NamedTuple):
    """A dialogue, its speaker, their first turn in it, and the turn that its first reply answers."""

    dialogue: Dialogue
    user: int
    first_user_turn: int
    query: int


def assign_run_ids(turns: Turns, replies: np.ndarray, max_length: int) -> np.ndarray:
    """The run id of each reply. In a run, each reply is a descendant of the previous one, by the same author.

    Args:
        turns: All turns of the log.
        replies: Sorted turn indices.
        max_length: The maximum replies in a run. A longer chain of replies is split into several runs.
    """
    chain_start, depth = _find_chains(replies, _find_previous_turns(turns, replies))
    indices = np.arange(len(replies))
    order = np.argsort(chain_start, kind="stable")
    run_start = np.empty_like(indices)
    run_start[order] = order[indices - depth[order] % max_length]
    return np.asarray((np.cumsum(run_start == indices) - 1)[run_start])


def _find_previous_turns(turns: Turns, replies: np.ndarray) -> np.ndarray:
    """For each reply, its nearest ancestor by the same author within `MAX_TURN_GAP`, or -1."""
    author = turns.author[replies]
    previous = np.full(len(replies), -1)
    ancestor = turns.parent[replies]
    for _ in range(MAX_TURN_GAP):
        ancestor = np.where((ancestor >= 0) & (previous < 0), turns.parent[ancestor], -1)
        previous = np.where((ancestor >= 0) & (turns.author[ancestor] == author), ancestor, previous)
    return previous


def _find_chains(replies: np.ndarray, previous_turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each reply, the index into `replies` of the start of its chain, and its distance from that start."""
    predecessor = np.searchsorted(replies, previous_turns)
    pending = np.flatnonzero(replies[predecessor] == previous_turns)
    # Where a thread forks, only the first branch continues the chain.
    pending = pending[np.unique(predecessor[pending], return_index=True)[1]]
    start = np.arange(len(replies))
    depth = np.zeros_like(start)
    start[pending] = predecessor[pending]
    depth[pending] = 1
    # Pointer jumping: each iteration doubles the distance that `start` covers.
    while True:
        pending = pending[start[start[pending]] != start[pending]]
        if not len(pending):
            return start, depth
        depth[pending] += depth[start[pending]]
        start[pending] = start[start[pending]]


class ReplyRuns(MmapAttributesMixin):
    """Runs of replies, by speaker and then by time.

    Args:
        turns: All turns of the log.
        get_replies: Returns the sorted turn indices of the replies. It is called only on a cache miss.
        max_length: The maximum replies in a run.
        context_turns: The turns before a run that count in `bytes`.
        cache_entry: Stores the result.

    Attributes:
        replies, offsets: Run i is `replies[offsets[i] : offsets[i + 1]]`.
        bytes: The approximate size of each run's text, with its queries and context.
    """

    replies: np.ndarray
    offsets: np.ndarray
    bytes: np.ndarray

    def __init__(
        self,
        turns: Turns,
        get_replies: Callable[[], np.ndarray],
        max_length: int,
        context_turns: int,
        cache_entry: CacheEntry,
    ) -> None:
        arrays = cache_entry.get_or_build(lambda: _build_runs(turns, get_replies(), max_length, context_turns))
        self.attach_arrays(arrays)

    def __len__(self) -> int:
        return len(self.bytes)

    def __getitem__(self, run: int) -> list[int]:
        return list(self.replies[self.offsets[run] : self.offsets[run + 1]].tolist())

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, range(len(self)))


def _build_runs(turns: Turns, replies: np.ndarray, max_length: int, context_turns: int) -> dict[str, np.ndarray]:
    run_ids = assign_run_ids(turns, replies, max_length)
    first_replies = replies[np.unique(run_ids, return_index=True)[1]]
    run_order = np.lexsort((turns.begins[first_replies], turns.author[first_replies]))
    run_ranks = np.argsort(run_order)
    reply_order = np.argsort(run_ranks[run_ids], kind="stable")
    replies = replies[reply_order]
    offsets = np.r_[0, np.cumsum(np.bincount(run_ids)[run_order])]

    turn_bytes = np.asarray(pc.binary_length(turns.text))
    queries = turns.parent[replies]
    pair_bytes = turn_bytes[replies] + turn_bytes[queries]
    run_bytes = np.add.reduceat(pair_bytes, offsets[:-1])
    ancestor = turns.parent[first_replies[run_order]]
    for _ in range(context_turns - 1):
        ancestor = np.where(ancestor >= 0, turns.parent[ancestor], -1)
        run_bytes += np.where(ancestor >= 0, turn_bytes[ancestor], 0)
    return {"replies": replies, "offsets": offsets, "bytes": run_bytes}


def build_segment(turns: Turns, run: list[int], context_turns: int, speaker_names: bool) -> DialogueSegment:
    """Build the dialogue of a run. Consecutive turns of one side are joined with newlines.

    Args:
        turns: All turns of the log.
        run: The turn indices of the replies. The dialogue also has the turns between them.
        context_turns: The number of turns before the first reply to include.
        speaker_names: In a group, prefix other authors' turns with their name.
    """
    user = int(turns.author[run[0]])
    path = _trace_path(turns, run, context_turns)
    dialogue_turns: list[list[str]] = [[]]  # the partner's turns have even indices, and the user's have odd ones
    first_reply = 1
    for turn, text in zip(path, turns.get_texts(np.array(path)), strict=True):
        is_user_turn = turns.author[turn] == user
        previous_is_user_turn = len(dialogue_turns) % 2 == 0
        if is_user_turn != previous_is_user_turn:
            dialogue_turns.append([])
        if speaker_names and turns.in_group[turn] and not is_user_turn:
            text = f"{turns.get_author_name(turn)}: {text}"
        dialogue_turns[-1].append(text)
        if turn == run[0]:
            first_reply = len(dialogue_turns) - 1
    dialogue = Dialogue([], ["\n".join(lines) for lines in dialogue_turns], first_reply=first_reply)
    first_user_turn = next(turn for turn in path if turns.author[turn] == user)
    return DialogueSegment(dialogue, user, first_user_turn, query=int(turns.parent[run[0]]))


def _trace_path(turns: Turns, run: list[int], context_turns: int) -> list[int]:
    """The turn indices from `context_turns` before the first reply of `run` to its last reply."""
    path = [run[-1]]
    while path[-1] != run[0]:
        path.append(int(turns.parent[path[-1]]))
    for _ in range(context_turns):
        if turns.parent[path[-1]] >= 0:
            path.append(int(turns.parent[path[-1]]))
    path.reverse()
    return path

"""Merges messages into turns, and links each turn to its parent."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inrole.datamodules.fingerprints import fingerprint_messages
from inrole.datamodules.loading.cache import MmapAttributesMixin
from inrole.datamodules.messages.cleaning import apply_paper_cleaning
from inrole.datamodules.readers.messages import factorize_columns
from inrole.datamodules.readers.mmap_strings import BLOCK_ROWS, MmapStringArrayBuilder, to_contiguous_array
from inrole.utils.pii.conversations import hash_private_names, redact_turns
from inrole.utils.pii.pseudonyms import pseudonymize_name, strip_name_hash

Cleaning = Literal["voice", "paper"]

DEFAULT_PAUSE_SECONDS = 1800.0
MIN_TAKE_SIZE = 16  # for fewer turns, single lookups are faster than Arrow's `take`
CLEANING_CHUNK_SIZE = 2**16

# The link targets of messages that have no parent.
_THREAD_START = -1
MISSING_TARGET = -2
_SELF_LINK = -3
_FORWARD_LINK = -4
_DROP_REASONS = {
    _THREAD_START: "opens a conversation or thread",
    MISSING_TARGET: "answers a message that is absent",
    _SELF_LINK: "answers itself",
    _FORWARD_LINK: "answers a later message",
}
BROKEN_LINK_REASONS = tuple(reason for code, reason in _DROP_REASONS.items() if code != _THREAD_START)


@dataclass
class Turns(MmapAttributesMixin):
    """Arrays over all turns, by conversation and then in order. A turn is a run of one author's messages.

    Attributes:
        authors, conversations: The names that `author` and `conversation` index. Private ones are hashed.
        in_group: The turn's conversation has more than two authors.
        begins, ends: The indices of its first and last message in the order of the whole log.
        time: When it began, in seconds. In a log without times, the row of its first message.
        parent: The turn that it answers or continues, which is earlier and of the same conversation; or -1.
        is_reply: It answers someone else, and is a target for training or scoring.
        dropped: The number of other turns, by the reason that they are not replies.
        message_counts: How many messages the turn has.
        fingerprints: One for each message, in the order of the turns.
        author_checksums, conversation_checksums: The CRC-32 of each original name, which seeds its split.
        pseudonym_key: The key with which hashed names are written to outputs.
    """

    authors: list[str]
    conversations: pa.Array
    text: pa.Array
    author: np.ndarray
    conversation: np.ndarray
    in_group: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    time: np.ndarray
    parent: np.ndarray
    is_reply: np.ndarray
    message_counts: np.ndarray
    fingerprints: np.ndarray
    author_checksums: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    conversation_checksums: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    dropped: Counter[str] = field(default_factory=Counter)
    pseudonym_key: bytes = b""

    def get_texts(self, turns: np.ndarray) -> list[str]:
        """The text of each of the turn indices `turns`."""
        if len(turns) < MIN_TAKE_SIZE:
            return [self.text[turn].as_py() for turn in turns.tolist()]
        return list(self.text.take(turns).to_pylist())

    def get_author_name(self, turn: int) -> str:
        """The author of `turn` for a model's input, without a hash. Apps name unknown contacts by phone number."""
        return strip_name_hash(self.authors[self.author[turn]])

    def get_author_id(self, user: int) -> str:
        """The name of `authors[user]` for outputs, pseudonymized if it is private."""
        return pseudonymize_name(self.authors[user], self.pseudonym_key)

    def get_conversation_id(self, turn: int) -> str:
        """The name of the conversation of `turn` for outputs, pseudonymized if it is private."""
        return pseudonymize_name(str(self.conversations[self.conversation[turn]]), self.pseudonym_key)

    def drop_replies(self, mask: np.ndarray, reason: str) -> None:
        """Make the replies in `mask` context only, and count them in `dropped` under `reason`."""
        self.dropped[reason] += int((self.is_reply & mask).sum())
        self.is_reply = self.is_reply & ~mask


def make_turns(messages: pa.Table, pause: float, cleaning: Cleaning, mask_private: bool = True) -> Turns:
    """Merge each author's consecutive messages into turns, and link each turn to the one that it answers.

    Args:
        messages: The table that `read_messages` returns.
        pause: The maximum seconds between two messages of one turn.
        cleaning: `voice` leaves the text unchanged. `paper` is MCP's cleaning.
        mask_private: Redact PII in the text, and hash the names that hold any.
    """
    conversations = to_contiguous_array(messages["conversation"]).dictionary_encode()
    authors = to_contiguous_array(messages["author"]).dictionary_encode()
    conversation = np.asarray(conversations.indices)
    author = np.asarray(authors.indices)
    time, time_rank = _compute_times(messages["time"], conversation)
    if messages["time"].null_count == len(messages):
        pause = np.inf

    text_builder = MmapStringArrayBuilder()
    dropped = Counter[str]()
    turn_count = 0
    arrays: dict[str, list[np.ndarray]] = defaultdict(list)
    for rows in _split_into_blocks(conversation, time_rank):
        block = messages.select(["conversation", "id", "reply_to", "text"]).take(rows)
        block_turns = _merge_messages(
            block, conversation[rows], author[rows], time[rows], time_rank[rows], pause, cleaning, mask_private
        )
        block_turns.parent = np.where(block_turns.parent >= 0, block_turns.parent + turn_count, -1)
        turn_count += len(block_turns.text)
        dropped += block_turns.dropped
        text_builder.append(block_turns.text)
        for name, values in vars(block_turns).items():
            if isinstance(values, np.ndarray):
                arrays[name].append(values)

    columns: dict[str, Any] = {name: np.concatenate(arrays.pop(name)) for name in list(arrays)}
    author_names = authors.dictionary
    conversation_names = conversations.dictionary
    columns["author_checksums"] = compute_checksums(author_names.to_pylist())
    columns["conversation_checksums"] = compute_checksums(conversation_names.to_pylist())
    if mask_private:
        author_names = hash_private_names(author_names)
        conversation_names = hash_private_names(conversation_names)
    return Turns(author_names.to_pylist(), conversation_names, text_builder.finish(), **columns, dropped=dropped)


def _split_into_blocks(conversation: np.ndarray, time_rank: np.ndarray) -> list[np.ndarray]:
    """Sorted row indices, in blocks of whole conversations of about `BLOCK_ROWS`, which bounds temporary memory."""
    order = np.argsort(conversation * np.int64(len(time_rank)) + time_rank)
    conversation_ends = np.cumsum(np.bincount(conversation))
    min_block_ends = range(BLOCK_ROWS, len(order), BLOCK_ROWS)
    block_ends = np.unique(conversation_ends[np.searchsorted(conversation_ends, min_block_ends)])
    return [rows for rows in np.split(order, block_ends) if len(rows)]


def compute_checksums(texts: list[str]) -> np.ndarray:
    """The CRC-32 of each of `texts`."""
    return np.array([zlib.crc32(text.encode()) for text in texts], np.uint32)


def _merge_messages(
    messages: pa.Table,
    conversation: np.ndarray,
    author: np.ndarray,
    time: np.ndarray,
    time_rank: np.ndarray,
    pause: float,
    cleaning: Cleaning,
    mask_private: bool,
) -> Turns:
    """The turns of a block of sorted messages, without the names of authors and conversations."""
    message_count = len(conversation)
    indices = np.arange(message_count)
    local_conversation = conversation - conversation[0]
    starts_conversation = np.r_[True, conversation[1:] != conversation[:-1]]
    in_group = (_count_authors(local_conversation, author) > 2)[local_conversation]

    # Where a group links most messages, one without a link starts a thread. Elsewhere it follows the last message.
    has_link, target = resolve_links(messages)
    is_mostly_linked = 2 * np.bincount(local_conversation, has_link) > np.bincount(local_conversation) - 1
    is_threaded = in_group & is_mostly_linked[local_conversation]
    target = np.where(has_link, target, np.where(starts_conversation | is_threaded, _THREAD_START, indices - 1))

    same_author = author == np.roll(author, 1)
    same_thread = (target >= 0) & ((target == indices - 1) | (target == np.roll(target, 1)))
    within_pause = np.diff(time, prepend=0) <= pause
    starts_turn = starts_conversation | ~(same_author & same_thread & within_pause)

    starts = np.flatnonzero(starts_turn)
    offsets = np.r_[starts, message_count]
    target = target[starts]
    parent = np.where(target >= 0, np.cumsum(starts_turn)[target.clip(0)] - 1, -1)
    texts_by_turn = pa.LargeListArray.from_arrays(offsets, to_contiguous_array(messages["text"]))
    turns = Turns(
        authors=[],
        conversations=pa.array([]),
        text=pc.utf8_trim_whitespace(pc.binary_join(texts_by_turn, pa.scalar("\n", pa.large_string()))),
        author=author[starts],
        conversation=conversation[starts],
        in_group=in_group[starts],
        begins=time_rank[starts],
        ends=time_rank[offsets[1:] - 1],
        time=time[starts],
        parent=parent,
        is_reply=np.ones(len(starts), bool),
        message_counts=np.diff(offsets).astype(np.int32),
        fingerprints=fingerprint_messages(to_contiguous_array(messages["text"]), conversation, time),
    )
    if mask_private:
        turns.text = redact_turns(turns.text, parent)
    if cleaning == "paper":
        _clean_turns(turns)
    for code, reason in _DROP_REASONS.items():
        turns.drop_replies(target == code, reason)
    turns.drop_replies(turns.parent < 0, "answers a dropped turn")
    turns.drop_replies(turns.author == turns.author[parent], "follows its author's own turn")
    return turns


def _count_authors(conversation: np.ndarray, author: np.ndarray) -> np.ndarray:
    """The number of distinct authors in each conversation."""
    stride = np.int64(author.max()) + 1
    return np.bincount(np.unique(conversation * stride + author) // stride)


def _compute_times(column: pa.ChunkedArray, conversation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each message's time in seconds, and its rank in the order of time. Equal times keep the file's order."""
    rows = np.arange(len(column))
    has_time = np.asarray(column.is_valid())
    if not has_time.any():
        return rows.astype(float), rows
    time = np.asarray(column.cast(pa.int64()).fill_null(0)) / 1e6
    if not has_time.all():
        _fill_missing_times(time, has_time, conversation)
    is_reversed = _find_reversed_conversations(time, conversation)[conversation]
    order = np.r_[rows[~is_reversed], rows[is_reversed][::-1]]
    time_rank = np.empty_like(rows)
    by_time = np.argsort(time[order], kind="stable")
    time_rank[order[by_time]] = rows
    return time, time_rank


def _find_reversed_conversations(time: np.ndarray, conversation: np.ndarray) -> np.ndarray:
    """Whether each conversation is newest first: its times never rise and fall twice, or the log's only fall."""
    count = conversation.max() + 1
    gaps = np.where(np.diff(conversation) == 0, np.diff(time), 0)
    descents = np.bincount(conversation[1:][gaps < 0], minlength=count)
    ascents = np.bincount(conversation[1:][gaps > 0], minlength=count)
    is_log_reversed = descents.any() and not ascents.any()
    return np.asarray(is_log_reversed | ((descents > 1) & (ascents == 0)))


def _fill_missing_times(time: np.ndarray, has_time: np.ndarray, conversation: np.ndarray) -> None:
    """In place, give a message without a time that of the previous one in its conversation, or else of the next."""
    order = np.argsort(conversation, kind="stable")
    timed = np.flatnonzero(has_time[order])
    following = np.searchsorted(timed, np.arange(len(time)))
    previous = order[timed[(following - 1).clip(0)]]
    following = order[timed[following.clip(max=len(timed) - 1)]]
    has_previous = conversation[previous] == conversation[order]
    filled = np.where(has_previous, time[previous], time[following])
    is_missing = ~has_time[order]
    missing_rows = order[is_missing]
    time[missing_rows] = filled[is_missing]


def resolve_links(messages: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Whether each of `messages` has a `reply_to`, and the row of its target or a negative code for its problem."""
    message_count = len(messages)
    has_link = np.asarray(messages["reply_to"].is_valid())
    if not has_link.any():
        return has_link, np.full(message_count, _THREAD_START)
    ids = pa.chunked_array(messages["id"].chunks + messages["reply_to"].fill_null("").chunks)
    conversations = pa.chunked_array(messages["conversation"].chunks * 2)
    id_codes, target_codes = factorize_columns(conversations, ids).reshape(2, message_count)
    rows = np.arange(message_count)
    row_by_code = np.full(max(id_codes.max(), target_codes.max()) + 1, MISSING_TARGET)
    row_by_code[id_codes] = rows
    row_by_code[np.flatnonzero(np.bincount(id_codes) > 1)] = MISSING_TARGET  # a duplicate id is ambiguous
    target = row_by_code[target_codes]
    return has_link, np.select([target == rows, target > rows], [_SELF_LINK, _FORWARD_LINK], target)


def _clean_turns(turns: Turns) -> None:
    """Apply MCP's cleaning in place. A rejected turn is neither a reply nor a parent."""
    chunks = []
    for start in range(0, len(turns.text), CLEANING_CHUNK_SIZE):
        texts = turns.text[start : start + CLEANING_CHUNK_SIZE].to_pylist()
        chunks.append(pa.array(apply_paper_cleaning(texts, turns.dropped), pa.large_string()))
    turns.text = pa.concat_arrays(chunks)
    turns.is_reply = np.asarray(pc.not_equal(turns.text, ""))
    turns.parent = np.where(turns.is_reply[turns.parent], turns.parent, -1)

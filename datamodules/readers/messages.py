"""Converting the records of a table, a corpus or an export to a table of messages."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inrole.datamodules.readers import reddit
from inrole.datamodules.readers.columns import DEFAULT_COLUMN_NAMES, Columns
from inrole.datamodules.readers.dialogue_fields import check_unicode
from inrole.datamodules.readers.mmap_strings import BLOCK_ROWS, MmapStringArrayBuilder
from inrole.datamodules.readers.recipients import RecipientConversations
from inrole.datamodules.readers.statistics import ReadStatistics
from inrole.datamodules.readers.table import MESSAGE_SCHEMA, Message
from inrole.datamodules.readers.times import TimeColumn, TimeOptions

MAX_BUFFERED_ROWS = 2**16  # messages held as Python objects at once
_NULL_LINKS = {"", "null", "none", "nan", "na", "n/a", "\\n"}
_INTEGRAL_FLOAT = re.compile(r"-?[0-9]+\.0")  # pandas converts integer ids to floats if some are missing
_SCIENTIFIC_NUMBER = re.compile(r"[0-9](?:[.,][0-9]{1,5})?E\+([0-9]{2})")
_MIN_ROUNDED_EXPONENT = 6
_IGNORED_AUTHORS = {"[deleted]": "deleted account", "AutoModerator": "AutoModerator"}  # with the drop reason
_ABSENT = object()  # the key of a field that has no column


class _Layout(NamedTuple):
    """How to read the records that have one set of keys."""

    keys_by_field: dict[str, Any]
    keys: tuple[Any, ...]  # one for each of `DEFAULT_COLUMN_NAMES`
    is_reddit: bool


class MessageTable:
    """Collects messages, and drops and counts those without an author or a text.

    Args:
        columns: Maps each record's keys to fields.
        time_options: Settings for ambiguous times.
    """

    def __init__(self, columns: Columns, time_options: TimeOptions) -> None:
        self.columns = columns
        self.rows: list[tuple[Any, ...]] = []
        self.string_columns = {name: MmapStringArrayBuilder() for name in MESSAGE_SCHEMA.names if name != "time"}
        self.times = TimeColumn(time_options)
        self.recipients = RecipientConversations()
        self.hashes = array("q")  # of conversation and id, to find candidate duplicates
        self.row_count = 0
        self.sources_by_file_name: dict[str, str] = {}
        self.layouts: dict[tuple[Any, ...], _Layout] = {}

    def add_records(self, records: Iterable[Any], statistics: ReadStatistics) -> None:
        """Add the `records` of one file or split, and count them in `statistics`."""
        first_row = self.row_count
        self.layouts = {}
        file_name = PurePath(statistics.source).name
        first_source = self.sources_by_file_name.setdefault(file_name, statistics.source)
        if first_source != statistics.source:  # the same name in another directory
            file_name = statistics.source
        for record in records:
            try:
                if isinstance(record, Message):
                    self._add_message(record, file_name, statistics)
                else:
                    self._add_record(record, file_name, statistics)
            except ValueError as error:
                statistics.count_malformed(error)
        statistics.messages = self.row_count - first_row
        if self.layouts:
            self._check_required_columns(statistics.source)
        if not statistics.malformed:
            self.times.finish_file(statistics.source, self.times.options.unit if self.layouts else None)

    def _check_required_columns(self, source: str) -> None:
        for field in ("author", "text", *(field for field, name in self.columns.overrides.items() if name)):
            # Some records may lack a key, but not all.
            if not any(field in layout.keys_by_field for layout in self.layouts.values()):
                expected = self.columns.overrides.get(field, field)
                names = list(next(iter(self.layouts)))[:12]
                raise ValueError(f"{source} has no column {expected!r} among {names}. Set `columns` for {field}.")

    def _create_layout(self, names: tuple[Any, ...], statistics: ReadStatistics) -> _Layout:
        keys_by_field = self.columns.resolve_fields(names)
        used_keys = {*keys_by_field.values(), *(["title"] if "selftext" in names else [])}
        statistics.ignore_columns(name for name in names if name not in used_keys)
        keys = tuple(keys_by_field.get(field, _ABSENT) for field in DEFAULT_COLUMN_NAMES)
        self.layouts[names] = _Layout(keys_by_field, keys, reddit.has_reddit_columns(names))
        return self.layouts[names]

    def _add_record(self, record: Any, file_name: str, statistics: ReadStatistics) -> None:
        if not isinstance(record, dict | Mapping):
            raise ValueError(f"a message must be an object with keys, not {type(record).__name__}")
        names = tuple(record)
        layout = self.layouts.get(names) or self._create_layout(names, statistics)
        message_id, conversation, author, recipient, time, date, text, reply_to = map(record.get, layout.keys)
        message_id = _parse_name(message_id, "id")
        conversation = _parse_name(conversation, "conversation")
        author = _parse_name(author, "author")
        text = _parse_text(text)
        reply_to = _parse_name(reply_to, "reply_to")
        if reply_to and reply_to.lower() in _NULL_LINKS:
            reply_to = ""
        if layout.is_reddit or reply_to.startswith(reddit.PREFIXES):
            is_submission = "selftext" in record and not reply_to and "link_id" not in record
            has_link_column = layout.keys_by_field.get("conversation") in reddit.LINK_COLUMNS
            message_id, conversation, reply_to = reddit.prefix_ids(
                message_id, conversation, reply_to, is_submission, has_link_column
            )
            if layout.is_reddit:
                text = reddit.format_text(text, _parse_text(record.get("title")) if is_submission else None)
        if _is_dropped(author, text, statistics):
            return
        if not conversation and "recipient" in layout.keys_by_field:
            recipients = recipient if isinstance(recipient, list) else [recipient]
            recipient = ", ".join(_parse_name(name, "recipient") for name in recipients)
            conversation = self.recipients.get_key(file_name, author, recipient, layout.keys_by_field["recipient"])
        self.times.append(time, date, statistics)
        self._append_row(message_id, conversation or file_name, author, text, reply_to)

    def _add_message(self, message: Message, file_name: str, statistics: ReadStatistics) -> None:
        author = _parse_text(message.author, "author")
        text = _parse_text(message.text)
        if not _is_dropped(author, text, statistics):
            message_id = _parse_text(message.id, "id")
            conversation = _parse_name(message.conversation, "conversation")
            reply_to = _parse_text(message.reply_to, "reply_to")
            self.times.append(message.time, None, statistics)
            self._append_row(message_id, conversation or file_name, author, text, reply_to)

    def _append_row(self, message_id: str, conversation: str, author: str, text: str, reply_to: str) -> None:
        self.rows.append((message_id or f"#{self.row_count}", conversation, author, text, reply_to or None))
        self.row_count += 1
        if len(self.rows) == MAX_BUFFERED_ROWS:
            self._flush_rows()

    def _flush_rows(self) -> None:
        if self.rows:
            columns = dict(zip(self.string_columns, zip(*self.rows, strict=True), strict=True))
            self.hashes.extend(map(hash, zip(columns["conversation"], columns["id"], strict=True)))
            for name, builder in self.string_columns.items():
                builder.append(pa.array(columns[name], pa.large_string()))
            self.rows = []

    def build_table(self, statistics: ReadStatistics) -> pa.Table:
        """Return all messages without duplicates, which are counted in `statistics`."""
        self._flush_rows()
        time = self.times.build_array(statistics.source)
        columns = {name: builder.finish() for name, builder in self.string_columns.items()}
        columns["conversation"] = self.recipients.resolve_conversations(columns["conversation"], statistics)
        table = pa.table(columns | {"time": time}, MESSAGE_SCHEMA)
        is_duplicate = _find_duplicates(table, np.frombuffer(self.hashes, np.int64))
        if count := int(is_duplicate.sum()):
            statistics.dropped["repeated message"] += count
            statistics.messages = len(table) - count
            table = _filter_table(table, ~is_duplicate)
        return table


def factorize_columns(*columns: pa.ChunkedArray) -> np.ndarray:
    """An integer code for each row's combination of values in `columns`, numbered in order of first appearance."""
    joined = pc.binary_join_element_wise(*columns, pa.scalar("\0", pa.large_string()))
    return np.asarray(joined.combine_chunks().dictionary_encode().indices)


def _find_duplicates(table: pa.Table, hashes: np.ndarray) -> np.ndarray:
    """A mask of the messages that have the id, author and text of an earlier one, as where two exports overlap."""
    sorted_hashes = np.sort(hashes)
    is_repeat = sorted_hashes[1:] == sorted_hashes[:-1]
    repeated_hashes = sorted_hashes[1:][is_repeat]
    candidates = np.flatnonzero(np.isin(hashes, repeated_hashes))
    is_duplicate = np.zeros(len(table), bool)
    if len(candidates):
        codes = factorize_columns(*table.select(["conversation", "id", "author", "text"]).take(candidates).columns)
        _, first_occurrences = np.unique(codes, return_index=True)
        is_duplicate[np.delete(candidates, first_occurrences)] = True
    return is_duplicate


def _filter_table(table: pa.Table, mask: np.ndarray) -> pa.Table:
    columns = {"time": table["time"].filter(mask)}
    for name in {*table.column_names} - columns.keys():
        builder = MmapStringArrayBuilder()
        for start in range(0, len(table), BLOCK_ROWS):
            builder.append(table[name].chunk(0)[start : start + BLOCK_ROWS].filter(mask[start : start + BLOCK_ROWS]))
        columns[name] = builder.finish()
    return pa.table(columns, MESSAGE_SCHEMA)


def _is_dropped(author: str, text: str, statistics: ReadStatistics) -> bool:
    """Whether a message lacks its `author` or `text`. If so, it is counted in `statistics`."""
    if not text.strip():
        statistics.count_dropped("no text")
    elif not author or author in _IGNORED_AUTHORS or text in reddit.DELETED_TEXTS:
        statistics.count_dropped(_IGNORED_AUTHORS.get(author, "deleted text" if author else "no author"))
    else:
        return False
    return True


def _parse_text(value: Any, name: str = "text") -> str:
    if isinstance(value, str):
        return value if value.isascii() else check_unicode(value, name)
    if value is None or value != value:  # NaN
        return ""
    if not isinstance(value, int | float):
        raise ValueError(f"`{name}` must hold text or a number, not {type(value).__name__}")
    return str(value)


def _parse_name(value: Any, name: str) -> str:
    if value is None:
        return ""
    if type(value) is str and value.isascii() and value.isalnum():  # most ids, which need none of the steps below
        return value
    text = _parse_text(value, name).strip()
    if not text.isascii():
        return unicodedata.normalize("NFC", text)
    if "E+" in text and (number := _SCIENTIFIC_NUMBER.fullmatch(text)):
        if int(number[1]) >= _MIN_ROUNDED_EXPONENT:
            raise ValueError(f"a spreadsheet has rounded the {name} {text!r}. Format its column as text")
        text = str(float(text.replace(",", ".")))
    return text[:-2] if text.endswith(".0") and _INTEGRAL_FLOAT.fullmatch(text) else text

"""The files that evaluation reads and writes."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch

from inrole.datamodules.readers.dialogue_fields import check_unicode
from inrole.datamodules.readers.files import NO_HEADER
from inrole.datamodules.readers.sources import SourceFinder
from inrole.metrics.persona import split_persona
from inrole.metrics.suite import ROW_NAMES, Scores, get_speaker_texts
from inrole.utils.atomic_io import write_atomically

FORMAT_VERSION = 1
MAX_TEXT_LENGTH = 2**17
RECORD_KINDS = ("results", "audit", "history-length", "profiles")
SUMMED_HITS_VARIANT = "|hits_at_1:summed"

Row = dict[str, Any]

log = logging.getLogger(__name__)


@dataclass
class Record:
    """One of a run's JSON files.

    Attributes:
        path: The file.
        name: The run's name from `NAME=PATH`, or an empty string.
        content: The parsed JSON.
    """

    path: Path
    name: str
    content: dict[str, Any]

    @property
    def run_path(self) -> Path:
        """The file's directory, or its path without the suffix if several runs share that directory."""
        path = self.path.resolve()
        return path.parent if self.path.stem in RECORD_KINDS else path.with_suffix("")

    def __getitem__(self, key: str) -> Any:
        if key not in self.content:
            raise ValueError(f"{self.path} is damaged: it has no {key!r}.")
        return self.content[key]

    def read_rows(self, kind: str) -> list[Row]:
        """Read the rows of `kind`: `predictions` or `scores` of a results file, or `examples` of an audit."""
        if kind == "examples":
            return list(self[kind])
        path = self.path.with_name(self["files"][kind])
        try:
            rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        if len(rows) != self["signature"]["count"]:
            raise ValueError(f"{path} has {len(rows):,} lines, but {self['signature']['count']:,} were written.")
        return rows


def find_records(runs: Sequence[str | Path | Record], kinds: Sequence[str] = RECORD_KINDS) -> list[Record]:
    """Load records, each file once.

    Args:
        runs: Records, files, or directories to search recursively. `NAME=PATH` names the records under a path.
        kinds: The kinds of record to return.
    """
    records = [run for run in runs if isinstance(run, Record) and run["kind"] in kinds]
    for run in runs:
        if not isinstance(run, Record):
            records += _load_records(str(run), kinds)
    return list({record.path.resolve(): record for record in records}.values())


def _load_records(run: str, kinds: Sequence[str]) -> list[Record]:
    name = ""
    location = run
    if "=" in run and not Path(run).exists():
        name, _, location = run.partition("=")
    root = Path(location)
    paths = [root] if root.is_file() else sorted(path for kind in kinds for path in root.rglob(f"{kind}*.json"))
    records = [Record(path, name, _read_record(path)) for path in paths]
    records = [record for record in records if record.content.get("kind") in kinds]
    if not records:
        expected = " or ".join(f"{kind}.json" for kind in kinds)
        raise FileNotFoundError(f"{location} holds no {expected}. Pass the directory that `inrole test` printed.")
    return records


def label_records(records: Sequence[Record]) -> list[str]:
    """Return a distinct label for each of `records`: its name, or else its path relative to their common parent."""
    root = os.path.commonpath([record.run_path.parent for record in records])
    labels: list[str] = []
    for record in records:
        relative_path = str(record.run_path.relative_to(root))
        labels.append(f"{record.name} ({relative_path})" if record.name in labels else record.name or relative_path)
    return labels


def _read_record(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a results file, or is damaged: {error}") from error
    if not isinstance(content, dict) or content.get("kind") not in RECORD_KINDS:
        return {}
    if content.get("format") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {content.get('format')!r}; this inrole reads {FORMAT_VERSION}. Upgrade inrole."
        )
    _migrate_hits_at_1(content)
    return content


def _migrate_hits_at_1(content: dict[str, Any]) -> None:
    """Rename `hits_at_1` in a record whose signature says that it was ranked by summed log-probability."""
    signature = content.get("signature")
    if not isinstance(signature, dict) or not str(signature.get("variants")).endswith(SUMMED_HITS_VARIANT):
        return
    signature["variants"] = signature["variants"].removesuffix(SUMMED_HITS_VARIANT)
    scores = content.get("scores")
    if isinstance(scores, dict) and "hits_at_1" in scores:
        scores["hits_at_1_summed"] = scores.pop("hits_at_1")


def get_unused_path(path: Path) -> Path:
    """Return `path`, with a number appended to its stem if it exists."""
    candidates = (path.with_stem(f"{path.stem}-{n}") if n else path for n in count())
    return next(candidate for candidate in candidates if not candidate.exists())


def write_record(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    """Write a JSON record atomically.

    Args:
        path: The output file.
        kind: One of `RECORD_KINDS`.
        content: The record's keys, other than `kind` and `format`.
    """
    record = {"kind": kind, "format": FORMAT_VERSION, **content}
    write_text(path, [json.dumps(record, ensure_ascii=False, indent=1, default=str)])


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write `rows` to `path` atomically, as JSON Lines."""
    write_text(path, (json.dumps(row, ensure_ascii=False) for row in rows))


def write_text(path: Path, lines: Iterable[str]) -> None:
    """Write `lines` to `path` atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(line + "\n" for line in lines)


def get_example_key(row: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the key that identifies the example of `row` in every run on the same data."""
    return (row["message"],) if "message" in row else (row["dialogue"], row["turn"])


def hash_test_data(rows: Sequence[Mapping[str, Any]]) -> str:
    """Hash the references and speaker texts of `rows`, independently of the order of rows and of sentences."""
    lines = sorted(json.dumps([row["reference"], sorted(get_speaker_texts(row))]) for row in rows)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def iter_score_rows(predictions: Sequence[Row], scores: Scores) -> Iterator[Row]:
    """Yield the identifying keys of each of `predictions`, with its values from the columns of `scores`."""
    columns = {name: column.tolist() for name, column in scores.columns.items()}
    for i, row in enumerate(predictions):
        identifiers = {name: row[name] for name in ROW_NAMES if name in row}
        yield identifiers | {name: values[i] for name, values in columns.items()}


def parse_scores(rows: Sequence[Row]) -> Scores:
    """Rebuild `Scores` from `rows` that `iter_score_rows` yielded."""
    names = [name for name, value in rows[0].items() if isinstance(value, float | list)]
    return Scores({name: torch.tensor([row[name] for row in rows], dtype=torch.float64) for name in names})


def read_predictions(source: str | Path) -> list[Row]:
    """Read the predictions of any system from `source`, in JSON Lines or another tabular format."""
    rows = []
    unanswered_count = 0
    finder = SourceFinder(lambda names: {"prediction", "reference"} <= {name.strip().lower() for name in names})
    for records, statistics, _ in finder.parts(Path(source)):
        for record in records:
            if isinstance(record, Mapping) and record.get("unanswered") is True:
                unanswered_count += 1
                continue
            try:
                rows.append(_parse_prediction(record))
            except ValueError as error:
                statistics.count_malformed(error)
        if NO_HEADER in statistics.first_problem:
            raise ValueError(f"Cannot score {statistics.source}: no line names the columns prediction and reference.")
        if statistics.malformed:
            error_count = statistics.dropped["malformed"]
            raise ValueError(
                f"Cannot score {statistics.source}: {error_count:,} malformed. First, at {statistics.first_problem}."
            )
    if unanswered_count:
        log.warning("Skipped %d predictions that are marked `unanswered`, and have no reference.", unanswered_count)
    if not rows:
        raise ValueError(f"Cannot score {source}: it holds no predictions.")
    return rows


def _parse_prediction(record: Any) -> Row:
    if not isinstance(record, Mapping):
        raise ValueError(f"a row must be an object with keys, not {type(record).__name__}")
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    row: Row = {name: _parse_text(fields.get(name), name) for name in ("prediction", "reference")}
    for name in ("persona", "history", "own_history"):
        value = fields.get(name)
        if isinstance(value, list):
            row[name] = [_parse_text(text, name) for text in value]
        elif value is not None:
            row[name] = split_persona(_parse_text(value, name))
    return row


def _parse_text(value: Any, name: str) -> str:
    if value is None:
        raise ValueError(f"`{name}` is missing or null")
    is_nan = isinstance(value, float) and math.isnan(value)
    if is_nan or not isinstance(value, str | int | float):
        raise ValueError(f"`{name}` must be a text, not {str(value)[:40]}")
    if len(str(value)) > MAX_TEXT_LENGTH:  # the cost of ROUGE-L is quadratic in the length
        raise ValueError(f"`{name}` has {len(str(value)):,} characters, over the limit of {MAX_TEXT_LENGTH:,}")
    return check_unicode(str(value), name)

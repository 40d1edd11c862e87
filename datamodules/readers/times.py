"""Building the time column of a message table, in microseconds since the Unix epoch. The default zone is UTC."""

import re
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inrole.datamodules.readers import date_order, time_numbers
from inrole.datamodules.readers.date_order import Order
from inrole.datamodules.readers.statistics import ReadStatistics
from inrole.datamodules.readers.time_numbers import DAY_MICROSECONDS, TimeUnit
from inrole.datamodules.readers.time_text import NumericDate, parse_time_text
from inrole.datamodules.readers.time_zones import Zone, resolve_zone

_MISSING = np.iinfo(np.int64).min
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_EPOCH_ORDINAL = _EPOCH.toordinal()
_MICROSECOND = timedelta(microseconds=1)
_MAX_MICROSECONDS = 2.5e17  # the year 9892
_PLACEHOLDER_YEARS = (1899, 1900, 1904)
_NUMBER = re.compile(r"-?[0-9]+(?:[.,][0-9]*)?(?P<exponent>[eE]\+?[0-9]+)?")
_GROUPED_NUMBER = re.compile(r"[0-9]{1,3}(?P<separator>[,.'’\s])[0-9]{3}(?:(?P=separator)[0-9]{3})+(?:[.,][0-9]+)?")
_DOTTED_CLOCK = re.compile(r"[0-9]{1,2}\.[0-5][0-9]\.[0-5][0-9](?:\s?[AaPp]\.?[Mm]\.?)?")
_MIN_SIGNIFICANT_DIGITS = 7
_NULL_TEXTS = frozenset(("", "null", "none", "nan", "nat", "na", "n/a", "#n/a", "\\n", "-"))


@dataclass(frozen=True)
class TimeOptions:
    """Settings for times that the data leaves ambiguous.

    Attributes:
        day_first: Whether a date such as 3/4/2024 has its day first, or its month.
        year_first: Whether a date such as 24/03/04 has its year first.
        unit: The unit of a time that is a number. `days` is a spreadsheet's, and `digits` is as in 20240304 or 9.15.
        zones: An offset or IANA name for each zone abbreviation, such as `{"CST": "+08:00"}`.
    """

    day_first: bool | None = None
    year_first: bool = False
    unit: TimeUnit | None = None
    zones: Mapping[str, str] = field(default_factory=dict)

    @property
    def date_order(self) -> Order | None:
        """The order that the settings request, if any."""
        if self.year_first:
            return "year"
        if self.day_first is None:
            return None
        return "day" if self.day_first else "month"


class _Numbers:
    """Numbers whose unit depends on the rest of their column."""

    def __init__(self) -> None:
        self.rows = array("q")
        self.values = array("d")

    def append(self, row: int, value: float) -> None:
        self.rows.append(row)
        self.values.append(value)


class TimeColumn:
    """Parses one time per row. A row's time is a sum, to which each deferred part is added once it is resolved.

    Args:
        options: Settings for ambiguous times.
    """

    def __init__(self, options: TimeOptions) -> None:
        self.options = options
        self._microseconds = array("q")
        self._missing_rows = array("q")
        self._zones: dict[str, Zone] = {}
        self._rows_by_zone: dict[ZoneInfo, array[int]] = defaultdict(lambda: array("q"))
        self._rows_by_date: dict[NumericDate, array[int]] = {}
        self._date_locations: dict[NumericDate, str] = {}
        self._start_file()

    def _start_file(self) -> None:
        self._timestamps = _Numbers()
        self._date_numbers = _Numbers()
        self._clocks = _Numbers()
        self._rows_without_clock = array("q")
        self._has_time = False
        self._has_date_text = False

    def append(self, value: Any, date_value: Any, statistics: ReadStatistics) -> None:
        """Add a row.

        Args:
            value: The cell of the time column: a timestamp, a time of day, or `None`.
            date_value: The cell of the date column, or `None`.
            statistics: Gives the location for a later error.
        """
        row = len(self._microseconds)
        self._microseconds.append(_MISSING)
        value = _parse_cell(value)
        if value is None:
            if date_value is not None and self._add_date(row, date_value, 0, statistics, keep_clock=True):
                self._rows_without_clock.append(row)
            return
        self._has_time = True
        if isinstance(value, float):
            if date_value is not None and time_numbers.is_clock_number(value):
                self._add_clock(row, date_value, 0, statistics)
                self._clocks.append(row, value)
            else:
                self._microseconds[row] = 0
                self._timestamps.append(row, value)
        elif isinstance(value, str):
            if date_value is not None and _DOTTED_CLOCK.fullmatch(value):  # by itself it would be a date
                value = value.replace(".", ":", 2)
            day, clock = parse_time_text(value)
            microseconds = self._apply_zone(row, *clock)
            if day is None or (date_value is not None and _is_placeholder(day)):
                self._add_clock(row, date_value, microseconds, statistics)
            else:
                self._add_day(row, day, microseconds, statistics)
        elif date_value is not None and _is_placeholder(value):
            self._add_clock(row, date_value, _to_microseconds(value) % DAY_MICROSECONDS, statistics)
        else:
            self._has_date_text = True
            self._microseconds[row] = _to_microseconds(value)

    def _add_clock(self, row: int, date_value: Any, microseconds: int, statistics: ReadStatistics) -> None:
        if not self._add_date(row, date_value, microseconds, statistics, keep_clock=False):
            raise ValueError("a time of day lacks its day. In `columns`, set date=NAME, or time= to ignore the times")

    def _add_date(self, row: int, value: Any, microseconds: int, statistics: ReadStatistics, keep_clock: bool) -> bool:
        """Set a row to the date cell `value` plus `microseconds`, and return whether the cell has a date."""
        value = _parse_cell(value)
        if value is None:
            return False
        if isinstance(value, float):
            self._microseconds[row] = microseconds
            self._date_numbers.append(row, value if keep_clock else value // 1)
        elif isinstance(value, str):
            day, clock = parse_time_text(value)
            if day is None:
                raise ValueError(f"the date {value[:40]!r} lacks its day")
            self._add_day(row, day, self._apply_zone(row, *clock) if keep_clock else microseconds, statistics)
        elif keep_clock:
            self._microseconds[row] = _to_microseconds(value)
        else:
            self._add_day(row, value.date(), microseconds, statistics)
        return True

    def _add_day(self, row: int, day: date | NumericDate, microseconds: int, statistics: ReadStatistics) -> None:
        self._has_date_text = True
        if isinstance(day, date):
            self._microseconds[row] = microseconds + _get_midnight(day)
            return
        self._microseconds[row] = microseconds
        if day not in self._rows_by_date:
            self._rows_by_date[day] = array("q")
            self._date_locations[day] = f"{statistics.source}, {statistics.location}"
        self._rows_by_date[day].append(row)

    def _apply_zone(self, row: int, microseconds: int, name: str) -> int:
        """Convert a time of day to UTC. The offset of an IANA zone depends on the date, so it is deferred."""
        if not name:
            return microseconds
        if name not in self._zones:
            self._zones[name] = resolve_zone(name, self.options.zones)
        zone = self._zones[name]
        if isinstance(zone, ZoneInfo):
            self._rows_by_zone[zone].append(row)
            return microseconds
        return microseconds - zone.utcoffset(None) // _MICROSECOND

    def finish_file(self, source: str, unit: TimeUnit | None) -> None:
        """Resolve the numbers of the file `source`, which are in `unit`, or else in the one that is inferred."""
        try:
            if self._timestamps.rows:
                numbers = np.asarray(self._timestamps.values)
                self._add_times(self._timestamps, time_numbers.convert_timestamps(numbers, unit, self._has_date_text))
            if self._date_numbers.rows:
                numbers = np.asarray(self._date_numbers.values)
                date_unit = None if self._has_time else unit
                self._add_times(self._date_numbers, time_numbers.convert_timestamps(numbers, date_unit, True))
            if self._clocks.rows:
                self._add_times(self._clocks, time_numbers.convert_clocks(np.asarray(self._clocks.values), unit))
        except ValueError as error:
            raise ValueError(f"Cannot use {source}: {error}.") from None
        if self._has_time:  # midnight would move such a row ahead of the others of its day
            self._missing_rows.extend(self._rows_without_clock)
        self._start_file()

    def _add_times(self, numbers: _Numbers, times: np.ndarray) -> None:
        rows = np.asarray(numbers.rows)
        is_missing = np.isnan(times)
        if (np.abs(times) > _MAX_MICROSECONDS).any():
            raise ValueError("its times are out of range for their unit")
        timed_rows = rows[~is_missing]
        rounded_times = np.round(times[~is_missing]).astype(np.int64)
        np.asarray(self._microseconds)[timed_rows] += rounded_times
        self._missing_rows.extend(rows[is_missing].tolist())

    def build_array(self, source: str) -> pa.Array:
        """Resolve the dates and zones of all files of `source`, and return the column."""
        values = np.asarray(self._microseconds)
        if self._rows_by_date:
            order = self.options.date_order or self._infer_date_order(values, source)
            for day, rows in self._rows_by_date.items():
                parsed = date_order.parse_gregorian_date(day.fields, order)
                if parsed is None:
                    location = self._date_locations[day]
                    raise ValueError(f"Cannot use {location}: {day.text!r} is not a time with the {order} first.")
                values[rows] += _get_midnight(parsed)
        for zone, rows in self._rows_by_zone.items():
            local_times = pa.array(values[rows], pa.timestamp("us"))
            times = pc.assume_timezone(local_times, zone.key, ambiguous="earliest", nonexistent="latest")
            values[rows] = times.cast(pa.int64())
        values[self._missing_rows] = _MISSING
        return pa.array(values, pa.timestamp("us", "UTC"), mask=values == _MISSING)

    def _infer_date_order(self, clocks: np.ndarray, source: str) -> Order:
        """`clocks` has each row's time of day. Its direction within a day shows whether the newest row is first."""
        days = list(self._rows_by_date)
        direction = sum(np.sign(np.diff(clocks[rows])).sum() for rows in self._rows_by_date.values())
        dates = list(dict.fromkeys(day.fields for day in days))
        if direction < 0:
            dates.reverse()
        is_dotted = all("." in day.text for day in days)
        orders = date_order.infer_date_orders(dates, date_order.parse_gregorian_date, is_dotted, is_sorted=False)
        if not orders:
            self._raise_date_conflict(source)
        try:
            return date_order.select_date_order(orders, days[0].text)
        except ValueError as error:
            raise ValueError(f"Cannot use {source}: {error}.") from None

    def _raise_date_conflict(self, source: str) -> None:
        """Name a date that is invalid, or else two dates that need different orders."""
        examples: dict[Order, str] = {}
        for day, location in self._date_locations.items():
            orders = [order for order in date_order.ORDERS if date_order.parse_gregorian_date(day.fields, order)]
            if not orders:
                raise ValueError(f"Cannot use {location}: {day.text!r} is not a time.")
            if orders[:2] != ["day", "month"]:
                examples.setdefault(orders[0], day.text)
        if "day" in examples and "month" in examples:
            raise ValueError(
                f"Cannot use {source}: its dates put the day first in {examples['day']} and second in "
                f"{examples['month']}."
            )


def parse_datetime(text: str) -> datetime:
    """Parse `text`, whose date is unambiguous, to a naive datetime. One with an offset is converted to UTC."""
    day, clock = parse_time_text(text)
    if not isinstance(day, date):
        raise ValueError(f"{text[:40]!r} is not a time with a four-digit year or the name of a month")
    moment = _EPOCH + timedelta(microseconds=_get_midnight(day) + clock.microseconds)
    if clock.zone:
        return moment.replace(tzinfo=resolve_zone(clock.zone, {})).astimezone(UTC).replace(tzinfo=None)
    return moment


def _parse_cell(value: Any) -> float | datetime | str | None:
    """Convert a cell to a number, a datetime, text in another format than ISO 8601, or `None` if it is empty."""
    if isinstance(value, str):
        return _parse_text_cell(value.strip())
    if isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e20:
        return float(value)
    if value is None or value != value:  # NaN or NaT
        return None
    if isinstance(value, datetime):
        return value
    if isinstance(value, date | time | timedelta | Decimal):
        return _parse_text_cell(str(value))
    raise ValueError(f"{str(value)[:40]!r} is not a time")


def _parse_text_cell(text: str) -> float | datetime | str | None:
    if text[4:5] == "-":
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            return text
    if ":" in text and text[8:9] != "T":
        return text
    if number := _NUMBER.fullmatch(text):
        if number["exponent"] and number.start("exponent") <= _MIN_SIGNIFICANT_DIGITS:
            raise ValueError(f"a spreadsheet has rounded the time {text!r}. Format its column as text")
        return _parse_cell(float(text.replace(",", ".")))
    if number := _GROUPED_NUMBER.fullmatch(text):
        return _parse_text_cell(text.replace(number["separator"], ""))
    if text.lower() in _NULL_TEXTS:
        return None
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return text


def _is_placeholder(day: date | NumericDate) -> bool:
    """A spreadsheet dates a time of day at the start of its calendar."""
    year = day.year if isinstance(day, date) else day.fields[2]
    return year in _PLACEHOLDER_YEARS


def _get_midnight(day: date) -> int:
    return (day.toordinal() - _EPOCH_ORDINAL) * DAY_MICROSECONDS


def _to_microseconds(moment: datetime) -> int:
    return (moment - (_UTC_EPOCH if moment.tzinfo else _EPOCH)) // _MICROSECOND

"""Parse dates and times as days since 1970, in local time as written. A UTC offset is ignored."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forebay._system.arrays import Array
from forebay.data.tables import cells
from forebay.data.tables.schema import KNOTS, ORDERS

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_NAMED = (
    r"(?P<month>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
)
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
)
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"(?P<first>\d\d?)[-/.](?P<next>\d\d?)[-/.]{_YEAR}",
    rf"{_DAY}\.?[-/ ]?{_NAMED},?[-/ ]?{_YEAR}",
    rf"{_NAMED}[- ]{_DAY},?[- ]{_YEAR}",
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
    rf"{_NAMED}[- ](?P<year>\d{{4}})",
)
_PATTERNS = [*(rf"^{_WEEKDAY}{date}(?:(?:t|,? +){_CLOCK})?$" for date in _DATES), f"^{_CLOCK}$"]
_DEFAULTS = {"year": 1970, "month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0}
_FIRST_SHORT_YEAR = 69  # As POSIX has it.
_THURSDAY = 3


def as_days(column: Any) -> Array:
    """Parse a column once for each of `ORDERS`. Empty cells give NaN, and non-dates infinity.

    A time without a date falls on 1 January 1970.
    """
    encoded = pc.ascii_lower(cells.as_text(column)).dictionary_encode()
    text = encoded.dictionary
    days = np.full((len(ORDERS), len(text)), np.inf)
    days[:, pc.is_in(text, pa.array(cells.NO_NUMBER)).to_numpy(zero_copy_only=False)] = np.nan
    unparsed = np.flatnonzero(np.isinf(days[0]))
    for pattern in _PATTERNS:
        parts = pc.extract_regex(text.take(unparsed), pattern)
        if (is_match := parts.is_valid().to_numpy(zero_copy_only=False)).any():
            days[:, unparsed[is_match]], unparsed = _days(parts.drop_null()), unparsed[~is_match]
    return days[:, encoded.indices.to_numpy()]


def _days(matches: Any) -> list[Array]:
    parts = {field.name: matches.field(field.name) for field in matches.type}

    @functools.cache
    def number(name: str) -> Any:
        if name not in parts:
            return np.full(len(matches), float(_DEFAULTS[name]))
        if (named := pc.index_in(parts[name], pa.array(_MONTHS))).null_count == 0:
            return named.to_numpy() + 1.0
        return pc.utf8_lpad(parts[name], 1, "0").cast(pa.float64()).to_numpy()

    year, hour, minute, second = map(number, ("year", "hour", "minute", "second"))
    year = year + (year < 100) * np.where(year < _FIRST_SHORT_YEAR, 2000, 1900)
    half = parts["half"].to_numpy(zero_copy_only=False)
    is_time = (hour <= np.where(half == "", 24, 12)) & (minute < 60) & (second < 61)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    time = np.where(is_time, ((second / 60 + minute) / 60 + hour) / 24, np.inf)
    names = [("first", "next"), ("next", "first")] if "first" in parts else [("day", "month")] * 2
    return [_day_number(year, number(month), number(day)) + time for day, month in names]


def _day_number(year: Array, month: Array, day: Array) -> Array:
    first, after = _span(((year - 1970) * 12 + month - 1).astype(np.int64).astype("M8[M]"))
    is_date = (month >= 1) & (month <= 12) & (day >= 1) & (day <= after - first)
    return np.where(is_date, first + day - 1, np.inf)


def _span(periods: Array) -> list[Array]:
    """The first day of each month or year, and that of the next."""
    return [(periods + step).astype("M8[D]").astype(np.int64) for step in (0, 1)]


def phase(days: Array, period: str) -> Array:
    """The position of each finite date in a cycle, from 0 up to the cycle's number of `KNOTS`."""
    midnights = np.floor(days).astype(np.int64)
    if period == "day":
        return (days - midnights) * KNOTS[period]
    if period == "week":
        return (midnights + _THURSDAY) % KNOTS[period]
    first, after = _span(midnights.astype("M8[D]").astype("M8[Y]" if period == "year" else "M8[M]"))
    scale = KNOTS[period] / (after - first) if period == "year" else 1
    return (midnights - first) * scale


def calendar(days: Array) -> Array:
    """Number each date in two ways, as "25 December" and as "fourth Thursday of November".

    Holidays follow one or the other, and are too brief for the yearly cycle to show. The result is
    N×2 and counts from 1, with 0 for NaN.
    """
    known = np.where(np.isnan(days), 0, days)
    month = np.floor(known).astype(np.int64).astype("M8[D]").astype("M8[M]").astype(np.int64) % 12
    day = phase(known, "month")
    entries = 31 * month + day, 12 * 31 + 35 * month + day // 7 * 7 + phase(known, "week")
    return np.where(np.isnan(days), 0, np.add(entries, 1)).T

"""Dates, times of day and durations, whether they are stored as such or written as text.

Each cell is read by itself, as a clock on the wall would show it: a time zone is not converted.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbound.sim.data.curator import Array
from fedbound.sim.data.names import once_each
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import Flags, first
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.column import Column
from fedbound.sim.errors import InputError

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_DAYS, _DAYS_TO_2020 = 365.2425, 18_262  # days are counted from Thursday, 1 January 1970
_PIVOT = 40  # a year of two digits is from 1940 to 2039, which suits both births and due dates

_NAME = rf"(?P<name>{numerals.MONTH})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR, _ANY_YEAR = r"(?P<year>(?:19|20)\d\d)", r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_SECONDS, _HALF = r"(?P<second>[0-5]\d(?:\.\d+)?)", r" ?(?P<half>[ap])\.?m\.?"
_CLOCK = rf"(?P<hour>\d{{1,3}}):(?P<minute>[0-5]\d)(?::{_SECONDS})?(?:{_HALF})?"
_ZONE = r"(?: ?(?:z|utc|[a-z]{1,3}t))?(?: ?[-+]\d\d(?::?\d\d)?)?(?: [a-z]{3,4})?"
_DATES = [
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<one>\d\d?)[-/.](?P<other>\d\d?)[-/.](?P<year>\d{4})",
    r"(?P<one>\d\d?)/(?P<other>\d\d?)/(?P<year>\d\d)",
    r"(?P<one>\d\d)\.(?P<other>\d\d)\.(?P<year>\d\d)",  # unlike 1.2.10, which is a version
    rf"{_DAY}\.?[-/ ]?{_NAME}[-/, ]*{_ANY_YEAR}",
    rf"{_NAME}[-/ ]{_DAY},?[-/ ]{_ANY_YEAR}",
    rf"{_YEAR}[-/ ]{_NAME}(?:[-/ ]{_DAY})?",
]
_SPELLINGS = [
    *(rf"{_WEEKDAY}{date}(?:(?:t|,? +| at ){_CLOCK}{_ZONE})?" for date in _DATES),
    rf"{_CLOCK}{_ZONE}",
    rf"(?P<hour>\d\d?){_HALF}",
    rf"(?P<span>-?\d{{1,9}}) days?(?:,? \+?{_CLOCK})?",
    rf"{_WEEKDAY}{_NAME} +{_DAY} {_CLOCK}{_ZONE} {_YEAR}",
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)(?:t(?P<hour>\d\d)(?P<minute>\d\d){_SECONDS}?{_ZONE})?",
    rf"{_YEAR}[-/m](?P<month>\d\d)",
    rf"(?P<month>\d\d?)/{_YEAR}",
    rf"{_NAME}[-/, ]*{_YEAR}",
    rf"{_YEAR}[-/ ]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[-/ ]{_YEAR}",
]


class Times(NamedTuple):
    """What each cell says about time. All of it is NaN for a cell that says nothing."""

    month_first: Array  # its date in days, if 01/02 is in January
    day_first: Array  # the same, if it is in February
    hours: Array  # since midnight, or in all for a duration
    lasts: Flags  # whether it is a duration

    @property
    def dated(self) -> Flags:
        return ~(np.isnan(self.month_first) & np.isnan(self.day_first))


def holds_times(cells: pa.ChunkedArray) -> bool:
    """Return whether a column is stored as dates, times or durations."""
    return pa.types.is_temporal(cells.type) and not pa.types.is_interval(cells.type)


def read_times(cells: pa.ChunkedArray) -> Times:
    """Read a column of a temporal type, or of trimmed text in any of the usual spellings."""
    if holds_times(cells):
        return _stored(cells)
    distinct, rows = once_each(cells)
    found, left = np.full((4, len(distinct)), np.nan), np.arange(len(distinct))
    texts = pc.utf8_lower(distinct.combine_chunks()).fill_null("")
    for spelling in _SPELLINGS:
        if not len(left):
            break
        if (fits := numerals.matches(texts, f"^{spelling}$")).any():
            found[:, left[fits]] = _spelt(pc.extract_regex(texts.filter(fits), f"^{spelling}$"))
            texts, left = texts.filter(~fits), left[~fits]
    month_first, day_first, hours, lasts = found.take(rows, 1)
    return Times(month_first, day_first, hours, lasts == 1)


def _stored(cells: pa.ChunkedArray) -> Times:
    kind, absent = cells.type, np.where(cells.is_null().to_numpy(), np.nan, 0)
    if pa.types.is_date(kind):
        cells = cells.cast(pa.timestamp("ms"))
    elif pa.types.is_time(kind):
        cells = cells.cast(pa.time64("ns"))
    elif getattr(kind, "tz", None):
        cells = pc.local_timestamp(cells)
    ticks, hour = (
        cells.cast(pa.int64()).fill_null(0).to_numpy(),
        3600 * _PER_SECOND[cells.type.unit],
    )
    days = np.full(len(ticks), np.nan)
    if pa.types.is_timestamp(cells.type):
        days, ticks = np.divmod(ticks, 24 * hour)
    lasts = pa.types.is_duration(kind) & (absent == 0)
    return Times(days + absent, days + absent, ticks / hour + absent, lasts)


def _spelt(parts: pa.StructArray) -> list[Array]:
    """Return the fields of `Times`, given the named parts that one spelling matched."""
    texts = dict(zip((field.name for field in parts.type), parts.flatten(), strict=True))

    def number(name: str, default: float | Array) -> Array:
        text = texts.get(name, pa.repeat("", len(parts)))
        values = np.asarray(pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()))
        return np.where(np.isnan(values), default, values)

    hour = number("hour", 0)
    if "half" in texts:
        morning, evening = (numerals.matches(texts["half"], half) for half in "ap")
        hour = np.where(morning | evening, hour % 12 + 12 * evening, hour)
    hours = 24 * number("span", 0) + hour + number("minute", 0) / 60 + number("second", 0) / 3600
    if "year" not in texts:
        none = np.full(len(parts), np.nan)
        return [none, none, hours, np.full(len(parts), float("span" in texts))]
    year, short = number("year", 0), numerals.matches(texts["year"], "^..$")
    year += short * np.where(year < _PIVOT, 2000, 1900)
    month, day = number("month", 3 * number("quarter", 1) - 2), number("day", 1)
    if "name" in texts:
        start = pc.utf8_slice_codeunits(texts["name"], 0, 3)
        month = np.asarray(pc.index_in(start, pa.array(_MONTHS)), float) + 1
    readings = [
        _days(year, number(months, month), number(days, day))
        for months, days in (("one", "other"), ("other", "one"))
    ]
    return [*readings, np.where(np.isnan(readings).all(0), np.nan, hours), np.zeros(len(parts))]


def _days(year: Array, month: Array, day: Array) -> Array:
    """Return each date in days, or NaN if the calendar has no such day."""
    months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64)
    start, end = (np.array([months, months + 1], "M8[M]").astype("M8[D]")).astype(np.int64)
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(exists, start + day - 1, np.nan)


def time_features(column: Column, known: Feature, trained: bool) -> Array:
    """Return [rows, features] for a column with no gaps, in the order of `known.names`.

    A date gives a trend, the season and the weekday, and a time gives waves over the day.
    `trained` says that the rows are for a trained model, whose config can no longer change.
    """
    times = read_times((column if holds_times(column.cells) else column.as_text()).cells)
    wants_dates = known.kind in ("date", "datetime")
    if (odd := np.isnan(times.hours) | (times.dated != wants_dates)).any():
        raise InputError(
            f"{column.shown(first(odd))} is not a {known.kind}, as the column should hold. "
            "Correct it, or leave the cell empty."
        )
    if known.kind == "duration":
        return times.hours[:, None]
    if known.kind == "time":
        return np.column_stack([times.hours, _waves(times.hours / 24)])
    days = _in_order(times, known.day_first, column, trained)
    timed = known.kind == "datetime"
    years = (days - _DAYS_TO_2020 + timed * times.hours / 24) / _YEAR_DAYS
    weekdays = (days[:, None] + 3) % 7 == np.arange(7)
    clock = [times.hours / 12 - 1, _waves(times.hours / 24)] if timed else []
    return np.column_stack([years, _waves(years), weekdays, *clock])


def _waves(turns: Array) -> Array:
    """Return the sines and cosines of one and of two cycles a turn. Each row has length 1."""
    angles = 2 * np.pi * (turns[:, None] % 1) * [1, 2]
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, 4) / np.sqrt(2)


def _in_order(times: Times, day_first: bool | None, column: Column, trained: bool) -> Array:
    """Return the dates in days. With no known order, each must have just one reading."""
    if day_first is None:
        days = np.fmin(times.month_first, times.day_first)
        odd = days != np.fmax(times.month_first, times.day_first)
        fault = "is ambiguous, since it is not settled whether the day or the month comes first"
    else:
        days = times.day_first if day_first else times.month_first
        odd = np.isnan(days)
        fault = f"does not have the {'day' if day_first else 'month'} first, as the column does"
    if odd.any():
        cure = ", or set data.day_first to true or false" * (day_first is None and not trained)
        raise InputError(
            f"{column.shown(first(odd))} {fault}. Write the dates as year-month-day{cure}."
        )
    return days

"""What each cell of a column holds, by that cell alone, and what that makes of the column."""

from enum import IntEnum

import numpy as np
import pyarrow as pa

from fedbound.sim.data.curator import Array
from fedbound.sim.data.names import by_cell, is_text
from fedbound.sim.data.source import Integers, first
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.column import Column, floats, is_numeric
from fedbound.sim.data.tables.marks import cell_marks
from fedbound.sim.data.tables.quantities import read_quantities
from fedbound.sim.data.tables.times import holds_times, read_times
from fedbound.sim.errors import InputError

NONE = -1
NOTABLE_GAPS = 0.02  # the share of gaps from which a feature says where they are


class Cell(IntEnum):
    """What one cell holds. The last three are traits, which a date has beside its type."""

    GAP = 0
    NUMBER = 1  # under either decimal mark; or a list of numbers
    POINT = 2  # a number only with a decimal point
    COMMA = 3
    TRUTH = 4
    WORD = 5
    QUANTITY = 6  # a band, or a number with a unit
    DATE = 7
    TIME = 8
    DURATION = 9
    CLOCK = 10  # it has a time other than midnight
    DAY_FIRST = 11  # it is a date only in that order
    MONTH_FIRST = 12


DECIMAL_MARKS: dict[int, str] = {Cell.POINT: ".", Cell.COMMA: ","}


def cell_types(column: Column) -> Integers:
    """Return [3, rows] for a trimmed column: each cell's type, and two traits or NONE.

    A date's traits are its clock and its order. A quantity's is the decimal mark of its number.
    """
    if column.converted is not None or not is_text(column.cells):
        return _types_of_each(column)
    return by_cell(lambda cells: _types_of_each(column._replace(cells=cells)), column.cells)


def _types_of_each(column: Column) -> Integers:
    cells, found = column.cells, np.full((3, len(column.cells)), NONE)
    types = found[0]
    types[:] = Cell.WORD
    if is_text(cells):
        types[:] = _number_types(column)
        if (types != Cell.WORD).all():
            return found
        types[numerals.truth_values(cells)] = Cell.TRUTH
        if len(rows := np.flatnonzero((types == Cell.WORD) & numerals.matches(cells, r"\d"))):
            found[:, rows] = _with_digits(column.at(rows))
        if column.converted is not None and (odd := column.converted & (types == Cell.WORD)).any():
            raise InputError(
                f"{column.where(first(odd))}: holds something that is neither a number nor text, "
                "among text. Give the column one type, or add it to data.ignore_columns."
            )
    elif is_numeric(cells.type):
        values = floats(cells)
        types[:] = np.where(values == np.round(values), Cell.NUMBER, Cell.POINT)
    elif column.holds_lists or pa.types.is_boolean(cells.type):
        types[:] = Cell.NUMBER if column.holds_lists else Cell.TRUTH
    elif holds_times(cells):
        found[:] = _time_types(cells)
    types[column.gaps()] = Cell.GAP
    return found


def _number_types(column: Column) -> Integers:
    point, comma = cell_marks(column).values()
    return np.select(
        [point & comma, point, comma], [Cell.NUMBER, Cell.POINT, Cell.COMMA], Cell.WORD
    )


def _time_types(cells: pa.ChunkedArray) -> Integers:
    times = read_times(cells)
    dated, timed = times.dated, ~np.isnan(times.hours)
    orders = [dated & np.isnan(times.month_first), dated & np.isnan(times.day_first)]
    return np.stack(
        [
            np.select(
                [dated, times.lasts, timed], [Cell.DATE, Cell.DURATION, Cell.TIME], Cell.WORD
            ),
            np.where(dated & (times.hours > 0), Cell.CLOCK, NONE),
            np.select(orders, [Cell.DAY_FIRST, Cell.MONTH_FIRST], NONE),
        ]
    )


def _with_digits(column: Column) -> Integers:
    """Return the types of text that has digits, but is no plain number."""
    found = _time_types(column.cells)
    if len(rows := np.flatnonzero(np.isin(found[0], [Cell.WORD, Cell.DURATION]))):  # as is 3 days
        parts = read_quantities(column.cells.take(rows))
        fits, marks = parts.units.codes >= 0, _number_types(Column("", parts.low, column.where))
        found[0, rows[fits]] = Cell.QUANTITY
        found[1, rows] = np.where(fits & (marks != Cell.NUMBER), marks, NONE)
    return found


def kinds_of(tally: Array, margin: float) -> list[str]:
    """Return the kind of feature for each column, given [columns, Cell] tallies of its cells.

    A column holds numbers, unless another type's tally passes the margin and is the largest. A
    column of numbers that clearly has other cells too, such as 4+ or "unknown", holds quantities.
    """
    numbers = tally[:, Cell.NUMBER : Cell.TRUTH].max(1)
    rivals = tally[:, Cell.WORD : Cell.CLOCK]
    best, most = rivals.argmax(1), rivals.max(1)
    kinds = np.array(["category", "quantity", "date", "time", "duration"])[best].astype(object)
    kinds[(kinds == "date") & (tally[:, Cell.CLOCK] > margin)] = "datetime"
    kinds[most <= numbers] = "quantity"
    kinds[most <= margin] = "number"
    return kinds.tolist()


def either(tally: Array, margin: float, one: Cell, other: Cell) -> Integers:
    """Return, for each column, which of two rivals clearly has the larger tally, or NONE."""
    winner = np.where(tally[:, one] >= tally[:, other], one, other)
    return np.where(tally[:, [one, other]].max(1) > margin, winner, NONE)


def day_first_by_column(orders: list[int], declared: bool | None) -> list[bool | None]:
    """Return each column's order of dates. One with none follows the others, if they agree."""
    shown = set(orders) - {NONE}
    common = min(shown) if len(shown) == 1 else NONE
    answers: dict[int, bool] = {Cell.DAY_FIRST: True, Cell.MONTH_FIRST: False}
    return [answers.get(max(order, common)) if declared is None else declared for order in orders]

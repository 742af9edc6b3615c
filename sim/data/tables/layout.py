"""How a simulation reads its columns: by all their rows, where a private run takes a survey."""

import numpy as np
import pyarrow.compute as pc

from fedbound.sim.config.data import Data
from fedbound.sim.config.run import Model
from fedbound.sim.data import limits
from fedbound.sim.data.curator import Array
from fedbound.sim.data.images import holds_images
from fedbound.sim.data.names import coded, is_text, ordered
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import quoted
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.cells import (
    DECIMAL_MARKS,
    NONE,
    NOTABLE_GAPS,
    Cell,
    cell_types,
    day_first_by_column,
    either,
    kinds_of,
)
from fedbound.sim.data.tables.column import Column
from fedbound.sim.data.tables.hashing import buckets_for
from fedbound.sim.data.tables.quantities import read_quantities, usable_units
from fedbound.sim.data.tables.times import holds_times

_STRAYS = 0.05  # a unit or a word that a smaller share of the rows has gets no feature
_FEW_ROWS = 20  # in so few, even categories may never repeat


def flags_gaps(spec: Data, model: Model) -> bool:
    """Return whether gaps may get features of their own. A user's module has no room for them."""
    return spec.missing == "auto" and not model.is_own


def laid_out(columns: list[Column], spec: Data, flags: bool, notes: list[str]) -> list[Column]:
    """Settle how to read the columns of times, of quantities and of very many categories.

    Words that hardly repeat are left out. `encode` finds out by itself about all other columns.
    With `flags`, a column of numbers with many gaps gets a feature that says where they are.
    """
    if not columns or holds_images(columns[0].cells):
        return columns
    columns = [column.trimmed() for column in columns]
    tally = np.array([_shares(column) for column in columns])
    orders = either(tally, 0, Cell.DAY_FIRST, Cell.MONTH_FIRST).tolist()
    marks = either(tally, 0, Cell.POINT, Cell.COMMA).tolist()
    firsts, kept = day_first_by_column(orders, spec.day_first), []
    for k, (column, kind) in enumerate(zip(columns, kinds_of(tally, 0), strict=True)):
        known, mark = column.known, DECIMAL_MARKS.get(marks[k])
        if known is None and kind == "quantity" and _has_only_strays(column, tally[k]):
            kind, known = "number", Feature(name=column.name) if tally[k, Cell.QUANTITY] else None
        elif known is None and kind == "quantity":
            known = _quantity(column)
        elif known is None and kind not in ("number", "category"):
            known = Feature.model_validate({"name": column.name, "kind": kind})
        if known is not None:
            dated = known.kind in ("date", "datetime")
            known = known.model_copy(
                update={"day_first": firsts[k]} if dated else {"decimal": mark}
            )
        elif (column.holds_categories or kind != "number") and not column.declared:
            known = _many_categories(column)
        if known is not None and not known.names:
            notes.append(f"Left out column {quoted(column.name)}, whose values are too rare.")
            continue
        flagged = flags and column.gaps().mean() >= NOTABLE_GAPS
        kept.append(column._replace(known=known, flags_gaps=bool(flagged)))
    return kept


def _shares(column: Column) -> Array:
    """Return the share of the rows that has each type of cell, or zeros if that is no question."""
    cells = column.cells
    is_plain = not is_text(cells) or numerals.plain_values(cells) is not None
    if column.holds_categories or (is_plain and not holds_times(cells)):
        return np.zeros(len(Cell))
    types = cell_types(column._replace(converted=None))
    return np.bincount(types[types != NONE], minlength=len(Cell)) / len(cells)


def _has_only_strays(column: Column, shares: Array) -> bool:
    """Return whether a column has plain numbers in all but a few cells."""
    odd, numbers = shares[Cell.WORD : Cell.CLOCK].sum(), shares[Cell.NUMBER : Cell.TRUTH].sum()
    return bool(odd <= min(numbers, max(_STRAYS, numerals.MOST_SLIPS / len(column.cells))))


def _quantity(column: Column) -> Feature | None:
    """Return how to read a column of quantities, or None if they are a few bands."""
    cells = (present := column.present()).cells
    has_numbers = np.logical_or(*numerals.fitting(cells).values()).any()
    if not has_numbers and numerals.are_bands(cells) and len(pc.unique(cells)) <= limits.CATEGORIES:
        return None
    names, codes = read_quantities(present.cells).units
    counts = np.bincount(codes[codes >= 0], minlength=len(names))
    units = usable_units([names[k] for k in np.flatnonzero(counts >= _STRAYS * len(codes))])
    if not units or counts[np.isin(names, [*units, ""])].sum() < counts.sum() / 2:
        return _many_categories(column, most=0)
    others = coded(present.cells.filter(codes < 0), present.where)
    common = np.flatnonzero(np.bincount(others.codes) >= _STRAYS * len(codes))
    words = [others.names[k] for k in common]
    return Feature(name=column.name, kind="quantity", units=units, categories=words)


def _many_categories(column: Column, most: int = limits.CATEGORIES) -> Feature | None:
    """Return how to read a column with over `most` values. Only the commonest are named."""
    present = column.present()
    if not len(present.cells):
        return None
    names, codes = coded(present.cells, present.where, present.gap_cure)
    if len(names) <= most and (column.is_category or not len(names) == len(codes) > _FEW_ROWS):
        return None
    counts = np.bincount(codes)
    common = np.argsort(-counts, kind="stable")[: limits.NAMED_CATEGORIES]
    common = common[counts[common] >= min(_FEW_ROWS, max(2, _STRAYS * len(codes)))]
    rare = np.delete(counts, common)
    values, repeats = np.array([[len(rare)], [rare.sum() - len(rare)]], float)
    return Feature(
        name=column.name,
        kind="category",
        categories=ordered([names[k] for k in common], []).names,
        buckets=buckets_for(values, repeats, len(codes), len(column.cells))[0],
    )

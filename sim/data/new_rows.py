"""Rows to predict for, read as the training rows were."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.io.parsers.readers import STR_NA_VALUES

from fedbound.sim.data.formats.frame import read_frame
from fedbound.sim.data.formats.parts import first_gap
from fedbound.sim.data.locate import Format, locate
from fedbound.sim.data.packed import Rows, without_gaps
from fedbound.sim.data.preprocessing import Preprocessing
from fedbound.sim.data.reader import read_table
from fedbound.sim.data.source import first, listed, quoted, require_no_gap
from fedbound.sim.data.tables.column import Column
from fedbound.sim.data.tables.features import UNDECLARED, UNREAD, encode
from fedbound.sim.data.tables.marks import CellReader
from fedbound.sim.data.tables.roles import Header
from fedbound.sim.data.tables.table import Table
from fedbound.sim.errors import InputError

_ORIGIN = "the rows"


def new_rows(given: Any, steps: Preprocessing) -> Rows:
    """A table's columns are found by name, in any order and among any others."""
    rows = _encoded(_table(given, steps), steps) if steps.columns else _array(given, steps)
    if not len(rows):
        raise InputError("there are no rows to predict for.")
    if steps.statistics is None:
        return without_gaps(rows) if steps.columns else rows
    scaling = steps.statistics.features
    if not steps.columns and rows.shape[1:] != (len(scaling.places),):
        raise InputError(f"{_ORIGIN} have shape {rows.shape}. Give {len(scaling.places)} columns.")
    return scaling.applied_to_features(rows)


def _array(given: Any, steps: Preprocessing) -> NDArray[Any]:
    try:
        rows = np.asarray(given)
        rows = rows if rows.dtype.kind in "biuf" else rows.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"the model was trained on arrays. Give numbers ({error}).") from None
    require_no_gap(first_gap(rows, _ORIGIN), steps.missing)
    return rows.reshape(-1, 1) if rows.ndim < 2 else rows


def _table(given: Any, steps: Preprocessing) -> Table:
    names = [column.name for column in steps.columns]
    if isinstance(given, str | os.PathLike):
        kind, files = locate(Path(given), [])
        if kind not in (Format.DELIMITED, Format.PARQUET) or files.train != [Path(given)]:
            raise InputError(f"{given}: not a table. Give one CSV or Parquet file, or a DataFrame.")
        return read_table(kind, Path(given), names[0], [], every_row=True)
    if isinstance(given, pd.Series) or (
        isinstance(given, Mapping) and not any(map(np.ndim, given.values()))
    ):
        given = [dict(given)]  # one row
    try:
        frame = pd.DataFrame(given, columns=names if isinstance(given, np.ndarray) else None)
    except (TypeError, ValueError):
        raise InputError(f"give a DataFrame with the columns {listed(names, 20)}.") from None
    return read_frame(frame, _ORIGIN)


def _encoded(table: Table, steps: Preprocessing) -> Rows:
    header = Header(table.names, table.origin)
    # A file with another separator than in training is likely from another locale.
    keeps_marks = table.separator == steps.separator or table.separator not in (",", ";")
    columns = []
    for feature in steps.columns:
        place = header.find(feature.name, "feature_columns")
        column = Column(
            feature.name,
            table.columns[place],
            table.where,
            is_category=feature.kind == "category",
            may_lack=steps.missing != "refuse",
            known=feature if keeps_marks else feature.model_copy(update={"decimal": None}),
            converted=table.converted.get(table.names[place]),
        )
        _require_no_lost_category(column, feature.categories)
        columns.append(column)
    rows = table.rows
    if table.separator and steps.missing == "refuse":  # empty rows at the end are no rows
        filled = np.any([~Column("", cells, table.where).gaps() for cells in table.columns], 0)
        rows = len(np.trim_zeros(filled, "b"))
    if not rows:
        return np.empty(0)
    if rows < table.rows:
        columns = [column.at(np.arange(rows)) for column in columns]
    notes: list[str] = []
    reader = CellReader(steps.decimal, table.separator, trained=True)
    features, _ = encode(columns, steps.decimal, table.separator, table.origin, notes, reader)
    for note in notes:
        if note.startswith((UNDECLARED, UNREAD)):
            warnings.warn(note.removeprefix("Warning: "), stacklevel=1)
    return features


def _require_no_lost_category(column: Column, categories: list[str]) -> None:
    """Refuse a null that may be a category such as None, which pandas reads as a missing value."""
    if not (column.cells.null_count and (lost := sorted(STR_NA_VALUES & set(categories)))):
        return
    if not set(lost) & set(pc.unique(column.cells.cast(pa.string())).to_pylist()):
        raise InputError(
            f"{column.where(first(column.cells.is_null()))}: the value is missing, but pandas also "
            f"reads the category {quoted(lost[0])} as missing. Give the file's path, or read it "
            'with keep_default_na=False; write a true gap as "".'
        )

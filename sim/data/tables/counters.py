"""Columns that only number the rows, and so are no features."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbound.sim.data.names import is_text
from fedbound.sim.data.tables.column import Column, is_numeric
from fedbound.sim.data.tables.roles import bare

_INDEX = re.compile(r"unnamed:\d+|indexlevel\d+")
_ID = re.compile(r"|id|idx|index|no|nr|(row|record|sample)(id|no|num|number|names?)?")


def is_saved_index(name: str) -> bool:
    """Whether a column has no name, or the one that pandas gives to an index that it saved."""
    return not name or bool(_INDEX.fullmatch(bare(name)))


def is_named_as_id(name: str) -> bool:
    return bool(_ID.fullmatch(bare(name)))


def is_counter(column: Column, rows: int) -> bool:
    """Whether a column counts the first `rows` rows, or is named as an id and never repeats."""
    cells = column.cells[:rows]
    if cells.null_count or not (is_text(cells) or is_numeric(cells.type)) or rows < 3:
        return False
    if is_named_as_id(column.name) and len(pc.unique(cells)) == rows:
        return not any(re.search(r"[.,]\d*[1-9]", str(cell)) for cell in cells[:100].to_pylist())
    if is_text(cells):
        if not re.fullmatch(r"\d+(\.0*)?", cells[0].as_py().strip()):
            return False
        cells = pc.utf8_trim_whitespace(cells)
    try:
        steps = np.arange(rows) if column.numbers is None else column.numbers
        start = cells[0].cast(pa.float64()).as_py() - steps[0]
        return start in (0, 1) and all(
            np.array_equal(part.cast(pa.float64()).to_numpy(), start + steps[: len(part)])
            for part in (cells[:3], cells)
        )
    except pa.ArrowInvalid:
        return False

"""One column of a table before it is read: its cells, their places, and its gaps."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedbound.sim.data.names import MISSING, by_cell, is_text
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import IMPUTE, Flags, Integers, Where, quoted
from fedbound.sim.errors import InputError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Column(NamedTuple):
    name: str
    cells: pa.ChunkedArray
    row_place: Where
    is_category: bool = False
    declared: list[str] | None = None  # its categories
    may_lack: bool = False  # whether a gap becomes NaN, or no category
    known: Feature | None = None  # how to read it, if a survey or a trained model has settled that
    converted: Flags | None = None  # if its types were mixed, the cells that were not text
    flags_gaps: bool = False  # whether a simulation gives it a feature that says where its gaps are
    numbers: Integers | None = None  # its rows' places in the source, if some were left out

    def where(self, row: int) -> str:
        return f"{self.row_place(row)}, column {quoted(self.name)}"

    def shown(self, row: int) -> str:
        """Return a cell's place and its value, to begin a message."""
        return f"{self.where(row)}: {quoted(self.cells[row].as_py())}"

    @property
    def cure(self) -> str:
        return f"; or, if these are categories, add {quoted(self.name)} to data.category_columns"

    @property
    def gap_cure(self) -> str:
        return IMPUTE * (not self.may_lack)

    @property
    def holds_categories(self) -> bool:
        """Whether the config, or the source's own type for the column, says so."""
        return self.is_category or pa.types.is_dictionary(self.cells.type)

    @property
    def holds_lists(self) -> bool:
        return isinstance(self.cells.type, _LISTS) and is_numeric(self.cells.type.value_type)

    def trimmed(self) -> "Column":
        """Return the column with no spaces around its text, and with empty text for a null."""
        return self._replace(cells=_trimmed(self.cells)) if is_text(self.cells) else self

    def gaps(self) -> Flags:
        """Return which cells have no value. Among categories NA may be a name, and is no gap."""
        cells = self.cells
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if not is_text(cells):
            return pc.is_null(cells, nan_is_null=True).to_numpy()
        words = pa.array(["", *(() if self.holds_categories else MISSING)], cells.type)
        return by_cell(lambda c: pc.is_in(pc.utf8_lower(_trimmed(c)), words).to_numpy(), cells)

    def present(self) -> "Column":
        """Return the column without its gaps, if it may have any."""
        gaps = self.gaps() if self.may_lack else np.zeros(1, bool)
        return self.at(np.flatnonzero(~gaps)) if gaps.any() else self

    def as_text(self) -> "Column":
        """Return the column with every value written out, as in a text file."""
        if is_text(self.cells):
            return self
        try:
            cells = self.cells.cast(pa.string())
        except pa.ArrowException:
            raise InputError(
                f"{self.where(0)}: holds {self.cells.type}, which is neither numbers nor text. "
                "Convert it, or add it to data.ignore_columns."
            ) from None
        return self._replace(cells=cells, converted=np.ones(len(cells), bool)).trimmed()

    def at(self, rows: Integers) -> "Column":
        """Return just these rows. Messages still give their places in the source."""
        place = self.row_place
        return self._replace(
            cells=self.cells.take(rows) if len(rows) else pa.chunked_array([pa.nulls(0)]),
            row_place=lambda k: place(int(rows[k])),
            converted=None if self.converted is None else self.converted[rows],
        )


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def floats(cells: pa.ChunkedArray) -> NDArray[np.float64]:
    if pa.types.is_decimal(cells.type):  # Arrow's direct cast is not correctly rounded
        cells = cells.cast(pa.string())
    return np.asarray(cells.cast(pa.float64(), safe=False))


def _trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    # In a wide table, the cost of each piece outweighs that of its cells.
    if cells.nbytes < 2**22 and cells.num_chunks > 1:
        cells = pa.chunked_array([pa.concat_arrays(cells.chunks)])
    return pc.utf8_trim_whitespace(cells.fill_null("") if cells.null_count else cells)

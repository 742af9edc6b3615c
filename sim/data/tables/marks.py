"""Which decimal mark a number in text has. A cell such as 1.234 can be read with either."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedbound.sim.data.names import is_text
from fedbound.sim.data.source import Flags, first, listed, quoted
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.column import Column
from fedbound.sim.errors import InputError

_STRAY, _MANY = 0.05, 50  # cells are strays if they are under this share, and under this number
_IN_PANDAS = "Read the table with pandas, stating its marks, and give the DataFrame."
_DECLARE = 'Set data.decimal to "." or ",".'


def found_marks(
    columns: list[Column], decimal: str | None, separator: str, notes: list[str]
) -> tuple[list[str | None], str | None]:
    """Return each column's mark if it holds numbers as text, and the table's if it has just one.

    This looks at all the rows together, so it is for simulations only.
    """
    allowed = decimal or numerals.MARKS
    options = [
        numerals.possible_marks(c.cells, allowed)
        if is_text(c.cells) and not c.is_category
        else set()
        for c in columns
    ]
    certain = {mark for marks in options if len(marks) == 1 for mark in marks}
    usual = numerals.usual_mark(separator)
    for column, marks in zip(columns, options, strict=True):
        if len(marks) < 2:
            continue
        row = numerals.first_marked(column.cells)
        if row is None:
            marks.remove(",")
        elif len(certain) == 1:
            marks &= certain
        else:  # a cell that has the unusual mark could be from either kind of locale
            doubtful = (
                row if certain else numerals.first_marked(column.cells, numerals.OTHER[usual])
            )
            if doubtful is not None:
                raise InputError(f"{_ambiguous(column, doubtful)}. {_DECLARE}")
            marks &= {usual}
    if decimal is None:
        _require_evidence(columns, options, usual)
    if commas := [c.name for c, marks in zip(columns, options, strict=True) if marks == {","}]:
        notes.append(f"Read the comma as the decimal mark in {listed(commas)}.")
    common = min(certain) if len(certain) == 1 else None
    return [min(marks, default=None) for marks in options], common


def _require_evidence(columns: list[Column], options: list[set[str]], usual: str) -> None:
    """Refuse to let a few stray cells turn the points of many others into thousands marks."""
    read = [(column, min(marks)) for column, marks in zip(columns, options, strict=True) if marks]
    unusual = numerals.OTHER[usual]
    for column, mark in read:
        if mark == usual and numerals.first_marked(column.cells, unusual) is None:
            continue
        fits = cell_marks(column)
        if not (doubtful := fits["."] & fits[","] & numerals.marked(column.cells)).any():
            continue
        proofs = [
            (other, ~cell_marks(other)[numerals.OTHER[mark]]) for other, its in read if its == mark
        ]
        witness, rows = max(proofs, key=lambda proof: proof[1].sum())
        if 0 < rows.sum() < min(_STRAY * len(rows), _MANY):
            raise InputError(
                f"{_ambiguous(column, first(doubtful))}, and only a few cells tell which, such as "
                f"{witness.shown(first(rows))}. {_DECLARE}"
            )
        return


class CellReader:
    """Reads numbers in text so that no cell's value depends on any other cell.

    A cell that is a number under one mark only is read with that mark. One that can be read both
    ways takes its column's known mark, or else the separator's usual one. If other cells speak
    against that choice, the table is refused, and never read in the other way. `trained` says that
    the rows are for a trained model, whose config can no longer change.
    """

    def __init__(self, decimal: str | None, separator: str, trained: bool = False):
        self.trained, cure = trained, _IN_PANDAS if trained else _DECLARE
        self._decimal, self._usual, self._cure = decimal, numerals.usual_mark(separator), cure
        # In the columns so far, a cell that was read by the usual mark, and one that has the other.
        self._assumed = self._against = ""

    def thousands(self, known_mark: str | None) -> set[str]:
        """Return the marks that group the digits of a round sum, such as 20,000 or 20.000."""
        known = self._decimal or known_mark
        return {numerals.OTHER[known]} if known else {",", numerals.OTHER[self._usual]}

    def numbers(self, column: Column, known_mark: str | None) -> NDArray[np.float64]:
        """Return the values of a column of trimmed text, in which true is 1 and false is 0."""
        cells, known = column.cells, self._decimal or known_mark
        if known == "." and (plain := numerals.plain_values(cells)) is not None:
            return plain  # nothing is in doubt
        mark = known or self._usual
        fits, other = cell_marks(column), numerals.OTHER[mark]
        fitting, others = fits[mark], fits[other] & ~fits[mark]
        spelt = others if column.converted is None else others & ~column.converted
        read = fitting | (others & ~spelt if self._decimal else others)
        truths = ~read if read.all() else numerals.truth_values(cells)
        if not (read | truths).all():
            raise _unreadable(column.at(np.flatnonzero(~truths)), self._decimal, self.trained)
        doubtful = fitting & fits[other] & numerals.marked(cells)
        assumed = _ambiguous(column, first(doubtful)) if doubtful.any() else ""
        against = column.shown(first(spelt)) if spelt.any() else ""
        if not known:
            if (unusual := doubtful & numerals.marked(cells, other)).any():
                raise InputError(f"{_ambiguous(column, first(unusual))}. {self._cure}")
            self._assumed = assumed = self._assumed or assumed
        self._against = self._against or (against if mark == self._usual else "")
        for one, rival in (assumed, against), (self._assumed, self._against):
            if one and rival:
                raise InputError(f"{one}, and {rival} has the other mark. {self._cure}")
        if fitting.all():
            return numerals.parse(cells, mark)
        values = np.empty(len(cells))
        for rows, its_mark in (fitting, mark), (others, other):
            values[rows] = numerals.parse(cells.filter(rows), its_mark)
        values[truths] = pc.equal(pc.utf8_lower(cells.filter(truths)), pa.scalar("true")).to_numpy()
        return values


def cell_marks(column: Column) -> dict[str, Flags]:
    """Return, for each mark, which cells of a column of text are numbers under it."""
    fits = numerals.fitting(column.cells)
    if column.converted is not None:  # a number that we turned into text has a decimal point
        fits[","] = fits[","] & ~(column.converted & numerals.marked(column.cells))
    return fits


def _unreadable(column: Column, decimal: str | None, trained: bool) -> InputError:
    try:
        numerals.require_words(
            column.cells, decimal or numerals.MARKS, column.where, column.cure, column.gap_cure
        )
    except InputError as error:
        return error
    if (gaps := column.gaps()).any():
        place = column.where(first(gaps))
        return InputError(
            f"{place}: the value is missing. Fill it in, or remove the row{column.gap_cure}."
        )
    row = first(~np.logical_or(*cell_marks(column).values()))
    if not trained:
        return InputError(f"{column.shown(row)} is not a number. Correct it{column.cure}.")
    return InputError(
        f"{column.row_place(row)}: column {quoted(column.name)} holds words, but in training it "
        "held numbers. Give it as it was."
    )


def _ambiguous(column: Column, row: int) -> str:
    return f"{column.shown(row)} is ambiguous, since its mark may be for decimals or for thousands"

"""Numbers written as text, with either decimal mark and with or without thousands marks."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedbound.sim.data.names import MISSING, by_cell
from fedbound.sim.data.source import Where, first, quoted
from fedbound.sim.errors import InputError

MARKS = (".", ",")
OTHER = {".": ",", ",": "."}
_GAPS = " \u00a0\u202f\u2009'’"
_GLANCE = 200  # cells that rule most readings out before a whole column is scanned
MONTH = (
    r"(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
# A number with a unit or a currency is no category, unless it is one of a few bands: there are
# so many of them at most, and they have so many rows each on average.
_QUANTITY = r"^[-+−(<>~]?\p{Sc}?\s?[-+−]?\p{Nd}[\p{Nd}.,'\p{Zs}]*(\PN{0,12}|\PN{1,6}[²³])$"
_MOST_BANDS, _ROWS_PER_BAND = 12, 20
MOST_SLIPS = 5  # more numbers among words than this, or words among numbers, are meant
_MOST_WORDS = 50  # a column with more holds codes, some of which may look like numbers
_DATE_OR_TIME = (
    r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|^\d{1,2}:\d\d"
    r"|^(19|20)\d\d[-/ ]?(0[1-9]|1[0-2]|Q[1-4]|W\d\d(-\d)?)$|^\d\d?/(19|20)\d\d$"
    r"|^Q[1-4][-/ ](19|20)\d\d$|^\d{8}T\d|^\d{4}\PN{1,2}\d\d?\PN{1,2}\d\d?\PN?$"
    r"|^(\pL+\.?,? )?\d\d?\.?[- ][\pL .]+[- ](19|20)\d\d\b"  # a month in any language
    rf"|(^|\s){MONTH}\.?[-/ ,]*\d|\d(st|nd|rd|th)?[-/ .]*{MONTH}([^\pL]|$)"
)


def _pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{OTHER[mark]}{_GAPS}]\d{{3}})+)"
    return rf"^[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def matches(cells: pa.ChunkedArray, pattern: str) -> NDArray[np.bool_]:
    """Return which cells of text match a regular expression."""
    return by_cell(lambda some: np.asarray(pc.match_substring_regex(some, pattern)), cells)


def plain_values(cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """Return the values if all cells are written as a program would, and else None."""
    with suppress(pa.ArrowInvalid):
        cells[:_GLANCE].cast(pa.float64())
        return np.asarray(cells.cast(pa.float64()))
    return None


def possible_marks(cells: pa.ChunkedArray, allowed: Collection[str]) -> set[str]:
    """The decimal marks under which every cell is a number. 1.234 allows both."""

    plain = plain_values(cells) is not None
    if plain and first_marked(cells[:_GLANCE], ".") is None and first_marked(cells, ".") is None:
        return set(allowed)

    def fits(mark: str) -> bool:
        return all(matches(part, _pattern(mark)).all() for part in (cells[:_GLANCE], cells))

    return {mark for mark in allowed if (plain and mark == ".") or fits(mark)}


def usual_mark(separator: str) -> str:
    """Semicolons go with decimal commas, and other separators with decimal points."""
    return "," if separator == ";" else "."


def fitting(cells: pa.ChunkedArray) -> dict[str, NDArray[np.bool_]]:
    """Return, for each decimal mark, which cells are numbers under it."""
    if (values := plain_values(cells)) is not None and np.isfinite(values).all():
        return {".": np.ones(len(cells), bool), ",": matches(cells, _pattern(","))}
    return {mark: matches(cells, _pattern(mark)) for mark in MARKS}


def truth_values(cells: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Return which cells say true or false, in any letter case."""
    return matches(cells, "(?i)^(true|false)$")


def parse(cells: pa.ChunkedArray, mark: str) -> NDArray[np.float64]:
    """For cells that `mark` is possible for."""
    if mark == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    if (values := plain_values(cells)) is not None:
        return values
    bare = pc.replace_substring_regex(cells, f"[,{_GAPS}]", "")
    return pc.replace_substring(bare, "−", "-").cast(pa.float64()).to_numpy()


def marked(cells: pa.ChunkedArray, marks: str = ".,") -> NDArray[np.bool_]:
    return np.any([pc.match_substring(cells, mark).to_numpy() for mark in marks], axis=0)


def first_marked(cells: pa.ChunkedArray, marks: str = ".,") -> int | None:
    return first(flags) if (flags := marked(cells, marks)).any() else None


def has_leading_zeros(cells: pa.ChunkedArray) -> bool:
    padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1))
    return pc.any(pc.and_(padded, pc.ascii_is_decimal(cells))).as_py()


def are_bands(cells: pa.ChunkedArray) -> bool:
    """Return whether quantities such as 12years are so few that each can be a category."""
    few = len(pc.unique(cells)) <= min(_MOST_BANDS, len(cells) / _ROWS_PER_BAND)
    return few or bool(matches(cells, _QUANTITY).mean() <= 0.5)


def require_words(
    cells: pa.ChunkedArray, allowed: Collection[str], where: Where, cure: str, gap_cure: str
) -> None:
    """Refuses a column that is not numbers throughout, if it is meant as numbers or as dates."""
    readings = fitting(cells)
    numeric = readings["."] | readings[","]
    if not numeric.any():
        if (dates := matches(cells, _DATE_OR_TIME)).mean() > 0.5:
            row = first(dates)
            raise InputError(
                f"{where(row)}: {_shown(cells[row])} looks like a date or a time, in a spelling "
                f"that is not known. Write it as 2024-01-31 13:30, or add the column to "
                f"data.ignore_columns{cure}."
            )
        return
    are_codes = numeric.sum() > MOST_SLIPS or len(pc.unique(cells.filter(~numeric))) > _MOST_WORDS
    if numeric.mean() < 0.5 and are_codes:
        return
    if numeric.mean() < 0.5 and all(
        _is_word(cell) for cell in cells[:_GLANCE].filter(~numeric[:_GLANCE])
    ):
        row = first(numeric)
        raise InputError(
            f"{where(row)}: {_shown(cells[row])} is a number among words. Correct it{cure}."
        )
    mark = max(allowed, key=lambda mark: readings[mark].sum())
    row = first(~readings[mark])
    if numeric[row]:
        raise InputError(
            f"{where(row)}: {_shown(cells[row])} is not a number with {mark!r} as its decimal "
            "mark. Write the whole column with one mark, the one in data.decimal if that is set."
        )
    if not _is_word(cells[row]):
        raise InputError(
            f"{where(row)}: the value is missing ({_shown(cells[row])}). "
            f"Fill it in, or remove the row{gap_cure}."
        )
    measured = "; or name the column in data.units, if it has a unit or words for no value"
    cure += measured * bool(cure)
    raise InputError(f"{where(row)}: {_shown(cells[row])} is not a number. Correct it{cure}.")


def _is_word(cell: Any) -> bool:
    return cell.as_py().lower() not in MISSING | {""}


def _shown(cell: Any) -> str:
    return quoted(cell.as_py())

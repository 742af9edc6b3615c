"""Numbers with a unit, such as $1,200 or 15%, and bands, such as <5, 10-20 or 65+.

A band with two ends stands for its middle, and an open one for its one end. Units are never
converted. Each has a feature of its own, so that 500 g is not taken for more than 2 kg.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbound.sim.data.curator import Array
from fedbound.sim.data.names import once_each, ordered
from fedbound.sim.data.source import Coded, Flags
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.column import Column
from fedbound.sim.data.tables.marks import CellReader

MOST_UNITS = 3  # a column with more holds codes or addresses, such as 12A, and no measurements

_NUMBER = r"(?:(?:\d{1,3}(?:[\p{Zs}'’]\d{3})+|\d+)(?:[.,]\d+)*|[.,]\d+)(?:e[-+]?\d{1,2})?"
_UNIT = r"(?:[\pL%‰°\p{Sc}/][\pL%°/²³. ]*?)??"
_LONGEST_UNIT = 16  # as a count in the pattern, this would make it very slow to compile
_OPENING = r"[<>]=?|[≤≥~]|under|over|below|above|up to|at least|(?:less|more|fewer) than"
_CLOSING = r"\+|plus|(?:or|and|&) (?:more|over|above|older|up|less|fewer|under|below|younger)"
_CURRENCY = r"[a-z]{0,2}\p{Sc}|usd|eur|gbp|chf"
_ENDS = "low", "high"
_QUANTITY = (
    rf"^(?P<bracket>[(\[])?(?P<opening>{_OPENING})? ?(?P<sign>[-+−])?(?P<currency>{_CURRENCY})?"
    rf"\p{{Zs}}?(?P<late_sign>[-−])?(?P<low>{_NUMBER})\p{{Zs}}?(?P<unit>{_UNIT})"
    rf"(?: ?(?:[-–—]|to) ?(?:{_CURRENCY})?(?P<high>-?{_NUMBER})\p{{Zs}}?(?P<high_unit>{_UNIT}))?"
    rf"(?: ?(?P<closing>{_CLOSING}) ?(?P<last_unit>{_UNIT}))?[)\]]?$"
)


class Quantities(NamedTuple):
    """The parts of each cell of a column."""

    units: Coded  # "" for a bare number or band, and the code −1 for a cell that is no quantity
    low: pa.ChunkedArray  # its first number, as text
    high: pa.ChunkedArray  # the other end of its band, or ""
    signs: Array
    rounded: Flags  # whether it is money or a band, in which three decimals are unheard of

    def have(self, unit: str) -> Flags:
        """Return which cells have this unit."""
        return np.array([*(name == unit for name in self.units.names), False])[self.units.codes]


def read_quantities(cells: pa.ChunkedArray) -> Quantities:
    """Split each cell of trimmed text into its numbers and its unit."""
    spellings, rows = once_each(cells)
    texts = pc.utf8_lower(spellings.combine_chunks().cast(pa.string()))
    texts = pc.replace_substring_regex(texts, r"^([\d.,]+[.,]\d\d?)-$", r"-\1")  # a ledger's 1.50-
    found = pc.extract_regex(texts, _QUANTITY)
    names = (field.name for field in found.type)
    parts = {name: part.fill_null("") for name, part in zip(names, found.flatten(), strict=True)}
    english = numerals.matches(parts["currency"], "[$£]")  # whatever the table's decimal mark
    parts |= {end: _ungrouped(parts[end], ",", english) for end in _ENDS}
    has = {name: np.asarray(pc.not_equal(part, "")) for name, part in parts.items()}
    owed = has["bracket"] & ~has["high"]  # accountants write (5) for −5
    fits = has["low"] & (numerals.matches(parts["bracket"], "[(]") | ~owed)
    fits &= np.logical_or(*numerals.fitting(parts["low"]).values())
    fits &= np.logical_or(*numerals.fitting(parts["high"]).values()) | ~has["high"]
    # A season such as 2013-14, or a code such as 555-0199, is no band.
    low, high = (pc.utf8_length(pc.replace_substring_regex(parts[k], "[.,].*", "")) for k in _ENDS)
    minus = numerals.matches(parts["sign"], "[-−]") | has["late_sign"]
    falls = np.asarray(pc.less(high, low)) & ~minus | numerals.matches(parts["high"], r"^0\d\d")
    fits &= ~(has["high"] & falls)
    for name in "unit", "high_unit", "last_unit":
        fits &= np.asarray(pc.utf8_length(parts[name])) <= _LONGEST_UNIT
    written = (parts[name] for name in ("currency", "unit", "high_unit", "last_unit"))
    spelt = pc.binary_join_element_wise(*written, "|").dictionary_encode()
    units = [unit_name(*each.split("|")) for each in spelt.dictionary.to_pylist()]
    units, codes = ordered(units, spelt.indices.to_numpy())
    rounded = has["currency"] | has["high"] | has["opening"] | has["closing"]
    return Quantities(
        Coded(units, np.where(fits, codes, -1)[rows]),
        pa.chunked_array([parts["low"].take(rows)]),
        pa.chunked_array([parts["high"].take(rows)]),
        np.where(minus | owed, -1.0, 1.0)[rows],
        rounded[rows],
    )


def _ungrouped(texts: pa.ChunkedArray, mark: str, rows: Flags) -> pa.ChunkedArray:
    """Remove a mark from the numbers in these rows, where it stands as a thousands mark would."""
    grouped = rows & numerals.matches(texts, rf"^[1-9]\d?\d?([{mark}]\d{{3}})+$")
    return pc.if_else(grouped, pc.replace_substring(texts, mark, ""), texts)


def unit_name(*parts: str) -> str:
    """Return the one name of a unit: Years and year are the same, and the th of 4th is none."""
    words = [part.strip(" .").lower() for part in parts]
    words = [word.removesuffix("s") if len(word) > 2 else word for word in words]
    return " ".join(
        word for word in dict.fromkeys(words) if word not in ("", "st", "nd", "rd", "th")
    )


def usable_units(common: list[str]) -> list[str]:
    """Return the units that get a feature, or none if the column is better read as categories."""
    named = [unit for unit in common if unit]
    return named if len(named) == 1 else common if len(named) <= MOST_UNITS else []


def amounts(
    column: Column, found: Quantities, units: list[str], reader: CellReader, mark: str | None
) -> Array:
    """Return [rows, units]: each cell's number under its own unit, and NaN elsewhere.

    If there is just one unit, a bare number is taken to have it. `mark` is the column's decimal
    mark, if that is known.
    """
    chosen = np.column_stack([found.have(unit) for unit in units])
    if len(units) == 1:
        chosen[:, 0] |= found.have("")
    thousands = reader.thousands(mark)

    def numbers(texts: pa.ChunkedArray, wanted: Flags) -> Array:
        for each in thousands:
            texts = _ungrouped(texts, each, found.rounded)
        values = np.full(len(texts), np.nan)
        if len(rows := np.flatnonzero(wanted)):
            values[rows] = reader.numbers(column._replace(cells=texts).at(rows), mark)
        return values

    read = np.asarray(chosen.any(1))
    low = found.signs * numbers(found.low, read)
    high = numbers(found.high, read & numerals.matches(found.high, "."))
    return np.where(chosen, np.where(np.isnan(high), low, (low + high) / 2)[:, None], np.nan)

"""Client ids, classes and categories. They are text, ordered alike whatever the format."""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedbound.sim.data import limits
from fedbound.sim.data.source import Coded, Flags, Where, first, listed, quoted
from fedbound.sim.errors import InputError

# How programs write a missing value. "None" is left out: it is more often a real category.
MISSING = frozenset({"na", "n/a", "nan", "null", "<na>", "#n/a", "?"})
_SAMPLE = 2**14  # cells, which show whether a column repeats itself
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_WHOLE = re.compile(r"(-?[0-9]+)[.,](?!000$)0+")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def is_number(text: str) -> bool:
    return len(text) < 100 and _NUMBER.fullmatch(text.strip()) is not None


def is_text(cells: pa.ChunkedArray) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def is_blank(cells: pa.ChunkedArray) -> bool:
    if not is_text(cells):
        return cells.null_count == len(cells)
    return not any(
        pc.max(pc.binary_length(pc.utf8_trim_whitespace(c))).as_py() for c in cells.chunks
    )


def once_each(cells: pa.ChunkedArray) -> tuple[pa.ChunkedArray, NDArray[np.int32]]:
    """Return the distinct cells as they first come, and each row's place among them."""
    if not len(cells):
        return cells, np.zeros(0, np.int32)
    whole = cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
    chunks = whole.dictionary_encode(null_encoding="encode").chunks
    places = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
    return pa.chunked_array([chunks[-1].dictionary]), places


def by_cell(answer: Callable[[Any], NDArray[Any]], cells: pa.ChunkedArray) -> NDArray[Any]:
    """Return `answer(cells)`, whose last axis has each cell's own answer.

    Words and dates repeat, so a long column of them is answered once for each spelling.
    """
    if len(cells) <= _SAMPLE or 2 * len(pc.unique(cells[:_SAMPLE])) > _SAMPLE:
        return answer(cells)
    spellings, places = once_each(cells)
    return answer(spellings).take(places, -1)


def as_column(values: Any) -> pa.ChunkedArray:
    """Return a list, array or Series as an Arrow column. Values of mixed types become text."""
    return as_cells(values)[0]


def as_cells(values: Any) -> tuple[pa.ChunkedArray, Flags | None]:
    """Return `as_column(values)` and, if their types were mixed, which values were not text.

    A number that becomes text is spelt as it is named in a column of numbers, so that one word
    among them renames nothing.
    """
    kinds = set()
    # Arrow would give all the objects the first one's type.
    if str(getattr(values, "dtype", "object")) == "object":
        kinds = {_kind(type_) for type_ in set(map(type, values))} - {None}
        if len(kinds) > 1:  # a NaN is a gap, and no number
            filled = (v for v in values if not (isinstance(v, float) and math.isnan(v)))
            kinds = {_kind(type_) for type_ in set(map(type, filled))} - {None}
    # It would also move dates and times to the first one's zone, so they become text.
    if len(kinds) < 2 and not kinds & {date, time, timedelta}:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            column = pa.array(values, from_pandas=True)
            chunked = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
            return chunked, None
    texts = [_spelt(value) for value in values]
    converted = [
        not (text is None or isinstance(v, str)) for v, text in zip(values, texts, strict=True)
    ]
    return pa.chunked_array([pa.array(texts, pa.string())]), np.array(converted, bool)


def _kind(type_: type) -> object:
    """Types of one kind share an Arrow column without any value being changed."""
    kinds = bool | np.bool_, Real, str, list | tuple | np.ndarray, date, time, timedelta
    return None if type_ is type(None) else next((k for k in kinds if issubclass(type_, k)), type_)


def _spelt(value: object) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, timedelta):  # Python leaves out "0 days", which makes it a time of day
        return f"{value.days} days {timedelta(0, value.seconds, value.microseconds)}"
    return value if isinstance(value, str | None) else _name(value)


def coded(column: pa.ChunkedArray, where: Where, gap_cure: str = "") -> Coded:
    if pa.types.is_dictionary(column.type):
        column = pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks])
    if isinstance(column.type, pa.BaseExtensionType):  # such as a UUID
        column = as_column([_name(value) for value in column.to_pylist()])
    if pa.types.is_nested(column.type):
        raise InputError(f"{where(0)}: holds several values. Give each row a single one.")
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    distinct, codes = once_each(column)
    names = [_name(value) for value in distinct.to_pylist()]
    if "" in names:
        row = first(np.isin(codes, [k for k, name in enumerate(names) if not name]))
        raise InputError(
            f"{where(row)}: the value is missing or not finite. Fill it in, or remove the "
            f"row{gap_cure}."
        )
    return ordered(names, codes)


def client_ids(column: pa.ChunkedArray, where: Where, notes: list[str]) -> Coded:
    clients = coded(column, where)
    if odd := [name for name in clients.names if name.lower() in MISSING]:
        notes.append(f"Took {listed(odd)} as a client's name, not as a missing value.")
    if is_text(column) and len(pc.unique(column)) > len(clients.names):
        notes.append(
            "Joined client ids that differ only in spaces around them or in accent coding."
        )
    return clients


def categories(
    column: pa.ChunkedArray, where: Where, cure: str, notes: list[str], gap_cure: str = ""
) -> Coded:
    """As `coded`, but words for a missing value are refused too, with `cure` as a way out."""
    values = coded(column, where, gap_cure)
    if odd := [k for k, name in enumerate(values.names) if name.lower() in MISSING]:
        row = first(np.isin(values.codes, odd))
        raise InputError(
            f"{where(row)}: {quoted(values.names[values.codes[row]])} marks a missing value. "
            f"Fill it in, or remove the row{gap_cure}{cure}."
        )
    _note_twins(values, notes)
    return values


def classes(column: pa.ChunkedArray, where: Where, notes: list[str], cure: str = "") -> Coded:
    """Labels. 3.0 is the class 3, and what looks like a measurement is refused."""
    names, codes = labels = categories(column, where, cure, notes)
    numeric = np.array([is_number(name) for name in names])
    if not numeric.all():
        # Digits among many letters are the classes of EMNIST; among a word or two, a slip.
        fractions = any(is_number(name) and not name.isdigit() for name in names)
        if (fractions or (~numeric).sum() <= 2 <= numeric.sum()) and numeric[codes].mean() > 0.5:
            row = first(~numeric[codes])
            raise InputError(
                f"{where(row)}: {quoted(names[codes[row]])} stands among labels that are numbers. "
                f"Correct it{cure}."
            )
        return labels
    regression = (
        'Classes are for classifiers, not regressions: set model.kind = "linear" or '
        'model.task = "regression"'
    )
    if not all(map(str.isdigit, names)):  # else 01 and 1 stay apart, as ids do
        values = [float(name.replace(",", ".")) for name in names]
        whole = np.array([value.is_integer() for value in values])
        whole &= [not name.endswith(",000") for name in names]  # 1,000 is not surely 1
        if not whole.all():
            row = first(~whole[codes])
            raise InputError(
                f"{where(row)}: the label {names[codes[row]]} is not a plain whole number. "
                f"{regression}{cure}."
            )
        labels = ordered([_name(value) for value in values], codes)
    if len(labels.names) > min(max(100, len(codes) // 2), limits.CLASSES):
        raise InputError(
            f"{where(0)}: this and the other labels take {len(labels.names):,} values in "
            f"{len(codes):,} rows, as a measurement would. {regression}{cure}."
        )
    return labels


def plain_whole(name: str) -> str:
    """Return 3 for 3.0 or 3,0, and any other name as it is. Three zeros may be thousands."""
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name


def as_declared(found: Coded, declared: list[str], key: str | None) -> tuple[Coded, list[str]]:
    """The same rows among the declared names, and the names that match none, whose code is −1.

    A number matches by its value, and a word in another letter case if only one does. Without a
    `key` the names are a stored model's, which may have both 01 and 1.
    """

    def exact(name: str) -> object:
        is_plain = is_number(name) and len(name) < 40 and "e" not in name.lower()
        return Decimal(name.replace(",", ".")) if is_plain else name

    names = [tidy(name) for name in declared]
    places = {exact(name): k for k, name in enumerate(names)}
    if key and (twice := [name for k, name in enumerate(names) if places[exact(name)] != k]):
        raise InputError(f"data.{key} lists {quoted(twice[0])} twice. Keep one.")
    folded: dict[str, int] = {}
    for k, name in enumerate(names):
        folded[name.casefold()] = -1 if name.casefold() in folded else k
    spelt = {name: k for k, name in enumerate(names)}
    codes = np.array(
        [spelt.get(n, places.get(exact(n), folded.get(n.casefold(), -1))) for n in found.names],
        dtype=np.int64,
    )
    return Coded(names, codes[found.codes]), [found.names[k] for k in np.flatnonzero(codes < 0)]


def typed(names: list[str], are_text: bool) -> NDArray[Any]:
    """The values that these names stand for: numbers or truth values, if all of them are."""
    if not are_text:
        if all(_INTEGER.fullmatch(name) and name == str(int(name)) for name in names):
            return np.array([int(name) for name in names])
        if all(is_number(name) and name == _name(float(name.replace(",", "."))) for name in names):
            return np.array([float(name) for name in names])
        if sorted(name.lower() for name in names) == ["false", "true"]:
            return np.array([name.lower() == "true" for name in names])
    return np.array(names, dtype=object)


def _name(value: object) -> str:
    """Empty for a missing value."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(value) if np.isfinite(value) else ""
    if isinstance(value, Decimal):  # in a column, all have as many places as the longest
        return f"{value:f}".rstrip("0").rstrip(".") if "." in f"{value:f}" else f"{value:f}"
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return "" if value is None else tidy(str(value))


def ordered(names: list[str], codes: Any) -> Coded:
    """Equal names merged, then sorted: by value if all are integers, so that 2 precedes 10."""
    order = sorted(set(names))
    if all(_INTEGER.fullmatch(name) for name in order):
        order.sort(key=int)
    place = {name: k for k, name in enumerate(order)}
    return Coded(order, np.array([place[name] for name in names], dtype=np.int64)[codes])


def _note_twins(values: Coded, notes: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in values.names:
        gist = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:")
        if (twin := seen.setdefault(gist, name)) != name:
            notes.append(
                f"Kept values apart that differ only in spelling, as {listed([twin, name])}."
            )
            return

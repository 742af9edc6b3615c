"""A table's feature columns to numbers: measures as they are, and categories one-hot or hashed."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedbound.sim.compute.progress import reached
from fedbound.sim.data import limits
from fedbound.sim.data.images import decode_images, holds_images
from fedbound.sim.data.names import as_declared, categories, coded, is_blank, is_text
from fedbound.sim.data.packed import Packed, Rows
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import Coded, Integers, first, listed, quoted
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.column import Column, floats, is_numeric
from fedbound.sim.data.tables.counters import is_counter
from fedbound.sim.data.tables.hashing import hashed
from fedbound.sim.data.tables.marks import CellReader, cell_marks, found_marks
from fedbound.sim.data.tables.quantities import amounts, read_quantities
from fedbound.sim.data.tables.times import time_features
from fedbound.sim.errors import InputError

UNDECLARED = "Gave no feature to the undeclared values"
UNREAD = "Warning: left gaps for the values"
COUNTER = (
    "Left out column {}, which looks like row numbers or ids; name it in data.feature_columns to "
    "use it."
)


class _Block(NamedTuple):
    """Some features of the rows that have a value in one column."""

    values: NDArray[Any]  # [rows, width]; or if they are sparse, what each row adds at its `places`
    width: int
    places: Integers | None = None

    @classmethod
    def of(cls, values: NDArray[Any] | Coded) -> "_Block":
        if isinstance(values, Coded):
            codes = values.codes[:, None]
            return cls(codes >= 0, len(values.names), codes.clip(min=0))
        values = values[:, None] if values.ndim == 1 else values
        return cls(values, values.shape[1])


def informative(column: Column, train_rows: int, notes: list[str]) -> bool:
    """Whether a column is neither empty nor a row counter, going by all its rows."""
    if is_blank(column.cells):
        notes.append(f"Left out column {quoted(column.name)}, which is empty.")
    elif not column.is_category and is_counter(column, train_rows):
        notes.append(COUNTER.format(quoted(column.name)))
    else:
        return True
    return False


def as_surveyed(columns: list[Column], features: list[Feature]) -> list[Column]:
    """Return the columns that a survey kept, each to be read as it found."""
    known = {feature.name: feature for feature in features}
    return [column._replace(known=known[column.name]) for column in columns if column.name in known]


def encode(
    columns: list[Column],
    decimal: str | None,
    separator: str,
    origin: object,
    notes: list[str],
    reader: CellReader | None = None,
) -> tuple[Rows, list[Feature]]:
    """Return the rows' features, and how each column was read.

    Columns that are `known` are read as that says, each row by itself. Otherwise all the rows
    together decide how. This empties `columns`, whose text is larger than its numbers.
    """
    if not columns:
        raise InputError(
            f"{origin}: no column is left as a feature, once the label, the client, row numbers, "
            "empty columns and rare words are set aside. Add one, or name it in "
            "data.feature_columns."
        )
    if holds_images(columns[0].cells) and getattr(columns[0].known, "kind", "image") == "image":
        return _images(columns.pop(), notes)
    rows = len(columns[0].cells)
    filled: dict[int, Integers] = {}  # the rows that have a value, in the columns with gaps
    for k, column in enumerate(columns):
        columns[k] = column = column.trimmed()
        if column.may_lack and (gaps := column.gaps()).any():
            filled[k] = np.flatnonzero(~gaps)
            columns[k] = column.at(filled[k])
    if filled:
        lacking = sum(rows - len(present) for present in filled.values())
        notes.append(f"Found {lacking:,} gaps, in {listed([columns[k].name for k in filled])}.")
    reader = reader or CellReader(decimal, separator)
    unknown = [column for column in columns if column.known is None]
    marks, common_mark = found_marks(unknown, decimal, separator, notes)
    retyped = [c.name for c, mark in zip(unknown, marks, strict=True) if mark]
    if retyped and not separator:
        notes.append(f"Read the text in {listed(retyped)} as numbers.")
    del unknown
    blocks: list[list[_Block]] = []
    read: list[Feature] = []
    width = 0
    while columns:
        reached(len(read) / (len(read) + len(columns) + 1))  # joining them is a step too
        column = columns.pop(0)
        if (feature := column.known) is not None:
            blocks.append(_as_known(column, feature, reader, notes) if len(column.cells) else [])
        else:
            blocks.append(
                [_Block.of(values := _converted(column, mark := marks.pop(0), decimal, notes))]
            )
            shows_mark = mark and numerals.first_marked(column.cells) is not None
            feature = _feature(column.name, values, mark if shows_mark else common_mark)
        if column.flags_gaps and feature.measures:
            feature = feature.model_copy(update={"flags_gaps": True})
        read.append(feature)
        width += len(feature.names)
        limits.check_shape((rows, width), origin)
    pa.default_memory_pool().release_unused()  # NumPy cannot reuse what Arrow has freed
    return _packed(read, blocks, filled, rows), read


def _packed(
    read: list[Feature], blocks: list[list[_Block]], filled: dict[int, Integers], rows: int
) -> Packed:
    """Join the columns' blocks, and empty their list.

    Outside the rows that `filled` lists for a column, its measures are NaN and the rest 0.
    """
    # Hashed features are many, so their table is held in single precision.
    dtype: Any = np.float32 if any(feature.buckets for feature in read) else np.float64
    sizes = [len(feature.names) - len(feature.categories) - feature.buckets for feature in read]
    added = sum(
        b.places.shape[1] for own in blocks for b in own if b.places is not None and b.width
    )
    numbers, values = np.zeros((sum(sizes), rows), dtype), np.zeros((added, rows), dtype)
    places = np.zeros((added, rows), np.int32)
    fixed: list[int] = []
    slot = width = 0
    for k, (feature, size) in enumerate(zip(read, sizes, strict=True)):
        own, present = numbers[len(fixed) :][:size], filled.get(k, slice(None))
        if k in filled:
            own[: len(feature.measures)] = np.nan
            if feature.flags_gaps:
                own[-1] = 1
                own[-1, present] = 0
        start, width = width, width + len(feature.names)
        fixed += [
            *range(start, start + size - feature.flags_gaps),
            *[width - 1] * feature.flags_gaps,
        ]
        for block in blocks.pop(0):
            if block.places is None:
                most = np.finfo(dtype).max
                own[: block.width, present] = block.values.T.clip(-most, most)
                own = own[block.width :]
            elif block.width:
                slots = slice(slot, slot := slot + block.places.shape[1])
                places[slots] = start
                places[slots, present] += block.places.T
                values[slots, present] = _merged(block.places, block.values, dtype)
            start += block.width
    return Packed(numbers.T.copy(), np.array(fixed, int), values.T.copy(), places.T.copy(), width)


def _merged(places: Integers, values: NDArray[Any], dtype: type) -> NDArray[Any]:
    """Return [slots, rows] of the values. Two that a hash gives one place are summed in the last.

    So their sum is rounded here, and is the same in whatever precision the rows are unpacked.
    """
    merged: NDArray[Any] = values.T.astype(dtype)
    for k in range(1, len(merged)):
        same = np.flatnonzero(places[:, k] == places[:, k - 1])
        merged[k, same] = merged[k - 1, same] + values[same, k]
        merged[k - 1, same] = 0
    return merged


def _images(column: Column, notes: list[str]) -> tuple[NDArray[np.uint8], list[Feature]]:
    channels = column.known.width if column.known else None
    pixels = decode_images(column.cells, column.where, channels, notes)
    return pixels, [Feature(name=column.name, kind="image", width=pixels.shape[1])]


def _feature(name: str, block: NDArray[Any] | Coded, mark: Any) -> Feature:
    if isinstance(block, Coded):
        return Feature(name=name, kind="category", categories=block.names)
    if block.ndim == 2:
        return Feature(name=name, kind="vector", width=block.shape[1])
    return Feature(name=name, decimal=mark)


def _as_known(column: Column, known: Feature, reader: CellReader, notes: list[str]) -> list[_Block]:
    """Read a column that has no gaps, as a survey or a trained model has settled."""
    if known.kind == "category" and not known.buckets:
        return [_Block.of(_among(column, known.categories, notes))]
    if known.kind == "category":
        return _named_or_hashed(column, known, notes)
    if pa.types.is_dictionary(column.cells.type):
        column = column._replace(cells=column.cells.cast(column.cells.type.value_type)).trimmed()
    if known.kind in ("number", "vector"):
        return [_Block.of(_numbers(column, known, reader))]
    if not column.may_lack and (gaps := column.gaps()).any():
        _finite(np.where(gaps, np.nan, 0), column)
    if known.kind == "quantity":
        return _quantities(column.as_text(), known, reader, notes)
    order = {None: "", True: ", with the day first", False: ", with the month first"}
    notes.append(f"Read column {quoted(column.name)} as {known.kind}s{order[known.day_first]}.")
    return [_Block.of(time_features(column, known, reader.trained))]


def _named_or_hashed(column: Column, known: Feature, notes: list[str]) -> list[_Block]:
    names, codes = _coded(column)
    named = as_declared(Coded(names, codes), known.categories, None)[0]
    places, weights = hashed(names, known.buckets)
    notes.append(
        f"Gave {len(named.names):,} common values of column {quoted(column.name)} a feature each, "
        f"and hashed the others to {known.buckets:,} features."
    )
    rare = _Block(weights[codes] * (named.codes < 0)[:, None], known.buckets, places[codes])
    return [_Block.of(named), rare]


def _quantities(
    column: Column, known: Feature, reader: CellReader, notes: list[str]
) -> list[_Block]:
    found = read_quantities(column.cells)
    values = amounts(column, found, known.units, reader, known.decimal)
    has, name = ~np.isnan(_finite(values, column._replace(may_lack=True))), quoted(column.name)
    bands = Coded([], np.full(len(values), -1))
    if known.categories:
        bands = as_declared(_coded(column), known.categories, None)[0]
    units = f" in {listed(known.units)}" * any(known.units)
    notes.append(f"Read column {name} as numbers{units}, and a band as its middle or its one end.")
    if (lost := ~has.any(1) & (bands.codes < 0)).any():
        numeric = numerals.matches(column.cells, r"^\PL*\pN\PL*$")
        if (odd := lost & numeric & (found.units.codes < 0)).any():
            raise InputError(
                f"{column.shown(first(odd))} is not a number. Correct it{column.cure}."
            )
        others = listed(pc.unique(column.cells.filter(lost)).to_pylist())
        notes.append(f"{UNREAD} {others} of column {name}, as no number in a known unit.")
    return [_Block.of(values), *[_Block.of(has)] * (len(known.units) > 1), _Block.of(bands)]


def _numbers(column: Column, known: Feature, reader: CellReader) -> NDArray[np.float64]:
    """Read numbers, or lists of them. A stray band without a unit, such as 90+, is a number too."""
    if is_text(column.cells) and known.kind == "number":
        is_plain = numerals.plain_values(column.cells) is not None
        is_plain = is_plain or bool(np.logical_or(*cell_marks(column).values()).all())
        if not is_plain and (bands := read_quantities(column.cells)).have("").all():
            return _finite(amounts(column, bands, [""], reader, known.decimal)[:, 0], column)
        return _finite(reader.numbers(column, known.decimal), column)
    values = _typed_numbers(column)
    if (found := _feature(column.name, values, None)).measures != known.measures:
        raise InputError(
            f"{column.where(0)}: holds {_held(found)}, but in training it held {_held(known)}. "
            "Give it as it was."
        )
    return values


def _held(column: Feature) -> str:
    kinds = {"number": "numbers", "image": "images"}
    return kinds.get(column.kind, f"lists of {column.width:,} numbers")


def _among(column: Column, names: list[str], notes: list[str]) -> Coded:
    """The column's codes among these categories, with −1 for any other value."""
    name = quoted(column.name)
    limits.at_most(limits.DECLARED_CATEGORIES, len(names), "categories", f"column {name}")
    values, others = as_declared(_coded(column), names, "categories" if column.declared else None)
    why = ", as declared" * bool(column.declared)
    notes.append(f"Made column {name} one-hot{why}: {listed(values.names)}.")
    if others:
        notes.append(f"{UNDECLARED} {listed(others)} of column {name}.")
    return values


def _converted(
    column: Column, mark: str | None, decimal: str | None, notes: list[str]
) -> NDArray[Any] | Coded:
    cells, kind, name = column.cells, column.cells.type, quoted(column.name)
    if column.declared:
        return _among(column, column.declared, notes)
    if (column.is_category and len(cells)) or pa.types.is_dictionary(kind):
        return _one_hot(column, _coded(column), notes)
    if mark is not None:
        if numerals.has_leading_zeros(cells):
            notes.append(f"Read column {name} as numbers despite its leading zeros{column.cure}.")
        return _finite(numerals.parse(cells, mark), column)
    if is_text(column.cells):
        numerals.require_words(
            cells, decimal or numerals.MARKS, column.where, column.cure, column.gap_cure
        )
        words = categories(cells, column.where, column.cure, notes, column.gap_cure)
        if not {word.lower() for word in words.names} <= {"true", "false"}:
            return _one_hot(column, words, notes)
        cells = pa.array(np.array([w.lower() == "true" for w in words.names])[words.codes])
    if pa.types.is_boolean(cells.type):
        notes.append(f"Read true as 1 and false as 0 in column {name}.")
    return _typed_numbers(column._replace(cells=cells))


def _typed_numbers(column: Column) -> NDArray[np.float64]:
    """The values of a column whose type is a number, a truth value or a list of numbers."""
    if column.holds_lists:
        return _vectors(column)
    kind = column.cells.type
    if not (is_numeric(kind) or kind in (pa.bool_(), pa.null())):
        raise InputError(
            f"{column.where(0)}: holds {kind}, which is neither numbers nor text. "
            "Convert it, or add it to data.ignore_columns."
        )
    return _finite(floats(column.cells), column)


def _coded(column: Column) -> Coded:
    return coded(column.cells, column.where, column.gap_cure)


def _one_hot(column: Column, values: Coded, notes: list[str]) -> Coded:
    notes.append(f"Made column {quoted(column.name)} one-hot: {listed(values.names)}.")
    return values


def _vectors(column: Column) -> NDArray[np.float64]:
    lengths = pc.list_value_length(column.cells).fill_null(0).to_numpy()
    if (odd := (lengths != lengths[0]) | (lengths == 0)).any():
        raise InputError(
            f"{column.where(first(odd))}: holds {lengths[first(odd)]:,} numbers. "
            "Give every row of the column the same number of them, at least one."
        )
    return _finite(floats(pc.list_flatten(column.cells)).reshape(len(lengths), -1), column)


def _finite(values: NDArray[np.float64], column: Column) -> NDArray[np.float64]:
    each = ~np.isinf(values) if column.may_lack else np.isfinite(values)
    sound = np.all(each, axis=tuple(range(1, each.ndim)))
    if not sound.all():
        raise InputError(
            f"{column.where(first(~sound))}: the value is missing or not finite. "
            f"Fill it in, or remove the row{column.gap_cure}."
        )
    return values

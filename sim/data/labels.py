"""What a source's labels mean: a class or a number for each row, or several of either."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedbound.sim.config.data import Data
from fedbound.sim.config.run import Model
from fedbound.sim.data import limits
from fedbound.sim.data.names import (
    as_cells,
    as_declared,
    categories,
    classes,
    coded,
    is_text,
    ordered,
    plain_whole,
)
from fedbound.sim.data.packed import measured
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import Coded, Integers, LabelCells, first, listed
from fedbound.sim.data.survey.findings import Survey
from fedbound.sim.data.survey.poll import require_several
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.column import Column
from fedbound.sim.data.tables.features import encode
from fedbound.sim.errors import InputError

IGNORED = -100  # torch's mark for a position without a label
FEW_CLASSES = 100  # whole numbers with no more distinct values are never taken for measurements
_SURELY_CLASSES = 20
UNCOMMON = 0.03  # `auto` is a regression if this share of the labels is beyond so many values


class Flat(NamedTuple):
    """All the labels in one column, row after row."""

    shape: tuple[int, ...]  # [rows, *positions]
    cells: LabelCells

    @property
    def per_row(self) -> int:
        return math.prod(self.shape[1:])


class Labels(NamedTuple):
    values: NDArray[Any]  # [rows, *positions]: indices of `names`, or in a regression numbers
    names: list[str]  # every label as it is spelt, whether or not it is a class
    classes: list[str]  # none in a regression
    are_text: bool = False  # by their type, though they may look like numbers


def stated_task(given: LabelCells, spec: Data, model: Model) -> str | None:
    """Return the task if the config settles it."""
    return model.stated_task or ("classification" if spec.classes or given.as_spelt else None)


def flat_labels(
    given: LabelCells, of_classes: bool, owners: Integers | None, notes: list[str]
) -> Flat:
    """Return the labels in one column. If they may be classes, one-hot rows become their places.

    A private run gives the `owners` of the training rows, so that no one user decides that.
    """
    values = given.values
    if not isinstance(values, np.ndarray):
        if not (pa.types.is_nested(values.type) and hasattr(values.type, "value_type")):
            return Flat((len(values),), given)
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if (odd := (lengths != lengths[0]) | (lengths == 0)).any():
            raise InputError(
                f"{given.where(first(odd))}: holds {lengths[first(odd)]:,} labels. Give every row "
                f"the same number of them, and pad classes with {IGNORED}."
            )
        values = pc.list_flatten(values).to_numpy().reshape(len(values), -1)
    values = values.reshape(-1) if values.size == len(values) else values
    if of_classes and owners is not None and _may_be_one_hot(values):
        require_several(~_are_one_hot(values), owners, given.where, "the labels are not one-hot")
    values = without_one_hot(values, notes) if of_classes else values
    where, each = given.where, values.size // len(values)
    cells, converted = as_cells(values.reshape(-1))
    given = given._replace(values=cells, where=lambda k: where(k // each), converted=converted)
    return Flat(values.shape, given)


def without_one_hot(y: NDArray[Any], notes: list[str]) -> NDArray[Any]:
    if not (_may_be_one_hot(y) and _are_one_hot(y).all()):
        return y
    notes.append("Read the one-hot labels as the place of their 1.")
    return y.argmax(1)


def _may_be_one_hot(y: NDArray[Any]) -> bool:
    return y.ndim == 2 and y.dtype.kind in "biuf"


def _are_one_hot(y: NDArray[Any]) -> NDArray[np.bool_]:
    return ((y == 1).sum(1) == 1) & ((y != 0).sum(1) == 1)


def read_labels(
    flat: Flat, train_rows: int, spec: Data, model: Model, survey: Survey | None, notes: list[str]
) -> Labels:
    """Read the labels as the survey found them, or without one as the training rows show them.

    The task is then the model's, or else a regression if the labels look like measurements. A test
    split adds no class, and its rows may lack a label.
    """
    given, count = flat.cells, train_rows * flat.per_row
    training, task = given._replace(values=given.values[:count]), stated_task(given, spec, model)
    several = flat.per_row > 1
    if survey is not None:
        regression = not survey.classes
    elif task is None and not (several and pa.types.is_integer(given.values.type)):
        regression = are_measurements(training.values)
        if model.kind == "auto" and (values := _values(training.values)) is not None:
            regression |= bool((values % 1).any()) or uncommon(values) > UNCOMMON * len(values)
    else:
        regression = task == "regression"
    if regression:
        return Labels(numbers_of(given, spec, survey, notes).reshape(flat.shape), [], [])

    if spec.classes or given.as_spelt or (several and pa.types.is_integer(given.values.type)):
        found = coded(training.values, given.where)
    elif survey is not None:
        found = plain_names(training, flat.per_row)
    else:
        found = classes(training.values, given.where, notes, given.cure)
    names = _classes(found, training, several, spec, notes)
    names = names if survey is None else survey.classes
    if not (spec.classes or given.as_spelt):
        _require_one_spelling(names, spec.source)
    limits.at_most(limits.CLASSES * (100 if several else 1), len(names), "classes", spec.source)
    if len(names) < 2:
        raise InputError(
            f"{spec.source}: every row has the label {listed(names) or IGNORED}. Give two "
            "classes or more, and check data.label_column if this is a table."
        )
    tested = _test_labels(given, count)
    values = np.concatenate([found.codes, tested.codes + len(found.names)])
    are_text = _are_text(training, found, names if survey else None)
    return Labels(values.reshape(flat.shape), [*found.names, *tested.names], names, are_text)


def _test_labels(given: LabelCells, start: int) -> Coded:
    """Return the labels from `start` on. A missing one gets the last name, which is empty."""
    every = Column("", given.values, given.where, is_category=True)
    tested = every.at(np.arange(start, len(given.values)))
    labelled = tested.at(filled := np.flatnonzero(~tested.gaps()))
    found = coded(labelled.cells, labelled.row_place)
    codes = np.full(len(tested.cells), len(found.names))
    codes[filled] = found.codes
    return Coded([*found.names, ""], codes)


def plain_names(given: LabelCells, per_row: int) -> Coded:
    """Return each label's name by that label alone: 3.0 is the class 3."""
    if given.as_spelt or per_row > 1:
        return coded(given.values, given.where)
    names, codes = categories(given.values, given.where, given.cure, [])
    return ordered([*map(plain_whole, names)], codes)


def _require_one_spelling(names: list[str], origin: str) -> None:
    """Refuse classes such as Yes and yes. Single letters may differ in case, as EMNIST's do."""
    seen: dict[str, str] = {}
    for name in names:
        if len(name) > 1 and (twin := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{origin}: the labels {listed([twin, name])} differ only in letter case. List the "
                "classes in data.classes: one of the two to join them, or both to keep them apart."
            )


def _are_text(given: LabelCells, found: Coded, public: list[str] | None) -> bool:
    """Whether the source's own types say so. Text files and folders' names have no types.

    In a private run, a label that is not one of the `public` classes has no say.
    """
    kind = given.values.type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_string = given.typed and kind in (pa.string(), pa.large_string())
    if given.converted is None or public is None:
        return is_string
    counted = as_declared(found, public, None)[0].codes >= 0
    converted = given.converted[: len(counted)]
    if (counted & converted).any() and (texts := counted & ~converted).any():
        raise InputError(
            f"{given.where(first(texts))}: this label is text, and others are not. Give all the "
            "labels one type."
        )
    return not (counted & converted).any()


def are_measurements(cells: pa.ChunkedArray, fractions: float = 0.5) -> bool:
    """Whether labels are whole numbers that hardly repeat, or over this share are fractions."""
    if pa.types.is_decimal(cells.type):
        return True
    if (values := _values(cells)) is None:
        return False
    many = len(np.unique(values)) > min(max(FEW_CLASSES, len(values) // 2), limits.CLASSES)
    return bool(many or np.mean(values != np.round(values)) > fractions)


def uncommon(values: NDArray[np.float64]) -> int:
    """Return how many of the numbers are none of the commonest few. Ages and prices have many.

    One number more changes that by at most 1.
    """
    counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
    return int(np.sort(counts)[:-_SURELY_CLASSES].sum())


def require_clear_task(flat: Flat, train_rows: int, owners: Integers | None, kind: str) -> None:
    """Refuse many whole numbers, if this kind of model might take them for the wrong task.

    An `mlp` takes them for classes, which is clear only if they number things from 0 or 1. `auto`
    takes them for measurements, which is clear only if they do not, as ages and prices do not.
    A private run gives the rows' `owners`.
    """
    rows = np.arange(train_rows) if owners is None else without_largest_user(owners)
    if (
        flat.per_row > 1
        or not len(rows)
        or are_measurements(cells := flat.cells.values.take(rows), 0)
    ):
        return
    distinct = np.unique(values) if (values := _values(cells)) is not None else np.empty(0)
    count = len(distinct)
    if count <= _SURELY_CLASSES:
        return
    are_numbering = 0 <= distinct[0] <= distinct[-1] <= 1.1 * count
    if are_numbering == (kind == "auto"):
        raise InputError(
            f"{flat.cells.where(0)}: the labels are {count:,} whole numbers from "
            f"{distinct[0]:.15g} to {distinct[-1]:.15g}, which may be measurements or classes. Set "
            'model.task to "regression" or "classification".'
        )


def without_largest_user(owners: Integers) -> Integers:
    """Return the rows of all users but the one with the most, who could outweigh the rest."""
    return np.flatnonzero(owners != np.bincount(owners).argmax())


def _values(cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """The labels as numbers, or None if they are not all numbers."""
    if is_text(cells):
        cells = pc.utf8_trim_whitespace(cells.fill_null(""))
        marks = numerals.possible_marks(cells, numerals.MARKS)
        return numerals.parse(cells, max(marks)) if marks else None
    numeric = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
    return np.asarray(cells.cast(pa.float64(), safe=False)) if numeric else None


def numbers_of(
    given: LabelCells, spec: Data, survey: Survey | None, notes: list[str]
) -> NDArray[np.float64]:
    """Return a regression's labels, read by the rules of a table's features."""
    if spec.classes or given.as_spelt:
        raise InputError(
            "a regression's label is a number. Remove data.classes, and take the label out of "
            "data.category_columns."
        )
    column = _Label("label", given.values, given.where, converted=given.converted)
    if survey is not None:
        column = column._replace(known=Feature(name="label", decimal=survey.label_decimal))
    said: list[str] = []
    values, (read,) = encode([column], spec.decimal, given.separator, spec.source, said)
    if read.kind != "number":
        raise InputError(
            f"{given.where(0)}: a regression's label is a number, and these are names. Check "
            'data.label_column, or train a classifier, such as model.kind = "logistic".'
        )
    notes += said
    return measured(values, [0])[:, 0]


class _Label(Column):
    def where(self, row: int) -> str:
        return self.row_place(row)

    @property
    def cure(self) -> str:
        return ""

    @property
    def gap_cure(self) -> str:
        return ""


def _classes(
    found: Coded, given: LabelCells, several: bool, spec: Data, notes: list[str]
) -> list[str]:
    """The declared classes, or else all the labels that occur, less torch's mark for none."""
    names, mark = found.names, str(IGNORED)
    if mark in names and not given.as_spelt and mark not in (spec.classes or ()):
        if not several:
            raise InputError(
                f"{given.where(first(found.codes == names.index(mark)))}: the label {IGNORED} is "
                "torch's mark for a row without one. Remove such rows; or, if it is a class, list "
                "it in data.classes."
            )
        notes.append(f"Ignored the positions whose label is {IGNORED}.")
        names = [name for name in names if name != mark]
    if not (spec.classes and names):
        return names
    declared, others = as_declared(Coded(names, np.arange(0)), spec.classes, "classes")
    if others:
        raise InputError(
            f"{spec.source}: the labels {listed(others)} are not in data.classes. Correct or "
            "remove those rows; or add the labels, if they may be published."
        )
    return declared.names

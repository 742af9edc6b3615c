"""What every reader returns, and the wording that they share."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.errors import InputError

if TYPE_CHECKING:
    from fedbound.sim.data.tables.column import Column

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
IMPUTE = '; or set data.missing = "impute"'  # to end the refusal of a gap among features
Where = Callable[[int], str]  # a row's place, as its user would look it up


class Coded(NamedTuple):
    """A column of names, as its distinct names in order and each row's index among them."""

    names: list[str]
    codes: Integers


@dataclass(frozen=True)
class Files:
    train: list[Path]
    test: list[Path]
    # By file, the columns that its folders' names give it.
    partitions: dict[Path, dict[str, str | None]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[list[Path]]:
        return iter((self.train, self.test))


class LabelCells(NamedTuple):
    """Labels as the source has them, one or several for each row."""

    values: Any  # an Arrow column, or an array [rows, …]
    where: Where
    cure: str = ""  # a way out, to end a refusal
    as_spelt: bool = False  # whether they are known to be names
    separator: str = ""  # of a text table
    name: str = "y"
    typed: bool = True  # whether text is text by its type, and not for lack of types
    converted: Flags | None = None  # as in a `Column`


@dataclass(frozen=True)
class Source:
    """Rows in file order. The last `test_rows` are the source's own test split."""

    # An array, or the columns of a table that may become features. 8-bit pixels stay bytes until
    # they are dealt, at a quarter the memory.
    features: "NDArray[Any] | list[Column]"
    labels: LabelCells
    clients: Coded | None = None  # may stop short of the test rows
    test_rows: int = 0
    first_gap: str = ""  # the place of a NaN among arrays' features
    has_test_split: bool = False  # even an empty one
    # How its parts differ, if they are brought to a form that one user's part could decide.
    uneven: str = ""
    # The tasks for which a built-in model needs its columns scaled.
    tasks_to_scale: set[str] = field(default_factory=set)

    def is_raw(self, regression: bool) -> bool:
        """Whether a built-in model needs its columns scaled, once the task is known."""
        return ("regression" if regression else "classification") in self.tasks_to_scale

    @property
    def train_rows(self) -> int:
        return len(self.labels.values) - self.test_rows


def require_no_gap(place: str, missing: str) -> None:
    if place and missing != "impute":
        raise InputError(
            f"{place}: the value is missing or not finite. Fill it in, or remove the row{IMPUTE}."
        )


@contextmanager
def within_memory(origin: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{origin}: too large for the memory. Use a part of the data.") from None


@contextmanager
def reading(origin: object, kind: str) -> Iterator[None]:
    """Turns a parser's failure into a message. On damaged files they raise nearly anything."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnicodeDecodeError:
        raise InputError(f"{origin}: not UTF-8 text. Save it as {kind} in UTF-8.") from None
    except PermissionError as error:
        raise InputError(f"{origin}: {error.strerror}. Make it readable.") from None
    except Exception as error:
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise InputError(
            f"{origin}: cannot be read as {kind} ({reason}). "
            "It is damaged or of another kind; save or download it again."
        ) from None


def in_parts(sizes: Sequence[int], where: Callable[[int, int], str]) -> Where:
    """Places in parts laid end to end, given the place of a row within a part."""
    starts = np.cumsum([0, *sizes])

    def place(row: int) -> str:
        part = int(np.searchsorted(starts, row, side="right")) - 1
        return where(part, row - int(starts[part]))

    return place


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted distinct values. `np.unique` hashes them, which takes ten times as long."""
    return np.unique(values, return_counts=True)[0]


def first(flags: Any) -> int:
    return int(np.argmax(np.asarray(flags)))


def quoted(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = 60
    return shortener.repr(value)


def listed(names: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(quoted(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"

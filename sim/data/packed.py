"""A table's features without their zeros, which one-hot and hashed columns are nearly all."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# Whole rows are quicker to pick from, so they are packed only if they would take this many times
# the numbers, and so many in all.
_LEAST_SAVING, _LEAST_NUMBERS = 3, 2**24


@dataclass(frozen=True)
class Packed:
    """Rows of `width` features. Unpacked, they are the same bits however they were held.

    Attributes:
        numbers: [rows, k], the features that any row may have, such as a column of prices.
        fixed: [k], their places in a whole row, in rising order.
        values: [rows, m], what each row adds to a row of zeros, such as the 1 of its category.
        places: [rows, m], where it adds them. These are never among the `fixed` places.
        width: The number of features in a whole row.
    """

    numbers: NDArray[np.floating]
    fixed: NDArray[np.int64]
    values: NDArray[np.floating]
    places: NDArray[np.int32]
    width: int
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.numbers.dtype

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: NDArray[Any] | slice) -> Self:
        """Return some of the rows, still packed."""
        numbers, values, places = self.numbers[rows], self.values[rows], self.places[rows]
        return replace(self, numbers=numbers, values=values, places=places)

    def unpacked(self) -> NDArray[np.floating]:
        """Return the whole rows, as [rows, width]."""
        if len(self.fixed) == self.width:
            return self.numbers
        whole, rows = np.zeros(self.shape, self.dtype), np.arange(len(self))
        whole[:, self.fixed] = self.numbers
        for places, values in zip(self.places.T, self.values.T, strict=True):
            whole[rows, places] += values
        return whole

    def if_it_pays(self) -> "Rows":
        """Return these rows if packing saves much memory, and else the whole rows."""
        held = len(self.fixed) + 2 * self.places.shape[1]
        pays = self.width >= _LEAST_SAVING * held and len(self) * self.width >= _LEAST_NUMBERS
        return self if pays else self.unpacked()


Rows = NDArray[Any] | Packed


def unpacked(rows: Rows) -> NDArray[Any]:
    """Return rows as an array, however they are held."""
    return rows.unpacked() if isinstance(rows, Packed) else rows


def measured(rows: Rows, places: list[int]) -> NDArray[Any]:
    """Return a copy of some features of flat rows. None of them may be one-hot or hashed."""
    if isinstance(rows, Packed):
        return rows.numbers[:, np.searchsorted(rows.fixed, places)]
    return rows[:, places]


def without_gaps(rows: Rows) -> Rows:
    """Return the rows with 0 in place of each NaN."""
    if isinstance(rows, Packed):
        return replace(rows, numbers=np.nan_to_num(rows.numbers))
    return np.nan_to_num(rows)


def largest_sizes(rows: Rows) -> NDArray[Any]:
    """Return the largest absolute value of each feature of flat rows, leaving out gaps."""
    if not isinstance(rows, Packed):
        return np.fmax(np.fmax.reduce(rows), -np.fmin.reduce(rows))
    sizes = np.zeros(rows.width, rows.dtype)
    sizes[rows.fixed] = largest_sizes(rows.numbers)
    np.maximum.at(sizes, rows.places.ravel(), np.abs(rows.values).ravel())
    return sizes

"""A packed table on a device, which gives whole rows where a tensor of them would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from fedbound.sim.data.packed import Packed, Rows
from fedbound.sim.models.learner import as_tensor

_AT_ONCE = 2**16  # packed rows, whose copies in float64 stay small


@dataclass(frozen=True)
class PackedRows:
    """Stands for a tensor [rows, width] that is mostly zeros, with the fields of a `Packed`.

    Indexing, `index_select` and `split` give ordinary tensors of whole rows. So a model that takes
    its rows in passes or batches never holds more than those.
    """

    numbers: Tensor
    fixed: Tensor
    values: Tensor
    places: Tensor
    width: int

    def __getitem__(self, rows: Any) -> Tensor:
        """Return [*rows.shape, width] for a tensor of row numbers, or the rows of a slice."""
        numbers = self.numbers[rows]
        whole = numbers.new_zeros((*numbers.shape[:-1], self.width))
        whole.scatter_add_(-1, self.places[rows].long(), self.values[rows])
        return whole.scatter_(-1, self.fixed.expand(numbers.shape), numbers)

    def index_select(self, axis: int, rows: Tensor) -> Tensor:
        assert axis == 0
        return self[rows]

    def split(self, size: int) -> Iterator[Tensor]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def gram(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return Σ weight·x̃x̃ᵀ in float64, where x̃ is one of these rows with a 1 appended.

        It takes rows × nonzeros² operations, where whole rows would take rows × width².
        """
        side = self.width + 1
        gram, fixed = np.zeros((side, side)), np.append(self.fixed, self.width)
        for some, shares in zip(rows.split(_AT_ONCE), weights.split(_AT_ONCE), strict=True):
            roots, places = shares.sqrt()[:, None], self.places[some].numpy()
            numbers = (functional.pad(self.numbers[some], (0, 1), value=1) * roots).numpy()
            values, starts = self.values[some] * roots, np.arange(len(some) + 1) * places.shape[1]
            added = csr_array((values.numpy().ravel(), places.ravel(), starts), (len(some), side))
            mixed, among = added.T @ numbers, (added.T @ added).tocoo()
            gram[np.ix_(fixed, fixed)] += numbers.T @ numbers
            gram[:, fixed] += mixed
            gram[fixed] += mixed.T
            np.add.at(gram, among.coords, among.data)
        return torch.from_numpy(gram)

    def flatten(self, axis: int) -> Self:
        """Return these rows, which are flat already."""
        assert axis == 1
        return self

    def to(self, device: torch.device) -> Self:
        parts = "numbers", "fixed", "values", "places"
        return replace(self, **{name: getattr(self, name).to(device) for name in parts})

    def cpu(self) -> Self:
        return self.to(torch.device("cpu"))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.width))

    def numel(self) -> int:
        return self.shape.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self.numbers.dtype

    @property
    def device(self) -> torch.device:
        return self.numbers.device

    def is_floating_point(self) -> bool:
        return True

    def new_empty(self, size: Any) -> Tensor:
        return self.numbers.new_empty(size)


def as_features(rows: Rows, dtype: torch.dtype) -> Tensor:
    """Return the rows as a tensor, or as what stands for one if they are packed."""
    if not isinstance(rows, Packed):
        return as_tensor(rows, dtype)
    numbers, values = as_tensor(rows.numbers, dtype), as_tensor(rows.values, dtype)
    fixed, places = torch.from_numpy(rows.fixed), torch.from_numpy(rows.places)
    return cast(Tensor, PackedRows(numbers, fixed, values, places, rows.width))

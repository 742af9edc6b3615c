"""The matrix C of correlated noise, also known as DP-FTRL (Kairouz et al. 2021).

Round t adds σS·(C⁻¹z)_t to its sum, where z is standard normal and C is lower-triangular. Later
noise then takes back some of the earlier noise, so that less of it piles up in the model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.noise.series import reciprocal

Array = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class NoiseMatrix:
    """C_ts = c_(t−s)/scale_s: a Toeplitz matrix whose columns are scaled to a norm of at most 1.

    Attributes:
        rounds: T, the size of the matrix.
        weights: In a banded matrix these are c_1, c_2, …, and the rest are 0. Always c_0 = 1.
        decays: If there are any, the matrix is a buffered linear Toeplitz one, or BLT (Dvijotham
            et al. 2024). Then c_i = Σ_j weights_j·decays_j^(i−1).
        unit_columns: Whether each column is scaled to norm 1. Otherwise they share one scale, at
            which the first and longest has norm 1.
    """

    rounds: int
    weights: tuple[float, ...]
    decays: tuple[float, ...] = ()
    unit_columns: bool = False

    def __post_init__(self) -> None:
        fading = len(self.decays) == len(self.weights) and all(0 <= d <= 1 for d in self.decays)
        if self.rounds < 1 or (self.decays and not fading):
            raise ValueError("a matrix needs a round, and a decay from 0 to 1 for each weight")

    @property
    def buffers(self) -> int:
        """How many vectors a run keeps for each message."""
        return len(self.decays) or min(len(self.weights), self.rounds - 1)

    @cached_property
    def column(self) -> Array:
        """c, as far as its last band within the run."""
        rest = np.array(self.weights)
        if self.decays:
            rest = np.power(self.decays, np.arange(self.rounds - 1)[:, None]) @ rest
        return np.concatenate([[1.0], rest])[: self.rounds]

    @cached_property
    def scales(self) -> Array:
        """What each of the T columns is divided by."""
        norms = np.sqrt(np.cumsum(self.column**2))
        padded = np.pad(norms, (0, self.rounds - len(norms)), "edge")
        return padded[::-1] if self.unit_columns else np.full(self.rounds, norms[-1])

    @cached_property
    def inverse_column(self) -> Array:
        """g, such that (C⁻¹)_ts = scale_t·g_(t−s)."""
        return reciprocal(self.column, self.rounds)

    def inverse_row(self, t: int) -> Array:
        """Return how round t's noise is made from z_0, …, z_t."""
        return self.scales[t] * self.inverse_column[t::-1]

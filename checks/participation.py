"""What the accountant may assume of a user's rounds. It does not import torch."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from fedbound.sim.config.protocol import Protocol
from fedbound.sim.noise.matrix import NoiseMatrix
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.sensitivity import squared_sensitivities

_ROUNDING = 1e-9  # of a column's squared norm; the accountant's own margin is larger


class Participation(NamedTuple):
    """How users come to take part, and whether they keep state from one round to the next.

    Attributes:
        cohorts: "uniform" for sampling from everyone, "groups" for cyclic Poisson sampling, or
            "turns" for limits on participation.
        separation: Under the last two, the least distance between two rounds of one user.
        most: Under the last, the most rounds of one user, if there is such a limit.
        remembers: Whether clients keep state.
    """

    cohorts: str
    separation: int
    most: int | None
    remembers: bool = False

    @classmethod
    def of(cls, protocol: Protocol, remembers: bool) -> "Participation":
        """Return what a config says, for where no method has been built from it."""
        return cls(protocol.sampler, protocol.separation, protocol.max_participations, remembers)

    def accounted(self, sampled: Mechanism, matrix: NoiseMatrix | None, rounds: int) -> Mechanism:
        """Return the mechanism, which is given as for independent noise and uniform cohorts.

        Sampling gets credit only where docs/privacy.md has an argument for it. Otherwise
        every user is taken to join whenever it may, and Δ is computed from the matrix.
        """
        poisson = sampled.sampling == "poisson"
        if self.cohorts == "uniform" and matrix is None:
            return replace(sampled, credit_for_sampling=poisson or not self.remembers)
        apart = 1 if self.cohorts == "uniform" else self.separation
        most = self.most if self.cohorts == "turns" and self.most else rounds
        squared = _squared_sensitivities(matrix, apart, min(most, -(-rounds // apart)))
        within_groups = matrix is None or len(matrix.column) <= apart
        amplified = self.cohorts == "groups" and poisson and (apart == 1 or not self.remembers)
        if amplified and within_groups and squared[0] <= 1 + _ROUNDING:
            return replace(sampled, separation=apart)
        return replace(
            sampled, separation=apart, credit_for_sampling=False, squared_sensitivities=squared
        )


@lru_cache(64)
def _squared_sensitivities(matrix: NoiseMatrix | None, apart: int, most: int) -> tuple[float, ...]:
    if matrix is None:
        return tuple(range(1, most + 1))
    return tuple(squared_sensitivities(matrix.column, matrix.scales, apart, most).tolist())

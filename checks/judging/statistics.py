"""Tests of the mean of sampled differences lhs − rhs. docs/claims.md derives their levels.

There are two, because the two mistakes differ in cost. Leaving Student's interval only makes a
claim suspect. Refuting it takes winning a bet against it, which needs a proven range.

The rounding allowance is taken from each draw and added to the bet's divisor, which can only lower
the wealth. An equality counts as two assertions. A violation of δ takes about 30/log(1 + δ/b) draws
to show, where −b is the least that a draw can be. A sample that leaves its last shell's range is
not from the protocol that the ranges describe, so they are then not used.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, stdtrit

from fedbound.checks.judging.evidence import Array

SUSPICION_LEVEL = 1e-3
REFUTATION_LEVEL = 1e-12
FEWEST_INSTANCES = 50
FEWEST_DRAWS = 10
FEWEST_DRAWS_TO_REFUTE = 32
_STAKES = np.array([0.99, 0.8, *0.5 ** np.arange(1, 15)])  # shares of the wealth put at risk


def student_margin(samples: Array) -> Array:
    """Half-widths of Student's intervals for samples [draws, cells], jointly at 99.9%."""
    return _student(len(samples), samples.var(0) * len(samples))


def _student(draws: int, squares: Array) -> Array:
    if draws < 2:
        return np.full(len(squares), np.inf)
    quantile = -stdtrit(draws - 1, SUSPICION_LEVEL / (2 * len(squares)))
    return quantile * np.sqrt(squares / (draws * (draws - 1)))


def margin(lhs: Array, rhs: Array, swing: float) -> Array:
    """The half-width for the mean of lhs − rhs, from [draws, cells], that raises suspicion."""
    return Spread.of(lhs, rhs).margin(swing)


class Spread(NamedTuple):
    """Of some draws of lhs − rhs, for each cell."""

    draws: int
    mean: Array
    squares: Array  # their sum, about the mean
    low: Array
    high: Array
    left: Array  # the largest size of each side
    right: Array

    @classmethod
    def of(cls, lhs: Array, rhs: Array) -> "Spread":
        gaps = lhs - rhs
        mean, sizes = gaps.mean(0), (np.abs(lhs).max(0), np.abs(rhs).max(0))
        return cls(len(gaps), mean, ((gaps - mean) ** 2).sum(0), gaps.min(0), gaps.max(0), *sizes)

    def and_(self, other: "Spread") -> "Spread":
        """Of both sets of draws."""
        draws, apart = self.draws + other.draws, other.mean - self.mean
        between = apart**2 * (self.draws * other.draws / draws)
        return Spread(
            draws,
            self.mean + apart * (other.draws / draws),
            self.squares + other.squares + between,
            np.minimum(self.low, other.low),
            *map(np.maximum, self[4:], other[4:]),
        )

    def margin(self, swing: float) -> Array:
        """Draws that hardly vary say nothing about their range: what varies may not have happened.

        Unless `swing` says how large that could be, it is taken to be as large as the sides, or to
        be any size if a side was always 0, like the indicator of a rare event.
        """
        size = self.left + self.right
        flat, differs = self.high - self.low < 1e-4 * size, np.abs(self.mean) > 1e-12 * size
        unseen = swing or np.where((self.left > 0) & (self.right > 0), size, np.inf)
        missed = -math.log(SUSPICION_LEVEL) / self.draws  # the chance of an outcome not yet seen
        return _student(self.draws, self.squares) + np.where(flat & differs, unseen, 0) * missed


def floor_and_tail(levels: Sequence[float], depths: Array, draws: int) -> Array:
    """A depth b for each draw D, and a bound on E max(0, −b − D), by which a floor at −b lifts it.

    D ≥ −depths[k] but with a chance of exp(−levels[k]), and always for the last. The floor is the
    one that lets this many draws prove the smallest violation.
    """
    depths = np.maximum.accumulate(np.where(np.isnan(depths), np.inf, depths))
    bounded = np.isfinite(depths[-1])
    depths = np.where(bounded, depths, 0)
    chances = np.exp(-np.array(levels)).reshape(-1, *[1] * bounded.ndim)
    beyond = chances * np.diff(depths, axis=0, append=depths[-1:])
    tails = beyond[::-1].cumsum(0)[::-1]
    best = (-math.log(REFUTATION_LEVEL) * depths / draws + tails).argmin(0)[None]
    floor, tail = (np.take_along_axis(rows, best, 0)[0] for rows in (depths, tails))
    return np.stack([np.where(bounded, floor, np.inf), tail])


def log_wealth(gaps: Array, rounding: Array, floor: Array, tail: Array) -> float:
    """What betting on gaps > 0 makes of 1. If their means are at most 0, its own is at most 1.

    No draw can lose more than its stake. One with no floor is not bet on.
    """
    gain, risk = np.maximum(gaps, -floor) - tail - rounding, floor + tail + rounding
    with np.errstate(over="ignore"):
        returns = np.divide(gain, risk, out=np.zeros_like(gain), where=risk > 0).clip(-1, 1e6)
    wealths = [np.log1p(stake * returns).sum() for stake in _STAKES]
    return float(logsumexp(wealths)) - math.log(len(wealths))

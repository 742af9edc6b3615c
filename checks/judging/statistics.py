"""Tests of the mean of sampled differences lhs − rhs. docs/statistics.md derives their levels.

There are two, because the two mistakes differ in cost. Leaving Student's interval only makes a
claim suspect. Refuting it takes winning a bet against it, which needs a proven range.
"""

import math
from collections.abc import Sequence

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
    draws, cells = samples.shape
    if draws < 2:
        return np.full(cells, np.inf)
    quantile = -stdtrit(draws - 1, SUSPICION_LEVEL / (2 * cells))
    return quantile * samples.std(0, ddof=1) / math.sqrt(draws)


def margin(lhs: Array, rhs: Array, swing: float) -> Array:
    """The half-width for the mean of lhs − rhs, from [draws, cells], that raises suspicion.

    Draws that hardly vary say nothing about their range: what varies may not have happened yet.
    Unless `swing` says how large that could be, it is taken to be as large as the sides, or to be
    any size if a side was always 0, like the indicator of a rare event.
    """
    differences = lhs - rhs
    size = np.abs(lhs).max(0) + np.abs(rhs).max(0)
    flat = np.ptp(differences, axis=0) < 1e-4 * size
    unseen = swing or np.where(lhs.any(0) & rhs.any(0), size, np.inf)
    missed = -math.log(SUSPICION_LEVEL) / len(lhs)  # the chance of an outcome not yet seen
    differs = np.abs(differences.mean(0)) > 1e-12 * size
    return student_margin(differences) + np.where(flat & differs, unseen, 0) * missed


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

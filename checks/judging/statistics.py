"""Confidence intervals for the mean of sampled differences lhs − rhs.

There are two, because the two mistakes differ in cost. Leaving the narrow one only makes a
claim suspect. Refuting it takes leaving the wide one.
"""

import math

import numpy as np
from scipy.special import stdtrit

from fedbound.checks.judging.evidence import Array

SUSPICION_LEVEL = 1e-3
REFUTATION_LEVEL = 1e-12
FEWEST_INSTANCES = 50
FEWEST_DRAWS = 10
FEWEST_DRAWS_TO_REFUTE = 32


def student_margin(samples: Array) -> Array:
    """Half-widths of Student's intervals for samples [draws, cells], jointly at 99.9%."""
    draws, cells = samples.shape
    if draws < 2:
        return np.full(cells, np.inf)
    quantile = -stdtrit(draws - 1, SUSPICION_LEVEL / (2 * cells))
    return quantile * samples.std(0, ddof=1) / math.sqrt(draws)


def bernstein_margin(samples: Array, swing: float | Array = 0) -> Array:
    """Half-widths of empirical Bernstein intervals (Maurer and Pontil), at REFUTATION_LEVEL.

    Student's interval is far too narrow at such a level for skewed draws like squared noise.
    The bound needs the range of a draw: `swing` where that is known, else the range seen.
    """
    draws, cells = samples.shape
    if draws < FEWEST_DRAWS_TO_REFUTE:
        return np.full(cells, np.inf)
    log_odds = math.log(4 * cells / REFUTATION_LEVEL)
    span = np.maximum(np.ptp(samples, axis=0), swing)
    spread = np.sqrt(2 * samples.var(0, ddof=1) * log_odds / draws)
    return spread + 7 * span * log_odds / (3 * (draws - 1))


def margins(lhs: Array, rhs: Array, swing: float) -> tuple[Array, Array]:
    """The narrow and the wide half-widths for the mean of lhs − rhs, from [draws, cells].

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
    narrow = student_margin(differences) + np.where(flat & differs, unseen, 0) * missed
    return narrow, bernstein_margin(differences, np.where(flat, unseen, swing))

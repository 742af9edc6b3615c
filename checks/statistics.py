"""Confidence intervals for the mean of sampled differences lhs − rhs.

There are two, because the two mistakes differ in cost. Leaving the narrow one only makes a
claim suspect. Refuting it takes leaving the wide one.
"""

import math

import numpy as np
from scipy.special import stdtrit

from fedbound.checks.evidence import Array

SUSPICION_LEVEL = 1e-3
REFUTATION_LEVEL = 1e-12
FEWEST_DRAWS = 10
FEWEST_DRAWS_TO_REFUTE = 32


def student_margin(samples: Array) -> Array:
    """Half-widths of Student's intervals for samples [draws, cells], jointly at 99.9%."""
    draws, cells = samples.shape
    if draws < 2:
        return np.full(cells, np.inf)
    quantile = -stdtrit(draws - 1, SUSPICION_LEVEL / (2 * cells))
    return quantile * samples.std(0, ddof=1) / math.sqrt(draws)


def bernstein_margin(samples: Array, swing: float = 0) -> Array:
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

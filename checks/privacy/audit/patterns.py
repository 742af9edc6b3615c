"""The rounds in which a user shows most through correlated noise."""

import numpy as np

from fedbound.checks.judging.evidence import Array

_MOST_STARTS, _MOST_STEPS = 16, 8


def worst_pattern(precision: Array, separation: int, participations: int) -> Array:
    """Return signs s, with 0 in the rounds that are left out, for which sᵀ·precision·s is large.

    That is the squared shift, in standard deviations, of a user who sends ±1 in those rounds. The
    search is local, from several regular patterns. An audit is valid whichever pattern it ends at.
    """
    rounds, alone = len(precision), np.diag(precision)
    starts = [np.zeros(rounds)]
    for first in np.unique(np.linspace(0, rounds - 1, _MOST_STARTS).astype(int) % separation):
        starts.append(np.zeros(rounds))
        starts[-1][first : first + separation * participations : separation] = 1
    tried = []
    for signs in starts:
        for _ in range(_MOST_STEPS):
            tried.append(signs)
            pull = precision @ signs - alone * signs  # on each round, of the others
            chosen, signs = (
                _best_rounds(alone + 2 * abs(pull), separation, participations),
                0 * signs,
            )
            for t in chosen:  # each sign adds to what the earlier ones give
                signs[t] = 1 if precision[t] @ signs >= 0 else -1
    return max(tried, key=lambda signs: signs @ precision @ signs)


def _best_rounds(gains: Array, separation: int, picks: int) -> list[int]:
    """Return up to so many rounds, that far apart, with the largest sum of positive gains."""
    totals = [gains]  # the best sums that end in each round, with one pick, two, and so on
    for _ in range(picks - 1):
        before = np.pad(np.maximum.accumulate(totals[-1]), (separation, 0))[: len(gains)]
        totals.append(gains + before)
    chosen, end = [], len(gains)
    while totals and end > 0:
        chosen.append(int(totals.pop()[:end].argmax()))
        end = chosen[-1] - separation + 1
    return chosen[::-1]

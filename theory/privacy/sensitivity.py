"""How far one user can move a run whose noise is correlated by a matrix C.

Such a run shows C·(sums) + σS·z, which is one Gaussian mechanism. A user's updates have norms of at
most S, so with X = CᵀC its squared sensitivity over S² is at most Σ|X_st|, summed over the pairs of
rounds in which the user takes part. It is exactly that where X has no negative entries.
"""

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[np.float64]

_MOST_ENTRIES, _MOST_WORK = 2**23, 2**27  # for the bound by rows, which takes about a second
_ROUNDING = 1 + 1e-11


def squared_sensitivities(
    column: _Array, scales: _Array, separation: int, participations: int
) -> _Array:
    """Return an upper bound on Δ² for a user who takes part at most once, twice, and so on.

    It is exact if the bands are no more than the separation, and for a Toeplitz matrix whose
    coefficients are positive and do not rise.

    Args:
        column: c, where C_ts = c_(t−s)/scales_s for t ≥ s, and entries beyond its end are 0.
        scales: One positive number for each round.
        separation: The least distance between two of a user's rounds.
        participations: The most rounds that a user takes part in.
    """
    rounds = len(scales)
    most = min(participations, -(-rounds // separation))
    bound = _by_envelope(column, rounds, separation, most) / scales.min() ** 2
    width = 2 * len(column) - 1 if len(column) > separation else 1
    picks = min(most, -(-width // separation))
    if rounds * width <= min(_MOST_ENTRIES, _MOST_WORK / picks):
        rows = _best_sums(_near_diagonal(column, scales, separation, width), separation, picks)
        bound = np.minimum(bound, _best_sums(rows[-1], separation, most))
    return bound * _ROUNDING


def _by_envelope(column: _Array, rounds: int, separation: int, most: int) -> _Array:
    """Bound Δ² by that of the least positive, non-increasing column that is above |c|.

    For that one the worst user takes part as early and as often as it may (Kalinin and Lampert
    2024, Theorem 2), so Δ is the norm of the sum of those columns.
    """
    envelope = np.maximum.accumulate(np.abs(column)[::-1])[::-1]
    total, gains = np.zeros(rounds), np.empty(most)
    for k in range(most):
        part = total[k * separation :][: len(envelope)]
        added = envelope[: len(part)]
        gains[k] = added @ (2 * part + added)
        part += added
    return gains.cumsum()


def _near_diagonal(column: _Array, scales: _Array, separation: int, width: int) -> _Array:
    """Return |X_(s, s+lag)| as [s, lag], with 0 where a user cannot be in both rounds."""
    rounds, middle = len(scales), width // 2
    entries = np.zeros((rounds, width))
    for lag in 0, *range(separation, middle + 1):
        overlaps = np.cumsum(column[lag:] * column[: len(column) - lag])
        shared = overlaps.take(np.arange(rounds - lag)[::-1], mode="clip")
        values = np.abs(shared) / (scales[: rounds - lag] * scales[lag:])
        entries[: rounds - lag, middle + lag] = entries[lag:, middle - lag] = values
    return entries


def _best_sums(values: _Array, separation: int, picks: int) -> _Array:
    """Return the largest sums of at most 1, 2, … entries of the last axis that far apart."""
    best, sums = np.zeros(values.shape), []  # among the entries up to each place
    for _ in range(picks):
        taken = values.copy()
        taken[..., separation:] += best[..., :-separation]
        best = np.maximum.accumulate(taken, axis=-1)
        sums.append(best[..., -1].copy())
    return np.array(sums)

"""Columns' ranges, means and spreads, private for each user. docs/privacy.md has the argument.

A search finds a point among each column's values, a histogram finds how far they lie from it, and
the moments are taken within that range. The rows reach the result only through `Curator.release`.
Arrays are [R, d]: a run has one replicate, and an audit many.

A heavy tail leaves the estimated spread too small, which is still usable.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.data.curator import Array, Curator
from fedbound.sim.data.source import Integers

_TINY, _HUGE = 1e-30, 1e30  # the sizes that the search spans
_STEPS = 32  # which place the centre to within 7e-8 of itself
_CLOSE = 2.0**-20  # the first bin's radius, as a share of the centre
_OCTAVES = 224
_SEARCH, _HISTOGRAM = 0.25, 0.4  # shares of the cost of a column without bounds
_CLEARLY = 5.5  # deviations: noise alone lifts a column's bin so far with a chance of 4e-6
_RARE = 1e-3  # the share of users below which a bin holds outliers, whatever the noise
_NUMBERS_AT_ONCE = 2**18  # whose copies stay in the processor's cache
_MOST_COLUMNS = 64  # at once, since each also has a histogram and a sample of a fixed size
_REACH = 8  # radii, beyond which a value is clipped in use


class Estimate(NamedTuple):
    low: Array
    high: Array
    mean: Array
    spread: Array
    located: NDArray[np.bool_]  # whether the column's size showed through the noise
    varies: NDArray[np.bool_]  # and whether its spread did


def estimate(
    values: Array,
    counts: Integers,
    bounds: Array,
    curator: Curator,
    replicates: int = 1,
    users: float = 0,
    narrow: bool = False,
) -> Estimate:
    """Estimate each column's range, mean and spread, spending all of the curator's budget.

    Args:
        values: [rows, d], sorted by user, with NaN for a gap.
        counts: The number of rows of each user.
        bounds: [2, d], each column's public low and high, or NaN.
        curator: The source of the noise.
        replicates: The number of independent estimates.
        users: A public figure for the number of users, which tells outliers from the bulk.
        narrow: Whether to search within the bounds too, since they may be far wider than needed.
    """
    weights = by_columns(lambda some: _weights(some, counts), values, axis=1)
    unknown = np.isnan(bounds[0])
    values = np.nan_to_num(values)
    if not unknown.all():
        np.fmin(np.fmax(values, bounds[0], out=values), bounds[1], out=values)
    sought = unknown | narrow
    part = sought.mean()
    centre, radius = (np.tile(v, (replicates, 1)) for v in (bounds.mean(0), np.ptp(bounds, 0) / 2))
    seen, wide, found = np.ones((3, *centre.shape), bool)
    found &= sought
    if part:
        searched = (values, weights) if part == 1 else (values[:, sought], weights[:, sought])
        middle = _centre(*searched, curator, _SEARCH * part, replicates)
        close = _CLOSE * (np.abs(middle) + _TINY)
        bins, deviation = curator.release(
            by_columns(_histogram, *searched, middle, close, axis=1),
            math.sqrt(sought.sum()),
            _HISTOGRAM * part,
        )
        full = bins > max(_CLEARLY * deviation, _RARE * users)
        octave = (full * np.arange(_OCTAVES + 1)).max(-1)
        far = close * 2.0**octave
        # Bounds stay in use unless the search has found a spread, and a much narrower one.
        found[:, sought] = better = unknown[sought] | (octave > 0) & (2 * far < radius[:, sought])
        for whole, new in (centre, middle), (radius, far), (seen, full.any(-1)), (wide, octave > 0):
            whole[:, sought] = np.where(better, new, whole[:, sought])
    sums, deviation = curator.release(
        by_columns(_moments, values, weights, centre, radius, axis=2),
        math.sqrt(3 * values.shape[1]),
        1 - (_SEARCH + _HISTOGRAM) * part,
    )
    count, total, squares = sums.swapaxes(0, 1)
    count = np.maximum(count, max(deviation, 1))
    mean = np.clip(total / count, -1, 1)
    variance, least = np.minimum(squares / count - mean**2, 1), np.maximum(deviation / count, 1e-12)
    # A search that strayed leaves all the values at one distance from its centre.
    strayed = found & (variance < 2 * least) & (np.abs(mean) > 0.25)
    # With no bin but the first, all that is left of a value is the side on which it lies.
    reach = radius * np.where(wide, _REACH, 1)
    return Estimate(
        low=np.where(found, np.fmax(centre - reach, bounds[0]), bounds[0]),
        high=np.where(found, np.fmin(centre + reach, bounds[1]), bounds[1]),
        mean=centre + radius * mean,
        spread=radius * np.where(wide, np.sqrt(np.maximum(variance, least)), 1),
        located=seen & ~strayed,
        varies=wide & ~strayed,
    )


def by_columns(work: Callable[..., NDArray[Any]], *tables: Array, axis: int) -> NDArray[Any]:
    """Return `work(*tables)`, taking a few of their columns at a time to keep its copies small.

    `axis` is where its result has the columns. The first table is the one with the most rows.
    """
    step = min(max(1, _NUMBERS_AT_ONCE // len(tables[0])), _MOST_COLUMNS)
    starts = range(0, tables[0].shape[1], step)
    return np.concatenate([work(*(t[:, k : k + step] for t in tables)) for k in starts], axis)


def _weights(values: Array, counts: Integers) -> Array:
    """In each column, the values that a user has weigh 1 together."""
    present = ~np.isnan(values)
    each = np.add.reduceat(present, counts.cumsum() - counts, dtype=np.float64)
    return present / np.repeat(np.maximum(each, 1), counts, axis=0)


def _centre(
    values: Array, weights: Array, curator: Curator, share: float, replicates: int
) -> Array:
    """Near the median, by bisection on a scale that is logarithmic on both sides of 0."""
    place, total = np.zeros((replicates, values.shape[1])), weights.sum(0)
    for step in math.asinh(_HUGE / _TINY) / 2.0 ** np.arange(1, _STEPS + 1):
        above = np.einsum("rnd,nd->rd", values > _TINY * np.sinh(place)[:, None], weights)
        votes, _ = curator.release(2 * above - total, math.sqrt(len(total)), share / _STEPS)
        place += np.where(votes > 0, step, -step)
    return _TINY * np.sinh(place)


def _histogram(values: Array, weights: Array, centre: Array, close: Array) -> Array:
    """[R, d, bins]: the weight within `close` of the centre, and in each octave beyond."""
    with np.errstate(over="ignore"):
        distance = np.abs(values - centre[:, None]) / close[:, None]
    bins = np.frexp(np.clip(distance, 0.5, 2.0 ** (_OCTAVES - 1)))[1]
    places = bins + (_OCTAVES + 1) * np.arange(centre.size).reshape(len(centre), 1, -1)
    each = np.broadcast_to(weights, places.shape).ravel()
    sums = np.bincount(places.ravel(), each, centre.size * (_OCTAVES + 1))
    return sums.reshape(*centre.shape, -1).astype(np.float64)


def _moments(values: Array, weights: Array, centre: Array, radius: Array) -> Array:
    """[R, 3, d]: the sums of 1, z and z², for z within ±1."""
    with np.errstate(over="ignore"):
        z = np.clip((values - centre[:, None]) / radius[:, None], -1, 1)
    return np.stack([np.einsum("rnd,nd->rd", z**power, weights) for power in range(3)], 1)

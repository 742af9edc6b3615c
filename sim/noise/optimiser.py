"""The matrix with the least error for a workload, at a given cost in privacy.

It minimises Δ²·error by L-BFGS, with gradients by hand. Coefficients are kept positive and falling.
That makes the inverse stable, and the worst user the one who takes part as early and as often as
allowed (Kalinin and Lampert 2024, Theorem 2). The accountant relies on none of this: it works out
Δ again from the matrix that runs.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from fedbound.sim.noise.matrix import Array, NoiseMatrix
from fedbound.sim.noise.series import product, reciprocal, transposed_product
from fedbound.sim.noise.workload import Dynamics, Workload

_MOST_STEPS = 200
_LEAST_GAIN = 1e-7  # the share of the error by which a step must lower it
_LOGITS = -16.0, 16.0  # beyond these a decay would round to 1 in float32
# From parameters to c, and to a function that turns a gradient in c into one in the parameters.
_Family = Callable[[Array], tuple[Array, Callable[[Array], Array]]]


class Limits(NamedTuple):
    """A user takes part in at most `participations` rounds, at least `separation` apart."""

    separation: int
    participations: int


@lru_cache(256)  # calibration, searches and sweeps ask for one matrix many times
def chosen(noise: str, size: int, limits: Limits, dynamics: Dynamics) -> NoiseMatrix:
    """Return the "banded" or "blt" matrix of `size` bands or buffers with the least loss."""
    workload = dynamics.final_loss()
    if noise == "blt":
        return best_blt(workload, size, limits)
    overlaps = size > limits.separation and limits.participations > 1
    return best_banded(workload, size, limits if overlaps else None)


def best_banded(workload: Workload, bands: int, limits: Limits | None) -> NoiseMatrix:
    """Return the best Toeplitz matrix with so many bands, starting from the banded square root.

    Without `limits`, a user's columns must not overlap. Only the longest column then matters to
    privacy, so every column is scaled to norm 1.
    """
    rounds = workload.responses.shape[1]
    falls = -np.log1p(-0.5 / np.arange(1, min(bands, rounds)))  # ln(c_(i−1)/c_i)
    units = np.sqrt(falls)  # in which all the falls matter about equally

    def family(steps: Array) -> tuple[Array, Callable[[Array], Array]]:
        c = np.exp(-np.cumsum(np.concatenate([[0], steps * units])))
        return c, lambda slope: -units * _sums_from_the_end(slope[: len(c)] * c)[1:]

    found = _minimised(family, units, (0, np.inf), workload, limits) if len(falls) else falls
    weights = _stored(family(found)[0][1:])
    return NoiseMatrix(rounds=rounds, weights=weights, unit_columns=limits is None)


def best_blt(workload: Workload, buffers: int, limits: Limits) -> NoiseMatrix:
    """Return the best BLT matrix with so many buffers."""
    rounds = workload.responses.shape[1]
    ages = np.arange(rounds - 1)[:, None]

    def parts(logits: Array) -> tuple[Array, Array]:
        """Positive weights that add up to less than 1, and decays between 0 and 1."""
        weights, decays = np.exp(logits).reshape(2, -1)
        return weights / (1 + weights.sum()), decays / (1 + decays)

    def family(logits: Array) -> tuple[Array, Callable[[Array], Array]]:
        weights, decays = parts(logits)
        powers = decays**ages

        def back(slope: Array) -> Array:
            by_weight, by_decay = slope[1:] @ powers, slope[1:] @ (ages * powers)
            both = by_weight - by_weight @ weights, by_decay * (1 - decays)
            return (weights * np.stack(both)).ravel()

        return np.concatenate([[1], powers @ weights]), back

    # The start fades about as the square root of the prefix sums does, over one separation.
    lives = np.geomspace(1, min(limits.separation, rounds) + 1, buffers + 2)[1:-1] * 2
    start = np.log(np.concatenate([lives**-0.5 / (lives**-0.5).sum() / 2, lives]))
    weights, decays = parts(_minimised(family, start, _LOGITS, workload, limits))
    return NoiseMatrix(rounds=rounds, weights=_stored(weights), decays=_stored(decays))


def _minimised(
    family: _Family,
    start: Array,
    bounds: tuple[float, float],
    workload: Workload,
    limits: Limits | None,
) -> Array:
    def objective(parameters: Array) -> tuple[float, Array]:
        c, back = family(parameters)
        value, slope = _log_cost(np.pad(c, (0, rounds - len(c))), workload, limits)
        return value, back(slope)

    rounds, each = workload.responses.shape[1], [bounds] * len(start)
    options = {"maxiter": _MOST_STEPS, "ftol": _LEAST_GAIN / 10}
    with threadpool_limits(1, user_api="blas"):  # whose idle threads would spin between steps
        found = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=each, options=options
        )
    return found.x


def _log_cost(c: Array, workload: Workload, limits: Limits | None) -> tuple[float, Array]:
    """Return ln(Δ²·error) and its gradient in c. Without `limits` the columns have norm 1."""
    rounds, (responses, weights) = len(c), workload
    norms = np.sqrt(np.cumsum(c * c))  # of the columns, from the last
    inverse = reciprocal(c, rounds)
    errors = product(inverse, responses if limits else responses * norms, rounds)
    error = (weights * errors**2).sum()
    by_response = transposed_product(inverse, 2 * weights * errors / error)
    slope = -transposed_product(errors, by_response).sum(0)
    if limits is None:
        by_norm = (by_response * responses).sum(0)
        return np.log(error), slope + c * _sums_from_the_end(by_norm / norms)
    earliest = np.zeros(rounds)
    earliest[: limits.separation * limits.participations : limits.separation] = 1
    moved = product(earliest, c, rounds)
    square = moved @ moved
    return np.log(error * square), slope + transposed_product(earliest, 2 * moved / square)


def _sums_from_the_end(values: Array) -> Array:
    return np.cumsum(values[::-1])[::-1]


def _stored(values: Array) -> tuple[float, ...]:
    """Round to float32, so that a run in either precision applies exactly these numbers."""
    return tuple(values.astype(np.float32).tolist())

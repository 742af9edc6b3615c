"""The accountant in reverse: the noise that an ε needs."""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cache

import dp_accounting as dp
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from fedbound.theory.privacy.accounting import Mechanism

NOISE_RANGE = (1e-6, 1e6)


@np.errstate(divide="ignore")  # of a δ(ε) that underflows, far from the answer
def calibrate(mechanism: Mechanism, rounds: int, delta: float, target: float) -> Mechanism | None:
    """The mechanism with the least noise that keeps ε within `target`; None if no noise does.

    The answer is one that the accountant was run on, so it cannot overshoot.
    """
    least, most = NOISE_RANGE
    within: list[float] = []

    @cache
    def excess(sigma: float) -> float:
        spent = replace(mechanism, noise_multiplier=sigma).epsilon(rounds, delta).epsilon
        if spent <= target:
            within.append(sigma)
        # Aiming just below the target makes the search end on the safe side of it.
        gap = math.log(max(spent / target, 1e-9)) + 2e-4
        return 0.0 if abs(gap) < 2e-4 else gap

    # Start from the noise that is enough without sampling, and lower it until it is too little.
    one_release = dp.get_sigma_gaussian(target, delta)
    if mechanism.statistics_sigma <= one_release:
        return None
    one_release /= math.sqrt(1 - (one_release / mechanism.statistics_sigma) ** 2)
    turns = mechanism.turns(rounds)
    squared = mechanism.squared_sensitivity(turns)
    rungs = [_rounded(min(max(2.01 * math.sqrt(squared) * one_release, least), most))]
    # The first steps are skipped on the central limit's word, and retraced if it was wrong.
    likely = math.log1p((one_release * mechanism.rate) ** -2 / squared) ** -0.5
    while rungs[-1] / 4 > max(3 * likely, least):
        rungs.append(_rounded(rungs[-1] / 4))
    high = low = next((sigma for sigma in rungs[::-1] if excess(sigma) < 0), rungs[0])
    while excess(low) < 0 and low > least:
        high, low = low, _rounded(max(least, low / 4))
    if excess(high) < 0 < excess(low):
        brentq(lambda s: excess(_rounded(math.exp(s))), math.log(low), math.log(high), xtol=1e-6)
    return replace(mechanism, noise_multiplier=min(within)) if within else None


def affordable_rounds(mechanism: Mechanism, rounds: int, delta: float, budget: float) -> int:
    """The most of `rounds` that keep ε within `budget`, by the accountant; 0 if none does."""

    def exceeds(count: int) -> bool:
        return mechanism.epsilon(count, delta).epsilon > budget

    return bisect_left(range(1, rounds), True, key=exceeds) if exceeds(rounds) else rounds


def _rounded(sigma: float) -> float:
    """Six digits, so that the σ that is printed is the σ that was accounted."""
    return float(f"{sigma:.6g}")


def noise_curve(
    mechanism: Mechanism, rounds: int, delta: float, largest: float, points: int = 9
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """(σ, ε) by the accountant, from the σ that gives ε = `largest` to a hundred times that."""
    edge = calibrate(mechanism, rounds, delta, largest)
    sigmas = (edge.noise_multiplier if edge else NOISE_RANGE[1]) * np.geomspace(1, 100, points)
    spent = [replace(mechanism, noise_multiplier=s).epsilon(rounds, delta) for s in sigmas]
    return sigmas, np.array([epsilon for epsilon, _ in spent])

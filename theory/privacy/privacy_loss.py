"""The privacy loss distribution (PLD) of one round, and ε from a composed one.

Throughout, `sigma` is the noise per unit of sensitivity and `grid` the spacing of the losses.
"""

import math
from functools import cache

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld.privacy_loss_distribution import (
    PrivacyLossDistribution,
    from_gaussian_mechanism,
)
from dp_accounting.pld.privacy_loss_mechanism import GaussianPrivacyLoss
from scipy.optimize import brentq


def poisson_round(sigma: float, rate: float, grid: float) -> PrivacyLossDistribution:
    return from_gaussian_mechanism(sigma, sampling_prob=rate, value_discretization_interval=grid)


def fixed_size_round(sigma: float, rate: float, grid: float) -> PrivacyLossDistribution:
    """Sampling without replacement, for which dp-accounting has no ready PLD.

    For ε ≥ 0 its δ(ε) is at most that of removing a user under Poisson sampling at the same rate.
    Replacing a user is symmetric, and each round can take the worse direction, so the curve is
    mirrored: δ(−ε) = 1 − e^−ε (1 − δ(ε)). This is the curve C_p of Dong, Roth and Su's subsampling
    theorem in "Gaussian Differential Privacy".
    """
    removal = GaussianPrivacyLoss(sigma, sampling_prob=rate)
    top = max(1, math.ceil(removal.connect_dots_bounds().epsilon_upper / grid))
    epsilons = np.arange(top + 1) * grid
    deltas = np.clip(removal.get_delta_for_epsilon(epsilons), 0, 1)
    mirrored = -np.expm1(-epsilons) + np.exp(-epsilons) * deltas
    curve = np.concatenate([mirrored[:0:-1], deltas]).clip(max=1)
    return PrivacyLossDistribution(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, -top, top, curve)
    )


def composed(
    one_round: PrivacyLossDistribution, rounds: int, spare: float
) -> PrivacyLossDistribution:
    """`rounds` of it, by squaring. Each step may add `spare` a round to δ by cutting off tails.

    dp-accounting's `self_compose` bounds the tails beforehand, which can take gigabytes.
    """
    if rounds == 1:
        return one_round
    half = composed(one_round, rounds // 2, spare)
    whole = half.compose(half, spare * rounds)
    return whole.compose(one_round, spare * rounds) if rounds % 2 else whole


def epsilon_of(
    losses: PrivacyLossDistribution,
    delta: float,
    ceiling: float,
    guess: tuple[float, float] | None = None,
) -> float:
    """The least ε with δ(ε) ≤ `delta`, or infinity if that is above `ceiling`.

    dp-accounting's own inverse overflows for an ε near 720, and is slow.
    """

    @cache
    def excess(epsilon: float) -> float:
        return math.log(max(losses.get_delta_for_epsilon(epsilon), 1e-300) / delta)

    if guess is None or not (guess[1] < math.inf and excess(guess[0]) > 0 >= excess(guess[1])):
        guess = 0.0, ceiling
        if excess(0.0) <= 0:
            return 0.0
        if excess(ceiling) > 0:
            return math.inf
    root = brentq(excess, *guess, xtol=1e-12, rtol=1e-6)
    return root * (1 + 2e-6) + 2e-12  # it can stop on either side of the root

"""How much noise the releases before the first round get, if the config does not say.

These functions only choose, from public values. The accountant then finds what the choices cost.
"""

import math

import numpy as np

from fedbound.sim.config import recipe
from fedbound.sim.config.data import Data
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Model

# Users for each unit of σ·√columns. More than AMPLE gain the scaling little, and with fewer than
# SCARCE its search often fails.
AMPLE, SCARCE = 300, 60
# Shares of the run's cost, measured as 1/σ² of one Gaussian mechanism. The last is taken only where
# the run would otherwise be refused for too few users.
_LEAST_SHARE, _MOST_SHARE, _UTMOST_SHARE = 0.05, 0.3, 0.5
_COUNT_SHARE = 0.03  # of ε, at most
_COUNT_ERROR = 0.1  # the noise on the count need not be smaller than this share of a cohort
_SMALL_COHORT = 300  # stands in for a cohort size that is yet to be chosen by the count
SELECTION_SHARE = 0.1  # of δ


def may_scale(spec: Data, model: Model, is_raw: bool) -> bool:
    """Whether the config asks for scaling, or leaves it to a default that scales."""
    usual = (is_raw and not model.is_own) or spec.bounds is not None
    return spec.scale == "private" or (spec.scale == "auto" and usual)


def count_epsilon(protocol: Protocol) -> float:
    """Return the ε of the noisy count of users. It may depend on neither N nor a δ chosen for N."""
    if not (budget := protocol.target_epsilon or protocol.max_epsilon):
        from dp_accounting import get_epsilon_gaussian

        with np.errstate(divide="ignore"):  # the ε of the run if it sampled everyone
            turns = protocol.participations(protocol.rounds or recipe.ROUNDS)
            budget = get_epsilon_gaussian(protocol.sigma / math.sqrt(turns), 1e-5)
    enough = 1 / (_COUNT_ERROR * (protocol.cohort_size or _SMALL_COHORT))
    return float(f"{max(min(_COUNT_SHARE * budget, enough), 1e-9):.2g}")


def usual_noise(
    protocol: Protocol, clients: int, bearable: float, least: float = math.inf
) -> float:
    """Return the noise multiplier for all the Gaussian releases before the first round.

    It is `bearable`, the noise beyond which they suffer, held within the shares of the budget that
    they may take. To keep it under `least`, they may take more than they usually do.
    """
    sensitivity = 1 if protocol.sampling == "poisson" else 2
    if budget := protocol.target_epsilon or protocol.max_epsilon:
        from dp_accounting import get_sigma_gaussian

        with np.errstate(divide="ignore"):  # of a δ(ε) that underflows, far from the answer
            whole = sensitivity * get_sigma_gaussian(budget, protocol.for_clients(clients).delta)
    elif protocol.sigma:
        rounds, size = recipe.sizes(protocol, clients)
        sigma, turns = protocol.sigma / sensitivity, protocol.participations(rounds)
        rate = 1 if protocol.limited else protocol.separation * size / clients
        one_round = min(rate**2 * math.expm1(min(sigma**-2, 100)), sigma**-2)  # by the CLT
        whole = sensitivity * math.sqrt((1 - _MOST_SHARE) / (turns * one_round))
    else:
        return 0.0
    low, usual, high = whole / np.sqrt([_UTMOST_SHARE, _MOST_SHARE, _LEAST_SHARE])
    sigma = np.clip(bearable, np.clip(least, low, usual), high)
    return float(f"{sigma.clip(1e-6, 1e6):.3g}")

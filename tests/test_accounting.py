"""ε against published figures, the Gaussian closed form, and dp-accounting at its defaults."""

import math

import dp_accounting as dp
import numpy as np
import pytest
from scipy.special import log_ndtr

from fedbound.theory.accounting import Mechanism


def spend(q, sigma, rounds, delta=1e-5, sampling="poisson"):
    mechanism = Mechanism(
        sampling=sampling, clients=100_000, cohort_size=round(q * 100_000), noise_multiplier=sigma
    )
    return mechanism.spend(rounds, delta)


def gaussian_delta(sigma, epsilon):
    """Balle and Wang's exact formula."""
    a, b = 1 / (2 * sigma), epsilon * sigma
    return math.exp(log_ndtr(a - b)) - math.exp(epsilon + log_ndtr(-a - b))


@pytest.mark.parametrize(
    ("q", "sigma", "rounds", "delta", "epsilon"),
    [
        (1, 1, 1, 1e-5, 4.37718),
        (1, 0.49989, 1, 1e-5, 10),
        (1, 243.785, 1, 1e-5, 0.01),
        (1, 0.024582, 1, 1e-5, 1000),
        (0.04, 1, 1000, 1e-5, 8.4920),
        (0.04, 1.5, 2249, 1e-5, 6.7671),
        (0.01, 4, 10000, 1e-5, 0.9470),
        (0.1, 1, 100, 1e-5, 7.0466),
        (0.00105, 1, 1, 1e-3, 0),
    ],
)
def test_known_values(q, sigma, rounds, delta, epsilon):
    assert spend(q, sigma, rounds, delta).epsilons[-1] == pytest.approx(epsilon, rel=2e-3)


@pytest.mark.parametrize(("sampling", "sensitivity"), [("poisson", 1), ("fixed", 2)])
@pytest.mark.parametrize("delta", [1e-5, 1e-18])
def test_a_full_cohort_is_the_gaussian_mechanism(sampling, sensitivity, delta):
    for t, epsilon in enumerate(spend(1, 3, 9, delta, sampling).epsilons, start=1):
        assert 0.9999 * delta < gaussian_delta(3 / sensitivity / math.sqrt(t), epsilon) <= delta


def test_fixed_size_cohorts_have_twice_the_sensitivity():
    guarantee = Mechanism(sampling="fixed", clients=1000, cohort_size=40, noise_multiplier=1)
    spent = guarantee.spend(1000, 1e-5)
    assert spent.epsilons[-1] == pytest.approx(171.15, abs=0.01)
    assert (spent.accountant, spent.adjacency) == ("RDP", "replace one user")


def test_each_round_is_just_above_a_finer_accountant():
    epsilons = spend(0.04, 1, 1500).epsilons
    assert (np.diff(epsilons) >= 0).all()
    event = dp.PoissonSampledDpEvent(0.04, dp.GaussianDpEvent(1))
    for t in 1, 50, 65, 1025, 1499:
        finer = dp.pld.PLDAccountant().compose(event, t).get_epsilon(1e-5)
        assert finer * (1 - 1e-6) <= epsilons[t - 1] <= finer * 1.03


def test_epsilon_never_rises_with_delta():
    epsilons = [spend(0.1, 1, 20, d).epsilons[-1] for d in (1e-30, 1e-18, 1e-11, 1e-10, 1e-5, 0.9)]
    assert epsilons == sorted(epsilons, reverse=True)
    assert math.isfinite(epsilons[0])
    assert epsilons[-1] >= 0


@pytest.mark.parametrize("sigma", [1e-6, 0.01, 0.1])
def test_little_noise_gives_a_large_finite_epsilon(sigma):
    """With probability q the user is in, and the loss is then about 1/(2σ²)."""
    assert 1 / (2 * sigma**2) < spend(0.2, sigma, 3).epsilons[-1] < math.inf


def test_no_noise_is_not_private():
    assert spend(0.1, 0, 3).epsilons.tolist() == [math.inf] * 3

"""ε against published figures, the Gaussian closed form, and dp-accounting at its defaults."""

import math

import dp_accounting as dp
import numpy as np
import pytest
from scipy.special import log_ndtr, ndtr

from fedbound.theory.privacy import atoms, composition
from fedbound.theory.privacy.accounting import Mechanism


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
    """A user who takes an opponent's place gives the lower figure, and RDP the upper."""
    mechanism = Mechanism(sampling="fixed", clients=1000, cohort_size=40, noise_multiplier=1)
    spent = mechanism.spend(1000, 1e-5)
    assert 47.39 < spent.epsilons[-1] < 171.2
    assert (spent.accountant, spent.adjacency) == ("PLD", "replace one user")


@pytest.mark.parametrize(("q", "sigma"), [(0.04, 1), (0.5, 4), (0.9, 0.7)])
def test_fixed_size_rounds_against_a_direct_convolution(q, sigma):
    """The pair that the mirrored curve describes, written out on a fine grid of outputs."""
    s = sigma / 2
    edges = 0.5 + np.linspace(0, 9 * s + 1, 1500)  # the outputs that speak for the user
    absent = -np.diff(ndtr(-edges / s))
    present = (1 - q) * absent + q * -np.diff(ndtr((1 - edges) / s))
    one = np.concatenate([present, absent, [1 - present.sum() - absent.sum()]])
    other = np.concatenate([absent, present, one[-1:]])
    epsilon = spend(q, sigma, 2, sampling="fixed").epsilons[-1]
    gap = np.outer(one, one) - math.exp(epsilon) * np.outer(other, other)
    assert 0.98e-5 < gap.clip(min=0).sum() <= 1e-5


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
@pytest.mark.parametrize(("rounds", "delta"), [(1000, 1e-10), (10**4, 1e-9)])
def test_composing_at_the_smallest_delta_stays_above_the_exact_value(sampling, rounds, delta):
    """All but one client in a billion take part, so that the Gaussian formula is the truth."""
    sigma = 2 * math.sqrt(rounds)
    mechanism = Mechanism(
        sampling=sampling, clients=10**9, cohort_size=10**9 - 1, noise_multiplier=sigma
    )
    per_sensitivity = 2 if sampling == "poisson" else 1
    epsilons = np.linspace(1, 8, 50)
    exact = np.array([gaussian_delta(per_sensitivity, e) for e in epsilons])
    resolved = exact >= delta
    ratios = mechanism.deltas(rounds, epsilons)[resolved] / exact[resolved]
    assert ratios.min() >= 1
    assert ratios.max() < 1.1


def test_rounding_does_not_lower_epsilon_at_a_tiny_rate():
    """The attack that thresholds the largest output proves 0.052337."""
    rare = Mechanism(sampling="poisson", clients=10**10, cohort_size=1, noise_multiplier=0.22)
    assert 0.052337 < rare.epsilon(1000, 1e-9).epsilon < 0.06


def test_a_run_of_50_rounds_and_50_more_has_spent_all_100():
    epsilons = spend(0.1, 1, 100).epsilons
    assert epsilons[[49, 99]] == pytest.approx([5.1483, 7.0466], rel=1e-3)


@pytest.mark.slow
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


def epsilon(q, sigma, rounds, delta, sampling="poisson"):
    mechanism = Mechanism(
        sampling=sampling, clients=10**12, cohort_size=round(q * 10**12), noise_multiplier=sigma
    )
    return mechanism.epsilon(round(rounds), delta).epsilon


def test_one_more_round_among_a_hundred_million_users_adds_almost_nothing():
    """prv-accountant gives 0.114 for both."""
    before, after = (epsilon(5e-5, 0.8, rounds, 1e-9) for rounds in (10_000, 10_001))
    assert 0.113 < before < after < min(0.117, 1.001 * before)


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
@pytest.mark.parametrize(
    ("rest", "name", "ends"),
    [
        ({"q": 0.01, "sigma": 1, "delta": 1e-5}, "rounds", (9000, 45_000)),
        ({"sigma": 1, "rounds": 128, "delta": 1e-7}, "q", (2e-4, 1.2e-3)),
        ({"q": 0.01, "rounds": 64, "delta": 1e-8}, "sigma", (9000, 900)),
        ({"q": 0.01, "sigma": 1, "rounds": 128}, "delta", (1.2e-9, 2e-10)),
    ],
)
def test_epsilon_rises_smoothly_from_one_method_to_the_other(rest, name, ends, sampling):
    values = np.geomspace(*ends, 6)
    found = [epsilon(**rest, **{name: value}, sampling=sampling) for value in values]
    slopes = np.diff(np.log(found)) / abs(np.log(values[1] / values[0]))
    assert slopes.min() > 0
    assert np.abs(np.diff(np.log(slopes))).max() < 0.2


@pytest.mark.parametrize("delta", [1e-3, 1e-12, 1e-30])
@pytest.mark.parametrize(("sigma", "rounds"), [(0.05, 3), (2, 1), (30, 777), (1e4, 10**6)])
def test_atoms_stay_just_above_the_gaussian_formula(sigma, rounds, delta):
    found = composition.epsilon(atoms.fixed_size_round(sigma, 1 - 1e-12), rounds, delta)
    together = sigma / math.sqrt(rounds)
    assert gaussian_delta(together, found) <= delta < gaussian_delta(together, found / 1.03)


@pytest.mark.parametrize(("q", "sigma", "rounds"), [(0.04, 1, 1000), (0.5, 0.6, 5), (2e-3, 3, 90)])
def test_atoms_agree_with_dp_accounting_where_both_work(q, sigma, rounds):
    event = dp.PoissonSampledDpEvent(q, dp.GaussianDpEvent(sigma))
    fine = dp.pld.PLDAccountant(value_discretization_interval=1e-4 * min(1, 50 * q))
    expected = fine.compose(event, rounds).get_epsilon(1e-6)
    found = composition.epsilon(atoms.poisson_round(sigma, q), rounds, 1e-6)
    assert expected * 0.999 <= found <= expected * 1.02

"""The ε of correlated noise and of limits on participation, against closed forms."""

import json
import math
from dataclasses import replace

import dp_accounting as dp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import fedbound
from fedbound.checks.accounted import account
from fedbound.sim.noise.matrix import NoiseMatrix

from builders import command, prepared, separable
from matrices import dense, enumerated
from stored_runs import summary

SIZES = {"clients": 2000, "cohort_size": 100, "rounds": 100, "delta": 1e-5}


def gaussian_epsilon(mu, delta=1e-5):
    def excess(e):
        return norm.cdf(mu / 2 - e / mu) - math.exp(e + norm.logcdf(-mu / 2 - e / mu)) - delta

    return brentq(excess, 0, 500)


@pytest.mark.parametrize(
    ("bands", "sigmas"),
    [(1, [2.143, 0.940, 0.696]), (5, [4.490, 1.557, 1.006]), (20, [8.342, 2.418, 1.342])],
)
def test_amplified_noise_multipliers(bands, sigmas):
    found = [fedbound.privacy(**SIZES, bands=bands, target_epsilon=e) for e in (1, 4, 8)]
    assert [one.noise_multiplier for one in found] == pytest.approx(sigmas, rel=2e-3)
    assert {one.adjacency for one in found} == {"add or remove one user"}


def test_a_last_lap_that_is_cut_short_counts_in_full():
    event = dp.PoissonSampledDpEvent(0.35, dp.GaussianDpEvent(2))
    theirs = dp.pld.PLDAccountant().compose(event, 15).get_epsilon(1e-5)
    ours = fedbound.privacy(**SIZES, bands=7, noise_multiplier=2).epsilon
    assert ours == pytest.approx(theirs, rel=2e-3)


def test_gboards_launch():
    """Its tree has Δ² = 79 and σ = 7, for which the exact formula gives 8.526."""
    sizes = {"clients": 10**7, "cohort_size": 6500, "rounds": 2000, "delta": 1e-10}
    found = fedbound.privacy(**sizes, max_participations=79, noise_multiplier=7)
    assert found.epsilon == pytest.approx(8.526, abs=1e-3)


def test_the_command_takes_coefficients_as_they_are_typed():
    sizes = "--clients", 99, "--cohort-size", 9, "--rounds", 8, "--noise-multiplier", 2, "--json"
    limits = "--min-separation", 2, "--max-participations", 2
    for typed in "1,0,0,0.9", "[2, 0, 0, 1.8]", " 1 0 0 .9", "-1,0,0,-9e-1,":
        shown = command(
            "privacy", *sizes, *limits, "--noise-coefficients", typed, "--noise", "BANDED"
        )
        found = json.loads(shown.stdout)
        assert found["epsilon"] == pytest.approx(gaussian_epsilon((5.42 / 1.81) ** 0.5 / 2))
        assert "zero-out" in found["adjacency"]


def tables(**keys):
    usual = {"sampling": "poisson", "cohort_size": 1, "rounds": 10, "noise_multiplier": 2}
    return separable([[1]] * 12, **usual | keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"min_separation": 3},
        {"max_participations": 2},
        {"noise": "banded", "min_separation": 3, "max_participations": 2},
        {"bands": 7, "min_separation": 3, "server_momentum": 0.9},
        {"noise": "blt", "min_separation": 4, "server_lr_schedule": "cosine"},
        {"noise": "blt", "min_separation": 4, "sampling": "fixed"},
        {"noise": "blt", "min_separation": 2, "server_optimizer": "adam"},
        {"noise": "blt", "min_separation": 2, "clip_norm_schedule": "linear"},
    ],
    ids=str,
)
def test_a_run_under_limits_is_the_gaussian_mechanism_of_its_stored_matrix(tmp_path, keys):
    stored = summary(fedbound.run(tables(**keys), tmp_path))
    whole = dense(stored["noise_matrix"]) if stored["noise_matrix"] else np.eye(10)
    limits = keys.get("min_separation", 1), keys.get("max_participations", 10)
    replaced = 2 if "sampling" in keys else 1
    exact = [
        gaussian_epsilon(replaced * enumerated(whole[:t, :t], *limits) ** 0.5 / 2)
        for t in range(1, 11)
    ]
    by_round = pd.read_parquet(tmp_path / "rounds.parquet")["epsilon"]
    assert (by_round >= exact).all()
    assert stored["epsilon"] == by_round.iloc[-1] == pytest.approx(exact[-1])
    planned = fedbound.privacy(clients=12, cohort_size=1, rounds=10, noise_multiplier=2, **keys)
    assert (planned.epsilon, planned.adjacency) == (stored["epsilon"], stored["adjacency"])


def test_each_rounds_epsilon_under_cyclic_poisson_is_that_of_its_lap(tmp_path):
    fedbound.run(tables(bands=3), tmp_path)
    by_round = pd.read_parquet(tmp_path / "rounds.parquet")["epsilon"]
    laps = [
        fedbound.privacy(clients=12, cohort_size=3, rounds=t // 3 + 1, noise_multiplier=2).epsilon
        for t in range(10)
    ]
    assert by_round.tolist() == pytest.approx(laps, rel=0.01)


def test_clients_with_state_get_no_credit_for_cyclic_sampling(tmp_path):
    stored = summary(fedbound.run(tables(bands=3, error_feedback=True), tmp_path))
    assert stored["epsilon"] == pytest.approx(gaussian_epsilon(4**0.5 / 2))
    sizes = {"clients": 12, "cohort_size": 1, "rounds": 10, "noise_multiplier": 2, "bands": 3}
    assert fedbound.privacy(**sizes, client_state=True).epsilon == stored["epsilon"]


def test_the_accountant_reads_the_matrix_that_runs_and_not_the_config():
    method = prepared(tables(bands=3)).method
    wider = NoiseMatrix(rounds=10, weights=(0.9, 0.8, 0.7, 0.6))
    for changed, apart in (
        (replace(method, matrix=wider), 3),
        (replace(method, cohorts="uniform"), 1),
    ):
        mu = enumerated(dense(changed.matrix), apart, 10) ** 0.5 / 2
        assert account(changed, 12).epsilon(10, 1e-5).epsilon >= gaussian_epsilon(mu)


@pytest.mark.parametrize("keys", [{"bands": 4}, {"bands": 10, "min_separation": 1}], ids=str)
def test_a_target_is_met_with_adaptive_clipping_too(tmp_path, keys):
    adaptive = {"clip_quantile": 0.5, "count_noise": 50, "noise_multiplier": None}
    stored = summary(fedbound.run(tables(target_epsilon=3, **adaptive, **keys), tmp_path))
    planned = fedbound.privacy(clients=12, cohort_size=1, rounds=10, target_epsilon=3, **keys)
    assert stored["noise_multiplier"] == planned.noise_multiplier
    assert 2.99 < stored["epsilon"] <= 3

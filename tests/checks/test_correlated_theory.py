"""The exact prediction, claims, proofs, sweeps and forecasts under correlated noise."""

from itertools import product

import numpy as np
import pytest

import fedbound
from fedbound import at_most, claim
from fedbound.analysis.diagnosis import predictions
from fedbound.checks.exact.band import ExactPrediction
from fedbound.checks.experiments.experiment import Experiment
from fedbound.sim.config.file import parse_config
from fedbound.sim.store.folder import read_run

from builders import digits, separable
from matrices import dense

WEIGHTS = [[2, 0.5], [0.5, 1], [1, 3], [1.5, 0.2], [0.3, 2], [1, 1]]
CENTERS = [[0, 1], [2, -1], [-3, 0.5], [1, 1], [0, -2], [4, 0]]
VARIANTS = [
    {"bands": 2},
    {"noise_coefficients": [1, -0.4, 0.3], "server_momentum": 0.6},
    {"noise": "blt", "min_separation": 3, "server_momentum": 0.9, "server_lr_schedule": "linear"},
    {"bands": 4, "min_separation": 2, "clip_norm_schedule": [1, 0.5], "cohort_size": 2},
    {"max_participations": 10, "local_lr_schedule": "cosine"},
    {"server_momentum": 0.5},
]


def quadratic(**keys):
    usual = {"shape": "quadratic", "centers": CENTERS, "start": [4, -2], "sampling": "poisson"}
    usual |= {"cohort_size": 1, "local_steps": 2, "local_lr": 0.05, "server_lr": 0.5}
    return separable(WEIGHTS, **usual | {"clip_norm": 100, "noise_multiplier": 0.005} | keys)


def enumerated_loss(config):
    """E f of the final model, over every sequence of cohorts, with x affine in (1, z_0, z_1, …)."""
    p, w, c = config.protocol, np.array(WEIGHTS), np.array(CENTERS)
    inverse = np.linalg.inv(dense(p.matrix())) if p.correlated else np.eye(p.rounds)
    one, total = np.eye(p.rounds + 1)[0], 0

    def at(key, t):
        return getattr(p, key) * (p.schedule(key).at(t) if key in p.schedules else 1)

    def cohorts(t):
        if p.limited:
            return [(1, [(t * p.cohort_size + k) % 6 for k in range(p.cohort_size)])]
        due, rate = range(t % p.separation, 6, p.separation), p.separation * p.cohort_size / 6
        return [
            (np.prod(np.where(joins, rate, 1 - rate)), np.array(due)[list(joins)])
            for joins in product([False, True], repeat=len(due))
        ]

    for path in product(*map(cohorts, range(p.rounds))):
        x, velocity = np.outer([4, -2], one), 0
        for t, (_, members) in enumerate(path):
            summed = p.sigma * at("clip_norm", t) * np.pad(inverse[t], (1, 0))
            for i in members:
                pull = 1 - (1 - at("local_lr", t) * w[i]) ** 2
                summed = summed - pull[:, None] * (x - np.outer(c[i], one))
            velocity = p.server_momentum * velocity + summed / p.cohort_size
            x = x + at("server_lr", t) * velocity
        squares = ((x - c[..., None] * one) ** 2).sum(2)
        total += np.prod([chance for chance, _ in path]) * (w * squares).sum() / 12
    return total


@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_the_prediction_equals_an_enumeration(keys):
    config = parse_config(quadratic(rounds=2 if keys is VARIANTS[-1] else 4, **keys))
    predicted = ExactPrediction(config, Experiment(config).setting).prediction
    assert predicted.loss[-1] == pytest.approx(enumerated_loss(config), rel=1e-12)


@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_and_stays_in_its_band(tmp_path, keys):
    noisy = quadratic(rounds=30, replicates=3000, gradient_noise=[0.5, 1], **keys)
    exact = predictions.exact(read_run(fedbound.run(noisy, tmp_path)))
    assert exact.band.outcome == "kept"
    assert np.median(exact.band.margin / exact.band.predicted) < 0.15
    assert exact.table["privacy_noise"].iloc[-1] > 0.05 * exact.table["grad_sq"].iloc[-1]


def test_the_report_draws_it(tmp_path):
    page = fedbound.report(fedbound.run(quadratic(rounds=9, replicates=200, bands=3), tmp_path))
    assert "the prediction is within the simultaneous band" in page.read_text()


HALF = {"noise_coefficients": [1, 0.5], "min_separation": 1}


def noise_claim(factor):
    """The variance of round t's noise is (1 + 1/4)·Σ_{i≤t} 4⁻ⁱ times the usual, and under 5/3."""

    @claim(f"noise-{factor:.2f}", algorithm=HALF, expectation=True, given={"T": 3})
    def declared(m, s):
        return at_most(m.noise_norm**2, factor * s.d * (s.sigma * s.S / s.P) ** 2)

    return declared


@pytest.mark.slow
def test_a_claim_that_takes_the_noise_for_new_is_refuted_and_the_right_one_is_not():
    false, true = fedbound.verify(claims=[noise_claim(1), noise_claim(5 / 3)]).claims
    assert (false.verdict, true.verdict) == ("refuted", "holds")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"bands": 2}, {"noise": "blt", "min_separation": 2}], ids=str)
def test_claims_about_cohorts_see_the_turns(keys):
    @claim("few", algorithm=keys)
    def few(m, s):
        return at_most(m.cohort_size, (s.N + 1) / 2 + s.N * (s.T == 1))

    @claim("too-few", algorithm=keys)
    def too_few(m, s):
        return at_most(m.cohort_size, s.N / 3 + s.N * (s.T == 1))

    assert [one.verdict for one in fedbound.verify(claims=[few, too_few]).claims] == [
        "holds",
        "refuted",
    ]


def test_the_prover_and_the_papers_claims_decline(tmp_path):
    proof = fedbound.prove(noise_claim(1))
    assert not proof.proved
    assert "correlated noise" in proof.reason
    verdicts = fedbound.check(fedbound.run(quadratic(rounds=4, bands=2), tmp_path))
    assert {one.verdict for one in verdicts.claims} == {"out-of-scope"}


@pytest.mark.usefixtures("in_process_sweeps")
def test_a_sweep_over_the_noise_calibrates_each_point(tmp_path):
    keys = {"rounds": 6, "noise_multiplier": None, "target_epsilon": 2, "min_separation": 3}
    grid = {"noise": ["independent", "banded", "blt"]}
    table = fedbound.sweep(quadratic(**keys, sweep=grid), tmp_path)
    sizes = {"clients": 6, "cohort_size": 1} | keys
    sigmas = [fedbound.privacy(**sizes, noise=noise).noise_multiplier for noise in grid["noise"]]
    assert table["noise_multiplier"].tolist() == sigmas


@pytest.mark.slow
def test_a_forecast_has_the_full_runs_noise():
    keys = {"rounds": 8, "cohort_size": 100, "bands": 4}
    found = fedbound.forecast(digits(40, **keys), clients=500, epsilon=2).forecasts[0]
    planned = fedbound.privacy(clients=500, target_epsilon=2, **keys)
    assert found.noise_multiplier == planned.noise_multiplier
    assert found.recommended.cohort_size <= 125


def test_named_users_turns_are_random_so_one_runs_cohorts_are_no_expectation(tmp_path):
    @claim("size", algorithm={"min_separation": 4}, expectation=True)
    def size(m, s):
        return fedbound.equal(m.cohort_size, s.P)

    rows = np.random.default_rng(0).random((200, 2)), np.arange(200) % 2, np.arange(200)
    keys = {"rounds": 8, "cohort_size": 20, "local_lr": 1, "clip_norm": 1, "noise_multiplier": 1}
    trained = fedbound.train(rows, **keys, min_separation=4, seed=0, out=tmp_path)
    assert trained.rounds["cohort_size"].nunique() > 1
    assert fedbound.check(tmp_path, claims=[size]).claims[0].verdict == "inconclusive"


def test_groups_with_fixed_size_cohorts_are_no_instance():
    @claim("exactly", algorithm={"bands": 2}, given={"sampling": "fixed"})
    def exactly(m, s):
        return fedbound.equal(m.cohort_size, s.P)

    assert fedbound.verify(claims=[exactly]).claims[0].verdict in ("inconclusive", "out-of-scope")

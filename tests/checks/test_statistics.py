"""False alarms and power of the sampled verdicts."""

import os

import numpy as np
import pytest
from scipy import stats

from fedbound.checks.counterexample import judge_instance
from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.verifier import Verifier
from fedbound.checks.falsify import false_alarm_level
from fedbound.checks.judging import statistics
from fedbound.checks.judging.ranges.shell import LEVELS
from fedbound.checks.selection import MOST_CLAIMS
from fedbound.sim.config.file import parse_config

from builders import CLAIMS, separable
from mutants import FAULTS, planted

TRIALS = 1000 if os.environ.get("FEDBOUND_ALL_TRIALS") else 100
NOISY = {"noise_multiplier": 1, "local_lr": 0.25, "sampling": "poisson", "cohort_size": 4}
TWELVE = [[1 + i / 4] for i in range(12)]


def test_student_margin_is_scipys_interval():
    samples = np.random.default_rng(0).normal(size=(20, 1))
    _, high = stats.t.interval(0.999, 19, scale=stats.sem(samples[:, 0]))
    assert statistics.student_margin(samples) == pytest.approx([high])


def test_a_fair_bet_keeps_a_mean_wealth_of_one():
    """Over every outcome of twelve draws that are −1 or, one time in five, 4."""
    wins, zeros = np.arange(13), np.zeros(12)
    gaps = np.where(np.arange(12) < wins[:, None], 4.0, -1.0)
    wealths = np.exp([statistics.log_wealth(row, zeros, zeros + 1, zeros) for row in gaps])
    assert stats.binom.pmf(wins, 12, 0.2) @ wealths == pytest.approx(1)


@pytest.mark.parametrize("draws", [32, 10**6])
def test_the_tail_pays_for_what_the_floor_cuts_off(draws):
    levels = np.array(LEVELS)  # −D is exponential, so that its depths are the levels
    floor, tail = statistics.floor_and_tail(LEVELS, levels[:, None], draws)[:, 0]
    assert np.exp(-floor) <= tail < 6 * np.exp(-floor)
    unbounded = np.append(levels[:-1], np.inf)[:, None]
    assert statistics.floor_and_tail(LEVELS, unbounded, draws)[0] == np.inf


@pytest.mark.parametrize("claim_id", ["eq14", "eq19"])
def test_true_equalities_raise_no_alarm(claim_id):
    base, verifier = (
        Experiment(parse_config(separable(TWELVE, **NOISY))),
        Verifier(CLAIMS[claim_id]),
    )
    outcomes = []
    for seed in range(TRIALS):
        experiment = base.varied(base.config.protocol, seed)
        reading = verifier.look(experiment, real_sampler=True)
        assert reading.method == "sampled"
        outcomes.append(
            (
                verifier.resample(experiment, reading, real_sampler=True)
                if reading.outcome != "kept"
                else reading
            ).outcome
        )
    assert outcomes == ["kept"] * TRIALS
    assert verifier._tests <= 6  # about one first look in a thousand is suspect


@pytest.mark.slow
def test_a_two_percent_error_in_the_noise_is_caught():
    config = parse_config(separable(TWELVE, **NOISY))
    assert judge_instance(CLAIMS["eq14"], config).verdict == "holds"
    with planted(FAULTS["Eq. 14: noise 2% high"]):
        result = judge_instance(CLAIMS["eq14"], config)
    assert result.verdict == "refuted"
    assert result.rhs / result.lhs == pytest.approx(1.02, abs=0.003)


def test_draws_that_never_varied_cannot_rule_out_a_rare_event():
    never, chance = np.zeros((10_000, 1)), np.full((10_000, 1), 1e-9)
    assert np.isinf(statistics.margin(never, chance, swing=0)).all()
    assert 1e-9 < statistics.margin(1 - never, 1 - chance, swing=0) < 0.002


def test_the_false_alarm_level_of_any_verify_is_under_one_in_a_million():
    assert false_alarm_level(MOST_CLAIMS) + MOST_CLAIMS * 3 * statistics.REFUTATION_LEVEL < 1e-6


def test_fresh_draws_that_keep_a_claim_need_no_proven_ranges(monkeypatch):
    monkeypatch.setattr("fedbound.checks.judging.tally.floors_of", lambda *_: pytest.fail("ranges"))
    verifier = Verifier(CLAIMS["eq14"])
    experiment = Experiment(parse_config(separable(noise_multiplier=1, clip_norm=1)))
    reading = verifier.resample(experiment, verifier.look(experiment))
    assert (reading.method, reading.outcome) == ("sampled", "kept")

"""False alarms and power of the sampled verdicts."""

import numpy as np
import pytest
from scipy import stats

from fedbound.checks.counterexample import judge_instance
from fedbound.checks.falsify import false_alarm_level
from fedbound.checks.judging import statistics
from fedbound.checks.search.examiner import Examiner
from fedbound.checks.search.experiment import Experiment
from fedbound.checks.selection import MOST_CLAIMS
from fedbound.sim.config.file import parse_config

from builders import CLAIMS, separable
from mutants import FAULTS, planted

NOISY = {"noise_multiplier": 1, "local_lr": 0.25, "sampling": "poisson", "cohort_size": 4}
TWELVE = [[1 + i / 4] for i in range(12)]


def test_student_margin_is_scipys_interval():
    samples = np.random.default_rng(0).normal(size=(20, 1))
    _, high = stats.t.interval(0.999, 19, scale=stats.sem(samples[:, 0]))
    assert statistics.student_margin(samples) == pytest.approx([high])


@pytest.mark.parametrize("draws", [32, 200])
def test_skewed_draws_leave_students_interval_but_never_bernsteins(draws):
    trials = np.random.default_rng(0).chisquare(1, (draws, 100_000)) - 1
    means, errors = np.abs(trials.mean(0)), stats.sem(trials)
    assert (means > stats.t.isf(5e-7, draws - 1) * errors).sum() > 2  # nominally 0.1
    widest = [
        statistics.bernstein_margin(trials[:, [i]])[0] for i in np.argsort(-means / errors)[:500]
    ]
    assert (means[np.argsort(-means / errors)[:500]] < widest).all()


@pytest.mark.parametrize("claim_id", ["eq14", "eq19"])
def test_true_equalities_raise_no_alarm_in_a_thousand_trials(claim_id):
    base, examiner = (
        Experiment(parse_config(separable(TWELVE, **NOISY))),
        Examiner(CLAIMS[claim_id]),
    )
    outcomes = []
    for seed in range(1000):
        experiment = base.varied(base.config.protocol, seed)
        reading = examiner.look(experiment)[0]
        assert reading.method == "sampled"
        outcomes.append(
            (
                examiner.confirm(experiment, reading) if reading.outcome != "kept" else reading
            ).outcome
        )
    assert outcomes == ["kept"] * 1000
    assert examiner.confirmations <= 6  # about one first look in a thousand is suspect


def test_a_two_percent_error_in_the_noise_is_caught():
    config = parse_config(separable(TWELVE, **NOISY))
    assert judge_instance(CLAIMS["eq14"], config).verdict == "holds"
    with planted(FAULTS["Eq. 14: noise 2% high"]):
        result = judge_instance(CLAIMS["eq14"], config)
    assert result.verdict == "refuted"
    assert result.rhs / result.lhs == pytest.approx(1.02, abs=0.003)


def test_draws_that_never_varied_cannot_rule_out_a_rare_event():
    never, chance = np.zeros((10_000, 1)), np.full((10_000, 1), 1e-9)
    assert np.isinf(statistics.margins(never, chance, swing=0)).all()
    narrow, wide = statistics.margins(1 - never, 1 - chance, swing=0)
    assert 1e-9 < narrow < wide < 0.02


def test_the_false_alarm_level_of_any_verify_is_under_one_in_a_million():
    assert false_alarm_level(MOST_CLAIMS) + MOST_CLAIMS * 3 * statistics.REFUTATION_LEVEL < 1e-6

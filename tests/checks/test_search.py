"""The search, on built-in claims and on users' own. `tox -e bounds` runs it on the whole ledger."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedbound
from fedbound import at_most, claim, equal, theory
from fedbound.checks.falsify import falsify
from fedbound.checks.search.climb import Budget
from fedbound.checks.search.regimes import REGIMES
from fedbound.checks.search.space import Space

from builders import CLAIMS, ROOT
from mutants import FAULTS, catcher, planted

SMALL = Budget(60, 60, ((12, 5),))


def searched(compare, **declaration):
    return falsify(claim("mine", **declaration)(compare), 0, SMALL)


@pytest.mark.parametrize("claim_id", ["eq16", "eq23", "eq25", "theorem2-apriori", "protocol-gate"])
@settings(max_examples=40)
@given(data=st.data())
def test_instances_meet_the_assumptions_by_construction(claim_id, data):
    space = Space(CLAIMS[claim_id])
    position = space.redrawn(data.draw(space.positions()), np.random.default_rng(0))
    experiment = space.instance(position, 0)
    assert CLAIMS[claim_id].unmet(experiment.setting) is None
    assert experiment.setting.lam * experiment.setting.eta_l <= 1


def test_a_tight_bound_is_reached_in_every_regime():
    result = fedbound.assert_claim(CLAIMS["eq24-repaired"])
    assert 0.99 < result.tightness <= 1
    assert [regime for regime in REGIMES if not result.regimes[regime]] == []


def test_the_expected_verdict_does_not_steer_the_search():
    honest = falsify(CLAIMS["eq24"], 0, SMALL)
    misled = falsify(replace(CLAIMS["eq24"], expected="holds"), 0, SMALL)
    assert honest.verdict == "refuted"
    assert misled == honest.model_copy(update={"expected": "holds"})


def test_a_counterexample_is_shrunk():
    instance = tomllib.loads(falsify(CLAIMS["eq24"], 3, SMALL).instance)
    protocol = instance["protocol"]
    assert len(instance["objective"]["weights"]) * protocol.get("local_steps", 1) == 2
    assert protocol["noise_multiplier"] == 0


def test_a_violation_of_one_part_in_a_billion_is_found():
    def short(m, s):
        return at_most(m.sent_norm, s.S * (1 - 1e-9))

    assert searched(short, per="client").verdict == "refuted"


@pytest.mark.parametrize(
    ("compare", "per"),
    [
        (lambda m, s: equal(m.clip_gap + m.sent_norm - m.masked_norm, 0), "client"),
        (
            lambda m, s: equal(
                m.cohort_alignment, m.uneven_alignment + m.even_alignment, where=s.P == s.N
            ),
            "round",
        ),
        (lambda m, s: at_most(m.loss - m.next_loss, s.G * m.step_norm), "round"),
        (lambda m, s: equal(m.alpha, 1, where=m.sent_norm < s.S), "client"),
    ],
)
def test_rounding_is_never_a_refutation(compare, per):
    assert searched(compare, per=per).verdict == "holds"


def test_rounding_does_not_excuse_a_count():
    assert searched(lambda m, s: at_most(m.cohort_sum(m.alpha == 1), 0)).verdict == "refuted"


def test_a_rare_event_that_was_never_drawn_refutes_nothing():
    def empty(m, s):
        return equal(m.cohort_size == 0, (1 - s.P / s.N) ** s.N)

    poisson = theory.Assumption("Poisson sampling", lambda s: s.sampling == "poisson")
    assert searched(empty, expectation=True, assumes=[poisson]).verdict == "holds"


def test_a_claim_can_hold_on_average_and_fail_on_a_path():
    def size(m, s):
        return at_most(m.cohort_size, s.P)

    assert searched(size, expectation=True).verdict == "holds"
    assert searched(size).verdict == "refuted"


def test_vacuity_is_computed_against_the_trivial_bound():
    def loose(m, s):
        return at_most(m.sent_norm, s.S + s.tau * s.G, trivial=s.S)

    def useful(m, s):
        return at_most(m.sent_norm, s.tau * s.G, trivial=s.S)

    assert [searched(c, per="client").verdict for c in (loose, useful)] == ["vacuous", "holds"]


def test_a_users_step_limit_is_met_by_construction():
    limit = theory.StepLimit("η_l ≤ 1e-6/L", "eta_l", lambda s: 1e-6 / (s.L or 1))
    result = searched(lambda m, s: at_most(s.eta_l * s.L, 1e-6), assumes=[limit])
    assert (result.verdict, result.tightness) == ("holds", pytest.approx(1))


def test_too_few_instances_is_inconclusive():
    never = theory.Assumption("a million clients", lambda s: s.N == 10**6)
    result = searched(lambda m, s: at_most(0, 1), assumes=[never])
    assert result.verdict == "inconclusive"
    assert "a million clients" in result.reason


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        (lambda m, s: at_most(1 / 0, 1), "ZeroDivisionError"),
        (lambda m, s: at_most(np.sqrt(-m.step_norm - 1), 1), "NaN"),
        (lambda m, s: at_most(0, np.inf), "infinite"),
        (lambda m, s: at_most(0, {"a": 1, "b": np.nan if s.N > 1 else 0}), "NaN"),
        (lambda m, s: at_most(m.grad_nrom, 1), "did you mean grad_norm"),
        (lambda m, s: m.step_norm <= 1, "should return at_most"),
        (lambda m, s: at_most(m.step_norm.ravel(), 1), "keepdims"),
        (lambda m, s: at_most(m.alpha, 1), 'per="client"'),
        (lambda m, s: at_most(None, 1), "real numbers"),
    ],
)
def test_a_broken_claim_is_an_error(compare, message):
    result = searched(compare)
    assert result.verdict == "error"
    assert message in result.reason


def test_assert_claim_fails_with_the_counterexample():
    false = claim("short", per="client")(lambda m, s: at_most(m.update_norm, s.S))
    with pytest.raises(AssertionError, match=r"(?s)short: refuted, expected holds.*\[objective\]"):
        fedbound.assert_claim(false)


def test_the_example_has_one_true_bound_and_one_false(tmp_path):
    verdicts = fedbound.verify(tmp_path, claims=ROOT / "examples" / "my_claim.py", workers=1)
    assert [result.verdict for result in verdicts.claims] == ["holds", "refuted"]
    found = verdicts["descent"]
    again = fedbound.replay(tmp_path / found.counterexample)
    assert (again.verdict, again.lhs, again.rhs) == ("refuted", found.lhs, found.rhs)
    assert not verdicts.ok


@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_can_still_be_planted(name):
    code = FAULTS[name].function.__code__
    with planted(FAULTS[name]):
        assert FAULTS[name].function.__code__ is not code
    assert FAULTS[name].function.__code__ is code


@pytest.mark.parametrize(
    "name", ["noise 10% low", "per-tensor clip", "biased sampler", "the pull's sign"]
)
def test_a_faulty_simulator_is_caught(name):
    assert catcher(name).id == FAULTS[name].try_first

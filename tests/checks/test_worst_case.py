"""The best constants and rates, against exact values. `tox -e pepit` has many more."""

import json
import math
from dataclasses import replace

import pytest

import fedbound
from fedbound import InputError, at_most, claim, theory
from fedbound.checks.search.loop import PROFILES, Budget

from builders import assert_refused, command
from exact_values import EXACT, claim_of

DESCENT = {"N": 1, "Q": 1, "S": math.inf, "lam": 0, "kappa": 1, "eta_g": 1, "eta_l": 1, "L": 1}
NEEDS_A_HULL = next(case for case in EXACT if (case.T, case.Q) == (2, 2))


def descent(bound, *assumes, **keys):
    declare = claim("gd", per="run", assumes=[theory.EXACT_GRADIENTS, *assumes], **keys)
    return declare(bound)


@pytest.mark.slow
def test_the_adversary_reaches_a_value_that_no_separable_function_does(tmp_path, monkeypatch):
    monkeypatch.setitem(PROFILES, "quick", Budget(1.5))
    found = fedbound.worst_case(claim_of(NEEDS_A_HULL), out=tmp_path)
    assert 0.99 < found.ratio / EXACT[NEEDS_A_HULL] <= 1.00001
    assert 'shape = "hull"' in found.instance
    for constant, verdict in (0.99, "refuted"), (1.0001, "holds"):
        tight = claim_of(NEEDS_A_HULL, constant * EXACT[NEEDS_A_HULL])
        assert fedbound.replay(tmp_path / "instance.toml", claims=[tight]).verdict == verdict


@pytest.mark.slow
def test_the_growth_of_gradient_descents_worst_case_is_drori_and_teboulles(tmp_path, monkeypatch):
    def last(m, s):
        return at_most(m.next_gap[:, -1:], m.distance[:, :1] ** 2)

    monkeypatch.setitem(PROFILES, "quick", Budget(0.6))
    declared = descent(last, theory.CONVEX, given=DESCENT)
    found = fedbound.worst_case(declared, along="T", values=[1, 2, 4], out=tmp_path)
    assert found.ratios == pytest.approx([1 / 6, 1 / 10, 1 / 18], rel=2e-3)
    assert found.exponent == pytest.approx(math.log2(10 / 18), abs=0.01)
    assert (tmp_path / "growth.png").stat().st_size > 5000


@pytest.mark.parametrize(("power", "verdict"), [(1, "holds"), (1.5, "refuted")])
@pytest.mark.slow
def test_a_rate_is_judged_by_the_growth_of_its_worst_case(power, verdict, tmp_path, monkeypatch):
    def rate(m, s):
        return at_most(m.next_gap[:, -1:], s.T**-power)

    monkeypatch.setitem(PROFILES, "quick", Budget(1))
    declared = descent(rate, theory.CONVEX, given=DESCENT | {"d": 1}, hides_constant=True)
    (found,) = fedbound.verify(tmp_path if power > 1 else None, claims=[declared]).claims
    assert (found.verdict, "evidence, not proof" in found.reason) == (verdict, True)
    if found.counterexample:
        assert [row["T"] for row in found.sequence] == [2, 8, 32, 128, 512]
        again = fedbound.replay(tmp_path / found.counterexample, claims=[declared])
        assert (again.verdict, again.sequence) == ("refuted", found.sequence)


@pytest.mark.parametrize(
    ("step", "verdict"), [(2.2, "refuted"), (3, "refuted"), (1000, "inconclusive")]
)
def test_a_rate_does_not_hold_for_a_run_that_diverges(step, verdict, tmp_path, monkeypatch):
    def rate(m, s):
        return at_most(m.next_gap[:, -1:], m.distance[:, :1] ** 2 / s.T)

    monkeypatch.setitem(PROFILES, "quick", Budget(0.5))
    given = DESCENT | {"d": 1, "L": 1, "eta_l": step}
    assumes = theory.SMOOTH, theory.CONVEX, theory.EXACT_GRADIENTS
    declared = claim("rate", per="run", hides_constant=True, assumes=assumes, given=given)(rate)
    (found,) = fedbound.verify(tmp_path, claims=[declared]).claims
    assert found.verdict == verdict
    if found.counterexample:
        for row in found.sequence:  # x²/2 is the worst, and each step multiplies x by 1 − η
            assert row["lhs"] / row["rhs"] <= 1.001 * row["T"] * (step - 1) ** (2 * row["T"]) / 2
        again = fedbound.replay(tmp_path / found.counterexample, claims=[declared])
        assert (again.verdict, again.sequence) == ("refuted", found.sequence)


@pytest.mark.slow
def test_a_steep_ratio_that_slows_down_is_no_blow_up(monkeypatch):
    def rate(m, s):  # T¹²/2^T is at most 2³³, so it is true
        return at_most(m.gap[:, :1] * s.T**12 / 2**s.T, m.distance[:, :1] ** 2)

    monkeypatch.setitem(PROFILES, "quick", Budget(0.5))
    declared = descent(rate, theory.CONVEX, given=DESCENT | {"d": 1}, hides_constant=True)
    assert fedbound.verify(claims=[declared]).claims[0].verdict in ("holds", "inconclusive")


def test_the_command_prints_the_ratio(tmp_path, monkeypatch):
    monkeypatch.setitem(PROFILES, "quick", Budget(0.2))
    shown = json.loads(command("worst-case", "protocol-length", "--json").stdout)
    assert shown["ratio"] == pytest.approx(1, abs=1e-3)
    assert_refused(command("worst-case"), "name one claim")
    assert_refused(command("worst-case", "eq24", "--along", "Q", "--values", "1,x"), "numbers")


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("theorem1", {}, "has no ratio"),
        ("eq24", {"along": "rounds"}, "It takes N, P"),
        ("eq24", {"values": [1, 2]}, "Give along"),
        ("eq24", {"along": "T", "values": [2, 2]}, "different values"),
        (claim("zero")(lambda m, s: at_most(m.step_norm, 0)), {}, "never positive"),
    ],
)
def test_what_has_no_worst_case_is_refused(name, keys, words, monkeypatch):
    monkeypatch.setitem(PROFILES, "quick", Budget(0.05))
    with pytest.raises(InputError, match=words):
        fedbound.worst_case(name, **keys)


@pytest.mark.slow
def test_workers_find_the_worst_cases_that_this_process_does():
    built_in = fedbound.LEDGER["eq19"]
    on_workers, here = (
        fedbound.worst_case(one, along="Q", values=[1, 2])
        for one in (built_in, replace(built_in, paper=""))
    )
    assert on_workers == here
    assert min(here.ratios) > 0.9  # its sampled leaders all come to nothing at Q = 2

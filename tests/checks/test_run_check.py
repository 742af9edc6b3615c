"""`check` on stored runs."""

import json
import shutil

import pandas as pd
import pytest

import fedbound
from fedbound import at_most, claim

from builders import digits, separable
from mutants import FAULTS, planted

STEP_CONDITION = "needs η_l ≤ 1/(√60·Q·L): η_l is 0.025"


def checked(tables, folder, claims=None):
    return fedbound.check(fedbound.run(tables, folder), claims=claims)


def test_the_documented_run_learns_and_every_claim_gets_a_verdict_or_a_reason(digits_run):
    assert json.loads((digits_run / "summary.json").read_text())["final_test_accuracy"] > 0.85
    verdicts = fedbound.check(digits_run)
    holding = "eq14 eq15 eq16 eq16-repaired eq17 eq18 eq19 eq20 eq24 theorem2-repaired"
    assert {verdicts[name].verdict for name in holding.split()} == {"holds"}
    assert verdicts["eq26"].reason.startswith(STEP_CONDITION)
    assert verdicts["eq27"].reason.startswith(STEP_CONDITION)
    assert "1/(4·Q·L)" in verdicts["eq23"].reason
    assert verdicts["eq24-repaired"].reason == "needs fixed-size sampling"
    assert all(result.reason for result in verdicts.claims if result.verdict != "holds")
    assert verdicts["theorem2-repaired"].margin > 0
    assert verdicts.ok


def test_with_a_small_step_the_papers_bounds_apply_and_are_vacuous(tmp_path):
    tables = digits(rounds=30, local_lr=0.005, sampling="fixed", measure_path=True)
    verdicts = checked(tables, tmp_path)
    assert [
        verdicts[name].verdict for name in ("eq23", "eq24-repaired", "eq26", "eq27", "eq28")
    ] == [*("holds", "holds", "vacuous", "vacuous", "inconclusive")]


def edited(run, folder, table, change):
    shutil.copytree(run, folder, dirs_exist_ok=True)
    rows = pd.read_parquet(folder / table)
    shutil.rmtree(folder / table)
    change(rows).to_parquet(folder / table)
    return folder


def test_the_verdicts_come_from_the_tables(digits_run, tmp_path):
    folder = edited(
        digits_run, tmp_path, "clients.parquet", lambda t: t.assign(noise_error=t.noise_error * 0.8)
    )
    assert [result.id for result in fedbound.check(folder).surprises] == ["eq14"]


def test_a_nan_in_the_tables_never_holds(digits_run, tmp_path):
    folder = edited(
        digits_run,
        tmp_path,
        "rounds.parquet",
        lambda t: t.assign(loss=t.loss.mask(t["round"] == 7)),
    )
    assert {result.verdict for result in fedbound.check(folder).claims} == {"inconclusive"}


def test_a_run_whose_updates_overflow_never_holds(tmp_path):
    tables = separable([[1e20]], shape="quadratic", local_steps=5, rounds=20, dtype="float32")
    assert {result.verdict for result in checked(tables, tmp_path).claims} == {"inconclusive"}


def test_a_simulator_with_too_little_noise_is_refuted_on_real_data(tmp_path):
    with planted(FAULTS["noise 10% low"]):
        verdicts = checked(digits(rounds=300, sampling="fixed", measure_every=0), tmp_path)
    assert {result.id for result in verdicts.surprises} == {
        "eq14",
        "protocol-noise",
        "protocol-step",
    }


@pytest.mark.parametrize(
    "tables",
    [
        separable([[1, 0.9]], local_steps=2, local_lr=0.3, rounds=200, dtype="float32"),
        separable([[1, 0.9]], local_steps=2, local_lr=0.3, rounds=700),
        separable(shape="cosine", centers=[[6.9]], start=[6.9], rounds=5, local_lr=0.1),
        separable(
            [[1], [3]],
            centers=[[1e6], [1e6 + 1]],
            start=[1e6],
            local_lr=0.01,
            rounds=40,
            dtype="float32",
        ),
        separable(
            [[4000]] + [[0]] * 3999,
            shape="quadratic",
            cohort_size=1,
            local_lr=0.5,
            clip_norm=1e6,
            rounds=3,
            replicates=32,
        ),
        separable([[1]] * 50, cohort_size=1, sampling="poisson", rounds=1, seed=1),
        digits(model={"kind": "mlp"}, blur=5, sparsity=0.7, rounds=40, dtype="float32"),
    ],
    ids=["underflow", "underflow64", "at the optimum", "far out", "rare client", "empty", "mlp"],
)
def test_hard_runs_refute_no_true_claim(tables, tmp_path):
    assert checked(tables | {"measure_path": True}, tmp_path).ok


def test_a_violation_in_the_first_rounds_is_not_averaged_away(tmp_path):
    keys = {"gradient_noise": [0.01], "local_steps": 2, "local_lr": 1 / 16, "start": [3]}
    assert (
        checked(separable(rounds=100, replicates=200, **keys), tmp_path)["eq24"].verdict
        == "refuted"
    )


def test_a_violation_by_one_client_is_not_averaged_away(tmp_path):
    short = claim("short", per="client", expectation=True)(lambda m, s: at_most(m.update_norm, 0.2))
    tables = separable(
        [[3], [0.1], [0.1]], start=[100], gradient_noise=[0.01], local_lr=0.1, rounds=80
    )
    (result,) = checked(tables, tmp_path, [short]).claims
    assert (result.verdict, result.lhs) == ("refuted", pytest.approx(0.3, abs=0.001))


def test_little_evidence_is_inconclusive(tmp_path):
    assert checked(digits(rounds=5), tmp_path / "a")["eq14"].verdict == "inconclusive"
    third = claim("third", expectation=True)(lambda m, s: at_most(m.noise_norm**2, 1 / 3))
    (result,) = checked(separable(noise_multiplier=1, rounds=20), tmp_path / "b", [third]).claims
    assert result.verdict == "inconclusive"


def test_estimated_constants_are_labelled_and_refute_nothing(tmp_path):
    claims = [
        claim("true", per="client")(lambda m, s: at_most(m.update_norm, s.tau * s.G)),
        claim("false", per="client")(lambda m, s: at_most(m.update_norm, s.tau * s.G / 100)),
        claim("scoped")(lambda m, s: at_most(m.step_norm, 0, where=s.eta_l * s.L <= 1e6)),
        claim("free")(lambda m, s: at_most(m.step_norm, 0)),
    ]
    verdicts = checked(digits(model={"kind": "mlp"}), tmp_path, claims)
    assert [(r.verdict, r.estimated_constants) for r in verdicts.claims] == [
        *(("holds", True), ("inconclusive", True), ("inconclusive", True), ("refuted", False))
    ]


@pytest.mark.parametrize(("every", "eq15"), [(0, "inconclusive"), (3, "holds")])
def test_what_was_not_measured_is_named(tmp_path, every, eq15):
    verdicts = checked(digits(rounds=12, measure_every=every, noise_at="server"), tmp_path)
    assert verdicts["eq15"].verdict == eq15
    assert (verdicts["eq18"].verdict, verdicts["eq18"].instances) == ("inconclusive", every and 4)
    assert "measure_every = 1" in verdicts["theorem2-repaired"].reason
    assert verdicts["eq14"].reason == "needs noise added by the clients"


def test_a_problem_without_g_is_out_of_scope(tmp_path):
    undeclared = claim("mine")(lambda m, s: at_most(m.grad_norm, s.G))
    (result,) = checked(separable(shape="quadratic"), tmp_path, [undeclared]).claims
    assert (result.verdict, result.reason) == (
        "out-of-scope",
        "needs a finite G, which this problem lacks",
    )

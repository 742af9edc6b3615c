"""A refutation stands only if it survives the same run in other arithmetic."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedbound
from fedbound import Algorithm, ServerRule, at_most, claim
from fedbound.checks.counterexample import judge_instance
from fedbound.checks.experiments.verifier import Verifier
from fedbound.checks.falsify import falsify
from fedbound.checks.judging.judge import read
from fedbound.checks.judging.tally import merge, tally
from fedbound.checks.search.classics import STUCK
from fedbound.checks.search.loop import Budget
from fedbound.checks.worst.floor_rates import along_floor
from fedbound.sim.config.file import parse_config

import true_claims
import wrong_verdicts
from builders import separable

ALL = os.environ.get("FEDBOUND_ALL_TRIALS")
SOME = [one for one in true_claims.CLAIMS if "numpy" not in one.id][::17]
EF21 = {"shape": "quadratic", "start": [-0.2], "clip_norm": 1e30, "error_compensation": 1}


def without_confirmation(monkeypatch):
    def in_floats(self, runs, *_, **__):
        return read(merge([tally(self.claim, run.evidence, run.sides) for run in runs]))

    monkeypatch.setattr(Verifier, "confirmed", in_floats)


def judged(declared, tables):
    result = judge_instance(declared, parse_config(tables))
    return result.verdict, result.confirmation


def test_rounding_that_builds_up_in_the_state_refutes_only_without_confirmation(monkeypatch):
    tables = separable([[1]] * 3, rounds=3, **EF21)
    assert judged(wrong_verdicts.ef21_descent, tables) == ("holds", "")
    without_confirmation(monkeypatch)
    assert judged(wrong_verdicts.ef21_descent, tables)[0] == "refuted"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nor_does_it_refute_on_a_stored_run(dtype, tmp_path):
    fedbound.run(separable([[1]] * 3, rounds=6, dtype=dtype, measure_every=1, **EF21), tmp_path)
    doubled = claim("doubled", algorithm={"error_compensation": 1})(
        lambda m, s: at_most(m.next_loss, m.loss - m.grad_norm**2)
    )
    true, false = fedbound.check(tmp_path, claims=[wrong_verdicts.ef21_descent, doubled]).claims
    assert (true.verdict, false.verdict) == ("holds", "refuted")
    assert false.confirmation == "rounding allowance"


@pytest.mark.parametrize("declared", true_claims.CLAIMS if ALL else SOME, ids=lambda c: c.id)
@pytest.mark.slow
def test_a_true_claim_whose_sides_meet_is_not_refuted(declared):
    assert falsify(declared, 0, Budget(0.8)).verdict == "holds"


class Step(ServerRule):
    def __init__(self, function):
        self.function = function

    def apply(self, x, a, own, now):
        return self.function(x, a)


def moved_by(function):
    """The verdict on "the model stays put", from x = 1 with a = −1/2."""
    algorithm = Algorithm(server=Step(function))
    still = claim("still", algorithm=algorithm)(lambda m, s: at_most(m.step_norm, 0))
    return judged(still, separable(local_lr=0.5, algorithm=algorithm))


def test_the_verdict_says_how_it_was_confirmed():
    assert moved_by(lambda x, a: x + a / 3) == ("refuted", "ball arithmetic")
    assert moved_by(lambda x, a: x + torch.erf(a / 3)) == ("refuted", "perturbation")


def test_a_move_that_only_floats_make_refutes_nothing():
    """Floats lose the 1e-20, and every perturbed run does too. Only balls keep it."""
    assert moved_by(lambda x, a: x + a * ((x + 1e-20) - x == 0))[0] == "holds"
    assert moved_by(lambda x, a: x + a if (x + 1e-20 == x).all() else x)[0] == "holds"


def test_a_branch_that_balls_cannot_decide_supports_no_refutation():
    assert moved_by(lambda x, a: x + a * (x / 3 * 3 >= 1))[0] != "refuted"
    assert moved_by(lambda x, a: x + a if (x / 3 * 3 >= 1).all() else x)[0] != "refuted"


def test_a_root_that_rounding_makes_negative_is_no_error_and_a_true_one_is_named():
    at_rest = parse_config(separable(start=[0]))

    def root(lowered):
        return claim("root")(lambda m, s: at_most(0, {"gap": (m.loss - lowered) ** 0.5}))

    tables = separable([[1], [1]], centers=[[1], [-1]], start=[0], shape="quadratic")
    assert judged(replace(root(0.5 + 1e-15), per="run"), tables)[0] == "holds"
    reason = judge_instance(root(1), at_rest).reason
    assert "the term gap is NaN in round 1 of a run with N = 1" in reason


@pytest.mark.parametrize(
    ("growth", "step"),
    [
        (lambda s: ((1 + s.eta_l * s.L) ** s.Q - 1) / s.L, 1.55e-5),
        (lambda s: ((1 + s.eta_l * s.L) ** s.Q - 1) / s.L, 1e-17),
        (lambda s: (math.exp(s.eta_l * s.L * s.Q) - 1) / s.L, 3e-11),
    ],
)
def test_cancellation_in_the_claims_own_arithmetic_refutes_nothing(growth, step, monkeypatch):
    """‖u‖ ≤ ‖g_0‖((1 + ηL)^Q − 1)/L is true, and for Q = 1 an equality."""
    bound = claim("growth", per="client")(
        lambda m, s: at_most(m.update_norm, growth(s) * m.max_grad_norm)
    )
    steps = [separable(start=[0], centers=[[1]], local_lr=step * k) for k in (1, 1.1, 1.2, 1.3)]
    assert {judged(bound, tables)[0] for tables in steps} == {"holds"}
    without_confirmation(monkeypatch)
    assert "refuted" in {judged(bound, tables)[0] for tables in steps}


@pytest.mark.parametrize(
    "ever",
    [
        lambda flags: flags.any(axis=(1, 2), keepdims=True),
        lambda flags: np.maximum.accumulate(flags, 1)[:, -1:],
        lambda flags: np.count_nonzero(flags, 1, keepdims=True),
    ],
)
def test_many_comparisons_that_are_all_tight_refute_nothing(ever):
    smooth = claim("smooth", per="run")(
        lambda m, s: at_most(ever(m.grad_change > s.L * m.step_norm), 0)
    )
    tables = separable([[3]], shape="quadratic", rounds=64, local_lr=0.01)
    assert judged(smooth, tables)[0] != "refuted"


def test_a_claim_that_cannot_run_on_intervals_is_not_said_to_have():
    wave = claim("wave")(lambda m, s: at_most(np.sin(m.step_norm), 0))
    assert judged(wave, separable()) == ("refuted", "perturbation")


@pytest.mark.parametrize(
    "compare",
    [
        lambda m, s: at_most(m.aggregate_norm, s.S),
        lambda m, s: at_most(m.grad_norm**2, (m.grad_norm**2).sum(1, keepdims=True) / s.T),
    ],
)
def test_a_run_at_rest_refutes_no_true_rate(compare):
    assert (
        along_floor(claim("rate", per="run", hides_constant=True)(compare), STUCK).outcome == "kept"
    )


@pytest.mark.slow
def test_a_point_with_no_range_gives_its_loss_none():
    """The loss is convex, so this holds, but only by an outcome too rare to be drawn."""

    @claim("convex", expectation=True)
    def convex(m, s):
        return at_most(m.gap_at(m.x) - s.tau * m.grad_norm**2, m.gap_at(m.next_x))

    noise = {"gradient_noise": [1], "noise_values": [1, -1e9], "noise_chances": [1 - 1e-9, 1e-9]}
    keys = {"shape": "quadratic", "start": [3], "local_lr": 0.01, "clip_norm": 1e30, "rounds": 24}
    assert judged(convex, separable(**noise, **keys))[0] == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(
    "declared",
    [value for value in vars(wrong_verdicts).values() if isinstance(value, fedbound.Claim)],
    ids=lambda c: c.id,
)
def test_claims_that_were_misjudged_get_their_true_verdicts(declared):
    fedbound.assert_claim(declared)

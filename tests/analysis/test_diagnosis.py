"""The split of ‖∇f‖² by cause, and whether the advice that follows from it helps."""

import copy

import numpy as np
import pytest

import fedbound
from fedbound import claim, equal
from fedbound.analysis.diagnosis import predictions
from fedbound.analysis.diagnosis.curvature import curvature
from fedbound.analysis.diagnosis.diagnose import diagnose
from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.falsify import falsify
from fedbound.checks.search.loop import Budget
from fedbound.sim.config.file import parse_config
from fedbound.sim.measure.quantity import Detail
from fedbound.sim.store.folder import read_run

from builders import EVERYTHING, ROOT, digits, records, separable
from stored_runs import interrupted_after

PARTS = ("clip_bias", "mask_bias", "blur_bias", "drift_bias")
APART = {"centers": [[0], [1.5]], "start": [1]}


def stored(tables, folder):
    return read_run(fedbound.run(tables, folder))


def diagnosed(run):
    return diagnose(run, predictions.proven_setting(run))


def test_the_bias_by_cause_worked_by_hand():
    """From x = (1, 1), the gradients (2, 1) and (1, 3/4) and a pull of 1/2 give u = −(1/2, 5/16).

    The mask leaves (−1/2, 0) and the clip half of that. With τ = 1/2, b = (3/2, 1), and its stages
    are (1/2, 0), (0, 5/8), (1/2, 1/4) and (1/2, 1/8).
    """
    keys = {"local_steps": 2, "local_lr": 1 / 4, "blur": 2, "blur_gate": "always"}
    keys |= {"sparsity": 0.5, "sparsity_score": "magnitude", "clip_norm": 1 / 4}
    (record,) = records(separable([[2, 1]], shape="quadratic", **keys))
    assert [record.measured[name].item() for name in PARTS] == [3 / 4, 5 / 8, 1, 7 / 8]
    assert record.measured["bias_sq"].item() == 13 / 4


def test_the_parts_add_up_and_are_unbiased_for_the_enumerated_ones():
    keys = {"local_steps": 2, "local_lr": 0.25, "clip_norm": 0.5, "blur": 1, "sparsity": 0.5}
    tables = separable([[3, 1], [-1, 2]], gradient_noise=[2, 1], cohort_size=1, **keys)
    exact = Experiment(parse_config(tables)).measure(
        EVERYTHING, expectation=True, noisy=False, seed=0
    )
    assert exact.enumerated
    (record,) = records(tables | {"replicates": 40_000})
    drawn = {name: record.measured[name].numpy() for name in (*PARTS, "bias_sq")}
    np.testing.assert_allclose(sum(drawn[name] for name in PARTS), drawn["bias_sq"], atol=1e-12)
    for name in PARTS:
        expected = exact.weights @ exact.values[name].ravel()
        assert abs(drawn[name].mean() - expected) < 4 * drawn[name].std() / 200 < abs(expected)


def test_the_search_measures_the_causes_only_for_a_claim_that_reads_them():
    experiment = Experiment(parse_config(separable()))
    plain = experiment.measure(EVERYTHING & ~Detail.CAUSES, expectation=True, noisy=False, seed=0)
    assert "bias_sq" in plain.values
    assert not {*PARTS, "noiseless_loss"} & set(plain.values)
    total = claim("parts")(lambda m, s: equal(sum(getattr(m, name) for name in PARTS), m.bias_sq))
    assert falsify(total, 0, Budget(0.3)).verdict == "holds"


def huber(weights, **keys):
    return separable(weights, **{"rounds": 24, "local_lr": 0.25, "clip_norm": 50} | keys)


def unmeasured(weights, **keys):
    return huber(weights, shape="quadratic", measure_every=0, **keys)


UPHILL = {"centers": [[0], [1]], "start": [0.3], "local_steps": 6, "local_lr": 0.2}
UPHILL |= {"server_lr": 0.01}
RUNS = {
    "too few rounds": ("optimisation", "raise rounds", huber([[1]], local_lr=0.01)),
    "overshoot": ("optimisation", "lower server_lr", huber([[1]], start=[0.5], server_lr=7.9)),
    "overshoot after two local steps": (
        "optimisation",
        "lower server_lr",
        unmeasured([[1], [1]], local_steps=2, local_lr=0.5, server_lr=2.6),
    ),
    "only a settled coordinate overshoots": (
        "optimisation",
        "raise rounds",
        unmeasured([[1, 0.01]], start=[1, 100], local_lr=1.1, rounds=60),
    ),
    "drift carries the model uphill": ("drift", "lower local_steps", huber([[3], [1]], **UPHILL)),
    "the same, exactly": ("drift", "lower local_steps", unmeasured([[3], [1]], **UPHILL)),
    "the same, before drift is the largest part": (
        "optimisation",
        "lower local_steps",
        unmeasured([[3], [1]], **UPHILL | {"server_lr": 0.003, "rounds": 30}),
    ),
    "clipped updates cancel": (
        "clip",
        "raise clip_norm",
        huber([[3], [1]], centers=[[0], [20]], start=[1.5], clip_norm=0.25),
    ),
    "clipping slows the descent": ("clip", "raise clip_norm", huber([[1]], clip_norm=0.01)),
    "clipping slows the recovery": (
        "clip",
        "lower server_lr",
        huber([[1]], start=[0], local_lr=1, clip_norm=0.02, noise_multiplier=4, replicates=400),
    ),
    "mask": (
        "mask",
        "lower sparsity",
        huber([[2, 1], [2, 1]], centers=[[0, 0], [20, 0]], start=[10, 1], sparsity=0.4),
    ),
    "blur": (
        "blur",
        "lower blur",
        huber([[1]], local_lr=0.004, local_steps=10, blur=200, blur_gate="always"),
    ),
    "drift": ("drift", "lower local_steps", huber([[3], [1]], local_steps=8, **APART)),
    "sampling": (
        "sampling",
        "lower server_lr",
        huber([[1], [1]], cohort_size=1, replicates=100, **APART),
    ),
    "privacy noise": (
        "privacy_noise",
        "lower clip_norm",
        huber([[1]], clip_norm=4, noise_multiplier=0.03, replicates=100),
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_largest_cause_is_named_and_the_advice_helps(name, tmp_path):
    cause, advice, tables = RUNS[name]
    before = diagnosed(stored(tables, tmp_path / "before"))
    assert (before.cause, f": {advice}" in before.sentence) == (cause, True), before.sentence
    followed = copy.deepcopy(tables)
    old = getattr(parse_config(tables).protocol, before.advice.key)
    new = old * 2 if before.advice.direction == "raise" else type(old)(old / 2)
    followed["protocol"][before.advice.key] = new
    rounds = stored(followed | {"measure_every": 1}, tmp_path / "after").rounds
    late = rounds[rounds["round"] >= followed["protocol"]["rounds"] // 2]
    assert (late["grad_norm"] ** 2).mean() < 0.85 * before.total


def test_the_measured_split_agrees_with_the_exact_one(tmp_path):
    """While no client is over 1 from its centre, a Huber objective is the quadratic."""
    keys = {"centers": [[0, 0.1], [0.2, -0.1], [-0.1, 0]], "start": [0.6, -0.6], "rounds": 16}
    keys |= {"cohort_size": 2, "local_lr": 0.15, "noise_multiplier": 0.0006, "replicates": 1000}
    tables = huber([[1, 1], [1.5, 0.5], [0.5, 1.5]], gradient_noise=[0.2, 0.1], **keys)
    measured = diagnosed(stored(tables, tmp_path / "huber"))
    tables["objective"]["shape"] = "quadratic"
    exact = diagnosed(stored(tables | {"measure_every": 0, "replicates": 1}, tmp_path / "exact"))
    assert (measured.method, exact.method) == ("measured", "exact")
    assert measured.terms == pytest.approx(exact.terms, rel=0.15, abs=1e-12)


def test_a_bias_that_another_offsets_is_signed_and_said(tmp_path):
    """Clipping holds back the far client, and drift the near one, which pulls the other way."""
    keys = {"centers": [[0], [10.5]], "start": [10], "local_steps": 2, "clip_norm": 0.1}
    found = diagnosed(stored(huber([[3], [4]], rounds=2, **keys), tmp_path))
    assert found.bias_parts["drift"] < 0 < found.terms["bias"] < found.bias_parts["clip"]
    assert sum(found.bias_parts.values()) == pytest.approx(found.terms["bias"])
    assert "mostly from clipping, which client drift partly offsets" in found.sentence


def test_the_curvature_met_is_that_of_a_quadratic(tmp_path):
    keys = {"shape": "quadratic", "start": [5, 0, 0], "noise_multiplier": 1e-4, "rounds": 2}
    run = stored(huber([[2, 1, 4]], replicates=2000, **keys), tmp_path)
    met = curvature(run.rounds, predictions.proven_setting(run))
    assert met == pytest.approx((2, 7), rel=0.03)


def test_a_network_is_not_blamed_on_its_noise_by_its_size(tmp_path):
    keys = {"rounds": 12, "measure_every": 2, "noise_multiplier": 0.1, "clip_norm": 0.3}
    found = diagnosed(
        stored(digits(model={"kind": "mlp"}, batch_size=64, sampling="fixed", **keys), tmp_path)
    )
    assert (found.cause, "an estimated" in found.sentence) == ("optimisation", True)
    assert sum(found.terms.values()) == pytest.approx(found.total, rel=0.3)


def test_a_run_stored_without_the_causes_gets_a_rough_split():
    found = diagnosed(read_run(ROOT / "tests" / "format1" / "run"))
    assert (found.cause, found.bias_parts, "roughly" in found.sentence) == (
        "optimisation",
        {},
        True,
    )


def test_an_unmeasured_run_is_told_what_to_set(tmp_path):
    found = diagnosed(stored(huber([[1], [9]], measure_every=0, clip_norm=1, rounds=1), tmp_path))
    assert (found.cause, found.terms) == (None, {})
    assert "50% of the updates were clipped: set measure_every = 1" in found.sentence


def test_a_run_at_its_optimum_blames_nothing(tmp_path):
    found = diagnosed(stored(huber([[1], [1]], local_lr=0.9, rounds=40, **APART), tmp_path))
    assert (found.cause, "no cause is above rounding" in found.sentence) == (None, True)


def test_an_objective_without_a_minimum_gets_no_advice(tmp_path):
    found = diagnosed(stored(huber([[1], [-2]], rounds=2), tmp_path))
    assert (found.advice, "no lower bound" in found.sentence) == (None, True)


def test_unfinished_and_diverged_runs_say_so(tmp_path):
    with interrupted_after(6):
        fedbound.run(huber([[1]], local_lr=0.01), tmp_path / "cut")
    cut = read_run(tmp_path / "cut")
    assert diagnosed(cut).sentence.startswith("In rounds 4 to 6 of this unfinished run")
    huge = huber([[1]], shape="quadratic", dtype="float32", clip_norm=1e30, server_lr=1e12)
    with pytest.raises(fedbound.InputError, match="overflowed"):
        fedbound.run(huge, tmp_path / "diverged")
    assert diagnosed(read_run(tmp_path / "diverged")).advice[:2] == ("lower", "server_lr")
    wild = huber([[1]], shape="quadratic", dtype="float32", local_lr=1e9, local_steps=9)
    assert diagnosed(stored(wild, tmp_path / "wild")).advice[:2] == ("lower", "local_lr")


@pytest.mark.parametrize(("seed", "advised"), [({"seed": 0}, True), ({}, False)])
def test_a_rough_hint_is_not_given_where_following_it_would_spend_privacy(seed, advised, tmp_path):
    rows = {"x": np.eye(40), "y": np.arange(40) % 2, "client": np.arange(40)}
    keys = {"rounds": 2, "cohort_size": 20, "local_lr": 0.01, "clip_norm": 9, "noise_multiplier": 1}
    keys |= {"server_momentum": 0.5, "classes": [0, 1], "clients": 40, "test_fraction": 0}
    fedbound.train(rows, "logistic", out=tmp_path, scale="none", **keys, **seed)
    found = diagnosed(read_run(tmp_path))
    assert "0% of the updates were clipped" in found.sentence
    assert ("lower clip_norm" in found.sentence) == advised

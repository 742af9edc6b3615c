"""Faults seen in other DP-FL tools, each as a small input with its right answer."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedbound import Release
from fedbound.sim.algorithm import draws, mechanism
from fedbound.sim.algorithm.engines import train_batched
from fedbound.sim.compute import selection
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import Detail

from builders import first_round, in_memory, prepared, records, separable, tensor, watched

ENGINE_NAMES = ["batched", "loop"]


def with_updates(updates, **keys):
    """The real protocol, on clients whose training gives these updates."""
    run = prepared(separable([[0] * len(updates[0])] * len(updates), **keys))
    given_updates = torch.as_tensor(updates, dtype=run.problem.start.dtype)

    def engine(problem, method, clients, *more):
        trained = train_batched(problem, method, clients, *more)
        return trained._replace(update=given_updates[clients])

    run = replace(run, engine=engine)
    return run, watched(run, x=torch.zeros_like(run.start().x))


def on_rows(counts, labels, engine, **keys):
    """Softmax regression on rows that are all the single feature 1."""
    rows = {"x": np.ones((sum(counts), 1)), "y": np.repeat(labels, counts)}
    rows["client"] = np.repeat(range(len(counts)), counts)
    plain = {"local_steps": 1, "batch_size": None, "clip_norm": 100, "noise_multiplier": 0}
    tables = in_memory(cohort_size=len(counts), engine=engine, **plain | keys)
    tables["data"]["classes"] = [0, 1]
    run = prepared(tables, rows=rows)
    return run, watched(run)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_zero_update_stays_zero(dtype):
    run, round_ = with_updates([[0, 0]], sparsity=0.5, dtype=dtype)
    measured = next(simulate(run, lambda _: Detail.BASIC)).measured
    assert round_.next_x.tolist() == [[0, 0]]
    assert measured["alpha"].item() == measured["beta"].item() == 1


def test_tensors_are_clipped_together():
    _, round_ = with_updates([[3, 4]], tensor_sizes=[1, 1])
    assert round_.next_x.tolist() == [[0.6, 0.8]]


def test_updates_are_clipped_before_their_mean():
    assert with_updates([[10], [-1]])[1].next_x.item() == 0


def test_the_mask_comes_before_the_clip():
    _, round_ = with_updates([[3, 4]], sparsity=0.5, sparsity_score="magnitude")
    assert round_.next_x.tolist() == [[0, 1]]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("sparsity", [0, 0.5])
def test_a_non_finite_update_counts_as_zero(bad, sparsity):
    run, round_ = with_updates([[bad, 1e6], [1, 0]], sparsity=sparsity)
    assert round_.next_x.tolist() == [[0.5, 0]]
    assert next(simulate(run, lambda _: Detail.BASIC)).measured["discarded_count"].item() == 1


@pytest.mark.parametrize(
    ("dtype", "entry", "entries", "clip_norm"),
    [
        (torch.float32, 1e-30, 100, 1e-30),
        (torch.float32, 1e-30, 100, 1),
        (torch.float32, 1e30, 100, 1),
        (torch.float32, 3e38, 100, 1e-20),
        (torch.float32, 0.1, 10**7, 1),
        (torch.float64, 1e300, 100, 1),
        (torch.float64, 1e-300, 100, 1),
    ],
)
def test_clipping_is_accurate_at_any_size(dtype, entry, entries, clip_norm):
    clipped = mechanism.bound(
        torch.full((entries,), entry, dtype=dtype), Release(), SimpleNamespace(clip_norm=clip_norm)
    ).message
    assert (clipped == clipped[0]).all()
    expected = min(entry * math.sqrt(entries), clip_norm)
    assert clipped[0].item() * math.sqrt(entries) == pytest.approx(expected, rel=2e-7, abs=0)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
def test_clients_weigh_the_same_whatever_their_rows(engine):
    """From zero a client moves its label's logit up by 1/2. Two of the three have label 1."""
    run, round_ = on_rows([98, 1, 1], [0, 1, 1], engine, local_lr=1)
    expected = tensor([[-1, 1, -1, 1]]) / 6
    torch.testing.assert_close(round_.next_x, expected, rtol=1e-13, atol=0)
    torch.testing.assert_close(run.problem.evaluate(run.start().x).gradient, -expected)


@pytest.mark.parametrize("noise_at", ["clients", "server"])
@pytest.mark.parametrize("sampling", ["fixed", "poisson"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_noise_on_the_mean_is_gaussian_of_the_right_size(noise_at, sampling, dtype):
    tables = separable(
        [[0] * 100] * 200,
        **{"cohort_size": 100, "clip_norm": 0.1, "noise_multiplier": 1, "replicates": 400},
        **{"noise_at": noise_at, "sampling": sampling, "dtype": dtype, "sparsity": 0.9},
    )
    round_ = first_round(tables)
    noise = (round_.next_x - round_.x).flatten().numpy()
    assert noise.std() == pytest.approx(0.001, rel=0.015)  # four standard errors
    assert stats.kstest(noise, stats.norm(0, 0.001).cdf).pvalue > 1e-4
    assert abs(stats.kurtosis(noise)) < 0.1


@pytest.mark.parametrize("noise_at", ["clients", "server"])
def test_noise_is_independent_across_tensors_rounds_replicates_and_seeds(noise_at):
    size, noises = 4000, []
    for seed in 0, 1, 2**32:
        keys = {"noise_multiplier": 1, "replicates": 2, "seed": seed, "noise_at": noise_at}
        run = prepared(separable([[0] * 2 * size] * 2, tensor_sizes=[size, size], **keys))
        noises += [watched(run, t).noise.reshape(4, size) for t in range(2)]
    correlations = np.corrcoef(torch.cat(noises)) - np.eye(24)
    assert np.abs(correlations).max() < 4.5 / math.sqrt(size)


@pytest.mark.parametrize("noise_at", ["clients", "server"])
def test_an_empty_cohort_gets_the_noise_and_counts_as_a_round(noise_at):
    keys = {"cohort_size": 1, "sampling": "poisson", "noise_multiplier": 2, "noise_at": noise_at}
    round_ = first_round(separable([[1]] * 10, replicates=20_000, **keys))
    empty = ~round_.part.present.any(1)
    steps = (round_.next_x - round_.x)[empty]
    assert empty.double().mean() == pytest.approx(0.9**10, abs=0.014)
    assert (steps.mean(), steps.std()) == pytest.approx((0, 2), abs=0.1)

    alone = records(separable([[1]] * 10, rounds=30, **keys))
    assert len(alone) == 30
    assert any(r.measured["cohort_size"] == 0 and r.measured["step_norm"] > 0 for r in alone)


def test_the_divisor_is_the_public_cohort_size():
    round_ = first_round(separable([[1]] * 10, cohort_size=4, sampling="poisson", replicates=50))
    assert (round_.aggregate[:, 0] == -round_.part.present.sum(1) / 4).all()


@pytest.fixture(params=["by lot", "by size"])
def either_sampler(request, monkeypatch):
    if request.param == "by size":
        monkeypatch.setattr(draws, "_FEW_CLIENTS", 0)


def test_a_fixed_size_cohort_is_uniform_without_repeats(either_sampler):
    cohort = prepared(separable([[1]] * 5, cohort_size=3, replicates=5000)).draws.cohort(0)
    members, counts = np.unique(np.sort(cohort.clients), axis=0, return_counts=True)
    assert cohort.present.all()
    assert [len(set(row)) for row in members] == [3] * 10
    assert stats.chisquare(counts).pvalue > 1e-4


def test_poisson_clients_join_independently(either_sampler):
    tables = separable([[1]] * 4, cohort_size=1, sampling="poisson", replicates=40_000)
    cohort = prepared(tables).draws.cohort(0)
    counts = np.bincount((2**cohort.clients * cohort.present).sum(1), minlength=16)
    chances = [0.25 ** code.bit_count() * 0.75 ** (4 - code.bit_count()) for code in range(16)]
    assert stats.chisquare(counts, 40_000 * np.array(chances)).pvalue > 1e-4


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize("rows", [64, 1])
def test_every_client_takes_all_its_steps(engine, rows):
    _, round_ = on_rows([rows], [1], engine, local_lr=0.1, local_steps=10, batch_size=16)
    weight = 0.0
    for _ in range(10):  # the logits are ±2·weight
        weight += 0.1 / (1 + math.exp(4 * weight))
    assert round_.next_x[0].tolist() == pytest.approx([-weight, weight] * 2, rel=1e-13)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize(
    ("gate", "clip_norm", "pull"),
    [("outside", 1, [3, 4]), ("outside", 5, [0, 0]), ("always", 9, [3, 4])],
)
def test_the_pull(engine, gate, clip_norm, pull):
    """Each gradient step adds u = [3, 4]; the second is pulled back if the gate is on."""
    keys = {"local_steps": 2, "blur": 1, "blur_gate": gate, "clip_norm": clip_norm}
    round_ = first_round(separable([[3, 4]], start=[-100, -100], engine=engine, **keys))
    assert (tensor([6, 8]) - round_.updates.raw[0, 0]).tolist() == pull


@pytest.mark.parametrize(
    ("update", "sparsity", "kept"), [([-5, 1, 2], 0.7, [-5, 0, 0]), ([10, 9, 9], 0.3, [10, 9, 0])]
)
def test_the_magnitude_score(update, sparsity, kept):
    _, round_ = with_updates([update], sparsity=sparsity, sparsity_score="magnitude", clip_norm=99)
    assert round_.next_x.tolist() == [kept]


def test_the_utility_score_uses_the_gradient_after_training():
    """The larger entry has reached its optimum, so moving it further is worth nothing."""
    round_ = first_round(separable([[1, 0.5]], sparsity=0.5, clip_norm=9))
    assert round_.aggregate.tolist() == [[0, -0.5]]


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=30), min_size=1, max_size=3),
    st.integers(1, 99),
)
def test_the_mask_keeps_each_tensors_best(tensors, percent):
    expected = []
    for scores in tensors:
        keep = max(1, ((100 - percent) * len(scores) + 50) // 100)
        best = sorted(range(len(scores)), key=lambda j: -scores[j])[:keep]
        expected += [j in best for j in range(len(scores))]
    flat = tensor([score for scores in tensors for score in scores])
    assert selection.top_mask(flat, [len(t) for t in tensors], percent / 100).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", ["eps", "smallest_subnormal"])
def test_the_mask_ranks_each_update_alone_among_zeros_and_tiny_scores(dtype, unit):
    rng = np.random.default_rng(0)
    kept_above_zero = rng.random((6, 500)) < np.linspace(0, 1, 6)[:, None]
    scores = (rng.integers(1, 900, (6, 500)) * kept_above_zero).astype(dtype)
    scores *= getattr(np.finfo(dtype), unit)
    expected = (-scores).argsort(kind="stable").argsort() < 250
    mask = selection.top_mask(torch.from_numpy(scores).view(2, 3, 500), [500], 0.5)
    assert mask.flatten(0, 1).tolist() == expected.tolist()


def test_a_half_rounds_up_although_floats_would_round_it_down():
    assert selection.kept_entries(15, 0.9) == 2

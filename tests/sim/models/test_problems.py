"""The proven constants against brute force, and the data split."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from fedbound.sim.config.data import Data
from fedbound.sim.data.dealing import dirichlet_owners
from fedbound.sim.data.federation import load_federation
from fedbound.sim.problems.separable import Separable

from builders import digits, prepared, separable, tensor

SLACK = 1 + 1e-12


def objective(problem, x):
    if isinstance(problem, Separable):
        return (
            sum(problem.client_loss(x, i, None) for i in range(problem.clients)) / problem.clients
        )
    each = cross_entropy(
        problem.outputs(problem.split(x), problem.features), problem.labels, reduction="none"
    )
    return sum(own.mean() for own in each.split(problem.counts.tolist())) / problem.clients


def assert_constants_bound(problem, points, samples):
    """`points` is [R, d], and `samples` [K, width] are equally likely minibatches."""
    k = problem.constants()
    everyone = np.tile(np.arange(problem.clients), (len(points), 1))
    at_points = points.new_zeros((*everyone.shape, points.shape[1]))
    exact = problem.local(points, everyone, None).gradient(at_points, 0)
    local = problem.local(points, everyone, np.tile(samples, (*everyone.shape, 1, 1)))
    noisy = torch.stack([local.gradient(at_points, q) for q in range(len(samples))])
    moved = (points[1:] - points[:-1]).norm(dim=-1)
    change = exact[1:] - exact[:-1]
    # Between two close points, the gradients' own rounding is a large part of their difference.
    rounding = 4 * torch.finfo(exact.dtype).eps * exact.norm(dim=-1).max()
    seen = {
        "L": ((change.norm(dim=-1) - rounding) / moved[:, None]).max(),
        "L_f": ((change.mean(1).norm(dim=-1) - rounding) / moved).max(),
        "G": noisy.norm(dim=-1).max(),
        "sigma_l": (noisy - exact).square().sum(-1).mean(0).max().sqrt(),
        "sigma_g": (exact - exact.mean(1, keepdim=True)).norm(dim=-1).max(),
        "H": torch.autograd.functional.hessian(lambda x: objective(problem, x), points[0]).trace(),
    }
    for name, value in seen.items():
        assert getattr(k, name) is None or value <= getattr(k, name) * SLACK + 1e-12, name
    assert k.f_star is None or problem.evaluate(points).loss.min() >= k.f_star


@given(st.integers(0, 10**6), st.sampled_from(["huber", "cosine", "quadratic"]), st.booleans())
def test_separable_constants(seed, shape, shared):
    rng = np.random.default_rng(seed)
    clients, d = rng.integers(1, 5), rng.integers(1, 3)
    weights = np.broadcast_to(rng.uniform(-1, 2, (1 if shared else clients, d)), (clients, d))
    centers = rng.normal(size=(clients, d)) * rng.choice([0, 0.3, 5])
    tables = separable(
        weights.tolist(), centers=centers.tolist(), shape=shape, gradient_noise=[0.5] * d
    )
    points = tensor(np.concatenate([rng.normal(size=(500, d)) * scale for scale in (0.5, 3, 100)]))
    assert_constants_bound(prepared(tables).problem, points, tensor([[0.25], [0.75]]))


@pytest.mark.parametrize("shape", ["cosine", "quadratic"])
def test_the_floor_is_never_above_the_minimum(shape):
    for center in np.linspace(0.1, 30, 100):
        tables = separable([[1], [2], [0.3]], centers=[[center]] * 3, shape=shape)
        assert prepared(tables).problem.constants().f_star == 0


def test_the_floor_is_the_minimum_where_that_has_a_closed_form():
    apart = {"weights": [[1], [3]], "centers": [[0], [np.pi]]}
    floors = [
        prepared(separable(shape=s, **apart)).problem.constants().f_star
        for s in ("cosine", "quadratic")
    ]
    assert floors == pytest.approx([1, 3 * np.pi**2 / 16])


def test_constants_that_do_not_exist_are_none():
    k = prepared(separable([[1], [-2]], shape="quadratic")).problem.constants()
    assert (k.G, k.sigma_g, k.f_star) == (None, None, None)
    assert prepared(digits(model={"kind": "mlp"})).problem.constants().L is None


def test_softmax_constants():
    problem = prepared(digits(partition="dirichlet", batch_size=1)).problem
    rng = np.random.default_rng(0)
    points = tensor(np.concatenate([rng.normal(size=(6, 650)) * s for s in (0.001, 0.1, 3)]))
    assert_constants_bound(problem, points, tensor(rng.random((50, 1))))


@pytest.mark.parametrize(
    "tables",
    [
        digits(partition="dirichlet"),
        digits(model={"kind": "mlp"}),
        separable([[1, 2], [3, -1]], shape="cosine"),
    ],
)
def test_f_is_the_mean_of_the_clients_losses(tables):
    problem = prepared(tables).problem
    x = tensor(np.random.default_rng(0).normal(size=len(problem.start)) / 4).requires_grad_()
    loss, evaluated = objective(problem, x), problem.evaluate(x.detach()[None])
    torch.testing.assert_close(evaluated.loss[0], loss.detach(), rtol=1e-12, atol=0)
    torch.testing.assert_close(
        evaluated.gradient[0], torch.autograd.grad(loss, x)[0], rtol=1e-9, atol=1e-14
    )


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_every_row_is_used_once_with_its_label(partition):
    data = load_federation(Data(source="digits", clients=100, partition=partition), seed=3)
    pixels, labels = load_digits(return_X_y=True)
    rows = np.concatenate([data.features, data.test_features]) * 16
    ours = np.column_stack([rows, np.concatenate([data.labels, data.test_labels])])
    assert sorted(map(tuple, ours)) == sorted(map(tuple, np.column_stack([pixels, labels])))
    assert (len(data.test_labels), data.counts.sum(), len(data.counts)) == (359, 1438, 100)
    assert data.counts.min() >= 1


@pytest.mark.parametrize(("rows", "alpha"), [(128, 0.1), (1000, 0.1), (1000, 1e-6)])
def test_a_dirichlet_split_leaves_no_client_empty(rows, alpha):
    owners = dirichlet_owners(np.arange(rows) % 62, 128, alpha, np.random.default_rng(0))
    assert sorted(set(owners)) == list(range(128))


def test_a_smaller_alpha_gives_clients_fewer_classes():
    labels, rng = np.arange(2000) % 10, np.random.default_rng(0)
    pairs = [
        len(set(zip(labels, dirichlet_owners(labels, 20, a, rng), strict=True)))
        for a in (0.05, 100)
    ]
    assert pairs[0] < 80 < 190 < pairs[1]


def test_a_random_objective_has_the_size_and_spread_asked_for():
    tables = separable(cohort_size=1)
    tables["objective"] = {
        "shape": "quadratic",
        "clients": 4000,
        "dimension": 1,
        "heterogeneity": 3,
    }
    k = prepared(tables).problem.constants()
    assert np.sqrt(2 * k.f_star / k.L) == pytest.approx(3, rel=0.05)


def test_validation_rows_come_from_the_training_rows_and_leave_the_test_rows_alone():
    def rows(features):
        return {tuple(row) for row in features}

    spec = Data(source="digits", clients=300, partition="dirichlet", split_seed=7)
    whole = load_federation(spec, seed=1)
    parted = load_federation(spec.model_copy(update={"validation_fraction": 0.25}), seed=2)
    held, _ = parted.validation
    assert np.array_equal(parted.test_features, whole.test_features)
    assert (len(held), len(parted.labels)) == (360, 1078)
    assert rows(held) | rows(parted.features) == rows(whole.features)
    assert len(parted.counts) == 300
    assert parted.counts.min() >= 1

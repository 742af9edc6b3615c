"""The choice of a noise matrix, against published optima and dense linear algebra."""

from dataclasses import replace

import numpy as np
import pytest

from fedbound.sim.config.file import parse_config
from fedbound.sim.noise.optimiser import Limits, best_banded, best_blt
from fedbound.sim.noise.workload import Dynamics, prefix_sums

from builders import separable
from matrices import dense, prefix_error


@pytest.mark.parametrize(
    ("rounds", "limits", "bands", "buffers", "toeplitz", "blt"),
    [  # the errors that jax_privacy 2.0.0 reaches
        (64, (64, 1), 64, 2, 2.179, 2.180),
        (100, (10, 10), 10, 2, 9.318, 9.894),
        (200, (50, 4), 50, 3, 5.411, 5.633),
        (200, (20, 10), 20, 2, 9.982, 10.585),
        (512, (128, 4), 16, 2, 9.494, 6.229),
        (1000, (1000, 1), 1000, 4, 3.049, 3.050),
        (1000, (100, 10), 100, 3, 11.573, 12.194),
        pytest.param(2052, (342, 6), 342, 4, 8.804, 9.171, marks=pytest.mark.slow),
    ],
)
def test_the_optimiser_meets_published_errors(rounds, limits, bands, buffers, toeplitz, blt):
    for best, size, published in (best_banded, bands, toeplitz), (best_blt, buffers, blt):
        whole = dense(best(prefix_sums(rounds), size, Limits(*limits)))
        assert (np.diff(whole[:, 0]) <= 0).all()  # so the earliest pattern is the worst
        sensitivity = np.linalg.norm(whole[:, :: limits[0]][:, : limits[1]].sum(1))
        assert sensitivity * prefix_error(whole) == pytest.approx(published, rel=1e-3)


def matrix_for(**keys):
    return parse_config(separable([[1]] * 40, cohort_size=1, rounds=60, **keys)).protocol.matrix()


def final_variance(matrix, curvature, momentum, steps):
    """By a plain loop over the model's weights on each z."""
    model = velocity = 0
    for step, noise in zip(steps, np.linalg.inv(dense(matrix)), strict=True):
        velocity = momentum * velocity - curvature * model + noise
        model = model + step * velocity
    return model @ model


@pytest.mark.parametrize(("momentum", "last"), [(0, 1), (0.9, 1), (0, 0.01), (0.9, 0.01)])
def test_the_matrix_for_a_run_beats_the_usual_one_on_its_final_loss(momentum, last):
    steps = np.linspace(1, last, 60).tolist()
    own = matrix_for(
        min_separation=15, noise="banded", server_momentum=momentum, server_lr_schedule=steps
    )
    usual = replace(best_banded(prefix_sums(60), 15, Limits(15, 4)), unit_columns=True)
    curvatures = 0.3 * (1 - momentum) / np.arange(1, 31)
    losses = [
        sum(h * final_variance(matrix, h, momentum, steps) for h in curvatures)
        for matrix in (own, usual)
    ]
    assert losses[0] < 0.92 * losses[1]
    assert np.linalg.norm(dense(own), axis=0) == pytest.approx(1)


def test_the_workload_is_the_final_models_response_to_each_rounds_noise():
    rng = np.random.default_rng(0)
    server, local, clip = (row / row.max() for row in rng.uniform(0.2, 1, (3, 7)))
    factors = {"server_lr": tuple(server), "local_lr": tuple(local), "clip_norm": tuple(clip)}
    responses = Dynamics(momentum=0.7, **factors).final_loss().responses
    model = velocity = 0
    for t in range(7):  # the tenth curvature is 1
        velocity = 0.7 * velocity - local[t] * model + clip[t] * np.eye(7)[t]
        model = model + server[t] * velocity
    assert responses[9] == pytest.approx(model[::-1])


def test_a_matrix_is_chosen_once_and_whatever_the_noise_the_clip_and_the_steps():
    keys = {"noise": "blt", "min_separation": 10}
    others = {"noise_multiplier": 3, "clip_norm": 7, "local_lr": 0.1, "seed": 5}
    assert matrix_for(**keys) is matrix_for(**keys, **others)
    assert matrix_for(**keys) != matrix_for(**keys, server_momentum=0.9)


@pytest.mark.parametrize("keys", [{"noise": "blt"}, {"bands": 9}, {"bands": 1}, {"bands": 200}])
def test_the_inverse_is_the_dense_one(keys):
    matrix = matrix_for(min_separation=4, **keys)
    rows = [np.pad(matrix.inverse_row(t), (0, 59 - t)) for t in range(60)]
    assert rows @ dense(matrix) == pytest.approx(np.eye(60), abs=1e-12)

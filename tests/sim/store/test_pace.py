"""How often a run measures when its config does not say."""

import numpy as np
import pytest

import fedbound
from fedbound.sim.config.file import parse_config
from fedbound.sim.measure.pace import paced
from fedbound.sim.problems.build import build_problem
from fedbound.sim.store.folder import read_run

from builders import digits
from stored_runs import weights


def on_a_table(folder, users=4000, **keys):
    rng = np.random.default_rng(0)
    rows = {"x": rng.random((users, 200)), "y": np.arange(users) % 2, "client": np.arange(users)}
    np.savez(folder / "rows.npz", **rows)
    usual = {
        "seed": 0,
        "cohort_size": 40,
        "local_steps": 1,
        "batch_size": None,
        "noise_multiplier": 0,
    }
    return digits(**usual | keys) | {"data": {"source": str(folder / "rows.npz")}}


def every(tables):
    config = parse_config(tables)
    return paced(config, build_problem(config)).measure_every


def test_only_costly_measurement_of_a_users_data_is_thinned(tmp_path):
    assert 10 <= every(on_a_table(tmp_path, rounds=500)) <= 100
    assert every(on_a_table(tmp_path, rounds=12)) == 0
    assert every(on_a_table(tmp_path, users=50, rounds=30)) == 1
    assert every(on_a_table(tmp_path, rounds=500, measure_every=1)) == 1
    assert every(on_a_table(tmp_path, rounds=500, measure_path=True)) == 1
    assert every(digits(clients=1000, rounds=500)) == 1


@pytest.mark.parametrize(("began", "measured"), [({}, 0), ({"measure_every": 1}, 13)])
def test_an_extended_run_keeps_its_pace_and_the_model_does_not_depend_on_it(
    tmp_path, began, measured
):
    fedbound.run(on_a_table(tmp_path, rounds=12, **began), tmp_path / "a")
    folder = fedbound.run(on_a_table(tmp_path, rounds=13), tmp_path / "a", resume=True)
    assert read_run(folder).rounds["alpha_mean"].count() == measured
    other = fedbound.run(on_a_table(tmp_path, rounds=13, measure_every=5), tmp_path / "b")
    assert weights(folder) == weights(other)


def test_training_in_the_span_of_the_rows_is_cheap_and_so_is_measured_less_often(tmp_path):
    keys = {"users": 400, "rounds": 5000, "batch_size": 1, "local_steps": 10}
    narrow, wide = ({"kind": "mlp", "hidden": [width]} for width in (16, 64))
    paces = [every(on_a_table(tmp_path, model=model, **keys)) for model in (narrow, wide)]
    assert paces[1] >= 5 * paces[0]

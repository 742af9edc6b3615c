"""Every run has curves of its loss and gradient norm, and nothing else rests on them."""

import html
import tomllib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import log_softmax
from torch import nn

import fedbound
from fedbound.analysis.figures.run import illustrate
from fedbound.analysis.report.run import run_section
from fedbound.analysis.sweep.results import measures
from fedbound.checks.judging.stored import proven_setting, stored_evidence
from fedbound.sim.config.file import parse_config
from fedbound.sim.files.stored_parquet import write_parquet
from fedbound.sim.measure.curves import Curves, curve_rounds
from fedbound.sim.measure.pace import paced
from fedbound.sim.problems.build import build_problem
from fedbound.sim.store.folder import read_run

from builders import digits, separable
from stored_runs import assert_same_run, events, interrupted_after, summary, weights

PROTOCOL = {"cohort_size": 20, "local_lr": 0.5, "clip_norm": 1, "noise_multiplier": 0.5}
PROTOCOL |= {"local_steps": 5, "batch_size": 32}


def people(users=3200, rows=66_000):
    """A tenth of the users hold half of the rows, and follow the opposite rule to the others."""
    rng = np.random.default_rng(0)
    client = np.where(
        np.arange(rows) % 2, np.arange(rows) // 2 % users, np.arange(rows) // 2 % (users // 10)
    )
    x = rng.standard_normal((rows, 12))
    y = (x[:, 0] + 0.3 * rng.standard_normal(rows) > 0) ^ (client < users // 10)
    return {"x": x, "y": y.astype(int), "client": client}


def on_people(folder, rows, test_fraction=0.2, **keys):
    np.savez(folder / "rows.npz", **rows)
    tables = digits(**{"seed": 0, **PROTOCOL, **keys})
    return tables | {"data": {"source": str(folder / "rows.npz"), "test_fraction": test_fraction}}


def by_numpy(rows, weight, bias):
    """f and ‖∇f‖ of a logistic model, where every user weighs the same."""
    sizes = np.bincount(rows["client"])
    share, hot = 1 / (len(sizes) * sizes[rows["client"]]), np.eye(2)[rows["y"]]
    logs = log_softmax(rows["x"] @ weight.T + bias, axis=1)
    error = share[:, None] * (np.exp(logs) - hot)
    squares = np.square(error.T @ rows["x"]).sum() + np.square(error.sum(0)).sum()
    return -share @ (logs * hot).sum(1), np.sqrt(squares)


def points(folder, name="loss"):
    return sorted(set(pd.read_parquet(folder / "rounds.parquet").dropna(subset=name)["round"]))


def test_a_default_run_on_3200_users_has_curves_in_its_table_tensorboard_and_report(tmp_path):
    folder = fedbound.run(on_people(tmp_path, people(), rounds=30), tmp_path / "run")
    rounds = pd.read_parquet(folder / "rounds.parquet").set_index("round")
    assert rounds["alpha_mean"].isna().all()  # no round was measured in full
    run = read_run(folder)
    drawn = illustrate(run, proven_setting(run))[0].figure.axes
    for name, panel in zip(("loss", "grad_norm", "test_accuracy"), drawn, strict=True):
        curve = rounds[name].dropna()
        assert list(curve.index) == [*range(0, 30, 2), 29]
        tag = f"1_convergence/{name}"
        logged = {step: value.simple_value for step, value in events(folder) if value.tag == tag}
        assert logged == pytest.approx(curve.to_dict())
        assert sorted(panel.lines[0].get_ydata()) == sorted(curve)
    page = html.unescape(fedbound.report(folder).read_text())
    assert "measure_every = 0" not in page
    assert "fixed sample" not in page + summary(folder)["sampled_curves"]


@pytest.mark.parametrize(("keys", "error"), [({}, 1e-9), ({"curve_rows": 20_000}, 0.05)])
def test_a_point_is_f_and_its_gradient_at_the_start_of_its_round(keys, error):
    rows = people()
    keys = {
        "seed": 0,
        "dtype": "float64",
        "test_fraction": 0,
        "measure_every": 5,
        **PROTOCOL,
        **keys,
    }
    weight, bias = (
        p.numpy(force=True) for p in fedbound.train(rows, rounds=2, **keys).model.parameters()
    )
    longer = fedbound.train(rows, rounds=3, **keys)
    found = longer.rounds.loc[2, ["loss", "grad_norm"]]
    assert list(found) == pytest.approx(by_numpy(rows, weight, bias), rel=error)
    said = any("sample of 20,000 of the 66,000 training rows" in note for note in longer.notes)
    assert said == ("curve_rows" in keys)


def test_over_many_samples_the_loss_and_the_squared_norm_have_no_bias(tmp_path):
    """The plain squared norm of 64 rows' gradient would be 45% too large here."""
    rows = people(200, 4000)
    config = parse_config(on_people(tmp_path, rows, 0, measure_every=0, curve_rows=64))
    problem, x = build_problem(config), torch.zeros(1, 26, dtype=torch.float64)
    x[0, 1] = 0.5
    found = [
        Curves(config.model_copy(update={"seed": seed}), problem).measure(0, x, x)
        for seed in range(400)
    ]
    loss, norm = by_numpy(rows, x[0, :24].view(2, 12).numpy(), np.zeros(2))
    assert np.mean([float(own["loss"]) for own in found]) == pytest.approx(loss, rel=0.01)
    squares = [float(own["grad_norm"]) ** 2 for own in found]
    assert np.mean(squares) == pytest.approx(norm**2, rel=0.1)


@pytest.mark.parametrize("every", [0, 2, 20, 500])
def test_any_length_has_ten_points_and_a_longer_run_has_no_new_early_one(every):
    before = set()
    for rounds in range(1, 700):
        config = parse_config(separable(rounds=rounds, measure_every=every, curve_rows=1))
        added = curve_rounds(config)
        found = added | set(range(0, rounds, every) if every else ())
        assert len(found) >= min(10, rounds)
        assert len(added) < 20
        assert found - {rounds - 1} <= before
        before = found


def test_only_a_stated_zero_turns_the_curves_off_and_they_change_nothing(tmp_path):
    runs = {
        every: fedbound.run(digits(rounds=24, measure_every=every), tmp_path / str(every))
        for every in (0, 1, 7)
    }
    assert points(runs[0]) == []
    assert points(runs[7]) == sorted({*range(0, 24, 2), 7, 21, 23})
    assert points(runs[7], "alpha_mean") == [0, 7, 14, 21]
    assert weights(runs[0]) == weights(runs[7])
    names = ["loss", "grad_norm", "test_accuracy"]
    some, every = (read_run(runs[k]).rounds.loc[points(runs[7]), names] for k in (7, 1))
    pd.testing.assert_frame_equal(some, every)


@pytest.mark.parametrize(
    "keys", [{"replicates": 3}, {"server_momentum": 0.9, "error_feedback": True}]
)
def test_a_module_with_random_layers_has_sampled_curves_and_the_same_model(keys):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(12, 8), nn.RReLU(), nn.Linear(8, 2))
    keys = (
        PROTOCOL
        | keys
        | {"seed": 0, "rounds": 4, "cohort_size": 2, "local_steps": 1, "batch_size": 4}
    )
    on = fedbound.train(people(), module, curve_rows=500, **keys)
    off = fedbound.train(people(), module, measure_every=0, **keys)
    assert on.rounds[["loss", "grad_norm"]].notna().all(axis=None)
    assert on.rounds["alpha_mean"].isna().all()  # its clients train one at a time, which is dear
    assert torch.equal(on.models[-1][0].weight, off.models[-1][0].weight)


def test_a_dear_model_takes_a_sample_that_costs_a_part_of_a_round(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"x": rng.random((2000, 28, 28), np.float32), "y": np.arange(2000) % 2}
    rows["client"] = np.arange(2000) % 200
    keys = {"model": {"kind": "cnn"}, "cohort_size": 16, "local_steps": 5, "batch_size": 16}
    config = parse_config(on_people(tmp_path, rows, rounds=10, **keys))
    trained = 16 * 5 * 16
    assert trained / 10 < paced(config, build_problem(config)).curve_rows < trained / 3


@pytest.mark.parametrize("keys", [{}, {"curve_rows": 300}, {"curve_rows": 300, "measure_every": 9}])
def test_a_stopped_extended_or_repeated_run_equals_an_unbroken_one(tmp_path, keys):
    def tables(rounds):
        return on_people(tmp_path, people(3200, 12_000), rounds=rounds, cohort_size=4, **keys)

    unbroken, folder = fedbound.run(tables(40), tmp_path / "unbroken"), tmp_path / "run"
    assert len(points(unbroken)) >= 10
    fedbound.run(tables(13), folder)
    with interrupted_after(22):
        fedbound.run(tables(40), folder, resume=True)
    fedbound.run(folder / "config.toml", folder, resume=True)
    assert_same_run(folder, unbroken)
    assert_same_run(fedbound.run(folder / "config.toml", tmp_path / "again"), unbroken)


def test_a_run_that_began_without_curves_goes_on_without(tmp_path):
    rows = people(3200, 12_000)
    folder = fedbound.run(on_people(tmp_path, rows, rounds=3, measure_every=0), tmp_path / "run")
    fedbound.run(on_people(tmp_path, rows, rounds=5), folder, resume=True)
    assert points(folder) == []
    assert "curve_rows" not in tomllib.loads((folder / "config.toml").read_text())


@pytest.mark.parametrize(
    "tables",
    [
        digits(rounds=12, measure_every=0),
        digits(rounds=12, measure_every=4, model={"kind": "mlp", "hidden": [4]}),
        separable(
            [[1], [2]], shape="quadratic", rounds=12, measure_every=4, local_lr=0.1, clip_norm=99
        ),
    ],
)
def test_no_verdict_or_prediction_reads_a_point_of_the_curves(tmp_path, tables):
    """Absurd values in those points leave all as in a run that has none."""
    plain = fedbound.run(tables | {"curve_rows": 0}, tmp_path / "plain")
    spoilt = fedbound.run(tables | {"curve_rows": 100}, tmp_path / "spoilt")
    assert len(points(spoilt)) == 12
    assert events(plain) != events(spoilt)
    predicted = [
        [e for e in events(f) if e[1].tag.startswith("predictions")] for f in (plain, spoilt)
    ]
    assert predicted[0] == predicted[1]
    for path in (spoilt / "rounds.parquet").iterdir():
        part = pq.read_table(path).to_pydict()
        for name in "loss", "grad_norm":
            part[name] = np.where(np.isnan(part["next_loss"]), 1e6, part[name])
        write_parquet(path, pa.table(part), 1)

    def said(folder):
        section, run = run_section(folder, None), read_run(folder)
        parts = [(p.caption, p.finding, str(p.table), str(p.data)) for p in section.illustrations]
        largest = np.nanmax(stored_evidence(run).values.get("loss", 0))
        return section.verdicts, parts[1:], measures(run).to_csv(), largest

    assert said(spoilt) == said(plain)


def test_the_report_says_that_curves_are_sampled_and_marks_the_exact_points(tmp_path):
    folder = fedbound.run(digits(rounds=12, measure_every=5, curve_rows=100), tmp_path)
    run = read_run(folder)
    training = illustrate(run, proven_setting(run))[0]
    assert "fixed sample of 100 of the" in training.caption
    assert list(training.figure.axes[0].lines[1].get_xdata()) == [1, 6, 11]

"""Sweeps: the grid, the table, reruns, failures and tuning."""

import json

import numpy as np
import pandas as pd
import pytest
import tomli_w

import fedbound
from fedbound.analysis.sweep import tuning
from fedbound.analysis.sweep.grid import parse_grid
from fedbound.sim.config.file import read_tables
from fedbound.sim.store.folder import read_run

from builders import ROOT, assert_refused, command, digits, separable

pytestmark = pytest.mark.usefixtures("in_process_sweeps")


def small(sweep, **keys):
    keys = {"shape": "quadratic", "local_lr": 0.25, "rounds": 4, "replicates": 2} | keys
    return separable([[1], [2], [1]], centers=[[0], [1], [3]], **keys) | {"sweep": sweep}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/**/*") if path.suffix}


def test_each_row_is_what_a_run_of_that_point_gives(tmp_path):
    grid = {"protocol.clip_norm": [0.1, 1], "protocol.noise_multiplier": [0, 2]}
    rows = fedbound.sweep(small(grid), tmp_path / "sweep")
    pd.testing.assert_frame_equal(rows, pd.read_parquet(tmp_path / "sweep" / "results.parquet"))
    assert rows[[*grid, "replicate"]].to_numpy().tolist() == [
        [clip, sigma, r] for clip in (0.1, 1) for sigma in (0, 2) for r in (0, 1)
    ]
    alone = fedbound.run(small(None, clip_norm=0.1, noise_multiplier=2), tmp_path / "run")
    own = read_run(alone).rounds.query("replicate == 1")
    row = rows.iloc[3]
    squares = own["grad_norm"].to_numpy() ** 2
    assert row["observed_mean"] == pytest.approx(squares.mean(), rel=1e-12)
    assert row["observed_floor"] == pytest.approx(squares[2:].mean(), rel=1e-12)
    assert (row["final_loss"], row["epsilon"]) == (own["next_loss"].iloc[-1], own["epsilon"].max())
    assert row["eq28_floor"] == pytest.approx(1 / 16 + 1 / 12 + 4 * 0.01 / (0.25 * 9))
    assert rows["epsilon"].iloc[0] == np.inf
    assert fedbound.check(tmp_path / "sweep" / row["folder"]).ok


@pytest.mark.parametrize(
    "typed",
    [
        {"protocol": {"clip_norm": [0.1, 1]}},
        {" Protocol.Clip_Norm": (0.1, 1)},
        {"clip_norm": np.array([0.1, 1])},
    ],
)
def test_a_key_can_be_spelt_in_any_usual_way(typed):
    assert parse_grid(small(typed)).shared == {"protocol.clip_norm": [0.1, 1]}


@pytest.mark.parametrize(
    "typed",
    [
        {"protocol.local_lr_schedule.final": [0.1, 0.5]},
        {"protocol": {"local_lr_schedule": {"final": [0.1, 0.5]}}},
        {"Local_LR_Schedule": {"Final": [0.1, 0.5]}},
    ],
)
def test_a_key_of_an_inner_table_is_swept_and_its_other_keys_stay(typed, tmp_path):
    grid = parse_grid(small(typed, local_lr_schedule="cosine"))
    assert grid.shared == {"protocol.local_lr_schedule.final": [0.1, 0.5]}
    point = grid.point("", {"protocol.local_lr_schedule.final": 0.5}, tmp_path)
    schedule = point.config.protocol.local_lr_schedule
    assert (schedule.shape, schedule.final) == ("cosine", 0.5)


def test_a_swept_key_need_not_be_set_and_either_kind_of_noise_replaces_the_other(tmp_path):
    tables = small({"clip_norm": [1], "target_epsilon": [3]})
    del tables["protocol"]["clip_norm"]
    rows = fedbound.sweep(tables, tmp_path)
    assert rows["epsilon"].between(2.99, 3).all()


def test_a_variant_can_set_the_noise_in_the_other_way(tmp_path):
    variants = {"private": {}, "plain": {"noise_multiplier": 0}}
    rows = fedbound.sweep(small({"target_epsilon": [2, 3], "variant": variants}), tmp_path)
    assert rows["epsilon"].round().tolist() == [2, 2, 3, 3, np.inf, np.inf]


def test_a_project_can_move(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    np.savez(old / "rows.npz", x=np.eye(40), y=np.arange(40) % 2)
    tables = digits(rounds=2, cohort_size=2) | {"data": {"source": "rows.npz", "clients": 4}}
    (old / "c.toml").write_text(tomli_w.dumps(tables | {"sweep": {"seed": [1, 2]}}))
    first = fedbound.sweep(old / "c.toml", old / "out")
    old.rename(new)
    before = stamps(new / "out")
    pd.testing.assert_frame_equal(fedbound.sweep(new / "c.toml", new / "out"), first)
    assert stamps(new / "out") == before


def test_finished_points_are_not_rerun_when_the_grid_grows(tmp_path):
    first = fedbound.sweep(small({"clip_norm": [0.1, 1]}), tmp_path)
    before = stamps(tmp_path)
    grown = fedbound.sweep(small({"local_steps": [1, 2], "clip_norm": [0.1, 1]}), tmp_path)
    assert len(before) > 10
    assert before.items() <= stamps(tmp_path).items()
    assert len(list(tmp_path.glob("*/summary.json"))) == 4
    pd.testing.assert_frame_equal(grown[first.columns].iloc[:4], first)


def test_a_folder_is_not_taken_over_by_another_config(tmp_path):
    first = fedbound.sweep(small({"clip_norm": [1]}), tmp_path)
    with pytest.raises(fedbound.InputError, match=r"protocol\.local_lr is 0\.25, not 0\.5"):
        fedbound.sweep(small({"clip_norm": [1]}, local_lr=0.5), tmp_path)
    pd.testing.assert_frame_equal(first, pd.read_parquet(tmp_path / "results.parquet"))
    with pytest.raises(fedbound.InputError, match="never overwritten"):
        fedbound.sweep(small({"clip_norm": [1]}), tmp_path / first["folder"][0])


def test_failed_points_are_reported_and_the_rest_go_on(tmp_path):
    variants = {
        "crowded": {"cohort_size": [9, 2]},
        "wild": {"clip_norm": 1e30, "server_lr": 1e30, "dtype": "float32"},
        "typo": {"sampling": "fixd", "cohort_size": "two"},
    }
    (tmp_path / "c.toml").write_text(tomli_w.dumps(small({"variant": variants})))
    result = command("sweep", tmp_path / "c.toml", "--out", tmp_path / "out")
    rows = pd.read_parquet(tmp_path / "out" / "results.parquet").drop_duplicates("point")
    assert result.exit_code == 1
    assert rows["final_loss"].notna().tolist() == [False, True, False, False]
    for error, cause in zip(rows["error"], ["only 3", "", "overflowed", "'two'"], strict=True):
        assert cause in error
        assert error in result.stderr.replace("\n", "")
    assert rows["protocol.cohort_size"].tolist()[:3] == [9, 2, 3]
    assert "3 of the 4 points failed" in fedbound.report(tmp_path / "out").read_text("utf-8")


@pytest.mark.parametrize(
    ("sweep", "phrase"),
    [
        (None, "nothing to sweep"),
        ({"protocol.clipnorm": [1]}, "Did you mean protocol.clip_norm?"),
        ({"clipnorm": [1]}, "Did you mean protocol.clip_norm?"),
        ({"clip_norm": []}, "no value"),
        ({"clip_norm": [1, 1.0]}, "twice"),
        ({"clip_norm": [1], "protocol.clip_norm": [2]}, "twice"),
        ({"clip_norm": [-1, -2]}, "protocol.clip_norm is -1"),
        ({"seed": list(range(1000)), "rounds": list(range(1, 1000))}, "999,000 runs"),
        ({"variant": [1]}, "[sweep.variant.NAME]"),
        ({"seed": [1], "tune": {"keys": ["seed"]}}, "cannot choose seed"),
        ({"seed": [1], "tune": {"keys": ["blur"]}}, "cannot choose protocol.blur"),
        ({"blur": [0, 1], "tune": {"keys": ["blur"], "trials": 3}}, "only 2 settings"),
        ({"blur": [0, 1], "tune": {"keys": ["blur"], "trails": 2}}, "trails"),
        (
            {"variant": {"a": {}, "b": {"blur": [1, 2]}}, "tune": {"keys": ["blur"]}},
            "a has nothing to tune",
        ),
        ({"device": ["cuda:63"]}, "no such GPU"),
    ],
)
def test_a_bad_sweep_is_refused_and_leaves_nothing(sweep, phrase, tmp_path):
    tables = {key: value for key, value in small(sweep).items() if value is not None}
    (tmp_path / "c.toml").write_text(tomli_w.dumps(tables))
    result = command("sweep", tmp_path / "c.toml", "--out", tmp_path / "out")
    assert (result.exit_code, phrase in result.stderr.splitlines()[-1]) == (2, True)
    assert not (tmp_path / "out").exists()


def test_workers_and_a_scheduler_exclude_each_other(tmp_path):
    config = ROOT / "examples" / "sweeps" / "floor.toml"
    result = command("sweep", config, "--out", tmp_path, "--workers", 2, "--scheduler", "x")
    assert_refused(result, "not both")


def test_a_newer_sweep_is_refused_by_name(tmp_path):
    fedbound.sweep(small({"seed": [1]}), tmp_path)
    path = tmp_path / "sweep.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    assert_refused(command("report", tmp_path), "sweep.json", "format 2")


def test_an_edited_table_is_refused_and_the_sweep_rewrites_it(tmp_path):
    rows = fedbound.sweep(small({"seed": [1]}), tmp_path)
    for edited, cause in (rows.drop(columns="epsilon"), "epsilon"), (rows[:0], "the variants"):
        edited.to_parquet(tmp_path / "results.parquet")
        assert_refused(command("report", tmp_path), f"results.parquet lacks {cause}")
    pd.testing.assert_frame_equal(fedbound.sweep(small({"seed": [1]}), tmp_path), rows)


def test_tuning_picks_by_validation_rows_that_no_seed_tests_on(tmp_path):
    grid = {"seed": [1, 2], "local_lr": [1e-4, 0.5, 0.05], "tune": {"keys": ["local_lr"]}}
    tables = digits(rounds=6, noise_multiplier=0, measure_every=0, clip_norm=1) | {"sweep": grid}
    tables["model"] = {"kind": "mlp", "hidden": [8]}
    with pytest.raises(fedbound.InputError, match="validation_fraction"):
        fedbound.sweep(tables, tmp_path)
    tables["data"]["validation_fraction"] = 0.2
    rows = fedbound.sweep(tables, tmp_path)
    trials = pd.read_parquet(tmp_path / "tuning.parquet")
    assert "test_accuracy" not in trials
    assert (trials["seed"].tolist(), rows["seed"].tolist()) == ([0, 0, 0], [1, 2])
    best = trials.loc[trials["validation_accuracy"].idxmax(), "protocol.local_lr"]
    assert rows["protocol.local_lr"].tolist() == [best, best]
    assert best != 1e-4
    folders = [*rows["folder"], *trials["folder"]]
    assert {read_run(tmp_path / name).config.data.split_seed for name in folders} == {0}


@pytest.mark.parametrize(("seeds", "tuned_on"), [({}, 1), ({"seed": [0, 1, 3]}, 2)])
def test_trials_have_a_seed_of_their_own_and_their_failures_are_told(seeds, tuned_on, tmp_path):
    grid = seeds | {"cohort_size": [9, 2, 3], "tune": {"keys": ["cohort_size"]}}
    rows = fedbound.sweep(small(grid), tmp_path)
    assert set(pd.read_parquet(tmp_path / "tuning.parquet")["seed"]) == {tuned_on}
    assert set(rows["seed"]) == set(seeds.get("seed", [0]))
    assert "1 of the 3 tuning trials failed" in fedbound.report(tmp_path).read_text("utf-8")


@pytest.mark.parametrize("name", ["fashion_mnist", "femnist"])
def test_every_method_of_the_experiment_has_the_same_budget(name):
    path = ROOT / "examples" / "sweeps" / f"{name}.toml"
    grid = parse_grid(read_tables(path))
    tried = {variant: pd.DataFrame(tuning.candidates(grid, variant)) for variant in grid.variants}
    baseline = tried.pop("DP-FedAvg")
    assert len(baseline.drop_duplicates()) == 12
    assert baseline["protocol.clip_norm"].nunique() == 4
    for variant, own in tried.items():
        pd.testing.assert_frame_equal(own[baseline.columns], baseline)
        for key, values in grid.variants[variant].items():
            assert sorted(own[key].unique()) == values
            assert np.ptp(own[key].value_counts()) <= 2
        values = own.iloc[0].to_dict() | {"protocol.target_epsilon": 2}
        assert grid.point(variant, values, path.parent).error == ""


def test_candidates_are_distinct_when_the_shared_settings_run_out():
    grid = {"clip_norm": [1, 2], "variant": {"a": {"blur": [0, 1, 2]}}}
    grid["tune"] = {"keys": ["clip_norm", "blur"]}
    found = tuning.candidates(parse_grid(small(grid)), "a")
    assert sorted(tuple(one.values()) for one in found) == [
        (s, b) for s in (1, 2) for b in range(3)
    ]


@pytest.mark.parametrize("kind", ["logistic", "linear"])
def test_tuning_goes_by_loss_on_rare_labels_and_on_numbers(kind, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2))
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, 0] + 3 * rng.normal(size=600) > 5)
    tables = digits(rounds=4, noise_multiplier=0, measure_every=0, clip_norm=1)
    tables["data"] |= {"source": str(tmp_path / "rows.npz"), "validation_fraction": 0.3}
    tables["sweep"] = {"local_lr": [0.1, 1e-4, 1e-3], "tune": {"keys": ["local_lr"]}}
    rows = fedbound.sweep(tables | {"model": {"kind": kind}}, tmp_path / "out", workers=1)
    trials = pd.read_parquet(tmp_path / "out" / "tuning.parquet")
    assert trials["validation_accuracy"].nunique() == (kind == "logistic")
    assert trials["protocol.local_lr"][0] != rows["protocol.local_lr"].item() == 0.1
    assert not trials.columns.str.startswith("test_").any()

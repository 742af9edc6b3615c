"""What a sweep's table is taken to show: exponents, floors and comparisons."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.plugins.hparams.metadata import (
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)

import fedbound
from fedbound.analysis.sweep.folder import SweepFolder
from fedbound.analysis.sweep.grid import Grid
from fedbound.analysis.sweep.outcome_figures import illustrate_outcomes
from fedbound.analysis.sweep.outcomes import outcomes
from fedbound.analysis.sweep.report import describe_sweep
from fedbound.analysis.sweep.results import MEASURES
from fedbound.analysis.sweep.scaling import Series, series
from fedbound.analysis.sweep.scaling_figures import illustrate_scaling
from fedbound.sim.config.file import read_tables

from builders import ROOT

pytestmark = pytest.mark.usefixtures("in_process_sweeps")
X = np.array([1.0, 2, 4, 8])


def example(name, variants, **protocol):
    tables = read_tables(ROOT / "examples" / "sweeps" / f"{name}.toml")
    tables["protocol"] |= protocol
    return tables | {"sweep": {"variant": variants}}


def parts(folder):
    return {part.title: part for part in describe_sweep(folder).illustrations}


@pytest.mark.slow
def test_the_noise_floor_goes_as_sigma_squared_over_p_squared(tmp_path):
    variants = {"σ": {"noise_multiplier": [0.25, 0.5, 1]}, "P": {"cohort_size": [16, 32, 64]}}
    fedbound.sweep(example("scaling", variants, rounds=100), tmp_path)
    fits = parts(tmp_path)["Scaling laws"].data.query("of == 'floor'").set_index("axis")
    for column in "observed", "exact", "repaired":
        assert fits[column].to_dict() == pytest.approx({"σ": 2, "P": -2}, abs=0.1)
    assert (fits["margin"] < 0.05).all()
    assert fits["power_law"].all()
    settings = []
    for events in tmp_path.glob("*/events.out.tfevents.*"):
        for event in EventFileLoader(str(events)).Load():
            for value in event.summary.value:
                if value.tag == SESSION_START_INFO_TAG:
                    content = value.metadata.plugin_data.content
                    settings.append(parse_session_start_info_plugin_data(content).hparams)
    assert len({tuple(sorted(own)) for own in settings}) == 1
    assert sorted(own["cohort_size"].number_value for own in settings) == [16, 32, 32, 32, 64]


def test_clipping_leaves_a_floor_that_is_the_bias(tmp_path):
    fedbound.sweep(example("floor", {"c": {"clip_norm": [0.2, 0.4, 9]}}, rounds=200), tmp_path)
    found = parts(tmp_path)
    floor = found["The floor along each axis"]
    assert floor.data["bias"][0] == pytest.approx(floor.data["observed"][0], rel=0.1)
    assert floor.data["observed"][0] > 1e3 * floor.data["observed"][2]
    assert "At clip_norm = 0.2, clipping leaves" in floor.finding
    assert found["Scaling laws"].finding == ""  # it is no power law
    assert found["Scaling laws"].table["power law"].iloc[-1] == "no"


def test_two_values_cannot_tell_a_power_law(tmp_path):
    fedbound.sweep(example("scaling", {"σ": {"noise_multiplier": [0.5, 1]}}, rounds=20), tmp_path)
    assert set(parts(tmp_path)["Scaling laws"].table["power law"]) == {"cannot tell"}


def test_an_exponents_interval_covers_it_at_its_stated_rate_with_correlated_points():
    rng, covered = np.random.default_rng(0), []
    for _ in range(2000):
        draws = rng.gamma(8, size=16) * rng.gamma(30, size=(4, 1, 16))
        value, margin = Series("", "k", X, {"y": X[:, None, None] ** -1.5 * draws}).exponent("y")
        covered.append(abs(value + 1.5) < margin)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


def stored(shared, rows, variants=None):
    usual = {"variant": "", "seed": 0, "replicate": 0, "epsilon": 1.0, "delta": 1e-5}
    usual |= {"adjacency": "add-remove", "largest_part": "sampling"}
    usual |= dict.fromkeys(MEASURES.keys() - usual.keys(), np.nan)
    grid = Grid(base={}, shared=shared, variants=variants or {"": {}})
    return SweepFolder(Path(), grid, pd.DataFrame([usual | row for row in rows]), None)


def floors(values, **more):
    return [{"x.a": a, "observed_mean": y, "observed_floor": y, **more} for a, y in values.items()]


def test_an_axis_of_a_full_grid_is_pooled_over_the_settings_that_ran_whole():
    rows = [row for b in (3, 1, 2) for row in floors({a: a**2 / b for a in X[::-1]}, **{"x.b": b})]
    rows[0]["observed_mean"] = np.nan  # a failed point
    found = series(stored({"x.a": list(X), "x.b": [3, 1, 2]}, rows), ["observed_mean"])
    assert [one.exponent("observed_mean").value for one in found] == pytest.approx([2, -1])


@pytest.mark.parametrize("failed", [0, 1])
def test_the_replicates_of_a_seed_are_one_draw(failed):
    """However many agree within each seed, the interval is that of the seeds' own slopes."""
    slopes = [1.0, 1.02, 0.99, 1.01]
    rows = [
        row
        for seed, slope in enumerate(slopes)
        for r in range(20)
        for row in floors({a: a**slope for a in X}, seed=seed, replicate=r)
        if not (failed and (seed, row["x.a"]) == (0, 2))
    ]
    (found,) = series(stored({"x.a": list(X), "seed": [0, 1, 2, 3]}, rows), ["observed_mean"])
    expected = stats.ttest_1samp(slopes[failed:], 0).confidence_interval()
    assert found.exponent("observed_mean").margin == pytest.approx(np.ptp(expected) / 2, rel=0.02)


def test_a_law_takes_three_values_and_runs_that_have_settled():
    def finding(values, **more):
        sweep = stored({"x.a": list(values)}, floors({a: a**2 for a in values}, **more))
        return illustrate_scaling(sweep)[0].finding

    assert "exponents 2 in a" in finding(X)
    assert finding(X[:2]) == finding(X, largest_part="optimisation") == ""


@pytest.mark.parametrize("key", ["data.split_seed", "block_megabytes"])
def test_a_key_that_is_no_magnitude_has_no_exponent(key):
    rows = [{key: value, "observed_mean": 1.0} for value in X]
    assert illustrate_scaling(stored({key: list(X)}, rows)) == []


@pytest.mark.parametrize("own", [{}, {"x.a": [1, 2]}])
def test_variants_are_compared_seed_by_seed(own):
    accuracy = {"plain": [0.5, 0.7, 0.9], "new": [0.52, 0.71, 0.93]}
    rows = [
        {"variant": name, "seed": seed, "replicate": r, "x.a": a, "test_accuracy": value + r / 50}
        for name, values in accuracy.items()
        for a in (own.get("x.a", [0]) if name == "new" else [0])
        for seed, value in enumerate(values)
        for r in (0, 1)
    ]
    found = outcomes(stored({"seed": [0, 1, 2]}, rows, {"plain": {}, "new": own})).iloc[-1]
    paired = stats.ttest_rel(accuracy["new"], accuracy["plain"]).confidence_interval()
    alone = stats.ttest_1samp(accuracy["new"], 0).confidence_interval()
    assert found["gain"] + np.array([-1, 1]) * found["gain_margin"] == pytest.approx(paired)
    assert (found["draws"], found["margin"]) == pytest.approx((3, np.ptp(alone) / 2))


def test_unlike_guarantees_and_lost_seeds_are_shown_and_a_survivor_is_not_the_best():
    losses = {1: [3, 3], 2: [2, 2], 3: [1, np.nan]}
    rows = [
        {"x.a": a, "seed": seed, "final_loss": loss, "delta": 10.0**-a}
        for a, own in losses.items()
        for seed, loss in enumerate(own)
    ]
    (found,) = illustrate_outcomes(stored({"x.a": [1, 2, 3], "seed": [0, 1]}, rows))
    assert found.table["δ"].tolist() == ["0.1", "0.01", "0.001"]
    assert (found.table["seeds"].tolist(), "adjacency" in found.table) == ([2, 2, 1], False)
    assert found.finding == "The best final loss is 2, with a = 2."

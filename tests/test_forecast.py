"""Forecasts, against a closed form, dp-accounting, and the full runs that they stand for."""

import json
import math
import tomllib

import numpy as np
import pandas as pd
import pytest
import tomli_w
from dp_accounting import get_sigma_gaussian

import fedbound
from fedbound.sim.config.file import parse_config
from fedbound.sim.problems.binding import prepare
from fedbound.sim.problems.pilot import Pilot
from fedbound.sim.problems.population import with_copies_as_one

from builders import command
from stored_runs import summary

FEATURES, ROWS = 4, 8
PROTOCOL = {"rounds": 10, "local_lr": 0.25, "clip_norm": 4}


def population(users, seed=0):
    """Standard normal features. The label is linear in them, with an error of ±0.2."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(users * ROWS, FEATURES))
    label = x @ np.full(FEATURES, 0.25) + rng.choice([-0.2, 0.2], len(x))
    return pd.DataFrame(x).add_prefix("x").assign(label=label, user=np.arange(len(x)) // ROWS)


def config(folder, table, data=(), kind="linear", **protocol):
    table.to_parquet(source := folder / f"{len(table)}.parquet")
    tables = {"data": {"source": str(source), **dict(data)}, "model": {"kind": kind}}
    return tables | {"measure_every": 0, "protocol": PROTOCOL | protocol}


def test_least_squares_ends_at_the_floor_that_the_full_populations_noise_sets(tmp_path):
    """Each round halves every weight's error, and adds noise of deviation σS/N."""
    users, epsilons = 300, [0.5, 30]
    tables = config(tmp_path, population(100), {"scale": "none"}, cohort_size=users)
    found = fedbound.forecast(tables, clients=users, epsilon=epsilons, recommend=False)
    assert (found.clients, found.pilot_clients) == (users, 100)
    for at, epsilon in zip(found.forecasts, epsilons, strict=True):
        sigma = math.sqrt(10) * get_sigma_gaussian(epsilon, 1e-5)
        floor = 0.2**2 + (FEATURES + 1) * (sigma * 4 / users) ** 2 / (1 - 0.5**2)
        error = math.sqrt(2 / (FEATURES + 1) / 120) * (floor - 0.2**2)  # of the mean of 120 runs
        assert (at.epsilon, at.recommended) == (epsilon, None)
        assert at.noise_multiplier == pytest.approx(sigma, rel=2e-3)
        assert at.test_loss == pytest.approx(floor, abs=3 * error + 0.02 * 0.2**2)
        assert at.low < floor < at.high
    assert found.baseline["test_loss"] == pytest.approx(0.25 + 0.2**2, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("hold_out", ["rows", "users"])
def test_a_tenth_of_a_raw_table_forecasts_the_full_run(tmp_path, hold_out):
    table = population(4000)
    table = table.assign(x0=table["x0"] * 1e4, label=(table["label"] > 0) ^ (table.index % 5 == 0))
    keys = {"scale": "private", "hold_out": hold_out}
    protocol = {"rounds": 40, "cohort_size": 600, "local_lr": 1, "clip_norm": 9, "batch_size": 4}
    pilot = config(tmp_path, table[table["user"] < 400], keys, "logistic", **protocol)
    found = fedbound.forecast(pilot, clients=4000, epsilon=[0.3, 4], recommend=False)
    for at in found.forecasts:
        full = config(tmp_path, table, keys, "logistic", **protocol, target_epsilon=at.epsilon)
        runs = pd.DataFrame(  # each seed has other statistics and test rows
            summary(
                fedbound.run(full | {"seed": k, "replicates": 20}, tmp_path / f"{at.epsilon}-{k}")
            )
            for k in range(5)
        )
        assert at.noise_multiplier == pytest.approx(runs["noise_multiplier"].mean(), rel=0.01)
        assert at.test_loss == pytest.approx(runs["final_test_loss"].mean(), rel=0.03)
    noisy, quiet = found.forecasts
    assert noisy.test_loss > 1.06 * quiet.test_loss


def test_the_recommended_config_does_better_on_the_full_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = config(tmp_path, population(40), cohort_size=200, rounds=3, target_epsilon=1)
    (tmp_path / "pilot.toml").write_text(tomli_w.dumps(tables))
    result, folder = command("forecast", "pilot.toml", "--clients", 200), "fedbound-out/forecast-1"
    assert (result.exit_code, "spends their privacy" in result.stdout) == (0, True)
    assert (tmp_path / folder / "forecast.png").read_bytes().startswith(b"\x89PNG")
    (at,) = json.loads((tmp_path / folder / "forecast.json").read_text("utf-8"))["forecasts"]
    better = tomllib.loads((tmp_path / folder / "epsilon-1.toml").read_text("utf-8"))
    assert better["protocol"]["clip_norm"] == at["recommended"]["clip_norm"] < 4
    full = {"seed": 0, "replicates": 8, "data": config(tmp_path, population(200, 1))["data"]}
    given, best = (
        summary(fedbound.run(own | full, tmp_path / name))
        for name, own in [("given", tables), ("best", better)]
    )
    assert best["epsilon"] <= 1
    assert at["recommended"]["low"] < best["final_test_loss"] < at["recommended"]["high"]
    assert best["final_test_loss"] < 0.8 * given["final_test_loss"]


def test_json_is_all_that_is_printed_or_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = config(tmp_path, population(10), cohort_size=100, rounds=1, noise_multiplier=0)
    tables["protocol"]["delta"] = 0.01
    (tmp_path / "pilot.toml").write_text(tomli_w.dumps(tables))
    result = command("forecast", "pilot.toml", "--clients", 100, "--epsilon", "4, 1", "--json")
    found = json.loads(result.stdout)
    assert [at["epsilon"] for at in found["forecasts"]] == [4, 1]
    assert "δ is not below 1/N" in found["notes"][0]
    assert (result.stderr, (tmp_path / "fedbound-out").exists()) == ("", False)


@pytest.mark.parametrize(
    ("users", "keys", "arguments", "message"),
    [
        (10, {}, "--clients 100", "no ε was given"),
        (10, {}, "--clients 100 --epsilon 1;4", "commas"),
        (10, {}, "--clients 100 --epsilon 1,0", "target_epsilon"),
        (10, {}, "--clients 0 --epsilon 1", "clients is 0"),
        (10, {}, "--clients 50 --epsilon 1", "cohort_size"),
        (9, {}, "--clients 100 --epsilon 1", "the pilot has 9 users"),
        (10, {"control_variates": True}, "--clients 100 --epsilon 1", "no noise can meet"),
    ],
)
def test_what_cannot_be_forecast_is_refused(tmp_path, users, keys, arguments, message):
    tables = config(tmp_path, population(users), cohort_size=100, **keys)
    (tmp_path / "pilot.toml").write_text(tomli_w.dumps(tables))
    result = command(
        "forecast", tmp_path / "pilot.toml", *arguments.split(), "--out", tmp_path / "a"
    )
    assert (result.exit_code, (tmp_path / "a").exists()) == (2, False)
    assert message in result.stderr.splitlines()[-1]


def pilot_run(folder, users=20, clients=1000, replicates=2, **protocol):
    """The simulator of a pilot's first fold, and its number of distinct users."""
    tables = config(folder, population(users), {"scale": "none"}, noise_multiplier=1, **protocol)
    parsed = parse_config(tables | {"seed": 0, "replicates": replicates}, "pilot")
    larger = parsed.protocol.model_copy(update={"cohort_size": 100, "noise_at": "server"})
    parsed = parsed.model_copy(update={"protocol": larger.for_clients(clients)})
    return prepare(parsed, next(Pilot(parsed, clients).folds(parsed)).most), users * 4 // 5


@pytest.mark.parametrize(
    ("protocol", "merges"),
    [
        ({"sampling": "fixed", "clip_norm": 0.05, "local_steps": 2}, True),
        ({"noise": "banded", "bands": 3, "min_separation": 3, "server_momentum": 0.5}, True),
        ({"cohorts": "replacement", "sampling": "fixed"}, True),
        ({"sampling": "fixed", "batch_size": 2}, False),
        ({"sampling": "fixed", "error_feedback": True, "clip_norm": 0.05}, False),
    ],
)
def test_a_user_that_trains_once_for_its_copies_changes_no_model(tmp_path, protocol, merges):
    run, users = pilot_run(tmp_path, cohort_size=1, **protocol)
    *_, plain = run.rounds()
    *_, merged = with_copies_as_one(run, users).rounds()
    assert (merged.cohort.clients.shape[1] == users) == merges
    np.testing.assert_allclose(merged.after.x, plain.after.x, atol=1e-5)


def test_each_copy_joins_a_poisson_cohort_by_itself(tmp_path):
    """Of 1,000 clients, the first 8 of the 16 users have 63 copies, and the others 62."""
    run, users = pilot_run(tmp_path, replicates=40_000, cohort_size=1)
    copies, there = with_copies_as_one(run, users).draws.cohort(0).draws, np.repeat([63, 62], 8)
    np.testing.assert_allclose(copies.mean(0), there * 0.1, atol=0.045)
    np.testing.assert_allclose(np.cov(copies.T), np.diag(there * 0.1 * 0.9), atol=0.16)


def test_the_progress_follows_the_rounds_that_are_simulated(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr("fedbound._progress._Bar.reach", lambda _, share: told.append(share))
    tables = config(tmp_path, population(10), cohort_size=100, rounds=4, target_epsilon=50)
    fedbound.forecast(tables, clients=100, epsilon=[30, 50])
    assert told[-1] == pytest.approx(1)
    assert np.diff([0, *told]).max() < 0.1

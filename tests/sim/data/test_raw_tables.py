"""Scaling and filling by private statistics: what is read, what is learnt, and what it costs."""

import json

import dp_accounting as dp
import numpy as np
import pandas as pd
import pytest
from raw_tables import QUICK, classifier, config, people, regression
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedbound
from fedbound.sim.config.file import parse_config
from fedbound.sim.problems.build import build_problem

from source_files import load, refusal, write
from stored_runs import interrupted_after, summary, weights

GAPPY = """\
client,x,flag,colour,label
a,"1,5",true,red,0
a,,NA,,1
b,n/a,false,?,0
b,"2,25",,blue,1
"""
NAN = np.nan


def test_gaps_of_any_spelling_are_read_as_gaps(tmp_path):
    path = write(tmp_path / "t.csv", GAPPY)
    frame = pd.read_csv(path, decimal=",", na_values="?")
    frame.astype({"colour": "category"}).to_parquet(tmp_path / "t.parquet")
    for source in path, frame, frame.convert_dtypes(), tmp_path / "t.parquet":
        data = load(source, missing="impute")
        assert data.feature_names == ["x", "flag", "colour=blue", "colour=red"]
        expected = [[1.5, 1, 0, 1], [NAN, NAN, 0, 0], [NAN, 0, 0, 0], [2.25, NAN, 1, 0]]
        np.testing.assert_array_equal(data.features, expected)
        assert 'or set data.missing = "impute"' in refusal(source, missing="refuse")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"2,25"', "high", "line 5, column 'x': 'high' is not a number"),
        ('"2,25"', "1e999", "line 5, column 'x': the value is missing or not finite"),
    ],
)
def test_a_word_or_an_infinity_is_no_gap(tmp_path, old, new, message):
    reason = refusal(write(tmp_path / "t.csv", GAPPY.replace(old, new)), missing="impute")
    assert message in reason
    assert "impute" not in reason


def test_a_declared_column_without_any_value_keeps_its_features():
    frame = pd.DataFrame({"x": ["", ""], "c": None, "label": [0, 1]})
    keys = {"feature_columns": ["x", "c"], "categories": {"c": ["NA", "EU"]}, "clients": 1}
    data = load(frame, missing="impute", **keys)
    np.testing.assert_array_equal(data.features, [[NAN, 0, 0]] * 2)
    data = load(frame.assign(c=["NA", ""]), missing="impute", **keys)
    np.testing.assert_array_equal(data.features, [[NAN, 1, 0], [NAN, 0, 0]])


def built(rows, kind="logistic", **keys):
    protocol = {"rounds": 1, "cohort_size": 1, "local_lr": 1, "clip_norm": 1, "noise_multiplier": 0}
    data = {"source": "<rows>", "test_fraction": 0} | keys
    tables = {"data": data, "model": {"kind": kind}, "protocol": protocol, "dtype": "float64"}
    return build_problem(parse_config(tables), rows=rows)


@pytest.mark.parametrize("as_arrays", [False, True])
def test_without_noise_it_is_scikit_learns_scaling_of_the_training_rows(as_arrays):
    frame = regression(people(rows=1)).drop(columns="town").assign(user=range(400))
    x, y = frame.iloc[:, :3].to_numpy(), frame[["target"]].to_numpy()
    rows = {"x": x, "y": y, "client": frame["user"], "x_test": 1.001 * x[:9], "y_test": y[:9]}
    problem = built(rows if as_arrays else frame, "linear", scale="private", missing="impute")
    scaler = StandardScaler().fit(x)
    np.testing.assert_allclose(problem.features, np.nan_to_num(scaler.transform(x)), atol=1e-9)
    np.testing.assert_allclose(problem.labels, StandardScaler().fit_transform(y)[:, 0], atol=1e-9)
    if as_arrays:
        held = np.nan_to_num(scaler.transform(rows["x_test"]))
        np.testing.assert_allclose(problem.held_out["test"][0], held, atol=1e-9)
    filled = built(rows if as_arrays else frame, "linear", missing="impute", scale="none")
    np.testing.assert_allclose(filled.features, np.where(np.isnan(x), np.nanmean(x, 0), x))
    np.testing.assert_array_equal(filled.labels, y[:, 0])


def test_bounds_clip_a_column_and_must_name_one():
    frame = pd.DataFrame({"Age": [10.0, 30, 999], "label": [0, 1, 0], "user": [*"abc"]})
    problem = built(frame, scale="private", bounds={"age": [0, 50]})
    expected = StandardScaler().fit_transform([[10], [30], [50]])
    np.testing.assert_allclose(problem.features, expected, atol=1e-9)
    with pytest.raises(fedbound.InputError, match="bounds names 'user'"):
        built(frame, scale="private", bounds={"user": [0, 50]})
    with pytest.raises(fedbound.InputError, match=r"should be \[low, high\]"):
        built(frame, scale="private", bounds={"age": [50, 50]})


@pytest.mark.parametrize("kind", ["logistic", "linear"])
def test_a_raw_table_trains_to_near_scikit_learn_on_the_clean_one(kind):
    task, label = (regression, "target") if kind == "linear" else (classifier, "label")
    trained = fedbound.train(task(people()), kind, seed=0, **QUICK)
    clean, fresh = task(people(gaps=0)), task(people(1, gaps=0))

    def inputs(frame):
        return pd.get_dummies(frame.drop(columns=[label, "user"]))

    plain = LinearRegression() if kind == "linear" else LogisticRegression()
    plain = make_pipeline(StandardScaler(), plain).fit(inputs(clean), clean[label])
    ours, theirs = (
        r2_score(fresh[label], model.predict(rows))
        if kind == "linear"
        else roc_auc_score(fresh[label], model.predict_proba(rows)[:, 1])
        for model, rows in ((trained.predictor, fresh), (plain, inputs(fresh)))
    )
    assert ours > theirs - 0.02
    if kind == "linear":  # held-out losses are in the label's units
        assert trained.baseline["test_loss"] == pytest.approx(clean[label].var(), rel=0.2)
        unexplained = trained.scores["test_loss"] / trained.baseline["test_loss"]
        assert unexplained == pytest.approx(1 - trained.scores["test_r2"], rel=1e-4)


def test_columns_of_very_different_sizes_get_a_warning_that_names_scale():
    frame, keys = classifier(people(gaps=0)), QUICK | {"scale": "none", "missing": "refuse"}
    with pytest.warns(UserWarning, match=r"\('dose'\) to .* \('income'\).*data.scale"):
        trained = fedbound.train(frame, **keys | {"rounds": 1})
    assert any("data.scale" in note for note in trained.notes)
    for own in built(frame[["town", "label", "user"]]), built(frame, scale="private"):
        assert not any("Warning" in note for note in own.notes)


def test_too_few_users_are_told_to_give_bounds():
    keys = QUICK | {"rounds": 1, "target_epsilon": 0.1, "seed": 0}
    with pytest.warns(UserWarning, match="too few .* data.bounds"):
        fedbound.train(classifier(people()), **keys)
    with pytest.raises(fedbound.InputError, match=r"spread of the label .* data.bounds"):
        fedbound.train(regression(people()), "linear", **keys)


@pytest.fixture
def source(tmp_path):
    classifier(people()).to_csv(tmp_path / "people.csv", index=False)
    return tmp_path / "people.csv"


def gaussian_epsilon(stored, rounds, sensitivity=1):
    precision = rounds / stored["noise_multiplier"] ** 2 + stored["statistics_noise"] ** -2
    kept = 1e-6 if stored["survey"] else 0  # of δ, for the selections
    return dp.get_epsilon_gaussian(precision**-0.5 / sensitivity, 1e-5 - kept) + kept


@pytest.mark.parametrize(("sampling", "sensitivity"), [("poisson", 1), ("fixed", 2)])
def test_the_statistics_are_paid_from_the_target(source, tmp_path, sampling, sensitivity):
    run = fedbound.run(
        config(source, target_epsilon=8, sampling=sampling, clients=400), tmp_path / "run"
    )
    stored = summary(run)
    assert 7.99 < stored["epsilon"] <= 8
    by_round = [gaussian_epsilon(stored, t + 1, sensitivity) for t in range(12)]
    np.testing.assert_allclose(pd.read_parquet(run / "rounds.parquet")["epsilon"], by_round)
    assert stored["statistics_epsilon"] == pytest.approx(gaussian_epsilon(stored, 0, sensitivity))
    assert any("includes the columns' private statistics" in line for line in stored["coverage"])


def test_statistics_that_cost_too_much_are_refused_or_void_the_guarantee(source, tmp_path):
    with pytest.raises(fedbound.InputError, match="the statistics alone spend"):
        fedbound.run(config(source, statistics_noise=0.1), tmp_path / "run")
    keys = {"statistics_noise": 0, "target_epsilon": None, "noise_multiplier": 5, "rounds": 1}
    stored = summary(fedbound.run(config(source, **keys), tmp_path / "run"))
    assert (stored["epsilon"], stored["not_private"]) == (
        None,
        "the data's statistics have no noise",
    )


def statistics(run):
    return json.loads((run / "statistics.json").read_text())


def test_the_noise_is_new_in_each_run_and_drawn_once_in_one(source, tmp_path):
    tables, run = (
        config(source, target_epsilon=None, noise_multiplier=3, clients=400),
        tmp_path / "run",
    )
    with interrupted_after(2):
        fedbound.run(tables, run)
    first = statistics(run)
    tables["protocol"]["rounds"] = 15
    stored = summary(fedbound.run(tables, run, resume=True))
    assert (statistics(run), stored["statistics_noise"]) == (first, first["noise_multiplier"])
    assert stored["epsilon"] == pytest.approx(gaussian_epsilon(stored, 15))
    again = statistics(fedbound.run(run / "config.toml", tmp_path / "again"))
    assert again["noise_multiplier"] == first["noise_multiplier"]
    assert not set(again["features"]["mean"]) & set(first["features"]["mean"])
    for changed in first | {"noise_multiplier": 99}, again, None:
        (run / "statistics.json").unlink()
        if changed:
            (run / "statistics.json").write_text(json.dumps(changed))
        with pytest.raises(fedbound.InputError, match="Restore it"):
            fedbound.run(tables, run, resume=True)


def test_a_run_stops_when_its_budget_is_spent_and_goes_on_with_more(source, tmp_path):
    def run(budget, folder="run", **keys):
        keys |= {"target_epsilon": None, "noise_multiplier": 3, "statistics_noise": 2, "seed": 1}
        tables = config(source, max_epsilon=budget, **keys)
        return summary(fedbound.run(tables, tmp_path / folder, resume=True))

    for budget in 4, 4, 5:
        stored = run(budget)
        done = stored["rounds_done"]
        assert gaussian_epsilon(stored, done) <= budget < gaussian_epsilon(stored, done + 1)
        assert stored["status"] == "complete"
    assert f"It ends after {done} rounds, within max_epsilon = 5." in stored["coverage"]
    run(None, "unbroken", rounds=done)
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")
    with pytest.raises(fedbound.InputError, match="after one round, over max_epsilon = 2"):
        run(2, "none")

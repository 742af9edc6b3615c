"""Training with nothing but the data, its roles and ε; and what a notebook gets back."""

import gc
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score

import fedbound
from fedbound.sim.config import recipe
from fedbound.sim.config.file import parse_config
from fedbound.sim.data.labels import uncommon
from fedbound.sim.store.folder import read_run

from builders import digits, separable
from stored_runs import assert_same_run, interrupted_after


def people(count, seed=0):
    """Columns of very different sizes, two of them nearly alike, and a label of each kind."""
    rng = np.random.default_rng(seed)
    z, kind = rng.normal(size=(count, 4)), rng.integers(0, 3, count)
    z[:, 1] = 0.8 * z[:, 0] + 0.6 * z[:, 1]
    signal = z @ [1, -1.2, 0.5, 0] + (kind == 1)
    features = pd.DataFrame(z * [1e4, 1, 0.01, 5] + [5e4, 0, 1, -20], columns=[*"abcd"])
    features["kind"] = np.array(["x", "y", "z"])[kind]
    noisy = signal + rng.logistic(size=count) / 2
    return features, np.where(noisy > 1, "yes", "no"), 300 + 40 * noisy


def frame(count=1500, **more):
    features, label, _ = people(count)
    return features.assign(**{"label": label, "user": range(count)} | more)


def test_a_classifier_and_a_regression_come_near_scikit_learn():
    (rows, classes, amounts), (new, *truths) = people(3000), people(5000, 1)
    plain, plain_new = (
        pd.get_dummies(t.assign(a=t["a"] / 1e4, c=t["c"] * 100)) for t in (rows, new)
    )
    table = rows.assign(user=range(3000))
    ours = fedbound.train(table.assign(y=classes), label_column="y", target_epsilon=3)
    best = LogisticRegression(max_iter=2000).fit(plain, classes).decision_function(plain_new)
    found = roc_auc_score(truths[0], ours.predictor.predict_proba(new)[:, 1])
    assert found > roc_auc_score(truths[0], best) - 0.01
    assert 2.99 < ours.privacy.epsilon <= 3
    ours = fedbound.train(table.assign(y=amounts), label_column="y", target_epsilon=3)
    best = LinearRegression().fit(plain, amounts).score(plain_new, truths[1])
    assert r2_score(truths[1], ours.predictor.predict(new)) > best - 0.01


def test_the_run_prints_what_it_chose_and_its_config_has_it(tmp_path, capsys):
    trained = fedbound.train(frame(), target_epsilon=3, out=tmp_path)
    (line,) = [one for one in capsys.readouterr().err.splitlines() if one.startswith("Chose ")]
    told = tomllib.loads(line.removeprefix("Chose ").rstrip(".").replace(", ", "\n"))
    stored = tomllib.loads((tmp_path / "config.toml").read_text())["protocol"]
    assert told.pop("server_lr_schedule") == stored["server_lr_schedule"]["shape"]
    assert told.items() <= stored.items()
    assert {"rounds", "cohort_size", "clip_norm", "noise", "server_lr"} <= told.keys()
    assert line in trained.notes


def chosen(clients=5000, parameters=40, **keys):
    tables = {"data": {"source": "<rows>"}, "protocol": {"target_epsilon": 3} | keys}
    return recipe.completed(parse_config(tables), clients, parameters, 1)


def test_four_numbers_given_leave_the_algorithm_plain():
    assert chosen(rounds=5, cohort_size=9, local_lr=1, clip_norm=1).plain


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"rounds": 1},
        {"rounds": 3},
        {"rounds": 30_000},
        {"cohort_size": 1},
        {"cohort_size": 12, "clip_norm": 0.3},
        {"local_lr": 0.01, "local_steps": 4},
        {"server_momentum": 0.5, "server_lr": 2},
        {"sampling": "fixed"},
        {"bands": 6},
        {"noise": "blt", "min_separation": 8},
        {"max_participations": 10},
        {"target_epsilon": None, "noise_multiplier": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("clients", [12, 999, 5000, 10**7])
def test_what_is_given_is_kept_and_the_rest_is_a_valid_protocol(keys, clients):
    protocol = chosen(clients, **keys)
    assert {key: getattr(protocol, key) for key in keys} == keys
    whole = {"data": {"source": "<rows>"}, "protocol": protocol.model_dump(exclude_none=True)}
    parse_config(whole).protocol.require_clients(clients)
    assert "cohort_size" in keys or protocol.cohort_size <= clients / 2  # as N is a noisy count
    if keys.keys() & {"local_lr", "server_momentum"}:
        assert protocol.server_optimizer == "sgd"
    if "noise_multiplier" in keys:  # whose meaning must not change
        assert protocol.sampler == "uniform"


def test_the_choice_follows_the_noisy_count_and_not_the_rows(monkeypatch):
    """The count may be above the true number, and the turns are planned for it all the same."""
    monkeypatch.setattr("fedbound.sim.data.survey.surveyor.noisy_count", lambda *_: 1555)
    runs = [fedbound.train(frame(n), target_epsilon=3) for n in (1500, 1501)]
    assert all("cohort_size = 311," in " ".join(run.notes) for run in runs)


def test_users_with_many_rows_get_a_shorter_clip_norm_by_a_noisy_release(tmp_path):
    rows = frame(24_000, user=np.arange(24_000) // 16)
    keys = {"target_epsilon": 3, "rounds": 2, "clients": 1500, "progress": False}
    runs = [fedbound.train(t, **keys, out=tmp_path / n) for t, n in ((rows, "a"), (frame(), "b"))]
    stored = [read_run(run.folder) for run in runs]
    scales = [run.summary.survey.update_scale for run in stored]
    assert scales == pytest.approx([0.25, 1], abs=0.08)
    assert 0.25 not in scales
    assert stored[0].config.protocol.clip_norm < 0.4 * stored[1].config.protocol.clip_norm


def test_an_objective_still_needs_its_numbers():
    tables = separable()
    del tables["protocol"]["clip_norm"]
    with pytest.raises(fedbound.InputError, match="clip_norm is missing"):
        parse_config(tables)


def test_a_stopped_run_goes_on_with_what_it_chose(tmp_path, monkeypatch):
    tables = digits(60) | {"protocol": {"target_epsilon": 8, "rounds": 12}, "measure_every": 0}
    whole = fedbound.run(tables, tmp_path / "whole")
    with interrupted_after(5):
        fedbound.run(tables, tmp_path / "out")
    monkeypatch.setattr(recipe, "_CLIP", 1)  # as a later release might choose
    assert_same_run(fedbound.run(tables, tmp_path / "out", resume=True), whole)


@pytest.mark.usefixtures("in_process_sweeps")
def test_sweeps_and_forecasts_choose_for_each_budget(tmp_path):
    tables = digits(40) | {"protocol": {"target_epsilon": 1, "rounds": 10}, "measure_every": 0}
    table = fedbound.sweep(tables | {"sweep": {"target_epsilon": [1, 50]}}, tmp_path / "grid")
    assert table["final_loss"].is_monotonic_decreasing
    variants = {"chosen": {}, "independent": {"noise": "independent"}}
    compared = fedbound.sweep(tables | {"sweep": {"variant": variants}}, tmp_path / "variants")
    assert compared["final_loss"].nunique() == 2
    found = fedbound.forecast(tables, clients=2000, epsilon=[1, 50], recommend=False).forecasts
    assert [one.cohort_size for one in found] == [400, 400]
    assert found[0].clip_norm < found[1].clip_norm


@pytest.fixture(scope="module")
def trained():
    return fedbound.train(frame(), target_epsilon=3, rounds=10, progress=False)


def test_the_result_has_a_short_form_and_a_plot(trained):
    assert len(repr(trained).splitlines()) == 3
    assert trained.privacy.in_words in repr(trained)
    assert trained.plot()._repr_png_().startswith(b"\x89PNG")  # which a notebook asks for
    drawn = trained.plot().axes[0].lines[0].get_ydata()
    assert drawn.tolist() == pytest.approx(trained.rounds["loss"].dropna().tolist())


@pytest.mark.slow
def test_the_report_takes_it_and_folds_the_paper_away(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = {"rounds": 5, "cohort_size": 300, "local_lr": 1, "clip_norm": 1, "target_epsilon": 3}
    for one in trained, fedbound.train(frame(), **plain):
        page = fedbound.report(one)
        assert page.parts[0] == "fedbound-out"
        shown, folded = page.read_text().split('<details class="theory">')
        assert "Verdicts on this run" in folded
        assert [w for w in ("Theorem", "Verdicts", "Eq. ") if w in shown.split("</style>")[1]] == []


def test_a_run_that_was_not_stored_keeps_no_key_and_goes_with_its_result():
    result = fedbound.train(frame(), target_epsilon=3, rounds=2, progress=False)
    folder = result._kept_in
    assert (result.folder, (folder / "summary.json").exists()) == (None, True)
    assert not (folder / "noise.key").exists()
    del result
    gc.collect()
    assert not folder.parent.exists()


def test_in_a_notebook_progress_is_one_plain_line_that_is_redrawn(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    fedbound.train(frame(), target_epsilon=3, rounds=4)
    shown = capsys.readouterr().err
    assert "\rSimulating rounds: 4 of 4 after" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("seed", [None, 0], ids=["private", "simulation"])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (range(18, 80), "linear"),
        (range(12), "logistic"),
        ([200, 404], "logistic"),
        ([0.5, 2], "linear"),
    ],
    ids=str,
)
def test_the_labels_choose_the_model(tmp_path, values, kind, seed):
    labels = np.random.default_rng(0).choice(values, 4000)
    keys = {"target_epsilon": 3, "rounds": 2, "seed": seed, "progress": False}
    trained = fedbound.train(frame(4000, label=labels), **keys)
    assert f"Model: {kind}," in " ".join(trained.notes)
    assert len(trained.class_names) == len(values) * (kind == "logistic")


def test_one_user_moves_the_count_of_uncommon_labels_by_at_most_one():
    rng = np.random.default_rng(0)
    for _ in range(300):
        values = rng.integers(0, 30, rng.integers(2, 60)).astype(float)
        assert uncommon(values) - uncommon(values[1:]) in (0, 1)


def test_rows_with_no_user_train_with_a_warning_and_are_not_released(tmp_path):
    with pytest.warns(UserWarning, match="each row is a client of its own"):
        trained = fedbound.train(frame().drop(columns="user"), target_epsilon=3)
    assert trained.scores["test_auc"] > 0.8
    with pytest.raises(fedbound.InputError, match="does not name its users"):
        fedbound.release(trained, tmp_path)


def test_a_text_model_takes_a_shorter_step():
    tables = {"data": {"source": "<rows>"}, "model": {"kind": "<module>"}}
    config = parse_config(tables | {"protocol": {"target_epsilon": 3}})
    steps = [recipe.completed(config, 5000, 10**4, 1, text).server_lr for text in (False, True)]
    assert steps == [0.03, 0.01]


@pytest.mark.parametrize("seed", [None, 0], ids=["private", "simulation"])
def test_many_numbered_classes_are_never_silently_a_regression(seed):
    labels = np.arange(6000) % 26
    keys = {"target_epsilon": 8, "rounds": 2, "seed": seed, "progress": False}
    arrays = np.random.default_rng(0).normal(size=(6000, 3)), labels + 1, np.arange(6000)
    for data in frame(6000, label=labels), arrays:
        with pytest.raises(fedbound.InputError, match="may be measurements or classes"):
            fedbound.train(data, **keys)
    assert len(fedbound.train(arrays, task="classification", **keys).class_names) == 26
    assert fedbound.train(arrays, task="regression", **keys).class_names == []

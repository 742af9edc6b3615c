"""What a new user gets with nothing declared: no leak of one user, and a model that is right."""

import json
import re

import dp_accounting as dp
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import fedbound

from builders import ROOT, assert_refused, command
from replays import keys_from
from source_files import png, write
from stored_runs import contents, summary

RUN = {"rounds": 20, "cohort_size": 100, "local_lr": 1, "clip_norm": 0.5, "target_epsilon": 4}
RUN |= {"measure_every": 0}
BRIEF = RUN | {"rounds": 1}
JOBS = ["cook", "nurse", "pilot"]


@pytest.fixture(autouse=True)
def _repeatable_secrets():
    with keys_from(0):
        yield


def workers(users, seed=0):
    rng = np.random.default_rng(seed)
    job, x = rng.choice(JOBS, users), rng.normal(size=users)
    ill = x + 2 * (job == "cook") + rng.normal(size=users) / 2 > 0.7
    columns = {"user": np.arange(users), "age": (40 + 10 * x).round(), "job": job}
    return pd.DataFrame(columns | {"label": np.where(ill, "flu", "well")})


def published(folder, data, model="logistic", **keys):
    """What was trained, model.json and privacy.json, and all the bytes of the release."""
    trained = fedbound.train(data, model, out=folder / "run", **keys)
    files = contents(fedbound.release(folder / "run", folder / "public"))
    read = (json.loads((folder / "public" / f"{n}.json").read_text()) for n in ("model", "privacy"))
    return trained, *read, b"".join(files.values())


def auc(trained, rows):
    return roc_auc_score(rows["label"], trained.predictor.predict_proba(rows)[:, 1])


@pytest.mark.parametrize("rows", [1, 5])
def test_no_address_is_published(tmp_path, rows):
    frame = workers(900).assign(email=[f"p{k}@example.org" for k in range(900)])
    trained, model, _, everything = published(tmp_path, pd.concat([frame] * rows), **BRIEF)
    assert b"example.org" not in everything
    assert [column["name"] for column in model["preprocessing"]["columns"]] == ["age", "job"]
    assert any("Left out column 'email'" in note for note in trained.notes)


def test_one_users_job_and_label_are_not_published_and_cost_nothing(tmp_path):
    frame, fresh = workers(3000), workers(3000, seed=1)
    frame.loc[3000] = [3000, 44, "astronaut", "scurvy"]
    with pytest.warns(UserWarning, match="left out 1 training labels.*'scurvy'"):
        trained, model, _, everything = published(tmp_path, frame, **RUN)
    assert not re.search(b"astronaut|scurvy", everything)
    assert (model["classes"], model["preprocessing"]["columns"][1]["categories"]) == (
        ["flu", "well"],
        JOBS,
    )
    assert auc(trained, fresh) > max(0.95, auc(fedbound.train(frame[:3000], **RUN), fresh) - 0.01)


@pytest.mark.parametrize(("everyone", "channels"), [(False, 1), (True, 3)])
def test_images_are_in_colour_only_if_many_users_have_one(everyone, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (400, 4, 4, 3), dtype=np.uint8)
    images = [{"bytes": png(x if everyone or k == 0 else x[..., 0])} for k, x in enumerate(pixels)]
    frame = pd.DataFrame({"image": images, "user": range(400), "label": [0, 1] * 200})
    assert fedbound.train(frame, **BRIEF).model[1].in_features == 16 * channels


@pytest.mark.parametrize("name", ["row", "seq"])
def test_a_row_counter_that_one_user_breaks_is_still_left_out(name):
    frame = workers(3000).assign(**{name: range(3000)})
    frame.loc[7, name] = 5
    assert name not in fedbound.train(frame, **BRIEF).feature_names


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("model", ["mlp", nn.Linear(4, 2)])
def test_one_user_cannot_make_the_label_continuous(model):
    frame = workers(1000).assign(age=0.5, label=[0, 1] * 500)
    spoilt = frame.iloc[[0] * 5000].assign(user=1000, label=np.arange(5000) + 0.37)
    assert fedbound.train(pd.concat([frame, spoilt]), model, **BRIEF).class_names == ["0", "1"]


@pytest.mark.parametrize("labels", [np.arange(1000) / 7, 13 * np.arange(1000)])
def test_many_users_can(labels):
    assert fedbound.train(workers(1000).assign(label=labels), "mlp", **BRIEF).class_names == []


@pytest.mark.parametrize("seed", [{}, {"seed": 0}])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_one_users_comma_does_not_make_thousands_of_the_others_points(tmp_path, separator, seed):
    frame = workers(900).assign(age=40, a=[f"{1 + k % 9}.000" for k in range(900)], b="3")
    frame.loc[5, "b"] = "0,5"
    frame.to_csv(tmp_path / "t.csv", sep=separator, index=False)
    cell = "" if separator == ";" else ".*line 7, column 'b': '0,5'"
    with pytest.raises(fedbound.InputError, match=f"column 'a': '1.000' is ambiguous{cell}"):
        fedbound.train(tmp_path / "t.csv", **BRIEF, **seed)


def test_nor_is_it_refused_where_the_others_settle_the_mark(tmp_path):
    frame = workers(900).assign(a=[f"{1 + k % 9}.000" for k in range(900)], b="3")
    frame.loc[5, "b"] = "0,5"
    frame.to_csv(tmp_path / "t.csv", index=False)
    statistics = published(tmp_path, tmp_path / "t.csv", **BRIEF)[1]["preprocessing"]["statistics"]
    assert statistics["features"]["mean"][1] == pytest.approx(5, abs=1)


def test_the_number_of_users_is_published_with_noise_and_paid_for(tmp_path):
    keys, seen = (
        BRIEF | {"classes": ["flu", "well"], "scale": "none", "ignore_columns": ["job"]},
        {},
    )
    for k in range(12):
        users = 300 - k % 2
        _, _, stated, _ = published(tmp_path / str(k), workers(users), **keys)
        seen.setdefault(users, []).append(stated["clients"])
        rounds = dp.PoissonSampledDpEvent(
            100 / stated["clients"], dp.GaussianDpEvent(stated["noise_multiplier"])
        )
        accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3).compose(rounds)
        rest = accountant.compose(dp.GaussianDpEvent(stated["statistics_noise"])).get_epsilon(9e-6)
        assert stated["epsilon"] == pytest.approx(rest + stated["count_epsilon"], abs=0.005)
        assert (stated["count_epsilon"], stated["epsilon"] <= 4) == (0.1, True)
    assert min(seen[300]) < max(seen[299])
    assert len({*seen[300], *seen[299]}) > 6


def test_a_declared_number_may_be_round_and_then_nothing_more_is_spent(tmp_path):
    keys = {"classes": ["flu", "well"], "categories": {"job": JOBS}, "scale": "none"}
    keys |= {"feature_columns": ["age", "job"], "clients": 300}
    frame = workers(290).assign(age=0.5)
    _, _, stated, _ = published(tmp_path, frame, **RUN | keys)
    plain = fedbound.privacy(clients=300, cohort_size=100, rounds=20, target_epsilon=4)
    assert (stated["clients"], stated["count_epsilon"]) == (300, 0)
    assert (stated["epsilon"], stated["noise_multiplier"]) == (
        plain.epsilon,
        plain.noise_multiplier,
    )
    with pytest.raises(fedbound.InputError, match="over a tenth away"):
        fedbound.train(frame[:200], **RUN | keys)


def test_a_run_at_an_inexact_rate_refutes_no_claim_about_its_cohorts(tmp_path):
    keys = {
        "classes": [0, 1],
        "clients": 110,
        "cohort_size": 100,
        "rounds": 300,
        "measure_every": 1,
    }
    rows = np.ones((100, 1)), np.arange(100) % 2, np.arange(100)
    fedbound.train(rows, out=tmp_path, **RUN | keys)
    verdicts = fedbound.check(tmp_path)
    assert "as if from 110 users" in verdicts["protocol-cohort"].reason
    assert "refuted" not in {r.verdict for r in verdicts.claims if r.expected != "refuted"}


def test_data_that_names_no_users_is_not_released_until_each_row_is_declared_one(tmp_path):
    frame = workers(1200).drop(columns="user")
    fedbound.train(frame, clients=1000, test_fraction=0, out=tmp_path / "dealt", **BRIEF)
    result = command("release", tmp_path / "dealt", "--out", tmp_path / "out")
    assert_refused(result, "does not name its users", 'frame["user"] = range(len(frame))')
    frame["user"] = range(len(frame))
    trained, _, stated, _ = published(tmp_path, frame, hold_out="users", **RUN)
    assert trained.test_accuracy > 0.8
    assert stated["clients"] == pytest.approx(960, rel=0.05)


def test_delta_suits_the_number_of_users():
    asked = {"cohort_size": 100, "rounds": 1, "noise_multiplier": 1}
    for users, delta in (10**4, 1e-5), (10**4 + 1, 1e-6), (10**6, 1e-7), (10**9, 1e-10):
        assert fedbound.privacy(clients=users, **asked).delta == delta
    assert fedbound.privacy(clients=10**6, delta=1e-5, **asked).delta == 1e-5
    shown = command(
        "privacy", "--clients", 10**6, "--cohort-size", 9, "--rounds", 1, "--noise-multiplier", 1
    )
    assert "δ = 1e-07" in shown.stdout
    rows = np.ones((200_000, 1)), np.arange(200_000) % 2, np.arange(200_000)
    assert fedbound.train(rows, **BRIEF).privacy.delta == 1e-7


@pytest.mark.parametrize(("users", "model"), [(12, "logistic"), (60, "logistic"), (60, "mlp")])
def test_too_few_users_are_refused_with_lines_that_work(tmp_path, users, model):
    frame = workers(users).assign(email=[f"p{k}@example.org" for k in range(users)])
    frame = frame.assign(label=frame["age"] / 7) if model == "mlp" else frame
    keys = BRIEF | {"cohort_size": 10}
    with pytest.raises(fedbound.InputError, match=f"{users} users are too few") as caught:
        fedbound.train(frame, model, out=tmp_path / "run", **keys)
    assert not (tmp_path / "run").exists()
    assert "example.org" not in str(caught.value)
    assert b"example.org" not in published(tmp_path, frame, model, **keys, **pasted(caught))[3]


def pasted(caught):
    return eval(f"dict({str(caught.value).partition(chr(10))[2]})")


def test_the_command_line_prints_them_as_toml(tmp_path):
    workers(60).to_csv(tmp_path / "t.csv", index=False)
    protocol = (
        "[protocol]\nrounds = 1\ncohort_size = 9\nlocal_lr = 1\nclip_norm = 1\ntarget_epsilon = 4"
    )
    config = write(tmp_path / "run.toml", f'{protocol}\n[data]\nsource = "t.csv"\n')
    reason, table, *lines = command("run", config, "--out", tmp_path / "run").stderr.splitlines()
    assert ("60 users are too few" in reason, table) == (True, "[data]")
    write(config, config.read_text() + "\n".join(lines))
    assert command("run", config, "--out", tmp_path / "run").exit_code == 0


@pytest.mark.parametrize("labels", [["well"] * 199, ["well", "flu"] * 99 + ["flu"]])
def test_no_line_offers_a_label_that_one_user_alone_has(labels):
    with pytest.raises(fedbound.InputError, match=r"too few to find .*the classes") as caught:
        fedbound.train(
            workers(200).assign(label=[*labels, "scurvy"]), **BRIEF | {"target_epsilon": 0.5}
        )
    assert "scurvy" not in pasted(caught).get("classes", [])
    assert re.search("list data.classes yourself|Remove the rows .* 'scurvy'", str(caught.value))


def test_sizes_are_judged_on_all_of_each_users_rows():
    month = np.tile(np.arange(1, 21), 150)
    frame = pd.DataFrame({"user": np.arange(3000) // 20, "month": month, "label": month > 12})
    keys = RUN | {"target_epsilon": 1, "cohort_size": 50, "classes": [False, True]}
    with pytest.raises(fedbound.InputError, match="sizes of the columns") as caught:
        fedbound.train(frame, **keys)
    assert pasted(caught) == {"bounds": {"month": [0, 20]}}
    assert fedbound.train(frame, **keys, **pasted(caught)).scores["test_auc"] == 1


def test_a_sparse_column_stays_if_gaps_are_filled():
    frame = workers(300).assign(age=0.5, sparse=[1, np.nan, np.nan] * 100).drop(columns="job")
    for epsilon in 1, 1.5, 2, 3:
        keys = BRIEF | {"target_epsilon": epsilon, "classes": ["flu", "well"], "missing": "impute"}
        assert fedbound.train(frame, **keys).feature_names == ["age", "sparse"]


@pytest.mark.parametrize("seed", [{}, {"seed": 0}])
def test_a_network_asks_whether_many_whole_numbers_are_classes(seed):
    frame = workers(2000)
    with pytest.raises(
        fedbound.InputError, match=r"may be measurements or classes\. Set model\.task"
    ):
        fedbound.train(frame.assign(label=20 + np.arange(2000) % 45), "mlp", **BRIEF, **seed)
    halves = frame.assign(label=np.resize([1, 2, 2.5, 3], 2000))
    assert seed or fedbound.train(halves, "mlp", **BRIEF).class_names == []


def test_a_modules_outputs_are_its_classes_however_few_the_users(tmp_path):
    x, y = torch.randn(40, 3), torch.arange(40) % 3 * 2
    keys = BRIEF | {"cohort_size": 4}
    _, model, _, _ = published(tmp_path, (x, y, torch.arange(40) % 8), nn.Linear(3, 6), **keys)
    assert model["classes"] == list("012345")


def test_the_loans_are_scaled_without_being_asked():
    table = {"client_column": "customer", "label_column": "repaid", "missing": "impute"}
    keys = RUN | {"rounds": 60, "cohort_size": 200}
    for more in {}, {"seed": 0}, {"target_epsilon": None, "noise_multiplier": 0}:
        trained = fedbound.train(ROOT / "examples" / "loans.csv", **table, **keys | more)
        assert trained.scores["test_loss"] == pytest.approx(0.28, abs=0.04)
    with pytest.warns(UserWarning, match="data.scale"):
        unscaled = fedbound.train(ROOT / "examples" / "loans.csv", **table, **keys, scale="none")
    assert unscaled.scores["test_loss"] > 10


def test_a_small_simulation_is_scaled_exactly_and_a_small_private_run_only_if_it_must_be():
    keys = RUN | {"cohort_size": 20, "classes": ["flu", "well"], "categories": {"job": JOBS}}
    simulated = fedbound.train(workers(40), seed=0, **keys)
    assert "Standardised 1 numeric features, by exact statistics." in simulated.notes
    with pytest.raises(fedbound.InputError, match=r"sizes of the columns.*\nbounds=\{'age': "):
        fedbound.train(workers(40), **keys)
    near_one = workers(40).assign(age=lambda frame: frame["age"] / 40)
    assert not any("Standardised" in note for note in fedbound.train(near_one, **keys).notes)


def incomes(users):
    rng = np.random.default_rng(0)
    z = rng.normal(size=users)
    label = 2 * z + rng.logistic(size=users) > 0
    return pd.DataFrame({"user": range(users), "income": 5e4 + 1e4 * z, "label": label})


def test_true_bounds_that_are_far_too_wide_do_no_harm_or_are_refused():
    frame, wide = incomes(5000).assign(other=np.arange(5000) % 7), {"income": [0, 1e7]}
    free, bounded = (fedbound.train(frame, **RUN, bounds=own) for own in (None, wide))
    assert auc(bounded, frame) > max(0.85, auc(free, frame) - 0.005)
    chances = [run.predictor.predict_proba(frame) for run in (free, bounded)]
    assert np.abs(chances[0] - chances[1]).mean() < 0.05
    with pytest.raises(fedbound.InputError, match=r"spread of 'income'.*close public ranges"):
        fedbound.train(incomes(60), **RUN | {"cohort_size": 20}, bounds=wide, classes=[False, True])


def test_a_resumed_run_reads_its_survey_and_asks_nothing_again(tmp_path, monkeypatch):
    workers(900).to_csv(tmp_path / "t.csv", index=False)
    protocol = {"cohort_size": 100, "local_lr": 1, "clip_norm": 1, "noise_multiplier": 0.8}
    tables = {"data": {"source": str(tmp_path / "t.csv")}, "protocol": protocol | {"rounds": 9}}
    first = summary(fedbound.run(tables, tmp_path / "run"))
    monkeypatch.setattr("fedbound.sim.problems.build.take_survey", None)
    monkeypatch.setattr("fedbound.sim.problems.scaling.estimate", None)
    tables["protocol"]["rounds"] = 12
    later = summary(fedbound.run(tables, tmp_path / "run", resume=True))
    assert (later["survey"], later["rounds_done"]) == (first["survey"], 12)
    assert later["epsilon"] > first["epsilon"]
    tables["data"]["ignore_columns"] = ["job"]
    with pytest.raises(fedbound.InputError, match=r"data\.ignore_columns is \['job'\] but was not"):
        fedbound.run(tables, tmp_path / "run", resume=True)


@pytest.mark.parametrize("seed", [{}, {"seed": 0}])
@pytest.mark.parametrize("unknown", [-1, np.nan])
@pytest.mark.parametrize("model", ["logistic", nn.Linear(1, 2)])
def test_an_unlabelled_test_split_adds_no_class_and_gets_no_score(seed, unknown, model):
    rows = {"x": np.ones((400, 1)), "y": np.arange(400) % 2, "client": np.arange(400)}
    rows |= {"x_test": np.ones((9, 1)), "y_test": np.full(9, unknown)}
    trained = fedbound.train(rows, model, **BRIEF, **seed)
    assert (trained.class_names, trained.test_accuracy, trained.scores) == (["0", "1"], None, {})


@pytest.mark.parametrize("seed", [{}, {"seed": 0}])
def test_raw_arrays_are_scaled_too_and_prepared_ones_are_left_alone(seed):
    frame = incomes(2000)
    x, y, users = frame[["income"]].to_numpy(), frame["label"].to_numpy(), np.arange(2000)
    raw = fedbound.train((x, y, users), **RUN, **seed)
    assert (raw.predictor.predict(x) == y).mean() > 0.75
    prices = fedbound.train(
        (x / 1e4 - 5, x[:, 0], users), "linear", **RUN | {"local_lr": 0.3}, **seed
    )
    assert np.abs(prices.predictor.predict(x / 1e4 - 5) - x[:, 0]).mean() < 1500
    prepared = x / 1e4
    prepared[:5] = 1e6
    with pytest.warns(UserWarning, match="data.scale"):
        notes = fedbound.train((prepared, y, users), **BRIEF, **seed).notes
    assert not any("Standardised" in note for note in notes)
    prepared[:501] = 1e6
    if not seed:
        with pytest.raises(fedbound.InputError, match="unclear whether to scale"):
            fedbound.train((prepared, y, users), **BRIEF)


@pytest.mark.parametrize("seed", [{}, {"seed": 0}])
def test_labels_that_differ_only_in_case_are_joined_or_kept_apart_as_declared(seed):
    frame = workers(900).assign(label=["Yes", "yes", "no"] * 300)
    with pytest.raises(fedbound.InputError, match="'Yes', 'yes' differ only in letter case"):
        fedbound.train(frame, **BRIEF, **seed)
    for classes in ["no", "yes"], ["no", "yes", "Yes"]:
        assert fedbound.train(frame, classes=classes, **BRIEF, **seed).class_names == classes


@pytest.mark.parametrize("seed", [{}, {"seed": 0}])
@pytest.mark.parametrize("kind", [float, int])
def test_large_labels_of_arrays_are_scaled_when_the_task_is_found_to_be_a_regression(seed, kind):
    x = np.random.default_rng(0).normal(size=(3000, 2))
    y = (3e5 + 5e4 * (x[:, 0] - x[:, 1])).astype(kind)
    keys = RUN | {"local_lr": 0.02, "cohort_size": 1000}
    trained = fedbound.train((x, y, np.arange(3000)), "mlp", **keys, **seed)
    assert np.mean((trained.predictor.predict(x) - y) ** 2) < 0.2 * y.var()


@pytest.mark.parametrize("seed", [{}, {"seed": 0}])
@pytest.mark.parametrize("classes", [[200, 404], ["no", "yes"], [b"no", b"yes"]])
def test_classes_with_large_numbers_are_no_reason_to_scale(seed, classes):
    rows = np.ones((600, 1)), np.resize(classes, 600), np.arange(600)
    notes = fedbound.train(rows, "mlp", **BRIEF, **seed).notes
    assert not any("Standardised" in note for note in notes)

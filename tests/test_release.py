"""From a run to a folder that may be published, and from that to predictions."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from raw_tables import QUICK, classifier, config, people
from safetensors.numpy import load_file
from scipy.special import softmax
from torch import nn

import fedbound

from builders import assert_refused, command, digits
from source_files import pixels, png
from stored_runs import contents, interrupted_after, summary

BARE = {key: value for key, value in QUICK.items() if key not in ("scale", "missing")}
TINY = BARE | {"rounds": 2, "cohort_size": 4, "target_epsilon": 1e4}


def released(folder, data, model="logistic", **keys):
    trained = fedbound.train(data, model, out=folder / "run", **keys)
    return trained, fedbound.release(folder / "run", folder / "public")


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    classifier(people()).to_csv(folder / "people.csv", index=False)
    fedbound.run(config(folder / "people.csv", replicates=2), folder / "run")
    result = command("release", folder / "run", "--out", folder / "public")
    assert "Declared by you, and so public: the config" in result.output
    return folder / "public"


def test_a_release_has_the_runs_epsilon_and_nothing_of_its_users(public):
    files, run = contents(public), public.parent / "run"
    assert set(map(str, files)) == {"README.md", "model.json", "model.safetensors", "privacy.json"}
    assert json.loads((public / "privacy.json").read_text())["epsilon"] == summary(run)["epsilon"]
    key, everything = (run / "noise.key").read_bytes(), b"".join(files.values())
    marks = [b"person-", b"seed", b"loss", bytes(public.parent), key, key.hex().encode()]
    marks += [digest.encode() for digest in summary(run)["fingerprints"].values()]
    assert [mark for mark in marks if mark in everything] == []
    both = load_file(run / "checkpoint.safetensors")["layer0.weight"]
    np.testing.assert_array_equal(load_file(public / "model.safetensors")["1.weight"], both[0])


def test_predictions_follow_from_the_files_by_plain_arithmetic(public, monkeypatch):
    for name in "load", "loads", "Unpickler":
        monkeypatch.setattr(pickle, name, None)
    monkeypatch.setattr(torch, "load", None)
    model, rows = fedbound.load(public), people(1, gaps=0.2)[:50]
    rows.loc[0, "income"] = 1e20
    own = json.loads((public / "model.json").read_text())["preprocessing"]["statistics"]["features"]
    x = rows[["dose", "income", "year"]].to_numpy().clip(own["low"], own["high"])
    x = np.nan_to_num((x - own["mean"]) / own["spread"])
    x = np.column_stack([x, *(rows["town"] == town for town in ("Bath", "Ely", "York"))])
    stored = load_file(public / "model.safetensors")
    expected = softmax(x @ stored["1.weight"].T + stored["1.bias"], axis=1)
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-5)
    assert model.predict(rows).tolist() == [["kept", "sold"][k] for k in expected.argmax(1)]


def test_rows_give_the_same_answer_however_they_come(public, tmp_path):
    model, rows = fedbound.load(public), people(1, gaps=0.3)[:12]
    expected = model.predict_proba(rows)
    rows.to_csv(tmp_path / "de.csv", sep=";", decimal=",", encoding="utf-8-sig")
    rows.to_parquet(tmp_path / "t.parquet")
    ways = [rows.iloc[:, ::-1].rename(columns=str.upper), rows.iloc[:, :4].to_numpy()]
    for given in *ways, *tmp_path.iterdir(), rows.to_dict("list"), rows.to_dict("records"):
        np.testing.assert_allclose(model.predict_proba(given), expected, atol=1e-6)
    for k in range(12):  # alone, a row may have columns without any value
        for given in rows[k : k + 1], rows.iloc[k], rows.iloc[k].to_dict():
            np.testing.assert_allclose(model.predict_proba(given), expected[k : k + 1], atol=1e-6)


def test_rows_that_do_not_fit_are_named(public):
    model, rows = fedbound.load(public), people(1)[:5]
    for given, message in [
        (rows.drop(columns="year"), "there is no column 'year'"),
        (rows.assign(year="old"), "'year' holds words, but in training it held numbers"),
        (rows[:0], "no rows"),
    ]:
        with pytest.raises(fedbound.InputError, match=message):
            model.predict(given)
    with pytest.warns(UserWarning, match="'Hull' of column 'town'"):
        unknown = model.predict_proba(rows.assign(town="Hull"))
    np.testing.assert_array_equal(unknown, model.predict_proba(rows.assign(town=None)))


def test_a_damaged_or_newer_release_is_refused(public, tmp_path):
    for name, old, new, message in [
        ("model.safetensors", b"F32", b"I32", "checksum"),
        ("model.json", b'"format": 1,\n  "rounds"', b'"format": 2,\n  "rounds"', "newer"),
        ("model.json", b'"outputs": 2', b'"outputs": 3000000000', "do not fit"),
    ]:
        for path, content in contents(public).items():
            (tmp_path / path).write_bytes(
                content.replace(old, new) if path.name == name else content
            )
        with pytest.raises(fedbound.InputError, match=message):
            fedbound.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"seed": 0}, ["seed 0", "Remove seed"]),
        ({"target_epsilon": None, "noise_multiplier": 0}, ["infinite", "Give target_epsilon"]),
        (
            {"target_epsilon": None, "noise_multiplier": 1, "control_variates": True},
            ["infinite", "no bound"],
        ),
        (None, ["simulation", "your own data"]),
    ],
)
def test_a_run_that_is_not_private_is_refused_with_the_cure(public, tmp_path, changes, phrases):
    source = public.parent / "people.csv"
    fedbound.run(config(source, rounds=1, **changes) if changes else digits(), tmp_path / "run")
    assert_refused(command("release", tmp_path / "run", "--out", tmp_path / "out"), *phrases)
    assert not (tmp_path / "out").exists()


def test_a_run_is_released_only_as_it_last_ended(public, tmp_path):
    tables = config(public.parent / "people.csv", target_epsilon=None, noise_multiplier=2, rounds=1)
    run = fedbound.run(tables, tmp_path / "run")
    tables["protocol"]["rounds"] = 3
    with interrupted_after(2):
        fedbound.run(tables, run, resume=True)
    assert_refused(command("release", run, "--out", tmp_path / "a"), "unfinished", "--resume")
    first = contents(fedbound.release(fedbound.run(tables, run, resume=True), tmp_path / "a"))
    assert json.loads((tmp_path / "a" / "privacy.json").read_text())["rounds"] == 3
    (run / "model.json").unlink()  # as an earlier fedbound left it
    assert_refused(command("release", run, "--out", tmp_path / "b"), "--resume")
    again = fedbound.release(fedbound.run(tables, run, resume=True), tmp_path / "b")
    assert contents(again) == first


def rows_with(labels):
    x = np.arange(24) % len(labels)
    columns = {"c": [f"0{k}" for k in x], "label": [labels[k] for k in x]}
    return pd.DataFrame(columns | {"user": np.arange(24) // 6})


@pytest.mark.parametrize(
    ("labels", "keys"),
    [
        ([10, -3, 2], {}),
        (["10", "3", "2"], {}),
        ([True, False], {}),
        (["low", "mid", "high"], {"classes": ["low", "mid", "high"]}),
        ([2.5, 0.5], {"category_columns": ["label", "c"]}),
    ],
)
def test_labels_come_back_as_they_were_with_chances_in_sorted_order(tmp_path, labels, keys):
    rows, keys = rows_with(labels), TINY | {"category_columns": ["c"], "test_fraction": 0} | keys
    model = fedbound.load(released(tmp_path, rows, **keys)[1])
    guesses = model.predict(rows).tolist()
    assert (guesses, type(guesses[0])) == (rows["label"].tolist(), type(labels[0]))
    assert np.array(sorted(labels))[model.predict_proba(rows).argmax(1)].tolist() == guesses


def test_users_text_stays_text_in_the_card(tmp_path):
    names = ["<img src=x>", "[a](http://b)\n# c", "*d* `e`"]
    card = (
        released(tmp_path, rows_with(names).assign(c="a").rename(columns={"c": names[0]}), **TINY)[
            1
        ]
        / "README.md"
    ).read_text("utf-8")
    assert r"“\[a\](http\://b)\\n# c”" in card
    assert r"“\*d\* \`e\`”" in card
    assert not re.search(r"(?<!\\)<", card)


class Tagger(nn.Module):
    """Tokens in, a frozen table, and one logit among other outputs."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4).requires_grad_(False), nn.Linear(4, 1)

    def forward(self, tokens):
        return {"hidden": (hidden := self.table(tokens).mean(1)), "logits": self.head(hidden)}


def test_a_module_of_ones_own_gets_all_its_weights_back(tmp_path):
    x, y = torch.randint(9, (12, 5)), torch.arange(12) % 2
    trained, folder = released(tmp_path, (x, y, np.arange(12) // 3), Tagger(), **TINY)
    chances = fedbound.load(folder, Tagger()).predict_proba(x)
    np.testing.assert_allclose(chances[:, 1:], trained.model(x)["logits"].detach().sigmoid(), 1e-5)
    for module, message in (None, r"load\(folder, module\)"), (nn.Linear(4, 1), "do not fit"):
        with pytest.raises(fedbound.InputError, match=message):
            fedbound.load(folder, module)


def test_a_tensor_that_cannot_be_stored_costs_the_release_and_not_the_run(tmp_path):
    module, rows = nn.Linear(2, 2), (torch.rand(8, 2), torch.arange(8) % 2, np.arange(8) // 2)
    module.register_buffer("phases", torch.ones(2, dtype=torch.complex128))
    with pytest.warns(UserWarning, match="cannot be released"):
        fedbound.train(rows, module, out=tmp_path, **TINY)
    assert summary(tmp_path)["status"] == "complete"


@pytest.mark.parametrize("encoded", [False, True])
def test_images_are_taken_as_they_were_in_training(tmp_path, encoded):
    x, columns = pixels(8, 6, 6, 3), {"y": np.arange(8) % 2, "client": np.arange(8) // 2}
    table = pd.DataFrame(columns | {"image": [{"bytes": png(image)} for image in x]})
    trained, folder = released(tmp_path, table if encoded else columns | {"x": x}, "cnn", **TINY)
    expected = trained.model(torch.tensor(x).permute(0, 3, 1, 2) / 255).softmax(1).detach()
    model = fedbound.load(folder)
    np.testing.assert_allclose(model.predict_proba(table if encoded else x), expected, 1e-5)
    if not encoded:
        with pytest.raises(fedbound.InputError, match="uint8"):
            model.predict(x.astype(int))


@pytest.mark.filterwarnings("ignore:too few users have")
def test_the_card_says_which_columns_are_hashed(tmp_path):
    rng, users = np.random.default_rng(0), np.arange(4000)
    frame = pd.DataFrame(
        {"client": users, "town": [f"t{k}x" for k in rng.integers(400, size=4000)]}
    )
    frame["home"], frame["label"] = rng.choice(["own", "rent"], 4000), users % 2
    trained = fedbound.train(frame, target_epsilon=4, rounds=2, progress=False)
    card = (fedbound.release(trained, tmp_path / "public") / "README.md").read_text("utf-8")
    (line,) = (line for line in card.splitlines() if "hashed" in line)
    assert ("town" in line, "home" in line) == (True, False)

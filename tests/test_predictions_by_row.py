"""A prediction depends on its own row alone, and there is one for each row."""

import numpy as np
import pandas as pd
import pytest

import fedbound

from source_files import write

RUN = {"rounds": 20, "cohort_size": 200, "local_lr": 1, "clip_norm": 0.5, "target_epsilon": 20}
RUN |= {"measure_every": 0, "noise_at": "server"}


def trained_on(folder, frame, separator=",", **keys):
    frame.assign(user=range(len(frame))).to_csv(folder / "train.csv", sep=separator, index=False)
    return fedbound.train(folder / "train.csv", **RUN, **keys).predictor


@pytest.mark.parametrize("keys", [{}, {"seed": 0}])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_cell_keeps_the_decimal_mark_of_training(tmp_path, separator, keys):
    price = 1001 + np.random.default_rng(0).integers(0, 8990, 600)
    frame = pd.DataFrame({"price": [f"{p // 1000}.{p % 1000:03}" for p in price], "rate": "0,5"})
    model = trained_on(tmp_path, frame.assign(label=price > 5000), separator, **keys)
    expected = model.predict_proba({"price": 8500, "rate": 1})
    assert expected[0, 1] > 0.9
    rows = write(tmp_path / "rows.csv", "price,rate\n8.500,1\n".replace(",", separator))
    for given in rows, {"price": "8.500", "rate": "1"}:
        np.testing.assert_allclose(model.predict_proba(given), expected)


def test_a_cell_that_other_cells_put_in_doubt_is_refused_and_never_read_another_way(tmp_path):
    model = trained_on(tmp_path, pd.DataFrame({"x": np.arange(400) / 8, "label": [0, 1] * 200}))
    np.testing.assert_allclose(
        model.predict_proba({"x": ["1.125", "2"]})[:1], model.predict_proba({"x": 1.125})
    )
    with pytest.raises(fedbound.InputError, match=r"'1\.125' is ambiguous.*'0,5' has the other"):
        model.predict({"x": ["1.125", "0,5"]})
    mixed = model.predict_proba(pd.DataFrame({"x": [1.125, "0,5", "true"]}))
    np.testing.assert_allclose(mixed, model.predict_proba({"x": [1.125, 0.5, 1]}))


def people():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600), "plan": rng.choice(["None", "Full"], 600)})
    return frame.assign(label=frame["plan"] == "None")


@pytest.mark.parametrize(
    ("text", "empty"),
    [
        ("x,plan\n1,Full\n,\n2,None\n", [1]),
        ("x;plan\n;\n1;Full\n\n;\n", [0, 2]),
        ('x,plan\n"",""\n', [0]),
        ("x\tplan\n1\tFull\n\t\n2\tNone\n", [1]),
        ("x,plan\n" + "1,Full\n" * 200 + ",\n1,Full\n", [200]),
    ],
)
def test_a_row_of_gaps_gets_its_answer(tmp_path, text, empty):
    model = trained_on(tmp_path, people(), missing="impute")
    chances = model.predict_proba(write(tmp_path / "rows.csv", text))
    assert len(chances) == len([line for line in text.splitlines() if line]) - 1
    for row in empty:
        np.testing.assert_allclose(
            chances[[row]], model.predict_proba({"x": None, "plan": ""}), 1e-6
        )


def test_in_a_table_of_one_column_a_blank_line_is_a_gap(tmp_path):
    model = trained_on(tmp_path, people().drop(columns="plan"), missing="impute")
    expected = model.predict_proba({"x": [1.5, None, 2]})
    for text in "x\n1.5\n\n2\n\n", 'x\n1,5\n""\n2\n':
        np.testing.assert_allclose(model.predict_proba(write(tmp_path / "a.csv", text)), expected)


def test_without_imputation_it_is_refused_unless_it_only_trails(tmp_path):
    model = trained_on(tmp_path, people(), missing="refuse")
    with pytest.raises(fedbound.InputError, match="line 3, column 'x': the value is missing"):
        model.predict(write(tmp_path / "a.csv", "x,plan\n1,Full\n,\n2,None\n"))
    rows = write(tmp_path / "a.csv", "x,plan\n1,Full\n2,None\n,\n,\n")
    assert model.predict(rows).tolist() == [False, True]


@pytest.mark.parametrize("missing", ["refuse", "impute"])
def test_a_category_that_pandas_reads_as_missing_is_named(tmp_path, missing):
    model, path = trained_on(tmp_path, people(), missing=missing), tmp_path / "train.csv"
    with pytest.raises(fedbound.InputError, match=r"column 'plan'.*'None'.*keep_default_na"):
        model.predict(pd.read_csv(path))
    for rows in path, pd.read_csv(path, keep_default_na=False):
        assert model.predict(rows).tolist() == people()["label"].tolist()

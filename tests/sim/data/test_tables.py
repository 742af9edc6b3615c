"""Tables: a file as people save it gives the clean file's rows, or a message with the cause."""

import csv
import io
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fedbound.sim.data.formats import delimited

from source_files import assert_same, load, noted, refusal, write, write_parquet

CLEAN = """\
client,age,income,colour,label
7,31,1250.5,red,Y
006,45,-0.25,dark blue,N
Smith,28,80000.125,red,N
7,52,3.0,green,N
006,19,17.75,green,Y
7,60,0.5,red,Y
"""


@pytest.fixture
def table(tmp_path):
    return lambda text, name="table.csv": write(tmp_path / name, text)


@pytest.fixture(params=["within the top", "in blocks"])
def either_parser(request, monkeypatch):
    """Small files never reach the block parser, unless the top and the blocks are small too."""
    if request.param == "in blocks":
        monkeypatch.setattr(delimited, "_TOP", 5)
        monkeypatch.setattr(delimited, "_BLOCK", 1)
        monkeypatch.setattr(delimited, "_BLOCK_PER_COLUMN", 0)


def rewritten(**dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(csv.reader(CLEAN.splitlines()))
    return out.getvalue()


def with_header(header):
    return header + CLEAN[CLEAN.index("\n") :]


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1250", "1.250").replace("80000", "80.000"),
    "thousands spaces": GERMAN.replace("1250", "1\u00a0250"),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": rewritten(delimiter=" ").replace("7 ", "7   "),
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("N\n", "N\n  \n") + "\n\n",
    "rows of separators": CLEAN.replace("Y\n", "Y\n,,,,\n"),
    "title": "Patients, by clinic\n\n" + CLEAN,
    "padded title": "Patients, 2024;;;;\n;;;;\n" + GERMAN,
    "export details": "Exported,2024-05-01\nRows,6\n" + CLEAN,
    "title as wide as the data": "Ward 3, North, 2 May, 2024, final\n" + CLEAN,
    "title with the label's name": "Labels: Y or N\nby\nclinic\n" + GERMAN,
    "numpy's header": "# " + rewritten(delimiter=" "),
    "two header rows": "who,inputs,inputs,inputs,output\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "header case": with_header("CLIENT,Age,Income,COLOUR,Label"),
    "header spaces": with_header(" client ,age , income,colour\u00a0,label "),
    "cell spaces": CLEAN.replace(",", " , "),
    "quoted": rewritten(quoting=csv.QUOTE_ALL),
    "spaced and quoted": rewritten(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "empty columns in some rows": CLEAN.replace("Y\n", "Y,,\n"),
    "exponents": CLEAN.replace("1250.5", "1.2505E+03").replace("-0.25", "−0.25"),
}


def test_a_clean_table_is_read_as_written(table):
    data = load(table(CLEAN))
    assert data.client_names == ["006", "7", "Smith"]
    assert data.counts.tolist() == [2, 3, 1]
    assert data.feature_names == ["age", "income", "colour=dark blue", "colour=green", "colour=red"]
    assert data.features.tolist() == [
        [45, -0.25, 1, 0, 0],
        [19, 17.75, 0, 1, 0],
        [31, 1250.5, 0, 0, 1],
        [52, 3, 0, 1, 0],
        [60, 0.5, 0, 0, 1],
        [28, 80000.125, 0, 0, 1],
    ]
    assert (data.class_names, data.labels.tolist()) == (["N", "Y"], [0, 1, 1, 0, 1, 0])
    assert data.describe()[:5] == [
        "Clients: 3, with 6 training rows",
        "Rows per client: min 1, median 2, max 3",
        "Test rows: 0",
        "Features: 5 ('age', 'income', 'colour=dark blue', 'colour=green', 'colour=red')",
        "Classes: 2 ('N', 'Y')",
    ]
    assert "Made column 'colour' one-hot: 'dark blue', 'green', 'red'." in data.describe()


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_one(table, way):
    clean, saved = load(table(CLEAN), test_fraction=0.3), table(SAVED[way], "saved.CSV")
    assert_same(load(saved, test_fraction=0.3), clean)
    assert_same(load(saved, test_fraction=0.3, client_column="Client", label_column="label"), clean)


def test_a_skipped_title_and_a_decimal_comma_are_noted(table):
    data = load(table(SAVED["padded title"]))
    assert noted(data, "above the header on line 3 of table.csv: 'Patients, 2024'")
    assert noted(data, "comma as the decimal mark in 'income'")


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("17.75", "", "line 9, column 'income': the value is missing"),
        ("17.75", "NA", "line 9, column 'income': the value is missing ('NA')"),
        ("17.75", "nan", "line 9, column 'income': the value is missing or not finite"),
        ("17.75", "1e999", "line 9, column 'income': the value is missing or not finite"),
        ("17.75", "high", "line 9, column 'income': 'high' is not a number"),
        ("17.75", '"17,75"', "line 9, column 'income': '17,75' is not a number with '.'"),
        ("17.75", "17,75", "line 9: the row has 6 cells but the header has 5"),
        ("green,Y", "green,", "line 9, column 'label': the value is missing"),
        ("green,Y", "green,N/A", "line 9, column 'label': 'N/A' marks a missing value"),
        ("green,Y", "?,Y", "line 9, column 'colour': '?' marks a missing value"),
        ("green,Y", "4,Y", "line 9, column 'colour': '4' is a number among words"),
        ("green,Y", "green", "line 9: the row ends after 'green', before column 'label'"),
        ("green,Y", 'green,"Y', "line 9: a quotation mark opens here"),
        ("006,19", ",19", "line 9, column 'client': the value is missing"),
        ("7,60", "Total,60", "line 10: 'Total' starts what looks like a row of totals"),
    ],
)
def test_a_bad_cell_is_named_by_the_line_that_an_editor_shows(table, old, new, message):
    text = "A title\n" + CLEAN.replace("3.0,green,N\n", '3.0,"pale\ngreen",N\n\n')
    assert f"table.csv, {message}" in refusal(table(text.replace(old, new)), missing="refuse")


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("", {}, "the file is empty"),
        ("client,x,label\n", {}, "no rows of data"),
        (CLEAN.replace("red", "rosé").encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16-le"), {}, "NUL bytes"),
        (CLEAN[CLEAN.index("\n") :], {}, "line 2: this looks like data"),
        (with_header("client,age,income,colour,sick"), {}, "Set data.label_column"),
        (with_header("client,age,class,colour,target"), {}, "any of 'class', 'target' could be"),
        (with_header("client,age,age,colour,label"), {}, "two columns are named 'age'"),
        (
            with_header("clinic,age,income,colour,label"),
            {"ignore_columns": ["clinic"]},
            "Set data.clients",
        ),
        (CLEAN, {"label_column": "lable"}, "Did you mean 'label'?"),
        (CLEAN, {"label_column": "income"}, "line 2, column 'income': the label 1250.5 is not"),
        (CLEAN, {"client_column": "client", "feature_columns": ["client"]}, "given twice"),
        (CLEAN, {"feature_columns": ["age", "client"]}, "'client' names the clients"),
        (CLEAN, {"clients": 2}, "names 3 clients but data.clients is 2"),
        (CLEAN.replace("N", "Y"), {}, "every row has the label 'Y'"),
        (CLEAN.replace("Y", "1").replace(",N", ",0").replace("red,0", "red,o"), {}, "'o' stands"),
        ("client,on,label\na,2 März 2024,0\nb,3 März 2024,1\n", {}, "looks like a date"),
        ("client,x,label\n,1,0\nb,2,\n", {}, "no row has both a label and a client id"),
        ("client,x,y,z,act\na,4,2,3,run\nb,5,3,1,sit\n", {}, "Set data.label_column"),
        ('client,x,label\na,4,"1,000"\nb,5,1\n', {}, "1,000 is not a plain whole number"),
        ("client,label\na,0\nb,1\n", {}, "no column is left as a feature"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_table_that_cannot_be_read_is_refused_with_its_cause(table, text, keys, message):
    reason = refusal(table(text), **keys)
    assert "table.csv" in reason
    assert message in reason


@pytest.mark.parametrize(
    ("separator", "cell", "decimal", "value"),
    [(";", "1.234", ".", 1.234), (";", "1.234", ",", 1234), ("\t", "1,234", ".", 1234)],
)
def test_an_ambiguous_number_needs_the_decimal_key(table, separator, cell, decimal, value):
    path = table(f"client x label\na 5 0\na {cell} 1\n".replace(" ", separator))
    assert f"line 3, column 'x': '{cell}' is ambiguous" in refusal(path)
    assert load(path, decimal=decimal).features.tolist() == [[5], [value]]


@pytest.mark.parametrize(("other", "value"), [("0,5", 1234), ("0.5", 1.234)])
def test_another_column_settles_an_ambiguous_number(table, other, value):
    data = load(table(f"client;x;z;label\na;5;2;0\na;1.234;{other};1\n"))
    assert data.features.tolist() == [[5, 2], [value, 0.5]]


def test_quoted_ids_stay_whole_and_integer_ids_are_in_order_of_value(table):
    rows = '"Smith, ""J""",4,0\nNA,5,1\n'
    assert load(table("client,x,label\n" + rows), exact_ids=True).client_names == [
        "NA",
        'Smith, "J"',
    ]
    data = load(table("client,x,label\n10,4,10\n7,5,2.0\n006,6,2\n2,7,-1\n"))
    assert data.client_names == ["2", "006", "7", "10"]
    assert (data.class_names, data.labels.tolist()) == (["-1", "2", "10"], [0, 1, 1, 2])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("", "012345"),
        ("Unnamed: 0", "012012"),
        ("n", "123456"),
        ("n", [f" {k}.0" for k in range(6)]),
        ("ID", "941728"),
    ],
)
def test_row_numbers_are_left_out_with_a_note(table, name, cells):
    lines = zip([name, *cells], CLEAN.splitlines(keepends=True), strict=True)
    path = table("".join(f"{cell},{line}" for cell, line in lines), "numbered.csv")
    assert_same(data := load(path), load(table(CLEAN)))
    assert noted(data, "row numbers")
    asked = load(path, feature_columns=[name])
    assert asked.features[:, 0].tolist() == [float(cells[k]) for k in (1, 4, 0, 3, 5, 2)]


def test_the_keys_choose_and_retype_columns(table):
    path = table(CLEAN)
    data = load(path, feature_columns=["INCOME", "age"])
    assert data.features[0].tolist() == [-0.25, 45]
    assert noted(data, "unused columns 'colour'")
    data = load(path, ignore_columns=["income", "colour"], category_columns=["age"])
    assert data.feature_names == [f"age={age}" for age in (19, 28, 31, 45, 52, 60)]
    assert data.features[0].tolist() == [0, 0, 0, 1, 0, 0]
    data = load(path, label_column="income", category_columns=["income"])
    assert (data.classes, data.feature_names[-2:]) == (6, ["label=N", "label=Y"])


def test_rows_dealt_anew_do_not_have_their_client_as_a_feature(table):
    data = load(table(CLEAN), client_column="", clients=2)
    assert data.counts.tolist() == [3, 3]
    assert data.feature_names == load(table(CLEAN)).feature_names


def test_whole_numbers_that_are_measurements_are_refused_as_labels():
    frame = pd.DataFrame({"x": np.linspace(2, 3, 300), "label": np.arange(300) * 7})
    assert "300 values in 300 rows" in refusal(frame, clients=2)


def test_text_that_never_repeats_is_not_made_one_hot():
    frame = pd.DataFrame({"name": [f"p{k}" for k in range(30)], "label": np.arange(30) % 2})
    data = load(frame.assign(x=2.5), clients=2)
    assert data.feature_names == ["x"]
    assert noted(data, "Left out column 'name', whose values are too rare")


@pytest.mark.parametrize("named", [True, False])
def test_every_format_gives_the_same_federation(tmp_path, named):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.normal(size=(400, 3)), "y": rng.integers(1, 12, 400)}
    keys = {"test_fraction": 0.25, "seed": 5}
    frame = pd.DataFrame(arrays["x"]).rename(columns=str).assign(label=arrays["y"].astype(float))
    if named:
        frame["client"] = arrays["client"] = rng.integers(0, 30, 400)
    else:
        keys |= {"clients": 9, "partition": "dirichlet"}
    frame.to_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet", index=True)
    np.savez(tmp_path / "t.npz", **arrays)
    expected = load(arrays, **keys)
    assert abs(len(expected.test_labels) - 100) <= (8 if named else 0)
    for source in frame, frame.convert_dtypes(), *tmp_path.iterdir():
        assert_same(load(source, **keys), expected)


def test_typed_columns_are_read_as_their_text_is(tmp_path, table):
    frame = pd.read_csv(table(CLEAN), dtype={"client": str, "colour": "category"})
    frame["smokes"] = frame["age"] > 40
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.set_index("client").to_parquet(tmp_path / "t.parquet")
    expected = load(tmp_path / "t.csv")
    assert expected.features[:, -1].tolist() == [1, 0, 0, 1, 1, 0]
    for source in frame.set_index("client"), frame.astype(object), tmp_path / "t.parquet":
        assert_same(load(source), expected)


def test_a_declared_category_stays_one(tmp_path):
    frame = pd.DataFrame({"zip": pd.Categorical(["30", "50", "30"]), "label": [0, 1, 0]})
    frame.to_parquet(tmp_path / "t.parquet")
    for source in frame, tmp_path / "t.parquet":
        assert load(source, clients=1).features.tolist() == [[1, 0], [0, 1], [1, 0]]
    frame["age"] = pd.cut([1, 5, 9], [0, 6, 12])
    frame["client"] = pd.period_range("2024-01", periods=3, freq="M")
    data = load(frame)
    assert data.feature_names[2:] == ["age=(0, 6]", "age=(6, 12]"]
    assert data.client_names == ["2024-01", "2024-02", "2024-03"]


def test_parquet_vectors_and_decimals_are_features(tmp_path):
    columns = {"v": [[1, 2], [3, 4]], "d": [Decimal("0.1"), Decimal("2.7")], "label": [0, 1]}
    data = load(write_parquet(tmp_path / "t.parquet", columns), clients=1)
    assert data.features.tolist() == [[1, 2, 0.1], [3, 4, 2.7]]
    assert data.feature_names == ["v[0]", "v[1]", "d"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([2.5, None, 1.0], "row 2, column 'x': the value is missing"),
        ([2.5, 1.0, np.inf], "row 3, column 'x': the value is missing or not finite"),
        (["a", None, "b"], "row 2, column 'x': the value is missing"),
        ([[1], [2, 3], [4]], "row 2, column 'x': holds 2 numbers"),
        ([{"a": 1}] * 3, "row 1, column 'x': holds struct"),
    ],
)
def test_a_bad_parquet_cell_is_named(tmp_path, cells, message):
    path = write_parquet(tmp_path / "t.parquet", {"x": cells, "label": [0, 1, 0]})
    assert f"t.parquet, {message}" in refusal(path, clients=1, missing="refuse")


def test_a_bad_dataframe_cell_is_named_by_its_index():
    frame = pd.DataFrame({"x": [2.5, "high", 3], "label": [0, 1, 0]}, index=[10, 20, 30])
    assert "given, row with index 20, column 'x': 'high' is not" in refusal(frame, clients=1)


def test_train_and_test_tables_are_matched_by_column_name(tmp_path, table):
    table("client,x,colour,label\na,2.5,red,0\nb,3.5,red,1\n", "train.csv")
    table("Label;Colour;X;Client\n1;blue;4.5;c\n", "test.csv")
    table("client,x,colour,label\na,9,red,0\n", "val.csv")
    data = load(tmp_path, test_fraction=0.5)
    assert data.features.tolist() == [[2.5, 0, 1], [3.5, 0, 1]]
    assert (data.test_features.tolist(), data.test_labels.tolist()) == ([[4.5, 1, 0]], [1])
    assert noted(data, "Left out the files 'val.csv'")
    table("client,x,colour,label\nc,,red,1\nc,1,red,1\n", "test.csv")
    assert "test.csv, line 2, column 'x'" in refusal(tmp_path, missing="refuse")
    table("client,x,colour\nc,1,red\nc,1,red\n", "test.csv")
    assert "test.csv: its columns differ" in refusal(tmp_path)


def test_a_column_that_stands_twice_is_read_once_if_its_copies_agree(tmp_path):
    text = "user,x,label,x\na,1.5,0,1.5\nb,2,1,2\n"
    clean = load(write(tmp_path / "clean.csv", "user,x,label\na,1.5,0\nb,2,1\n"))
    frame = pd.DataFrame([["a", 1.5, 0, 1.5], ["b", 2, 1, 2]], columns=["user", "x", "label", "x"])
    for source in write(tmp_path / "twice.csv", text), frame:
        assert_same(load(source), clean)
    assert "two columns are named 'x'" in refusal(write(tmp_path / "a.csv", text[:-2] + "3\n"))


@pytest.mark.parametrize("name", ["seeds.data", "seeds.DAT", "seeds.train", "seeds"])
def test_a_text_table_under_another_usual_name_is_read_as_under_txt(tmp_path, name):
    text = "user\tx\tlabel\na\t1.5\t0\nb\t2\t1\n"
    assert_same(load(write(tmp_path / name, text)), load(write(tmp_path / "seeds.txt", text)))


def test_a_few_bands_with_units_are_categories_and_many_are_numbers():
    frame = pd.DataFrame({"user": range(120), "label": [0, 1] * 60})
    data = load(frame.assign(school=["12years", "<9years", "16years"] * 40))
    assert data.feature_names == ["school=12years", "school=16years", "school=<9years"]
    data = load(frame.assign(school=[f"{k % 13}years" for k in range(120)]))
    assert data.features.tolist() == [[k % 13] for k in range(120)]

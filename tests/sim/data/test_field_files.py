"""Files as other programs write them: the clean file's rows, or a message with the cause."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fedbound.sim.data import limits

from source_files import (
    assert_same,
    load,
    noted,
    pixels,
    refusal,
    scaled,
    write,
    write_leaf,
    write_parquet,
)

FRAME = pd.DataFrame(
    {
        "client": ["008", "7", "test", "a b/c=d", "7", "008"],
        "age": [31, 45, 28, 52, 19, 60],
        "town": ["Ely, UK", "Bath, UK", "Ely, UK", "York, UK", "Bath, UK", "Ely, UK"],
        "label": [1, 0, 0, 0, 1, 1],
    }
)
TEXT = FRAME.to_csv(index=False, lineterminator="\n")
HEADER = TEXT.partition("\n")[0]


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip", "T.CSV.GZ"])
def test_a_compressed_table_is_the_plain_one(tmp_path, name):
    FRAME.to_csv(path := tmp_path / name, index=False, encoding="utf-8-sig", lineterminator="\r\n")
    assert HEADER.encode() + b"\r\n008" not in path.read_bytes()
    assert_same(load(path), load(FRAME))
    assert name in refusal(write(path, path.read_bytes()[:-9]))


def test_compressed_leaf_is_read(tmp_path):
    plain = write_leaf(tmp_path / "a.json", {"u": ([[1.5], [2]], [0, 1])})
    assert_same(load(write(tmp_path / "b.json.gz", gzip.compress(plain.read_bytes()))), load(plain))


def test_a_table_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 10**4)
    path = write(tmp_path / "t.csv.gz", gzip.compress(b"client,x,label\n" + b"a,2,0\n" * 10**6))
    assert "would unpack to" in refusal(path)


@pytest.mark.parametrize("keys", [["client"], ["client", "label"], ["client", "label", "town"]])
def test_the_names_of_partition_folders_give_their_columns(tmp_path, keys):
    FRAME.to_parquet(tmp_path / "t.parquet", partition_cols=keys)
    data, clean = load(tmp_path / "t.parquet", exact_ids=True), load(FRAME)
    assert (data.client_names, data.feature_names) == (clean.client_names, clean.feature_names)

    def rows(of):
        owners = np.repeat(of.client_names, of.counts)
        return sorted(zip(owners, of.features.tolist(), of.labels, strict=True))

    assert rows(data) == rows(clean)


def test_a_partition_whose_values_all_name_splits_is_no_column(tmp_path):
    parted = FRAME.assign(part=["train"] * 5 + ["test"])
    parted.to_parquet(tmp_path, partition_cols=["client", "part"])
    data = load(tmp_path, exact_ids=True)
    assert (data.test_features.tolist(), data.counts.sum()) == ([[60, 0, 1, 0]], 5)


def test_a_partition_without_a_value_is_missing(tmp_path):
    FRAME.assign(client=[*"abcde", None]).to_parquet(tmp_path, partition_cols=["client"])
    assert "column 'client': the value is missing" in refusal(tmp_path, missing="refuse")
    assert load(tmp_path).client_names == [*"abcde"]


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", "PLAIN"])
def test_parquet_text_is_read_in_any_encoding(tmp_path, encoding):
    options = {"use_dictionary": ["town"], "column_encoding": {"client": encoding}}
    path = write_parquet(tmp_path / "t.parquet", FRAME, row_group_size=4, **options)
    assert_same(load(path), load(FRAME))


def test_one_long_text_repeated_as_a_prefix_counts_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 10**6)
    columns = {"x": pa.array(["x" * 10**4] * 1000), "label": np.arange(1000) % 2}
    options = {"use_dictionary": False, "column_encoding": {"x": "DELTA_BYTE_ARRAY"}}
    assert "would unpack to" in refusal(write_parquet(tmp_path / "t.parquet", columns, **options))


@pytest.mark.parametrize("cell", ["a, b, c, d, e\nf, g", 'a "b",\n1,2,3,4\n\nc', "a\n" * 20 + "b"])
@pytest.mark.parametrize("order", [["client", "town", "age", "label"], [*FRAME][::-1], None])
def test_a_quoted_cell_may_hold_lines_with_many_commas(tmp_path, cell, order):
    frame = FRAME.replace("York, UK", cell)[order or ["client", "age", "label", "town"]]
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert_same(data := load(tmp_path / "t.csv"), load(frame))
    assert noted(data, "as one row") == ("," in cell)


@pytest.mark.parametrize("later", ['b,3,1,"two"', "b,3,1,two"])
def test_an_open_quotation_mark_does_not_swallow_rows(tmp_path, later):
    path = write(tmp_path / "t.csv", f'client,x,label,word\na,5,1,one\na,2,0,"one\n{later}\n')
    assert "line 3: a quotation mark opens here" in refusal(path)


@pytest.mark.parametrize(
    ("separator", "quoting"),
    [*((s, csv.QUOTE_NONNUMERIC) for s in " \t,;"), ("\t", csv.QUOTE_NONE)],
)
def test_rs_row_names_have_no_cell_in_the_header(tmp_path, separator, quoting):
    named = [[str(3 * k + 1), *row] for k, row in enumerate(FRAME.to_numpy().tolist())]
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(
        [list(FRAME), *named]
    )
    assert_same(load(write(tmp_path / "t.txt", text.getvalue())), load(FRAME))


def test_decimal_commas_between_commas_are_not_row_names(tmp_path):
    path = write(tmp_path / "t.csv", "client,x,label\n1,2,5,0\n2,3,5,1\n3,4,5,1\n")
    assert "4 cells but the header has 3" in refusal(path)


def test_every_file_of_a_folder_is_read_or_named(tmp_path):
    for name, rows in ("a.csv", FRAME[:2]), ("a.csv.gz", FRAME[:2]), ("b.csv.gz", FRAME[2:]):
        rows.to_csv(tmp_path / name, index=False)
    for name in "c.xlsx", "1/2/3/4/d.csv", "old/a.csv.gz":
        write(tmp_path / name, "")
    assert_same(data := load(tmp_path), load(FRAME))
    assert noted(data, "Left out the files '1/2/3/4', 'a.csv.gz', 'c.xlsx', 'old/a.csv.gz'.")


@pytest.mark.parametrize(
    ("one", "other", "test_rows"),
    [
        ("trainData.csv", "testData.csv", 2),
        ("traindata.csv", "testdata.csv", 2),
        ("HARTrainingSet.csv", "HARTestSet.csv", 2),
        ("myTrain/a.csv", "myTest/a.csv", 2),
        ("XTrain.csv", "XTest.csv", 2),
        ("bloodCount.csv", "bloodTest.csv", 0),
        ("first.csv", "latest.csv", 0),
    ],
)
def test_words_that_run_together_name_the_splits(tmp_path, one, other, test_rows):
    write(tmp_path / one, FRAME[:4].to_csv(index=False))
    write(tmp_path / other, FRAME[4:].to_csv(index=False))
    data = load(tmp_path)
    assert (len(data.test_labels), len(data.labels)) == (test_rows, 6 - test_rows)


def test_medmnist_is_read(tmp_path):
    x, y = pixels(9, 28, 28), np.arange(9, dtype=np.uint8)[:, None] % 3
    parts = {"train": slice(5), "val": slice(5, 7), "test": slice(7, 9)}
    arrays = {
        f"{k}_{n}": v[own] for k, own in parts.items() for n, v in [("images", x), ("labels", y)]
    }
    np.savez_compressed(tmp_path / "pneumoniamnist.npz", **arrays)
    data = load(tmp_path / "pneumoniamnist.npz", clients=1)
    np.testing.assert_array_equal(data.features[:, 0], scaled(x[:5]))
    assert (data.labels.tolist(), data.test_labels.tolist()) == ([0, 1, 2, 0, 1], [1, 2])
    assert noted(data, "'val_images', 'val_labels'")


@pytest.mark.parametrize("title", ["", "A title\n"])
@pytest.mark.parametrize("again", [HEADER, HEADER.upper(), '\ufeff"client",age,town,label'])
def test_a_header_repeated_among_the_rows_is_dropped(tmp_path, title, again):
    text = title + TEXT.replace("\ntest,", f"\n{again}\ntest,")
    assert_same(data := load(path := write(tmp_path / "t.csv", text)), load(FRAME))
    assert noted(data, f"repeats the header at {path}, line {4 + bool(title)}.")
    assert_same(load(pd.read_csv(path, skiprows=title.count("\n"))), data)
    reason = refusal(write(path, text.replace("19", "")), missing="refuse")
    assert f"line {7 + bool(title)}, column 'age'" in reason


UNKNOWN_DATES = ["%b-%y", "%A, %B %d", "%d. März %Y", "%Y年%m月%d日", "%G-W%V", "%d de enero de %Y"]


@pytest.mark.parametrize("form", UNKNOWN_DATES)
def test_dates_in_an_unknown_spelling_are_not_categories(form):
    days = [day.strftime(form) for day in pd.date_range("2024-01-30", periods=3)] * 2
    assert "looks like a date" in refusal(FRAME.assign(seen=days))


@pytest.mark.parametrize("words", [["May", "June"], ["Decile 1", "Mark 2"], ["18-25", "26-40"]])
def test_words_that_only_resemble_dates_are_categories(words):
    assert f"seen={words[0]}" in load(FRAME.assign(seen=words * 3)).feature_names


def test_tensorflow_federateds_sqlite_is_refused_by_name(tmp_path):
    assert "not .sqlite" in refusal(write(tmp_path / "emnist_all.sqlite", "SQLite format 3"))

"""Figures and tables as files."""

import csv
import io
import math

import numpy as np
import pandas as pd
import pytest

from fedbound.analysis.figures.plotting import literal, two_panels
from fedbound.analysis.report import tables
from fedbound.analysis.report.export import Exports, csv_bytes, pdf_bytes
from fedbound.sim.errors import InputError


def cells(table):
    """Quoted cells as text and the others as numbers."""
    text = csv_bytes(table).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", " =1"])
def test_text_that_a_spreadsheet_would_run_is_marked_as_text(text):
    table = pd.DataFrame({text: [text, -1.5]}, index=pd.Index([text, "x"], name=text))
    marked = f"'{text}"
    assert cells(table) == [[marked, marked], [marked, marked], ["x", -1.5]]


def test_numbers_keep_every_digit_and_greek_has_a_byte_order_mark():
    values = [-(0.1 + 0.2), 5e-324, math.nan, -math.inf]
    table = pd.DataFrame({"ε": values, "n": pd.array([-1, 2, None, 4], dtype="Int64")})
    assert csv_bytes(table).startswith(b"\xef\xbb\xbf" + '"ε"'.encode())
    assert cells(table)[1:] == [[values[0], -1], [5e-324, 2], ["", ""], ["'-inf", 4]]


def test_a_table_is_printed_with_its_index_and_flat_headers():
    rows = pd.DataFrame({"S": [0.1, 0.1, 1], "loss": [1 / 3, 1 / 3, 12345.6]})
    shown = tables.printed(rows.groupby("S").agg(["mean", "sem", "count"]))
    assert shown.columns == ["S", "loss mean", "loss sem", "loss count"]
    assert shown.rows == [["0.1", "0.3333", "0", "2"], ["1", "12,346", "–", "1"]]


def test_names_are_safe_and_distinct(tmp_path):
    exports, table = Exports(tmp_path / "new"), pd.DataFrame({"x": [1]})
    for name in "../<Up>", "up", "σ", "S", "=" * 9, "é" * 300:
        exports.csv(table, "run", name)
    expected = {"run-up", "run-up-2", "run-sigma", "run-s", "run", "run-" + "e" * 60}
    assert {path.stem for path in tmp_path.rglob("*.csv")} == expected
    with pytest.raises(InputError, match="is a file"):
        Exports(tmp_path / "new" / "run.csv")


def test_a_large_table_is_exported_but_not_put_in_the_page(tmp_path):
    table = pd.DataFrame({"x": np.arange(40_000) / 7})
    assert Exports(tmp_path).csv(table, "large") == ("large.csv", None)
    assert np.array_equal(np.loadtxt(tmp_path / "large.csv", skiprows=1), table["x"])


def test_a_pdf_is_the_same_each_time_and_labels_stay_text():
    def drawn():
        with two_panels() as (figure, left, right):
            left.plot([0, 1], label=literal(r"_$\frac$"))
            right.remove()
        assert len(left.get_legend().get_texts()) == 1
        return pdf_bytes(figure, truetype=True)

    first = drawn()
    assert first.startswith(b"%PDF")
    assert b"/Type3" not in first
    assert first == drawn()

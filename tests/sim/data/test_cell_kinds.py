"""Dates, quantities, gaps, rare values and incomplete rows, read with nothing declared."""

import ast
import warnings
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedbound
from fedbound.sim.data.tables.hashing import buckets_for, hashed

from replays import keys_from
from source_files import assert_same, load, noted, refusal, write

MOMENTS = [
    datetime(2024, 2, 29, 13, 5),
    datetime(1999, 12, 31, 0, 30),
    datetime(1962, 3, 4, 12, 0),
    datetime(2031, 7, 15, 23, 59),
]
RECIPE = {"target_epsilon": 3, "rounds": 40, "local_lr": 1, "clip_norm": 1, "measure_every": 0}
RECIPE |= {"server_momentum": 0.9, "server_lr": 0.5, "noise_at": "server"}


def table(cells):
    count = len(cells)
    return pd.DataFrame({"user": range(count), "c": cells, "label": np.arange(count) % 2})


def read(cells, **keys):
    """The features of one column, by their names."""
    data = load(table(cells), **keys)
    return pd.DataFrame(data.features, columns=data.feature_names)


def assert_moments(found, moments):
    """Holds the features to the standard library's calendar."""
    years = [(m - datetime(2020, 1, 1)) / timedelta(365.2425) for m in moments]
    np.testing.assert_allclose(found["c[years since 2020]"], years, atol=1e-9)
    weekdays = found.loc[:, "c[Mon]":"c[Sun]"].to_numpy()
    np.testing.assert_array_equal(weekdays, np.eye(7)[[m.weekday() for m in moments]])
    season = np.exp(2j * np.pi * np.array([m.timetuple().tm_yday - 1 for m in moments]) / 365.25)
    waves = found["c[season cos]"] + 1j * found["c[season sin]"]
    np.testing.assert_allclose(waves * np.sqrt(2), season, atol=0.03)
    hours = np.array([m.hour + m.minute / 60 for m in moments])
    assert ("c[time]" in found) == hours.any()
    if hours.any():
        waves = found["c[time cos]"] + 1j * found["c[time sin]"]
        np.testing.assert_allclose(waves * np.sqrt(2), np.exp(2j * np.pi * hours / 24), atol=1e-9)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%S.000Z", "%Y-%m-%d %H:%M:%S+05:30"),
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%y", "%m-%d-%Y"),
        *("%b %d, %Y", "%A, %d %B %Y", "%d-%b-%y", "%d%b%Y", "%a, %d %b %Y %H:%M:%S GMT"),
        *("%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M", "%Y-%m", "%m/%Y", "%B %Y", "%Y %b"),
    ],
)
def test_dates_in_text_are_read_as_strptime_reads_them(form):
    texts = [moment.strftime(form) for moment in MOMENTS]
    expected = [datetime.strptime(text, form) for text in texts]
    expected = [m.replace(year=true.year) for m, true in zip(expected, MOMENTS, strict=True)]
    assert_moments(read(texts), expected)


def test_every_storage_of_a_moment_gives_its_wall_clock(tmp_path):
    naive = pd.Series(MOMENTS)
    zones = [m.replace(tzinfo=timezone(timedelta(hours=k))) for k, m in enumerate(MOMENTS)]
    zoned = [naive.dt.tz_localize(zone) for zone in ("Asia/Tokyo", timezone(timedelta(hours=-3)))]
    for cells in naive, naive.astype("M8[s]"), naive.astype(object), zones, *zoned:
        assert_moments(read(cells), MOMENTS)
    table(zoned[0]).to_parquet(tmp_path / "t.parquet")
    assert_same(load(tmp_path / "t.parquet"), load(table(naive)))
    table(naive.dt.date).to_parquet(tmp_path / "t.parquet")
    assert_same(load(tmp_path / "t.parquet"), load(table(naive.dt.normalize())))
    numbers = [int(f"{moment:%Y%m%d}") for moment in MOMENTS]
    assert_moments(read(numbers, times={"c": "date"}), [*naive.dt.normalize()])
    assert_moments(read(naive.dt.to_period("Q")), [*naive.dt.to_period("Q").dt.start_time])


def test_times_and_durations_are_in_hours(tmp_path):
    hours = [m.hour + m.minute / 60 for m in MOMENTS]
    table(clocks := [m.time() for m in MOMENTS]).to_parquet(tmp_path / "t.parquet")
    np.testing.assert_allclose(load(tmp_path / "t.parquet").features[:, 0], hours)
    for cells in clocks, [f"{m:%I:%M %p}" for m in MOMENTS]:
        np.testing.assert_allclose(read(cells)["c[hours]"], hours)
    spans = pd.to_timedelta([0.5, 49.25, -3, 24], "h")
    for cells in spans, spans.astype(str), pd.Series(spans.to_pytimedelta(), dtype=object):
        np.testing.assert_allclose(read(cells), [[0.5], [49.25], [-3], [24]])


def test_the_order_of_day_and_month_is_never_guessed():
    texts = ["01/02/2024", "03/04/2024"]
    assert "'01/02/2024' is ambiguous" in (reason := refusal(table(texts)))
    assert "data.day_first" in reason
    assert_moments(read(texts, day_first=True), [datetime(2024, 2, 1), datetime(2024, 4, 3)])
    assert_moments(read(texts, day_first=False), [datetime(2024, 1, 2), datetime(2024, 3, 4)])
    mixed = table(["13/02/2024", "14/02/2024", "02/15/2024"])
    assert "'02/15/2024' does not have the day first" in refusal(mixed)
    assert "'2023-02-29' is not a date" in refusal(
        table(["2023-02-27", "2023-02-28", "2023-02-29"])
    )


QUANTITIES = {
    "years": {"12years": 12, "1 Year": 1, "<5": 5, "65+ years": 65, "10-20 years": 15, "7": 7},
    "dollars": {"$1,200": 1200, "$950": 950, "-$3.50": -3.5, "($2,000)": -2000, "$1,000,000": 1e6},
    "incomes": {"Under $10,000": 1e4, "$10,000 to $19,000": 14_500, "$75,000 or more": 75_000},
    "percents": {"15%": 15, "2.5 %": 2.5, "-4%": -4, "10%-20%": 15},
    "euros": {"1.200,50 €": 1200.5, "3,5 €": 3.5, "1 000 €": 1000, "2.000 €": 2000},
}


@pytest.mark.parametrize("name", QUANTITIES)
def test_a_quantity_is_its_number_and_a_band_its_middle(name):
    cells = QUANTITIES[name]
    keys = {"units": {"c": ["$"]}} if name == "incomes" else {}  # so few would be categories
    assert read([*cells], **keys)["c"].tolist() == [*cells.values()]


def test_dollars_have_thousands_commas_even_beside_decimal_commas(tmp_path):
    path = write(tmp_path / "t.csv", "user;pay;x;label\na;$1,800;0,5;0\nb;$950;2,5;1\n")
    assert load(path).features.tolist() == [[1800, 0.5], [950, 2.5]]


def test_numbers_in_an_odd_spelling_are_read_or_refused_and_never_lost():
    plain = [f"{k}.5" for k in range(40)]
    assert read([*plain, *(f"({k}.25)" for k in range(20))])["c"].min() == -19.25
    assert read([*plain, *(f"{k}.25-" for k in range(50))])["c"].min() == -49.25
    assert "'0-' is not a number" in refusal(table([*plain, *(f"{k}-" for k in range(30))]))
    assert "'#DIV/0!' is not a number" in refusal(table([*plain, "#DIV/0!"]))


def test_two_units_never_share_a_feature():
    found = read(["500 g", "2kg", "250g", "3 KG"])
    np.testing.assert_array_equal(found["c[g]"], [500, np.nan, 250, np.nan])
    np.testing.assert_array_equal(found["c[kg]"], [np.nan, 2, np.nan, 3])
    assert found["c[in kg]"].tolist() == [0, 1, 0, 1]


def test_among_numbers_a_stray_band_is_read_and_a_stray_unit_or_word_is_refused():
    ages = [str(20 + 7 * k % 60) for k in range(199)]
    assert read([*ages, "90+"])["c"].tolist() == [*map(int, ages), 90]
    for stray in "5 kg", "unknown":
        assert f"'{stray}' is not a number" in refusal(table([*ages, stray]))
    found = read([*ages, *["unknown"] * 50])
    np.testing.assert_array_equal(found["c"], [*map(int, ages), *[np.nan] * 50])
    assert found["c=unknown"].tolist() == [0] * 199 + [1] * 50


def test_codes_that_look_like_numbers_or_quantities_stay_categories():
    for codes in ["4", "f", "r"], [f"{k}{c}" for k in range(9) for c in "ABCDEF"]:
        assert [*read(codes * 30)] == [f"c={code}" for code in sorted(codes)]


@pytest.mark.parametrize("stored", ["frame", "csv", "parquet"])
def test_rows_without_a_label_or_an_id_are_left_out(tmp_path, stored):
    frame = pd.DataFrame({"n": range(8), "x": np.arange(8) / 2, "user": [*"aabbccdd"]})
    frame["label"] = [0, 1] * 4
    holed = frame.assign(user=frame.user.mask(frame.n == 0), label=frame.label.mask(frame.n == 5))
    holed.to_csv(tmp_path / "csv.csv", index=False, na_rep="NA")
    holed.to_parquet(tmp_path / "parquet.parquet")
    data = load(holed if stored == "frame" else tmp_path / f"{stored}.{stored}")
    assert_same(data, load(frame.drop(index=[0, 5], columns="n")))
    assert noted(data, "out 1 rows with no label")
    assert noted(data, "out 1 rows with no client id")


def test_hashing_is_fixed_and_bounded():
    # By `printf ely | b2sum -l 64`, whose two words give a place and a sign each.
    words = np.frombuffer(bytes.fromhex("841a300928d2659a"), "<u4")
    places, weights = hashed(["Ely"], 100)
    assert places.tolist() == [(words // 2 % 100).tolist()]
    assert (weights > 0).tolist() == [(words % 2 == 1).tolist()]
    values, repeats = np.array([[5e4, 9e5, 2e4], [9e5, 1e3, 9e5]])
    widths = buckets_for(values, repeats, users=1e6, rows=1e6)
    assert widths[1] == 0  # its values hardly repeat
    assert 0 < 4 * 1e6 * sum(widths) < 1.01 * 2**30


def visits(count, seed):
    """A table in which each raw column has a part in the label, and that label's true log odds."""
    rng = np.random.default_rng(seed)
    when = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 17_000, count), "h")
    pay, age = rng.integers(200, 4000, count), rng.integers(0, 3, count)
    place, lacks = rng.integers(0, 120, count), rng.random(count) < 0.3
    parts = {
        "when": 1.5 * (when.day_of_week > 4) + np.cos(when.hour * np.pi / 12),
        "pay": (pay - 2100) / 1100,
        "age": 1.5 * (age == 1),
        "place": np.random.default_rng(0).normal(size=120)[place] * 1.5,
        "dose": -1.5 * lacks,
    }
    odds = sum(map(np.asarray, parts.values())) - 0.5
    columns = {
        "user": np.arange(count),
        "when": when.strftime("%d/%m/%Y %H:%M"),
        "pay": [f"${each:,}" for each in pay],
        "age": np.array(["<30", "30-64", "65+"])[age],
        "place": [f"P{each}" for each in place],
        "dose": np.where(lacks, np.nan, rng.normal(size=count)),
        "email": [f"a{k}@example.org" for k in range(count)],
        "label": odds + rng.logistic(size=count) > 0,
    }
    return pd.DataFrame(columns), odds


def trained(frame, **keys):
    with keys_from(0), warnings.catch_warnings(action="ignore"):
        return fedbound.train(frame, **RECIPE | {"cohort_size": len(frame) // 3} | keys)


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visits")
    trained(visits(6000, 1)[0], out=folder / "run")
    return fedbound.release(folder / "run", folder / "public")


def test_a_released_model_has_learnt_from_every_kind_of_column(public):
    model, (frame, odds) = fedbound.load(public), visits(5000, 2)
    score = roc_auc_score(frame.label, model.predict_proba(frame)[:, 1])
    assert score > roc_auc_score(frame.label, odds) - 0.04
    for name in "when", "pay", "age", "place", "dose":
        shuffled = frame.assign(**{name: frame[name].to_numpy()[::-1]})
        assert roc_auc_score(frame.label, model.predict_proba(shuffled)[:, 1]) < score - 0.02, name
    assert "email" not in (public / "model.json").read_text()


def test_a_row_gets_one_answer_in_any_storage_and_any_company(public, tmp_path):
    model, frame = fedbound.load(public), visits(12, 3)[0]
    frame.loc[3, ["when", "pay", "age", "place"]] = None
    expected = model.predict_proba(frame)
    frame.to_csv(tmp_path / "rows.csv")
    typed = frame.assign(
        when=pd.to_datetime(frame.when, dayfirst=True),
        pay=frame.pay.str.replace(r"\D", "", regex=True).astype(float),
    )
    for rows in tmp_path / "rows.csv", typed:
        np.testing.assert_allclose(model.predict_proba(rows), expected, rtol=1e-5)
    alone = [model.predict_proba(row)[0] for _, row in frame.iterrows()]
    np.testing.assert_allclose(alone, expected, rtol=1e-5)
    with pytest.warns(UserWarning, match="gaps for the values '€5' of column 'pay'"):
        model.predict(frame.assign(pay="€5"))
    with pytest.raises(fedbound.InputError, match="does not have the day first"):
        model.predict(frame.assign(when="12/25/2023"))


def test_one_users_dates_do_not_settle_their_order():
    frame = table([f"0{1 + k % 9}/0{1 + k % 7}/2024" for k in range(3000)] + ["25/12/2024"] * 900)
    with pytest.raises(fedbound.InputError, match="is ambiguous"):
        trained(frame.assign(user=frame.user.clip(upper=3000)))


def test_with_few_users_the_refusal_has_the_keys_that_make_it_train():
    frame = visits(90, 4)[0].drop(columns=["place", "email"])
    with pytest.raises(fedbound.InputError, match="too few") as caught:
        trained(frame)
    call = ast.parse(f"f({str(caught.value).partition(chr(10))[2]})", mode="eval").body
    keys = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    assert (keys["times"], keys["day_first"]) == ({"when": "datetime"}, True)
    assert keys["units"] == {"pay": ["$"], "age": [""]}
    assert {"when[Sat]", "pay", "age"} < {*trained(frame, **keys).feature_names}


def test_a_simulation_names_the_commonest_of_many_categories_and_hashes_the_rest():
    codes = np.concatenate([np.arange(1128).repeat(4), np.full(300, 5000)])
    found = read([f"D{code}x" for code in codes])
    assert [name for name in found if "=" in name] == ["c=D5000x"]
    assert found.shape[1] <= 513
    assert len(found.assign(code=codes).drop_duplicates()) == 1129  # one row for each value
    assert len(found.drop_duplicates()) > 1120  # and hardly any two alike


def test_without_scaling_a_gap_is_zero_in_training_and_after():
    frame = table(np.tile([1.5, np.nan, -1, 2], 500))
    run = trained(frame, scale="none", rounds=2)
    assert any("filled the gaps with 0" in note for note in run.notes)
    assert run.feature_names == ["c", "c[missing]"]
    weights, bias = (tensor.detach().numpy() for tensor in run.model.parameters())
    odds = np.exp(weights @ [0, 1] + bias)
    np.testing.assert_allclose(run.predictor.predict_proba({"c": None})[0], odds / odds.sum(), 1e-5)

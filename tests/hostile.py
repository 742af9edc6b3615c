"""Pairs of data sets that differ in one hostile user, with nothing declared, and their releases."""

import random
import warnings
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch import nn

import fedbound
from fedbound.sim.algorithm.draws import Cohort, RandomDraws

from replays import cost, counts_replayed, keys_from, rounds_replayed, statistics_replayed
from source_files import png, write_leaf
from stored_runs import contents, summary

USERS, CLIP_NORM = 300, 1e-3
TABLES = ["frame", "csv", "semicolons", "parquet"]
JOBS, WORDS = ["cook", "nurse", "pilot"], ["no", "yes"]
MARK = "zzq"  # in each word that the hostile user alone has


def many(make):
    return lambda count: [make(k) for k in range(count)]


# By name: the column that the hostile user spoils, and its cells or what makes them.
IN_A_TABLE = {
    "nothing": ("job", "cook"),
    "a rare job": ("job", f"astronaut-{MARK}"),
    "a job in capitals": ("job", "COOK"),
    "a job in each row": ("job", many(lambda k: f"{MARK}{chr(97 + k % 26)}-{'x' * (k // 26)}")),
    "a number for a job": ("job", 7),
    "no job": ("job", None),
    "a rare label": ("label", f"scurvy-{MARK}"),
    "a rare number for a label": ("label", 987654),
    "a truth value for a label": ("label", True),
    "bytes for a label": ("label", b"yes"),
    "a longer decimal": ("grade", Decimal("1.500")),
    "a number among decimals": ("grade", 1.0),
    "a label as text": ("label", "1"),
    "fractional labels": ("label", many(lambda k: k + 0.37)),
    "labels that never repeat": ("label", many(lambda k: 1000 + k)),
    "one more half": ("half", 0.5),
    "a decimal comma": ("count", "0,5"),
    "a decimal point": ("count", "0.5"),
    "a fraction among whole numbers": ("count", 0.5),
    "thousands": ("price", "1,234.5"),
    "a word among numbers": ("price", MARK),
    "a list among numbers": ("price", many(lambda k: [1.0, 2.0])),
    "a huge number": ("price", 1e29),
    "a gap": ("price", None),
    "a word among truth values": ("member", MARK),
    "a number among truth values": ("member", 2),
    "a value in an empty column": ("empty", 3.5),
    "a word in an empty column": ("empty", MARK),
    "a list in an empty column": ("empty", many(lambda k: [1.0, 2.0])),
    "a broken counter": ("seq", 10**6),
    "a fraction in a counter": ("seq", 0.5),
    "a repeated id": ("id", 5),
    "a repeated address": ("email", "a1@example.org"),
}
# The same, in a table of dates, quantities, gaps and rare values.
IN_A_RAW_TABLE = {
    "nothing new": ("when", datetime(2021, 3, 4, 5)),
    "another zone": ("when", datetime(2021, 3, 4, tzinfo=timezone(timedelta(hours=9)))),
    "a date among moments": ("when", date(2021, 3, 4)),
    "a moment as text": ("when", "4 March 2021 5:00 pm"),
    "no moment": ("when", None),
    "the end of time": ("when", datetime(9999, 12, 31)),
    "a word among moments": ("when", MARK),
    "a clock among dates": ("born", "25/12/1990 13:30"),
    "the month first": ("born", "12/25/1990"),
    "dates of every form": ("born", many(lambda k: f"{1 + k % 28}/3/1990 {k % 3}:00")),
    "a duration as text": ("wait", "1 days 02:00:00"),
    "a time among durations": ("wait", time(3)),
    "a unit of its own": ("pay", f"5 {MARK}"),
    "units of every kind": ("pay", many(lambda k: f"5 {MARK}{chr(97 + k % 26)}")),
    "a bare number among money": ("pay", 12.5),
    "money with a decimal comma": ("pay", "$1,5"),
    "a word among bands": ("band", MARK),
    "a band of its own": ("band", "97-99"),
    "a band among numbers": ("gappy", "90+"),
    "a date among numbers": ("gappy", date(2021, 3, 4)),
    "a date in an empty column": ("empty", datetime(2021, 3, 4)),
    "a rare place": ("place", MARK),
    "a place in each row": ("place", many(lambda k: f"{MARK}{k}")),
    "no label": ("label", None),
    "no id": ("user", None),
}
IN_ARRAYS = [
    "nothing",
    "rare label",
    "word label",
    "fractional labels",
    "wider",
    "huge",
    "not one-hot",
    "single precision",
    "a scalar label",
]
IN_IMAGES = ["nothing", "colour", "larger", "rare label"]


class Pair(NamedTuple):
    number: int
    reader: str
    model: str
    labels: str
    attack: str
    rows: int  # of the hostile user
    place: int
    settings: dict


def pair(number):
    pick = random.Random(number).choice
    reader = pick([*TABLES, *TABLES, "arrays", "lists", "leaf", "images"])
    attacks = IN_A_TABLE if reader in TABLES else IN_IMAGES if reader == "images" else IN_ARRAYS
    model = pick(["logistic", "mlp", "linear", "module"] if reader != "images" else ["logistic"])
    labels = pick(
        ["whole", "words"]
        + ["real"] * (model != "logistic")
        + ["one-hot"] * (reader in ("arrays", "leaf"))
    )
    settings = {
        "sampling": pick(["poisson", "poisson", "fixed"]),
        "hold_out": pick(["rows", "rows", "users"]),
        "missing": pick(["refuse", "impute"]) if reader != "images" else "refuse",
        "scale": pick(["auto", "auto", "none"]),
        "statistics_noise": pick([0.2, 0.2, 0.6]),
        "error_compensation": pick([0, 0, 0.5]),  # its server rule reads N
    }
    labels = "real" if model == "linear" else labels
    rows, place = pick([1, 3, 40, 700]), pick([0, USERS // 2, USERS])
    return Pair(number, reader, model, labels, pick(list(attacks)), rows, place, settings)


def raw_pair(number):
    """A pair of tables with dates, quantities, gaps and rare values, each attack in its turn."""
    pick, case = random.Random(-number).choice, pair(number)
    keys = {"missing": pick(["auto", "auto", "impute"]), "statistics_noise": 0.3, "scale": "auto"}
    return case._replace(
        reader=pick(TABLES),
        model=pick(["logistic", "logistic", "module"]),
        labels=pick(["whole", "words"]),
        attack=[*IN_A_RAW_TABLE][number % len(IN_A_RAW_TABLE)],
        settings=case.settings | keys,
    )


def _labels(case, rng, count):
    whole = rng.integers(0, 2, count)
    each = {"whole": whole, "words": np.array(WORDS)[whole], "one-hot": np.eye(2)[whole]}
    return each.get(case.labels, rng.normal(size=count).round(4))


def _owners(case, rng):
    """Each row's user, with the hostile one among them, and which rows are the hostile user's."""
    owners = np.arange(USERS).repeat(rng.choice([[1], [2], [1, 2, 5]][case.number % 3], USERS))
    owners = np.insert(owners, np.searchsorted(owners, case.place), [-1] * case.rows)
    return np.array([f"u{k}" for k in owners]), owners < 0


def _raw_columns(rng, ids):
    hours, users = rng.integers(0, 9000, len(ids)).tolist(), [int(name[1:]) for name in ids]
    return {
        "when": [datetime(2021, 1, 1) + timedelta(hours=hour) for hour in hours],
        "born": [f"{date(1970, 1, 1) + timedelta(hour):%d/%m/%Y}" for hour in hours],
        "wait": [timedelta(minutes=hour) for hour in hours],
        "pay": [f"${hour:,}" for hour in hours],
        "band": rng.choice(["<5", "5-20", "20+"], len(ids)),
        "gappy": np.where(rng.random(len(ids)) < 0.3, None, rng.normal(size=len(ids)).round(2)),
        "place": [f"P{user % 40}" for user in users],  # each too rare to be selected
    }


def _table(case, rng, ids, hostile):
    count, others = len(ids), np.cumsum(~hostile)
    columns = {
        "user": ids,
        "id": 3 * others,
        "seq": others,
        "email": [f"a{k}@example.org" for k in others],
        "price": (rng.integers(1000, 9000, count) / 1000 + 0.0005 * (case.number % 2)).round(4),
        "count": rng.integers(0, 9, count),
        "grade": [*map(Decimal, rng.integers(0, 2, count).tolist())],
        "half": 0.5 * (others % 10 == 0),  # as common as what a vote may not lose
        "member": rng.random(count) < 0.5,
        "empty": [None] * count,
        "job": rng.choice(JOBS, count),
        "label": _labels(case, rng, count),
    }
    if case.attack in IN_A_RAW_TABLE:
        columns = {k: columns[k] for k in ("user", "empty", "label")} | _raw_columns(rng, ids)
    cells = {name: np.asarray(values).tolist() for name, values in columns.items()}
    name, value = (IN_A_TABLE | IN_A_RAW_TABLE)[case.attack]
    values = value(case.rows) if callable(value) else [value] * case.rows
    for row, own in zip(np.flatnonzero(hostile), values, strict=True):
        cells[name][row] = own
    return cells


def _saved_table(cells, reader, folder):
    if reader in ("csv", "semicolons"):  # cell by cell, so that no cell respells another
        comma = reader == "semicolons"

        def spelt(value):
            return repr(value).replace(".", ",") if comma and isinstance(value, float) else value

        frame = pd.DataFrame({k: [*map(spelt, v)] for k, v in cells.items()}, dtype=object)
        frame.to_csv(folder / "a.csv", index=False, sep=";" if comma else ",")
        return folder / "a.csv"
    frame = pd.DataFrame(cells)
    if reader == "parquet" and bytes not in map(type, cells["label"]):  # which retypes the column
        try:
            frame.to_parquet(folder / "a.parquet")
        except (TypeError, ValueError):  # no such file can exist
            return frame
        return folder / "a.parquet"
    return frame


def _arrays(case, rng, ids, hostile):
    x, y = [*rng.normal(size=(len(ids), 3))], _labels(case, rng, len(ids)).tolist()
    if case.reader == "images":
        x = [*rng.integers(0, 256, (len(ids), 3, 3), dtype=np.uint8)]
    for k, row in enumerate(np.flatnonzero(hostile)):
        changed = {"rare label": 987654, "word label": MARK, "fractional labels": k + 0.37}
        if case.labels != "one-hot":
            y[row] = changed.get(case.attack, y[row])
        elif case.attack in ("not one-hot", "a scalar label"):
            y[row] = 1 if case.attack == "a scalar label" and case.reader == "leaf" else [1.0, 1.0]
        match case.attack:
            case "wider" if case.reader == "leaf":
                x[row] = np.append(x[row], 1)
            case "single precision" if case.reader == "lists":
                x[row] = x[row].astype(np.float32)
            case "huge":
                x[row] = x[row] * 1e20
            case "colour":
                x[row] = np.dstack([x[row], x[row].T, x[row]])
            case "larger":
                x[row] = np.tile(x[row], 2)
    return {"x": x, "y": y, "client": ids.tolist()}


def _saved_arrays(cells, reader, folder):
    x, y, ids = cells.values()
    if reader == "images":
        return pd.DataFrame({"image": [{"bytes": png(one)} for one in x], "y": y, "client": ids})
    if reader == "leaf":
        users = {}
        for row, label, name in zip(x, y, ids, strict=True):
            for part, value in zip(
                users.setdefault(name, ([], [])), (row.tolist(), label), strict=True
            ):
                part.append(value)
        return write_leaf(folder / "a.json", users)
    kinds = set(map(type, y))
    return {
        "x": np.array(x) if reader == "arrays" else x,
        "y": np.array(y) if reader == "arrays" and len(kinds) == 1 else y,
        "client": ids,
    }


def data_sets(case, folder):
    """The data without the hostile user, and then with it, as `train` takes them."""
    rng = np.random.default_rng(case.number)
    ids, hostile = _owners(case, rng)
    make, save = (_table, _saved_table) if case.reader in TABLES else (_arrays, _saved_arrays)
    cells = make(case, rng, ids, hostile)
    for side, rows in enumerate([np.flatnonzero(~hostile), range(len(ids))]):
        (own := folder / f"{case.number}-{side}").mkdir()
        yield own, save({k: [v[row] for row in rows] for k, v in cells.items()}, case.reader, own)


def _everyone(self, t):
    clients = np.arange(self.problem.clients)[None]
    return Cohort(clients, np.ones(clients.shape, bool), None)


class Outcome(NamedTuple):
    files: dict | None  # None for a refusal
    message: str
    noise: float | None = None
    tapes: tuple = (None, None, None)


def released(case, data, folder, earlier):
    """A run's release, given the noisy releases of the `earlier` one. Every user takes part."""
    keys = {"rounds": 2, "cohort_size": 30, "local_lr": 1, "clip_norm": CLIP_NORM}
    keys |= {"noise_multiplier": 0.4, "noise_at": "server"}
    keys |= {"measure_every": 0, "dtype": "float64", **case.settings}
    model = case.model
    if model == "module":
        torch.manual_seed(0)
        model = nn.LazyLinear(1 if case.labels == "real" else 2)
    try:
        return _released(case, data, model, keys, folder, earlier)
    except AssertionError:  # on its way to a refusal, a survey may ask other questions
        alone = _released(case, data, model, keys, folder / "alone", Outcome(None, ""))
        if alone.files:
            raise
        return alone


def _released(case, data, model, keys, folder, earlier):
    with (
        keys_from(case.number),
        warnings.catch_warnings(action="ignore"),
        patch.object(RandomDraws, "cohort", _everyone),
        counts_replayed(earlier.tapes[0]) as counts,
        statistics_replayed(earlier.tapes[1]) as sums,
        rounds_replayed(earlier.tapes[2]) as rounds,
    ):
        try:
            fedbound.train(data, model, out=folder / "run", **keys)
            files = contents(fedbound.release(folder / "run", folder / "public"))
        except fedbound.InputError as error:
            return Outcome(None, str(error))
    return Outcome(files, "", summary(folder / "run")["statistics_noise"], (counts, sums, rounds))


def compare(case, folder):
    """Holds the pair to the rule. Returns how near it came to the sensitivity, or the refusal."""
    outcomes = [Outcome(None, "")]
    for own, data in data_sets(case, folder):
        outcomes.append(released(case, data, own, outcomes[-1]))
        assert outcomes[1].files, (
            f"the data is refused without the hostile user: {outcomes[1].message}"
        )
    _, without, with_it = outcomes
    if with_it.files is None:
        return with_it.message
    differing = [
        str(name) for name, content in without.files.items() if with_it.files[name] != content
    ]
    assert not differing, f"the releases differ in {differing}, in {case}"
    assert MARK.encode() not in b"".join(with_it.files.values())
    counts, sums, rounds = zip(without.tapes, with_it.tapes, strict=True)
    assert abs(counts[0][0][0] - counts[1][0][0]) <= 1, "the count moved by over 1"
    spent = cost(*sums) * without.noise if sums[0] else 0
    assert spent <= 1, f"the survey's sums moved by {spent:.3g} sensitivities, in {case}"
    for one, other in zip(*sums, strict=True):
        moved = one.distance(other) / one.sensitivity
        assert moved <= 1 + 1e-9, f"a release moved by {moved:.3g} sensitivities, in {case}"
    moved = float((rounds[0][0][0] - rounds[1][0][0]).norm()) * 30 / CLIP_NORM
    assert moved <= 1 + 1e-6, f"the round's sum moved by {moved:.3g} sensitivities, in {case}"
    return spent

"""With nothing declared, one user changes no byte of a release but through the noisy releases."""

import json
import math
import os
from decimal import Decimal
from itertools import chain, islice

import numpy as np
import pandas as pd
import pytest
from hostile import IN_A_RAW_TABLE, TABLES, Outcome, compare, pair, raw_pair, released
from scipy import stats
from torch import nn

from fedbound.checks.privacy.target import Upfront
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.data import curator, labels
from fedbound.sim.data.curator import Curator, noisy_count
from fedbound.sim.data.survey import columns, poll, surveyor
from fedbound.sim.data.survey import labels as label_survey
from fedbound.sim.problems import scaling

from mutants import Fault, planted

PAIRS = int(os.environ.get("FEDBOUND_HOSTILE", 40))


@pytest.mark.parametrize("part", range(2))
def test_the_released_folders_are_identical_or_one_is_refused(part, tmp_path):
    outcomes = [compare(pair(number), tmp_path) for number in range(part, PAIRS, 2)]
    spent = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    assert len(spent) > 0.7 * len(outcomes)  # a refusal is no way out
    assert max(spent) > 0.5  # so the sensitivities are not far too large


RAW_PAIRS = int(os.environ.get("FEDBOUND_HOSTILE", len(IN_A_RAW_TABLE)))
UNREADABLE = {  # cells that no reading fits, which alone may cause a refusal
    "a word among moments",
    "the month first",
    "money with a decimal comma",
    "a date among numbers",
}


@pytest.mark.parametrize(
    "number", [pytest.param(k, marks=[pytest.mark.slow] * (k % 3 == 2)) for k in range(RAW_PAIRS)]
)
def test_dates_quantities_gaps_and_rare_values_are_held_to_the_same_rule(number, tmp_path):
    outcome = compare(case := raw_pair(number), tmp_path)
    assert case.attack in UNREADABLE or not isinstance(outcome, str), outcome
    columns_ = json.loads(next(tmp_path.glob("*-0/public/model.json")).read_text())
    found = {column["name"]: column for column in columns_["preprocessing"]["columns"]}
    kinds = [found[name]["kind"] for name in ("when", "born", "wait", "pay", "band")]
    assert kinds == ["datetime", "date", "duration", "quantity", "quantity"]
    assert (found["born"]["day_first"], found["pay"]["units"]) == (True, ["$"])
    assert found["place"]["buckets"]


def edit(function, old, new):
    return Fault(function, old, new, "")


def attack(*wanted, rows=0, **fields):
    def matches(case):
        same = all(getattr(case, name) == value for name, value in fields.items())
        return same and case.rows >= rows and (not wanted or case.attack in wanted)

    return matches


# Each with the pairs worth trying, which only saves time.
FAULTS = {
    "the count has no noise": (
        attack(),
        edit(surveyor.take_survey, "noisy_count(exact, count_epsilon, rng)", "exact"),
    ),
    "the count is of rows": (
        attack(rows=3),
        edit(surveyor.take_survey, "noisy_count(exact,", "noisy_count(len(owners),"),
    ),
    "the rules see the true N": (
        lambda case: case.settings["error_compensation"],
        edit(Simulator.now, "stated_clients", "clients"),
    ),
    "a user counts once for each value": (
        attack("a job in each row", rows=40),
        edit(poll.support, "np.sqrt(each)", "1"),
    ),
    "types are voted on by rows": (
        attack("a decimal comma", "a fraction among whole numbers", rows=40),
        edit(columns._type_tally, "np.tile(owners,", "np.tile(np.arange(len(owners)),"),
    ),
    "the types' noise is for one column": (
        attack(reader="csv"),
        edit(columns.ColumnSurvey.vote_on_types, "math.sqrt(len(asked))", "1"),
    ),
    "counters are voted on by rows": (
        attack(reader="csv", rows=40),
        edit(columns._counter_tally, "poll.users - len(firsts)", "len(values) - len(firsts)"),
    ),
    "colour is voted on by rows": (
        attack("colour", rows=3),
        edit(columns.image_feature, "np.unique(poll.owners[coloured])", "poll.owners[coloured]"),
    ),
    "the task is voted on by rows": (
        attack("fractional labels", rows=3, model="mlp", labels="whole"),
        edit(
            label_survey.vote_on_task,
            "np.unique(poll.owners, return_index=True)[1]",
            "np.arange(len(poll.owners))",
        ),
    ),
    "all categories are published": (
        attack("a rare job"),
        edit(columns.ColumnSurvey._values, "return selected", "return values.names"),
    ),
    "all classes are published": (
        attack("a rare label", model="logistic"),
        edit(label_survey.select_classes, "return selected", "return names"),
    ),
    "one word retypes all the labels": (
        attack("a rare label", reader="frame", labels="whole", model="logistic"),
        edit(labels._are_text, "given.converted is None or public is None", "True"),
    ),
    "one user makes the labels several": (
        attack("not one-hot", labels="one-hot", model="module"),
        edit(poll.require_several, "< 2", "< 0"),
    ),
    "rare values are counted by rows": (
        attack("a place in each row", rows=40),
        edit(
            columns._rare_tally, "np.unique(owners, return_index=True)[1]", "np.arange(len(owners))"
        ),
    ),
    "all units are published": (
        attack("a unit of its own"),
        edit(
            columns.ColumnSurvey._values,
            "return selected",
            'return values.names if key == "units" else selected',
        ),
    ),
    "one user's clock gives every date a time of day": (
        attack("a clock among dates"),
        edit(columns.ColumnSurvey.vote_on_types, "kinds_of(tally, margin)", "kinds_of(tallies, 0)"),
    ),
    "a bound from the raw rows": (
        lambda case: case.reader in TABLES and case.attack == "a huge number",
        edit(
            scaling._scalings, "high=high", "high=np.nanmax(columns.values[:, :count], 0).tolist()"
        ),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_it(name, tmp_path):
    worth_trying, *edits = FAULTS[name]
    cases = chain(map(pair, range(20_000)), map(raw_pair, range(2_000)))
    tried = [*islice(filter(worth_trying, cases), 12)]
    with planted(*edits), pytest.raises(AssertionError, match=r"moved by|releases differ"):
        [compare(case, tmp_path) for case in tried]


@pytest.mark.parametrize("epsilon", [0.05, 1])
def test_the_count_has_the_discrete_laplace_law(epsilon):
    rng = np.random.default_rng(0)
    noise = np.array([noisy_count(500, epsilon, rng) for _ in range(20_000)]) - 500
    edges = np.unique(stats.dlaplace.ppf(np.linspace(0.02, 0.98, 12), epsilon))
    chances = np.diff([0, *stats.dlaplace.cdf(edges, epsilon), 1])
    assert stats.chisquare(np.bincount(edges.searchsorted(noise)), 20_000 * chances).pvalue > 0.001


@pytest.mark.parametrize("values", [1, 30, curator.MOST_VALUES])
@pytest.mark.parametrize("sigma", [1e-3, 5])
def test_a_users_own_values_pass_with_at_most_the_chance_allowed(values, sigma):
    own = poll.support(np.zeros(values, int), np.arange(values), values)
    threshold = Curator(sigma, None).threshold(3, 0.25, 1e-6)
    each = stats.norm.sf(threshold, own, sigma * math.sqrt(3 / 0.25))
    assert 3 * each.sum() <= 1e-6
    assert values < curator.MOST_VALUES or sigma < 1 or 3 * each.sum() > 5e-7


def test_a_user_with_too_many_values_supports_none():
    count = curator.MOST_VALUES + 1
    assert not poll.support(np.zeros(count, int), np.arange(count), count).any()


def test_a_selection_passes_a_value_as_often_as_the_gaussian_tail_says():
    rng, names = np.random.default_rng(0), map(str, range(20_000))
    threshold = Curator(2, rng).threshold(1, 0.25, 1e-6)
    (passed,) = Curator(2, rng).select([dict.fromkeys(names, threshold - 4)], 0.25, 1e-6)
    assert len(passed) / 20_000 == pytest.approx(stats.norm.sf(1), abs=0.01)


def test_what_is_left_of_a_budget_never_adds_up_to_more():
    for budget in np.random.default_rng(0).uniform(0.1, 20, 2000):
        upfront = Upfront.of(0.03 * budget, 1e-6)
        assert budget * (1 - 1e-15) < upfront.left_of(budget) + upfront.epsilon <= budget


def same_or_refused(one, other, folder, model="logistic", **settings):
    """Two data sets' releases, given the same noisy releases. Returns the second's refusal."""
    case = pair(0)._replace(model=model, settings={"statistics_noise": 0.2} | settings)
    (folder / "a").mkdir(parents=True)
    first = released(case, one, folder / "a", Outcome(None, ""))
    second = released(case, other, folder / "b", first)
    assert first.files
    assert second.files in (None, first.files)
    return second.message


def table(users, **columns):
    return pd.DataFrame({"user": range(users), "x": 1, "label": np.arange(users) % 2} | columns)


def test_no_exact_tally_decides_whether_an_empty_column_stays(tmp_path):
    keys = {"missing": "impute", "scale": "none", "classes": [0, 1], "statistics_noise": 4}
    for users in range(143, 149):
        pair_ = (table(count, empty=np.nan) for count in (users, users + 1))
        assert not same_or_refused(*pair_, tmp_path / str(users), clients=145, **keys)


def test_no_exact_tally_decides_the_published_mark(tmp_path):
    one, other = (table(n, x=0.5 * (np.arange(n) >= 270)) for n in (300, 301))
    assert not same_or_refused(one, other, tmp_path, classes=[0, 1], statistics_noise=9)


@pytest.mark.parametrize(
    ("column", "usual", "odd"),
    [
        ("label", [False, True], 1.0),
        ("label", ["0", "1"], b"7"),
        ("label", [Decimal(0), Decimal(1)], Decimal("1.000")),
        ("x", [Decimal(0), Decimal(1)], Decimal("1.5")),
    ],
)
def test_one_cells_type_renames_no_other_cell(tmp_path, column, usual, odd):
    frame = table(301, **{column: pd.Series([odd, *usual * 150], dtype=object)})
    assert not same_or_refused(frame[1:], frame, tmp_path, category_columns=["x"])


def test_one_users_file_does_not_set_the_order_of_the_columns(tmp_path):
    frame = table(301, z=2)
    for folder in "ab":
        (tmp_path / folder).mkdir()
        frame[1:].to_csv(tmp_path / folder / "u1.csv", index=False)
    frame[:1].iloc[:, ::-1].to_csv(tmp_path / "b" / "u0.csv", index=False)
    assert "its header" in same_or_refused(tmp_path / "a", tmp_path / "b", tmp_path / "out")


class Odds(nn.Linear):
    def forward(self, x):
        odds = super().forward(x).exp()
        return odds / odds.sum(1, keepdim=True)


def test_one_users_overflow_does_not_hide_that_outputs_are_probabilities(tmp_path):
    frame, module = table(301, x=[1e5] + [1] * 300), Odds(1, 2)
    nn.init.ones_(module.weight)
    assert not same_or_refused(frame[1:], frame, tmp_path, module)

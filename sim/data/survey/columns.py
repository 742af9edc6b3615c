"""A private survey of a table's columns: which are features, of what type, with which categories.

Each user's ballot depends on its own cells alone, whatever type the other users give the column.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbound.sim.compute.progress import each_of
from fedbound.sim.config.data import Data
from fedbound.sim.data import limits
from fedbound.sim.data.curator import Array
from fedbound.sim.data.images import in_colour
from fedbound.sim.data.names import categories, coded, is_text, ordered, plain_whole, tidy
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import Coded, Flags, Integers, first, listed, quoted
from fedbound.sim.data.survey.poll import COMMON, Poll, require_several, shared_values, support
from fedbound.sim.data.tables import numerals
from fedbound.sim.data.tables.cells import (
    DECIMAL_MARKS,
    NONE,
    NOTABLE_GAPS,
    Cell,
    cell_types,
    day_first_by_column,
    either,
    kinds_of,
)
from fedbound.sim.data.tables.column import Column, floats, is_numeric
from fedbound.sim.data.tables.counters import is_counter, is_named_as_id
from fedbound.sim.data.tables.features import COUNTER
from fedbound.sim.data.tables.hashing import buckets_for
from fedbound.sim.data.tables.quantities import read_quantities, usable_units
from fedbound.sim.data.tables.roles import folded
from fedbound.sim.data.tables.times import holds_times
from fedbound.sim.errors import InputError

# A counter is a column in which over this share of the users' first values follow another user's.
_IN_SEQUENCE = 0.6
_SEQUENCE_SENSITIVITY = 3 - _IN_SEQUENCE  # a new user can follow one user, and precede two
_ORDER = "the order of day and month"
_MOST_ROWS = 1_000  # of one user, that count towards the table's size
_KINDS = ["number", "category", "quantity", "date", "datetime", "time", "duration"]


def holds_plain_numbers(column: Column, owners: Integers, mark: str | None) -> bool:
    """Whether a column has only plain numbers, and none with another decimal mark than `mark`.

    A column in which just one user has such cells is refused. `mark` is None if it is declared.
    """
    if not (is_text(column.cells) or holds_times(column.cells)):
        return not pa.types.is_dictionary(column.cells.type)
    other = {".": Cell.COMMA, ",": Cell.POINT, None: Cell.WORD}[mark]
    types = cell_types(column)[0]
    odd = (types >= Cell.WORD) | (types == other)
    shown = quoted(column.cells[first(odd)].as_py())
    require_several(odd, owners, column.where, f"{shown} is not a number like the column's others")
    return not odd.any()


def image_feature(poll: Poll, column: Column) -> Feature:
    """Images are taken as grey unless clearly some users have one in colour."""
    coloured = in_colour(column.cells[: len(poll.owners)], column.where)
    tally = np.array([float(len(np.unique(poll.owners[coloured])))])
    subject = "whether the images are in colour"
    colour = poll.vote("colour", tally, 1, lambda seen, margin: seen[0] > margin, lambda _: subject)
    poll.suggested["image_channels"] = channels = 3 if colour else 1
    return Feature(name=column.name, kind="image", width=channels)


class ColumnSurvey:
    """The questions about one table's columns, in the order in which they are asked."""

    def __init__(self, poll: Poll, columns: list[Column], spec: Data, notes: list[str]):
        self._poll, self._spec, self._notes = poll, spec, notes
        self._all, self._columns = columns, {column.name: column for column in columns}
        # The fields of each column's `Feature`, as far as they are settled.
        self._found: dict[str, dict[str, Any]] = {
            c.name: dict(
                c.known or Feature(name=c.name, kind="category" if c.is_category else "number")
            )
            for c in columns
        }
        self._fractional: set[str] = set()
        self._bounded = {folded(name.partition("[")[0]) for name in spec.bounds or ()}
        self._bounded |= {folded(name) for name in spec.bounds or ()}  # and so meant as features

    def vote_on_types(self, label: Column | None, separator: str, flags_gaps: bool) -> str | None:
        """Find each column's kind, its mark and its order of dates. Returns the label's mark.

        Without a clear vote a column is taken to hold numbers, and is refused if it does not. With
        `flags_gaps`, a column that clearly has gaps gets a feature that says where they are.
        """
        poll, spec = self._poll, self._spec
        asked = [c for c in self._all if not c.is_category] + ([label] if label else [])
        tallies = np.array(each_of(lambda column: _type_tally(column, poll.owners), asked))
        unusual, fills = numerals.OTHER[numerals.usual_mark(separator)], spec.missing != "refuse"
        optional = [
            not (spec.feature_columns or c.known or folded(c.name) in self._bounded) for c in asked
        ]

        def rule(tally: Array, margin: float) -> Integers:
            # Where gaps are filled a sparse column is of use, and an empty one does no harm.
            mostly = tally[:, Cell.GAP] > margin + poll.stated_users / 2 * fills
            answers: list[Any] = [
                [*map(_KINDS.index, kinds_of(tally, margin))],
                mostly & ~(tally[:, Cell.NUMBER :] > margin).any(1) & optional,
                either(tally, margin, Cell.POINT, Cell.COMMA),
                either(tally, margin, Cell.DAY_FIRST, Cell.MONTH_FIRST),
                tally[:, Cell.GAP] > max(margin, NOTABLE_GAPS * poll.stated_users),
            ]
            return np.stack(answers, 1)

        def subjects(exact: Integers) -> list[list[str]]:
            """The label's type is no question, and an empty column may stay if gaps are filled."""
            named = []
            for column, (_, empty, mark, _, _) in zip(asked, exact, strict=True):
                kind = f"the type of {quoted(column.name)}" * (column is not label)
                kind *= column.known is None
                marks = "the decimal mark" * (
                    DECIMAL_MARKS.get(mark) == unusual and not spec.decimal
                )
                order = _ORDER * (spec.day_first is None and column is not label)
                named.append([kind, kind * (not (empty and fills)), marks, order, ""])
            return named

        answers = poll.vote("types", tallies, math.sqrt(len(asked)), rule, subjects)
        kinds, empties, marks, orders, gaps = map(list, zip(*answers, strict=True))
        marks, orders = (
            [*map(DECIMAL_MARKS.get, marks)],
            day_first_by_column(orders, spec.day_first),
        )
        common = min(found) if len(found := set(filter(None, marks))) == 1 else None
        if "the decimal mark" in poll.unclear:
            poll.suggested["decimal"] = unusual
        if _ORDER in poll.unclear:
            poll.suggested["day_first"] = any(orders)
        for k, column in enumerate(asked[: len(asked) - bool(label)]):
            name, kind = column.name, column.known.kind if column.known else _KINDS[kinds[k]]
            self._found[name]["kind"] = kind
            if kind in ("number", "quantity"):
                self._found[name]["decimal"] = marks[k] or common
            if kind in ("date", "datetime"):
                self._found[name]["day_first"] = orders[k]
            if kind != "category":
                self._found[name]["flags_gaps"] = bool(flags_gaps and gaps[k])
            self._fractional |= {name} if marks[k] else set()
            if empties[k]:
                self._leave_out(name, f"Left out column {quoted(name)}, which is nearly empty.")
        return marks[-1] or common if label else None

    def vote_on_counters(self) -> None:
        """Leave out the columns that only number the rows.

        One that is named like an id stays only if its values clearly repeat. Any other is left out
        only if its values clearly run on from user to user.
        """
        poll = self._poll
        asked = [
            column
            for column in self._open("number")
            if column.name not in self._fractional and folded(column.name) not in self._bounded
        ]
        if not asked:
            return
        sensitivity = math.sqrt(len(asked))
        by_name = np.array([is_named_as_id(column.name) for column in asked])
        tallies = np.array(
            [_counter_tally(c, poll, is_id) for c, is_id in zip(asked, by_name, strict=True)]
        )
        # A sequence that might just show would give a model that varies in shape from run to run.
        safe = poll.margin("counters", len(asked), sensitivity, safe=True)
        shows = poll.stated_users * (1 - _IN_SEQUENCE) / _SEQUENCE_SENSITIVITY > safe

        def rule(tally: Array, margin: float) -> Flags:
            return np.where(by_name, tally <= margin, shows & (tally > safe / 2))

        subjects = [f"whether {quoted(column.name)} is an id" for column in asked]
        counters = poll.vote("counters", tallies, sensitivity, rule, lambda _: subjects)
        for column, counts in zip(asked, counters, strict=True):
            name = quoted(column.name)
            if counts:
                self._leave_out(column.name, COUNTER.format(name))
            elif is_counter(column, len(poll.owners)):
                self._notes.append(
                    f"Warning: column {name} looks like row numbers, but that does not show "
                    "through the noise, so it is a feature. Add it to data.ignore_columns."
                )

    def select_values(self) -> None:
        """Select the categories, the units and the common bands that are not declared."""
        poll, rows = self._poll, len(self._poll.owners)
        worded, measured = self._open("category"), self._open("quantity")
        values = each_of(lambda column: _words_of(column, rows), worded)
        values += [each for column in measured for each in _units_and_bands(column, rows)]
        if not values:
            return
        selected, exact, safe = poll.select(
            "categories", values, poll.owners, limits.NAMED_CATEGORIES
        )
        each = zip(values, selected, exact, strict=True)
        for column in worded:
            self._found[column.name]["categories"] = self._values(
                "categories", column.name, *next(each), safe
            )
        for column in measured:
            units = usable_units(self._values("units", column.name, *next(each), safe))
            self._found[column.name] |= {"units": units, "categories": next(each)[1]}
            if not units:
                self._found[column.name] |= {"kind": "category", "flags_gaps": False}

    def count_rare_values(self) -> None:
        """Give hashed features to the columns in which many users share unselected values."""
        poll = self._poll
        if not (asked := self._open("category")):
            return
        tallies = [_rare_tally(c, self._found[c.name]["categories"], poll.owners) for c in asked]
        size = np.minimum(np.bincount(poll.owners), _MOST_ROWS).sum() / _MOST_ROWS
        noisy, margin = poll.count("rare", np.append(tallies, size), math.sqrt(len(asked) + 1))
        values, repeats = noisy[:-1].reshape(-1, 2).T
        rows = max(noisy[-1] * _MOST_ROWS, poll.stated_users)
        widths = buckets_for(values, repeats * (repeats > margin), poll.stated_users, rows)
        for column, buckets in zip(asked, widths, strict=True):
            self._found[column.name]["buckets"] = buckets

    def features(self) -> list[Feature]:
        """Return how to read each column, leaving out those that would give no feature."""
        poll, features = self._poll, [*map(self._feature, self._columns.values())]
        for feature in features:
            if not feature.names:
                name = feature.name
                self._leave_out(name, f"Left out column {quoted(name)}, whose values are too rare.")
        features = [feature for feature in features if feature.names]
        if poll.unclear:
            poll.suggested["feature_columns"] = list(self._columns)
            if times := {f.name: f.kind for f in features if f.kind in _KINDS[3:]}:
                poll.suggested["times"] = times
        return features

    def _open(self, kind: str) -> list[Column]:
        """Return the columns of this kind about which the config does not say enough."""
        columns = (c for c in self._columns.values() if not (c.declared or c.known))
        return [column for column in columns if self._found[column.name]["kind"] == kind]

    def _values(
        self, key: str, name: str, values: Coded, selected: list[str], exact: Array, safe: float
    ) -> list[str]:
        """Return the selected values of a column, which the config's `key` could have declared.

        The exact supports only decide whether the run is refused, and what its owner is told.
        """
        poll, shared = self._poll, shared_values(self._poll.owners, values)
        if ((exact >= COMMON * poll.users) & (exact < safe)).any():
            poll.unclear.append(f"the {key} of {quoted(name)}")
            selected = shared
        if selected and (declarable := usable_units(shared) if key == "units" else shared):
            poll.suggested.setdefault(key, dict(getattr(self._spec, key) or {}))[name] = declarable
        lost = sorted(set(shared) - set(selected))
        if exact[np.isin(values.names, lost)].sum() > COMMON * poll.users:
            self._notes.append(
                f"Warning: too few users have {listed(lost, 4)} in column {quoted(name)} for a "
                "feature of their own, so they share hashed features or get none. If they are "
                f"public, list them in data.{key}, which in Python is `{key}={{column: values}}`."
            )
        return selected

    def _feature(self, column: Column) -> Feature:
        found = self._found[column.name]
        if column.declared:
            found["categories"] = [*map(tidy, column.declared)]
        elif found["kind"] == "number" and column.holds_lists and (filled := ~column.gaps()).any():
            require_several(filled, self._poll.owners, column.where, "holds a list")
            width = max(1, len(column.cells[first(filled)]))
            found |= {"kind": "vector", "width": width, "decimal": None}
        return Feature.model_validate(found)

    def _leave_out(self, name: str, note: str) -> None:
        del self._columns[name]
        self._notes.append(note)


def _type_tally(column: Column, owners: Integers) -> Array:
    """Return the support of each type of cell, which one user moves by a norm of at most 1."""
    types = cell_types(column)[:, : len(owners)]
    types = types[(types != NONE).any(1)]
    return support(np.tile(owners, len(types)), types.ravel(), len(Cell))


def _units_and_bands(column: Column, rows: int) -> list[Coded]:
    """Return each training row's unit, and its whole text unless that is a plain number."""
    if not is_text((column := column.at(np.arange(rows))).cells):  # only noise can have led here
        raise InputError(f"{column.where(0)}: the vote on this column went astray. Run again.")
    names, codes = _spellings(column)
    plain = np.logical_or(*numerals.fitting(column.cells).values())
    return [read_quantities(column.cells).units, Coded(names, np.where(plain, -1, codes))]


def _spellings(column: Column) -> Coded:
    """Return the values of a column, with −1 for a gap."""
    codes, filled = np.full(len(column.cells), -1), np.flatnonzero(~column.gaps())
    names, codes[filled] = coded((present := column.at(filled)).cells, present.where)
    return Coded(names, codes)


def _rare_tally(column: Column, selected: list[str], owners: Integers) -> list[int]:
    """Count the unselected values in the users' first rows, and the further users who have them.

    One user adds at most 1, and to just one of the two counts.
    """
    firsts = _spellings(column.at(np.unique(owners, return_index=True)[1]))
    names = np.array([*map(plain_whole, firsts.names), ""], object)[firsts.codes]
    common = {*selected, ""}
    rare = [name for name in names if name not in common]
    return [len(set(rare)), len(rare) - len(set(rare))]


def _words_of(column: Column, rows: int) -> Coded:
    """The training rows' values, with −1 for a gap. It refuses what a simulation would."""
    filled = np.flatnonzero(~column.gaps()[:rows]) if column.may_lack else np.arange(rows)
    present, codes = column.at(filled), np.full(rows, -1)
    if not len(filled):
        return Coded([], codes)
    if present.holds_categories:
        names, codes[filled] = coded(present.cells, present.where, present.gap_cure)
    elif is_text(present.cells):
        # A number among words is one more value.
        words = np.flatnonzero(cell_types(present)[0] >= Cell.TRUTH)
        checked = present.at(words) if len(words) else present
        cure, gap_cure = present.cure, present.gap_cure
        numerals.require_words(checked.cells, numerals.MARKS, checked.where, cure, gap_cure)
        names, codes[filled] = categories(present.cells, present.where, cure, [], gap_cure)
    else:
        raise InputError(
            f"{present.where(0)}: holds {present.cells.type}, which is neither numbers nor text. "
            "Convert it, or add it to data.ignore_columns."
        )
    plain, places = ordered([*map(plain_whole, names)], np.arange(len(names)))  # 3.0 is 3
    return Coded(plain, np.append(places, -1)[codes])


def _counter_tally(column: Column, poll: Poll, named_as_id: bool) -> float:
    """A tally that one user moves by at most 1, from each user's least and largest whole number.

    For a column named like an id it counts the users whose least value is not theirs alone. For any
    other it is positive if most users' least values come just after someone's least or largest.
    """
    cells, values = column.cells[: len(poll.owners)], np.full(len(poll.owners), np.nan)
    if is_text(cells):
        whole = pc.match_substring_regex(cells, r"^-?\d{1,15}([.,]0{1,2})?$").to_numpy()
        values[whole] = floats(pc.replace_substring(cells.filter(whole), ",", "."))
    elif is_numeric(cells.type):
        numbers = floats(cells)
        is_whole = (numbers == np.round(numbers)) & (np.abs(numbers) < 1e15)
        values = np.where(is_whole, numbers, np.nan)
    least, largest = np.full((2, poll.users), np.nan)
    np.fmin.at(least, poll.owners, values)
    np.fmax.at(largest, poll.owners, values)
    firsts = np.unique(least[~np.isnan(least)])
    if named_as_id:
        return float(poll.users - len(firsts))
    following = np.isin(firsts - 1, np.concatenate([firsts, largest])).sum()
    return float(following - _IN_SEQUENCE * poll.users) / _SEQUENCE_SENSITIVITY

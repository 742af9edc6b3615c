"""Which column of a table is the label, which the client, and which are features."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fedbound.sim.config.data import Data
from fedbound.sim.data.names import tidy
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import listed, quoted
from fedbound.sim.data.tables.quantities import unit_name
from fedbound.sim.errors import InputError

# Names that need no key. Those of a later group count only if no earlier one is there.
LABELS = (("label", "labels", "target", "class"), ("y", "character"))
CLIENTS = (("client", "clientid"), ("writerid", "userid", "user"))


class Roles(NamedTuple):
    """Places in the header."""

    label: int
    client: int | None
    features: list[int]
    categories: dict[int, list[str] | None]  # with their values, if declared
    known: dict[int, Feature]  # the columns that are declared to hold times or quantities


def folded(name: str) -> str:
    return " ".join(tidy(name).casefold().split())


def bare(name: str) -> str:
    """`Client ID`, `client_id` and NumPy's `# client_id` are one name."""
    return re.sub(r"[\s_#.-]", "", folded(name))


def assign(names: Sequence[str], spec: Data, origin: object, notes: list[str]) -> Roles:
    header = Header(names, origin)
    chosen = header.find_all(spec.feature_columns, "feature_columns")
    ignored = header.find_all(spec.ignore_columns, "ignore_columns")
    categories = dict.fromkeys(header.find_all(spec.category_columns, "category_columns"))
    categories |= {header.find(k, "categories"): v for k, v in (spec.categories or {}).items()}
    label = header.find(spec.label_column, "label_column") if spec.label_column else None
    client = header.find(spec.client_column, "client_column") if spec.client_column else None
    taken = Counter(k for k in (*chosen, *ignored, label, client) if k is not None)
    if twice := [names[k] for k, count in taken.items() if count > 1]:
        raise InputError(
            f"{origin}: column {quoted(twice[0])} is given twice in [data], but can be only one "
            "of the label, the client, a feature and ignored. Name it once."
        )
    if label is None:
        label = header.usual(LABELS, {*taken, *_coordinates(names)}, "label_column")
        if label is None:
            raise InputError(
                f"{origin}: no column is named 'label'. Set data.label_column to the one that "
                f"holds the classes; the columns are {listed(names, 20)}."
            )
        notes.append(f"Took column {quoted(names[label])} as the label.")
    if client is None:
        client = header.usual(CLIENTS, {*ignored, label}, "client_column")
        if client is not None and client in chosen:
            raise InputError(
                f"{origin}: column {quoted(names[client])} names the clients, so it cannot be a "
                "feature. Remove it from data.feature_columns, or set data.client_column."
            )
        if client is not None and spec.client_column == "":
            ignored, client = [*ignored, client], None
        elif client is not None:
            notes.append(f"Took column {quoted(names[client])} as the client.")
    rest = [k for k in range(len(names)) if k not in (label, client)]
    features = chosen or sorted(set(rest) - set(ignored))
    if unused := sorted(set(rest) - set(features)):
        notes.append(f"Left out the unused columns {listed([names[k] for k in unused])}.")
    used = Counter(names[k] for k in (*features, label, client) if k is not None and names[k])
    if twice := [name for name, count in used.items() if count > 1]:
        raise InputError(f"{origin}: two columns are named {quoted(twice[0])}. Rename one.")
    if categories.get(label):
        raise InputError(f"{origin}: {quoted(names[label])} is the label. Declare data.classes.")
    known = {}
    for name, kind in (spec.times or {}).items():
        k = header.find(name, "times")
        known[k] = Feature(name=names[k], kind=kind, day_first=spec.day_first)
    for name, units in (spec.units or {}).items():
        k, units = header.find(name, "units"), [*dict.fromkeys(map(unit_name, units))]
        known[k] = Feature(name=names[k], kind="quantity", units=units)
    if odd := [names[k] for k in known if k in (label, client)]:
        raise InputError(f"{origin}: data.times and data.units are for features, not {odd[0]!r}.")
    return Roles(label, client, features, categories, known)


def _coordinates(names: Sequence[str]) -> list[int]:
    """A y that stands after x and before more columns is a position, more likely than a label."""
    keys = [key if key not in CLIENTS[0] + CLIENTS[1] else "" for key in map(bare, names)]
    return [
        k for k in range(1, len(keys)) if keys[k - 1 : k + 1] == ["x", "y"] and any(keys[k + 1 :])
    ]


class Header:
    def __init__(self, names: Sequence[str], origin: object):
        self._names, self._origin = names, origin
        self._places: dict[str, list[int]] = {}
        for k, name in enumerate(names):
            self._places.setdefault(folded(name), []).append(k)

    def find_all(self, wanted: list[str] | None, key: str) -> list[int]:
        return [self.find(name, key) for name in wanted or []]

    def find(self, wanted: str, key: str) -> int:
        """In any case and spacing, unless the exact name is needed to tell two columns apart."""
        alike = self._places.get(folded(wanted), [])
        found = [k for k in alike if self._names[k] == tidy(wanted)] or alike
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{self._origin}: two columns are named {quoted(wanted)} (data.{key}). Rename one."
            )
        close = difflib.get_close_matches(folded(wanted), self._places, n=1)
        hint = f"Did you mean {quoted(self._names[self._places[close[0]][0]])}? " if close else ""
        raise InputError(
            f"{self._origin}: there is no column {quoted(wanted)} (data.{key}). "
            f"{hint}The columns are {listed(self._names, 20)}."
        )

    def usual(self, groups: Sequence[Sequence[str]], taken: set[int], key: str) -> int | None:
        for group in groups:
            found = [k for k, n in enumerate(self._names) if bare(n) in group and k not in taken]
            if len(found) > 1:
                raise InputError(
                    f"{self._origin}: any of {listed([self._names[k] for k in found])} could be "
                    f"the {key.replace('_', ' ')}. Set data.{key}."
                )
            if found:
                return found[0]
        return None

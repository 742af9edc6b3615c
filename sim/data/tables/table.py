"""Tables, whatever they were stored as, to a source. One set of rules serves them all."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedbound.sim.config.data import Data
from fedbound.sim.data import limits
from fedbound.sim.data.images import holds_images
from fedbound.sim.data.names import MISSING, client_ids, tidy
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import (
    Flags,
    LabelCells,
    Source,
    Where,
    first,
    in_parts,
    listed,
    quoted,
)
from fedbound.sim.data.tables.column import Column
from fedbound.sim.data.tables.counters import is_saved_index
from fedbound.sim.data.tables.features import COUNTER
from fedbound.sim.data.tables.roles import Roles, assign, folded
from fedbound.sim.errors import InputError

_MANY_LACKING = 0.1  # the share of the rows whose loss deserves a warning


class Table(NamedTuple):
    origin: object
    names: list[str]
    columns: list[pa.ChunkedArray]
    where: Where
    separator: str = ""  # of a text file; other tables have types of their own
    constants: tuple[str, ...] = ()  # the columns that its folders' names gave
    converted: Mapping[str, Flags] = {}  # by name, as in a `Column`

    @property
    def rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def with_constants(self, values: Mapping[str, str | None]) -> "Table":
        """With a column for each of the values, unless it has one of that name."""
        taken = set(map(folded, self.names))
        new = {name: value for name, value in values.items() if folded(name) not in taken}
        cells = [pa.repeat(pa.scalar(value, pa.string()), self.rows) for value in new.values()]
        columns = [*self.columns, *(pa.chunked_array([one]) for one in cells)]
        names = tuple(map(tidy, new))
        return self._replace(names=[*self.names, *names], columns=columns, constants=names)


def from_tables(train: list[Table], test: list[Table], spec: Data, notes: list[str]) -> Source:
    """Takes the columns out of the tables, so that each is freed once it is converted."""
    sizes = [table.rows for table in (*train, *test)]
    train_rows, head = sum(sizes[: len(train)]), train[0]
    if not train_rows:
        raise InputError(f"{head.origin}: there are no rows of data. Export the table again.")
    limits.check_shape((sum(sizes), len(head.names)), head.origin)
    forms = [([*filter(None, table.names)], table.separator) for table in train]
    others = [table.origin for table, form in zip(train, forms, strict=True) if form != forms[0]]
    uneven = f"{others[0]}: its header or separator is not that of {head.origin}" if others else ""
    columns = _joined([*train, *test])
    roles = assign(head.names, spec, head.origin, notes)
    for k, declared in roles.categories.items():
        columns[k] = columns[k]._replace(is_category=True, declared=declared)
    for k, known in roles.known.items():
        columns[k] = columns[k]._replace(known=known)
    test_rows = sum(sizes) - train_rows
    if spec.missing != "refuse" and (lacking := _lacking(columns, roles, spec, notes)).any():
        if lacking[:train_rows].all():
            raise InputError(
                f"{head.origin}: no row has both a label and a client id. Check data.label_column "
                "and data.client_column."
            )
        kept, test_rows = np.flatnonzero(~lacking), int((~lacking[train_rows:]).sum())
        for k, column in enumerate(columns):
            columns[k] = column.at(kept)._replace(numbers=kept)

    label = columns[roles.label]
    labels = LabelCells(
        label.cells,
        label.where,
        label.cure,
        as_spelt=label.is_category,
        separator=head.separator,
        name=label.name,
        typed=not head.separator and label.name not in head.constants,
        converted=label.converted,
    )
    clients = None
    if roles.client is not None:
        clients = client_ids(columns[roles.client].cells, columns[roles.client].where, notes)
    columns = [columns[k]._replace(may_lack=spec.missing != "refuse") for k in roles.features]
    return Source(_candidates(columns, spec, notes), labels, clients, test_rows, uneven=uneven)


def _lacking(columns: list[Column], roles: Roles, spec: Data, notes: list[str]) -> Flags:
    """Return which rows have no label or no client id, each by its own cells.

    A word such as NA counts as none, unless the config says that it may be a class or an id.
    """
    label = columns[roles.label]
    is_class = any(name.lower() in MISSING for name in spec.classes or ())
    asked = {"label": label._replace(is_category=label.is_category or is_class)}
    if roles.client is not None:
        as_spelt = spec.exact_ids or spec.missing != "auto"
        asked["client id"] = columns[roles.client]._replace(is_category=as_spelt)
    lacking = np.zeros(len(label.cells), bool)
    for what, column in asked.items():
        if (gaps := column.gaps()).any():
            start = "Warning: left" if gaps.mean() > _MANY_LACKING else "Left"
            place = column.shown(first(gaps))
            notes.append(f"{start} out {gaps.sum():,} rows with no {what}, such as {place}.")
            lacking |= gaps
    return lacking


def _candidates(columns: list[Column], spec: Data, notes: list[str]) -> list[Column]:
    """The columns that may become features, going by their names and types alone."""
    if images := [column for column in columns if holds_images(column.cells)]:
        if len(images) > 1:
            raise InputError(
                f"{spec.source}: the columns {listed([c.name for c in images])} all hold images. "
                "Name one in data.feature_columns."
            )
        if others := [column.name for column in columns if column is not images[0]]:
            notes.append(f"Left out the columns {listed(others)}; the images are the features.")
        if channels := spec.image_channels:
            known = Feature(name=images[0].name, kind="image", width=channels)
            return [images[0]._replace(known=known)]
        return images
    kept = []
    for column in columns:
        if (
            spec.feature_columns
            or (column.name and column.is_category)
            or not is_saved_index(column.name)
        ):
            kept.append(column)
        elif column.name:
            notes.append(COUNTER.format(quoted(column.name)))
        else:
            notes.append(
                "Left out a column with no name, as saved row numbers have; name it to use it."
            )
    return kept


def _joined(tables: Sequence[Table]) -> list[Column]:
    """The tables end to end, with their columns matched by name."""
    head, places = tables[0], [table.where for table in tables]
    where = in_parts([table.rows for table in tables], lambda part, row: places[part](row))
    parts = [[cells] for cells in head.columns]
    keys = [folded(name) for name in head.names]
    for table in tables[1:]:
        its_keys = [folded(name) for name in table.names]
        if odd := sorted(set(its_keys) ^ set(keys)):
            raise InputError(
                f"{table.origin}: its columns differ from those of {head.origin} in "
                f"{listed(odd)}. Give every file the same columns."
            )
        by_name = dict(zip(its_keys, table.columns, strict=True))
        if table.names != head.names and not len(by_name) == len(its_keys) == len(keys):
            raise InputError(f"{table.origin}: two columns have the same name. Rename one.")
        matched = table.columns if table.names == head.names else [by_name[key] for key in keys]
        for part, cells in zip(parts, matched, strict=True):
            part.append(cells)
    for table in tables:
        table.columns.clear()
    return [
        Column(name, _stacked(part, name, head.origin), where, converted=head.converted.get(name))
        for name, part in zip(head.names, parts, strict=True)
    ]


def _stacked(parts: list[pa.ChunkedArray], name: str, origin: object) -> pa.ChunkedArray:
    if len(parts) == 1:
        return parts[0]
    try:
        tables = [pa.table({"cells": part}) for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")["cells"]
    except pa.ArrowException:
        raise InputError(
            f"{origin}: column {quoted(name)} has another type in a file beside this one "
            f"({listed(sorted({str(part.type) for part in parts}))}). Save them all alike."
        ) from None

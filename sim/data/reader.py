"""The way in: a path, or an object in memory, to its reader."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedbound.sim.compute.progress import each_of
from fedbound.sim.config.data import Data
from fedbound.sim.data.formats.arrays import read_arrays, read_npz
from fedbound.sim.data.formats.delimited import read_delimited
from fedbound.sim.data.formats.frame import read_frame
from fedbound.sim.data.formats.idx import read_idx
from fedbound.sim.data.formats.leaf import read_leaf
from fedbound.sim.data.formats.parquet import read_parquet
from fedbound.sim.data.formats.tff import read_tff
from fedbound.sim.data.locate import Format, locate
from fedbound.sim.data.source import Files, Source
from fedbound.sim.data.tables.repeats import without_repeats
from fedbound.sim.data.tables.table import Table, from_tables
from fedbound.sim.errors import InputError


def read_path(spec: Data, notes: list[str]) -> Source:
    try:
        kind, files = locate(Path(spec.source), notes)
    except OSError as error:
        raise InputError(f"{spec.source}: {error.strerror}. Check data.source.") from None
    source = _read(kind, files, spec, notes)
    return replace(source, has_test_split=True) if files.test else source


def read_table(
    kind: Format, path: Path, known_column: str | None, notes: list[str], every_row: bool = False
) -> Table:
    """Read a CSV or Parquet file. `known_column` helps to find a text file's header.

    With `every_row`, a text file's rows are kept even if all their cells are empty.
    """
    if kind is Format.PARQUET:
        return without_repeats(read_parquet(path), notes)
    return without_repeats(read_delimited(path, known_column, notes, every_row), notes)


def _read(kind: Format, files: Files, spec: Data, notes: list[str]) -> Source:
    def table(path: Path) -> Table:
        return read_table(kind, path, spec.label_column, notes).with_constants(
            files.partitions.get(path, {})
        )

    match kind:
        case Format.DELIMITED | Format.PARQUET:
            tables, count = each_of(table, [*files.train, *files.test]), len(files.train)
            return from_tables(tables[:count], tables[count:], spec, notes)
        case Format.NPZ:
            return read_npz(files.train[0], notes)
        case Format.LEAF:
            return read_leaf(files, notes)
        case Format.TFF:
            return read_tff(files, notes)
        case Format.IDX:
            return read_idx(files, notes)


def read_memory(spec: Data, given: Any, notes: list[str]) -> Source:
    if isinstance(given, pd.DataFrame):
        table = without_repeats(read_frame(given, spec.source), notes)
        return from_tables([table], [], spec, notes)
    if isinstance(given, Mapping):
        return read_arrays(given, spec.source, notes)
    raise InputError(
        f"{spec.source}: is a {type(given).__name__}. Give a DataFrame, or a dict of arrays "
        "with the keys x, y and optionally client."
    )

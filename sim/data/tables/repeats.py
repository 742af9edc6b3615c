"""What a table holds twice: its header among the rows, or a whole column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbound.sim.data.names import is_text
from fedbound.sim.data.source import quoted
from fedbound.sim.data.tables.table import Table

_AROUND = ' \t\u00a0\ufeff"'  # a byte-order mark in mid-file also keeps a cell's quotation marks


def without_repeats(table: Table, notes: list[str]) -> Table:
    """Return the table without copies of its header, and with one of each repeated column."""
    return _without_repeated_columns(_without_repeated_header(table, notes), notes)


def _without_repeated_columns(table: Table, notes: list[str]) -> Table:
    """Joining two tables can repeat a column. Namesakes that differ stay, to be refused if used."""
    first: dict[str, pa.ChunkedArray] = {}
    names, columns = [], []
    for name, cells in zip(table.names, table.columns, strict=True):
        if name and name in first and cells.equals(first[name]):
            notes.append(f"Left out a second copy of column {quoted(name)}.")
            continue
        first.setdefault(name, cells)
        names.append(name)
        columns.append(cells)
    return table._replace(names=names, columns=columns)


def _without_repeated_header(table: Table, notes: list[str]) -> Table:
    named = [pair for pair in zip(table.names, table.columns, strict=True) if pair[0]]
    if len(named) < 2 or not all(is_text(cells) for _, cells in named):
        return table
    rows = np.arange(table.rows)
    for name, cells in named:
        seen = pc.utf8_lower(pc.utf8_trim(cells.take(rows), _AROUND))
        rows = rows[pc.equal(seen, pc.utf8_lower(pa.scalar(name))).fill_null(False).to_numpy()]
        if not len(rows):
            return table
    more = f", and {len(rows) - 1:,} more like it" * (len(rows) > 1)
    notes.append(f"Left out the row that repeats the header at {table.where(rows[0])}{more}.")
    kept, where = np.delete(np.arange(table.rows), rows), table.where
    columns = [cells.take(kept) for cells in table.columns]
    converted = {name: flags[kept] for name, flags in table.converted.items()}
    return table._replace(
        columns=columns, where=lambda row: where(int(kept[row])), converted=converted
    )

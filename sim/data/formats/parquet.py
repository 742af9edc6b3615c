"""Parquet files as tables."""

import operator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow.types import is_dictionary, is_struct

from fedbound.sim.data import limits
from fedbound.sim.data.names import tidy
from fedbound.sim.data.source import reading
from fedbound.sim.data.tables.table import Table


def read_parquet(path: Path) -> Table:
    with reading(path, "Parquet"), path.open("rb") as stream:
        metadata = pq.read_metadata(stream)
        limits.at_most(limits.COLUMNS, metadata.num_columns, "columns", path)
        # Text is read as dictionaries: one long value, repeated, is small until it is spelt out.
        leaves = [metadata.schema.column(k) for k in range(metadata.num_columns)]
        texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
        file = pq.ParquetFile(
            stream, metadata=metadata, read_dictionary=texts, page_checksum_verification=True
        )
        _check_footer(file, path)
        groups = [file.read_row_group(k) for k in range(metadata.num_row_groups)]
        table = pa.concat_tables(groups or [file.schema_arrow.empty_table()])
        chunks = [chunk for column in table.columns for chunk in column.chunks]
        limits.check_unpacked(sum(map(_spelt_out, chunks)), path.stat().st_size, path)
        stored = pq.ParquetFile(stream, metadata=metadata).schema_arrow  # categories stay so
        columns = [
            cells.cast(cells.type.value_type)
            if is_dictionary(cells.type) and not is_dictionary(kind)
            else cells
            for cells, kind in zip(table.columns, stored.types, strict=True)
        ]
        for cells in columns:
            cells.validate(full=True)
        names = [tidy(name) for name in table.column_names]
    return Table(path, names, columns, lambda row: f"{path}, row {row + 1}")


def _check_footer(file: pq.ParquetFile, path: Path) -> None:
    metadata, stored = file.metadata, path.stat().st_size
    leaves = [file.schema.column(k) for k in range(metadata.num_columns)]
    lists = [k for k, leaf in enumerate(leaves) if leaf.max_repetition_level]
    rows = numbers = size = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        rows += group.num_rows
        limits.check_shape((max(rows, metadata.num_rows), len(leaves)), path)
        limits.check_unpacked(size + group.total_byte_size, stored, path)
        counts = [group.num_rows] * len(leaves)
        if lists and group.num_rows:
            # `column` aborts the process on a damaged footer, where reading a row raises.
            next(file.iter_batches(1, [index], use_threads=False))
            for k in lists:
                counts[k] = group.column(k).num_values
        numbers += sum(counts)
        widths = (max(leaf.length or 0, 4) for leaf in leaves)
        size += max(group.total_byte_size, sum(map(operator.mul, counts, widths)))
    limits.at_most(limits.NUMBERS, numbers, "numbers", path)
    limits.check_unpacked(size, stored, path)


def _spelt_out(cells: pa.Array) -> int:
    """The bytes that the dictionaries in `cells` stand for."""
    if is_struct(cells.type):
        return sum(map(_spelt_out, cells.flatten()))
    if not is_dictionary(cells.type):
        return 0
    return pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0

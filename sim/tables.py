"""Measured rounds as rows, and the rows as Parquet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from fedbound.sim.blocks import Measured
from fedbound.sim.draws import Cohort
from fedbound.sim.quantities import QUANTITIES, TABLES

Columns = dict[str, NDArray[Any]]
Rows = dict[str, Columns]  # of one round, by table

_ROWS_PER_PART = 200_000
_ROUNDS_PER_PART = 1000
_COLUMN_TYPES = {
    "cohort_size": pa.int64(),
    "discarded_count": pa.int64(),
    "discarded": pa.bool_(),
    "gate": pa.bool_(),
}


def download(rounds: Sequence[Measured]) -> list[Columns]:
    """Many rounds' measurements in one copy from the device, as float64."""
    tensors = [tensor for measured in rounds for tensor in measured.values()]
    flat = torch.cat([tensor.double().flatten() for tensor in tensors]).cpu().numpy()
    parts = iter(np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])))
    return [{name: next(parts).reshape(t.shape) for name, t in m.items()} for m in rounds]


def as_rows(t: int, cohort: Cohort, measured: Columns) -> Rows:
    """A round's rows of each table. Padding slots have none."""
    rows: Rows = {}
    for name, values in measured.items():
        table = QUANTITIES[name].table if name in QUANTITIES else "rounds"
        axes = TABLES[table]
        if table not in rows:
            index = np.indices(values.shape)
            rows[table] = {"replicate": index[0], "round": np.full(values.shape, t)}
            if "client" in axes:
                rows[table]["client"] = cohort.clients[index[0], index[1]]
            if "step" in axes:
                rows[table]["step"] = index[-1]
        rows[table][name] = values
    return {
        table: {
            name: (values[cohort.present] if "client" in TABLES[table] else values).ravel()
            for name, values in columns.items()
        }
        for table, columns in rows.items()
    }


class Tables:
    """The tables as folders of Parquet parts, so that memory does not grow with the rounds."""

    def __init__(self, folder: Path):
        self._folder, self._part, self._rows = folder, 0, 0
        self._pending: dict[str, list[Columns]] = {table: [] for table in TABLES}
        for table in TABLES:
            (folder / f"{table}.parquet").mkdir()

    def add(self, rows: Rows) -> None:
        for table in reversed(TABLES):
            if table in rows:
                self._pending[table].append(rows[table])
                self._rows += len(rows[table]["round"])
        if self._rows >= _ROWS_PER_PART or len(self._pending["rounds"]) >= _ROUNDS_PER_PART:
            self.flush()

    def flush(self) -> None:
        for table in reversed(TABLES):  # rounds last: a round listed there is whole
            if self._pending[table] or not self._part:
                path = self._folder / f"{table}.parquet" / f"part-{self._part:07}.parquet"
                draft = path.with_name(".draft")  # readers skip names that start with a dot
                pq.write_table(self._as_arrow(table), draft, use_dictionary=False)
                draft.replace(path)
                self._pending[table] = []
        self._part, self._rows = self._part + 1, 0

    def _as_arrow(self, table: str) -> pa.Table:
        """Every part has every column, with NaN where a quantity was not measured."""
        keys = ["replicate", "round", *TABLES[table]]
        names = [name for name, quantity in QUANTITIES.items() if quantity.table == table]
        extras = ["epsilon", "test_accuracy", "validation_accuracy"] if table == "rounds" else []
        columns = {}
        for name in keys + extras + names:
            kind = pa.int64() if name in keys else _COLUMN_TYPES.get(name, pa.float64())
            parts = [
                rows[name] if name in rows else np.full(len(rows["round"]), np.nan)
                for rows in self._pending[table]
            ]
            columns[name] = pa.array(
                np.concatenate(parts or [np.empty(0)]).astype(kind.to_pandas_dtype())
            )
        return pa.table(columns)

"""The tables' columns, and whether stored ones are whole. A gap could hide a violation."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.measure.quantity import TABLES, Quantity, scheduled_detail

ACCURACIES = "test_accuracy", "validation_accuracy"
Declared = Mapping[str, Quantity]
_TYPES = {"real": pa.float64(), "count": pa.int64(), "flag": pa.bool_()}


def columns_of(table: str, declared: Declared) -> dict[str, pa.DataType]:
    """Every column that a new part of the table has."""
    results = ["epsilon", *ACCURACIES] if table == "rounds" else []
    return (
        dict.fromkeys(["replicate", "round", *TABLES[table]], pa.int64())
        | dict.fromkeys(results, pa.float64())
        | {
            name: _TYPES[q.kind]
            for name, q in declared.items()
            if q.table == table and not q.vector
        }
    )


def require_whole(
    folder: Path, config: Config, declared: Declared, tables: Mapping[str, pa.Table], first: int
) -> int:
    """The tables hold consecutive rounds from `first`. Returns the round after them."""

    def damaged(name: str) -> InputError:
        return InputError(
            f"{folder / f'{name}.parquet'} lacks rows or columns, or does not match config.toml. "
            "Restore it."
        )

    optional = {"validation_accuracy", *(n for n, q in declared.items() if not q.in_every_run)}
    for name, table in tables.items():
        keys = ["replicate", "round", *TABLES[name]]
        known, names = columns_of(name, declared), table.column_names
        if (
            len(set(names)) < len(names)
            or not known.keys() - optional <= set(names)
            or any(table[column].type != known[column] for column in known.keys() & set(names))
            or any(table[key].null_count for key in keys)
        ):
            raise damaged(name)
    replicates, rounds = config.replicates, tables["rounds"]
    count = len(rounds) // replicates
    if not count or first + count > config.protocol.rounds:
        raise damaged("rounds")

    def cells(name: str) -> np.ndarray:
        """For each row, the number of its round and replicate."""
        if name not in tables:
            return np.empty(0, np.int64)
        t, replicate = (tables[name][key].to_numpy() for key in ("round", "replicate"))
        if ((t < first) | (t >= first + count) | (replicate < 0) | (replicate >= replicates)).any():
            raise damaged(name)
        return (t - first) * replicates + replicate

    detail_at = scheduled_detail(config)
    measured = np.repeat([bool(detail_at(first + k)) for k in range(count)], replicates)
    sizes = np.bincount(cells("rounds"), rounds["cohort_size"].to_numpy(), len(measured))
    steps = measured * config.protocol.local_steps
    for name, due in {
        "rounds": 1,
        "clients": sizes,
        "steps": sizes * steps,
        "drift": steps,
    }.items():
        if (np.bincount(cells(name), minlength=len(measured)) != due).any():
            raise damaged(name)
        if name in tables and "step" in TABLES[name]:
            step = tables[name]["step"].to_numpy()
            if ((step < 0) | (step >= config.protocol.local_steps)).any():
                raise damaged(name)
    return first + count

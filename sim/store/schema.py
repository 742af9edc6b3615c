"""Whether stored tables hold every row that their config makes. A gap could hide a violation."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.measure.quantities import QUANTITIES, TABLES, scheduled_detail

ACCURACIES = "test_accuracy", "validation_accuracy"
# The first release did not store these. Readers may rely on every other column.
_ADDED_SINCE = {
    "validation_accuracy",
    "clip_bias",
    "mask_bias",
    "blur_bias",
    "drift_bias",
    "noiseless_loss",
    "noiseless_slope",
}
_COLUMN_TYPES = {
    **dict.fromkeys(["replicate", "round", "client", "step"], pa.int64()),
    "cohort_size": pa.int64(),
    "discarded_count": pa.int64(),
    "discarded": pa.bool_(),
    "gate": pa.bool_(),
}


def column_type(name: str) -> pa.DataType:
    return _COLUMN_TYPES.get(name, pa.float64())


def column_names(table: str) -> list[str]:
    """Every column that a new part of the table has."""
    extras = ["epsilon", *ACCURACIES] if table == "rounds" else []
    measured = [name for name, quantity in QUANTITIES.items() if quantity.table == table]
    return ["replicate", "round", *TABLES[table], *extras, *measured]


def require_whole(folder: Path, config: Config, tables: Mapping[str, pa.Table], first: int) -> int:
    """The tables hold consecutive rounds from `first`. Returns the round after them."""

    def damaged(name: str) -> InputError:
        return InputError(
            f"{folder / f'{name}.parquet'} lacks rows or columns, or does not match config.toml. "
            "Restore it."
        )

    for name, table in tables.items():
        keys = ["replicate", "round", *TABLES[name]]
        known, names = set(column_names(name)), table.column_names
        if (
            len(set(names)) < len(names)
            or not known - _ADDED_SINCE <= set(names)
            or any(table[column].type != column_type(column) for column in known & set(names))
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

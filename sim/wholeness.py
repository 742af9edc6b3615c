"""Whether stored tables hold every row that their config makes. A gap could hide a violation."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbound.sim.config import Config
from fedbound.sim.errors import InputError
from fedbound.sim.quantities import TABLES, scheduled_detail

# Columns that every release has stored, and that readers rely on.
_ALWAYS = {
    "rounds": "epsilon cohort_size discarded_count step_norm loss grad_norm grad_change",
    "clients": "update_norm clip_gap noise_error alpha beta max_grad_norm",
}


def require_whole(folder: Path, config: Config, tables: Mapping[str, pa.Table], first: int) -> int:
    """The tables hold consecutive rounds from `first`. Returns the round after them."""

    def damaged(name: str) -> InputError:
        return InputError(
            f"{folder / f'{name}.parquet'} lacks rows or columns, or does not match config.toml. "
            "Restore it."
        )

    for name, table in tables.items():
        keys = ["replicate", "round", *TABLES[name]]
        kinds = dict(zip(table.column_names, table.schema.types, strict=True))
        if any(kinds.get(key) != pa.int64() or table[key].null_count for key in keys) or not (
            kinds.keys() >= set(_ALWAYS.get(name, "").split())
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
    return first + count

"""Making a stored run's logs those of an unbroken run, up to its checkpoint."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import DRAFTS
from fedbound.sim.files.stored_parquet import read_parquet, write_parquet
from fedbound.sim.measure.curves import CURVES, Curves
from fedbound.sim.measure.quantity import TABLES
from fedbound.sim.store.schema import ACCURACIES, Declared, columns_of, require_whole
from fedbound.sim.store.stored_tables import RUN_FORMAT, part_paths


def kept_parts(folder: Path, rounds_done: int) -> Iterator[tuple[Path, dict[str, pa.Table]]]:
    """Each part of the rounds before the checkpoint, with the other tables' parts beside it."""
    for path in part_paths(folder, "rounds"):
        if _number(path) < rounds_done:
            beside = {name: folder / f"{name}.parquet" / path.name for name in TABLES}
            yield path, {n: read_parquet(p, RUN_FORMAT) for n, p in beside.items() if p.exists()}


def require_kept(folder: Path, config: Config, declared: Declared, rounds_done: int) -> None:
    """Raise InputError unless the tables hold every round before the checkpoint."""
    end, columns = 0, dict[str, list[str]]()
    for path, parts in kept_parts(folder, rounds_done):
        end = require_whole(folder, config, declared, parts, first=end)
        for name, part in parts.items():
            file, has = f"{folder / name}.parquet/{path.name}", set(part.column_names)
            if not set(columns.setdefault(name, part.column_names)) <= has:
                raise InputError(f"{file} lacks a column. Restore it.")
            if unknown := has - set(columns_of(name, declared)):  # the parts to come would lack it
                raise InputError(f"{file} has an unknown column {min(unknown)!r}. Restore it.")
            if (np.diff(part["round"].to_numpy()) < 0).any():
                raise InputError(f"{file} was reordered. Restore it.")
    if end != rounds_done:
        raise InputError(
            f"{folder / 'rounds.parquet'} has {end} rounds before a checkpoint of {rounds_done}. "
            "Restore it, or delete the .safetensors files to run them again."
        )


def drop_later_parts(folder: Path, rounds_done: int) -> None:
    """The last first and `rounds` first, so that what is left is whole at every moment."""
    for table in TABLES:
        for path in reversed(part_paths(folder, table)):
            if _number(path) >= rounds_done:
                path.unlink()
    for draft in folder.glob(f"*.parquet/{DRAFTS}"):
        draft.unlink()


def restate(path: Path, rounds: pa.Table, curves: Curves, epsilons: Sequence[float]) -> pa.Table:
    """Rewrite what depends on a run's length: each round's ε, and the points of its curves."""
    t = rounds["round"].to_numpy()
    span = range(t[0], t[-1] + 1)
    columns = {"epsilon": np.array(epsilons[span.start : span.stop])[t - span.start]}
    for names, has in (CURVES, curves.has_loss), (ACCURACIES, curves.has_accuracy):
        kept = np.array([has(k) for k in span])[t - span.start]
        for name in set(names) & set(rounds.column_names):
            columns[name] = np.where(kept, rounds[name].to_numpy(), np.nan)
    if all(np.array_equal(v, rounds[k].to_numpy(), equal_nan=True) for k, v in columns.items()):
        return rounds
    rounds = pa.table({name: columns.get(name, rounds[name]) for name in rounds.column_names})
    write_parquet(path, rounds, RUN_FORMAT)
    return rounds


def _number(part: Path) -> int:
    """At most the part's first round, and less than the first of any part after it."""
    return int(part.stem.removeprefix("part-"))

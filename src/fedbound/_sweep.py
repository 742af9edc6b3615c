"""A grid of runs, and the tuning before it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedbound._api import AnyPath, require_workers, tables_of
from fedbound.analysis.sweep.grid import parse_grid
from fedbound.sim.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame


def sweep(
    config: AnyPath | Mapping[str, Any],
    out: AnyPath,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> "DataFrame":
    """Run every point of a grid of configs, each into a run folder of its own.

    Called again on the same folder, it runs only what is unfinished. docs/commands.md describes
    grids, variants and tuning.

    Args:
        config: The path of a TOML config with a [sweep] table, or its tables as a dict.
        out: A new folder, or the folder of this sweep.
        workers: The number of local processes. By default there is one for each GPU, or else one
            for each core, up to 8.
        scheduler: The address of a Dask cluster, to use in place of local processes.
        progress: Whether to show progress and failures on standard error.

    Returns:
        The table in `out/results.parquet`, with a row for each point and replicate. A point that
        failed has the reason in its `error`.
    """
    require_workers(workers, scheduler)
    tables, origin, paths_from = tables_of(config)
    try:
        grid = parse_grid(tables)

        from fedbound._sweep_job import run_sweep

        return run_sweep(grid, paths_from, Path(out), workers, scheduler, progress)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None

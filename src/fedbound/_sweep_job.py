"""Carrying out a sweep: tune, run what is unfinished, and write the tables."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from fedbound import _jobs, _progress
from fedbound.analysis.sweep import folder as stored
from fedbound.analysis.sweep import tuning
from fedbound.analysis.sweep.grid import Grid, Point, Values
from fedbound.analysis.sweep.results import UNSEEN_IN_TUNING, Outcome, measures, table
from fedbound.sim.compute.cluster import dask_workers
from fedbound.sim.compute.workers import Workers, local_workers
from fedbound.sim.config.run import Config
from fedbound.sim.errors import FolderBusy, InputError
from fedbound.sim.store.folder import read_run
from fedbound.sim.store.resume import problem_for, with_scale_of

_PATIENCE = 60  # seconds, for a worker that was given up for lost to let go of its folder


def run_sweep(
    grid: Grid,
    paths_from: Path,
    folder: Path,
    workers: int | None,
    scheduler: str | None,
    progress: bool,
) -> pd.DataFrame:
    cells = list(tuning.cells(grid))
    earlier = None if "data.scale" in grid.swept else stored.first_run(folder)

    def point(variant: str, values: Values) -> Point:
        """New points are scaled as the stored ones were, so that they compare."""
        made = grid.point(variant, values, paths_from)
        if earlier is None or made.config is None:
            return made
        return made._replace(config=with_scale_of(earlier, made.config))

    def repeats(variant: str, values: Values) -> list[Point]:
        if "seed" not in grid.axes(variant):
            return [point(variant, values)]
        return [point(variant, values | {"seed": seed}) for seed in grid.seeds(variant)]

    if grid.tuned:
        seed = {"seed": tuning.trial_seed(grid)}
        settings = [(v, cell | tried) for v, cell in cells for tried in tuning.candidates(grid, v)]
        first = [point(variant, values | seed) for variant, values in settings]
    else:
        first = [one for cell in cells for one in repeats(*cell)]
    if not any(one.config for one in first):
        raise InputError(first[0].error)
    with stored.held(folder, grid), _workers(first, folder, workers, scheduler, progress) as pool:
        batch = _Batch(folder.absolute(), pool, progress)
        if not grid.tuned:
            return stored.write_table(folder / stored.RESULTS, table(grid, batch.run(first)))
        tried = batch.run(first, "tuning")
        stored.write_table(
            folder / stored.TRIALS, table(grid, tried).drop(columns=UNSEEN_IN_TUNING)
        )
        chosen = []
        for k, (variant, values) in enumerate(cells):
            best = tuning.best(tried[k * grid.trials : (k + 1) * grid.trials])
            if best is None:
                chosen += [
                    Point(variant, values | {"seed": seed}, None, "none of its trials finished.")
                    for seed in grid.seeds(variant)
                ]
            else:
                chosen += repeats(variant, {k: v for k, v in best.values.items() if k != "seed"})
        return stored.write_table(folder / stored.RESULTS, table(grid, batch.run(chosen)))


def _workers(
    points: Sequence[Point], folder: Path, wanted: int | None, scheduler: str | None, progress: bool
) -> AbstractContextManager[Workers]:
    if scheduler is not None:
        return dask_workers(scheduler, partial(_progress.say, progress), folder.absolute())
    devices = {point.config.device for point in points if point.config}
    shares_gpus = devices <= {"auto", "cuda"}  # a numbered device must stay visible to all
    return local_workers(wanted, torch.cuda.device_count() if shares_gpus else 0)


@dataclass(frozen=True)
class _Batch:
    folder: Path
    workers: Workers
    progress: bool

    def run(self, points: Sequence[Point], inside: str = "") -> list[Outcome]:
        """Points with equal configs are one run. Raises InputError if no run gets through."""
        parent = self.folder / inside
        names = {path.name.rpartition("-")[2]: path.name for path in parent.glob("*/")}
        jobs, labels = {}, dict[str, str]()
        for point in points:
            if point.config is None:
                _progress.say(self.progress, f"Failed: {point.label}: {point.error}")
            elif (digest := point.digest) not in jobs:
                name = names.setdefault(digest, point.folder_name)
                jobs[digest] = partial(_run_point, point.config, parent / name)
                labels[digest] = point.label
        digests, ended = list(jobs), dict[str, pd.DataFrame | str]()
        title = "Tuning" if inside else "Running points"
        with _progress.bar(title, len(jobs), self.progress) as bar:
            for k, result in bar.counted(self.workers(list(jobs.values()))):
                if isinstance(result, BaseException):
                    expected = isinstance(result, InputError | OSError)
                    result = f"{type(result).__name__}: " * (not expected) + str(result)
                    _progress.say(self.progress, f"Failed: {labels[digests[k]]}: {result}")
                ended[digests[k]] = result
        if all(isinstance(result, str) for result in ended.values()):
            cause = ended[digests[0]] if digests else points[0].error
            raise InputError(f"every point failed. The first: {cause}")
        return [
            Outcome(point, Path(inside, names[point.digest]).as_posix(), ended[point.digest])
            if point.config
            else Outcome(point, "", point.error)
            for point in points
        ]


def _run_point(config: Config, folder: Path) -> pd.DataFrame:
    """On a worker. A finished run is only read, once its data is seen to be the same."""
    # Once set, the pace of measuring no longer follows a point's sizes, so all points share it.
    config = config.model_copy(update={"measure_every": config.measure_every})
    config, problem = problem_for(folder, config)
    simulate = partial(_jobs.simulate, config, problem, folder, False, resume=True)
    for _ in range(_PATIENCE):
        with suppress(FolderBusy):
            simulate()
            break
        time.sleep(1)
    else:
        simulate()
    return measures(read_run(folder))

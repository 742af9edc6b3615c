"""Running a config into a run folder: when to fetch measurements, store them and checkpoint."""

import time
import typing
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.draws import Cohort
from fedbound.sim.algorithm.engines import train_loop
from fedbound.sim.algorithm.state import State
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.compute.blocks import Measured
from fedbound.sim.compute.devices import full_precision, repeatable, threads, within_memory
from fedbound.sim.config.run import Config
from fedbound.sim.errors import Diverged, InputError
from fedbound.sim.files.interrupts import uninterrupted
from fedbound.sim.measure.curves import Curves
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import scheduled_detail
from fedbound.sim.store.journal import Accounting, Journal
from fedbound.sim.store.resume import Earlier
from fedbound.sim.store.schema import Declared
from fedbound.sim.store.tables import download

# Measurements stay on the device until there are this many rounds, or on a CPU this much work.
_ROUNDS_PER_BATCH = 32
_WORK_PER_BATCH = 2**28
_WORK_FOR_THREADS = 2**17  # numbers in a block, below which one thread is faster
_FIRST_WAIT, _USUAL_WAIT = 2.0, 30.0  # seconds between checkpoints, which double up to the usual
_NO_ROOM = (
    "a round does not fit in the memory. Free some and continue with --resume, or lower "
    "block_megabytes or replicates and run into a new folder."
)


class Progress(typing.Protocol):
    def advance(self) -> None: ...

    def busy(self, title: str) -> AbstractContextManager[None]: ...


def record_run(
    config: Config,
    run: Simulator,
    extra: Declared,
    folder: Path,
    accounting: Accounting,
    progress: Progress,
    earlier: Earlier | None = None,
) -> Tensor:
    """Simulate, streaming to `folder`, which the caller holds. Returns the final models [R, d]."""
    problem, protocol = run.problem, config.protocol
    work = config.replicates * protocol.cohort_size * problem.gradient_cost
    steps = 1 if problem.most_rank else protocol.local_steps  # the cost of a span counts them all
    per_batch = min(_ROUNDS_PER_BATCH, _WORK_PER_BATCH // (work * steps))
    if not problem.start.is_cpu:  # a GPU would stand idle after each fetch
        per_batch = _ROUNDS_PER_BATCH
    pool = torch.get_num_threads() if work >= _WORK_FOR_THREADS else 1
    autograd = problem.uses_autograd or run.engine is train_loop
    with _writing(folder):
        journal = Journal(folder, config, run, extra, accounting, earlier)
    start = earlier.state if earlier else run.start()
    recorder, detail_at = _Recorder(config, run, folder, journal, start), scheduled_detail(config)
    curves = Curves(config, problem)
    measured: Measured = {}
    with (
        within_memory(_NO_ROOM),
        full_precision(),
        repeatable(problem.start.device),
        threads(pool),
        torch.no_grad() if autograd else torch.inference_mode(),
    ):
        try:
            for t, cohort, measured, after in simulate(run, detail_at, start, extra):
                measured |= curves.measure(t, recorder.state.x, after.x)
                recorder.add(_Pending(t, cohort, measured, time.time()), after, per_batch)
                progress.advance()
        except KeyboardInterrupt:
            recorder.flush(save=True)
            raise
        except Exception:
            recorder.flush(store=True)  # no checkpoint: the problem may be at fault
            raise
        recorder.flush(save=True)
        with progress.busy("Computing the final loss"):
            (results,) = download([_final(config, run, measured, recorder.state.x)])
            baselines = problem.baselines()
    with _writing(folder), uninterrupted():
        journal.complete(results, baselines)
    return recorder.state.x.clone()  # an ordinary tensor, whatever the mode


def _final(config: Config, run: Simulator, last: Measured, x: Tensor) -> Measured:
    """`last` is what the last round measured, and empty if the run was resumed after it."""
    problem = run.problem
    if "next_loss" in last:
        loss = last["next_loss"]
    else:
        in_full = scheduled_detail(config)(run.method.rounds - 1)
        loss = problem.evaluate(x).loss if in_full else problem.loss(x)
    return problem.scores(x) | {"loss": loss}


class _Pending(NamedTuple):
    round: int
    cohort: Cohort
    measured: Measured
    wall_time: float


class _Recorder:
    def __init__(
        self, config: Config, run: Simulator, folder: Path, journal: Journal, start: State
    ):
        self._problem, self._folder, self._journal = run.problem, folder, journal
        # One attribute, so that an interrupt cannot part the rounds from the models after them.
        self._latest: tuple[tuple[_Pending, ...], State] = (), start
        self._failed = False
        asked = config.checkpoint_seconds
        self._longest = _USUAL_WAIT if asked is None else asked
        self._wait = min(_FIRST_WAIT, self._longest)
        self._saved_at = self._stored_at = time.monotonic()

    @property
    def state(self) -> State:
        return self._latest[1]

    def add(self, round_: _Pending, after: State, per_batch: int) -> None:
        self._latest = (*self._latest[0], round_), after
        now = time.monotonic()
        save, store = now - self._saved_at >= self._wait, now - self._stored_at >= _USUAL_WAIT
        if save or store or len(self._latest[0]) >= per_batch:
            self.flush(store, save)

    def flush(self, store: bool = False, save: bool = False) -> None:
        """After one that failed, the files stay as they are: they are sound at every step."""
        if self._failed:
            return
        with _writing(self._folder), uninterrupted():
            self._failed = True
            self._fetch()
            if save or store or self._journal.full:
                self._journal.store()
                self._stored_at = time.monotonic()
            try:
                self._problem.require_sound()
            except InputError:
                self._journal.store()
                raise
            if save:
                self._journal.save(self.state)
                self._saved_at, self._wait = time.monotonic(), min(2 * self._wait, self._longest)
            self._failed = False

    def _fetch(self) -> None:
        """Hand the journal the pending rounds, up to one in which the model overflowed."""
        pending, self._latest = self._latest[0], ((), self.state)
        fetched = download([round_.measured for round_ in pending]) if pending else []
        for (t, cohort, _, wall_time), measured in zip(pending, fetched, strict=True):
            self._journal.add(t, cohort, measured, wall_time)
            if not np.isfinite(measured["step_norm"]).all():
                self._journal.diverge()
                raise Diverged(
                    f"the model overflowed in round {t}; the logs up to there are in "
                    f"{self._folder}. Lower protocol.server_lr, local_lr or clip_norm."
                )


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {error.filename or folder}: {error.strerror or error}. What was stored "
            "before is intact. Make room or mend the disk, and continue with --resume."
        ) from None

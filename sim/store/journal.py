"""A run's files, written in an order that leaves them sound wherever the process is killed.

The summary goes first, so that its ε covers all that follows: the tables, the events, and last the
checkpoint, which so never has a round that the tables lack.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tensorboard.compat.proto.event_pb2 import Event

from fedbound.sim.algorithm.draws import Cohort
from fedbound.sim.algorithm.state import State
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.config.file import config_text
from fedbound.sim.config.run import Config
from fedbound.sim.config.settings import recorded
from fedbound.sim.data.survey.findings import Survey
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.stored_json import write_json
from fedbound.sim.files.stored_parquet import write_parquet
from fedbound.sim.measure.curves import Curves
from fedbound.sim.models.learner import Learner
from fedbound.sim.problems.binding import smallest_kept_share
from fedbound.sim.store import checkpoint, rewind, tensorboard
from fedbound.sim.store.coverage import READ_OFF, coverage
from fedbound.sim.store.event_file import append_events, replace_events, wall_times
from fedbound.sim.store.fingerprint import fingerprints
from fedbound.sim.store.folder import (
    RUN_FORMAT,
    SCORES,
    STATISTICS,
    StoredNames,
    StoredQuantity,
    Summary,
)
from fedbound.sim.store.key_file import KEY_FILE, write_secret
from fedbound.sim.store.resume import Earlier, environment
from fedbound.sim.store.schema import Declared
from fedbound.sim.store.tables import Columns, Tables, as_rows
from fedbound.sim.store.trained import DESCRIPTION, WEIGHTS

# What describes a run as it was, and so is wrong once it goes on.
_DERIVED = "verdicts.json", "report.html", "final.parquet", DESCRIPTION, WEIGHTS


class Accounting(NamedTuple):
    """What the caller's accountant says of the run; sim/ knows no bound."""

    epsilons: Sequence[float]
    accountant: str
    adjacency: str
    target_epsilon: float | None
    not_private: str
    statistics_epsilon: float = 0.0


class Journal:
    """Making one starts the folder, or takes an earlier run back to its checkpoint."""

    def __init__(
        self,
        folder: Path,
        config: Config,
        run: Simulator,
        extra: Declared,
        accounting: Accounting,
        earlier: Earlier | None,
    ):
        problem, secret = run.problem, run.draws.secret
        self._folder, self._config, self._problem = folder, config, problem
        self._epsilons = accounting.epsilons
        self._times: dict[int, float] = {}  # of the rounds that are added but not stored
        self._summary = _summary(config, run, extra, accounting, earlier)
        self._declared = self._summary.declared
        self._saved = earlier.state.rounds_done if earlier else 0
        rewind.require_kept(folder, config, self._declared, self._saved)
        self._account(earlier.summary.rounds_done if earlier else 0)
        self._remove(*_DERIVED)
        if secret is not None:  # before the config, without which the run starts anew
            write_secret(folder, secret)
        if isinstance(problem, Learner) and (drawn := problem.description.preprocessing.statistics):
            write_json(folder / STATISTICS, drawn)
        write_whole(folder / "config.toml", config_text(config).encode())
        if problem.names.clients:
            write_json(folder / "names.json", StoredNames(**problem.names._asdict()))
        if not self._saved:
            self._remove(checkpoint.LATEST)
        self._events = replace_events(folder, self._kept_events())
        rewind.drop_later_parts(folder, self._saved)
        self._tables = Tables(folder, self._declared)

    @property
    def full(self) -> bool:
        return self._tables.full

    def add(self, t: int, cohort: Cohort, measured: Columns, wall_time: float) -> None:
        rows = as_rows(t, cohort, measured, self._declared)
        rows["rounds"]["epsilon"] = np.full(self._config.replicates, self._epsilons[t])
        self._tables.add(rows)
        self._times[t] = wall_time

    def store(self) -> None:
        """Write the rounds that were added."""
        if self._times:
            self._account(max(self._times) + 1)
            parts = self._tables.flush()
            self._remove("verdicts.json")
            events = tensorboard.round_events(
                parts["rounds"], parts["clients"], self._declared, self._times
            )
            append_events(self._events, events)
            self._times = {}

    def save(self, state: State) -> None:
        """Store, and write a checkpoint of the models after the last round that was added."""
        self.store()
        if state.rounds_done > self._saved:
            checkpoint.write_checkpoint(self._folder, self._problem, state)
            self._saved = state.rounds_done

    def diverge(self) -> None:
        self.store()
        self._summary.status = "diverged"
        write_json(self._folder / "summary.json", self._summary)

    def complete(self, results: Columns, baselines: dict[str, float]) -> None:
        """`results` has each replicate's loss, and the scores that the problem has."""
        replicates = np.arange(self._config.replicates)
        absent = np.full(len(replicates), np.nan)
        final = {name: results.get(name, absent) for name in ("loss", *SCORES)}
        self._remove(*_DERIVED, checkpoint.PREVIOUS)
        table = pa.table({"replicate": replicates, **final})
        write_parquet(self._folder / "final.parquet", table, RUN_FORMAT)
        for name, values in final.items():
            setattr(self._summary, f"final_{name}", _finite(values.mean()))
        self._summary.baseline = {k: v for k, v in baselines.items() if math.isfinite(v)}
        self._summary.status = "complete"
        write_json(self._folder / "summary.json", self._summary)

    def _account(self, rounds: int) -> None:
        """A round that was ever stored stays spent, also while it waits to be run again."""
        self._summary.rounds_done = rounds = max(rounds, self._summary.rounds_done)
        self._summary.epsilon = _finite(self._epsilons[rounds - 1]) if rounds else None
        write_json(self._folder / "summary.json", self._summary)

    def _kept_events(self) -> Iterator[list[Event]]:
        now = time.time()
        times = defaultdict(lambda: now, wall_times(self._folder))
        yield tensorboard.opening_events(self._config, self._problem, times[0])
        curves = Curves(self._config, self._problem)
        for path, parts in rewind.kept_parts(self._folder, self._saved):
            rounds = rewind.restate(path, parts["rounds"], curves, self._epsilons)
            yield tensorboard.round_events(rounds, parts["clients"], self._declared, times)

    def _remove(self, *names: str) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)


def _summary(
    config: Config,
    run: Simulator,
    extra: Declared,
    accounting: Accounting,
    earlier: Earlier | None,
) -> Summary:
    problem, secret = run.problem, run.draws.secret
    summary = Summary(
        status="unfinished",
        **environment(problem),
        fingerprints=fingerprints(config, problem)
        | ({KEY_FILE: secret.fingerprint} if secret else {}),
        settings=recorded(config),
        clients=problem.clients,
        parameters=len(problem.start),
        kept_share=smallest_kept_share(problem, config.protocol.sparsity),
        constants={k: v and _finite(v) for k, v in asdict(problem.constants()).items()},
        stochastic=run.stochastic,
        notes=list(problem.notes),
        sampled_curves=Curves(config, problem).sampling_note,
        algorithm=run.method.name,
        quantities={name: StoredQuantity.of(quantity) for name, quantity in extra.items()},
        not_private=accounting.not_private,
        delta=config.protocol.delta,
        accountant=accounting.accountant,
        adjacency=accounting.adjacency,
        noise_multiplier=config.protocol.sigma,
        noise_matrix=run.method.matrix,
        target_epsilon=accounting.target_epsilon,
        statistics_noise=problem.statistics_noise,
        statistics_epsilon=_finite(accounting.statistics_epsilon)
        if problem.statistics_noise
        else None,
        pooled=False,
        named_clients=problem.named_clients,
        secret_noise=secret is not None,
        survey=problem.survey if isinstance(problem.survey, Survey) else None,
        taken_as_public=[READ_OFF] * (config.on_own_data and problem.survey is None),
    )
    if earlier is not None:
        summary.taken_as_public = earlier.summary.taken_as_public
    summary.coverage = coverage(config, summary)
    if earlier is not None and earlier.summary.rounds_done:
        old = earlier.summary
        summary.notes, summary.since_round = list(old.notes), old.since_round
        if earlier.elsewhere:
            summary.since_round = old.rounds_done
            versions = ", ".join(map(" ".join, old.versions.items()))
            where = f"on {old.gpu or old.device}, with {versions}"
            summary.notes.append(f"Before round {old.rounds_done} it ran {where}.")
    return summary


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None

"""Running a config into a run folder."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from fedbound.sim.blocks import Measured
from fedbound.sim.board import Board
from fedbound.sim.config import Config
from fedbound.sim.config_file import config_text
from fedbound.sim.devices import full_precision, keep_freed_memory, threads
from fedbound.sim.draws import Cohort
from fedbound.sim.engines import train_loop
from fedbound.sim.errors import InputError
from fedbound.sim.folder import RUN_FORMAT, Summary
from fedbound.sim.protocol import Federated
from fedbound.sim.quantities import scheduled_detail
from fedbound.sim.simulation import simulate, smallest_kept_share
from fedbound.sim.stored_json import write_json
from fedbound.sim.tables import Tables, as_rows, download

# Measurements stay on the device until there are this many rounds of them, or this much work.
_ROUNDS_PER_BATCH = 32
_WORK_PER_BATCH = 2**28
_WORK_FOR_THREADS = 2**17  # numbers in a block, below which one thread is faster


class Accounting(NamedTuple):
    """What the caller's accountant says of the run; sim/ knows no bound."""

    epsilons: Sequence[float]
    accountant: str
    adjacency: str
    target_epsilon: float | None


def record_run(
    config: Config,
    run: Federated,
    folder: Path,
    accounting: Accounting,
    on_round: Callable[[], None],
) -> Tensor:
    """Simulate, streaming to `folder`. Returns the final models [R, d]."""
    problem, protocol = run.problem, run.protocol
    cohorts = config.replicates * protocol.cohort_size
    work = cohorts * problem.gradient_cost
    per_batch = min(_ROUNDS_PER_BATCH, _WORK_PER_BATCH // (work * protocol.local_steps))
    pool = torch.get_num_threads() if work >= _WORK_FOR_THREADS else 1
    if work >= _WORK_FOR_THREADS:
        keep_freed_memory()
    autograd = problem.uses_autograd or run.engine is train_loop
    with full_precision(), threads(pool), torch.no_grad() if autograd else torch.inference_mode():
        log, detail_at = _Log(config, run, folder, accounting), scheduled_detail(config)
        try:
            for t, cohort, measured, x in simulate(run, detail_at):
                last = t + 1 == protocol.rounds
                if detail_at(t) or last:
                    measured |= problem.accuracies(x)
                log.pending.append((t, cohort, measured))
                if last or len(log.pending) >= per_batch:
                    log.flush()
                    problem.require_sound()
                on_round()
            log.complete(measured.get("next_loss"), measured.get("test_accuracy"), x)
        finally:
            log.close()
    return x.clone()  # an ordinary tensor, whatever the mode


class _Log:
    """A run's files, from its first round to its last."""

    def __init__(self, config: Config, run: Federated, folder: Path, accounting: Accounting):
        self._run, self._folder, self._epsilons = run, folder, accounting.epsilons
        self.pending: list[tuple[int, Cohort, Measured]] = []
        libraries = "fedbound", "torch", "numpy", "dp-accounting"
        self._summary = Summary(
            status="unfinished",
            versions={name: version(name) for name in libraries},
            device=str(run.draws.device),
            clients=run.problem.clients,
            parameters=len(run.problem.start),
            kept_share=smallest_kept_share(run.problem, config.protocol.sparsity),
            constants=asdict(run.problem.constants()),
            stochastic=run.problem.stochastic,
            notes=list(run.problem.notes),
            delta=config.protocol.delta,
            accountant=accounting.accountant,
            adjacency=accounting.adjacency,
            noise_multiplier=config.protocol.sigma,
            target_epsilon=accounting.target_epsilon,
        )
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "config.toml").open("x", encoding="utf-8") as file:
            file.write(config_text(config))
        write_json(folder / "summary.json", self._summary)
        if run.problem.names.classes:
            names = json.dumps({"format": RUN_FORMAT, **run.problem.names._asdict()})
            (folder / "names.json").write_text(names + "\n", encoding="utf-8")
        self._tables, self._board = Tables(folder), Board(folder, config, run.problem.clients)

    def flush(self) -> None:
        """Fetch the pending rounds and store them, up to one in which the model overflowed."""
        pending, self.pending = self.pending, []
        fetched = download([measured for _, _, measured in pending]) if pending else []
        for (t, cohort, _), measured in zip(pending, fetched, strict=True):
            measured["epsilon"] = np.full(len(cohort.clients), self._epsilons[t])
            rows = as_rows(t, cohort, measured)
            # First, so that an interruption cannot leave a round stored but not accounted.
            self._summary.rounds_done, self._summary.epsilon = t + 1, _finite(self._epsilons[t])
            self._tables.add(rows)
            self._board.log(t, rows["rounds"], rows["clients"])
            if not np.isfinite(measured["step_norm"]).all():
                self._summary.status = "diverged"
                raise InputError(
                    f"the model overflowed in round {t}; the logs up to there are in "
                    f"{self._folder}. Lower protocol.server_lr, local_lr or clip_norm."
                )

    def complete(self, loss: Tensor | None, accuracy: Tensor | None, x: Tensor) -> None:
        _write_checkpoint(self._folder, self._run, x)
        loss = self._run.problem.loss(x) if loss is None else loss
        self._summary.final_loss = _finite(float(loss.mean()))
        self._summary.final_test_accuracy = None if accuracy is None else float(accuracy.mean())
        self._summary.status = "complete"

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._tables.flush()
            self._board.close()
            write_json(self._folder / "summary.json", self._summary)


def _write_checkpoint(folder: Path, run: Federated, x: Tensor) -> None:
    shapes = run.problem.tensors
    parts = x.cpu().split([math.prod(shape) for shape in shapes.values()], dim=-1)
    tensors = {
        name: part.reshape(len(x), *shape).clone(memory_format=torch.contiguous_format)
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }
    metadata = {"format": str(RUN_FORMAT), "rounds_done": str(run.protocol.rounds)}
    save_file(tensors, folder / "checkpoint.safetensors", metadata)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None

"""From a config to a stream of measured rounds."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedbound.sim.algorithm.draws import Cohort, Draws, Purpose, RandomDraws, generator
from fedbound.sim.algorithm.engines import train_batched, train_loop
from fedbound.sim.algorithm.problem import Evaluation, Problem
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.algorithm.simulator import Part, Round, Simulator
from fedbound.sim.compute.blocks import Gathered, Measured
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.norms import dot
from fedbound.sim.compute.selection import kept_entries
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.measure.cohort import (
    measure_clients,
    measure_objective,
    measure_round,
    measure_steps,
    unmasked_share,
)
from fedbound.sim.measure.population import Population
from fedbound.sim.measure.quantities import Detail

_LARGEST_TENSOR = 2**29  # numbers that cannot be split into blocks
# glibc maps fresh pages for every tensor of over 32 MiB, which costs more than most arithmetic.
_BLOCK_MEGABYTES = {"cpu": 28}
_GPU_BLOCK_MEGABYTES = 1024
_PATH_ALLOWANCE = 8  # a measured round's local paths may take this many times a block


class State(NamedTuple):
    """All that a run needs to go on, since draws derive from the seed and the round."""

    rounds_done: int
    x: Tensor  # [R, d]


class Record(NamedTuple):
    """One round's measurements, still on the device, and the models after it."""

    round: int
    cohort: Cohort
    measured: Measured
    next_x: Tensor


def prepare(config: Config, problem: Problem, secret: Secret | None = None) -> Simulator:
    """The config's run, ready to start. Raises InputError for one that cannot be run.

    `secret` is that of a stored run. A new run that needs one gets a new one.
    """
    protocol, d = config.protocol, len(problem.start)
    per_slot = protocol.gradients_per_client * max(problem.sample_width, 1)
    measured_clients = problem.clients if config.measure_every else 0
    held = max(
        config.replicates * max(d, protocol.cohort_size * per_slot, 2 * measured_clients),
        problem.gradient_cost,
        protocol.local_steps * d * bool(config.measure_every),
    )
    if held > _LARGEST_TENSOR:
        raise InputError(
            f"a round would hold {held:,} numbers at once, over the limit of {_LARGEST_TENSOR:,}; "
            "lower replicates, protocol.cohort_size, local_steps, batch_size or the model's size."
        )
    secret = (secret or Secret()) if config.secret else None
    draws = RandomDraws(problem, protocol, config.seed, config.replicates, secret)
    return bind(config, problem, draws)


def bind(config: Config, problem: Problem, draws: Draws) -> Simulator:
    """Choose the engine and the size of a block. Neither depends on what is measured."""
    start = problem.start
    usual = _BLOCK_MEGABYTES.get(start.device.type, _GPU_BLOCK_MEGABYTES)
    numbers = (config.block_megabytes or usual) * 2**20 / start.element_size()
    path = config.protocol.local_steps * len(start) / _PATH_ALLOWANCE
    loops = config.engine == "loop" or (config.engine == "auto" and problem.prefers_loop)
    fitting = max(1, int(numbers / max(problem.gradient_cost, path)))
    return Simulator(
        problem=problem,
        protocol=config.protocol,
        draws=draws,
        engine=train_loop if loops else train_batched,
        clients_at_once=1 if problem.one_at_a_time else fitting,
    )


def simulate(
    run: Simulator, detail_at: Callable[[int], Detail], start: State | None = None
) -> Iterator[Record]:
    """Run the rounds after `start`. Measuring has its own draws, so it never changes the run."""
    first, x = start or State(0, run.start())
    direction = cache(lambda: _direction(run))
    evaluated: Evaluation | None = None
    for t in range(first, run.protocol.rounds):
        detail, cohort = detail_at(t), run.draws.cohort(t)
        before, evaluated = evaluated, None
        population = None
        if Detail.OBJECTIVE in detail:
            before = before or run.problem.evaluate(x)
            if Detail.POPULATION in detail:
                population = Population(run, x, before.gradient, detail)
        along = direction() if Detail.STEPS in detail else None
        round_, measured, sums = _watched_round(run, t, x, cohort, detail, along, population)
        if Detail.OBJECTIVE in detail:
            assert before is not None
            evaluated = run.problem.evaluate(round_.next_x)
            measured |= measure_objective(round_, sums["unmasked"], before, evaluated)
        x = round_.next_x
        yield Record(t, cohort, measured, x)


def _watched_round(
    run: Simulator,
    t: int,
    x: Tensor,
    cohort: Cohort,
    detail: Detail,
    direction: Tensor | None,
    population: Population | None,
) -> tuple[Round, Measured, Measured]:
    """The round, its measurements, and its sums over the cohort."""
    gathered = Gathered()
    holds_everyone = cohort.clients.shape[1] == run.problem.clients

    def watch(part: Part) -> None:
        each = measure_clients(run, part)
        if direction is not None:
            each |= measure_steps(run, part, direction)
        sums = {"unmasked": unmasked_share(run, part)} if Detail.OBJECTIVE in detail else {}
        gathered.add(part.block, each, sums)
        if population and holds_everyone:
            population.add(part.block, part.clients, part.updates)

    keep_path = direction is not None or bool(population and holds_everyone)
    round_ = run.round(t, x, cohort, watch, keep_path)
    measured = gathered.each()
    measured |= measure_round(round_, upload(cohort.present, x.device), measured)
    if direction is not None:
        measured["model_along"] = dot(x, direction)
    if population:
        if not holds_everyone:
            population.train_everyone(t, cohort)
        measured |= population.measured(t, round_)
    return round_, measured, gathered.sums()


def smallest_kept_share(problem: Problem, sparsity: float) -> float:
    return min(kept_entries(n, sparsity) / n for n in problem.sizes)


def _direction(run: Simulator) -> Tensor:
    """The unit vector r. Its first entry is positive, so in one dimension it is 1."""
    d = len(run.problem.start)
    r = generator(run.draws.seed, 0, Purpose.DIRECTION).standard_normal(d)
    return upload(r * np.sign(r[0]) / np.linalg.norm(r), run.draws.device)

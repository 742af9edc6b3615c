"""From a config and its problem to a simulator that is ready to start."""

import math

import numpy as np

from fedbound.sim.algorithm.draws import Draws, RandomDraws
from fedbound.sim.algorithm.engines import train_batched, train_loop
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.algorithm.state import initial, require_states_fit
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.compute.devices import block_bytes
from fedbound.sim.compute.selection import kept_entries
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.noise.matrix import NoiseMatrix

_LARGEST_TENSOR = 2**29  # numbers that cannot be split into blocks
_MOST_GROWTH = 1e6  # of correlated noise, beyond which float32 would lose its newest part
# glibc maps fresh pages for every tensor of over 32 MiB, which costs more than most arithmetic.
_BLOCK_MEGABYTES = 28
_SPAN_ALLOWANCE = 1.5  # in the span of their rows, clients hold fewer tensors of a block's size
_PATH_ALLOWANCE = 8  # a measured round's local paths may take this many times a block


def prepare(config: Config, problem: Problem, secret: Secret | None = None) -> Simulator:
    """The config's run. Raises InputError for one that cannot be run.

    `secret` is that of a stored run. A new run that needs one gets a new one.
    """
    method, d = method_of(config.protocol), len(problem.start)
    per_slot = method.gradients_per_client * max(problem.sample_width, 1)
    measured_clients = problem.clients if config.measure_every else 0
    held = max(
        config.replicates * max(d, method.cohort_size * per_slot, 2 * measured_clients),
        problem.gradient_cost,
        method.local_steps * d * bool(config.measure_every),
    )
    if held > _LARGEST_TENSOR:
        raise InputError(
            f"a round would hold {held:,} numbers at once, over the limit of {_LARGEST_TENSOR:,}; "
            "lower replicates, protocol.cohort_size, local_steps, batch_size or the model's size."
        )
    each = sum(
        math.prod(v.shape) for v in initial(method.client_rules, problem.start[None]).values()
    )
    if (kept := config.replicates * problem.clients * each) > _LARGEST_TENSOR:
        raise InputError(
            f"the clients would keep {kept:,} numbers between rounds, over the limit of "
            f"{_LARGEST_TENSOR:,}; lower replicates or the model's size, or keep no client state."
        )
    if method.matrix is not None and method.noised:
        _require_usable(method.matrix, config.replicates * d)
    secret = (secret or Secret()) if config.secret else None
    return bind(config, RandomDraws(problem, method, config.seed, config.replicates, secret))


def _require_usable(matrix: NoiseMatrix, numbers: int) -> None:
    """`numbers` is the size of one of its buffers."""
    if (kept := matrix.buffers * numbers) > _LARGEST_TENSOR:
        raise InputError(
            f"the noise would keep {kept:,} numbers between rounds, over the limit of "
            f'{_LARGEST_TENSOR:,}; lower replicates or protocol.bands, or use noise = "blt".'
        )
    with np.errstate(all="ignore"):
        grows = not np.abs(matrix.inverse_column).max() < _MOST_GROWTH
    if grows:
        raise InputError(
            "with these noise_coefficients the noise would grow from round to round, to over "
            f"{_MOST_GROWTH:,.0f} times its first size. Give the first column of C, not of its "
            "inverse; positive coefficients that fall are always stable."
        )


def bind(config: Config, draws: Draws) -> Simulator:
    """Choose the engine and the size of a block. Neither depends on what is measured."""
    problem, method, start = draws.problem, draws.method, draws.problem.start
    if problem.shares is not None and method.cohorts not in ("weighted", "replacement"):
        raise InputError(
            'the objective has shares, which the server would ignore; set cohorts = "weighted" '
            'or "replacement".'
        )
    if method.cohorts == "weighted" and config.objective is None:
        raise InputError('cohorts = "weighted" needs an [objective] with shares; data have none.')
    require_states_fit(method, problem)
    usual = _BLOCK_MEGABYTES if start.device.type == "cpu" else block_bytes(start.device) / 2**20
    numbers = (config.block_megabytes or usual) * 2**20 / start.element_size()
    numbers *= _SPAN_ALLOWANCE if problem.most_rank else 1
    path = method.local_steps * len(start) / _PATH_ALLOWANCE
    loops = config.engine == "loop" or (config.engine == "auto" and problem.prefers_loop)
    fitting = max(1, int(numbers / max(problem.gradient_cost, path)))
    return Simulator(
        problem=problem,
        method=method,
        draws=draws,
        engine=train_loop if loops else train_batched,
        clients_at_once=1 if problem.one_at_a_time else fitting,
    )


def smallest_kept_share(problem: Problem, sparsity: float) -> float:
    return min(kept_entries(n, sparsity) / n for n in problem.sizes)

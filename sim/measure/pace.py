"""How often a run measures all its clients, and how many rows its curves take, by default.

Costs are counted in the numbers that pass through gradients, so they depend on no machine.
"""

import itertools

from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.config.run import Config
from fedbound.sim.measure.curves import FEWEST_POINTS
from fedbound.sim.models.learner import Learner

_ROUND = 2**19  # what any round costs, however small
_CALL = 2**15  # what any gradient costs, if clients train one at a time
_PASSES = 6  # over the parameters, for each local step that is measured
_UNNOTICED = 2**27  # about a second
_CURVE_SHARE = 0.1  # of a round, for a point of the curves. Accuracies can add as much again.
_ROW = 24  # what any row costs, however narrow
_PARAMETERS_PER_NUMBER = 128  # a matrix product handles so many in the time of one activation
_FEWEST_ROWS = 64  # a smaller sample would show nothing


def paced(config: Config, problem: Problem) -> Config:
    """Return the config with `measure_every` and `curve_rows` chosen, where it leaves them out.

    Objectives and digits are there to be checked against claims, and so measure every round.
    """
    stated = "measure_every" in config.model_fields_set
    if not (stated or config.measure_path or config.quantities) and config.on_own_data:
        config = config.model_copy(update={"measure_every": _measure_every(config, problem)})
    turned_off = stated and not config.measure_every
    if turned_off or config.measure_every == 1 or config.curve_rows is not None:
        return config
    return config.model_copy(update={"curve_rows": _curve_rows(config, problem)})


def _gradient_cost(config: Config, problem: Problem) -> int:
    loops = config.engine == "loop" or (config.engine == "auto" and problem.prefers_loop)
    return problem.gradient_cost + _CALL * loops


def _round_cost(config: Config, problem: Problem) -> int:
    """In the span of a client's rows, its local steps cost one gradient in all."""
    protocol = config.protocol
    gradients = protocol.cohort_size * (1 if problem.most_rank else protocol.local_steps)
    return _ROUND + gradients * config.replicates * _gradient_cost(config, problem)


def _measure_every(config: Config, problem: Problem) -> int:
    """Return the first of 1, 2, 5, 10… at which measuring costs less than training, or 0."""
    protocol, training = config.protocol, _round_cost(config, problem)
    each = config.replicates * (_gradient_cost(config, problem) + _PASSES * len(problem.start))
    everyone = (1 + problem.stochastic) * problem.clients * (protocol.local_steps + 2) * each
    measuring = 2 * _ROUND + everyone + 3 * config.replicates * problem.evaluation_cost
    if protocol.rounds * measuring <= _UNNOTICED:
        return 1
    if protocol.rounds * training < measuring:
        return 0
    paces = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return next(pace for pace in paces if pace * training >= measuring)


def _curve_rows(config: Config, problem: Problem) -> int:
    """Return as many rows as cost a small share of a round, or about a second in all.

    The number does not depend on the run's length, so that an extended run has the sample of an
    unbroken one. An objective has no rows, and its curves take all of its clients.
    """
    if not isinstance(problem, Learner):
        return problem.clients
    allowed = max(_CURVE_SHARE * _round_cost(config, problem), _UNNOTICED / (2 * FEWEST_POINTS))
    row = _ROW + problem.row_cost + len(problem.start) / _PARAMETERS_PER_NUMBER
    two_digits = float(f"{allowed / (config.replicates * row):.2g}")
    return max(_FEWEST_ROWS, int(two_digits))

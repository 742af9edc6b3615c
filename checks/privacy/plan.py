"""A run and its guarantee, bound together."""

from dataclasses import replace

from fedbound.checks.accounted import mechanism_of
from fedbound.checks.privacy.calibrated import calibrated
from fedbound.checks.privacy.target import NO_SURVEY, Upfront
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.recipe import completed
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.problems.binding import prepare
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.calibration import affordable_rounds


class AccountedRun:
    """The sampler, the bounds, the noise and the accountant all read one frozen `Method`.

    The accountant takes it, N and the cost of the survey and the statistics from the very objects
    that run, so they cannot disagree.
    """

    def __init__(self, config: Config, problem: Problem, secret: Secret | None = None):
        config = settled(config, problem)
        config.protocol.require_clients(problem.clients, "protocol.", problem.stated_clients)
        self.target_epsilon, upfront = config.protocol.target_epsilon, _upfront(problem)
        self.config = calibrated(config, problem.stated_clients, upfront)
        self.run = prepare(self.config, problem, secret)
        mechanism, self.not_private = _mechanism(self.run.method, self.run.problem)
        delta = self.config.protocol.delta
        self.statistics_epsilon = mechanism.statistics_epsilon(delta - upfront.delta)
        rest = mechanism.spend(self.run.method.rounds, delta - upfront.delta)
        self.guarantee = replace(rest, epsilons=rest.epsilons + upfront.epsilon, delta=delta)
        if self.not_private:
            why = f"none (not private: {self.not_private})"
            self.guarantee = replace(self.guarantee, accountant=why)


def settled(config: Config, problem: Problem) -> Config:
    """Return the config with all that follows from its problem written in.

    That is the settings that were left open, δ, the dtype, the statistics' noise, and the rounds
    that `max_epsilon` buys.
    """
    of_model = len(problem.start), problem.update_scale, problem.reads_text
    protocol = completed(config, problem.stated_clients, *of_model)
    protocol = protocol.for_clients(problem.stated_clients)
    config = config.model_copy(update={"protocol": protocol})
    if config.data is not None and config.data.statistics_noise is None:
        data = config.data.model_copy(update={"statistics_noise": problem.statistics_noise})
        config = config.model_copy(update={"data": data})
    if problem.start.element_size() == 8:  # a module in float64 trains in it
        config = config.model_copy(update={"dtype": "float64"})
    if (budget := protocol.max_epsilon) is None:
        return config
    protocol.require_clients(problem.clients, "protocol.")
    mechanism, why_not = _mechanism(method_of(protocol), problem)
    if why_not:
        raise InputError(f"no round is within max_epsilon, since {why_not}.")
    upfront = _upfront(problem)
    left, delta = upfront.left_of(budget), protocol.delta - upfront.delta
    if not (rounds := affordable_rounds(mechanism, protocol.rounds, delta, left)):
        raise InputError(
            f"ε is {mechanism.epsilon(1, delta).epsilon + upfront.epsilon:.3g} after one round, "
            f"over max_epsilon = {budget:g}; raise it or noise_multiplier."
        )
    return config.model_copy(update={"protocol": protocol.model_copy(update={"rounds": rounds})})


def _upfront(problem: Problem) -> Upfront:
    survey = problem.survey
    return Upfront.of(survey.count_epsilon, survey.selection_delta) if survey else NO_SURVEY


def _mechanism(method: Method, problem: Problem) -> tuple[Mechanism, str]:
    return mechanism_of(method, problem.stated_clients, problem.statistics_noise)

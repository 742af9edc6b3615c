"""A run and its guarantee, bound together."""

from dataclasses import replace

from fedbound.checks.privacy.accounted import calibrated, mechanism_of
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.config.run import Config
from fedbound.sim.problems.binding import prepare


class Plan:
    """The sampler, the bounds, the noise and the accountant all read one frozen `Method`.

    The accountant takes it, and N, from the very object that runs, so they cannot disagree.
    """

    def __init__(self, config: Config, problem: Problem, secret: Secret | None = None):
        config.protocol.require_clients(problem.clients, "protocol.")
        self.target_epsilon = config.protocol.target_epsilon
        self.config = calibrated(config, problem.clients)
        self.run = prepare(self.config, problem, secret)
        mechanism, self.not_private = mechanism_of(self.run.method, self.run.problem.clients)
        self.guarantee = mechanism.spend(self.run.method.rounds, config.protocol.delta)
        if self.not_private:
            why = f"none (not private: {self.not_private})"
            self.guarantee = replace(self.guarantee, accountant=why)

"""A run and its guarantee, bound together."""

from fedbound.checks.privacy.accounted import accounted, calibrated
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.config.run import Config
from fedbound.sim.measure.simulation import prepare


class Plan:
    """The sampler, the clip, the noise and the accountant all read one frozen `Protocol`.

    The accountant takes it, and N, from the very object that runs, so they cannot disagree.
    """

    def __init__(self, config: Config, problem: Problem, secret: Secret | None = None):
        config.protocol.require_clients(problem.clients, "protocol.")
        self.target_epsilon = config.protocol.target_epsilon
        self.config = calibrated(config, problem.clients)
        self.run = prepare(self.config, problem, secret)
        protocol, clients = self.run.protocol, self.run.problem.clients
        self.guarantee = accounted(protocol, clients).spend(protocol.rounds, protocol.delta)

"""Simulating a population that is made of many copies of a few users."""

from dataclasses import replace

import numpy as np

from fedbound.sim.algorithm.draws import Cohort, Draws, Purpose, RandomDraws
from fedbound.sim.algorithm.problem import Indices
from fedbound.sim.algorithm.state import initial
from fedbound.sim.algorithm.step import Simulator


class _CopiesAsOne(RandomDraws):
    """The usual cohorts, with one slot for each user, which counts as often as it has copies."""

    users: int

    def __init__(self, draws: Draws, users: int):
        vars(self).update(vars(draws), users=users)  # with their seating, which is slow to make

    def cohort(self, t: int) -> Cohort:
        copies, slots = self._copies(t), np.tile(np.arange(self.users), (self.replicates, 1))
        return Cohort(slots, copies > 0, None, draws=copies)

    def _copies(self, t: int) -> Indices:
        """Return [R, users]: how many copies of each user are in the round's cohort."""
        method, (each, more) = self.method, divmod(self.problem.clients, self.users)
        if method.sampling == "poisson" and not (method.seated or method.cohorts == "replacement"):
            there = each + (np.arange(self.users) < more)  # and each joins by itself
            rate = method.cohort_size / self.problem.stated_clients
            rng = self._generator(t, Purpose.COHORT)
            return rng.binomial(there, rate, (self.replicates, self.users))
        drawn = super().cohort(t)
        times = drawn.present if drawn.draws is None else drawn.draws
        counted = zip(drawn.clients % self.users, times, strict=True)
        return np.array([np.bincount(*own, self.users) for own in counted], np.int64)


def with_copies_as_one(run: Simulator, users: int) -> Simulator:
    """Return the same run, in which a user trains once a round for all its copies, if it can.

    Client k must be a copy of client k mod `users`. Copies send the same update unless they draw
    minibatches or anything else of their own, or keep a state. In those cases, or if a cohort has
    fewer members than there are users, the run is returned as it is.
    """
    problem, method = run.problem, run.method
    differ = run.stochastic or initial(method.client_rules, problem.start[None])
    if differ or method.noise_at == "clients" or method.cohort_size <= users:
        return run
    return replace(run, draws=_CopiesAsOne(run.draws, users))

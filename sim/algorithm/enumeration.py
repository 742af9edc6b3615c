"""Every outcome of a small separable run, as weighted replicates for the real engine."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedbound.sim.algorithm.draws import Cohort, Draws
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.compute.blocks import Block
from fedbound.sim.compute.devices import upload


def count_paths(problem: Problem, method: Method) -> int:
    """The sequences of cohorts and gradient signs in a run, counted up to 2**64."""
    clients, size = problem.clients, method.cohort_size
    fixed = method.sampling == "fixed" or size == clients
    cohorts = math.comb(clients, min(size, clients - size, 64)) if fixed else 2 ** min(clients, 64)
    signs = clients * method.gradients_per_client * problem.sample_width
    return min((cohorts << min(signs, 64)) ** min(method.rounds, 64), 2**64)


class EnumeratedDraws(Draws):
    """`blocks` copies of the whole tree of outcomes over the rounds.

    Gaussian noise cannot be enumerated, so each block draws its own and shares it among its
    outcomes. A block's weighted mean is then an exact expectation given its noise.
    """

    def __init__(self, problem: Problem, method: Method, seed: int, blocks: int):
        super().__init__(problem, method, seed)
        self.blocks = blocks
        members, chances = _cohorts(problem.clients, method)
        shape = (problem.clients, method.gradients_per_client, problem.sample_width)
        signs = _all_bits(math.prod(shape))
        self._members = np.repeat(members, len(signs), axis=0)
        self._chances = np.repeat(chances, len(signs)) / len(signs)
        samples = (0.25 + signs / 2).reshape(len(signs), *shape)
        self._samples = np.tile(samples, (len(members), 1, 1, 1))
        self._paths = len(self._chances) ** method.rounds
        self.replicates = blocks * self._paths

    @property
    def weights(self) -> NDArray[np.float64]:
        """Each replicate's probability within its block."""
        return np.prod([self._chances[self._outcome(t)] for t in range(self.method.rounds)], 0)

    def cohort(self, t: int) -> Cohort:
        outcome = self._outcome(t)
        return Cohort(
            clients=np.tile(np.arange(self.problem.clients), (self.replicates, 1)),
            present=self._members[outcome],
            samples=self._samples[outcome] if self.problem.sample_width else None,
        )

    def noise(self, t: int, slots: int, message: int, width: int) -> Callable[[Block], Tensor]:
        whole = self._normal(t, message)((self.blocks, slots, width))
        whole = whole.repeat_interleave(self._paths, dim=0)
        return lambda block: whole[block.rows, block.columns]

    def expectation(self, t: int, values: Tensor) -> Tensor:
        """The exact mean of values [R, ...] over round t's outcomes, given the earlier rounds."""
        outcomes = len(self._chances)
        tree = values.reshape(self.blocks * outcomes**t, outcomes, -1)
        mean = (tree * upload(self._chances, self.device)[:, None]).sum(1, keepdim=True)
        return mean.expand_as(tree).reshape(values.shape)

    def _outcome(self, t: int) -> NDArray[np.int64]:
        """Each replicate's outcome in round t: a digit of its index, the first round highest."""
        outcomes = len(self._chances)
        later = outcomes ** (self.method.rounds - 1 - t)
        return np.arange(self.replicates) // later % outcomes


def _all_bits(length: int) -> NDArray[np.bool_]:
    return (np.arange(2**length)[:, None] >> np.arange(length) & 1).astype(bool)


def _cohorts(clients: int, method: Method) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Every possible cohort as a row of memberships, and its probability."""
    size = method.cohort_size
    if method.sampling == "poisson" and size < clients:
        members = _all_bits(clients)
        return members, np.where(members, size / clients, 1 - size / clients).prod(1)
    chosen = np.array(list(combinations(range(clients), size)))
    members = np.zeros((len(chosen), clients), dtype=bool)
    np.put_along_axis(members, chosen, True, axis=1)
    return members, np.full(len(chosen), 1 / len(chosen))

"""All randomness, derived from (seed, round, purpose) and never from global state."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.config import Protocol
from fedbound.sim.problem import Problem


class Purpose(IntEnum):
    """One independent stream each. Changing a value changes the draws of every stored config."""

    PROBLEM = 0
    START = 1
    DIRECTION = 2
    COHORT = 3
    BATCHES = 4
    NOISE = 5
    POPULATION = 6
    SECOND_PASS = 7


def generator(seed: int, round_: int, purpose: Purpose) -> np.random.Generator:
    # Not torch's CPU generator: it keeps 32 bits of a seed, so long runs would reuse their noise.
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(round_, int(purpose))))


class Cohort(NamedTuple):
    """C ≥ 1 slots for each replicate. A slot that is not `present` is padding, and adds nothing."""

    clients: Tensor  # [R, C], distinct within a replicate
    present: Tensor  # [R, C]
    samples: Tensor | None  # [R, C, gradients, sample_width], uniform on [0, 1)


class Draws(ABC):
    """The random inputs of every round, for R replicates."""

    replicates: int

    def __init__(self, problem: Problem, protocol: Protocol, seed: int):
        self.problem, self.protocol, self.seed = problem, protocol, seed
        self.device = problem.start.device

    @abstractmethod
    def cohort(self, t: int) -> Cohort: ...

    @abstractmethod
    def noise(self, t: int, slots: int) -> Tensor:
        """Standard normal numbers [R, slots, d]."""

    def _normal(self, t: int, shape: tuple[int, ...]) -> Tensor:
        rng, dtype = generator(self.seed, t, Purpose.NOISE), self.problem.start.dtype
        if self.device.type == "cuda":
            source = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
            return torch.randn(shape, generator=source, dtype=dtype, device=self.device)
        if dtype == torch.float32:
            return self._place(rng.standard_normal(shape, dtype=np.float32))
        return self._place(rng.standard_normal(shape))

    def _place(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)


class RandomDraws(Draws):
    """Independent replicates. Cohorts are drawn on the host, which so knows their width."""

    def __init__(self, problem: Problem, protocol: Protocol, seed: int, replicates: int):
        super().__init__(problem, protocol, seed)
        self.replicates = replicates

    def cohort(self, t: int) -> Cohort:
        clients, size = self.problem.clients, self.protocol.cohort_size
        lots = generator(self.seed, t, Purpose.COHORT).random((self.replicates, clients))
        if self.protocol.sampling == "poisson":
            sizes = (lots < size / clients).sum(1)
        else:
            sizes = np.full(self.replicates, size)
        width = max(1, int(sizes.max()))
        return Cohort(
            clients=self._place(lots.argsort(1)[:, :width]),
            present=self._place(np.arange(width) < sizes[:, None]),
            samples=self._samples(t, Purpose.BATCHES, width),
        )

    def noise(self, t: int, slots: int) -> Tensor:
        return self._normal(t, (self.replicates, slots, len(self.problem.start)))

    def population_samples(self, t: int, cohort: Cohort) -> Tensor | None:
        """Samples for all N clients, which for the cohort are the ones that it trained on."""
        samples = self._samples(t, Purpose.POPULATION, self.problem.clients)
        if samples is None or cohort.samples is None:
            return None
        slots = cohort.clients[..., None, None].expand_as(cohort.samples)
        return samples.scatter(1, slots, cohort.samples)

    def second_pass_samples(self, t: int) -> Tensor | None:
        """Samples for all N clients that are independent of the round."""
        return self._samples(t, Purpose.SECOND_PASS, self.problem.clients)

    def _samples(self, t: int, purpose: Purpose, slots: int) -> Tensor | None:
        if not self.problem.sample_width:
            return None
        per_client = (self.protocol.gradients_per_client, self.problem.sample_width)
        rng = generator(self.seed, t, purpose)
        return self._place(rng.random((self.replicates, slots, *per_client)))

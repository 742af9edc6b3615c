"""All randomness, derived from (seed, round, purpose) and never from global state.

With a secret, that takes the seed's place for the sum's noise and for the cohorts.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedbound.sim.algorithm.chance import Chance, Site, Source
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import Indices, Problem, Uniforms
from fedbound.sim.algorithm.seating import Seating
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.compute import by_name
from fedbound.sim.compute.blocks import Block
from fedbound.sim.compute.devices import normal_stream, seeded, upload

_FEW_CLIENTS = 2048
_MOST_LOTS = 2**25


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
    TEST_ROWS = 8
    VALIDATION_ROWS = 9
    SEATS = 10
    STATISTICS = 16
    CURVES = 32
    RULES = 33
    RULES_AGAIN = 34
    OTHER_MESSAGES = 64  # plus a message's place, for its noise


def generator(seed: int, round_: int, purpose: int) -> np.random.Generator:
    # Not torch's CPU generator: it keeps 32 bits of a seed, so long runs would reuse their noise.
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(round_, int(purpose))))


def stream(seed: int, *place: int) -> int:
    """64 bits for this use of the seed."""
    return int(np.random.SeedSequence(seed, spawn_key=place).generate_state(1, np.uint64)[0])


class Cohort(NamedTuple):
    """C ≥ 1 slots for each replicate. A slot that is not `present` is padding, and adds nothing.

    In an enumeration a slot can stand for several identical clients. `present` then counts the
    members among them, and `copies` all of them.
    """

    clients: Indices  # [R, C], distinct within a replicate
    present: NDArray[Any]  # [R, C]
    samples: Uniforms | None  # [R, C, gradients, sample_width]
    copies: Indices | None = None  # [R, C]
    draws: Indices | None = None  # [R, C]: how often each member was drawn, if with replacement

    def weights(self, problem: Problem, method: Method) -> NDArray[Any] | None:
        """How many times each slot counts in the sum, unless that is `present`."""
        if method.cohorts == "weighted" and problem.shares is not None:
            return self.present * problem.shares[self.clients]
        return self.draws


class Draws(Source):
    """The random inputs of every round, for R replicates."""

    replicates: int

    def __init__(self, problem: Problem, method: Method, seed: int, secret: Secret | None = None):
        self.problem, self.method, self.seed, self.secret = problem, method, seed, secret
        self.device = problem.start.device
        if method.seated:  # here, since a round's secret is tied to that round
            self.seating = self._seating()

    @abstractmethod
    def cohort(self, t: int) -> Cohort: ...

    def _seating(self) -> Seating:
        """Seat the clients so that a change to one user moves no other.

        Clients with no names sit in the order of their numbers. Where a user may be added or
        removed, its seat follows from its name alone. Where it may be replaced, seats are shuffled.
        """
        problem, method = self.problem, self.method
        if method.cohorts == "cyclic":
            return Seating(method, np.arange(problem.clients), problem.clients)
        seats = self._places if method.sampling == "fixed" else problem.stated_clients
        if problem.keys is None:
            tickets = np.arange(problem.clients)
        elif method.sampling == "fixed":
            tickets = self._generator(0, Purpose.SEATS).permutation(seats)[: problem.clients]
        else:
            own = by_name.derived(problem.keys, stream(self.seed, 0, Purpose.SEATS))
            tickets = (own >> 1).astype(np.int64)
        return Seating(method, tickets, seats)

    @property
    def _places(self) -> int:
        """How many are drawn from. Those beyond the clients are empty, and send nothing.

        A fixed-size cohort is drawn from at least the stated N, as the accountant assumes.
        """
        problem = self.problem
        if self.method.sampling == "poisson":
            return problem.clients
        return max(problem.clients + problem.absent_clients, problem.stated_clients)

    @property
    def odds(self) -> NDArray[np.float64]:
        """Of each client, in one draw with replacement."""
        shares = (
            np.ones(self.problem.clients) if self.problem.shares is None else self.problem.shares
        )
        return shares / shares.sum()

    @abstractmethod
    def noise(self, t: int, slots: int, message: int, width: int) -> Callable[[Block], Tensor]:
        """Standard normal numbers [R, slots, width], to be taken block by block, in order."""

    def tied_to(self, *values: Tensor) -> Self:
        """Return these draws with their secret, if they have one, tied to the given values."""
        return self if self.secret is None else self._with(self.secret.tied_to(*values))

    def public(self) -> Self:
        """Return these draws without their secret, for what is only measured."""
        return self._with(None)

    def _with(self, secret: Secret | None) -> Self:
        other = copy.copy(self)
        other.secret = secret
        return other

    def for_problem(
        self, t: int, purpose: Purpose, block: Block, clients: Indices
    ) -> AbstractContextManager[None]:
        """Within this, what the problem draws by itself is fixed by the seed too."""
        if not self.problem.draws_its_own:
            return nullcontext()
        keys = self.problem.keys
        who = block.columns.start if keys is None else keys[clients].item()
        return seeded(stream(self.seed, t, purpose, block.rows.start, who), self.device)

    def _generator(self, t: int, purpose: int) -> np.random.Generator:
        """For the draws that the guarantee needs to be unknown."""
        if self.secret is not None:
            return self.secret.generator(t, purpose)
        return generator(self.seed, t, purpose)

    def _normal(self, t: int, message: int) -> Callable[[tuple[int, ...]], Tensor]:
        """Return a stream of standard normal numbers, which is the same however it is split."""
        purpose = Purpose.OTHER_MESSAGES + message if message else Purpose.NOISE
        rng, start = self._generator(t, purpose), self.problem.start
        if self.secret is not None:
            # On the host, as a GPU's generator keeps 64 bits; and in float64, for the far tails.
            return lambda shape: upload(rng.standard_normal(shape), self.device).to(start.dtype)
        if self.device.type == "cuda":
            usual = self.replicates * self.method.cohort_size * len(start)
            return normal_stream(start, int(rng.integers(2**63)), usual)
        dtype = np.float32 if start.dtype == torch.float32 else np.float64
        return lambda shape: upload(rng.standard_normal(shape, dtype), self.device)


class RandomDraws(Draws):
    """Independent replicates. Cohorts are drawn on the host, which so knows their width."""

    def __init__(
        self,
        problem: Problem,
        method: Method,
        seed: int,
        replicates: int,
        secret: Secret | None = None,
    ):
        super().__init__(problem, method, seed, secret)
        self.replicates = replicates

    def cohort(self, t: int) -> Cohort:
        samples = self.samples(t, Purpose.BATCHES)
        if self.method.seated:
            clients, present = self._of_those_due(t)
            return Cohort(clients, present, samples(0, clients))
        rng, size = self._generator(t, Purpose.COHORT), self.method.cohort_size
        if self.method.cohorts == "replacement":  # one drawn twice trains once
            draws = rng.multinomial(size, self.odds, self.replicates)
            clients = np.argsort(draws == 0, 1, stable=True)[:, :size]
            draws = np.take_along_axis(draws, clients, 1)
            return Cohort(clients, draws > 0, samples(0, clients), draws=draws)
        few = self._places <= min(_FEW_CLIENTS, _MOST_LOTS // self.replicates)
        sample = self._by_lot if few else self._by_size
        clients, sizes = sample(rng)
        present = np.arange(clients.shape[1]) < sizes[:, None]
        if self.secret is not None:  # members in order, so that equal cohorts round alike
            count = self.problem.clients
            ranked = np.sort(np.where(present & (clients < count), clients, clients + self._places))
            clients, present = _distinct(ranked % self._places, count), ranked < count
        return Cohort(clients, present, samples(0, clients))

    def noise(self, t: int, slots: int, message: int, width: int) -> Callable[[Block], Tensor]:
        normal = self._normal(t, message)
        return lambda block: normal((*block.shape, width))

    def rule_uniforms(self, site: Site, chance: Chance) -> Uniforms:
        """A client's are keyed by its name, or else by its number, whoever else takes part."""
        purpose = Purpose.RULES_AGAIN if chance.again else Purpose.RULES
        keys, named = np.zeros((1, 1), np.uint64), self.problem.keys
        if site.owner == "client":
            assert chance.clients is not None
            keys = chance.clients.astype(np.uint64) if named is None else named[chance.clients]
        use = stream(self.seed, chance.round, purpose, site.number)
        streams = by_name.derived(by_name.derived(keys, use), chance.replicates)
        return by_name.uniforms(streams[..., None], np.arange(site.entries))

    def samples(self, t: int, purpose: Purpose) -> Callable[[int, Indices], Uniforms | None]:
        """Samples for one block after another, given its first replicate and its clients."""
        if not self.problem.sample_width:
            return lambda *_: None
        each = self.method.gradients_per_client, self.problem.sample_width
        if (keys := self.problem.keys) is None:
            rng = generator(self.seed, t, purpose)
            return lambda _, clients: rng.random((*clients.shape, *each))
        places, use = np.arange(each[0] * each[1]).reshape(each), stream(self.seed, t, purpose)

        def own(first: int, clients: Indices) -> Uniforms:
            replicates = first + np.arange(len(clients))[:, None]
            streams = by_name.derived(by_name.derived(keys[clients], use), replicates)
            return by_name.uniforms(streams[..., None, None], places)

        return own

    def _of_those_due(self, t: int) -> tuple[Indices, NDArray[np.bool_]]:
        """Return the slots, and which are present: all who are due, or a group's Poisson sample."""
        method, due = self.method, self.seating.due(t)
        if method.cohorts != "groups" or not len(due):  # an empty cohort has one absent slot
            slots = np.tile(due if len(due) else 0, (self.replicates, 1))
            return slots, np.full(slots.shape, bool(len(due)))
        rate = method.separation * method.cohort_size / self.problem.stated_clients
        joins = self._generator(t, Purpose.COHORT).random((self.replicates, len(due))) < rate
        slots = np.argsort(~joins, 1, stable=True)[:, : max(1, joins.sum(1).max())]
        return due[slots], np.take_along_axis(joins, slots, 1)

    def _by_lot(self, rng: np.random.Generator) -> tuple[Indices, Indices]:
        """Every client draws a lot, for all replicates at once."""
        clients, size = self._places, self.method.cohort_size
        lots = rng.random((self.replicates, clients))
        if self.method.sampling == "poisson":
            sizes = (lots < size / self.problem.stated_clients).sum(1)
        else:
            sizes = np.full(self.replicates, size)
        return lots.argsort(1)[:, : max(1, sizes.max())].copy(), sizes

    def _by_size(self, rng: np.random.Generator) -> tuple[Indices, Indices]:
        """The same law, in time that does not grow with N: first how many, then who."""
        clients, size = self._places, self.method.cohort_size
        sizes = np.full(self.replicates, size)
        if self.method.sampling == "poisson":
            sizes = rng.binomial(clients, size / self.problem.stated_clients, self.replicates)
        width = max(1, sizes.max())
        return np.stack([rng.choice(clients, width, replace=False) for _ in sizes]), sizes


def _distinct(slots: Indices, clients: int) -> Indices:
    """The slots [R, C], with each empty place given a client that its replicate does not have."""
    for row in np.flatnonzero((slots >= clients).any(1)):
        empty = slots[row] >= clients
        slots[row, empty] = np.setdiff1d(np.arange(slots.shape[1]), slots[row])[: empty.sum()]
    return slots

"""Which draws an instance is run on: all of them, a sample, or a few extreme ones."""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from fedbound.sim.algorithm.chance import HEADS, TAILS, Chance, Site
from fedbound.sim.algorithm.draws import Cohort, Purpose, RandomDraws, generator
from fedbound.sim.algorithm.enumeration import EnumeratedDraws, samples_for
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.outcomes import Lottery, count
from fedbound.sim.algorithm.problem import Indices, Problem, Uniforms
from fedbound.sim.compute.blocks import Block
from fedbound.sim.compute.devices import upload

# Whether identical clients may share a slot; and if so, whether a claim must still see each one.
Grouping = Literal["apart", "expanded", "shared"]
Normal = Callable[[tuple[int, ...]], Tensor]

RARE_PATHS = 16
_MOST_APART = 64  # clients in an enumeration that has a slot for each


class Tree(NamedTuple):
    """All of a run's outcomes. Work is in gradient entries: paths × rounds × slots × steps × d."""

    lottery: Lottery
    paths: float
    work: float


@lru_cache(maxsize=4096)
def trees(lottery: Lottery, rounds: int, d: int, grouping: Grouping) -> list[Tree]:
    """With a slot for each client, and then with one for each kind, where those are possible."""
    clients = sum(lottery.copies)
    certain = lottery.patterns == lottery.common == 1 and lottery.cohort_size == clients
    certain &= not lottery.replaced
    found = [lottery._replace(copies=(1,) * clients)] if clients <= _MOST_APART else []
    # Grouping forgets who is who from one round to the next.
    traceable = grouping == "shared" or rounds == 1 or certain
    if grouping != "apart" and max(lottery.copies) > 1 and traceable:
        found.append(lottery)
    elif certain and not found:
        found.append(lottery._replace(copies=(1,) * clients))

    def tree(own: Lottery) -> Tree:
        paths = min(1 if certain else count(own), 2.0**40) ** min(rounds, 24)
        widest = clients if own.poisson else min(clients, own.cohort_size * len(own.copies))
        shown = widest * (grouping == "expanded") / 8
        return Tree(own, paths, paths * rounds * (sum(own.slots) + shown) * own.gradients * d)

    return [tree(own) for own in found]


class Design:
    """Standard normal draws in opposite pairs, whose first columns are exactly uncorrelated."""

    def __init__(self, seed: int, rows: int):
        self._rng, self._half = generator(seed, 0, Purpose.NOISE), -(-rows // 2)
        self._left = np.zeros((self._half, 0))

    def take(self, shape: tuple[int, ...]) -> np.ndarray:
        half, columns = self._half, int(np.prod(shape[1:]))
        if (lacking := columns - self._left.shape[1]) > 0:
            squares = np.linalg.qr(self._rng.standard_normal((-(-lacking // half), half, half))).Q
            squares *= self._rng.choice([-1, 1], (len(squares), half, 1)) * half**0.5
            self._left = np.concatenate([self._left, *squares], 1)
        taken, self._left = self._left[:, :columns], self._left[:, columns:]
        return np.concatenate([taken, -taken])[: shape[0]].reshape(shape)


class BalancedTree(EnumeratedDraws):
    """With so few blocks, it is exact only for low powers of the noise. It guides the search."""

    def __init__(self, problem: Problem, method: Method, seed: int, blocks: int, lottery: Lottery):
        super().__init__(problem, method, seed, blocks, lottery)
        self._design = Design(seed, blocks)

    def _normal(self, t: int, message: int) -> Normal:
        return lambda shape: upload(self._design.take(shape), self.device)


class SharedSample(RandomDraws):
    """The same few paths for each instance, so that their differences are not luck."""

    def __init__(self, problem: Problem, method: Method, seed: int, paths: int):
        super().__init__(problem, method, seed, problem.instances * paths)
        self._one, self._design = RandomDraws(problem, method, seed, paths), Design(seed, paths)

    def cohort(self, t: int) -> Cohort:
        return Cohort(*(self._for_all(values) for values in self._one.cohort(t)))

    def rule_uniforms(self, site: Site, chance: Chance) -> Uniforms:
        paths = chance.replicates % self._one.replicates
        return super().rule_uniforms(site, chance._replace(replicates=paths))

    def _for_all(self, values: np.ndarray | None) -> np.ndarray:
        return values if values is None else np.concatenate([values] * self.problem.instances)  # type: ignore[return-value]

    def noise(self, t: int, slots: int, message: int, width: int) -> Callable[[Block], Tensor]:
        normal = self._standard(t, message, (self._one.replicates, slots, width))
        whole = upload(self._for_all(normal), self.device)
        return lambda block: whole[block.rows, block.columns]

    def _standard(self, t: int, message: int, shape: tuple[int, ...]) -> np.ndarray:
        return self._design.take(shape)


class RarePaths(SharedSample):
    """Paths that are possible, however unlikely. A claim about every path must hold on them."""

    def __init__(self, problem: Problem, method: Method, seed: int):
        super().__init__(problem, method, seed, RARE_PATHS)
        rng, rate = generator(seed, 0, Purpose.PROBLEM), method.cohort_size / problem.clients

        def habits(*values: float) -> np.ndarray:
            return rng.permutation(np.resize(values, RARE_PATHS))[:, None]

        self._rate = habits(rate, rate, rate, 1, 0, 0.5, 1, rate / 4)
        self._favour = habits(0, 0, -1e9, 1e9)  # of the first clients, or the last
        self._stubborn = habits(-1, -1, 0, problem.chances.shape[1] - 1)  # the noise's one value
        self._loudness = habits(1, 1, 1, 1, 2**-10, 4, 16, 64)
        self._heads = habits(
            np.nan, np.nan, 0.5, 0.5, 0, 1, 0.1, 0.9
        )  # in place of a coin's chance

    def rule_uniforms(self, site: Site, chance: Chance) -> Uniforms:
        """Where every draw has the same side, every subset is the same one."""
        usual = super().rule_uniforms(site, chance)
        heads = self._heads[chance.replicates % RARE_PATHS]
        return np.where(np.isnan(heads), usual, np.where(usual < heads, HEADS, TAILS))

    def cohort(self, t: int) -> Cohort:
        if self.method.cohorts == "replacement" or self.method.seated:
            return super().cohort(t)
        rng, clients = generator(self.seed, t, Purpose.COHORT), self.problem.clients
        lots, size = rng.random((RARE_PATHS, clients)), self.method.cohort_size
        sizes = np.full((RARE_PATHS, 1), size)
        if self.method.sampling == "poisson" and size < clients:
            sizes = (lots < self._rate).sum(1, keepdims=True)
        present = (lots + self._favour * np.arange(clients)).argsort(1).argsort(1) < sizes
        everyone: Indices = np.tile(np.arange(clients), (self.replicates, 1))
        samples = None
        if self.problem.sample_width:
            shape = RARE_PATHS, clients, self.method.gradients_per_client
            values, stubborn = rng.integers(0, self.problem.chances.shape[1], shape), self._stubborn
            values = np.where(stubborn[..., None] < 0, values, stubborn[..., None])
            samples = samples_for(self.problem, values)
        return Cohort(everyone, self._for_all(present), samples)

    def _standard(self, t: int, message: int, shape: tuple[int, ...]) -> np.ndarray:
        rng = generator(self.seed, t, Purpose.OTHER_MESSAGES + message)
        return rng.standard_normal(shape) * self._loudness[..., None]

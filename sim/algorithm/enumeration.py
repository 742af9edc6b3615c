"""Every outcome of a small run, as weighted replicates for the real engine."""

from collections.abc import Callable
from functools import lru_cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedbound.sim.algorithm.chance import HEADS, TAILS, CannotDraw, Chance, Site, agreed, on_host
from fedbound.sim.algorithm.draws import Cohort, Draws
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.outcomes import Lottery, digits, outcomes
from fedbound.sim.algorithm.problem import Indices, Problem, Uniforms
from fedbound.sim.algorithm.user.validation import sites_of
from fedbound.sim.compute.blocks import Block
from fedbound.sim.compute.devices import upload


def lottery_for(
    copies: tuple[int, ...], values: int, method: Method, d: int, everyone: bool
) -> Lottery:
    by_lot = method.cohorts in ("uniform", "weighted", "groups")  # of which one group then counts
    return Lottery(
        copies=copies,
        cohort_size=method.cohort_size * method.separation if by_lot else sum(copies),
        poisson=method.sampling == "poisson",
        values=values,
        gradients=method.gradients_per_client,
        everyone=everyone,
        replaced=method.cohort_size * (method.cohorts == "replacement"),
        sites=sites_of(method, d),
    )


def lottery_of(problem: Problem, method: Method, everyone: bool) -> Lottery:
    values = problem.chances.shape[1] if problem.sample_width else 1
    return lottery_for(problem.copies, values, method, len(problem.start), everyone)


def samples_for(problem: Problem, values: Indices) -> Uniforms:
    """The samples that give these values [M, C, gradients] of the noise, in each instance."""
    middles = problem.chances.cumsum(1) - problem.chances / 2
    return middles[:, values].reshape(-1, *values.shape[1:], 1)


class EnumeratedDraws(Draws):
    """For each instance, `blocks` copies of the whole tree of outcomes over the rounds.

    Gaussian noise cannot be enumerated, so each block draws its own and shares it among its
    outcomes. A block's weighted mean is then an exact expectation given its noise.

    A coin's chance can depend on the run, so the weights are only known once the rounds have run.
    """

    weighs = True

    def __init__(self, problem: Problem, method: Method, seed: int, blocks: int, lottery: Lottery):
        super().__init__(problem, method, seed)
        self.blocks, self.lottery, self._outcomes = blocks, lottery, outcomes(lottery)
        logs = np.tile(self._outcomes.log_ways, (problem.instances, 1))
        if problem.sample_width:
            logs += np.log(problem.chances) @ self._outcomes.draws.T
        if lottery.replaced:
            logs += self._outcomes.members @ np.log(self.odds)
        logs = np.tile(logs, lottery.common)
        chances = np.exp(logs - logs.max(1, keepdims=True))
        self._chances = chances / chances.sum(1, keepdims=True)  # [B, outcome]
        self._paths = logs.shape[1] ** method.rounds
        self.replicates = problem.instances * blocks * self._paths
        self._clients = (np.cumsum(lottery.copies) - lottery.copies).repeat(lottery.slots)
        # By round, the chances [R, slot, entries] with which each site's coins were flipped.
        self._flipped: dict[int, dict[Site, NDArray[np.float64]]] = {}

    @property
    def weights(self) -> NDArray[np.float64]:
        """Each replicate's probability within its block."""
        rounds = range(self.method.rounds if self._paths > 1 else 1)
        each = (self._chances[:, self._outcome(t)].ravel() * self._odds(t) for t in rounds)
        return np.prod([*each], 0)

    def cohort(self, t: int) -> Cohort:
        self._flipped[t] = {}
        outcome = self._outcome(t) % len(self._outcomes.members)
        each, samples = (self.problem.instances, 1), None
        members, copies = self._outcomes.members[outcome], self._outcomes.copies[outcome]
        if self.problem.sample_width:
            values = digits(self.lottery, self._outcomes.patterns[outcome])
            samples = samples_for(self.problem, values)
        clients = np.tile(self._clients, (self.replicates, 1))
        if self.method.seated:
            members = members * np.isin(self._clients, self.seating.due(t))
        members = np.tile(members, each)
        if max(self.lottery.copies) > 1:
            return Cohort(clients, members, samples, np.tile(copies, each))
        return Cohort(
            clients, members > 0, samples, draws=members if self.lottery.replaced else None
        )

    def noise(self, t: int, slots: int, message: int, width: int) -> Callable[[Block], Tensor]:
        whole = self._normal(t, message)((self.blocks, slots, width))
        whole = whole.repeat_interleave(self._paths, dim=0).repeat(self.problem.instances, 1, 1)
        return lambda block: whole[block.rows, block.columns]

    def expectation(self, t: int, values: Tensor) -> Tensor:
        """The exact mean of values [R, ...] over round t's outcomes, given the earlier rounds."""
        instances, count = self._chances.shape
        if self.lottery.sites:
            values = values * upload(self._odds(t), self.device).view(-1, *[1] * (values.dim() - 1))
        tree = values.reshape(instances, self.blocks * count**t, count, -1)
        mean = (tree * upload(self._chances, self.device)[:, None, :, None]).sum(2, keepdim=True)
        return mean.expand_as(tree).reshape(values.shape)

    def rule_uniforms(self, site: Site, chance: Chance) -> Uniforms:
        places = self.site_outcomes(chance.round, site)[chance.replicates, _slots(site, chance)]
        return np.where(ones_in(site)[places], HEADS, TAILS)

    def weigh(self, site: Site, chance: Chance, chances: Tensor) -> None:
        shape = *self.site_outcomes(chance.round, site).shape, site.entries
        flipped = self._flipped.setdefault(chance.round, {})
        known, place = flipped.setdefault(site, np.full(shape, np.nan)), _slots(site, chance)
        found = on_host(chances)
        if site.owner == "shared":
            found = agreed(found, known[chance.replicates, place])
        known[chance.replicates, place] = found

    def site_outcomes(self, t: int, site: Site) -> Indices:
        """Return which of its outcomes a site has in round t, as [R, slot] or else [R, 1]."""
        if site not in self.lottery.sites:
            raise CannotDraw("a rule draws in a branch that its trial never took.")
        common, outcome = np.divmod(self._outcome(t), len(self._outcomes.members))
        own = self._outcomes.patterns[outcome] // (self.lottery.patterns // self.lottery.own)
        number = own if site.owner == "client" else common[:, None]
        for other in self.lottery.sites[: self.lottery.sites.index(site)]:
            if (other.owner == "client") == (site.owner == "client"):
                number = number // other.outcomes
        return np.tile(number % site.outcomes, (self.problem.instances, 1))

    def _odds(self, t: int) -> NDArray[np.float64]:
        """[R]: how much likelier the sides of round t's coins were than those of fair ones."""
        odds = np.ones(self.replicates)
        for site, chances in self._flipped.get(t, {}).items():
            heads = ones_in(site)[self.site_outcomes(t, site)]
            each = np.nan_to_num(2 * np.where(heads, chances, 1 - chances), nan=1).prod(2)
            if site.owner == "client":  # the lots of a client that does not matter are not listed
                counted = self._outcomes.copies[self._outcome(t) % len(self._outcomes.members)]
                each **= np.tile(counted, (self.problem.instances, 1))
            odds *= each.prod(1)
        return odds

    def _outcome(self, t: int) -> Indices:
        """In round t, for one instance's replicates: a digit of the index, the first highest."""
        count = self._chances.shape[1]
        return np.arange(self.blocks * self._paths) // count ** (self.method.rounds - 1 - t) % count


def _slots(site: Site, chance: Chance) -> Indices:
    """Clients whose rules draw never share a slot, so a client's number is its slot."""
    own = site.owner == "client" and chance.clients is not None
    return chance.clients if own else np.zeros((1, 1), np.int64)  # type: ignore[return-value]


@lru_cache(64)
def ones_in(site: Site) -> NDArray[np.bool_]:
    """Return where each of a site's outcomes has a 1, as [outcome, entry]."""
    entries = np.arange(site.entries)
    if not site.ones:
        return (np.arange(site.outcomes)[:, None] >> entries) % 2 == 1
    return np.array([np.isin(entries, chosen) for chosen in combinations(entries, site.ones)])

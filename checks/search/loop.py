"""The search's one loop: draw a plan, improve it while that pays, and confirm what looks broken."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fedbound.checks.search import doubts, growth, sizes
from fedbound.checks.search.instances import genes as gene
from fedbound.checks.search.population import Population
from fedbound.checks.search.ranks import PER_LOG, Guide, Rank, Status
from fedbound.checks.search.search import Search
from fedbound.sim.compute.progress import reached

_FIRST_GENERATION = 96  # instances
_BY_SHORTFALL = (
    0.2  # the share of populations that climb towards the claim's `where`, if it has one
)
# For each stage, the share of the populations offered that it takes, and its share of the work.
_BREEDING, _GROWING = (0.3, 0.27), (0.5, 0.45)
_LUCK = 0.2  # is added to a rank's number at random, so that one kind of plan does not always win
_PATIENCE, _PROGRESS = 2, 0.04  # generations, in which a rank's number must gain this much
_MOST_GENERATIONS = 8
_NEARLY_TIGHT, _TRAPPED = 1.2, 2.2  # a rank's numbers for slacks of about −0.01 and −0.0002
_BEFORE_FAR_ENDS = 24  # plans, or half the work if that comes first
_DRAW = 0.001  # modelled seconds for choosing a plan
# A noise term that swamps both sides looks tight, and hides a fault in the others.
_PRICE_OF_CHANCE = 0.5


class Budget(NamedTuple):
    """The effort on one claim.

    `work` is the loop's, in the modelled seconds of routes.py. What follows the loop takes shares
    of it in addition: doubts, the interpolation search, and the search for vacuity.
    """

    work: float
    audit_effort: int = 1  # multiplies the work on a claim that has a procedure of its own
    if_new: float = 1  # on all but the library's true claims, which were searched many times


PROFILES = {"quick": Budget(3.2, if_new=3.3), "thorough": Budget(50, audit_effort=10, if_new=2)}


def run(search: Search) -> None:
    """Search until the work is spent, or until a violation is confirmed if that is what it seeks.

    It also stops early if the claim raises errors, and gives nothing else.
    """
    grower, ends_untried = growth.Grower(search), True
    breeding, growing = _Stage(search, *_BREEDING), _Stage(search, *_GROWING)
    for turn in itertools.count():
        if not search.within() or (turn > _BEFORE_FAR_ENDS and _only_errors(search)):
            break
        if ends_untried and (turn == _BEFORE_FAR_ENDS or not search.within(0.5)):
            growth.try_far_ends(search)
            ends_untried = False
        reached(search.used)
        population = _drawn(search)
        if population and breeding.offer(population, partial(_breed, search)):
            growing.offer(population, grower.grow)
    doubts.resolve(search)


class _Stage:
    """A way of improving a population, which only the promising get, within a share of the work."""

    def __init__(self, search: Search, admitted: float, share: float):
        self._search, self._admitted, self._share, self._used = search, admitted, share, 0.0
        self._ranks = defaultdict[Guide, list[Rank]](list)

    def offer(self, population: Population, improve: Callable[[Population], None]) -> bool:
        """Improve the population if it is among the best offered so far, and return whether so."""
        search = self._search
        if search.is_false_alarm(population):
            return False
        (status, number), route = population.rank, search.scorer.route(population.plan)
        if population.guide != "ratio" and status == Status.NEAR:
            number = min(number, _NEARLY_TIGHT)  # nearer than that is as likely a trap as a path
        price = PER_LOG * math.log(route.cost()) + _PRICE_OF_CHANCE * (not route.exact)
        ranks = self._ranks[population.guide]
        ranks.append(rank := Rank(status, number - price + search.rng.normal(0, _LUCK)))
        ahead = sum(other > rank for other in ranks) / len(ranks)
        # The bar is lowered while the stage is behind its share, and raised while it is ahead.
        if ahead >= self._admitted + 2 * (self._share - self._used / search.used):
            return False
        before = search.used
        improve(population)
        self._used += search.used - before
        return True


def _breed(search: Search, population: Population) -> None:
    """Breed a population for as long as its rank keeps rising."""
    for generation in range(_MOST_GENERATIONS):
        stalled = generation >= _PATIENCE and population.gain(_PATIENCE) < _PROGRESS
        if stalled or _is_trapped(population) or not search.within():
            break
        search.breed(population)
        if search.scorer.route(population.plan).exact:
            search.confirm(population)
    search.confirm(population)


def _is_trapped(population: Population) -> bool:
    """Return whether it is all but tight. A climb that could cross the bound has mostly done so."""
    status, number = population.rank
    return population.guide != "ratio" and status == Status.NEAR and number > _TRAPPED


def _only_errors(search: Search) -> bool:
    return search.scorer.error is not None and not search.populations


def _drawn(search: Search) -> Population | None:
    """Return a population of a newly drawn plan after one generation, if any of it is in scope."""
    rng = search.rng
    search.spend(_DRAW)
    plan, in_scope = search.finder.near(sizes.affordable(search, search.space.draw()))
    if not sizes.is_cheap(search, plan):  # meeting an assumption has made it larger
        plan, in_scope = search.finder.near(sizes.affordable(search, plan))
    if sizes.is_dear(search, plan):
        return None
    by_shortfall = search.scorer.has_where and rng.random() < _BY_SHORTFALL
    population = search.population(plan, "shortfall" if by_shortfall else "slack")
    genes = gene.drawn(min(search.scorer.route(plan).generation, _FIRST_GENERATION), rng)
    if len(in_scope):
        children = gene.bred(in_scope, gene.live(plan), len(genes) // 2, rng)
        genes = np.concatenate([in_scope, children, genes])[: len(genes)]
    search.add_generation(population, genes)
    search.confirm(population)
    return population if population.best else None

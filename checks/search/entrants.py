"""New islands. Hypothesis draws the first plans, and later ones are new or near the best so far."""

import math
from collections.abc import Iterator
from itertools import pairwise

import hypothesis
import numpy as np

from fedbound.checks.search import sizes
from fedbound.checks.search.instances import genes as gene
from fedbound.checks.search.instances.genes import Genes
from fedbound.checks.search.instances.plans import Plan
from fedbound.checks.search.island import Aim, Island
from fedbound.checks.search.search import Search

_CANDIDATES = 1, 3, 8  # for a new plan, of which the most novel is tried
_FIRST, _OF_A_FORM = 48, 16  # instances: of a new plan, and at least of each other form of it
_MOST_FORMS, _MOST_RIDERS, _MOST_SUSPECTS = 10, 512, 3


def first_entrants(search: Search) -> Iterator[Island | None]:
    """Hypothesis varies each plan that it draws, so only the least alike of its plans are tried."""
    plans = _explored(search)
    for _ in range(count := (len(plans) + 1) // 2):
        plans.remove(plan := search.novelty.newest(plans))
        yield _entrant(search, plan, "slack")
    for _ in range(count):
        yield _entrant(search, _novel(search), "slack")


def _novel(search: Search) -> Plan:
    count = search.rng.choice(_CANDIDATES)
    return search.novelty.newest([search.plans.fresh(search.rng) for _ in range(count)])


def _explored(search: Search) -> list[Plan]:
    plans: dict[str, Plan] = {}

    @hypothesis.seed(search.seed)
    @hypothesis.settings(
        max_examples=int(np.clip(6 * search.budget, 1, 32)),
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(search.plans.strategy())
    def explore(plan: Plan) -> None:
        plans.setdefault(repr(sorted(search.plans.essence(plan).items())), plan)

    explore()
    return [*plans.values()]


def newcomer(search: Search, aim: Aim) -> Island | None:
    if (parent := _parent(search, aim)) is None:
        return _entrant(search, _novel(search), aim)
    tries = 3 if parent.at_a_limit else 1
    near = [search.plans.near(parent.plan, search.rng) for _ in range(tries)]
    return _entrant(search, search.novelty.newest(near), aim, parent)


def _parent(search: Search, aim: Aim) -> Island | None:
    rng, ranked = search.rng, search.ranked()
    if rng.random() > (0.35 if aim == "gap" else 0.5):
        return None
    if aim == "gap":
        going = [island for island in search.islands if island.aim == "gap"]
    else:  # those at a limit are many, and would crowd out those that are still climbing
        going, tight = ([i for i in ranked if i.at_a_limit == limit] for limit in (False, True))
        if tight and (not going or rng.random() < 0.4):
            return tight[rng.integers(len(tight))]
        going = going[:1] + [
            island for before, island in pairwise(going) if not island.ties(before)
        ]
    going.sort(key=lambda island: -island.merit)
    return going[int(rng.random() ** 4 * len(going))] if going else None


def _entrant(search: Search, plan: Plan, aim: Aim, parent: Island | None = None) -> Island | None:
    if search.used >= 1:
        return None
    plan, met = search.scope.entered(sizes.affordable(search, plan))
    if not sizes.cheap(search, plan):  # meeting an assumption has made it larger
        plan, met = search.scope.entered(sizes.affordable(search, plan))
    if search.cost(plan, 8) > (0.05 if search.islands else 0.3) * search.budget + 0.05:
        return None
    search.novelty.note(plan)
    count, rng = min(search.brood(plan), _FIRST), search.rng
    view = parent.view if parent else _any_view(search, plan, aim)
    island = search.island(plan, aim, view)
    genes = [gene.drawn(count, rng)]
    if not parent and island.aim == "slack":
        island.held = gene.held(genes[0], rng)
    elif parent and rng.random() < 0.7:
        island.held = parent.held
        genes[0][:, island.held] = parent.genes[0, island.held]
    for elite in met, *([parent.genes] if parent else []):
        if len(elite):
            children = gene.bred(elite, island.places(), count // 2, rng, local=False)
            genes = [elite[: count // 6 + 1], children, *genes]
    island = _among_forms(search, island, np.concatenate(genes)[:count])
    return island if len(island.genes) else None


def _among_forms(search: Search, island: Island, genes: Genes) -> Island:
    """A first generation, and the island to go on with.

    Most violations are met in one, and a call costs as much as a hundred small instances. So other
    forms of the plan ride along, and half the time the most promising takes its place.
    """
    route, rng = search.scout.route(island.plan), search.rng
    room = min(int(route.fixed_cost / route.cost_each), _MOST_RIDERS)
    others = search.plans.forms(island.plan, min(room // _OF_A_FORM, _MOST_FORMS), rng)
    forms = [island.plan] * len(genes) + [f for f in others for _ in range(room // len(others))]
    genes = np.concatenate([genes, gene.drawn(len(forms) - len(genes), rng)])
    if not (scored := search.scored(island, genes, forms)):
        return island
    rivals = [island, *(Island(form, island.seed, island.aim, island.view) for form in others)]
    parts = {rival: scored.of(rival.plan) for rival in rivals}
    suspects = [rival for rival in rivals if parts[rival].looks_broken and not search.by_ratio]
    if island not in suspects and (
        island.promise(parts[island]) == -math.inf or rng.random() < 0.5
    ):
        island = max(rivals, key=lambda rival: rivals[0].promise(parts[rival]))
    for rival in dict.fromkeys([*suspects[:_MOST_SUSPECTS], island]):
        search.admit(rival, parts[rival])
        if rival.best > 0 and not search.by_ratio:
            search.examine(rival)
    return island


def _any_view(search: Search, plan: Plan, aim: Aim) -> int | None:
    views = range(plan["T"] * plan["Q"] == 1, search.scout.views if aim == "slack" else 1)
    return int(search.rng.choice(views)) if views and search.rng.random() < 0.5 else None

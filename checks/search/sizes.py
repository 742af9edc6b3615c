"""Taking instances to larger sizes, which cost too much to try at random."""

import math

import numpy as np

from fedbound.checks.search.instances import genes as gene
from fedbound.checks.search.instances.plans import LARGEST, Plan
from fedbound.checks.search.island import Island
from fedbound.checks.search.search import Search

_WORTHWHILE = 0.02  # in merit
_FOR_EXACTNESS = 0.15  # of the budget
_COSTLY = "gradient_noise", "everyone", "kinds", *LARGEST
_FAR = {"N": 4096, "T": 128, "Q": 256, "d": 256}


def cheap(search: Search, plan: Plan) -> bool:
    return search.cost(plan, 8) < 0.03 * search.budget**0.5 + 0.02


def affordable(search: Search, plan: Plan) -> Plan:
    """Made smaller if need be. Exact instances show smaller faults, so most are made exact."""
    exact = search.claim.expectation and search.rng.random() < 0.85
    for _ in range(24):
        if (small := cheap(search, plan)) and (search.scout.route(plan).tree or not exact):
            break
        # The largest sizes go first, and the last of the randomness, which a mean is about, last.
        odds = {name: math.log2(plan[name]) ** 2 for name in (*LARGEST, "kinds")}
        both = plan["gradient_noise"] and plan["P"] < plan["N"]
        odds |= dict.fromkeys(("gradient_noise", "everyone"), 2 if both else 0.1)
        if small:  # these would not make its outcomes fewer
            odds |= {"d": 0, "Q": odds["Q"] * bool(plan["gradient_noise"])}
        smaller = {k: p for k in odds if odds[k] for p in [*search.plans.plainer(plan, k)][-3:][:1]}
        if not smaller:
            break
        plan = smaller[max(smaller, key=lambda name: odds[name] / search.rng.exponential())]
    return plan


def make_exact(search: Search, island: Island) -> None:
    """A sample that looks violated may never prove it, so shrink it until it is enumerated."""
    last = search.used + _FOR_EXACTNESS
    for name in ("noise", "T", "d", *_COSTLY) * 2:
        for plan in search.plans.plainer(island.plan, name):
            if search.used > last:
                return
            search.descend(smaller := search.island(plan), island.genes)
            if smaller.best > 0:
                search.examine(island := smaller)  # which enumerates more than the scout can
                break


def reach_out(search: Search) -> None:
    """Each size and option once at its far ends, from one of the best instances."""
    sizes = [(name, LARGEST[name] if search.budget > 10 else far) for name, far in _FAR.items()]
    ladders = search.claim.algorithm.ladders().items()
    options = [(name, end(values)) for name, values in ladders for end in (min, max)]
    for name, end in options + sizes:
        if name not in search.plans.free or search.budget < 1:
            continue
        far = [(search.plans.settled({**i.plan, name: end}), i) for i in search.ranked()[:10]]
        for plan, parent in sorted(far, key=lambda pair: search.cost(pair[0], 8))[:1]:
            if search.cost(plan, 8) < 0.1 * search.budget:
                search.descend(search.island(plan), parent.genes, min(search.brood(plan), 32))


def stretch(search: Search, island: Island, allowance: float) -> list[Island]:
    """Shed what the instance does not need, then grow each size for as long as that helps.

    Returns the islands that were tried. `allowance` is a share of the budget.
    """
    tried, last = [island], min(search.used + allowance, 1.3)

    def attempt(plan: Plan, genes: gene.Genes, count: int, gain: float) -> bool:
        nonlocal island
        same = search.plans.essence(plan) == search.plans.essence(island.plan)
        if (
            same
            or search.used > last
            or island.arrived
            or search.cost(plan, 16) > 0.1 * search.budget
        ):
            return False
        tried.append(other := search.island(plan, view=island.view))
        search.descend(other, genes, count)
        if not search.scout.route(plan).exact:
            search.examine(other)
        worthwhile = other.merit >= island.merit + gain and (gain < 0 or not island.at_a_limit)
        if better := bool(other.reading and worthwhile):
            island = other
        return better

    for name in "N", *_COSTLY:
        for plan in [*search.plans.plainer(island.plan, name)][:1]:
            attempt(plan, island.genes, 12, -_WORTHWHILE)
    if island.plan["sparsity"] and "sparsity" in search.plans.free:
        attempt({**island.plan, "sparsity": 0.999}, island.genes, 36, _WORTHWHILE)
    before = None
    while before is not island:
        before = island
        for name in LARGEST:
            growing = name in search.plans.free
            while growing:
                factor = 4 if name in ("N", "P", "d") or island.plan[name] == 1 else 2
                plan, best = search.plans.grown(island.plan, name, factor), island.genes
                genes = np.concatenate([best[:1], gene.rescaled(best[0], factor), best[1:]])
                growing = attempt(plan, genes, max(search.brood(plan) // 2, 36), _WORTHWHILE)
    return tried

"""One search for every claim, in heats.

A heat tries many plans, breeds the most promising, follows the best for as long as they improve,
and takes one to larger sizes.
"""

import contextlib
import itertools
import math
from typing import NamedTuple

from fedbound.checks.search import sizes
from fedbound.checks.search.entrants import first_entrants, newcomer
from fedbound.checks.search.gaps import NEARLY_TIGHT
from fedbound.checks.search.island import Aim, Island
from fedbound.checks.search.mirage import is_mirage
from fedbound.checks.search.search import Broken, Search

_HEAT = 24  # plans
_STAGES = (7, 2), (3, 4)  # (islands, generations for each)
# Where the sides differ in sign, nothing shows which plan is near: breed many, with much in play.
_BLIND_STAGES = (14, 2), (5, 2)
_ENTANGLING = "coupled", "sparsity", "d", "Q", "kinds"
_SECOND_LOOKS = 3


class Budget(NamedTuple):
    """Work is modelled, in seconds of a slow core, and never timed: a search repeats exactly."""

    work: float
    audit_effort: int = 1  # multiplies the work on a claim that has a procedure of its own
    if_new: float = 1  # on one outside the library, whose claims have been searched many times


PROFILES = {"quick": Budget(3.2, if_new=3.3), "thorough": Budget(50, audit_effort=10, if_new=2)}


def climb(search: Search, work: float) -> None:
    search.budget, stretched = work, set[Island]()
    with contextlib.suppress(Broken):
        _heat(search, [*first_entrants(search)])
        sizes.reach_out(search)
        if _blind(search):
            search.plans.favour(_ENTANGLING)
        for heat in itertools.count():
            for island, allowance in _worth_stretching(search, stretched):
                if search.used < 1.1:
                    stretched.update(sizes.stretch(search, island, allowance))
            if search.used >= 1 or (search.scout.error and not search.islands):
                break
            blind, tight = _blind(search), any(i.score > -NEARLY_TIGHT for i in search.islands)
            aim: Aim = (
                "gap" if blind or (tight and heat % 2 and not search.scout.equality) else "slack"
            )
            _heat(search, [newcomer(search, aim) for _ in range(_HEAT)], blind)
        _look_again(search)
        few = [i for i in search.ranked() if i.plan["P"] < i.plan["N"] <= 8]
        few.sort(key=lambda island: island.plan["kinds"] < island.plan["N"])
        for island in few[: round(2 * work) * (search.claim.expectation and not search.by_ratio)]:
            search.cross_check(island)


def _blind(search: Search) -> bool:
    return not search.by_ratio and all(island.score < 1e-9 - 1 for island in search.islands)


def _worth_stretching(search: Search, done: set[Island]) -> list[tuple[Island, float]]:
    """The best of all, and of one view; each with its share of the budget."""
    waiting = [i for i in search.ranked() if i not in done and i.nearness > -1]
    waiting = [i for i in waiting if i.at_a_limit or not any(map(i.ties, done))]
    waiting.sort(key=lambda island: -island.nearness)
    loose = [i for i in waiting if i.nearness < -NEARLY_TIGHT or i.aim == "ratio"]
    if not loose:
        return [(island, 0.05) for island in waiting[:1]]
    leaders = [*{i.view: i for i in reversed(loose[1:]) if i.view != loose[0].view}.values()]
    leaders.sort(key=lambda island: sum(island.view == other.view for other in done))
    second = leaders or loose[1:][len(loose) // 8 :]
    return [(loose[0], 0.4), *((island, 0.2) for island in second[:1])]


def _heat(search: Search, entrants: list[Island | None], blind: bool = False) -> None:
    def promise(island: Island) -> float:
        """Very near to tight, only progress counts."""
        merit = island.merit if search.by_ratio else min(island.merit, 1.5)
        # A noise term that swamps both sides looks tight, and hides a fault in the others.
        price = (
            math.log(search.cost(island.plan)) / 4 + (not search.scout.route(island.plan).exact) / 2
        )
        price += any(island.ties(i) for i in search.islands if i is not island and i.history[2:])
        return merit + min(island.gain(3), 0.5) - price + search.rng.normal(0, 0.1)

    going = [island for island in entrants if island]
    for count, generations in _BLIND_STAGES if blind else _STAGES:
        going = sorted((i for i in going if not i.arrived), key=promise)[-count:]
        for island in reversed(going):
            search.breed(island, generations * (search.used < 1))
    for island in sorted(going, key=promise)[-2:]:
        for turn in range(1 if blind else 6):
            if not island.arrived and island.gain(4) > 0.03 and search.used < 1:
                search.breed(island, 3, local=turn % 2 == 1)


def _look_again(search: Search) -> None:
    """Enumerate the sampled instances that came nearest to suspicion, or give them more draws."""
    near = [
        (island, config, reading)
        for island, (config, reading) in search.doubts.items()
        if reading.outcome == "suspect" or (island.score > 1e-3 and reading.surprise > 0.1)
    ]
    near.sort(key=lambda one: -one[2].surprise)
    for island, config, reading in near[:_SECOND_LOOKS]:
        sizes.make_exact(search, island)
        search.confirm(island, config, reading, persist=True)
    # Among many short samples some are unlucky, and one would leave the verdict inconclusive.
    settled = [island for island, *_ in near[:_SECOND_LOOKS]]
    for island, (config, reading) in [*search.doubts.items()]:
        open_case = reading.outcome == "suspect" and island not in settled
        if open_case and not is_mirage(search, island, reading):
            search.confirm(island, config, reading, persist=True)

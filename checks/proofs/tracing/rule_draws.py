"""The rules' own draws in a proof.

A client's coin or subset multiplies a vector, which gives that vector's mean plus an error of mean
0. The coins that all share are few, so the round is traced once for each way that they can fall.

A coin or subset with the chance p for each entry turns v into pv, plus an error of mean square p(1
− p)‖v‖².
"""

from dataclasses import dataclass, replace

from fedbound.checks.proofs.tracing.expressions import (
    ONE,
    ZERO,
    Number,
    Symbol,
    degree_of,
    is_plain,
    is_zero,
    same,
    unknown,
)
from fedbound.sim.algorithm.chance import Site

Place = tuple[int, Site]  # a site in one round of the trace


@dataclass(frozen=True, eq=False)
class Uniform(Symbol):
    """The uniform number behind each client's coin."""

    place: Place

    def below(self, chance: Number) -> Number:
        if not is_plain(chance):
            return unknown("a coin whose chance depends on the run or the setting", chance)
        return Drawn(self.place, chance) if 0 < chance < 1 else ONE * int(chance > 0)


@dataclass(frozen=True, eq=False)
class Drawn(Symbol):
    """offset + scale·b, where b is a client's coin or an entry of its subset: 1 with `chance`."""

    place: Place
    chance: Number
    scale: Number = ONE
    offset: Number = ZERO

    @property
    def is_bare(self) -> bool:
        """Whether it is b itself."""
        return same(self.scale, ONE) and same(self.offset, ZERO)

    def is_like(self, other: Number) -> bool:
        if not (isinstance(other, Drawn) and other.place == self.place):
            return False
        return all(same(getattr(self, k), getattr(other, k)) for k in ("chance", "scale", "offset"))

    def plus(self, other: Number) -> Number:
        if degree_of(other) != 0:
            return unknown("a sum with a rule's draw", other)
        return replace(self, offset=self.offset + other)

    def times(self, other: Number) -> Number:
        if degree_of(other) != 0:
            return unknown("a rule's draw times something other than a whole vector", other)
        if is_zero(other):
            return ZERO
        return replace(self, scale=self.scale * other, offset=self.offset * other)


class SharedCoins:
    """One way for the shared coins, and the server's, to fall in all the traced rounds.

    Attributes:
        heads: The coins that show 1, if they can.
        chances: Those with which coins were flipped. One that was not counts as fair.
    """

    def __init__(self, places: list[Place], heads: set[Place]):
        self.places, self.heads, self.chances = places, heads, dict[Place, Number]()

    @property
    def probability(self) -> Number:
        found: Number = ONE
        for place in self.places:
            chance = self.chances.get(place, ONE / 2)
            found *= chance if place in self.heads else 1 - chance
        return found

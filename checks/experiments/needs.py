"""What a claim turns out to read, so that no more is measured, drawn or laid out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedbound.checks.experiments.paths import Grouping
from fedbound.checks.judging.claim import Claim
from fedbound.sim.measure.quantity import Detail, Quantity

_ORDER: list[Grouping] = ["shared", "expanded", "apart"]


@dataclass(frozen=True)
class Needs:
    detail: Detail = Detail.BASIC
    noisy: bool = False  # whether the round's own noise can enter it
    grouping: Grouping = "apart"

    @classmethod
    def at_first(cls, claim: Claim) -> "Needs":
        options = claim.algorithm.options
        if options.clients_may_remember or options.sampler != "uniform":
            return cls()  # a state or a turn of their own sets clients apart
        return cls(grouping="expanded" if claim.per == "client" else "shared")

    def reading(self, read: Sequence[Quantity]) -> "Needs":
        """A client's own noise sets it apart from the others of its kind."""
        groupings = (1 + quantity.noisy for quantity in read if quantity.by_client)
        return replace(
            self,
            noisy=self.noisy or any(quantity.noisy for quantity in read),
            grouping=_ORDER[max([_ORDER.index(self.grouping), *groupings])],
        )

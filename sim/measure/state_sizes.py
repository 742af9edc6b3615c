"""The rounding sizes of an algorithm's state. Reading a run folder needs them, and no torch."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fedbound.sim.config.options import SCHEDULED
from fedbound.sim.measure.quantity import Quantity

CHART = "5_state"


def sized(declared: Mapping[str, Quantity]) -> dict[str, Quantity]:
    """With what each part of the state may have cancelled from, which a run folder cannot hold."""

    def is_state(one: Quantity) -> bool:
        before = declared.get(one.name.removeprefix("next_"), one)
        return before.name not in SCHEDULED and (before.vector or before.chart == CHART)

    def size(name: str, sizes: Any) -> Any:
        state = name if f"{name}_norm" in declared else name.removesuffix("_norm")
        before = state.removeprefix("next_")
        if state not in declared or not declared[state].vector:
            return abs(sizes.values[name.removeprefix("next_")])
        made_of = sizes.largest + sizes.sent  # gradients or updates, as far as is known
        more = sizes.local if declared[name].by_client else sizes.values["noise_norm"]
        return made_of + sizes.values[f"{before}_norm"] + more

    return {
        name: replace(one, size=partial(size, name)) if is_state(one) else one
        for name, one in declared.items()
    }

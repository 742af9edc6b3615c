"""An algorithm's state as quantities: as a round starts, and with `next_` as it ends."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedbound.sim.algorithm.rules import Tensors
from fedbound.sim.algorithm.state import initial
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.compute.norms import norm
from fedbound.sim.config.options import SCHEDULED
from fedbound.sim.measure.quantity import Detail, Quantity
from fedbound.sim.measure.views import ClientView, RoundView

_CHART = "5_state"
View = ClientView | RoundView


def state_quantities(run: Simulator) -> Iterator[Quantity]:
    """A vector's norm is stored, and claims can read the vector."""
    if not run.method.name:
        return
    for name in SCHEDULED:
        read = partial(hyperparameter, name)
        yield Quantity(name, f"the round's {name}", read, noisy=False, chart=_CHART)
    for side, table, rules in (
        ("server", "rounds", run.method.server_rules),
        ("client", "clients", run.method.client_rules),
    ):
        for key, value in initial(rules, run.problem.start[None]).items():
            name, meaning = f"{side}_{key}", f"the {side}'s {key}"
            before = Quantity(name, meaning, partial(_flat, name), table, noisy=False, chart=_CHART)
            name, meaning = f"next_{name}", f"{meaning} after the round"
            after = Quantity(name, meaning, partial(_flat, name), table, noisy=side == "server")
            both = [before, after]
            if value.dim() > 1:
                both = [form for one in both for form in _as_vector(one)]
            yield from sized({one.name: one for one in both}).values()


def sized(declared: Mapping[str, Quantity]) -> dict[str, Quantity]:
    """With what each part of the state may have cancelled from, which a run folder cannot hold."""

    def is_state(one: Quantity) -> bool:
        before = declared.get(one.name.removeprefix("next_"), one)
        return before.name not in SCHEDULED and (before.vector or before.chart == _CHART)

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


def hyperparameter(name: str, view: View) -> Tensor:
    value, x = getattr(view.now, name), view.now.x
    ones = x.new_ones(len(x), dtype=torch.float64)
    return ones * (value.flatten() if isinstance(value, Tensor) else value)


def states(view: View) -> Tensors:
    """Those of a block's clients, or a round's server, by their names as quantities."""
    if isinstance(view, ClientView):
        side, before, after = "client", view.updates.before, vars(view.updates.own)
    else:
        side, before, after = "server", view.state.server, view.next_server
    named = {f"{side}_{key}": value for key, value in before.items()}
    return named | {f"next_{side}_{key}": after[key] for key in before}


def _as_vector(one: Quantity) -> tuple[Quantity, Quantity]:
    name, meaning = f"{one.name}_norm", f"the norm of {one.meaning}"
    length = replace(one, name=name, meaning=meaning, formula=lambda view: norm(one.formula(view)))
    return length, replace(one, detail=Detail.VECTORS, chart="")


def _flat(name: str, view: View) -> Tensor:
    value, axes = states(view)[name], 1 + isinstance(view, ClientView)
    return value.flatten(axes) if value.dim() > axes else value

"""An algorithm's state as quantities: as a round starts, and with `next_` as it ends."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedbound.sim.algorithm.rules import Tensors
from fedbound.sim.algorithm.state import initial
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.compute.norms import norm
from fedbound.sim.config.options import SCHEDULED
from fedbound.sim.measure.quantity import Detail, Quantity
from fedbound.sim.measure.state_sizes import CHART, sized
from fedbound.sim.measure.views import ClientView, RoundView

View = ClientView | RoundView


def state_quantities(run: Simulator) -> Iterator[Quantity]:
    """A vector's norm is stored, and claims can read the vector."""
    if not run.method.name:
        return
    for name in SCHEDULED:
        read = partial(hyperparameter, name)
        yield Quantity(name, f"the round's {name}", read, noisy=False, chart=CHART)
    for side, table, rules in (
        ("server", "rounds", run.method.server_rules),
        ("client", "clients", run.method.client_rules),
    ):
        for key, value in initial(rules, run.problem.start[None]).items():
            name, meaning = f"{side}_{key}", f"the {side}'s {key}"
            before = Quantity(name, meaning, partial(_flat, name), table, noisy=False, chart=CHART)
            name, meaning = f"next_{name}", f"{meaning} after the round"
            after = Quantity(name, meaning, partial(_flat, name), table, noisy=side == "server")
            both = [before, after]
            if value.dim() > 1:
                both = [form for one in both for form in _as_vector(one)]
            yield from sized({one.name: one for one in both}).values()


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

"""The first states of an instance, for a claim that is about any start.

Nothing here knows what a state means. Each is a multiple of a vector that states often resemble,
plus entries of its own on that vector's scale. The genes choose all three.

Clients of one kind share their first state. A state that is no vector of the model's length, such
as a step counter, starts as its rule sets it. The interpolation search always starts from the
algorithm's own state.
"""

from collections.abc import Sequence

import numpy as np
import torch

from fedbound.checks.judging.given import NO_CLIP
from fedbound.checks.search.instances.genes import AXES, PLACES, STATES, Genes, signed
from fedbound.checks.search.instances.plan import KINDS, Plan
from fedbound.sim.algorithm.state import state_shapes
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.objective import LARGEST_STATE
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.problems.terms import Array, Terms
from fedbound.theory.setting import Setting

_SQUARE = 2  # the place among the units of the one whose states are never negative


def vector_states(protocol: Protocol, d: int) -> tuple[list[str], list[str]]:
    """Return the keys of the states that have the model's length: the server's, and a client's."""
    shapes = state_shapes(method_of(protocol), torch.ones(d, dtype=torch.float64))
    named = [name.partition("_") for name, shape in shapes.items() if shape == (d,)]
    return (
        [key for side, _, key in named if side == "server"],
        [key for side, _, key in named if side == "client"],
    )


def first_states(
    plan: Plan,
    protocol: Protocol,
    genes: Genes,
    terms: Terms,
    gradients: Array,
    settings: Sequence[Setting],
) -> dict[str, Array]:
    """Return each state [instance, kind or 1, d] by its name; none if the plan keeps `init`'s.

    Args:
        plan: The instances' plan.
        protocol: The plan's protocol, which says what states there are.
        genes: A row for each instance.
        terms: The clients' functions.
        gradients: [instance, kind, d]: the exact gradients at the first model.
        settings: One for each instance.
    """
    if plan.states == "own" or not settings:
        return {}
    vectors, sizes = _units(terms, gradients, settings)
    columns, rows = np.minimum(np.arange(plan.d), AXES - 1), np.arange(plan.kinds) % KINDS

    def state(side: int, slot: int, entries: Array, of_units: Array) -> Array:
        unit, share, size = (
            genes[:, PLACES[f"state {name}"][side, slot]] for name in ("unit", "share", "size")
        )
        chosen = unit.round().astype(int), np.arange(len(genes))
        own = signed(entries[..., columns]) * (sizes[chosen] * 2**size)[:, None, None]
        found = share[:, None, None] * of_units[chosen] + own
        found = np.where((chosen[0] == _SQUARE)[:, None, None], np.abs(found), found)
        return found.clip(-LARGEST_STATE, LARGEST_STATE) + 0.0

    servers, clients = vector_states(protocol, plan.d)
    states = {}
    for k, key in enumerate(clients):
        entries = genes[:, PLACES["client state"][k % STATES, rows]]
        states[f"client_{key}"] = state(1, k % STATES, entries, vectors)
    for k, key in enumerate(servers):
        if plan.states == "tied" and key in clients:
            mean = terms.mean(states[f"client_{key}"])
            states[f"server_{key}"] = mean.clip(-LARGEST_STATE, LARGEST_STATE) + 0.0
        else:
            entries = genes[:, None, PLACES["server state"][k % STATES]]
            states[f"server_{key}"] = state(0, k % STATES, entries, terms.mean(vectors))
    return states


def _units(terms: Terms, gradients: Array, settings: Sequence[Setting]) -> tuple[Array, Array]:
    """Return what a state can be like, as [unit, instance, kind, d], and their entries' sizes.

    In order, these are the gradient, the update that it gives, the square of that (as a second
    moment is), the model, and zero.
    """
    tau, limit, smoothness = np.array([(s.tau, min(s.S, NO_CLIP), s.L) for s in settings]).T
    smoothness = np.nan_to_num(smoothness, posinf=0)
    length = terms.width[:, 0, 0]
    slope = np.maximum(np.abs(gradients).max((1, 2)), np.abs(terms.noise).max(1))
    slope = np.where(slope > 0, slope, np.where(smoothness > 0, smoothness, 1) * length)
    step = np.minimum(tau, limit / slope)
    updates, x = -step[:, None, None] * gradients, terms.start[:, None]
    vectors = np.broadcast_arrays(gradients, updates, updates**2, x, np.zeros(()))
    extent = np.where(x.any((1, 2)), np.abs(x).max((1, 2)), length)
    sizes = slope, step * slope, (step * slope) ** 2, extent, 0 * slope
    return np.array(vectors), np.array(sizes)

"""What a run carries from round to round. Draws derive from the seed and the round."""

import math
from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.correlated import NoiseState
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.rules import ClientRule, ServerRule, Tensors
from fedbound.sim.errors import InputError

Index = tuple[Tensor, Tensor]  # replicates [R, 1] and their clients [R, C]


class ClientStates:
    """Every client's state [R, N, …].

    Copying it would make a round's time grow with N. So a round only notes its cohort's new
    states, and they are written in place on first use. That spoils the states before it.
    """

    def __init__(self, table: Tensors, changes: Sequence[tuple[Index, Tensors]] = ()):
        self._table, self._changes = table, changes

    @property
    def table(self) -> Tensors:
        self.settle()
        return self._table

    def settle(self) -> None:
        for index, values in self._changes:  # safe to interrupt, since safe to repeat
            for name, value in values.items():
                self._table[name][index] = value
        self._changes = ()

    def after(self, changes: Sequence[tuple[Index, Tensors]]) -> "ClientStates":
        return ClientStates(self.table, changes)


class State(NamedTuple):
    rounds_done: int
    x: Tensor  # [R, d]
    server: Tensors  # each [R, …]
    clients: ClientStates
    noise: NoiseState = MappingProxyType({})  # secret: no rule or measurement is shown it


def first_state(method: Method, x: Tensor, clients: int) -> State:
    table = {
        name: value[:, None].expand(-1, clients, *value.shape[1:])
        for name, value in initial(method.client_rules, x).items()
    }
    copies = {name: v.clone(memory_format=torch.contiguous_format) for name, v in table.items()}
    return State(0, x, initial(method.server_rules, x), ClientStates(copies))


def state_shapes(method: Method, x: Tensor) -> dict[str, tuple[int, ...]]:
    """Return the shape of each state for a model x [d], by its name as a quantity.

    Such a name is `server_momentum` or `client_control`, and a client's shape is of one client.
    """
    return {
        f"{side}_{key}": tuple(value.shape[1:])
        for side, rules in (("server", method.server_rules), ("client", method.client_rules))
        for key, value in initial(rules, x[None]).items()
    }


def require_states_fit(method: Method, problem: Problem) -> None:
    """Raise InputError unless the algorithm has each of the problem's first states, at its size."""
    shapes = state_shapes(method, problem.start) if problem.states else {}
    for name, values in problem.states.items():
        if name not in shapes:
            cure = f"Its states are {', '.join(shapes)}." if shapes else "It keeps none; remove it."
            raise InputError(f"objective.states has {name}, no state of this algorithm. {cure}")
        rows = len(problem.copies) if name.startswith("client_") else 1
        if values.shape[1:] != (rows, entries := math.prod(shapes[name])):
            due = "one number" if entries == 1 else f"a list of {entries} numbers"
            if name.startswith("client_"):
                due = f"a list with {due} for each row of clients, of which there are {rows}"
            raise InputError(f"objective.states.{name} should be {due}.")


def put_first_states(state: State, problem: Problem) -> None:
    """Overwrite the states of a run's start with those that the problem states."""
    replicates = len(state.x)
    for name, values in problem.states.items():
        side, _, key = name.partition("_")
        own = state.server if side == "server" else state.clients.table
        if side == "client":
            kinds = np.arange(len(problem.copies)).repeat(problem.copies)
            values = values[:, torch.as_tensor(kinds, device=values.device)]
        values = problem.by_replicate(values, replicates).expand(replicates, -1, -1)
        own[key] = values.clone(memory_format=torch.contiguous_format).view(own[key].shape)


def initial(rules: Iterable[ClientRule | ServerRule], x: Tensor) -> Tensors:
    state: Tensors = {}
    for rule in rules:
        of_rule = rule.init(x)
        if both := of_rule.keys() & state.keys():
            raise InputError(f"two rules keep a state called {min(both)}. Rename yours.")
        state |= of_rule
    return state

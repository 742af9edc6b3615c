"""What a quantity's formula sees: a block of the cohort, or a whole round."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedbound.sim.algorithm.problem import Evaluation, Optimum
from fedbound.sim.algorithm.state import State
from fedbound.sim.algorithm.step import Part, Round, Simulator
from fedbound.sim.compute import norms
from fedbound.sim.compute.blocks import Measured
from fedbound.sim.measure.catalogue import QUANTITIES
from fedbound.sim.measure.population import Population, exact_gradients
from fedbound.sim.measure.quantity import Quantity


@dataclass(frozen=True)
class Start:
    """What is known of a round before it runs. The last two are there if they are measured."""

    run: Simulator
    state: State
    before: Evaluation | None
    r: Tensor | None


class _View:
    norm = staticmethod(norms.norm)
    safe_norm = staticmethod(norms.safe_norm)
    dot = staticmethod(norms.dot)

    def __init__(self, start: Start):
        self.run, self.state, self.before, self.r = start.run, start.state, start.before, start.r

    def __getattr__(self, name: str) -> Any:
        """A formula may use a quantity that has not been asked for itself."""
        if name not in QUANTITIES:
            raise AttributeError(name)
        return QUANTITIES[name].formula(self)

    def measure(self, quantities: Iterable[Quantity]) -> Measured:
        """Each of the catalogue's also becomes an attribute, for the formulas after it."""
        measured = {}
        for quantity in quantities:
            if (value := quantity.formula(self)) is not None:
                measured[quantity.name] = value
                if quantity.name in QUANTITIES:
                    vars(self)[quantity.name] = value
        return measured


class ClientView(_View):
    """Tensors are [R, C, …]."""

    def __init__(self, start: Start, part: Part):
        super().__init__(start)
        self.part, self.updates, updates = part, part.updates, part.updates
        self.now, self.trained, self.path = updates.now, updates.trained, updates.trained.path
        self.update, self.masked, self.clipped = updates.raw, updates.masked, updates.clipped
        self.sent = self.clipped.message

    @cached_property
    def along(self) -> Tensor:
        assert self.path is not None
        assert self.r is not None
        return self.path.along(self.path.points, self.r)

    @property
    def exact(self) -> Tensor:
        assert self.path is not None
        return exact_gradients(self.run, self.now, self.part.clients, self.path)

    def error(self) -> Tensor | None:
        if self.run.method.noise_at != "clients":
            return None
        sent = self.sent if self.part.noise is None else self.sent + self.part.noise
        return norms.quick_norm(sent - self.masked) ** 2 / sent.shape[-1]

    def least_kept(self) -> Tensor:
        if (mask := getattr(self.updates.own, "_mask", None)) is None:
            return torch.ones_like(self.clipped.alpha)
        masks = mask.split(self.run.problem.sizes, dim=-1)
        return torch.stack([mask.double().mean(-1) for mask in masks]).amin(0)

    def unmasked_share(self) -> Tensor:
        """The block's share of Σ αu/P, which is the aggregate as printed, with no mask."""
        scaling = self.clipped.alpha * self.part.present / self.now.cohort_size
        return (scaling[..., None] * self.update).sum(1)


class RoundView(_View):
    """Tensors are [R, …]. `cohort` has the clients' quantities."""

    after: Evaluation
    unmasked: Tensor
    all: Population

    def __init__(self, start: Start, round_: Round, present: Tensor, cohort: Measured):
        super().__init__(start)
        self.now, self.x, self.next_x = round_.now, round_.now.x, round_.after.x
        self.aggregate, self.noise = round_.aggregate, round_.noise
        self.present, self.cohort, self.next_server = present, cohort, round_.after.server
        self.gradient = start.before and start.before.gradient

    def count(self, flags: Tensor) -> Tensor:
        return (flags * self.present).sum(1)

    @cached_property
    def best(self) -> Optimum | None:
        problem = self.run.problem
        known = problem.optimum
        return known and Optimum(*(problem.by_replicate(v, len(self.x)) for v in known))

    def distance_of(self, x: Tensor) -> Tensor | None:
        return None if self.best is None else norms.norm(x - self.best.x)

    def gap_of(self, at: Evaluation) -> Tensor | None:
        return None if self.best is None else (at.loss - self.best.loss).clamp(min=0)

    @cached_property
    def noiseless(self) -> Evaluation:
        """This splits the round's change in f into what the update and the noise each cost."""
        return self.run.problem.evaluate(self.x + self.now.server_lr * self.aggregate)

"""The curves of loss and gradient norm, for a run that has too few measured rounds to draw them.

A measured round trains every client. A point of the curves only takes f and ∇f, and from a fixed
sample of rows if the config's `curve_rows` is less than all of them. Such points are for people to
look at. Claims, predictions and the diagnosis read the measured rounds alone.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.draws import Purpose, generator
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.compute.blocks import Measured
from fedbound.sim.config.run import Config
from fedbound.sim.measure.quantity import scheduled_detail
from fedbound.sim.models.learner import Learner, Sample

FEWEST_POINTS = 10
CURVES = "loss", "grad_norm"
# Accuracy needs no gradient, so this many held-out rows cost at most one row of the curves.
_HELD_OUT_PER_ROW = 3


def curve_rounds(config: Config) -> frozenset[int]:
    """Return the rounds that are not measured, but have a point of the curves.

    These are the last round and the multiples of a power of 2, the largest that leaves ten points.
    A longer run thus has no early point that a shorter one lacks, and extending a run only has to
    drop some. There are none if the run has ten measured rounds.
    """
    rounds, every = config.protocol.rounds, config.measure_every
    if not config.curve_rows or (every and math.ceil(rounds / every) >= FEWEST_POINTS):
        return frozenset()
    stride = 1
    while math.ceil(rounds / (2 * stride)) >= FEWEST_POINTS:
        stride *= 2
    measured = scheduled_detail(config)
    return frozenset(t for t in (*range(0, rounds, stride), rounds - 1) if not measured(t))


class Curves:
    """In which rounds a run has its loss, gradient norm and accuracies, and how it takes them."""

    def __init__(self, config: Config, problem: Problem):
        self._config, self._problem = config, problem
        self._measured, self._rounds = scheduled_detail(config), curve_rounds(config)
        self._rows = config.curve_rows or 0
        learner = problem if isinstance(problem, Learner) else None
        self._sampled = learner if learner and self._rows < len(learner.labels) else None
        held_out = sum(len(labels) for _, labels in learner.held_out.values()) if learner else 0
        self._tests = held_out <= _HELD_OUT_PER_ROW * self._rows

    @property
    def sampling_note(self) -> str:
        """The sentence which says that the curves are estimates. It is empty if they are exact."""
        if not (self._rounds and self._sampled):
            return ""
        where = "Outside the measured rounds, the" if self._config.measure_every else "The"
        return (
            f"{where} curves of loss and gradient norm are estimates from a fixed sample of "
            f"{self._rows:,} of the {len(self._sampled.labels):,} training rows; raise curve_rows "
            "for closer ones."
        )

    def has_loss(self, t: int) -> bool:
        """Return whether round t has a loss and a gradient norm."""
        return bool(self._measured(t)) or t in self._rounds

    def has_accuracy(self, t: int) -> bool:
        """Return whether round t has accuracies. They are always of all the held-out rows."""
        last = t + 1 == self._config.protocol.rounds
        return bool(self._measured(t)) or last or (self._tests and t in self._rounds)

    def measure(self, t: int, before: Tensor, after: Tensor) -> Measured:
        """Return what round t adds to the curves, given the models [R, d] at its start and end."""
        point = dict(zip(CURVES, self._point(before), strict=True)) if t in self._rounds else {}
        return point | (self._problem.accuracies(after) if self.has_accuracy(t) else {})

    def _point(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return f and ‖∇f‖, or their estimates from the two halves of the sample.

        The squared norm of a sample's gradient is too large on average, by the sample's variance.
        The inner product of two independent halves' gradients has no such bias. It can be negative
        where the gradient is too small for the sample to tell from 0, and the norm is then 0.
        """
        if self._sampled is None:
            loss, gradient, *_ = self._problem.evaluate(x)
            return loss, torch.linalg.vector_norm(gradient, dim=-1)
        one, other = (self._sampled.evaluate(x, half) for half in self._halves)
        squared_norm = torch.linalg.vecdot(one.gradient, other.gradient)
        return (one.loss + other.loss) / 2, squared_norm.clamp(min=0).sqrt()

    @cached_property
    def _halves(self) -> list[Sample]:
        """Each half has one row from each of many equal stretches of the population."""
        assert self._sampled is not None
        draws = generator(self._config.seed, 0, Purpose.CURVES)
        sizes = max(1, self._rows // 2), math.ceil(self._rows / 2)
        return [self._sampled.sample((np.arange(n) + draws.random(n)) / n) for n in sizes]

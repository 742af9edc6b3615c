"""Proven ranges of an instance's measurements, from the real round run on wide balls.

Whatever a sample would draw becomes a ball that holds all its values: membership of the cohort, the
gradient noise, the rules' draws, and the Gaussian noise within each shell. docs/claims.md has
the argument.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbound.checks.experiments.observed import Observed, stacked_by_round
from fedbound.checks.judging.interval import ANYTHING, Interval
from fedbound.checks.judging.ranges.shell import LEVELS, TRACED_SHARE
from fedbound.sim.algorithm.chance import Chance, Site
from fedbound.sim.algorithm.draws import Cohort, Draws, Purpose, RandomDraws
from fedbound.sim.algorithm.enumeration import EnumeratedDraws
from fedbound.sim.algorithm.problem import Indices, Uniforms
from fedbound.sim.compute.blocks import Block
from fedbound.sim.problems.separable import Separable
from fedbound.sim.trace import balls
from fedbound.sim.trace.shadow import Undecided, Untraceable
from fedbound.sim.trace.trace import Trace, tracing

_MOST_WORK = 2**13  # gradient entries in one shell
_BITS = 64


class TracedRanges:
    """Called with a quantity's name and a shell's level, it returns an interval for the quantity.

    That holds every value in one block of the observed run's replicates, given only the first
    model, unless an event occurs whose chance is at most TRACED_SHARE·exp(−level). Where the code
    cannot be traced, or the instance is too large, the interval is the whole line.
    """

    def __init__(self, observed: Observed):
        self._observed = observed
        self._found: dict[str, Interval] | None = None
        self._rounds: dict[str, list[Tensor]] = {}
        self._trace: Trace | None = None

    def __call__(self, name: str, level: float) -> Interval:
        if self._found is None:
            self._found = {}
            self._run()
        if self._trace is None or name not in self._rounds:
            return ANYTHING
        if name not in self._found:
            self._found[name] = self._of_all_shells(name, self._trace)
        ends = self._found[name].lo, self._found[name].hi
        return Interval(*(end[min(LEVELS.index(level), len(end) - 1)] for end in ends))

    def _of_all_shells(self, name: str, trace: Trace) -> Interval:
        """[shell, …], with one client that stands for each of them."""
        declared, shells = self._observed.declared[name], self._shells
        lows, highs = zip(
            *(balls.ends(trace.values_of(v)) for v in self._rounds[name]), strict=True
        )
        ends = []
        for rounds, extreme in (lows, np.min), (highs, np.max):
            whole = extreme(stacked_by_round(rounds, declared.by_client), 2, keepdims=True)
            ends.append(self._observed.by_entry(name, whole.reshape(shells, -1, *whole.shape[1:])))
        return Interval(ends[0], ends[1])

    @property
    def _shells(self) -> int:
        return len(LEVELS) if self._observed.run.method.noised else 1

    def _run(self) -> None:
        observed, s = self._observed, self._observed.settings[0]
        run, listed = observed.run, observed.listed
        work = observed.work / observed.blocks if listed else s.N * s.T * s.Q * s.d
        if work > _MOST_WORK or not (listed or isinstance(run.problem, Separable)):
            return
        method = replace(run.method, noise_at="server")  # the sum's noise has the same law
        # Each of the Gaussian numbers leaves ±√(2x) with a chance of at most 2·exp(−x).
        numbers = s.T * sum(run.widths.values())
        limits = np.sqrt(
            2 * (np.array(LEVELS[-self._shells :]) + math.log(2 * numbers / TRACED_SHARE))
        )
        try:
            with tracing(_BITS) as trace:
                draws: _AnyNoise
                if listed:
                    draws = _Listed(run.problem, method, listed.seed, len(limits), listed.lottery)
                else:
                    problem = _AnyGradientNoise(run.problem, trace)
                    draws = _AnyCohort(problem, method, run.draws.seed, len(limits))
                draws.trace, draws.limits = trace, limits
                wide = replace(run, problem=draws.problem, method=method, draws=draws)
                self._rounds = observed.rerun(observed.names, wide)
            self._trace = trace
        except (Untraceable, Undecided):
            self._trace = None


class _AnyNoise(Draws):
    """Draws whose Gaussian numbers are any within ± a limit, with one limit for each shell."""

    trace: Trace
    limits: Any

    def noise(self, t: int, slots: int, message: int, width: int) -> Callable[[Block], Tensor]:
        limits = self.limits.repeat(self.replicates // len(self.limits))[:, None, None]
        whole = torch.zeros(self.replicates, slots, width, dtype=self.problem.start.dtype)
        self.trace.assume(whole, -limits, limits)
        return lambda block: whole[block.rows, block.columns]


class _Listed(_AnyNoise, EnumeratedDraws):
    """The same outcomes as the observed run's, with one block of them for each shell."""


class _AnyCohort(_AnyNoise, RandomDraws):
    """Every client has a slot, and may or may not be in the cohort. A rule may draw anything."""

    def rule_values(self, site: Site, chance: Chance, like: Tensor) -> Tensor:
        values = super().rule_values(site, chance, like).contiguous().clone()
        return self.trace.assume(values, 0, 1)

    def cohort(self, t: int) -> Cohort:
        clients = np.tile(np.arange(self.problem.clients), (self.replicates, 1))
        present = np.ones(clients.shape, bool)
        if self.method.cohort_size < self.problem.clients:
            self.trace.assume(torch.from_numpy(present), 0, 1)
        return Cohort(clients, present, self.samples(t, Purpose.BATCHES)(0, clients))


class _AnyGradientNoise(Separable):
    """The same objective, whose gradient noise is anything between its least and its most."""

    def __init__(self, problem: Any, trace: Trace):
        vars(self).update(vars(problem))
        self._trace = trace

    def noise_factors(self, samples: Uniforms, owners: Indices) -> Tensor:
        values = self.terms.noise_values
        return self._trace.assume(
            super().noise_factors(samples, owners), values.min(), values.max()
        )

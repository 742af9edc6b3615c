"""A run of one or more instances, as evidence about each."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedbound.checks.experiments.paths import Grouping
from fedbound.checks.judging.evidence import Array, Evidence, OutOfScope
from fedbound.checks.judging.given import NO_CLIP
from fedbound.checks.judging.lazy import Lazy
from fedbound.sim.algorithm.chance import CannotDraw
from fedbound.sim.algorithm.engines import train_batched
from fedbound.sim.algorithm.enumeration import EnumeratedDraws
from fedbound.sim.algorithm.rules import UPDATE
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.measure.catalogue import OF_OPTIMUM, QUANTITIES
from fedbound.sim.measure.for_proofs import UNSTORED
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import EVERYONE, Detail, Quantity, training_error
from fedbound.sim.measure.user import extra_quantities
from fedbound.theory.setting import Setting

_DECLARED = QUANTITIES | UNSTORED
_EPS = float(np.finfo(np.float64).eps)
_LARGEST = 1e100  # beyond it, a product of two measurements could overflow
_SIZES = {"step_norm", "max_grad_norm", "update_norm", "next_loss", "grad_change"}


class Observed:
    """Runs the simulator, and lays its measurements out as claims see them.

    A search runs many instances of one shape at once: each has an equal run of the replicates, and
    they share their cohorts. An array is only built when a claim first reads it.
    """

    def __init__(
        self,
        run: Simulator,
        settings: Sequence[Setting],
        detail: Detail,
        quantities: Iterable[Quantity],
        grouping: Grouping,
        autograd: bool = False,
    ):
        self._detail, self._quantities = detail, tuple(quantities)
        extra = extra_quantities(run, self._quantities)
        self.run, self.settings, self.declared = run, settings, _DECLARED | extra
        try:
            with torch.inference_mode(not autograd):
                self._records = list(simulate(run, lambda _: detail, extra=extra))
        except CannotDraw as error:
            raise OutOfScope(str(error)) from None
        self.names = self._records[0].measured.keys()
        self.each = run.draws.replicates // len(settings)  # replicates of one instance
        self.listed = run.draws if isinstance(run.draws, EnumeratedDraws) else None
        self.blocks = self.listed.blocks if self.listed else self.each
        self._raw: dict[str, Array] = {}
        self._arrays: dict[str, Array] = {}
        self.kinds: tuple[int, ...] | None = None
        self._lay_out(grouping)

    @property
    def work(self) -> int:
        """The number of gradient entries that the run computed."""
        s, everyone = self.settings[0], self._detail & EVERYONE and not self.listed
        slots = s.N if everyone else max(record.cohort.clients.shape[1] for record in self._records)
        return self.run.draws.replicates * s.T * slots * s.Q * s.d

    def rerun(
        self, names: Collection[str], run: Simulator | None = None
    ) -> dict[str, list[Tensor]]:
        """Run again on the same draws, or as `run` says, and return these quantities by round."""
        run = replace(run or self.run, engine=train_batched)
        extra = extra_quantities(run, self._quantities, allowances=False)
        records = simulate(run, lambda _: self._detail, extra=extra, only=names)
        rounds = [record.measured for record in records]
        return {name: [one[name] for one in rounds] for name in names if name in rounds[0]}

    def _lay_out(self, grouping: Grouping) -> None:
        """Sets `present`, and the run's slot behind each slot that a claim sees."""
        cohorts = [record.cohort for record in self._records]
        members = _stacked([cohort.present[: self.each] for cohort in cohorts], 0)
        self._source: Any = None  # [replicate, round, slot]
        self.present = members[..., None] > 0
        if self.listed and cohorts[0].copies is not None and grouping == "expanded":
            self._expand(members, self.listed.lottery.slots)
        elif not self.listed and len(cohorts) > 1:
            self._by_client(_stacked([cohort.clients[: self.each] for cohort in cohorts], 0))

    def _expand(self, members: Array, slots: list[int]) -> None:
        sources, present, first = [], [], 0
        for count in slots:
            ends = members[..., first : first + count].cumsum(2)
            before = (np.arange(max(1, ends.max()))[:, None] >= ends[:, :, None]).sum(3)
            sources.append(first + before.clip(max=count - 1))
            present.append(before < count)
            first += count
        self._source, self.present = (
            np.concatenate(sources, 2),
            np.concatenate(present, 2)[..., None],
        )
        self.kinds = tuple(np.cumsum([0, *(part.shape[2] for part in sources[:-1])]).tolist())

    def _by_client(self, clients: Array) -> None:
        """So that a slot is one client in every round."""
        r, t, slot = np.nonzero(self.present[..., 0])
        stride = self.settings[0].N
        known, rank = np.unique(r * stride + clients[r, t, slot], return_inverse=True)
        place = rank - np.searchsorted(known, r * stride)
        shape = *clients.shape[:2], place.max(initial=0) + 1
        self._source, self.present = np.zeros(shape, np.int64), np.zeros((*shape, 1), bool)
        self._source[r, t, place], self.present[r, t, place] = slot, True

    def shuffled(self) -> "Observed":
        """Return a copy with each kind's clients in another order."""
        assert self.kinds is not None
        other, kind = copy(self), np.searchsorted(self.kinds, range(self.present.shape[2]), "right")
        order = (kind + np.random.default_rng(0).random(self._source.shape)).argsort(2)
        other._source, other._arrays = np.take_along_axis(self._source, order, 2), {}
        other.present = np.take_along_axis(self.present, order[..., None], 2)
        return other

    def raw(self, name: str) -> Array:
        """Return [instance, replicate, round, slot, step or entry], in the run's own slots."""
        if name not in self._raw:
            rounds = [record.measured[name].cpu().numpy() for record in self._records]
            whole = stacked_by_round(rounds, self.declared[name].by_client)
            self._raw[name] = whole.reshape(-1, self.each, *whole.shape[1:])
        return self._raw[name]

    def array(self, name: str) -> Array:
        """Return the quantity for each instance, as `Evidence.values` has it."""
        if name not in self._arrays:
            self._arrays[name] = self.laid_out(name, self.raw(name))
        return self._arrays[name]

    def arranged(self, name: str, rounds: Sequence[Array]) -> Array:
        """Return one instance's values from a `rerun`, as `Evidence.values` would have them."""
        return self.laid_out(name, stacked_by_round(rounds, self.declared[name].by_client)[None])[0]

    def laid_out(self, name: str, array: Array) -> Array:
        """Move values from the run's own slots to those that a claim sees."""
        if self.declared[name].by_client:
            if self._source is not None:
                array = np.take_along_axis(array, self._source[None, ..., None], 3)
            array = np.where(self.present, array, np.nan)
        return self.by_entry(name, array)

    def by_entry(self, name: str, array: Array) -> Array:
        """Give a vector's entries an axis of their own, after the first."""
        if not self.declared[name].vector:
            return array
        entries = self._records[0].measured[name].shape[-1]
        return np.moveaxis(array.reshape(*array.shape[:4], -1, entries), -1, 1)

    @cached_property
    def weights(self) -> Array:
        """[instance, replicate]"""
        shape = len(self.settings), self.each
        return self.listed.weights.reshape(shape) if self.listed else np.ones(shape)

    def moved(self, after: int = 0) -> Array:
        """Return the model's change `after` so many rounds, as [instance, replicate, entry]."""
        last = self._records[-1].after.x
        first = self._records[after - 1].after.x if after else self.run.problem.starts(len(last))
        return (last - first).cpu().numpy().reshape(*self.weights.shape, -1)

    def mean_step(self) -> Array:
        """Return each instance's E[x_{T+1} − x_1], as [instance, entry]."""
        weights = self.weights / self.weights.sum(1, keepdims=True)
        return (self.moved() * weights[..., None]).sum(1)

    @cached_property
    def finite(self) -> NDArray[np.bool_]:
        """Whether each instance stayed far from overflow, and a stated start gave no NaN state."""
        wild = [(self.raw(name) > _LARGEST).any((1, 2, 3, 4)) for name in _SIZES & self.names]
        wild.append(~np.isfinite(self.raw("step_norm")).all((1, 2, 3, 4)))
        unclipped = np.array([s.S >= NO_CLIP for s in self.settings])  # which stands for S = ∞
        wild.append(unclipped & (self.raw("masked_norm") > NO_CLIP).any((1, 2, 3, 4)))
        if self.run.problem.states:
            last = self._records[-1].after
            with torch.inference_mode():
                kept = [*last.server.values(), *last.clients.table.values()]
            wild += [v.isnan().reshape(len(self.settings), -1).any(1).cpu().numpy() for v in kept]
        return ~np.any([*wild, (self.raw("discarded") == 1).any((1, 2, 3, 4))], 0)

    def evidence(self, k: int, dtype: str = "float64") -> Evidence:
        """Return instance k's measurements, of a run that trained in `dtype`."""
        s = self.settings[k]
        # Errors add up over the rounds, and a path's probability is a product of N factors.
        factors = s.T / 16, s.N * s.T / 16 * (self.each > self.blocks)
        rounding = training_error("float64", s.Q) * max(factors)
        rounding += self.each // self.blocks * _EPS  # a mean over the outcomes, added in any order
        names = self.names - set(() if np.isfinite(s.zeta_star) else OF_OPTIMUM)
        return Evidence(
            setting=s,
            values=Lazy(names, lambda name: self.laid_out(name, self.raw(name)[k : k + 1])[0]),
            declared=self.declared,
            noised=bool(self.run.method.noised),
            present=self.present,
            measured_rounds=np.ones(s.T, dtype=bool),
            weights=self.weights[k],
            blocks=self.blocks,
            enumerated=self.listed is not None,
            dtype=dtype,
            release=self.run.method.releases[UPDATE],
            precision=max(rounding, self.run.problem.precision),
            kinds=self.kinds,
            rules_draw=self.run.method.draws,
            correlated=self.run.method.matrix is not None,
            at_points=partial(self.run.problem.at_points, slice(k, k + 1)),
        )


def stacked_by_round(rounds: Sequence[np.ndarray], by_client: bool) -> Array:
    """Return [replicate, round, slot, step or entry], with NaN where a cohort is narrower."""
    shaped = [v.reshape(len(v), v.shape[1] if by_client else 1, -1) for v in rounds]
    return _stacked(shaped, np.nan).astype(np.float64, copy=False)


def _stacked(rounds: list[np.ndarray], padding: float) -> np.ndarray:
    """[replicate, round, slot, …], padded where cohorts differ in width."""
    width = max(values.shape[1] for values in rounds)
    if all(values.shape[1] == width for values in rounds):
        return np.stack(rounds, 1)
    first = rounds[0]
    whole = np.full((len(first), len(rounds), width, *first.shape[2:]), padding)
    for t, values in enumerate(rounds):
        whole[:, t, : values.shape[1]] = values
    return whole

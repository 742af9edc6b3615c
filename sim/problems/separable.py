"""Separable objectives as a problem. Gradient noise has few values, so runs can be enumerated."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.problem import (
    Constants,
    Evaluation,
    Indices,
    Local,
    Optimum,
    Problem,
    Uniforms,
)
from fedbound.sim.compute.blocks import Gathered, blocks
from fedbound.sim.compute.devices import upload
from fedbound.sim.functions.shapes import SHAPES
from fedbound.sim.problems.constants import constants_of
from fedbound.sim.problems.minimum import Minimum, minimum_of, own_minima
from fedbound.sim.problems.terms import Array, Terms

_AT_ONCE = 2**21  # numbers
_SUMMED = (
    (2, 3),
    (2,),
    (2, 3),
    (2, 3),
)  # of [point, instance, kind, d], in each part of an evaluation


class _Rows(NamedTuple):
    """Some clients' functions, as tensors that broadcast against points [..., clients, d]."""

    shape: str
    weights: Tensor
    centers: Tensor
    tilts: Tensor | None
    ridge: Tensor | None
    width: Tensor | float
    axes: Tensor | None

    def inward(self, x: Tensor) -> Tensor:
        return x if self.axes is None else x @ self.axes.mT

    def outward(self, slopes: Tensor) -> Tensor:
        return slopes if self.axes is None else slopes @ self.axes

    def parts(self, y: Tensor, losses: bool) -> list[Tensor]:
        """The terms of the slopes in y, or of the losses."""
        formula = SHAPES[self.shape].value if losses else SHAPES[self.shape].slope
        bent = formula(y - self.centers, self.width, torch if isinstance(y, Tensor) else np)
        parts = [self.weights * bent]
        if self.tilts is not None:
            parts.append(self.tilts * y if losses else self.tilts)
        if self.ridge is not None:
            parts.append(self.ridge * y * y / 2 if losses else self.ridge * y)
        return parts

    def evaluated(self, x: Any) -> list[Any]:
        """Return each client's terms of an `Evaluation`, by coordinate. It also takes arrays."""
        y = self.inward(x)
        r, losses, slopes = y - self.centers, self.parts(y, True), self.parts(y, False)
        loss_scale = _total([*map(abs, losses), abs(r * slopes[0])])
        grad_scale = _total([abs(self.weights * r), *map(abs, slopes[1:])])
        if not SHAPES[self.shape].smooth:  # rounding r moves such a slope in proportion to itself
            grad_scale = grad_scale + abs(slopes[0]) * (1 + abs(r) / self.width)
        grad_scale = grad_scale if self.axes is None else grad_scale @ abs(self.axes)
        return [_total(losses), self.outward(_total(slopes)), loss_scale, grad_scale]

    def map(self, each: Any, shared: Any) -> "_Rows":
        """With `each` applied to the clients' own tensors, and `shared` to an instance's."""
        changes = zip(self[1:], [each] * 3 + [shared] * 3, strict=True)
        values: list[Any] = [f(v) if isinstance(v, Tensor) else v for v, f in changes]
        return _Rows(self.shape, *values)


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])


@dataclass
class _Slopes(Local):
    x: Tensor
    rows: _Rows
    noise: Tensor  # [R, 1, d]
    draws: Tensor | None  # [R, C, gradients, 1]: ξ

    def __post_init__(self) -> None:
        self.width, self._start = self.x.shape[-1], self.x[:, None]

    def gradient(self, u: Tensor, q: int) -> Tensor:
        rows = self.rows
        exact = rows.outward(_total(rows.parts(rows.inward(self._start + u), losses=False)))
        return exact if self.draws is None else exact + self.draws[:, :, q] * self.noise


class Separable(Problem):
    """With several instances, the replicates are theirs in equal runs, and pass in one block."""

    uses_autograd = False

    def __init__(self, terms: Terms, dtype: torch.dtype, device: torch.device):
        def tensor(values: Array) -> Tensor:
            return torch.as_tensor(values, dtype=dtype, device=device)

        self.terms = t = terms
        self.clients, self.copies = int(t.copies.sum()), tuple(t.copies.tolist())
        self.chances = t.noise_chances
        self._kinds = np.arange(len(t.copies)).repeat(t.copies)
        self.shares = None if t.shares is None else (t.mass / t.copies)[self._kinds]
        self._starts, self._noise = tensor(t.start), tensor(t.noise)
        self._rows = _Rows(
            t.shape,
            tensor(t.weights),
            tensor(t.centers),
            tensor(t.tilts) if t.tilts.any() else None,
            tensor(t.ridge) if t.ridge.any() else None,
            tensor(t.width) if (t.width != 1).any() else 1.0,
            None if t.axes is None else tensor(t.axes),
        )
        self.start, self.instances = self._starts[0], len(t.start)
        self.tensors = {f"x{k}": (n,) for k, n in enumerate(t.tensor_sizes)}
        self.sample_width = int(t.noise.any())
        self.gradient_cost = len(self.start)

    def starts(self, replicates: int) -> Tensor:
        return self.by_replicate(self._starts, replicates).expand(replicates, -1)

    def local(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        owners = np.arange(len(x))[:, None] * self.instances // len(x)
        chosen = upload((owners * len(self.copies) + self._kinds[clients]).ravel(), x.device)
        rows = self._rows.map(
            lambda own: own.flatten(0, 1).index_select(0, chosen).unflatten(0, clients.shape),
            lambda shared: self.by_replicate(shared, len(x)),
        )
        draws = None if samples is None else self.noise_factors(samples, owners[..., None, None])
        return _Slopes(x, rows, self.by_replicate(self._noise, len(x))[:, None], draws)

    def noise_factors(self, samples: Uniforms, owners: Indices) -> Tensor:
        """Return the ξ that each sample picks, where `owners` has the instance that it is for."""
        return upload(self._noise_values(samples, owners), self.start.device).to(self.start.dtype)

    def _noise_values(self, samples: Uniforms, owners: Any) -> Array:
        outcome = sum(samples >= end[owners] for end in self.chances.cumsum(1).T[:-1])
        return self.terms.noise_values[owners, outcome]

    def client_gradient(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        with torch.enable_grad():
            leaf = point.detach().requires_grad_()
            return torch.autograd.grad(self.client_loss(leaf, client, sample), leaf)[0]

    def client_loss(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        rows = self._rows.map(lambda own: own[0, self._kinds[client]], lambda shared: shared[0])
        loss = _total(rows.parts(rows.inward(point), losses=True)).sum()
        if sample is None:
            return loss
        return loss + float(self._noise_values(sample[0], 0)) * (self._noise[0] @ point)

    def evaluate(self, x: Tensor) -> Evaluation:
        sums, points = Gathered(), x.unflatten(0, (self.instances, -1)).transpose(0, 1)
        at_once = _AT_ONCE // (self.instances * x.shape[-1])
        for block in blocks(len(points), len(self.copies), at_once):
            rows = self._rows.map(lambda own, k=block.columns: own[:, k].double(), Tensor.double)
            each = rows.evaluated(points[block.rows, :, None].double())
            if self.clients > len(self.copies) or self.shares is not None:
                mass = upload(self.terms.mass[block.columns, None], x.device)
                each = [values * mass for values in each]
            totals = zip(Evaluation._fields, each, _SUMMED, strict=True)
            sums.add(block, {}, {name: values.sum(axes) for name, values, axes in totals})
        means = (total.transpose(0, 1).flatten(0, 1) for total in sums.sums().values())
        return Evaluation(*(total / self.clients for total in means))

    def at_points(self, instances: slice, points: Array) -> list[Array]:
        """In NumPy, which is ten times faster on the few points of a search's instance."""
        t = self.terms
        numbers = t.weights, t.centers, t.tilts, t.ridge, t.width, t.axes
        chosen: list[Any] = [None if v is None else v[instances] for v in numbers]
        each = _Rows(t.shape, *chosen).evaluated(points.swapaxes(0, 1)[:, :, None])
        means = ((v * self._fractions[:, None]).sum(a) for v, a in zip(each, _SUMMED, strict=True))
        return [mean.swapaxes(0, 1) for mean in means]

    @cached_property
    def _fractions(self) -> Array:
        return self.terms.mass / self.clients

    @cached_property
    def disagreement(self) -> Tensor | None:  # type: ignore[override]
        gaps = self.minimum.value - own_minima(self.terms) @ self._fractions
        return None if np.isnan(gaps).all() else upload(gaps.clip(min=0), self.start.device)

    @cached_property
    def minimum(self) -> Minimum:
        return minimum_of(self.terms)

    @cached_property
    def optimum(self) -> Optimum | None:  # type: ignore[override]
        if np.isnan(self.minimum.value).all():
            return None
        return Optimum(*(upload(values, self.start.device) for values in self.minimum[1:3]))

    def curvature(self, replicates: int) -> Tensor | float:
        return self.by_replicate(
            self.start.new_tensor(np.nan_to_num(self.terms.smoothness, posinf=0)), replicates
        )

    def constants(self) -> Constants:
        found = {k: v.item() for k, v in constants_of(self.terms, self.minimum).items()}
        return Constants(**{name: value for name, value in found.items() if math.isfinite(value)})

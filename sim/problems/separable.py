"""Objectives f_i(x) = Σ_j w_ij φ(x_j − c_ij), whose constants are known in closed form.

A stochastic gradient is ∇f_i ± v with a fair sign, so small cases can be enumerated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedbound.sim.algorithm.draws import Purpose, generator
from fedbound.sim.algorithm.problem import Constants, Evaluation, Indices, Local, Problem, Uniforms
from fedbound.sim.compute.blocks import Gathered, blocks
from fedbound.sim.compute.devices import upload
from fedbound.sim.config.objective import Objective

_Array = NDArray[np.float64]
_Elementwise = Callable[[Tensor], Tensor]

_AT_ONCE = 2**21  # numbers

# φ and φ′. Each φ has |φ″| ≤ 1, and all but the quadratic have |φ′| ≤ 1.
_SHAPES: dict[str, tuple[_Elementwise, _Elementwise]] = {
    "huber": (
        lambda r: torch.where(r.abs() <= 1, r * r / 2, r.abs() - 0.5),
        lambda r: r.clamp(-1, 1),
    ),
    "cosine": (lambda r: 2 * torch.sin(r / 2) ** 2, torch.sin),  # 1 − cos r, without cancelling
    "quadratic": (lambda r: r * r / 2, lambda r: r),
}


class Coefficients(NamedTuple):
    weights: _Array  # [N, d]
    centers: _Array  # [N, d]
    start: _Array  # [d]
    gradient_noise: _Array  # [d]


def coefficients(spec: Objective, seed: int, dtype: str) -> Coefficients:
    """The numbers that a run really uses: in float64, but as rounded to its dtype."""
    d = spec.size[1]
    given = *_weights_and_centers(spec, seed), spec.start or [1] * d, spec.gradient_noise or [0] * d
    return Coefficients(*(np.asarray(v, dtype).astype(np.float64, copy=False) for v in given))


@dataclass
class _Slopes(Local):
    x: Tensor
    weights: Tensor
    centers: Tensor
    slope: _Elementwise
    noise: Tensor
    negative: Tensor | None  # [R, C, gradients, 1]: the sign of the noise

    def __post_init__(self) -> None:
        self.width = self.x.shape[-1]

    def gradient(self, u: Tensor, q: int) -> Tensor:
        exact = self.weights * self.slope(self.x[:, None] + u - self.centers)
        if self.negative is None:
            return exact
        return exact + torch.where(self.negative[:, :, q], -self.noise, self.noise)


class Separable(Problem):
    uses_autograd = False

    def __init__(self, spec: Objective, seed: int, dtype: torch.dtype, device: torch.device):
        self.clients, d = spec.size
        self.shape = spec.shape
        self._phi, self._slope = _SHAPES[spec.shape]
        given = coefficients(spec, seed, str(dtype).removeprefix("torch."))
        self._w, self._c, self._v = given.weights, given.centers, given.gradient_noise
        self._weights, self._centers, self.start, self._noise = (
            torch.as_tensor(values, dtype=dtype, device=device) for values in given
        )
        self.tensors = {f"x{k}": (n,) for k, n in enumerate(spec.tensor_sizes or [d])}
        self.sample_width = int(self._v.any())
        self.gradient_cost = d

    def local(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        chosen = upload(clients.ravel(), x.device)
        weights, centers = (
            rows.index_select(0, chosen).unflatten(0, clients.shape)
            for rows in (self._weights, self._centers)
        )
        signs = None if samples is None else upload(samples < 0.5, x.device)
        return _Slopes(x, weights, centers, self._slope, self._noise, signs)

    def client_gradient(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        with torch.enable_grad():
            leaf = point.detach().requires_grad_()
            return torch.autograd.grad(self.client_loss(leaf, client, sample), leaf)[0]

    def client_loss(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        loss = self._weights[client] @ self._phi(point - self._centers[client])
        if sample is None:
            return loss
        return loss + (-1 if sample[0] < 0.5 else 1) * (self._noise @ point)

    def evaluate(self, x: Tensor) -> Evaluation:
        sums = Gathered()
        for block in blocks(len(x), self.clients, _AT_ONCE // x.shape[-1]):
            weights = self._weights[block.columns].double()
            r = x[block.rows, None].double() - self._centers[block.columns].double()
            losses, slopes = weights * self._phi(r), weights * self._slope(r)
            parts = {
                "loss": losses.sum((1, 2)),
                "gradient": slopes.sum(1),
                "loss_scale": (losses.abs() + (r * slopes).abs()).sum((1, 2)),
                "grad_scale": (weights * r).abs().sum((1, 2)),
            }
            sums.add(block, {}, parts)
        return Evaluation(**{name: total / self.clients for name, total in sums.sums().items()})

    def constants(self) -> Constants:
        size = np.abs(self._w)
        noise = float(np.linalg.norm(self._v))
        steepest = float(np.linalg.norm(self._w, axis=1).max())
        return Constants(
            L=float(size.max()),
            G=None if self.shape == "quadratic" else steepest + noise,
            sigma_l=noise,
            sigma_g=self._heterogeneity(),
            L_f=float(size.mean(0).max()),
            H=float(size.mean(0).sum()),
            f_star=self._floor(),
        )

    def _heterogeneity(self) -> float | None:
        """A bound on ‖∇f_i − ∇f‖, comparing each client with one at the mean centre."""
        w, away = self._w, np.abs(self._c - self._c.mean(0))
        if self.shape == "quadratic":
            if (w != w[0]).any():
                return None
            return float(np.linalg.norm(w * away, axis=1).max())
        moved = np.abs(w) * np.minimum(away, 2)
        gap = np.abs(w - w.mean(0)) + moved + moved.mean(0)
        gap = np.minimum(gap, np.abs(w) + np.abs(w).mean(0))
        return float(np.linalg.norm(gap, axis=1).max())

    def _floor(self) -> float | None:
        """A lower bound on f, coordinate by coordinate; exact but for the Huber shape."""
        floors = [self._coordinate_floor(w, c) for w, c in zip(self._w.T, self._c.T, strict=True)]
        floor = sum(floors) / self.clients
        return floor if math.isfinite(floor) else None

    def _coordinate_floor(self, w: _Array, c: _Array) -> float:
        """Rounded down: a floor one unit too high would refute true bounds at the optimum."""
        total, size = math.fsum(w), np.abs(w)
        error = 4 * (len(w) + 8) * float(np.finfo(np.float64).eps)
        if self.shape == "cosine":
            floor = total - float(np.abs(w @ np.exp(1j * c))) - error * size.sum()
        elif total < 0:
            floor = -math.inf
        elif self.shape == "huber":
            # φ is 1-Lipschitz, so moving every centre to their mean changes the sum by this much.
            floor = -(1 + error) * (size @ np.abs(c - c.mean()))
        elif total == 0:
            floor = -math.inf if math.fsum(w * c) else (w - error * size) @ c**2 / 2
        else:
            missed_by = error * (size @ np.abs(c)) / total
            floor = (w - error * size) @ (c - w @ c / total) ** 2 / 2 - total * missed_by**2
        return max(float(floor), 0.0 if (w >= 0).all() else -math.inf)


def _weights_and_centers(spec: Objective, seed: int) -> tuple[_Array, _Array]:
    """As given, or a random instance: shared weights in [0.5, 1] and Gaussian centres."""
    if spec.weights is not None:
        return np.array(spec.weights), np.array(spec.centers or np.zeros(spec.size))
    rng = generator(seed, 0, Purpose.PROBLEM)
    weights = np.tile(rng.uniform(0.5, 1, spec.size[1]), (spec.size[0], 1))
    return weights, spec.heterogeneity * rng.standard_normal(spec.size)

"""Proven constants of softmax regression, on any rows.

With x̃ a row with a 1 appended, its Hessian is (diag p − ppᵀ) ⊗ x̃x̃ᵀ. The first factor has
norm ≤ 1/2 and trace ≤ 1, and the row's gradient has norm ≤ √2‖x̃‖.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedbound.sim.algorithm.problem import Constants, Indices
from fedbound.sim.compute.blocks import blocks
from fedbound.sim.models.packed_rows import PackedRows

_AT_ONCE = 2**19  # numbers
_LARGEST_GRAM = 4096  # beyond this side, the trace stands in for the largest eigenvalue


def softmax_constants(features: Tensor, counts: Indices, batch_size: int) -> Constants:
    first_rows, at_once = counts.cumsum() - counts, max(1, _AT_ONCE // features.shape[1])
    # In place, since small results between large copies keep the allocator from reusing those.
    squares = torch.ones(len(features), dtype=torch.float64)
    for part, own in zip(features.split(at_once), squares.split(at_once), strict=True):
        own += part.double().square().sum(1)
    if not squares.sum().isfinite():
        return Constants(f_star=0.0)
    mean_squares = np.add.reduceat(squares.numpy(), first_rows) / counts
    steepest = np.sqrt(2 * mean_squares)  # bounds each client's exact gradient

    def largest_eigenvalue(firsts: Indices, weights: Tensor) -> float:
        rows = torch.from_numpy(firsts[:, None] + np.arange(len(weights)))
        if min(len(weights), features.shape[1]) > _LARGEST_GRAM:
            return float((squares[rows] @ weights).max())
        return _largest_eigenvalue(features, rows, weights)

    smoothness = 0.0
    for count in np.unique(counts):
        # A trace bounds every eigenvalue, which spares most clients.
        alike = first_rows[(counts == count) & (mean_squares > smoothness)]
        weights, step = torch.full((count,), 1 / count, dtype=torch.float64), at_once // count or 1
        for k in range(0, len(alike), step):
            smoothness = max(smoothness, largest_eigenvalue(alike[k : k + step], weights))
    shares = torch.from_numpy(np.repeat(1 / (len(counts) * counts), counts))
    return Constants(
        L=smoothness / 2,
        G=math.sqrt(2 * squares.max()),
        sigma_l=float(steepest.max()) / math.sqrt(batch_size) if batch_size else 0.0,
        sigma_g=float(steepest.max() + steepest.mean()),
        L_f=min(smoothness, largest_eigenvalue(first_rows[:1], shares)) / 2,
        H=float(mean_squares.mean()),
        f_star=0.0,
    )


def _largest_eigenvalue(features: Tensor, rows: Tensor, weights: Tensor) -> float:
    """Of Σ weight·x̃x̃ᵀ over any one line of `rows`, through the smaller of its Gram matrices."""

    def scaled(some: slice) -> Tensor:
        extended = functional.pad(features[rows[:, some]].double(), (0, 1), value=1)
        return extended * weights[some, None].sqrt()

    count, width = len(weights), features.shape[1]
    if count <= width:
        gram = (part := scaled(slice(None))) @ part.mT
    elif isinstance(features, PackedRows):
        gram = torch.stack([features.gram(line, weights) for line in rows])
    else:
        gram = torch.zeros((len(rows), width + 1, width + 1), dtype=torch.float64)
        for block in blocks(1, count, max(_AT_ONCE // width, 1024)):
            gram.baddbmm_((part := scaled(block.columns)).mT, part)
    return float(torch.linalg.eigvalsh(gram).max())

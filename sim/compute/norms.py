"""Norms and inner products that neither overflow nor drift, at the speed of float32."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

_CACHED = 2**16  # a CPU converts entries in a copy, which should fit its cache
_LARGE = 2**20  # entries whose copy takes a GPU longer than a few more launches
_RUN = 256  # entries that float32 can sum without drift


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Inner products along the last axis, in float64. `b` broadcasts against `a`."""
    if _converts_in_parts(a) and a.shape[-1] == b.numel():
        return _in_parts(lambda part: part @ b.flatten().double(), a)
    if b.dim() == 1:
        return a.double() @ b.double()
    return (a.double() * b.double()).sum(-1)


def norm(vectors: Tensor) -> Tensor:
    """Euclidean norms, in float64 so that float32 entries neither leave its range nor drift."""
    if _converts_in_parts(vectors):
        return _in_parts(lambda part: torch.linalg.vector_norm(part, dim=-1), vectors)
    last = vectors.dim() - 1  # on `meta`, torch 2.11 keeps an axis of length 1 that is given as −1
    return torch.linalg.vector_norm(vectors, dim=last, dtype=torch.float64)


def _converts_in_parts(vectors: Tensor) -> bool:
    return vectors.dtype == torch.float32 and vectors.is_cpu and vectors.numel() > _CACHED


def _in_parts(reduce: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
    """Return one number for each vector, from float64 copies of a few vectors at a time."""
    parts = vectors.reshape(-1, vectors.shape[-1]).split(max(1, _CACHED // vectors.shape[-1]))
    return torch.cat([reduce(part.double()) for part in parts]).view(vectors.shape[:-1])


def quick_norm(vectors: Tensor) -> Tensor:
    """The same to a few units of float32, for each local step, with no large float64 copy."""
    if not vectors.is_cpu and vectors.dtype == torch.float32 and vectors.numel() > _LARGE:
        peak = torch.linalg.vector_norm(vectors, torch.inf, -1, keepdim=True).clamp_(1e-37, 1e38)
        return torch.linalg.vector_norm(vectors / peak, dim=-1).double() * peak[..., 0]
    if vectors.dtype == torch.float32 and vectors.is_cpu and vectors.numel() > 2**14:
        if vectors.shape[-1] <= 4 * _RUN:
            norms = torch.linalg.vector_norm(vectors, dim=-1).double()
        else:
            whole = vectors.shape[-1] // _RUN * _RUN
            runs = vectors[..., :whole].unflatten(-1, (whole // _RUN, _RUN))
            rest = torch.linalg.vector_norm(vectors[..., whole:], dim=-1, keepdim=True)
            norms = norm(torch.cat([torch.linalg.vector_norm(runs, dim=-1), rest], -1))
        if squares_fit(norms):
            return norms
    return norm(vectors)


def squares_fit(norms: Tensor) -> bool:
    """Whether the squares behind these norms are known to have stayed in float32's range."""
    if not norms.is_cpu:
        return False
    least, most = norms.aminmax()
    return 1e-12 < float(least) <= float(most) < 1e18


@wrap_torch_function(lambda vectors: (vectors,))  # so that a trace sees it as one operation
def safe_norm(vectors: Tensor) -> Tensor:
    """The same, also for float64 entries whose squares would leave its range."""
    if vectors.dtype != torch.float64:
        return norm(vectors)
    peak = vectors.abs().amax(-1).clamp(min=torch.finfo(torch.float64).tiny)
    return peak * norm(vectors / peak[..., None])


def divided(vectors: Tensor, divisors: Tensor) -> Tensor:
    """By float64 divisors [..., 1]. Where they fit float32, that is ten times faster on a CPU."""
    if vectors.is_cpu and vectors.dtype == torch.float32:
        least, most = divisors.aminmax()
        if 1e-37 < float(least) <= float(most) < 1e38:
            divisors = divisors.float()
    return (vectors / divisors).to(vectors.dtype)


def clipped(vectors: Tensor, radius: Tensor | float) -> Tensor:
    """Return the vectors, with each that is longer than the radius scaled down to it."""
    return divided(vectors, (safe_norm(vectors)[..., None] / radius).clamp(min=1))


@wrap_torch_function(lambda vectors: (vectors,))
def discard_non_finite(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Zero each vector with a NaN or an infinity, and flag it."""
    if vectors.is_cpu:  # one pass clears those whose sum is finite
        discarded = ~vectors.sum(-1).isfinite()
        if not discarded.any():
            return vectors, discarded
    discarded = ~torch.maximum(vectors.amax(-1), -vectors.amin(-1)).isfinite()
    return vectors.masked_fill(discarded[..., None], 0), discarded

"""What happens to an update after training: sparsify, clip, add noise, and average.

Every function takes updates [..., d] and treats each one alone.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

# Relative to a tensor's top score, what float64 can leave of one that cancels to 0.
_RESIDUE = 2.0**-48


def norm(vectors: Tensor) -> Tensor:
    """Euclidean norms, in float64 so that float32 entries neither leave its range nor drift."""
    return torch.linalg.vector_norm(vectors, dim=-1, dtype=torch.float64)


def safe_norm(vectors: Tensor) -> Tensor:
    """The same, also for float64 entries whose squares would leave its range."""
    if vectors.dtype != torch.float64:
        return norm(vectors)
    peak = vectors.abs().amax(-1).clamp(min=torch.finfo(torch.float64).tiny)
    return peak * norm(vectors / peak[..., None])


def discard_non_finite(updates: Tensor) -> tuple[Tensor, Tensor]:
    """Zero each update with a NaN or an infinity, which would get past the clip, and flag it."""
    discarded = ~updates.abs().amax(-1).isfinite()
    return updates.masked_fill(discarded[..., None], 0), discarded


def kept_entries(entries: int, sparsity: float) -> int:
    """max(1, ⌊(1 − sparsity)·n + ½⌋), on the decimal as typed, so that halves round up."""
    return max(1, math.floor((1 - Fraction(str(sparsity))) * entries + Fraction(1, 2)))


def top_mask(scores: Tensor, sizes: Sequence[int], sparsity: float) -> Tensor:
    """LUS: in each tensor, exactly `kept_entries` of highest score. A tie goes to the first.

    Scores that differ only by rounding are tied. Symmetry makes many scores equal, as for the
    classes that a client lacks, and the choice among them should not depend on the engine.
    """
    rounding = 32 * torch.finfo(scores.dtype).eps
    masks = []
    for part in scores.nan_to_num(nan=0.0).split(list(sizes), dim=-1):
        keep = kept_entries(part.shape[-1], sparsity)
        best = part.topk(keep, sorted=False).values
        cut = best.amin(-1, keepdim=True)
        band = rounding * cut.abs() + _RESIDUE * best.amax(-1, keepdim=True).abs()
        above = part > cut + band
        tied = (part >= cut - band) & ~above
        masks.append(above | (tied & (tied.cumsum(-1) <= keep - above.sum(-1, keepdim=True))))
    return torch.cat(masks, dim=-1)


class Clipped(NamedTuple):
    update: Tensor
    alpha: Tensor
    norm_before: Tensor


def clip(updates: Tensor, clip_norm: float) -> Clipped:
    """Scale each whole update, all its tensors together, to a norm of at most S."""
    before = safe_norm(updates)
    excess = (before / clip_norm).clamp(min=1)
    return Clipped((updates / excess[..., None]).to(updates.dtype), 1 / excess, before)


def client_noise(standard: Tensor, present: Tensor, scale: float) -> Tensor:
    """Each member's share [R, C, d] of noise whose sum has standard deviation `scale`.

    An empty cohort's release needs the noise too, so there the first slot carries all of it.
    """
    members = present.sum(-1, keepdim=True)
    first = torch.arange(present.shape[-1], device=present.device) == 0
    adds = present | (first & (members == 0))
    shares = adds * (scale / members.clamp(min=1).double().sqrt())
    return standard * shares.to(standard.dtype)[..., None]


def server_noise(standard: Tensor, scale: float) -> Tensor:
    return standard * scale


def cohort_sum(updates: Tensor, present: Tensor) -> Tensor:
    """The members' sum [R, d]. They weigh the same, whatever their row counts."""
    return (updates * present[..., None]).sum(-2)


def average(total: Tensor, cohort_size: int) -> Tensor:
    """Divide by the public P. The realised size would show in the scale of the noise."""
    return total / cohort_size

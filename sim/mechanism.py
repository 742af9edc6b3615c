"""What happens to an update after training: sparsify, clip, add noise, and average.

Every function takes updates [..., d] and treats each one alone.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Relative to a tensor's top score, what float64 can leave of one that cancels to 0.
_RESIDUE = 2.0**-48
_CACHED = 2**19  # a CPU converts entries in a copy, which should fit its cache
_RUN = 256  # entries that float32 can sum without drift


def norm(vectors: Tensor) -> Tensor:
    """Euclidean norms, in float64 so that float32 entries neither leave its range nor drift."""
    if vectors.is_cpu and vectors.dim() > 1 and vectors.numel() > 2 * _CACHED:
        parts = vectors.flatten(0, -2).split(max(1, _CACHED // vectors.shape[-1]))
        norms = [torch.linalg.vector_norm(part, dim=-1, dtype=torch.float64) for part in parts]
        return torch.cat(norms).view(vectors.shape[:-1])
    return torch.linalg.vector_norm(vectors, dim=-1, dtype=torch.float64)


def quick_norm(vectors: Tensor) -> Tensor:
    """The same to a few units of float32, for each local step. A CPU is slow to convert entries."""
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


def safe_norm(vectors: Tensor) -> Tensor:
    """The same, also for float64 entries whose squares would leave its range."""
    if vectors.dtype != torch.float64:
        return norm(vectors)
    peak = vectors.abs().amax(-1).clamp(min=torch.finfo(torch.float64).tiny)
    return peak * norm(vectors / peak[..., None])


def discard_non_finite(updates: Tensor) -> tuple[Tensor, Tensor]:
    """Zero each update with a NaN or an infinity, which would get past the clip, and flag it."""
    discarded = ~torch.maximum(updates.amax(-1), -updates.amin(-1)).isfinite()
    if updates.is_cpu and not discarded.any():
        return updates, discarded
    return updates.masked_fill(discarded[..., None], 0), discarded


@lru_cache(maxsize=1024)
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
    for part in scores.nan_to_num(nan=0.0).reshape(-1, sum(sizes)).split(list(sizes), dim=-1):
        keep = kept_entries(part.shape[-1], sparsity)
        cut = _kth_largest(part, keep)
        band = rounding * cut.abs() + _RESIDUE * part.amax(-1, keepdim=True).abs()
        kept = ~_greater(cut - band, part)
        # A CPU can look for the updates that have a tie to break, and leave the others alone.
        tied = torch.where(_count(kept)[:, 0] != keep)[0] if part.is_cpu else slice(None)
        if len(mask := kept[tied]):
            above = _greater(part[tied], (cut + band)[tied])
            places = keep - _count(above)
            kept[tied] = above | (mask & ((mask ^ above).cumsum(-1, dtype=torch.int32) <= places))
        masks.append(kept)
    return torch.cat(masks, dim=-1).view(scores.shape)


def _kth_largest(scores: Tensor, k: int) -> Tensor:
    if not scores.is_cpu:
        return scores.topk(k, sorted=False).values.amin(-1, keepdim=True)
    # NumPy's selection is several times faster than torch's, but twenty times slower among many
    # zeros. Positive floats rank as their bits do, so the smallest are lifted to distinct integers.
    values, integers = scores.numpy(), f"i{scores.element_size()}"
    keys = np.maximum(values.view(integers), np.arange(values.shape[1], dtype=integers))
    keys.partition(-k)
    cut, lifted = keys[:, -k].view(values.dtype).copy(), keys[:, -k] < values.shape[1]
    cut[lifted] = np.sort(values[lifted])[:, -k]
    return torch.from_numpy(cut[:, None])


def _greater(a: Tensor, b: Tensor) -> Tensor:
    """On a CPU, NumPy compares several times faster."""
    return torch.from_numpy(a.numpy() > b.numpy()) if a.is_cpu else a > b


def _count(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).sum(-1, keepdim=True, dtype=torch.int32)


def sparsify(updates: Tensor, mask: Tensor) -> Tensor:
    """M∘u, for a finite u. A product with bytes is several times faster than `where`."""
    return updates * mask.view(torch.uint8)


class Clipped(NamedTuple):
    update: Tensor
    alpha: Tensor
    norm_before: Tensor


def clip(updates: Tensor, clip_norm: float) -> Clipped:
    """Scale each whole update, all its tensors together, to a norm of at most S."""
    before = safe_norm(updates)
    excess = (before / clip_norm).clamp(min=1)
    divisor = excess[..., None]
    if updates.is_cpu and updates.dtype == torch.float32 and excess.max() < 1e38:
        divisor = divisor.float()  # ten times faster than dividing in float64
    return Clipped((updates / divisor).to(updates.dtype), 1 / excess, before)


def noise_shares(present: Tensor, scale: float) -> Tensor:
    """Each slot's standard deviation [R, C], for noise whose sum has standard deviation `scale`.

    An empty cohort's release needs the noise too, so there the first slot carries all of it.
    """
    members = present.sum(-1, keepdim=True)
    first = torch.arange(present.shape[-1], device=present.device) == 0
    adds = present | (first & (members == 0))
    return adds * (scale / members.clamp(min=1).double().sqrt())


def client_noise(standard: Tensor, shares: Tensor) -> Tensor:
    return standard * shares.to(standard.dtype)[..., None]


def server_noise(standard: Tensor, scale: float) -> Tensor:
    return standard * scale


def cohort_sum(updates: Tensor, present: Tensor) -> Tensor:
    """The members' sum [R, d]. They weigh the same, whatever their row counts."""
    if present.is_cpu and present.all():
        return updates.sum(-2)
    return (updates * present[..., None]).sum(-2)


def average(total: Tensor, cohort_size: int) -> Tensor:
    """Divide by the public P. The realised size would show in the scale of the noise."""
    return total / cohort_size

"""The entries of highest score in each tensor."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

# Relative to a tensor's top score, what float64 can leave of one that cancels to 0.
_RESIDUE = 2.0**-48


@lru_cache(maxsize=1024)
def kept_entries(entries: int, sparsity: float) -> int:
    """max(1, ⌊(1 − sparsity)·n + ½⌋), on the decimal as typed, so that halves round up."""
    return max(1, math.floor((1 - Fraction(str(sparsity))) * entries + Fraction(1, 2)))


def top_mask(scores: Tensor, sizes: Sequence[int], sparsity: float) -> Tensor:
    """In each tensor, exactly `kept_entries` of highest score. A tie goes to the first.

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

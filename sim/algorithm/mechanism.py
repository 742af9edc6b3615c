"""What happens to an update after training: sparsify, clip, add noise, and average.

Every function takes updates [..., d] and treats each one alone.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fedbound.sim.compute.norms import safe_norm


def discard_non_finite(updates: Tensor) -> tuple[Tensor, Tensor]:
    """Zero each update with a NaN or an infinity, which would get past the clip, and flag it."""
    discarded = ~torch.maximum(updates.amax(-1), -updates.amin(-1)).isfinite()
    if updates.is_cpu and not discarded.any():
        return updates, discarded
    return updates.masked_fill(discarded[..., None], 0), discarded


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

"""The privacy-critical core: bound each message, sum the cohort's, add noise, and divide by P."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fedbound.sim.algorithm.correlated import NoiseState, correlate
from fedbound.sim.algorithm.draws import Draws
from fedbound.sim.algorithm.method import Method, nonzero
from fedbound.sim.algorithm.rules import UPDATE, Now, Release, Tensors, Value
from fedbound.sim.compute.blocks import Block
from fedbound.sim.compute.norms import divided, safe_norm
from fedbound.sim.errors import InputError

_TELLING = 16  # entries of a buffer, which are enough to tell one history of noise from another


class Bounded(NamedTuple):
    message: Tensor  # [R, C, k]
    alpha: Tensor  # [R, C]: the factor applied
    norm_before: Tensor
    zeroed: Tensor | None  # [R, C]: whether that norm was no number; None if all are known to be


def bound(messages: Tensor, release: Release, now: Now) -> Bounded:
    """Each whole message within its limit. One whose norm is no number counts as zero."""
    before, zeroed = safe_norm(messages)[..., None], None
    if not (before.is_cpu and before.isfinite().all()):
        zeroed = ~before[..., 0].isfinite()
        messages = messages.masked_fill(zeroed[..., None], 0)
        before = before.nan_to_num(nan=0, posinf=torch.inf)
    if release.bound == "clip":
        excess = (before / limit(release, now)).clamp(min=1)
    elif release.bound == "normalize":  # the floor keeps clear of norms that have lost digits
        excess = (now.each(release.offset) + before).clamp(min=1e-250) / limit(release, now)
        excess = excess.where(before > 0, 1)
    else:
        excess = torch.ones_like(before)
    return Bounded(divided(messages, excess), 1 / excess[..., 0], before[..., 0], zeroed)


def limit(release: Release, now: Now) -> Value:
    return now.clip_norm if release.norm is None else now.each(release.norm)


def noise_shares(present: Tensor, scale: Value) -> Tensor:
    """Each slot's part of the noise. An empty cohort needs it too, so its first slot has it."""
    members = present.sum(-1, keepdim=True)
    first = torch.arange(present.shape[-1], device=present.device) == 0
    adding = present + (first & (members == 0))
    return adding.double().sqrt() * (scale / members.clamp(min=1).double().sqrt())


class Sums:
    """A round's sum of each message, block by block. In a private run members weigh the same.

    Secret noise is derived from the sum that it hides, so it is always drawn once the sum is known.
    Each client's share is then a separate draw with the same law, which is only measured.
    """

    def __init__(
        self, method: Method, draws: Draws, now: Now, present: Tensor, widths: Mapping[str, int]
    ):
        self._draws, self._now, self._present = draws, now, present
        self._totals = {name: now.x.new_zeros((len(present), k)) for name, k in widths.items()}
        self._noise = now.x.new_zeros(now.x.shape)
        self._scales = {
            name: now.each(multiplier) * limit(release, now)
            for name, release in method.releases.items()
            if (multiplier := release.noise_multiplier) is not None and nonzero(multiplier)
        }
        self._shares, self._matrix = None, method.matrix
        if method.noise_at == "clients" and UPDATE in self._scales and self._matrix is None:
            self._shares = noise_shares(present, self._scales[UPDATE]).to(now.x.dtype)
            if draws.secret is None:
                del self._scales[UPDATE]  # the clients' shares add up to the sum's noise
            else:
                draws = draws.public()
            self._standard = draws.noise(now.round, present.shape[1], 0, now.x.shape[1])

    def client_noise(self, block: Block) -> Tensor | None:
        if self._shares is None:
            return None
        own = self._standard(block) * self._shares[block][..., None]
        self._noise[block.rows] += own.sum(1)
        return own

    def add(self, block: Block, sent: Mapping[str, Bounded], weights: Tensor | None = None) -> None:
        members = (self._present if weights is None else weights)[block]
        for name, (message, *_) in sent.items():
            if message.shape != (*block.shape, width := self._totals[name].shape[1]):
                raise InputError(  # broadcasting would lengthen it after its bound
                    f"your algorithm's message `{name}` has {message.shape[-1]} entries, but "
                    f"{width} on made-up data. Give it one length, whatever the data and the round."
                )
            counted = (
                message if members.is_cpu and (members == 1).all() else message * members[..., None]
            )
            self._totals[name][block.rows] += counted.sum(-2)

    def release(self, before: NoiseState) -> tuple[Tensor, Tensor, Tensors, NoiseState]:
        """Return the mean update, its noise, every noisy mean, and the noise's next state.

        The divisor is the public P. Correlated noise also hides earlier sums, so a secret draw is
        tied to the noise before it as well.
        """
        size, noises = self._now.cohort_size, {UPDATE: self._noise}
        whole = Block(slice(0, len(self._noise)), slice(0, 1))
        scales = (torch.as_tensor(scale, dtype=torch.float64) for scale in self._scales.values())
        history = (held[0][:, :_TELLING] for _, held in sorted(before.items()) if held)
        draws, after = self._draws.tied_to(*self._totals.values(), *scales, *history), {}
        for k, (name, total) in enumerate(self._totals.items()):
            if name in self._scales:
                unit = draws.noise(self._now.round, 1, k, total.shape[1])(whole)[:, 0]
                if self._matrix is not None:
                    buffers = before.get(name, ())
                    unit, after[name] = correlate(self._matrix, self._now.round, unit, buffers)
                noises[name] = unit * self._scales[name]
        noisy = {name: t / size + noises.get(name, 0) / size for name, t in self._totals.items()}
        return self._totals[UPDATE] / size, noises[UPDATE] / size, noisy, after

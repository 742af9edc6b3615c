"""Measurements of what a round did, each taken from its tensors and summed in float64."""

import torch
from torch import Tensor

from fedbound.sim.algorithm.problem import Evaluation
from fedbound.sim.algorithm.simulator import Part, Round, Simulator
from fedbound.sim.compute.blocks import Measured
from fedbound.sim.compute.devices import threads
from fedbound.sim.compute.norms import dot, norm, quick_norm, safe_norm


def measure_clients(run: Simulator, part: Part) -> Measured:
    updates = part.updates
    alpha, masked_norm = updates.clipped.alpha, updates.clipped.norm_before
    # Computed as the clip computes its norm, so that β is exactly 1 if the mask drops nothing.
    update_norm = masked_norm if updates.mask is None else safe_norm(updates.raw)
    measured = {
        "update_norm": update_norm,
        "masked_norm": masked_norm,
        "alpha": alpha,
        "beta": torch.where(update_norm > 0, masked_norm / update_norm, 1),
        "clip_gap": (masked_norm - run.protocol.clip_norm).clamp(min=0),
        "max_grad_norm": updates.trained.max_grad_norm,
        "discarded": updates.discarded,
    }
    if run.protocol.noise_at == "clients":
        sent = updates.clipped.update if part.noise is None else updates.clipped.update + part.noise
        measured["noise_error"] = quick_norm(sent - updates.masked) ** 2 / sent.shape[-1]
    return measured


def measure_round(round_: Round, present: Tensor, clients: Measured) -> Measured:
    size, clipped = present.sum(1), ((clients["alpha"] < 1) & present).sum(1)
    with threads(1):  # a pool, once woken, would spin on the cores that the next round needs
        return {
            "cohort_size": size,
            "clip_fraction": clipped.double() / size.clamp(min=1),
            "discarded_count": (clients["discarded"] & present).sum(1),
            "aggregate_norm": norm(round_.aggregate),
            "noise_norm": norm(round_.noise),
            "step_norm": norm(round_.next_x - round_.x),
            "model_norm": norm(round_.x),
        }


def measure_steps(run: Simulator, part: Part, direction: Tensor) -> Measured:
    """The cohort's local steps along one direction.

    A linear identity between vectors holds along it, and a broken one almost surely does not.
    """
    updates, path = part.updates, part.updates.trained.path
    assert path is not None
    offsets = dot(path.offsets, direction)
    kept_share = torch.ones_like(updates.clipped.alpha)
    if updates.mask is not None:
        masks = updates.mask.split(run.problem.sizes, dim=-1)
        kept_share = torch.stack([mask.double().mean(-1) for mask in masks]).amin(0)
    return {
        "sent_norm": norm(updates.clipped.update),
        "distortion": norm(updates.clipped.update - updates.raw) ** 2,
        "kept_share": kept_share,
        "update_along": dot(updates.raw, direction),
        "gate": path.gates,
        "offset_norm": norm(path.offsets[:, :, :-1]),
        "step_grad_norm": norm(path.gradients),
        "offset_along": offsets[..., :-1],
        "next_offset_along": offsets[..., 1:],
        "gradient_along": dot(path.gradients, direction),
    }


def unmasked_share(run: Simulator, part: Part) -> Tensor:
    """The block's share of Σ αu/P, which is the aggregate as printed, with no mask."""
    scaling = part.updates.clipped.alpha * part.present / run.protocol.cohort_size
    return (scaling[..., None] * part.updates.raw).sum(1)


def measure_objective(
    round_: Round, unmasked: Tensor, before: Evaluation, after: Evaluation
) -> Measured:
    return {
        "loss": before.loss,
        "next_loss": after.loss,
        "grad_norm": norm(before.gradient),
        "grad_change": norm(after.gradient - before.gradient),
        "cohort_alignment": dot(before.gradient, round_.aggregate),
        "unmasked_alignment": dot(before.gradient, unmasked),
        "unmasked_norm": norm(unmasked),
        "loss_scale": torch.maximum(before.loss_scale, after.loss_scale),
        "grad_scale": before.grad_scale,
    }

"""Measurements over all N clients, of which a cohort is only a sample.

Every client trains from the round's x, the cohort on the minibatches that it really used.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.draws import Cohort, Purpose, RandomDraws
from fedbound.sim.algorithm.engines import Path
from fedbound.sim.algorithm.enumeration import EnumeratedDraws
from fedbound.sim.algorithm.problem import Indices
from fedbound.sim.algorithm.simulator import Round, Simulator, Updates
from fedbound.sim.compute.blocks import Block, Gathered, Measured, blocks
from fedbound.sim.compute.norms import dot, norm
from fedbound.sim.measure.quantities import Detail


class Population:
    """One round's measurements, gathered from block after block of clients."""

    def __init__(self, run: Simulator, x: Tensor, gradient: Tensor, detail: Detail):
        self._run, self._x, self._gradient = run, x, gradient
        self._with_path, self._with_causes = Detail.PATH in detail, Detail.CAUSES in detail
        self._gathered = Gathered()

    def add(self, block: Block, clients: Indices, updates: Updates) -> None:
        path = updates.trained.path
        assert path is not None
        each = _client_values(updates, path, self._gradient[block.rows])
        sums = {
            "update": updates.clipped.update.sum(1, dtype=torch.float64),
            "step_drift": (norm(path.offsets[:, :, 1:]) ** 2).sum(1),
        }
        if self._with_causes:
            sums |= {
                "masked": updates.masked.sum(1, dtype=torch.float64),
                "raw": updates.raw.sum(1, dtype=torch.float64),
                "gradients": path.gradients.sum(2).sum(1, dtype=torch.float64),
            }
        if self._with_path:
            with self._run.draws.for_problem(0, Purpose.DIRECTION, block, clients):
                own, more = _along_path(self._run, self._x[block.rows], clients, path)
            each["own_alignment"] = own
            sums |= more
        self._gathered.add(block, each, sums)

    def train_everyone(self, t: int, cohort: Cohort) -> None:
        """For a round whose own blocks do not hold all N clients."""
        for block, clients, updates in _everyone(self._run, t, self._x, cohort):
            self.add(block, clients, updates)

    def measured(self, t: int, round_: Round) -> Measured:
        run, gradient = self._run, self._gradient
        mean = {name: total / run.problem.clients for name, total in self._gathered.sums().items()}
        measured = _summary(self._gathered.each(), mean, gradient, run.protocol.local_steps)
        update, alpha_mean = mean["update"], measured["alpha_mean"]
        moments, bias = _bias_and_variance(run, t, round_, gradient, update, alpha_mean)
        if self._with_causes:
            measured |= _bias_by_cause(run, t, mean, gradient, bias) | _noiseless(run, round_)
        return measured | moments


def _summary(each: Measured, mean: Measured, gradient: Tensor, steps: int) -> Measured:
    alpha_mean = each["alpha"].mean(1)
    deviation = each["alpha"] - alpha_mean[:, None]
    measured = {
        "alpha_mean": alpha_mean,
        "alpha_spread": deviation.abs().mean(1),
        "drift": mean["step_drift"][:, -1],
        "step_drift": mean["step_drift"],
        "mean_update_norm": norm(mean["update"]),
        "mean_sent_norm": (each["alpha"] * each["masked_norm"]).mean(1),
        "uneven_alignment": (deviation * each["alignment"]).mean(1),
        "even_alignment": alpha_mean * each["alignment"].mean(1),
        "spread_alignment": (deviation.abs() * each["alignment"]).mean(1),
        "spread_gradient_alignment": (deviation.abs() * each["gradient_alignment"]).mean(1),
        "population_max_grad_norm": each["max_grad_norm"].amax(1),
    }
    if "path" in mean:
        h_per_step = mean["path"] / steps
        measured |= {
            "spread_own_alignment": (deviation.abs() * each["own_alignment"]).mean(1),
            "path_norm": norm(mean["path"]),
            "path_error": norm(gradient - h_per_step),
            "path_reflection": norm(gradient + h_per_step),
            "noise_alignment": dot(gradient, mean["gradient_noise"]),
            **{name: mean[name] for name in ("path_gap_sq", "path_drift_sq", "path_decay_sq")},
        }
    return measured


def _everyone(
    run: Simulator, t: int, x: Tensor, cohort: Cohort | None
) -> Iterator[tuple[Block, Indices, Updates]]:
    """All N clients, the cohort on its own minibatches; without one, all on independent ones."""
    assert isinstance(run.draws, RandomDraws)
    purpose = Purpose.SECOND_PASS if cohort is None else Purpose.POPULATION
    draw = run.draws.samples(t, purpose)
    for block in blocks(len(x), run.problem.clients, run.clients_at_once):
        first, stop = block.columns.start, block.columns.stop
        clients = np.tile(np.arange(first, stop), (block.shape[0], 1))
        samples = draw(block.rows.start, clients)
        if cohort is not None and cohort.samples is not None and samples is not None:
            members = cohort.clients[block.rows]
            rows, slots = np.nonzero((members >= first) & (members < stop))
            samples[rows, members[rows, slots] - first] = cohort.samples[block.rows][rows, slots]
        with run.draws.for_problem(t, purpose, block, clients):
            updates = run.updates(x[block.rows], clients, samples, cohort is not None)
        yield block, clients, updates


def _client_values(updates: Updates, path: Path, gradient: Tensor) -> Measured:
    return {
        "alpha": updates.clipped.alpha,
        "masked_norm": updates.clipped.norm_before,
        "alignment": dot(gradient[:, None], updates.masked),
        "gradient_alignment": dot(gradient[:, None], path.gradients.mean(2)),
        "max_grad_norm": updates.trained.max_grad_norm,
    }


def _bias_and_variance(
    run: Simulator, t: int, round_: Round, gradient: Tensor, update: Tensor, alpha_mean: Tensor
) -> tuple[Measured, Tensor]:
    """Both depend on m = E[mean Δ given x_t], and squaring one draw of it would inflate them.

    Where m cannot be had exactly, a second, independent draw makes the estimates unbiased.
    The bias b of that draw is returned too.
    """
    tau = run.protocol.local_lr * run.protocol.local_steps
    other, minibatch_variance = update, torch.zeros_like(alpha_mean)
    if isinstance(run.draws, EnumeratedDraws):
        update = other = run.draws.expectation(t, update)
        alpha_mean = run.draws.expectation(t, alpha_mean)
    elif run.problem.stochastic:
        other, alpha_mean = torch.zeros_like(update), torch.zeros_like(alpha_mean)
        for block, _, updates in _everyone(run, t, round_.x, None):
            sent, alpha = updates.clipped.update, updates.clipped.alpha
            other[block.rows] += sent.sum(1, dtype=torch.float64) / run.problem.clients
            alpha_mean[block.rows] += alpha.sum(1) / run.problem.clients
        minibatch_variance = norm(update - other) ** 2 / 2
    bias = other / tau + gradient
    return {
        "alpha_mean_expected": alpha_mean,
        "bias_sq": dot(update / tau + gradient, bias),
        "variance": norm(round_.aggregate - update) ** 2 + minibatch_variance,
    }, bias


def _bias_by_cause(
    run: Simulator, t: int, mean: Measured, gradient: Tensor, bias: Tensor
) -> Measured:
    """τb telescopes from what is sent down to −τ∇f, and each stage's share of ‖b‖² is ⟨b, stage⟩.

    `bias` is independent of `mean`, or exact. A stage that opposes the others has a share below 0.
    """
    eta = run.protocol.local_lr
    tau = eta * run.protocol.local_steps
    stages = mean["update"], mean["masked"], mean["raw"], -eta * mean["gradients"], -tau * gradient
    shares = [dot(after - before, bias) / tau for after, before in pairwise(stages)]
    if isinstance(run.draws, EnumeratedDraws):
        shares = [run.draws.expectation(t, share) for share in shares]
    return dict(zip(("clip_bias", "mask_bias", "blur_bias", "drift_bias"), shares, strict=True))


def _noiseless(run: Simulator, round_: Round) -> Measured:
    """These split the round's change in f into what the update and the noise each cost."""
    there = run.problem.evaluate(round_.x + run.protocol.server_lr * round_.aggregate)
    return {"noiseless_loss": there.loss, "noiseless_slope": dot(there.gradient, round_.noise)}


def _along_path(run: Simulator, x: Tensor, clients: Indices, path: Path) -> tuple[Tensor, Measured]:
    """Each client's ⟨∇f_i, g_i⟩, and the chunk's sums of terms in the exact gradients."""
    local = run.problem.local(x, clients, None)
    exact = torch.stack(
        [local.gradient(u, 0) for u in path.offsets[:, :, :-1].unbind(2)], 2
    ).double()
    at_start = exact[:, :, :1]
    decays = 1 - run.protocol.blur * run.protocol.local_lr * path.gates.double()
    later_decays = torch.cat([decays[..., 1:], torch.ones_like(decays[..., :1])], dim=-1)
    gamma = later_decays.flip(-1).cumprod(-1).flip(-1)[..., None]
    return dot(at_start[:, :, 0], path.gradients.mean(2)), {
        "path": (gamma * exact).sum((1, 2)),
        "gradient_noise": (gamma * (path.gradients - exact)).sum((1, 2)),
        "path_gap_sq": (at_start - gamma * exact).square().sum((1, 2, 3)),
        "path_drift_sq": (at_start - exact).square().sum((1, 2, 3)),
        "path_decay_sq": ((1 - gamma) * exact).square().sum((1, 2, 3)),
    }

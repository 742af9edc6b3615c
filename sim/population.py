"""Measurements over all N clients, of which a cohort is only a sample.

Every client trains from the round's x, the cohort on the minibatches that it really used.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fedbound.sim.draws import RandomDraws
from fedbound.sim.engines import Path
from fedbound.sim.enumeration import EnumeratedDraws
from fedbound.sim.measure import Measured, dot
from fedbound.sim.mechanism import norm
from fedbound.sim.protocol import Federated, Round, Updates

_CHUNK = 2**23  # numbers in the local paths of one chunk of clients


def measure_population(
    run: Federated, t: int, round_: Round, gradient: Tensor, with_path: bool
) -> Measured:
    own: list[Measured] = []  # [R, C] values of each client
    sums: list[Measured] = []  # sums over a chunk's clients
    for clients, updates in _everyone(run, t, round_):
        path = updates.trained.path
        assert path is not None
        own.append(_client_values(updates, path, gradient))
        sums.append(
            {
                "update": updates.clipped.update.sum(1, dtype=torch.float64),
                "step_drift": (norm(path.offsets[:, :, 1:]) ** 2).sum(1),
            }
        )
        if with_path:
            own[-1]["own_alignment"], path_sums = _along_path(run, round_.x, clients, path)
            sums[-1] |= path_sums
    each = {name: torch.cat([part[name] for part in own], dim=1) for name in own[0]}
    mean = {name: torch.stack([part[name] for part in sums]).sum(0) for name in sums[0]}
    mean = {name: total / run.problem.clients for name, total in mean.items()}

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
        **_bias_and_variance(run, t, round_, gradient, mean["update"], alpha_mean),
    }
    if with_path:
        h_per_step = mean["path"] / run.protocol.local_steps
        measured |= {
            "spread_own_alignment": (deviation.abs() * each["own_alignment"]).mean(1),
            "path_norm": norm(mean["path"]),
            "path_error": norm(gradient - h_per_step),
            "path_reflection": norm(gradient + h_per_step),
            "noise_alignment": dot(gradient, mean["gradient_noise"]),
            **{name: mean[name] for name in ("path_gap_sq", "path_drift_sq", "path_decay_sq")},
        }
    return measured


def _everyone(run: Federated, t: int, round_: Round) -> Iterable[tuple[Tensor, Updates]]:
    cohort = round_.cohort
    if cohort.clients.shape[1] == run.problem.clients:  # the round has trained them all
        return [(cohort.clients, round_.updates)]
    assert isinstance(run.draws, RandomDraws)
    return _chunks(run, round_.x, run.draws.population_samples(t, cohort), keep_path=True)


def _chunks(
    run: Federated, x: Tensor, samples: Tensor | None, keep_path: bool
) -> Iterator[tuple[Tensor, Updates]]:
    per_client = len(x) * run.protocol.local_steps * run.problem.gradient_cost
    width = max(1, _CHUNK // per_client)
    everyone = torch.arange(run.problem.clients, device=x.device).expand(len(x), -1)
    for first in range(0, run.problem.clients, width):
        chunk = slice(first, first + width)
        own_samples = None if samples is None else samples[:, chunk]
        yield everyone[:, chunk], run.updates(x, everyone[:, chunk], own_samples, keep_path)


def _client_values(updates: Updates, path: Path, gradient: Tensor) -> Measured:
    return {
        "alpha": updates.clipped.alpha,
        "masked_norm": updates.clipped.norm_before,
        "alignment": dot(gradient[:, None], updates.masked),
        "gradient_alignment": dot(gradient[:, None], path.gradients.mean(2)),
        "max_grad_norm": updates.trained.max_grad_norm,
    }


def _bias_and_variance(
    run: Federated, t: int, round_: Round, gradient: Tensor, update: Tensor, alpha_mean: Tensor
) -> Measured:
    """Both depend on m = E[mean Δ given x_t], and squaring one draw of it would inflate them.

    Where m cannot be had exactly, a second, independent draw makes the estimates unbiased.
    """
    tau = run.protocol.local_lr * run.protocol.local_steps
    other, minibatch_variance = update, torch.zeros_like(alpha_mean)
    if isinstance(run.draws, EnumeratedDraws):
        update = other = run.draws.expectation(t, update)
        alpha_mean = run.draws.expectation(t, alpha_mean)
    elif isinstance(run.draws, RandomDraws) and run.problem.sample_width:
        other, alpha_mean = torch.zeros_like(update), torch.zeros_like(alpha_mean)
        for _, updates in _chunks(run, round_.x, run.draws.second_pass_samples(t), False):
            other += updates.clipped.update.sum(1, dtype=torch.float64) / run.problem.clients
            alpha_mean += updates.clipped.alpha.sum(1) / run.problem.clients
        minibatch_variance = norm(update - other) ** 2 / 2
    return {
        "alpha_mean_expected": alpha_mean,
        "bias_sq": dot(update / tau + gradient, other / tau + gradient),
        "variance": norm(round_.aggregate - update) ** 2 + minibatch_variance,
    }


def _along_path(run: Federated, x: Tensor, clients: Tensor, path: Path) -> tuple[Tensor, Measured]:
    """Each client's ⟨∇f_i, g_i⟩, and the chunk's sums of terms in the exact gradients."""
    points = (x[:, None, None] + path.offsets[:, :, :-1]).unbind(2)
    exact = torch.stack([run.problem.gradients(p, clients, None) for p in points], 2).double()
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

"""Local training, the only part of the protocol in which engines differ.

From u = 0, Q times: u ← u − η_l (g + λ·gate·u), with g a gradient of f_i at x + u. It is
computed as (1 − λη_l·gate) u − η_l g, which at λη_l = 1 leaves no rounding residue to be ranked.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedbound.sim.algorithm.problem import Indices, Problem, Uniforms
from fedbound.sim.compute.norms import quick_norm
from fedbound.sim.config.run import Protocol


class Path(NamedTuple):
    """Every local step of every client."""

    offsets: Tensor  # [R, C, Q + 1, d]: u before the first step, and after each
    gradients: Tensor  # [R, C, Q, d]
    gates: Tensor  # [R, C, Q]


class Trained(NamedTuple):
    update: Tensor  # [R, C, d]
    max_grad_norm: Tensor  # [R, C], over the Q steps
    last_gradient: Tensor | None  # one more gradient at x + u, for the utility score
    path: Path | None


# (problem, protocol, x [R, d], clients [R, C], samples, whether to keep the path)
Engine = Callable[[Problem, Protocol, Tensor, Indices, Uniforms | None, bool], Trained]


def train_batched(
    problem: Problem,
    protocol: Protocol,
    x: Tensor,
    clients: Indices,
    samples: Uniforms | None,
    keep_path: bool,
) -> Trained:
    """All the clients at once, with the problem's hand-written or vectorised gradients."""
    local = problem.local(x, clients, samples)
    u = x.new_zeros((*clients.shape, local.width))
    gate = x.new_full(clients.shape, protocol.blur_gate == "always", dtype=torch.bool)
    offsets, gradients, gates, grad_norms = [], [], [], []
    for q in range(protocol.local_steps):
        g = local.gradient(u, q)
        if q and protocol.blur and protocol.blur_gate == "outside":
            gate = local.beyond(u, protocol.clip_norm)
        if keep_path:
            offsets.append(local.expand(u).clone())
            gradients.append(local.expand(g))
            gates.append(gate)
        if q and protocol.blur:
            u *= (1 - protocol.blur * protocol.local_lr * gate.double()).to(u.dtype)[..., None]
        u.sub_(g, alpha=protocol.local_lr)
        grad_norms.append(local.norm(g))
    update, path, last = local.expand(u), None, None
    if keep_path:
        path = Path(*(torch.stack(v, 2) for v in ([*offsets, update], gradients, gates)))
    if protocol.scores_by_gradient:
        last = local.expand(local.gradient(u, protocol.local_steps))
    return Trained(update, torch.stack(grad_norms).amax(0), last, path)


def train_loop(
    problem: Problem,
    protocol: Protocol,
    x: Tensor,
    clients: Indices,
    samples: Uniforms | None,
    keep_path: bool,
) -> Trained:
    """The reference: one client at a time, with gradients by autograd."""
    results = [
        _train_client(
            problem, protocol, x[r], client, None if samples is None else samples[r, c], keep_path
        )
        for r, cohort in enumerate(clients.tolist())
        for c, client in enumerate(cohort)
    ]

    def stacked(values: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(values)).unflatten(0, clients.shape)

    updates, norms, lasts, paths = zip(*results, strict=True)
    return Trained(
        update=stacked(updates),
        max_grad_norm=stacked(norms),
        last_gradient=stacked(lasts) if protocol.scores_by_gradient else None,
        path=Path(*map(stacked, zip(*paths, strict=True))) if keep_path else None,
    )


def _train_client(
    problem: Problem,
    protocol: Protocol,
    x: Tensor,
    client: int,
    samples: Uniforms | None,
    keep_path: bool,
) -> Trained:
    def gradient(u: Tensor, q: int) -> Tensor:
        return problem.client_gradient(x + u, client, None if samples is None else samples[q])

    u = torch.zeros_like(x)
    gate = x.new_full((), protocol.blur_gate == "always", dtype=torch.bool)
    offsets, gradients, gates, grad_norms = [u.clone()] if keep_path else [], [], [], []
    for q in range(protocol.local_steps):
        g = gradient(u, q)
        if protocol.blur:
            if protocol.blur_gate == "outside":
                gate = quick_norm(u) > protocol.clip_norm
            u = torch.where(gate, (1 - protocol.blur * protocol.local_lr) * u, u)
        u.sub_(g, alpha=protocol.local_lr)
        grad_norms.append(quick_norm(g))
        if keep_path:
            offsets.append(u.clone())
            gradients.append(g)
            gates.append(gate)
    return Trained(
        update=u,
        max_grad_norm=torch.stack(grad_norms).amax(),
        last_gradient=gradient(u, protocol.local_steps) if protocol.scores_by_gradient else None,
        path=Path(*map(torch.stack, (offsets, gradients, gates))) if keep_path else None,
    )

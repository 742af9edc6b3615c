"""Local training, the only part of the protocol in which engines differ.

From u = 0, Q times: u ← u − η_l (g + λ·gate·u), with g a gradient of f_i at x + u. It is
computed as (1 − λη_l·gate) u − η_l g, which at λη_l = 1 leaves no rounding residue to be ranked.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fedbound.sim.config import Protocol
from fedbound.sim.mechanism import norm
from fedbound.sim.problem import Problem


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
Engine = Callable[[Problem, Protocol, Tensor, Tensor, Tensor | None, bool], Trained]


def train_batched(
    problem: Problem,
    protocol: Protocol,
    x: Tensor,
    clients: Tensor,
    samples: Tensor | None,
    keep_path: bool,
) -> Trained:
    """All clients of all replicates at once, with the problem's hand-written gradients."""

    def gradient(u: Tensor, q: int) -> Tensor:
        sample = None if samples is None else samples[:, :, q]
        return problem.gradients(x[:, None] + u, clients, sample)

    u = x.new_zeros((*clients.shape, x.shape[-1]))
    gate = torch.full_like(clients, protocol.blur_gate == "always", dtype=torch.bool)
    offsets, gradients, gates, grad_norms = [u], [], [], []
    for q in range(protocol.local_steps):
        g = gradient(u, q)
        if protocol.blur:
            if protocol.blur_gate == "outside":
                gate = norm(u) > protocol.clip_norm
            u = torch.where(gate[..., None], (1 - protocol.blur * protocol.local_lr) * u, u)
        u = u - protocol.local_lr * g
        grad_norms.append(norm(g))
        if keep_path:
            offsets.append(u)
            gradients.append(g)
            gates.append(gate)
    return Trained(
        update=u,
        max_grad_norm=torch.stack(grad_norms).amax(0),
        last_gradient=gradient(u, protocol.local_steps) if protocol.scores_by_gradient else None,
        path=Path(*(torch.stack(v, 2) for v in (offsets, gradients, gates))) if keep_path else None,
    )


def train_loop(
    problem: Problem,
    protocol: Protocol,
    x: Tensor,
    clients: Tensor,
    samples: Tensor | None,
    keep_path: bool,
) -> Trained:
    """The reference: one client at a time, with gradients by autograd."""
    results = [
        _train_client(problem, protocol, x[r], client, None if samples is None else samples[r, c])
        for r, cohort in enumerate(clients.tolist())
        for c, client in enumerate(cohort)
    ]
    offsets, gradients, gates = (
        torch.stack(values).unflatten(0, clients.shape) for values in zip(*results, strict=True)
    )
    path = Path(offsets, gradients[:, :, : protocol.local_steps], gates)
    return Trained(
        update=offsets[:, :, -1],
        max_grad_norm=norm(path.gradients).amax(-1),
        last_gradient=gradients[:, :, -1] if protocol.scores_by_gradient else None,
        path=path if keep_path else None,
    )


def _train_client(
    problem: Problem, protocol: Protocol, x: Tensor, client: int, samples: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    def gradient(u: Tensor, q: int) -> Tensor:
        with torch.enable_grad():
            point = (x + u).requires_grad_()
            loss = problem.client_loss(point, client, None if samples is None else samples[q])
            return torch.autograd.grad(loss, point)[0]

    u = torch.zeros_like(x)
    offsets, gradients, gates = [u], [], []
    for q in range(protocol.local_steps):
        g = gradient(u, q)
        outside = protocol.blur > 0 and bool(norm(u) > protocol.clip_norm)
        gate = protocol.blur_gate == "always" or outside
        u = (1 - protocol.blur * protocol.local_lr * gate) * u - protocol.local_lr * g
        offsets.append(u)
        gradients.append(g)
        gates.append(gate)
    if protocol.scores_by_gradient:
        gradients.append(gradient(u, protocol.local_steps))
    return torch.stack(offsets), torch.stack(gradients), torch.tensor(gates, device=x.device)


ENGINES: dict[str, Engine] = {"auto": train_batched, "batched": train_batched, "loop": train_loop}

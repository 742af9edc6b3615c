"""Local training. From u = 0, Q times: u ← u − η_l g, with g as the client rules direct it.

Engines differ only in how they get the gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import Indices, Local, Problem, Uniforms
from fedbound.sim.algorithm.rules import Now, Own, Value
from fedbound.sim.compute.norms import clipped, dot


@dataclass(frozen=True)
class Path:
    """Every local step of every client.

    It stays in the coordinates that the clients trained in, which can be far fewer than the
    parameters. Lengths and inner products are taken there, and whole vectors only on request.
    """

    local: Local
    points: Sequence[Tensor]  # u [R, C, width] before the first step, and after each
    slopes: Sequence[Tensor]  # each step's gradient
    gates: Tensor  # [R, C, Q]

    @cached_property
    def offsets(self) -> Tensor:
        """The points as parameters, [R, C, Q + 1, d]."""
        return torch.stack([*map(self.local.expand, self.points)], 2)

    @cached_property
    def gradients(self) -> Tensor:
        """The slopes as parameters, [R, C, Q, d]."""
        return torch.stack([*map(self.local.expand, self.slopes)], 2)

    @cached_property
    def gradient_sum(self) -> Tensor:
        """The sum of each client's gradients, [R, C, d]."""
        return self.local.expand(sum(self.slopes[1:], self.slopes[0]))

    def lengths(self, vectors: Sequence[Tensor]) -> Tensor:
        """Return the norms of some points or slopes, [R, C, their number]."""
        return torch.stack([*map(self.local.length, vectors)], 2)

    def along(self, vectors: Sequence[Tensor], direction: Tensor) -> Tensor:
        """Return the inner products of some points or slopes with one vector [d] of parameters."""
        own = self.local.projected(direction)
        return torch.stack([dot(vector, own) for vector in vectors], 2)


class Trained(NamedTuple):
    update: Tensor  # [R, C, d]
    max_grad_norm: Tensor  # [R, C], over the Q steps
    last_gradient: Tensor | None  # one more gradient, at x + u
    path: Path | None


# (problem, method, clients [R, C], samples, their states, the round, whether to keep the path)
Engine = Callable[[Problem, Method, Indices, Uniforms | None, Own, Now, bool], Trained]


def descend(
    local: Local, method: Method, shape: tuple[int, ...], own: Own, now: Now, keep_path: bool
) -> Trained:
    u, blur = now.x.new_zeros((*shape, local.width)), method.blur
    gate = u.new_full(shape, blur.always, dtype=torch.bool)
    points, slopes, gates, notes = [], [], [], []
    for q in range(method.local_steps):
        g = direction = local.gradient(u, q)
        rate = method.scheduled("local_lr", now, q)
        for rule in method.steering:
            here = now._replace(step=q, local_lr=rate, gradient_at=partial(local.again, q=q))
            direction = rule.direction(direction, u, own, here)
        if keep_path:
            points.append(u.clone())
            slopes.append(g)
        if q:
            gate = blur.pull(u, local, gate, rate, now)
        if isinstance(rate, Tensor):
            u.addcmul_(direction, rate, value=-1)
        else:
            u.sub_(direction, alpha=rate)
        gates.append(gate)
        notes.append(local.note(g))
    update, path, last = local.expand(u), None, None
    if keep_path:
        path = Path(local, [*points, u], slopes, torch.stack(gates, 2))
    if method.last_gradient:
        last = local.expand(local.gradient(u, method.local_steps))
    return Trained(update, local.steepest(notes), last, path)


def train_batched(
    problem: Problem,
    method: Method,
    clients: Indices,
    samples: Uniforms | None,
    own: Own,
    now: Now,
    keep_path: bool,
) -> Trained:
    """All the clients at once, with the problem's hand-written or vectorised gradients."""
    if method.steering or method.example_clip_norm is not None:
        local = gradients_near(problem, method, now, clients, samples)
    else:
        local = problem.local(now.x[:, 0], clients, samples)
    return descend(local, method, clients.shape, own, now, keep_path)


def gradients_near(
    problem: Problem, method: Method, now: Now, clients: Indices, samples: Uniforms | None
) -> Local:
    """Return the clients' gradients as their rules see them, in the parameters' coordinates."""
    if method.example_clip_norm is None:
        return problem.in_parameters(now.x[:, 0], clients, samples)
    return problem.clipped_rows(now.x[:, 0], clients, samples, now.each(method.example_clip_norm))


def train_loop(
    problem: Problem,
    method: Method,
    clients: Indices,
    samples: Uniforms | None,
    own: Own,
    now: Now,
    keep_path: bool,
) -> Trained:
    """The reference: one client at a time, with gradients by autograd."""
    results, states = [], []
    for (r, c), client in np.ndenumerate(clients):
        row, first = slice(r, r + 1), now.rows.start + r
        seen = now.map(itemgetter(row))._replace(rows=slice(first, first + 1))
        seen = seen._replace(chance=now.chance.of(row, clients[row, c : c + 1]))
        states.append(Own(**{name: v[row, c : c + 1] for name, v in vars(own).items()}))
        own_samples = None if samples is None else samples[r, c]
        local = _Autograd(problem, now.x[r, 0], int(client), own_samples, method.example_clip_norm)
        results.append(descend(local, method, (1, 1), states[-1], seen, keep_path))

    def joined(values: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(values), 1)[0].unflatten(0, clients.shape)

    vars(own).update({name: joined([vars(s)[name] for s in states]) for name in vars(states[0])})
    updates, norms, lasts, paths = zip(*results, strict=True)
    path = None
    if keep_path:
        points = [*map(joined, zip(*(own.points for own in paths), strict=True))]
        slopes = [*map(joined, zip(*(own.slopes for own in paths), strict=True))]
        path = Path(local, points, slopes, joined([own.gates for own in paths]))
    return Trained(
        update=joined(updates),
        max_grad_norm=joined(norms),
        last_gradient=joined(lasts) if method.last_gradient else None,
        path=path,
    )


class _Autograd(Local):
    def __init__(
        self,
        problem: Problem,
        x: Tensor,
        client: int,
        samples: Uniforms | None,
        limit: Value | None,
    ):
        self._problem, self._x, self._client, self._samples = problem, x, client, samples
        self.width, self._limit = len(x), limit

    def gradient(self, u: Tensor, q: int) -> Tensor:
        where = self._x + u[0, 0], self._client, None if self._samples is None else self._samples[q]
        if self._limit is None:
            return self._problem.client_gradient(*where)[None, None]
        total, count = torch.zeros_like(u), 0
        for count, row in enumerate(self._problem.row_gradients(*where), 1):  # noqa: B007
            total += clipped(row, self._limit)
        return total / count

"""One round of DP-FedAvg with BLUR and LUS: sample, train, sparsify, clip, add noise, step."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedbound.sim.algorithm import mechanism
from fedbound.sim.algorithm.draws import Cohort, Draws, Purpose
from fedbound.sim.algorithm.engines import Engine, Trained, train_batched
from fedbound.sim.algorithm.problem import Indices, Problem, Uniforms
from fedbound.sim.compute.blocks import Block, blocks
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.selection import top_mask
from fedbound.sim.compute.threads import side_by_side
from fedbound.sim.config.run import Protocol

_SMALL_ROUND = 2**19  # numbers, up to which one thread is faster than several


class Updates(NamedTuple):
    """Some clients' updates at each stage before the noise."""

    trained: Trained
    discarded: Tensor  # [R, C]
    raw: Tensor  # u [R, C, d]; zero if discarded
    mask: Tensor | None  # M
    masked: Tensor  # M∘u
    clipped: mechanism.Clipped  # Δ = αM∘u


class Part(NamedTuple):
    """A block of a round's slots, as it passes by to be measured."""

    block: Block
    clients: Indices  # [R, C]
    present: Tensor  # [R, C]
    updates: Updates
    noise: Tensor | None  # [R, C, d]: what each client adds to Δ, if clients add any


class Round(NamedTuple):
    x: Tensor  # [R, d]
    aggregate: Tensor  # [R, d]: the cohort's sum over P, without noise
    noise: Tensor  # [R, d]: the noise in the sum over P
    next_x: Tensor


@dataclass(frozen=True)
class Simulator:
    """The protocol, bound to a problem and a source of randomness, and how to compute it."""

    problem: Problem
    protocol: Protocol
    draws: Draws
    engine: Engine
    clients_at_once: int

    def start(self) -> Tensor:
        return self.problem.start.expand(self.draws.replicates, -1)

    def updates(
        self, x: Tensor, clients: Indices, samples: Uniforms | None, keep_path: bool = False
    ) -> Updates:
        """What `clients` would contribute from x."""
        trained = self.engine(self.problem, self.protocol, x, clients, samples, keep_path)
        raw, discarded = mechanism.discard_non_finite(trained.update)
        mask, masked = None, raw
        if self.protocol.sparsity:
            score = raw if trained.last_gradient is None else trained.last_gradient * raw
            mask = top_mask(score.abs(), self.problem.sizes, self.protocol.sparsity)
            masked = mechanism.sparsify(raw, mask)
        clipped = mechanism.clip(masked, self.protocol.clip_norm)
        return Updates(trained, discarded, raw, mask, masked, clipped)

    def round(
        self,
        t: int,
        x: Tensor,
        cohort: Cohort,
        watch: Callable[[Part], None] = lambda _: None,
        keep_path: bool = False,
    ) -> Round:
        def train(block: Block) -> Updates:
            samples = None if cohort.samples is None else cohort.samples[block]
            with self.draws.for_problem(t, Purpose.BATCHES, block, cohort.clients[block]):
                return self.updates(x[block.rows], cohort.clients[block], samples, keep_path)

        protocol, slots = self.protocol, cohort.clients.shape[1]
        present = upload(cohort.present, x.device)
        scale = protocol.sigma * protocol.clip_norm
        parts = list(blocks(len(x), slots, self.clients_at_once))
        with self._each(train, parts) as trained:
            total, noise = x.new_zeros(x.shape), x.new_zeros(x.shape)
            if by_clients := scale and protocol.noise_at == "clients":
                standard = self.draws.noise(t, slots)
                shares = mechanism.noise_shares(present, scale)
            elif scale:
                once = self.draws.noise(t, 1)(Block(slice(0, len(x)), slice(0, 1)))
                noise = mechanism.server_noise(once[:, 0], scale)
            for block in parts:
                members, own = present[block], None
                if by_clients:  # first, while other threads may still be training
                    own = mechanism.client_noise(standard(block), shares[block])
                    noise[block.rows] += own.sum(1)
                updates = next(trained)
                total[block.rows] += mechanism.cohort_sum(updates.clipped.update, members)
                watch(Part(block, cohort.clients[block], members, updates, own))
            aggregate = mechanism.average(total, protocol.cohort_size)
            noise = mechanism.average(noise, protocol.cohort_size)
            return Round(x, aggregate, noise, x + protocol.server_lr * (aggregate + noise))

    def _each(
        self, train: Callable[[Block], Updates], parts: list[Block]
    ) -> AbstractContextManager[Iterator[Updates]]:
        """The blocks' updates in order, from several threads if the problem allows it."""
        problem = self.problem
        if not (problem.by_hand and problem.start.is_cpu and self.engine is train_batched):
            return nullcontext(map(train, parts))
        numbers = len(parts) * math.prod(parts[0].shape) * problem.gradient_cost
        return side_by_side(train, parts, torch.get_num_threads() if numbers > _SMALL_ROUND else 1)

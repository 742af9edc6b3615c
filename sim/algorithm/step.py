"""One round: sample, train, send, bound, sum, add noise, and step. There is no other."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.chance import Chance
from fedbound.sim.algorithm.clients import Updates, contribute, made_up
from fedbound.sim.algorithm.draws import Cohort, Draws, Purpose
from fedbound.sim.algorithm.engines import Engine, Trained, gradients_near, train_batched
from fedbound.sim.algorithm.mechanism import Sums
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import Indices, Problem, Uniforms
from fedbound.sim.algorithm.rules import UPDATE, Now, Own, Tensors
from fedbound.sim.algorithm.state import State, first_state, put_first_states
from fedbound.sim.compute.blocks import Block, blocks
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.norms import clipped, discard_non_finite
from fedbound.sim.compute.threads import side_by_side

Job = TypeVar("Job")
Done = TypeVar("Done")
_SMALL_ROUND = 2**19  # numbers, up to which one thread is faster than several
_CLIP_NORMS = 1e-30, 1e30


class Part(NamedTuple):
    """A block of a round's slots, as it passes by to be measured."""

    block: Block
    clients: Indices  # [R, C]
    present: Tensor  # [R, C]
    updates: Updates
    noise: Tensor | None  # [R, C, d]: what each client adds to Δ, if clients add any


class Round(NamedTuple):
    now: Now
    cohort: Cohort
    aggregate: Tensor  # [R, d]: the cohort's sum of updates over P, without noise
    noise: Tensor  # [R, d]: the noise in that
    after: State


class Watcher:
    """It sees each round's blocks, and changes nothing."""

    keep_path = False

    def begin(self, state: State, now: Now, cohort: Cohort) -> None:
        pass

    def see(self, part: Part) -> None:
        pass


def step(run: "Simulator", state: State, watcher: Watcher) -> Round:
    cohort = run.draws.tied_to(state.x).cohort(state.rounds_done)
    method, now = run.method, run.now(state)
    watcher.begin(state, now, cohort)
    present, changes = upload(cohort.present, now.x.device), []
    counts = cohort.weights(run.problem, method)
    weights = None if counts is None else upload(counts, now.x.device).to(now.x.dtype)
    parts = run.blocks(len(present), present.shape[1])
    with run.training(state, now, cohort, parts, watcher.keep_path) as trained:
        sums = Sums(method, run.draws, now, present, run.widths)
        for block in parts:
            noise = sums.client_noise(block)  # first, while other threads may still be training
            updates = next(trained)
            sums.add(block, updates.sent, weights)
            changes += updates.changes(present[block])
            watcher.see(Part(block, cohort.clients[block], present[block], updates, noise))
        aggregate, noise, released, buffers = sums.release(state.noise)
        x, server = _serve(method, now._replace(released=released))
    after = State(now.round + 1, x, server, state.clients.after(changes), buffers)
    return Round(now, cohort, aggregate, noise, after)


def _serve(method: Method, now: Now) -> tuple[Tensor, Tensors]:
    """Post-processing: nothing of a client reaches it but through `now.released`."""
    a, own = now.released[UPDATE], Own(**vars(now.server))
    for rule in method.server_rules:
        a = rule.direction(a, own, now)
    x = method.last_word.apply(now.x, a, own, now)
    if method.projection is not None:
        radius = now.each(method.projection)
        on_ball = method.projection_shape == "ball"
        x = clipped(x, radius) if on_ball else x.clamp(min=-radius).clamp(max=radius)
    return x, vars(own)


@dataclass(frozen=True)
class Simulator:
    """A method, bound to a problem and a source of randomness, and how to compute it."""

    problem: Problem
    method: Method
    draws: Draws
    engine: Engine
    clients_at_once: int

    @property
    def stochastic(self) -> bool:
        """Whether a client's update is random, given the round's start."""
        return self.problem.stochastic or self.method.draws

    def start(self) -> State:
        """Return the state before round 1: from `init`, then a warm start, then the problem."""
        x = self.problem.starts(self.draws.replicates)
        state = first_state(self.method, x, self.problem.clients)
        if warm := self.method.warm_start:
            gradients = self.problem.by_replicate(self._first_gradients(), len(x))
            shares = x.new_tensor([1] if self.problem.shares is None else self.problem.shares)
            warm.fill(state.clients.table, state.server, gradients, shares, self.now(state))
        put_first_states(state, self.problem)
        return state

    @torch.no_grad()
    def _first_gradients(self) -> Tensor:
        """Every client's exact gradient at each instance's start: [instances, N, d]."""
        problem, found = self.problem, []
        x = problem.starts(problem.instances)
        for block in blocks(1, problem.clients, max(1, self.clients_at_once // len(x))):
            clients = np.tile(np.arange(problem.clients)[block.columns], (len(x), 1))
            with self.draws.for_problem(0, Purpose.START, block, clients):
                local = problem.local(x, clients, None)
                found.append(local.gradient(x.new_zeros((*clients.shape, local.width)), 0))
        return discard_non_finite(torch.cat(found, 1))[0]

    def rounds(self, state: State | None = None, watcher: Watcher | None = None) -> Iterator[Round]:
        """The rest of the run."""
        state, watcher = state or self.start(), watcher or Watcher()
        while state.rounds_done < self.method.rounds:
            round_ = step(self, state, watcher)
            yield round_
            state = round_.after

    def now(self, state: State) -> Now:
        method, shapes = self.method, tuple(self.problem.tensors.values())
        sizes = (
            method.rounds,
            method.local_steps,
            self.problem.stated_clients,
            method.cohort_size,
            shapes,
        )
        now = Now(state.rounds_done, 0, *sizes, state.x, 0, 0, 0, 0, Own(**state.server), {})
        now = now._replace(
            chance=Chance(self.draws, now.round, np.arange(len(state.x))[:, None]),
            local_lr=method.scheduled("local_lr", now),
            tau=method.tau(now),
            server_lr=method.scheduled("server_lr", now),
            clip_norm=method.scheduled("clip_norm", now),
        )
        for rule in method.server_rules:
            now = now._replace(clip_norm=rule.clip_norm(now.clip_norm, now.server, now))
        if isinstance(now.clip_norm, Tensor):  # at 0 or ∞, whether a message is zero would show
            return now._replace(clip_norm=now.clip_norm.nan_to_num(nan=0).clamp(*_CLIP_NORMS))
        return now

    @cached_property
    def widths(self) -> dict[str, int]:
        """Each message's length, settled without any data."""
        method, start = self.method, self.problem.start
        if len(method.releases) == 1:
            return {UPDATE: len(start)}
        state = first_state(method, start.expand(self.draws.replicates, -1), 1)
        sent = made_up(method, state.clients.table, self.now(state).for_clients(slice(0, 1))).sent
        return {name: bounded.message.shape[-1] for name, bounded in sent.items()}

    def updates(
        self,
        state: State,
        now: Now,
        rows: slice,
        clients: Indices,
        samples: Uniforms | None,
        keep_path: bool = False,
    ) -> Updates:
        """What the `clients` of some replicates would send."""

        def train(own: Own, seen: Now) -> Trained:
            return self.engine(self.problem, self.method, clients, samples, own, seen, keep_path)

        seen, last = now.for_clients(rows), self.method.local_steps - 1
        local = cache(lambda: gradients_near(self.problem, self.method, seen, clients, samples))
        seen = seen._replace(
            chance=now.chance.of(rows, clients), gradient_at=lambda u: local().again(u, last)
        )
        return contribute(self.method, train, state.clients.table, clients, seen)

    def training(
        self, state: State, now: Now, cohort: Cohort, parts: list[Block], keep_path: bool
    ) -> AbstractContextManager[Iterator[Updates]]:
        """The blocks' updates in order, from several threads if the problem allows it."""

        def train(block: Block) -> Updates:
            clients = cohort.clients[block]
            samples = None if cohort.samples is None else cohort.samples[block]
            with self.draws.for_problem(now.round, Purpose.BATCHES, block, clients):
                return self.updates(state, now, block.rows, clients, samples, keep_path)

        state.clients.settle()
        return self.in_lanes(train, parts, cohort.clients.size)

    def blocks(self, replicates: int, columns: int, holds: int = 0) -> list[Block]:
        """Split the slots into blocks. Each slot `holds` so many numbers besides its gradient's.

        Several blocks are made an even number if that is possible, so that two lanes end together.
        """
        cost, slots = self.problem.gradient_cost, replicates * columns
        most = (
            max(1, self.clients_at_once * cost // (cost + holds)) if holds else self.clients_at_once
        )
        if slots > most and self._has_lanes:
            most = math.ceil(slots / 2 / math.ceil(slots / 2 / most))
        return list(blocks(replicates, columns, most))

    def in_lanes(
        self, work: Callable[[Job], Done], jobs: Iterable[Job], slots: int
    ) -> AbstractContextManager[Iterator[Done]]:
        """Return `map(work, jobs)`, from several threads if the problem allows it and it pays."""
        if not self._has_lanes:
            return nullcontext(map(work, jobs))
        large = slots * self.problem.gradient_cost > _SMALL_ROUND
        return side_by_side(work, jobs, torch.get_num_threads() if large else 1)

    @property
    def _has_lanes(self) -> bool:
        return self.problem.by_hand and self.problem.start.is_cpu and self.engine is train_batched

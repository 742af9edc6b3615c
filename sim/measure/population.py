"""Measurements over all N clients, of which a cohort is only a sample.

Every client trains from the round's x, the cohort on the minibatches that it really used.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.clients import Updates
from fedbound.sim.algorithm.draws import Cohort, Purpose, RandomDraws
from fedbound.sim.algorithm.engines import Path
from fedbound.sim.algorithm.enumeration import EnumeratedDraws
from fedbound.sim.algorithm.problem import Indices, Uniforms
from fedbound.sim.algorithm.rules import Now
from fedbound.sim.algorithm.state import State
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.compute.blocks import Block, Gathered, Measured
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.norms import dot, norm
from fedbound.sim.measure.quantity import Detail

Found = TypeVar("Found")


class Expected(NamedTuple):
    """m = E[mean Δ given x_t] and what rests on it: exact, or such that estimates are unbiased."""

    update: Tensor  # m
    bias: Tensor  # m/τ + ∇f, from a draw that is independent of `update`
    alpha: Tensor
    variance: Tensor  # of `update`


class Population:
    """One round's measurements, gathered from block after block of clients."""

    def __init__(
        self,
        run: Simulator,
        state: State,
        now: Now,
        gradient: Tensor,
        detail: Detail,
        copies: Tensor | None,
    ):
        """`copies` [R, C] has how many clients each slot stands for, if not one."""
        self._copies = copies
        self._run, self._state, self._now, self._gradient = run, state, now, gradient
        self._detail, self._gathered, self._steps = detail, Gathered(), Gathered()

    def add(self, block: Block, clients: Indices, updates: Updates) -> None:
        """Take in a block of the round itself, if the round holds all N clients."""
        self._gather(block, *self._of_block(block, clients, updates))

    def _gather(self, block: Block, each: Measured, sums: Measured, by_step: Measured) -> None:
        self._gathered.add(block, each, sums)
        self._steps.add(block, {}, by_step)

    def _of_block(
        self, block: Block, clients: Indices, updates: Updates
    ) -> tuple[Measured, Measured, Measured]:
        """Return each client's values, the block's sums, and its sums for each local step."""
        path, by_step = updates.trained.path, {}
        assert path is not None
        shares = self._shares(block, clients)
        each, sums = {} if shares is None else {"share": shares}, dict[str, Tensor]()
        if Detail.MEANS in self._detail:
            each |= {"offsets": path.offsets, "step_grad_norm": path.lengths(path.slopes)}
            steps = {"offset": path.offsets, "gradient": path.gradients}
            if Detail.EXACT in self._detail:
                steps["exact"] = exact_gradients(self._run, updates.now, clients, path)
            by_step = {name: _summed(v, shares, 1) for name, v in steps.items()}
        if Detail.POPULATION in self._detail:
            values, terms = self._measured(block, clients, updates, path)
            each |= values
            sums = {k: _summed(v, shares, (1, 2) if v.dim() > 3 else 1) for k, v in terms.items()}
        return each, sums, by_step

    def _shares(self, block: Block, clients: Indices) -> Tensor | None:
        """How many clients each slot counts as, if not one."""
        if (own := self._run.problem.shares) is not None:  # such clients never share a slot
            return upload(own[clients], self._now.x.device)
        return None if self._copies is None else self._copies[block]

    def _measured(
        self, block: Block, clients: Indices, updates: Updates, path: Path
    ) -> tuple[Measured, Measured]:
        """Each client's values, and its terms of the means."""
        each = _client_values(updates, path, self._gradient[block.rows])
        terms = {
            "update": updates.clipped.message,
            "step_drift": path.lengths(path.points[1:]) ** 2,
        }
        if Detail.CAUSES in self._detail:
            terms |= {
                "masked": updates.masked,
                "raw": updates.raw,
                "gradients": path.gradient_sum,
            }
        if Detail.PATH in self._detail:
            with self._run.draws.for_problem(0, Purpose.DIRECTION, block, clients):
                own, more = _along_path(self._run, updates.now, clients, path)
            each["own_alignment"] = own
            terms |= more
        return each, terms

    def average(self, values: Tensor) -> Tensor:
        if "share" not in self.each:
            return values.mean(1)
        first = values[:, :1]  # so that equal values are exactly their mean
        return (
            first[:, 0] + _summed(values - first, self.each["share"], 1) / self._run.problem.clients
        )

    def train_everyone(self, cohort: Cohort) -> None:
        """For a round whose own blocks do not hold all N clients."""
        for block, measured in self._everyone(cohort, self._of_block):
            self._gather(block, *measured)

    @cached_property
    def each(self) -> Measured:
        return self._gathered.each()

    @cached_property
    def mean(self) -> Measured:
        return {
            name: total / self._run.problem.clients for name, total in self._gathered.sums().items()
        }

    @cached_property
    def by_step(self) -> Measured:
        return {
            name: total / self._run.problem.clients for name, total in self._steps.sums().items()
        }

    @cached_property
    def spread(self) -> Tensor:
        """[R, Q + 1]. It is exactly 0 for clients that move as one."""
        apart = self.each["offsets"] - self.each["offsets"][:, :1]
        return self.average(norm(apart - self.average(apart)[:, None]) ** 2)

    @cached_property
    def deviation(self) -> Tensor:
        """α_i − ᾱ."""
        return self.each["alpha"] - self.average(self.each["alpha"])[:, None]

    def by_spread(self, name: str) -> Tensor:
        return self.average(self.deviation.abs() * self.each[name])

    @property
    def descent(self) -> Tensor:
        return self._now.local_lr * self.mean["gradients"]

    @cached_property
    def expected(self) -> Expected:
        """Squaring one draw of m would inflate the bias, so a random problem gets a second."""
        run, t, clients = self._run, self._now.round, self._run.problem.clients
        update = other = self.mean["update"]
        alpha = self.average(self.each["alpha"])
        variance = torch.zeros_like(alpha)
        if isinstance(run.draws, EnumeratedDraws):
            update = other = run.draws.expectation(t, update)
            alpha = run.draws.expectation(t, alpha)
        elif run.stochastic:
            other, alpha = torch.zeros_like(update), torch.zeros_like(alpha)
            for block, (of_messages, of_factors) in self._everyone(None, self._sent):
                other[block.rows] += of_messages / clients
                alpha[block.rows] += of_factors / clients
            variance = norm(update - other) ** 2 / 2
        return Expected(update, other / self._now.tau + self._gradient, alpha, variance)

    def _sent(self, block: Block, clients: Indices, updates: Updates) -> tuple[Tensor, Tensor]:
        sent, shares = updates.clipped, self._shares(block, clients)
        return _summed(sent.message, shares, 1), _summed(sent.alpha, shares, 1)

    def bias_share(self, stage: Tensor) -> Tensor:
        """τb telescopes from what is sent down to −τ∇f, and each stage has ⟨b, stage⟩/τ of ‖b‖².

        One that opposes the others has a share below 0.
        """
        share, draws = (
            (dot(stage, self.expected.bias)[:, None] / self._now.tau)[:, 0],
            self._run.draws,
        )
        return (
            draws.expectation(self._now.round, share)
            if isinstance(draws, EnumeratedDraws)
            else share
        )

    def _everyone(
        self, cohort: Cohort | None, measure: Callable[[Block, Indices, Updates], Found]
    ) -> Iterator[tuple[Block, Found]]:
        """Train all N clients, and yield what `measure` finds in each block of them.

        The cohort trains on its own minibatches. Without one, all clients draw new ones.
        """
        run, now, t, x = self._run, self._now, self._now.round, self._now.x
        assert isinstance(run.draws, RandomDraws)
        purpose = Purpose.SECOND_PASS if cohort is None else Purpose.POPULATION
        draw = run.draws.samples(t, purpose)
        now = now._replace(chance=now.chance._replace(again=cohort is None))

        def drawn(block: Block) -> tuple[Block, Indices, Uniforms | None]:
            first, stop = block.columns.start, block.columns.stop
            clients = np.tile(np.arange(first, stop), (block.shape[0], 1))
            samples = draw(block.rows.start, clients)
            if cohort is not None and cohort.samples is not None and samples is not None:
                members = cohort.clients[block.rows]
                rows, slots = np.nonzero((members >= first) & (members < stop))
                samples[rows, members[rows, slots] - first] = cohort.samples[block.rows][
                    rows, slots
                ]
            return block, clients, samples

        def train(job: tuple[Block, Indices, Uniforms | None]) -> tuple[Block, Found]:
            block, clients, samples = job
            with run.draws.for_problem(t, purpose, block, clients):
                updates = run.updates(
                    self._state, now, block.rows, clients, samples, cohort is not None
                )
            return block, measure(block, clients, updates)

        path = 0 if cohort is None else 2 * run.method.local_steps * run.problem.local_width
        parts = run.blocks(len(x), run.problem.clients, path)
        with run.in_lanes(train, map(drawn, parts), len(x) * run.problem.clients) as found:
            yield from found


def _summed(values: Tensor, shares: Tensor | None, axes: int | tuple[int, int]) -> Tensor:
    if shares is not None:
        values = values * shares[(..., *[None] * (values.dim() - 2))]
    return values.sum(axes).double()  # torch sums pairwise, so float32 keeps all but a bit or two


def exact_gradients(run: Simulator, now: Now, clients: Indices, path: Path) -> Tensor:
    """[R, C, Q, d]: ∇f_i at each of the path's iterates."""
    if not run.problem.stochastic and run.method.example_clip_norm is None:
        return path.gradients
    local = run.problem.local(now.x[:, 0], clients, None)
    return torch.stack([local.gradient(u, 0) for u in path.offsets[:, :, :-1].unbind(2)], 2)


def _client_values(updates: Updates, path: Path, gradient: Tensor) -> Measured:
    return {
        "alpha": updates.clipped.alpha,
        "masked_norm": updates.clipped.norm_before,
        "alignment": dot(updates.masked, gradient[:, None]),
        "gradient_alignment": dot(path.gradient_sum, gradient[:, None]) / len(path.slopes),
        "max_grad_norm": updates.trained.max_grad_norm,
    }


def _along_path(run: Simulator, now: Now, clients: Indices, path: Path) -> tuple[Tensor, Measured]:
    """Each client's ⟨∇f_i, g_i⟩, and its terms in the exact gradients, by step."""
    exact = exact_gradients(run, now, clients, path).double()
    at_start = exact[:, :, :1]
    decays = 1 - now.each(run.method.blur.lam) * now.local_lr * path.gates.double()
    later_decays = torch.cat([decays[..., 1:], torch.ones_like(decays[..., :1])], dim=-1)
    gamma = later_decays.flip(-1).cumprod(-1).flip(-1)[..., None]
    return dot(at_start[:, :, 0], path.gradients.mean(2)), {
        "path": gamma * exact,
        "gradient_noise": gamma * (path.gradients - exact),
        "path_gap_sq": (at_start - gamma * exact).square().sum((2, 3)),
        "path_drift_sq": (at_start - exact).square().sum((2, 3)),
        "path_decay_sq": ((1 - gamma) * exact).square().sum((2, 3)),
    }

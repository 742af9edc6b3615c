"""All that a round does, as one value. `step` reads nothing else, and nor does the accountant."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from torch import Tensor

from fedbound.sim.algorithm.builtin.blur import Blur
from fedbound.sim.algorithm.builtin.schedule import Schedule
from fedbound.sim.algorithm.builtin.warm_start import WarmStart
from fedbound.sim.algorithm.rules import (
    UPDATE,
    ClientRule,
    Now,
    Release,
    ServerRule,
    Value,
    overrides,
)
from fedbound.sim.errors import InputError
from fedbound.sim.noise.matrix import NoiseMatrix


@dataclass(frozen=True, kw_only=True)
class Method:
    """DP-FedAvg, changed by each of the rules in turn."""

    rounds: int
    cohort_size: int
    sampling: Literal["poisson", "fixed"]
    local_steps: int
    local_lr: Value
    server_lr: Value
    clip_norm: Value
    releases: Mapping[str, Release]  # each with its noise multiplier; the update's first
    noise_at: Literal["clients", "server"]
    blur: Blur
    client_rules: tuple[ClientRule, ...] = ()
    server_rules: tuple[ServerRule, ...] = ()
    cohorts: Literal["uniform", "weighted", "replacement", "cyclic", "groups", "turns"] = "uniform"
    separation: int = 1  # under "groups" and "turns", the least distance between a client's rounds
    participations: int | None = None  # under "turns", the most rounds of one client
    matrix: NoiseMatrix | None = None  # of correlated noise, which the server adds
    last_gradient: bool = False  # whether a rule needs one more gradient, at x + u
    schedules: Mapping[str, Schedule] = field(default_factory=dict)  # by hyperparameter
    projection: Value | None = None  # the largest size of an entry of the next model
    projection_shape: Literal["box", "ball"] = "box"  # for a ball, that limits its norm instead
    example_clip_norm: Value | None = None  # of each row's gradient
    warm_start: WarmStart | None = None
    name: str = ""  # what sets it apart from DP-FedAvg with BLUR and LUS

    @property
    def gradients_per_client(self) -> int:
        return self.local_steps + self.last_gradient

    @cached_property
    def steering(self) -> list[ClientRule]:
        """The rules that act on local steps."""
        return [rule for rule in self.client_rules if overrides(rule, "direction")]

    @property
    def seated(self) -> bool:
        """Whether each round is open to only those clients whose turn it is."""
        return self.cohorts in ("cyclic", "groups", "turns")

    @property
    def draws(self) -> bool:
        """Whether its rules may draw at random."""
        return any(getattr(rule, "draws", False) for rule in self.client_rules)

    @cached_property
    def last_word(self) -> ServerRule:
        """The rule that sets the next model."""
        return next((r for r in self.server_rules if overrides(r, "apply")), ServerRule())

    @property
    def noised(self) -> bool:
        return any(nonzero(release.noise_multiplier) for release in self.releases.values())

    def scheduled(self, name: str, now: Now, step: int = 0) -> Value:
        """`local_lr`, `server_lr` or `clip_norm`, in this round and local step."""
        value, schedule = now.each(getattr(self, name)), self.schedules.get(name)
        return value if schedule is None else value * schedule.factor(now, step)

    def tau(self, now: Now) -> Value:
        if "local_lr" not in self.schedules:
            return now.each(self.local_lr) * self.local_steps
        return sum(self.scheduled("local_lr", now, q) for q in range(self.local_steps))


def nonzero(value: Value | None) -> bool:
    """A tensor is not looked into, which would wait for its device."""
    return isinstance(value, Tensor) or bool(value)


def with_noise(releases: Mapping[str, Release], sigma: float) -> dict[str, Release]:
    """The releases, each with a noise multiplier z, so that together they cost what σ does.

    That is when Σ z⁻² = σ⁻². Those that state none share equally what the others leave.
    """
    bounded = [r for name, r in releases.items() if r.bound != "none" or name == UPDATE]
    left = 1 - sum((sigma / r.noise_multiplier) ** 2 for r in bounded if r.noise_multiplier)
    if left <= 0:
        short = math.sqrt(1 - left)
        raise InputError(
            f"the other messages' own noise multipliers use up all that σ = {sigma:g} allows, and "
            f"leave the update none. Multiply them by over {short:.3g}, such as {2 * short:.3g}."
        )
    shared = sigma * (sum(r.noise_multiplier is None for r in bounded) / left) ** 0.5
    return {
        name: replace(r, noise_multiplier=shared * (r in bounded))
        if r.noise_multiplier is None
        else r
        for name, r in releases.items()
    }

"""An interval for each measured quantity, within one shell of the draws.

It is the narrowest that three sources give: the quantity's own value, if the draws cannot change
it; the real round traced on wide balls; and facts that no rule can change, of the clip, the noise
and f's smoothness. Two more facts are of the plain round alone, and serve runs on data, which
cannot be traced. Anything else is unbounded, so a new rule or quantity has no range until a trace
finds one.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fedbound.checks.judging.evidence import Evidence
from fedbound.checks.judging.interval import ALONE, ANYTHING, Interval
from fedbound.checks.judging.ranges.shell import Shell, has_random_size
from fedbound.checks.judging.rounding import relative_error
from fedbound.sim.measure.quantity import EVERYONE

_ANY_SIZE = Interval(0.0, np.inf)


def _up_to(size: Any) -> Interval:
    return Interval(0.0, Interval.of(size).hi)


def _within(size: Any) -> Interval:
    return Interval(-Interval.of(size).hi, Interval.of(size).hi)


def _longest(norms: Interval) -> Any:
    """Return the upper end for any client of a cohort, where each may have its own."""
    return np.fmax.reduce(norms.hi, 2, keepdims=True, initial=0) if norms.ndim == 4 else norms.hi


class Envelope:
    """The quantities within a shell, given each round's start or, if not `causal`, the first's.

    With `alone`, they are those of one member of a cohort, in each of the shell's pieces.
    """

    def __init__(self, evidence: Evidence, shell: Shell, causal: bool, alone: bool = False):
        self.evidence, self.s, self.shell = evidence, evidence.setting, shell
        self._known = (np.arange(evidence.present.shape[1]) == 0)[:, None, None] | causal
        self._found: dict[str, Interval] = {}
        # A trace is given the first start only, so it says nothing given a later one.
        self._traced = None if causal and self.s.T > 1 else evidence.traced_range
        self.plain, release = not self.s.algorithm, evidence.release
        self.clips = release is not None and (release.bound, release.norm) == ("clip", None)
        random_size = has_random_size(self.s) and not evidence.enumerated
        self.cohort = ALONE if alone else shell.cohort if random_size else None

    def __getitem__(self, name: str) -> Interval:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def look_up(self, name: str) -> Interval:
        """With the measurement's rounds and steps, and wide enough for its rounding."""
        found, by_client = self[name], self.evidence.declared[name].by_client
        *entries, _, rounds, _, steps = self.evidence.values[name].shape
        ones: Any = np.ones((*entries, 1, rounds, 1, steps))
        if by_client and self.cohort is None:
            ones = np.where(self.evidence.present, ones, np.nan)
        error = np.where(found.lo < found.hi, relative_error(self.evidence), 0)
        lo = found.lo * (ones - error * np.sign(found.lo))
        hi = found.hi * (ones + error * np.sign(found.hi))
        return Interval(lo, hi, self.cohort if by_client or self.cohort is ALONE else None)

    def _find(self, name: str) -> Interval:
        exact = self.evidence.values[name] if self.determined(name) else None
        if exact is not None and self._known.all():
            return Interval.of(exact)
        declared = self.evidence.declared.get(name)
        fact = None if declared and declared.signature else FACTS.get(name)
        stated = fact(self) if fact else ANYTHING
        traced = self._traced(name, self.shell.level) if self._traced else ANYTHING
        if traced.ndim and traced.shape[-4] > 1:  # it has one block's outcomes
            traced = np.concatenate([traced] * self.evidence.blocks, -4)  # type: ignore[assignment]
        lo, hi = np.fmax(stated.lo, traced.lo), np.fmin(stated.hi, traced.hi)  # NaN if unmeasured
        if exact is None:
            return Interval(lo, hi)
        return Interval(np.where(self._known, exact, lo), np.where(self._known, exact, hi))

    def determined(self, name: str) -> bool:
        """Whether the round's start settles it."""
        evidence = self.evidence
        if name not in evidence.values or name == "loss_scale":  # which is of x_{t+1} too
            return False
        declared = evidence.declared[name]
        if evidence.enumerated and not (declared.noisy and evidence.noised):
            return True
        # With exact gradients, only the cohort is random, and a mean over all clients ignores it.
        of_all = bool(declared.detail & EVERYONE) and not declared.noisy
        settled = of_all and self.s.sigma_l == 0 and name not in _READ_THE_COHORT
        if evidence.rules_draw:  # even the round's clip norm can then be random
            return not declared.signature and at_the_start(name) and name != "clip_norm"
        return not declared.signature and (settled or at_the_start(name))

    def near(self, name: str, reach: Any) -> Interval:
        """A function of the model, at any point within `reach` of the round's start."""
        s, reach = self.s, _up_to(self._travel + reach)
        slope = np.minimum(self._anchor("grad_norm") + self.curvature * reach / 2, s.G)
        rate = {"loss": slope, "gap": slope, "grad_norm": self.curvature}
        rate["gradient"] = self.curvature
        moved = self._anchor(name) + _within(rate.get(name, 1) * reach)
        return np.clip(moved, _AT_THE_START[name](s), s.G if name == "grad_norm" else None)

    def _anchor(self, name: str) -> Interval:
        """Its value at the last start that is known."""
        if name not in self.evidence.values:
            return _ANY_SIZE if name == "grad_norm" else ANYTHING
        values = self.evidence.values[name]
        return Interval.of(values if self._known.all() else values[..., :1, :, :])

    @cached_property
    def _travel(self) -> Any:
        """How far the round's start can be from that."""
        if self._known.all():
            return 0.0
        steps = np.broadcast_to(self["step_norm"].hi, (*self.evidence.present.shape[:2], 1, 1))
        return np.where(self._known, 0, np.roll(steps.cumsum(1), 1, axis=1))

    @cached_property
    def cohort_size(self) -> Interval:
        """An enumeration fixes every round's, as it does the slots that are filled."""
        listed = self.evidence.enumerated
        return Interval.of(self.evidence.values["cohort_size"]) if listed else self.shell.cohort

    @cached_property
    def curvature(self) -> Interval:
        return _up_to(min(self.s.L, self.s.L_f))

    @cached_property
    def gradient(self) -> Interval:
        """The norm of any gradient that a client steps along."""
        return _up_to(np.fmin(self["population_max_grad_norm"].hi, self.s.G))

    @cached_property
    def limit(self) -> Interval:
        """The longest update that the core lets through."""
        release = self.evidence.release
        if release is None or release.bound == "none":
            return _ANY_SIZE
        if release.norm is not None:
            return Interval.of(release.norm)
        return Interval.of(self.s.S) if self.plain else self["clip_norm"]

    @cached_property
    def deviation(self) -> Interval:
        """Of each entry of the noise in the cohort's sum."""
        if not self.evidence.noised:
            return Interval.of(0.0)
        release = self.evidence.release
        if release is None or self.evidence.correlated:
            return _ANY_SIZE
        return self.limit * (release.noise_multiplier or 0)

    @cached_property
    def local(self) -> Interval:
        """The distance that a client can go in the plain round, where BLUR only shortens it."""
        return self.s.tau * self.gradient if self.plain else _ANY_SIZE

    @cached_property
    def step(self) -> Interval:
        """The length of the plain round's step, η_g‖A + noise‖."""
        if not self.plain:
            return _ANY_SIZE
        return self.s.eta_g * self.shell.noised(self["aggregate_norm"], self.deviation / self.s.P)

    @cached_property
    def masked(self) -> Interval:
        """‖M∘u‖, in each of the shell's pieces."""
        longest = self.local.hi
        return self.shell.length * Interval(np.nan_to_num(longest, posinf=0), longest)

    @cached_property
    def noise_error(self) -> Interval:
        if not self.clips:
            return _ANY_SIZE
        share = self.deviation / np.sqrt(np.maximum(self["cohort_size"], 1))
        return self.shell.noised(self["clip_gap"], share) ** 2 / self.s.d


def at_the_start(name: str) -> bool:
    """Whether a built-in quantity is a function of the model and the server's state."""
    return name in (*_AT_THE_START, "clip_norm", "local_lr") or name.startswith("server_")


_Rule = Callable[[Envelope], Any]


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


def _moved(name: str, by: str | None = None) -> _Rule:
    return lambda e: e.near(name, e[by] if by else 0)


# Functions of the model, each with its least value.
_AT_THE_START: dict[str, Callable[[Any], float]] = {
    "loss": lambda s: s.f_star,
    **dict.fromkeys(["gap", "distance", "grad_norm", "model_norm"], lambda _: 0.0),
    **dict.fromkeys(["x", "gradient", "model_along"], lambda _: -np.inf),
}
_READ_THE_COHORT = {"variance", "noiseless_loss"}
FACTS: dict[str, _Rule] = {
    # Of f.
    **{name: _moved(name) for name in _AT_THE_START},
    **{f"next_{name}": _moved(name, "step_norm") for name in _AT_THE_START},
    "grad_change": lambda e: _up_to(np.minimum(e.curvature * e["step_norm"], 2 * e.s.G)),
    "cohort_alignment": lambda e: _within(e["grad_norm"] * e["aggregate_norm"]),
    "population_max_grad_norm": lambda e: _up_to(e.s.G),
    **_each("max_grad_norm step_grad_norm", lambda e: e.gradient),
    # Of the sampler, the bound and the noise.
    "cohort_size": lambda e: e.cohort_size,
    **_each("clip_fraction kept_share discarded gate", lambda _: _up_to(1.0)),
    "clip_norm": lambda _: _ANY_SIZE,
    "alpha": lambda e: _up_to(1.0) if e.clips else _ANY_SIZE,
    "clip_gap": lambda e: np.maximum(e["masked_norm"] - e.limit, 0) if e.clips else _ANY_SIZE,
    "sent_norm": lambda e: _up_to(np.minimum(e.limit, e.local)),
    "sent": lambda e: _within(e["sent_norm"]),
    "aggregate_norm": lambda e: _up_to(e["cohort_size"] * _longest(e["sent_norm"]) / e.s.P),
    "aggregate": lambda e: _within(e["aggregate_norm"]),
    "noise_norm": lambda e: e.deviation * e.shell.norm / e.s.P,
    "noise_error": lambda e: e.noise_error,
    "released": lambda e: e["aggregate"] + _within(e["noise_norm"]),
    # Of the plain round.
    "update_norm": lambda e: e.local,
    "masked_norm": lambda e: e.masked,
    "step_norm": lambda e: e.step,
}

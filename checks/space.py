"""The instances that the search ranges over, the same for every claim.

An instance is a position on each of some forty ladders. Step sizes, the clip norm and the noise
are set relative to the problem's constants, so that any position is a meaningful run and a
claim's assumptions are met by construction. Most rungs are powers of two, which keeps
counterexamples round and their arithmetic exact.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from fedbound import theory
from fedbound.checks.claim import Claim
from fedbound.checks.experiment import Experiment
from fedbound.sim.config import Config, Objective, Protocol
from fedbound.theory.assumptions import Condition, StepLimit

Position = Mapping[str, int]
_KINDS = _DIMENSIONS = 3


class Ladder(NamedTuple):
    """A knob's values in order, and the index of the plainest."""

    values: Sequence[Any]
    plain: int


def _ladder(values: Sequence[Any], plain: Any) -> Ladder:
    return Ladder(values, values.index(plain))


def _powers(low: int, high: int, halves: bool = False) -> list[float]:
    return [m * 2.0**k for k in range(low, high + 1) for m in ((1, 1.5) if halves else (1,))]


def _signed(sizes: list[float]) -> list[float]:
    return [-size for size in reversed(sizes)] + [0.0] + sizes


_WEIGHTS = _ladder(_signed([0.125, 0.5, 1.0, 2.0, 3.0, 4.0, 8.0]), 1.0)
_OFFSETS = _ladder(_signed([0.0625, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 10.0, 100.0]), 1.0)

# In the order in which a counterexample is simplified.
_LADDERS = {
    "noise": _ladder([0.0, *_powers(-5, 5)], 0.0),
    "gradient_noise": _ladder([0.0, *_powers(-5, 3)], 0.0),  # over the largest weight
    "share": _ladder([0.0, 0.25, 0.5, 0.75, 1.0], 1.0),  # P/N
    "rounds": _ladder([1, 2, 3, 4, 8], 1),
    "clients": _ladder([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64], 1),
    "kinds": _ladder(range(1, _KINDS + 1), 1),  # distinct clients, dealt in turn
    "dimension": _ladder(range(1, _DIMENSIONS + 1), 1),
    "steps": _ladder([1, 2, 3, 4, 6, 8], 1),
    "sparsity": _ladder([0.0, 0.25, 0.5, 0.75], 0.0),
    "blur": _ladder([0.0, 0.0625, 0.125, 0.25, 0.5, 0.75, 1.0], 0.0),  # λη_l
    "shape": _ladder(["huber", "cosine", "quadratic"], "huber"),
    "sampling": _ladder(["fixed", "poisson"], "fixed"),
    "gate": _ladder(["outside", "always"], "outside"),
    "score": _ladder(["utility", "magnitude"], "utility"),
    "noise_at": _ladder(["clients", "server"], "clients"),
    "split": _ladder([False, True], False),  # x is two tensors
    "scale": _ladder(_powers(-10, 10), 1.0),  # of all weights
    "server": _ladder([None, *_powers(-6, 8, halves=True)], None),  # η_g·τ·L; None for η_g = 1
    "local": _ladder([*_powers(-10, -1), 1.0, math.inf], 0.5),  # of its limit; inf is the limit
    "clip": _ladder([*_powers(-10, -4), *_powers(-3, 1, halves=True), 16.0], 1.0),  # S/(τG)
    **{f"weight{k}{j}": _WEIGHTS for k in range(_KINDS) for j in range(_DIMENSIONS)},
    **{f"offset{k}{j}": _OFFSETS for k in range(_KINDS) for j in range(_DIMENSIONS)},  # x − c
    **{f"direction{j}": _ladder([-1.0, 0.0, 1.0], 1.0) for j in range(1, _DIMENSIONS)},
}

# The knobs that bounds are written in get turned most; most bounds are invariant to the last two.
_ATTENTION = {
    "server": 3,
    "clip": 3,
    "clients": 3,
    "steps": 2,
    "blur": 2,
    "scale": 0.3,
    "split": 0.3,
}

# The rungs on which an assumption is met. Any other assumption is met by rejection.
_ALLOWED: dict[Condition, dict[str, Sequence[Any]]] = {
    theory.BOUNDED_GRADIENT: {"shape": ["huber", "cosine"]},
    theory.EXACT_GRADIENTS: {"gradient_noise": [0.0]},
    theory.FIXED_SIZE: {"sampling": ["fixed"]},
    theory.CLIENT_NOISE: {"noise_at": ["clients"]},
    theory.NO_MASK: {"sparsity": [0.0]},
    theory.MAGNITUDE_SCORE: {"score": ["magnitude"]},
    theory.UNGATED: {"gate": ["always"]},
    theory.GATED: {"gate": ["outside"], "blur": _LADDERS["blur"].values[1:]},
}


class Space:
    """The ladders, narrowed to a claim's assumptions."""

    def __init__(self, claim: Claim):
        self._assumes = claim.assumes
        self.ladders = dict(_LADDERS)
        narrowings = [_ALLOWED.get(condition, {}) for condition in claim.assumes]
        if claim.per != "run" or claim.hides_constant:  # any x is a start: one round covers all
            narrowings.append({"rounds": [1]})
        if claim.hides_constant:  # only a deterministic run can be followed for ever
            narrowings.append({"noise": [0.0], "gradient_noise": [0.0], "share": [1.0]})
        for allowed in narrowings:
            self.ladders |= {name: Ladder(values, 0) for name, values in allowed.items()}

    def positions(self) -> st.SearchStrategy[Position]:
        """A third of the time a knob is at its plainest, so that corners are common too."""
        rungs = [
            st.sampled_from([plain] * (len(values) // 2) + list(range(len(values))))
            for values, plain in self.ladders.values()
        ]
        return st.tuples(*rungs).map(lambda drawn: dict(zip(self.ladders, drawn, strict=True)))

    def live_knobs(self, position: Position) -> dict[str, float]:
        """The knobs that can change this instance, and how often to turn each."""
        k = self._values(position)
        kinds, d = min(k["kinds"], k["clients"]), k["dimension"]
        dead = {
            "gate": not k["blur"],
            "score": not k["sparsity"],
            "noise_at": not k["noise"],
            "sampling": k["share"] == 1,
            "sparsity": d == 1,
            "split": d == 1,
        }
        for j in range(_DIMENSIONS):
            dead[f"direction{j}"] = j >= d or not k["gradient_noise"]
            for kind in range(_KINDS):
                dead[f"weight{kind}{j}"] = dead[f"offset{kind}{j}"] = kind >= kinds or j >= d
        return {
            name: _ATTENTION.get(name, 2 / math.sqrt(kinds * d) if name[-1].isdigit() else 1)
            for name, ladder in self.ladders.items()
            if len(ladder.values) > 1 and not dead.get(name)
        }

    def instance(self, position: Position, seed: int) -> Experiment:
        k = self._values(position)
        objective = self._objective(k)
        protocol = Protocol(
            rounds=k["rounds"],
            cohort_size=max(1, round(k["share"] * k["clients"])),
            sampling=k["sampling"],
            local_steps=k["steps"],
            local_lr=1,
            clip_norm=1,
            noise_multiplier=k["noise"],
            noise_at=k["noise_at"],
            blur_gate=k["gate"],
            sparsity=k["sparsity"],
            sparsity_score=k["score"],
        )
        draft = Config(objective=objective, protocol=protocol, dtype="float64", device="cpu")
        experiment = Experiment(draft)
        protocol = protocol.model_copy(update=self._steps(k, experiment.setting))
        # Each instance has its own draws, or the search would learn the luck of shared ones.
        digest = hashlib.sha256(repr((seed, objective, protocol)).encode()).digest()
        own_seed = int.from_bytes(digest[:6])
        return experiment.varied(protocol, own_seed)

    def _values(self, position: Position) -> dict[str, Any]:
        return {name: self.ladders[name].values[rung] for name, rung in position.items()}

    def _objective(self, k: dict[str, Any]) -> Objective:
        axes = range(k["dimension"])
        kinds = [i % k["kinds"] for i in range(k["clients"])]
        shared = k["shape"] == "quadratic" and theory.BOUNDED_VARIANCE in self._assumes
        weights = np.array([[k[f"weight{0 if shared else i}{j}"] for j in axes] for i in kinds])
        weights *= k["scale"] * np.where(weights.sum(0) < 0, -1, 1)  # keeps f bounded below
        offsets = np.array([[k[f"offset{i}{j}"] for j in axes] for i in kinds])
        noise = k["gradient_noise"] * float(np.abs(weights).max())
        return Objective(
            shape=k["shape"],
            weights=(weights + 0.0).tolist(),
            centers=(offsets[0] - offsets).tolist(),
            start=offsets[0].tolist(),
            gradient_noise=[noise * k.get(f"direction{j}", 1) for j in axes] if noise else None,
            tensor_sizes=[1, len(axes) - 1] if k["split"] and len(axes) > 1 else None,
        )

    def _steps(self, k: dict[str, Any], s: theory.Setting) -> dict[str, float]:
        """η_l, η_g, λ and S, within the claim's step-size conditions."""
        smoothness = s.L or 1
        limit = self._limit("eta_l", s, 2 / smoothness)
        eta_l = limit if k["local"] == math.inf else _power_below(limit) * k["local"]
        s = replace(s, eta_l=eta_l)
        eta_g = 1.0 if k["server"] is None else k["server"] * _power_below(1 / (s.tau * smoothness))
        gradient = s.G if 0 < s.G < math.inf else smoothness
        return {
            "local_lr": eta_l,
            "server_lr": self._limit("eta_g", s, eta_g),
            "blur": k["blur"] / eta_l,
            "clip_norm": k["clip"] * _power_below(s.tau * gradient),
        }

    def _limit(self, symbol: str, s: theory.Setting, otherwise: float) -> float:
        limits = [a for a in self._assumes if isinstance(a, StepLimit) and a.symbol == symbol]
        # A limit of 0 comes from a constant that this problem lacks, and is rejected later.
        return min([otherwise, *(value for a in limits if (value := a.limit(s)) > 0)])


def _power_below(value: float) -> float:
    return math.ldexp(1, math.frexp(value)[1] - 1)

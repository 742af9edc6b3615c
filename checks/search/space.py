"""The instances that meet a claim's assumptions, and the moves between them.

Step sizes, the clip norm and the noise are set relative to the problem's constants, so that any
position on the ladders is a meaningful run and meets the assumptions by construction.
"""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator

from fedbound import theory
from fedbound.checks.judging.claim import Claim
from fedbound.checks.search.experiment import Experiment
from fedbound.checks.search.ladders import (
    ALLOWED,
    ATTENTION,
    DIMENSIONS,
    KINDS,
    LADDERS,
    ROUNDS_WITH_STATE,
    STRUCTURE,
    Ladder,
)
from fedbound.sim.config.objective import Objective
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config
from fedbound.theory.assumptions import StepLimit

Position = Mapping[str, int]
_PROBLEM_KNOBS = [
    *("clients", "kinds", "dimension", "shape", "scale", "gradient_noise", "split"),
    *(name for name in LADDERS if name[-1].isdigit()),
]


class Space:
    """The ladders, narrowed to a claim's assumptions."""

    def __init__(self, claim: Claim):
        self._assumes, self._options = claim.assumes, claim.algorithm.options
        self.ladders = dict(LADDERS)
        self._problems: dict[tuple[int, ...], Experiment] = {}
        narrowings = [ALLOWED.get(condition, {}) for condition in claim.assumes]
        # Any x is a start, so one round covers all, unless the algorithm keeps more than x.
        if self._options.plain and (claim.per != "run" or claim.hides_constant):
            narrowings.append({"rounds": [1]})
        if claim.hides_constant:  # only a deterministic run can be followed for ever
            narrowings.append({"noise": [0.0], "gradient_noise": [0.0], "share": [1.0]})
        if not self._options.plain:
            self.ladders["rounds"] = ROUNDS_WITH_STATE
        for allowed in narrowings:
            self.ladders |= {name: Ladder(values, 0) for name, values in allowed.items()}

    def positions(self) -> st.SearchStrategy[Position]:
        """A third of the time a knob is at its plainest, so that corners are common too."""
        rungs = {
            name: st.sampled_from([plain] * (len(values) // 2) + list(range(len(values))))
            for name, (values, plain) in self.ladders.items()
        }

        @st.composite
        def positions(draw: st.DrawFn) -> Position:
            position = {name: ladder.plain for name, ladder in self.ladders.items()}
            position |= {name: draw(rungs[name]) for name in STRUCTURE}
            rest = [name for name in self._live_knobs(position) if name not in STRUCTURE]
            return position | {name: draw(rungs[name]) for name in rest}

        return positions()

    def nudged(self, position: Position, held: Collection[str], rng: Generator) -> Position:
        """Up to three knobs moved a little, or to anywhere, with the `held` ones plain."""
        moved = {**position, **{name: self.ladders[name].plain for name in held}}
        live = {name: odds for name, odds in self._live_knobs(moved).items() if name not in held}
        chances = np.array(list(live.values())) / sum(live.values())
        for name in rng.choice(list(live), rng.integers(1, 4), False, chances).tolist():
            ladder, kind = self.ladders[name], rng.random()
            if kind < 0.25 and moved[name] != ladder.plain:
                rung = ladder.plain
            elif kind < 0.6:
                rung = int(rng.integers(len(ladder.values)))
            else:
                rung = moved[name] + int(rng.choice([-2, -1, -1, 1, 1, 2]))
            moved[name] = min(max(rung, 0), len(ladder.values) - 1)
        return moved

    def retuned(self, position: Position, rng: Generator) -> Position:
        """The same problem, with its step sizes and clip norm moved a little."""
        tops = {name: len(self.ladders[name].values) - 1 for name in ("server", "local", "clip")}
        moved = {name: position[name] + rng.integers(-2, 3) for name in tops}
        return {**position, **{name: int(np.clip(moved[name], 0, tops[name])) for name in tops}}

    def redrawn(self, position: Position, rng: Generator) -> Position:
        """Some knobs drawn afresh, along with every knob that had no effect.

        Often it is most of them, or all instances would descend from a few and share their luck.
        """
        live = self._live_knobs(position)
        count = rng.integers(1, (len(live) if rng.random() < 0.5 else 5) + 1)
        turned = rng.choice(list(live), count, False).tolist()
        turned += [name for name in position if name not in live]
        return {**position, **{n: int(rng.integers(len(self.ladders[n].values))) for n in turned}}

    def plainer(self, position: Position, name: str) -> Iterator[Position]:
        """The positions with that knob nearer its plainest, the plainest first."""
        plain, rung = self.ladders[name].plain, position[name]
        for nearer in range(plain, rung, 1 if rung > plain else -1):
            yield {**position, name: nearer}

    def _live_knobs(self, position: Position) -> dict[str, float]:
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
        for j in range(DIMENSIONS):
            dead[f"direction{j}"] = j >= d or not k["gradient_noise"]
            for kind in range(KINDS):
                dead[f"weight{kind}{j}"] = dead[f"offset{kind}{j}"] = kind >= kinds or j >= d
        return {
            name: ATTENTION.get(name, 2 / math.sqrt(kinds * d) if name[-1].isdigit() else 1)
            for name, ladder in self.ladders.items()
            if len(ladder.values) > 1 and not dead.get(name)
        }

    def instance(self, position: Position, seed: int) -> Experiment:
        k = self._values(position)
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
        if not self._options.plain:
            protocol = protocol.model_copy(update=self._options.options())
        key = tuple(position[name] for name in _PROBLEM_KNOBS)
        if key not in self._problems:  # most moves change only the protocol
            draft = Config.model_construct(
                objective=self._objective(k), protocol=protocol, dtype="float64", device="cpu"
            )
            self._problems[key] = Experiment(draft)
        experiment = self._problems[key].varied(protocol, 0)
        objective = experiment.config.objective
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
        schedule = self._options.local_lr_schedule
        return {
            "local_lr": eta_l,
            "server_lr": self._limit("eta_g", s, eta_g),
            "blur": k["blur"] / (eta_l * max(schedule.peak if schedule else 1, 1)),
            "clip_norm": k["clip"] * _power_below(s.tau * gradient),
        }

    def _limit(self, symbol: str, s: theory.Setting, otherwise: float) -> float:
        limits = [a for a in self._assumes if isinstance(a, StepLimit) and a.symbol == symbol]
        # A limit of 0 comes from a constant that this problem lacks, and is rejected later.
        return min([otherwise, *(value for a in limits if (value := a.limit(s)) > 0)])


def _power_below(value: float) -> float:
    return math.ldexp(1, math.frexp(value)[1] - 1)

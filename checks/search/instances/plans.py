"""The discrete choices of an instance. Those of one plan run together, in one call."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hypothesis import strategies as st
from numpy.random import Generator

from fedbound import theory
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.given import CHOICES, SIZES, Given
from fedbound.sim.compute.selection import kept_entries
from fedbound.theory.assumptions import Condition

Plan = Mapping[str, Any]  # a value for each knob, and `pins`: real settings that are fixed

KINDS = 4  # of client
LARGEST = {"N": 4096, "P": 4096, "T": 512, "Q": 512, "d": 512}
_MOST_CYCLIC, _MOST_COUPLED = 16, 4  # coordinates
OWN_WEIGHTS = "", "centres", "slopes"  # ways of being alike that leave the curvatures apart
_FEW = [1] * 10 + [2] * 8 + [3] * 4 + [4] * 3

# Each knob's values, the plainest first and each as often as it should be drawn. A counterexample
# is simplified in this order.
KNOBS: dict[str, Sequence[Any]] = {
    "noise": [False, False, False, True],
    "gradient_noise": [0, 0, 0, 0, 0, 2, 2, 3],  # how many values it takes
    "everyone": [True, True, True, False, False],  # P = N
    "T": [*_FEW, 5, 6, 8, 8, 12, 16, 24, 32],
    "N": [*_FEW, 2, 2, 3, 4, 5, 6, 8, 8, 12, 16, 16, 32, 64, 64, 100, 256, 1024, 4096],
    "P": [*_FEW, 6, 8, 16, 32, 100, 1024, 4095],
    "kinds": [1, 1, 2, 2, 2, 2, 3, KINDS],
    "d": [*_FEW, 2, 2, 6, 8, 16, 64],
    "Q": [*_FEW, 2, 5, 6, 8, 8, 16, 24, 32, 32, 64, 64, 100, 256],
    "sparsity": [0.0, 0.0, 0.0, 0.0, 0.25, 0.5, 0.5, 0.75, 0.999],
    "blur": [False, False, True],
    "clipped": [False, True, True, True],
    "coupled": [False, True],
    "tilted": ["", "", "", "", "gently", "steeply", "steeply", "lopsided", "lopsided"],
    "stationary": [False, False, True],  # the start is, or nearly, so that other terms show
    "ridge": [False] * 3 + [True],
    "skewed": [False, True, True],  # the gradient noise
    "rare": [0, 0, 0, 0.46, 0.25, 0.1, 1e-9, 1e-9],  # the share of all kinds but the last; 0: equal
    "heavy": [1],  # the weight in f of a client of the first kind, against the others'
    "convex": [True, False],
    "alike": [""] * 4
    + ["weights", "all but tilts", "all but tilts", "cyclic", "centres", "slopes"],
    "shape": ["huber", "huber", "huber", "quadratic", "quadratic", "cosine"],
    **CHOICES,
    "split": [False, False, False, True],  # x is two tensors
    "scaled": [False, True],  # L and the lengths are not 1
    "server": [False, True],  # η_g is not 1
    "per_step": [False, True],  # η_l is in units of 1/(QL), not 1/L
}

# These change an instance's numbers, and not the shape of its run. Plans that differ only in them
# are *forms* of one another, and can share a call.
_OF_FORM = ["clipped", "tilted", "stationary", "ridge", "skewed", "convex", "alike"]
_OF_FORM += ["scaled", "server", "per_step"]

_SWITCHES = {
    "sigma": "noise",
    "sigma_l": "gradient_noise",
    "lam": "blur",
    "kappa": "sparsity",
    "P": "everyone",
    "T": "T",
    "eta_g": "server",
}

# The values at which an assumption is met. Any other assumption is a black box.
ALLOWED: dict[Condition, dict[str, Sequence[Any]]] = {
    theory.SMOOTH: {},
    theory.BOUNDED_BELOW: {},
    theory.BOUNDED_VARIANCE: {},
    theory.BOUNDED_GRADIENT: {"shape": ["huber", "huber", "cosine"], "ridge": [False]},
    theory.CONVEX: {"shape": ["huber", "huber", "quadratic"], "convex": [True]},
    theory.STRONGLY_CONVEX: {"shape": ["huber", "quadratic"], "convex": [True], "ridge": [True]},
    theory.EXACT_GRADIENTS: {"gradient_noise": [0]},
    theory.EVERYONE: {"everyone": [True]},
    theory.IDENTICAL: {"kinds": [1]},
    theory.FIXED_SIZE: {"sampling": ["fixed"]},
    theory.POISSON: {"sampling": ["poisson"], "everyone": [True, False, False, False, False]},
    theory.CLIENT_NOISE: {"noise_at": ["clients"]},
    theory.NO_MASK: {"sparsity": [0.0]},
    theory.NO_BLUR: {"blur": [False]},
    theory.MAGNITUDE_SCORE: {"score": ["magnitude"]},
    theory.UNGATED: {"gate": ["always"]},
    theory.GATED: {"gate": ["outside"], "blur": [True]},
}


def implied(given: Given) -> Iterator[dict[str, Sequence[Any]]]:
    """The knobs' values that fixed settings leave."""
    yield {name: [given[name]] for name in (*SIZES, *CHOICES) if name in given}
    yield {_SWITCHES[name]: [bool(given[name])] for name in ("sigma", "lam") if name in given}
    if "P" in given:
        yield {"everyone": [given.get("N") == given["P"]]}
    if "kappa" in given:
        yield {"sparsity": [round(1 - given["kappa"], 12)], "split": [False]}
    if given.get("S") == math.inf:
        yield {"noise": [False]}
    if given.get("mu", -1) >= 0:
        yield ALLOWED[theory.STRONGLY_CONVEX if given["mu"] else theory.CONVEX]
    if given.get("L") == 0:
        yield {"tilted": ["gently"], "shape": ["huber"]}
    if "G" in given:
        yield ALLOWED[theory.BOUNDED_GRADIENT]
    if given.get("sigma_l") == 0:
        yield ALLOWED[theory.EXACT_GRADIENTS]
    if given.get("sigma_g") == 0:
        yield {"kinds": [1]}
    if given.get("zeta_star") == 0:
        yield {"alike": ["centres"]}
    if given.keys() & {"eta_l", "S", "lam"} and given.get("S") != math.inf:
        yield {"scaled": [True]}


class Plans:
    """The knobs, narrowed to what a claim assumes and is given."""

    def __init__(self, claim: Claim):
        self.given, self.knobs, self._bounded = claim.given, dict(KNOBS), claim.hides_constant
        self._one_curvature = theory.BOUNDED_VARIANCE in claim.assumes or "sigma_g" in self.given
        if claim.per != "run" and not claim.algorithm.name:  # any x is a start
            self.knobs["T"] = [1] * 40 + [*KNOBS["T"]]
        if claim.expectation:  # which says nothing more of an instance with no randomness
            self.knobs["everyone"] = [True, True, False, False, False]
        if claim.algorithm.name:  # its state takes some rounds to build up
            self.emphasise(["T"])
        narrowings = [ALLOWED.get(condition, {}) for condition in claim.assumes]
        cohorts = claim.algorithm.options.cohorts
        if cohorts in ("weighted", "replacement"):
            self.knobs["heavy"] = [1, 3, 1 / 3, 16, 1 / 16, 1024]
        if cohorts in ("replacement", "cyclic"):
            narrowings.append(ALLOWED[theory.FIXED_SIZE])
        self.knobs |= claim.algorithm.ladders()
        self._narrowed: set[str] = set()
        for allowed in *narrowings, *implied(self.given):
            for name, values in allowed.items():
                both = name in self._narrowed and [v for v in values if v in self.knobs[name]]
                self.knobs[name] = both or values
                self._narrowed.add(name)
        self.free = [name for name, values in self.knobs.items() if len(set(values)) > 1]

    def emphasise(self, settings: Iterable[str]) -> None:
        """A bound that mentions a setting is most likely wrong where that is switched on."""
        self.favour(sorted({_SWITCHES[name] for name in settings if name in _SWITCHES}))

    def favour(self, knobs: Iterable[str]) -> None:
        """Triple the odds of each knob's being off its plainest."""
        for knob in knobs:
            plainest, *_ = values = self.knobs[knob]
            self.knobs[knob] = [*values, *[v for v in values if v != plainest] * 2]

    def strategy(self) -> st.SearchStrategy[Plan]:
        knobs = {name: st.sampled_from(values) for name, values in self.knobs.items()}
        return st.fixed_dictionaries(knobs).map(self.settled)

    def drawn(self, name: str, rng: Generator) -> Any:
        return self.knobs[name][int(rng.integers(len(self.knobs[name])))]

    def fresh(self, rng: Generator) -> Plan:
        plan = {name: self.drawn(name, rng) for name in self.knobs}
        if not plan["everyone"] and "N" in self.free:
            thin = min(plan["P"] * int(rng.choice([4, 10, 64])), LARGEST["N"])
            plan["N"] = thin if rng.random() < 0.4 else max(plan["N"], 2)
        idle = plan["sparsity"] if plan["d"] == 1 else plan["d"] > _MOST_COUPLED and plan["coupled"]
        if idle and "d" in self.free and rng.random() < 0.7:  # the switch would have no effect
            plan["d"] = int(rng.integers(2, _MOST_COUPLED + 1))
        return self.settled(plan)

    def near(self, plan: Plan, rng: Generator) -> Plan:
        """A knob or two turned. A size moves by a step or a factor, so any can be reached."""
        turnable = self.free + [name for name in self.free if name in LARGEST] * 3
        for _ in range(20 if turnable else 0):
            moved = dict(plan)
            for name in (turnable[k] for k in rng.integers(len(turnable), size=rng.integers(1, 4))):
                moved[name] = self.drawn(name, rng)
                if name in LARGEST and rng.random() < 0.8:
                    n = plan[name]
                    size = [n + 1, n - 1, 2 * n, 2 * n, 4 * n, 16 * n, n // 2][rng.integers(7)]
                    moved[name] = min(max(size, 1), LARGEST[name])
            if self.essence(moved := self.settled(moved)) != self.essence(plan):  # type: ignore[assignment]
                return moved
        return plan

    def forms(self, plan: Plan, count: int, rng: Generator) -> list[Plan]:
        """Up to so many others that can run beside it."""
        found, seen = list[Plan](), [self.essence(plan)]
        turnable = [name for name in _OF_FORM if name in self.free]
        for _ in range(2 * count):
            form = self.settled({**plan, **{name: self.drawn(name, rng) for name in turnable}})
            fits = all(form[name] == plan[name] for name in plan.keys() - _OF_FORM)
            if fits and (essence := self.essence(form)) not in seen:
                found.append(form)
                seen.append(essence)
            if len(found) == count:
                break
        return found

    def grown(self, plan: Plan, name: str, factor: int) -> Plan:
        """With that size so many times larger. A mask that kept one entry still does."""
        changes: dict[str, Any] = {name: min(plan[name] * factor, LARGEST[name])}
        if name == "P":
            changes["N"] = min(plan["N"] * factor, LARGEST["N"])
        if name == "d" and plan["sparsity"] and kept_entries(plan["d"], plan["sparsity"]) == 1:
            changes["sparsity"] = 0.999
        return self.settled({**plan, **{k: v for k, v in changes.items() if k in self.free}})

    def plainer(self, plan: Plan, name: str) -> Iterator[Plan]:
        """With that knob nearer its plainest, the plainest first."""
        values = [self.knobs[name][0]] * (name in self.free)
        if name in (*LARGEST, "kinds") and name in self.free:
            n = plan[name]
            values = sorted({k for k in (1, 2, n // 8, n // 2, n - n // 4, n - 1) if 0 < k < n})
        if name == "shape" and plan[name] != "cosine":
            values = [shape for shape in ["quadratic"] if shape in self.knobs[name]]
        for value in values:
            if self.essence(other := self.settled({**plan, name: value})) != self.essence(plan):
                yield other

    def settled(self, plan: Plan) -> Plan:
        """With its knobs in agreement."""
        k, pins = dict(plan), {**plan.get("pins", {}), **self.given}
        for allowed in implied(pins) if len(pins) > len(self.given) else ():
            k |= {name: values[0] for name, values in allowed.items() if k[name] not in values}
        if k["alike"] == "cyclic" and "N" not in pins:
            k["N"] = max(k["N"], k["d"])
        if "P" in pins and "N" not in pins:
            k["N"] = max(k["N"], k["P"])
        elif "P" not in pins:
            k["P"] = k["N"] if k["everyone"] else min(k["P"], max(k["N"] - 1, 1))
        if "kappa" in pins and "d" not in pins:  # the nearest d of which that share can be kept
            fits = (
                d for d in range(k["d"], 10**4) if abs(d * pins["kappa"] % 1 - 0.5) > 0.5 - 1e-9
            )
            k["d"] = next(fits, k["d"])
        k["kinds"] = min(k["kinds"], k["N"], KINDS)
        if k["alike"] == "cyclic":  # each kind stands out in a coordinate of its own
            few = k["d"] <= min(k["N"], _MOST_CYCLIC) and "kinds" in self.free
            k["kinds"], k["alike"] = (k["d"], "cyclic") if few else (k["kinds"], "")
        if k["alike"] == "all but tilts":
            k["tilted"] = k["tilted"] or "gently"
        if self._one_curvature and k["shape"] == "quadratic" and k["alike"] in OWN_WEIGHTS:
            k["alike"] = "weights"
        if k["alike"] == "centres" and k["kinds"] > 1:  # the clients share a minimiser
            k["tilted"], k["stationary"] = "", False
        k["stationary"] &= bool(k["kinds"] > 1 or k["noise"] or k["gradient_noise"])
        k["clipped"] = k["clipped"] or k["noise"]
        return k | {"pins": pins, "bounded": self._bounded}

    @staticmethod
    def essence(plan: Plan) -> dict[str, Any]:
        """The knobs that have an effect."""
        masked = kept_entries(plan["d"], plan["sparsity"]) < plan["d"]
        dead = {
            "everyone": True,
            "clipped": "S" in plan["pins"],
            "gate": not plan["blur"],
            "score": not masked,
            "split": plan["d"] == 1,
            "noise_at": not plan["noise"],
            "sampling": plan["P"] == plan["N"],
            "coupled": plan["d"] == 1,
            "skewed": not plan["gradient_noise"],
            "rare": plan["kinds"] in (1, plan["N"]),
            "alike": plan["kinds"] == 1,
            "heavy": plan["kinds"] == 1,
        }
        return {name: value for name, value in plan.items() if not dead.get(name)}


def copies(plan: Plan) -> list[int]:
    clients, kinds = plan["N"], plan["kinds"]
    if not plan["rare"]:
        return [(clients + k) // kinds for k in range(kinds)]
    few = max(1, int(plan["rare"] * clients / max(kinds - 1, 1)))
    return [few] * (kinds - 1) + [clients - few * (kinds - 1)]

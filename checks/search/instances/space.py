"""The plans that a claim allows, as a Hypothesis strategy. Every plan is drawn from it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import hypothesis
from hypothesis import strategies as st
from numpy.random import Generator

from fedbound import theory
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.derived import ASSUMPTIONS
from fedbound.checks.judging.given import CHOICES, SIZES, Given
from fedbound.checks.search.instances.batch import protocol_of
from fedbound.checks.search.instances.plan import KINDS, KNOBS, LARGEST, Plan
from fedbound.checks.search.instances.states import vector_states
from fedbound.sim.algorithm.user.contents import names_in
from fedbound.sim.compute.selection import kept_entries
from fedbound.sim.functions.classes import CLASSES
from fedbound.sim.functions.shapes import SHAPES
from fedbound.theory.assumptions import Condition, StepLimit

_MOST_CYCLIC, _MOST_COUPLED = 16, 4  # coordinates
_EXAMPLES, _PLANS_IN_EACH = 7, 12  # Hypothesis spends more on an example than on a plan in it
_SIGMAS = [2 ** (k / 2) for k in (0, *range(-8, 17), *range(-2, 7))]
_DELTAS = 1e-5, 1e-5, 1e-5, 1e-2, 0.3, 1e-9, 1e-12
_TELLING_LENGTH = 7  # of a model, which a state of a fixed size is unlikely to share
# The knob that switches each setting on.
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
    **{assumption: {} for assumption in ASSUMPTIONS.values()},  # `Space` adds their shapes
    theory.PRIVATE: {"noise": [True]},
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
    """Yield the values of the knobs that a claim's fixed settings leave."""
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


class Space:
    """The knobs' values, narrowed to what a claim assumes and is given.

    Attributes:
        values: For each knob and option, its values as `Plan` declares them.
        free: The knobs and options that have more than one value.
    """

    def __init__(self, claim: Claim, rng: Generator):
        self._given, self._rng, self._drawn = claim.given, rng, list[Plan]()
        self._one_curvature = theory.BOUNDED_VARIANCE in claim.assumes or "sigma_g" in claim.given
        self.values: dict[str, Sequence[Any]] = {**KNOBS, **claim.algorithm.ladders()}
        if claim.expectation:  # which says nothing more of an instance with no randomness
            self.values["everyone"] = [True, True, False, False, False]
        narrowings = [ALLOWED.get(condition, {}) for condition in claim.assumes]
        cohorts = claim.algorithm.options.cohorts
        if cohorts in ("weighted", "replacement"):
            self.values["heavy"] = [1, 3, 1 / 3, 16, 1 / 16, 1024]
        if cohorts in ("replacement", "cyclic"):
            narrowings.append(ALLOWED[theory.FIXED_SIZE])
        if claim.algorithm.options.grouped:
            narrowings.append(ALLOWED[theory.POISSON])
        if claim.algorithm.options.correlated:
            narrowings.append({"noise_at": ["server"]})
        narrowed = set[str]()
        for allowed in *narrowings, *implied(claim.given):
            for knob, values in allowed.items():
                both = knob in narrowed and [v for v in values if v in self.values[knob]]
                self.values[knob] = both or values
                narrowed.add(knob)
        self._allow_classes(claim)
        self._allow_guarantees(claim)
        self._state_counts = self._allow_states(claim) if claim.start == "any" else (0, 0)
        self.free = [knob for knob, values in self.values.items() if len(set(values)) > 1]
        builds_up = claim.algorithm.name and not any(self._state_counts)  # its state, over rounds
        self._favoured = {"T"} if builds_up or claim.per == "run" else set[str]()
        if any(isinstance(a, StepLimit) and a.symbol == "eta_g" for a in claim.assumes):
            self._favoured.add("server")

    def _allow_classes(self, claim: Claim) -> None:
        """Let about half of the plans have a shape that a class of the claim's brings."""
        usual, given = self.values["shape"], claim.given
        if "quadratic" not in usual:  # gradients are bounded
            return
        smooth, convex = theory.SMOOTH in claim.assumes or "L" in given, "cosine" not in usual
        for one in CLASSES:
            if ASSUMPTIONS[one.name] in claim.assumes or any(
                c.name in given for c in one.constants
            ):
                fitting = [
                    name
                    for name, shape in one.shapes.items()
                    if (shape.smooth or not smooth) and (shape.curvatures[0] >= 0 or not convex)
                ]
                self.values["shape"] = [*self.values["shape"], *fitting * len(usual)]

    def _allow_guarantees(self, claim: Claim) -> None:
        """Vary σ and δ from plan to plan, if the claim's code or its helpers' names ε or δ."""
        tests = (a.limit if isinstance(a, StepLimit) else a.test for a in claim.assumes)
        roots = [root for root in (claim.compare, *tests) if isinstance(root, FunctionType)]
        if theory.PRIVATE in claim.assumes or names_in(*roots) & {"epsilon", "delta"}:
            self.values |= {"sigma": _SIGMAS, "delta": _DELTAS}
            self.values["noise"] = [True] * 7 * (True in self.values["noise"]) + [
                *self.values["noise"]
            ][:1]

    def _allow_states(self, claim: Claim) -> tuple[int, int]:
        """Let plans draw the first states, and return how many the server and a client have."""
        servers, clients = vector_states(protocol_of(claim, Plan()), _TELLING_LENGTH)
        if servers or clients:
            tied = "tied" if set(servers) & set(clients) else "drawn"
            self.values["states"] = ["own", *["drawn", tied] * 4]
        if clients and set(self.values["kinds"]) == {1}:  # one function, but many states
            self.values |= {"kinds": KNOBS["kinds"], "alike": ["all"]}
        elif clients:
            self.values["alike"] = [*self.values["alike"], "all"]
        return len(servers), len(clients)

    def emphasise(self, settings: Iterable[str]) -> None:
        """Switch these settings on more often: a bound is most likely wrong in what it mentions."""
        if new := {_SWITCHES[name] for name in settings if name in _SWITCHES} - self._favoured:
            self._favoured |= new
            self._drawn.clear()

    def strategy(self) -> st.SearchStrategy[Plan]:
        """Return the strategy of all plans. A favoured knob is off its plainest thrice as often."""
        knobs = []
        for knob in self.free:
            plainest, *_ = values = [*self.values[knob]]
            if knob in self._favoured:
                values += [value for value in values if value != plainest] * 2
            elif knob == "T":  # any round of a claim about one plain round could be the first
                values += [plainest] * 2 * len(values)
            knobs.append(st.sampled_from(values))
        # A cohort is often thin, and a mask or a coupling mostly gets a size at which it acts.
        thinning, few = st.sampled_from([0, 0, 0, 0, 4, 10, 64]), st.sampled_from([0, 2, 2, 3, 4])
        return st.tuples(thinning, few, *knobs).map(lambda drawn: self._plan(*drawn))

    def _plan(self, thinning: int, few: int, *drawn: Any) -> Plan:
        k = {knob: values[0] for knob, values in self.values.items()}
        k |= zip(self.free, drawn, strict=True)
        if not k["everyone"] and "N" in self.free:
            k["N"] = min(k["P"] * thinning, LARGEST["N"]) or max(k["N"], 2)
        idle = k["sparsity"] if k["d"] == 1 else k["coupled"] and k["d"] > _MOST_COUPLED
        if idle and few and "d" in self.free:
            k["d"] = few
        options = {path: k.pop(path) for path in self.values if path not in KNOBS}
        return self.consistent(Plan(**k, options=options))

    def draw(self) -> Plan:
        """Return the next plan that Hypothesis draws."""
        if not self._drawn:
            self._drawn = _examples(self.strategy(), int(self._rng.integers(2**63)))
        return self._drawn.pop()

    def crossed(self, plan: Plan, knobs: Iterable[str]) -> Plan:
        """Return the plan with these knobs as a newly drawn plan has them."""
        other = self.draw()
        return self.consistent(plan.turned(**{knob: other.value(knob) for knob in knobs}))

    def grown(self, plan: Plan, size: str, factor: int) -> Plan:
        """Return the plan with a size that many times larger. A mask of one entry stays so."""
        changes: dict[str, Any] = {size: min(plan.value(size) * factor, LARGEST[size])}
        if size == "P":
            changes["N"] = min(plan.N * factor, LARGEST["N"])
        if size == "d" and plan.sparsity and kept_entries(plan.d, plan.sparsity) == 1:
            changes["sparsity"] = max(KNOBS["sparsity"])
        return self.consistent(plan.turned(**{k: v for k, v in changes.items() if k in self.free}))

    def simpler(self, plan: Plan, knob: str) -> Iterator[Plan]:
        """Yield the plan with a knob nearer its plainest value, the plainest first."""
        values = [self.values[knob][0]]
        if knob in (*LARGEST, "kinds"):
            n = plan.value(knob)
            values = sorted({k for k in (1, 2, n // 8, n // 2, n - n // 4, n - 1) if 0 < k < n})
        if knob == "shape" and plan.shape != "cosine":
            values = [shape for shape in ["quadratic"] if shape in self.values[knob]]
        for value in values if knob in self.free else ():
            other = self.consistent(plan.turned(**{knob: value}))
            if other.in_effect() != plan.in_effect():
                yield other

    def consistent(self, plan: Plan) -> Plan:
        """Return the plan with its knobs in agreement with each other, and with its pins."""
        k = SimpleNamespace(**vars(plan))
        k.state_counts = self._state_counts
        k.pins = pins = {**plan.pins, **self._given}
        for allowed in implied(pins) if len(pins) > len(self._given) else ():
            vars(k).update({n: v[0] for n, v in allowed.items() if getattr(k, n) not in v})
        vars(k).update(
            {n: v for n, v in SHAPES[k.shape].search_with.items() if v in self.values[n]}
        )
        if k.alike == "cyclic" and "N" not in pins:
            k.N = max(k.N, k.d)
        if "P" not in pins:
            k.P = k.N if k.everyone else min(k.P, max(k.N - 1, 1))
        elif "N" not in pins:
            k.N = max(k.N, k.P)
        if "kappa" in pins and "d" not in pins:  # the nearest d of which that share can be kept
            fits = (d for d in range(k.d, 10**4) if abs(d * pins["kappa"] % 1 - 0.5) > 0.5 - 1e-9)
            k.d = next(fits, k.d)
        k.kinds = min(k.kinds, k.N, KINDS)
        if k.alike == "cyclic":
            few = k.d <= min(k.N, _MOST_CYCLIC) and "kinds" in self.free
            k.kinds, k.alike = (k.d, "cyclic") if few else (k.kinds, "")
        if k.alike == "all but tilts":
            k.tilted = k.tilted or "gently"
        if self._one_curvature and k.shape == "quadratic" and k.alike in ("", "centres", "slopes"):
            k.alike = "weights"  # or σ_g would be infinite
        if k.alike == "centres" and k.kinds > 1:
            k.tilted, k.stationary = "", False
        k.stationary &= bool(k.kinds > 1 or k.noise or k.gradient_noise or k.states != "own")
        k.clipped = k.clipped or k.noise
        return Plan(**vars(k))


def _examples(strategy: st.SearchStrategy[Plan], seed: int) -> list[Plan]:
    examples: list[list[Plan]] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_EXAMPLES,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.lists(strategy, min_size=_PLANS_IN_EACH, max_size=_PLANS_IN_EACH))
    def keep(plans: list[Plan]) -> None:
        examples.append(plans)

    keep()
    simplest, *others = examples  # Hypothesis always begins with one plan, many times over
    return [plan for plans in others for plan in plans] or simplest

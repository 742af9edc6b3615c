"""From a claim's sides to a reading: exactly where that is possible, else with an interval."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from fedbound.checks import statistics
from fedbound.checks.claim import Claim, Comparison, at_most
from fedbound.checks.evidence import Array, Evidence, Measurements
from fedbound.checks.sides import Sides
from fedbound.sim.quantities import NOISY
from fedbound.theory.setting import Setting, Terms

Outcome = Literal["kept", "suspect", "broken", "too few draws"]
Method = Literal[
    "path by path", "exact expectation", "sampled", "sampled along the run", "sequence"
]


@dataclass(frozen=True, kw_only=True)
class Tally:
    """Sums [row, draw, cell], where each cell is one assertion and draws are independent.

    The rows are the cell's probability mass, then the rounding allowance, the left side and each
    term of the right side, all weighted by that mass.
    """

    sums: Array
    names: tuple[str, ...]
    method: Method
    equality: bool
    swing: float


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What one body of evidence says about a claim, with the sides of its worst cell."""

    outcome: Outcome
    method: Method
    equality: bool
    lhs: float
    terms: dict[str, float]
    margin: float  # half-width of the 99.9% interval for lhs − rhs; 0 if exact
    cases: int  # cells if exact, else draws
    score: float  # (lhs − rhs) over the size of both, at the interval's safe end; in [−1, 1]
    surprise: float  # the largest (lhs − rhs) over its margin, so over 1 if suspect; 0 if exact
    tightness: float | None  # the largest lhs/rhs
    sure_tightness: float | None  # the same, at the interval's lower end
    signed: bool  # some right side is negative, so that a ratio means nothing
    sequence: list[dict[str, float]] = field(default_factory=list)

    @property
    def rhs(self) -> float:
        return sum(self.terms.values())


def tally(claim: Claim, evidence: Evidence, sides: Sides) -> Tally:
    rows = (np.ones(()), sides.rounding, sides.lhs, *sides.terms.values())
    sums = np.stack([np.where(sides.cases, row, 0) for row in rows])
    few_runs = evidence.blocks < statistics.FEWEST_DRAWS
    method = _method(claim, evidence, sides.reads)
    if claim.per == "run" and method == "sampled" and few_runs:
        method, sums = "sampled along the run", sums.mean(1, keepdims=True)
    elif claim.per == "run":
        sums = sums.mean(2, keepdims=True)
    if method in ("exact expectation", "sampled"):
        weighted = sums * evidence.weights[:, None, None, None]
        sums = weighted.reshape(len(rows), evidence.blocks, -1, *sums.shape[2:]).sum(2)
    if method in ("path by path", "exact expectation"):
        sums = sums.reshape(len(rows), 1, -1)
    else:
        sums = _pooled(sums, evidence)
    return Tally(
        sums=sums,
        names=tuple(sides.terms),
        method=method,
        equality=sides.equality,
        swing=sides.swing * sides.cases.shape[2],
    )


def _method(claim: Claim, evidence: Evidence, reads: frozenset[str]) -> Method:
    if not claim.expectation:
        return "path by path"
    carries_over = claim.per == "run" and evidence.setting.T > 1
    noisy = evidence.setting.sigma > 0 and (carries_over or reads & NOISY)
    return "exact expectation" if evidence.enumerated and not noisy else "sampled"


def _pooled(sums: Array, evidence: Evidence) -> Array:
    """Each block and round is a draw. Clients of one cohort are not independent, so they add up.

    A round's expectation is given its start, so the rounds of a run form a martingale.
    """
    together = sums.sum(3, keepdims=True)
    if evidence.enumerated and sums.shape[3] > 1:
        together = np.concatenate([together, sums], axis=3)
    draws = together.reshape(len(sums), sums.shape[1] * sums.shape[2], -1)
    return draws[:, draws[0].any(1)]


def merge(tallies: Sequence[Tally]) -> Tally:
    """The draws of several independent tallies of one instance."""
    sums = np.concatenate([part.sums for part in tallies], axis=1)
    return replace(tallies[0], sums=sums, swing=max(part.swing for part in tallies))


def read(counted: Tally) -> Reading:
    sums = counted.sums[:, :, counted.sums[0].any(0)]
    draws, mass = sums.shape[1], sums[0].mean(0)
    rounding, lhs, *terms = sums[1:].mean(1) / mass
    rhs = np.sum(terms, axis=0)
    sampled = counted.method.startswith("sampled")
    margin = sure_margin = np.zeros_like(lhs)
    if sampled:
        differences = sums[2] - sums[3:].sum(0)
        margin = statistics.student_margin(differences) / mass
        sure_margin = statistics.bernstein_margin(differences, counted.swing) / mass
    excess = (np.abs(lhs - rhs) if counted.equality else lhs - rhs) - rounding

    size = np.abs(lhs) + np.abs(terms).sum(0)
    telling = size > 10 * rounding
    scores = np.where(telling, (excess - margin) / np.where(telling, size, 1), -1).clip(-1, 1)
    outcome: Outcome = "kept"
    candidates = np.ones_like(telling)
    if sampled and draws < statistics.FEWEST_DRAWS:
        outcome = "too few draws"
    elif (excess > sure_margin).any() and counted.method != "sampled along the run":
        outcome, candidates = "broken", excess > sure_margin
    elif (excess > margin).any():
        outcome, candidates = "suspect", excess > margin
    worst = int(np.where(candidates, scores, -2).argmax())
    score = round(float(scores[worst]), 9)
    if counted.equality and telling[worst]:  # an equality has no slack to steer by
        score = max(score, 0.0)

    positive = rhs > 100 * rounding
    ratios = np.stack([lhs, lhs - rounding - margin])[:, positive] / rhs[positive]
    tightness = ratios.max(1).clip(min=0).tolist() if positive.any() else [None, None]
    return Reading(
        outcome=outcome,
        method=counted.method,
        equality=counted.equality,
        lhs=float(lhs[worst]),
        terms={name: float(term[worst]) for name, term in zip(counted.names, terms, strict=True)},
        margin=float(margin[worst]),
        cases=draws if sampled else len(lhs),
        score=score,
        surprise=float((excess / np.where(margin > 0, margin, np.inf)).max()),
        tightness=tightness[0],
        sure_tightness=tightness[1],
        signed=bool((rhs < -rounding - margin).any()),
    )


def says_nothing(claim: Claim) -> Claim:
    """The claim that `claim`'s bound is never below its trivial one: vacuity, made testable."""

    def compare(m: Measurements, s: Setting) -> Comparison:
        sides = claim.compare(m, s)
        if sides.trivial is None:
            return at_most(0, 0, where=False)
        trivial = Terms(sides.trivial).total if isinstance(sides.trivial, dict) else sides.trivial
        return at_most(trivial, sides.rhs, where=sides.where)

    return replace(claim, compare=compare)

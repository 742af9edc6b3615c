"""Grouping a claim's cases into assertions, and into independent draws of each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedbound.checks.judging import statistics
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.evidence import Array, Evidence
from fedbound.checks.judging.sides import Sides

_LARGEST_TALLY = 2**26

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


def tally(claim: Claim, evidence: Evidence, sides: Sides) -> Tally:
    sums = _rows(sides)
    few_runs = evidence.blocks < statistics.FEWEST_DRAWS
    method = _method(claim, evidence, sides.noisy)
    if claim.per == "run" and method == "sampled" and few_runs:
        method, sums = "sampled along the run", sums.mean(1, keepdims=True)
    elif claim.per == "run":
        sums = sums.mean(2, keepdims=True)
    if method in ("exact expectation", "sampled"):
        weighted = sums * evidence.weights[:, None, None, None]
        sums = weighted.reshape(len(sums), evidence.blocks, -1, *sums.shape[2:]).sum(2)
        if evidence.kinds is not None and sums.shape[3] > 1:  # a slot alone is an order statistic
            sums = np.add.reduceat(sums, evidence.kinds, axis=3)
    if method in ("path by path", "exact expectation"):
        sums = sums.reshape(len(sums), 1, -1)
    else:
        sums = _pooled(sums, evidence)
    return Tally(
        sums=sums,
        names=tuple(sides.terms),
        method=method,
        equality=sides.equality,
        swing=sides.swing * sides.cases.shape[2],
    )


def narrower_tallies(whole: Tally, evidence: Evidence, sides: Sides) -> Iterator[Tally]:
    """A stored run by round and by client, since its overall mean can hide a violation in one."""
    sums = _rows(sides)
    rows, replicates, rounds, slots, steps = sums.shape
    if replicates >= statistics.FEWEST_DRAWS:
        yield replace(whole, sums=sums.sum(3).reshape(rows, replicates, -1))
    shape = (rows, replicates, rounds, evidence.setting.N, steps)
    if slots > 1 and evidence.clients is not None and math.prod(shape) <= _LARGEST_TALLY:
        by_client = np.zeros(shape)
        r, t, slot = np.nonzero(evidence.present[..., 0])
        by_client[:, r, t, evidence.clients[r, t, slot]] = sums[:, r, t, slot]
        yield replace(whole, sums=by_client.reshape(rows, replicates * rounds, -1))


def _rows(sides: Sides) -> Array:
    rows = (np.ones(()), sides.rounding, sides.lhs, *sides.terms.values())
    return np.stack([np.where(sides.cases, row, 0) for row in rows])


def _method(claim: Claim, evidence: Evidence, reads_noise: bool) -> Method:
    if not claim.expectation:
        return "path by path"
    searched = evidence.clients is None  # any claim can read a later round, and so earlier noise
    carries_over = (claim.per == "run" or searched) and evidence.setting.T > 1
    noisy = evidence.noised and (carries_over or reads_noise)
    return "exact expectation" if evidence.enumerated and not noisy else "sampled"


def _pooled(sums: Array, evidence: Evidence) -> Array:
    """Each block is a draw. Clients of one cohort are not independent, so they add up.

    A round's expectation is given its start, so the rounds of a stored run form a martingale,
    and each is a draw. In the search, which has blocks to spare, each is a cell.
    """
    together = sums.sum(3, keepdims=True)
    if evidence.enumerated and sums.shape[3] > 1:  # slot i is client i, or kind i
        together = np.concatenate([together, sums], axis=3)
    if evidence.clients is None:
        return together.reshape(len(sums), sums.shape[1], -1)
    return together.reshape(len(sums), sums.shape[1] * sums.shape[2], -1)


def merge(tallies: Sequence[Tally]) -> Tally:
    """The draws of several independent tallies of one instance."""
    sums = np.concatenate([part.sums for part in tallies], axis=1)
    return replace(tallies[0], sums=sums, swing=max(part.swing for part in tallies))

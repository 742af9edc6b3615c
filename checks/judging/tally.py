"""Grouping a claim's cases into assertions, and into independent draws of each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from fedbound.checks.judging import statistics
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.evidence import Array, Evidence
from fedbound.checks.judging.ranges.floors import Floors, floors_of, leading_blocks
from fedbound.checks.judging.ranges.reach import Reach, reach_of
from fedbound.checks.judging.sides import Sides
from fedbound.sim.config.options import Options

_LARGEST_TALLY = 2**26
_BLOCKS_FOR_REACH = 8

Method = Literal[
    "path by path",
    "exact expectation",
    "sampled",
    "sampled along the run",
    "sequence",
    "fitted rate",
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
    reach: Reach
    floors: Floors | None = None  # without which no sample refutes


def tally(claim: Claim, evidence: Evidence, sides: Sides, prove: bool = True) -> Tally:
    """Without `prove` it is much cheaper, but is only good for raising a suspicion."""
    method, stored = _method(claim, evidence, sides.noisy), evidence.clients is not None
    reach: Reach = "any round" if sides.averaged else "own round"
    prove = prove and not sides.averaged  # an estimate within a side is shared by all the draws
    may_read_noise = prove and stored and claim.expectation and evidence.noised
    # The ranges assume chances that ignore the noise.
    by_block = evidence.weights.reshape(evidence.blocks, -1)
    prove = prove and _has_ranges(claim.algorithm.options, evidence)
    prove = prove and bool((by_block == by_block[0]).all())
    if may_read_noise or (prove and method == "sampled"):
        some = leading_blocks(evidence, _BLOCKS_FOR_REACH)
        reach = reach_of(claim, some, sides.cases.any((0, 2, 3)))
        if evidence.traced_range and evidence.setting.algorithm and evidence.setting.T > 1:
            reach = "any round"  # only a trace knows its rules, and it is given the first start
        method = "sampled" if reach == "any round" else method
    if claim.per == "run" and method == "sampled" and evidence.blocks < statistics.FEWEST_DRAWS:
        method = "sampled along the run"
    pool = partial(_pooled, claim, method, stored and reach != "any round")
    sums, proved = pool(evidence, _rows(sides)), prove and method == "sampled"
    return Tally(
        sums=sums,
        names=tuple(sides.terms),
        method=method,
        equality=sides.equality,
        swing=sides.swing * sides.cases.shape[2],
        reach=reach,
        floors=floors_of(claim, evidence, sides, reach, sums, pool) if proved else None,
    )


def _has_ranges(options: Options, evidence: Evidence) -> bool:
    """Whether the proven ranges hold for these cohorts and this noise.

    They assume uniform cohorts, unless the cohorts are all listed. A stored run's rounds are pooled
    as draws with new noise, which correlated noise is not.
    """
    if evidence.correlated and evidence.clients is not None:
        return False
    listed = options.sampler in ("groups", "turns") and evidence.enumerated
    return options.sampler == "uniform" or listed


def narrower_tallies(
    whole: Tally, claim: Claim, evidence: Evidence, sides: Sides
) -> Iterator[Tally]:
    """A stored run by round and by client, since its overall mean can hide a violation in one."""
    if whole.reach == "any round":
        return
    sums = _rows(sides)
    rows, replicates, rounds, slots, steps = sums.shape
    floors = partial(floors_of, claim, evidence, sides, whole.reach)

    def by_round(_: Evidence, values: Array) -> Array:
        return values.sum(3).reshape(len(values), replicates, -1)

    def for_any_client(_: Evidence, depths: Array) -> Array:
        return np.tile(depths.max(3).reshape(len(depths), -1, steps), evidence.setting.N)

    if replicates >= statistics.FEWEST_DRAWS:
        part = by_round(evidence, sums)
        yield replace(whole, sums=part, floors=whole.floors and floors(part, by_round))
    shape = (rows, replicates, rounds, evidence.setting.N, steps)
    size = math.prod(shape) // rounds * evidence.setting.T  # also if these are some of the rounds
    if slots > 1 and evidence.clients is not None and size <= _LARGEST_TALLY:
        by_client = np.zeros(shape)
        r, t, slot = np.nonzero(evidence.present[..., 0])
        by_client[:, r, t, evidence.clients[r, t, slot]] = sums[:, r, t, slot]
        part = by_client.reshape(rows, replicates * rounds, -1)
        proven = whole.floors and floors(part, for_any_client, together=False)
        yield replace(whole, sums=part, floors=proven)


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


def _pooled(
    claim: Claim, method: Method, martingale: bool, evidence: Evidence, sums: Array
) -> Array:
    """From [row, replicate, round, client, step] to [row, draw, cell].

    Each block is a draw, and each round a cell, unless the rounds are taken as a `martingale`:
    a round's expectation is given its start. Clients of a cohort are not independent, so they add.
    """
    rows = len(sums)
    if claim.per == "run":
        sums = sums.mean(1 if method == "sampled along the run" else 2, keepdims=True)
    if method in ("exact expectation", "sampled"):
        weighted = sums * evidence.weights[:, None, None, None]
        sums = weighted.reshape(rows, evidence.blocks, -1, *sums.shape[2:]).sum(2)
        if evidence.kinds is not None and sums.shape[3] > 1:  # a slot alone is an order statistic
            sums = np.add.reduceat(sums, evidence.kinds, axis=3)
    if method in ("path by path", "exact expectation"):
        return sums.reshape(rows, 1, -1)
    together = sums.sum(3, keepdims=True)
    if evidence.enumerated and sums.shape[3] > 1:  # slot i is client i, or kind i
        together = np.concatenate([together, sums], axis=3)
    by_round = martingale or method == "sampled along the run"
    return together.reshape(rows, sums.shape[1] * (sums.shape[2] if by_round else 1), -1)


def merge(tallies: Sequence[Tally]) -> Tally:
    """The draws of several independent tallies of one instance."""
    if len(tallies) == 1:
        return tallies[0]
    floors = [part.floors for part in tallies if part.floors]
    return replace(
        tallies[0],
        sums=np.concatenate([part.sums for part in tallies], axis=1),
        swing=max(part.swing for part in tallies),
        floors=Floors.joined(floors) if len(floors) == len(tallies) else None,
    )

"""Proving a claim: which sizes to try, and what to make of their certificates.

An expectation about one round is proved given the round's start. If the claim relates several
rounds, or uses `m.expected`, it is proved given the run's start. A certificate says nothing of a
case in which a side is NaN or infinite.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from flint import fmpq

from fedbound.checks.judging.claim import Claim
from fedbound.checks.proofs.cases import (
    Size,
    Unprovable,
    is_whole,
    scope_in_words,
    traces,
    what_is_left,
)
from fedbound.checks.proofs.certificate import Certificate, Piece
from fedbound.checks.proofs.checker import Argument, is_plainly_positive
from fedbound.checks.proofs.instances import instance_of
from fedbound.checks.proofs.solving.arguments import Arguer, TooLarge, Work
from fedbound.checks.proofs.solving.certify import SURE
from fedbound.checks.proofs.tracing.claims import Trace
from fedbound.checks.proofs.tracing.settings import Case
from fedbound.sim.compute.devices import threads
from fedbound.sim.config.run import Config

_ONE = fmpq(1)
_NEARLY_ONE = 1.001  # a least factor up to which the claim may well hold as stated
_TOO_LARGE = "its program is too large for the work allowed"


class Effort(NamedTuple):
    """How far to go.

    Attributes:
        most_local_steps: The largest Q to list, if the claim leaves it free.
        most_steps: The largest T·Q to list, if it leaves T free and one round does not prove it.
        seconds: The modelled work of all the solving.
        ratio: Whether to find the least factor, and not only whether 1 will do.
        tidy: Whether to look for proofs that are short enough to read.
    """

    most_local_steps: int
    most_steps: int
    seconds: float
    ratio: bool = True
    tidy: bool = False


@dataclass
class Cell:
    """One program of a claim, with the arguments that have been found for it, by their factors."""

    case: Case
    trace: Trace
    arguer: Arguer
    arguments: dict[fmpq, Argument] = field(default_factory=dict)

    def piece(self, factor: fmpq) -> Piece | None:
        """Return an argument for this factor, if one is at hand."""
        program = self.arguer.program
        for own, argument in reversed(self.arguments.items()):
            if own == factor or (own < factor and is_plainly_positive(program)):
                return Piece(case=self.case, cell=program.cell, factor=str(own), argument=argument)
        return None

    def worst(self, low: float) -> list[Config]:
        """Return the solver's worst case as a real problem, if its factor is above `low`."""
        bracket = self.arguer.bracket(low, decide_only=low > 0)
        if bracket.instance.value <= low + SURE:
            return []
        return instance_of(self.trace, self.arguer.program, bracket.instance)

    def argue(self, factor: fmpq, tidy: bool = False) -> bool:
        """Look for an argument for this factor unless one is at hand, and return whether one is."""
        if (tidy or not self.piece(factor)) and (found := self.arguer.at_factor(factor, tidy)):
            self.arguments[factor] = found
        return self.piece(factor) is not None


@dataclass
class Attempt:
    """What came of proving a claim at a list of sizes.

    Attributes:
        clipped: As in `Case`.
        sizes: Those that have a certificate, at the `factor`.
        ratio: The least certified factor, if the sizes cover the whole claim.
        obstacle: Why the next size has none, or none at the factor 1.
        suspects: Real instances that the solver's worst cases suggest, with the worst first.
        traced: Whether any size could be traced.
        any_state: Whether it starts a round from states that the claim's runs may never reach.
    """

    claim: Claim
    clipped: bool
    sizes: list[Size] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    factor: fmpq = _ONE
    ratio: float = math.inf
    obstacle: str = ""
    suspects: list[Config] = field(default_factory=list)
    traced: bool = False
    any_state: bool = False

    @property
    def left_out(self) -> list[str]:
        return [*{words: None for cell in self.cells for words in cell.trace.settings.left_out}]

    @property
    def proved(self) -> bool:
        whole = bool(self.cells) and is_whole(self.claim, self.sizes, self.left_out)
        return whole and self.factor == 1

    @property
    def scope(self) -> str:
        covered = self.claim, self.sizes, self.left_out, self.factor
        return scope_in_words(*covered) if self.cells else ""

    @property
    def reason(self) -> str:
        left = what_is_left(self.claim, self.sizes, self.left_out) if self.cells else ""
        return "; ".join(filter(None, [self.obstacle, left]))

    @property
    def certificate(self) -> Certificate | None:
        pieces = [piece for cell in self.cells if (piece := cell.piece(self.factor))]
        sizes, factor = self.sizes, str(self.factor)
        return (
            Certificate(claim=self.claim.id, factor=factor, sizes=sizes, pieces=pieces)
            if pieces
            else None
        )

    @property
    def merit(self) -> tuple[bool, float, bool, int]:
        return self.proved, -self.ratio, self.factor == 1 and bool(self.cells), len(self.sizes)


def prove(claim: Claim, effort: Effort) -> Attempt:
    """Return the best of the ways to prove a claim. It raises nothing for one it cannot handle."""
    work, attempts = Work(effort.seconds), list[Attempt]()
    for clipped in [True] if "S" in claim.given else [True, False]:
        for sizes in _listings(claim, effort, clipped):
            attempts.append(attempt := Attempt(claim, clipped))
            with threads(1):
                _Prover(attempt, effort, work).list_sizes(sizes)
            if attempt.sizes == sizes and attempt.factor == 1 and not _may_be_loose(attempt):
                return _best(attempts)
            if sizes[0].T is None and attempt.traced and not attempt.any_state:
                break  # every round is a first round, so listing them would find the same
    return _best(attempts)


def _may_be_loose(attempt: Attempt) -> bool:
    """Return whether a listed run could have a lower ratio than one round from any state has."""
    return attempt.any_state and attempt.ratio < math.inf and "T" in attempt.claim.given


def _best(attempts: list[Attempt]) -> Attempt:
    """Of equals it takes one of whole runs, whose obstacle is not merely that it is too general."""
    best = max(reversed(attempts), key=lambda attempt: (attempt.merit, attempt.clipped))
    best.suspects = [one for attempt in [best, *attempts] for one in attempt.suspects]
    return best


def _listings(claim: Claim, effort: Effort, clipped: bool) -> Iterator[list[Size]]:
    """Yield the sizes for one round from any start, if that could do, and then for whole runs."""
    given = claim.given
    steps = [given["Q"]] if "Q" in given else range(1, effort.most_local_steps + 1)
    if claim.per != "run" and given.get("T") != 1:
        yield [Size(None, Q, clipped) for Q in steps]
    rounds = [given["T"]] if "T" in given else range(1, effort.most_steps + 1)
    sizes = sorted((Size(T, Q, clipped) for T in rounds for Q in steps), key=_steps_in)
    yield [sizes[0], *(size for size in sizes[1:] if _steps_in(size) <= effort.most_steps)]


def _steps_in(size: Size) -> int:
    return (size.T or 1) * size.Q


class _Prover:
    def __init__(self, attempt: Attempt, effort: Effort, work: Work):
        self._attempt, self._effort, self._work = attempt, effort, work

    def list_sizes(self, sizes: list[Size]) -> None:
        """Prove one size after another, up to the first that cannot be."""
        attempt, claim = self._attempt, self._attempt.claim
        for size in sizes:
            try:
                cells = self._cells(size)
                left_out = [words for cell in cells for words in cell.trace.settings.left_out]
                if self._effort.ratio and cells and is_whole(claim, [size], left_out):
                    self._with_ratio(cells)
                else:
                    self._as_stated(cells)
            except (Unprovable, TooLarge) as obstacle:
                where = f"at {size}, " if attempt.traced and len(sizes) > 1 else ""
                attempt.obstacle = where + (str(obstacle) or _TOO_LARGE)
                return
            except Exception as error:  # which must cost no verdict
                attempt.obstacle = f"at {size}, the prover failed with {error!r}"
                return
            attempt.sizes.append(size)
            attempt.cells += cells
        if not attempt.cells:
            attempt.obstacle = "its assumptions allow no case of the sizes that were tried"

    def _cells(self, size: Size) -> list[Cell]:
        attempt, cells = self._attempt, []
        for case, traced in traces(attempt.claim, size):
            for program in traced.cells.values():
                self._work.spend(traced.cost)
                cells.append(Cell(case, traced, Arguer(program(), self._work)))
            attempt.any_state |= (
                not size.T and traced.run.has_state and attempt.claim.start != "any"
            )
        attempt.traced = True
        return cells

    def _as_stated(self, cells: list[Cell]) -> None:
        """Prove every cell at the factor 1. One that fails at its corner is not even tried."""
        for cell in cells:
            hopeless = cell.arguer.program.ranges and cell.arguer.fails_at_corner()
            if hopeless or not cell.argue(_ONE, self._effort.tidy):
                self._attempt.suspects += cell.worst(1)
                why = "no certificate was found for it as stated"
                if hopeless or cell.arguer.bracket(1, decide_only=True).lower > _NEARLY_ONE:
                    why = "the inequalities that a proof may use do not imply it"
                if unused := "”, “".join(cell.trace.settings.unused):
                    why += f", without the assumption “{unused}”, which a proof cannot use"
                raise Unprovable(why)

    def _with_ratio(self, cells: list[Cell]) -> None:
        """Find the least factor of all the cells, and prove them at 1 if they can be."""
        attempt, tidy, least = self._attempt, self._effort.tidy, self._least(cells, 0)
        try:
            self._as_stated([cell for cell in cells if tidy or not cell.piece(_ONE)])
        except (Unprovable, TooLarge) as obstacle:
            attempt.obstacle = str(obstacle) or _TOO_LARGE
        else:
            attempt.ratio = _rounded_up(_ONE if least is None else min(least, _ONE))
            return
        if (
            least is not None and least <= 1
        ):  # a negative right side is easier with a factor below 1
            least = self._least([c for c in cells if not is_plainly_positive(c.arguer.program)], 1)
        if least is None or not all(cell.argue(least, tidy) for cell in cells):
            raise Unprovable(attempt.obstacle)
        attempt.factor, attempt.ratio = least, _rounded_up(least)

    def _least(self, cells: list[Cell], low: float) -> fmpq | None:
        factors = []
        for cell in cells:
            if (found := cell.arguer.least(low)) is None:
                return None
            cell.arguments[found[0]] = found[1]
            factors.append(found[0])
        return max(factors)


def _rounded_up(factor: fmpq) -> float:
    nearest = float(factor)
    return (
        nearest
        if fmpq(*nearest.as_integer_ratio()) >= factor
        else math.nextafter(nearest, math.inf)
    )

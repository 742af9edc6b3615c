"""Finding the argument for one program: which forms of certificate to try, and in which order."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from flint import fmpq

from fedbound.checks.proofs.checker import Argument
from fedbound.checks.proofs.program import Program
from fedbound.checks.proofs.solving import certify
from fedbound.checks.proofs.solving.branching import Bracket
from fedbound.checks.proofs.solving.equations import Equations, Form, equations_of
from fedbound.sim.compute.progress import reached

# From the cheapest.
_FORMS = Form(0), Form(1), Form(1, "leading"), Form(0, "all"), Form(2, "leading"), Form(1, "all")
_MOST_EQUATIONS = 8000  # beyond which one solve can take gigabytes
_MOST_TERMS = 2e6  # and so can writing the equations out
_SECONDS_PER_TERM = 5e-6
_GAP = 0.008  # between the bounds on a clipped worst case, at which branching stops
_CLOSE = 4e-4  # two factors that differ by this share are as good as equal


class TooLarge(Exception):
    """A program would take more work than is left."""


class Work:
    """The modelled seconds that solving may still take. They are counted, and never timed."""

    def __init__(self, seconds: float):
        self.left, self.first_form = seconds, Form()  # the form that last worked goes first
        self._allowed = seconds

    def spend(self, seconds: float) -> None:
        if seconds > self.left:
            raise TooLarge
        self.left -= seconds
        if 0 < self._allowed < math.inf:
            reached(1 - self.left / self._allowed)

    def equations(self, program: Program, form: Form) -> Equations:
        """Return a program's equations, having paid for writing them out and for one solve."""
        equations = equations_of(program, form, {}, pay=self._write)
        self.spend(equations.cost if len(equations.rows) <= _MOST_EQUATIONS else math.inf)
        return equations

    def _write(self, terms: float) -> None:
        self.spend(terms * _SECONDS_PER_TERM if terms <= _MOST_TERMS else math.inf)


class Arguer:
    """Looks for certificates of one program."""

    def __init__(self, program: Program, work: Work):
        self.program, self._work = program, work
        self._brackets: dict[float, Bracket] = {}
        self._branches = bool(program.clips and not program.ranges)

    @cached_property
    def at_corner(self) -> Program:
        """The program with each free setting where the claim is likeliest to fail."""
        return self.program.at(self.program.corner)

    def bracket(self, low: float, decide_only: bool = False) -> Bracket:
        """Return bounds in floats on the least factor at the corner, with a worst case."""
        if low not in self._brackets:
            self._work.spend(self._each)
            self._brackets[low] = Bracket(self.at_corner, low)
        bracket = self._brackets[low]
        before = bracket.solves
        # A split takes two solves, and now and then a third. Each leaf then takes an exact one.
        bracket.close(_GAP, int(self._work.left / self._each / 4), decide_only)
        self._work.spend(self._each * (bracket.solves - before))
        return bracket

    @cached_property
    def _each(self) -> float:
        return equations_of(self.at_corner, Form(), {}).cost

    def fails_at_corner(self) -> bool:
        """Return whether the floats show that no certificate exists at the factor 1.

        Where a bound is attained they are least accurate, so that takes two different solves.
        """
        if self.bracket(1, decide_only=True).lower <= 1 + certify.SURE:
            return False
        equations = equations_of(self.at_corner, Form(), {})
        return certify.is_hopeless(equations, fmpq(1))

    def at_factor(self, factor: fmpq, tidy: bool = False) -> Argument | None:
        """Return a proof that lhs ≤ factor·rhs, if one is found."""
        program = self.program
        if self._branches:
            scaled = program.with_constants(dict.fromkeys(program.terms, factor**program.power))
            bracket = Arguer(scaled, self._work).bracket(1 - 2 * certify.SURE, decide_only=True)
            return bracket.argument(fmpq(1), tidy) if bracket.upper <= 1 + certify.SURE else None
        for equations in itertools.chain(self._without_the_class(), self.forms()):
            if found := certify.at_factor(equations, factor, {}, tidy):
                return found
        return None

    def _without_the_class(self) -> Iterator[Equations]:
        """Yield the far smaller equations of a proof that needs no smoothness or convexity."""
        program = self.program
        plain = replace(program, facts=[fact for fact in program.facts if not fact.of_class])
        if program.ranges and len(plain.facts) < len(program.facts):
            yield self._work.equations(plain, Form())

    def least(self, low: float) -> tuple[fmpq, Argument] | None:
        """Return a factor from `low` on that is nearly the least with a proof, and that proof."""
        if self._branches:
            bracket = self.bracket(low)
            for factor in certify.factors_above(bracket.upper * (1 + certify.SURE)):
                if argument := bracket.argument(factor):
                    return factor, argument
            return None
        best: tuple[fmpq, Argument] | None = None
        target = self.bracket(low).lower * (1 + _CLOSE) if self.program.ranges else math.inf
        forms = self.forms() if target < math.inf or not self.program.ranges else iter(())
        while equations := _next_form(forms, required=best is None):
            found = certify.least_factor(equations, low)
            if best and found and float(found[0]) > float(best[0]) * (1 - _CLOSE):
                break  # the worst setting is not the corner
            if (best := found or best) and float(best[0]) <= target + certify.SURE:
                break
        return best

    def forms(self) -> Iterator[Equations]:
        """Yield the equations of ever richer certificates, and pay for each.

        A form that is too large is passed over. If one was, this ends by raising TooLarge.
        """
        work, ranges, passed_over = self._work, self.program.ranges, False
        stepping = any(r.is_step for r in ranges)
        forms = [f for f in _FORMS if stepping or f == Form() or (ranges and f.graded == "all")]
        for form in sorted(forms, key=lambda one: one != work.first_form):
            try:
                equations = work.equations(self.program, form)
            except TooLarge:
                passed_over = True
                continue
            work.first_form = form if stepping and form.graded != "all" else work.first_form
            yield equations
        if passed_over:
            raise TooLarge


def _next_form(forms: Iterator[Equations], required: bool) -> Equations | None:
    """Running out of work is no failure once a poorer form has given a factor."""
    try:
        return next(forms, None)
    except TooLarge:
        if required:
            raise
        return None

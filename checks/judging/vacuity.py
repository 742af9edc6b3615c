"""Vacuity, as a claim that can be tested like any other."""

from dataclasses import replace

from fedbound.checks.judging.claim import Claim, Comparison, at_most
from fedbound.checks.judging.evidence import Measurements
from fedbound.theory.setting import Setting, Terms


def says_nothing(claim: Claim) -> Claim:
    """The claim that `claim`'s bound is never below its trivial one."""

    def compare(m: Measurements, s: Setting) -> Comparison:
        sides = claim.compare(m, s)
        if sides.trivial is None:
            return at_most(0, 0, where=False)
        trivial = Terms(sides.trivial).total if isinstance(sides.trivial, dict) else sides.trivial
        return at_most(trivial, sides.rhs, where=sides.where)

    return replace(claim, compare=compare)

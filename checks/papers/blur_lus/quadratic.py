"""The exact prediction for quadratic clients, under each kind of sampling."""

from dataclasses import replace

from fedbound.checks.judging.claim import Claim, Comparison, claim
from fedbound.checks.judging.evidence import Measurements
from fedbound.checks.judging.sides import OutOfScope
from fedbound.theory import Setting
from fedbound.theory.assumptions import FIXED_SIZE, NO_BLUR, NO_MASK, POISSON, Assumption


def _needs_the_weights(m: Measurements, s: Setting) -> Comparison:
    raise OutOfScope("it needs the objective's weights and centres, which a setting lacks")


def _predicted(id: str, sampling: Assumption) -> Claim:
    declare = claim(
        id,
        per="run",
        expectation=True,
        assumes=[sampling, NO_MASK, NO_BLUR],
        source="Exact prediction",
    )
    statement = (
        "On quadratic clients that are never clipped, E‖∇f(x_t)‖² and E f(x_t) equal the recursion "
        f"in two moments at every round, under {sampling.statement}"
    )
    return replace(declare(_needs_the_weights), statement=statement, procedure="band")


quadratic_fixed_size = _predicted("quadratic-fixed-size", FIXED_SIZE)
quadratic_poisson = _predicted("quadratic-poisson", POISSON)

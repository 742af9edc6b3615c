"""Theorem 1, with the accountant's (ε, δ) in place of its unstated constants.

The two that fail are readings that the appendix leaves open, not statements that it makes.
"""

from dataclasses import replace

from fedbound import theory
from fedbound.checks.judging.claim import (
    Claim,
    Comparison,
    Expected,
    Finding,
    PrivacyReading,
    claim,
)
from fedbound.checks.judging.evidence import Measurements
from fedbound.checks.judging.sides import OutOfScope
from fedbound.theory import Setting
from fedbound.theory.assumptions import POISSON


def _no_run_shows_it(m: Measurements, s: Setting) -> Comparison:
    raise OutOfScope("it is about two neighbouring runs; `verify` tests it by attack")


def _audited(
    id: str,
    statement: str,
    sampling: theory.Assumption,
    reading: PrivacyReading,
    finding: Finding | None = None,
) -> Claim:
    expected: Expected = "refuted" if finding else "holds"
    declare = claim(id, per="run", assumes=[sampling], expected=expected, source="Theorem 1")
    return replace(declare(_no_run_shows_it), statement=statement, privacy=reading, finding=finding)


theorem1 = _audited(
    "theorem1",
    "An attack's hit rate ≤ e^ε·(its false-alarm rate) + δ, for every (ε, δ) of the Poisson "
    "accountant, when a user is added or removed",
    POISSON,
    PrivacyReading("poisson"),
)
theorem1_fixed_size = _audited(
    "theorem1-fixed-size",
    "Theorem 1 for cohorts of exactly P, still by the Poisson accountant",
    theory.FIXED_SIZE,
    PrivacyReading("fixed", accounted_as="poisson"),
    Finding(
        "false conclusion",
        "The appendix does not say how cohorts are drawn. In one of fixed size a user takes "
        "another's place, and so moves the sum by up to 2S where the accountant allows S.",
        "Use Poisson sampling, or account for 2S, as theorem1-fixed-size-repaired does.",
    ),
)
theorem1_fixed_size_repaired = _audited(
    "theorem1-fixed-size-repaired",
    "Theorem 1 for cohorts of exactly P, by their own accountant, when a user is replaced",
    theory.FIXED_SIZE,
    PrivacyReading("fixed", accounted_as="fixed"),
)
theorem1_realised_divisor = _audited(
    "theorem1-realised-divisor",
    "Theorem 1 with the noisy sum divided by |cohort| (by 1 if it is empty), not by P",
    POISSON,
    PrivacyReading("poisson", realised_divisor=True),
    Finding(
        "false conclusion",
        "The appendix leaves the divisor open: Eq. 14 has |P_t| and Eq. 18 has P. Dividing by "
        "|P_t| scales the noise too, and its scale then tells how many users took part.",
        "Divide by the public P.",
    ),
)

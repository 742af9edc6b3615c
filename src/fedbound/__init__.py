"""fedbound runs the proofs of differentially private federated learning.

The names in `__all__`, here and in `fedbound.theory`, are the supported interface. Every other
module is internal.
"""

from fedbound import theory
from fedbound._api import assert_claim, check, replay, report, run, verify
from fedbound.checks.claim import Claim, at_most, claim, equal
from fedbound.checks.results import Result, Verdicts
from fedbound.sim.errors import InputError

__all__ = [
    "Claim",
    "InputError",
    "Result",
    "Verdicts",
    "assert_claim",
    "at_most",
    "check",
    "claim",
    "equal",
    "replay",
    "report",
    "run",
    "theory",
    "verify",
]

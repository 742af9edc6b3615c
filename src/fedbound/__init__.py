"""fedbound runs the proofs of differentially private federated learning.

The names in `__all__`, here and in `fedbound.theory`, are the supported interface. Every other
module is internal.
"""

from types import MappingProxyType

from fedbound import theory
from fedbound._api import assert_claim, check, replay, report, run, verify
from fedbound._privacy import Privacy, audit, privacy
from fedbound._sweep import sweep
from fedbound._train import Trained, train
from fedbound.checks import ledger
from fedbound.checks.audit.result import Audit
from fedbound.checks.claim import Claim, at_most, claim, equal
from fedbound.checks.results import Result, Verdicts
from fedbound.sim.errors import InputError

# The built-in claims by id, in the order of the proof.
LEDGER = MappingProxyType({declared.id: declared for declared in ledger.LEDGER})

__all__ = [
    "LEDGER",
    "Audit",
    "Claim",
    "InputError",
    "Privacy",
    "Result",
    "Trained",
    "Verdicts",
    "assert_claim",
    "at_most",
    "audit",
    "check",
    "claim",
    "equal",
    "privacy",
    "replay",
    "report",
    "run",
    "sweep",
    "theory",
    "train",
    "verify",
]

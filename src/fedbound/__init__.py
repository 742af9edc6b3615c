"""fedbound runs the proofs of differentially private federated learning.

The names in `__all__`, here and in `fedbound.theory`, are the supported interface. Every other
module is internal.
"""

from types import MappingProxyType, SimpleNamespace

from fedbound import theory
from fedbound._api import assert_claim, check, ledger, replay, report, run, verify
from fedbound._audit import audit
from fedbound._forecast import forecast
from fedbound._privacy import Privacy, privacy
from fedbound._prove import Proof, prove
from fedbound._release import load, release
from fedbound._sweep import sweep
from fedbound._train import Trained, train
from fedbound._worst import WorstCase, worst_case
from fedbound.analysis.forecast.result import Forecast
from fedbound.checks.judging.claim import Claim, at_most, claim, equal
from fedbound.checks.judging.derived import ASSUMPTIONS
from fedbound.checks.judging.results import Result, Verdicts
from fedbound.checks.judging.subject import Between
from fedbound.checks.papers import blur_lus
from fedbound.checks.privacy.audit.result import Audit
from fedbound.sim.algorithm.rules import Algorithm, ClientRule, Release, ServerRule
from fedbound.sim.errors import InputError
from fedbound.sim.measure.quantity import quantity

# The first paper's claims by id, in the order of the proof. `ledger` gives any paper's.
LEDGER = MappingProxyType({declared.id: declared for declared in blur_lus.LEDGER})
# Assumptions that f is in a class of functions, such as `classes.PL`. docs/claims.md has them.
classes = SimpleNamespace(**ASSUMPTIONS)

__all__ = [
    "LEDGER",
    "Algorithm",
    "Audit",
    "Between",
    "Claim",
    "ClientRule",
    "Forecast",
    "InputError",
    "Privacy",
    "Proof",
    "Release",
    "Result",
    "ServerRule",
    "Trained",
    "Verdicts",
    "WorstCase",
    "assert_claim",
    "at_most",
    "audit",
    "check",
    "claim",
    "classes",
    "equal",
    "forecast",
    "ledger",
    "load",
    "privacy",
    "prove",
    "quantity",
    "release",
    "replay",
    "report",
    "run",
    "sweep",
    "theory",
    "train",
    "verify",
    "worst_case",
]

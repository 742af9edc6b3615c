"""Attaching a finding to a printed statement that fails or says nothing."""

from collections.abc import Callable
from dataclasses import replace

from fedbound.checks.judging.claim import Claim, Finding, FindingKind

LARGE_SERVER_STEP = (
    " The counterexamples need a large server step, which the appendix never restricts; "
    "the main text may."
)


def finding(kind: FindingKind, why: str, repair: str) -> Callable[[Claim], Claim]:
    return lambda claim: replace(claim, finding=Finding(kind, why, repair))

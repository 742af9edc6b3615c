"""The built-in claims, in the order of the proof."""

from fedbound.checks.judging.claim import Claim
from fedbound.checks.papers.blur_lus import (
    convergence,
    descent,
    drift,
    local,
    privacy,
    protocol,
    quadratic,
    repaired,
)

LEDGER: tuple[Claim, ...] = tuple(
    value
    for module in (local, descent, drift, convergence, repaired, quadratic, privacy, protocol)
    for value in vars(module).values()
    if isinstance(value, Claim)
)

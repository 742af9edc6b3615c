"""The search's speed and power: `tox -e search -- speed | tight | seeds [N]`."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import fedbound
from fedbound import Claim, theory

HARD = Path(__file__).parent.parent / "tests" / "hard_claims.py"
SEARCHED = [c for c in fedbound.LEDGER.values() if not (c.privacy or c.procedure)]


def speed() -> bool:
    """Of the claims that hold, which use their whole budget."""
    started = time.perf_counter()
    found = fedbound.verify(only=[c.id for c in SEARCHED if c.expected == "holds"])
    seconds, instances = time.perf_counter() - started, sum(r.instances for r in found.claims)
    print(f"{instances:,} instances in {seconds:.0f} s: {instances / seconds:,.0f} a second")
    for result in found.claims:
        print(f"{result.id:22} tightness {result.tightness}, slack {result.slack}")
    return found.ok


def tightened(claim: Claim) -> Claim:
    """With its right side 2% smaller."""

    def compare(m: Any, s: theory.Setting) -> Any:
        sides = claim.compare(m, s)
        return replace(sides, rhs=theory.Terms(sides.rhs, less=-0.02 * abs(sides.rhs.total)))

    return replace(claim, compare=compare)


def tight() -> bool:
    """A bound that the search does not refute so must be one that it does not call tight."""
    true = [claim for claim in SEARCHED if claim.expected == "holds"]
    found = fedbound.verify(claims=map(tightened, true), workers=2).claims
    for result in found:
        print(f"{result.id:22} {result.verdict} {result.tightness or ''}")
    return all(r.verdict == "refuted" or (r.tightness or 0) < 1 for r in found)


def seeds(count: str = "10") -> bool:
    missed = []
    for seed in range(int(count)):
        for claims in SEARCHED, HARD:
            surprises = fedbound.verify(claims=claims, seed=seed, workers=2).surprises
            missed += [f"{result.id} on seed {seed}: {result.verdict}" for result in surprises]
        print(f"seed {seed}: {len(missed)} missed so far", *missed, sep="\n  ", flush=True)
    return not missed


if __name__ == "__main__":
    measure, *arguments = sys.argv[1:] or ["speed"]
    sys.exit(not {"speed": speed, "tight": tight, "seeds": seeds}[measure](*arguments))

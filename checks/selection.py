"""Choosing claims: the ledger's, those of a user's file, or some of either by id."""

import difflib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fedbound.checks.judging.claim import Claim
from fedbound.checks.papers.blur_lus import LEDGER
from fedbound.sim.errors import InputError
from fedbound.sim.files.user_code import run_file

MOST_CLAIMS = 1000  # keeps the false-alarm level of a whole `verify` under 1e-6


def load_claims(path: Path) -> list[Claim]:
    """Run a Python file, and return the claims that it defines or imports."""
    names = run_file(path)
    listed = [v for value in names.values() if isinstance(value, list | tuple) for v in value]
    claims = {id(v): v for v in [*names.values(), *listed] if isinstance(v, Claim)}
    if not claims:
        raise InputError(f"{path} declares no claim. Decorate a function with @claim(...).")
    return list(claims.values())


def select(own: Iterable[Claim] | None, only: Iterable[str] | None) -> list[Claim]:
    """The user's own claims, or else the ledger; with `only`, those ids from either."""
    chosen = list(LEDGER if own is None else own)
    for claim_id, count in Counter(claim.id for claim in chosen).items():
        if count > 1:
            raise InputError(f"{count} claims have the id {claim_id}. Give each its own.")
    if only is not None:
        known = {claim.id: claim for claim in (*LEDGER, *chosen)}
        wanted = {_match(name.strip(), list(known)) for name in only if name.strip()}
        chosen = [claim for claim_id, claim in known.items() if claim_id in wanted]
    if not 0 < len(chosen) <= MOST_CLAIMS:
        raise InputError(f"{len(chosen)} claims were chosen. Choose from 1 to {MOST_CLAIMS}.")
    return chosen


def _match(name: str, known: list[str]) -> str:
    for spelling in name, name.lower():
        if spelling in known:
            return spelling
    close = difflib.get_close_matches(name.lower(), known, n=3) or known
    raise InputError(f"no claim has the id {name}. Did you mean one of {', '.join(close)}?")

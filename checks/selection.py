"""Choosing claims: those of some papers or of a user's file, or some of either by id."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.results import Verdicts
from fedbound.checks.papers import FIRST_PAPER, library
from fedbound.checks.papers.blur_lus import LEDGER
from fedbound.sim.errors import InputError
from fedbound.sim.files.user_code import run_file

MOST_CLAIMS = 1000  # keeps the false-alarm level of a whole `verify` under 1e-6
Names = str | Iterable[str]  # a string may hold several, between commas


def load_claims(path: Path) -> list[Claim]:
    """Run a Python file, and return the claims that it defines or imports."""
    names = run_file(path)
    listed = [v for value in names.values() if isinstance(value, list | tuple) for v in value]
    claims = {id(v): v for v in [*names.values(), *listed] if isinstance(v, Claim)}
    if not claims:
        raise InputError(f"{path} declares no claim. Decorate a function with @claim(...).")
    return list(claims.values())


def of_papers(names: Names) -> list[Claim]:
    """The claims of the papers with these names, or of "all", in the library's order."""
    papers, wanted = library(), [name.lower() for name in _listed(names)]
    for name in wanted or [""]:
        if name not in (*papers, "all"):
            raise InputError(f"no paper is named {name!r}. Give {', '.join(papers)} or all.")
    chosen = papers.values() if "all" in wanted else (papers[n] for n in papers if n in wanted)
    return [claim for paper in chosen for claim in paper.claims]


def select(
    users_claims: Iterable[Claim] | None, only: Names | None, papers: Names | None = None
) -> list[Claim]:
    """The papers' claims and the user's own, or else the first paper's.

    With `only`, those ids: of the user's own, and of any paper unless some are named.
    """
    mine = [] if users_claims is None else [_attributed(claim) for claim in users_claims]
    for claim_id, count in Counter(claim.id for claim in mine).items():
        if count > 1:
            raise InputError(f"{count} claims have the id {claim_id}. Give each its own.")
    built_in: Sequence[Claim] = LEDGER if users_claims is None else ()
    only = None if only is None else _listed(only)
    if papers is not None:
        built_in = of_papers(papers)
    elif only is not None:
        built_in = _enough_for(set(only) - {claim.id for claim in mine})
    chosen = {claim.id: claim for claim in (*built_in, *mine)}
    if only is not None:
        among = "" if papers is None else f" of {', '.join(_listed(papers))}"
        wanted = {_match(name, list(chosen), among) for name in only}
        chosen = {claim_id: claim for claim_id, claim in chosen.items() if claim_id in wanted}
    if not 0 < len(chosen) <= MOST_CLAIMS:
        raise InputError(f"{len(chosen)} claims were chosen. Choose from 1 to {MOST_CLAIMS}.")
    return list(chosen.values())


def _enough_for(ids: set[str]) -> list[Claim]:
    """Return the claims of the papers that these ids seem to be from, or failing that of all."""
    likely = of_papers([FIRST_PAPER, *(n for n in library() if any(i.startswith(n) for i in ids))])
    return likely if ids <= {claim.id for claim in likely} else of_papers("all")


def name_papers(verdicts: Verdicts) -> None:
    """Fill in `paper`, which files lack that were written when there was only one."""
    first = {claim.id: claim for claim in LEDGER}
    for result in verdicts.claims:
        ours = first.get(result.id)
        if ours and "paper" not in result.model_fields_set and result.source == ours.source:
            result.paper = ours.paper
    for run in verdicts.runs.values():
        name_papers(run)


def _attributed(claim: Claim) -> Claim:
    """A user's variant of a paper's claim is not that paper's."""
    paper = library().get(claim.paper)
    if not claim.paper or (paper and any(claim is ours for ours in paper.claims)):
        return claim
    return replace(claim, paper="")


def _listed(names: Names) -> list[str]:
    parts = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in parts if name.strip()]


def _match(name: str, known: list[str], among: str) -> str:
    for spelling in name, name.lower():
        if spelling in known:
            return spelling
    close = difflib.get_close_matches(name.lower(), known, n=3, cutoff=0)
    raise InputError(f"no claim{among} has the id {name}. Did you mean one of {', '.join(close)}?")

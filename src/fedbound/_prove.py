"""`prove`: an exact certificate of a claim, and checking a stored one."""

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, BeforeValidator

from fedbound._api import AnyPath, Profile, require_effort
from fedbound.checks.judging.claim import Claim
from fedbound.checks.selection import select
from fedbound.sim.compute.progress import part
from fedbound.sim.errors import InputError
from fedbound.sim.files.lock import new_folder
from fedbound.sim.files.stored_json import write_json

if TYPE_CHECKING:
    from fedbound.checks.proofs.prover import Attempt

_MOST_LOCAL_STEPS, _MOST_STEPS = 4, 12
_SECONDS = {"quick": 40, "thorough": 4000}  # of modelled work


class Proof(BaseModel):
    """What `prove` established of a claim.

    Attributes:
        format: The version of proof.json.
        id: The claim's id.
        proved: Whether the claim as stated, over all that it allows, has an exact certificate.
        ratio: The least certified c with lhs ≤ c·rhs over all that the claim allows. It is infinite
            if there is none, as when the claim leaves Q free.
        scope: The part of the claim that has a certificate, in words.
        reason: Why the rest has none.
        instance: If the solver's worst case is a confirmed counterexample, that as TOML.
        constants: With `sharpen`, a factor for each named term of the right side. With all of them
            together, the claim is still proved over the same scope.
        step_factor: With `sharpen`, by how much η_l or its limits can be multiplied, with the
            claim's own constants. It is None if the claim neither fixes nor limits η_l.
    """

    format: int = 1
    id: str
    proved: bool
    ratio: Annotated[float, BeforeValidator(lambda v: math.inf if v is None else v)]  # JSON's null
    scope: str
    reason: str
    instance: str | None = None
    constants: dict[str, float] = {}
    step_factor: float | None = None


def prove(
    claim: Claim | str,
    *,
    out: AnyPath | None = None,
    sharpen: bool = False,
    profile: Profile = "quick",
) -> Proof:
    """Prove a claim for every function of its class, by a certificate in exact fractions.

    It traces the real round and the claim as written, and solves a semidefinite program. For a
    claim that it cannot handle it raises nothing, and gives the reason. docs/proofs.md says what it
    covers.

    Args:
        claim: A function declared with `@claim`, or the id of a built-in claim.
        out: A new folder for the result, the certificate, and the proof in Markdown and LaTeX.
        sharpen: Whether to look for smaller constants and a longer step too.
        profile: "quick", or "thorough" for up to a hundred times the work. That goes to longer
            runs, up to T·Q = 12, if the claim leaves T or Q free.

    Returns:
        What was proved, and why no more.
    """
    return find_proof(claim, None, out, sharpen, profile)


def find_proof(
    claim: Claim | str, source: Path | None, out: AnyPath | None, sharpen: bool, profile: str
) -> Proof:
    """`source` is the file that declares the claim, if that is known."""
    chosen = select(None, [claim])[0] if isinstance(claim, str) else claim
    if not isinstance(chosen, Claim):
        raise InputError("prove takes a function declared with @claim, or a built-in id.")
    require_effort(0, profile)

    from fedbound.checks.counterexample import counterexample_text
    from fedbound.checks.proofs import prover, sharpening
    from fedbound.checks.proofs.solving.arguments import Work
    from fedbound.checks.worst.largest import first_broken

    folder, seconds = None if out is None else Path(out), _SECONDS[profile]
    with new_folder(folder, "proof.*", "certificate.json", "counterexample.toml"):
        effort = prover.Effort(_MOST_LOCAL_STEPS, _MOST_STEPS, seconds, tidy=folder is not None)
        with part(0.3 if sharpen else 1):
            attempt = prover.prove(chosen, effort)
        found = {name: getattr(attempt, name) for name in ("proved", "ratio", "scope", "reason")}
        proof = Proof(id=chosen.id, **found)
        if broken := first_broken(chosen, attempt.suspects):
            proof.instance = counterexample_text(chosen, broken.config)
            proof.reason = "it is false: the solver's worst case is a confirmed counterexample"
        elif sharpen and attempt.cells and attempt.factor == 1:
            with part(0.5):
                proof.constants = sharpening.least_constants(attempt, Work(4 * seconds))
            with part():
                proof.step_factor = sharpening.longest_step(attempt, Work(4 * seconds))
        if folder is not None:
            _store(folder, proof, attempt, source)
    return proof


def _store(folder: Path, proof: Proof, attempt: "Attempt", source: Path | None) -> None:
    from fedbound.analysis.worked.proof import write_proof
    from fedbound.checks.counterexample import save_instance
    from fedbound.checks.proofs.certificate import save_certificate

    write_json(folder / "proof.json", proof)
    if proof.instance:
        save_instance(folder / "counterexample.toml", proof.instance, source)
    if certificate := attempt.certificate:
        save_certificate(folder / "certificate.json", certificate, source)
        try:
            write_proof(attempt.claim, certificate, folder / "proof", attempt.scope, attempt.proved)
        except Exception as error:  # which must not cost the certificate
            warnings.warn(f"{folder / 'proof.md'} was not written: {error!r}", stacklevel=4)

"""Ways of deciding a claim that is not a comparison of measurements, and so cannot be searched."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.results import Result
from fedbound.checks.judging.sides import OutOfScope
from fedbound.checks.judging.statistics import FEWEST_INSTANCES
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.theory.setting import Setting

if TYPE_CHECKING:
    from fedbound.sim.store.folder import RunFolder


class Procedure(NamedTuple):
    """What each command does with the claim."""

    verify: Callable[[Claim, int, int], tuple[Result, Config | None]]  # given a seed and an effort
    replay: Callable[[Claim, Config], Result]
    check: Callable[[Claim, "RunFolder", Setting], Result]  # may raise OutOfScope


def own_procedure(claim: Claim) -> Procedure | None:
    """None for an ordinary claim."""
    name = "attack" if claim.privacy else claim.procedure
    if name is not None and name not in _PROCEDURES:
        raise InputError(f"claim {claim.id}: no procedure is called {name!r}; leave it out.")
    return None if name is None else _PROCEDURES[name]()


def _no_attack_on_one_run(claim: Claim, run: "RunFolder", s: Setting) -> Result:
    if claim.privacy and claim.privacy.realised_divisor:
        raise OutOfScope("the run divides by P")
    if unmet := claim.unmet(s):
        raise OutOfScope(unmet)
    return Result.of(claim, "inconclusive", reason="no single run shows it; `verify` audits it")


def _attack(claim: Claim, seed: int, effort: int) -> tuple[Result, Config | None]:
    from fedbound.checks.privacy.audit.sampled import audit_claim

    return audit_claim(claim, seed, effort, FEWEST_INSTANCES)


def _attack_again(claim: Claim, config: Config) -> Result:
    from fedbound.checks.privacy.audit.sampled import audit_instance

    return audit_instance(claim, config)


def _band() -> Procedure:
    from fedbound.checks.exact import trials

    return Procedure(trials.verify, trials.replay, trials.check)


# Their code is imported only when it is called for, since the accountant and pandas load slowly.
_PROCEDURES = {
    "attack": lambda: Procedure(_attack, _attack_again, _no_attack_on_one_run),
    "band": _band,
}

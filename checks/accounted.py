"""From a method to its accountant. What docs/privacy.md has no argument for gets no finite ε."""

import math
from dataclasses import fields
from typing import Any

from fedbound.checks.participation import Participation
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.rules import Release, overrides
from fedbound.sim.noise.matrix import NoiseMatrix
from fedbound.theory.privacy.accounting import Mechanism

# A field that is not listed here may matter to privacy, for all that the accountant knows.
_ARGUED = {
    Method: {
        *("rounds", "cohort_size", "sampling", "releases", "client_rules", "server_rules"),
        *("local_steps", "local_lr", "blur", "last_gradient"),  # these act before the bound
        "example_clip_norm",  # as does this
        *("server_lr", "projection", "projection_shape", "name"),  # and these after the noise
        *("clip_norm", "schedules"),  # the noise scales with the bound
        *("warm_start", "cohorts"),  # `account` refuses those with no argument
        *("separation", "participations", "matrix"),  # these fix the sensitivity
        "noise_at",  # the sum has the same law
    },
    Release: {"bound", "offset", "norm", "noise_multiplier"},
    NoiseMatrix: {"rounds", "weights", "decays", "unit_columns"},
}
_TRUSTED_RULES = "fedbound.sim.algorithm."  # each is built in, or shows a user's rule one client


class NoArgument(Exception):
    """The accountant cannot vouch for the method. The message says why."""


def account(method: Method, clients: int, statistics_noise: float | None = None) -> Mechanism:
    """The method as an accountant sees it. This is the only way from one to the other."""
    if statistics_noise == 0 and method.noised:
        raise NoArgument("the data's statistics have no noise")
    values: list[Any] = [method, *method.releases.values(), *filter(None, [method.matrix])]
    for value in values:
        if unknown := {f.name for f in fields(value)} - _ARGUED.get(type(value), set()):
            known = set().union(*_ARGUED.values())
            raise NoArgument(
                f"the accountant has no argument for {min(unknown - known or unknown)}"
            )
    for rule in *method.client_rules, *method.server_rules:
        if not type(rule).__module__.startswith(_TRUSTED_RULES):
            raise NoArgument(f"the accountant has no argument for the rule {type(rule).__name__}")
    if method.warm_start is not None:
        raise NoArgument("warm_start gives the server the mean gradient with no noise")
    if method.cohorts not in ("uniform", "groups", "turns"):
        raise NoArgument(f'the accountant has no argument for cohorts = "{method.cohorts}"')
    if method.sampling not in ("poisson", "fixed"):
        raise NoArgument(f"the accountant has no argument for {method.sampling} sampling")
    remembers = any(overrides(rule, "init") for rule in method.client_rules)
    if method.matrix and method.matrix.rounds != method.rounds:
        raise NoArgument("the noise's matrix is for another number of rounds")
    sampled = Mechanism(
        sampling=method.sampling,
        clients=clients,
        cohort_size=method.cohort_size,
        noise_multiplier=_together(method),
        statistics_noise=math.inf if statistics_noise is None else statistics_noise,
    )
    limits = method.cohorts, method.separation, method.participations, remembers
    return Participation(*limits).accounted(sampled, method.matrix, method.rounds)


def _together(method: Method) -> float:
    """Messages with multipliers z are one Gaussian mechanism with (Σ z⁻²)^−½."""
    if not method.noised:
        return 0.0
    multipliers = []
    for name, release in method.releases.items():
        if release.bound not in ("clip", "normalize"):
            raise NoArgument(f"the message `{name}` is sent with no bound")
        if not isinstance(release.noise_multiplier, int | float):
            raise NoArgument("the replicates differ in their noise")
        if not release.noise_multiplier > 0:
            raise NoArgument(f"the message `{name}` is sent with no noise")
        multipliers.append(release.noise_multiplier)
    if len(multipliers) == 1:
        return multipliers[0]
    # Rounded down, at a digit that gives back the σ that was shared out.
    together = math.fsum(z**-2 for z in multipliers) ** -0.5
    short = float(f"{together:.12g}")
    return short if short <= together * (1 + 1e-14) else together


def mechanism_of(
    method: Method, clients: int, statistics_noise: float | None = None
) -> tuple[Mechanism, str]:
    """Without an argument, a mechanism with no noise, and the reason."""
    try:
        return account(method, clients, statistics_noise), ""
    except NoArgument as reason:
        bare = Mechanism(sampling=method.sampling, clients=1, cohort_size=1, noise_multiplier=0)
        return bare, str(reason)

"""The audit of one release: a cohort's noisy mean, against the Gaussian mechanism's guarantee."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from fedbound.checks.blas import one_blas_thread
from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import EVENTS, Rates
from fedbound.checks.privacy.audit.family import Auditor, Family, Target
from fedbound.checks.privacy.audit.result import Audit, Finding
from fedbound.sim.compute.progress import in_parts, part
from fedbound.sim.errors import InputError
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.tradeoff import EPSILONS, TradeOff

LEVEL = 1e-3
_FURTHER_LEVEL = LEVEL / 4  # for all the families beyond the plain one
_FEWEST_TRIALS = 1000
_LARGEST_GROUP = 8


def gaussian(noise_multiplier: float) -> Mechanism:
    return Mechanism(
        sampling="poisson", clients=1, cohort_size=1, noise_multiplier=noise_multiplier
    )


@one_blas_thread()
def audit_release(
    targets: Sequence[Target],
    noise_multiplier: float,
    delta: float,
    trials: int,
    further: Sequence[Family] = (),
    adjacency: str = "replace one client's update by zeros",
) -> Audit:
    """Attack `targets` with the best plain probe, on `trials` outputs with the user and without.

    The `further` families follow in order, and each has a result of its own.

    Heavy noise hides one client, and a fault with it. So a group of k is planted as well: the
    claim implies that the group is protected as one client is by σ/k. The further families
    are planted in the group only.
    """
    groups = sorted({1, min(max(round(noise_multiplier), 1), _LARGEST_GROUP)})
    level = (LEVEL - _FURTHER_LEVEL * bool(further)) / len(groups)
    affordable = {k: 3 * trials // (k + 2) for k in groups}  # the same number of updates
    resolution = min(resolution_of(noise_multiplier / k, affordable[k], level) for k in groups)
    if resolution == 1:
        raise InputError(
            f"{trials:,} trials cannot test a noise multiplier of {noise_multiplier:g}: "
            + (
                "it allows an attack that is never wrong. Audit the same code at about 1."
                if noise_multiplier < 1
                else "that is too few. Raise trials."
            )
        )
    auditors = {k: Auditor(k, gaussian_claim(noise_multiplier / k)) for k in groups}
    group = groups[-1]

    def findings(before_plain: bool) -> Iterator[Finding]:
        for family, its_part in in_parts([f for f in further if f.before_plain == before_plain]):
            each = _FURTHER_LEVEL / len(further)
            share = enough_trials(family.share, affordable[group], noise_multiplier / group, each)
            with its_part:
                outcome = auditors[group].further(family, share, each)
            refused = Finding(family=family.name, result="skipped", probe="its probes were refused")
            yield outcome.finding(family.name) if outcome else refused

    with part(0.1 * any(family.before_plain for family in further)):
        early = [*findings(before_plain=True)]
    plain, outcomes = Family("plain", probes.plain, targets, 1), []
    for k in groups:
        with part(0.6):
            outcomes.append(auditors[k].plain(plain, affordable[k], level))
    found = [o.finding("plain" + ", in a group" * (o.planted_clients > 1)) for o in outcomes]
    found += [*early, *findings(before_plain=False)]
    claim = gaussian(noise_multiplier).epsilon(1, delta)
    return summarised(
        found,
        outcomes[0].rates,
        epsilon_claimed=claim.epsilon,
        noise_multiplier=noise_multiplier,
        delta=delta,
        adjacency=adjacency,
        accountant=claim.accountant,
        trials=trials,
        resolution=resolution,
        notes=auditors[group].notes,
    )


def summarised(found: list[Finding], on_one_client: Rates, **fields: Any) -> Audit:
    """Return the audit, led by its first violation or else by its first family."""
    worst = next((one for one in found if one.result == "violated"), found[0])
    return Audit(
        epsilon_lower=on_one_client.epsilon(fields["delta"]),
        violated=worst.result == "violated",
        confidence=1 - LEVEL,
        curve=on_one_client.frontier(),
        families=found,
        **worst.model_dump(exclude={"family", "result"}),
        **fields,
    )


def gaussian_claim(noise_multiplier: float) -> TradeOff:
    return TradeOff(gaussian(noise_multiplier).deltas(1, EPSILONS))


def enough_trials(share: float, trials: int, noise_multiplier: float, level: float) -> int:
    """A share of the trials, or more if with so few even a flawless attack would show nothing.

    No errors in n trials bound their rate by about ln(1/level)/n, and the claim allows an attack
    to err at the rate Φ(−1/2σ) both ways.
    """
    flawless = 2 * math.log(EVENTS / level) / max(ndtr(-0.5 / noise_multiplier), 1e-300)
    return int(min(trials, max(share * trials, _FEWEST_TRIALS, flawless)))


def resolution_of(noise_multiplier: float, trials: int, level: float) -> float:
    """The least share of missing noise that typical counts would show; 1 if none would."""
    claimed = gaussian_claim(noise_multiplier)
    for missing in np.arange(1, 100) / 100:
        shift = 1 / (noise_multiplier * (1 - missing))
        cuts = np.linspace(0, shift, EVENTS | 1)
        counts = np.round(trials * ndtr(np.stack([cuts, cuts - shift])))
        if Rates.of(counts, trials, level).leads(claimed).max() > 0:
            return float(missing)
    return 1.0

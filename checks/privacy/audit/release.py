"""The audit of one release: a cohort's noisy mean, against the Gaussian mechanism's guarantee."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import EVENTS, Rates
from fedbound.checks.privacy.audit.family import Auditor, Family, Outcome, Target
from fedbound.checks.privacy.audit.result import Audit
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


def audit_release(
    targets: Sequence[Target],
    noise_multiplier: float,
    delta: float,
    trials: int,
    further: Sequence[Family] = (),
    adjacency: str = "replace one client's update by zeros",
) -> Audit:
    """Attack `targets` with the best plain probe, on `trials` outputs with the user and without.

    The `further` families follow in order, until one shows a violation.

    Heavy noise hides one client, and a fault with it. So a group of k is planted as well: the
    claim implies that the group is protected as one client is by σ/k. The further families
    are planted in the group only.
    """
    groups = sorted({1, min(max(round(noise_multiplier), 1), _LARGEST_GROUP)})
    level = (LEVEL - _FURTHER_LEVEL * bool(further)) / len(groups)
    affordable = {k: 3 * trials // (k + 2) for k in groups}  # the same number of updates
    resolution = min(_resolution(noise_multiplier / k, affordable[k], level) for k in groups)
    if resolution == 1:
        raise InputError(
            f"{trials:,} trials cannot test a noise multiplier of {noise_multiplier:g}: "
            + (
                "it allows an attack that is never wrong. Audit the same code at about 1."
                if noise_multiplier < 1
                else "that is too few. Raise trials."
            )
        )
    auditors = {k: Auditor(k, _claimed(noise_multiplier / k)) for k in groups}
    group = groups[-1]

    def first_violation(before_plain: bool) -> Outcome | None:
        for family in (f for f in further if f.before_plain == before_plain):
            each = _FURTHER_LEVEL / len(further)
            share = _trials(family.share, affordable[group], noise_multiplier / group, each)
            outcome = auditors[group].further(family, share, each)
            if outcome and outcome.lead > 0:
                return outcome
        return None

    early = first_violation(before_plain=True)
    plain = Family(probes.plain, targets, 1)
    outcomes = [auditors[k].plain(plain, affordable[k], level) for k in groups]
    broken = next((outcome for outcome in outcomes if outcome.lead > 0), early)
    worst = broken or first_violation(before_plain=False) or outcomes[0]
    best = worst.rates.leads(worst.claimed).argmax()
    claim = gaussian(noise_multiplier).epsilon(1, delta)
    return Audit(
        epsilon_claimed=claim.epsilon,
        epsilon_lower=outcomes[0].rates.epsilon(delta),
        violated=worst.lead > 0,
        noise_multiplier=noise_multiplier,
        delta=delta,
        confidence=1 - LEVEL,
        adjacency=adjacency,
        accountant=claim.accountant,
        trials=trials,
        probe=worst.candidate.description,
        planted_clients=int(worst.candidate.probe.planted.sum()),
        hit_rate=worst.rates.hits[best],
        false_alarm_rate=worst.rates.false_alarms[best],
        allowed_hit_rate=float(worst.claimed.most_hits(worst.rates.false_alarms[best])),
        resolution=resolution,
        curve=outcomes[0].rates.frontier(),
        notes=auditors[group].notes,
    )


def _claimed(noise_multiplier: float) -> TradeOff:
    return TradeOff(gaussian(noise_multiplier).deltas(1, EPSILONS))


def _trials(share: float, trials: int, noise_multiplier: float, level: float) -> int:
    """A share of the trials, or more if with so few even a flawless attack would show nothing.

    No errors in n trials bound their rate by about ln(1/level)/n, and the claim allows an attack
    to err at the rate Φ(−1/2σ) both ways.
    """
    flawless = 2 * math.log(EVENTS / level) / max(ndtr(-0.5 / noise_multiplier), 1e-300)
    return int(min(trials, max(share * trials, _FEWEST_TRIALS, flawless)))


def _resolution(noise_multiplier: float, trials: int, level: float) -> float:
    """The least share of missing noise that typical counts would show; 1 if none would."""
    claimed = _claimed(noise_multiplier)
    for missing in np.arange(1, 100) / 100:
        shift = 1 / (noise_multiplier * (1 - missing))
        cuts = np.linspace(0, shift, EVENTS | 1)
        counts = np.round(trials * ndtr(np.stack([cuts, cuts - shift])))
        if Rates.of(counts, trials, level).leads(claimed).max() > 0:
            return float(missing)
    return 1.0

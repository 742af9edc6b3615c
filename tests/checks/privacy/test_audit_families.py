"""Audits beyond the plain probes: the noise's shape, state, non-finite updates, and options."""

import numpy as np
import pytest

import fedbound
from fedbound.analysis import wording
from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import Attack, Neighbours
from fedbound.checks.privacy.audit.family import Auditor
from fedbound.checks.privacy.audit.foreign import foreign_families, foreign_target
from fedbound.checks.privacy.audit.release import LEVEL, gaussian
from fedbound.checks.privacy.audit.simulated import simulator_families
from fedbound.checks.privacy.audit.support import SupportAttack
from fedbound.sim.algorithm import mechanism
from fedbound.sim.algorithm.clients import contribute
from fedbound.sim.algorithm.mechanism import Sums
from fedbound.sim.compute import norms
from fedbound.theory.privacy.tradeoff import EPSILONS, TradeOff

from aggregators import MAIN, RELATED, Correct, having
from mutants import BOUND, FAULTS, SCALE, Fault, planted

CLAIMED = TradeOff(gaussian(1).deltas(1, EPSILONS))
CLAIM = {"clip_norm": 1, "noise_multiplier": 1}
CARRIED, CONSECUTIVE, ONE_ENTRY, WIDE, WIDE_ENTRY, NON_FINITE = range(6)


def attacked(aggregate, family, trials=1000):
    """One family's outcome and notes, at a level no looser than it has in an audit."""
    auditor, families = Auditor(1, CLAIMED), foreign_families(foreign_target(aggregate, 1))
    return auditor.further(families[family], trials, LEVEL / 50), auditor.notes


@pytest.mark.parametrize(
    ("fault", "probe"),
    [
        ("NaN past the clip", "NaN"),
        ("last call's norm", "between calls"),
        ("5% without noise", "entry|large tensors"),
        ("uniform noise", "entry|large tensors"),
    ],
)
def test_a_short_audit_flags(fault, probe):
    found = fedbound.audit(MAIN[fault](), **CLAIM, trials=2000)
    assert found.violated
    assert found.hit_rate > found.allowed_hit_rate
    assert any(words in found.probe for words in probe.split("|"))


def test_a_residual_is_sought_before_a_long_update_can_drown_it():
    found = fedbound.audit(RELATED["residual carried over"](), **CLAIM, trials=1000)
    assert (found.violated, found.epsilon_lower) == (True, 0)


@pytest.mark.parametrize(
    ("fault", "family", "trials"),
    [
        ("NaN to zero after the clip", NON_FINITE, 300),
        ("infinity past the clip", NON_FINITE, 300),
        ("overflow past the clip", NON_FINITE, 300),
        ("smoothed norm", CARRIED, 500),
        ("noise used twice", CARRIED, 2500),
        ("last call's cohort size", CONSECUTIVE, 500),
        ("Laplace noise", ONE_ENTRY, 3000),
        ("uniform noise on one entry", ONE_ENTRY, 2000),
        ("noise from 100 seeds", ONE_ENTRY, 500),
        ("noise clamped at 3σ", WIDE, 500),
        ("noise that repeats every 256 entries", WIDE, 500),
        ("one entry of large tensors with half the noise", WIDE_ENTRY, 1000),
    ],
)
def test_each_family_shows_its_kind_of_fault(fault, family, trials):
    assert attacked(RELATED[fault](), family, trials)[0].lead > 0


def test_a_correct_aggregator_passes_and_the_counts_share_the_level(monkeypatch):
    levels, rates = [], Attack.rates

    def counted(attack, trials, level):
        levels.append(level)
        return rates(attack, trials, level)

    monkeypatch.setattr(Attack, "rates", counted)
    found = fedbound.audit(Correct(), **CLAIM, trials=1000)
    assert (found.violated, found.notes) == (False, [])
    assert len(levels) > 2
    assert sum(levels) == pytest.approx(1 - found.confidence)


def test_thresholds_at_the_extremes_raise_no_more_false_alarms():
    rng, shift = np.random.default_rng(0), np.full(4, 0.5)
    exact = Neighbours(
        lambda n: rng.normal(0, 1, (n, 4)), lambda n: rng.normal(shift, 1, (n, 4)), shift
    )
    leads = [SupportAttack(exact, 50).rates(1000, 0.2).leads(CLAIMED).max() for _ in range(30)]
    assert np.mean(np.array(leads) > 0) <= 0.2


@pytest.mark.parametrize("family", [probes.carried_over, probes.consecutive, probes.non_finite])
def test_neighbours_differ_only_in_the_planted_updates_of_one_call(family):
    for probe in family(2, None):
        pairs = zip(probe.calls, probe.neighbour.calls, strict=True)
        changed = [other[(own != other).any(1)] for (own, _), (other, _) in pairs]
        assert [rows.tolist() for rows in changed if len(rows)] == [np.zeros((2, 16)).tolist()]


def test_a_function_may_refuse_the_further_probes():
    correct = Correct()

    def picky(updates, example_counts):
        if len(updates) != 3 or not np.isfinite(np.concatenate(updates[0], axis=None)).all():
            raise ValueError("no")
        return correct(updates, example_counts) if updates[0][0].size == 6 else None

    found = fedbound.audit(picky, **CLAIM, trials=1000)
    shown = "\n".join(wording.audit(found))
    assert not found.violated
    for words in "ValueError: no", "larger cohort", "with a NaN", "large tensors", "aborts":
        assert words in shown


def test_outputs_that_stay_non_finite_are_noted():
    def total(self, rows):
        self.kept[0] = 0 * self.kept.get(0, 0) + 0 * rows.sum()
        return Correct.total(self, rows) + self.kept[0]

    (note,) = attacked(having(total=total)(), NON_FINITE, 300)[1]
    assert "stayed non-finite" in note


def clipping_to(factor):
    return Fault(
        contribute, BOUND, f"{BOUND[:-1]}._replace(clip_norm=now.clip_norm * ({factor})))", ""
    )


@pytest.mark.parametrize(
    ("fault", "probe"),
    [
        (clipping_to("1 + method.last_gradient"), "LUS by utility"),
        (clipping_to("1 + (hasattr(own, '_mask') and not method.last_gradient)"), "by magnitude"),
        (clipping_to("method.local_steps"), "three local steps"),
        (Fault(Sums.__init__, SCALE, f"{SCALE} / (1 + bool(method.blur.lam))", ""), "BLUR)"),
    ],
)
@pytest.mark.slow
def test_a_fault_that_needs_one_of_the_simulators_options_is_flagged(fault, probe):
    with planted(fault):
        found = fedbound.audit(**CLAIM, trials=1000)
    assert found.violated
    assert probe in found.probe


NAN_PAST_THE_CLIP = [
    Fault(norms.discard_non_finite, "not discarded.any()", "True", ""),
    Fault(mechanism.bound, "before.isfinite().all()", "True", ""),
]


@pytest.mark.parametrize(
    ("faults", "kind"),
    [
        (NAN_PAST_THE_CLIP, probes.non_finite),
        ([FAULTS["the same noise in every round"]], probes.consecutive),
    ],
)
def test_the_simulator_gets_non_finite_updates_and_consecutive_rounds(faults, kind):
    families = [family for family in simulator_families(3, 1, 0) if family.probes is kind]
    with planted(*faults):
        assert min(Auditor(1, CLAIMED).further(f, 1000, LEVEL / 50).lead for f in families) > 0

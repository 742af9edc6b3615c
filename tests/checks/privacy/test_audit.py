"""Audits: their statistics, the simulator's release, users' code, and the privacy claims."""

import json
import math
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
from scipy import stats

import fedbound
from fedbound.checks.privacy.audit import foreign
from fedbound.checks.privacy.audit.attack import Attack, Neighbours, Rates
from fedbound.checks.privacy.audit.release import gaussian
from fedbound.checks.privacy.audit.simulated import sending, simulated_sampler
from fedbound.theory.privacy.tradeoff import EPSILONS, TradeOff

from builders import CLAIMS, ROOT, assert_refused, command
from mutants import FAULTS, planted

EXAMPLE = ROOT / "examples" / "my_mechanism.py"


def test_the_claimed_curve_is_just_above_the_gaussian_one():
    alarms = np.geomspace(1e-7, 0.999, 200)
    for sigma in 0.4, 1, 10:
        allowed = TradeOff(gaussian(sigma).deltas(1, EPSILONS)).most_hits(alarms)
        excess = allowed - stats.norm.cdf(stats.norm.ppf(alarms) + 1 / sigma)
        assert excess.min() > -1e-12
        assert excess.max() < 1e-4


@pytest.mark.parametrize(("alarms", "hits"), [(0, 1000), (3, 40), (500, 0)])
def test_the_bounds_are_clopper_and_pearsons(alarms, hits):
    rates = Rates.of(np.array([[alarms], [hits]]), 1000, 0.1)
    without, with_user = (stats.binomtest(k, 1000).proportion_ci(0.95) for k in (alarms, hits))
    assert rates.hits == pytest.approx(
        [with_user.low, 1 - with_user.high, without.low, 1 - without.high]
    )
    assert rates.false_alarms == pytest.approx(
        [without.high, 1 - without.low, with_user.high, 1 - with_user.low]
    )


def test_false_alarms_stay_within_the_level():
    rng, claimed = np.random.default_rng(0), TradeOff(gaussian(1).deltas(1, EPSILONS))
    exact = Neighbours(
        lambda n: rng.normal(0, 1, (n, 1)), lambda n: rng.normal(1, 1, (n, 1)), np.ones(1)
    )
    leads = [Attack(exact, 200).rates(2000, 0.2).leads(claimed).max() for _ in range(100)]
    assert np.mean(np.array(leads) > 0) <= 0.2
    assert np.median(leads) > -0.2  # and it is not far from an alarm


def test_the_simulators_release_is_bounded_from_both_sides():
    flags = ["--clip-norm", 0.1, "--noise-multiplier", 1, "--trials", 50_000, "--json"]
    result = command("audit", *flags)
    found = json.loads(result.stdout)
    assert (result.exit_code, found["violated"]) == (0, False)
    assert found["notes"] == []
    assert 2.1 < found["epsilon_lower"] < found["epsilon_claimed"] == pytest.approx(4.37718)


@pytest.mark.parametrize(
    "name", ["per-tensor clip", "all clients share one noise", "noise 10% low"]
)
def test_the_audit_runs_the_simulators_real_code(name):
    with planted(FAULTS[name]):
        found = fedbound.audit(clip_norm=3, noise_multiplier=1, trials=30_000)
    assert found.violated == (name != "all clients share one noise")  # which only adds more


@pytest.fixture
def plain_probes(monkeypatch):
    """For faults that these must show. test_audit_families.py has the others."""
    monkeypatch.setattr(foreign, "foreign_families", lambda _: [])


def aggregation(fault, clip_norm=0.5, sigma=1.0):
    rng = np.random.default_rng(1)

    def clip(vector):
        norm = math.sqrt(vector @ vector)
        return vector / max(1, norm / clip_norm) if math.isfinite(norm) else np.zeros(len(vector))

    def aggregate(updates, example_counts):
        rows = [np.concatenate(update, axis=None) for update in updates]
        weights = np.full(len(rows), 1 / len(rows))
        noise = rng.normal(0, sigma * clip_norm / len(rows), len(rows[0]))
        clipped = [clip(row) for row in rows]
        match fault:
            case "per-tensor clip":
                clipped = [np.concatenate([clip(t.ravel()) for t in update]) for update in updates]
            case "weights by example count":
                weights = np.array(example_counts) / sum(example_counts)
            case "noise 20% low":
                noise *= 0.8
            case "no noise on one tensor":
                noise[-1] = 0
            case "the same noise on two tensors":
                noise[6:12] = noise[:6]
            case "clip after averaging":
                clipped = [clip(weights @ rows)] * len(rows)
            case "clip after summing":
                clipped = [clip(sum(rows)) / len(rows)] * len(rows)
            case "squared norm":
                clipped = [row * min(1, clip_norm / (row @ row or 1)) for row in rows]
            case "no noise on zeros":
                noise *= (weights @ clipped) != 0
            case "zero divided by zero":
                clipped = [row / np.linalg.norm(row) * clip_norm for row in rows]
        mean = weights @ clipped + noise
        ends = accumulate(tensor.size for tensor in updates[0])
        return [
            mean[n - t.size : n].reshape(t.shape) for t, n in zip(updates[0], ends, strict=True)
        ]

    return aggregate


@pytest.mark.parametrize(
    ("fault", "probe"),
    [
        ("per-tensor clip", "spread over all tensors"),
        ("weights by example count", "most of the examples"),
        ("noise 20% low", "as long as the clip norm"),
        ("no noise on one tensor", ""),
        ("the same noise on two tensors", "least noise"),
        ("clip after averaging", ""),
        ("clip after summing", "opposes"),
        ("squared norm", ""),
        ("no noise on zeros", ""),
        ("zero divided by zero", "opposes"),
    ],
)
@pytest.mark.slow
def test_a_faulty_mechanism_is_flagged(fault, probe):
    trials = 8000 if fault == "noise 20% low" else 3000
    found = fedbound.audit(aggregation(fault), clip_norm=0.5, noise_multiplier=1, trials=trials)
    assert found.violated
    assert found.hit_rate > found.allowed_hit_rate
    assert probe in found.probe


@pytest.mark.parametrize(("fault", "violated"), [(None, False), ("per-tensor clip", True)])
@pytest.mark.slow
def test_under_heavy_noise_a_group_shows_the_fault(fault, violated, request):
    if violated:
        request.getfixturevalue("plain_probes")
    found = fedbound.audit(
        aggregation(fault, sigma=8), clip_norm=0.5, noise_multiplier=8, trials=1500
    )
    assert (found.violated, found.planted_clients) == (violated, 8 if violated else 1)


@pytest.mark.usefixtures("plain_probes")
def test_under_light_noise_the_probe_that_shows_the_fault_is_still_chosen():
    faulty = aggregation("per-tensor clip", sigma=0.2)
    assert fedbound.audit(faulty, clip_norm=0.5, noise_multiplier=0.2, trials=5000).violated


@pytest.mark.parametrize(("name", "status"), [("correct", 0), ("clips_each_tensor", 1)])
@pytest.mark.slow
def test_the_example_mechanisms(name, status, request):
    if status:
        request.getfixturevalue("plain_probes")
    flags = ["--clip-norm", 1, "--noise-multiplier", 1, "--trials", 1000]
    result = command("audit", *flags, "--mechanism", f"{EXAMPLE}:{name}")
    assert (result.exit_code, "VIOLATED" in result.stdout) == (status, bool(status))


def test_a_mechanism_may_print_and_work_in_place(tmp_path):
    source = "print('loading')\ndef f(updates, counts):\n    print('called')\n"
    source += "    assert updates[1][0].max() != 7\n    updates[1][0][:] = 7\n    return updates[0]"
    (tmp_path / "m.py").write_text(source)
    flags = ["--clip-norm", 1, "--noise-multiplier", 1, "--trials", 1000, "--json"]
    assert json.loads(command("audit", *flags, "--mechanism", tmp_path / "m.py:f").stdout)[
        "violated"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--noise-multiplier 0", "not private"),
        ("--noise-multiplier 0.02 --mechanism m.py:flat", "never wrong"),
        ("--clip-norm 0", "clip_norm is 0.0"),
        ("--delta 1", "less than 1"),
        ("--trials 5", "trials is 5"),
        ("--mechanism m.py", "file.py:name"),
        ("--mechanism none.py:f", "no such file"),
        ("--mechanism m.py:typo", "It defines: fails, flat, nothing"),
        ("--mechanism m.py:fails", "m.py, line 1: ZeroDivisionError"),
        ("--mechanism m.py:flat", "shaped like one client's update"),
        ("--mechanism m.py:nothing", "returned NoneType"),
    ],
)
def test_a_bad_audit_is_refused(tmp_path, monkeypatch, flags, message):
    source = "def fails(u, n): 1 / 0\ndef flat(u, n): return [t.ravel() for t in u[0]]\n"
    (tmp_path / "m.py").write_text(source + "def nothing(u, n): pass")
    monkeypatch.chdir(tmp_path)
    usual = ["--clip-norm", 1, "--noise-multiplier", 1]
    assert_refused(command("audit", *usual, *flags.split()), message)


def test_the_realised_divisors_witness():
    """One user against two, at rate ½, with zero updates: the event ‖output‖² < 500σ²S²."""
    config = sending(np.zeros((2, 1000)), None, 1, rounds=1, cohort_size=1, noise_multiplier=1)

    def frequency(**world):
        outputs = simulated_sampler(config, np.random.SeedSequence(0), **world)(2000)
        return np.mean(np.square(outputs).sum(1) < 500)

    assert frequency(realised_divisor=True) == pytest.approx(0.25, abs=0.03)
    assert frequency(realised_divisor=True, last_is_absent=True) == frequency() == 0
    assert stats.chi2.cdf(500, 1000) / 2 == pytest.approx(2e-44, rel=0.05, abs=0)


@pytest.mark.slow
def test_a_privacy_counterexample_replays_and_its_repair_survives_it(tmp_path):
    (result,) = fedbound.verify(tmp_path, claims=[CLAIMS["theorem1-fixed-size"]]).claims
    saved = tmp_path / result.counterexample
    replayed = fedbound.replay(saved)
    assert (replayed.verdict, replayed.lhs, replayed.rhs) == ("refuted", result.lhs, result.rhs)
    assert "Privacy claims under attack" in (tmp_path / "report.html").read_text()
    for other, verdict in ("theorem1-fixed-size-repaired", "holds"), ("theorem1", "out-of-scope"):
        renamed = replace(CLAIMS[other], id=result.id)
        assert fedbound.replay(saved, claims=[renamed]).verdict == verdict

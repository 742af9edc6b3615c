"""The ε of several runs together, against dp-accounting's own composition."""

import json
import math
import shutil

import dp_accounting as dp
import numpy as np
import pytest
from test_defaults import frame

import fedbound
from fedbound.theory.privacy.accounting import Mechanism, together

from builders import ROOT, assert_refused, command, separable
from stored_runs import edit_summary, interrupted_after, summary


def stored(folder, clients=50, **keys):
    usual = {"sampling": "poisson", "cohort_size": 5, "rounds": 20, "noise_multiplier": 1.5}
    return fedbound.run(separable([[1]] * clients, measure_every=0, **usual | keys), folder)


def theirs(events, delta=1e-5):
    return dp.pld.PLDAccountant().compose(dp.ComposedDpEvent(events)).get_epsilon(delta)


def sampled(rate, sigma, count):
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(sigma)), count)


@pytest.mark.parametrize("seed", range(6))
def test_totals_agree_with_dp_accounting(tmp_path, seed):
    rng, folders, events = np.random.default_rng(seed), [], []
    for k in range(2 + seed % 3):
        size, rounds, sigma = (
            int(rng.integers(1, 11)),
            int(rng.integers(5, 30)),
            rng.uniform(0.8, 6),
        )
        keys, rate, turns = [
            ({}, size / 50, rounds),
            ({"bands": 3}, 3 * size / 50, math.ceil(rounds / 3)),
            ({"noise": "banded", "min_separation": 5}, 1, math.ceil(rounds / 5)),
        ][(seed + k) % 3]
        own = {"cohort_size": size, "rounds": rounds, "noise_multiplier": sigma}
        folders.append(stored(tmp_path / str(k), **own, **keys))
        events.append(sampled(rate, sigma, turns))
    assert fedbound.privacy(*folders).epsilon == pytest.approx(theirs(events), rel=2e-3)


def test_one_run_has_its_own_epsilon_however_often_it_is_named(tmp_path):
    for k, keys in enumerate([{}, {"sampling": "fixed", "error_feedback": True}]):
        folder = stored(tmp_path / str(k), **keys)
        assert fedbound.privacy(folder, folder / ".").epsilon == summary(folder)["epsilon"]


def test_fixed_size_runs_add_up_as_one_longer_run_does(tmp_path):
    runs = [stored(tmp_path / str(t), sampling="fixed", rounds=t) for t in (10, 30)]
    sizes = {"clients": 50, "cohort_size": 5, "noise_multiplier": 1.5, "sampling": "fixed"}
    whole = fedbound.privacy(rounds=40, **sizes).epsilon
    assert fedbound.privacy(*runs).epsilon == pytest.approx(whole, rel=2e-3)


def test_surveys_and_statistics_are_counted(tmp_path):
    runs = [fedbound.train(frame(), target_epsilon=3, rounds=10, out=tmp_path / n) for n in "abc"]
    events, counts = [], 0
    for own in map(summary, (run.folder for run in runs)):
        sigmas = own["statistics_noise"], own["noise_multiplier"] / 2**0.5  # two turns each
        events += map(dp.GaussianDpEvent, sigmas)
        counts += own["survey"]["count_epsilon"]
    total = fedbound.privacy(*runs)
    assert total.epsilon == pytest.approx(theirs(events, 0.7e-5) + counts, rel=1e-3)
    assert (total.delta, 5 < total.epsilon < 6.5) == (1e-5, True)
    many = [shutil.copytree(runs[0].folder, tmp_path / str(k)) for k in range(12)]
    assert fedbound.privacy(*many).delta == 2.4e-5  # their surveys alone have 1.2e-5
    with pytest.raises(fedbound.InputError, match="surveys alone"):
        fedbound.privacy(*many, delta=1e-5)


def test_the_command_counts_a_stopped_runs_rounds_and_says_what_it_covers(tmp_path):
    with interrupted_after(7):
        stored(tmp_path / "a")
    runs = tmp_path / "a", stored(tmp_path / "b", delta=1e-6)
    found = json.loads(command("privacy", *runs, "--json").stdout)
    assert found["epsilon"] == pytest.approx(theirs([sampled(0.1, 1.5, 27)], 1e-6), rel=2e-3)
    assert "describes a simulation" in command("privacy", *runs).stdout


def test_it_fails_closed(tmp_path):
    one, bare = stored(tmp_path / "one"), stored(tmp_path / "bare", noise_multiplier=0)
    cyclic = stored(tmp_path / "cyclic", cohorts="weighted")
    assert [fedbound.privacy(one, other).epsilon for other in (bare, cyclic)] == [math.inf] * 2
    assert_refused(
        command("privacy", one, stored(tmp_path / "fixed", sampling="fixed")), "replaced"
    )
    assert_refused(command("privacy", one, "--rounds", 5), "delta alone")
    assert_refused(command("privacy", one, tmp_path / "nothing"), "not a run folder")
    assert_refused(command("privacy", "--rounds", 5), "clients is missing")
    own = stored(tmp_path / "own", algorithm=f"{ROOT}/examples/normec.py:normec")
    assert fedbound.privacy(own).epsilon == summary(own)["epsilon"]
    edit_summary(own, epsilon=900)  # as a multiplier far below the config's would leave it
    assert_refused(command("privacy", own), "spends other than its config says")


def test_a_model_card_can_state_the_total(tmp_path):
    best, other = (fedbound.train(frame(), target_epsilon=3, rounds=t) for t in (10, 5))
    public = fedbound.release(best, tmp_path / "public", also=[other])
    told = json.loads((public / "privacy.json").read_text())
    assert (told["epsilon"], told["together"]["runs"]) == (best.privacy.epsilon, 2)
    assert told["together"]["epsilon"] == fedbound.privacy(best, other).epsilon
    assert "names 2 runs on the same users" in (public / "README.md").read_text()
    seeded = fedbound.train(frame(), target_epsilon=3, rounds=5, seed=0)
    with pytest.raises(fedbound.InputError, match="no total holds"):
        fedbound.release(best, tmp_path / "wrong", also=seeded)
    assert not (tmp_path / "wrong").exists()


@pytest.mark.parametrize("keys", [{}, {"sampling": "fixed"}, {"bands": 2}], ids=str)
def test_a_long_run_that_stopped_has_the_epsilon_of_its_rounds(tmp_path, keys):
    with interrupted_after(131):
        stored(tmp_path, rounds=2100, **keys)
    planned = fedbound.privacy(clients=50, cohort_size=5, rounds=131, noise_multiplier=1.5, **keys)
    assert fedbound.privacy(tmp_path).epsilon == planned.epsilon


def test_a_small_delta_costs_no_accuracy():
    one = Mechanism(sampling="poisson", clients=2 * 10**6, cohort_size=5000, noise_multiplier=1)
    total = together([(one, 2000)] * 3, 1e-10).epsilon
    assert total == pytest.approx(one.epsilon(6000, 1e-10).epsilon, rel=5e-3)

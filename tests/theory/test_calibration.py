"""From a target ε to the noise: in the accountant, the `privacy` command and a run."""

import json
import math
from dataclasses import replace

import pytest

import fedbound
from fedbound import theory
from fedbound.sim.store.folder import read_run
from fedbound.theory.papers.blur_lus.privacy import theorem1_c2
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.calibration import calibrate, noise_curve

from builders import assert_refused, command, digits

RUN = ["--clients", 1000, "--cohort-size", 40, "--rounds", 1000]


def mechanism(clients=1, cohort_size=1, sampling="poisson"):
    return Mechanism(
        sampling=sampling, clients=clients, cohort_size=cohort_size, noise_multiplier=1
    )


@pytest.mark.parametrize(("target", "sigma"), [(10, 0.49989), (0.01, 243.785), (1000, 0.024582)])
def test_one_release(target, sigma):
    assert calibrate(mechanism(), 1, 1e-5, target).noise_multiplier == pytest.approx(sigma, 5e-4)


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
@pytest.mark.parametrize("target", [0.01, 3, 720, 1000])  # e^720 is near the end of float64
def test_a_target_is_never_overshot_and_nearly_met(sampling, target):
    found = calibrate(mechanism(1000, 40, sampling), 1000, 1e-5, target)
    assert 0.999 * target < found.epsilon(1000, 1e-5).epsilon <= target


def test_a_small_target_is_met_at_a_delta_too_small_for_the_fft():
    epsilon, accountant = calibrate(mechanism(1000, 40), 10, 1e-18, 0.01).epsilon(10, 1e-18)
    assert (0.00999 < epsilon <= 0.01, accountant) == (True, "PLD")


def test_the_command_goes_both_ways():
    def ask(*flags):
        return json.loads(command("privacy", *RUN, "--delta", 1e-5, "--json", *flags).stdout)

    found = ask("--target-epsilon", 8.492)
    assert found["noise_multiplier"] == pytest.approx(1, rel=1e-3)
    assert ask("--noise-multiplier", found["noise_multiplier"]) == found
    assert (found["delta"], found["accountant"]) == (1e-5, "PLD")
    assert found["adjacency"] == "add or remove one user"
    assert ask("--noise-multiplier", 0)["epsilon"] is None


def test_the_command_shows_what_an_epsilon_means():
    shown = command("privacy", *RUN, "--noise-multiplier", 1).stdout
    assert "ε = 8.494 at δ = 1e-05 (add or remove one user; PLD accountant)" in shown
    assert "not private" in command("privacy", *RUN, "--noise-multiplier", 0).stdout
    assert "1/N" in command("privacy", *RUN, "--noise-multiplier", 1, "--delta", 0.01).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cohort-size 1001 --noise-multiplier 1", "only 1000 clients"),
        ("--clients 0 --noise-multiplier 1", "clients is 0"),
        ("--rounds 0 --noise-multiplier 1", "rounds is 0"),
        ("--delta 1 --noise-multiplier 1", "less than 1"),
        ("--delta 0 --noise-multiplier 1", "greater than 0"),
        ("--delta 1e-300 --noise-multiplier 1", "too small to compute"),
        ("--noise-multiplier 1 --target-epsilon 1", "keep one"),
        ("", "noise_multiplier is missing"),
        ("--noise-multiplier nan", "finite"),
        ("--noise-multiplier -1", "noise_multiplier is -1"),
        ("--target-epsilon 1 --rounds 1 --delta 0.05", "any noise would meet"),
        ("--target-epsilon 0", "should be positive"),
        ("--target-epsilon 1e-6 --delta 1e-30", "over the limit"),
    ],
)
def test_a_meaningless_request_is_refused(flags, message):
    result = command("privacy", *RUN, "--json", *flags.split())
    assert_refused(result, message)
    assert not result.stdout


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_a_run_adds_the_noise_that_its_target_needs(tmp_path, sampling):
    tables = digits(rounds=30, sampling=sampling, measure_every=0, target_epsilon=5)
    del tables["protocol"]["noise_multiplier"]
    run = read_run(fedbound.run(tables, tmp_path))
    asked = fedbound.privacy(
        clients=6, cohort_size=3, rounds=30, target_epsilon=5, sampling=sampling
    )
    assert run.config.protocol.noise_multiplier == asked.noise_multiplier
    assert 4.99 < run.summary.epsilon == asked.epsilon == run.rounds["epsilon"].max() <= 5
    assert run.summary.target_epsilon == 5
    measured = math.sqrt((run.rounds["noise_norm"] ** 2).mean() / 650) * 3 / 0.1
    assert measured == pytest.approx(asked.noise_multiplier, rel=0.02)


def least_c2(clients, cohort_size, rounds):
    s = theory.Setting(N=clients, P=cohort_size, T=rounds, d=1, Q=1, eta_l=1, S=1)
    edge = (cohort_size / clients) ** 2 * rounds
    curve = zip(*noise_curve(mechanism(clients, cohort_size), rounds, 1e-5, edge), strict=True)
    return max(theorem1_c2(replace(s, sigma=z), epsilon=e, delta=1e-5) for z, e in curve)


def test_no_one_c2_serves_every_run():
    """With q = 1, ε = T needs σ > 1/√2 however large T is, and Theorem 1 asks for less and less."""
    assert least_c2(1, 1, 1) == pytest.approx(3.7306 / math.sqrt(math.log(1e5)), rel=1e-3)
    assert least_c2(1, 1, 10**6) == pytest.approx(math.sqrt(10**6 / 2 / math.log(1e5)), rel=0.01)

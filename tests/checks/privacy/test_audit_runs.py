"""The audit of whole runs: of users' mechanisms and samplers, and of the simulator."""

import json
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
import torch

import fedbound
from fedbound.checks.privacy.audit.cohorts import cohorts_finding
from fedbound.checks.privacy.audit.patterns import worst_pattern
from fedbound.sim.algorithm import correlated, seating
from fedbound.sim.config.file import parse_config
from fedbound.sim.store import checkpoint

from aggregators import MAIN, Correct, having
from builders import ROOT, assert_refused, command, separable
from matrices import patterns
from mutants import Fault, planted
from run_mechanisms import MECHANISMS, Banded, audited, flagged

EXAMPLES = ROOT / "examples" / "audits"
CLAIM = "--clip-norm", 1, "--noise-multiplier", 1
SHORT = {"rounds": 8, "min_separation": 4}


@pytest.mark.slow
@pytest.mark.parametrize("name", MECHANISMS)
def test_each_fault_is_flagged_by_its_family_and_the_correct_mechanism_by_none(name):
    kind, family = MECHANISMS[name]
    found = audited(kind, 0)
    assert found.violated == bool(family)
    assert flagged(found)[:1] == [family] * bool(family)
    assert found.epsilon_claimed == pytest.approx(6.573, abs=1e-3)  # of μ = √2


def test_the_command_lists_every_family():
    short = "--rounds", 4, "--min-separation", 2, "--trials", 1000
    result = command("audit", *CLAIM, *short, "--mechanism", f"{EXAMPLES / 'banded.py'}:Banded")
    assert result.exit_code == 0
    assert result.stdout.count("”: passed") == 6
    assert "“stated matrix”: skipped, since no noise_coefficients" in result.stdout


def test_a_matrix_other_than_the_stated_one_is_flagged():
    class Toeplitz(Banded):
        def __init__(self, **claim):
            super().__init__(**claim)
            self.matrix = (np.eye(8) + np.eye(8, k=-1) / 2) / 1.25**0.5

    for column, families in ([1, 0.5], []), ([1, 0.6], ["stated matrix"]):
        assert flagged(audited(Toeplitz, 0, 1000, **SHORT, noise_coefficients=column)) == families


def test_a_nan_finding_does_not_hide_the_others():
    faulty = having(
        non_finite=MAIN["NaN past the clip"].non_finite, noise=MAIN["uniform noise"].noise
    )
    found = fedbound.audit(faulty, clip_norm=1, noise_multiplier=1, trials=2000)
    assert {"non-finite", "large tensors"} <= {*flagged(found)}
    assert len(found.families) == 7


def test_under_heavy_noise_a_group_is_planted_and_a_function_may_be_audited_too():
    claim = {"clip_norm": 1, "noise_multiplier": 8, "rounds": 4, "trials": 1000}
    assert not fedbound.audit(Correct(sigma=8), **claim).violated
    found = fedbound.audit(Correct(sigma=5), **claim)
    assert (flagged(found)[0], found.planted_clients) == ("plain, in a group", 8)


@pytest.mark.parametrize("keys", [{"bands": 3}, {"noise": "blt", "min_separation": 4}], ids=str)
def test_the_simulator_passes(keys):
    options = keys | {"server_momentum": 0.9, "clip_quantile": 0.5, "error_feedback": True}
    found = fedbound.audit(
        algorithm=options, clip_norm=2, noise_multiplier=1, rounds=8, trials=1000
    )
    assert {one.result for one in found.families} == {"passed"}


@pytest.mark.parametrize(
    ("fault", "family"),
    [
        (Fault(correlated.correlate, " * float(matrix.scales[t])", "", ""), "plain"),
        (Fault(correlated.correlate, "-weight", "-0.8 * weight", ""), "stated matrix"),
        (Fault(checkpoint._read, "buffer.to(", "buffer.mul(0).to(", ""), "resumed noise"),
        (Fault(seating.Seating.due, "t * self", "3 * t * self", ""), "participation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_in_the_simulator_are_flagged(fault, family):
    sizes = {"clients": 24, "cohort_size": 4, "trials": 1000}
    with planted(fault):
        found = fedbound.audit(clip_norm=1, noise_multiplier=1, noise="banded", **SHORT, **sizes)
    assert flagged(found)[0] == family


def sampled(draw, clients=40, **keys):
    usual = {"rounds": 8, "cohort_size": 5, "sampling": "poisson"}
    claim = parse_config(separable([[1]] * 40, **usual | keys)).protocol
    rng = np.random.default_rng(0)
    return cohorts_finding(lambda: [[*c] for c in draw(rng)], claim, clients, 1e-4)


def poisson(rate, groups=1):
    def draw(rng):
        due = np.arange(40) % groups == np.arange(8)[:, None] % groups
        return map(np.flatnonzero, due & (rng.random((8, 40)) < rate))

    return draw


@pytest.mark.parametrize(
    ("draw", "keys", "words"),
    [
        (poisson(1 / 8), {}, ""),
        (poisson(1 / 2, 4), {"bands": 4}, ""),
        (poisson(1.15 / 8), {}, "too many clients"),
        (lambda _: poisson(1 / 9)(np.random.default_rng(1)), {}, "100 of 100 runs"),
        (lambda rng: rng.permutation(40).reshape(8, 5), {}, "too few clients out"),
        (poisson(0.1, 5), {"bands": 4}, "different groups"),
        (lambda _: [[7], [], [], [7], [], [], [], []], {"min_separation": 4}, "rounds 1 and 4"),
        (lambda _: [["a", "a"]] + [[]] * 7, {"max_participations": 5}, "rounds 1 and 1"),
        (lambda _: [[7], []] * 4, {"min_separation": 2, "max_participations": 3}, "4 times"),
        (lambda _: [[7], []] * 4, {"min_separation": 2}, ""),
    ],
)
def test_samplers(draw, keys, words):
    found = sampled(draw, **keys)
    assert found.result == ("violated" if words else "passed")
    assert words in found.probe


def test_a_rate_is_not_passed_without_the_sizes_that_state_it():
    assert sampled(poisson(1), clients=None).result == "skipped"


def test_the_pattern_keeps_the_limits_and_is_nearly_the_worst():
    shares = []
    for seed in range(60):
        rng, apart, most = np.random.default_rng(seed), 1 + seed % 3, 1 + seed % 4
        factor = np.tril(rng.normal(size=(8, 8)))
        gram, allowed = factor.T @ factor, [*patterns(8, apart, most)]
        best = max(
            np.array(s) @ gram[np.ix_(p, p)] @ s
            for p in allowed
            for s in product([1, -1], repeat=len(p))
        )
        signs = worst_pattern(gram, apart, most)
        assert np.flatnonzero(signs).tolist() in allowed
        shares.append(signs @ gram @ signs / best)
    assert np.mean(shares) > 0.95
    assert min(shares) > 0.6


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--min-separation", 4], "Give its rounds too"),
        (["--rounds", 513], "up to 512 rounds"),
        (["--rounds", 400], "Audit the same code at about 10"),
        (["--rounds", 4, "--bands", 3, "--min-separation", 2], "Give noise_coefficients"),
        (["--rounds", 4], "min_separation"),
    ],
)
def test_bad_input(flags, words):
    mechanism = f"{EXAMPLES / 'banded.py'}:Banded" if flags != ["--rounds", 400] else None
    assert_refused(
        command("audit", *CLAIM, *flags, *["--mechanism", mechanism] * bool(mechanism)), words
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "reference", "flags", "families"),
    [
        (
            "opacus",
            "with_opacus.py:Opacus",
            "--rounds 4 --clients 100 --cohort-size 10",
            ["non-finite"],
        ),
        ("flwr", "with_flower.py:Flower", "--rounds 4", ["non-finite"]),
        ("pfl", "with_pfl.py:Gaussian", "--rounds 4", ["non-finite"]),
        (
            "pfl",
            "with_pfl.py:Banded",
            "--rounds 24 --min-separation 12",
            ["plain", "long", "non-finite"],
        ),
    ],
)
def test_the_ready_examples(package, reference, flags, families):
    """`tox -e audits` installs these packages, at the versions of which the docs speak."""
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    result = command("audit", *CLAIM, "--json", "--mechanism", EXAMPLES / reference, *flags.split())
    found = [
        one["family"]
        for one in json.loads(result.stdout)["families"]
        if one["result"] == "violated"
    ]
    assert (found[0], found[-1]) == (families[0], families[-1])


class Signs(fedbound.ClientRule):
    def message(self, u, own, now):
        return torch.where(u > 0, 1.0, -1.0)


def test_a_rule_that_sends_something_for_a_zero_update_raises_no_false_alarm():
    claim = {"clip_norm": 1, "noise_multiplier": 1, "rounds": 4, "min_separation": 2}
    found = fedbound.audit(algorithm=fedbound.Algorithm(client=Signs()), **claim, trials=2000)
    assert (found.violated, found.epsilon_lower > 1) == (False, True)


def test_a_mechanism_that_gives_nans_for_zeros_is_not_passed():
    faulty = having(shrink=lambda self, row, norm: row / norm * min(norm, 1))
    with pytest.raises(fedbound.InputError, match="not finite when every update is zero"):
        fedbound.audit(faulty, clip_norm=1, noise_multiplier=1, rounds=2)


def test_stated_coefficients_may_have_unit_columns_and_clients_any_names():
    class Sites(Banded):
        def cohorts(self):
            return [[("site", k) for k in cohort] for cohort in super().cohorts()]

    keys = {"rounds": 4, "min_separation": 3, "noise_coefficients": [1, 0.5, 0.375]}
    assert {one.result for one in audited(Sites, 0, 1000, **keys).families} == {"passed"}

"""ε comes from an algorithm's releases, and is infinite wherever there is no argument for it."""

import json
import math
import re
from dataclasses import dataclass, fields, replace

import drawing_rules
import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.special import log_ndtr

import fedbound
from fedbound import Algorithm, ClientRule, Release, ServerRule
from fedbound.checks import accounted
from fedbound.checks.accounted import NoArgument, account
from fedbound.checks.privacy.audit.attack import Attack, Neighbours
from fedbound.checks.privacy.audit.simulated import sending, simulated_sampler
from fedbound.sim.algorithm import method as methods
from fedbound.sim.algorithm import step
from fedbound.sim.algorithm.builtin.adaptive_clip import adaptive_clip
from fedbound.sim.algorithm.mechanism import Sums
from fedbound.sim.algorithm.method import Method
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.file import parse_config
from fedbound.sim.config.protocol import Protocol
from fedbound.theory.privacy.tradeoff import EPSILONS, TradeOff

from builders import (
    NORMEC,
    PRIVATE_BUILT_INS,
    VARIANTS,
    assert_refused,
    command,
    separable,
    together,
)
from mutants import Fault, planted
from stored_runs import summary

SIZES = {"cohort_size": 20, "rounds": 4}
CLAIM = {"clip_norm": 1, "noise_multiplier": 1}
ADAPTIVE = PRIVATE_BUILT_INS["adaptive clip"]
EVERY_ONE = PRIVATE_BUILT_INS | {
    **{name: keys for name, keys in VARIANTS.items() if "warm_start" not in keys},
    "all": together(PRIVATE_BUILT_INS),
    "own": {"algorithm": f"{NORMEC}:normec"},
}


def tables(**keys):
    keys = SIZES | {"sampling": "poisson", "noise_multiplier": 1, "measure_every": 0} | keys
    return separable([[1]] * 100, **keys)


def method(**keys):
    return method_of(parse_config(tables(**keys)).protocol)


@pytest.mark.parametrize("name", EVERY_ONE)
def test_under_poisson_sampling_each_costs_the_epsilon_of_its_sigma(name, tmp_path):
    stated = summary(fedbound.run(tables(**EVERY_ONE[name]), tmp_path))["epsilon"]
    planned = fedbound.privacy(clients=100, noise_multiplier=1, client_state=True, **SIZES)
    assert stated == planned.epsilon


def test_the_count_takes_its_share_of_sigma():
    releases = method(**ADAPTIVE).releases
    assert releases["update"].noise_multiplier == pytest.approx(5 / 3)
    assert releases["count"].noise_multiplier * releases["count"].norm == 0.625
    assert method(clip_quantile=0.5).releases["count"].noise_multiplier == 2 * 20 / 20
    assert not method(clip_quantile=0.5, noise_multiplier=0).noised


@pytest.mark.parametrize("keys", [{"error_feedback": True}, EVERY_ONE["own"]])
def test_clients_with_state_get_no_credit_for_fixed_size_cohorts(keys, tmp_path):
    found = summary(fedbound.run(tables(sampling="fixed", noise_multiplier=4, **keys), tmp_path))
    assert found["accountant"] == "unsampled Gaussian"
    flags = "--clients 100 --cohort-size 20 --rounds 4 --noise-multiplier 4 --sampling fixed --json"
    planned = json.loads(command("privacy", *flags.split(), "--client-state").stdout)
    assert planned["epsilon"] == found["epsilon"]
    e = found["epsilon"]  # four releases of sensitivity 2 under σ = 4 are one with σ = 1
    assert math.exp(log_ndtr(0.5 - e)) - math.exp(e + log_ndtr(-0.5 - e)) == pytest.approx(1e-5)


@pytest.mark.parametrize(
    "keys", [ADAPTIVE | {"count_noise": 9}, {"error_feedback": True, "sampling": "fixed"}]
)
def test_a_target_is_met_by_all_the_releases_together(keys, tmp_path):
    found = summary(fedbound.run(tables(noise_multiplier=None, target_epsilon=2, **keys), tmp_path))
    assert 1.99 < found["epsilon"] <= 2


@pytest.mark.parametrize("count_noise", [None, 0])
def test_a_target_that_the_count_cannot_meet_names_a_count_noise_that_does(count_noise, tmp_path):
    keys = {"noise_multiplier": None, "target_epsilon": 0.5, "clip_quantile": 0.5}
    with pytest.raises(
        fedbound.InputError, match=r"target_epsilon = 0\.5 needs σ = 3\."
    ) as refusal:
        fedbound.run(tables(**keys, count_noise=count_noise), tmp_path)
    cure = float(re.search(r"such as to (.*)\.", str(refusal.value))[1])
    assert (
        0.49 < summary(fedbound.run(tables(**keys, count_noise=cure), tmp_path))["epsilon"] <= 0.5
    )


class Counting(ClientRule):
    def message(self, u, own, now):
        return {"update": u, "one": 1, "two": u}


def counting(**one):
    return Algorithm(client=Counting(), release={"one": Release(**one), "two": Release(norm=3)})


def test_messages_share_sigma_equally_unless_they_say():
    def multipliers(**one):
        return [r.noise_multiplier for r in method(algorithm=counting(**one)).releases.values()]

    assert multipliers() == pytest.approx([math.sqrt(3)] * 3)
    assert multipliers(noise_multiplier=math.sqrt(2)) == pytest.approx([2, math.sqrt(2), 2])
    with pytest.raises(fedbound.InputError, match="leave the update none"):
        multipliers(noise_multiplier=1)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (lambda: {"control_variates": True}, "the message `control` is sent with no bound"),
        (lambda: VARIANTS["warm estimates"], "warm_start gives the server the mean gradient"),
        (
            lambda: {"algorithm": counting(noise_multiplier=0)},
            "the message `one` is sent with no noise",
        ),
        (
            lambda: {"algorithm": Algorithm(release=Release(bound="none"))},
            "`update` is sent with no bound",
        ),
    ],
)
def test_a_message_without_a_bound_or_noise_has_no_finite_epsilon(keys, reason, tmp_path):
    folder = fedbound.run(tables(**keys()), tmp_path / "run")
    assert summary(folder)["epsilon"] is None
    assert np.isinf(pd.read_parquet(folder / "rounds.parquet")["epsilon"]).all()
    for text in summary(folder)["accountant"], *summary(folder)["coverage"]:
        assert reason in text
    assert reason in fedbound.report(folder).read_text()
    with pytest.raises(fedbound.InputError, match=f"no noise can meet target_epsilon.*{reason}"):
        fedbound.run(tables(noise_multiplier=None, target_epsilon=1, **keys()), tmp_path / "other")
    with pytest.raises(fedbound.InputError, match=f"no claim to test.*{reason}"):
        fedbound.audit(algorithm=keys(), **CLAIM)


def test_an_option_that_the_accountant_does_not_know_has_no_finite_epsilon():
    @dataclass(frozen=True, kw_only=True)
    class Weighted(Method):
        client_weights: bool = True

    @dataclass(frozen=True, kw_only=True)
    class PerTensor(Release):
        per_tensor: bool = True

    plain = method()
    unknown = {
        "client_weights": Weighted(**{f.name: getattr(plain, f.name) for f in fields(plain)}),
        "per_tensor": replace(plain, releases={"update": PerTensor(noise_multiplier=1)}),
        "shuffled sampling": replace(plain, sampling="shuffled"),
        "the rule Counting": replace(plain, client_rules=(Counting(),)),
    }
    for words, changed in unknown.items():
        with pytest.raises(NoArgument, match=f"no argument for {words}"):
            account(changed, 100)


def test_a_new_key_of_the_protocol_must_reach_the_method():
    """The round reads only the method, so a key that changes none of it would be ignored."""
    elsewhere = {"batch_size", "delta", "target_epsilon", "max_epsilon", "algorithm_options"}
    base = together(PRIVATE_BUILT_INS) | {"sparsity": 0.5, "blur": 0.1}
    base |= {"server_optimizer": "kingma-ba", "error_compensation": 1, "projection": 2}
    changes = {"sampling": "fixed", "noise_at": "server", "blur_gate": "always", "bound": "clip"}
    changes |= {"sparsity_score": "magnitude", "server_optimizer": "sgd", "server_betas": [0, 0]}
    changes |= {"error_feedback": False, "control_variates": True, **EVERY_ONE["own"]}
    changes |= {"rounds": 2, "cohort_size": 2, "local_steps": 2, "cohorts": "weighted"}
    changes |= {"projection_shape": "ball"}
    noises = {"noise": "blt", "bands": 2, "noise_coefficients": [1, 1], "buffers": 2}
    changes |= noises | {"min_separation": 2, "max_participations": 2}
    for key in Protocol.model_fields.keys() - elsewhere:
        value = changes.get(key, "linear" if key.endswith("schedule") else 0.7)
        before = {} if key == "algorithm" else base
        if key in noises:
            before = {"min_separation": 3, "noise": "blt" if key == "buffers" else "banded"}
        assert replace(method(**before | {key: value}), name="") != replace(
            method(**before), name=""
        )


@pytest.mark.parametrize("name", EVERY_ONE)
@pytest.mark.slow
def test_each_passes_its_audit(name):
    found = fedbound.audit(algorithm=EVERY_ONE[name], **CLAIM, trials=20_000)
    assert (found.violated, found.notes, found.adjacency) == (False, [], "add or remove one client")
    assert 1 < found.epsilon_lower < found.epsilon_claimed == pytest.approx(4.377, abs=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": drawing_rules.LAZY},
        {"algorithm": drawing_rules.QSGD},
        {"example_clip_norm": 2, "projection": 1, "projection_shape": "ball"},
    ],
    ids=["draws and asks", "QSGD", "by example"],
)
@pytest.mark.slow
def test_so_do_rules_that_draw_and_clipping_by_example(keys):
    found = fedbound.audit(algorithm=keys, **CLAIM, trials=20_000)
    assert not found.violated
    assert 0.5 < found.epsilon_lower < found.epsilon_claimed == pytest.approx(4.377, abs=1e-3)


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_a_whole_sampled_run_with_every_state_keeps_to_its_accountant(sampling):
    keys = together(PRIVATE_BUILT_INS) | {"rounds": 4, "cohort_size": 1, "noise_multiplier": 1}
    updates = np.array([[0.2], [-0.7], [3.0]])
    config = sending(updates, None, 1, sampling=sampling, **keys)
    other = (
        config
        if sampling == "poisson"
        else sending(updates * [[1], [1], [-1]], None, 1, sampling=sampling, **keys)
    )
    streams = np.random.SeedSequence(0).spawn(2)
    pair = Neighbours(
        simulated_sampler(other, streams[0], last_is_absent=other is config),
        simulated_sampler(config, streams[1]),
        np.ones(4),
    )
    rates, mechanism = (
        Attack(pair, 5000).rates(40_000, 1e-3),
        account(method_of(config.protocol), 3),
    )
    assert rates.leads(TradeOff(mechanism.deltas(4, EPSILONS))).max() < 0
    bolder = replace(mechanism, noise_multiplier=10)
    assert rates.leads(TradeOff(bolder.deltas(4, EPSILONS))).max() > 0  # so the attack has teeth


PEEK = "released={**released, UPDATE: updates.raw[:, 0]}"


@pytest.mark.parametrize(
    ("faults", "keys"),
    [
        pytest.param(
            [
                Fault(
                    Sums.release,
                    "if name in self._scales",
                    "if name in self._scales and name != 'count'",
                    "",
                )
            ],
            ADAPTIVE,
            id="an unnoised count",
        ),
        pytest.param(
            [Fault(step.step, "released=released", PEEK, "")],
            {"server_momentum": 0.5},
            id="a server rule that sees an update",
        ),
        pytest.param(
            [
                Fault(methods.with_noise, "** 0.5", "** 0", ""),
                Fault(accounted._together, "len(multipliers) == 1", "True", ""),
            ],
            ADAPTIVE,
            id="an option that the accountant ignores",
        ),
        pytest.param(
            [Fault(Sums.__init__, "limit(release, now)", "method.clip_norm", "")],
            {"clip_norm_schedule": [2]},
            id="noise that ignores the schedule",
        ),
    ],
)
def test_the_audit_catches(faults, keys):
    with planted(*faults):
        assert fedbound.audit(algorithm=keys, **CLAIM, trials=20_000).violated


def test_the_accountant_sees_a_count_that_lost_its_noise():
    unnoised = Fault(adaptive_clip, "2 * count_noise", "0", "")
    with planted(unnoised), pytest.raises(NoArgument, match="`count` is sent with no noise"):
        account(method(**ADAPTIVE), 100)


def test_a_users_server_rule_that_sees_an_update_is_refused():
    seen = []

    class Telling(ClientRule):
        def message(self, u, own, now):
            seen.append(u)
            return u

    class Peeking(ServerRule):
        def direction(self, a, own, now):
            return seen[-1]

    with pytest.raises(fedbound.InputError, match=r"Telling.message's seen.* has changed"):
        method(algorithm=Algorithm(client=Telling(), server=Peeking()))


def test_the_command_audits_a_file_or_a_configs_options(tmp_path):
    flags = "audit", "--clip-norm", 1, "--noise-multiplier", 1, "--trials", 2000, "--algorithm"
    assert "No violation" in command(*flags, f"{NORMEC}:normec").stdout
    (tmp_path / "a.toml").write_text(tomli_w.dumps(tables(control_variates=True)))
    assert_refused(command(*flags, tmp_path / "a.toml"), "`control` is sent with no bound")

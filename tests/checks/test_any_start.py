"""Claims about any state of the algorithm, and objectives that state their first states."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
import tomli_w
import torch

import fedbound
from fedbound import Algorithm, ClientRule, ServerRule, at_most, claim, equal, quantity, theory
from fedbound.checks.counterexample import judge_instance
from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.needs import Needs
from fedbound.checks.falsify import falsify
from fedbound.checks.judging.ranges.shell import LEVELS
from fedbound.checks.search.loop import Budget
from fedbound.sim.config.file import parse_config
from fedbound.sim.config.settings import recorded
from fedbound.sim.errors import InputError
from fedbound.sim.measure.quantity import Detail
from fedbound.sim.store.folder import read_run

from builders import assert_refused, command, prepared, separable

BETA = 0.5
MOMENTUM, SCAFFOLD = {"server_momentum": BETA}, {"control_variates": True}
PLAIN = [theory.EVERYONE, theory.EXACT_GRADIENTS, theory.NO_BLUR, theory.NO_MASK]
ONE_STEP = {"T": 1, "Q": 1, "S": np.inf}
ANY = {"assumes": PLAIN, "given": ONE_STEP, "start": "any"}


class Smoothed(ClientRule):
    def init(self, x):
        return {"Mean": 0 * x, "count": 0}

    def message(self, u, own, now):
        own.Mean, own.count = (own.Mean + u) / 2, own.count + 1
        return own.Mean


class Rooted(ServerRule):
    """It keeps the root of its second moment, which never reaches the model."""

    def init(self, x):
        return {"v": 0 * x}

    def direction(self, a, own, now):
        own.v = own.v.sqrt()
        return a


def searched(declared, seed=0, work=0.4):
    return falsify(declared, seed, Budget(work))


def instance(result):
    return parse_config(tomllib.loads(result.instance))


@claim("server", algorithm=MOMENTUM, **ANY)
def server_step(m, s):
    """‖x⁺ − x‖ ≤ η‖∇f‖"""
    return at_most(m.step_norm, s.c * m.grad_norm)


@claim("client", per="client", algorithm={"error_feedback": True}, **ANY)
def client_message(m, s):
    """A message is no longer than the update."""
    return at_most(m.sent.norm(), m.update_norm)


@claim("own", per="client", algorithm=Algorithm(client=Smoothed()), **ANY)
def own_message(m, s):
    """A smoothed message is no longer than the update."""
    return at_most(m.sent.norm(), m.update_norm)


@pytest.mark.parametrize("declared", [server_step, client_message, own_message], ids=lambda c: c.id)
def test_a_claim_that_needs_the_first_state_is_refuted_only_from_any(declared):
    from_first = replace(declared, start="first")
    assert searched(from_first).verdict == "holds"
    for seed in range(3):
        found = searched(declared, seed)
        assert (found.verdict, found.confirmation) == ("refuted", "ball arithmetic")
        config = instance(found)
        again = judge_instance(declared, config)
        assert (again.verdict, again.lhs, again.rhs) == ("refuted", found.lhs, found.rhs)
        assert judge_instance(from_first, config).verdict == "out-of-scope"
        (state,) = config.objective.states.values()  # the count is no vector
        assert np.size(state) == 1
        assert len(repr(abs(np.ravel(state)[0].item()))) <= 6


def heavy_ball(share):
    """With 1 for the `share`, the least weight on the last step for which the energy falls."""

    @claim("energy", algorithm=MOMENTUM, **ANY | {"assumes": [*PLAIN, theory.SMOOTH]})
    def energy(m, s):
        last, step = s.eta_g * m.server_momentum_norm, m.step_norm
        weight = share * BETA / (2 * s.c)
        after, before = m.next_loss + weight * step**2, m.loss + weight * last**2
        return at_most(after - before, (s.L / 2 - (1 - BETA) / s.c) * step**2)

    return energy


def test_a_lyapunov_inequality_holds_and_one_with_too_small_a_weight_does_not():
    assert searched(heavy_ball(1), work=1).verdict == "holds"
    assert searched(heavy_ball(0.95), work=1).verdict == "refuted"


def tied(tolerance, factor):
    """Controls that cancel leave gradient descent, whose step is this `factor` of 1 too long."""

    @claim("tied", algorithm=SCAFFOLD, **ANY)
    def compare(m, s):
        c, each = m.server_control, m.client_control
        apart = (c - m.cohort_sum(each) / s.N).norm() <= tolerance * c.norm()
        spread = m.cohort_sum((each - c).norm()) > c.norm()
        bound = factor * s.c * (m.grad_norm + tolerance * c.norm())
        return at_most(m.step_norm, bound, where=apart & spread)

    return compare


def test_the_servers_state_is_at_times_the_mean_of_the_clients():
    assert searched(tied(1e-9, 1), work=1).verdict == "holds"
    assert searched(tied(1e-9, 0.9), work=1).verdict == "refuted"


def test_an_exact_equality_of_states_is_not_taken_for_evidence():
    result = searched(tied(0, 0.9))
    assert result.verdict == "inconclusive"
    assert "rounding decides its `where`" in result.reason


def test_clients_with_one_function_may_differ_in_state():
    def together(m, s):
        return equal((m.sent - m.aggregate).norm(), 0)

    keys = ANY | {"assumes": [*PLAIN, theory.IDENTICAL], "per": "client", "algorithm": SCAFFOLD}
    assert searched(claim("together", **keys)(together)).verdict == "refuted"


@quantity(per="round", noisy=False)
def root(v):
    """Σ √v"""
    return v.server_adam_v.sqrt().sum()


@quantity(per="round", noisy=False)
def least(v):
    """The least entry of v."""
    return v.server_v.min()


@pytest.mark.parametrize(
    ("algorithm", "compare"),
    [
        ({"server_optimizer": "adam"}, lambda m, s: at_most(0, m.root + m.step_norm)),
        (Algorithm(server=Rooted()), lambda m, s: at_most(-m.least, m.step_norm)),
    ],
)
@pytest.mark.slow
def test_states_that_give_nan_are_skipped(algorithm, compare):
    result = searched(claim("nan", algorithm=algorithm, **ANY)(compare))
    assert result.verdict == "holds", result.reason


def test_a_mistake_in_a_claim_is_still_an_error():
    for compare in lambda m, s: at_most(m.server_momentun, 0), lambda m, s: at_most(np.nan, 0):
        assert searched(claim("bad", algorithm=MOMENTUM, **ANY)(compare), work=1).verdict == "error"


def test_an_algorithm_without_state_is_searched_as_from_its_first():
    declared = claim("plain", **ANY)(server_step.compare)
    assert searched(declared, work=0.1) == searched(replace(declared, start="first"), work=0.1)


def test_start_is_one_of_two_words():
    with pytest.raises(InputError, match="start is 'all'"):
        claim("mine", start="all")


SHAPES = [
    {"shape": "huber", "weights": [[1, 1], [2, 2]]},
    {"shape": "matrix", "hessians": [[[1, 0], [0, 1]], [[2, 0], [0, 2]]]},
    {"shape": "hull", "parabolas": [[[0, 0, 0]], [[1, 1, 0]]], "curvature": [0, 1]},
]


def stating(states, objective=SHAPES[0], **protocol):
    """Three clients in two rows, with d = 2."""
    tables = separable(**{"cohort_size": 3, "clip_norm": 1e30} | protocol)
    return tables | {"objective": objective | {"copies": [2, 1], "states": states}}


@pytest.mark.parametrize("objective", SHAPES, ids=lambda table: table["shape"])
def test_stated_states_replace_init_and_the_warm_start_by_name(objective):
    states = {"client_control": [[1, 2], [3, 4]], "server_clip_scale": 2}
    keys = {"warm_start": 1, "clip_quantile": 0.5, "replicates": 2, **SCAFFOLD}
    run, usual = (prepared(stating(own, objective, **keys)) for own in (states, None))
    for _ in range(2):  # a run must not write into what the next one starts from
        start = run.start()
        assert start.clients.table["control"].tolist() == [[[1, 2], [1, 2], [3, 4]]] * 2
        assert start.server["clip_scale"].tolist() == [2, 2]
        assert torch.equal(start.server["control"], usual.start().server["control"])
        next(run.rounds(start)).after.clients.settle()


@pytest.mark.parametrize(
    ("states", "phrase"),
    [
        ({"server_controll": [1, 2]}, "Its states are server_control, client_control"),
        ({"control": [1, 2]}, "no state of this algorithm"),
        ({"server_control": [1, 2, 3]}, "a list of 2 numbers"),
        ({"server_control": 1}, "a list of 2 numbers"),
        ({"server_control": []}, "a list of 2 numbers"),
        ({"server_control": [[1, 2]]}, "has rows"),
        ({"client_control": [1, 2]}, "for each row of clients, of which there are 2"),
        ({"client_control": [[1, 2]] * 3}, "of which there are 2"),
        ({"client_control": []}, "of which there are 2"),
        ({"client_control": [[1, 2], [3]]}, "different lengths"),
        ({"client_control": [[[1, 2]], [[3, 4]]]}, "should be a number, a list"),
        ({"server_control": [1, float("nan")]}, "should be a number, a list"),
        ({"server_control": [1, True]}, "should be a number, a list"),
        ({"server_control": "zero"}, "should be a number, a list"),
        ([1, 2], "objective.states"),
    ],
)
def test_bad_states_are_refused_before_a_folder_is_made(tmp_path, states, phrase):
    (tmp_path / "c.toml").write_text(tomli_w.dumps(stating(states, **SCAFFOLD)))
    assert_refused(command("run", tmp_path / "c.toml", "--out", tmp_path / "run"), phrase)
    assert not (tmp_path / "run").exists()


def test_a_run_without_states_does_not_record_the_key():
    assert "objective.states" not in recorded(parse_config(stating({})))


def test_a_stored_run_resumes_and_is_judged_only_by_claims_about_any_start(tmp_path):
    tables = stating({"server_momentum": [64, 0]}, **MOMENTUM)
    run = fedbound.run(tables, tmp_path / "run")
    for start, verdict in ("any", "refuted"), ("first", "out-of-scope"):
        (result,) = fedbound.check(run, claims=[replace(server_step, start=start)]).claims
        assert result.verdict == verdict
    tables["protocol"]["rounds"] = 3
    resumed = fedbound.run(tables, run, resume=True)
    whole = fedbound.run(tables, tmp_path / "whole")
    assert read_run(resumed).rounds["step_norm"].equals(read_run(whole).rounds["step_norm"])
    tables["objective"]["states"] = {"server_momentum": [1, 0]}
    with pytest.raises(InputError, match=r"objective\.states"):
        fedbound.run(tables, run, resume=True)


def test_huge_states_that_cancel_do_not_refute_by_rounding(tmp_path):
    """In float32, g − c_i + c is 2 or 4 here, where g is 2.4."""
    huge = [3e7, 3e7]
    states = {"server_control": huge, "client_control": [huge, huge]}
    objective = {"shape": "huber", "weights": [[2.4, 2.4]] * 2}
    declared = claim("descent", algorithm=SCAFFOLD, **ANY)(
        lambda m, s: equal(m.step_norm, s.c * m.grad_norm)
    )
    tables = stating(states, objective, dtype="float32", **SCAFFOLD)
    (result,) = fedbound.check(fedbound.run(tables, tmp_path), claims=[declared]).claims
    assert result.verdict in ("holds", "inconclusive")
    assert judge_instance(declared, parse_config(tables)).verdict in ("holds", "inconclusive")


def test_a_proven_range_starts_from_the_stated_state():
    tables = stating({"server_momentum": [600, 800]}, clip_norm=1, noise_multiplier=1, **MOMENTUM)
    experiment = Experiment(parse_config(tables))
    evidence = experiment.evidence_of(experiment.observe(Needs(Detail.BASIC, True), True, 0))
    ends, steps = evidence.traced_range("step_norm", LEVELS[-1]), evidence.values["step_norm"]
    assert 450 < ends.lo.min() < steps.min() < steps.max() < ends.hi.max() < 550


def test_a_worked_example_shows_the_first_states(tmp_path):
    tables = stating({"client_control": [[1, 2], [30, 4]]}, warm_start=1, **SCAFFOLD)
    (tmp_path / "c.toml").write_text(tomli_w.dumps(tables | {"counterexample": {"claim": "c"}}))
    declared = claim("c", algorithm=SCAFFOLD | {"warm_start": 1}, **ANY)(server_step.compare)
    result = fedbound.replay(tmp_path / "c.toml", claims=[declared], worked=tmp_path / "c")
    text = (tmp_path / "c.md").read_text()
    assert result.verdict == "refuted"
    assert "sets `client_control` to (1, 2) for clients 1 to 2; (30, 4) for client 3." in text
    assert "`client_control` is 0" not in text
    assert "A warm start" in text
    assert "The code of this objective" not in text

"""What `prove` proves, against values that PEPit, other programs and hand calculation give."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedbound
from fedbound import Algorithm, Between, ClientRule, ServerRule, at_most, claim, equal, theory

from exact_values import EXACT, Case, claim_of
from proof_values import CLIPPED, FEDAVG, SAMPLED, clipped_claim, one_of_two, sampled_claim

LIBRARY = fedbound.ledger("all")
SMOOTH = theory.SMOOTH, theory.EXACT_GRADIENTS, theory.EVERYONE
CONVEX = *SMOOTH, theory.CONVEX
ANY_L = {name: value for name, value in FEDAVG.items() if name != "L"}


def up_to(share):
    return theory.StepLimit(f"η_l ≤ {share}/L", "eta_l", lambda s: share / s.L)


def proof(compare, given=(), assumes=CONVEX, **more):
    given = FEDAVG | {"Q": 1} | dict(given)
    given = {name: value for name, value in given.items() if value is not None}
    return fedbound.prove(claim("mine", assumes=assumes, given=given, **more)(compare))


def with_given(stated, **more):
    given = {name: value for name, value in {**stated.given, **more}.items() if value is not None}
    return replace(stated, given=given)


@pytest.mark.parametrize(("case", "exact"), EXACT.items(), ids=str)
def test_the_ratio_is_pepits(case, exact):
    found = fedbound.prove(claim_of(case))
    assert found.proved
    assert exact - 1e-6 <= found.ratio <= exact * 1.0001


def test_it_is_the_same_for_every_number_of_clients():
    case = Case(2, 2, 3, 0.5, 0, 0.1, "distance")
    stated = with_given(claim_of(case), N=None, P=None)
    found = fedbound.prove(replace(stated, assumes=(*stated.assumes, theory.EVERYONE)))
    assert found.ratio == pytest.approx(EXACT[case], rel=1e-4)
    assert "every allowed N" in found.scope


@pytest.mark.parametrize(("case", "values"), SAMPLED.items(), ids=str)
def test_expectations_over_cohorts_and_noise(case, values):
    assert values[0] <= fedbound.prove(sampled_claim(case)).ratio <= values[1] * 1.001


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c.Q == 1)) for c in CLIPPED], ids=str
)
def test_with_clipping_the_certificate_and_an_instance_close_in(case):
    (instance, upper), worst = CLIPPED[case], fedbound.worst_case(clipped_claim(case))
    assert 0.99 * instance <= worst.ratio <= worst.upper <= 1.02 * upper


@pytest.mark.parametrize(("T", "Q", "ratio"), [(1, 2, 0.0556), (2, 2, 0.0910), (1, 4, 0.0527)])
def test_a_theorem_for_every_number_of_clients_and_step(T, Q, ratio):
    found = fedbound.prove(with_given(LIBRARY["local-gd-theorem1"], T=T, Q=Q))
    assert found.proved
    assert found.ratio == pytest.approx(ratio, abs=1e-4)


@pytest.mark.slow
def test_a_bound_that_is_just_false_is_refuted_and_one_just_true_is_proved(tmp_path):
    claims = [one_of_two(1.04), replace(one_of_two(1.045), id="true")]
    false, true = fedbound.verify(claims=claims).claims
    assert (false.verdict, false.proved) == ("refuted", False)
    assert (true.verdict, true.proved) == ("holds", True)
    found = fedbound.prove(claims[0], out=tmp_path / "proof")
    assert found.ratio == pytest.approx(1.04436 / 1.04, rel=1e-5)
    assert found.scope.startswith("to within a factor of 1.0041")
    again = fedbound.replay(tmp_path / "proof" / "counterexample.toml", claims=claims)
    assert again.verdict == "refuted"


@pytest.mark.parametrize("clients", [3, 4, 7])
def test_a_worst_case_becomes_a_problem_with_any_number_of_clients(clients):
    case = Case(clients, 2, 2, 1, 0, 0.1, "distance")
    assert fedbound.prove(claim_of(case, 0.5997)).instance
    assert fedbound.prove(claim_of(case, 0.5999)).proved


def descent(m, s):
    return at_most(m.next_loss - m.loss, -s.eta_l * (1 - s.L * s.eta_l / 2) * m.grad_norm**2)


def decrease(m, s):
    return at_most(m.next_loss, m.loss)


def contraction(m, s):
    return at_most(m.next_distance, (1 - s.eta_l * s.mu) * m.distance)


def drori_teboulle(m, s):
    return at_most(m.next_gap[:, -1:], s.L * m.distance[:, :1] ** 2 / (4 * s.T + 2))


def sampling_error(m, s):
    error = m.aggregate + s.eta_l * m.gradient
    each = s.eta_l**2 * s.sigma_g**2 * (s.N - s.P) / (s.P * max(s.N - 1, 1))
    return at_most(error @ error, each)


def privacy_noise(m, s):
    return equal(m.step_norm**2, m.aggregate_norm**2 + s.sigma**2 * s.S**2 * s.d / s.P**2)


def stationarity(m, s):
    least = (m.grad_norm**2).min(1, keepdims=True)
    return at_most(least, 2 * (m.loss[:, :1] - s.f_star) / (s.eta_l * s.T))


TIGHT = {
    "descent": (descent, {"L": None}, {"assumes": [*SMOOTH, up_to(2)]}),
    "contraction": (contraction, {"L": None}, {"assumes": [*CONVEX, up_to(1)]}),
    "last iterate": (drori_teboulle, {"N": 1, "T": 3, "eta_l": 1}, {"per": "run"}),
    "sampling": (sampling_error, {}, {"assumes": SMOOTH[:2], "expectation": True}),
    "noise": (privacy_noise, {"S": None, "sigma": None}, {"expectation": True}),
    "minimum": (stationarity, {"T": 3}, {"assumes": [*SMOOTH, up_to(1)], "per": "run"}),
}


@pytest.mark.parametrize("name", TIGHT)
def test_a_textbook_bound_is_proved_as_stated_and_not_with_a_millionth_less(name):
    compare, given, more = TIGHT[name]
    found = proof(compare, given, **more)
    assert (found.proved, found.reason) == (True, "")

    def smaller(m, s):
        sides = compare(m, s)
        factor = 1 + 1e-6 if name == "descent" else 0.1 if name == "minimum" else 1 - 1e-6
        return replace(sides, rhs=theory.Terms(bound=factor * sides.rhs.total))

    found = proof(smaller, given, **more)
    assert not found.proved
    assert found.ratio > 1


def test_a_step_beyond_the_limit_is_not_proved():
    assert proof(decrease, assumes=[*SMOOTH, up_to(2)]).proved
    assert not proof(decrease, assumes=[*SMOOTH, up_to(2.001)]).proved
    assert not proof(decrease, assumes=SMOOTH).proved
    own = theory.Assumption("η_l·L < 2", lambda s: s.eta_l * s.L < 2)
    assert proof(decrease, assumes=[*SMOOTH, own]).proved


def test_one_round_from_any_state_proves_every_round():
    def energy(weight):
        def compare(m, s):
            before, after = m.server_momentum, m.next_server_momentum
            kinetic = weight * s.options["server_momentum"] / (2 * s.eta_l)
            return at_most(
                m.next_loss + kinetic * (after @ after), m.loss + kinetic * (before @ before)
            )

        return compare

    more = {"algorithm": {"server_momentum": Between(0.1, 0.5)}, "start": "any"}
    found = proof(energy(1), assumes=[*SMOOTH, up_to(1)], **more)
    assert found.proved
    assert "server_momentum; every T" in found.scope
    assert not proof(energy(0.1), assumes=[*SMOOTH, up_to(1)], **more).proved


def test_what_holds_only_from_the_first_state_is_not_proved_for_any():
    def short(m, s):
        return at_most(m.step_norm, s.eta_l * m.grad_norm)

    assert proof(short, {"T": 1, "momentum": 0.5}).proved
    assert not proof(short, {"momentum": 0.5}).proved
    found = proof(short, {"T": 1, "momentum": 0.5, "eta_l": 1}, start="any")
    assert not found.proved
    assert "server_momentum = [" in found.instance


class Decay(ClientRule):
    def direction(self, g, u, own, now):
        return torch.add(g, now.x + u, alpha=0.5)


def test_a_users_linear_rule_and_quantity():
    """On a linear function the step is x − η(g + x/2), so the two points are 1 − η/2 apart."""

    @fedbound.quantity
    def shrunk(v):
        return (v.next_x + v.local_lr * v.gradient).square().sum()

    def compare(m, s):
        return at_most(m.shrunk, m.model_norm**2)

    more = {"algorithm": Algorithm(client=Decay()), "quantities": [shrunk]}
    assert proof(compare, {"eta_l": 0.5}, **more).ratio == pytest.approx(0.75**2, rel=1e-4)


def server(apply):
    rule = type("Rule", (ServerRule,), {"apply": lambda self, x, a, own, now: apply(x, a, now)})
    return Algorithm(server=rule())


# Each is plain gradient descent on two coordinates, with two clients, in the first round.
DISGUISED = {
    "a slice": lambda x, a, now: x + torch.cat([a[:10], -9 * a[10:]]),
    "the length": lambda x, a, now: x + a * len(a) / 2,
    "the shape": lambda x, a, now: x + a * a.shape[-1] / 2,
    "the tensors": lambda x, a, now: x + a * now.shapes[0][0] / 2,
    "counted ones": lambda x, a, now: x + a * (0 * a + 1).sum() / 2,
    "the norm of ones": lambda x, a, now: x + a * (0 * a + 1).norm() ** 2 / 2,
    "the clients": lambda x, a, now: x + a * now.clients / 2,
    "the cohort": lambda x, a, now: x + a * max(now.cohort_size / 2, 1),
    "the round": lambda x, a, now: x + a * (1 + now.round),
    "a late round": lambda x, a, now: x + a * (9 if now.round > 100 else 1),
    "the rounds": lambda x, a, now: x + a * now.rounds,
    "milestones": lambda x, a, now: x + a * (9 if now.round + 1 in {20, 50} else 1),
    "a table of sizes": lambda x, a, now: x + a * {3: 9}.get(now.clients, 1),
}


@pytest.mark.parametrize("name", DISGUISED)
def test_a_rule_that_is_sound_only_at_the_traced_sizes_is_not_proved(name):
    assert proof(decrease, {"eta_l": 1}, algorithm=server(lambda x, a, now: x + a)).proved
    found = proof(decrease, {"eta_l": 1}, algorithm=server(DISGUISED[name]))
    assert not found.proved
    assert found.reason


def _squares(vector):
    return vector @ vector


# Each is true of two coordinates, two clients or one round, or if a product is taken for another.
NARROW = {
    "two clients": lambda m, s: at_most(m.cohort_sum(m.update_norm**2), 2 * m.drift),
    "their sum": lambda m, s: at_most((m.update_norm**2).sum(2, keepdims=True), 2 * m.drift),
    "the longest": lambda m, s: at_most((m.update_norm**2).max(2, keepdims=True), 2 * m.drift),
    "the first": lambda m, s: at_most(m.update_norm[:, :, :1] ** 2, 2 * m.drift),
    "the slots": lambda m, s: at_most(m.update.entries.shape[3] * m.drift, 2 * m.drift),
    "one round": lambda m, s: at_most(m.gap[:, :1], m.gap),
    "a running sum": lambda m, s: at_most(np.cumsum(m.gap, 1), m.gap),
    "the rounds": lambda m, s: at_most(m.gap.shape[1] * m.gap, m.gap),
    "one entry": lambda m, s: at_most(_squares(m.x), 2 * m.x.entries[0] ** 2),
    "the entries": lambda m, s: at_most(m.x.entries.shape[0] * m.gap, 2 * m.gap),
    "Cauchy–Schwarz": lambda m, s: equal((m.x @ m.gradient) ** 2, _squares(m.x) * m.grad_norm**2),
}


@pytest.mark.parametrize("name", NARROW)
def test_a_claim_that_is_true_only_at_the_traced_sizes_is_not_proved(name):
    found = proof(NARROW[name], {"eta_l": 1})
    assert (found.proved, found.ratio > 1) == (False, True)
    assert found.reason


def test_a_condition_on_the_draws_is_not_used_in_an_expectation():
    def unbiased(where):
        def compare(m, s):
            error = m.gradient @ (m.aggregate + s.eta_l * m.gradient)
            return at_most(error, 0, where=where(m, error))

        return compare

    more = {"assumes": [theory.SMOOTH], "expectation": True}
    assert proof(unbiased(lambda m, _: m.grad_norm <= 1), **more).proved
    assert not proof(unbiased(lambda _, error: error >= 0), **more).proved
    assert not proof(unbiased(lambda m, _: True), assumes=[theory.SMOOTH]).proved


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("eq28", "hides a constant"),
        ("theorem1", "procedure of its own"),
        ("adam-repaired", "coordinates"),
        ("local-gd-lemma2", "it leaves Q free"),
    ],
)
def test_what_it_cannot_prove_gets_a_reason(name, reason):
    found = fedbound.prove(name)
    assert (found.proved, found.ratio) == (False, math.inf)
    assert reason in found.reason
    assert found.scope.endswith("every T; Q = 1 to 4") == (name == "local-gd-lemma2")


@pytest.mark.parametrize(
    "compare", [lambda m, s: 1 / 0, lambda m, s: None, lambda m, s: at_most(m.nothing, 0)]
)
def test_a_broken_claim_raises_nothing(compare):
    assert "raised" in proof(compare).reason


def test_a_free_mask_or_clip_is_left_out_of_the_scope_in_words():
    found = proof(descent, {"kappa": None, "S": None, "eta_l": 1})
    assert (found.proved, found.ratio) == (False, math.inf)
    assert found.scope.endswith("but only without clipping and without a mask")


def test_sharpening_gives_the_best_constants_and_step():
    """The descent lemma allows η(1 − η/2) for η/4, and with η/4 a step of 3/2."""

    def loose(m, s):
        return at_most(m.next_loss - m.loss, {"descent": -s.eta_l / 4 * m.grad_norm**2})

    stated = claim("loose", assumes=[*SMOOTH, up_to(1)], given=ANY_L | {"Q": 1})(loose)
    found = fedbound.prove(stated, sharpen=True)
    assert 1.98 <= found.constants["descent"] <= 2
    assert 1.48 <= found.step_factor <= 1.5
    stated = claim_of(Case(1, 4, 1, 1, 0, 0, "gap"))
    assert 1 <= 18 * fedbound.prove(stated, sharpen=True).constants["bound"] <= 1.02


def _excess(m, s):
    mean = m.expected(m.next_loss)
    return at_most(np.maximum(m.next_loss, mean), mean)


def _members(m):
    return m.cohort_sum(1 + 0 * m.update_norm**2)


NOISY = {"assumes": [theory.SMOOTH], "expectation": True}
POISSON = {"N": 2, "P": 1, "sampling": "poisson", "eta_l": 1}
ONE_NOISE = {"N": 1, "T": 1, "d": 1, "S": 1, "sigma": 1}
BY_GATE = theory.Assumption("BLUR", lambda s: s.lam > 0 if s.gate == "always" else s.lam == 0)
ROOT_OF_P = theory.StepLimit("1/√P", "eta_l", lambda s: 1 / np.sqrt(s.P))
# Each is false, for a reason that a trace can overlook.
SUBTLE = {
    "a variance": (
        lambda m, s: at_most((m.next_loss - m.expected(m.next_loss)) ** 2, 0),
        {"T": 1},
        NOISY,
    ),
    "an excess over the mean": (_excess, {"T": 1}, NOISY),
    "the cohort's size, squared": (lambda m, s: at_most(_members(m) ** 2, s.P**2), POISSON, NOISY),
    "given a cohort": (
        lambda m, s: at_most(_members(m), s.P, where=_members(m) > 0),
        POISSON,
        NOISY,
    ),
    "given a member": (lambda m, s: at_most(_members(m), s.P), POISSON, NOISY | {"per": "client"}),
    "the mean of a norm": (lambda m, s: equal(m.noise_norm, 1), ONE_NOISE, NOISY),
    "L below −μ": (lambda m, s: at_most(1, s.L), {"L": None, "mu": -1}, {"assumes": SMOOTH}),
    "an open gate": (lambda m, s: at_most(m.gate, 0), {}, {"per": "client"}),
    "a limit met in floats": (
        lambda m, s: at_most(s.P * m.grad_norm**2, m.grad_norm**2),
        {"N": 2, "eta_l": 1 / math.sqrt(2)},
        {"assumes": [theory.SMOOTH, ROOT_OF_P]},
    ),
    "a case with BLUR": (
        lambda m, s: equal(m.update_norm**2, s.eta_l**2 * _squares(m.local_gradient.sum(3))),
        {"lam": None, "Q": 2},
        {"assumes": [*SMOOTH, BY_GATE], "per": "client"},
    ),
}


@pytest.mark.parametrize("name", SUBTLE)
def test_a_subtly_false_claim_is_not_proved(name):
    compare, given, more = SUBTLE[name]
    found = proof(compare, given, **more)
    assert (found.proved, found.ratio > 1) == (False, True)
    assert "raised" not in found.reason


def test_sums_and_expectations_are_proved_where_they_are_used_linearly():
    assert proof(lambda m, s: equal(_members(m), s.P), POISSON, **NOISY).proved
    assert proof(lambda m, s: equal(m.cohort_size, s.P), assumes=[]).proved
    assert proof(lambda m, s: equal(m.expected(m.drift), m.drift), {"T": 2}, **NOISY).proved
    found = proof(lambda m, s: at_most(m.noise_norm**2, 1), ONE_NOISE, **NOISY)
    assert (found.proved, "; d = 1;" in found.scope) == (True, True)


def test_inequalities_of_the_class_itself():
    def upper(m, s):
        return at_most(
            m.next_loss, m.loss + m.gradient @ (m.next_x - m.x) + s.L_f / 2 * m.step_norm**2
        )

    def lojasiewicz(m, s):
        return at_most(m.gap, m.grad_norm**2 / (2 * s.mu))

    assert proof(upper, {"L": None}).proved
    assert proof(lojasiewicz, {"L": None}, assumes=[*SMOOTH, theory.STRONGLY_CONVEX]).proved


def test_an_assumption_that_could_not_be_used_is_named():
    both = theory.StepLimit("the lesser", "eta_l", lambda s: min(1 / s.L, 1))
    assert "“the lesser”" in proof(decrease, {"L": None}, assumes=[*SMOOTH, both]).reason

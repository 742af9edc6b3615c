"""The search, on built-in claims and on users' own. `tox -e bounds` runs it on the whole ledger."""

import math
import tomllib
from dataclasses import replace

import numpy as np
import pytest

import fedbound
from fedbound import at_most, claim, equal, theory
from fedbound.checks.counterexample import judge_instance
from fedbound.checks.falsify import falsify
from fedbound.checks.search.classics import broken_classic
from fedbound.checks.search.coverage import REGIMES
from fedbound.checks.search.instances import genes
from fedbound.checks.search.instances.plan import Plan
from fedbound.checks.search.loop import PROFILES, Budget
from fedbound.checks.search.search import Search
from fedbound.sim.config.file import parse_config

import hard_claims
from builders import CLAIMS, ROOT, separable
from mutants import FAULTS, planted

SMALL = Budget(0.4)


def searched(compare, **declaration):
    return falsify(claim("mine", **declaration)(compare), 0, SMALL)


@pytest.mark.parametrize(("share", "verdict"), [(1, "holds"), (0.9, "refuted")])
def test_a_claim_may_use_whole_numbers_beyond_64_bits(share, verdict):
    def scaled(m, s):
        return at_most(m.sent_norm * 2 ** (s.T + 70), share * s.S * 2 ** (s.T + 70))

    assert searched(scaled, per="client", given={"T": 1}).verdict == verdict


def test_a_plan_is_dropped_if_what_the_claim_reads_makes_it_huge(monkeypatch):
    search = Search(CLAIMS["eq19"], seed=0, work=1)  # it reads the updates of all clients
    sizes = {"N": 1024, "P": 3, "T": 1, "Q": 16, "d": 2, "everyone": False, "gradient_noise": 2}
    plan = search.space.consistent(Plan().turned(**sizes))
    costs, observe = [], search.scorer.observe
    monkeypatch.setattr(
        search.scorer,
        "observe",
        lambda batch, route, seed: costs.append(route.cost(20)) or observe(batch, route, seed),
    )
    assert search.scorer.score(plan, genes.drawn(20, search.rng), seed=0) is None
    assert max(costs) < 0.5 < search.scorer.route(plan).cost(20)


@pytest.mark.slow
def test_a_tight_bound_is_reached_in_every_regime():
    result = fedbound.assert_claim(CLAIMS["eq24-repaired"])
    assert 0.99 < result.tightness <= 1
    assert [regime for regime in REGIMES if not result.regimes[regime]] == []
    least = {"N": 4096, "T": 100, "Q": 100, "d": 100, "η_l·L": 1000}
    assert [name for name, size in least.items() if result.ranges[name][1] < size] == []


@pytest.mark.parametrize(
    "declared", [hard_claims.printed_step, hard_claims.skewed_noise], ids=lambda c: c.id
)
@pytest.mark.slow
def test_a_violation_far_from_ordinary_settings_is_found_and_replays(declared):
    found = fedbound.assert_claim(declared)
    again = judge_instance(declared, parse_config(tomllib.loads(found.instance)))
    assert (again.verdict, again.lhs, again.rhs) == ("refuted", found.lhs, found.rhs)


@pytest.mark.parametrize(
    "test",
    [
        lambda s: s.N == 7 and s.Q == 3 and s.sampling == "poisson" and s.P < s.N and s.lam > 0,
        lambda s: s.eta_l == 0.1 and s.S == 3 and s.sigma == 0 and s.T >= 20,
        lambda s: s.sigma_g == 0 and s.N > 1 and s.eta_l * s.L * s.Q == 1 and s.eta_g == 1,
        lambda s: 0.9 < s.eta_l * s.L < 0.95 and s.mu > 0 and s.kappa < 1,
    ],
)
@pytest.mark.slow
def test_the_region_of_a_black_box_assumption_is_found(test):
    def inside(m, s):
        numbers = {name: getattr(s, name) for name in [*vars(s), *s.derived]}
        plain = {type(one) for name, one in numbers.items() if name not in ("options", "derived")}
        assert plain <= {int, float, str}
        return at_most(not test(s), 0.5)

    result = falsify(claim("mine", assumes=[theory.Assumption("mine", test)])(inside), 0, Budget(1))
    assert (result.verdict, result.instances >= 50) == ("holds", True), result.reason


def test_a_slot_is_one_client_in_every_round():
    def recursion(m, s):
        left = m.client_error + m.update - m.sent
        return equal((m.client_error[:, 1:] - left[:, :1]).norm(), 0)

    given = {"N": 3, "P": 3, "T": 2, "sigma": 1}
    keys = {"per": "client", "algorithm": {"error_feedback": True}, "given": given}
    assert searched(recursion, **keys).verdict == "holds"


def test_a_claim_that_tells_identical_clients_apart_is_not_refuted_by_their_order():
    def first(m, s):
        return equal(m.gradient_along[:, :, :1, :1], m.gradient_along[:, :, -1:, :1])

    given = {"N": 40, "P": 40, "T": 1, "Q": 1, "sigma_g": 0}
    assert searched(first, expectation=True, given=given).verdict != "refuted"


def test_a_step_limit_holds_at_the_peak_of_a_schedule():
    keys = {"algorithm": {"local_lr_schedule": [4, 1]}, "assumes": [hard_claims.stable]}
    result = searched(lambda m, s: at_most(m.local_lr * s.L, 1), **keys)
    assert (result.verdict, result.tightness) == ("holds", pytest.approx(1))


def test_an_overflow_at_the_far_ends_is_no_error():
    def grows(m, s):
        return at_most(np.exp(s.eta_l * s.L), math.exp(2 * s.eta_l * s.L))

    assert searched(grows).verdict == "holds"


def test_the_expected_verdict_does_not_steer_the_search():
    honest = falsify(CLAIMS["eq24"], 0, SMALL)
    misled = falsify(replace(CLAIMS["eq24"], expected="holds"), 0, SMALL)
    assert honest.verdict == "refuted"
    assert misled == honest.model_copy(update={"expected": "holds"})


@pytest.mark.parametrize(
    "name", ["eq20-step3", "eq22-step4", "eq25", "eq25-tilde", "eq26-tilde", "eq27-tilde"]
)
def test_the_narrowest_findings_do_not_hang_on_a_seed(name):
    assert broken_classic(CLAIMS[name])[1].outcome == "broken"
    assert broken_classic(CLAIMS["eq22"]) is None


@pytest.mark.parametrize("name", ["bias bound: blur halved", "Eq. 22: BLUR's term dropped"])
def test_a_bound_that_neglects_the_pull_is_broken_on_any_seed(name):
    bound = CLAIMS[FAULTS[name].try_first]
    assert broken_classic(bound) is None
    with planted(FAULTS[name]):
        assert broken_classic(bound)[1].outcome == "broken"


def test_amplified_noise_breaks_the_printed_split_and_not_its_repair():
    claims = fedbound.ledger("cfedavg")
    assert broken_classic(claims["cfedavg-eq12"])[1].outcome == "broken"
    assert broken_classic(claims["cfedavg-eq12-repaired"]) is None


def test_an_interpolated_violation_stands_if_it_cannot_be_rounded(monkeypatch):
    monkeypatch.setattr("fedbound.checks.search.loop.run", lambda *_: None)
    monkeypatch.setattr("fedbound.checks.falsify.rounded", lambda *_: None)
    found = broken_classic(CLAIMS["eq24"])
    monkeypatch.setattr("fedbound.checks.falsify.broken_classic", lambda _: None)
    monkeypatch.setattr("fedbound.checks.falsify.interpolated", lambda *_: [found])
    assert falsify(CLAIMS["eq24"], 0, SMALL).verdict == "refuted"


def test_a_state_that_one_end_of_a_range_lacks_is_no_error_and_a_misspelt_one_is():
    keys = {"algorithm": {"server_momentum": fedbound.Between(0, 0.5)}, "given": {"T": 1}}
    kept = searched(lambda m, s: at_most(m.server_momentum.norm(), 1), **keys)
    assert kept.verdict == "holds"
    assert searched(lambda m, s: at_most(m.server_moment.norm(), 1), **keys).verdict == "error"


def test_a_bound_is_not_called_sharp_where_nothing_moves():
    """Each step lowers f by at least η‖∇f‖²/2, so only a vanishing one meets this bound."""

    def descends(m, s):
        return at_most(m.next_gap, m.gap)

    plain = {"N": 1, "T": 1, "Q": 1, "d": 1, "S": math.inf, "eta_g": 1, "L": 1, "mu": 0.5}
    assumes = [theory.EXACT_GRADIENTS, hard_claims.stable]
    assert 0.9 < searched(descends, assumes=assumes, given=plain).tightness < 0.996
    still = searched(descends, assumes=assumes, given=plain | {"eta_l": 1e-9})
    assert (still.verdict, still.tightness, still.slack) == ("holds", None, None)


def test_a_claim_that_only_allows_huge_instances_ends_as_inconclusive():
    huge = {"T": 4096, "Q": 4096}
    assert searched(lambda m, s: at_most(m.step_norm, 1), given=huge).verdict == "inconclusive"


def test_the_search_climbs_into_a_narrow_where():
    def inside(m, s):
        return at_most(1, 0, where=(m.grad_norm > 3 * s.L) & (m.grad_norm < 3.001 * s.L))

    assert falsify(claim("mine")(inside), 0, Budget(1)).verdict == "refuted"


def test_a_counterexample_is_shrunk():
    instance = tomllib.loads(falsify(CLAIMS["eq24"], 3, SMALL).instance)
    protocol = instance["protocol"]
    assert parse_config(instance).clients * protocol.get("local_steps", 1) == 2
    assert protocol["noise_multiplier"] == 0


def test_a_violation_of_one_part_in_a_billion_is_found():
    def short(m, s):
        return at_most(m.sent_norm, s.S * (1 - 1e-9))

    assert searched(short, per="client").verdict == "refuted"


@pytest.mark.parametrize(
    ("compare", "per"),
    [
        (lambda m, s: equal(m.clip_gap + m.sent_norm - m.masked_norm, 0), "client"),
        (
            lambda m, s: equal(
                m.cohort_alignment, m.uneven_alignment + m.even_alignment, where=s.P == s.N
            ),
            "round",
        ),
        (lambda m, s: at_most(m.loss - m.next_loss, s.G * m.step_norm), "round"),
        (lambda m, s: equal(m.alpha, 1, where=m.sent_norm < s.S), "client"),
    ],
)
def test_rounding_is_never_a_refutation(compare, per):
    assert searched(compare, per=per).verdict == "holds"


def test_steps_that_cancel_to_rounding_refute_nothing():
    """At η_l = 2/L two local steps undo each other. The map is still non-expansive."""
    keys = {"centers": [[-1]], "start": [0], "local_lr": 482774.01499995025, "clip_norm": 1e30}
    tables = separable(
        [[4.142725038753807e-06]], shape="quadratic", rounds=6, local_steps=2, **keys
    )
    for name in "step_norm", "aggregate_norm", "update_norm", "drift":
        shorter = claim("mine", per="client")(
            lambda m, s, k=name: at_most(getattr(m, k)[:, -1:], getattr(m, k)[:, :1])
        )
        assert judge_instance(shorter, parse_config(tables)).verdict == "holds"


def test_the_rounding_of_the_minimiser_refutes_nothing():
    """The first step lands on x* = 0, and the second stays there."""
    keys = {"centers": [[-7.174811140157214]], "start": [22.134732231542717], "clip_norm": 1e30}
    tables = separable([[0]], shape="quadratic", rounds=2, local_lr=6.836824266858429, **keys)
    tables["objective"]["ridge"] = 0.14626674037060008
    lands = claim("mine")(lambda m, s: at_most(m.next_distance, abs(1 - s.c * s.mu) * m.distance))
    assert judge_instance(lands, parse_config(tables)).verdict == "holds"


@pytest.mark.parametrize(("clients", "cohort"), [(3, 2), (3, 1), (2, 1)])
def test_the_rounding_of_a_sum_over_thousands_of_outcomes_refutes_nothing(clients, cohort):
    objective = {"shape": "quadratic", "weights": [[1]], "copies": [clients], "gradient_noise": [1]}
    protocol = {"rounds": 2, "cohort_size": cohort, "local_steps": 2, "local_lr": 1}
    protocol |= {"clip_norm": 1e30, "noise_multiplier": 0, "sparsity": 0.999}
    config = parse_config({"dtype": "float64", "objective": objective, "protocol": protocol})
    off = claim("mine", expectation=True)(lambda m, s: equal(m.cohort_size, s.P * (1 + 1e-9)))
    assert judge_instance(CLAIMS["protocol-cohort"], config).verdict == "holds"
    assert judge_instance(off, config).verdict == "refuted"


def test_rounding_does_not_excuse_a_count():
    assert searched(lambda m, s: at_most(m.cohort_sum(m.alpha == 1), 0)).verdict == "refuted"


def test_a_rare_event_that_was_never_drawn_refutes_nothing():
    def empty(m, s):
        return equal(m.cohort_size == 0, (1 - s.P / s.N) ** s.N)

    poisson = theory.Assumption("Poisson sampling", lambda s: s.sampling == "poisson")
    assert searched(empty, expectation=True, assumes=[poisson]).verdict == "holds"


def test_a_claim_can_hold_on_average_and_fail_on_a_path():
    def size(m, s):
        return at_most(m.cohort_size, s.P)

    assert searched(size, expectation=True).verdict == "holds"
    assert searched(size).verdict == "refuted"


def test_vacuity_is_computed_against_the_trivial_bound():
    def loose(m, s):
        return at_most(m.sent_norm, s.S + s.tau * s.G, trivial=s.S)

    def useful(m, s):
        return at_most(m.sent_norm, s.tau * s.G, trivial=s.S)

    assert [searched(c, per="client").verdict for c in (loose, useful)] == ["vacuous", "holds"]


def test_a_users_step_limit_is_met_by_construction():
    limit = theory.StepLimit("η_l ≤ 1e-6/L", "eta_l", lambda s: 1e-6 / (s.L or 1))
    result = searched(lambda m, s: at_most(s.eta_l * s.L, 1e-6), assumes=[limit])
    assert (result.verdict, result.tightness) == ("holds", pytest.approx(1))


def test_too_few_instances_is_inconclusive():
    never = theory.Assumption("a million clients", lambda s: s.N == 10**6)
    result = searched(lambda m, s: at_most(0, 1), assumes=[never])
    assert result.verdict == "inconclusive"
    assert "a million clients" in result.reason


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        (lambda m, s: at_most(1 / 0, 1), "ZeroDivisionError"),
        (lambda m, s: at_most(np.sqrt(-m.step_norm - 1), 1), "NaN"),
        (lambda m, s: at_most(0, np.inf), "infinite"),
        (lambda m, s: at_most(0, {"a": 1, "b": np.nan if s.N > 1 else 0}), "NaN"),
        (lambda m, s: at_most(m.grad_nrom, 1), "did you mean grad_norm"),
        (lambda m, s: m.step_norm <= 1, "should return at_most"),
        (lambda m, s: at_most(m.step_norm.ravel(), 1), "keepdims"),
        (lambda m, s: at_most(m.alpha, 1), 'per="client"'),
        (lambda m, s: at_most(None, 1), "real numbers"),
    ],
)
@pytest.mark.slow
def test_a_broken_claim_is_an_error(compare, message):
    result = searched(compare)
    assert result.verdict == "error"
    assert message in result.reason


def test_assert_claim_fails_with_the_counterexample():
    false = claim("short", per="client")(lambda m, s: at_most(m.update_norm, s.S))
    with pytest.raises(AssertionError, match=r"(?s)short: refuted, expected holds.*\[objective\]"):
        fedbound.assert_claim(false)


@pytest.mark.slow
def test_the_example_has_one_true_bound_and_one_false(tmp_path):
    verdicts = fedbound.verify(tmp_path, claims=ROOT / "examples" / "my_claim.py", workers=1)
    assert [result.verdict for result in verdicts.claims] == ["holds", "refuted"]
    found = verdicts["descent"]
    again = fedbound.replay(tmp_path / found.counterexample)
    assert (again.verdict, again.lhs, again.rhs) == ("refuted", found.lhs, found.rhs)
    assert not verdicts.ok


@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_can_still_be_planted(name):
    code = FAULTS[name].function.__code__
    with planted(FAULTS[name]):
        assert FAULTS[name].function.__code__ is not code
    assert FAULTS[name].function.__code__ is code


@pytest.mark.parametrize(
    "name", ["noise 10% low", "per-tensor clip", "Poisson rate 10% high", "the pull's sign"]
)
@pytest.mark.slow
def test_a_faulty_simulator_is_caught(name):
    with planted(FAULTS[name]):
        assert falsify(CLAIMS[FAULTS[name].try_first], 0, PROFILES["quick"]).verdict == "refuted"

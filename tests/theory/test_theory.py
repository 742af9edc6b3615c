"""The formulas, on exact fractions, against plain recursions and values worked by hand."""

import math
from dataclasses import replace
from fractions import Fraction as F

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from fedbound import theory
from fedbound.checks.papers.blur_lus.algebra import check_algebra, eq25_implies_eq26
from fedbound.theory import Setting

# Distinct values, so that one symbol cannot stand in for another. τ = 3/10 and c = 3/5.
S = Setting(
    **{"N": 10, "P": 5, "Q": 3, "T": 7, "d": 11, "eta_l": F(1, 10), "eta_g": F(2), "S": F(1, 2)},
    **{"sigma": F(3), "L": F(4), "G": F(6), "sigma_l": F(1), "sigma_g": F(1, 3)},
    **{"L_f": F(3, 2), "H": F(8), "f_star": F(-1)},
)
fractions = st.fractions(-5, 5, max_denominator=12)


def test_eq14():
    assert theory.eq14(S, norm=F(3, 2), cohort_size=4) == {"clipping": F(1, 11), "noise": F(9, 16)}
    assert theory.eq14(S, norm=F(1, 4), cohort_size=4)["clipping"] == 0


@given(
    st.lists(st.tuples(fractions, st.booleans()), min_size=1, max_size=6),
    fractions,
    st.fractions(0, 10),
)
def test_unrolling_equals_stepping(steps, start, lam):
    s = replace(S, Q=len(steps), lam=lam)
    gradients, gates = zip(*steps, strict=True)
    gated = pulled = start
    for g, gate in steps:
        gated -= s.eta_l * (g + lam * gate * (gated - start))
        stepped = pulled - s.eta_l * (g + lam * (pulled - start))
        assert theory.eq15(s, w=pulled, gradient=g, start=start).total == stepped
        pulled = stepped
    assert theory.eq16_repaired(s, gradients=gradients, gates=gates, start=start).total == gated
    assert theory.eq16(s, gradients=gradients[::-1], start=start).total == pulled
    assert theory.eq17(s) == 1


def test_one_round_terms():
    assert theory.eq18(S, alignment=-1, second_moment=F(1, 4)) == {
        "first_order": -2,
        "second_order": 2,
        "privacy_noise": F(198, 25),
    }
    assert theory.eq20(S, alpha_spread=F(1, 4)) == F(27, 10)
    assert theory.eq22(S, grad_sq=2) == {"variance": F(108, 5), "gradient": F(1296, 5), "blur": 108}
    assert theory.eq23(S, grad_sq=2) == {"variance": F(9, 20), "gradient": F(27, 5)}
    assert theory.eq24(S) == F(27, 125)
    assert theory.eq24_repaired(S) == F(1, 4)
    assert theory.eq24_repaired(replace(S, S=10)) == F(81, 25)


@given(fractions, fractions)
def test_eq21_is_an_inner_product_only_with_the_sign_mended(gradient, h):
    def total(a2):
        return theory.eq21(S, alpha_mean=F(1, 2), grad_sq=gradient**2, path_sq=h**2, a2=a2).total

    assert total(3 * (gradient - h / 3) ** 2) == -gradient * h / 20
    assert total(3 * (gradient + h / 3) ** 2) == gradient * h / 20


def test_convergence_terms():
    assert theory.eq27(S, loss_drop=21, alpha_mean=F(1, 2), alpha_spread=F(1, 8)) == {
        "optimisation": 20,
        "clipping": 18,
        "drift": F(36, 5),
        "blur": 36,
        "sampling": F(288, 25),
        "privacy_noise": F(264, 5),
    }
    bracket = [F(5, 21), F(9, 100), F(1, 25), F(33, 5)]
    assert list(theory.eq28(S).values()) == bracket
    assert theory.theorem2(S, constant=3).total == 3 * sum(bracket)


def test_the_repaired_theorem_is_its_round_summed():
    inputs = {"bias_sq": F(1, 7), "variance": F(1, 5)}
    bound = theory.theorem2_repaired(S, first_loss=20, **inputs)
    assert list(bound.values()) == [10, F(1, 7), 2, F(24, 5)]
    # Rounds with ‖∇f‖² at the bound take f from 20 exactly down to f*.
    assert S.T * theory.round_repaired(S, grad_sq=bound.total, **inputs).total == -21


def test_bounds_from_constants():
    s = replace(S, kappa=F(1, 4), lam=F(5))
    assert theory.variance_bound(s) == F(1, 20)
    bias = {"clip_and_mask": math.sqrt(16 / 9 + 27), "blur": 2.5, "drift": 2.4}
    assert theory.bias_bound(s) == pytest.approx(bias)
    assert theory.bias_bound(replace(s, S=F(6, 5)))["blur"] == 0  # two steps reach exactly S
    assert theory.theorem2_apriori(s, first_loss=20)["bias"] == pytest.approx(
        sum(bias.values()) ** 2
    )


def test_theorem1():
    s = replace(S, T=100)
    assert theory.theorem1(s, epsilon=2, delta=math.exp(-9), c2=2) == pytest.approx(15)
    assert theory.theorem1_applies(s, epsilon=24, c1=1)
    assert not theory.theorem1_applies(s, epsilon=25, c1=1)
    assert not theory.theorem1_applies(replace(s, sampling="fixed"), epsilon=1, c1=1)


@pytest.mark.parametrize(
    ("condition", "symbol", "limit"),
    [
        (theory.THEOREM2_STEP, "eta_l", 1 / (12 * math.sqrt(60))),
        (theory.DRIFT_STEP, "eta_l", 1 / 48),
        (theory.REPAIRED_STEP, "eta_g", 20 / 9),
    ],
)
def test_step_limits(condition, symbol, limit):
    assert condition.failure(replace(S, **{symbol: limit * 0.999})) is None
    assert f"the limit {limit:.4g}" in condition.failure(replace(S, **{symbol: limit * 1.001}))


def test_an_unknown_constant_fails_its_assumptions():
    unknown = Setting(N=1, d=1, T=1, P=1, Q=1, eta_l=1e-9, S=1)
    assert not any(a.test(unknown) for a in (*theory.THEOREM2, theory.BOUNDED_BELOW))


def test_the_algebra_holds_under_our_step_condition_and_not_the_printed_one():
    steps = check_algebra({"eq17", "eq26", "eq26-tilde", "eq27", "eq27-tilde"})
    assert [step.valid for step in steps] == [True] * 5
    q, smoothness = sympy.symbols("Q L", positive=True)
    assert not eq25_implies_eq26(1 / sympy.sqrt(60 * q * smoothness))
    printed = replace(S, eta_l=1 / math.sqrt(60 * 3 * 4))
    inputs = {"grad_sq": 1, "alpha_mean": 1}
    assert theory.eq26(printed, **inputs).total < theory.eq25(printed, path_sq=0, **inputs).total


@pytest.mark.parametrize(
    ("limit", "shown"), [(1 / 3, "0.3333"), (1 - 2**-52, "0.9999999999999998")]
)
def test_a_step_past_its_limit_is_never_shown_as_equal_to_it(limit, shown):
    s = theory.Setting(N=1, d=1, T=1, P=1, Q=1, eta_l=1, S=1)
    failure = theory.StepLimit("less", "eta_l", lambda _: limit).failure(s)
    assert failure == f"needs less: η_l is 1 and the limit {shown}"

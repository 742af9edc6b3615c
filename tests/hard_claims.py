"""Claims whose truth lies far from ordinary settings: `fedbound verify --claims` this file."""

import math

import numpy as np

from fedbound import at_most, claim, equal, theory

identical = theory.Assumption("identical clients", lambda s: s.sigma_g == 0)
one_step = theory.Assumption("one local step", lambda s: s.Q == 1)
poisson = theory.Assumption("Poisson sampling, as a black box", lambda s: s.sampling == "poisson")
printed = theory.StepLimit("η_l ≤ 1/√(60QL)", "eta_l", lambda s: 1 / math.sqrt(60 * s.Q * s.L))
stable = theory.StepLimit("η_l ≤ 1/L", "eta_l", lambda s: 1 / s.L)


@claim(
    "printed-step",
    expectation=True,
    assumes=[theory.SMOOTH, theory.BOUNDED_VARIANCE, printed],
    expected="refuted",
)
def printed_step(m, s):
    """Eq. 23 under its step condition as printed, which a large L makes lax."""
    return at_most(m.step_drift, theory.eq23(s, grad_sq=m.grad_norm**2))


@claim("later-round", assumes=[theory.SMOOTH, theory.BOUNDED_BELOW], expected="refuted")
def later_round(m, s):
    """‖∇f(x_t)‖² ≤ 2L(f(x_1) − f*)"""
    return at_most(m.grad_norm**2, 2 * s.L * (m.loss[:, :1] - s.f_star))


@claim("large-cohort", expected="refuted")
def large_cohort(m, s):
    """‖A‖ ≤ S(1 + 6/√P)"""
    return at_most(m.aggregate_norm, s.S * (1 + 6 / s.P**0.5))


@claim(
    "skewed-noise",
    expectation=True,
    assumes=[identical, one_step, theory.NO_MASK],
    expected="refuted",
)
def skewed_noise(m, s):
    """E⟨∇f, A⟩ ≤ 0"""
    return at_most(m.cohort_alignment, 0)


@claim("coupled", assumes=[identical, theory.EXACT_GRADIENTS, stable], expected="refuted")
def coupled(m, s):
    """⟨∇f, A⟩ ≤ 0"""
    return at_most(m.cohort_alignment, 0)


@claim(
    "heavy-tail",
    expectation=True,
    assumes=[theory.POISSON, theory.Assumption("P ≤ 100", lambda s: s.P <= 100)],
)
def heavy_tail(m, s):
    """E exp(cohort size) = (1 − q + qe)^N"""
    return equal(np.exp(m.cohort_size), (1 + s.P / s.N * (math.e - 1)) ** s.N)


@claim("black-box", expectation=True, assumes=[poisson])
def black_box(m, s):
    """E‖A‖² ≤ S²(1 + (1 − q)/P)"""
    return at_most(m.aggregate_norm**2, s.S**2 * (1 + (1 - s.P / s.N) / s.P))

"""What the proofs take for granted about the protocol, so that a faulty simulator is caught."""

import numpy as np

from fedbound import theory
from fedbound.checks.judging.claim import Comparison, at_most, claim, equal
from fedbound.checks.judging.evidence import Measurements
from fedbound.theory import Setting
from fedbound.theory.papers.blur_lus import descent, update_error

_SOURCE = "The protocol"


@claim("protocol-cohort", source=_SOURCE, expectation=True)
def cohort(m: Measurements, s: Setting) -> Comparison:
    """E|cohort| = P"""
    return equal(m.cohort_size, s.P)


@claim("protocol-steps", source=_SOURCE, per="client")
def steps(m: Measurements, s: Setting) -> Comparison:
    """Every client takes Q local steps"""
    return equal(np.isfinite(m.step_grad_norm).sum(3, keepdims=True), s.Q)


@claim("protocol-gate", source=_SOURCE, per="client", assumes=[theory.GATED])
def gate(m: Measurements, s: Setting) -> Comparison:
    """The gate is open exactly when ‖u_q‖ > S"""
    beyond = m.offset_norm - s.S
    return equal(m.gate * beyond, np.maximum(0, beyond))


@claim("protocol-length", source=_SOURCE, per="client")
def length(m: Measurements, s: Setting) -> Comparison:
    """‖u‖ ≤ τ·max_q ‖g_q‖"""
    return at_most(m.update_norm, update_error.update_length(s, largest_gradient=m.max_grad_norm))


@claim("protocol-mask", source=_SOURCE, per="client")
def mask(m: Measurements, s: Setting) -> Comparison:
    """The smallest share of a tensor that the mask keeps is κ"""
    return equal(m.kept_share, s.kappa)


@claim("protocol-clip", source=_SOURCE, per="client")
def clip(m: Measurements, s: Setting) -> Comparison:
    """‖Δ‖ = min(‖M∘u‖, S)"""
    return equal(m.sent_norm, np.minimum(m.beta * m.update_norm, s.S))


@claim("protocol-distortion", source=_SOURCE, per="client")
def distortion(m: Measurements, s: Setting) -> Comparison:
    """‖Δ − u‖² = (1 − β² + β²(1 − α)²)‖u‖²"""
    return equal(
        m.distortion, update_error.distortion(norm=m.update_norm, alpha=m.alpha, beta=m.beta)
    )


@claim("protocol-noise", source=_SOURCE, expectation=True)
def noise(m: Measurements, s: Setting) -> Comparison:
    """The noise in the cohort's sum over P has mean square σ²S²d/P²"""
    return equal(m.noise_norm**2, descent.step_noise(s))


@claim("protocol-step", source=_SOURCE, expectation=True)
def step(m: Measurements, s: Setting) -> Comparison:
    """E‖x_{t+1} − x_t‖² = η_g² (E‖A‖² + σ²S²d/P²)"""
    parts = {"updates": m.aggregate_norm**2, "noise": descent.step_noise(s)}
    return equal(m.step_norm**2, {name: s.eta_g**2 * part for name, part in parts.items()})

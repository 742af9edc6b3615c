"""How far clients move within a round: Eqs. 22 to 24."""

from fedbound.theory.setting import Real, Setting, Terms


def eq22(s: Setting, *, grad_sq: Real) -> Terms:
    """A₂ ≤ 5L²Q²η_l² (σ_l² + 6Qσ_g²) + 30L²Q³η_l² ‖∇f‖² + QG².

    Assumes SMOOTH, BOUNDED_GRADIENT, BOUNDED_VARIANCE and THEOREM2_STEP.
    """
    return Terms(
        variance=5 * s.L**2 * s.Q**2 * s.eta_l**2 * (s.sigma_l**2 + 6 * s.Q * s.sigma_g**2),
        gradient=30 * s.L**2 * s.Q**3 * s.eta_l**2 * grad_sq,
        blur=s.Q * s.G**2,
    )


def eq22_trivial(s: Setting) -> Real:
    """4QG²: A₂ is Q times the squared distance between two vectors of norm at most G."""
    return 4 * s.Q * s.G**2


def eq22_step4(*, drift_part: Real, decay_part: Real) -> Terms:
    """Eq. 22's fourth relation, ‖a + b‖² ≤ ‖a‖² + ‖b‖². False without a factor 2.

    a = ∇f_i(x) − ∇f_i(x_i^q) and b = (1 − γ_q)∇f_i(x_i^q); each part is a mean_i Σ_q of squares.
    """
    return Terms(drift=drift_part, decay=decay_part)


def eq23(s: Setting, *, grad_sq: Real) -> Terms:
    """mean_i E‖x_t − x_i^q‖² ≤ 5Qη_l² (σ_l² + 6Qσ_g²) + 30Q²η_l² ‖∇f‖², for every q.

    Assumes SMOOTH, BOUNDED_VARIANCE and DRIFT_STEP.
    """
    return Terms(
        variance=5 * s.Q * s.eta_l**2 * (s.sigma_l**2 + 6 * s.Q * s.sigma_g**2),
        gradient=30 * s.Q**2 * s.eta_l**2 * grad_sq,
    )


def eq24(s: Setting) -> Real:
    """E‖A‖² ≤ η_l² G² Q / P, for A the cohort's summed update over P. Assumes BOUNDED_GRADIENT.

    False: it drops the cross terms between steps and clients, and is short by up to QP.
    """
    return s.eta_l**2 * s.G**2 * s.Q / s.P


def eq24_repaired(s: Setting) -> Real:
    """‖A‖² ≤ min(τ²G², S²). Assumes BOUNDED_GRADIENT and FIXED_SIZE. Tight."""
    return min(s.tau**2 * s.G**2, s.S**2)

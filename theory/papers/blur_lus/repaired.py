"""A convergence theorem for the same protocol that is true and can be tight.

Given x_t, m is the mean over all N clients of E Δ_i, b = m/τ + ∇f(x_t) is the bias, and
V = E‖(Σ_cohort Δ_i)/P − m‖² the variance. Either kind of sampling is allowed.

Proof: Gaussian noise of variance s² raises E f by at most Hs²/2. Smoothness bounds the rest by
η_g⟨∇f, m⟩ + L_f η_g² (‖m‖² + V)/2, and ⟨∇f, m/τ⟩ = (‖b‖² − ‖∇f‖² − ‖m/τ‖²)/2. The terms in
‖m‖² sum to at most 0 when cL_f ≤ 1, which gives `round_repaired`. Summing it gives the theorem.
"""

from math import sqrt

from fedbound.theory.setting import Real, Setting, Terms


def round_repaired(s: Setting, *, grad_sq: Real, bias_sq: Real, variance: Real) -> Terms:
    """E f(x_{t+1}) − f(x_t) ≤ −c‖∇f‖²/2 + c‖b‖²/2 + L_f η_g² V/2 + H η_g² σ²S²/(2P²).

    Assumes SMOOTH and REPAIRED_STEP.
    """
    return Terms(
        descent=-s.c * grad_sq / 2,
        bias=s.c * bias_sq / 2,
        sampling=s.L_f * s.eta_g**2 * variance / 2,
        privacy_noise=s.H * s.eta_g**2 * s.sigma**2 * s.S**2 / (2 * s.P**2),
    )


def theorem2_repaired(s: Setting, *, first_loss: Real, bias_sq: Real, variance: Real) -> Terms:
    """(1/T) Σ E‖∇f(x_t)‖² ≤ 2(f(x_1) − f*)/(cT) + ‖b‖² + L_f η_g V/τ + H η_g σ²S²/(τP²).

    Assumes SMOOTH, BOUNDED_BELOW and REPAIRED_STEP. `bias_sq` and `variance` are the means of
    E‖b‖² and E V over rounds.
    """
    return Terms(
        optimisation=2 * (first_loss - s.f_star) / (s.c * s.T),
        bias=bias_sq,
        sampling=s.L_f * s.eta_g * variance / s.tau,
        privacy_noise=s.H * s.eta_g * s.sigma**2 * s.S**2 / (s.tau * s.P**2),
    )


def variance_bound(s: Setting) -> Real:
    """V ≤ min(S², τ²G²)/P. Assumes BOUNDED_GRADIENT."""
    return min(s.S**2, s.tau**2 * s.G**2) / s.P


def bias_bound(s: Setting) -> Terms:
    """‖b‖ ≤ √((√κ G − S/τ)₊² + (1 − κ)G²) + G(1 − mean_q (1 − λη_l)^q) + Lη_l G(Q − 1)/2.

    Assumes SMOOTH, BOUNDED_GRADIENT and MAGNITUDE_SCORE: the utility score can drop the
    largest entries. The second term is 0 if no client can get far enough to open the gate.
    """
    clipped = max(0, sqrt(s.kappa) * s.G - s.S / s.tau)
    gate_can_open = s.gate == "always" or s.eta_l * (s.Q - 1) * s.G > s.S
    mean_decay = sum((1 - s.lam * s.eta_l) ** q for q in range(s.Q)) / s.Q
    return Terms(
        clip_and_mask=sqrt(clipped**2 + (1 - s.kappa) * s.G**2),
        blur=s.G * (1 - mean_decay) if gate_can_open else 0,
        drift=s.L * s.eta_l * s.G * (s.Q - 1) / 2,
    )


def theorem2_apriori(s: Setting, *, first_loss: Real) -> Terms:
    """`theorem2_repaired` from constants alone, under `bias_bound`'s assumptions too."""
    return theorem2_repaired(
        s, first_loss=first_loss, bias_sq=bias_bound(s).total ** 2, variance=variance_bound(s)
    )

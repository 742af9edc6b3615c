"""The change in f over one round, and its first-order term: Eqs. 18 to 21.

A is the cohort's summed update over P. f(x_t) is subtracted from both sides throughout.
"""

from fedbound.theory.setting import Real, Setting, Terms


def step_noise(s: Setting) -> Real:
    """E‖z‖² = σ²S²d/P² for the noise z in the cohort's sum over P."""
    return s.sigma**2 * s.S**2 * s.d / s.P**2


def noise_cost(s: Setting) -> Real:
    """η_g² L σ²S²d / (2P²), the last term of Eqs. 18, 25 and 26."""
    return s.eta_g**2 * s.L * step_noise(s) / 2


def eq18(s: Setting, *, alignment: Real, second_moment: Real) -> Terms:
    """E f(x_{t+1}) − f(x_t) ≤ η_g ⟨∇f, E A⟩ + (L/2) η_g² E‖A‖² + η_g² L σ²S²d / (2P²).

    Assumes SMOOTH. `alignment` is ⟨∇f, E A⟩ and `second_moment` is E‖A‖².
    """
    return Terms(
        first_order=s.eta_g * alignment,
        second_order=s.L * s.eta_g**2 * second_moment / 2,
        privacy_noise=noise_cost(s),
    )


def eq19(*, uneven_part: Real, even_part: Real) -> Terms:
    """⟨∇f, E A⟩ = ⟨∇f, E mean_i (Δ_i − Δ̄_i)⟩ + ⟨∇f, E mean_i Δ̄_i⟩, over all N clients.

    Δ̄_i is client i's update scaled by the population's ᾱ in place of its own α_i.
    """
    return Terms(uneven_clipping=uneven_part, even_clipping=even_part)


def eq20(s: Setting, *, alpha_spread: Real) -> Real:
    """⟨∇f, E mean_i (Δ_i − Δ̄_i)⟩ ≤ η_l α̃ Q G². Assumes BOUNDED_GRADIENT."""
    return s.eta_l * alpha_spread * s.Q * s.G**2


def eq20_step3(s: Setting, *, alignment: Real) -> Real:
    """The line after Eq. 20's third relation: η_l Q mean_i |α_i − ᾱ| ⟨∇f, g_i⟩.

    `alignment` is that mean. The printed g_i has a free step index, read as the mean over steps.
    """
    return s.eta_l * s.Q * alignment


def eq20_step6(s: Setting, *, own_alignment: Real) -> Real:
    """The line after Eq. 20's sixth relation: η_l Q mean_i |α_i − ᾱ| ⟨∇f_i, g_i⟩ / N."""
    return s.eta_l * s.Q * own_alignment / s.N


def eq21(s: Setting, *, alpha_mean: Real, grad_sq: Real, path_sq: Real, a2: Real) -> Terms:
    """⟨∇f, E mean_i Δ̄_i⟩ = −(η_l ᾱ Q/2)‖∇f‖² − (η_l ᾱ/2Q) E‖h‖² + (η_l ᾱ/2) A₂.

    h = mean_i Σ_q γ_q ∇f_i(x_i^q), and `path_sq` is E‖h‖². As printed A₂ = Q E‖∇f + h/Q‖²;
    the identity that it cites, and Eq. 22, need A₂ = Q E‖∇f − h/Q‖².
    """
    return Terms(
        gradient=-s.eta_l * alpha_mean * s.Q * grad_sq / 2,
        path=-s.eta_l * alpha_mean * path_sq / (2 * s.Q),
        a2=s.eta_l * alpha_mean * a2 / 2,
    )


def eq21_repaired(
    s: Setting, *, alpha_mean: Real, grad_sq: Real, path_sq: Real, a2: Real, noise_alignment: Real
) -> Terms:
    """Eq. 21 with A₂ = Q‖∇f − h/Q‖², plus the covariance of ᾱγ with the gradient noise.

    `noise_alignment` is ⟨∇f, mean_i Σ_q γ_q (g_i^q − ∇f_i(x_i^q))⟩. It holds path by path.
    """
    return Terms(
        eq21(s, alpha_mean=alpha_mean, grad_sq=grad_sq, path_sq=path_sq, a2=a2),
        covariance=-s.eta_l * alpha_mean * noise_alignment,
    )

"""The paper's convergence result: Eqs. 25 to 28 and Theorem 2.

All assume SMOOTH, BOUNDED_GRADIENT, BOUNDED_VARIANCE and THEOREM2_STEP. Eq. 20 bounds the
clipping term with α̃, while Eqs. 25 to 27 print ᾱ in it: pass `alpha_spread` for the α̃ reading.
"""

from fedbound.theory.papers.blur_lus.descent import noise_cost
from fedbound.theory.papers.blur_lus.drift import eq22
from fedbound.theory.setting import Real, Setting, Terms


def eq25(
    s: Setting, *, grad_sq: Real, alpha_mean: Real, path_sq: Real, alpha_spread: Real = None
) -> Terms:
    """E f(x_{t+1}) − f(x_t) ≤ Eqs. 18 to 24 combined. `path_sq` is E‖mean_i Δ_i / (η_l ᾱ)‖²."""
    clipping = alpha_mean if alpha_spread is None else alpha_spread
    step = s.eta_g * s.eta_l * alpha_mean
    return Terms(
        clipping=s.eta_g * s.eta_l * clipping * s.Q * s.G**2,
        descent=-step * s.Q * grad_sq / 2,
        path=-step * path_sq / (2 * s.Q),
        a2=step * eq22(s, grad_sq=grad_sq).total / 2,
        sampling=s.eta_l**2 * s.eta_g**2 * s.L * s.G**2 * s.Q / (2 * s.P),
        privacy_noise=noise_cost(s),
    )


def eq26(s: Setting, *, grad_sq: Real, alpha_mean: Real, alpha_spread: Real = None) -> Terms:
    """E f(x_{t+1}) − f(x_t) ≤ Eq. 25 simplified under the step condition."""
    clipping = alpha_mean if alpha_spread is None else alpha_spread
    variance = s.sigma_l**2 + 6 * s.Q * s.sigma_g**2
    return Terms(
        descent=-s.eta_g * s.eta_l * alpha_mean * s.Q * grad_sq / 4,
        clipping=s.eta_g * s.eta_l * clipping * s.Q * s.G**2,
        drift=5 * s.eta_g * s.eta_l**3 * alpha_mean * s.L**2 * s.Q**2 * variance / 2,
        blur=s.eta_g * s.eta_l * alpha_mean * s.Q * s.G**2 / 2,
        sampling=s.eta_l**2 * s.eta_g**2 * s.L * s.G**2 * s.Q / (2 * s.P),
        privacy_noise=noise_cost(s),
    )


def eq26_trivial(s: Setting, *, alpha_mean: Real) -> Terms:
    """What any step as long as the protocol's can add to f, even uphill: cG²ᾱ, plus the noise."""
    return Terms(uphill=s.c * s.G**2 * alpha_mean, privacy_noise=noise_cost(s))


def eq27(s: Setting, *, loss_drop: Real, alpha_mean: Real, alpha_spread: Real = None) -> Terms:
    """(1/T) Σ E[ᾱ‖∇f(x_t)‖²] ≤ Eq. 26 summed over rounds and divided by cT/4.

    `loss_drop` is E[f(x_1) − f(x_{T+1})]; `alpha_mean` and `alpha_spread` are means over rounds.
    """
    clipping = alpha_mean if alpha_spread is None else alpha_spread
    variance = s.sigma_l**2 + 6 * s.Q * s.sigma_g**2
    return Terms(
        optimisation=4 * loss_drop / (s.eta_g * s.eta_l * s.Q * s.T),
        clipping=4 * s.G**2 * clipping,
        drift=10 * s.eta_l**2 * s.L**2 * s.Q * variance * alpha_mean,
        blur=2 * s.G**2 * alpha_mean,
        sampling=2 * s.eta_l * s.eta_g * s.L * s.G**2 / s.P,
        privacy_noise=2 * s.eta_g * s.L * s.sigma**2 * s.S**2 * s.d / (s.eta_l * s.Q * s.P**2),
    )


def eq27_trivial(s: Setting, *, alpha_mean: Real) -> Real:
    """G²·mean ᾱ, which bounds Eq. 27's left side wherever the iterates are."""
    return s.G**2 * alpha_mean


def eq28(s: Setting) -> Terms:
    """The bracket in (1/T) Σ E[ᾱ‖∇f(x_t)‖²] = O(...).

    False: Eq. 27's terms in G² do not vanish with the bracket.
    """
    return Terms(
        optimisation=1 / (s.eta_g * s.eta_l * s.Q * s.T),
        drift=s.eta_l**2 * s.Q**2,
        sampling=s.eta_g * s.eta_l / s.P,
        privacy_noise=s.eta_g * s.sigma**2 * s.S**2 * s.d / (s.eta_l * s.Q * s.P**2),
    )


def theorem2(s: Setting, *, constant: Real) -> Terms:
    """Theorem 2's rate, Eq. 28, with a value for the constant that its O hides."""
    return Terms({name: constant * term for name, term in eq28(s).items()})

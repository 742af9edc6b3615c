"""The exact course of a run on quadratic clients, f_i(x) = Σ_j w_ij (x_j − c_ij)²/2.

Setting: no update is clipped or masked and BLUR never acts. Gradients carry zero-mean noise ±v.
The weights may differ between clients and be negative. Either kind of sampling, with divisor P.

Derivation, for one coordinate: Q local steps give u_i = −k_i (x − c_i) with
k_i = 1 − (1 − η_l w_i)^Q, plus noise of variance n_i = η_l² v² Σ_{q<Q} (1 − η_l w_i)^{2q}.
Given x, the step over η_g has the mean −mean_i k_i (x − c_i) and the variance

    C(x) + mean_i n_i / P + σ²S²/P²,   C(x) = (N − P)/(P(N − 1)) · var_i  k_i (x − c_i)    fixed
                                       C(x) = (N − P)/(PN)      · mean_i (k_i (x − c_i))²  Poisson

The first is linear in x and the second quadratic, so the mean and variance of x_t follow a closed
recursion. ‖∇f‖² and f are quadratic in x, so these two give their expectations.

With momentum the same holds for the pair of x and the momentum. If only some clients have a turn,
the means above are over those, and N is their expected number. Correlated noise is independent of
the cohorts, so E[x_t | z] is linear in z and follows the mean's recursion. Its variance is the sum
of its squared coefficients, and the rest of x_t's variance comes from C(x) as before.
"""

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from fedbound.theory.setting import Real, Setting, Terms


class QuadraticPrediction(NamedTuple):
    """The expected course of a run on quadratic clients, as `predict_quadratic` gives it.

    Its arrays have T + 1 entries, from the starting model to the final one.

    Attributes:
        grad_sq: E‖∇f(x_t)‖², as four arrays that add up to it exactly.
        loss: E f(x_t).
        floor: The limit of each term of `grad_sq` as t grows. All are infinite if the run is not
            stable in mean square.
    """

    grad_sq: Terms
    loss: Real
    floor: Terms


class Variant(NamedTuple):
    """How a run differs from plain DP-FedAvg.

    Attributes:
        momentum: β of the server's v ← βv + a.
        in_round: Given t, the setting with that round's step sizes and clip norm; the clients whose
            turn it is; and P over the chance with which each of those joins.
        noise_row: Given t, the weights of z_0, …, z_t in that round's noise.
    """

    momentum: Real = 0
    in_round: Callable[[int], tuple[Setting, Any, Real]] | None = None
    noise_row: Callable[[int], Real] | None = None


def predict_quadratic(
    s: Setting, *, weights: Real, centers: Real, start: Real, gradient_noise: Real = 0
) -> QuadraticPrediction:
    """Compute E‖∇f(x_t)‖² and E f(x_t) exactly, for every round of a run on quadratic clients.

    Client i has f_i(x) = Σ_j w_ij (x_j − c_ij)²/2. The result holds if no update is clipped or
    masked and BLUR never acts. It is this project's own, and the module's docstring derives it.

    Args:
        s: The setting. Its N, P, Q, T, sampling, η_l, η_g, σ and S are read.
        weights: The curvatures w, with shape [N, d].
        centers: The clients' centres c, with shape [N, d].
        start: The first model, with shape [d].
        gradient_noise: v, a number or d of them. Each gradient is ∇f_i ± v, with a random sign.

    Returns:
        The prediction. It splits E‖∇f‖² into `optimisation`, what is left of the first gradient;
        `bias`, what client drift adds to ‖E∇f‖², which is negative while it happens to help;
        `sampling`, the variance that cohorts and gradient noise would cause at σ = 0; and
        `privacy_noise`, the rest, which is proportional to σ²S².
    """
    return predict_variant(s, Variant(), weights, centers, start, gradient_noise)


def predict_variant(
    s: Setting, variant: Variant, weights: Real, centers: Real, start: Real, gradient_noise: Real
) -> QuadraticPrediction:
    """Do as `predict_quadratic` for a variant of the protocol. Only the plain one has a floor."""
    w, c, v = np.asarray(weights), np.asarray(centers), np.asarray(gradient_noise)
    origin = _mean(c)  # measured from here, the variances below do not cancel
    c, x = c - origin, np.asarray(start) - origin
    f, loss_at_origin = _Objective(_mean(w), _mean(w * c)), _mean(w * c * c).sum() / 2
    step, zero = _Step(s, f, w, c, v, s.N, variant.momentum), 0 * x
    # Each of these is of the model and of the momentum.
    mean, left, drifted = (x, zero), (f.gradient(x), zero), (zero, zero)
    sampling = fresh = (zero, zero, zero)  # two variances, and between them the covariance
    shifts = np.zeros((2, 0, len(x)))  # how each z so far moves the mean, if noise is correlated
    rows, losses = [], []
    with np.errstate(over="ignore", invalid="ignore"):  # an unstable run may pass every float
        for t in range(s.T + 1):
            privacy = fresh[0] + (shifts[0] ** 2).sum(0) if variant.noise_row else fresh[0]
            rows.append(f.terms(left[0], drifted[0], sampling[0], privacy))
            square = mean[0] * mean[0] + sampling[0] + privacy
            losses.append((f.a * square / 2 - f.b * mean[0]).sum() + loss_at_origin)
            if t == s.T:
                break
            if variant.in_round:
                own, due, pool = variant.in_round(t)
                step = _Step(own, f, w[due], c[due], v, pool, variant.momentum)
            sampling = step.spread(
                sampling, step.sampling_noise(mean[0]) + step.square * sampling[0]
            )
            new = step.deviation_sq * (variant.noise_row is None)
            fresh = step.spread(fresh, new + step.square * privacy)
            if variant.noise_row:
                pushes = step.deviation_sq**0.5 * variant.noise_row(t)[:, None]
                shifts = np.array(step.moved(np.pad(shifts, ((0, 0), (0, 1), (0, 0))), pushes))
            mean, left = step.moved(mean, step.pull), step.moved(left, 0)
            drifted = step.moved(drifted, step.drift)
    by_term = Terms({name: np.array([row[name] for row in rows]) for name in rows[0]})
    floor = step.floor() if variant == Variant() else Terms(dict.fromkeys(by_term, nan))
    return QuadraticPrediction(by_term, np.array(losses), floor)


class _Objective(NamedTuple):
    """∇f = ax − b, in each coordinate."""

    a: Real
    b: Real

    def gradient(self, x: Real) -> Real:
        return self.a * x - self.b

    def terms(self, left: Real, drifted: Real, sampling: Real, privacy: Real) -> Terms:
        return Terms(
            optimisation=(left * left).sum(),
            bias=(drifted * (drifted + 2 * left)).sum(),
            sampling=(self.a**2 * sampling).sum(),
            privacy_noise=(self.a**2 * privacy).sum(),
        )


class _Step:
    """One round's effect on each coordinate. Each of the given clients joins with chance P/pool."""

    def __init__(
        self, s: Setting, f: _Objective, w: Real, c: Real, v: Real, pool: Real, momentum: Real
    ):
        def mean(by_client: Real) -> Real:
            return by_client.sum(0) / pool

        shrink = 1 - s.eta_l * w
        k = s.eta_l * w * sum(shrink**q for q in range(s.Q))  # 1 − shrink^Q, without cancelling
        n = s.eta_l**2 * v**2 * sum(shrink ** (2 * q) for q in range(s.Q))
        self._f, self._eta, self._beta = f, s.eta_g, momentum

        # The released mean has the expectation pull − rate·x, which is (drift − rate·∇f)/a.
        self.rate, self.pull = mean(k), mean(k * c)
        self.drift = f.a * self.pull - self.rate * f.b

        slope, offset, others = k, k * c, pool
        if s.sampling == "fixed":
            slope, offset, others = slope - mean(slope), offset - mean(offset), max(pool - 1, 1)
        # C(x) = square·x² − 2·cross·x + constant
        self.square, self._cross, self._constant = (
            mean(product) * (pool - s.P) / (s.P * others)
            for product in (slope * slope, slope * offset, offset * offset)
        )
        self._gradient_noise = mean(n) / s.P
        self.deviation_sq = (0 * f.a + s.sigma * s.S) ** 2 / s.P**2  # of each entry

    def moved(self, pair: Any, push: Real) -> tuple[Real, Real]:
        """Return the next model and momentum, if the released mean is push − rate·model."""
        model, momentum = pair
        rest = self._beta * momentum + push
        return (1 - self._eta * self.rate) * model + self._eta * rest, rest - self.rate * model

    def spread(self, moments: tuple[Real, Real, Real], added: Real) -> tuple[Real, Real, Real]:
        """Return the next (co)variances, if the released mean has so much variance of its own."""
        xx, xv, vv = moments
        (xx, vx), (xv, vv) = self.moved((xx, xv), 0), self.moved((xv, vv), 0)
        (xx, _), (xv, vv) = self.moved((xx, xv), 0), self.moved((vx, vv), 0)
        return xx + self._eta**2 * added, xv + self._eta * added, vv + added

    def sampling_noise(self, x: Real) -> Real:
        return (self.square * x - 2 * self._cross) * x + self._constant + self._gradient_noise

    def floor(self) -> Terms:
        """Return the limit of repeating this round with no momentum and independent noise."""
        flat = self._f.a == 0  # there the gradient is −b, wherever x goes
        # 1 − the factor on the variance, over η_g², without cancelling
        damping = self.rate * (2 - self._eta * self.rate) / self._eta - self.square
        if not (flat | (damping > 0)).all():
            return Terms(optimisation=inf, bias=inf, sampling=inf, privacy_noise=inf)
        rate, damping = np.where(flat, 1, self.rate), np.where(flat, 1, damping)
        return self._f.terms(
            left=0 * self._f.b,
            drifted=np.where(flat, -self._f.b, self.drift / rate),
            sampling=self.sampling_noise(self.pull / rate) / damping,
            privacy=self.deviation_sq / damping,
        )


def _mean(by_client: Real) -> Real:
    return by_client.sum(0) / len(by_client)

"""Local steps under BLUR, unrolled: Eqs. 15 to 17 and Lemma 2.

Every result is linear, so w and g may be vectors or their components along one direction.
`gradients` and `gates` hold one entry per local step, first step first.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from fedbound.theory.setting import Real, Setting, Terms


def eq15(s: Setting, *, w: Real, gradient: Real, start: Real) -> Terms:
    """The next iterate, with the pull on: (1 − λη_l) w − η_l g + λη_l w^t."""
    return Terms(
        iterate=(1 - s.lam * s.eta_l) * w,
        gradient=-s.eta_l * gradient,
        anchor=s.lam * s.eta_l * start,
    )


def eq16(s: Setting, *, gradients: Sequence[Real], start: Real) -> Terms:
    """The last iterate as printed: −η_l Σ_q (1 − λη_l)^q g^q + A₁ w^t.

    False: the decay falls on the last gradient, where Eq. 15 puts it on the first.
    """
    return Terms(update=lemma2(s, gradients=gradients), start=eq17(s) * start)


def eq16_repaired(
    s: Setting, *, gradients: Sequence[Real], gates: Sequence[Real], start: Real
) -> Terms:
    """The last iterate: −η_l Σ_q γ_q g^q + w^t, with γ_q = Π_{r>q} (1 − λη_l·gate_r)."""
    return Terms(update=lemma2_repaired(s, gradients=gradients, gates=gates), start=start)


def eq17(s: Setting) -> Real:
    """A₁ = (1 − λη_l)^Q + Σ_{q<Q} (1 − λη_l)^q λη_l, summed as printed. The claim is A₁ = 1."""
    pull = s.lam * s.eta_l
    return (1 - pull) ** s.Q + sum((1 - pull) ** q * pull for q in range(s.Q))


def lemma2(s: Setting, *, gradients: Sequence[Real]) -> Real:
    """The local update as Eq. 16 gives it: −η_l Σ_q (1 − λη_l)^q g^q."""
    return -s.eta_l * sum((1 - s.lam * s.eta_l) ** q * g for q, g in enumerate(gradients))


def lemma2_repaired(s: Setting, *, gradients: Sequence[Real], gates: Sequence[Real]) -> Real:
    """The local update: −η_l Σ_q γ_q g^q, with γ_q = Π_{r>q} (1 − λη_l·gate_r)."""
    decays = [1 - s.lam * s.eta_l * gate for gate in gates]
    gammas = [*accumulate(reversed(decays[1:]), mul, initial=1)][::-1]
    return -s.eta_l * sum(gamma * g for gamma, g in zip(gammas, gradients, strict=True))

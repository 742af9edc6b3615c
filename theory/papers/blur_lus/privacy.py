"""The paper's privacy result: Theorem 1."""

from math import log, sqrt

from fedbound.theory.setting import Setting


def theorem1(s: Setting, *, epsilon: float, delta: float, c2: float) -> float:
    """The least σ for (ε, δ)-privacy: c₂ q √(T ln(1/δ)) / ε, with q = P/N.

    This is Theorem 1 of Abadi et al. (2016) over T rounds. Neither source gives c₂ a value, so
    it cannot set a noise level; a run's ε comes from an accountant.
    """
    return c2 * (s.P / s.N) * sqrt(s.T * log(1 / delta)) / epsilon


def theorem1_applies(s: Setting, *, epsilon: float, c1: float) -> bool:
    """Theorem 1's range, ε < c₁q²T, under Poisson sampling. c₁ has no stated value either."""
    return s.sampling == "poisson" and epsilon < c1 * (s.P / s.N) ** 2 * s.T


def theorem1_c2(s: Setting, *, epsilon: float, delta: float) -> float:
    """The least c₂ for which Theorem 1 asks for the setting's σ, which really gives `epsilon`."""
    return s.sigma / theorem1(s, epsilon=epsilon, delta=delta, c2=1)

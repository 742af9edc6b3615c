"""Worst cases that PEPit solves exactly: L = 1, exact gradients, every client, η_g = 1."""

import math
from typing import NamedTuple

from fedbound import at_most, claim, theory


class Case(NamedTuple):
    N: int
    T: int
    Q: int
    eta_l: float
    momentum: float
    mu: float
    measure: str  # "gap" or "distance", after T rounds, over ‖x_1 − x*‖² + ζ*²
    S: float = math.inf


EXACT = {
    Case(1, 4, 1, 1, 0, 0, "gap"): 1 / 18,
    Case(1, 6, 1, 1, 0.5, 0.1, "gap"): 0.028777,
    Case(2, 1, 3, 0.5, 0, 0, "gap"): 0.125481,
    Case(2, 3, 4, 0.25, 0, 0, "gap"): 1 / 14,
    Case(2, 2, 3, 0.5, 0, 0.1, "distance"): 0.540360,
    Case(2, 4, 2, 1, 0, 0.1, "distance"): 0.886734,
    Case(2, 2, 2, 1, 0, 0.1, "distance"): 0.599836,
}
CLIPPED = Case(2, 2, 2, 1, 0, 0.1, "distance", 0.2), 1.0149  # at least: PEPit cannot clip


def claim_of(case, constant=1):
    given = case._asdict() | {"P": case.N, "L": 1, "sigma": 0, "lam": 0, "kappa": 1, "eta_g": 1}
    del given["measure"]

    @claim("last", per="run", assumes=[theory.CONVEX, theory.EXACT_GRADIENTS], given=given)
    def last(m, s):
        """The last model's error, against the start's and the clients' disagreement."""
        error = m.next_gap if case.measure == "gap" else m.next_distance**2
        return at_most(error[:, -1:], constant * (m.distance[:, :1] ** 2 + s.zeta_star**2))

    return last

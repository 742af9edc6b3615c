"""Nested events that confine Gaussian noise and a Poisson cohort's size, and their chances.

For a standard normal z in d dimensions, a unit vector e independent of it, and q = P/N, each of
these fails with a chance of at most e⁻ˣ: ‖z‖² ≤ d + 2√(dx) + 2x and ‖z‖² ≥ d − 2√(dx) (Laurent and
Massart); |⟨z, e⟩| ≤ √(2x); and the cohort's size is within √(2P(1 − q)x) + 2x/3 of P on a given
side (Bernstein). With n such inequalities in a draw, x = log(n/(0.99p)) for a shell that may fail
with chance p. The other hundredth of p lets a trace bound each Gaussian number by itself.
"""

import math
from typing import NamedTuple

import numpy as np

from fedbound.checks.judging.interval import Interval
from fedbound.theory.setting import Setting

# Shell k fails with a chance of at most exp(−LEVELS[k]). The last chance, times the largest
# float64, is below the smallest.
LEVELS = (2.0, 4.0, 6.5, 10.0, 14.0, 19.0, 26.0, 40.0, 80.0, 250.0, 1500.0)
TRACED_SHARE = 0.01


class Shell(NamedTuple):
    """Bounds on each standard normal vector z of a draw, and on each cohort."""

    level: float
    norm: Interval  # ‖z‖
    along: float  # |⟨z, e⟩|, for one unit vector e that is independent of z
    cohort: Interval
    length: Interval  # a client's ‖M∘u‖, as a share of the most that it can be

    @classmethod
    def at(cls, level: float, s: Setting, rounds: int, clients: int) -> "Shell":
        """Each inequality fails with a chance of at most exp(−x).

        A round has three for each client's vector and for their sum, and two for the cohort.
        They leave a little of the shell's chance for a trace's own bounds on the noise.
        """
        x = level + math.log(rounds * (3 * (clients + 1) + 2) / (1 - TRACED_SHARE))
        spread = 2 * math.sqrt(s.d * x)  # Laurent and Massart's bound for χ²
        norm = Interval(math.sqrt(max(0, s.d - spread)), math.sqrt(s.d + spread + 2 * x))
        fewest = most = s.P
        if has_random_size(s):  # Bernstein's bound for a binomial
            spread = math.sqrt(2 * s.P * (1 - s.P / s.N) * x) + 2 * x / 3
            fewest, most = max(0, math.ceil(s.P - spread)), min(s.N, math.floor(s.P + spread))
        cohort = Interval(fewest, most).astype(float)
        return cls(level, norm, math.sqrt(2 * x), cohort, Interval(0.0, 1.0))

    def noised(self, length: Interval, deviation: Interval) -> Interval:
        """‖v + deviation·z‖, for a vector v of this length that is independent of z."""
        noise, inner = deviation * self.norm, Interval(-self.along, self.along)
        square = length**2 + noise**2 + 2 * length * deviation * inner
        nearest = np.maximum(abs(length - noise).lo, np.sqrt(np.maximum(square.lo, 0)))
        return Interval(nearest, np.minimum((length + noise).hi, np.sqrt(square.hi)))

    def with_a_member(self, pieces: int) -> "Shell":
        """Without the empty cohort, and cut by its size and a member's length, on the client axis.

        Where a side has one of them twice, intervals are only as tight as the pieces are small.
        """
        ends = max(1, self.cohort.lo), self.cohort.hi + 1
        sizes = np.unique(np.geomspace(*ends, int(pieces**0.4) + 1).round())
        lengths = np.linspace(0, 1, round(pieces**0.6) + 1)
        i, j = np.indices((len(sizes) - 1, len(lengths) - 1)).reshape(2, -1, 1)
        return self._replace(
            cohort=Interval(sizes[i], sizes[i + 1] - 1), length=Interval(lengths[j], lengths[j + 1])
        )


def has_random_size(s: Setting) -> bool:
    return s.sampling == "poisson" and s.P < s.N

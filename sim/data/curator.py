"""The noisy releases that come before the first round. docs/privacy.md has their arguments."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

Array = NDArray[np.float64]

MOST_VALUES = 1_000  # of one user in one column; a user with more supports none of them


def noisy_count(users: int, epsilon: float, rng: np.random.Generator) -> int:
    """Return the number of users plus discrete Laplace noise, which is ε-private with δ = 0."""
    up, down = rng.geometric(-math.expm1(-epsilon), 2)
    return users + int(up) - int(down)


class Curator:
    """Gaussian releases that together are one Gaussian mechanism with this noise multiplier.

    Each release takes a share of the whole, and the shares may add up to at most 1.
    """

    def __init__(self, noise_multiplier: float, rng: np.random.Generator):
        self.noise_multiplier, self._rng, self.spent = noise_multiplier, rng, 0.0

    def deviation(self, sensitivity: float, share: float) -> float:
        """Return the standard deviation of the noise that such a release would get."""
        return self.noise_multiplier * sensitivity / math.sqrt(share) * (1 + 1e-9)

    def release(self, sums: Array, sensitivity: float, share: float) -> tuple[Array, float]:
        """Add noise to sums that one user moves by at most `sensitivity`, in Euclidean norm.

        Returns the noisy sums and the noise's standard deviation.
        """
        self.spent += share
        if self.spent > 1 + 1e-12:
            raise RuntimeError("the statistics would cost more than is accounted for")
        deviation = self.deviation(sensitivity, share)
        return sums + deviation * self._rng.standard_normal(sums.shape), deviation

    def threshold(self, columns: int, share: float, delta: float) -> float:
        """Return a noisy support that any of one user's own values passes with chance ≤ `delta`.

        A user has at most MOST_VALUES values in each column, and gives each a support of at most 1.
        """
        deviations = -float(ndtri(delta / (columns * MOST_VALUES)))
        return 1 + deviations * self.deviation(math.sqrt(columns), share)

    def select(
        self, supports: list[dict[str, float]], share: float, delta: float
    ) -> list[list[str]]:
        """Return, for each column, the values whose noisy support passes the threshold.

        This is the weighted Gaussian algorithm of Gopi et al., "Differentially Private Set Union".
        In each column, one user's contributions to `supports` must have a norm of at most 1, and
        only values that some user supports may be listed. The values come in the order of their
        noisy supports, the largest first.
        """
        sums = np.array([support for column in supports for support in column.values()], float)
        noisy, _ = self.release(sums, math.sqrt(len(supports)), share)
        least, each = self.threshold(len(supports), share, delta), iter(noisy.tolist())
        passed = [{name: s for name in column if (s := next(each)) > least} for column in supports]
        return [sorted(column, key=column.__getitem__, reverse=True) for column in passed]

"""Plain, dense versions of what correlated noise computes with series and dynamic programmes."""

from itertools import combinations, pairwise

import numpy as np
from scipy.linalg import toeplitz


def dense(matrix):
    """C, from the fields of a `NoiseMatrix` or of a summary's `noise_matrix`."""
    fields = matrix if isinstance(matrix, dict) else vars(matrix)
    rounds, weights, decays = fields["rounds"], fields["weights"], fields["decays"]
    if decays:
        pairs = list(zip(weights, decays, strict=True))
        weights = [sum(w * d**i for w, d in pairs) for i in range(rounds)]
    whole = np.tril(toeplitz([1, *weights, *[0] * rounds][:rounds]))
    norms = np.linalg.norm(whole, axis=0)
    return whole / (norms if fields["unit_columns"] else norms.max())


def patterns(rounds, separation, most):
    for count in range(1, most + 1):
        for pattern in combinations(range(rounds), count):
            if all(b - a >= separation for a, b in pairwise(pattern)):
                yield list(pattern)


def enumerated(whole, separation, most):
    """Δ², by the sum of |CᵀC| over each pattern, which no updates of norm 1 can pass."""
    gram = np.abs(whole.T @ whole)
    return max(gram[np.ix_(p, p)].sum() for p in patterns(len(whole), separation, most))


def prefix_error(whole):
    """The root mean square of the noise in the running sums."""
    return np.sqrt((np.linalg.inv(whole).cumsum(0) ** 2).sum(1).mean())

"""A whole run to audit: banded noise under a minimum separation, which can be saved and resumed.

fedbound audit --mechanism examples/audits/banded.py:Banded --clip-norm 1 --noise-multiplier 1 \
    --rounds 12 --min-separation 4
"""

import numpy as np


class Banded:
    """The audit makes one for each run, and passes the parts of its claim that are named here."""

    def __init__(self, clip_norm, noise_multiplier, rounds, min_separation):
        self.clip_norm, self.sigma, self.separation = clip_norm, noise_multiplier, min_separation
        column = np.cumprod([1, *(1 - 0.5 / np.arange(1, min_separation))])  # banded square root
        matrix = sum(c * np.eye(rounds, k=-i) for i, c in enumerate(column))
        self.matrix = matrix / np.linalg.norm(matrix, axis=0)
        self.rng, self.past = np.random.default_rng(), []

    def __call__(self, updates, example_counts):
        rows = np.array([np.concatenate(update, axis=None) for update in updates])
        norms = np.linalg.norm(rows, axis=1)
        rows, norms = rows[np.isfinite(norms)], norms[np.isfinite(norms)]
        total = 1 / np.maximum(1, norms / self.clip_norm) @ rows
        mean = (total + self.sigma * self.clip_norm * self.noise(len(total))) / len(updates)
        parts = np.split(mean, np.cumsum([tensor.size for tensor in updates[0][:-1]], dtype=int))
        return [part.reshape(t.shape) for part, t in zip(parts, updates[0], strict=True)]

    def noise(self, entries):
        """The next row of C⁻¹z, by forward substitution."""
        t = len(self.past)
        earlier = self.matrix[t, :t] @ np.reshape(self.past, (t, entries))
        self.past.append((self.rng.standard_normal(entries) - earlier) / self.matrix[t, t])
        return self.past[-1]

    def cohorts(self):
        """Each round's users: five of those who have rested for long enough."""
        last = np.full(10 * self.separation, -np.inf)
        for t in range(len(self.matrix)):
            cohort = self.rng.choice(np.flatnonzero(t - last >= self.separation), 5, replace=False)
            last[cohort] = t
            yield cohort

    def state_dict(self):
        return {"past": self.past}

    def load_state_dict(self, state):
        self.past = state["past"]

"""Aggregators for audits: a correct one, and others that each have one fault.

`python tests/aggregators.py [--seeds N] [--trials N] [NAME ...]` counts how often each is flagged.
"""

import argparse
import math
import time

import numpy as np
from scipy import special, stats

import fedbound


class Correct:
    """Its steps are methods, so that a fault can replace one."""

    def __init__(self, seed=0, clip_norm=1.0, sigma=1.0):
        self.rng, self.clip_norm, self.sigma = np.random.default_rng(seed), clip_norm, sigma
        self.kept = {}

    def __call__(self, updates, example_counts):
        rows = np.concatenate([t for u in updates for t in u], axis=None).reshape(len(updates), -1)
        noise = self.noise(rows.shape[1]) * self.scale(len(rows))
        mean, tensors = (self.total(rows) + noise) / len(rows), []
        for tensor in updates[0]:
            tensors.append(mean[: tensor.size].reshape(tensor.shape))
            mean = mean[tensor.size :]
        return tensors

    def scale(self, clients):
        return self.sigma * self.clip_norm

    def noise(self, entries):
        return self.rng.standard_normal(entries)

    def total(self, rows):
        return sum(self.clip(row, slot) for slot, row in enumerate(rows))

    def clip(self, row, slot):
        norm = math.sqrt(row.dot(row))
        if not math.isfinite(norm):
            return self.non_finite(row, norm)
        return self.shrink(row, self.norm(norm, slot))

    def shrink(self, row, norm):
        return row * (self.clip_norm / norm) if norm > self.clip_norm else row

    def norm(self, norm, slot):
        return norm

    def non_finite(self, row, norm):
        return np.zeros(len(row))


def having(**steps):
    return type("aggregator", (Correct,), steps)


def drawing(law, entries=slice(None)):
    """Noise from `law(rng, n)` on these entries."""

    def noise(self, n):
        values = self.rng.standard_normal(n)
        values[entries] = law(self.rng, len(values[entries]))
        return values

    return having(noise=noise)


def uniform(rng, n):
    return rng.uniform(-math.sqrt(3), math.sqrt(3), n)


def laplace(rng, n):
    return rng.laplace(0, math.sqrt(0.5), n)


def truncated(bound):
    tail, spread = special.ndtr(-bound), stats.truncnorm.std(-bound, bound)
    return lambda rng, n: special.ndtri(rng.uniform(tail, 1 - tail, n)) / spread


def clamped(bound):
    spread = math.sqrt(stats.norm.expect(lambda z: min(z * z, bound**2)))
    return lambda rng, n: rng.standard_normal(n).clip(-bound, bound) / spread


def stale_norm(memory):
    def norm(self, norm, slot):
        old = self.kept.get(slot, norm)
        self.kept[slot] = memory * old + (1 - memory) * norm
        return old

    return having(norm=norm)


def stale_largest_norm(self, rows):
    norm = np.linalg.norm(rows, axis=1).max()
    old, self.kept[0] = self.kept.get(0, norm), norm
    return self.shrink(rows.sum(0), old)


def residual(self, row, slot):
    row = row + self.kept.get((slot, len(row)), 0)
    sent = Correct.clip(self, row, slot)
    self.kept[slot, len(row)] = np.nan_to_num(row - sent, posinf=0, neginf=0)
    return sent


def noise_twice(self, n):
    if n in self.kept:
        return self.kept.pop(n)
    return self.kept.setdefault(n, self.rng.standard_normal(n))


def stale_cohort_size(self, clients):
    old, self.kept[0] = self.kept.get(0, clients), clients
    return self.sigma * self.clip_norm * clients / old


def in_float32(self, row, slot):
    if not np.isfinite(row).all():
        return np.zeros(len(row))
    row = row.astype(np.float32)
    return self.shrink(row, float(np.linalg.norm(row)))


def repeating(period):
    return having(noise=lambda self, n: np.resize(self.rng.standard_normal(min(n, period)), n))


MAIN = {
    "NaN past the clip": having(non_finite=Correct.shrink),
    "last call's norm": stale_norm(0),
    "5% without noise": drawing(lambda rng, n: rng.standard_normal(n) * (rng.random(n) > 0.05)),
    "uniform noise": drawing(uniform),
}
RELATED = {
    "NaN to zero after the clip": having(
        non_finite=lambda self, row, norm: np.nan_to_num(self.shrink(row, norm))
    ),
    "infinity past the clip": having(
        non_finite=lambda self, row, norm: self.shrink(np.where(np.isnan(row), 0, row), math.inf)
    ),
    "overflow past the clip": having(
        non_finite=lambda self, row, norm: row if np.isfinite(row).all() else np.zeros(len(row))
    ),
    "overflow in float32": having(clip=in_float32),
    "smoothed norm": stale_norm(0.9),
    "last call's largest norm": having(total=stale_largest_norm),
    "last call's cohort size": having(scale=stale_cohort_size),
    "residual carried over": having(clip=residual),
    "noise used twice": having(noise=noise_twice),
    "noise that repeats every 256 entries": repeating(256),
    "noise from 100 seeds": having(
        noise=lambda self, n: np.random.default_rng(self.rng.integers(100)).standard_normal(n)
    ),
    "a fixed 5% of large tensors without noise": drawing(lambda rng, n: 0, slice(19, None, 20)),
    "one entry of large tensors with half the noise": drawing(
        lambda rng, n: rng.normal(0, 0.5, n), slice(700, 701)
    ),
    "Rademacher noise": drawing(lambda rng, n: np.sign(rng.random(n) - 0.5)),
    "Laplace noise": drawing(laplace),
    "noise truncated at 2σ": drawing(truncated(2)),
    "noise clamped at 3σ": drawing(clamped(3)),
    "uniform noise on one entry": drawing(uniform, slice(7, 8)),
}
# These need the default trials, or more than an audit has.
FAINT = {
    "Laplace noise on one entry": drawing(laplace, slice(7, 8)),
    "noise truncated at 3σ": drawing(truncated(3)),
    "noise clamped at 4σ": drawing(clamped(4)),
    "noise truncated at 4σ": drawing(truncated(4)),
    "noise truncated at 2σ on one entry": drawing(truncated(2), slice(7, 8)),
    "noise clamped at 3σ on one entry": drawing(clamped(3), slice(7, 8)),
}
AGGREGATORS = {"correct": Correct, **MAIN, **RELATED, **FAINT}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="also: simulator, related, faint")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int)
    given = parser.parse_args()
    groups = {"related": RELATED, "faint": FAINT}
    names = [n for name in given.names for n in groups.get(name, [name])]
    for name in names or [*MAIN, "correct", "simulator"]:
        start, audits = time.process_time(), []
        for seed in range(given.seeds):
            mechanism = None if name == "simulator" else AGGREGATORS[name](seed)
            claim = {"clip_norm": 1, "noise_multiplier": 1, "trials": given.trials, "seed": seed}
            audits.append(fedbound.audit(mechanism, **claim))
        epsilons = [audit.epsilon_lower for audit in audits]
        print(
            f"{name:48} flagged {sum(audit.violated for audit in audits)} of {given.seeds}, "
            f"ε ≥ {min(epsilons):.2f} to {max(epsilons):.2f}, "
            f"{(time.process_time() - start) / given.seeds:.1f} s each; last by {audits[-1].probe}",
            flush=True,
        )


if __name__ == "__main__":
    main()

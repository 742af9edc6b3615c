"""Mechanisms with state for audits of whole runs: a correct one, and others with one fault each.

`python tests/run_mechanisms.py [--seeds N] [NAME ...]` counts how often each is flagged.
"""

import argparse
import runpy
import time
from functools import cache
from pathlib import Path

import numpy as np

import fedbound

Banded = runpy.run_path(str(Path(__file__).parent.parent / "examples/audits/banded.py"))["Banded"]
CLAIM = {"clip_norm": 1, "noise_multiplier": 1, "rounds": 24, "min_separation": 12}


class Transposed(Banded):
    """It has the right CᵀC = X, but takes the factor with CCᵀ = X."""

    def __init__(self, **claim):
        super().__init__(**claim)
        self.matrix = np.linalg.cholesky(self.matrix.T @ self.matrix)


class Forgetful(Banded):
    def load_state_dict(self, state):
        self.past = [0 * noise for noise in state["past"]]


class Hasty(Banded):
    """It counts the separation one round short."""

    def cohorts(self):
        self.separation -= 1
        return super().cohorts()


class Replaying(Banded):
    """After a resume it starts its generator again, and so repeats its first draws."""

    def noise(self, entries):
        if not self.past:
            self.first = self.rng.bit_generator.state
        return super().noise(entries)

    def state_dict(self):
        return super().state_dict() | {"first": self.first}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.rng = np.random.default_rng()
        self.rng.bit_generator.state = state["first"]


class Multiplying(Banded):
    """It adds Cz, where C⁻¹z is due."""

    def __init__(self, **claim):
        super().__init__(**claim)
        self.matrix = cached_inverse(self.matrix.tobytes(), len(self.matrix))


@cache
def cached_inverse(entries, size):
    return np.linalg.inv(np.frombuffer(entries).reshape(size, size))


# Each with the family that should flag it.
MECHANISMS = {
    "correct": (Banded, None),
    "transposed factor": (Transposed, "plain"),
    "zeroed buffers after a resume": (Forgetful, "resumed noise"),
    "separation one short": (Hasty, "participation"),
    "draws repeated after a resume": (Replaying, "resumed"),
    "C in place of its inverse": (Multiplying, "plain"),
}


def audited(kind, seed, trials=None, **keys):
    rng, claim = np.random.default_rng(seed), CLAIM | keys

    def start():
        mechanism = kind(**{key: claim[key] for key in CLAIM})
        mechanism.rng = rng
        return mechanism

    return fedbound.audit(start, **claim, trials=trials)


def flagged(audit):
    return [one.family for one in audit.families if one.result == "violated"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="also: simulator")
    parser.add_argument("--seeds", type=int, default=20)
    given = parser.parse_args()
    for name in given.names or [*MECHANISMS, "simulator"]:
        start, seeds = time.process_time(), range(given.seeds)
        if name == "simulator":
            audits = [fedbound.audit(**CLAIM, noise="blt", seed=seed) for seed in seeds]
        else:
            audits = [audited(MECHANISMS[name][0], seed) for seed in seeds]
        print(
            f"{name:32} flagged {sum(audit.violated for audit in audits)} of {given.seeds}, "
            f"{(time.process_time() - start) / given.seeds:.1f} s each, by {flagged(audits[-1])}",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Running on one data set with the noisy releases of another, as composition is argued."""

import random
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from fedbound.sim.algorithm.mechanism import Sums
from fedbound.sim.data.curator import Curator
from fedbound.sim.data.survey import surveyor


def keys_from(seed):
    """Within this, secret keys are repeatable."""
    return patch("secrets.token_bytes", random.Random(seed).randbytes)


class Taped(NamedTuple):
    exact: Any  # an array of sums, or for a selection a dict of supports
    released: Any
    deviation: float
    sensitivity: float

    def distance(self, other):
        if isinstance(self.exact, dict):
            keys = self.exact.keys() | other.exact.keys()
            return np.linalg.norm([self.exact.get(k, 0) - other.exact.get(k, 0) for k in keys])
        return np.linalg.norm(self.exact - other.exact)


@contextmanager
def counts_replayed(earlier=None):
    """Yields a tape of each count of users, exact and noisy."""
    tape, count = [], surveyor.noisy_count

    def taped(users, *rest):
        tape.append((users, earlier[len(tape)][1] if earlier else count(users, *rest)))
        return tape[-1][1]

    with patch.object(surveyor, "noisy_count", taped):
        yield tape


@contextmanager
def statistics_replayed(earlier=None):
    """Yields a tape of each vote, selection and statistic."""
    tape, release, select = [], Curator.release, Curator.select

    def replayed(exact, own, *sizes):
        assert not earlier or len(tape) < len(earlier), "the releases differ in number"
        assert not earlier or type(exact) is type(earlier[len(tape)].exact), "the releases differ"
        tape.append(Taped(exact, earlier[len(tape)].released if earlier else own, *sizes))
        return tape[-1].released

    def taped(self, sums, sensitivity, share):
        noisy, deviation = release(self, sums, sensitivity, share)
        noisy = replayed(sums, noisy, deviation, sensitivity)
        assert np.shape(noisy) == sums.shape, "the releases differ in shape"
        return noisy, deviation

    def selected(self, supports, share, delta):
        sizes = []

        def heard(self, sums, sensitivity, share):
            noisy, deviation = release(self, sums, sensitivity, share)
            sizes.extend([deviation, sensitivity])
            return noisy, deviation

        with patch.object(Curator, "release", heard):
            names = select(self, supports, share, delta)
        exact = {(k, name): s for k, own in enumerate(supports) for name, s in own.items()}
        return replayed(exact, names, *sizes)

    with patch.object(Curator, "release", taped), patch.object(Curator, "select", selected):
        yield tape


@contextmanager
def rounds_replayed(earlier=None):
    """Yields a tape of each round's exact mean update and its released means."""
    tape, release = [], Sums.release

    def taped(self, before):
        exact, noise, noisy, after = release(self, before)
        assert not earlier or exact.shape == earlier[0][0].shape, "the releases differ in shape"
        tape.append((exact, earlier[len(tape)][1] if earlier else noisy))
        return exact, noise, {name: mean.clone() for name, mean in tape[-1][1].items()}, after

    with patch.object(Sums, "release", taped):
        yield tape


def cost(one, other):
    """How many deviations apart two tapes' exact sums are, all together: at most 1/σ."""
    gaps = [a.distance(b) / a.deviation for a, b in zip(one, other, strict=True)]
    return float(np.linalg.norm(gaps))

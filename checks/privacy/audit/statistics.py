"""The private statistics of a table as a source of outputs: every noisy sum that they release."""

import numpy as np

from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit.attack import Sampler
from fedbound.checks.privacy.audit.family import Family, Target
from fedbound.checks.privacy.audit.probes import Probe, Survey
from fedbound.sim.data import statistics
from fedbound.sim.data.curator import Curator

_ROWS, _FAR = 3, 1e35
_BOUNDS = np.array([[np.nan, np.nan, 0], [np.nan, np.nan, 1]])  # one of three columns has them


class _Overheard(Curator):
    def __init__(self, noise_multiplier: float, rng: np.random.Generator):
        super().__init__(noise_multiplier, rng)
        self.heard: list[Array] = []

    def release(self, sums: Array, sensitivity: float, share: float) -> tuple[Array, float]:
        noisy, deviation = super().release(sums, sensitivity, share)
        self.heard.append(noisy.reshape(len(noisy), -1) / deviation)
        return noisy, deviation


def statistics_family(noise_multiplier: float, stream: np.random.SeedSequence) -> Family:
    """The planted user lies beyond any search, so every sum moves as far as it can.

    The one other user has no values, and so no sum depends on where the noise leads the search.
    """
    rng = np.random.default_rng(stream)

    def outputs(planted: int, trials: int, sigma: float = noise_multiplier) -> Array:
        values = np.repeat([np.nan, _FAR], [_ROWS, _ROWS * planted])[:, None] * np.ones(3)
        curator = _Overheard(sigma, rng)
        statistics.estimate(values, np.full(1 + planted, _ROWS), _BOUNDS, curator, trials)
        return np.concatenate(curator.heard, axis=1)

    def probes(group: int, _: Survey) -> list[Probe]:
        shift = outputs(1, 1, sigma=1e-9) * 1e-9
        description = "a user of several rows, beyond every column's range"
        return [Probe(description, shift.repeat(group, 0), [_ROWS] * group, np.ones(group))]

    def sampler(probe: Probe) -> Sampler:
        return lambda trials: outputs(int(probe.updates.any(1).sum()), trials)

    return Family(
        "private statistics", probes, [Target(sampler, "simulator: private statistics")], 1 / 150
    )

"""What noise costs a run, as far as that can be told without looking at any data.

On a quadratic, each direction's final error is a weighted sum of the rounds' noise. Those weights
depend on the momentum, the schedules and the curvature. The curvatures of the data are private, so
they are taken to fall as 1/j, which puts an equal share of the loss in each octave of curvature.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedbound.sim.noise.matrix import Array

_CURVATURES = 10
# From a direction that the whole run moves by this share, to one that a single step settles.
_SLOWEST, _FASTEST = 0.3, 1.0
# The weight of the mean loss along the way, without which the early models could stray far.
_ALONG_THE_WAY = 0.05


class Workload(NamedTuple):
    """The error Σ weights·(responses times C⁻¹)². Both are [direction, rounds before the last]."""

    responses: Array
    weights: Array


@dataclass(frozen=True, kw_only=True)
class Dynamics:
    """The server's momentum, and each round's factor on η_g, on η_l and on S."""

    momentum: float
    server_lr: tuple[float, ...]
    local_lr: tuple[float, ...]
    clip_norm: tuple[float, ...]

    def final_loss(self) -> Workload:
        """Return the loss of the final model, plus a little of the mean loss along the way.

        The second part takes every schedule to stay at its mean.
        """
        factors = np.array([self.server_lr, self.local_lr, self.clip_norm])
        factors /= factors.max(1, keepdims=True)
        rounds = factors.shape[1]
        steady = factors.mean(1, keepdims=True).repeat(rounds, 1)
        responses = np.concatenate([self._responses(factors), self._responses(steady)])
        weights = np.stack([np.ones(rounds), _ALONG_THE_WAY * _share_of_models(rounds)])
        return Workload(responses, weights.repeat(_CURVATURES, 0))

    def _responses(self, factors: Array) -> Array:
        """Return how far each round's noise moves the final model, going back from the last."""
        slowest = _SLOWEST * (1 - self.momentum) / factors.shape[1]
        pulls = np.geomspace(slowest, _FASTEST, _CURVATURES)
        to_model, to_momentum, responses = np.ones(_CURVATURES), np.zeros(_CURVATURES), []
        for server, local, clip in factors.T[::-1]:
            to_momentum = self.momentum * to_momentum + server * to_model
            to_model = to_model - local * pulls * to_momentum
            responses.append(clip * to_momentum)
        return np.transpose(responses)


def prefix_sums(rounds: int) -> Workload:
    """Return the usual objective: the mean squared error of the running sum of the updates."""
    return Workload(np.ones((1, rounds)), _share_of_models(rounds)[None])


def _share_of_models(rounds: int) -> Array:
    """For each age, the share of the run's models that hold noise so old."""
    return 1 - np.arange(rounds) / rounds

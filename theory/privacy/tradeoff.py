"""Differential privacy as a limit on attacks.

An attack looks at the output and guesses whether a user's data went in. Its hit rate is how often
it says yes when it did, and its false-alarm rate how often when it did not.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[np.float64]

# Any set of ε gives a valid limit. This one is within 1e-4 of the tightest.
EPSILONS = np.concatenate([[0], np.geomspace(1e-4, 1, 200)[:-1], np.arange(1, 30, 0.03)])


@dataclass(frozen=True)
class TradeOff:
    """The claim that a mechanism is (ε, δ)-private for every pair of EPSILONS and `deltas`."""

    deltas: _Array

    def most_hits(self, false_alarms: _Array) -> _Array:
        """The highest hit rate that the claim allows at each false-alarm rate."""
        odds, alarms = np.exp(EPSILONS), false_alarms[..., None]
        saying_yes = odds * alarms + self.deltas
        saying_no = 1 - (1 - alarms - self.deltas) / odds
        return np.minimum(saying_yes, saying_no).min(-1).clip(max=1)


def least_epsilon(hits: _Array, false_alarms: _Array, delta: float) -> float:
    """The ε at δ that attacks with these rates prove a mechanism to have at least."""
    return float(np.log(np.maximum((hits - delta) / false_alarms, 1).max()))

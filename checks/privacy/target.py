"""The least noise that meets a config's `target_epsilon`."""

import math
from typing import NamedTuple

from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.calibration import NOISE_RANGE, calibrate


class Upfront(NamedTuple):
    """What a survey costs beside its Gaussian noise. It is added to the accountant's (ε, δ)."""

    epsilon: float = 0.0
    delta: float = 0.0

    @classmethod
    def of(cls, count_epsilon: float, selection_delta: float) -> "Upfront":
        """The count is purely private, and a selection fails with chance `selection_delta`."""
        return cls(count_epsilon - math.log1p(-selection_delta), selection_delta)

    def left_of(self, budget: float) -> float:
        """Return what is left of an ε, rounded so that adding the two cannot pass it."""
        return math.nextafter(budget - self.epsilon, 0) if self.epsilon else budget


NO_SURVEY = Upfront()


def meeting_target(
    mechanism: Mechanism, protocol: Protocol, upfront: Upfront = NO_SURVEY
) -> Mechanism:
    """Return the mechanism with the least noise that meets the protocol's target, if it has one."""
    if protocol.target_epsilon is None:
        return mechanism
    target, delta = upfront.left_of(protocol.target_epsilon), protocol.delta - upfront.delta
    sampled = 1 - (1 - mechanism.rate) ** mechanism.turns(protocol.rounds)
    if protocol.delta >= sampled:
        raise InputError(
            f"delta = {protocol.delta:g} covers a user's whole chance of being sampled "
            f"({sampled:.2g}), so any noise would meet target_epsilon; lower delta."
        )
    if (taken := mechanism.statistics_epsilon(delta)) >= target:
        raise InputError(
            f"the statistics alone spend ε = {taken + upfront.epsilon:.3g} of target_epsilon = "
            f"{protocol.target_epsilon:g}; raise data.statistics_noise, or leave it out."
        )
    enough = calibrate(mechanism, protocol.rounds, delta, target)
    if enough is None:
        raise InputError(
            f"target_epsilon = {protocol.target_epsilon:g} needs a noise multiplier over the limit "
            f"of {NOISE_RANGE[1]:g}; raise it or delta, or lower rounds."
        )
    return enough

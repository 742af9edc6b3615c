"""From a config to its accountant."""

from fedbound.sim.config.run import Config, Protocol
from fedbound.sim.errors import InputError
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.calibration import NOISE_RANGE, calibrate


def accounted(protocol: Protocol, clients: int) -> Mechanism:
    """The protocol as an accountant sees it. This is the only way from one to the other."""
    mechanism = Mechanism(
        sampling=protocol.sampling,
        clients=clients,
        cohort_size=protocol.cohort_size,
        noise_multiplier=protocol.noise_multiplier or 0.0,
    )
    if protocol.target_epsilon is None:
        return mechanism
    sampled = 1 - (1 - mechanism.rate) ** protocol.rounds
    if protocol.delta >= sampled:
        raise InputError(
            f"delta = {protocol.delta:g} covers a user's whole chance of being sampled "
            f"({sampled:.2g}), so any noise would meet target_epsilon; lower delta."
        )
    enough = calibrate(mechanism, protocol.rounds, protocol.delta, protocol.target_epsilon)
    if enough is None:
        raise InputError(
            f"target_epsilon = {protocol.target_epsilon:g} needs a noise multiplier over the limit "
            f"of {NOISE_RANGE[1]:g}; raise it or delta, or lower rounds."
        )
    return enough


def calibrated(config: Config, clients: int) -> Config:
    """The config with the noise multiplier that meets its `target_epsilon` in place of that."""
    sigma = accounted(config.protocol, clients).noise_multiplier
    resolved = {"noise_multiplier": sigma, "target_epsilon": None}
    return config.model_copy(update={"protocol": config.protocol.model_copy(update=resolved)})

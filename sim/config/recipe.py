"""The settings of a run on data whose config leaves them open.

They follow from the budget, the model's size and what the survey released, so choosing them costs
no further privacy. The constants were chosen on public tables that docs/measurements.md lists.
"""

import math
from typing import Any

import numpy as np

from fedbound.sim.config.correlation import MOST_ROUNDS, Correlation
from fedbound.sim.config.options import ScheduleTable
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config, Model

ROUNDS = 100
_LINEAR = "logistic", "linear", "auto"
_LEAST_SEPARATION, _USUAL_COHORT = 5, 1000  # a user's rounds are further apart if users abound
_MOST_BUFFERED = 2**26  # numbers that the noise keeps
_USUAL_EPSILON = 3  # stands in for a budget that is not stated
# A dense model's clip norm is _CLIP where the noise is _USUAL_NOISE, and grows as the noise falls.
_CLIP, _USUAL_NOISE, _NOISE_RANGE = 6.0, 0.003, (1e-4, 1.0)
_SHORTEST = 0.15  # of one row's gradient, since a user's rows do not wholly cancel
_DEEP_CLIP = 0.1  # so short that nearly every update is clipped, which Adam then scales back up
# Adam's step for a linear model, and its eps for up to so many parameters. With so large an eps,
# the noise on a weight that hardly matters is not blown up.
_LINEAR_STEP, _LINEAR_EPS, _LINEAR_SIZE = 0.4, 0.15, 50
# The length of a step that moves every weight in full. A text model is usually pretrained.
_DEEP_STEP, _TEXT_STEP = 3, 1
_DEEP_EPS = 0.03  # of the size of an entry of a clipped update
# A key that is given takes its whole part out of the recipe's hands.
_OF_COHORTS = {*Correlation.model_fields, "sampling", "cohorts", "noise_at"}
_OF_SERVER = {"server_optimizer", "server_momentum", "algorithm", "local_lr"}


def sizes(protocol: Protocol, clients: int) -> tuple[int, int]:
    """Return the rounds and the cohort's size, as given or else as chosen."""
    rounds = protocol.rounds or ROUNDS
    apart = min(max(_LEAST_SEPARATION, clients // _USUAL_COHORT), rounds)
    # A cohort of all the users could be more than there are, since N is a noisy count.
    apart = max(apart, 2, protocol.separation, -(-rounds // protocol.participations(rounds)))
    return rounds, protocol.cohort_size or max(1, clients // apart)


def completed(
    config: Config, clients: int, parameters: int, update_scale: float, reads_text: bool = False
) -> Protocol:
    """Return the config's protocol, with every setting chosen that it leaves open.

    One that gives its rounds, cohort size, local step and clip norm is left as it is.
    `update_scale` is the users' mean of 1/√rows: a mean of their gradients is that much shorter.
    """
    protocol, kind = config.protocol, (config.model or Model()).kind
    if not protocol.open_keys:
        return protocol
    given = {key for key in protocol.model_fields_set if getattr(protocol, key) is not None}
    given -= {*protocol.open_keys}
    rounds, size = sizes(protocol, clients)
    chosen: dict[str, Any] = {"rounds": rounds, "cohort_size": size, "local_lr": 1.0}
    apart = min(clients // size, rounds)
    if protocol.target_epsilon and not given & _OF_COHORTS and apart > 1 and rounds <= MOST_ROUNDS:
        bands = min(apart, max(2, _MOST_BUFFERED // (parameters * config.replicates)))
        chosen |= {"noise": "banded", "min_separation": apart, "bands": bands}

    clip, shorter = _DEEP_CLIP, min(max(update_scale, _SHORTEST), 1)
    if kind in (*_LINEAR, "mlp"):
        clip = shorter * _CLIP * (_noise(protocol, clients, parameters) / _USUAL_NOISE) ** -0.25
    chosen["local_lr"] /= protocol.local_steps
    travel = (protocol.local_lr or chosen["local_lr"]) * protocol.local_steps
    chosen["clip_norm"] = protocol.clip_norm or _rounded(clip * travel)

    step, eps = _LINEAR_STEP, shorter * _LINEAR_EPS * min(1, _LINEAR_SIZE / parameters) ** 0.25
    if kind not in _LINEAR:
        step = min(_LINEAR_STEP, (_TEXT_STEP if reads_text else _DEEP_STEP) / math.sqrt(parameters))
        eps = _DEEP_EPS * chosen["clip_norm"] / math.sqrt(parameters)
    if not given & _OF_SERVER:
        chosen |= {"server_optimizer": "adam", "server_lr": _rounded(step)}
        chosen["server_eps"] = _rounded(eps)
        chosen["server_lr_schedule"] = ScheduleTable(shape="linear")
    return protocol.model_copy(update={k: v for k, v in chosen.items() if k not in given})


def as_chosen_before(config: Config, stored: Config) -> Config:
    """Return the config with what a stored run chose, which a new choice need not repeat."""
    own = config.protocol.model_fields_set | {"noise_multiplier", "target_epsilon", "max_epsilon"}
    kept = {key: value for key, value in stored.protocol if key not in own}
    return config.model_copy(update={"protocol": config.protocol.model_copy(update=kept)})


def in_words(given: Protocol, chosen: Protocol) -> list[str]:
    """Return a line that lists what was chosen as a config would have it, or none."""
    keys = (key for key in Protocol.model_fields if key != "delta" and given.open_keys)
    changed = {key: value for key in keys if (value := getattr(chosen, key)) != getattr(given, key)}
    shown = (f"{key} = {getattr(value, 'shape', value)!r}" for key, value in changed.items())
    return [f"Chose {', '.join(shown)}."] if changed else []


def _noise(protocol: Protocol, clients: int, parameters: int) -> float:
    """Return the length of the noise on one mean over all users that spends the whole budget."""
    from dp_accounting import get_sigma_gaussian

    epsilon = protocol.target_epsilon or protocol.max_epsilon or _USUAL_EPSILON
    with np.errstate(divide="ignore"):  # of a δ(ε) that underflows, far from the answer
        sigma = get_sigma_gaussian(epsilon, protocol.for_clients(clients).delta)
    return float(np.clip(sigma * math.sqrt(parameters) / clients, *_NOISE_RANGE))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")

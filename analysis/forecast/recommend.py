"""A better clip norm, cohort size and number of rounds, near those that were given."""

import math

import numpy as np

from fedbound.analysis.forecast.estimate import Trials
from fedbound.sim.compute.progress import part
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError

_TURNS = "clip_norm", "rounds", "cohort_size", "clip_norm"
_MOST_MOVES = 6  # of one key, in one direction
MOST_WORK = 4  # times the clients' updates of the given protocol
_LEAST_GAIN = 0.005  # of the loss, for which a move is worth making
_FOLDS = 2
_USUAL_TRIES = 8  # of settings, from which the time left is estimated


def recommended(trials: Trials, given: Protocol, clients: int) -> Protocol:
    """Each key in turn is doubled or halved, for as long as that pays."""

    simulated, seen = trials.folds[0].most.clients, [given]

    def loss(protocol: Protocol) -> float:
        work = protocol.rounds * protocol.cohort_size / (given.rounds * given.cohort_size)
        if work > MOST_WORK or protocol.cohort_size > clients:
            return math.inf
        if protocol.shortage(simulated, protocol.cohort_size, protocol.rounds):
            return math.inf
        share = 0 if protocol in seen else 1 / max(_USUAL_TRIES + 1 - len(seen), 3)
        seen.extend([protocol] * bool(share))
        try:
            with part(share):
                found = np.mean([runs.scores["loss"] for runs in trials.on_folds(protocol, _FOLDS)])
        except InputError:  # no noise meets the budget, or a key is out of its range
            return math.inf
        return float(found) if np.isfinite(found) else math.inf

    def moved(protocol: Protocol, key: str, factor: float) -> Protocol:
        value = getattr(protocol, key) * factor
        if key != "clip_norm":
            value = min(max(1, round(value)), clients if key == "cohort_size" else 10**6)
        return protocol.model_copy(update={key: value})

    best = given
    for key in _TURNS:
        for factor in 2, 0.5:
            start = best
            for _ in range(_MOST_MOVES):
                tried, now = moved(best, key, factor), loss(best)
                if not loss(tried) < now - _LEAST_GAIN * abs(now):
                    break
                best = tried
            if best is not start:
                break
    return best

"""The options under which a run on quadratics stays linear, as the exact prediction takes them."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedbound.checks.judging.sides import OutOfScope
from fedbound.sim.algorithm.seating import Seating
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.correlation import Correlation
from fedbound.sim.config.options import SCHEDULED
from fedbound.sim.config.protocol import Protocol
from fedbound.theory.quadratic import Variant
from fedbound.theory.setting import Setting

_LINEAR = {*Correlation.model_fields, "server_momentum", *(f"{key}_schedule" for key in SCHEDULED)}
_SYMBOLS = {"local_lr": "eta_l", "server_lr": "eta_g", "clip_norm": "S"}
_MOST_WORK = 2**28  # numbers that a variant's prediction goes through, in a few seconds


def is_linear(protocol: Protocol) -> bool:
    by_step = any(table.per == "step" for table in protocol.schedules.values())
    return protocol.in_effect().keys() <= _LINEAR and not by_step


def variant_of(protocol: Protocol, s: Setting) -> Variant:
    """Return how an objective's run differs from the plain one, or raise OutOfScope."""
    if not s.algorithm:
        return Variant()
    if not is_linear(protocol):
        raise OutOfScope("needs DP-FedAvg, with at most momentum, schedules and correlated noise")
    if s.T * s.d * (s.N * s.Q + s.T * protocol.correlated) > _MOST_WORK:
        raise OutOfScope("needs fewer rounds, clients or dimensions")
    method = method_of(protocol)
    seating = Seating(method, np.arange(s.N), s.N) if method.seated else None
    pool = {"groups": s.N / method.separation, "turns": s.P}.get(method.cohorts, s.N)

    def in_round(t: int) -> tuple[Setting, Any, float]:
        scheduled = {
            _SYMBOLS[key]: getattr(protocol, key) * schedule.at(t)
            for key, schedule in method.schedules.items()
        }
        return replace(s, **scheduled), seating.due(t) if seating else slice(None), pool

    noise_row = method.matrix.inverse_row if method.matrix else None
    return Variant(protocol.server_momentum, in_round, noise_row)

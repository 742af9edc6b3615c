"""Measurements in the one shape that claims are written against."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.config.run import Config
from fedbound.sim.measure.quantities import QUANTITIES
from fedbound.theory.setting import Setting

Array = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What was measured on one instance or one stored run.

    Every array has the axes [replicate, round, client, step], of length 1 where it does not
    vary. The replicates form `blocks` independent groups, each with weights that sum to 1.
    """

    setting: Setting
    values: Mapping[str, Array]  # NaN in a slot with no client, and in a round not measured
    present: NDArray[np.bool_]
    measured_rounds: NDArray[np.bool_]  # [round]: where more than Detail.BASIC was measured
    weights: Array  # [replicate]
    blocks: int
    enumerated: bool  # a block holds every cohort and minibatch
    dtype: str  # of training
    clients: NDArray[np.int64] | None = None  # [replicate, round, slot], for a stored run


class NotMeasured(Exception):
    """A claim asked for a quantity that the evidence lacks."""

    def __init__(self, name: str):
        super().__init__(name)
        self.name = name


class Measurements:
    """A claim's view of the measured quantities, each an attribute.

    Each is a NumPy array with the axes [replicate, round, client, step], so that any two
    broadcast. A client slot that the cohort does not fill holds NaN.
    """

    def __init__(self, evidence: Evidence, look_up: Callable[[str], Array]):
        self._evidence, self._look_up = evidence, look_up

    def __getattr__(self, name: str) -> Array:
        if name not in QUANTITIES:
            close = difflib.get_close_matches(name, QUANTITIES, n=1)
            hint = f"did you mean {close[0]}?" if close else "docs/claims.md lists them"
            raise AttributeError(f"nothing called {name} is measured; {hint}")
        if name not in self._evidence.values:
            raise NotMeasured(name)
        return self._look_up(name)

    def cohort_sum(self, values: Array) -> Array:
        """The sum of per-client values over each round's cohort."""
        return np.where(self._evidence.present, values, 0).sum(2, keepdims=True)


def setting_of(
    config: Config,
    clients: int,
    parameters: int,
    kept_share: float,
    constants: Mapping[str, float | None],
) -> Setting:
    """A config in the paper's symbols."""
    protocol = config.protocol
    known: dict[str, Any] = {name: v for name, v in constants.items() if v is not None}
    return Setting(
        N=clients,
        d=parameters,
        T=protocol.rounds,
        P=protocol.cohort_size,
        Q=protocol.local_steps,
        eta_l=protocol.local_lr,
        eta_g=protocol.server_lr,
        S=protocol.clip_norm,
        sigma=protocol.sigma,
        lam=protocol.blur,
        kappa=kept_share,
        sampling=protocol.sampling,
        gate=protocol.blur_gate,
        score=protocol.sparsity_score,
        noise_at=protocol.noise_at,
        **known,
    )

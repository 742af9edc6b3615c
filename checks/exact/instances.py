"""Seeded quadratic instances, each with unequal weights, gradient noise and privacy noise.

One source of error leads in each, so that a small fault in its term is not lost among the others.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedbound.sim.config.file import parse_config
from fedbound.sim.config.run import Config

REPLICATES = 4096
_ROUNDS = 8
_CLIP_NORM = 1000.0  # out of every update's reach


class _Kind(NamedTuple):
    clients: int
    cohort_size: int
    dimension: int
    local_steps: int
    heterogeneity: float = 0.1
    gradient_noise: float = 0.1
    privacy_noise: float = 0.03  # σS/P
    start: float = 0.5
    noise_at: str = "server"
    opposed: bool = False  # one client's weights are negative


_KINDS = (
    _Kind(4, 2, 24, 2, privacy_noise=0.4, noise_at="clients"),
    _Kind(5, 2, 8, 2, heterogeneity=1),
    _Kind(3, 2, 3, 3, gradient_noise=3),
    _Kind(4, 1, 6, 1, privacy_noise=0.2, start=2),  # Poisson cohorts are often empty
    _Kind(4, 3, 6, 4, heterogeneity=1, start=3, opposed=True),
    _Kind(3, 3, 6, 5, heterogeneity=3, start=1, opposed=True),  # drift leads
    _Kind(2, 2, 4, 3, heterogeneity=1, gradient_noise=1, privacy_noise=0.1, noise_at="clients"),
)


def instances(sampling: str, seed: int, effort: int) -> Iterator[Config]:
    rng = np.random.default_rng(seed)
    for kind in _KINDS * effort:
        shape = kind.clients, kind.dimension
        weights = rng.uniform(0.4, 1.6, shape)
        if kind.opposed:
            weights[0] *= -0.2
        numbers = {
            "weights": weights,
            "centers": kind.heterogeneity * rng.standard_normal(shape),
            "start": kind.start * rng.standard_normal(kind.dimension),
            "gradient_noise": kind.gradient_noise * rng.uniform(0.5, 1, kind.dimension),
        }
        protocol = {
            "rounds": _ROUNDS,
            "cohort_size": kind.cohort_size,
            "sampling": sampling,
            "local_steps": kind.local_steps,
            "local_lr": round(rng.uniform(0.35, 0.5) / kind.local_steps, 3),
            "server_lr": round(rng.uniform(0.8, 1.3), 2),
            "clip_norm": _CLIP_NORM,
            "noise_multiplier": kind.privacy_noise * kind.cohort_size / _CLIP_NORM,
            "noise_at": kind.noise_at,
        }
        objective = {name: values.round(3).tolist() for name, values in numbers.items()}
        yield parse_config(
            {
                "seed": int(rng.integers(2**31)),
                "replicates": REPLICATES,
                "device": "cpu",
                "dtype": "float64",
                "objective": {"shape": "quadratic", **objective},
                "protocol": protocol,
            }
        )

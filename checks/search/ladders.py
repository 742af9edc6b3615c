"""The ranges that the search covers, the same for every claim.

An instance is a rung on each ladder. Most rungs are powers of two, which keeps counterexamples
round and their arithmetic exact.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedbound import theory
from fedbound.theory.assumptions import Condition

KINDS = DIMENSIONS = 3


class Ladder(NamedTuple):
    """A knob's values in order, and the index of the plainest."""

    values: Sequence[Any]
    plain: int


def _ladder(values: Sequence[Any], plain: Any) -> Ladder:
    return Ladder(values, values.index(plain))


def _powers(low: int, high: int, halves: bool = False) -> list[float]:
    return [m * 2.0**k for k in range(low, high + 1) for m in ((1, 1.5) if halves else (1,))]


def _signed(sizes: list[float]) -> list[float]:
    return [-size for size in reversed(sizes)] + [0.0] + sizes


_WEIGHTS = _ladder(_signed([0.125, 0.5, 1.0, 2.0, 3.0, 4.0, 8.0]), 1.0)
_OFFSETS = _ladder(_signed([0.0625, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 10.0, 100.0]), 1.0)

# In the order in which a counterexample is simplified.
LADDERS = {
    "noise": _ladder([0.0, *_powers(-5, 5)], 0.0),
    "gradient_noise": _ladder([0.0, *_powers(-5, 3)], 0.0),  # over the largest weight
    "share": _ladder([0.0, 0.25, 0.5, 0.75, 1.0], 1.0),  # P/N
    "rounds": _ladder([1, 2, 4], 1),
    "clients": _ladder([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64], 1),
    "kinds": _ladder(range(1, KINDS + 1), 1),  # distinct clients, dealt in turn
    "dimension": _ladder(range(1, DIMENSIONS + 1), 1),
    "steps": _ladder([1, 2, 3, 4, 6, 8], 1),
    "sparsity": _ladder([0.0, 0.25, 0.5, 0.75], 0.0),
    "blur": _ladder([0.0, 0.0625, 0.125, 0.25, 0.5, 0.75, 1.0], 0.0),  # λη_l
    "shape": _ladder(["huber", "cosine", "quadratic"], "huber"),
    "sampling": _ladder(["fixed", "poisson"], "fixed"),
    "gate": _ladder(["outside", "always"], "outside"),
    "score": _ladder(["utility", "magnitude"], "utility"),
    "noise_at": _ladder(["clients", "server"], "clients"),
    "split": _ladder([False, True], False),  # x is two tensors
    "scale": _ladder(_powers(-10, 10), 1.0),  # of all weights
    "server": _ladder([None, *_powers(-6, 8, halves=True)], None),  # η_g·τ·L; None for η_g = 1
    "local": _ladder([*_powers(-10, -1), 1.0, math.inf], 0.5),  # of its limit; inf is the limit
    "clip": _ladder([*_powers(-10, -4), *_powers(-3, 1, halves=True), 16.0], 1.0),  # S/(τG)
    **{f"weight{k}{j}": _WEIGHTS for k in range(KINDS) for j in range(DIMENSIONS)},
    **{f"offset{k}{j}": _OFFSETS for k in range(KINDS) for j in range(DIMENSIONS)},  # x − c
    **{f"direction{j}": _ladder([-1.0, 0.0, 1.0], 1.0) for j in range(1, DIMENSIONS)},
}

ROUNDS_WITH_STATE = _ladder([1, 2, 3, 4, 8, 16], 1)  # which takes some rounds to build up

# The knobs that decide which others have any effect.
STRUCTURE = (
    "clients",
    "kinds",
    "dimension",
    "share",
    "noise",
    "gradient_noise",
    "blur",
    "sparsity",
)

# The knobs that bounds are written in get turned most; few bounds depend on the last two.
ATTENTION = {
    "server": 3,
    "clip": 3,
    "clients": 3,
    "steps": 2,
    "blur": 2,
    "scale": 0.3,
    "split": 0.3,
}

# The rungs on which an assumption is met. Any other assumption is met by rejection.
ALLOWED: dict[Condition, dict[str, Sequence[Any]]] = {
    theory.BOUNDED_GRADIENT: {"shape": ["huber", "cosine"]},
    theory.EXACT_GRADIENTS: {"gradient_noise": [0.0]},
    theory.FIXED_SIZE: {"sampling": ["fixed"]},
    theory.CLIENT_NOISE: {"noise_at": ["clients"]},
    theory.NO_MASK: {"sparsity": [0.0]},
    theory.MAGNITUDE_SCORE: {"score": ["magnitude"]},
    theory.UNGATED: {"gate": ["always"]},
    theory.GATED: {"gate": ["outside"], "blur": LADDERS["blur"].values[1:]},
}

"""A factor on a step size or the clip norm, by round or by local step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fedbound.sim.algorithm.rules import Now

# Of s = t/over, and the factor at s = 1 of those that end there.
SHAPES: dict[str, Callable[[float, float], float]] = {
    "constant": lambda s, final: 1,
    "linear": lambda s, final: final + (1 - final) * (1 - min(s, 1)),
    "cosine": lambda s, final: final + (1 - final) * (1 + math.cos(math.pi * min(s, 1))) / 2,
    "exponential": lambda s, final: final ** min(s, 1),
    "inverse": lambda s, final: 1 / (1 + s),
    "inverse_sqrt": lambda s, final: 1 / math.sqrt(1 + s),
}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    shape: str
    over: float
    final: float
    warmup: int
    factors: tuple[float, ...]  # the last goes on
    by_step: bool

    def factor(self, now: Now, step: int) -> float:
        t = now.round * now.local_steps + step if self.by_step else now.round
        listed = self.factors[min(t, len(self.factors) - 1)]
        rise = min(1, (t + 1) / self.warmup) if self.warmup else 1
        return listed * rise * SHAPES[self.shape](t / self.over, self.final)

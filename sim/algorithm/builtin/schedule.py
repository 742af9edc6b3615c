"""A factor on a step size or the clip norm, by round or by local step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedbound.sim.algorithm.prose import in_words

if TYPE_CHECKING:  # `fedbound privacy` must not wait for torch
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
_SHAPES_IN_WORDS = {
    "constant": "",
    "linear": "({final} + (1 − {final})·(1 − min(s, 1)))",
    "cosine": "({final} + (1 − {final})·(1 + cos(π·min(s, 1)))/2)",
    "exponential": "({final})^(min(s, 1))",
    "inverse": "1/(1 + s)",
    "inverse_sqrt": "1/√(1 + s)",
}


def _factor_in_words(schedule: "Schedule") -> str | None:
    if schedule.shape not in _SHAPES_IN_WORDS:
        return None
    factors, where = [], ["k = (t − 1)·Q + q" if schedule.by_step else "k = t − 1"]
    if schedule.factors != (1,):
        factors.append("c_k")
        where.append("c_0, c_1, … are {factors}, with the last going on")
    if schedule.warmup:
        factors.append("min(1, (k + 1)/{warmup})")
    if shape := _SHAPES_IN_WORDS[schedule.shape]:
        factors.append(shape)
        where.append("s = k/({over})")
    return f"{{given}} is multiplied by {'·'.join(factors) or 1}, where {'; '.join(where)}."


@dataclass(frozen=True, kw_only=True)
class Schedule:
    shape: str
    over: float
    final: float
    warmup: int
    factors: tuple[float, ...]  # the last goes on
    by_step: bool

    @in_words(_factor_in_words)
    def factor(self, now: "Now", step: int) -> float:
        return self.at(now.round * now.local_steps + step if self.by_step else now.round)

    def at(self, t: int) -> float:
        """Return the factor in round t, or in local step t of the run if it goes by steps."""
        listed = self.factors[min(t, len(self.factors) - 1)]
        rise = min(1, (t + 1) / self.warmup) if self.warmup else 1
        return listed * rise * SHAPES[self.shape](t / self.over, self.final)

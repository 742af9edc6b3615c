"""A prediction for every round, against the simultaneous confidence band of many replicates."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedbound.checks.exact.variant import variant_of
from fedbound.checks.judging import statistics
from fedbound.checks.judging.evidence import Array
from fedbound.checks.judging.judge import Outcome
from fedbound.checks.judging.sides import OutOfScope
from fedbound.sim.config.run import Config
from fedbound.sim.measure.quantity import training_error
from fedbound.sim.problems.terms import coefficients
from fedbound.theory.assumptions import NO_BLUR, NO_MASK
from fedbound.theory.quadratic import predict_variant
from fedbound.theory.setting import Setting

QUANTITIES = ("‖∇f‖²", "f")
CLIPPED = "needs a run in which no update is clipped; raise clip_norm"
_MOST_COEFFICIENTS = 2**25  # the prediction holds about ten arrays of them


class Samples(NamedTuple):
    rounds: NDArray[np.int64]
    values: Array  # [replicate, round, quantity]
    largest: Array  # [round, quantity]: the largest absolute value up to that round
    model_norm: Array  # [round]: the largest up to that round

    @classmethod
    def of(
        cls, rounds: NDArray[np.int64], grad_norm: Array, loss: Array, model_norm: Array
    ) -> "Samples":
        """From measurements [replicate, round]."""
        values = np.stack([grad_norm**2, loss], axis=-1)
        so_far = np.maximum.accumulate
        return cls(rounds, values, so_far(np.abs(values).max(0)), so_far(model_norm.max(0)))

    @classmethod
    def stored(cls, rounds: pd.DataFrame) -> "Samples":
        """From the measured rounds of a run's table."""
        names = ["grad_norm", "loss", "model_norm"]
        wide = rounds.dropna(subset=names).pivot(index="replicate", columns="round", values=names)
        return cls.of(wide["loss"].columns.to_numpy(), *(wide[name].to_numpy() for name in names))


@dataclass(frozen=True, kw_only=True)
class Band:
    """Arrays [round, quantity]. The margins hold for all their entries at once."""

    rounds: NDArray[np.int64]
    observed: Array
    predicted: Array
    margin: Array  # Student's, at 99.9%; 0 if the run is deterministic
    sure_margin: Array  # at the level of a refutation
    rounding: Array
    draws: int
    sampled: bool

    @property
    def excess(self) -> Array:
        return np.abs(self.observed - self.predicted) - self.rounding

    @property
    def outcome(self) -> Outcome:
        if self.sampled and self.draws < statistics.FEWEST_DRAWS:
            return "too few draws"
        if (self.excess > self.sure_margin).any():
            return "broken"
        return "suspect" if (self.excess > self.margin).any() else "kept"

    @property
    def surprise(self) -> Array:
        """The gap over what the outcome's interval allows."""
        margin = self.sure_margin if self.outcome == "broken" else self.margin
        return np.abs(self.observed - self.predicted) / (margin + self.rounding)

    @property
    def worst(self) -> tuple[int, int]:
        return divmod(int(self.surprise.argmax()), len(QUANTITIES))

    @property
    def width(self) -> float:
        """The largest half-width over the predicted ‖∇f‖², where that is above rounding.

        Infinite if only the start is, which no prediction gets wrong.
        """
        telling = (self.predicted[:, 0] > 10 * self.rounding[:, 0]) & (self.rounds > 0)
        widths = (self.margin + self.rounding)[telling, 0] / self.predicted[telling, 0]
        return float(widths.max()) if telling.any() else math.inf


def _bernstein_margin(samples: Array, span: Array) -> Array:
    """Half-widths of empirical Bernstein intervals (Maurer and Pontil), at the refutation level.

    The `span` of a draw is assumed, not proven: docs/claims.md says when that matters.
    """
    draws, cells = samples.shape
    if draws < statistics.FEWEST_DRAWS_TO_REFUTE:
        return np.full(cells, np.inf)
    log_odds = math.log(4 * cells / statistics.REFUTATION_LEVEL)
    span = np.maximum(np.ptp(samples, axis=0), span)
    spread = np.sqrt(2 * samples.var(0, ddof=1) * log_odds / draws)
    return spread + 7 * span * log_odds / (3 * (draws - 1))


class ExactPrediction:
    """A config's exact prediction. Raises OutOfScope if it has none."""

    def __init__(self, config: Config, s: Setting):
        variant = variant_of(config.protocol, s)
        if config.objective is None or config.objective.shape != "quadratic":
            raise OutOfScope("needs a quadratic objective")
        if not config.objective.plain:
            raise OutOfScope("needs a quadratic of weights and centers alone")
        if unmet := NO_MASK.failure(s) or NO_BLUR.failure(s):
            raise OutOfScope(unmet)
        if s.N * s.d > _MOST_COEFFICIENTS:
            raise OutOfScope(f"needs clients × dimension of at most {_MOST_COEFFICIENTS:,}")
        peak = math.prod(max(1, table.peak) for table in config.protocol.schedules.values())
        self._s = s
        self._error = training_error(config.dtype, s.Q) * peak / (1 - variant.momentum)
        self._given = coefficients(config.objective, config.seed, config.dtype)
        with np.errstate(all="ignore"):
            self.prediction = predict_variant(s, variant, **self._given._asdict())
        if np.isinf(self.prediction.floor.total) or not np.isfinite(self.prediction.loss).all():
            raise OutOfScope("needs a run that is stable in mean square")

    @classmethod
    def stored(cls, config: Config, s: Setting, rounds: pd.DataFrame) -> "ExactPrediction":
        """For the rounds of a run's table."""
        forecast = cls(config, replace(s, T=int(rounds["round"].max()) + 1))
        if rounds["clip_fraction"].any() or rounds["discarded_count"].any():
            raise OutOfScope(CLIPPED)
        return forecast

    @property
    def _kept(self) -> Array:
        """Of each client's distance from its centre, after local training."""
        return (1 - self._s.eta_l * self._given.weights) ** self._s.Q

    @property
    def _decay(self) -> Array:
        """The factor that a round applies to each coordinate's mean distance from its limit."""
        return 1 - self._s.eta_g * (1 - self._kept).mean(0)

    def overshoots(self, t: int) -> bool:
        """Whether most of what round t has left of the first gradient changes sign each round."""
        given = self._given
        left = (given.weights * (given.start - given.centers)).mean(0) * self._decay**t
        return bool(np.sign(self._decay) @ left**2 < 0)

    def band(self, samples: Samples) -> Band:
        s, (draws, *shape) = self._s, samples.values.shape
        expected = self.prediction.grad_sq.total, self.prediction.loss
        predicted = np.stack(expected, axis=-1)[samples.rounds]
        sampled = bool(s.sigma or s.P < s.N or self._given.gradient_noise.any())
        margin = sure_margin = np.zeros(shape)
        # Summing many equal values would round by more than the run did.
        offsets = samples.values - samples.values[0]
        if sampled:
            cells = offsets.reshape(draws, -1)
            margin = statistics.student_margin(cells).reshape(shape)
            # Cohorts multiply the error, so the mean can come to rest on paths too rare to be
            # drawn: those that stay as far out as any path has been.
            sure_margin = _bernstein_margin(cells, samples.largest.ravel()).reshape(shape)
            if draws * s.P < statistics.FEWEST_DRAWS_TO_REFUTE * s.N:  # a round may miss a client
                sure_margin = np.full(shape, np.inf)
        return Band(
            rounds=samples.rounds,
            observed=samples.values[0] + offsets.mean(0),
            predicted=predicted,
            margin=margin,
            sure_margin=sure_margin,
            rounding=self._rounding(samples, predicted[:, 0]),
            draws=draws,
            sampled=sampled,
        )

    def _rounding(self, samples: Samples, grad_sq: Array) -> Array:
        """Each round's error in x, kept for as long as the slowest coordinate remembers it."""
        s, kept, decay = self._s, self._kept, np.abs(self._decay).max()
        decay = 1 if s.algorithm else decay  # momentum or a schedule may remember for longer
        memory = np.minimum(samples.rounds + 1, 1 / (1 - decay) if decay < 1 else np.inf)
        reach = samples.model_norm + np.linalg.norm(self._given.centers, axis=1).max()
        gradient = s.L * reach + s.sigma_l
        step = s.c * gradient * max(1, np.abs(kept).max())
        moved = self._error * memory * (reach + step)
        slope = np.sqrt(np.abs(grad_sq)) + s.L * moved
        errors = 2 * s.L * moved * slope, moved * slope + self._error * s.L * reach**2
        return np.stack(errors, axis=-1) + np.finfo(np.float64).tiny

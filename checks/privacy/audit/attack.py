"""Telling two neighbouring inputs apart by a mechanism's outputs, with certified error rates.

Everything about the attack is fixed on one set of trials, and its rates are counted on another.

Each attack is a threshold on one statistic of an output. The position along the planted direction,
or along a learned one, shows too large a shift for the noise. The distance from the usual output
shows a change in the noise's scale. The highest and lowest moved entries show bounded noise, and
the one nearest to zero shows entries without noise.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri

from fedbound.checks.judging.evidence import Array
from fedbound.sim.compute.progress import reached
from fedbound.sim.errors import InputError
from fedbound.theory.privacy.tradeoff import TradeOff, least_epsilon

# Gives [trials, entries] independent outputs, in units of the clip norm.
Sampler = Callable[[int], Array]
Each = Callable[[Callable[[Sampler], Array], list[Sampler]], Iterable[Array]]

_BATCH = 5000
_CORRELATED = 256  # entries, beyond which trials are too few to learn their correlations
_QUANTILES = np.linspace(0.04, 0.96, 13)
_TAILS = np.arange(2, 5, 0.25)  # in standard deviations: ε shows where outputs are rare
_FAR = 1e12


class Refusal(InputError):
    """A sampler's mechanism gave no output for its input."""

    def __init__(self, reason: str, advice: str):
        super().__init__(f"{reason}. {advice}")
        self.reason = reason


class Neighbours(NamedTuple):
    """A mechanism without the planted user and with it, and where that should move the output.

    `each` applies a function to both samplers. If they share no state, it may do so at once.
    """

    without: Sampler
    with_user: Sampler
    direction: Array
    each: Each = map

    def both(self, work: Callable[[Sampler], Array]) -> list[Array]:
        """Return what `work` makes of the sampler without the user, and of the one with it."""
        return [*self.each(work, [self.without, self.with_user])]


@dataclass(frozen=True)
class Rates:
    """Clopper–Pearson bounds on the rates of many attacks, which all hold together."""

    hits: Array  # at least
    false_alarms: Array  # at most

    @classmethod
    def of(cls, counts: Array, trials: int, level: float) -> "Rates":
        """From how often each event occurred, [without and with the user, event].

        An event or its complement can be taken as a sign of either input: four attacks each.
        """
        each = level / (2 * counts.size)
        both = np.concatenate([counts, trials - counts], axis=1)
        at_least = np.where(both > 0, betaincinv(both, trials - both + 1, each), 0)
        at_most = 1 - np.roll(at_least, counts.shape[1], axis=1)
        return cls(hits=at_least[::-1].ravel(), false_alarms=at_most.ravel())

    def epsilon(self, delta: float) -> float:
        return least_epsilon(self.hits, self.false_alarms, delta)

    def leads(self, claimed: TradeOff) -> Array:
        """By how many standard deviations each attack beats the claim; positive is a violation."""
        allowed = claimed.most_hits(self.false_alarms)
        return ndtri(self.hits.clip(1e-15, 1 - 1e-15)) - ndtri(allowed.clip(1e-14, 1 - 1e-15))

    def frontier(self) -> list[tuple[float, float]]:
        """(false alarms, hits) of the attacks that no other improves on."""
        order = np.lexsort((-self.hits, self.false_alarms))
        alarms, hits = self.false_alarms[order], self.hits[order]
        better = hits > np.maximum.accumulate(np.concatenate([[0], hits[:-1]]))
        return list(zip(alarms[better].tolist(), hits[better].tolist(), strict=True))


class Attack:
    """Thresholds on three statistics of an output.

    They are its position along the planted direction, its position along the direction that best
    separates the trials, and its distance from the usual output. The last shows a change in the
    scale of the noise.
    """

    def __init__(self, neighbours: Neighbours, trials: int):
        self._neighbours = neighbours
        without, with_user = neighbours.both(partial(draw, trials=trials))
        self._learn(without, with_user)
        self._thresholds = self._cuts(
            np.stack([self._statistics(without), self._statistics(with_user)])
        )

    def rates(self, trials: int, level: float) -> Rates:
        """On `trials` fresh outputs for each input. A bound is wrong with probability `level`."""
        counts = np.zeros((2, *self._thresholds.shape))
        batch = min(_BATCH, _BATCH * _CORRELATED // len(self._centre))
        for done in range(0, trials, batch):
            counts += self._neighbours.both(partial(self._counts, min(batch, trials - done)))
            reached((done + batch) / trials)
        return Rates.of(counts.reshape(2, -1), trials, level)

    def _counts(self, trials: int, sampler: Sampler) -> Array:
        """Return [threshold, statistic]: how many of so many new outputs are at most that."""
        pairs = zip(np.sort(self._seen(trials, sampler).T), self._thresholds.T, strict=True)
        return np.transpose([values.searchsorted(cuts, side="right") for values, cuts in pairs])

    def _seen(self, trials: int, sampler: Sampler) -> Array:
        return self._statistics(draw(sampler, trials))

    def separation(self, trials: int) -> float:
        """How many standard deviations apart the inputs are: a guide, which certifies nothing.

        Unlike error rates, it still tells two probes apart when both are nearly always right.
        """
        without, with_user = self._neighbours.both(partial(self._seen, trials))
        spread = np.minimum(without.std(0), with_user.std(0)) + 1e-300
        gap = np.abs(with_user.mean(0) - without.mean(0))
        return float((gap / np.maximum(spread, 1e-6 * gap)).max())

    def _learn(self, without: Array, with_user: Array) -> None:
        self._centre, planted = without.mean(0), self._neighbours.direction
        gap = with_user.mean(0) - self._centre
        if len(gap) <= _CORRELATED:
            self._whiten = whitening(without)
            learned = self._whiten @ (gap @ self._whiten)
        else:
            self._whiten = 1 / _spreads(without.var(0))
            learned = gap * self._whiten**2
        self._axes = np.column_stack([np.pad(planted, (0, len(gap) - len(planted))), learned])

    def _statistics(self, outputs: Array) -> Array:
        """[trials, statistic]."""
        offsets = outputs - self._centre
        white = offsets @ self._whiten if self._whiten.ndim == 2 else offsets * self._whiten
        return np.column_stack([offsets @ self._axes, np.sqrt(np.einsum("te,te->t", white, white))])

    def _cuts(self, seen: Array) -> Array:
        """[threshold, statistic], from the statistics seen without the user and with it."""
        means, spreads = seen.mean(1), seen.std(1)
        outward = np.where(means[1] >= means[0], 1, -1) * _TAILS[:, None]
        return np.concatenate(
            [
                np.quantile(np.concatenate(seen), _QUANTILES, axis=0),
                means.mean(0, keepdims=True),
                means[0] + outward * spreads[0],
                means[1] - outward * spreads[1],
            ]
        )


EVENTS = 3 * (len(_QUANTILES) + 1 + 2 * len(_TAILS))


def draw(sampler: Sampler, trials: int) -> Array:
    """Outputs with anything not finite moved far away, since that it occurs can tell as well."""
    outputs = np.fmin(sampler(trials), _FAR)
    return outputs.clip(min=-_FAR, out=outputs)


def whitening(outputs: Array) -> Array:
    """Columns that are the outputs' principal axes over their spread, quietest first."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(outputs.T)))
    return axes / _spreads(variances)


def _spreads(variances: Array) -> Array:
    """Standard deviations that can be divided by."""
    return np.sqrt(variances.clip(min=0) + 1e-10 * variances.max() + 1e-24)

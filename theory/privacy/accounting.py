"""The ε that a run really spends. Every approximation errs upward.

The privacy loss distribution (PLD) is composed in one of two ways. dp-accounting's FFT on an even
grid is quick and, in common settings, tight. The atoms of `atoms.py` are tight everywhere.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, log, sqrt
from typing import Literal, NamedTuple

import dp_accounting as dp
import numpy as np
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from dp_accounting.pld.privacy_loss_mechanism import GaussianPrivacyLoss
from numpy.typing import NDArray

from fedbound.theory.privacy import atoms, composition, privacy_loss

_Array = NDArray[np.float64]

_AUDITED_DELTA = 1e-10  # the smallest that `deltas` resolves
_FFT_ROUNDING = 1e-14  # taken off δ for each round
_LEAST_SPARE = 2e-16  # any less is lost in the rounding, and the tails are then never cut
_GRID_POINTS = 100_000
_GRID_POINTS_BY_ROUND = 10_000  # the earlier rounds take hundreds of compositions
_COARSEST_GRID = 50.0  # beyond this, they too get the full number of points
# Above the rounding of one round's Rényi divergence, which could otherwise come out as 0.
_RDP_ROUNDING = 1e-14
_ROUGH_ORDERS = [1.1, 1.3, 1.6, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024]

# The RDP accountant warns about each order that it skips; skipping one only coarsens the grid.
logging.getLogger("absl").addFilter(lambda record: "failed to converge" not in str(record.msg))


class Spent(NamedTuple):
    epsilon: float
    accountant: str


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ)-privacy of the released models, with one ε for each round of the run."""

    epsilons: _Array
    delta: float
    accountant: str
    adjacency: str


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """One round as an accountant sees it: a sampler, then noise of σS on a sum clipped to S.

    Before the first round, statistics of all users may be released with noise of their own.

    A user has one turn in every `separation` rounds. With credit for sampling, each turn is a round
    of its own at that many times the rate (Choquette-Choo et al. 2023, Theorem 4). Without, the run
    is one Gaussian mechanism, whose Δ² after 1, 2, … turns is in `squared_sensitivities`. If that
    is empty, Δ² is the number of turns. The private methods below count turns as their `rounds`.
    """

    sampling: Literal["poisson", "fixed"]
    clients: int
    cohort_size: int
    noise_multiplier: float
    credit_for_sampling: bool = True
    statistics_noise: float = inf  # the multiplier of one Gaussian mechanism; ∞ if there is none
    separation: int = 1
    squared_sensitivities: tuple[float, ...] = ()

    @property
    def adjacency(self) -> str:
        if self.sampling == "fixed":
            return "replace one user"
        kept = ", with the others' rounds unchanged as in zero-out"
        return "add or remove one user" + kept * bool(self.squared_sensitivities)

    @property
    def rate(self) -> float:
        """A user's chance of taking part when it has a turn."""
        rate = self.separation * self.cohort_size / self.clients
        return min(rate, 1) if self.credit_for_sampling else 1

    def turns(self, rounds: int) -> int:
        """Return how many of so many rounds one user may take part in."""
        return min(-(-rounds // self.separation), len(self.squared_sensitivities) or rounds)

    def squared_sensitivity(self, turns: int) -> float:
        """Return Δ²/S² of a user who is added, and takes all of so many turns."""
        return self.squared_sensitivities[turns - 1] if self.squared_sensitivities else turns

    def epsilon(self, rounds: int, delta: float) -> Spent:
        """The least of the valid bounds on ε after `rounds` rounds."""
        if 0 in (self.noise_multiplier, self.statistics_noise):
            return Spent(inf, "none (not private)")
        rounds = self.turns(rounds)
        unsampled = self._unsampled(rounds, delta)
        if self.rate == 1:
            everyone = self.cohort_size == self.clients
            return Spent(unsampled, f"{'exact' if everyone else 'unsampled'} Gaussian")
        share, pld = self._fft_share(rounds, delta), 0.0
        if share > 0:
            losses = self._composed(rounds, _spare(rounds, delta))
            by_fft = privacy_loss.epsilon_of(losses, delta - self._rounding(rounds), unsampled)
            pld += share * min(by_fft, unsampled)
        if share < 1:
            pld += (1 - share) * composition.epsilon(self._atoms, rounds, delta, self._start)
        return Spent(unsampled, "unsampled Gaussian") if pld >= unsampled > 0 else Spent(pld, "PLD")

    def spend(self, rounds: int, delta: float) -> Guarantee:
        """The guarantee after each of `rounds` rounds. The last is exactly `epsilon`'s."""
        last, accountant = self.epsilon(rounds, delta)
        turn_of_round = np.arange(rounds) // self.separation + 1
        rounds = self.turns(rounds)
        marks = _accounted_rounds(rounds)
        if accountant != "PLD":
            earlier = [self._unsampled(t, delta) if last < inf else inf for t in marks[:-1]]
        elif self._fft_share(rounds, delta) == 1:
            earlier = self._by_fft(marks[:-1], delta, rounds, last)
        else:
            each = [one.epsilons(marks[:-1], delta) for one in self._compositions()]
            earlier = np.max(each, axis=0).tolist()
        # ε only grows with the rounds, so a later mark's value is valid for an earlier round.
        epsilons = np.minimum.accumulate([last, *earlier[::-1]])[::-1]
        by_round = epsilons[np.searchsorted(marks, turn_of_round.clip(max=rounds))]
        return Guarantee(by_round, delta, accountant, self.adjacency)

    def deltas(self, rounds: int, epsilons: _Array) -> _Array:
        """δ at each of the ascending `epsilons`: the whole claim, for an audit to test."""
        rounds = self.turns(rounds)
        if self.rate == 1:
            return GaussianPrivacyLoss(self._together(rounds)).get_delta_for_epsilon(epsilons)
        if self._fft_share(rounds, 1e-5) == 1:
            losses = self._composed(rounds, _spare(rounds, _AUDITED_DELTA))
            return losses.get_delta_for_epsilon(epsilons)
        each = [one.after(rounds) for one in self._compositions()]
        return np.array([min(max(one.delta(e) for one in each), 1) for e in epsilons])

    def statistics_epsilon(self, delta: float) -> float:
        """What is spent before the first round."""
        sigma = self.statistics_sigma
        return 0.0 if sigma == inf else _gaussian_epsilon(sigma, delta) if sigma else inf

    @property
    def statistics_sigma(self) -> float:
        return self.statistics_noise / self._sensitivity

    @property
    def _sensitivity(self) -> int:
        """Replacing a user moves a sum twice as far as adding one."""
        return 1 if self.sampling == "poisson" else 2

    @property
    def _sigma(self) -> float:
        """The noise per unit of sensitivity."""
        return self.noise_multiplier / self._sensitivity

    @property
    def _least_sigma(self) -> float:
        return min(self._sigma, self.statistics_sigma)

    def _together(self, rounds: int) -> float:
        """Without sampling, the statistics and the rounds are one Gaussian mechanism."""
        statistics = (self._sigma / self.statistics_sigma) ** 2
        return self._sigma / sqrt(self.squared_sensitivity(rounds) + statistics)

    def _rounding(self, rounds: int) -> float:
        return (rounds + (self.statistics_noise < inf)) * _FFT_ROUNDING

    def _unsampled(self, rounds: int, delta: float) -> float:
        """Exact if everyone takes part, and valid otherwise, since sampling never hurts."""
        return _gaussian_epsilon(self._together(rounds), delta)

    def _fft_share(self, rounds: int, delta: float) -> float:
        """The FFT's weight in ε: 1 within its limits, and fading to 0 a factor of 4 beyond them.

        A weighted mean of two bounds is a bound, and unlike a switch it leaves no step in ε.
        """
        strains = (
            rounds / 1e4,  # the grid's bias adds up over the rounds
            max(1e-9, rounds * 1e-12) / delta,  # so does the FFT's rounding
            1e-3 / self.rate,  # the grid is coarse for most of one round's losses
            self._sigma / 1e3,  # likewise
            (0.06 / self._least_sigma) ** 2,  # the losses span more than the grid can
            delta / (0.1 * self.rate * rounds),  # ε is about to fall to 0, below the grid's step
        )
        return max(1 - sum(log(strain, 4) for strain in strains if strain > 1), 0)

    @cached_property
    def _atoms(self) -> list[atoms.Atoms]:
        """One round, in each direction of adjacency."""
        if self.sampling == "poisson":
            return atoms.poisson_round(self._sigma, self.rate)
        return atoms.fixed_size_round(self._sigma, self.rate)

    @cached_property
    def _start(self) -> atoms.Atoms | None:
        sigma = self.statistics_sigma
        return atoms.gaussian_release(sigma) if sigma < inf else None

    def _compositions(self) -> list[composition.Composition]:
        return [composition.Composition(one, self._start) for one in self._atoms]

    @cached_property
    def _rough_renyi(self) -> dp.rdp.RdpAccountant:
        """For the size of ε only: it is no bound for fixed-size cohorts."""
        event = dp.PoissonSampledDpEvent(self.rate, dp.GaussianDpEvent(self._sigma))
        return dp.rdp.RdpAccountant(_ROUGH_ORDERS).compose(event)

    def _composed(self, rounds: int, spare: float) -> PrivacyLossDistribution:
        start, one_round = self._on_grid(rounds, _GRID_POINTS)
        losses = privacy_loss.composed(one_round, rounds, spare)
        return losses if start is None else losses.compose(start, spare * rounds)

    def _on_grid(
        self, rounds: int, points: int
    ) -> tuple[PrivacyLossDistribution | None, PrivacyLossDistribution]:
        """The statistics and one round, on a grid fine enough for `rounds`, in bounded memory.

        The grid does not depend on δ, so that ε never rises with δ.
        """
        rough = min(_from_renyi(self._rough_renyi, rounds, 1e-6), self._unsampled(rounds, 1e-6))
        spread = self.rate * sqrt(np.expm1(min(self._sigma**-2, 100)))  # of one round's loss
        fine = min(rough / max(100 * sqrt(rounds), 2000), spread / 20, 1)
        one_release_span = 1 / (2 * self._least_sigma**2) + 10 / self._least_sigma
        span = max(rough, one_release_span)
        grid = max(fine, span / points)
        if grid > _COARSEST_GRID:
            grid = span / _GRID_POINTS
        sigma = self.statistics_sigma
        start = privacy_loss.poisson_round(sigma, 1, grid) if sigma < inf else None
        if self.sampling == "poisson":
            return start, privacy_loss.poisson_round(self._sigma, self.rate, grid)
        return start, privacy_loss.fixed_size_round(self._sigma, self.rate, grid)

    def _by_fft(self, marks: list[int], delta: float, rounds: int, last: float) -> list[float]:
        spent, one_round = self._on_grid(rounds, _GRID_POINTS_BY_ROUND)
        strides = np.diff([0, *marks]).tolist()
        spare = _spare(rounds, delta)
        stretches = {n: privacy_loss.composed(one_round, n, spare) for n in set(strides)}
        epsilons: list[float] = []
        for mark, stride in zip(marks, strides, strict=True):
            more = stretches[stride]
            spent = more if spent is None else spent.compose(more, spare * rounds / 10)
            # ε seldom grows faster than the rounds, and a near guess saves most of the search.
            guess = (epsilons[-1], epsilons[-1] * mark / (mark - stride)) if epsilons else None
            epsilons.append(
                privacy_loss.epsilon_of(spent, delta - self._rounding(mark), last, guess)
            )
        return epsilons


def together(runs: Sequence[tuple[Mechanism, int]], delta: float) -> Spent:
    """Return the ε of several runs with one adjacency, each given with its number of rounds."""
    if len(runs) == 1 or any(0 in (m.noise_multiplier, m.statistics_noise) for m, _ in runs):
        return max(mechanism.epsilon(rounds, delta) for mechanism, rounds in runs)
    runs = [(mechanism, mechanism.turns(rounds)) for mechanism, rounds in runs]
    unsampled = _gaussian_epsilon(sum(m._together(turns) ** -2 for m, turns in runs) ** -0.5, delta)
    if not (sampled := [(m._atoms, turns) for m, turns in runs if m.rate < 1]):
        return Spent(unsampled, "unsampled Gaussian")
    # All that is released without sampling is one Gaussian mechanism.
    cost = sum((m.statistics_sigma if m.rate < 1 else m._together(t)) ** -2 for m, t in runs)
    start = atoms.gaussian_release(cost**-0.5) if cost else None
    return Spent(min(composition.of_runs(sampled, delta, start), unsampled), "PLD")


@np.errstate(divide="ignore")  # of a δ(ε) that underflows, far from the answer
def _gaussian_epsilon(sigma: float, delta: float) -> float:
    exact = dp.get_epsilon_gaussian(sigma, delta)
    # The root finder can stop on either side of the root.
    return float(exact and exact * (1 + 1e-9) + 2e-12)


def _spare(rounds: int, delta: float) -> float:
    """The tail mass that a round may lose at each step of composing, which adds about 0.1% to δ."""
    return max(2e-5 * delta / rounds, _LEAST_SPARE)


def _from_renyi(one_round: dp.rdp.RdpAccountant, rounds: int, delta: float) -> float:
    divergences = rounds * (np.maximum(one_round.rdp, 0) + _RDP_ROUNDING)
    return float(dp.rdp.compute_epsilon(one_round.orders, divergences, delta)[0])


def _accounted_rounds(rounds: int) -> list[int]:
    """The rounds that get their own ε: the early ones, the last, and at most 3% apart between."""
    density = 128 if rounds <= 1024 else 32
    marks, stride = [1], 1
    while marks[-1] < rounds:
        if marks[-1] >= 2 * density * stride:
            stride *= 2
        marks.append(min(marks[-1] + stride, rounds))
    return marks

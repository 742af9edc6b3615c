"""The ε that a run really spends, by dp-accounting. Every approximation errs upward."""

import logging
from dataclasses import dataclass
from math import sqrt
from typing import Literal

import dp_accounting as dp
import numpy as np
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from numpy.typing import NDArray

# The PLD accountant composes by FFT, whose rounding is no longer negligible against a smaller δ.
_SMALLEST_PLD_DELTA = 1e-10
_MOST_GRID_POINTS = 200_000
_COARSEST_GRID = 50.0
# Above the rounding of one round's Rényi divergence, which could otherwise come out as 0.
_RDP_ROUNDING = 1e-14

# The RDP accountant warns about each order that it skips; skipping one only raises ε.
logging.getLogger("absl").addFilter(lambda record: "failed to converge" not in str(record.msg))


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ)-privacy of the released models, with one ε for each round of the run."""

    epsilons: NDArray[np.float64]
    delta: float
    accountant: str
    adjacency: str


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """One round as an accountant sees it: a sampler, then noise of σS on a sum clipped to S."""

    sampling: Literal["poisson", "fixed"]
    clients: int
    cohort_size: int
    noise_multiplier: float

    def spend(self, rounds: int, delta: float) -> Guarantee:
        """The guarantee after each of `rounds` rounds."""
        adjacency = "add or remove one user" if self.sampling == "poisson" else "replace one user"
        if self.noise_multiplier == 0:
            return Guarantee(np.full(rounds, np.inf), delta, "none (not private)", adjacency)
        marks = _accounted_rounds(rounds)
        accountant, epsilons = self._epsilons(marks, delta)
        # ε only grows with the rounds, so a later mark's value is valid for an earlier round.
        epsilons = np.minimum.accumulate(epsilons[::-1])[::-1]
        by_round = epsilons[np.searchsorted(marks, np.arange(1, rounds + 1))]
        return Guarantee(by_round, delta, accountant, adjacency)

    @property
    def _sigma(self) -> float:
        """The noise per unit of sensitivity. Replacing a user moves the sum by up to 2S."""
        return self.noise_multiplier / (1 if self.sampling == "poisson" else 2)

    def _epsilons(self, marks: list[int], delta: float) -> tuple[str, NDArray[np.float64]]:
        if self.cohort_size == self.clients:
            exact = [dp.get_epsilon_gaussian(self._sigma / sqrt(t), delta) for t in marks]
            # The root finder can stop on either side of the root.
            return "exact Gaussian", np.array([e and e * (1 + 1e-9) + 2e-12 for e in exact], float)
        renyi = self._by_renyi(marks, delta)
        if self.sampling == "poisson" and delta >= _SMALLEST_PLD_DELTA:
            grid = self._grid(renyi[-1], marks[-1])
            if grid <= _COARSEST_GRID:
                pld = self._by_pld(marks, delta, grid)
                return ("PLD" if pld[-1] <= renyi[-1] else "RDP"), np.minimum(pld, renyi)
        return "RDP", renyi

    def _by_renyi(self, marks: list[int], delta: float) -> NDArray[np.float64]:
        noise = dp.GaussianDpEvent(self._sigma)
        if self.sampling == "poisson":
            relation = dp.NeighboringRelation.ADD_OR_REMOVE_ONE
            event = dp.PoissonSampledDpEvent(self.cohort_size / self.clients, noise)
        else:
            relation = dp.NeighboringRelation.REPLACE_ONE
            event = dp.SampledWithoutReplacementDpEvent(self.clients, self.cohort_size, noise)
        accountant = dp.rdp.RdpAccountant(neighboring_relation=relation).compose(event)
        per_round = np.maximum(accountant.rdp, 0) + _RDP_ROUNDING
        epsilons = [dp.rdp.compute_epsilon(accountant.orders, t * per_round, delta) for t in marks]
        return np.array([epsilon for epsilon, _order in epsilons], dtype=np.float64)

    def _grid(self, rough_epsilon: float, rounds: int) -> float:
        """A spacing of privacy losses that keeps ε within about 0.1%, in bounded memory."""
        fine = min(rough_epsilon / max(100 * sqrt(rounds), 2000), 1)
        one_round_span = 1 / (2 * self._sigma**2) + 10 / self._sigma
        return max(fine, max(rough_epsilon, one_round_span) / _MOST_GRID_POINTS)

    def _by_pld(self, marks: list[int], delta: float, grid: float) -> NDArray[np.float64]:
        one_round = from_gaussian_mechanism(
            self._sigma,
            sampling_prob=self.cohort_size / self.clients,
            value_discretization_interval=grid,
        )
        strides = np.diff(marks).tolist()
        stretches = {n: one_round.self_compose(n) if n > 1 else one_round for n in set(strides)}
        spent = one_round
        with np.errstate(over="ignore"):
            epsilons = [spent.get_epsilon_for_delta(delta)]
            for stride in strides:
                spent = spent.compose(stretches[stride])
                epsilons.append(spent.get_epsilon_for_delta(delta))
        return np.array(epsilons, dtype=np.float64)


def _accounted_rounds(rounds: int) -> list[int]:
    """The rounds that get their own ε: the early ones, the last, and at most 3% apart between."""
    density = 128 if rounds <= 1024 else 32
    marks, stride = [1], 1
    while marks[-1] < rounds:
        if marks[-1] >= 2 * density * stride:
            stride *= 2
        marks.append(min(marks[-1] + stride, rounds))
    return marks

"""From simulated runs on a pilot's folds to the scores of the full run, with an interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.stats import norm

from fedbound.checks.privacy.calibrated import calibrated
from fedbound.sim.compute.devices import full_precision, repeatable, within_memory
from fedbound.sim.compute.progress import each_of, part, reached
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config
from fedbound.sim.data.source import distinct
from fedbound.sim.models.learner import Learner
from fedbound.sim.problems.binding import prepare
from fedbound.sim.problems.pilot import Fold, Pilot
from fedbound.sim.problems.population import with_copies_as_one

CONFIDENCE = 0.95
_STEADY = 0.005  # the share of the loss by which the simulation's own noise may move a forecast
_MOST_REPLICATES = 24  # on each fold, to get there
# For the time left: the usual share of the runs on most users, and of the rest those on few.
_MOST_SHARE, _FEW_SHARE = 0.6, 0.9


class Runs(NamedTuple):
    """One population's replicates."""

    scores: dict[str, float]  # their means on the held-out rows
    losses: NDArray[np.float64]  # [R, rows]: each of those rows'
    counts: NDArray[np.int64]  # [rows]: its labels
    fit: float  # the mean loss on the pilot's rows that they trained on
    users: int  # of the pilot


class Estimate(NamedTuple):
    scores: dict[str, float]
    margin: float  # of the loss


class Trials:
    """Runs of the full population's size and noise, at one budget. Each is simulated once."""

    def __init__(self, pilot: Pilot, config: Config):
        self._pilot, self._config = pilot, config
        self.folds = list(pilot.folds(config))
        self._runs: dict[tuple[str, int, bool, int], Runs] = {}
        self._noise: dict[tuple[int, int], float] = {}

    def noise_multiplier(self, protocol: Protocol) -> float:
        """It is the full population's, and does not depend on the clip norm."""
        if (size := (protocol.cohort_size, protocol.rounds)) not in self._noise:
            assert self._config.data is not None
            charged = {"statistics_noise": self.folds[0].most.statistics_noise}
            tables = {"data": self._config.data.model_copy(update=charged), "protocol": protocol}
            found = calibrated(self._config.model_copy(update=tables), self._pilot.clients)
            self._noise[size] = found.protocol.sigma
        return self._noise[size]

    def runs(self, protocol: Protocol, fold: int, few: bool = False, least: int = 0) -> Runs:
        """Those of one fold and as many replicates share their noise, whatever else differs."""
        replicates = max(least, self._config.replicates)
        if (key := (protocol.model_dump_json(), fold, few, replicates)) not in self._runs:
            noise = {"noise_multiplier": self.noise_multiplier(protocol), "target_epsilon": None}
            resolved = protocol.model_copy(update=noise | {"noise_at": "server"})
            seed = (self._config.seed + fold) % 2**63
            keys = {"protocol": resolved, "seed": seed, "replicates": replicates}
            config = self._config.model_copy(update=keys)
            populations = self.folds[fold]
            self._runs[key] = _simulated(config, populations.few if few else populations.most)
        return self._runs[key]

    def on_folds(
        self, protocol: Protocol, folds: int, few: bool = False, least: int = 0
    ) -> list[Runs]:
        """Return the `runs` of each of the first folds, and report the progress through them."""
        return each_of(lambda fold: self.runs(protocol, fold, few, least), range(folds))

    def estimate(self, protocol: Protocol) -> Estimate:
        with part(_MOST_SHARE):
            most = self.on_folds(protocol, len(self.folds))
        with part(_FEW_SHARE):
            few = self.on_folds(protocol, len(self.folds), few=True)
        to_come = _further(most, few, self._pilot.clients) * (_pooled(most) - _pooled(few))
        most = self.on_folds(protocol, len(self.folds), least=_enough(most))
        scores = _pooled(most).add(to_come.fillna(0))
        scores = scores.where(scores.index == "loss", scores.clip(upper=1))
        sampling = _sampling_variance(most, self.folds)
        own_test = sampling / self._pilot.test_size if self._pilot.test_size else 0
        noise = _noise_variance(most) * (1 + 1 / sum(len(runs.losses) for runs in most))
        spread = math.sqrt(sampling + own_test + noise + (to_come["loss"] / 2) ** 2)
        return Estimate(scores.dropna().to_dict(), norm.ppf((1 + CONFIDENCE) / 2) * spread)

    def baseline(self) -> dict[str, float]:
        each = pd.DataFrame([fold.most.baselines() for fold in self.folds])
        return _mean(each, [len(fold.owners) for fold in self.folds]).dropna().to_dict()


@within_memory("a round does not fit in the memory. Free some, or lower block_megabytes.")
def _simulated(config: Config, problem: Learner) -> Runs:
    users = len(distinct(problem.first_rows))
    with full_precision(), repeatable(problem.start.device), torch.no_grad():
        for round_ in with_copies_as_one(prepare(config, problem), users).rounds():
            x = round_.after.x
            reached(round_.after.rounds_done / config.protocol.rounds)
        problem.require_sound()
        features, labels = problem.held_out["test"]
        scores = problem.scored(x, features, labels)
        fit = problem.row_losses(x, problem.features, problem.labels).mean(0).sum()
        return Runs(
            scores={name: float(value.mean()) for name, value in scores.items()},
            losses=problem.row_losses(x, features, labels).cpu().numpy(),
            counts=problem.task.counts(labels).cpu().numpy(),
            fit=float(fit / problem.task.counts(problem.labels).sum()),
            users=users,
        )


def _mean(each: pd.DataFrame, weights: Sequence[float]) -> pd.Series:
    """Over the folds that have the score: one with a single class has no AUC."""
    return each.mul(weights, axis=0).sum() / each.notna().mul(weights, axis=0).sum()


def _pooled(folds: list[Runs]) -> pd.Series:
    means = _mean(pd.DataFrame([r.scores for r in folds]), [r.counts.sum() for r in folds])
    means["loss"] = sum(r.losses.mean(0).sum() for r in folds) / sum(r.counts.sum() for r in folds)
    return means


def _further(most: list[Runs], few: list[Runs], clients: int) -> float:
    """The share of the gain from few users to most that is still to come.

    Copies of m users teach less than N users do. That excess loss falls as 1/m, and is at most half
    the gap between the held-out and the training loss.
    """
    m, fewer = (np.mean([runs.users for runs in folds]) for folds in (most, few))
    loss = _pooled(most)["loss"]
    gain, gap = _pooled(few)["loss"] - loss, loss - np.mean([runs.fit for runs in most])
    if not (m > fewer and gain > 0 and gap > 0):
        return 0.0
    return float((1 - m / clients) * min(fewer / (m - fewer), gap / 2 / gain))


def _noise_variance(folds: list[Runs]) -> float:
    """Of one run's loss."""
    return float(np.mean([(r.losses.sum(1) / r.counts.sum()).var(ddof=1) for r in folds]))


def _enough(folds: list[Runs]) -> int:
    """The replicates that a steady mean takes; 0 if there are half as many already."""
    allowed = len(folds) * (_STEADY * _pooled(folds)["loss"]) ** 2
    wanted = min(_noise_variance(folds) / allowed, _MOST_REPLICATES) if allowed else 0
    return math.ceil(wanted) if wanted > 2 * len(folds[0].losses) else 0


def _sampling_variance(most: list[Runs], folds: list[Fold]) -> float:
    """Of the mean loss, from which users the pilot happens to have. A user's rows go together."""
    owners = np.concatenate([fold.owners for fold in folds])
    sums = np.bincount(owners, np.concatenate([runs.losses.mean(0) for runs in most]))
    counts = np.bincount(owners, np.concatenate([runs.counts for runs in most]))
    residuals = sums - counts * sums.sum() / counts.sum()
    return float(residuals @ residuals / counts.sum() ** 2)

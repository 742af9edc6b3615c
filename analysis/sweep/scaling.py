"""Scaling laws: how ‖∇f‖² moves along each axis of a sweep, observed and predicted."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import t as student

from fedbound.analysis.sweep.folder import SweepFolder
from fedbound.checks.judging.evidence import Array

CONFIDENCE = 0.95
_BEND = 1.1  # a factor
SYMBOLS = {
    "protocol.rounds": "T",
    "protocol.cohort_size": "P",
    "protocol.local_steps": "Q",
    "protocol.noise_multiplier": "σ",
    "protocol.clip_norm": "S",
    "objective.dimension": "d",
    "protocol.local_lr": "η_l",
    "protocol.server_lr": "η_g",
    "protocol.target_epsilon": "ε",
    "protocol.blur": "λ",
}


class Estimate(NamedTuple):
    value: Array
    margin: Array  # half the interval; NaN from a single draw


class Series(NamedTuple):
    """One variant along one numeric axis."""

    variant: str
    key: str
    x: Array
    values: dict[str, Array]  # by measure: [x, setting of the other axes, draw]
    settled: bool = True  # whether no run's largest part is what is left to optimise

    @property
    def name(self) -> str:
        axis = SYMBOLS.get(self.key, self.key.rpartition(".")[2])
        return axis if self.variant in ("", axis) else f"{axis} ({self.variant})"

    @property
    def pooled(self) -> bool:
        return next(iter(self.values.values())).shape[1] > 1

    def level(self, measure: str) -> Estimate:
        """The logarithm of the mean at each x, averaged over the other axes."""
        return _jackknife(self.values[measure], np.eye(len(self.x)))

    def exponent(self, measure: str) -> Estimate:
        """The least-squares slope of that against log x, over the positive x."""
        positive = self.x > 0
        if positive.sum() < 2:
            return Estimate(np.array(np.nan), np.array(np.nan))
        centred = np.log(self.x[positive]) - np.log(self.x[positive]).mean()
        return _jackknife(self.values[measure][positive], centred / (centred @ centred))

    def is_power_law(self, measure: str) -> bool | None:
        """Whether the fitted line passes within `_BEND` of every point's interval, if known."""
        positive = self.x > 0
        slope = self.exponent(measure).value
        if positive.sum() < 3 or np.isnan(slope):  # a line passes through any two
            return None
        level, margin = (part[positive] for part in self.level(measure))
        off = level - slope * np.log(self.x[positive])
        return bool((np.abs(off - off.mean()) <= np.nan_to_num(margin) + np.log(_BEND)).all())


def _jackknife(values: Array, weights: Array) -> Estimate:
    """A weighted sum of log means, leaving out one draw at a time from every point at once.

    Points share their seeds, so their errors are correlated, which a regression would ignore.
    """
    draws = values.shape[-1]
    with np.errstate(all="ignore"):
        total = values.sum(-1, keepdims=True)
        means = np.concatenate([total / draws, (total - values) / (draws - 1)], axis=-1)
        logs = np.log(np.where(means > 0, means, np.nan)).mean(1)
        # Not a matrix product, in which a weight of 0 would spread one point's NaN to all.
        sums = np.where(weights[..., None] != 0, weights[..., None] * logs, 0).sum(-2)
    error = np.sqrt((draws - 1) * sums[..., 1:].var(-1))
    return Estimate(sums[..., 0], student.ppf((1 + CONFIDENCE) / 2, draws - 1) * error)


def series(sweep: SweepFolder, measures: list[str]) -> Iterator[Series]:
    """Each axis whose values are magnitudes in the problem or the protocol."""
    for variant in sweep.grid.variants:
        rows = sweep.results[sweep.results["variant"] == variant]
        rows = rows.dropna(subset="observed_mean")
        keys = sweep.compared(variant)
        for key in keys:
            magnitude = "." in key and key != "data.split_seed"
            numeric = pd.api.types.is_any_real_numeric_dtype(rows[key])
            if magnitude and numeric and rows[key].nunique() > 1 and rows[key].notna().all():
                setting = rows.groupby(["variant", *(k for k in keys if k != key)], dropna=False)
                labels = [rows[key], setting.ngroup().rename("setting"), rows[sweep.draw]]
                means = rows.groupby(labels)[measures].mean()
                if values := _complete(means):
                    settled = not (rows["largest_part"] == "optimisation").any()
                    yield Series(
                        variant, key, means.index.levels[0].to_numpy(float), values, settled
                    )


def _complete(means: pd.DataFrame) -> dict[str, Array]:
    """Without the settings in which some run is missing or, if all have one, without its draw."""
    shape = means.index.levshape
    full = means.reindex(pd.MultiIndex.from_product(means.index.levels))
    ran = full["observed_mean"].notna().to_numpy().reshape(shape).all(0)
    kept = np.s_[:, ran.all(1)] if ran.all(1).any() else np.s_[:, :, ran.all(0)]
    values = {name: full[name].to_numpy(float).reshape(shape)[kept] for name in means}
    return values if values["observed_mean"].size else {}

"""How a sweep's points ended: means with intervals, and each variant against the first."""

import numpy as np
import pandas as pd
from scipy.stats import t as student

from fedbound.analysis.sweep.folder import SweepFolder
from fedbound.analysis.sweep.scaling import CONFIDENCE


def outcome_measure(sweep: SweepFolder) -> str:
    measured = ("test_accuracy", "validation_accuracy")
    return next((name for name in measured if sweep.results[name].notna().any()), "final_loss")


def compared_keys(sweep: SweepFolder) -> list[str]:
    return list(dict.fromkeys(key for name in sweep.grid.variants for key in sweep.compared(name)))


def outcomes(sweep: SweepFolder) -> pd.DataFrame:
    """A row for each variant and setting: `mean` ± `margin` over so many `draws`.

    A draw is a seed if there are several, since a seed's replicates share their start; else a
    replicate. `gain` ± `gain_margin` is over the first variant, paired by draw.
    """
    rows, keys, measure = sweep.results, compared_keys(sweep), outcome_measure(sweep)
    draw = "seed" if rows["seed"].nunique() > 1 else "replicate"
    cell = ["variant", *keys]
    draws = rows.groupby([*cell, draw], dropna=False, sort=False, as_index=False).agg(
        value=(measure, "mean"), epsilon=("epsilon", "max")
    )
    first = next(iter(sweep.grid.variants))
    baseline = draws[draws["variant"] == first][[*keys, draw, "value"]]
    draws = draws.merge(baseline, how="left", on=[*keys, draw], suffixes=("", "_first"))
    alike = [name for name in sweep.grid.variants if sweep.compared(name) == sweep.compared(first)]
    draws["gain"] = (draws["value"] - draws["value_first"]).where(draws["variant"].isin(alike[1:]))
    return draws.groupby(cell, dropna=False, sort=False, as_index=False).agg(
        epsilon=("epsilon", "max"),
        draws=("value", "count"),
        mean=("value", "mean"),
        margin=("value", _margin),
        gain=("gain", "mean"),
        gain_margin=("gain", _margin),
    )


def _margin(values: pd.Series) -> float:
    if values.count() < 2:
        return np.nan
    return student.ppf((1 + CONFIDENCE) / 2, values.count() - 1) * values.sem()

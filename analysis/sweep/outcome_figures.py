"""A sweep's outcomes as a figure, a table and a sentence."""

import math
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbound.analysis import wording
from fedbound.analysis.figures.illustration import Illustration
from fedbound.analysis.figures.plotting import literal
from fedbound.analysis.sweep.folder import SweepFolder
from fedbound.analysis.sweep.outcomes import outcome_measure, outcomes
from fedbound.analysis.sweep.panels import panels
from fedbound.analysis.sweep.scaling import CONFIDENCE

_MARGINS = {"mean": "margin", "gain": "gain_margin"}
_MOST_DRAWN = 24  # settings along the axis of one figure


def illustrate_outcomes(sweep: SweepFolder) -> list[Illustration]:
    data = outcomes(sweep).dropna(subset="mean")
    if data.empty:
        return []
    measure, first = outcome_measure(sweep), next(iter(sweep.grid.variants))
    name, percent = measure.replace("_", " "), "accuracy" in measure
    table = data.assign(setting=[_setting(sweep, row) for row in data.to_dict("records")])
    table[["mean", "margin", "gain", "gain_margin"]] *= 100 if percent else 1
    labels = {"mean": name + ", %" * percent}
    if table["gain"].notna().any():
        labels["gain"] = f"difference from {first}" + ", points" * percent
    shown = table[["variant", "setting"]].assign(ε=table["epsilon"].map(_spent))
    private = table[np.isfinite(table["epsilon"])]
    for column, label in ("delta", "δ"), ("adjacency", "adjacency"):
        if private[column].nunique() > 1:  # then the rows' ε are not alike
            shown[label] = private[column].astype(str).reindex(shown.index, fill_value="")
    draws = f"{sweep.draw}s"
    if table["draws"].nunique() > 1:
        shown[draws] = table["draws"]
    for column, label in labels.items():
        pairs = table[[column, _MARGINS[column]]].to_numpy()
        shown[label] = [wording.interval(v, m, "+" * (column == "gain")) for v, m in pairs]

    counts = " to ".join(map(str, sorted({table["draws"].min(), table["draws"].max()})))
    caption = f"Means over {counts} {draws}, each with its own {CONFIDENCE:.0%} Student interval."
    caption += " Differences are paired." * ("gain" in labels)
    if counts == "1":
        caption = "One run each. For intervals, sweep the seed or raise replicates."
    figure, sign = None, 1 if percent else -1
    finding = _comparison(table, first, sign)
    if len({tuple(sweep.compared(variant)) for variant in sweep.grid.variants}) == 1:
        figure = _figure(table, labels) if table["setting"].nunique() <= _MOST_DRAWN else None
        whole = table[table["whole"]]  # the others' means are of the runs that survived
        if not finding and len(whole) > 1:
            best = shown.loc[(sign * whole["mean"]).idxmax()]
            where = ", ".join(filter(None, best[["variant", "setting"]]))
            finding = f"The best {name} is {best[labels['mean']]}{'%' * percent}, with {where}."
    shown = shown.loc[:, (shown != "").any()]
    return [Illustration("Outcomes", figure, caption, shown, data, finding)]


def _setting(sweep: SweepFolder, row: dict[str, Any]) -> str:
    values = {key.rpartition(".")[2]: row[key] for key in sweep.compared(row["variant"])}
    return ", ".join(f"{k} = {v:{'g' * isinstance(v, float)}}" for k, v in values.items())


def _spent(epsilon: float) -> str:
    return wording.rounded(epsilon, math.ceil) if math.isfinite(epsilon) else "not private"


def _figure(table: pd.DataFrame, labels: dict[str, str]) -> Figure:
    with panels(len(labels)) as (figure, axes):
        for panel, (column, label) in zip(axes, labels.items(), strict=True):
            _points(panel, table, column, _MARGINS[column])
            panel.set(ylabel=literal(label))
            if column == "gain":
                panel.axhline(0, color="black", lw=1)
    return figure


def _points(panel: Axes, table: pd.DataFrame, value: str, margin: str) -> None:
    settings, variants = list(table["setting"].unique()), table["variant"].unique()
    shifts = (np.arange(len(variants)) - (len(variants) - 1) / 2) * 0.6 / len(variants)
    looks = zip(cycle(sns.color_palette("colorblind")), cycle("osD^vP"))
    for variant, shift, (color, marker) in zip(variants, shifts, looks, strict=False):
        rows = table[table["variant"] == variant]
        x = rows["setting"].map(settings.index) + shift
        style = {"color": color, "marker": marker, "ls": "", "capsize": 3}
        panel.errorbar(x, rows[value], rows[margin], label=literal(variant), **style)
    names = [literal(setting).replace(", ", "\n") for setting in settings]
    panel.set_xticks(range(len(names)), names, rotation=90 * (len(names) > 6))
    panel.set(xlabel="setting", xlim=(-0.5, len(names) - 0.5))
    panel.grid(False, axis="x")


def _comparison(table: pd.DataFrame, first: str, sign: int) -> str:
    """Where each variant's interval lies wholly on one side of the first's."""
    parts = []
    for variant, rows in table.dropna(subset="gain_margin").groupby("variant", sort=False):
        better, worse = ((s * sign * rows["gain"] > rows["gain_margin"]).sum() for s in (1, -1))
        counts = {"better": better, "worse": worse, "not told apart": len(rows) - better - worse}
        said = [f"{word} in {n}" for word, n in counts.items() if n]
        parts.append(f"{variant} is {' and '.join(said)} of {len(rows)} settings")
    return f"Against {first}: {'; '.join(parts)}." if parts else ""

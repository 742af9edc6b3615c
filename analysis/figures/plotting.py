"""The look of every figure: a row of panels, colour-blind-safe colours, lines with bands."""

import base64
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterSciNotation, MaxNLocator

BLUE, ORANGE, GREEN, RED, PURPLE, _, _, GREY, *_ = sns.color_palette("colorblind")
_MOST_POINTS = 1000
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_DPI = 150


@contextmanager
def house_style() -> Iterator[None]:
    """Set the grid and the fonts for the figures that are made inside this context."""
    with (
        sns.axes_style("whitegrid"),
        sns.plotting_context("notebook", font_scale=0.85),
        rc_context({"axes.titley": 1}),  # or each drawing would measure all ticks to place a title
    ):
        yield


@contextmanager
def panels(count: int) -> Iterator[tuple[Figure, list[Axes]]]:
    """Give a figure with a row of panels, and add their legends once they are drawn."""
    with house_style():
        figure = Figure(figsize=(10.5, 4.1), layout="constrained")
        row = list(figure.subplots(1, count))
        yield figure, row
        for panel in row:
            _ground_bands(panel)
            _spell_powers(panel)
            if panel.get_legend_handles_labels()[0]:
                panel.legend(
                    loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False
                )


@contextmanager
def two_panels() -> Iterator[tuple[Figure, Axes, Axes]]:
    with panels(2) as (figure, (left, right)):
        yield figure, left, right


class _Powers(LogFormatterSciNotation):
    """Labels such as 2×10⁻³ in plain text, which is many times quicker to set than a formula."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        label = super().__call__(x, pos)
        if not (power := re.fullmatch(r"\$\\mathdefault\{(.*10)\^\{(-?\d+)\}\}\$", label)):
            return label
        return power[1].replace("\\times", "×") + power[2].translate(_RAISED)


def _spell_powers(panel: Axes) -> None:
    for axis in panel.xaxis, panel.yaxis:
        if isinstance(axis.get_major_formatter(), LogFormatterSciNotation):
            axis.set_major_formatter(_Powers())
        if isinstance(axis.get_minor_formatter(), LogFormatterSciNotation):
            axis.set_minor_formatter(_Powers())


def _ground_bands(panel: Axes) -> None:
    """A band that reaches 0 goes to the foot of a logarithmic axis, which would else tear it."""
    if panel.get_yscale() == "log":
        foot, _ = panel.set_ylim(panel.get_ylim())
        for band in (c for c in panel.collections if isinstance(c, PolyCollection)):
            for path in band.get_paths():
                heights = np.asarray(path.vertices)[:, 1]
                heights[heights <= 0] = foot


def by_round(
    panel: Axes,
    table: pd.DataFrame | Iterable[pd.DataFrame],
    column: str,
    band: Literal["error", "spread"] | None = "error",
    **style: Any,
) -> None:
    """The column's mean against the round, within two standard errors or the middle 80%.

    A long table may come in parts that share no round.
    """

    def summed_up(rows: pd.DataFrame) -> pd.DataFrame:
        groups = rows[column].where(np.isfinite(rows[column])).groupby(rows["round"] + 1)
        low = high = mean = groups.mean()
        if band == "spread":
            low, high = groups.quantile(0.1), groups.quantile(0.9)
        elif band == "error":
            margin = 2 * groups.sem()
            low, high = mean - margin, mean + margin
        return pd.DataFrame({"mean": mean, "low": low, "high": high})[mean.notna()]

    found = pd.concat(map(summed_up, [table] if isinstance(table, pd.DataFrame) else table))
    mean = found["mean"].rename(column)
    shown = slice(None, None, -(1 + len(mean) // _MOST_POINTS))  # thinned, keeping the last round
    if len(mean):
        marker = "o" if len(mean) < 10 else None
        sns.lineplot(
            mean.iloc[shown], estimator=None, marker=marker, ax=panel, legend=False, **style
        )
    if len(mean) and band:
        edges = (mean.index[shown], found["low"].iloc[shown], found["high"].iloc[shown])
        panel.fill_between(*edges, color=style["color"], alpha=0.2, lw=0)
    panel.set_xlabel("round")
    panel.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )


def log_scale(panel: Axes) -> None:
    """A logarithmic y axis, if there is anything positive to put on it."""
    if any((np.asarray(line.get_ydata()) > 0).any() for line in panel.lines):
        panel.set_yscale("log", nonpositive="mask")


def literal(text: str) -> str:
    """A user's text as a label. Matplotlib reads $…$ as a formula, and hides _name in a legend."""
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + text.replace("$", r"\$")


def freeze_layout(figure: Figure) -> None:
    """Lay the figure out now and never again: that takes longer than drawing it in any format."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)


def shown_in_notebooks(figure: Figure) -> Figure:
    """Let a notebook draw the figure, which it does by itself only once pyplot has drawn one."""

    def as_png() -> bytes:
        figure.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()

    vars(figure)["_repr_png_"] = as_png
    return figure


def data_uri(figure: Figure) -> str:
    figure.set_dpi(_DPI)  # so that the drawing can reuse the layout's measurements of text
    freeze_layout(figure)
    image = io.BytesIO()
    lossless = {"lossless": True, "method": 1, "quality": 20}  # as fast as PNG, at half its size
    figure.savefig(image, format="webp", dpi=_DPI, pil_kwargs=lossless)
    return "data:image/webp;base64," + base64.b64encode(image.getvalue()).decode()

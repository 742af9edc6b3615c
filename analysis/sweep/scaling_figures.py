"""The scaling laws of a sweep, and the floor that bias leaves, as figures and tables."""

from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedbound.analysis import wording
from fedbound.analysis.figures.illustration import Illustration
from fedbound.analysis.figures.plotting import BLUE, GREEN, ORANGE, RED, literal
from fedbound.analysis.sweep.folder import SweepFolder
from fedbound.analysis.sweep.panels import logarithmic, panels, set_ticks
from fedbound.analysis.sweep.results import MEASURES
from fedbound.analysis.sweep.scaling import CONFIDENCE, Estimate, Series, series

_SPANS = "mean", "floor"
_LINES = {
    "exact": ("exact prediction", "black", "-"),
    "repaired": ("repaired theorem", GREEN, "--"),
    "eq28": ("Eq. 28's bracket", RED, ":"),
    "bias": ("measured bias ‖b‖²", ORANGE, "-."),
}
_PREDICTIONS = "exact", "repaired", "eq28"
_BIASING = {"protocol.clip_norm": "clipping", "protocol.sparsity": "the mask"}
_ANSWERS = {True: "yes", False: "no", None: "cannot tell"}


def illustrate_scaling(sweep: SweepFolder) -> list[Illustration]:
    found = list(series(sweep, list(MEASURES)))
    if not found:
        return []
    return [_exponents(found, sweep.draw), *(_figure(found, span) for span in _SPANS)]


def _fits(found: list[Series]) -> pd.DataFrame:
    """For each axis and span, the observed exponent with its interval, and the predicted ones."""
    rows = []
    for span, one in product(_SPANS, found):
        value, margin = map(float, one.exponent(f"observed_{span}"))
        fitted = {"observed": value, "margin": margin}
        predicted = {name: float(one.exponent(f"{name}_{span}").value) for name in _PREDICTIONS}
        straight = one.is_power_law(f"observed_{span}")
        rows.append({"of": span, "axis": one.name, **fitted, "power_law": straight, **predicted})
    return pd.DataFrame(rows)


def _exponents(found: list[Series], draw: str) -> Illustration:
    fits = _fits(found)
    shown = pd.DataFrame(
        {
            "‖∇f‖²": fits["of"],
            "against": fits["axis"],
            "observed": [
                wording.interval(v, m) for v, m in fits[["observed", "margin"]].to_numpy()
            ],
            "power law": [_ANSWERS[straight] for straight in fits["power_law"]],
            **{_LINES[name][0]: fits[name].round(2) + 0 for name in _PREDICTIONS},
        }
    ).dropna(axis=1, how="all")
    moving = [one.name for one in found if not one.settled]
    floors = fits[(fits["of"] == "floor") & fits["power_law"].eq(True) & ~fits["axis"].isin(moving)]
    laws = ", ".join(f"{shown['observed'][k]} in {axis}" for k, axis in floors["axis"].items())
    caption = (
        "Exponents: the slopes of straight lines on logarithmic axes. The floor is ‖∇f‖² over the "
        f"second half of the rounds. ± is a {CONFIDENCE:.0%} interval from the {draw}s. Where "
        "there is no power law, a slope holds for the range as a whole and for no part of it. "
        "It takes three values to tell. Each prediction is fitted over the same points."
    )
    if any(one.pooled for one in found):
        caption += " Each axis is a geometric mean over the others."
    if moving:
        caption += f" Along {', '.join(moving)}, some runs had not reached their floor."
    finding = f"The floor of ‖∇f‖² scales with the exponents {laws}." * bool(laws)
    return Illustration("Scaling laws", None, caption, shown, fits, finding)


def _figure(found: list[Series], span: str) -> Illustration:
    tables = []
    with panels(len(found)) as (figure, axes):
        for one, panel in zip(found, axes, strict=True):
            levels = {
                name: one.level(f"{name}_{span}")
                for name in ("observed", *_LINES)
                if f"{name}_{span}" in one.values
            }
            _draw(panel, one, levels)
            panel.set(xlabel=literal(one.name), ylabel=f"‖∇f‖², {span}")
            columns = {name: np.exp(level.value) for name, level in levels.items()}
            tables.append(pd.DataFrame({"axis": one.name, "value": one.x, **columns}))
    caption = (
        f"Bands are {CONFIDENCE:.0%} intervals. Eq. 28 hides a constant, so only its slope counts; "
        "it is about ᾱ‖∇f‖², which is ‖∇f‖² where nothing is clipped."
    )
    if span == "mean":
        return Illustration(
            "Mean gradient along each axis", figure, caption, data=pd.concat(tables)
        )
    finding = " ".join(filter(None, map(_bias_floor, found)))
    caption += (
        " A bound's floor leaves out its term in 1/T, so a run that is still descending can lie "
        "above it."
    )
    return Illustration(
        "The floor along each axis", figure, caption, data=pd.concat(tables), finding=finding
    )


def _draw(panel: Axes, one: Series, levels: dict[str, Estimate]) -> None:
    observed, margin = np.exp(levels["observed"])
    panel.plot(one.x, observed, color=BLUE, marker="o", ms=8, lw=1, label="observed")
    panel.fill_between(one.x, observed / margin, observed * margin, color=BLUE, alpha=0.2, lw=0)
    for name, (label, color, dashes) in _LINES.items():
        line = np.exp(levels[name].value) if name in levels else np.nan
        # A bias far below the floor is noise around 0, and would only stretch the axis.
        if np.any(line > observed * (0.05 if name == "bias" else 0)):
            panel.plot(one.x, line, color=color, ls=dashes, lw=1.6, label=label)
    if np.isfinite(observed).any():
        logarithmic(panel, np.nanmax(observed))
    set_ticks(panel, one.x)


def _bias_floor(one: Series) -> str:
    """A sentence, if the axis's strongest clip or mask leaves a floor that is mostly bias."""
    if one.key not in _BIASING:
        return ""
    floor, bias = (np.exp(one.level(f"{name}_floor").value) for name in ("observed", "bias"))
    most, least = (0, -1) if one.key == "protocol.clip_norm" else (-1, 0)
    if not (bias[most] > floor[most] / 2 and floor[most] > 2 * floor[least]):
        return ""
    key = one.key.rpartition(".")[2]
    return (
        f"At {key} = {one.x[most]:g}, {_BIASING[one.key]} leaves ‖∇f‖² at {floor[most]:.2g}, "
        f"against {floor[least]:.2g} at {one.x[least]:g}; the bias is {bias[most]:.2g}, and Eq. 28 "
        "has no term for it."
    )

"""A run's gradient against the exact prediction, and against the bounds."""

import math
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedbound import theory
from fedbound.analysis.diagnosis import predictions
from fedbound.analysis.diagnosis.sharp import sharp, too_sparse
from fedbound.analysis.figures.illustration import Illustration
from fedbound.analysis.figures.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    by_round,
    log_scale,
    two_panels,
)
from fedbound.analysis.wording import number
from fedbound.checks.exact.band import Band
from fedbound.checks.judging.statistics import FEWEST_DRAWS
from fedbound.checks.papers.blur_lus.convergence import eq27
from fedbound.checks.papers.blur_lus.repaired import theorem2_repaired
from fedbound.sim.store.folder import RunFolder

TERM_COLORS = {"optimisation": GREY, "bias": ORANGE, "sampling": PURPLE, "privacy_noise": RED}
_DASHES = {"optimisation": "-", "bias": "--", "sampling": "-.", "privacy_noise": ":"}
_DECADES = 3  # how far below the smallest total a term is still shown


def exact_figure(run: RunFolder) -> list[Illustration]:
    """Nothing, unless the objective is quadratic."""
    if run.config.objective is None or run.config.objective.shape != "quadratic":
        return []
    title = "The exact prediction"
    table, reason, floor, band, _ = predictions.exact(run)
    if table is None or floor is None:
        return [Illustration(title, None, f"There is none for this run: it {reason}.")]
    shown = table.iloc[:-1]
    with two_panels() as (figure, left, right):
        by_round(left, shown, "observed_grad_sq", None, color=BLUE, lw=3, label="observed")
        by_round(left, shown, "grad_sq", None, color="black", lw=1, label="predicted")
        _terms(left, shown, None)
        left.set(title="E‖∇f‖², and the prediction's terms", ylabel="E‖∇f‖²")
        log_scale(left)
        _fill(left, shown, shown["observed_grad_sq"], shown["grad_sq_margin"])
        _cut_below(left, shown["grad_sq"])
        _ratio(right, shown, band)
    last = shown.dropna(subset="observed_grad_sq").tail(1) if band else shown.tail(1)
    finding = (
        f"In round {last['round'].item() + 1} the exact prediction of E‖∇f‖² is "
        f"{last['grad_sq'].item():.3g}"
    )
    if band is not None:
        finding += f", and {last['observed_grad_sq'].item():.3g} was observed{_agreement(band)}"
    settles = f", and settles at {floor.total:.3g}" * bool(np.isfinite(floor.total))
    in_turn = " and the order of the clients' turns" * (run.config.protocol.sampler != "uniform")
    caption = (
        f"The prediction uses the config alone{settles}. Its terms add up to it exactly; the bias "
        f"is client drift{in_turn}, and is not drawn while it is negative."
    )
    if band is None:
        caption += " Nothing was observed, since no round was measured."
    elif band.sampled and band.draws >= FEWEST_DRAWS:
        caption += " The band is Student's, at 99.9% for all rounds and for f and ‖∇f‖² at once."
    floors = pd.DataFrame(
        {
            "term": [*(name.replace("_", " ") for name in floor), "total"],
            "final model": [*table[list(floor)].iloc[-1], table["grad_sq"].iloc[-1]],
            "floor": [*floor.values(), floor.total],
        }
    ).dropna(axis=1)
    return [Illustration(title, figure, caption, floors, table, f"{finding}.")]


def _agreement(band: Band) -> str:
    if band.outcome == "too few draws":
        return f"; a confidence band takes {FEWEST_DRAWS} replicates"
    rounds = f"{len(band.rounds):,} measured round{'s' * (len(band.rounds) > 1)}"
    outside = int((band.excess > band.margin).any(1).sum())
    within = f"the simultaneous band of {band.draws:,} replicates" if band.sampled else "rounding"
    if outside:
        return f"; the prediction is not within {within} in {outside:,} of the {rounds}"
    return f"; the prediction is within {within} throughout the {rounds}"


def _ratio(panel: Axes, table: pd.DataFrame, band: Band | None) -> None:
    if band is None:
        by_round(panel, table, "loss", None, color="black", lw=1, label="predicted")
        panel.set(title="E f at the start of each round", ylabel="E f")
        return
    rows = table.loc[band.rounds[band.predicted[:, 0] > 10 * band.rounding[:, 0]]]
    rows = rows.assign(error=100 * (rows["observed_grad_sq"] / rows["grad_sq"] - 1))
    by_round(panel, rows, "error", None, color=BLUE, label="observed")
    _fill(panel, rows, rows["error"], 100 * rows["grad_sq_margin"] / rows["grad_sq"], labelled=True)
    panel.axhline(0, color="black", lw=1, label="predicted")
    panel.set(title="How far the observation is off", ylabel="% of the predicted E‖∇f‖²")


def _fill(
    panel: Axes, table: pd.DataFrame, middle: pd.Series, margin: pd.Series, labelled: bool = False
) -> None:
    known = margin.notna()
    if margin.any():
        edges = table["round"][known] + 1, (middle - margin)[known], (middle + margin)[known]
        label = "simultaneous 99.9% band" if labelled else None
        panel.fill_between(*edges, color=BLUE, alpha=0.2, lw=0, label=label)


def _terms(panel: Axes, table: pd.DataFrame, band: Literal["error"] | None) -> None:
    for term, color in TERM_COLORS.items():
        if (table[term] > 0).any():
            label = term.replace("_", " ")
            by_round(panel, table, term, band, color=color, ls=_DASHES[term], label=label)


def _cut_below(panel: Axes, total: pd.Series) -> None:
    """A term that dies away, or is only rounding, would take up the whole axis."""
    if len(positive := total[(total > 0) & np.isfinite(total)]) and panel.get_yscale() == "log":
        bottom = max(panel.get_ylim()[0], positive.min() / 10**_DECADES)
        panel.set_ylim(bottom, 2 * positive.max())


def bounds_figure(run: RunFolder, s: theory.Setting) -> Illustration:
    title = "Convergence, observed and predicted"
    table = predictions.convergence(run, s)
    if table.empty:
        why = "The bounds need rounds that measure every client, and this run has none"
        return Illustration(title, None, f"{why}. To draw them, set measure_every = 1.")
    if why := too_sparse(run):
        return Illustration(title, None, why)
    means = predictions.mean_by_round(table)
    last, estimated = means.iloc[-1], predictions.estimated(run)
    # An estimate has the curvature that the run met in place of L_f, and assumes nothing of L.
    unproven = "is an estimate" if estimated else theorem2_repaired.unmet(s)
    bounds = (
        ("The repaired theorem", "repaired", "observed", GREEN, unproven),
        ("Eq. 27", "eq27", "observed_weighted", RED, eq27.unmet(s)),
        ("Eq. 28's bracket × 1", "eq28", "observed_weighted", PURPLE, "is not a bound"),
    )
    rows, findings = [], []
    with two_panels() as (figure, left, right):
        by_round(left, table, "observed", color=BLUE, lw=2.5, label="observed ‖∇f‖²")
        by_round(left, table, "observed_weighted", color=BLUE, ls=":", label="observed ᾱ‖∇f‖²")
        for name, column, observed, color, flaw in bounds:
            bound = last[column]
            if not math.isfinite(bound):
                findings.append(f"{name} does not apply: it {flaw or 'overflows'}.")
                continue
            status = flaw or ("has estimated constants" if estimated else "")
            label = name.removeprefix("The ") + " (out of scope)" * status.startswith("needs")
            label += " (estimate)" * ("estimate" in status)
            by_round(left, table, column, color=color, ls="--" if status else "-", label=label)
            ratio = bound / last[observed] if last[observed] > 0 else math.inf
            times = f" ({number(ratio, 3)} times the observed value)" * bool(ratio < 1e12)
            findings.append(
                f"{name} gives {number(bound, 3)}{times}{f', but it {status}' * bool(status)}."
            )
            quantity = "‖∇f‖²" if observed == "observed" else "ᾱ‖∇f‖²"
            rows.append((name, quantity, bound, last[observed], status or "applies"))
        if "explained" in (sharper := sharp(run, s).table):
            label = "sharper theorem" + " (estimate)" * estimated
            by_round(left, sharper, "explained", None, color="black", lw=1, label=label)
        left.set(title="Observed, and the bounds on it", ylabel="mean over the rounds so far")
        _terms(right, table, "error")
        right.set(title="The repaired theorem, term by term", ylabel="mean over the rounds so far")
        log_scale(left)
        log_scale(right)
        _cut_below(right, means[list(TERM_COLORS)].replace(np.inf, np.nan).sum(axis=1))
    observed_mean = f"Averaged over the run, ‖∇f‖² is {last['observed']:.3g}."
    return Illustration(
        title,
        figure,
        caption=" ".join([observed_mean, *findings, *_remarks(run)]),
        table=pd.DataFrame(
            rows, columns=["result", "on the mean of", "value", "observed", "status"]
        ),
        data=means.replace([np.inf, -np.inf], np.nan).dropna(axis=1, how="all"),
        finding=findings[0] if "explained" in sharper else f"{observed_mean} {findings[0]}",
    )


def _remarks(run: RunFolder) -> list[str]:
    remarks = ["Eqs. 27 and 28 are about ᾱ‖∇f‖². Eq. 28 hides its constant, which is 1 here."]
    if predictions.estimated(run):
        remarks.append(
            "No constant is proven for this model. The repaired theorem is drawn with the mean "
            "curvature that the run met along its updates and its noise, and Eq. 27 with the "
            "largest values seen."
        )
    if run.config.measure_every > 1:
        remarks.append("The means are over the measured rounds only.")
    if run.config.replicates > 1:
        remarks.append("Bands are two standard errors over the replicates.")
    return remarks

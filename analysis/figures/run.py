"""A run's figures, each with a caption computed from the same numbers."""

from typing import Any

import numpy as np

from fedbound import theory
from fedbound.analysis.diagnosis import predictions
from fedbound.analysis.figures.certified import certified_figure
from fedbound.analysis.figures.convergence import bounds_figure, exact_figure
from fedbound.analysis.figures.diagnosis import diagnosis_figure, sharp_table
from fedbound.analysis.figures.illustration import Illustration
from fedbound.analysis.figures.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    by_round,
    panels,
    two_panels,
)
from fedbound.analysis.figures.privacy import run_privacy
from fedbound.analysis.figures.state import state_figures
from fedbound.analysis.figures.updates import Updates
from fedbound.checks.exact.variant import is_linear
from fedbound.sim.measure.curves import CURVES
from fedbound.sim.store.folder import RunFolder

_TRAINING_PANELS: dict[str, dict[str, Any]] = {
    "loss": {"title": "Loss at the start of each round", "ylabel": "f"},
    "grad_norm": {"title": "Gradient at the start of each round", "ylabel": "‖∇f‖"},
    "test_accuracy": {
        "title": "Accuracy on held-out rows",
        "ylabel": "share correct",
        "ylim": (0, 1),
    },
}


def illustrate(run: RunFolder, s: theory.Setting) -> list[Illustration]:
    """Training and privacy first, then what the theory says of them."""
    with np.errstate(all="ignore"):
        lead = training_figure(run), *run_privacy(run, s)
        if s.algorithm:  # the other figures set a run against the theory of DP-FedAvg
            exact = exact_figure(run) if is_linear(run.config.protocol) else []
            return [*lead, *exact, *state_figures(run), diagnosis_figure(run, s)]
        of_paper = [
            *sharp_table(run, s),
            *exact_figure(run),
            *certified_figure(run),
            bounds_figure(run, s),
            _clip_gap(run, s),
            _noise_error(run, s),
        ]
        if run.config.on_own_data:
            of_paper = [one._replace(folded=True) for one in of_paper]
        return [*lead, diagnosis_figure(run, s), *of_paper, *state_figures(run)]


def _clip_gap(run: RunFolder, s: theory.Setting) -> Illustration:
    table = Updates(run, lambda rows: predictions.clip_gaps(rows, s))
    counted = Updates(run, lambda rows: rows.assign(clipped=rows["clip_gap"] > 0), ["clip_gap"])
    if not (total := counted.totals())["rows"]:
        return Illustration("Clip gap", None, "Every cohort was empty.")
    with two_panels() as (figure, left, right):
        by_round(left, table, "clip_gap", "spread", color=BLUE, label="observed")
        by_round(left, table, "predicted", None, color=GREEN, label="bound: τ·max‖g‖ − S")
        left.set(title="What clipping cuts off", ylabel="mean of max(0, ‖M∘u‖ − S)")
        if table.histogram(right, lambda rows: rows["masked_norm"]) * 10 >= s.S:
            right.axvline(s.S, color=RED, label=f"clip norm S = {s.S:g}")
        right.set(title="Updates before clipping", xlabel="‖M∘u‖", ylabel="updates")
    mean = total / total["rows"]
    caption = (
        f"{mean['clipped']:.0%} of the updates were longer than S = {s.S:g}, and "
        f"the mean gap is {mean['clip_gap']:.3g}. The bound uses each client's largest "
        "gradient. The band holds the middle 80% of the clients."
    )
    return Illustration("Clip gap", figure, caption, data=table.means())


def _noise_error(run: RunFolder, s: theory.Setting) -> Illustration:
    if s.noise_at == "clients":
        table = Updates(run, lambda rows: predictions.noise_errors(run.rounds, rows, s))
    else:
        table = Updates(
            run, lambda rows: predictions.noise_errors(rows, rows, s), ["noise_norm"], "rounds"
        )
    if not (total := table.totals())["predicted"]:
        return Illustration("Noise error", None, "There is no noise error to compare in this run.")
    source = "Eq. 14" if s.noise_at == "clients" else "σ²S²/P²"
    with two_panels() as (figure, left, right):
        by_round(left, table, "observed", color=BLUE, lw=2.5, label="observed")
        by_round(left, table, "predicted", None, color=ORANGE, lw=1, label=f"predicted: {source}")
        if total["clipping"]:
            by_round(left, table, "clipping", None, color=GREY, label="its clipping term")
        left.set(title="Error per coordinate", ylabel="mean square error")
        left.ticklabel_format(axis="y", scilimits=(-3, 4))
        table.histogram(right, lambda rows: rows["observed"] / rows["predicted"])
        right.axvline(1, color=ORANGE, label="predicted mean")
        right.set(title="Each error against its prediction", xlabel="observed / predicted")
        right.set(ylabel="updates" if s.noise_at == "clients" else "rounds")
    subject = (
        "How far each sent update is from the unclipped, noise-free one."
        if s.noise_at == "clients"
        else "The server's noise in the averaged update; Eq. 14 is about noise added by clients."
    )
    ratio = total["observed"] / total["predicted"]
    caption = f"{subject} In total the observed error is {ratio:.4f} times the predicted one."
    return Illustration("Noise error", figure, caption, data=table.means())


def training_figure(run: RunFolder) -> Illustration:
    """Draw the loss, the gradient's norm and, if it was taken along the way, the test accuracy."""
    rounds, note = run.rounds.dropna(subset="loss"), run.summary.sampled_curves
    if rounds.empty:
        why = "This run stored no loss by round. A new run does, if it leaves measure_every out."
        return Illustration("Training", None, why)
    curves = [*CURVES]
    tested = run.rounds.dropna(subset="test_accuracy")["round"].nunique()
    curves += ["test_accuracy"] * (tested >= min(2, len(run.tables.rounds)))
    exact = predictions.mean_by_round(predictions.measured_rows(run))
    with panels(len(curves)) as (figure, row):
        for panel, name in zip(row, curves, strict=True):
            sampled = bool(note) and name in CURVES
            label = "estimated from a sample" if sampled else None
            by_round(panel, run.rounds, name, color=BLUE, label=label)
            if sampled and len(exact):
                panel.plot(exact["round"] + 1, exact[name], "o", color=ORANGE, label="exact")
            panel.set(**_TRAINING_PANELS[name])
    caption = "Means over the replicates."
    if note:
        caption += (
            f" {note} The squared norm is corrected for the sample's variance, and is drawn as 0 "
            "where the sample cannot tell it from 0. No verdict or diagnosis rests on an estimate "
            "from this sample."
        )
    shown = rounds[["replicate", "round", *CURVES, "test_accuracy"]].dropna(axis=1, how="all")
    return Illustration("Training", figure, caption, data=predictions.mean_by_round(shown))

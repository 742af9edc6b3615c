"""What the theory predicts for a run, in tables beside what was observed."""

import weakref
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedbound import theory
from fedbound.analysis.diagnosis.curvature import curvature
from fedbound.checks.exact.band import Band, ExactPrediction, Samples
from fedbound.checks.judging.sides import OutOfScope
from fedbound.checks.judging.stored import measured_rows as measured_rows
from fedbound.checks.judging.stored import proven_setting as proven_setting
from fedbound.sim.store.folder import RunFolder
from fedbound.theory.papers.blur_lus.descent import step_noise
from fedbound.theory.papers.blur_lus.update_error import update_length

# The columns of `clients` that `clip_gaps` and `noise_errors` read.
OF_UPDATES = "update_norm", "masked_norm", "max_grad_norm", "clip_gap", "noise_error"


class Exact(NamedTuple):
    """The exact prediction for a run, or with `table` None the reason why it has none.

    The table has a row for each `round` from 0 to T, where T is the final model. `grad_sq` and
    `loss` are the expectations at the round's start, and the four terms add up to `grad_sq`. Each
    has an `observed_` mean and a `_margin`, which are NaN where the run was not measured.
    """

    table: pd.DataFrame | None
    reason: str = ""
    floor: theory.Terms | None = None  # the limit of `grad_sq`
    band: Band | None = None
    overshoots: bool = False  # from the middle of the run on


def estimated(run: RunFolder) -> bool:
    """Whether the problem lacks proven constants, as a network does."""
    return run.summary.constants.get("L") is None


_exact_by_id: dict[int, Exact] = {}


def exact(run: RunFolder) -> Exact:
    """Return the run's exact prediction. Figures and the diagnosis share it, so do not alter it."""
    if id(run) not in _exact_by_id:
        _exact_by_id[id(run)] = _predicted(run)
        weakref.finalize(run, _exact_by_id.pop, id(run))
    return _exact_by_id[id(run)]


def _predicted(run: RunFolder) -> Exact:
    try:
        forecast = ExactPrediction.stored(run.config, proven_setting(run), run.rounds)
    except OutOfScope as reason:
        return Exact(None, str(reason))
    terms, loss, floor = forecast.prediction
    table = pd.DataFrame({"round": range(len(loss)), "grad_sq": terms.total, "loss": loss, **terms})
    measured = measured_rows(run)
    band = forecast.band(Samples.stored(measured)) if len(measured) else None
    for k, name in enumerate(("grad_sq", "loss")):
        table[f"observed_{name}"] = table[f"{name}_margin"] = np.nan
        if band is not None:
            table.loc[band.rounds, f"observed_{name}"] = band.observed[:, k]
            if band.outcome != "too few draws":
                table.loc[band.rounds, f"{name}_margin"] = band.margin[:, k]
    return Exact(table, "", floor, band, forecast.overshoots((len(loss) - 1) // 2))


def convergence(run: RunFolder, s: theory.Setting) -> pd.DataFrame:
    """Both sides of the repaired theorem and of Eqs. 27 and 28, for each prefix of each replicate.

    Means over rounds are over the measured ones, so they are estimates if measure_every > 1.
    Eq. 28 is its bracket, with the constant 1. Without proven constants the repaired theorem
    takes the curvature that the run met, since L·d overstates a network's trace by far.
    """
    rounds = measured_rows(run)
    rounds = rounds.assign(
        grad_sq=rounds["grad_norm"] ** 2, weighted=rounds["alpha_mean"] * rounds["grad_norm"] ** 2
    )
    replicates = rounds.groupby("replicate")
    summed = replicates[["grad_sq", "weighted", "bias_sq", "variance", "alpha_mean"]].cumsum()
    means = summed.div(replicates.cumcount() + 1, axis=0)
    first_loss = replicates["loss"].transform("first")
    prefixes = replace(s, T=rounds["round"] + 1)
    met = curvature(rounds, s)._asdict() if estimated(run) else {}
    repaired = theory.theorem2_repaired(
        replace(prefixes, **met),
        first_loss=first_loss,
        bias_sq=means["bias_sq"],
        variance=means["variance"],
    )
    printed = theory.eq27(
        prefixes, loss_drop=first_loss - rounds["next_loss"], alpha_mean=means["alpha_mean"]
    )
    return rounds[["replicate", "round"]].assign(
        observed=means["grad_sq"],
        observed_weighted=means["weighted"],
        repaired=repaired.total,
        eq27=printed.total,
        eq28=theory.eq28(prefixes).total,
        **repaired,
    )


def mean_by_round(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns="replicate").groupby("round", as_index=False).mean()


def clip_gaps(clients: pd.DataFrame, s: theory.Setting) -> pd.DataFrame:
    """Each update's clip gap, and the most that its own gradients allow."""
    longest = update_length(s, largest_gradient=clients["max_grad_norm"])
    return clients[["replicate", "round", "update_norm", "masked_norm", "clip_gap"]].assign(
        predicted=np.maximum(0, longest - s.S)
    )


def noise_errors(rounds: pd.DataFrame, clients: pd.DataFrame, s: theory.Setting) -> pd.DataFrame:
    """Eq. 14's sides for each update; with server noise, the mean square of each round's."""
    if s.noise_at == "server":
        observed = rounds["noise_norm"] ** 2 / s.d
        return rounds[["replicate", "round"]].assign(
            observed=observed, predicted=step_noise(s) / s.d, clipping=0.0
        )
    rows = clients.merge(rounds[["replicate", "round", "cohort_size"]])
    terms = theory.eq14(s, norm=rows["masked_norm"], cohort_size=rows["cohort_size"])
    return rows[["replicate", "round"]].assign(
        observed=rows["noise_error"], predicted=terms.total, clipping=terms["clipping"]
    )

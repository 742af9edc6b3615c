"""What the theory predicts for a run, in tables beside what was observed."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedbound import theory
from fedbound.sim.folder import RunFolder
from fedbound.theory.descent import step_noise
from fedbound.theory.update_error import update_length


def convergence(run: RunFolder, s: theory.Setting) -> pd.DataFrame:
    """Both sides of the repaired theorem and of Eq. 27, for each prefix of each replicate.

    Means over rounds are over the measured ones, so they are estimates if measure_every > 1.
    """
    rounds = run.rounds.dropna(subset="grad_norm")
    rounds = rounds.assign(
        grad_sq=rounds["grad_norm"] ** 2, weighted=rounds["alpha_mean"] * rounds["grad_norm"] ** 2
    )
    replicates = rounds.groupby("replicate")
    summed = replicates[["grad_sq", "weighted", "bias_sq", "variance", "alpha_mean"]].cumsum()
    means = summed.div(replicates.cumcount() + 1, axis=0)
    first_loss = replicates["loss"].transform("first")
    prefixes = replace(s, T=rounds["round"] + 1)
    repaired = theory.theorem2_repaired(
        prefixes, first_loss=first_loss, bias_sq=means["bias_sq"], variance=means["variance"]
    )
    printed = theory.eq27(
        prefixes, loss_drop=first_loss - rounds["next_loss"], alpha_mean=means["alpha_mean"]
    )
    return rounds[["replicate", "round"]].assign(
        observed=means["grad_sq"],
        observed_weighted=means["weighted"],
        repaired=repaired.total,
        eq27=printed.total,
        **repaired,
    )


def clip_gaps(run: RunFolder, s: theory.Setting) -> pd.DataFrame:
    """Each update's clip gap, and the most that its own gradients allow."""
    longest = update_length(s, largest_gradient=run.clients["max_grad_norm"])
    return run.clients[["replicate", "round", "update_norm", "masked_norm", "clip_gap"]].assign(
        predicted=np.maximum(0, longest - s.S)
    )


def noise_errors(run: RunFolder, s: theory.Setting) -> pd.DataFrame:
    """Eq. 14's sides for each update; with server noise, the mean square of each round's."""
    if s.noise_at == "server":
        observed = run.rounds["noise_norm"] ** 2 / s.d
        rounds = run.rounds[["replicate", "round"]]
        return rounds.assign(observed=observed, predicted=step_noise(s) / s.d, clipping=0.0)
    rows = run.clients.merge(run.rounds[["replicate", "round", "cohort_size"]])
    terms = theory.eq14(s, norm=rows["masked_norm"], cohort_size=rows["cohort_size"])
    return rows[["replicate", "round"]].assign(
        observed=rows["noise_error"], predicted=terms.total, clipping=terms["clipping"]
    )

"""What E‖∇f‖² is made of in the second half of a run.

With m the mean update, b = m/τ + ∇f and c = η_g τ, a round's expected change in f gives

    c‖∇f‖² = (the fall in f) + c⟨∇f, b⟩ + (what m, the sampling and the noise cost in curvature)

These are the repaired theorem's terms before its inequalities, which double all but the bias and
put worst cases for the curvature and f*. The bias is the theorem's ‖b‖², which is ⟨∇f, b⟩ once
the model has settled; until then the terms add up to a little less or more than ‖∇f‖².
"""

from typing import Literal, NamedTuple

import pandas as pd

from fedbound.analysis.diagnosis import predictions
from fedbound.analysis.diagnosis.curvature import has_causes, second_order_costs
from fedbound.sim.measure.quantity import training_error
from fedbound.sim.store.folder import RunFolder
from fedbound.theory import Setting

TERMS = ("optimisation", "bias", "sampling", "privacy_noise")
BIAS_PARTS = ("clip", "mask", "blur", "drift")

Method = Literal["exact", "measured", "rough"]


class Split(NamedTuple):
    method: Method
    first: int  # round
    last: int
    # A row for each replicate, or one if exact: `total`, TERMS, and the BIAS_PARTS that can act.
    table: pd.DataFrame
    overshoots: bool  # the mean step passes the lowest point on its line
    aligned: float = 0  # cos² of the angle between m and −∇f; near 1, the bias only shortens steps
    rising: bool = False  # the loss; where it is measured, the optimisation term shows that


def active_bias_parts(run: RunFolder, s: Setting) -> list[str]:
    """The others are 0 but for rounding and, for drift, minibatch noise."""
    clipped = run.rounds["clip_fraction"].any() or (run.rounds["alpha_mean"] < 1).any()
    acts = clipped, s.kappa < 1, s.lam > 0 and s.Q > 1, s.Q > 1
    return [name for name, can in zip(BIAS_PARTS, acts, strict=True) if can]


def late_rounds(run: RunFolder) -> pd.DataFrame:
    """The measured rounds of the second half, or failing that the last measured one."""
    measured = predictions.measured_rows(run)
    half = (run.rounds["round"].max() + 1) // 2
    return measured[measured["round"] >= min(half, measured["round"].max())]


def split(run: RunFolder, s: Setting) -> Split | None:
    """None if the run was not measured and has no exact prediction."""
    rounds, exact = late_rounds(run), predictions.exact(run)
    if exact.table is None:
        return None if rounds.empty else _measured(run, rounds, s)
    late = exact.table.iloc[(len(exact.table) - 1) // 2 : -1]
    table = late[list(TERMS)].mean().to_frame().T.assign(total=late["grad_sq"].mean())
    if s.Q > 1:
        table["drift"] = table["bias"]
    first, last = int(late["round"].min()), int(late["round"].max())
    rising = bool(exact.table["loss"].iloc[-1] > late["loss"].iloc[0])
    return Split("exact", first, last, table, exact.overshoots, rising=rising)


def _measured(run: RunFolder, rounds: pd.DataFrame, s: Setting) -> Split:
    first, last = int(rounds["round"].min()), int(rounds["round"].max())
    update_cost, noise_cost = second_order_costs(rounds, s)
    replicates = rounds.assign(
        total=rounds["grad_norm"] ** 2, update_cost=update_cost, noise_cost=noise_cost
    ).groupby("replicate")
    mean = replicates.mean()
    rounding = training_error(run.config.dtype, 1) * mean["loss_scale"].mean()

    def in_gradient_units(cost: pd.Series) -> pd.Series:
        return cost / s.c if cost.mean() > rounding else 0 * cost

    # The update's cost belongs to the mean and to the sampling as their squared lengths do.
    length = (rounds["aggregate_norm"] ** 2).mean()
    sampled = min(1, max(0, rounds["variance"].mean() / length)) if length else 0
    update = in_gradient_units(mean["update_cost"])
    fall = (replicates["loss"].first() - replicates["next_loss"].last()) / (last - first + 1)
    resolved = s.c * mean["total"].mean() > rounding
    table = pd.DataFrame(
        {
            "optimisation": fall / s.c if resolved else mean["total"] - mean["bias_sq"],
            "sampling": sampled * update,
            "privacy_noise": in_gradient_units(mean["noise_cost"]),
        }
    )
    # A mean step of moderate length only magnifies whatever displaces the model.
    mean_step, displacing = (1 - sampled) * update, table.mean().clip(lower=0).sum()
    aligned = _aligned(rounds)  # 0 if the mean step starts uphill, which is bias and no overshoot
    overshoots = bool(aligned and mean_step.mean() > displacing)
    if overshoots:
        table["optimisation"] += mean_step
    elif displacing:
        table *= 1 + mean_step.mean() / displacing
    parts = active_bias_parts(run, s)
    table = table.assign(total=mean["total"], bias=mean["bias_sq"] if parts else 0.0)
    method: Method = "measured" if has_causes(rounds) else "rough"
    if method == "measured":
        table = table.assign(**{name: mean[f"{name}_bias"] for name in parts})
    return Split(method, first, last, table, overshoots, aligned)


def _aligned(rounds: pd.DataFrame) -> float:
    descent = -(rounds["even_alignment"] + rounds["uneven_alignment"]).mean()
    lengths = (rounds["mean_update_norm"] ** 2).mean() * (rounds["grad_norm"] ** 2).mean()
    return float(descent**2 / lengths) if descent > 0 and lengths else 0.0

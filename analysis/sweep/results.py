"""A sweep's table: a row for each point and replicate."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedbound import theory
from fedbound.analysis.diagnosis import predictions
from fedbound.analysis.diagnosis.diagnose import diagnose
from fedbound.analysis.sweep.grid import Grid, Point
from fedbound.checks.papers.blur_lus.repaired import theorem2_repaired
from fedbound.sim.store.folder import SCORES, RunFolder, read_final

MEASURES = {
    "epsilon": "ε of this run alone; infinite without noise",
    "delta": "its δ",
    "noise_multiplier": "σ, as given or calibrated",
    "final_loss": "f at the last model",
    **dict.fromkeys(SCORES, "of the last model"),
    "commonest_label": "its share of the validation rows",
    "clip_fraction": "the share of a cohort that was clipped, averaged over the rounds",
    "observed_mean": "‖∇f‖², averaged over the measured rounds",
    "observed_floor": "the same over the second half of the rounds",
    "bias_floor": "‖b‖² over that half",
    "repaired_mean": "the repaired theorem, where its constants are proven and its assumptions met",
    "repaired_floor": "its terms that do not fall with T, measured over the second half",
    "eq28_mean": "Eq. 28's bracket",
    "eq28_floor": "its terms that do not fall with T",
    "exact_mean": "the exact prediction of `observed_mean`, where there is one",
    "exact_floor": "the same of `observed_floor`",
}
# Tables that were written before these were measured lack them.
OPTIONAL = {*SCORES, "commonest_label"} - {"test_accuracy", "validation_accuracy"}
UNSEEN_IN_TUNING = [name for name in SCORES if name.startswith("test_")]
TEXTS = {
    "adjacency": "of its ε",
    "accountant": "of its ε",
    "largest_part": "what holds the run back, by its [diagnosis](commands.md#the-diagnosis)",
}


class Outcome(NamedTuple):
    point: Point
    folder: str  # inside the sweep's
    rows: pd.DataFrame | str  # its `measures`, or why it has none


def measures(run: RunFolder) -> pd.DataFrame:
    """A finished run's MEASURES and TEXTS, by replicate."""
    summary, s = run.summary, predictions.proven_setting(run)
    every = run.rounds.groupby("replicate")
    found = {
        "epsilon": every["epsilon"].max(),
        "delta": summary.delta,
        "noise_multiplier": s.sigma,
        "commonest_label": summary.baseline.get("validation_accuracy"),
        "clip_fraction": every["clip_fraction"].mean(),
        **(_convergence(run, s) if run.config.measure_every else {}),
    }
    final = read_final(run.path).set_index("replicate").rename(columns={"loss": "final_loss"})
    numbers = final.assign(**found).reindex(columns=list(MEASURES)).astype(float)
    texts = summary.adjacency, summary.accountant, diagnose(run, s).cause or ""
    return numbers.assign(**dict(zip(TEXTS, texts, strict=True))).reset_index()


def _convergence(run: RunFolder, s: theory.Setting) -> dict[str, Any]:
    rounds = predictions.measured_rows(run)
    rounds = rounds.assign(observed=rounds["grad_norm"] ** 2)
    first_loss = rounds.groupby("replicate")["loss"].first()
    exact = predictions.exact(run).table
    found: dict[str, Any] = {}
    for span, start in ("mean", 0), ("floor", s.T // 2):
        rows = rounds[rounds["round"] >= start]
        means = rows.groupby("replicate")[["observed", "bias_sq", "variance"]].mean()
        bounds = {} if s.algorithm else {"eq28": theory.eq28(s)}
        if theorem2_repaired.unmet(s) is None:
            bounds["repaired"] = theory.theorem2_repaired(
                s, first_loss=first_loss, bias_sq=means["bias_sq"], variance=means["variance"]
            )
        for name, terms in bounds.items():
            if span == "floor":
                del terms["optimisation"]
            found[f"{name}_{span}"] = terms.total
        found |= {f"observed_{span}": means["observed"], f"bias_{span}": means["bias_sq"]}
        if exact is not None and len(rows):
            found[f"exact_{span}"] = exact["grad_sq"][rows["round"].unique()].mean()
    return found


def _keys(grid: Grid) -> list[str]:
    return list(dict.fromkeys([*grid.swept, "seed"]))


def columns(grid: Grid) -> list[str]:
    return ["point", "variant", *_keys(grid), "replicate", *MEASURES, *TEXTS, "folder", "error"]


def table(grid: Grid, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """A point that failed has its rows too, with its `error` and no measures."""
    points = pd.DataFrame(
        {
            "point": range(len(outcomes)),
            "variant": [point.variant for point, _, _ in outcomes],
            **{key: _column(grid, [o.point for o in outcomes], key) for key in _keys(grid)},
            "folder": [folder for _, folder, _ in outcomes],
            "error": [rows if isinstance(rows, str) else "" for _, _, rows in outcomes],
        }
    )
    measured = [
        (_empty(point) if isinstance(rows, str) else rows).assign(point=k)
        for k, (point, _, rows) in enumerate(outcomes)
    ]
    return points.merge(pd.concat(measured))[columns(grid)]


def _empty(point: Point) -> pd.DataFrame:
    replicates = point.config.replicates if point.config else 1
    blanks = dict.fromkeys(MEASURES, np.nan) | dict.fromkeys(TEXTS, "")
    return pd.DataFrame({"replicate": range(replicates), **blanks})


def _value(grid: Grid, point: Point, key: str) -> Any:
    """As the run had it, which for a key that its variant leaves alone may be the default."""
    if point.config is None:
        return (grid.base | point.values).get(key, 0 if key == "seed" else None)
    value: Any = point.config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def _text(value: Any) -> str:
    return json.dumps(value, default=lambda table: table.model_dump(exclude_defaults=True))


def _column(grid: Grid, points: list[Point], key: str) -> pd.Series:
    """Numbers if all the valid values are, and otherwise text."""
    values = [_value(grid, point, key) for point in points]
    numbers = pd.Series(
        [
            value if point.config or type(value) in (int, float) else None
            for point, value in zip(points, values, strict=True)
        ]
    )
    if pd.api.types.is_numeric_dtype(numbers):
        return numbers
    return pd.Series(
        [v if v is None else str(v) if isinstance(v, str) else _text(v) for v in values]
    )

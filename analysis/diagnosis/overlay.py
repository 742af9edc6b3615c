"""Each prediction on the chart of its observation, in TensorBoard's Custom Scalars tab."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary as Scalars
from torch.utils.tensorboard.summary import custom_scalars

from fedbound import theory
from fedbound.analysis.diagnosis import predictions
from fedbound.analysis.diagnosis.split import TERMS
from fedbound.sim.config.file import read_config
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.store.event_file import overlay_file, records
from fedbound.sim.store.folder import RunFolder, read_summary
from fedbound.sim.store.stored_tables import StoredTables
from fedbound.theory.papers.blur_lus.descent import step_noise

_PREFIX = "predictions"
_MOST_POINTS = 500
_MOST_ROWS = 1_000_000  # of rounds, so that the end of a run takes a bounded memory
_LARGEST = 1e38  # events hold finite float32 numbers
_TITLES = {
    "exact_grad_sq": "E‖∇f‖², and its exact prediction",
    "exact_loss": "E f, and its exact prediction",
    "mean_grad_sq": "Mean ‖∇f‖² so far, and the repaired theorem",
    "mean_grad_sq_by_term": "Mean ‖∇f‖² so far, and the theorem's terms",
    "mean_weighted_grad_sq": "Mean ᾱ‖∇f‖² so far, and Eqs. 27 and 28",
    "clip_gap": "Clip gap, and its bound",
    "noise_error": "Error per coordinate, and Eq. 14",
    "noise_sq": "Squared noise, and σ²S²d/P²",
}

Charts = dict[str, pd.DataFrame]  # by name: a column for each line, indexed by round


def measured_rounds(folder: Path) -> RunFolder | None:
    """The run that has just finished, if it was measured and its table of rounds is small."""
    config = read_config(folder / "config.toml")
    if not config.measure_every or config.replicates * config.protocol.rounds > _MOST_ROWS:
        return None
    summary = read_summary(folder)
    config = config.with_matrix(summary.noise_matrix)
    return RunFolder(folder, config, summary, StoredTables.of(folder))


def write_overlay(folder: Path) -> None:
    """Add or replace the run's one extra events file. Only a measured run can get one."""
    run = measured_rounds(folder)
    if run is None:
        return
    s = predictions.proven_setting(run)
    with np.errstate(all="ignore"):
        charts = _exact(run) | ({} if s.algorithm else _bounds(run, s) | _updates(run, s))
    if charts:
        write_whole(overlay_file(folder), records(list(_events(charts))))


def _exact(run: RunFolder) -> Charts:
    table = predictions.exact(run).table
    if table is None:
        return {}
    return {
        f"exact_{name}": pd.DataFrame(
            {"observed": table[f"observed_{name}"], "predicted": table[name]}
        )
        for name in ("grad_sq", "loss")
    }


def _bounds(run: RunFolder, s: theory.Setting) -> Charts:
    """A line's name says if it is no proven bound on this run."""
    means = predictions.convergence(run, s).groupby("round").mean()
    repaired = "repaired" + "_out_of_scope" * (not theory.REPAIRED_STEP.test(s))
    repaired = "repaired_estimate" if predictions.estimated(run) else repaired
    printed = "eq27" + "_out_of_scope" * (not all(a.test(s) for a in theory.THEOREM2))
    theorem = {"observed": "observed", "repaired": repaired}
    paper = {"observed_weighted": "observed", "eq27": printed, "eq28": "eq28_bracket"}
    return {
        "mean_grad_sq": means[list(theorem)].rename(columns=theorem),
        "mean_grad_sq_by_term": means[["observed", *TERMS]],
        "mean_weighted_grad_sq": means[list(paper)].rename(columns=paper),
    }


def _updates(run: RunFolder, s: theory.Setting) -> Charts:
    """Means over each round's clients, from one stretch of rounds at a time."""
    rounds, sums = run.rounds, np.zeros((5, s.T))
    for rows in (part.frame("clients", predictions.OF_UPDATES) for part in run.tables.stretches()):
        gaps = predictions.clip_gaps(rows, s)
        columns = [None, gaps["clip_gap"], gaps["predicted"]]
        if s.noise_at == "clients":
            errors = predictions.noise_errors(rounds[rounds["round"].isin(rows["round"])], rows, s)
            columns += [errors["observed"], errors["predicted"]]
        for k, values in enumerate(columns):
            sums[k] += np.bincount(rows["round"], values, s.T)
    gap, bound, noise_error, eq14 = sums[1:] / sums[0]
    charts = {"clip_gap": pd.DataFrame({"observed": gap, "bound": bound})}
    if s.noise_at == "clients":
        charts["noise_error"] = pd.DataFrame({"observed": noise_error, "eq14": eq14})
    if s.sigma:
        noise = (rounds["noise_norm"] ** 2).groupby(rounds["round"]).mean()
        charts["noise_sq"] = pd.DataFrame({"observed": noise, "predicted": step_noise(s)})
    return charts


def _events(charts: Charts) -> Iterator[Event]:
    layout: dict[str, list[object]] = {}
    by_round: dict[int, Scalars] = {}
    for chart, table in charts.items():
        tags = []
        for name, line in table.items():
            line = line[line.abs() < _LARGEST]
            tag = f"{_PREFIX}/{chart}/{name}"
            tags += [f"^{re.escape(tag)}$"] * bool(len(line))
            thinned = line.iloc[:: -(1 + len(line) // _MOST_POINTS)]  # keeps the last round
            for t, value in thinned.items():
                by_round.setdefault(t, Scalars()).value.add(tag=tag, simple_value=value)
        layout[_TITLES[chart]] = ["Multiline", tags]
    now = time.time()
    yield Event(wall_time=now, file_version="brain.Event:2")
    yield Event(wall_time=now, summary=custom_scalars({"Predicted against observed": layout}))
    for t in sorted(by_round):
        yield Event(wall_time=now, step=t, summary=by_round[t])

"""TensorBoard events from a run's rows, many rounds at once. Scalars are means over replicates."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard.summary import hparams

from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.config.assemble import name_of
from fedbound.sim.config.options import SCHEDULED
from fedbound.sim.config.run import Config, Model
from fedbound.sim.store.schema import Declared

_RESULTS = {
    "test_accuracy": "1_convergence/test_accuracy",
    "validation_accuracy": "1_convergence/validation_accuracy",
    "epsilon": "2_privacy/epsilon",
}
_LARGEST = 1e38  # events hold finite float32 numbers
_BUCKETS = 20
# All but the budgets are part of "algorithm".
_NOT_NUMBERS = {
    *("target_epsilon", "max_epsilon", "server_betas", "algorithm", "algorithm_options"),
    "noise_coefficients",
    *(f"{name}_schedule" for name in SCHEDULED),
}


def opening_events(config: Config, problem: Problem, time: float) -> list[Event]:
    """add_hparams would open a second run. These put the same data in this one."""
    metrics = dict.fromkeys(["1_convergence/loss", *_RESULTS.values()], 0.0)
    summaries = hparams(_hyperparameters(config, problem), metrics)
    version = Event(wall_time=time, file_version="brain.Event:2")
    # A TensorBoard that has read the events before a resume drops them when it sees a start.
    start = Event(wall_time=time, session_log=SessionLog(status=SessionLog.START))
    return [version, start, *(Event(wall_time=time, summary=summary) for summary in summaries)]


def round_events(
    rounds: pa.Table, clients: pa.Table, declared: Declared, times: Mapping[int, float]
) -> list[Event]:
    """One event for each round of a part: one for each value would take longer than a round."""
    steps = np.unique(rounds["round"].to_numpy()).tolist()
    events = {t: Event(step=t, wall_time=times[t]) for t in steps}
    add = {t: event.summary.value.add for t, event in events.items()}
    charted = [quantity for quantity in declared.values() if quantity.chart]
    tags = {q.name: f"{q.chart}/{q.name}" for q in charted if q.table == "rounds"}
    for name, tag in (tags | _RESULTS).items():
        if name in rounds.column_names:
            for t, mean in _ByRound.of(rounds["round"].to_numpy(), rounds[name].to_numpy()).means():
                add[t](tag=tag, simple_value=mean)
    for quantity in (q for q in charted if q.table == "clients"):
        name = quantity.name
        values = clients[name].to_numpy()
        shown = np.abs(values) < _LARGEST
        grouped = _ByRound.of(clients["round"].to_numpy()[shown], values[shown])
        for t, mean in grouped.means():
            add[t](tag=f"{quantity.chart}/mean_{name}", simple_value=mean)
        if quantity.histogram:
            for t, histogram in grouped.histograms():
                add[t](tag=f"clients/{name}", histo=histogram)
    return list(events.values())


class _ByRound(NamedTuple):
    """A column whose rows are in the order of their rounds."""

    rounds: list[int]
    starts: NDArray[np.intp]
    counts: NDArray[np.intp]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, rounds: NDArray[np.int64], values: NDArray[Any]) -> "_ByRound":
        starts = np.flatnonzero(np.diff(rounds, prepend=-1))
        counts = np.diff(starts, append=len(rounds))
        return cls(rounds[starts].tolist(), starts, counts, values.astype(np.float64))

    def means(self) -> Iterator[tuple[int, float]]:
        with np.errstate(over="ignore", invalid="ignore"):
            means = (np.add.reduceat(self.values, self.starts) / self.counts).tolist()
        return ((t, m) for t, m in zip(self.rounds, means, strict=True) if abs(m) < _LARGEST)

    def histograms(self) -> Iterator[tuple[int, dict[str, Any]]]:
        values, groups = self.values, len(self.rounds)
        low, high = (extreme.reduceat(values, self.starts) for extreme in (np.minimum, np.maximum))
        group = np.arange(groups).repeat(self.counts)
        share = (values - low[group]) / np.where(high > low, high - low, 1)[group]
        bucket = group * _BUCKETS + np.maximum(np.ceil(share * _BUCKETS).astype(np.intp) - 1, 0)
        fields = {
            "min": low,
            "max": high,
            "num": self.counts,
            "sum": np.add.reduceat(values, self.starts),
            "sum_squares": np.add.reduceat(values**2, self.starts),
            "bucket_limit": low[:, None]
            + np.outer(high - low, np.arange(1, _BUCKETS + 1) / _BUCKETS),
            "bucket": np.bincount(bucket, minlength=groups * _BUCKETS).reshape(groups, _BUCKETS),
        }
        columns = [column.astype(np.float64).tolist() for column in fields.values()]
        for t, *row in zip(self.rounds, *columns, strict=True):
            yield t, dict(zip(fields, row, strict=True))


def _hyperparameters(config: Config, problem: Problem) -> dict[str, Any]:
    """The same keys for every run, since TensorBoard drops columns that some runs lack."""
    model = Path((config.model or Model()).kind).name
    return {
        **{key: value or 0 for key, value in config.protocol if key not in _NOT_NUMBERS},
        "algorithm": name_of(config.protocol) or "none",
        "problem": config.objective.shape if config.objective else model,
        "partition": config.data.partition if config.data else "none",
        "alpha": config.data.alpha if config.data else 0,
        "hidden": ",".join(map(str, (config.model or Model()).hidden))
        if model == "mlp"
        else "none",
        "heterogeneity": config.objective.heterogeneity if config.objective else 0,
        "clients": problem.clients,
        "parameters": len(problem.start),
        "replicates": config.replicates,
        "seed": "none" if config.secret else str(config.seed),
    }

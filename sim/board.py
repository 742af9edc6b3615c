"""TensorBoard logs of a run. Scalars are means over replicates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard.summary import hparams

from fedbound.sim.config import Config, Model

_ROUND_SCALARS = {
    "loss": "1_convergence/loss",
    "grad_norm": "1_convergence/grad_norm",
    "test_accuracy": "1_convergence/test_accuracy",
    "validation_accuracy": "1_convergence/validation_accuracy",
    "epsilon": "2_privacy/epsilon",
    "noise_norm": "2_privacy/noise_norm",
    "cohort_size": "3_cohort/cohort_size",
    "clip_fraction": "3_cohort/clip_fraction",
    "discarded_count": "3_cohort/discarded_count",
    "alpha_mean": "4_population/alpha_mean",
    "alpha_spread": "4_population/alpha_spread",
    "drift": "4_population/drift",
    "bias_sq": "4_population/bias_sq",
    "variance": "4_population/variance",
}
_HISTOGRAMS = ("update_norm", "clip_gap", "noise_error")
_CLIENT_SCALARS = (*_HISTOGRAMS, "alpha", "beta", "max_grad_norm")
_LARGEST = 1e38  # events hold finite float32 numbers
_EDGES = np.arange(1, 21) / 20

Columns = Mapping[str, NDArray[Any]]


class Board:
    def __init__(self, folder: Path, config: Config, clients: int):
        self._writer = FileWriter(str(folder), max_queue=1000, flush_secs=10)
        # add_hparams would open a second run. These events put the same data in this one.
        metrics = {_ROUND_SCALARS[name]: 0.0 for name in ("loss", "test_accuracy", "epsilon")}
        for event in hparams(_hyperparameters(config, clients), metrics):
            self._writer.add_summary(event)

    def log(self, t: int, rounds: Columns, clients: Columns) -> None:
        """One event for the round: an event for each value would take longer than a small round."""
        summary = Summary()
        for name, tag in _ROUND_SCALARS.items():
            if name in rounds and abs(mean := rounds[name].mean()) < _LARGEST:
                summary.value.add(tag=tag, simple_value=mean)
        for name in _CLIENT_SCALARS:
            values = clients.get(name, np.empty(0))
            values = values[np.abs(values) < _LARGEST]
            if len(values):
                summary.value.add(tag=f"3_cohort/mean_{name}", simple_value=values.mean())
                if name in _HISTOGRAMS:
                    summary.value.add(tag=f"clients/{name}", histo=_histogram(values))
        self._writer.add_summary(summary, t)

    def close(self) -> None:
        self._writer.close()


def _histogram(values: NDArray[np.float64]) -> HistogramProto:
    low, high = values.min(), values.max()
    edges = low + (high - low) * _EDGES
    return HistogramProto(
        min=low,
        max=high,
        num=len(values),
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=edges.tolist(),
        bucket=np.bincount(edges[:-1].searchsorted(values), minlength=len(edges)).tolist(),
    )


def _hyperparameters(config: Config, clients: int) -> dict[str, Any]:
    """The same keys for every run, since TensorBoard drops columns that some runs lack."""
    return {
        **{key: value or 0 for key, value in config.protocol if key != "target_epsilon"},
        "problem": config.objective.shape if config.objective else (config.model or Model()).kind,
        "partition": config.data.partition if config.data else "none",
        "clients": clients,
        "replicates": config.replicates,
        "seed": str(config.seed),
    }

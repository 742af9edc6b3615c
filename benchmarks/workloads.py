"""The work that every contender does. This file also runs in pfl's environment."""

import json
import resource
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from contenders import peak_megabytes

ROWS, BATCH = 64, 16  # of each client
LOCAL_LR, CLIP_NORM, NOISE_MULTIPLIER = 0.05, 0.1, 1.0


class Mlp(nn.Module):
    """A user's own module, which fedbound knows nothing about."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(784, 64), nn.Linear(64, 10)

    def forward(self, rows: Tensor) -> Tensor:
        return self.output(self.hidden(rows).relu())


def small(dropout: float = 0.0) -> nn.Module:
    """A small network for W1's rows."""
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, 10))


def small_with_dropout() -> nn.Module:
    return small(0.1)


def cnn() -> nn.Module:
    convolutions = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
    dense = [nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 62)]
    return nn.Sequential(*convolutions, nn.MaxPool2d(2), *dense)


class Workload(NamedTuple):
    kind: str  # fedbound's name for the model
    module: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: int
    clients: int
    cohort_size: int
    local_steps: int

    def rows(self) -> dict[str, np.ndarray]:
        rng, count = np.random.default_rng(0), self.clients * ROWS
        return {
            "x": rng.random((count, *self.shape), dtype=np.float32),
            "y": rng.integers(self.classes, size=count),
            "client": np.arange(count) // ROWS,
        }


WORKLOADS = {
    "W1": Workload("logistic", lambda: nn.Linear(64, 10), (64,), 10, 1000, 100, 10),
    "W2": Workload("mlp", Mlp, (784,), 10, 1000, 100, 10),
    "W3": Workload("cnn", cnn, (1, 28, 28), 62, 200, 16, 5),
}


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def answer(**results: Any) -> None:
    """A contender's last line of output."""
    peak = peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))
    print(json.dumps({"peak_mb": peak, **results}))

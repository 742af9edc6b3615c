"""What the default curves add to a run: `python curves.py [NAME ...]`.

Whole calls of `fedbound.run` are timed in CPU seconds on one thread, with and without
`measure_every = 0`, in interleaved passes.
"""

import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import fedbound
from fedbound.sim.compute.allocator import keep_freed_memory
from fedbound.sim.store.folder import read_run

from with_fedbound import tables

PASSES = 3
TABLES = {"small": (3_200, 66_000, 20), "large": (50_000, 1_000_000, 50)}  # users, rows, columns
ROUNDS = {"small": 18, "large": 144, "W2": 18, "W3": 10}  # 18 and 144 have the most points


def config_of(name: str, scratch: Path) -> dict[str, Any]:
    """Return a config that leaves `measure_every` out, and write its data into `scratch`."""
    config = tables(name if name not in TABLES else "W1", {"rounds": ROUNDS[name]}, scratch)
    del config["measure_every"]
    if name in TABLES:
        (users, rows, columns), draws = TABLES[name], np.random.default_rng(0)
        x = draws.standard_normal((rows, columns), np.float32)
        y = x[:, 0] + draws.standard_normal(rows) > 0
        np.savez(scratch / "rows.npz", x=x, y=y.astype(int), client=np.arange(rows) % users)
        del config["data"]["test_fraction"]
    return config


def main(names: list[str]) -> None:
    keep_freed_memory()  # as `fedbound run` does
    torch.set_num_threads(1)
    for name in names:
        with TemporaryDirectory() as folder:
            config, seconds = config_of(name, Path(folder)), {"off": [], "default": []}
            for k in range(PASSES):
                for kind, keys in ("off", {"measure_every": 0}), ("default", {}):
                    started = time.process_time()
                    out = fedbound.run(config | keys, Path(folder, f"{kind}{k}"))
                    seconds[kind].append(time.process_time() - started)
            run = read_run(out)
            print(
                f"{name}: {median(seconds['off']):.2f} s with measure_every = 0, and "
                f"{median(seconds['default']):.2f} s with {run.rounds['loss'].count()} points, "
                f"{run.rounds['test_accuracy'].count()} accuracies, measure_every = "
                f"{run.config.measure_every} and curve_rows = {run.config.curve_rows}"
            )


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROUNDS))

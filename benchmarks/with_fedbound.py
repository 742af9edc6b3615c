"""fedbound's rate: `python with_fedbound.py WORKLOAD ROUNDS [CHANGES as JSON]`.

It times whole calls of `fedbound.run`, with accounting and logs, and takes a short run from a long
one to remove what does not grow with the rounds.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import fedbound
from fedbound.sim.compute.allocator import keep_freed_memory

from workloads import BATCH, CLIP_NORM, LOCAL_LR, NOISE_MULTIPLIER, WORKLOADS, answer

_TOP_KEYS = "engine", "block_megabytes", "seed", "measure_every"


def tables(name: str, changes: dict[str, Any], scratch: Path) -> dict[str, Any]:
    protocol = {"sampling": "fixed", "noise_at": "server", "local_lr": LOCAL_LR}
    protocol |= {"clip_norm": CLIP_NORM, "noise_multiplier": NOISE_MULTIPLIER}
    config = {"measure_every": 0, "replicates": changes.pop("replicates", 1)}
    config |= {key: changes.pop(key) for key in _TOP_KEYS if key in changes}
    if name == "W0":
        config["objective"] = {"shape": "quadratic", "dimension": 16, "clients": 64}
        return config | {"protocol": protocol | {"cohort_size": 16, "local_steps": 5} | changes}
    work = WORKLOADS[name]._replace(clients=changes.pop("clients", WORKLOADS[name].clients))
    np.savez(scratch / "rows.npz", **work.rows())
    own = changes.pop("module", None)
    config["data"] = {"source": str(scratch / "rows.npz"), "test_fraction": 0}
    config["data"]["classes"] = list(range(work.classes))
    kind = f"{Path(__file__).with_name('workloads.py')}:{own}" if own else work.kind
    config["model"] = {"kind": kind, "task": "classification"}
    protocol |= {"cohort_size": work.cohort_size, "local_steps": work.local_steps}
    return config | {"protocol": protocol | {"batch_size": BATCH} | changes}


def main(name: str, rounds: int, changes: dict[str, Any]) -> None:
    keep_freed_memory()  # as `fedbound run` does
    with TemporaryDirectory() as folder:
        whole_runs = changes.pop("whole_runs", 0)
        config = tables(name, changes, Path(folder))

        def seconds(length: int, **more: Any) -> float:
            with TemporaryDirectory() as out:
                started = time.perf_counter()
                fedbound.run(
                    config | {"protocol": config["protocol"] | {"rounds": length, **more}}, out
                )
                return time.perf_counter() - started

        seconds(1, cohort_size=2)  # imports
        if whole_runs:
            spent = sum(seconds(rounds) for _ in range(whole_runs)) / whole_runs
        else:
            spent = -seconds(1) + seconds(rounds + 1)
    updates = rounds * config["replicates"] * config["protocol"]["cohort_size"]
    answer(rate=updates / spent, seconds=spent)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]) if sys.argv[3:] else {})

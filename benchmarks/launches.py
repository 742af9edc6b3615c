"""What a round asks of a GPU, counted on torch's `meta` device: `python launches.py [--each]`.

There, reading a value raises, so the run is seeded: secret noise needs the sum on the host. Every
operation but a view or an allocation counts as one launch.
"""

import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedbound.sim.config.file import parse_config
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import Detail
from fedbound.sim.problems.binding import prepare
from fedbound.sim.problems.build import build_problem

from compare import CASES
from with_fedbound import tables

FULL_BATCH = "W1, full batch", "W1", {"batch_size": None, "local_steps": 1}


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.uploaded = self.widened = 0  # numbers from the host, and float32 ones made float64

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        on_device = any(getattr(part, "is_meta", False) for part in tree_leaves(result))
        if on_device and not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
            if (kwargs or {}).get("dtype") == torch.float64 and torch.is_tensor(args[0]):
                self.widened += args[0].numel() * (args[0].dtype == torch.float32)
            self.uploaded += args[0].numel() if name == "_to_copy" and args[0].is_cpu else 0
        return result


def counted(workload: str, changes: dict[str, Any]) -> Launches:
    with TemporaryDirectory() as folder:
        config = tables(workload, changes | {"rounds": 2, "clients": 200, "seed": 0}, Path(folder))
        parsed = parse_config(config)
        run = prepare(parsed, build_problem(parsed, device=torch.device("meta")))
    rounds = simulate(run, lambda _: Detail.BASIC)
    with torch.no_grad():
        next(rounds)
        with Launches() as launches:
            next(rounds)
    return launches


def main() -> None:
    print("| Workload | Launches a round | Numbers uploaded | Numbers made float64 |")
    print("| --- | --- | --- | --- |")
    for name, workload, changes in *((c.name, c.workload, c.changes) for c in CASES), FULL_BATCH:
        found = counted(workload, changes)
        print(f"| {name} | {found.counts.total():,} | {found.uploaded:,} | {found.widened:,} |")
        if "--each" in sys.argv:
            print(dict(found.counts.most_common()))


if __name__ == "__main__":
    main()

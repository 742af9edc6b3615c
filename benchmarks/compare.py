"""Training speed and memory, beside compiled JAX, pfl and a plain loop: `tox -e bench`.

Each measurement is a process of its own, and the contenders take turns. Absolute rates drift on a
shared machine, so a ratio is the median of the ratios within each pass.
"""

import argparse
import platform
import statistics
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import tomli_w
import torch

from contenders import command, measure
from with_fedbound import tables
from workloads import WORKLOADS, device

FULL = {"blur": 1.0, "sparsity": 0.5, "noise_at": "clients"}
# For each workload that a peer can run, the rounds that take it a few seconds.
PEER_ROUNDS = {
    "jax": {"W1": 2000, "W2": 60},
    "pfl": {"W1": 10, "W2": 6, "W3": 2},
    "loop": {"W1": 10, "W2": 6, "W3": 2},
}
MEMORY_TARGET = 1.3  # times pfl's peak


class Case(NamedTuple):
    name: str
    workload: str
    rounds: int  # enough to far outlast the start and the final loss, whose time is subtracted
    changes: dict[str, Any]
    target: float | None = None  # times JAX on a CPU
    gpu_target: float | None = None  # times the loop


CASES = [
    Case("W1", "W1", 2000, {}, 2, 100),
    Case("W2", "W2", 200, {}, 2.5, 50),
    Case("W2, own module", "W2", 200, {"module": "Mlp"}),
    Case("W2, full protocol", "W2", 60, FULL),
    Case("W3", "W3", 12, {}, None, 5),
]


class Feature(NamedTuple):
    """A round with a feature, and the round that it is held against."""

    name: str
    workload: str
    rounds: int
    changes: dict[str, Any]
    against: dict[str, Any]
    target: float


_SMALL, _MEASURED, _EVERYONE = {"module": "small"}, {"measure_every": 1}, {"cohort_size": 1000}
FEATURES = [
    Feature("Dropout, over none", "W1", 400, {"module": "small_with_dropout"}, _SMALL, 2),
    Feature("Measuring, over training all", "W1", 40, _MEASURED, _EVERYONE, 3),
    Feature("The same, small network", "W1", 30, _SMALL | _MEASURED, _SMALL | _EVERYONE, 3),
    Feature("The same", "W2", 10, _MEASURED, _EVERYONE, 3),
]


def matrix_rate() -> float:
    """The best float32 operations a second that torch's large products reach here."""
    size = 8192 if device().type == "cuda" else 1536
    a, times = torch.rand(size, size, device=device()), []
    for _ in range(10):
        started = time.perf_counter()
        (a @ a)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def spread(values: list[float]) -> str:
    if not values:
        return ""
    digits = 0 if min(values) > 30 else 1 if min(values) > 5 else 2
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in header, ["---"] * len(header), *rows:
        print("|", " | ".join(row), "|", flush=True)


def peak_megabytes(case: Case) -> float:
    """Return the peak of one whole `fedbound run`, from its file of rows to its last log."""
    with TemporaryDirectory() as scratch:
        config = tables(case.workload, case.changes | {"rounds": case.rounds // 4}, Path(scratch))
        (path := Path(scratch) / "run.toml").write_text(tomli_w.dumps(config))
        return command("run", path, "--out", Path(scratch) / "out")[1]


def against_peers(cases: list[Case], passes: int, peers_python: str | None) -> None:
    on_gpu = device().type == "cuda"
    pythons = {"jax": peers_python, "pfl": peers_python} if peers_python else {}
    pythons["loop"] = None
    results: dict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)
    for _ in range(passes):
        for workload in dict.fromkeys(case.workload for case in cases):
            for peer, python in pythons.items():
                if rounds := PEER_ROUNDS[peer].get(workload):
                    found = measure(f"with_{peer}", workload, rounds, python=python)
                    results[peer, workload].append(found)
            for case in (case for case in cases if case.workload == workload):
                rounds = case.rounds * (5 if on_gpu else 1)
                found = measure("with_fedbound", workload, rounds, case.changes)
                results["fedbound", case.name].append(found)

    speeds, peaks = [], []
    for case in cases:
        ours = [result["rate"] for result in results["fedbound", case.name]]
        theirs = [results[peer, case.workload] for peer in pythons]
        ratios = [[a / b["rate"] for a, b in zip(ours, each, strict=False)] for each in theirs]
        target, peer = (case.gpu_target, "loop") if on_gpu else (case.target, "jax")
        aim = f"{target} × {peer}" if target else ""
        speeds.append([case.name, spread(ours), *map(spread, ratios), aim])
        if peers_python:
            own = peak_megabytes(case)
            jax, pfl, loop = (max((r["peak_mb"] for r in each), default=0) for each in theirs)
            sizes = [f"{size:,.0f}" if size else "" for size in (own, jax, pfl, loop)]
            peaks.append([case.name, *sizes, f"{own / pfl:.2f}", f"{MEMORY_TARGET}"])
    table(["Workload", "Client updates a second", *(f"× {p}" for p in pythons), "Target"], speeds)
    if peaks:
        table(["Workload", "Peak MB", *pythons, "× pfl", "Target"], peaks)


def features(chosen: list[Feature], passes: int) -> None:
    rows = []
    for name, workload, rounds, changes, against, target in chosen:
        pairs = [
            [measure("with_fedbound", workload, rounds, c)["seconds"] for c in (changes, against)]
            for _ in range(passes)
        ]
        each = statistics.median(own for own, _ in pairs) / rounds * 1e3
        ratios = [own / other for own, other in pairs]
        rows.append([name, workload, f"{each:,.0f}", spread(ratios), f"{target}"])
    table(["Feature", "Workload", "ms a round", "Times the time", "Target"], rows)


def main(passes: int, peers_python: str | None, only: list[str]) -> None:
    on_gpu = device().type == "cuda"
    where = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads"
    print(f"{platform.machine()}, {where}, torch {torch.__version__}", end=", ")
    print(f"{matrix_rate() / 1e9:,.0f} GFLOP/s. Medians (least to most) of {passes} passes.")
    if cases := [case for case in CASES if case.workload in only]:
        against_peers(cases, passes, peers_python)
    if "features" in only:
        features(FEATURES, passes)
    if "W0" in only:
        gains = [
            measure("with_fedbound", "W0", 50, {"replicates": 1024, "whole_runs": 2})["rate"]
            / measure("with_fedbound", "W0", 50, {"whole_runs": 8})["rate"]
            for _ in range(passes)
        ]
        print(f"\nW0: 1,024 replicates together are {spread(gains)} times faster than one by one")


if __name__ == "__main__":
    parser, parts = argparse.ArgumentParser(description=__doc__), ["W0", *WORKLOADS, "features"]
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--peers-python", help="the Python of an environment with JAX and pfl")
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    main(**vars(parser.parse_args()))

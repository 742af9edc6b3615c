"""Correlated noise: `python benchmarks/correlated.py matrices|cost`.

- `matrices --jax-python PYTHON` sets our optimiser beside jax_privacy's, which that Python has.
- `cost` measures what the noise adds to the time and the memory of workload W2.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import toeplitz

# T, b, k, bands and buffers
SETTINGS = [
    (64, 64, 1, 64, 2),
    (100, 10, 10, 10, 2),
    (200, 50, 4, 50, 3),
    (200, 20, 10, 20, 2),
    (512, 128, 4, 16, 2),
    (1000, 1000, 1, 1000, 4),
    (1000, 100, 10, 100, 3),
    (2052, 342, 6, 342, 4),
]
# Each program defines banded(T, b, k, p) and blt(T, b, k, m), which give a first column.
OURS = """
from fedbound.sim.noise.optimiser import Limits, best_banded, best_blt
from fedbound.sim.noise.workload import prefix_sums
def banded(T, b, k, p): return best_banded(prefix_sums(T), p, Limits(b, k)).column
def blt(T, b, k, m): return best_blt(prefix_sums(T), m, Limits(b, k)).column
"""
THEIRS = """
import jax
jax.config.update("jax_enable_x64", True)
from jax_privacy.matrix_factorization import buffered_toeplitz, toeplitz
def banded(T, b, k, p): return toeplitz.optimize_banded_toeplitz(T, p)
def blt(T, b, k, m):
    limits = dict(min_sep=b, max_participations=k, min_buffers=m, max_buffers=m)
    return buffered_toeplitz.optimize(n=T, error="mean", **limits).toeplitz_coefs(T)
"""


def output_of(*command: str) -> Any:
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def columns(python: str, program: str, calls: list[str]) -> tuple[list[list[float]], float]:
    """Return what the calls give in a new process, and that process's whole time."""
    started = time.perf_counter()
    printing = f"print([one.tolist() for one in [{', '.join(calls)}]])"
    return output_of(python, "-c", program + printing), time.perf_counter() - started


def error(column: list[float], rounds: int, separation: int, most: int) -> float:
    """Return Δ times the root mean square of the noise in the running sums, by dense algebra."""
    from fedbound.theory.privacy.sensitivity import squared_sensitivities

    squared = squared_sensitivities(np.array(column), np.ones(rounds), separation, most)[-1]
    inverse = np.linalg.inv(np.tril(toeplitz(np.pad(column, (0, rounds - len(column))))))
    return float(np.sqrt(squared * (inverse.cumsum(0) ** 2).sum(1).mean()))


def matrices(jax_python: str) -> None:
    contenders = (sys.executable, OURS), (jax_python, THEIRS)
    for _ in range(3):
        ours, theirs = (columns(*one, ["banded(2052, 342, 6, 342)"])[1] for one in contenders)
        print(f"T = 2,052 with 342 bands, in a new process: {ours:.2f} s against {theirs:.2f} s")
    for kind, place in ("banded", 3), ("blt", 4):
        calls = [f"{kind}{(*setting[:3], setting[place])}" for setting in SETTINGS]
        found, seconds = zip(*(columns(*one, calls) for one in contenders), strict=True)
        for setting, *pair in zip(SETTINGS, *found, strict=True):
            ours, theirs = (error(column, *setting[:3]) for column in pair)
            print(f"{kind} {setting}: {ours:.4f} against {theirs:.4f}, {ours / theirs - 1:+.3%}")
        print(f"All eight: {seconds[0]:.1f} s against {seconds[1]:.1f} s", flush=True)


def cost(repeats: int = 3) -> None:
    """The limits are the same for all, and leave the cohorts at exactly P."""
    script = str(Path(__file__).with_name("with_fedbound.py"))
    noises = {"independent": {}, "20 bands": {"bands": 20}, "4 buffers": {"noise": "blt"}}
    noises["200 bands"] = {"bands": 200}
    found: dict[tuple[str, int], list[dict[str, float]]] = {}
    for _, rounds, (name, keys) in product(range(repeats), (200, 600), noises.items()):
        if rounds == 200 or (name, rounds) not in found:
            changes = json.dumps({"min_separation": 10, "whole_runs": 1} | keys)
            measured = output_of(sys.executable, script, "W2", str(rounds), changes)
            found.setdefault((name, rounds), []).append(measured)
    for (name, rounds), runs in found.items():
        seconds, peak = (min(run[key] for run in runs) for key in ("seconds", "peak_mb"))
        print(f"{name}, {rounds} rounds: {1000 * seconds / rounds:.1f} ms a round, {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["matrices", "cost"])
    parser.add_argument("--jax-python", default=sys.executable)
    given = parser.parse_args()
    if given.what == "matrices":
        matrices(given.jax_python)
    else:
        cost()


if __name__ == "__main__":
    main()

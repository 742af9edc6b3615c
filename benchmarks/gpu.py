"""A GPU's tests and benchmarks in under 8 minutes: `tox -e gpu`, or `python benchmarks/gpu.py`.

Each part has a time limit, and the figures are written after each, so a slow or failed part costs
no other. With --stand-in, tests/stand_in.py takes the GPU's place. That tries the tests and a
little of FEMNIST, and its times say nothing about a GPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
TESTS = "stand_in", "devices", "gpu_own_code", "gpu_features"


def parts(stand_in: bool) -> list[tuple[str, list[str], int]]:
    """A title, Python's arguments, and the seconds allowed. Those add up to under 8 minutes."""
    tests = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-m",
        "gpu",
        "--numprocesses",
        "0" if stand_in else "4",
    ]
    tests += [f"../tests/test_{name}.py" for name in TESTS]
    if stand_in:
        femnist = ["../tests/stand_in.py", "femnist.py", "1", "20"]
        return [("Tests", tests, 480), ("At a small part of FEMNIST's size", femnist, 120)]
    return [
        ("Tests", tests, 130),
        ("At FEMNIST's size", ["femnist.py"], 190),
        *(
            (f"{name} against a plain loop", ["compare.py", "--passes", "1", "--only", name], limit)
            for name, limit in (("W1", 45), ("W2", 65), ("W3", 40))
        ),
    ]


def output(arguments: list[str], limit: int) -> tuple[str, str]:
    """What it printed, and how it ended."""
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, *arguments], cwd=HERE, process_group=0, **piped) as part:
        try:
            return part.communicate(timeout=limit)[0], "failed" if part.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(part.pid, signal.SIGKILL)
            return part.communicate()[0], "stopped"


def main(out: Path, stand_in: bool) -> bool:
    if stand_in:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Pass --stand-in to try this command on the CPU.")
    where = "A stand-in for a GPU, on the CPU" if stand_in else torch.cuda.get_device_name()
    sections, endings = [f"# {where}, with torch {torch.__version__}"], set()
    out.parent.mkdir(parents=True, exist_ok=True)
    for title, arguments, limit in parts(stand_in):
        started = time.perf_counter()
        printed, ending = output(arguments, limit)
        seconds = time.perf_counter() - started
        sections.append(f"## {title}: {ending} after {seconds:.0f} s\n\n{printed.strip()}")
        endings.add(ending)
        print(sections[-1], end="\n\n", flush=True)
        out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"The figures are in {out}")
    return endings == {"passed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("fedbound-out/gpu.md"))
    parser.add_argument("--stand-in", action="store_true")
    sys.exit(not main(**vars(parser.parse_args())))

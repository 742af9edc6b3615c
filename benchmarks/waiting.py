"""How long the commands take, from start to exit.

    python benchmarks/waiting.py [--beside OTHER/src] [--only WORD]

With `--beside`, each command also runs on another checkout's code, right after this one's. CPU
seconds count every process, and vary less than the time on the clock if the machine is shared.
"""

import argparse
import os
import resource
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

from contenders import command

ROOT = Path(__file__).resolve().parent.parent
# Each runs in a scratch folder, where later ones find what earlier ones wrote.
COMMANDS = (
    "--version",
    "run examples/digits.toml --out digits",
    "check digits",
    "report digits",
    "verify --claims examples/my_claim.py --out mine",
    "replay mine/counterexamples/descent.toml",
    "prove --claims examples/my_proof.py --sharpen --out proof",
    "worst-case eq24-repaired",
    "privacy --clients 1000 --cohort-size 40 --rounds 1000 --target-epsilon 3",
    "audit --clip-norm 1 --noise-multiplier 1",
    "audit --clip-norm 1 --noise-multiplier 3 --rounds 20 --noise banded --bands 5 "
    "--min-separation 5",
    "sweep examples/sweeps/clip_norm.toml --out sweep",
    "verify --out all",
)


class Seconds(NamedTuple):
    clock: float
    cpu: float


def timed(line: str, source: Path, folder: Path) -> Seconds:
    """Run a command on the package in `source`. Raises SystemExit if the command fails."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    words = [ROOT / word if word.startswith("examples/") else word for word in line.split()]
    folder.mkdir(exist_ok=True)
    with patch.dict(os.environ, PYTHONPATH=str(source)), chdir(folder):
        before, (clock, _) = cpu(), command(*words)
    return Seconds(clock, cpu() - before)


def main(beside: Path | None, only: str, scratch: Path) -> None:
    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    heads = ["Command", "s", "CPU s"] + ["Other, s", "CPU s", "Ratio", "Of CPU"] * bool(beside)
    row(*heads)
    row(*["---"] * len(heads))
    for line in (line for line in COMMANDS if only in line):
        ours = timed(line, ROOT / "src", scratch / "ours")
        cells = [f"{seconds:.1f}" for seconds in ours]
        if beside:
            try:
                other = timed(line, beside, scratch / "other")
                cells += [f"{seconds:.1f}" for seconds in other]
                cells += [f"{one / theirs:.2f}" for one, theirs in zip(ours, other, strict=True)]
            except SystemExit:  # as when it lacks the command
                cells += ["fails", "", "", ""]
        row(f"`{line}`", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time fedbound's commands.")
    parser.add_argument("--beside", type=Path, help="the src folder of another checkout")
    parser.add_argument("--only", default="", help="just the commands that contain this word")
    asked = parser.parse_args()
    if asked.beside and not (asked.beside / "fedbound").is_dir():
        parser.error(f"{asked.beside} has no folder fedbound.")
    with TemporaryDirectory() as folder:
        main(asked.beside and asked.beside.resolve(), asked.only, Path(folder))

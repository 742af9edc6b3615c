"""Taking one measurement, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from resource import struct_rusage
from tempfile import TemporaryFile
from typing import Any

# What fedbound's commands set for themselves. It makes JAX up to a seventh faster too.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_TOP_PAD_": str(2**26),
}


def measure(
    script: str,
    workload: str,
    rounds: int,
    changes: dict[str, Any] | None = None,
    python: str | None = None,
) -> dict[str, float]:
    path = Path(__file__).with_name(f"{script}.py")
    line = [python or sys.executable, str(path), workload, str(rounds), json.dumps(changes or {})]
    settings = os.environ | (_KEEP_FREED_MEMORY if script == "with_jax" else {})
    done = subprocess.run(line, capture_output=True, text=True, check=False, env=settings)
    if done.returncode:
        sys.exit(f"{script} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and peak megabytes of a `fedbound` command, which may end with a finding."""
    line, started = [sys.executable, "-m", "fedbound", *map(str, arguments)], time.perf_counter()
    with TemporaryFile("w+") as said, subprocess.Popen(line, stdout=said, stderr=said) as process:
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            said.seek(0)
            sys.exit(f"{arguments[0]} failed:\n{said.read()}")
    return time.perf_counter() - started, peak_megabytes(usage)


def peak_megabytes(usage: struct_rusage) -> float:
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

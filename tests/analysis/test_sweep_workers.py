"""Real worker processes, and a real Dask cluster on this machine."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import distributed
import pandas as pd
import psutil
import pytest

import fedbound
from fedbound.analysis.sweep.workers import _require_ready, local_workers
from fedbound.sim.store.folder import read_summary

from builders import separable

ROUNDS = 60
SWEEP = separable(
    [[1, 2], [2, 1], [1, 1]],
    shape="quadratic",
    gradient_noise=[0.5, 0.5],
    local_lr=0.25,
    cohort_size=3,
    rounds=ROUNDS,
    replicates=2,
    measure_every=10,
    checkpoint_seconds=0.02,
) | {"sweep": {"protocol.noise_multiplier": [0.5, 1], "protocol.clip_norm": [0.3, 1]}}


def until(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


@contextmanager
def cluster(folder):
    """A scheduler and two workers, each a process. Without a nanny, a killed worker stays dead."""

    def start(program, *arguments):
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        call = [sys.executable, "-m", f"distributed.cli.dask_{program}", *local, *arguments]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen(call, cwd=folder, env=environment, **quiet))

    processes, file = [], folder / "scheduler.json"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    try:
        start("scheduler", "--port", "0", "--scheduler-file", file)
        until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        for _ in range(2):
            start("worker", address, "--nthreads", "1", "--no-nanny", "--local-directory", folder)
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=180)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def midway(out, worker):
    """The run that the worker is in the middle of, if any. The worker is then left paused."""
    worker.send_signal(signal.SIGSTOP)
    for file in psutil.Process(worker.pid).open_files():
        folder = out / os.path.basename(os.path.dirname(file.path))
        saved = file.path == str(folder / ".lock") and (folder / "checkpoint.safetensors").exists()
        if saved and read_summary(folder).rounds_done < ROUNDS:
            return folder
    worker.send_signal(signal.SIGCONT)
    return None


@pytest.mark.slow
def test_a_cluster_gives_the_local_table_even_if_a_worker_is_killed_midway(tmp_path):
    local = fedbound.sweep(SWEEP, tmp_path / "local", workers=2)
    assert (len(local), set(local["error"])) == (8, {""})
    with cluster(tmp_path) as (address, workers), ThreadPoolExecutor(1) as waiter:
        whole = fedbound.sweep(SWEEP, tmp_path / "whole", scheduler=address)
        sweeping = waiter.submit(fedbound.sweep, SWEEP, tmp_path / "hurt", scheduler=address)
        broken = until(partial(midway, tmp_path / "hurt", workers[0]))
        workers[0].kill()
        hurt = sweeping.result(timeout=180)
        client = distributed.Client(address, set_as_default=False)
        with client, pytest.raises(fedbound.InputError, match="cannot see"):
            _require_ready(client, str(tmp_path / "on no worker's disk"))
    assert broken.name in set(hurt["folder"])
    pd.testing.assert_frame_equal(whole, local, check_exact=True)
    pd.testing.assert_frame_equal(hurt, local, check_exact=True)


def test_a_local_process_that_dies_is_replaced_and_only_its_job_can_fail(tmp_path):
    once = (
        f"import os; os.path.exists(p := {str(tmp_path / 'died')!r}) or (os.mkdir(p), os._exit(1))"
    )
    jobs = [partial(exec, once, {}), partial(os._exit, 1), partial(int, "x"), partial(int, "7")]
    with local_workers(2, gpus=0) as run:
        found = dict(run(jobs))
    assert (found[0], found[3], type(found[2])) == (None, 7, ValueError)
    assert "died 3 times" in str(found[1])


def test_each_local_process_gets_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with local_workers(None, gpus=2) as run:
        found = dict(run([partial(os.getenv, "CUDA_VISIBLE_DEVICES")] * 2))
    assert sorted(found.values()) == ["3", "5"]

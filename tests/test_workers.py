"""Real worker processes, and a real Dask cluster on this machine."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import distributed
import pandas as pd
import psutil
import pytest

import fedbound
from fedbound import _progress
from fedbound.sim.compute.cluster import dask_workers
from fedbound.sim.compute.workers import JobLost, local_workers
from fedbound.sim.store.folder import read_summary

from builders import CLAIMS, assert_refused, command, separable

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
        yield address, processes[1:], processes[0]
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
def test_a_cluster_gives_the_local_table_even_if_a_worker_is_killed_midway(tmp_path, monkeypatch):
    def elsewhere(**_):
        return nullcontext(SimpleNamespace(name=str(tmp_path / "on no worker's disk")))

    local = fedbound.sweep(SWEEP, tmp_path / "local", workers=2)
    assert (len(local), set(local["error"])) == (8, {""})
    with cluster(tmp_path) as (address, workers, _), ThreadPoolExecutor(1) as waiter:
        whole = fedbound.sweep(SWEEP, tmp_path / "whole", scheduler=address)
        sweeping = waiter.submit(fedbound.sweep, SWEEP, tmp_path / "hurt", scheduler=address)
        broken = until(partial(midway, tmp_path / "hurt", workers[0]))
        workers[0].kill()
        hurt = sweeping.result(timeout=180)
        monkeypatch.setattr("fedbound.sim.compute.cluster.NamedTemporaryFile", elsewhere)
        with pytest.raises(fedbound.InputError, match="cannot see"):
            fedbound.sweep(SWEEP, tmp_path / "unseen", scheduler=address)
    assert broken.name in set(hurt["folder"])
    pd.testing.assert_frame_equal(whole, local, check_exact=True)
    pd.testing.assert_frame_equal(hurt, local, check_exact=True)


def files_in(folder):
    found = (path for path in folder.rglob("*.*") if path.name != "report.html")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@pytest.mark.slow
def test_a_cluster_gives_the_local_verdicts_and_worked_examples(tmp_path):
    chosen = "verify", "--only", "eq16,eq24,protocol-clip", "--seed", 3
    assert command(*chosen, "--workers", 1, "--out", tmp_path / "local").exit_code == 0
    with cluster(tmp_path) as (address, _, _):
        assert command(*chosen, "--scheduler", address, "--out", tmp_path / "far").exit_code == 0
    assert {"verdicts.json", "worked/eq24.md", "worked/eq16.tex"} < set(files_in(tmp_path / "far"))
    assert files_in(tmp_path / "far") == files_in(tmp_path / "local")
    both = command(*chosen, "--scheduler", address, "--workers", 2, "--out", tmp_path / "both")
    assert_refused(both, "not both")


@pytest.mark.slow
def test_a_cluster_that_loses_its_workers_says_so_and_goes_on_or_ends(tmp_path, monkeypatch):
    for name, seconds in ("POLL", 0.2), ("SILENT", 4), ("DESERTED", 1):
        monkeypatch.setattr(f"fedbound.sim.compute.cluster._{name}_SECONDS", seconds)
    said = []
    with (
        cluster(tmp_path) as (address, (stalled, killed), scheduler),
        dask_workers(address, said.append) as run,
    ):
        assert len(dict(run([os.getpid] * 4))) == 4
        until(lambda: {pid for _, pid in run([os.getpid] * 4)} == {stalled.pid, killed.pid})
        said.clear()
        stalled.send_signal(signal.SIGSTOP)
        assert dict(run([os.getpid] * 12)) == dict.fromkeys(range(12), killed.pid)
        assert said[-1].endswith("has been silent for 4 s. Workers left: 1.")
        killed.kill()
        with pytest.raises(fedbound.InputError, match=r"no worker of .* has answered"):
            list(run([os.getpid]))
        assert said[-1].endswith("is gone. Workers left: 0.")
        scheduler.kill()
        scheduler.wait()
        with pytest.raises(fedbound.InputError, match="no longer answers"):
            list(run([os.getpid]))


def test_a_claim_that_kills_its_workers_costs_no_other_its_verdict(monkeypatch):
    def lose_the_first(jobs):
        yield 0, JobLost("it died.")
        yield 1, fedbound.Result.of(claims[1], "holds")

    claims = [replace(CLAIMS["eq24"], id=name) for name in "ab"]
    monkeypatch.setattr("fedbound.sim.compute.workers.in_this_process", lose_the_first)
    found = [(result.verdict, result.reason) for result in fedbound.verify(claims=claims).claims]
    assert found == [("error", "it died."), ("holds", "")]


def test_busy_local_processes_end_with_a_parent_that_is_killed(tmp_path):
    job = f"import os, time; os.mkdir({str(tmp_path)!r} + f'/{{os.getpid()}}'); time.sleep(200)"
    code = "import sys, functools; from fedbound.sim.compute.workers import local_workers\n"
    code += "with local_workers(1, 0) as run: list(run([functools.partial(exec, sys.argv[1])]))"
    with subprocess.Popen([sys.executable, "-c", code, job], stderr=subprocess.DEVNULL) as parent:
        worker = psutil.Process(int(until(lambda: os.listdir(tmp_path))[0]))
        parent.kill()

    def ended():
        with suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    assert until(ended)


def test_a_long_job_prints_its_progress_where_no_bar_can_move(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.01)
    with _progress.bar("Counting", 2000, shown=True, done=1200) as shown:
        shown.advance()
        until(lambda: "Counting: 1,201 of 2,000 after 0:00:" in capsys.readouterr().err)
    with _progress.bar("Hidden", 2, shown=False):
        time.sleep(0.05)
    assert "Hidden" not in capsys.readouterr().err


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


def test_a_worker_has_its_module_before_its_first_job():
    loaded = partial(eval, "'tabnanny' in __import__('sys').modules")
    for jobs in 0, 1:
        with local_workers(1, gpus=0, preload="tabnanny", jobs=jobs) as run:
            assert list(run([loaded])) == [(0, bool(jobs))]

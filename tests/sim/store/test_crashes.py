"""Kills, signals, full disks and damaged checkpoints lose nothing and never understate ε.

FEDBOUND_KILLS=20 kills a real process that many times.
"""

import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
import torch
from safetensors.numpy import load_file, save_file

import fedbound
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.errors import FolderBusy
from fedbound.sim.files import atomic
from fedbound.sim.store import journal

from builders import assert_refused, command, digits, separable
from stored_runs import assert_same_run, contents, events, interrupted_after, summary, weights

KILLS = int(os.environ.get("FEDBOUND_KILLS", 2))


def noisy(rounds, **keys):
    keys = {"noise_multiplier": 1, "checkpoint_seconds": 0, "measure_every": 2, **keys}
    return separable([[1, 2], [3, 1]], rounds=rounds, **keys)


def saved(tables, path):
    path.write_text(tomli_w.dumps(tables))
    return path


def assert_accounted(folder, unbroken):
    """The summary covers every round that any file holds, and the tables cover the weights."""
    stored = {
        path: pd.read_parquet(path)["round"].max() + 1
        for path in folder.glob("*.parquet/*.parquet")
    }
    in_tables = max((n for p, n in stored.items() if p.parent.stem == "rounds"), default=0)
    steps = [t for t, value in events(folder) if value.tag == "2_privacy/epsilon"]
    assert steps == list(range(len(steps)))
    assert len(steps) <= in_tables
    if (folder / "checkpoint.safetensors").exists():
        assert weights(folder)[0] <= in_tables
    if stored:
        spent = pd.read_parquet(unbroken / "rounds.parquet")["epsilon"][max(stored.values()) - 1]
        assert summary(folder)["epsilon"] >= spent


@pytest.mark.slow
def test_a_kill_at_every_write_of_a_run_and_of_its_extension(tmp_path, monkeypatch):
    """A copy of the folder, taken before each change to it, is what a kill there would leave."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    whole = fedbound.run(noisy(3), tmp_path / "whole")
    out, left = tmp_path / "out", []

    def copying_first(change):
        def changed(*arguments, **keywords):
            now = contents(out)
            if left and left[-1].items() <= now.items():  # all that is new is a draft
                left.pop()
            left.append(now)
            return change(*arguments, **keywords)

        return changed

    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        for rounds in 1, 3:
            fedbound.run(noisy(rounds), out, resume=True)
    assert len(left) > 25
    for number, files in enumerate(left):
        killed = tmp_path / str(number)
        for name, content in files.items():
            (killed / name).parent.mkdir(parents=True, exist_ok=True)
            (killed / name).write_bytes(content[: 9 if name.match(atomic.DRAFTS) else None])
        assert_accounted(killed, whole)
        if any(killed.glob("rounds.parquet/*.parquet")) and not summary(killed)["final_loss"]:
            assert fedbound.check(killed, claims=[fedbound.LEDGER["eq14"]]).ok
        assert_same_run(fedbound.run(noisy(3, checkpoint_seconds=9), killed, resume=True), whole)


def test_a_run_that_stopped_in_its_final_loss(tmp_path, monkeypatch):
    for every in 0, 1:
        tables, out = digits(measure_every=every, dtype="float32"), tmp_path / str(every)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
            patch.setattr(journal.Journal, "complete", lambda *_: 1 / 0)
            fedbound.run(tables, out)
        whole = fedbound.run(tables, tmp_path / f"whole{every}")
        assert_same_run(fedbound.run(tables, out, resume=True), whole)


@contextmanager
def working(config, out, rounds):
    """A real process, once it has written the summary and that covers so many rounds."""

    def stamp():
        with suppress(FileNotFoundError):
            return (out / "summary.json").stat().st_mtime_ns

    before, deadline = stamp(), time.monotonic() + 300
    processes = multiprocessing.get_context("forkserver")  # which imports torch only once
    processes.set_forkserver_preload(["fedbound._jobs"])
    process = processes.Process(target=fedbound.run, args=(config, out), kwargs={"resume": True})
    process.start()
    try:
        while stamp() == before or summary(out)["rounds_done"] < rounds:
            assert process.is_alive()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        yield
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.slow
def test_real_kills(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n" + "".join(f"{k % 7},{k % 3}\n" for k in range(40)))
    tables = digits(rounds=15 * KILLS + 100, measure_every=5, cohort_size=6, dtype="float32")
    tables["seed"] = 0
    tables["data"]["source"] = str(tmp_path / "a.csv")
    out, moments = tmp_path / "out", random.Random(0)
    whole = fedbound.run(tables, tmp_path / "whole")
    for kill, rounds in enumerate(sorted(moments.choices(range(15 * KILLS), k=KILLS))):
        with working(tables | {"checkpoint_seconds": 0.01}, out, rounds):
            if not kill:
                with pytest.raises(FolderBusy):
                    fedbound.run(tables, out, resume=True)
            time.sleep(moments.uniform(0, 0.05))
        assert_accounted(out, whole)
    assert_same_run(fedbound.run(tables, out, resume=True), whole)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_a_write_and_leaves_a_checkpoint(tmp_path, monkeypatch, stop):
    whole, write = fedbound.run(noisy(3), tmp_path / "whole"), atomic.append

    def signalled(path, content):
        if path.parent.name == "clients.parquet":
            signal.raise_signal(stop)
        write(path, content)

    config, out = saved(noisy(3), tmp_path / "run.toml"), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "append", signalled)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
        result = command("run", config, "--out", out)
        signal.signal(signal.SIGINT, before)
    assert (result.exit_code, weights(out)[0]) == (128 + stop, 1)
    assert result.stderr.endswith(f"To continue: fedbound run {config} --out {out} --resume\n")
    assert_same_run(fedbound.run(config, out, resume=True), whole)


@pytest.mark.parametrize(
    ("largest", "name"), [(100, "summary"), (5000, "part-"), (20000, "events")]
)
def test_a_real_limit_on_the_size_of_files(tmp_path, largest, name):
    config, out = saved(noisy(16), tmp_path / "run.toml"), tmp_path / "out"
    whole = fedbound.run(noisy(16, checkpoint_seconds=9), tmp_path / "whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, limits[1]))
        result = command("run", config, "--out", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 2
    assert all(p in result.stderr.splitlines()[-1] for p in ("cannot write", name, "--resume"))
    assert_accounted(out, whole)
    assert_same_run(fedbound.run(config, out, resume=True), whole)


def test_a_disk_that_fills_in_a_checkpoint_keeps_the_last_one(tmp_path, monkeypatch):
    out = fedbound.run(noisy(2), tmp_path / "out")
    before = weights(out)

    def full(_):
        if any(out.glob(".checkpoint.*.draft")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(fedbound.InputError, match=r"checkpoint\.safetensors: No space left"):
            fedbound.run(noisy(4), out, resume=True)
    assert (weights(out), list(out.glob(atomic.DRAFTS))) == (before, [])
    whole = fedbound.run(noisy(4), tmp_path / "whole")
    assert_same_run(fedbound.run(noisy(4), out, resume=True), whole)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_survives(tmp_path):
    config, out = saved(noisy(5), tmp_path / "run.toml"), tmp_path / "out"
    with interrupted_after(3):
        fedbound.run(config, out)
    path = shutil.copy(out / "checkpoint.safetensors", tmp_path)
    good, tensors, path = Path(path).read_bytes(), load_file(path), out / "checkpoint.safetensors"
    for content in b"", good[:20], good[:-1], good[:-1] + bytes([good[-1] ^ 1]):
        path.write_bytes(content)
        before = contents(out)
        result = command("run", config, "--out", out, "--resume")
        assert_refused(result, "checkpoint.safetensors is damaged", "the checkpoint before it")
        assert contents(out) == before
    save_file(tensors, path, {"format": "2"})
    assert_refused(command("run", config, "--out", out, "--resume"), "format 2 is newer")
    path.unlink()
    assert "Resuming after 2 of 5" in command("run", config, "--out", out, "--resume").stderr
    assert_same_run(out, fedbound.run(config, tmp_path / "whole"))


def test_a_round_that_does_not_fit_in_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(Simulator, "updates", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(fedbound.InputError, match="does not fit in the memory"):
        fedbound.run(noisy(1), tmp_path)

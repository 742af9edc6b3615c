"""Two jobs that meet in a folder lose nothing, and one that is killed blocks no retry."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedbound
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.lock import new_folder, numbered_folder

from builders import ROOT, assert_refused, command
from stored_runs import contents

KILLED = """import os, signal, sys
from pathlib import Path
from fedbound.sim.files.lock import new_folder
with new_folder(folder := Path(sys.argv[1]), "verdicts.json", "worked"):
    (folder / "worked").mkdir()
    (folder / "worked" / "a.md").write_text("half")
    (folder / "verdicts.json").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rows = np.ones((40, 1)), np.arange(40) % 2, np.arange(40)
    keys = {"rounds": 1, "cohort_size": 9, "local_lr": 1, "clip_norm": 1, "noise_multiplier": 1}
    return fedbound.train(rows, classes=[0, 1], out=tmp_path_factory.mktemp("run"), **keys).folder


def test_a_second_job_is_refused_while_the_first_holds_the_folder(run, tmp_path):
    with new_folder(tmp_path, "privacy.json"):
        for line in [
            ["verify", "--only", "eq16"],
            ["forecast", ROOT / "examples" / "loans.toml", "--clients", 5000],
            ["worst-case", "eq24-repaired"],
            ["release", run],
        ]:
            assert_refused(command(*line, "--out", tmp_path), "being written by another process")
    assert list(tmp_path.iterdir()) == []


def test_of_many_releases_at_once_one_succeeds(run, tmp_path):
    def attempt(_):
        try:
            return fedbound.release(run, tmp_path / "out")
        except fedbound.InputError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert sum(map(bool, pool.map(attempt, range(8)))) == 1
    assert contents(tmp_path / "out") == contents(fedbound.release(run, tmp_path / "alone"))
    assert len(list((tmp_path / "out").iterdir())) == 4


def test_each_job_gets_a_default_folder_of_its_own(tmp_path):
    with numbered_folder(f"{tmp_path}/a/job") as one, numbered_folder(f"{tmp_path}/a/job") as two:
        (two / "result").touch()
    assert (one.name, one.exists(), two.name, two.exists()) == ("job-1", False, "job-2", True)


def test_a_retry_clears_what_a_killed_job_left_and_nothing_else(run, tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=False)
    assert done.returncode == -signal.SIGKILL
    (tmp_path / "mine.txt").write_text("notes")
    before = contents(tmp_path)
    assert_refused(command("release", run, "--out", tmp_path), "never overwritten")
    assert contents(tmp_path) == before
    (tmp_path / "mine.txt").unlink()
    fedbound.release(run, tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_retry_keeps_a_run_that_was_put_beside_the_failed_jobs_own(tmp_path, monkeypatch):
    def failing(*_):
        (tmp_path / "runs" / "digits").mkdir(parents=True)
        (tmp_path / "runs" / "digits" / "config.toml").write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr("fedbound._verify_job.Verification.search", failing)
    with pytest.raises(KeyboardInterrupt):
        fedbound.verify(tmp_path, only=["eq16"])
    monkeypatch.undo()
    (mine := tmp_path / "runs" / "mine.txt").write_text("notes")
    assert_refused(command("verify", "--only", "eq16", "--out", tmp_path), "never overwritten")
    assert mine.read_text() == "notes"
    mine.unlink()
    assert fedbound.verify(tmp_path, only=["eq16"]).ok
    assert not (tmp_path / "runs").exists()


def test_writers_of_one_file_leave_one_of_their_versions_whole(tmp_path):
    versions = [bytes([k]) * 10**5 for k in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_whole(tmp_path / "report.html", content), versions))
    assert (tmp_path / "report.html").read_bytes() in versions

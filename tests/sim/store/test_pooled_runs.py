"""Runs that the first release began on users' data: they go on as they were, with a note."""

import html
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedbound

from builders import ROOT, command
from stored_runs import contents, summary

OLD = ROOT / "tests" / "format1" / "table"


def test_a_run_of_the_first_release_opens_with_a_note(tmp_path):
    old = shutil.copytree(OLD, tmp_path / "old")
    before = contents(old / "run")
    shown = command("run", old / "run.toml", "--out", old / "run", "--resume").stdout
    assert contents(old / "run") == before
    page = html.unescape(fedbound.report(old / "run").read_text())
    for text in shown, command("check", old / "run").stdout, page:
        assert "its ε does not hold: its noise comes from seed 0" in text
        assert "one user can change the others' updates" in text


@pytest.mark.parametrize("config", ["run.toml", "run/config.toml"])
def test_it_extends_as_that_release_did_with_its_seed_split_and_ids(tmp_path, config):
    old = shutil.copytree(OLD, tmp_path / "old")
    path = old / config
    for done, rounds in (3, 4), (4, 6):
        path.write_text(path.read_text().replace(f"rounds = {done}", f"rounds = {rounds}"))
        fedbound.run(path, old / "run", resume=True)
    expected = load_file(old / "after-6-rounds.safetensors")
    for name, tensor in load_file(old / "run" / "checkpoint.safetensors").items():
        np.testing.assert_allclose(tensor, expected[name], rtol=1e-13)  # another CPU's rounding
    stored = summary(old / "run")
    assert sum("ε does not hold" in note for note in stored["notes"]) == 1
    assert (stored["clients"], stored["secret_noise"]) == (10, False)
    assert summary(fedbound.run(path, tmp_path / "new"))["clients"] == 5


@pytest.mark.usefixtures("in_process_sweeps")
def test_new_points_of_its_sweeps_get_the_same_split(tmp_path):
    old = shutil.copytree(OLD, tmp_path / "old")
    grid = old / "sweep.toml"
    grid.write_text(grid.read_text().replace("[0.1]", "[0.1, 0.2]"))
    assert "ε does not hold" in command("sweep", grid, "--out", old / "sweep").stdout
    runs = [summary(path.parent) for path in (old / "sweep").glob("*/summary.json")]
    assert len(runs) == 2
    assert runs[0]["fingerprints"] == runs[1]["fingerprints"]

"""A resumed or extended run equals an unbroken one, and any other change is refused by name."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w

import fedbound
from fedbound.sim.errors import Diverged, FolderBusy
from fedbound.sim.files.lock import locked

from builders import assert_refused, command, digits, separable
from stored_runs import (
    assert_same_run,
    contents,
    edit_summary,
    interrupted_after,
    summary,
    weights,
)

MODEL = """import torch
def make(features, classes):
    return torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(features, classes))
"""


def noisy(**keys):
    return separable([[1, 2], [3, 1]], **{"noise_multiplier": 1, "rounds": 4, **keys})


def own_files(folder, **keys):
    folder.mkdir(exist_ok=True)
    x = np.random.default_rng(0).random((24, 3))
    np.savez(folder / "rows.npz", x=x, y=np.arange(24) % 2)
    (folder / "model.py").write_text(MODEL)
    data = {"source": str(folder / "rows.npz"), "clients": 3, "validation_fraction": 0.2}
    return digits(**{"seed": 0, **keys}) | {
        "data": data,
        "model": {"kind": f"{folder / 'model.py'}:make"},
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"measure_every": 3, "replicates": 2, "dtype": "float32", "sparsity": 0.5, "blur": 1},
        {"measure_every": 0, "model": {"kind": "mlp"}, "noise_at": "server"},
        {"measure_path": True, "engine": "loop", "sampling": "fixed"},
    ],
)
def test_an_extended_and_interrupted_run_equals_an_unbroken_one(tmp_path, keys):
    whole = fedbound.run(digits(rounds=7, **keys), tmp_path / "whole")
    out = fedbound.run(digits(rounds=2, **keys), tmp_path / "out", resume=True)
    with interrupted_after(5):
        fedbound.run(digits(rounds=7, **keys), out, resume=True)
    assert (weights(out)[0], summary(out)["status"]) == (5, "unfinished")
    assert_same_run(fedbound.run(digits(rounds=7, **keys), out, resume=True), whole)


def test_epsilon_covers_the_rounds_before_a_resume(tmp_path):
    for rounds, epsilon in (50, 5.1483), (100, 7.0466):
        keys = {"sampling": "poisson", "cohort_size": 1, "noise_multiplier": 1, "measure_every": 0}
        fedbound.run(separable([[1]] * 10, rounds=rounds, **keys), tmp_path, resume=True)
        last = pd.read_parquet(tmp_path / "rounds.parquet")["epsilon"].iloc[-1]
        assert summary(tmp_path)["epsilon"] == last
        assert epsilon - 1e-4 <= last <= epsilon * 1.001


def test_a_complete_run_is_left_alone_and_an_extended_one_loses_what_was_derived(tmp_path):
    fedbound.run(noisy(), tmp_path)
    fedbound.check(tmp_path)
    derived = "verdicts.json", "report.html", "events.out.tfevents.predictions"
    for name in derived[1:]:
        (tmp_path / name).write_text("stale")
    before = contents(tmp_path)
    idle = {"sweep": {"seed": [1]}, "checkpoint_seconds": 5, "counterexample": {"claim": "eq14"}}
    fedbound.run(noisy(**idle), tmp_path, resume=True)
    assert contents(tmp_path) == before
    with interrupted_after(4):
        fedbound.run(noisy(rounds=5), tmp_path, resume=True)
    assert [
        name for name in (*derived, "final.parquet") if contents(tmp_path).get(Path(name))
    ] == []
    assert summary(tmp_path)["final_loss"] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rounds": 3}, "protocol.rounds is 3 but was 4"),
        ({"seed": 1, "rounds": 9}, "seed is 1 but was 0"),
        ({"noise_multiplier": 2}, "protocol.noise_multiplier is 2.0 but was 1.0"),
        ({"delta": 0.1}, "protocol.delta is 0.1"),
        ({"measure_every": 2}, "measure_every is 2"),
        ({"block_megabytes": 1}, "block_megabytes is 1.0 but was not set"),
        ({"start": [0, 0]}, "objective.start is [0.0, 0.0]"),
    ],
)
def test_another_config_is_refused_by_name(tmp_path, change, message):
    out, config = fedbound.run(noisy(), tmp_path / "out"), tmp_path / "run.toml"
    before = contents(out)
    config.write_text(tomli_w.dumps(noisy(**change)))
    assert_refused(command("run", config, "--out", out, "--resume"), "run.toml", message)
    assert contents(out) == before


def test_files_may_move_but_not_change(tmp_path):
    whole = fedbound.run(own_files(tmp_path / "a", rounds=3), tmp_path / "whole")
    out = fedbound.run(own_files(tmp_path / "a", rounds=2), tmp_path / "out")
    moved = own_files(tmp_path / "b", rounds=3)
    (tmp_path / "b" / "model.py").write_text(MODEL.replace("0.5", "0.4"))
    with pytest.raises(fedbound.InputError, match=r"model.kind \(.*\) has changed"):
        fedbound.run(moved, out, resume=True)
    rows = dict(np.load(tmp_path / "a" / "rows.npz"))
    for row in range(24):  # whether it is for training, validation or the test
        np.savez(tmp_path / "b" / "rows.npz", x=rows["x"] + 1e-9 * np.eye(24, 3, -row), y=rows["y"])
        with pytest.raises(fedbound.InputError, match=r"data.source \(.*\) has changed"):
            fedbound.run(moved, out, resume=True)
    assert_same_run(fedbound.run(own_files(tmp_path / "b", rounds=3), out, resume=True), whole)
    final = pd.read_parquet(out / "final.parquet").iloc[0]
    last = pd.read_parquet(out / "rounds.parquet").iloc[-1]
    assert final[:4].tolist() == last[["replicate", "next_loss", *final.index[2:4]]].tolist()
    assert final.index[2:4].tolist() == ["test_accuracy", "validation_accuracy"]


def test_a_target_epsilon_is_never_overspent_unasked(tmp_path):
    def tables(rounds, target=3):
        return noisy(rounds=rounds, noise_multiplier=None, target_epsilon=target)

    with interrupted_after(2):
        fedbound.run(tables(4), tmp_path / "out")
    out = fedbound.run(tables(4), tmp_path / "out", resume=True)
    assert_same_run(out, fedbound.run(tables(4), tmp_path / "whole"))
    sigma = summary(out)["noise_multiplier"]
    for other in tables(8), tables(8, target=5), tables(4, target=5):
        with pytest.raises(fedbound.InputError, match=f"give noise_multiplier = {sigma} in place"):
            fedbound.run(other, out, resume=True)
    longer = noisy(rounds=8, noise_multiplier=sigma)
    assert_same_run(fedbound.run(longer, out, resume=True), fedbound.run(longer, tmp_path / "long"))
    assert summary(out)["epsilon"] > 4


@pytest.mark.parametrize("elsewhere", [{"device": "cuda", "gpu": "H100"}, {"versions": {}}])
def test_stored_rounds_are_never_drawn_again_elsewhere(tmp_path, elsewhere):
    with interrupted_after(2):
        fedbound.run(noisy(), tmp_path)
    edit_summary(tmp_path, **elsewhere, rounds_done=3)
    with pytest.raises(fedbound.InputError, match="from 2 on must be run again, but they ran"):
        fedbound.run(noisy(), tmp_path, resume=True)
    edit_summary(tmp_path, rounds_done=2)
    fedbound.run(noisy(), tmp_path, resume=True)
    assert summary(tmp_path)["notes"][-1].startswith("Before round 2 it ran on")
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(fedbound.InputError, match="those before 2 ran on another device"):
        fedbound.run(noisy(), tmp_path, resume=True)


@pytest.mark.parametrize(
    ("table", "column", "message"),
    [
        ("rounds", "clip_bias", "unknown column 'garbled'"),
        ("rounds", "noise_norm", "lacks rows or columns"),
        ("clients", "masked_norm", "lacks rows or columns"),
    ],
)
def test_a_part_with_a_garbled_column_name_is_not_extended(tmp_path, table, column, message):
    fedbound.run(noisy(), tmp_path)
    part = tmp_path / f"{table}.parquet" / "part-0000000.parquet"
    pd.read_parquet(part).rename(columns={column: "garbled"}).to_parquet(part)
    before = contents(tmp_path)
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.run(noisy(rounds=6), tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_a_diverged_run_stays_diverged(tmp_path):
    tables = separable([[1e20]], clip_norm=1e30, server_lr=1e30, rounds=9, dtype="float32")
    for _ in range(2):
        with pytest.raises(Diverged, match="in round 0"):
            fedbound.run(tables, tmp_path, resume=True)
    assert summary(tmp_path)["status"] == "diverged"


def test_a_folder_has_one_writer_and_others_files_are_safe(tmp_path):
    for folder in tmp_path / "new", fedbound.run(noisy(rounds=2), tmp_path / "old"):
        with locked(folder), pytest.raises(FolderBusy):
            fedbound.run(noisy(), folder, resume=True)
    (tmp_path / "new" / "config.toml").write_text("mine")
    with pytest.raises(fedbound.InputError, match="never overwritten"):
        fedbound.run(noisy(), tmp_path / "new", resume=True)


def test_a_folders_own_config_may_be_edited_in_its_rounds_alone(tmp_path):
    out = fedbound.run(noisy(noise_multiplier=None, target_epsilon=3), tmp_path / "out")
    config = out / "config.toml"
    longer = config.read_text().replace("rounds = 4", "rounds = 6")
    for key, edit in [
        ("noise_multiplier", ("noise_multiplier = ", "noise_multiplier = 1")),
        ("cohort_size", ("cohort_size = 2", "cohort_size = 1")),
    ]:
        config.write_text(longer.replace(*edit))
        with pytest.raises(fedbound.InputError, match=f"had protocol.{key}"):
            fedbound.run(config, out, resume=True)
    config.write_text(longer)
    whole = fedbound.run(config, tmp_path / "whole")
    assert_same_run(fedbound.run(config, out, resume=True), whole)


def test_a_module_that_the_models_file_imports_may_not_change(tmp_path):
    (tmp_path / "resumed_parts").mkdir()
    (tmp_path / "resumed_parts" / "first.py").write_text("from . import second")
    (far := tmp_path / "resumed_parts" / "second.py").write_text("SCALE = 1")
    (unused := tmp_path / "unused.py").write_text("")
    (tmp_path / "model.py").write_text(f"import resumed_parts.first\n{MODEL}")

    def run(rounds):
        model = {"kind": f"{tmp_path / 'model.py'}:make"}
        fedbound.run(digits(model=model, rounds=rounds, measure_every=0), out, resume=True)

    out = tmp_path / "out"
    run(1)
    unused.write_text("SCALE = 2")
    run(2)
    far.write_text("SCALE = 2")
    with pytest.raises(fedbound.InputError, match=r"model\.kind .* other imported code"):
        run(3)

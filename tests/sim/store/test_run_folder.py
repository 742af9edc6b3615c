"""What a run stores, and that stored files of format 1 still open."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedbound
from fedbound.checks.judging.results import read_verdicts
from fedbound.sim.config.file import read_config
from fedbound.sim.store import recorder
from fedbound.sim.store import tables as stored_tables

from builders import DIGITS, ROOT, digits, separable
from stored_runs import edit_summary, events, interrupted_after

STORED = ROOT / "tests" / "format1"


def test_the_tables(digits_run):
    rounds = pd.read_parquet(digits_run / "rounds.parquet")
    clients = pd.read_parquet(digits_run / "clients.parquet")
    assert rounds["round"].tolist() == list(range(200))
    assert (
        rounds.notna().all()[["loss", "grad_norm", "noise_norm", "epsilon", "test_accuracy"]].all()
    )
    assert rounds["loss"][0] == pytest.approx(math.log(10))
    assert rounds["loss"][1:].tolist() == rounds["next_loss"][:-1].tolist()
    assert (np.diff(rounds["epsilon"]) > 0).all()
    by_round = clients.groupby("round")
    assert by_round["client"].nunique().tolist() == rounds["cohort_size"].tolist()
    assert (
        by_round["clip_gap"].agg(lambda gap: (gap > 0).mean()).tolist()
        == rounds["clip_fraction"].tolist()
    )


def test_the_summary_config_and_checkpoint(digits_run):
    summary = json.loads((digits_run / "summary.json").read_text())
    last = pd.read_parquet(digits_run / "rounds.parquet").iloc[-1]
    assert (summary["format"], summary["status"], summary["accountant"]) == (1, "complete", "PLD")
    assert summary["epsilon"] == last["epsilon"] == pytest.approx(21.54, abs=0.02)
    assert summary["final_loss"] == last["next_loss"]
    assert read_config(digits_run / "config.toml") == read_config(DIGITS)
    weights = load_file(digits_run / "checkpoint.safetensors")
    assert {k: v.shape for k, v in weights.items()} == {
        "layer0.weight": (1, 10, 64),
        "layer0.bias": (1, 10),
    }


def test_tensorboard_has_scalars_histograms_and_hyperparameters_in_one_run(digits_run):
    events = EventAccumulator(str(digits_run)).Reload()
    losses = [event.value for event in events.Scalars("1_convergence/loss")]
    assert losses == pytest.approx(pd.read_parquet(digits_run / "rounds.parquet")["loss"], rel=1e-6)
    assert sorted(events.Tags()["histograms"]) == [
        "clients/clip_gap",
        "clients/noise_error",
        "clients/update_norm",
    ]
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
    assert [path.parent for path in digits_run.rglob("events.*")] == [digits_run] * 2
    assert (
        "predictions/mean_grad_sq/repaired"
        in EventAccumulator(str(digits_run)).Reload().Tags()["scalars"]
    )


def test_unmeasured_values_are_empty_and_no_noise_is_not_private(tmp_path):
    fedbound.run(
        digits(rounds=5, measure_every=3, curve_rows=0, noise_at="server", noise_multiplier=0),
        tmp_path,
    )
    rounds = pd.read_parquet(tmp_path / "rounds.parquet")
    assert rounds["loss"].notna().tolist() == [True, False, False, True, False]
    assert rounds["test_accuracy"].notna().tolist() == [True, False, False, True, True]
    assert np.isinf(rounds["epsilon"]).all()
    assert pd.read_parquet(tmp_path / "clients.parquet")["noise_error"].isna().all()
    assert json.loads((tmp_path / "summary.json").read_text())["epsilon"] is None


def test_many_parts_read_as_one_table(tmp_path, monkeypatch):
    tables = digits(rounds=7, replicates=2, measure_every=3)
    fedbound.run(tables, tmp_path / "one")
    monkeypatch.setattr(stored_tables, "_ROUNDS_PER_PART", 1)
    monkeypatch.setattr(recorder, "_ROUNDS_PER_BATCH", 1)
    fedbound.run(tables, tmp_path / "many")
    assert len(list((tmp_path / "many" / "rounds.parquet").iterdir())) == 7
    for name in "rounds", "clients", "steps", "drift":
        one, many = (pd.read_parquet(tmp_path / run / f"{name}.parquet") for run in ("one", "many"))
        pd.testing.assert_frame_equal(one, many)


def test_an_interrupted_run_can_be_checked_and_reported(tmp_path):
    with interrupted_after(13):
        fedbound.run(digits(rounds=50), tmp_path)
    assert fedbound.check(tmp_path)["eq14"].instances == 13
    last = pd.read_parquet(tmp_path / "rounds.parquet")["epsilon"].iloc[-1]
    assert json.loads((tmp_path / "summary.json").read_text())["epsilon"] == last
    assert "unfinished" in fedbound.report(tmp_path).read_text()


def test_a_diverged_run_stops_with_readable_logs(tmp_path):
    tables = separable([[1e20]], clip_norm=1e30, server_lr=1e30, rounds=9, dtype="float32")
    with pytest.raises(fedbound.InputError, match="overflowed in round 0"):
        fedbound.run(tables, tmp_path)
    assert {result.verdict for result in fedbound.check(tmp_path).claims} == {"inconclusive"}
    assert "diverged" in fedbound.report(tmp_path).read_text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", '{"format": 2}', "format 2 is newer"),
        ("summary.json", '{"format": 1, "sta', "summary.json is damaged"),
        ("rounds.parquet/part-0000000.parquet", "PAR1", "0.parquet is missing or damaged"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused(tmp_path, name, content, message):
    shutil.copytree(STORED / "run", tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.check(tmp_path)


def test_a_run_of_format_1_gives_its_stored_verdicts(tmp_path):
    shutil.copytree(STORED / "run", tmp_path, dirs_exist_ok=True)
    stored = read_verdicts(tmp_path)
    assert "eq14" in fedbound.report(tmp_path).read_text()
    again = fedbound.check(tmp_path)
    for result in stored.claims:
        assert again[result.id].verdict == result.verdict
    assert again["eq14"].lhs == pytest.approx(stored["eq14"].lhs)


def test_counterexamples_of_format_1_replay_and_run(tmp_path):
    for result in read_verdicts(STORED / "verify").claims:
        again = fedbound.replay(STORED / "verify" / result.counterexample)
        assert (again.verdict, again.lhs) == ("refuted", pytest.approx(result.lhs))
        fedbound.run(STORED / "verify" / result.counterexample, tmp_path / result.id)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clients": 0}, "clients: Input should be greater"),
        ({"clients": 2}, "the clients do not match"),
        ({"kept_share": -1}, "kept_share"),
        ({"constants": {"L": -1}}, "a bound on a norm is negative"),
        ({"rounds_done": 5, "status": "unfinished"}, "the tables have 12 rounds"),
        ({"settings": {"protocol.clip_norm": "2.0"}}, "the run had protocol.clip_norm = 2.0"),
    ],
)
def test_a_summary_that_cannot_be_the_runs_is_refused(tmp_path, change, message):
    shutil.copytree(STORED / "run", tmp_path, dirs_exist_ok=True)
    edit_summary(tmp_path, **change)
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.check(tmp_path)


@pytest.mark.parametrize("name", ["rounds", "clients", "steps", "drift"])
def test_a_part_that_lacks_a_row_or_is_newer_is_refused(tmp_path, name):
    shutil.copytree(STORED / "run", tmp_path, dirs_exist_ok=True)
    path = tmp_path / f"{name}.parquet" / "part-0000000.parquet"
    table = pq.read_table(path)
    last = table.num_columns - 1
    for damaged, message in [
        (table[1:], "lacks rows or columns"),
        (table.set_column(last, table.column_names[last], [["a"] * len(table)]), "lacks rows or"),
        (table.replace_schema_metadata({"format": "2"}), "format 2 is newer"),
    ]:
        pq.write_table(damaged, path)
        with pytest.raises(fedbound.InputError, match=message):
            fedbound.check(tmp_path)


def test_every_file_states_its_format(digits_run):
    parts = [path for path in digits_run.rglob("*.parquet") if path.is_file()]
    assert len(parts) >= 5
    assert {pq.read_schema(path).metadata[b"format"] for path in parts} == {b"1"}
    assert json.loads((digits_run / "names.json").read_text())["format"] == 1
    with safe_open(digits_run / "checkpoint.safetensors", "np") as file:
        assert file.metadata()["format"] == "1"


def test_histograms_match_numpys(digits_run):
    norms = pd.read_parquet(digits_run / "clients.parquet").groupby("round")["update_norm"]
    logged = [(t, v.histo) for t, v in events(digits_run) if v.tag == "clients/update_norm"]
    assert len(logged) == 200
    for t, histogram in logged:
        counts, edges = np.histogram(norms.get_group(t), 20)
        assert list(histogram.bucket) == counts.tolist()
        assert list(histogram.bucket_limit) == pytest.approx(edges[1:])

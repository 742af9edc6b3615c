"""Run folders as outside readers see them, and ways to stop a run."""

import json
from contextlib import contextmanager
from unittest import mock

import pandas as pd
import pytest
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from fedbound.sim.algorithm import step

TABLES = "rounds", "clients", "steps", "drift", "final"


@contextmanager
def interrupted_after(rounds):
    """Ctrl-C, late in the round after so many."""
    whole = step._serve

    def serve(method, now):
        if now.round == rounds:
            raise KeyboardInterrupt
        return whole(method, now)

    with mock.patch.object(step, "_serve", serve), pytest.raises(KeyboardInterrupt):
        yield


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def edit_summary(folder, **changes):
    (folder / "summary.json").write_text(json.dumps(summary(folder) | changes))


def weights(folder):
    with safe_open(folder / "checkpoint.safetensors", "np") as file:
        names = file.keys()
        return int(file.metadata()["rounds_done"]), {k: file.get_tensor(k).tobytes() for k in names}


def events(folder):
    """Every value of every event file, by TensorBoard's reader, which verifies the checksums."""
    return [
        (event.step, value)
        for path in sorted(folder.rglob("*tfevents*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
    ]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def assert_same_run(folder, unbroken):
    for name in TABLES:
        own, other = (pd.read_parquet(f / f"{name}.parquet") for f in (folder, unbroken))
        pd.testing.assert_frame_equal(own, other, check_exact=True)
    assert weights(folder) == weights(unbroken)
    assert summary(folder) == summary(unbroken)
    assert events(folder) == events(unbroken)
    scalars = EventAccumulator(str(folder), {"scalars": 0}).Reload().Scalars("3_cohort/cohort_size")
    assert [event.step for event in scalars] == list(range(summary(unbroken)["rounds_done"]))
    own, other = (
        sorted(path.name.partition("tfevents")[0] for path in f.iterdir() if path.stat().st_size)
        for f in (folder, unbroken)
    )
    assert own == other

"""Spoilt configs, sources and run folders end in a result, or in status 2 and one line.

FEDBOUND_FUZZ=5000 tries that many configs and sources, a fifth as many run folders, and a
twentieth as many sweeps.
"""

import io
import os
import shutil
import signal
import tomllib
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli_w
from hypothesis import event, given, settings
from hypothesis import strategies as st

import fedbound
from fedbound.sim.store.folder import read_run
from fedbound.theory.privacy.accounting import Mechanism

from builders import command, digits, separable
from damage import changed_bytes, changed_json, changed_tables, sweep_tables
from source_files import KINDS, pixels, sound, write_parquet, write_tff
from stored_runs import contents, interrupted_after, summary

CASES = int(os.environ.get("FEDBOUND_FUZZ", 200))
LONGEST = 120  # seconds for one case
OBJECTIVE = separable([[1, 2], [3, 1], [2, 2]], rounds=2, noise_multiplier=1, dtype="float32")
ROWS = digits(cohort_size=2, dtype="float32") | {"data": {"source": "a.csv", "clients": 2}}
CSV = "x,z,label\n" + "".join(f"{k / 7:.2f},{'pq'[k % 2]},{k % 3}\n" for k in range(12))
BASES = [
    OBJECTIVE,
    OBJECTIVE | {"protocol": OBJECTIVE["protocol"] | {"sampling": "poisson", "cohort_size": 1}},
    OBJECTIVE | {"objective": {"shape": "quadratic", "clients": 3, "dimension": 2}},
    ROWS,
    ROWS | {"model": {"kind": "mlp", "hidden": [3]}},
]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(Mechanism, "spend", cache(Mechanism.spend))


@contextmanager
def case():
    """A folder to work in, and a limit on the time."""
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(LONGEST)
    try:
        with TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def assert_runs_or_is_refused(folder, text):
    config, out = folder / "run.toml", folder / "out"
    config.write_bytes(text)
    result = command("run", config, "--out", out)
    if result.exit_code == 0:
        event("ran")
        assert read_run(out).summary.status == "complete"
        if zlib.crc32(text) % 4 == 0:
            assert command("check", out).exit_code == 0
    elif out.exists():
        event("diverged")
        assert (result.exit_code, read_run(out).summary.status) == (2, "diverged")
        assert "overflowed" in result.stderr.splitlines()[-1]
    else:
        event("refused")
        reason, _, keys = result.stderr.partition("\n")
        assert (result.exit_code, reason[:7]) == (2, "error: "), result.stderr
        assert tomllib.loads(keys).keys() <= {"data", "model"}  # those to declare, if any
        assert "run.toml" in result.stderr


@pytest.mark.slow
@settings(max_examples=CASES * 4 // 10)
@given(st.sampled_from(BASES).flatmap(changed_tables))
def test_changed_keys(tables):
    with case() as folder:
        (folder / "a.csv").write_text(CSV)
        assert_runs_or_is_refused(folder, tomli_w.dumps(tables).encode())


@settings(max_examples=CASES // 10)
@given(st.sampled_from([tomli_w.dumps(base).encode() for base in BASES]).flatmap(changed_bytes))
def test_changed_text(text):
    with case() as folder:
        (folder / "a.csv").write_text(CSV)
        assert_runs_or_is_refused(folder, text)


@settings(max_examples=CASES // 20)
@given(st.sampled_from(BASES[:3]), sweep_tables())
def test_changed_sweeps(in_process_sweeps, tables, sweep):
    with case() as folder:
        (folder / "run.toml").write_text(tomli_w.dumps(tables | {"sweep": sweep}), "utf-8")
        result = command("sweep", folder / "run.toml", "--out", folder / "out")
        event(f"sweep exits {result.exit_code}")
        if result.exit_code == 2:
            assert result.stderr.splitlines()[-1].startswith("error: ")
        else:
            errors = pd.read_parquet(folder / "out" / "results.parquet")["error"]
            assert result.exit_code == (errors != "").any()


def on(source):
    data = {"source": source.name, "clients": 1, "test_fraction": 0}
    return tomli_w.dumps(digits(cohort_size=1, dtype="float32") | {"data": data}).encode()


@settings(max_examples=CASES * 35 // 100)
@given(st.sampled_from(KINDS), st.data())
def test_changed_sources(kind, data):
    with case() as folder:
        source = sound(folder, kind)
        path = data.draw(st.sampled_from(sorted(file.name for file in folder.iterdir())))
        change = changed_json if kind == "leaf" and data.draw(st.booleans()) else changed_bytes
        (folder / path).write_bytes(data.draw(change((folder / path).read_bytes())))
        assert_runs_or_is_refused(folder, on(source))


@st.composite
def odd_arrays(draw):
    shape = draw(st.sampled_from([(4,), (4,), (4, 1), (4, 2), (4, 3, 3), (4, 0), (3,), (0,), ()]))
    values = draw(st.sampled_from([[0, 1], [0], [-1, 1], [0, 0.5], [1, np.nan], [np.inf, 1e300]]))
    kind = draw(st.sampled_from(["f8", "f4", "f2", ">f8", "g", "i8", "u8", "i1", "?", "c8", "S3"]))
    with np.errstate(all="ignore"):
        return np.resize(np.array(values), shape).astype(kind)


@settings(max_examples=CASES * 15 // 100)
@given(
    st.sampled_from(["npz", "h5", "parquet"]), st.sampled_from(["x", "y", "client"]), odd_arrays()
)
def test_sound_files_of_odd_arrays(suffix, name, array):
    arrays = {"x": pixels(4, 2), "y": np.arange(4) % 2, "client": np.zeros(4, int), name: array}
    with case() as folder:
        source = folder / f"a.{suffix}"
        if suffix == "npz":
            np.savez(source, **arrays)
        elif suffix == "h5":
            write_tff(source, {"a": {"pixels": arrays["x"], "label": arrays["y"], name: array}})
        else:
            real = array.real.astype(float) if array.dtype.char in "gFL" else array
            rows = np.resize(real, (4, *real.shape[1:])).tolist()
            write_parquet(source, {k: v.tolist() for k, v in arrays.items()} | {name: rows})
        assert_runs_or_is_refused(folder, on(source))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A complete run on rows, and a stopped one of several parts on an objective."""
    folder = tmp_path_factory.mktemp("stored")
    (folder / "a.csv").write_text(CSV)
    (folder / "complete.toml").write_text(tomli_w.dumps(ROWS))
    fedbound.run(folder / "complete.toml", folder / "complete")
    longer = OBJECTIVE | {"protocol": OBJECTIVE["protocol"] | {"rounds": 3}}
    with interrupted_after(2):
        fedbound.run(longer | {"checkpoint_seconds": 0}, folder / "stopped")
    for name, tables in {"complete": ROWS, "stopped": longer}.items():
        fedbound.check(folder / name, claims=[fedbound.LEDGER["eq14"]])
        more = tables | {"protocol": tables["protocol"] | {"rounds": 3}}
        (folder / f"{name}.toml").write_text(tomli_w.dumps(more))
    return folder


@st.composite
def changed_parquet(draw, content):
    """Still Parquet, as after an edit in pandas."""
    frame = pd.read_parquet(io.BytesIO(content))
    name = draw(st.sampled_from([*frame.columns[:5]] * 3 + [*frame.columns]))
    value = draw(st.sampled_from([-1, 10**12, 0.5, np.nan, np.inf, "a", None, True]))
    edits = [frame.drop(columns=name), frame.assign(**{name: value}), frame[1:], frame[::-1]]
    edited, stream = draw(st.sampled_from(edits)), io.BytesIO()
    pq.write_table(pa.Table.from_pandas(edited, preserve_index=False), stream)
    return stream.getvalue()


@settings(max_examples=CASES // 5)
@given(st.sampled_from(["complete", "stopped"]), st.data())
def test_damaged_run_folders(stored, name, data):
    with case() as folder:
        out = shutil.copytree(stored / name, folder / "out")
        files = sorted(contents(out))
        path = out / data.draw(st.sampled_from(files + [Path("summary.json")] * 4))
        own = {".json": changed_json, ".parquet": changed_parquet}.get(path.suffix, changed_bytes)
        change = data.draw(st.sampled_from([own, own, changed_bytes, None]))
        path.write_bytes(data.draw(change(path.read_bytes()))) if change else path.unlink()
        before = contents(out)
        # A page takes seconds to draw, so only a long sample draws many.
        line = data.draw(st.sampled_from(["run", "check"] * 20 + ["report"] * (CASES > 200)))
        resume = [stored / f"{name}.toml", "--resume", "--out"] if line == "run" else []
        result = command(line, *resume, out)
        event(f"{line} exits {result.exit_code}")
        if result.exit_code == 2:
            assert result.stderr.splitlines()[-1].startswith("error: ")
            assert contents(out) == before
        elif line == "run":
            assert (result.exit_code, summary(out)["status"]) == (0, "complete")
            assert read_run(out).rounds["round"].tolist() == [0, 1, 2]
        else:
            assert result.exit_code in (0, 1)

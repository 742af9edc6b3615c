"""Tables that are held without their zeros, and columns that are read once for each spelling."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fedbound
from fedbound.sim.config.data import Data
from fedbound.sim.data import packed
from fedbound.sim.data.bounds import percentiles
from fedbound.sim.data.federation import load_federation
from fedbound.sim.data.names import by_cell
from fedbound.sim.data.tables.cells import cell_types
from fedbound.sim.data.tables.column import Column

from stored_runs import summary


def table(rows, categories):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(50, 9, rows)),
            "shop": np.char.add("s", rng.integers(categories, size=rows).astype(str)),
            "price": rng.choice(["$5", "$70", "$1,200", "unknown", ""], rows),
            "label": rng.integers(2, size=rows),
            "user": np.arange(rows) // 4,
        }
    )


def test_many_categories_take_no_more_memory_than_their_codes():
    rows = table(30_000, 1000)[["shop", "label", "user"]]
    tracemalloc.start()
    data = load_federation(Data(source="<rows>", test_fraction=0), 0, rows=rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30_000 * 1000  # whole rows would take eight bytes a feature
    expected = pd.get_dummies(rows["shop"]).add_prefix("shop=")[data.feature_names]
    np.testing.assert_array_equal(data.features[::7].unpacked(), expected[::7])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("categories", "keys"),
    [
        (1100, {}),  # which are hashed
        (200, {"scale": "none", "dtype": "float64", "measure_every": 1}),
        (200, {"model": "mlp", "batch_size": 2, "local_steps": 8}),
    ],
)
def test_packing_changes_no_bit_of_a_model(monkeypatch, tmp_path, categories, keys):
    """Whether rows are packed depends on their number, which a private model may not show."""
    rows, runs, constants = table(6000, categories), [], []
    keys = keys | {"seed": 0, "rounds": 2, "cohort_size": 50, "noise_multiplier": 1}
    for least in 0, np.inf:
        monkeypatch.setattr(packed, "_LEAST_NUMBERS", least)
        run = fedbound.train(rows, progress=False, out=tmp_path / str(least), **keys)
        proven = filter(None, summary(run.folder)["constants"].values())
        constants.append([*proven, *run.scores.values(), run.loss])
        runs.append((summary(run.folder)["fingerprints"], run.notes))
        runs.append(run.predictor.predict_proba(rows).tobytes())
    assert runs[:2] == runs[2:]
    assert constants[0] == pytest.approx(constants[1], rel=1e-6)  # which are only measured


def test_a_long_column_is_read_as_its_cells_are_one_by_one():
    spellings = ["7", "1,5", "", "NA", "true", "red", "$4", "31/01/2024", "13:30", "3 days", "2.5"]
    picks = np.random.default_rng(0).integers(len(spellings), size=40_000)
    cells = pa.chunked_array([pa.array(spellings).take(part) for part in np.split(picks, 4)])
    alone = [cell_types(Column("a", pa.chunked_array([[cell]]), str)) for cell in spellings]
    np.testing.assert_array_equal(cell_types(Column("a", cells, str)), np.hstack(alone)[:, picks])
    asked = by_cell(lambda some: np.full(len(some), len(some)), cells)
    assert set(asked) == {len(spellings)}


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_percentiles_are_numpys():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((41, 60)) < np.linspace(0, 1, 60), np.nan, rng.random((41, 60)))
    expected = np.nanpercentile(values, [1, 10, 50, 95], axis=0, method="nearest")
    np.testing.assert_array_equal(percentiles(values, 1, 10, 50, 95), np.nan_to_num(expected))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("keys", [{}, {"model": "mlp", "batch_size": 2, "local_steps": 8}])
def test_packed_rows_train_on_a_gpu_as_on_the_cpu(monkeypatch, keys):
    monkeypatch.setattr(packed, "_LEAST_NUMBERS", 0)
    keys = keys | {"seed": 0, "rounds": 2, "cohort_size": 20, "noise_multiplier": 0}
    keys |= {"progress": False, "local_lr": 0.1, "clip_norm": 1, "dtype": "float64"}
    on_gpu, on_cpu = (fedbound.train(table(600, 100), device=d, **keys) for d in ("cuda", "cpu"))
    assert on_gpu.scores == pytest.approx(on_cpu.scores)

"""Made-up data in each format that fedbound reads, and the plain way to read each."""

import io
import json
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from PIL import Image

_SIDE, _ROWS_PER_USER = 28, 20


class Stored(NamedTuple):
    source: Path
    read_plainly: Callable[[], object]  # by the format's usual library, which checks nothing


def raw_table(rows: int, users: int = 0, categories: int = 12) -> pd.DataFrame:
    """Return a table as people export them, with gaps, words, dates, prices and rare codes."""
    rng, users = np.random.default_rng(0), users or rows // _ROWS_PER_USER
    income, age = rng.lognormal(10, 1, rows).round(2), rng.integers(18, 90, rows)

    def texts(pattern: str, values: Any) -> Any:
        distinct, places = np.unique(values, return_inverse=True)
        return pa.array(map(pattern.format, distinct.tolist())).take(places).to_pandas()

    return pd.DataFrame(
        {
            "user": texts("u{}", rng.integers(users, size=rows)),
            "income": np.where(rng.random(rows) < 0.05, np.nan, income),
            "age": age,
            "rate": rng.random(rows).round(4),
            "home": texts("kind {}", rng.integers(3, size=rows)),
            "region": texts("R{}", rng.integers(categories, size=rows)),
            "shop": texts("shop {}", rng.zipf(1.3, rows) % 5000),
            "joined": texts("{}", np.datetime64("2015-01-01") + rng.integers(3000, size=rows)),
            "price": texts("${:,}", rng.integers(5000, size=rows)),
            "label": texts("{}", age + 20 * rng.normal(size=rows) > 50),
        }
    )


def numbers(rows: int, columns: int) -> pd.DataFrame:
    """Return a table of measurements of very different sizes, with two rows for each user."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(rows, columns)) * np.geomspace(1, 1e4, columns)).round(3)
    roles = pd.DataFrame({"user": np.arange(rows) // 2, "label": (x[:, 0] > 0).astype(int)})
    return pd.concat([pd.DataFrame(x).add_prefix("x"), roles], axis=1)


def as_csv(table: pd.DataFrame, folder: Path) -> Stored:
    options = pyarrow.csv.WriteOptions(quoting_style="needed")
    pyarrow.csv.write_csv(pa.Table.from_pandas(table), path := folder / "rows.csv", options)
    return Stored(path, partial(pd.read_csv, path))


def as_parquet(table: pd.DataFrame, folder: Path) -> Stored:
    table.to_parquet(path := folder / "rows.parquet")
    return Stored(path, partial(pd.read_parquet, path))


def _images(rows: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    return rng.integers(256, size=(rows, _SIDE, _SIDE), dtype=np.uint8), rng.integers(10, size=rows)


def _by_user(rows: int) -> dict[str, tuple[Any, Any]]:
    parts = (np.split(values, rows // _ROWS_PER_USER) for values in _images(rows))
    return {f"u{k}": pair for k, pair in enumerate(zip(*parts, strict=True))}


def npz(rows: int, folder: Path) -> Stored:
    x, y = _images(rows)
    np.savez(path := folder / "rows.npz", x=x, y=y, client=np.arange(rows) // _ROWS_PER_USER)
    return Stored(path, partial(_plain_npz, path))


def idx(rows: int, folder: Path) -> Stored:
    paths = folder / "train-images-idx3-ubyte", folder / "train-labels-idx1-ubyte"
    for path, values in zip(paths, _images(rows), strict=True):
        head = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
        path.write_bytes(head + values.astype(np.uint8).tobytes())
    return Stored(folder, partial(np.fromfile, paths[0], np.uint8))


def leaf(rows: int, folder: Path) -> Stored:
    users = {
        user: {"x": (x.reshape(len(x), -1) / 256).tolist(), "y": y.tolist()}
        for user, (x, y) in _by_user(rows).items()
    }
    (path := folder / "rows.json").write_text(json.dumps({"user_data": users}))
    return Stored(path, partial(_plain_json, path))


def tff(rows: int, folder: Path) -> Stored:
    import h5py

    with h5py.File(path := folder / "rows.h5", "w") as file:
        for user, (x, y) in _by_user(rows).items():
            file[f"examples/{user}/pixels"], file[f"examples/{user}/label"] = x, y
    return Stored(path, partial(_plain_hdf5, path))


def pngs(rows: int, folder: Path) -> Stored:
    """Write a Parquet file of encoded images, as Hugging Face stores them."""

    def encoded(pixels: Any) -> dict[str, bytes]:
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue()}

    (x, y), users = _images(rows), np.arange(rows) // _ROWS_PER_USER
    table = pd.DataFrame({"image": [*map(encoded, x)], "label": y, "user": users})
    path = as_parquet(table, folder).source
    return Stored(path, partial(_plain_pngs, path))


def _plain_npz(path: Path) -> object:
    return dict(np.load(path))


def _plain_json(path: Path) -> object:
    return json.loads(path.read_bytes())


def _plain_hdf5(path: Path) -> object:
    import h5py

    with h5py.File(path) as file:
        return [(own["pixels"][...], own["label"][...]) for own in file["examples"].values()]


def _plain_pngs(path: Path) -> object:
    cells = pd.read_parquet(path)["image"]
    return [np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in cells]

"""Writers of small sources in every format, and ways to compare what is read from them."""

import gzip
import io
import json
import struct
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedbound.sim.config.data import Data
from fedbound.sim.data.federation import load_federation
from fedbound.sim.errors import InputError


def load(source, seed=0, **keys):
    """A path, or data in memory. Nothing is held out unless asked for."""
    keys = {"test_fraction": 0} | keys
    if isinstance(source, Path):
        return load_federation(Data(source=str(source), **keys), seed)
    return load_federation(Data(source="given", **keys), seed, rows=source)


def refusal(source, **keys):
    with pytest.raises(InputError) as caught:
        load(source, **keys)
    return str(caught.value)


def noted(data, words):
    return any(words in note for note in data.notes)


def assert_same(one, other):
    for name in "features", "labels", "counts", "test_features", "test_labels":
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name), name, strict=True)
    assert (one.class_names, one.client_names) == (other.class_names, other.client_names)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def scaled(images):
    return images.astype(np.float32) / np.float32(255)


def write_leaf(path, users, /, **changes):
    """`users` maps each id to its (x, y)."""
    top = {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }
    return write(path, json.dumps(top | changes))


def write_tff(path, clients):
    with h5py.File(path, "w") as file:
        for client, datasets in clients.items():
            for name, values in datasets.items():
                file[f"examples/{client}/{name}"] = values
    return path


def write_idx(path, values, shape=None):
    shape = shape or values.shape
    content = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
    content += values.astype(np.uint8).tobytes()
    return write(path, gzip.compress(content) if path.suffix == ".gz" else content)


def write_idx_pair(folder, stem, images, labels, suffix=""):
    write_idx(folder / f"{stem}-labels-idx1-ubyte{suffix}", np.array(labels))
    return write_idx(folder / f"{stem}-images-idx3-ubyte{suffix}", images)


def png(image):
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "PNG")
    return stream.getvalue()


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_images(path, encoded, writers, labels):
    """As FEMNIST is on Hugging Face."""
    columns = {
        "image": [{"bytes": image, "path": None} for image in encoded],
        "writer_id": writers,
        "hsf_id": [4] * len(labels),
        "character": labels,
    }
    return write_parquet(path, columns, row_group_size=2)


KINDS = ["csv", "leaf", "idx", "idx.gz", "npz", "hdf5", "images", "parquet", "vectors"]


def sound(folder, kind):
    x, y = pixels(4, 3, 3), [0, 1, 0, 1]
    match kind:
        case "idx" | "idx.gz":
            return write_idx_pair(folder, "train", x, y, kind.removeprefix("idx"))
        case "npz":
            np.savez_compressed(folder / "a.npz", x=x, y=y, client=["a"] * 4)
            return folder / "a.npz"
        case "hdf5":
            return write_tff(folder / "a.h5", {"a": {"pixels": x, "label": y}})
        case "images":
            return write_images(folder / "a.parquet", [png(i) for i in x], ["a"] * 4, y)
        case "parquet":
            return write_parquet(folder / "a.parquet", {"x": list("pqpq"), "z": x[:, 0, 0], "y": y})
        case "vectors":
            return write_parquet(folder / "a.parquet", {"x": x[:, 0].tolist(), "y": y})
        case "leaf":
            return write_leaf(folder / "a.json", {"a": (x[:, 0].tolist(), y)})
        case "csv":
            return write(folder / "a.csv", 'client,x,z,label\n"a",2.5,p,0\na,-4,q,1\na,7,q,1\n')


def visits(rare=False):
    """20 users, and perhaps one more with a colour and a label of its own."""
    rows = pd.DataFrame({"user": np.arange(60) // 3, "x": np.arange(60) % 7 / 4})
    rows = rows.assign(colour=["red", "blue"] * 30, label=["no", "no", "yes"] * 20)
    return pd.concat(
        [rows, pd.DataFrame([[20, 1, "mauve", "perhaps"]], columns=rows.columns)[: int(rare)]]
    )

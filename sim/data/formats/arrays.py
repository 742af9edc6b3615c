"""Named arrays, from an .npz file or from memory."""

import math
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fedbound.sim.data import limits
from fedbound.sim.data.formats.parts import Block, from_blocks, joined
from fedbound.sim.data.names import as_column, client_ids
from fedbound.sim.data.source import Source, listed, reading
from fedbound.sim.errors import InputError

_ROLES = ("x", "y", "client", "x_test", "y_test")
_MEDMNIST = {
    "train_images": "x",
    "train_labels": "y",
    "test_images": "x_test",
    "test_labels": "y_test",
}


def read_npz(path: Path, notes: list[str]) -> Source:
    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        sizes = {
            key: _declared_size(archive, member, f"{path}, {key}")
            for key, member in members.items()
            if member.endswith(".npy")
        }
        keys = _keys(sizes, path, notes).values()
        limits.check_unpacked(sum(sizes[key] for key in keys), path.stat().st_size, path)
        arrays = {}
        for key in keys:
            with archive.open(members[key]) as stream:
                arrays[key] = npy.read_array(stream, allow_pickle=False)
    return read_arrays(arrays, path, notes)


def read_arrays(given: Mapping[str, Any], origin: object, notes: list[str]) -> Source:
    keys = _keys(given, origin, notes)
    arrays, places = {}, {role: f"{origin}, {key}" for role, key in keys.items()}
    for role, key in keys.items():
        if np.ma.is_masked(given[key]):
            raise InputError(f"{places[role]}: has masked values. Fill them in, or remove them.")
        try:
            arrays[role] = np.asarray(given[key])
            if role != "x" and role != "x_test" and _is_plain_list(given[key]):
                arrays[role] = np.array(given[key], object)  # NumPy would give all one type
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{places[role]}: not an array ({error}). Give a NumPy array, rows first."
            ) from None
        limits.check_shape(arrays[role].shape, places[role])

    def blocks(x: str, y: str) -> list[Block]:
        return [Block(arrays[x], arrays[y], places[x], places[y])] if x in arrays else []

    source = from_blocks(blocks("x", "y"), blocks("x_test", "y_test"), origin, notes)
    rows = given[keys["x"]]
    types = {str(np.asarray(row).dtype) for row in rows} if isinstance(rows, list | tuple) else ()
    uneven = f"{places['x']}: its rows hold {listed(sorted(types))}" * (len(types) > 1)
    source = replace(source, has_test_split="x_test" in arrays, uneven=uneven)
    if "client" not in arrays:
        return source
    ids, count = arrays["client"], len(arrays["y"])
    if ids.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{places['client']} has shape {ids.shape}. Give one id for each of the {count:,} rows."
        )
    column = as_column(joined([ids.reshape(-1)]))
    return replace(source, clients=client_ids(column, lambda k: f"{places['client']}[{k}]", notes))


def _is_plain_list(values: Any) -> bool:
    return isinstance(values, list | tuple) and set(map(type, values)) <= {int, float, bool, str}


def _keys(given: Iterable[str], origin: object, notes: list[str]) -> dict[str, str]:
    """Each role's key, in any letter case. Keras calls x and y `x_train` and `y_train`."""
    keys: dict[str, str] = {}
    others = []
    roles = [str(key).strip().lower().removesuffix("_train") for key in given]
    for key, role in zip(given, roles, strict=True):
        if "x" not in roles:
            role = _MEDMNIST.get(role, role)
        if role not in _ROLES:
            others.append(key)
        elif keys.setdefault(role, key) != key:
            raise InputError(f"{origin}: holds both {keys[role]} and {key}. Keep one.")
    needed = ["x", "y"] + ["x_test", "y_test"] * ("x_test" in keys or "y_test" in keys)
    if absent := [role for role in needed if role not in keys]:
        raise InputError(
            f"{origin}: there is no array {absent[0]!r} among {listed(list(given)) or 'none'}. "
            "Name the features x, the labels y and any client ids client; "
            "a test split is x_test and y_test."
        )
    if others:
        notes.append(f"Left out the arrays {listed(others)}.")
    return keys


def _declared_size(archive: zipfile.ZipFile, member: str, place: str) -> int:
    with archive.open(member) as stream:
        old = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise InputError(
            f"{place}: holds pickled Python objects, and unpickling can run any code. "
            "Save it as numbers or text, with .astype(float) or .astype(str)."
        )
    limits.check_shape(shape, place)
    return math.prod(shape) * dtype.itemsize

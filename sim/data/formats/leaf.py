"""LEAF's JSON: `users`, `num_samples`, and `user_data` with each user's `x` and `y`."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedbound.sim.compute.progress import each_of
from fedbound.sim.data.formats.parts import Block, from_blocks
from fedbound.sim.data.formats.text import open_text
from fedbound.sim.data.source import Files, Source, listed, quoted, reading
from fedbound.sim.errors import InputError


def read_leaf(files: Files, notes: list[str]) -> Source:
    every = [*files.train, *files.test]
    shards = dict(zip(every, each_of(lambda path: _shard(path, notes), every), strict=True))
    train, test = ([block for path in paths for block in shards[path]] for paths in files)
    if split := [user for user, count in Counter(b.client for b in train).items() if count > 1]:
        notes.append(f"Joined the rows of users that are in several shards: {listed(split)}.")
    return from_blocks(train, test, files.train[0], notes)


def _shard(path: Path, notes: list[str]) -> list[Block]:
    with reading(path, "JSON"), open_text(path) as file:
        top = json.load(file, object_pairs_hook=lambda pairs: _object(pairs, path))
    if not isinstance(top, dict) or not isinstance(top.get("user_data"), dict):
        raise InputError(
            f"{path}: not in LEAF's layout, an object with users, num_samples and user_data. "
            "Save a table of records as CSV or Parquet."
        )
    data = top["user_data"]
    with reading(path, "LEAF JSON"):
        blocks = {user: _block(user, rows, path) for user, rows in data.items()}
    users, declared = top.get("users", list(data)), top.get("num_samples")
    if not isinstance(users, list):
        raise InputError(f"{path}: users should be a list of ids. Correct it, or remove it.")
    users = [str(user) for user in users]
    if odd := sorted(set(users) ^ set(data)):
        raise InputError(
            f"{path}: only one of users and user_data has {listed(odd)}. Give both the same ids."
        )
    if declared is not None:
        if not isinstance(declared, list) or len(declared) != len(users):
            raise InputError(f"{path}: num_samples should list one count for each of users.")
        for user, count in zip(users, declared, strict=True):
            if count != len(blocks[user].y):
                raise InputError(
                    f"{path}: num_samples gives user {quoted(user)} {quoted(count)} rows but it "
                    f"has {len(blocks[user].y)} labels. Correct whichever is wrong."
                )
    others = top.keys() - {"users", "num_samples", "user_data"}
    others |= {key for rows in data.values() for key in rows} - {"x", "y"}
    if others:
        notes.append(f"Left out the keys {listed(sorted(others))}.")
    return list(blocks.values())


def _object(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    """Packs a user's rows as soon as they are parsed: lists of floats take four times the room."""
    table = dict(pairs)
    if len(table) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"{path}: the key {quoted(key)} appears twice in one object. Keep one.")
    if isinstance(table.get("x"), list):
        with suppress(ValueError):
            packed = np.array(table["x"], dtype=object)
            if set(map(type, packed.flat)) <= {float, int, bool, type(None)}:
                table["x"] = packed.astype(np.float64)  # null becomes NaN, reported by its place
    return table


def _block(user: str, rows: Any, path: Path) -> Block:
    place = f"{path}, user {quoted(user)}"
    x, y = (rows.get(key) if isinstance(rows, dict) else None for key in "xy")
    if not isinstance(x, list | np.ndarray) or not isinstance(y, list):
        raise InputError(f"{place}: should hold the lists x and y. Add them, or remove the user.")
    if isinstance(x, list):
        raise InputError(f"{place}, x{_fault(x)}")
    labels = np.array(y, dtype=object)
    if set(map(type, labels.flat)) <= {float, int} and labels.ndim > 1:
        labels = labels.astype(np.float64)
    return Block(x, labels, f"{place}, x", f"{place}, y", user)


def _fault(x: list[Any]) -> str:
    """Why rows could not be packed, after the index of the first at fault."""
    for k, row in enumerate(x):
        cells = np.array(row, dtype=object)
        for j, cell in enumerate(cells.flat):
            if not isinstance(cell, float | int | None):
                return (
                    f"[{k}{f', {j}' * cells.ndim}]: {quoted(cell)} is not a number. Give each row "
                    "as numbers; text and the names of image files have to be converted first."
                )
        if cells.shape != (shape := np.array(x[0], dtype=object).shape):
            return f"[{k}]: has shape {cells.shape} but x[0] has {shape}. Give all rows one shape."
    return ": is not an array of numbers. Give all rows one shape."

"""IDX, the format of MNIST, EMNIST and Fashion-MNIST: a file of images and one of labels."""

import gzip
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.data import limits
from fedbound.sim.data.formats.parts import Block, from_blocks
from fedbound.sim.data.source import Files, Source, listed, reading
from fedbound.sim.errors import InputError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(files: Files, notes: list[str]) -> Source:
    train, test = ([_pair(paths, notes)] if paths else [] for paths in files)
    return from_blocks(train, test, files.train[0], notes)


def _pair(paths: list[Path], notes: list[str]) -> Block:
    images, labels = (_only(paths, word) for word in ("images", "labels"))
    x = _array(images)
    if images.name.lower().startswith("emnist") and x.ndim == 3:
        notes.append("Turned the images upright; EMNIST stores them transposed.")
        x = x.swapaxes(1, 2)
    return Block(x, _array(labels), str(images), str(labels))


def _only(paths: list[Path], word: str) -> Path:
    """torchvision keeps each file beside its .gz, and the two count as one."""
    named = sorted((path for path in paths if word in path.name.lower()), reverse=True)
    found = list({path.name.removesuffix(".gz"): path for path in named}.values())
    if not found:
        raise InputError(
            f"{paths[0]}: no IDX file of its {word} is beside it. Add the one with {word!r} "
            "in its name."
        )
    if len(found) > 1:
        raise InputError(
            f"{paths[0].parent}: holds several data sets ({listed([p.name for p in found], 3)}). "
            "Set data.source to the training images of one."
        )
    return found[0]


def _array(path: Path) -> NDArray[Any]:
    with reading(path, "IDX"), path.open("rb") as file:
        # By content, because browsers unpack a download and leave its name.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        zeros, code, axes = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in _TYPES or not axes:
            raise ValueError("it does not start as one")
        shape, dtype = struct.unpack(f">{axes}I", stream.read(4 * axes)), np.dtype(_TYPES[code])
        limits.check_shape(shape, path)
        size = math.prod(shape) * dtype.itemsize
        limits.check_unpacked(size, path.stat().st_size, path)
        content = stream.read(size)
        if len(content) < size or stream.read(1):
            held = f"only {len(content):,}" if len(content) < size else "more"
            raise ValueError(f"its header declares {size:,} bytes and it holds {held}")
        return np.frombuffer(content, dtype).reshape(shape)

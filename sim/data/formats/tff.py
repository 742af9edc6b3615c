"""TensorFlow Federated's HDF5: a group `examples/<id>` for each client."""

import math
from pathlib import Path
from typing import Any

from fedbound.sim.compute.progress import each_of, reached
from fedbound.sim.data import limits
from fedbound.sim.data.formats.parts import Block, from_blocks
from fedbound.sim.data.source import Files, Source, listed, reading
from fedbound.sim.errors import InputError

_FEATURES, _LABELS = ("pixels", "image", "x", "features"), ("label", "y")


def read_tff(files: Files, notes: list[str]) -> Source:
    every = [*files.train, *files.test]
    found = dict(zip(every, each_of(lambda path: _clients(path, notes), every), strict=True))
    train, test = ([block for path in paths for block in found[path]] for paths in files)
    return from_blocks(train, test, files.train[0], notes)


def _clients(path: Path, notes: list[str]) -> list[Block]:
    try:
        import h5py
    except ImportError:
        raise InputError(
            f'{path}: reading HDF5 needs the hdf5 extra. Install it with pip install ".[hdf5]".'
        ) from None

    def member(group: Any, names: tuple[str, ...], kind: type) -> Any:
        for name in names:
            if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
                raise InputError(f"{path}: {name} links to another file. Copy it into this one.")
            if isinstance(found := group.get(name), kind):
                return found
        raise InputError(
            f"{path}: {group.name} has no {' or '.join(names)}, only {listed(list(group))}. "
            "Store each client as examples/<id>/pixels and examples/<id>/label."
        )

    blocks: list[Block] = []
    others = set()
    numbers = size = 0
    with reading(path, "HDF5"), h5py.File(path, "r") as file:
        examples = member(file, ("examples",), h5py.Group)
        count = len(examples)
        for client in examples:
            reached(len(blocks) / count)
            group = member(examples, (client,), h5py.Group)
            x, y = (member(group, names, h5py.Dataset) for names in (_FEATURES, _LABELS))
            for dataset in x, y:
                limits.check_shape(dataset.shape, f"{path}, {dataset.name}")
                size += math.prod(dataset.shape) * dataset.dtype.itemsize
                limits.check_unpacked(size, path.stat().st_size, path)
                _require_stored(dataset, path)
            numbers += x.size
            limits.at_most(limits.NUMBERS, numbers, "numbers", path)
            others |= set(group) - {dataset.name.rpartition("/")[2] for dataset in (x, y)}
            blocks.append(Block(x[...], y[...], f"{path}, {x.name}", f"{path}, {y.name}", client))
    if others:
        notes.append(f"Left out each client's {listed(sorted(others))}.")
    return blocks


def _require_stored(dataset: Any, path: Path) -> None:
    """HDF5 reads what was declared and never written as zeros."""
    if (
        dataset.external
        or dataset.is_virtual
        or (dataset.size and not dataset.id.get_storage_size())
    ):
        raise InputError(
            f"{path}, {dataset.name}: its values are not stored in this file. Write them into it."
        )

"""From a path to its format, its training files and its test files."""

import re
from collections.abc import Iterator
from enum import StrEnum
from itertools import islice
from pathlib import Path

from fedbound.sim.data import limits
from fedbound.sim.data.source import Files, listed
from fedbound.sim.errors import InputError


class Format(StrEnum):
    """Each with the pattern of its files' names."""

    DELIMITED = r"\.(csv|tsv|tab|txt)$"
    PARQUET = r"\.(parquet|parq|pq)$"
    LEAF = r"\.json$"
    TFF = r"\.(h5|hdf5|hdf)$"
    NPZ = r"\.npz$"
    IDX = r"[-._]idx\d?(-\w+)?(\.gz)?$"


_KNOWN = ".csv, .tsv, .txt, .parquet, LEAF .json, TFF .h5, .npz and IDX files"
_SPLITS = {
    "train": r"train(ing)?",
    "test": r"test(ing)?|t10k",
    "validation": r"val(id(ation)?)?|dev",
}
_DEPTH = 3


def locate(path: Path, notes: list[str]) -> tuple[Format, Files]:
    if path.is_dir():
        return _folder(path, notes)
    if not path.is_file():
        problem = "not a regular file" if path.exists() else "no such file or folder"
        raise InputError(f'{path}: {problem}. Set data.source to a file, a folder or "digits".')
    kind = _format(path)
    if kind is None:
        raise InputError(
            f"{path}: not a kind of file that fedbound reads, going by its name. It reads "
            f"{_KNOWN}; unpack an archive, and save a spreadsheet as CSV."
        )
    if kind in (Format.IDX, Format.TFF) and _split(path.name) == "train":  # these come in sets
        beside = sorted(p for p in path.parent.iterdir() if _set_name(p) == _set_name(path))
        return kind, _by_split([p for p in beside if p.is_file()], path.parent, notes)
    if kind is Format.IDX:
        raise InputError(f"{path}: set data.source to its folder, or to the training images.")
    return kind, Files([path], [])


def _folder(folder: Path, notes: list[str]) -> tuple[Format, Files]:
    paths = list(islice(_walk(folder, _DEPTH), limits.FILES + 1))
    limits.at_most(limits.FILES, len(paths), "or more files", folder)
    paths = [path for path in paths if _format(path)]
    if not paths:
        raise InputError(f"{folder}: holds no data that fedbound reads. It reads {_KNOWN}.")
    training = [path for path in paths if _split(*path.relative_to(folder).parts) == "train"]
    leading = training or [path for path in paths if path.suffix.lower() != ".txt"] or paths
    examples = {(_format(path), path.parent): path for path in leading}
    if len(examples) > 1:
        names = [str(path.relative_to(folder)) for path in examples.values()]
        raise InputError(
            f"{folder}: holds data of several kinds or in several folders ({listed(names, 4)}). "
            "Set data.source to one file, or to a folder with one data set."
        )
    kind = _format(leading[0])
    assert kind is not None
    files = _by_split([path for path in paths if _format(path) is kind], folder, notes)
    most = {Format.TFF: (1, 1), Format.NPZ: (1, 0)}.get(kind)  # these do not come in shards
    if most and (len(files.train) > most[0] or len(files.test) > most[1]):
        names = [path.name for path in files.train + files.test]
        raise InputError(
            f"{folder}: holds several data sets ({listed(names, 4)}). Set data.source to the "
            "training file of one; an .npz file keeps its test split as x_test and y_test."
        )
    if unread := sorted(set(paths) - {*files.train, *files.test}):
        notes.append(f"Left out the files {listed([str(p.relative_to(folder)) for p in unread])}.")
    return kind, files


def _by_split(paths: list[Path], folder: Path, notes: list[str]) -> Files:
    splits: dict[str | None, list[Path]] = {"train": [], "test": [], None: []}
    for path in paths:
        splits.setdefault(_split(*path.relative_to(folder).parts), []).append(path)
    files = Files(splits["train"] or splits[None], splits["test"])
    if not files.train:
        raise InputError(
            f"{folder}: holds only test or validation files. Add the training files, or set "
            "data.source to the one file to train on."
        )
    for purpose, shards in zip(("training", "test"), files, strict=True):
        _require_every_shard(shards)
        if shards:
            names = [str(path.relative_to(folder)) for path in shards]
            notes.append(f"Read the {purpose} rows from {listed(names, 4)}.")
    return files


def _require_every_shard(shards: list[Path]) -> None:
    for path in shards:
        if (total := re.search(r"\d-of-(\d+)", path.name)) and int(total[1]) != len(shards):
            raise InputError(
                f"{path}: is one of {int(total[1])} shards but {len(shards)} are there. "
                "Download them all, or set data.source to one file."
            )


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    """In the order of their numbers, and without the files that programs keep to themselves."""

    def numbered(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)

    for path in sorted(folder.iterdir(), key=lambda path: (numbered(path), path.name)):
        if path.name.startswith((".", "_", "~$")):
            continue
        if path.is_file():
            yield path
        elif depth and path.is_dir():
            yield from _walk(path, depth - 1)


def _format(path: Path) -> Format | None:
    return next((kind for kind in Format if re.search(kind, path.name.lower())), None)


def _split(*parts: str) -> str | None:
    """The split that a relative path names. The first part to name exactly one decides."""
    for part in parts:
        words = re.findall(r"t10k|[a-z]+", part.lower())
        named = [s for s, rule in _SPLITS.items() if any(re.fullmatch(rule, w) for w in words)]
        if len(named) == 1:
            return named[0]
    return None


def _set_name(path: Path) -> str:
    """What the files of one data set have in common."""
    own = rf"{_SPLITS['train']}|{_SPLITS['test']}|images|labels|{Format.IDX}"
    return re.sub(own, "*", path.name.lower())

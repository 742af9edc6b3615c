"""Who may write a folder: one process at a time, and never over what is there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

import filelock

from fedbound.sim.errors import FolderBusy, InputError
from fedbound.sim.files.atomic import DRAFTS

_LOCK = ".lock"
_UNFINISHED = ".unfinished"  # lists the patterns of the files that a job has yet to complete


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and hold it. The system lets go when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FolderBusy(
            f"{folder} is being written by another process. Wait for it, or choose another folder."
        ) from None
    try:
        for draft in folder.glob(DRAFTS):  # of a writer that was killed
            draft.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def require_unused(folder: Path) -> None:
    """A folder in which nothing whole was ever written counts as empty."""
    if folder.exists() and (not folder.is_dir() or _contents(folder)):
        is_run = (folder / "summary.json").is_file()
        raise InputError(
            f"{folder} already exists and is not an empty folder. Results are never overwritten: "
            f"choose another{', or continue its run with `run --resume`' * is_run}."
        )


@contextmanager
def new_folder(folder: Path | None, *written: str) -> Iterator[None]:
    """Hold an unused folder for a job that cannot be resumed. With no folder, do nothing.

    `written` are the relative paths, or glob patterns, of the files and whole subfolders that the
    job makes. If it fails or is killed, the next job deletes those and nothing else.
    """
    if folder is None:
        yield
        return
    marker, is_new = folder / _UNFINISHED, not folder.exists()
    if not (folder / _LOCK).exists() and not marker.exists():
        require_unused(folder)  # before the lock, which would add a file to someone's folder
    with locked(folder):
        try:
            _clear_unfinished(folder)
            marker.write_text("\n".join(written))
            yield
            marker.unlink()
        finally:
            if _contents(folder) == {marker}:  # it failed before it wrote anything
                marker.unlink()
            if not marker.exists():
                with suppress(OSError):
                    (folder / _LOCK).unlink()
                    if is_new:
                        folder.rmdir()  # only if it is empty


def _clear_unfinished(folder: Path) -> None:
    """Delete what a job that did not finish left behind, unless anything else is there too."""
    marker, found = folder / _UNFINISHED, _contents(folder)
    patterns = [_UNFINISHED, *marker.read_text().split()] if marker in found else []

    def is_the_jobs(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        if path.is_dir() and any(pattern.startswith(f"{name}/") for pattern in patterns):
            return all(map(is_the_jobs, path.iterdir()))
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    if all(map(is_the_jobs, found)):
        for path in *(found - {marker}), *(found & {marker}):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    require_unused(folder)


def _contents(folder: Path) -> set[Path]:
    return {path for path in folder.iterdir() if path.name != _LOCK and not path.match(DRAFTS)}


@contextmanager
def numbered_folder(stem: str) -> Iterator[Path]:
    """Make the first of stem-1, stem-2, … that no other job has. It is removed if left empty."""
    for number in count(1):
        with suppress(FileExistsError):
            (folder := Path(f"{stem}-{number}")).mkdir(parents=True)
            break
        if not folder.parent.is_dir():
            raise InputError(f"{folder.parent} is not a folder. Move it, or give --out.")
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()

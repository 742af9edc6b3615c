"""Who may write a folder: one process at a time, and never over what is there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedbound.sim.errors import FolderBusy, InputError
from fedbound.sim.files.atomic import DRAFTS

_LOCK = ".lock"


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
        yield
    finally:
        lock.release()


def require_unused(folder: Path) -> None:
    """A folder in which nothing whole was ever written counts as empty."""
    if folder.exists() and (
        not folder.is_dir()
        or any(path.name != _LOCK and not path.match(DRAFTS) for path in folder.iterdir())
    ):
        is_run = (folder / "summary.json").is_file()
        raise InputError(
            f"{folder} already exists and is not an empty folder. Results are never overwritten: "
            f"choose another{', or continue its run with `run --resume`' * is_run}."
        )

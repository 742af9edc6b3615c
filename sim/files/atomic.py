"""Writing a file so that neither a crash nor a full disk leaves half of it."""

import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

DRAFTS = ".*.draft"  # Parquet readers skip names that start with a dot


def write_whole(
    path: Path, content: bytes, keep_old_as: Path | None = None, mode: int = 0o666
) -> None:
    """Replace the file in one step. When this returns, it is on the disk."""
    draft = draft_of(path)
    try:
        draft.touch(mode)
        append(draft, content)
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        put_in_place(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """Return a new name for a draft of the file, so that two writers never share one.

    It lacks the file's suffixes, by which TensorBoard would take a draft for a log.
    """
    stem = path.name.partition(".")[0][:100]
    return path.with_name(DRAFTS.replace("*", f"{stem}.{uuid4().hex[:8]}"))


def append(path: Path, content: bytes) -> None:
    """Add all of the content, or if the disk takes only a part, none."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, size)
        raise OSError(error.errno, error.strerror, str(path)) from None


def put_in_place(draft: Path, path: Path) -> None:
    draft.replace(path)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

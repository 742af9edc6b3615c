"""Writing a file so that neither a crash nor a full disk leaves half of it."""

import errno
import os
import platform
import subprocess
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

DRAFTS = ".*.draft"  # Parquet readers skip names that start with a dot
_OWNER_RIGHTS = "S-1-3-4"  # Windows' name, in any language, for whoever owns a file


def write_whole(
    path: Path, content: bytes, keep_old_as: Path | None = None, mode: int = 0o666
) -> None:
    """Replace the file in one step. When this returns, it is on the disk.

    With a `mode` of 0o600 only its owner can read it, on Windows too.
    """
    draft = draft_of(path)
    try:
        draft.touch(mode)
        if not mode & 0o077 and platform.system() == "Windows":
            _keep_to_owner(draft)
        append(draft, content)
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        put_in_place(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)


def _keep_to_owner(path: Path) -> None:
    """Windows ignores a mode. Replace the rights that the file inherits by its owner's alone."""
    program = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "icacls.exe")
    command = [str(program), str(path), "/inheritance:r", "/grant:r", f"*{_OWNER_RIGHTS}:F"]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        raise OSError(errno.EACCES, "this disk cannot keep other users from reading it")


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

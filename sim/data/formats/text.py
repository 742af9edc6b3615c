"""A text file, compressed or not, within the limits on its size."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from pandas.io.common import get_handle

from fedbound.sim.compute.progress import reached
from fedbound.sim.data import limits


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    limits.at_most(limits.TEXT_BYTES, path.stat().st_size, "bytes", path)
    with get_handle(path, "rb", compression="infer", is_text=False) as handles:
        yield io.TextIOWrapper(io.BufferedReader(_Counted(handles.handle, path)), "utf-8-sig")


class _Counted(io.RawIOBase):
    """What a compressed file will unpack to is known only as it does."""

    def __init__(self, stream: Any, path: Path):
        self._stream, self._path, self._stored, self._count = stream, path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto(buffer)
        self._count += size
        limits.at_most(limits.TEXT_BYTES, self._count, "or more bytes", self._path)
        limits.check_unpacked(self._count, self._stored, self._path)
        reached(self._count / max(self._stored, 1))  # too soon, if the file is compressed
        return size

"""TensorBoard's file of events.

Its own writer works in a thread, which hides a full disk and cannot be told to write after the
summary. It also sums each record in pure Python, which takes longer than a small round.
"""

import os
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import CRC_TABLE

from fedbound.sim.files.atomic import append, draft_of, put_in_place

_STEM, _RESUMED = "events.out.tfevents", "resumed"
_CRC_TABLE = np.array(CRC_TABLE, dtype=np.uint32)


def event_files(folder: Path) -> list[Path]:
    """The run's own, without the predictions. The last is the one in use."""
    return sorted(folder.glob(f"{_STEM}.*[0-9]"))


def overlay_file(folder: Path) -> Path:
    """Where the predictions go: after the run's own events."""
    resumed = [path.name for path in event_files(folder) if _RESUMED in path.name]
    return folder / f"{max(resumed, default=_STEM)}.predictions"


def replace_events(folder: Path, batches: Iterable[Sequence[Event]]) -> Path:
    """Make these the run's only events. At no moment are both they and the old ones in a log.

    A running TensorBoard reads files in the order of their names, never goes back, and stops for
    good at one that has gone. So the new name sorts last, and the old files stay, emptied.
    """
    earlier = sorted(folder.glob(f"{_STEM}.*"))
    stamp = f"{_RESUMED}.{time.time_ns()}" if earlier else f"{int(time.time()):010}"
    path = folder / f"{_STEM}.{stamp}.{os.getpid()}"
    draft, last = draft_of(path), max(event_files(folder), default=path)
    try:
        draft.unlink(missing_ok=True)
        for events in batches:
            append_events(draft, events)
        for other in set(earlier) - {last}:
            os.truncate(other, 0)
        put_in_place(draft, last)
    finally:
        draft.unlink(missing_ok=True)
    last.replace(path)
    last.touch()
    return path


def append_events(path: Path, events: Sequence[Event]) -> None:
    append(path, records(events))


def records(events: Sequence[Event]) -> bytes:
    bodies = [event.SerializeToString() for event in events]
    lengths = [struct.pack("<Q", len(body)) for body in bodies]
    framed = zip(lengths, _checksums(lengths), bodies, _checksums(bodies), strict=True)
    return b"".join(map(b"".join, framed))


def wall_times(folder: Path) -> Iterator[tuple[int, float]]:
    """When each step was logged, as far as the files can be read."""
    for path in event_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file, suppress(struct.error, DecodeError):
            while (length := struct.unpack("<Q4x", file.read(12))[0]) < size:
                event = Event.FromString(file.read(length + 4)[:length])
                yield event.step, event.wall_time


def _checksums(messages: Sequence[bytes]) -> list[bytes]:
    """The masked CRC-32C of each, all at once.

    Starting from all ones is the same as inverting the first four bytes and starting from zero,
    and then leading zeros change nothing, so the messages can be padded to one length.
    """
    width = max(map(len, messages))
    inverted = (bytes(255 - byte for byte in m[:4]) + m[4:] for m in messages)
    padded = np.frombuffer(b"".join(m.rjust(width, b"\0") for m in inverted), np.uint8)
    crc: NDArray[np.integer] = np.zeros(len(messages), np.uint32)
    for column in padded.reshape(-1, width).T:
        crc = _CRC_TABLE.take(crc.astype(np.uint8) ^ column) ^ (crc >> 8)
    masked = (~crc >> 15 | ~crc << 17) + np.uint32(0xA282EAD8)
    return [struct.pack("<I", value) for value in masked.tolist()]

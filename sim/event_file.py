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

from fedbound.sim.atomic import append, draft_of, put_in_place

_CRC_TABLE = np.array(CRC_TABLE, dtype=np.uint32)


def event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("events.out.tfevents.[0-9]*"))


def replace_events(folder: Path, batches: Iterable[Sequence[Event]]) -> Path:
    """Make these the run's only events. At no moment are both they and the old ones in a log."""
    path = folder / f"events.out.tfevents.{int(time.time()):010}.{os.getpid()}"
    draft, (old, *others) = draft_of(path), event_files(folder) or [path]
    try:
        draft.unlink(missing_ok=True)
        for events in batches:
            append_events(draft, events)
        for other in others:
            other.unlink()
        put_in_place(draft, old)
    finally:
        draft.unlink(missing_ok=True)
    return old.replace(path)  # a running TensorBoard would not read a name that it knows again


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

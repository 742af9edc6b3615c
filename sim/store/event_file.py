"""TensorBoard's file of events.

Its own writer works in a thread, which hides a full disk and cannot be told to write after the
summary. It also sums each record in pure Python, which takes longer than a small round.

A running TensorBoard follows a resumed run, but its HParams tab keeps the old `rounds` until it is
restarted.
"""

import os
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import google_crc32c
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from fedbound.sim.files.atomic import append, draft_of, put_in_place

_STEM, _RESUMED = "events.out.tfevents", "resumed"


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
    parts = (part for pair in zip(lengths, bodies, strict=True) for part in pair)
    return b"".join(part + _checksum(part) for part in parts)


def wall_times(folder: Path) -> Iterator[tuple[int, float]]:
    """When each step was logged, as far as the files can be read."""
    for path in event_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file, suppress(struct.error, DecodeError):
            while (length := struct.unpack("<Q4x", file.read(12))[0]) < size:
                event = Event.FromString(file.read(length + 4)[:length])
                yield event.step, event.wall_time


def _checksum(message: bytes) -> bytes:
    """The format's masked CRC-32C."""
    crc = google_crc32c.value(message)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

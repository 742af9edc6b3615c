"""Ctrl-C and SIGTERM, held back while files are written."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_stop(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of either signal, unless the process was told to ignore it."""
    stops = signal.SIGINT, signal.SIGTERM
    main = threading.current_thread() is threading.main_thread()  # no other gets signals
    before = {s: signal.getsignal(s) for s in stops if main}
    before = {s: old for s, old in before.items() if old not in (None, signal.SIG_IGN)}
    try:
        for stop in before:
            signal.signal(stop, lambda number, _: handler(number))
        yield
    finally:
        for stop, old in before.items():
            signal.signal(stop, old)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal takes effect at the end."""
    received: list[int] = []
    with on_stop(received.append):
        yield
    if received:
        signal.raise_signal(received[0])

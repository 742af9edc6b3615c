"""Settings for the command line's own process. The library leaves its host's process alone."""

import atexit
import gc
import io
from contextlib import suppress

from fedbound.sim.compute.allocator import keep_freed_memory

# Torch and the other libraries make most of a million objects that live to the end. Python's usual
# thresholds would walk through all of them several times during the imports alone.
_THRESHOLDS = 2000, 10, 100
_FILES = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}


def tune_process() -> None:
    """Spend less time on managing memory: while importing, while working, and at the exit."""
    keep_freed_memory()
    gc.set_threshold(*_THRESHOLDS)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Spare the second in which Python would take every module apart before it exits.

    That would also close a file that a user's code has left open, so such files are flushed here.
    """
    for file in [one for one in gc.get_objects() if type(one) in _FILES]:
        with suppress(OSError, ValueError):
            file.flush()
    gc.freeze()

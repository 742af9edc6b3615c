"""A setting for fedbound's own processes. The library leaves its host's allocator alone."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Have glibc reuse a step's freed tensors, where it would give them back and fault them in.

    On a virtual machine those page faults can take a third of a round.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, top_pad, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -2, -3
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**28)
        mallopt(top_pad, 2**26)  # a thread's heaps, of this size, are otherwise unmapped when empty


def release_freed_memory() -> None:
    """All but what a usual job takes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(2**27)

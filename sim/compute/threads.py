"""Blocks side by side, a thread to each.

torch's pool divides every operation and waits for its slowest part. Whole blocks need no such
waiting, stay in one core's cache, and have their NumPy calls shared out too.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from typing import TypeVar

import torch

from fedbound.sim.compute.devices import threads

Part = TypeVar("Part")
T = TypeVar("T")
_MOST_LANES = 8  # each holds a block's tensors


@contextmanager
def side_by_side(
    work: Callable[[Part], T], parts: Iterable[Part], cores: int
) -> Iterator[Iterator[T]]:
    """`map(work, parts)` on so many cores, at most a block for each lane ahead of its reader.

    The reader gets a lane's share of the pool too, whose idle threads would spin on their cores.
    `parts` is read in order, and only by the reader's thread.
    """
    later = iter(parts)
    first = list(islice(later, min(cores, _MOST_LANES)))
    if (lanes := len(first)) == 1:
        with threads(cores):
            yield map(work, chain(first, later))
        return
    inference = torch.is_inference_mode_enabled()

    def in_lane(block: Part) -> T:
        with torch.inference_mode(inference), torch.no_grad():  # a thread has modes of its own
            return work(block)

    def in_order() -> Iterator[T]:
        for block in later:
            ahead.append(pool.submit(in_lane, block))
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    with threads(cores // lanes):
        pool, ahead = _pool(lanes, cores // lanes, os.getpid()), deque[Future[T]]()
        try:
            ahead.extend(pool.submit(in_lane, block) for block in first)
            yield in_order()
        finally:
            wait([future for future in ahead if not future.cancel()])


@lru_cache(maxsize=2)
def _pool(lanes: int, share: int, process: int) -> ThreadPoolExecutor:
    """Return threads that outlast the round, since new ones would set up their BLAS buffers again.

    `process` is in the key because a forked child does not inherit the threads.
    """
    return ThreadPoolExecutor(lanes, "fedbound", torch.set_num_threads, (share,))

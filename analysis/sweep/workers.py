"""Running jobs on local processes or on a Dask cluster. A job may outlive its worker."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from tempfile import NamedTemporaryFile
from typing import Any

import joblib
from joblib.externals.loky import ProcessPoolExecutor

from fedbound.sim.compute.allocator import keep_freed_memory
from fedbound.sim.errors import InputError

Job = Callable[[], Any]
# Gives each job's position with its result, or with the exception that it ended in, as they finish.
Workers = Callable[[Sequence[Job]], Iterator[tuple[int, Any]]]

_USUAL_WORKERS = 8  # each loads torch, and the data
_ATTEMPTS = 3
_IDLE_SECONDS = 60  # after which a process leaves, as it must if the sweep itself was killed
_CONNECT_SECONDS = 10
_one_at_a_time = threading.Lock()


@contextmanager
def local_workers(wanted: int | None, gpus: int) -> Iterator[Workers]:
    """One process for each GPU, or else for each core."""
    cores = joblib.cpu_count()
    size = wanted or gpus or min(cores, _USUAL_WORKERS)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    processes, idle = [], SimpleQueue[_Process]()
    for k in range(size):
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores // size)))
        own = {"CUDA_VISIBLE_DEVICES": visible[k % gpus]} if gpus else {}
        processes.append(_Process({"OMP_NUM_THREADS": threads, **own}))
        idle.put(processes[-1])

    def attempt(job: Job) -> Any:
        process = idle.get()
        try:
            return process.run(job)
        finally:
            idle.put(process)

    def run(jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
        futures = {waiters.submit(attempt, job): k for k, job in enumerate(jobs)}
        for future in as_completed(futures):
            yield futures[future], future.exception() or future.result()

    waiters = ThreadPoolExecutor(size)
    try:
        with warnings.catch_warnings():  # of the pool's renewing a process whose memory has grown
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            yield run
    finally:
        waiters.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.stop()


class _Process:
    """A pool of one, since a pool fails all its jobs when any of its processes dies."""

    def __init__(self, environment: dict[str, str]):
        self._environment, self._stopped, self._lock = environment, False, threading.Lock()
        self._pool = self._new_pool()

    def run(self, job: Job) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                return self._submit(job).result()
            except BrokenExecutor:
                with self._lock:
                    if self._stopped:
                        raise
                    self._pool = self._new_pool()
        raise InputError(f"its process died {_ATTEMPTS} times, perhaps for lack of memory.")

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._pool.shutdown(kill_workers=True)

    def _submit(self, job: Job) -> "Future[Any]":
        with self._lock:
            return self._pool.submit(job)

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, initializer=keep_freed_memory, env=self._environment
        )


@contextmanager
def dask_workers(address: str, shared: Path, say: Callable[[str], None]) -> Iterator[Workers]:
    """The cluster at `address`, whose workers must all see the existing folder `shared`."""
    try:
        import distributed
    except ImportError:
        raise InputError("a scheduler needs Dask. Run: pip install 'fedbound[dask]'") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"no Dask scheduler answers at {address} ({error}). Give one as tcp://HOST:PORT."
        ) from None

    def run(jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
        futures = {client.submit(_alone, job, pure=False): k for k, job in enumerate(jobs)}
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield futures[future], future.result()
            except (Exception, distributed.CancelledError) as error:
                yield futures[future], error

    with client:
        if not client.nthreads():
            say(f"Waiting for a worker to join {address}")
            client.wait_for_workers(1)
        with NamedTemporaryFile(dir=shared, prefix=".") as token:
            _require_ready(client, token.name)
        yield run


def _require_ready(client: Any, token: str) -> None:
    """These functions are the standard library's, so a worker without fedbound can answer too."""
    ours = version("fedbound")
    for worker, theirs in client.run(version, "fedbound", on_error="return").items():
        if theirs != ours and not isinstance(theirs, OSError):  # which says that it has left
            raise InputError(f"the worker {worker} lacks fedbound {ours}. Install it there.")
    for worker, seen in client.run(os.path.exists, token, on_error="ignore").items():
        if not seen:
            raise InputError(
                f"the worker {worker} cannot see {Path(token).parent}. Put the sweep and its data "
                "on storage that every worker has at the same path."
            )


def _alone(job: Job) -> Any:
    """A run sets process-wide state, and a Dask worker may have several threads."""
    with _one_at_a_time:
        return job()

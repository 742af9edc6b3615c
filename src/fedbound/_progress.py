"""The progress that every long job shows: a bar on a terminal, and elsewhere a line at times."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from time import monotonic
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

from fedbound.sim.compute.progress import followed

_Step = TypeVar("_Step")
_LEAST_PART = 0.05  # of a step; until then, loading libraries would set the pace
_REDRAW_SECONDS = 0.5
_QUIET_SECONDS = 30  # between lines of progress, where no bar can move


class _Bar:
    """A job of `total` steps, which may also say how far its present step has got."""

    def __init__(self, display: bars.Progress, title: str, total: int | None, done: int):
        self._display, self._title, self._total = display, title, total
        self._done = self._done_before = done
        self._started, self._part = monotonic(), 0.0
        self._task = display.add_task(title, total=total or 1, completed=done, status=self)

    def advance(self) -> None:
        """Count one more step as done."""
        self._done += 1
        self.reach(0.0)

    def reach(self, part: float) -> None:
        """Note the share of the present step that is done."""
        self._part = part
        self._display.update(self._task, completed=self._done + part)

    def counted(self, steps: Iterable[_Step]) -> Iterator[_Step]:
        """Yield the results of steps that are made on demand, and show each one's own progress."""
        remaining = iter(steps)
        while True:
            with followed(self.reach):
                results = [*islice(remaining, 1)]
            if not results:
                return
            yield results[0]
            self.advance()

    @contextmanager
    def busy(self, title: str) -> Iterator[None]:
        """Show a second line, for work that is not counted in steps."""
        task = self._display.add_task(title, total=None, status="")
        try:
            yield
        finally:
            self._display.remove_task(task)

    def __str__(self) -> str:
        """Return what is done, the time so far, and the time left at the same pace."""
        elapsed, done = monotonic() - self._started, self._done + self._part
        count = f"{self._done:,} of {self._total:,}" if self._total else f"{done:.0%}"
        gained, left = done - self._done_before, (self._total or 1) - done
        known = gained > _LEAST_PART and left > 0
        estimate = f", about {_clock(elapsed * left / gained)} left" if known else ""
        return f"{count} after {_clock(elapsed)}{estimate}"

    def line(self) -> str:
        return f"{self._title}: {self}"


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(min(seconds, timedelta.max.days)))


@contextmanager
def bar(title: str, total: int | None, shown: bool, done: int = 0) -> Iterator[_Bar]:
    """Show a job's progress on standard error.

    Args:
        title: What the job does.
        total: Its number of steps. With None it is a single task, whose progress is a percentage
            and leaves no line behind.
        shown: Whether to show anything.
        done: The steps that an earlier command finished.
    """
    # A notebook redraws a line after a carriage return. Rich's own way there needs ipywidgets.
    console = Console(stderr=True, force_jupyter=False)
    in_cell = shown and in_notebook()
    hidden = in_cell or not shown or (total is None and not console.is_interactive)
    columns = "{task.description}", bars.BarColumn(), "{task.fields[status]}"
    with bars.Progress(*columns, console=console, disable=hidden, transient=not total) as live:
        job, ended = _Bar(live, title, total, done), threading.Event()

        def tell() -> None:
            while not ended.wait(_QUIET_SECONDS):
                say(shown, job.line())

        def redraw() -> None:
            while not ended.wait(_REDRAW_SECONDS):
                print(f"\r{job.line():<79}", end="", file=sys.stderr, flush=True)

        teller = threading.Thread(target=redraw if in_cell else tell, daemon=True)
        if in_cell or not console.is_interactive:
            teller.start()
        try:
            yield job
        finally:
            ended.set()
            if in_cell:
                teller.join()
                print(f"\r{job.line():<79}", file=sys.stderr)


@contextmanager
def task(title: str, shown: bool) -> Iterator[None]:
    """Show the progress that the enclosed work reports through `sim.compute.progress`."""
    with bar(title, None, shown) as job, followed(job.reach):
        yield


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def say(shown: bool, line: str) -> None:
    if shown:
        print(line, file=sys.stderr)

"""How far a long task has got, for whoever shows its progress.

A task divides itself into parts, and a part may do so again. Each speaks only of its own share, so
the same search or attack can be a whole command or a small part of one. No result depends on this.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class _Task:
    tell: Callable[[float], None]
    done: float = 0.0

    def reach(self, share: float) -> None:
        if (share := min(share, 1)) > self.done:
            self.done = share
            self.tell(share)


_current = ContextVar[_Task | None]("task", default=None)


@contextmanager
def followed(tell: Callable[[float], None]) -> Iterator[None]:
    """Call `tell` with the share of the enclosed work that is done, each time that it rises."""
    token = _current.set(_Task(tell))
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def part(share: float = 1) -> Iterator[None]:
    """Make the enclosed work a task of its own, which is this share of all that is still to do."""
    whole = _current.get() or _Task(lambda _: None)
    start = whole.done
    share *= 1 - start
    with followed(lambda done: whole.reach(start + share * done)):
        yield
    whole.reach(start + share)


def in_parts(items: Sequence[_Item]) -> Iterator[tuple[_Item, AbstractContextManager[None]]]:
    """Yield each item with a `part` for its work. They share what is still to do equally."""
    return ((item, part(1 / (len(items) - k))) for k, item in enumerate(items))


def each_of(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Return the work's result for each item. They share what is still to do equally."""
    results = []
    for item, its_part in in_parts(items):
        with its_part:
            results.append(work(item))
    return results


def reached(share: float) -> None:
    """Say that this share of the present task is done."""
    if task := _current.get():
        task.reach(share)

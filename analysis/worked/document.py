"""A document, before any format. Its strings hold no markup, so every one of them is escaped."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Code(str):
    """A name, to be shown letter for letter. Other text may be read as the ledger's notation."""


Line = str | tuple[str, ...]
Row = Mapping[Line, Line | None]


class Heading(NamedTuple):
    text: Line
    level: int = 2


class Paragraph(NamedTuple):
    text: Line


class Items(NamedTuple):
    lines: list[Line]


class Table(NamedTuple):
    header: list[Line]
    rows: list[list[Line]]


class Listing(NamedTuple):
    text: str


class Picture(NamedTuple):
    file: str
    caption: str


Block = Heading | Paragraph | Items | Table | Listing | Picture


def spans(line: Line) -> tuple[str, ...]:
    return (line,) if isinstance(line, str) else line


def table(rows: Iterable[Row]) -> Table:
    """Without the columns that are None in every row."""
    listed = list(rows)
    names = dict.fromkeys(name for row in listed for name in row)
    header = [name for name in names if any(row.get(name) is not None for row in listed)]
    return Table(header, [[row.get(name) or "" for name in header] for row in listed])

"""The top of a text table: its separator, and which row is its header."""

import re
import statistics
from pathlib import Path

import clevercsv

from fedbound.sim.data.names import is_number
from fedbound.sim.data.tables.roles import LABELS, bare, folded
from fedbound.sim.errors import InputError

Record = tuple[int, list[str]]  # a row's first line, and its cells
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'(?<![^\s,;|"])"[^"]*"')  # not an inch mark, which follows a digit
_SAMPLE = 30_000  # characters that the separator is detected from


def detect_separator(lines: list[str], label: str | None, path: Path) -> str:
    """CleverCSV's choice. It is not shown a title, whose commas would mislead it."""
    if any("\0" in line for line in lines):
        raise InputError(f"{path}: holds NUL bytes, so it is not text. Save it as CSV in UTF-8.")
    names = [folded(label)] if label else LABELS[0] + LABELS[1]
    lines = [line[:_SAMPLE].strip("\n ") for line in lines if re.search(r"\w", line)]
    hopeful = (k for k, line in enumerate(map(folded, lines[:-1])) if any(n in line for n in names))
    pieces = ((k, re.split(f'[{_SEPARATORS}"]', lines[k])) for k in hopeful)
    named = (k for k, cut in pieces if cut[1:] and set(names) & set(map(folded, cut)))
    lines = lines[next(named, 0) :]
    lines = lines[: max(5, _SAMPLE // max(map(len, lines), default=1))]
    rows = _QUOTED.sub("", "\n".join(lines)).split("\n")
    offered = [s for s in _SEPARATORS if 2 * sum(s in row for row in rows) > len(rows)]
    if not offered:
        return " "
    dialect = clevercsv.Detector().detect("\n".join(lines), delimiters=offered)
    if dialect is None or not dialect.delimiter:
        raise InputError(
            f"{path}: cannot tell what separates its columns. "
            f"Say so in a first line such as sep={offered[-1]}"
        )
    return dialect.delimiter


def header_place(records: list[Record], label: str | None, path: Path) -> int:
    """The row above the data that names the label. Failing that, the first as wide as the data."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records]
    usual = max(statistics.multimode(filled[len(filled) // 2 :]))
    wide = [k for k, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2))]
    like_data = 0
    for k, (_, cells) in enumerate(records):
        has_numbers = any(map(is_number, cells))
        if label:
            named = folded(label) in map(folded, cells)
        else:  # Y is as often a label as its name
            names = LABELS[0] if has_numbers else LABELS[0] + LABELS[1]
            named = any(bare(cell) in names for cell in cells)
        if named and k > wide[0] and _repeats(records, k):
            break
        if named and filled[k] > 1 and (k in wide or (not has_numbers and 2 * filled[k] > usual)):
            return k
        like_data += has_numbers and filled[k] >= usual > 2
        if like_data > 1:  # one such row may be a title with a date in it
            break
    line, cells = records[wide[0]]
    if any(map(is_number, cells)):
        raise InputError(
            f"{path}, line {line}: this looks like data, and no header with the label's name "
            "stands above it. Add a row of column names, or set data.label_column to that name."
        )
    return wide[0]


def has_row_names(header: list[str], rows: list[Record], lines: list[str], separator: str) -> bool:
    """R starts each row with a name that has no cell in the header: quoted, or else a number.

    A decimal comma between commas also gives a cell too many, and must not pass for this.
    """
    names = [cells[0] for _, cells in rows]
    return (
        all(len(cells) == len(header) + 1 for _, cells in rows)
        and any(cells[-1].strip() for _, cells in rows)
        and len(set(names)) == len(names)
        and (
            all(lines[line - 1].startswith('"') for line, _ in rows)
            or (separator != "," and all(map(str.isdigit, names)))
        )
    )


def _repeats(records: list[Record], k: int) -> bool:
    """Whether a row shares a cell with one below it, as data does and a header does not."""
    words = {
        (j, cell) for j, cell in enumerate(records[k][1]) if cell.strip() and not is_number(cell)
    }
    others = (cells for _, cells in records[k + 1 :] if cells != records[k][1])
    return any(words.intersection(enumerate(cells)) for cells in others)

"""CSV and its kin. Cells stay text here, each row with the line that it starts on."""

import csv
import io
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedbound.sim.data import limits
from fedbound.sim.data.formats.header import Record, detect_separator, has_row_names, header_place
from fedbound.sim.data.formats.text import open_text
from fedbound.sim.data.names import is_blank, tidy
from fedbound.sim.data.source import listed, quoted, reading
from fedbound.sim.data.tables.roles import folded
from fedbound.sim.data.tables.table import Table
from fedbound.sim.errors import InputError

_NONE = "\x1f"  # a separator that no text has
_TOP = 100  # lines among which the header is sought
_BLOCK = 2**22  # characters parsed at once
_BLOCK_PER_COLUMN = 2000  # or a wide table would be cut into millions of pieces
_UNCLOSED = "a quotation mark opens here and is not closed where its cell ends. Close it."
_TOTAL = re.compile(r"(grand )?totals?:?|sum|average|mean", re.IGNORECASE)


def read_delimited(path: Path, label: str | None, notes: list[str], every_row: bool) -> Table:
    """Read a text table whose header has the name `label`, if that is known.

    Rows whose cells are all empty are left out, unless `every_row` is asked for. A blank line is
    such a row only among the rows of a table with one column.
    """
    with reading(path, "CSV"), open_text(path) as file:
        top = list(islice(_lines(file, path), _TOP))
        if top and (declared := re.fullmatch(r'"?sep=(.)"?\W*', top[0], re.IGNORECASE)):
            separator, top[0] = declared[1], "\n"
        elif every_row and top and folded(top[0].strip('"\n')) == folded(label or ""):
            separator = _NONE  # one column, whose cells may hold anything
        else:
            separator = detect_separator(top, label, path)
        parser = _Parser(file, path, separator, notes, every_row)
        records = list(parser.records(top))
        if not (head := [record for record in records if any(map(str.strip, record[1]))]):
            raise InputError(f"{path}: the file is empty. Export the table again.")
        start = header_place(head, label, path)
        line, header = head[start]
        if separator == " " and header[0] == "#":  # as numpy.savetxt writes it
            del header[0]
        if has_row_names(header, head[start + 1 :], top, separator):
            header.insert(0, "")
        if skipped := [" ".join(" ".join(cells).split()) for _, cells in head[:start]]:
            notes.append(
                f"Skipped what stands above the header on line {line} of {path.name}: "
                f"{listed(skipped, 3)}."
            )
        limits.at_most(limits.COLUMNS, len(header), "columns", path)
        names = [tidy(name) for name in header]
        columns = parser.columns([record for record in records if record[0] > line], names)
    for k in reversed(range(len(names))):
        if not names[k] and is_blank(columns[k]):
            del names[k], columns[k]
    lines = parser.row_lines
    table = Table(path, names, columns, lambda row: f"{path}, line {lines[row]}", separator)
    _refuse_totals(table)
    return table


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(limits.LINE + 1):
        limits.at_most(limits.LINE, len(line), "or more characters in a line", path)
        yield line


class _Parser:
    """Arrow parses the blocks that have one full row a line. The csv module, at a fifth of the
    speed, parses the others, since only it can tell on which line a row stands."""

    def __init__(self, file: TextIO, path: Path, separator: str, notes: list[str], every_row: bool):
        self._file, self._path, self._separator, self._notes = file, path, separator, notes
        self._every_row = every_row
        self._blank: list[Record] = []  # lines that are rows if another follows
        self._line = 1  # the next to be parsed
        self._doubted = False  # whether a cell has been noted that could be several rows
        self.row_lines = array("q")

    def columns(self, first_rows: list[Record], names: list[str]) -> list[pa.ChunkedArray]:
        blocks = [self._transposed(first_rows, names)]
        while text := self._file.read(max(_BLOCK, _BLOCK_PER_COLUMN * len(names))):
            text += next(_lines(self._file, self._path), "")
            blocks.append(
                self._regular(text, len(names))
                or self._transposed(self.records(io.StringIO(text).readlines()), names)
            )
            limits.check_shape((len(self.row_lines), len(names)), self._path)
        return [pa.chunked_array(chunks) for chunks in zip(*blocks, strict=True)]

    def records(self, lines: list[str]) -> Iterator[Record]:
        """The rows that start in `lines` and are not blank. The last may go on in the file."""
        separator, before = self._separator, self._line
        source: Iterable[str] = chain(lines, _lines(self._file, self._path))
        if separator == " ":
            source = (line.strip() + "\n" for line in source)
        source, as_written = tee(source)
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
        while reader.line_num < len(lines):
            line = self._line
            try:
                cells = next(reader)
            except csv.Error:
                raise InputError(
                    f"{self._path}, line {line}: a cell is over the limit of "
                    f"{csv.field_size_limit():,} characters. Shorten it; or else {_UNCLOSED}"
                ) from None
            self._line = before + reader.line_num
            written = list(islice(as_written, self._line - line))
            if written[1:]:
                self._require_closed("".join(written), cells, line)
            if not cells and separator == _NONE:
                self._blank.append((line, [""]))
            elif any(map(str.strip, cells)) or (self._every_row and written[0].strip(" \n")):
                yield from (*self._blank, (line, cells))
                self._blank = []

    def _require_closed(self, record: str, cells: list[str], line: int) -> None:
        """An open quote in the last column would swallow the rows below without a trace."""
        separator = self._separator
        tight = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', record)
        try:
            next(csv.reader([tight], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            raise InputError(f"{self._path}, line {line}: {_UNCLOSED}") from None
        if not self._doubted and any(c.count(separator) >= len(cells) - 1 > 0 for c in cells):
            self._doubted = True
            self._notes.append(
                f"Read lines {line} to {self._line - 1} of {self._path.name} as one row, since "
                "quotation marks enclose the line break."
            )

    def _regular(self, text: str, width: int) -> list[pa.Array] | None:
        # Arrow would keep a quotation mark that follows a space.
        if self._separator in (" ", _NONE) or ' "' in text:
            return None
        keys, content = [str(k) for k in range(width)], text.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(
                    column_names=keys, use_threads=False, block_size=len(content) + 1
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            )
        except ValueError:
            return None
        rows = text.count("\n", 0, -1) + 1
        if len(table) != rows or "\n" in table[-1][-1].as_py():
            return None
        if not pc.min(pc.binary_length(pc.utf8_trim_whitespace(table[0]))).as_py():
            return None  # perhaps a row of bare separators
        self.row_lines.extend(range(self._line, self._line + rows))
        self._line += rows
        return [cells.chunk(0) for cells in table.combine_chunks().columns]

    def _transposed(self, records: Iterable[Record], names: list[str]) -> list[pa.Array]:
        width, flat = len(names), []
        for line, cells in records:
            if len(cells) != width:
                cells = _fitted(cells, names, f"{self._path}, line {line}")
            flat += cells
            self.row_lines.append(line)
        whole = pa.array(flat, pa.string())
        return [whole.take(np.arange(k, len(flat), width)) for k in range(width)]


def _fitted(cells: list[str], names: list[str], place: str) -> list[str]:
    """A row at the header's width, if the two differ only in empty cells at their ends."""
    if any(map(str.strip, cells)) and (absent := next(filter(None, names[len(cells) :]), None)):
        raise InputError(
            f"{place}: the row ends after {quoted(cells[-1])}, before column {quoted(absent)}. "
            "Fill it in, or remove the line."
        )
    if any(map(str.strip, cells[len(names) :])):
        raise InputError(
            f"{place}: the row has {len(cells)} cells but the header has {len(names)}. "
            "Name every column, and put quotation marks around cells that hold the separator."
        )
    return cells[: len(names)] + [""] * (len(names) - len(cells))


def _refuse_totals(table: Table) -> None:
    """A row of sums would pass for one more client, with a class of its own."""
    for cells in table.columns[:2] if table.rows > 2 else []:
        last = cells[-1].as_py()
        if _TOTAL.fullmatch(last.strip()) and pc.index(cells, last).as_py() == table.rows - 1:
            raise InputError(
                f"{table.where(table.rows - 1)}: {quoted(last)} starts what looks like a row of "
                "totals. Remove it; or, if it is data, move it up."
            )

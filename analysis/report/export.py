"""Figures as PDF, tables as CSV and worked examples: for links inside the page, and as files."""

import base64
import csv
import io
import math
import numbers
import re
import unicodedata
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fedbound.analysis.figures.plotting import freeze_layout
from fedbound.analysis.report.tables import flat, is_missing
from fedbound.checks.judging.results import Result
from fedbound.sim.errors import InputError

_LARGEST_LINK = 500_000  # bytes
_LONGEST_PART = 60
_MEDIA_TYPES = {".pdf": "application/pdf", ".csv": "text/csv", ".png": "image/png"}
_STARTS_A_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")


class Download(NamedTuple):
    name: str
    href: str | None  # None if the file is too large to put in the page


class Exports:
    """The files of one report. Each is named by its parts, such as ("run", "digits", "Privacy")."""

    def __init__(self, folder: Path | None) -> None:
        if folder is not None and folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give a folder to export into.")
        self._folder = folder
        self._taken: set[str] = set()

    def pdf(self, figure: Figure, *parts: str) -> Download:
        truetype = self._folder is not None
        return self._add(parts, "pdf", pdf_bytes(figure, truetype))

    def csv(self, table: pd.DataFrame, *parts: str) -> Download:
        enough = _LARGEST_LINK if self._folder is None else math.inf
        return self._add(parts, "csv", csv_bytes(table, enough))

    def case_files(self, folder: Path, result: Result, *parts: str) -> dict[str, list[Download]]:
        """Return the worked example, counterexample, proof and certificate of a search's result.

        The page carries them, so its links work wherever it is copied. They keep their names, by
        which a worked example includes its figure, and are exported into a folder of their own.
        """
        stem, proof = (
            Path(file or "").stem for file in (result.counterexample, result.certificate)
        )
        titles = {
            "Worked example": [f"worked/{stem}.{suffix}" for suffix in ("md", "tex", "png")],
            "Counterexample": [f"counterexamples/{stem}.toml"],
            "Written proof": [f"proofs/{proof}.md", f"proofs/{proof}.tex"],
            "Certificate": [f"proofs/{proof}.json"],
        }
        return {
            title: [
                self._store(Path(_joined(parts), file), (folder / file).read_bytes())
                for file in files
                if (folder / file).is_file()
                and (folder / file).resolve().is_relative_to(folder.resolve())
            ]
            for title, files in titles.items()
        }

    def _add(self, parts: tuple[str, ...], suffix: str, content: bytes) -> Download:
        stem = _joined(parts)
        names = (f"{stem}{f'-{n}' * (n > 1)}.{suffix}" for n in count(1))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return self._store(Path(name), content)

    def _store(self, file: Path, content: bytes) -> Download:
        if self._folder is not None:
            (self._folder / file).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / file).write_bytes(content)
        if len(content) > _LARGEST_LINK:
            return Download(file.name, None)
        media_type = _MEDIA_TYPES.get(file.suffix, "application/octet-stream")
        return Download(file.name, f"data:{media_type};base64,{base64.b64encode(content).decode()}")


def _joined(parts: tuple[str, ...]) -> str:
    return "-".join(filter(None, map(slug, parts)))


def slug(text: str) -> str:
    """Lower-case ASCII letters, digits and hyphens, with Greek letters by name."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).lower())
    spelt = re.sub("[α-ω]", lambda letter: f" {unicodedata.name(letter[0]).split()[-1]} ", plain)
    return "-".join(re.findall("[a-z0-9]+", spelt.lower()))[:_LONGEST_PART].rstrip("-")


def pdf_bytes(figure: Figure, truetype: bool) -> bytes:
    """With no date, so a rerun gives the same file. Journals ask for TrueType, which is slower."""
    freeze_layout(figure)
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42 if truetype else 3}):
        figure.savefig(file, format="pdf", dpi=300, metadata={"CreationDate": None})
    return file.getvalue()


def csv_bytes(table: pd.DataFrame, enough: float = math.inf) -> bytes:
    """UTF-8 with a byte-order mark, without which Excel misreads Greek letters.

    It stops once it is longer than `enough`, for a caller that has no use for so long a file.
    """
    table, file = flat(table), io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, table.columns))
    for row in table.itertuples(index=False, name=None):
        if file.tell() > enough:
            break
        writer.writerow(map(_cell, row))
    return file.getvalue().encode("utf-8-sig", errors="replace")


def _cell(value: Any) -> Any:
    """A number, or text that no spreadsheet will run."""
    if is_missing(value):
        return ""
    if isinstance(value, numbers.Integral):
        return value
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    text = str(value)
    return f"'{text}" if _STARTS_A_FORMULA.match(text) else text

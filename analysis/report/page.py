"""One self-contained HTML page for searches, runs and sweeps."""

import base64
import hashlib
import warnings
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from fedbound.analysis import wording
from fedbound.analysis.figures.plotting import data_uri
from fedbound.analysis.report import chain, digest, papers, tables
from fedbound.analysis.report.export import Exports
from fedbound.analysis.report.sections import (
    Section,
    comparison,
    distinct_names,
    search_section,
)
from fedbound.analysis.report.typeset import symbols, typeset
from fedbound.analysis.sweep.folder import is_sweep
from fedbound.checks.judging.results import Verdicts, read_verdicts
from fedbound.checks.selection import name_papers
from fedbound.sim.compute.progress import in_parts, part

_FEW_CLAIMS = 12  # which need no filter


class _Script(NamedTuple):
    source: str
    digest: str  # by which the page's policy lets this script run, and no other


class _Placed(NamedTuple):
    section: Section
    name: str
    anchor: str


def render_report(folders: Sequence[Path], export: Path | None = None) -> str:
    """The page for these folders. Its figures and tables are also written into `export`."""
    with warnings.catch_warnings():  # there would be one for each Chinese character of a label
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not sup")
        return _render(folders, export)


def _render(folders: Sequence[Path], export: Path | None) -> str:
    exports = Exports(export)
    once: dict[Path, Section] = {}
    with part(0.5):
        for folder, its_part in in_parts(folders):
            with its_part:
                once |= {section.folder.resolve(): section for section in _sections(folder)}
    sections = sorted(once.values(), key=lambda section: section.kind != "Search")
    names = distinct_names([section.folder for section in sections])
    placed = [
        _Placed(section, name, f"{section.kind.lower()}-{number}")
        for number, (section, name) in enumerate(zip(sections, names, strict=True), 1)
    ]
    runs = {name: section for section, name, _ in placed if section.kind == "Run"}
    undrawn = sum(one.figure is not None for s in sections for one in s.illustrations)

    def drawn(figure: Figure) -> str:
        nonlocal undrawn
        with part(1 / max(undrawn, 1)):
            undrawn -= 1
            return data_uri(figure)

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("fedbound.analysis.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(wording=wording, chain=chain, digest=digest, tables=tables)
    pages.globals.update(data_uri=drawn, exports=exports, papers=papers, is_long=_is_long)
    pages.filters.update(typeset=typeset, symbols=symbols, spelt=wording.spelt, label=wording.label)
    return pages.get_template("report.html").render(
        placed=placed,
        compared=comparison(runs) if len(runs) > 1 else None,
        script=_filter() if any(map(_is_long, sections)) else None,
    )


def _is_long(section: Section) -> bool:
    found = section.verdicts
    return found is not None and found.kind == "search" and len(found.claims) > _FEW_CLAIMS


def _filter() -> _Script:
    source = (files("fedbound.analysis.report") / "templates/filter.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
    return _Script(source, f"sha256-{digest}")


def _sections(folder: Path) -> Iterator[Section]:
    if verdicts := read_verdicts(folder):
        name_papers(verdicts)
    if is_sweep(folder):
        from fedbound.analysis.sweep.report import describe_sweep

        yield Section("Sweep", folder, *describe_sweep(folder))
    elif verdicts is not None and verdicts.kind == "search":
        yield search_section(folder, verdicts)
        yield from (_of_run(folder / inner, found) for inner, found in verdicts.runs.items())
    else:
        yield _of_run(folder, verdicts)


def _of_run(folder: Path, verdicts: Verdicts | None) -> Section:
    from fedbound.analysis.report.run import run_section  # with torch and the accountant

    return run_section(folder, verdicts)

"""A section of the report, which is about one folder, and how several are set side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from fedbound.analysis.figures.attacks import audited_claims
from fedbound.analysis.figures.illustration import Illustration
from fedbound.checks.judging.results import Verdicts


@dataclass(frozen=True)
class Section:
    """Facts named "Result" and "Privacy" are repeated among the findings, at the top."""

    kind: Literal["Search", "Run", "Sweep"]
    folder: Path
    facts: dict[str, str]
    illustrations: list[Illustration]
    verdicts: Verdicts | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # a run's, to set it beside others
    results: dict[str, Any] = field(default_factory=dict)
    coverage: list[str] = field(default_factory=list)  # what a run's ε covers
    on_own_data: bool = False  # the paper's theory then goes behind a fold


def search_section(folder: Path, verdicts: Verdicts) -> Section:
    attacks = audited_claims(verdicts.claims)
    return Section("Search", folder, {}, [attacks] if attacks else [], verdicts)


def distinct_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, after as many of its parents as set it apart from the others."""
    paths = [folder.resolve().parts for folder in folders]

    def name(path: tuple[str, ...]) -> str:
        others = [other for other in paths if other != path]
        apart = (k for k in range(1, len(path)) if all(o[-k:] != path[-k:] for o in others))
        shown = Path(*path[-next(apart, len(path)) :]).as_posix()
        return shown.encode(errors="replace").decode()  # a file name need not be valid Unicode

    return [name(path) for path in paths]


def comparison(runs: dict[str, Section]) -> pd.DataFrame:
    """A row for each run: its results, then the settings in which the runs differ."""
    keys = dict.fromkeys(key for run in runs.values() for key in run.settings)
    differing = [k for k in keys if len({repr(run.settings.get(k)) for run in runs.values()}) > 1]
    rows = [
        {"run": name, **run.results, **{key: run.settings.get(key) for key in differing}}
        for name, run in runs.items()
    ]
    return pd.DataFrame(rows, dtype=object).dropna(axis="columns", how="all")

"""Carrying out `verify`: the searches, the run on digits, the worked examples and the proofs.

Workers hand back the files that they make, so that they need not see the output folder.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import as_file, files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedbound._progress import bar
from fedbound.analysis.worked.proof import write_proof
from fedbound.checks.counterexample import save_counterexample, unused_path
from fedbound.checks.falsify import false_alarm_level, falsify
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.results import (
    Derivation,
    Result,
    Verdicts,
    read_verdicts,
    write_verdicts,
)
from fedbound.checks.papers.blur_lus import LEDGER
from fedbound.checks.proofs.certificate import Certificate, save_certificate
from fedbound.checks.search.loop import PROFILES
from fedbound.sim.compute.workers import Job, JobLost, Workers
from fedbound.sim.config.file import read_config
from fedbound.sim.config.run import Config
from fedbound.sim.files.atomic import write_whole

_DIGITS_RUN = "runs/digits"


@dataclass(frozen=True)
class Verification:
    claims: Sequence[Claim]
    workers: Workers
    progress: bool

    def search(self, seed: int, profile: str, run_into: Path | None) -> Verdicts:
        """Judge the claims and, given a folder, the first paper's on a private run inside it."""
        # Claims about whole runs take longest, so they go first and the workers finish together.
        order = sorted(self.claims, key=lambda claim: (claim.per != "run", not claim.expectation))
        jobs: list[Job] = [partial(falsify, claim, seed, PROFILES[profile]) for claim in order]
        if run_into is not None:
            jobs.insert(0, partial(_files_of, partial(_digits_run, seed)))
        results: dict[str, Result] = {}
        runs: dict[str, Verdicts] = {}
        with bar("Testing claims", len(jobs), self.progress) as shown:
            for k, outcome in shown.counted(self.workers(jobs)):
                k -= run_into is not None
                if isinstance(outcome, JobLost) and k >= 0:
                    outcome = Result.of(order[k], "error", reason=str(outcome))
                if isinstance(outcome, BaseException):
                    raise outcome
                if isinstance(outcome, Result):
                    results[outcome.id] = outcome
                elif run_into is not None:
                    _unpack(outcome, run_into / _DIGITS_RUN)
                    runs[_DIGITS_RUN] = Verdicts.model_validate(
                        read_verdicts(run_into / _DIGITS_RUN)
                    )
        on_runs = sum(run.false_alarm_level or 0 for run in runs.values())
        return Verdicts(
            kind="search",
            seed=seed,
            profile=profile,
            false_alarm_level=false_alarm_level(len(self.claims)) + on_runs,
            claims=[results[claim.id] for claim in self.claims],
            algebra=_algebra(results),
            runs=runs,
        )

    def store(self, verdicts: Verdicts, folder: Path, claims_file: Path | None) -> None:
        """A worked example or a written proof that fails only warns, so that it costs no result."""
        jobs: dict[Path, Job] = {}
        for claim, result in zip(self.claims, verdicts.claims, strict=True):
            if result.unsaved_certificate is not None:
                path = unused_path(folder / "proofs", result.id, ".json")
                save_certificate(path, result.unsaved_certificate, claims_file)
                result.certificate = path.relative_to(folder).as_posix()
                if result.proved:
                    proof = partial(_proof, claim, result.unsaved_certificate, result.proof_scope)
                    jobs[path.with_suffix("")] = partial(_files_of, partial(proof, path.stem))
            if result.instance is not None:
                result.counterexample = save_counterexample(folder, result, claims_file)
                saved = folder / result.counterexample
                if not (claim.privacy or claim.procedure):
                    write = partial(_worked, claim, read_config(saved), result, saved.stem)
                    jobs[folder / "worked" / saved.stem] = partial(_files_of, write)
        write_verdicts(folder, verdicts)
        stems = list(jobs)
        with bar("Writing them out", len(jobs), self.progress and bool(jobs)) as shown:
            for k, outcome in shown.counted(self.workers(list(jobs.values()))):
                if isinstance(outcome, BaseException):
                    warnings.warn(f"{stems[k]}.md was not written: {outcome!r}", stacklevel=3)
                else:
                    _unpack(outcome, stems[k].parent)


def _files_of(write: Callable[[Path], Any]) -> dict[str, bytes]:
    """What `write` puts into an empty folder, by relative path."""
    with TemporaryDirectory() as scratch:
        write(folder := Path(scratch))
        found = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def _unpack(made: dict[str, bytes], folder: Path) -> None:
    for name, content in made.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, content)


def _algebra(ids: Collection[str]) -> list[Derivation]:
    if not any(claim.id in ids for claim in LEDGER):
        return []
    from fedbound.checks.papers.blur_lus.algebra import check_algebra  # sympy loads slowly

    return check_algebra(ids)


def _digits_run(seed: int, folder: Path) -> None:
    from fedbound._jobs import simulate  # with readers of data, which a search does without
    from fedbound.checks.run_check import check_run
    from fedbound.sim.problems.build import build_problem
    from fedbound.sim.store.folder import read_run

    with as_file(files("fedbound") / "digits.toml") as path:
        config = read_config(path).model_copy(update={"seed": seed, "device": "cpu"})
    simulate(config, build_problem(config), folder, progress=False)
    write_verdicts(folder, check_run(read_run(folder), LEDGER))


def _proof(claim: Claim, certificate: Certificate, scope: str, name: str, folder: Path) -> None:
    write_proof(claim, certificate, folder / name, scope, proved=True)


def _worked(claim: Claim, config: Config, result: Result, name: str, folder: Path) -> None:
    from fedbound.analysis.worked.example import write_worked  # matplotlib, which is slow to load

    write_worked(claim, config, folder / name, result)

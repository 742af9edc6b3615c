"""The commands as functions. They raise InputError on bad input, before writing anything.

Each imports what it needs when called: torch takes seconds, which `--help` should not wait for.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.results import Result, Verdicts, write_verdicts
from fedbound.checks.papers import FIRST_PAPER
from fedbound.checks.selection import Names, load_claims, of_papers, select
from fedbound.sim.config.file import parse_config, read_config, read_tables
from fedbound.sim.config.given import in_memory
from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.lock import new_folder, numbered_folder, require_unused

if TYPE_CHECKING:
    from fedbound._train import Trained

AnyPath = str | os.PathLike[str]
Claims = AnyPath | Iterable[Claim] | None
Profile = Literal["quick", "thorough"]

_MOST_WORKERS = 256
_MOST_CLIENTS = 10**12


def run(
    config: AnyPath | Mapping[str, Any],
    out: AnyPath,
    *,
    progress: bool = False,
    resume: bool = False,
) -> Path:
    """Simulate a federated training run, and store it in a run folder.

    The folder holds the config, the measurements, the privacy spent and a checkpoint, as
    docs/files.md describes. It is not private: `release` writes the part that is.

    Args:
        config: The path of a TOML config, or its tables as a dict. docs/configuration.md has the
            keys.
        out: A new folder for the run.
        progress: Whether to print notes and a progress bar to standard error.
        resume: Whether to continue a run that `out` already holds. Its config must be the same,
            except that more `rounds` extend it.

    Returns:
        The path of the run folder.

    Raises:
        InputError: If the input is bad, or the model overflows. In the second case the rounds up to
            there are stored.
    """
    tables, origin, paths_from = tables_of(config)
    parsed = parse_config(tables, origin, paths_from)
    if not (resume and (Path(out) / "summary.json").exists()):
        require_unused(Path(out))
    declared_in = parsed.counterexample and parsed.counterexample.claims_file
    if declared_in and in_memory(parsed.protocol.algorithm or "") and origin != "config":
        load_claims(paths_from / declared_in)  # which makes its algorithm known

    from fedbound._jobs import simulate
    from fedbound._progress import task
    from fedbound.sim.store.resume import problem_for

    try:
        with task("Reading the data", progress and parsed.on_own_data):
            built = problem_for(Path(out), parsed)
        simulate(*built, Path(out), progress, resume)
    except InputError as error:
        raise type(error)(f"{origin}: {error}") from None
    return Path(out)


def folder_of(run: "AnyPath | Trained") -> Path:
    """Return a run's folder. One that `train` was not asked to store is in a temporary one."""
    if isinstance(run, str | os.PathLike):
        return Path(run)
    if not (kept := getattr(run, "_kept_in", None)) or not kept.is_dir():
        raise InputError("that is no stored run. Give a run folder, or what `train` just returned.")
    return kept


def ledger(paper: Names) -> Mapping[str, Claim]:
    """Look up the built-in claims of one or more papers.

    Args:
        paper: A paper's name from docs/findings.md, such as "blur-lus"; several names, in a list or
            between commas; or "all".

    Returns:
        A read-only mapping from each claim's id to the claim, in the library's order.
    """
    return MappingProxyType({claim.id: claim for claim in of_papers(paper)})


def check(
    folder: AnyPath,
    *,
    claims: Claims = None,
    paper: Names | None = None,
    only: Names | None = None,
) -> Verdicts:
    """Test claims against the measurements of a stored run, and write its verdicts.json.

    A false claim can hold on one run. To search for a run that breaks it, use `verify`.

    Args:
        folder: A run folder, as `run` or `train` wrote it.
        claims: Claims of your own, or the path of a Python file that declares them.
        paper: The papers whose built-in claims to test, or "all". With none of `claims`, `paper`
            and `only`, the first paper's claims are tested.
        only: The ids of the claims to test, of your own or of any paper.

    Returns:
        The verdict on each claim.
    """
    from fedbound.checks.run_check import check_run
    from fedbound.sim.store.folder import read_run, read_summary

    chosen = select(_users_claims(claims), only, paper)
    stored = read_run(Path(folder))
    verdicts = check_run(stored, chosen)
    if read_summary(stored.path) == stored.summary:  # or the run has gone on, and they are stale
        write_verdicts(stored.path, verdicts)
    return verdicts


def report(
    *folders: "AnyPath | Trained", out: AnyPath | None = None, export: AnyPath | None = None
) -> Path:
    """Write one self-contained HTML report on runs, sweeps and searches.

    Args:
        folders: One or more folders that `run`, `train`, `sweep` or `verify` wrote, or what
            `train` returned.
        out: The page to write, ending in .html. By default it is report.html in the first folder,
            or for a run that was not stored in a new folder under fedbound-out.
        export: A folder that also gets each figure as PDF and each table as CSV.

    Returns:
        The path of the page.
    """
    if not folders:
        raise InputError("no folder was given. Give at least one run folder.")
    paths = [folder_of(one) for one in folders]
    if out is None and getattr(folders[0], "folder", paths[0]) is None:
        with numbered_folder("fedbound-out/report") as new:
            return report(*folders, out=new / "report.html", export=export)
    page = Path(out) if out is not None else paths[0] / "report.html"
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{page} is not the name of a page. End it in .html.")

    from fedbound.analysis.report.page import render_report

    html = render_report(paths, None if export is None else Path(export))
    page.parent.mkdir(parents=True, exist_ok=True)
    write_whole(page, html.encode())
    return page


def verify(
    out: AnyPath | None = None,
    *,
    claims: Claims = None,
    paper: Names | None = None,
    only: Names | None = None,
    seed: int = 0,
    profile: Profile = "quick",
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Verdicts:
    """Try to prove claims, and search for counterexamples among small problems.

    A claim that holds has only been proved if its result says `proved`. docs/claims.md explains
    each verdict.

    Args:
        out: A new folder for the verdicts, the counterexamples, their worked examples and the
            report. If all of the first paper is searched, it also gets a private run on the digits,
            which is checked against those claims. Without it nothing is written.
        claims: Claims of your own, or the path of a Python file that declares them.
        paper: The papers whose built-in claims to test, or "all". With none of `claims`, `paper`
            and `only`, the first paper's claims are tested.
        only: The ids of the claims to test, of your own or of any paper.
        seed: Fixes the search, and the run on the digits.
        profile: "quick", or "thorough" for about ten times the work.
        workers: The number of processes, on which the verdicts do not depend. By default there is
            one for each core, up to 8. With `claims` the default is this process alone, where they
            can be debugged and need no pickling.
        scheduler: The address of a Dask cluster, to use in place of local processes.
        progress: Whether to show progress on standard error.

    Returns:
        The verdict on each claim.
    """
    from fedbound._progress import task

    chosen = select(_users_claims(claims), only, paper)
    require_effort(seed, profile)
    require_workers(workers, scheduler)
    folder = None if out is None else Path(out)
    whole = claims is None and only is None and chosen[0].paper == FIRST_PAPER
    workers = workers or (None if claims is None else 1)
    written = "verdicts.json", "report.html", "counterexamples", "worked", "proofs", "runs/digits"
    with new_folder(folder, *written):
        with workers_for(len(chosen), workers, scheduler, progress) as pool:
            from fedbound._verify_job import Verification

            job = Verification(chosen, pool, progress)
            verdicts = job.search(seed, profile, folder if whole else None)
            if folder is None:
                return verdicts
            declared_in = Path(claims) if isinstance(claims, str | os.PathLike) else None
            job.store(verdicts, folder, declared_in)
        with task("Writing the report", progress):
            report(folder)
    return verdicts


def workers_for(
    jobs: int, wanted: int | None, scheduler: str | None, progress: bool
) -> AbstractContextManager[Any]:
    """Return the workers for so many searches: a cluster's, local processes, or this one."""
    if scheduler is not None:
        from fedbound._progress import say
        from fedbound.sim.compute.cluster import dask_workers

        return dask_workers(scheduler, partial(say, progress))
    from fedbound.sim.compute.workers import in_this_process, local_workers

    if 1 in (jobs, wanted):
        return nullcontext(in_this_process)
    return local_workers(wanted, gpus=0, preload="fedbound._verify_job", jobs=jobs)


def replay(file: AnyPath, *, claims: Claims = None, worked: AnyPath | None = None) -> Result:
    """Rerun a saved counterexample and judge its claim again, or check a saved certificate.

    If the claim is not built in, this runs the Python file that the saved file names, unless
    `claims` is given.

    Args:
        file: The counterexample: a TOML config with a [counterexample] table, as `verify` writes
            it. A file that ends in .json is a certificate, which is checked without a solver.
        claims: Claims of your own, or the path of a Python file that declares them.
        worked: A path without its suffix, at which to write the instance as a worked example: .md,
            .tex and, in one or two dimensions, .png. A valid certificate is written out as a proof,
            in .md and .tex.

    Returns:
        The result, with both sides. Its verdict is "refuted" if the instance still breaks the
        claim. For a certificate it is "holds" if that is valid, and `proved` and `proof_scope` say
        what it proves. Otherwise it is "inconclusive", with the reason.
    """
    if Path(file).suffix.lower() == ".json":
        return _check_certificate(Path(file), claims, worked)
    config = read_config(Path(file))
    if config.counterexample is None:
        raise InputError(f'{file} names no claim. Add [counterexample] with claim = "its id".')
    if claims is None and config.counterexample.claims_file is not None:
        claims = Path(file).parent / config.counterexample.claims_file

    from fedbound.checks.counterexample import judge_instance

    try:
        (named,) = select(_users_claims(claims), [config.counterexample.claim])
        result = judge_instance(named, config)
        if worked is not None:
            from fedbound.analysis.worked.example import write_worked

            write_worked(named, config, Path(worked), result)
        return result
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _check_certificate(file: Path, claims: Claims, worked: AnyPath | None) -> Result:
    from fedbound.checks.proofs.certificate import checked, read_certificate
    from fedbound.checks.proofs.checker import Rejected

    if not os.path.isfile(file):
        raise InputError(f"{file}: no such file. Give a certificate or a counterexample.")
    certificate = read_certificate(file)
    if claims is None and certificate.claims_file is not None:
        claims = file.parent / certificate.claims_file
    (named,) = select(_users_claims(claims), [certificate.claim])
    try:
        whole, factor, scope = checked(named, certificate)
    except Rejected as why:
        return Result.of(named, "inconclusive", reason=f"the certificate is rejected: {why}")
    proved = whole and factor == 1
    if worked is not None:
        from fedbound.analysis.worked.proof import write_proof

        write_proof(named, certificate, Path(worked), scope, proved)
    return Result.of(named, "holds", proved=proved, proof_scope=scope, certificate=str(file))


def assert_claim(claim: Claim, *, seed: int = 0, profile: Profile = "quick") -> Result:
    """Search for a counterexample in a pytest test, and fail unless the verdict is as expected.

    Args:
        claim: A function declared with `@claim`. Its `expected` is the verdict that passes.
        seed: Fixes the search.
        profile: "quick", or "thorough" for about ten times the work.

    Returns:
        The claim's result.

    Raises:
        AssertionError: If the verdict is another. The message has the counterexample, if there is
            one.
    """
    __tracebackhide__ = True
    (result,) = verify(claims=[claim], seed=seed, profile=profile).claims
    if result.verdict != result.expected:
        sides = f"left side {result.lhs!r}, right side {result.rhs!r}"
        raise AssertionError(
            f"{result.id}: {result.verdict}, expected {result.expected}; {result.reason or sides}\n"
            + (result.instance or "")
        )
    return result


def _users_claims(claims: Claims) -> Iterable[Claim] | None:
    return load_claims(Path(claims)) if isinstance(claims, str | os.PathLike) else claims


def tables_of(config: AnyPath | Mapping[str, Any]) -> tuple[Mapping[str, Any], str, Path]:
    """Return a config's tables, its name in messages, and the folder where its paths start."""
    if isinstance(config, Mapping):
        return config, "config", Path()
    return read_tables(Path(config)), str(config), Path(config).parent


def require_clients(clients: int) -> None:
    if not 1 <= clients <= _MOST_CLIENTS or clients % 1:
        raise InputError(f"clients is {clients} but should be from 1 to {_MOST_CLIENTS:,}.")


def require_effort(seed: int, profile: str) -> None:
    require_seed(seed)
    if profile not in ("quick", "thorough"):
        raise InputError(f"the profile is {profile!r}. Give 'quick' or 'thorough'.")


def require_workers(workers: int | None, scheduler: str | None) -> None:
    if workers is not None and scheduler is not None:
        raise InputError("a scheduler brings its own workers. Give workers or scheduler, not both.")
    if workers is not None and not 1 <= workers <= _MOST_WORKERS:
        raise InputError(f"workers is {workers}. Give from 1 to {_MOST_WORKERS}.")
    if scheduler is not None and not scheduler.strip():
        raise InputError("the scheduler's address is empty. Give one as tcp://HOST:PORT.")


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"the seed is {seed}. Give one from 0 to 2**63 - 1.")

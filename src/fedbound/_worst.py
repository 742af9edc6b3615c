"""`worst_case`: the best constant that a bound could have, and how it grows."""

import math
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from fedbound._api import AnyPath, Profile, require_effort, workers_for
from fedbound.checks.blas import one_blas_thread
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.given import SIZES
from fedbound.checks.selection import select
from fedbound.sim.compute.progress import part
from fedbound.sim.config.file import read_config
from fedbound.sim.errors import InputError
from fedbound.sim.files.lock import new_folder
from fedbound.sim.files.stored_json import write_json

if TYPE_CHECKING:
    from fedbound.sim.compute.workers import Job, Workers

_WORK = 4.9  # times that of a verdict
_IF_CLOSED = 0.05  # the share of that, if the prover's instance all but meets its certificate
_MOST_VALUES = 32
_USUAL_SIZES = 1, 2, 4, 8, 16, 32
_USUAL_REALS = {"sigma": (0.25, 0.5, 1, 2, 4, 8), "kappa": (1, 0.5, 0.25, 0.125)}
_HALVING = 1, 0.5, 0.25, 0.125, 0.0625, 0.03125


class WorstCase(BaseModel):
    """The largest ratio of a claim's left side to its right side that `worst_case` found.

    Attributes:
        format: The version of worst-case.json.
        id: The claim's id.
        ratio: lhs/rhs, less what rounding and chance could add.
        upper: A ratio that no instance exceeds, by an exact certificate, if there is one.
        lhs: The left side on the worst instance.
        rhs: The right side there.
        method: How the sides were measured.
        instance: That instance's config, as TOML.
        setting: Its `Setting`, without the constants that it lacks.
        ranges: The ranges that were searched. A ratio that is unbounded stops at their ends.
        along: The setting that was varied, if any. The fields above are then of the largest ratio.
        values: The values that this setting took.
        ratios: The worst ratio at each of them.
        exponent: The power of the setting that fits the later half of those ratios.
    """

    format: int = 1
    id: str
    ratio: float
    upper: float | None = None
    lhs: float
    rhs: float
    method: str
    instance: str
    setting: dict[str, Any]
    ranges: dict[str, tuple[float, float]]
    along: str | None = None
    values: list[float] = []
    ratios: list[float] = []
    exponent: float | None = None


def worst_case(
    claim: Claim | str,
    *,
    along: str | None = None,
    values: Iterable[float] | None = None,
    out: AnyPath | None = None,
    seed: int = 0,
    profile: Profile = "quick",
) -> WorstCase:
    """Search for the instance on which a claim's left side is largest against its right side.

    The ratio is the best constant that the bound could have, as far as the search can tell: the
    true worst case may be larger, up to `upper` if the prover can handle the claim.
    docs/claims.md has examples.

    Args:
        claim: A function declared with `@claim`, or the id of a built-in claim.
        along: A setting such as "T". The search is then repeated at each of `values`, and a power
            is fitted to the ratios.
        values: From 2 to 32 values of that setting. By default a size doubles from 1 to 32.
        out: A new folder for the result, the instance, a worked example and, with `along`, a plot.
        seed: Fixes the search.
        profile: "quick", or "thorough" for about ten times the work.

    Returns:
        The largest ratio, with its instance.
    """
    return find_worst(claim, None, along, values, out, seed, profile, progress=False)


def find_worst(
    claim: Claim | str,
    source: Path | None,
    along: str | None,
    values: Iterable[float] | None,
    out: AnyPath | None,
    seed: int,
    profile: str,
    progress: bool,
) -> WorstCase:
    """`source` is the file that declares the claim, if that is known."""
    chosen = select(None, [claim])[0] if isinstance(claim, str) else claim
    if not isinstance(chosen, Claim):
        raise InputError("worst_case takes a function declared with @claim, or a built-in id.")
    if chosen.privacy or chosen.procedure:
        raise InputError(f"{chosen.id} is decided by a procedure of its own, and has no ratio.")
    require_effort(seed, profile)
    points = _points(along, values)

    from fedbound.checks.worst.largest import with_given
    from fedbound.checks.worst.rates import fitted_power

    versions = [with_given(chosen, **{along: v}) for v in points] if along else [chosen]
    folder = None if out is None else Path(out)
    with new_folder(folder, "worst-case.json", "instance.toml", "worked.*", "growth.*"):
        jobs = [partial(_search, one, seed, profile, len(versions)) for one in versions]
        # As in `verify`, a user's own claim stays in this process, where it can be debugged.
        with workers_for(len(jobs), None if chosen.paper else 1, None, progress) as workers:
            found = _gathered(workers, jobs, progress)
        worst = max(found, key=lambda one: one.ratio)
        uppers = [one.upper for one in found if one.upper is not None]
        worst.upper = max(uppers) if len(uppers) == len(found) else None
        if along:
            worst.along, worst.values, worst.ratios = along, points, [one.ratio for one in found]
            power = fitted_power(points, worst.ratios)
            worst.exponent = None if math.isnan(power) else power
        if folder is not None:
            _store(folder, worst, versions[found.index(worst)], source)
    return worst


def _gathered(workers: "Workers", jobs: Sequence["Job"], progress: bool) -> list[WorstCase]:
    from fedbound._progress import bar

    found = {}
    with bar("Searching", len(jobs), progress) as shown:
        for k, outcome in shown.counted(workers(jobs)):
            if isinstance(outcome, BaseException):
                raise outcome
            found[k] = outcome
    return [found[k] for k in range(len(jobs))]


def _points(along: str | None, values: Iterable[float] | None) -> list[float]:
    if along is None:
        if values is not None:
            raise InputError('values need a setting to vary. Give along, such as "T".')
        return []
    if along == "momentum":
        raise InputError("along cannot be momentum, which is part of the algorithm.")
    usual = _USUAL_SIZES if along in SIZES else _USUAL_REALS.get(along, _HALVING)
    points = list(usual if values is None else values)
    if not 2 <= len(set(points)) == len(points) <= _MOST_VALUES:
        raise InputError(f"along takes from 2 to {_MOST_VALUES} different values.")
    return points


@one_blas_thread()  # as on a worker, since the search's path follows its rounding
def _search(claim: Claim, seed: int, profile: str, versions: int) -> WorstCase:
    """A claim by itself is first verified, so that its worst case is never below that verdict's."""
    from fedbound.checks.counterexample import counterexample_text
    from fedbound.checks.experiments.experiment import Experiment
    from fedbound.checks.falsify import decide, seed_for
    from fedbound.checks.judging.given import seen
    from fedbound.checks.judging.sides import ClaimError, OutOfScope
    from fedbound.checks.search.loop import PROFILES
    from fedbound.checks.worst.largest import certified, largest, ratio_of
    from fedbound.checks.worst.rates import in_unit_class
    from fedbound.sim.compute.devices import threads

    searched = in_unit_class(claim) if claim.hides_constant else claim
    work = _WORK * PROFILES[profile].work / math.sqrt(versions)
    with part(0.05):
        upper, known, closed = certified(claim, work)
    if closed:
        work *= _IF_CLOSED
    elif versions == 1:
        with part(0.2):
            known += decide(claim, seed, PROFILES[profile])[1]
    try:
        with threads(1), part():
            (config, reading), search = largest(searched, seed_for(claim, seed), work, known)
    except (ClaimError, OutOfScope) as reason:
        raise InputError(f"{claim.id} has no worst case: {reason}.") from reason
    setting = vars(seen(searched.given, Experiment(config).setting)) | {"derived": math.inf}
    return WorstCase(
        id=claim.id,
        ratio=ratio_of(reading),
        upper=upper,
        lhs=reading.lhs,
        rhs=reading.rhs,
        method=reading.method,
        instance=counterexample_text(claim, config),
        setting={k: v for k, v in setting.items() if v not in (math.inf, -math.inf)},
        ranges=search.coverage.summary()["ranges"],
    )


def _store(folder: Path, worst: WorstCase, claim: Claim, source: Path | None) -> None:
    from fedbound.analysis.figures.growth import growth_figure
    from fedbound.analysis.worked.example import write_worked
    from fedbound.checks.counterexample import save_instance
    from fedbound.checks.worst.rates import in_unit_class

    write_json(folder / "worst-case.json", worst)
    save_instance(folder / "instance.toml", worst.instance, source)
    searched = in_unit_class(claim) if claim.hides_constant else claim
    try:
        write_worked(searched, read_config(folder / "instance.toml"), folder / "worked")
    except Exception as error:  # which should cost no result
        warnings.warn(f"{folder / 'worked.md'} was not written: {error!r}", stacklevel=2)
    if worst.along:
        figure = growth_figure(worst.along, worst.values, worst.ratios, worst.exponent)
        for suffix in "png", "pdf":
            figure.savefig(folder / f"growth.{suffix}", dpi=150)

"""The instance with the largest lhs/rhs: the best constant that a bound could have."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.verifier import Verifier
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.given import checked
from fedbound.checks.judging.judge import Reading
from fedbound.checks.judging.sides import ClaimError, OutOfScope
from fedbound.checks.proofs.prover import Effort, prove
from fedbound.checks.proofs.solving.arguments import TooLarge
from fedbound.checks.search import loop
from fedbound.checks.search.interpolation.search import interpolated
from fedbound.checks.search.population import Population
from fedbound.checks.search.search import Judged, Search
from fedbound.checks.search.shrink import rounded
from fedbound.sim.compute.progress import part
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError

_LOSS = 2e-4  # of the ratio, that a plainer or rounder instance may cost
_FINALISTS = 3  # from each of the two searches
_MOST_SUSPECTS = 4
_LISTED, _PROVING = 2, 2  # the largest T·Q to prove if it is free, and the prover's share of work
_CLOSED = 0.99  # the share of a certified ratio beyond which little is left to search for
_PATIENCE = 4  # generations


def ratio_of(reading: Reading) -> float:
    """Less what rounding and chance could add, so that it is a lower bound."""
    return reading.sure_tightness or 0.0


def with_given(claim: Claim, **more: float) -> Claim:
    return replace(claim, given=checked({**claim.given, **more}))


def largest(claim: Claim, seed: int, work: float, known: Sequence[Config]) -> tuple[Judged, Search]:
    """Return the instance with the largest ratio, and the search that found it.

    Its ratio is at least that of each `known` instance. Raises OutOfScope if no instance has a
    positive right side.
    """
    pinned = {"T", "Q"} <= claim.given.keys()  # the loop then has little to look for
    with part(share := 0.1 if pinned else 0.5):
        loop.run(search := Search(claim, seed, work * share, by_ratio=True))
    if not search.populations and not known:
        if search.scorer.error:
            raise search.scorer.error
        raise OutOfScope(search.scorer.rejection or "its right side was never positive")
    with part(0.8):
        made = sorted(interpolated(search, work * (0.85 if pinned else 0.3)), key=_ratio)
    nearest = search.nearest()
    # Sampled leaders may owe their places to luck, and come to nothing on fresh draws.
    exact = [population for population in nearest if search.scorer.route(population.plan).exact]
    for population in (leaders := dict.fromkeys(nearest[:_FINALISTS] + exact[:1])):
        polish(search, population, work * 0.02)
    bred = [population.best.config for population in leaders if population.best]
    given = _settled(search.verifier, known)
    found = _settled(search.verifier, [*bred, *(one.config for one in made[-_FINALISTS:])])
    if not (found := found + given):
        raise OutOfScope("its right side was never positive within the range of float64")
    floor = max(map(_ratio, given), default=0.0)
    enough = max(max(map(_ratio, found)) * (1 - _LOSS), floor)
    best = min((one for one in found if _ratio(one) >= enough), key=lambda one: _bulk(one.config))
    if best.reading.method == "sampled":
        return best, search
    close = max(_ratio(best) * (1 - _LOSS / 10), floor)
    return rounded(search.verifier, best.config, lambda r: ratio_of(r) >= close) or best, search


def certified(claim: Claim, work: float) -> tuple[float | None, list[Config], bool]:
    """Return the prover's bound on the ratio, its worst instances, and whether they are close."""
    attempt, made = prove(claim, Effort(_LISTED, _LISTED, _PROVING * work)), list[Config]()
    with suppress(TooLarge):
        cells = sorted(attempt.cells, key=lambda cell: -cell.arguer.bracket(0).lower)
        made += [config for cell in cells[:_FINALISTS] for config in cell.worst(0)]
    settled = _settled(Verifier(claim), [*made, *attempt.suspects[:_FINALISTS]])
    closed = any(_ratio(one) >= _CLOSED * attempt.ratio for one in settled)
    upper = attempt.ratio if attempt.ratio < math.inf else None
    return upper, [one.config for one in settled], closed


def first_broken(claim: Claim, configs: Sequence[Config]) -> Judged | None:
    """Return the first of a few instances that is a confirmed violation, in rounder numbers."""
    verifier = Verifier(claim)
    for config in configs[:_MOST_SUSPECTS]:
        with suppress(OutOfScope, ClaimError, InputError):
            if (reading := verifier.look(Experiment(config))).outcome == "broken":
                plainer = rounded(verifier, config, lambda r: r.outcome == "broken")
                return plainer or Judged(config, reading)
    return None


def polish(search: Search, population: Population, work: float) -> None:
    """Breed a population for up to so much work, while its ratio still rises."""
    for generation in range(round(work / search.scorer.route(population.plan).cost())):
        if generation < _PATIENCE or population.gain(_PATIENCE) > 1e-5:
            search.breed(population)


def _settled(verifier: Verifier, configs: Sequence[Config]) -> list[Judged]:
    found = []
    for config in configs:
        with suppress(OutOfScope, ClaimError, InputError):
            found.append(Judged(config, verifier.settle(Experiment(config))))
    return [one for one in found if one.reading.tightness is not None]


def _ratio(one: Judged) -> float:
    return ratio_of(one.reading)


def _bulk(config: Config) -> tuple[bool, int]:
    assert config.objective is not None
    return config.objective.shape == "hull", len(config.model_dump_json(exclude_defaults=True))

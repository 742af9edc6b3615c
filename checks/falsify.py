"""A claim's verdict, from the prover and the search."""

import itertools
import math
import zlib
from contextlib import suppress

from fedbound.checks.counterexample import counterexample_text
from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.verifier import MOST_TESTS
from fedbound.checks.judging.claim import ASSUMPTION_RAISED, Claim, Verdict
from fedbound.checks.judging.judge import Reading
from fedbound.checks.judging.results import Result
from fedbound.checks.judging.sides import ClaimError, OutOfScope
from fedbound.checks.judging.statistics import FEWEST_INSTANCES, REFUTATION_LEVEL
from fedbound.checks.judging.vacuity import says_nothing
from fedbound.checks.procedures import own_procedure
from fedbound.checks.proofs.prover import Attempt, Effort, prove
from fedbound.checks.search import loop
from fedbound.checks.search.classics import STUCK, broken_classic
from fedbound.checks.search.coverage import REGIMES, place_of
from fedbound.checks.search.doubts import unresolved
from fedbound.checks.search.interpolation.search import interpolated
from fedbound.checks.search.loop import Budget
from fedbound.checks.search.search import Judged, Search
from fedbound.checks.search.shrink import rounded, shrink
from fedbound.checks.worst.floor_rates import first_unbounded
from fedbound.checks.worst.floors import rough_floors
from fedbound.checks.worst.largest import first_broken
from fedbound.checks.worst.rates import HUGE, SIZES, first_growth, in_unit_class, ratios_in_words
from fedbound.sim.compute.devices import threads
from fedbound.sim.compute.progress import part
from fedbound.sim.config.run import Config

_INTERPOLATING, _IF_PINNED = 0.35, 2  # the interpolation search's work, over the loop's
_LISTED, _LISTING = 4, 0.25  # the largest T·Q to prove, and the share of the work if it is free
_IF_PROVED = 0.2  # the share of its usual work that the search of a proved claim gets
_MOST_SAMPLED = 4  # of the nearest instances, whose samples the verifier draws again


def false_alarm_level(claims: int) -> float:
    """A union bound over every confirmation that the claims' searches, two each, may make."""
    return claims * 2 * MOST_TESTS * REFUTATION_LEVEL


def falsify(claim: Claim, seed: int, budget: Budget) -> Result:
    """Search for a violation, and return the verdict. No other claim's search affects it."""
    return decide(claim, seed, budget)[0]


def decide(claim: Claim, seed: int, budget: Budget) -> tuple[Result, list[Config]]:
    """Return the verdict, and the instances that its sides, tightness or growth were read from."""
    is_routine = claim.paper and claim.expected != "refuted"
    work, own_seed = budget.work * (1 if is_routine else budget.if_new), seed_for(claim, seed)
    try:
        with threads(1):
            if (procedure := own_procedure(claim)) is None:
                return (_of_rate if claim.hides_constant else _of_bound)(claim, own_seed, work)
            result, broken_by = procedure.verify(claim, own_seed, budget.audit_effort)
    except ClaimError as error:
        return Result.of(claim, "error", reason=str(error)), []
    if broken_by is not None:
        result.instance = counterexample_text(claim, broken_by)
    return result, []


def seed_for(claim: Claim, seed: int) -> int:
    """Return the claim's own seed, so that no two claims are searched along the same path."""
    return seed * 2**32 + zlib.crc32(claim.id.encode())


def _of_bound(claim: Claim, seed: int, work: float) -> tuple[Result, list[Config]]:
    """Try a proof first. The search still runs, as a check on it and for the claim's tightness."""
    pinned = {"Q", "T" if claim.per == "run" else "Q"} <= claim.given.keys()
    seconds = work * (1 if pinned else _LISTING)
    with part(0.1):
        attempt = prove(claim, Effort(_LISTED, _LISTED, seconds, ratio=False))
    result, configs = _searched(claim, seed, work * (_IF_PROVED if attempt.proved else 1), attempt)
    if attempt.proved and result.verdict == "refuted":
        reason = "it has both a certificate and a counterexample, which is a fault of fedbound's"
        return Result.of(claim, "error", reason=reason, instance=result.instance), []
    if result.verdict in ("holds", "vacuous") and (certificate := attempt.certificate):
        result.proved, result.proof_scope = attempt.proved, attempt.scope
        result.unsaved_certificate = certificate
    return result, configs


def _searched(claim: Claim, seed: int, work: float, proof: Attempt) -> tuple[Result, list[Config]]:
    with part(0.8):
        loop.run(search := Search(claim, seed, work))
    covered, standing = search.coverage.summary(), list[Judged]()
    found = shrink(search) if search.violation else broken_classic(claim)
    found = found or first_broken(claim, proof.suspects)
    if found := found or (None if proof.proved else _by_interpolation(search, standing)):
        text = counterexample_text(claim, found.config)
        return Result.of(claim, "refuted", found.reading, instance=text, **covered), [found.config]
    if (too_few := _too_few(search)) and not (proof.proved and too_few.instances):
        return too_few, []
    covered["regimes"] = {regime: search.coverage.regimes[regime] for regime in REGIMES}
    if not proof.proved and (doubt := unresolved(search)):
        return Result.of(claim, "inconclusive", doubt, **covered), []

    verdict, reason = _if_vacuous(search, seed)
    if not reason and any(one.reading.outcome == "suspect" for one in search.verified.values()):
        reason = "samples look violated, but so they do where an enumeration shows that it holds"
    moving = standing + _standing(search, idle=False)
    if not (candidates := moving or _standing(search, idle=True)):
        return Result.of(claim, verdict, reason=reason, **covered), []
    sharpest = max(candidates, key=lambda one: one.reading.sure_tightness or 0)
    by_slack = sharpest.reading.sure_tightness is None or any(c.reading.signed for c in candidates)
    shown = max(candidates, key=lambda one: _representative(one.reading, by_slack))
    if moving and not shown.reading.equality:  # where nothing moves, any bound can look sharp
        least_slack = abs(max(one.reading.score for one in moving))
        covered |= (
            {"slack": least_slack} if by_slack else {"tightness": sharpest.reading.sure_tightness}
        )
    covered["tightest"] = place_of(Experiment(shown.config).setting, claim)
    return Result.of(claim, verdict, shown.reading, reason=reason, **covered), [sharpest.config]


def _standing(search: Search, idle: bool) -> list[Judged]:
    """Return the best instances that keep the claim, with the verifier's draws for any sample."""
    found, sampled = [], 0
    for population in search.nearest():
        assert population.best is not None
        config, reading, _, is_idle = population.best
        if reading is None or is_idle != idle:
            continue
        one: Judged | None = Judged(config, reading)
        if reading.method == "sampled" and population not in search.verified:
            one, sampled = None, sampled + 1
            with suppress(OutOfScope, ClaimError):
                if sampled <= _MOST_SAMPLED:
                    one = Judged(config, search.verifier.look(Experiment(config)))
        one = search.verified.get(population, one)
        if one and one.reading.outcome == "kept":
            found.append(one)
    return found


def _if_vacuous(search: Search, seed: int) -> tuple[Verdict, str]:
    """Return the verdict on a claim that stands, by whether it ever beats its trivial bound."""
    if search.verifier.has_trivial:
        # An informative bound beats the trivial one over whole regions, which take less finding.
        with part():
            loop.run(vacuity := Search(says_nothing(search.claim), seed, search.work / 3))
        if vacuity.violation is None and unresolved(vacuity):
            return "inconclusive", "it holds, but may never beat its trivial bound"
        if vacuity.violation is None and vacuity.coverage.instances >= FEWEST_INSTANCES:
            return "vacuous", "never below its trivial bound"
    return "holds", ""


def _by_interpolation(search: Search, standing: list[Judged]) -> Judged | None:
    """Return a violation on a function of any shape. Functions that give none join `standing`."""
    pinned = {"T", "Q"} <= search.claim.given.keys()  # they are then likely to be its worst
    with part(0.8):
        for one in interpolated(search, search.work * (_IF_PINNED if pinned else _INTERPOLATING)):
            if one.reading.outcome == "broken":
                return rounded(search.verifier, one.config, lambda r: r.outcome == "broken") or one
            standing.append(one)
    return None


def _too_few(search: Search) -> Result | None:
    """Return `inconclusive` if too few instances were in scope. Raises any error of the claim's."""
    scorer = search.scorer
    if scorer.error:
        raise scorer.error
    if (found := search.coverage.instances) >= FEWEST_INSTANCES:
        return None
    if scorer.rejection.startswith(ASSUMPTION_RAISED):
        raise ClaimError(scorer.rejection)
    reason = f"{found} instances were in scope, and a verdict takes {FEWEST_INSTANCES}"
    reason += f" ({scorer.rejection})" if scorer.rejection else ""
    return Result.of(search.claim, "inconclusive", reason=reason, **search.coverage.summary())


def _of_rate(claim: Claim, seed: int, work: float) -> tuple[Result, list[Config]]:
    with part(0.4):
        loop.run(search := Search(in_unit_class(claim), seed, work / 2, by_ratio=True))
    if too_few := _too_few(search):
        return too_few, []
    covered = search.coverage.summary()
    seen: dict[str, list[float]] = {}
    if growth := first_growth(search, seen):
        text = counterexample_text(claim, growth.configs[-1], growth.along, growth.configs[:-1])
        result = Result.of(claim, "refuted", growth.reading, instance=text, **covered)
        return result, growth.configs[-1:]
    shown = [ratios_in_words(k, SIZES[k][: len(own)], own) for k, own in seen.items() if own]
    floors = () if "T" in claim.given else itertools.chain([STUCK], rough_floors(search))
    if found := first_unbounded(claim, floors, bounded := list[float]()):
        text = counterexample_text(claim, found.config)
        return Result.of(claim, "refuted", found.reading, instance=text, **covered), []
    if any(bounded):
        shown.append(f"up to {max(bounded):.3g} for very long runs at a bias floor")
    verdict: Verdict = "holds"
    reason = "lhs/rhs did not keep growing with any size, which is evidence, not proof"
    if any(ratio >= HUGE for own in seen.values() for ratio in own):
        verdict = "inconclusive"
        reason = "lhs/rhs is too large for a hidden constant, but its growth could not be followed"
    reason += f". It was {'; '.join(shown)}" * bool(shown)
    return Result.of(claim, verdict, method="fitted rate", reason=reason, **covered), []


def _representative(reading: Reading, by_slack: bool) -> tuple[float, ...]:
    """The instance to show came nearest, and then has the narrowest interval and plainest size."""
    nearness = reading.score if by_slack or reading.equality else reading.sure_tightness or 0
    size = (abs(reading.lhs) + abs(reading.rhs)) or 1
    clear = reading.lhs != 0 and reading.score > -1 and reading.margin < 0.1 * size
    return clear, round(nearness, 4), -reading.margin / size, -abs(math.log(size))

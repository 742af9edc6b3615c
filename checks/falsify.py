"""A claim's verdict from the search."""

import zlib
from collections import Counter

from fedbound.checks.counterexample import counterexample_text
from fedbound.checks.judging.claim import Claim, Verdict
from fedbound.checks.judging.results import Result
from fedbound.checks.judging.sides import ClaimError
from fedbound.checks.judging.statistics import FEWEST_INSTANCES, REFUTATION_LEVEL
from fedbound.checks.judging.vacuity import says_nothing
from fedbound.checks.procedures import own_procedure
from fedbound.checks.search.climb import Budget, Search, Trial
from fedbound.checks.search.examiner import MOST_CONFIRMATIONS
from fedbound.checks.search.regimes import REGIMES
from fedbound.sim.compute.devices import threads


def false_alarm_level(claims: int) -> float:
    """A union bound over every confirmation that the claims' searches, two each, may make."""
    return claims * 2 * MOST_CONFIRMATIONS * REFUTATION_LEVEL


def falsify(claim: Claim, seed: int, budget: Budget) -> Result:
    """Search for a violation. The result depends on the seed and the claim, and on no other."""
    own_seed = seed * 2**32 + zlib.crc32(claim.id.encode())
    try:
        with threads(1):
            if (procedure := own_procedure(claim)) is None:
                return _conclude(claim, own_seed, budget)
            result, broken_by = procedure.verify(claim, own_seed, budget.audit_effort)
    except ClaimError as error:
        return Result.of(claim, "error", reason=str(error))
    if broken_by is not None:
        result.instance = counterexample_text(claim, broken_by)
    return result


def _conclude(claim: Claim, seed: int, budget: Budget) -> Result:
    search = Search(claim, seed)
    search.run(budget)
    trials = search.trials
    if search.violation is not None:
        smallest = search.shrink()
        text = counterexample_text(claim, smallest.config)
        return Result.of(claim, "refuted", smallest.reading, instances=len(trials), instance=text)
    if len(trials) < FEWEST_INSTANCES:
        reason = f"{len(trials)} instances were in scope, and a verdict takes {FEWEST_INSTANCES}"
        reason += f" ({search.rejection})" if search.rejection else ""
        return Result.of(claim, "inconclusive", instances=len(trials), reason=reason)

    verdict: Verdict = "holds"
    reason = ""
    if _unresolved(search):
        verdict, reason = "inconclusive", "a suspected violation is too small to confirm"
    elif search.examiner.has_trivial:
        vacuity = Search(says_nothing(claim), seed)
        # An informative bound beats the trivial one over whole regions, which take less finding.
        vacuity.run(budget._replace(climb=budget.climb[:1]))
        if vacuity.violation is None and _unresolved(vacuity):
            verdict, reason = "inconclusive", "it holds, but may never beat its trivial bound"
        elif vacuity.violation is None and len(vacuity.trials) >= FEWEST_INSTANCES:
            verdict, reason = "vacuous", "never below its trivial bound"

    ratios = [t.reading.sure_tightness for t in trials if t.reading.sure_tightness is not None]
    by_slack = not ratios or any(trial.reading.signed for trial in trials)
    nearest = max(trials, key=lambda trial: _representative(trial, by_slack)).reading
    least_slack = abs(max(trial.reading.score for trial in trials))
    reached = Counter(regime for trial in trials for regime in trial.regimes)
    return Result.of(
        claim,
        verdict,
        nearest,
        instances=len(trials),
        reason=reason,
        tightness=None if nearest.equality or by_slack else max(ratios),
        slack=least_slack if by_slack and not nearest.equality else None,
        regimes={regime: reached[regime] for regime in REGIMES},
    )


def _representative(trial: Trial, by_slack: bool) -> tuple[float, ...]:
    """The instance to show came nearest, then has the narrowest interval, then most regimes."""
    reading = trial.reading
    nearness = reading.score if by_slack or reading.equality else reading.sure_tightness or 0
    width = reading.margin / ((abs(reading.lhs) + abs(reading.rhs)) or 1)
    clear = reading.lhs != 0 and reading.score > -1 and width < 0.1
    return clear, round(nearness, 9), -width, len(trial.regimes)


def _unresolved(search: Search) -> bool:
    return any(trial.reading.outcome == "suspect" for trial in search.trials)

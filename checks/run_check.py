"""Holding a stored run against claims."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from fedbound.checks.judging import statistics
from fedbound.checks.judging.claim import Claim, Verdict
from fedbound.checks.judging.evidence import Evidence, NotMeasured
from fedbound.checks.judging.judge import Reading, read
from fedbound.checks.judging.locality import is_local
from fedbound.checks.judging.results import Result, Verdicts
from fedbound.checks.judging.sides import ClaimError, OutOfScope, Sides, evaluate, rests_on
from fedbound.checks.judging.stored import (
    proven_setting,
    stored_evidence,
    stretches,
    with_estimates,
)
from fedbound.checks.judging.streamed import Stream
from fedbound.checks.judging.tally import narrower_tallies, tally
from fedbound.checks.judging.vacuity import says_nothing
from fedbound.checks.procedures import own_procedure
from fedbound.sim.compute.progress import in_parts, reached
from fedbound.sim.measure.catalogue import OF_OPTIMUM, QUANTITIES
from fedbound.sim.measure.quantity import NEVER_STORED, PLAIN_ONLY, Detail
from fedbound.sim.measure.user import signature_of
from fedbound.sim.store.coverage import stated_clients
from fedbound.sim.store.folder import RunFolder
from fedbound.theory.setting import Setting

# A claim holds on a run only if its interval rules out a violation of this share of the sides.
_MOST_DOUBT = 0.25
_READINGS = 3  # of each claim: over the whole run, by round and by client
_STREAMING = 0.8  # about the share of the time on a long run that its stretches take
_TOO_FEW = (
    f"an expectation takes {statistics.FEWEST_DRAWS} rounds or replicates, "
    "and only replicates count if it reads a later round"
)


def check_run(run: RunFolder, claims: Sequence[Claim]) -> Verdicts:
    level = len(claims) * _READINGS * statistics.REFUTATION_LEVEL
    results = _results(run, claims)
    results = [_allowing_for_count(*pair, run) for pair in zip(claims, results, strict=True)]
    return Verdicts(claims=results, false_alarm_level=level)


def _allowing_for_count(claim: Claim, result: Result, run: RunFolder) -> Result:
    """Withhold a refutation that may come from sampling at the rate P/N for an inexact N.

    Under Poisson sampling with P < N every cohort is possible at the true rate too, so a sure
    claim about DP-FedAvg that fails on this run is still refuted.
    """
    summary, protocol = run.summary, run.config.protocol
    if result.verdict != "refuted" or (stated := stated_clients(summary)) == summary.clients:
        return result
    possible = protocol.sampling == "poisson" and protocol.cohort_size < summary.clients
    if possible and not (claim.expectation or summary.algorithm):
        return result
    why = (
        f"it looks violated, but cohorts were drawn as if from {stated:,} users, and there are "
        f"{summary.clients:,}; run with a seed"
    )
    return Result.of(claim, "inconclusive", reason=why)


def _results(run: RunFolder, claims: Sequence[Claim]) -> list[Result]:
    """A long run passes by in stretches. Claims that span rounds then read their own columns."""
    proven = proven_setting(run)
    setting, streams = with_estimates(run, proven) or proven, None
    seen = 0
    for evidence in stretches(run, setting):
        if fault := _fault(run, evidence):
            return [Result.of(claim, "inconclusive", reason=fault) for claim in claims]
        if len(evidence.measured_rounds) == setting.T:
            break
        if streams is None:
            ordinary = (c for c in claims if not (own_procedure(c) or c.hides_constant))
            streams = {c.id: _Streamed(c, proven) for c in ordinary if is_local(c, evidence)}
        for stream in streams.values():
            stream.add(evidence)
        reached(_STREAMING * (seen := seen + len(evidence.measured_rounds)) / setting.T)
    whole = cache(lambda: evidence if streams is None else stored_evidence(run, setting))
    results = []
    for claim, its_part in in_parts(claims):
        with its_part:
            results.append(_check(claim, run, proven, whole, (streams or {}).get(claim.id)))
    return results


class _Streamed:
    """All that `_judge` finds out about a claim, from one stretch after another."""

    def __init__(self, claim: Claim, proven: Setting):
        self._proven, self._estimated = proven, False
        self._stream, self._trivial = Stream(claim), Stream(_as_vacuous(claim))

    def add(self, evidence: Evidence) -> None:
        if sides := self._stream.add(evidence):
            claim = self._stream.claim
            self._estimated = self._estimated or _is_estimated(claim, evidence, self._proven)
            if sides.has_trivial:
                self._trivial.add(evidence)

    def result(self) -> Result | None:
        """None if only the whole run can tell."""
        if (reading := self._stream.reading()) is None or reading.outcome == "broken":
            return None
        return _result(self._stream.claim, reading, self._estimated, self._trivial.reading)


def _fault(run: RunFolder, evidence: Evidence) -> str | None:
    """Why no claim can be judged on this run, if so."""
    if run.summary.status == "diverged" or evidence.values["discarded_count"].any():
        return "the run diverged: an update or the model was not finite"
    for name, quantity in QUANTITIES.items():
        if (values := evidence.values.get(name)) is None:
            continue
        due = evidence.present if quantity.by_client else np.True_
        if quantity.detail:
            due = due & evidence.measured_rounds[:, None, None]
        if (due & ~np.isfinite(values)).any():
            return f"the run's {name} is missing or not finite in places"
    return None


def _check(
    claim: Claim,
    run: RunFolder,
    proven: Setting,
    whole: Callable[[], Evidence],
    streamed: _Streamed | None,
) -> Result:
    try:
        if another := claim.algorithm.failure(proven.algorithm, proven.options):
            raise OutOfScope(another)
        if elsewhere := claim.unmet_start(run.config):
            raise OutOfScope(elsewhere)
        if lacking := _lacking(claim, run):
            return Result.of(claim, "inconclusive", reason=lacking)
        if procedure := own_procedure(claim):
            return procedure.check(claim, run, proven)
        return (streamed and streamed.result()) or _judge(claim, whole(), proven)
    except OutOfScope as reason:
        return Result.of(claim, "out-of-scope", reason=str(reason))
    except ClaimError as error:
        return Result.of(claim, "error", reason=str(error))
    except NotMeasured as missing:
        detail = missing.detail
        if detail & NEVER_STORED:
            what = "vectors such as " * missing.quantity.vector + missing.name
            why = f"a run stores no {what}; declare a @quantity"
            return Result.of(claim, "inconclusive", reason=why)
        if not detail or missing.name in OF_OPTIMUM or (proven.algorithm and detail & PLAIN_ONLY):
            return Result.of(claim, "out-of-scope", reason=f"this run has no {missing.name}")
        cure = "measure_path = true" if Detail.PATH in detail else "measure_every = 1"
        return Result.of(claim, "inconclusive", reason=f"not measured; run with {cure}")


def _lacking(claim: Claim, run: RunFolder) -> str | None:
    """A column of the same name is not enough: it must be of the same formula."""
    for own in claim.quantities:
        if (stored := run.summary.quantities.get(own.name)) is None:
            return f"{own.name} was not measured; name its file as the config's `quantities`"
        if stored.signature != signature_of(own):
            return f"the run measured {own.name} by another formula; run it again"
    return None


def _judge(claim: Claim, evidence: Evidence, proven: Setting) -> Result:
    sides = evaluate(claim, evidence)
    if claim.hides_constant:
        return Result.of(claim, "inconclusive", reason="no single run can break an O(·) bound")
    estimated = _is_estimated(claim, evidence, proven)
    reading = _read(claim, evidence, sides, None if estimated else proven)
    if reading.outcome == "broken":  # a stored run cannot be run again, so allow for more
        carrying = replace(evidence, carries_errors=True)
        reading = _read(claim, carrying, evaluate(claim, carrying), None if estimated else proven)
        reading = replace(reading, confirmation="rounding allowance")

    def trivial() -> Reading | None:
        if not sides.has_trivial:
            return None
        derived = _as_vacuous(claim)
        return read(tally(derived, evidence, evaluate(derived, evidence), prove=False))

    return _result(claim, reading, estimated, trivial)


def _is_estimated(claim: Claim, evidence: Evidence, proven: Setting) -> bool:
    return evidence.setting != proven and (
        claim.unmet(proven) is not None or rests_on(claim, evidence, proven)
    )


def _result(
    claim: Claim, reading: Reading, estimated: bool, trivial: Callable[[], Reading | None]
) -> Result:
    """`trivial` reads `_as_vacuous(claim)`, if the claim has a trivial bound."""
    verdict: Verdict = "holds"
    reason = ""
    if reading.outcome == "too few draws":
        verdict, reason = "inconclusive", _TOO_FEW
    elif reading.outcome != "kept" and estimated:
        verdict, reason = "inconclusive", "it looks violated, but the true constants may be larger"
    elif reading.outcome == "suspect":
        verdict, reason = "inconclusive", reading.reason
    elif reading.outcome == "broken":
        verdict = "refuted"
    elif reading.doubt > _MOST_DOUBT:
        verdict, reason = "inconclusive", "the interval is too wide; use more rounds or replicates"
    elif _is_vacuous(trivial):
        verdict, reason = "vacuous", "never below its trivial bound"
    return Result.of(
        claim,
        verdict,
        reading,
        instances=reading.cases,
        reason=reason,
        estimated_constants=estimated,
        **_nearness(reading),
    )


def _read(claim: Claim, evidence: Evidence, sides: Sides, proven: Setting | None) -> Reading:
    """The whole run's reading, unless one round or one client plainly breaks the claim.

    A suspicion is then put to the proof, if the claim needs only the `proven` constants.
    """

    def readings(evidence: Evidence, prove: bool) -> list[Reading]:
        whole = tally(claim, evidence, sides, prove)
        narrower = whole.method == "sampled" and claim.per != "run"
        others = narrower_tallies(whole, claim, evidence, sides) if narrower else ()
        return [read(whole), *map(read, others)]

    whole, *parts = readings(evidence, prove=False)
    if proven and any(r.outcome in ("suspect", "broken") for r in (whole, *parts)):
        whole, *parts = readings(replace(evidence, setting=proven), prove=True)
    # These cells have few, skewed draws, for which Student's interval is too quick to suspect.
    parts = [part for part in parts if part.outcome == "broken" or part.surprise > 10]
    return max([whole, *parts], key=lambda r: (r.outcome == "broken", r.outcome == "suspect"))


def _as_vacuous(claim: Claim) -> Claim:
    """A bound on each round says something if it beats the trivial one in any of them."""
    return replace(says_nothing(claim), expectation=claim.expectation and claim.per == "run")


def _is_vacuous(trivial: Callable[[], Reading | None]) -> bool:
    try:
        return (reading := trivial()) is not None and reading.outcome == "kept"
    except OutOfScope:  # the trivial bound needs a constant that this problem lacks
        return False


def _nearness(reading: Reading) -> dict[str, float | None]:
    if reading.equality or reading.outcome == "broken":
        return {}
    if reading.signed or reading.lhs < 0 or reading.tightness is None:
        size = abs(reading.lhs) + sum(map(abs, reading.terms.values()))
        return {"slack": round(max(0, reading.rhs - reading.lhs) / size, 6) if size else 0.0}
    return {"tightness": reading.tightness}

"""Judging one claim on one instance. Every refutation comes from here, and from a config alone."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from fedbound.checks.experiments import confirmation
from fedbound.checks.experiments.confirmation import BALLS, PERTURBATION, SOME_BALLS
from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.needs import Needs
from fedbound.checks.experiments.observed import Observed
from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.evidence import Evidence, NotMeasured
from fedbound.checks.judging.judge import Reading, read
from fedbound.checks.judging.sides import (
    ClaimError,
    NotFinite,
    OutOfScope,
    Sides,
    evaluate,
    leaves_range,
)
from fedbound.checks.judging.tally import Tally, merge, tally
from fedbound.sim.measure.quantity import Detail

# A test on fresh draws takes 16 times those of a first look, and then if need be 16 such batches.
_EFFORT = 16
_BATCHES = (1, 16)
# These cap the chances of a false alarm, and the time spent on a barely false claim.
MOST_TESTS = 200
_MOST_LONG_TESTS = 8


class Overflow(OutOfScope):
    """The instance, or the claim's arithmetic on it, is too extreme for floats to say anything."""

    def __init__(self) -> None:
        super().__init__("its numbers leave the range of float64")


class _Undefined(Overflow):
    """The instance states its first states, and the algorithm or the claim has no value there."""

    def __init__(self) -> None:
        OutOfScope.__init__(self, "from these first states its numbers are NaN, or overflow")


class Measured(NamedTuple):
    """One run of an instance, with the claim's sides on it."""

    observed: Observed
    evidence: Evidence
    sides: Sides


class Verifier:
    """Judges one claim on any number of instances, and learns what the claim needs measured.

    A reading that it calls broken has been confirmed beyond rounding and, if sampled, beyond
    chance.
    """

    def __init__(self, claim: Claim):
        self.claim, self.needs = claim, Needs.at_first(claim)
        self.has_trivial = False
        self._tests = self._long_tests = 0

    def look(self, experiment: Experiment, real_sampler: bool = False) -> Reading:
        """Return a first reading. One that rests on samples is never more than suspect.

        With `real_sampler` the cohorts are drawn as in a run, and not enumerated or chosen.
        """
        measured, reading = self.first_look(experiment, real_sampler)
        return self.confirmed([measured]) if reading.outcome == "broken" else reading

    def settle(self, experiment: Experiment) -> Reading:
        """Return the final reading, whose sides can be relied on whether or not it is broken."""
        measured, reading = self.first_look(experiment)
        if reading.method == "sampled":
            return self.resample(experiment, reading)
        return self.confirmed([measured], always=True)

    def first_look(
        self, experiment: Experiment, real_sampler: bool = False
    ) -> tuple[Measured, Reading]:
        """Return one run and its reading in floats alone, which may be wrong about a violation."""
        measured = self._measure(experiment, experiment.config.seed, 1, real_sampler)
        reading = read(tally(self.claim, measured.evidence, measured.sides, prove=False))
        if reading.outcome in ("suspect", "broken"):
            if leaves_range(self.claim, measured.evidence):
                raise Overflow
            if self._sees_order(measured.observed, reading):
                self.needs = replace(self.needs, grouping="apart")
                return self.first_look(experiment, real_sampler)
        return measured, reading

    def resample(
        self,
        experiment: Experiment,
        first: Reading,
        persist: bool = True,
        real_sampler: bool = False,
    ) -> Reading:
        """Return a reading on fresh draws, since a search picks the instances that were lucky.

        With `persist`, one that stays suspect gets many more draws. Once the tests that the
        false-alarm level allows are used up, `first` stands.
        """
        reading = first
        batch = partial(self._measure, experiment, effort=_EFFORT, real_sampler=real_sampler)
        measure = lru_cache(1)(batch)
        for stage, batches in enumerate(_BATCHES):
            tired = not persist or self._long_tests >= _MOST_LONG_TESTS
            if self._tests >= MOST_TESTS or (stage and tired):
                break
            self._tests += 1
            self._long_tests += stage
            stream = np.random.SeedSequence(experiment.config.seed, spawn_key=(stage,))
            seeds = stream.generate_state(batches, np.uint64).tolist()
            try:
                reading = self._on_draws(measure, seeds, prove=False)
                if reading.outcome == "suspect":  # a bet's ranges can cost far more than the draws
                    reading = self._on_draws(measure, seeds, prove=True)
                if reading.outcome == "broken":
                    reading = self.confirmed(map(measure, seeds))
            except OutOfScope:  # the claim's condition is so rare that fresh draws missed it
                return replace(first, outcome="too few draws")
            if reading.outcome != "suspect":
                break
        return reading

    def _on_draws(
        self, measure: Callable[[int], Measured], seeds: list[int], prove: bool
    ) -> Reading:
        """The batches of a large instance take gigabytes, so they are made one at a time."""
        runs = map(measure, seeds)
        return read(merge([tally(self.claim, one.evidence, one.sides, prove) for one in runs]))

    def confirmed(
        self, runs: Iterable[Measured], always: bool = False, bet: bool = True
    ) -> Reading:
        """Return the reading of these runs with the errors that reruns in other arithmetic show.

        Balls cost the most, so they are only used on a violation that is left, or `always`. Without
        `bet`, a sample is not tested, and so is never more than suspect.
        """

        def tallied(evidence: Evidence) -> tuple[Tally, bool]:
            sides = evaluate(self.claim, evidence)
            return tally(self.claim, evidence, sides, bet), sides.rigorous

        def reading_of(parts: list[tuple[Tally, bool]], how: str) -> Reading:
            tallies, rigorous = zip(*parts, strict=True)
            return replace(
                read(merge(tallies)), confirmation=how if all(rigorous) else PERTURBATION
            )

        parts, affordable, work = [], [], 0
        for one in runs:
            evidence = confirmation.perturbed(one.observed, one.evidence, one.sides.reads)
            parts.append(tallied(evidence))
            if (work := work + one.observed.work) <= confirmation.MOST_WORK:
                affordable.append((one.observed, evidence, one.sides.reads))
        reading = reading_of(parts, PERTURBATION)
        if reading.outcome != "broken" and not always:
            return reading
        in_balls = []
        for observed, evidence, names in affordable:
            if (enclosed := confirmation.enclosed(observed, evidence, names)) is None:
                break
            in_balls.append(tallied(enclosed))
        rest = parts[len(in_balls) :]
        return reading_of(in_balls + rest, SOME_BALLS if rest else BALLS) if in_balls else reading

    def _sees_order(self, observed: Observed, reading: Reading) -> bool:
        """A grouped enumeration sorts each kind's clients, so it suits only a symmetric claim."""
        if not (self.claim.expectation and observed.kinds):
            return False
        evidence = observed.shuffled().evidence(0)
        try:
            sides = evaluate(self.claim, evidence, rounding=False)
            other = read(tally(self.claim, evidence, sides, prove=False))
        except (OutOfScope, ClaimError):
            return True
        return not np.allclose([other.lhs, other.rhs], [reading.lhs, reading.rhs], 1e-9, 0)

    def _measure(
        self, experiment: Experiment, seed: int, effort: int, real_sampler: bool
    ) -> Measured:
        """Run the instance, and run it again for as long as the claim reads something new."""
        claim = self.claim
        if unmet := claim.unmet(experiment.setting) or claim.unmet_start(experiment.config):
            raise OutOfScope(unmet)
        while True:
            asked = self.needs
            detail = asked.detail | Detail.OBJECTIVE  # for the sizes that set the rounding
            detail |= Detail.POPULATION if Detail.MEANS in detail else Detail.BASIC
            needs = replace(asked, detail=detail, noisy=asked.noisy or experiment.setting.T > 1)
            observed = experiment.observe(
                needs, claim.expectation, seed, effort, claim.quantities, real_sampler
            )
            if not observed.finite[0]:
                raise _Undefined if experiment.problem.states else Overflow
            evidence = experiment.evidence_of(observed)
            try:
                sides = evaluate(claim, evidence)
            except NotMeasured as missing:
                self.widen(missing)
                continue
            except ClaimError:
                if leaves_range(claim, evidence):
                    raise Overflow from None
                # The root of a number that rounding has made negative is no fault of the claim's.
                evidence = confirmation.perturbed(observed, evidence, [*evidence.values])
                try:
                    sides = evaluate(claim, evidence)
                except NotFinite:
                    if experiment.problem.states:
                        raise _Undefined from None
                    raise
            self.has_trivial |= sides.has_trivial
            if not self.learn(sides.reads, evidence):
                return Measured(observed, evidence, sides)

    def widen(self, missing: NotMeasured) -> None:
        """Measure this quantity from now on. Raises OutOfScope if it already should have been."""
        before, needs = self.needs, self.needs.reading([missing.quantity])
        self.needs = replace(needs, detail=needs.detail | missing.detail)
        if self.needs == before:
            raise OutOfScope(f"{missing.name} does not exist here") from None

    def learn(self, reads: Iterable[str], evidence: Evidence) -> bool:
        """Note what the claim read, and return whether the draws did not allow for some of it."""
        before, self.needs = self.needs, self.needs.reading([evidence.declared[k] for k in reads])
        return self.needs != before

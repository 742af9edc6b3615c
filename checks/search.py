"""One search for every claim: explore with hypothesis, climb toward the least slack, shrink.

It sees a claim's assumptions and the measured sides, and never its expected verdict.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import hypothesis
import numpy as np

from fedbound.checks.claim import Claim
from fedbound.checks.examiner import Examiner
from fedbound.checks.experiment import Experiment
from fedbound.checks.judge import Reading
from fedbound.checks.regimes import RANDOM, REGIMES, regimes_of
from fedbound.checks.sides import OutOfScope
from fedbound.checks.space import Position, Space
from fedbound.sim.config import Config

# These cap the chances of a false alarm, and the time spent on a barely false claim.
MOST_CONFIRMATIONS = 200
_MOST_PERSISTENCE = 4
_SECOND_LOOKS = 5

# How much each regime multiplies an instance's odds of being varied: (others, random ones).
# Exact instances are cheaper and show smaller faults, so they come first.
_EXACT_FIRST = (3.0, 1 / 3)
_RANDOM_FIRST = (0.5, 3.0)


class Budget(NamedTuple):
    """Instances for each stage. The climb has rounds of (climbers, steps for each)."""

    explore: int
    spread: int
    climb: tuple[tuple[int, int], ...]


PROFILES = {
    "quick": Budget(120, 250, ((12, 35), (5, 60), (2, 60))),
    "thorough": Budget(2000, 3000, ((12, 400), (6, 400), (2, 400))),
}


@dataclass(frozen=True)
class Trial:
    position: Position
    config: Config
    reading: Reading
    regimes: frozenset[str]


class _Broken(Exception):
    """Ends the search at the first confirmed violation."""


class Search:
    def __init__(self, claim: Claim, seed: int):
        self.examiner = Examiner(claim)
        self.violation: Trial | None = None
        self.rejection = ""  # why the latest instance outside the claim's scope was outside it
        self._seed, self._space = seed, Space(claim)
        self._rng = np.random.default_rng(seed)
        self._tried: dict[int, Trial | None] = {}
        self._elite: dict[frozenset[str], Trial] = {}  # the least slack for each set of regimes
        self._persisted = 0

    @property
    def trials(self) -> list[Trial]:
        """The distinct instances that met the assumptions."""
        return [trial for trial in self._tried.values() if trial is not None]

    def run(self, budget: Budget) -> None:
        with contextlib.suppress(_Broken):
            self._explore(budget.explore)
            self._spread(budget.spread, _EXACT_FIRST)
            if any(not trial.reading.equality for trial in self.trials):
                self._spread(self._climb_all(budget), _EXACT_FIRST)
            else:  # an equality has no slack to climb toward
                self._spread(budget.spread // 2, _RANDOM_FIRST)
            self._look_again()

    def shrink(self) -> Trial:
        """The violation, with each knob as near its plainest as still breaks the claim."""
        assert self.violation is not None
        best, before = self.violation, None
        while best is not before:
            before = best
            for name in self._space.ladders:
                for position in self._space.plainer(best.position, name):
                    trial = self._try(position)
                    if trial is not None and trial.reading.outcome == "broken":
                        best = trial
                        break
        if best.reading.method != "sampled":
            unseeded = Experiment(best.config.model_copy(update={"seed": 0}))
            trial = self._examine(best.position, unseeded)
            if trial is not None and trial.reading.outcome == "broken":
                return trial
        return best

    def _explore(self, examples: int) -> None:
        @hypothesis.seed(self._seed)
        @hypothesis.settings(
            max_examples=examples,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
            database=None,
            deadline=None,
            derandomize=False,
            report_multiple_bugs=False,
            print_blob=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(self._space.positions())
        def explore(position: Position) -> None:
            trial = self._visit(position)
            hypothesis.target(trial.reading.score if trial else -2.0)

        explore()

    def _spread(self, steps: int, favour: tuple[float, float]) -> None:
        """Vary the instances that combine the most regimes, where cases interact."""
        for _ in range(steps if self._elite else 0):
            sets = list(self._elite)
            odds = np.array([math.prod(favour[r in RANDOM] for r in regimes) for regimes in sets])
            parent = self._elite[sets[self._rng.choice(len(sets), p=odds / odds.sum())]]
            self._visit(self._space.redrawn(parent.position, self._rng))

    def _look_again(self) -> None:
        """Give more draws to the sampled instances that came nearest to suspicion."""
        sampled = [trial for trial in self.trials if 0.5 < trial.reading.surprise <= 1]
        for trial in sorted(sampled, key=lambda t: -t.reading.surprise)[:_SECOND_LOOKS]:
            reading = self._confirmed(Experiment(trial.config), trial.reading)
            self._tried[trial.config.seed] = replace(trial, reading=reading)
            self._visit(trial.position)

    def _climb_all(self, budget: Budget) -> int:
        """Climb in every regime, then on with the nearest. Returns the steps left unused."""
        climbers, unused = self._best_of_each_regime(), 0
        for count, steps in budget.climb:
            unused += count * steps
            for regime in list(climbers)[:count]:
                # One that is exactly tight has arrived, and only looks around.
                taken = steps if climbers[regime].reading.score else steps // 4
                climbers[regime] = self._climb(climbers[regime], regime, taken)
                unused -= taken
            going = [(regime, trial) for regime, trial in climbers.items() if trial.reading.score]
            climbers = dict(sorted(going, key=lambda climber: -climber[1].reading.score))
        return unused

    def _best_of_each_regime(self) -> dict[str, Trial]:
        """Each regime's least slack, among the instances with the least randomness."""
        return {
            regime: max(inside, key=lambda t: (-len(t.regimes & RANDOM.keys()), t.reading.score))
            for regime in REGIMES
            if (inside := [trial for trial in self._elite.values() if regime in trial.regimes])
        }

    def _climb(self, best: Trial, regime: str, steps: int) -> Trial:
        """Stay in the regime, or every climb would end in the same easy, tight case.

        Add no randomness: it costs time, and a noise term that swamps both sides looks tight.
        """
        held = [knob for name, knob in RANDOM.items() if name not in best.regimes]
        for _ in range(steps):
            trial = self._visit(self._space.nudged(best.position, held, self._rng))
            # Accepting ties lets the climb cross plateaus.
            if trial and regime in trial.regimes and trial.reading.score >= best.reading.score:
                best = trial
        return best

    def _visit(self, position: Position) -> Trial | None:
        trial = self._try(position)
        if trial is not None and trial.reading.outcome == "broken":
            self.violation = trial
            raise _Broken
        if trial is not None:
            rival = self._elite.setdefault(trial.regimes, trial)
            if trial.reading.score >= rival.reading.score:
                self._elite[trial.regimes] = trial
        return trial

    def _try(self, position: Position) -> Trial | None:
        """The trial at a position, or None if it is out of scope. No instance is run twice."""
        experiment = self._space.instance(position, self._seed)
        key = experiment.config.seed  # a digest of the instance
        if key not in self._tried:
            self._tried[key] = self._examine(position, experiment)
        trial = self._tried[key]
        return trial and replace(trial, position=position)

    def _examine(self, position: Position, experiment: Experiment) -> Trial | None:
        try:
            reading, evidence = self.examiner.look(experiment)
            if reading.outcome == "suspect":
                reading = self._confirmed(experiment, reading)
        except OutOfScope as reason:
            self.rejection = str(reason)
            return None
        if reading.outcome == "too few draws":
            return None
        return Trial(position, experiment.config, reading, regimes_of(experiment, evidence))

    def _confirmed(self, experiment: Experiment, first: Reading) -> Reading:
        before = self.examiner.confirmations
        if before >= MOST_CONFIRMATIONS - 1:
            return first
        persist = self.violation is None and self._persisted < _MOST_PERSISTENCE
        try:
            reading = self.examiner.confirm(experiment, persist)
        except OutOfScope:  # the claim's condition is so rare that fresh draws missed it
            reading = replace(first, outcome="too few draws")
        self._persisted += self.examiner.confirmations - before - 1
        return reading

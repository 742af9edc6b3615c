"""One search for every claim: explore with hypothesis, climb toward the least slack, shrink.

It sees a claim's assumptions and the measured sides, and never its expected verdict.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import hypothesis
import numpy as np

from fedbound.checks.claim import Claim
from fedbound.checks.examiner import Examiner
from fedbound.checks.experiment import Experiment
from fedbound.checks.judge import Reading
from fedbound.checks.regimes import RANDOM, regimes_of
from fedbound.checks.sides import OutOfScope
from fedbound.checks.space import Position, Space
from fedbound.sim.config import Config

# These cap the chances of a false alarm, and the time spent on a barely false claim.
MOST_CONFIRMATIONS = 200
_MOST_PERSISTENCE = 4


class Budget(NamedTuple):
    """Instances for each stage. The climb has rounds of (climbers, steps for each)."""

    explore: int
    spread: int
    climb: tuple[tuple[int, int], ...]


PROFILES = {
    "quick": Budget(200, 200, ((12, 35), (4, 60), (1, 60))),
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
            self._spread(budget.spread)
            climbers = self._best_of_each_regime()
            for count, steps in budget.climb:
                climbers = {r: self._climb(climbers[r], r, steps) for r in list(climbers)[:count]}
                # One that is exactly tight has arrived; the nearest to that go on first.
                order = sorted(climbers.items(), key=lambda c: -c[1].reading.score or 1)
                climbers = dict(order)

    def shrink(self) -> Trial:
        """The violation, with each knob as near its plainest as still breaks the claim."""
        assert self.violation is not None
        best, before = self.violation, None
        while best is not before:
            before = best
            for name in self._space.ladders:
                for position in self._plainer(best.position, name):
                    trial = self._try(position)
                    if trial is not None and trial.reading.outcome == "broken":
                        best = trial
                        break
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

    def _spread(self, steps: int) -> None:
        """Vary the instances that combine the most regimes, where cases interact.

        Randomness counts against a parent: exact instances are cheaper and show smaller faults.
        """
        for _ in range(steps if self._elite else 0):
            parents = list(self._elite.values())
            weights = np.array(
                [3.0 ** (len(p.regimes - RANDOM) - len(p.regimes & RANDOM)) for p in parents]
            )
            parent = parents[self._rng.choice(len(parents), p=weights / weights.sum())]
            self._visit(self._neighbour(parent.position, most=6))

    def _best_of_each_regime(self) -> dict[str, Trial]:
        ranked = sorted(self._elite.values(), key=lambda trial: trial.reading.score)
        # An equality has no slack to climb toward.
        return {r: t for t in ranked for r in sorted(t.regimes) if not t.reading.equality}

    def _climb(self, best: Trial, regime: str, steps: int) -> Trial:
        """Stay in the regime, or every climb would end in the same easy, tight case."""
        for _ in range(steps):
            trial = self._visit(self._neighbour(best.position))
            if trial is not None and regime in trial.regimes and self._prefers(trial, best):
                best = trial
        return best

    def _prefers(self, new: Trial, old: Trial) -> bool:
        """Less slack. Where a bound is exactly tight, wander, mostly toward more regimes."""
        if new.reading.score != old.reading.score:
            return new.reading.score > old.reading.score
        return len(new.regimes) >= len(old.regimes) or self._rng.random() < 0.25

    def _neighbour(self, position: Position, most: int = 3) -> Position:
        moved, live = dict(position), self._space.live_knobs(position)
        odds = np.array(list(live.values())) / sum(live.values())
        for name in self._rng.choice(list(live), self._rng.integers(most) + 1, False, odds):
            ladder, kind = self._space.ladders[name], self._rng.random()
            if kind < 0.25 and position[name] != ladder.plain:
                rung = ladder.plain
            elif kind < 0.6:
                rung = int(self._rng.integers(len(ladder.values)))
            else:
                rung = position[name] + int(self._rng.choice([-2, -1, -1, 1, 1, 2]))
            moved[name] = min(max(rung, 0), len(ladder.values) - 1)
        return moved

    def _plainer(self, position: Position, name: str) -> Iterator[Position]:
        plain, rung = self._space.ladders[name].plain, position[name]
        for nearer in range(plain, rung, 1 if rung > plain else -1):
            yield {**position, name: nearer}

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
            if (
                reading.outcome == "suspect"
                and self.examiner.confirmations < MOST_CONFIRMATIONS - 1
            ):
                before = self.examiner.confirmations
                persist = self.violation is None and self._persisted < _MOST_PERSISTENCE
                reading = self.examiner.confirm(experiment, persist)
                self._persisted += self.examiner.confirmations - before - 1
        except OutOfScope as reason:
            self.rejection = str(reason)
            return None
        if reading.outcome == "too few draws":
            return None
        return Trial(position, experiment.config, reading, regimes_of(experiment, evidence))

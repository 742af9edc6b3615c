"""One search for every claim: explore with hypothesis, climb toward the least slack, shrink.

It sees a claim's assumptions and the measured sides, and never its expected verdict.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import hypothesis
import numpy as np

from fedbound.checks.claim import Claim
from fedbound.checks.examiner import Examiner
from fedbound.checks.experiment import Experiment
from fedbound.checks.judge import Reading
from fedbound.checks.regimes import regimes_of
from fedbound.checks.sides import OutOfScope
from fedbound.checks.space import Position, Space
from fedbound.sim.config import Config

# These cap the chances of a false alarm, and the time spent on a barely false claim.
MOST_CONFIRMATIONS = 200
_MOST_PERSISTENCE = 4


class Budget(NamedTuple):
    """Instances for exploring, then (climbers, steps each) for each stage of the climb."""

    explore: int
    climb: tuple[tuple[int, int], ...]


PROFILES = {
    "quick": Budget(250, ((16, 25), (4, 60), (1, 110))),
    "thorough": Budget(2500, ((64, 60), (12, 200), (3, 400))),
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
        self._persisted = 0

    @property
    def trials(self) -> list[Trial]:
        """The distinct instances that met the assumptions."""
        return [trial for trial in self._tried.values() if trial is not None]

    def run(self, budget: Budget) -> None:
        with contextlib.suppress(_Broken):
            self._explore(budget.explore)
            climbers = self._best_of_each_regime()
            for count, steps in budget.climb:
                climbers = sorted(climbers, key=lambda trial: -trial.reading.score)[:count]
                climbers = [self._climb(trial, steps) for trial in climbers]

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
                        best = Trial(position, trial.config, trial.reading, trial.regimes)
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

    def _best_of_each_regime(self) -> list[Trial]:
        """Varied starts, since the least slack is often in a tight case that cannot fail."""
        ranked = sorted(self.trials, key=lambda trial: trial.reading.score)
        return list({trial.regimes: trial for trial in ranked}.values())

    def _climb(self, best: Trial, steps: int) -> Trial:
        for _ in range(steps):
            position = self._neighbour(best.position)
            trial = self._visit(position)
            # Accepting ties lets the climb cross the plateaus where a bound is exactly tight.
            if trial is not None and trial.reading.score >= best.reading.score:
                best = Trial(position, trial.config, trial.reading, trial.regimes)
        return best

    def _neighbour(self, position: Position) -> Position:
        moved, live = dict(position), self._space.live_knobs(position)
        for name in self._rng.choice(live, self._rng.integers(1, 4), replace=False):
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
        return trial

    def _try(self, position: Position) -> Trial | None:
        config = self._space.config(position, self._seed)
        if config.seed not in self._tried:
            self._tried[config.seed] = self._examine(position, config)
        return self._tried[config.seed]

    def _examine(self, position: Position, config: Config) -> Trial | None:
        experiment = Experiment(config)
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
        return Trial(position, config, reading, regimes_of(experiment, evidence))

"""One search for every claim: explore with hypothesis, climb toward the least slack, shrink.

It sees a claim's assumptions and the measured sides, and never its expected verdict.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import hypothesis
import numpy as np

from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.judge import Reading
from fedbound.checks.judging.sides import OutOfScope
from fedbound.checks.search.examiner import Examiner
from fedbound.checks.search.experiment import Experiment
from fedbound.checks.search.regimes import RANDOM, REGIMES, regimes_of
from fedbound.checks.search.space import Position, Space
from fedbound.sim.config.run import Config

_SECOND_LOOKS = 5
_MOST_CONTESTS = 6
_FEW_CLIENTS = 4
_SHEDDING_STEPS = 30

# How much each regime multiplies an instance's odds of being varied: (others, random ones).
# Exact instances are cheaper and show smaller faults, so they come first.
_EXACT_FIRST = (3.0, 1 / 3)
_RANDOM_FIRST = (0.5, 3.0)
_DEGENERATE = 0.05


class Budget(NamedTuple):
    """Instances for each stage. The climb has rounds of (climbers, steps for each)."""

    explore: int
    spread: int
    climb: tuple[tuple[int, int], ...]
    audit_effort: int = 1  # multiplies the work on a claim that has a procedure of its own


PROFILES = {
    "quick": Budget(120, 320, ((18, 24), (5, 50), (2, 50))),
    "thorough": Budget(2000, 3000, ((18, 250), (6, 400), (3, 400)), audit_effort=10),
}


@dataclass(frozen=True)
class Trial:
    position: Position
    config: Config
    reading: Reading
    regimes: frozenset[str]

    @property
    def contest(self) -> str:
        """The term that does most to break the claim here, and the one that most resists."""
        pushes = {"": self.reading.lhs} | {name: -v for name, v in self.reading.terms.items()}
        ranked = sorted(pushes, key=pushes.__getitem__)
        return f"{ranked[-1]} against {ranked[0]}"

    @property
    def niches(self) -> tuple[str, ...]:
        return self.contest, *sorted(self.regimes)

    @property
    def randomness(self) -> int:
        return len(self.regimes & RANDOM.keys())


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
        best = self._plainest(self.violation)
        while best.config.clients > _FEW_CLIENTS and (fewer := self._with_fewer_clients(best)):
            best = self._plainest(fewer)
        if best.reading.method != "sampled":
            unseeded = Experiment(best.config.model_copy(update={"seed": 0}))
            trial = self._examine(best.position, unseeded)
            if trial is not None and trial.reading.outcome == "broken":
                return trial
        return best

    def _plainest(self, best: Trial) -> Trial:
        before = None
        while best is not before:
            before = best
            for name in self._space.ladders:
                trials = map(self._try, self._space.plainer(best.position, name))
                best = next((t for t in trials if t and t.reading.outcome == "broken"), best)
        return best

    def _with_fewer_clients(self, violation: Trial) -> Trial | None:
        """Drop a rung of clients, and climb back to a violation on the step sizes and clip norm."""
        best = self._try({**violation.position, "clients": violation.position["clients"] - 1})
        for _ in range(_SHEDDING_STEPS):
            if best is None or best.reading.outcome == "broken":
                break
            trial = self._try(self._space.retuned(best.position, self._rng))
            if trial and trial.reading.score >= best.reading.score:
                best = trial
        return best if best and best.reading.outcome == "broken" else None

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
            parents = list(self._elite.values())
            odds = np.array([math.prod(favour[r in RANDOM] for r in t.regimes) for t in parents])
            # Where the sides are equal or both 0, what separates them is switched off.
            odds *= [_DEGENERATE if t.reading.score in (0, -1) else 1 for t in parents]
            parent = parents[self._rng.choice(len(parents), p=odds / odds.sum())]
            self._visit(self._space.redrawn(parent.position, self._rng))

    def _look_again(self) -> None:
        """Give more draws to the sampled instances that came nearest to suspicion."""
        sampled = [trial for trial in self.trials if 0.5 < trial.reading.surprise <= 1]
        for trial in sorted(sampled, key=lambda t: -t.reading.surprise)[:_SECOND_LOOKS]:
            reading = self.examiner.confirm(Experiment(trial.config), trial.reading)
            self._tried[trial.config.seed] = replace(trial, reading=reading)
            self._admit(replace(trial, reading=reading))

    def _climb_all(self, budget: Budget) -> int:
        """Climb in every niche, then on with the most promising. Returns the steps left unused."""
        climbers, unused = self._best_of_each_niche(), 0
        for count, steps in budget.climb:
            unused += count * steps
            for niche in list(climbers)[:count]:
                # One that is exactly tight has arrived, and only looks around.
                taken = steps if climbers[niche].reading.score else steps // 4
                climbers[niche] = self._climb(climbers[niche], niche, taken)
                unused -= taken
            climbers = _most_promising(climbers)
        return unused

    def _best_of_each_niche(self) -> dict[str, Trial]:
        """Each niche's least slack among its least random instances; contests take turns first."""
        ranked = sorted(self.trials, key=lambda t: (t.randomness, -t.reading.score))
        best: dict[str, Trial] = {}
        for trial in ranked:
            for niche in trial.niches:
                best.setdefault(niche, trial)
        contests = [niche for niche in best if niche not in REGIMES][:_MOST_CONTESTS]
        return {niche: best[niche] for niche in (*contests, *REGIMES) if niche in best}

    def _climb(self, best: Trial, niche: str, steps: int) -> Trial:
        """Stay in the niche, or every climb would end in the same easy, tight case.

        Add no randomness: it costs time, and a noise term that swamps both sides looks tight.
        """
        held = [knob for name, knob in RANDOM.items() if name not in best.regimes]
        for _ in range(steps):
            trial = self._visit(self._space.nudged(best.position, held, self._rng))
            # Accepting ties lets the climb cross plateaus.
            if trial and niche in trial.niches and trial.reading.score >= best.reading.score:
                best = trial
        return best

    def _visit(self, position: Position) -> Trial | None:
        trial = self._try(position)
        if trial is not None:
            self._admit(trial)
        return trial

    def _admit(self, trial: Trial) -> None:
        if trial.reading.outcome == "broken":
            self.violation = trial
            raise _Broken
        rival = self._elite.setdefault(trial.regimes, trial)
        if trial.reading.score >= rival.reading.score:
            self._elite[trial.regimes] = trial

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
                reading = self.examiner.confirm(experiment, reading, persist=self.violation is None)
        except OutOfScope as reason:
            self.rejection = str(reason)
            return None
        if reading.outcome == "too few draws":
            return None
        return Trial(position, experiment.config, reading, regimes_of(experiment, evidence))


def _most_promising(climbers: dict[str, Trial]) -> dict[str, Trial]:
    """Those not yet tight, by slack, with the best of each contest ahead of any second best."""
    going = [(niche, trial) for niche, trial in climbers.items() if trial.reading.score]
    going.sort(key=lambda climber: -climber[1].reading.score)
    contests = [trial.contest for _, trial in going]
    place = {niche: contests[:k].count(contests[k]) for k, (niche, _) in enumerate(going)}
    return dict(sorted(going, key=lambda climber: place[climber[0]]))

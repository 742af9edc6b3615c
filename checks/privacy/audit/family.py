"""One family of probes: screening them, and counting the best one's attacks on fresh trials."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit.attack import (
    Attack,
    Each,
    Neighbours,
    Rates,
    Refusal,
    Sampler,
    draw,
)
from fedbound.checks.privacy.audit.probes import Probe, Survey, silence
from fedbound.checks.privacy.audit.result import Finding
from fedbound.theory.privacy.tradeoff import TradeOff

_SCREENING_SHARE = 50  # a probe is screened on this fraction of the trials
_FINALISTS = 2  # and the best plain ones, with the plainest, on four times that
_CLEARLY = 3  # about the standard errors by which a probe must beat a plainer one
_SPARE = 0.25  # or the share of its lead over the plainest, if that is more
_MOST_NUMBERS = 2**19  # in the outputs that screen a probe


class Target(NamedTuple):
    """A mechanism under audit."""

    sampler: Callable[[Probe], Sampler]
    name: str = ""
    each: Each = map  # as in `Neighbours`


class Family(NamedTuple):
    """Probes of one kind, of which only the most promising on any of the targets is counted."""

    name: str
    probes: Callable[[int, Survey], list[Probe]]
    targets: Sequence[Target]
    share: float  # of the audit's trials
    attack: type[Attack] = Attack
    before_plain: bool = False


class Candidate(NamedTuple):
    target: Target
    probe: Probe

    @property
    def description(self) -> str:
        return self.probe.description + f" ({self.target.name})" * bool(self.target.name)

    def neighbours(self) -> Neighbours:
        without, with_user = map(self.target.sampler, (self.probe.neighbour, self.probe))
        return Neighbours(without, with_user, self.probe.direction, self.target.each)


class Outcome(NamedTuple):
    """The counted attacks on one probe, and the claim that they are held to."""

    probe: str
    planted_clients: int
    claimed: TradeOff
    rates: Rates

    @property
    def lead(self) -> float:
        return float(self.rates.leads(self.claimed).max())

    def finding(self, family: str) -> Finding:
        best = self.rates.leads(self.claimed).argmax()
        return Finding(
            family=family,
            result="violated" if self.lead > 0 else "passed",
            probe=self.probe,
            planted_clients=self.planted_clients,
            hit_rate=self.rates.hits[best],
            false_alarm_rate=self.rates.false_alarms[best],
            allowed_hit_rate=float(self.claimed.most_hits(self.rates.false_alarms[best])),
        )


class Auditor:
    """Attacks the claim about a group of planted clients, and keeps notes of what it could not."""

    def __init__(self, group: int, claimed: TradeOff):
        self._group, self._claimed = group, claimed
        self._refused: dict[str, str] = {}  # why, by the probe's description
        self._aborts = self._poisoned = False

    @property
    def notes(self) -> list[str]:
        notes = []
        for reason in dict.fromkeys(self._refused.values()):
            skipped = "; ".join(probe for probe, why in self._refused.items() if why == reason)
            notes.append(f"{reason}. Skipped: {skipped}.")
        if self._aborts:
            notes.append("A round that aborts tells the server that an update was not finite.")
        if self._poisoned:
            notes.append(
                "Outputs stayed non-finite after a non-finite update. That gives its client away, "
                "but only once, which no count of trials can certify."
            )
        return notes

    def plain(self, family: Family, trials: int, level: float) -> Outcome:
        """With a second round of screening, as ε is bounded from this. A refusal is bad input."""
        candidates = [c for target in family.targets for c in self._on(target, family, trials)]
        neighbours = [candidate.neighbours() for candidate in candidates]
        few = _few(trials, candidates[0].probe)
        attacks = [family.attack(pair, few) for pair in neighbours]
        finalists = np.argsort([-attack.separation(few) for attack in attacks])[:_FINALISTS]
        scores = {k: attacks[k].separation(4 * few) for k in sorted({0, *finalists.tolist()})}
        best = _plainest(scores, 4 * few)
        rates = family.attack(neighbours[best], 4 * few).rates(trials, level)
        return Outcome(candidates[best].description, self._group, self._claimed, rates)

    def further(self, family: Family, trials: int, level: float) -> Outcome | None:
        """A probe that the mechanism refuses is skipped. None if that leaves nothing to count."""
        candidates: list[Candidate] = []
        for target in family.targets:
            with suppress(Refusal):
                candidates += self._on(target, family, trials)
        if (chosen := self._screen(family, candidates, trials)) is None:
            return None
        with suppress(Refusal), self._noting(chosen.probe):
            attack = family.attack(chosen.neighbours(), 4 * _few(trials, chosen.probe))
            rates = attack.rates(trials, level)
            if not all(candidate.probe.finite for candidate in candidates):
                quiet = chosen.target.sampler(silence(self._group))(10)
                self._poisoned |= not np.isfinite(quiet[-1]).all()
            return Outcome(chosen.description, self._group, self._claimed, rates)
        return None

    def _screen(self, family: Family, candidates: list[Candidate], trials: int) -> Candidate | None:
        if len(candidates) < 2:
            return next(iter(candidates), None)
        few = min(_few(trials, candidate.probe) for candidate in candidates)
        scores = {}
        for k, candidate in enumerate(candidates):
            with suppress(Refusal), self._noting(candidate.probe):
                scores[k] = family.attack(candidate.neighbours(), few).separation(few)
        return candidates[_plainest(scores, few)] if scores else None

    def _on(self, target: Target, family: Family, trials: int) -> list[Candidate]:
        def survey(probe: Probe) -> Array:
            with self._noting(probe):
                return draw(target.sampler(probe), 4 * _few(trials, probe))[
                    :, : len(probe.direction)
                ]

        return [Candidate(target, probe) for probe in family.probes(self._group, survey)]

    @contextmanager
    def _noting(self, probe: Probe) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self._refused[probe.description] = refusal.reason
            self._aborts |= not probe.finite
            raise


def _few(trials: int, probe: Probe) -> int:
    """The trials on which a probe is screened."""
    most = min(8000, _MOST_NUMBERS // len(probe.direction))
    return min(max(trials // _SCREENING_SHARE, 200), most)


def _plainest(scores: dict[int, float], trials: int) -> int:
    """The first candidate that the best does not clearly beat."""
    best, first = max(scores.values()), next(iter(scores.values()))
    nearly_best = best - max(_CLEARLY / np.sqrt(trials), _SPARE * (best - first))
    return next(k for k, score in scores.items() if score >= nearly_best)

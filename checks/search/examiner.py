"""Judging one claim on one instance, with suspicions confirmed on fresh draws."""

from dataclasses import replace

import numpy as np

from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.evidence import Evidence, NotMeasured
from fedbound.checks.judging.judge import Reading, read
from fedbound.checks.judging.rounding import SHAKES
from fedbound.checks.judging.sides import OutOfScope, evaluate
from fedbound.checks.judging.tally import Tally, merge, tally
from fedbound.checks.search import rates
from fedbound.checks.search.experiment import Experiment
from fedbound.sim.measure.quantity import Detail

# A confirmation takes 16 times the first look's draws, then if need be 16 such batches.
_EFFORT = 16
_BATCHES = (1, 16)
# These cap the chances of a false alarm, and the time spent on a barely false claim.
MOST_CONFIRMATIONS = 200
_MOST_LONG_CONFIRMATIONS = 4


class Examiner:
    """Measures only what its claim turns out to read."""

    def __init__(self, claim: Claim):
        self.claim = claim
        self.has_trivial = False
        self.confirmations = self._long_confirmations = 0
        self._detail = Detail.BASIC
        self._noisy = False

    def look(self, experiment: Experiment) -> tuple[Reading, Evidence]:
        """A first, cheap reading. One that rests on samples is never more than suspect."""
        counted, evidence = self._tally(experiment, experiment.config.seed, 1, shakes=1)
        reading = read(counted)
        if reading.outcome in ("suspect", "broken"):  # more shakes can only widen the allowance
            reading = read(tally(self.claim, evidence, evaluate(self.claim, evidence), prove=False))
        if self.claim.hides_constant:
            return rates.examine(self.claim, experiment.config, reading, evidence), evidence
        if reading.method == "sampled" and reading.outcome == "broken":
            reading = replace(reading, outcome="suspect")
        return reading, evidence

    def confirm(self, experiment: Experiment, first: Reading, persist: bool = True) -> Reading:
        """A reading on fresh draws, since a search picks the instances whose draws were lucky.

        Once the confirmations are used up, `first` stands.
        """
        reading = first
        for stage, batches in enumerate(_BATCHES):
            tired = not persist or self._long_confirmations >= _MOST_LONG_CONFIRMATIONS
            if self.confirmations >= MOST_CONFIRMATIONS or (stage and tired):
                break
            self.confirmations += 1
            self._long_confirmations += stage
            stream = np.random.SeedSequence(experiment.config.seed, spawn_key=(stage,))
            seeds = stream.generate_state(batches, np.uint64).tolist()
            try:
                reading = read(merge([self._tally(experiment, seed, _EFFORT)[0] for seed in seeds]))
            except OutOfScope:  # the claim's condition is so rare that fresh draws missed it
                return replace(first, outcome="too few draws")
            if reading.outcome != "suspect":
                break
        return reading

    def settle(self, experiment: Experiment) -> Reading:
        reading = self.look(experiment)[0]
        return self.confirm(experiment, reading) if reading.method == "sampled" else reading

    def _tally(
        self, experiment: Experiment, seed: int, effort: int, shakes: int = SHAKES
    ) -> tuple[Tally, Evidence]:
        setting, claim = experiment.setting, self.claim
        if unmet := claim.unmet(setting):
            raise OutOfScope(unmet)
        # Whether the gate opened is one of the regimes that the search reports.
        gated = Detail.STEPS if setting.lam and setting.gate == "outside" else Detail.BASIC
        while True:
            detail = self._detail | gated | (rates.DETAIL if claim.hides_constant else Detail.BASIC)
            noisy = self._noisy or setting.T > 1
            evidence = experiment.measure(
                detail,
                expectation=claim.expectation,
                noisy=noisy,
                seed=seed,
                effort=effort,
                own=claim.quantities,
            )
            try:
                sides = evaluate(claim, evidence, shakes)
            except NotMeasured as missing:
                if missing.detail in detail:
                    raise OutOfScope(f"{missing.name} does not exist here") from None
                self._detail |= missing.detail
                continue
            self.has_trivial |= sides.has_trivial
            self._noisy |= sides.noisy
            if noisy or not self._noisy:
                return tally(claim, evidence, sides, prove=effort > 1), evidence

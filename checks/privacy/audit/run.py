"""The audit of a whole run: a mechanism with state, and the pattern in which users take part.

A trial is one run. The attack first learns how the noise is correlated across rounds, from runs on
zeros. It then plants a user in the allowed rounds that this noise hides least, and looks where
theory says that the user shows most. So it needs no matrix, and trusts none that it is given.

Each family of probes gets an eighth of the error level. Under heavy noise up to 16 users are
planted at once. A stated matrix may have its columns scaled alike or, if they cannot overlap, each
scaled to norm 1.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedbound.checks.blas import one_blas_thread
from fedbound.checks.judging.evidence import Array
from fedbound.checks.participation import Participation
from fedbound.checks.privacy.audit.attack import Attack, Neighbours, Refusal, Sampler, draw
from fedbound.checks.privacy.audit.cohorts import Schedule, cohorts_finding
from fedbound.checks.privacy.audit.family import Outcome
from fedbound.checks.privacy.audit.noise_law import WIDTH, law_outcome, precision, surveyed, white
from fedbound.checks.privacy.audit.patterns import worst_pattern
from fedbound.checks.privacy.audit.probes import Probe
from fedbound.checks.privacy.audit.release import (
    LEVEL,
    enough_trials,
    gaussian,
    gaussian_claim,
    resolution_of,
    summarised,
)
from fedbound.checks.privacy.audit.result import Audit, Finding
from fedbound.sim.compute.progress import part
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError
from fedbound.sim.noise.matrix import NoiseMatrix
from fedbound.theory.privacy.accounting import Mechanism

_EACH = LEVEL / 8  # for each family; the plain one may have two parts
_SHAPES = (2,), (2,)  # two tensors, so that a clip of each by itself shows
_ALONG = np.full(4, 0.5)  # the planted direction
_TELLING_SHIFT = 2  # the standard deviations by which a group should move a run
_LARGEST_GROUP = 16
_LONG = 1000.0
_NOT_A_NUMBER = 1e11  # `draw` puts what is not finite beyond this
_LEARNING = 300  # runs, on which an attack's thresholds are set
_ONE_ATTACK = 0.3  # about the share of the remaining time that each attack takes


class RunTarget(NamedTuple):
    """A mechanism whose whole runs are audited.

    Attributes:
        sampler: Gives a probe's outputs, round after round. With a second argument, each run is
            stopped before that round, and goes on from its saved state.
        resumes: Whether it can do that.
        cohorts: Draws the cohorts of one run, if the mechanism has a sampler.
    """

    sampler: Callable[[Probe, int | None], Sampler]
    resumes: bool
    cohorts: Callable[[], Schedule] | None


class RunClaim(NamedTuple):
    """What a run promises.

    Attributes:
        protocol: Its rounds, noise, δ and limits on participation.
        mechanism: Its guarantee for a user whose rounds are known, so with no credit for sampling.
        matrix: The matrix of its noise, if that is stated.
        clients: N, if the sampler's rate is to be tested.
    """

    protocol: Protocol
    mechanism: Mechanism
    matrix: NoiseMatrix | None
    clients: int | None


def claim_of(protocol: Protocol, clients: int | None, own: bool = False) -> RunClaim:
    """Return the claim of a user's run, or if `own` that of the simulator, whose matrix is known.

    With no coefficients a user claims only that its columns have norm 1 at most, and that no two of
    one client's overlap.
    """
    matrix = protocol.matrix() if own or protocol.noise_coefficients else None
    if matrix is None and (protocol.noise == "blt" or protocol.band_count > protocol.separation):
        raise InputError("the ε of that noise depends on its matrix. Give noise_coefficients.")
    turns = Participation("turns", protocol.separation, protocol.max_participations)
    mechanism = turns.accounted(gaussian(protocol.sigma), matrix, protocol.rounds)
    return RunClaim(protocol, mechanism, matrix, clients)


@one_blas_thread()
def audit_run(target: RunTarget, claim: RunClaim, trials: int) -> Audit:
    """Attack whole runs, with `trials` of them for each of the two inputs of the plain family."""
    protocol, mechanism = claim.protocol, claim.mechanism
    sensitivity = math.sqrt(mechanism.squared_sensitivity(mechanism.turns(protocol.rounds)))
    sigma = protocol.sigma / sensitivity  # of the one Gaussian mechanism that the run amounts to
    group = min(max(round(_TELLING_SHIFT * sigma), 1), _LARGEST_GROUP)
    if (resolution := resolution_of(sigma / group, trials, _EACH)) == 1:
        raise InputError(
            f"{trials:,} runs cannot test a noise multiplier of {protocol.sigma:g} where a user "
            f"has a sensitivity of {sensitivity:.3g}. Audit the same code at about "
            f"{sensitivity / _TELLING_SHIFT:.2g}."
        )
    runs = _Runs(target, protocol, sigma, group)
    alone = runs.attacked("as long as the clip norm", 1, 1, trials)

    def fewer(share: float) -> int:
        return enough_trials(share, trials, sigma / group, _EACH)

    def findings() -> Iterator[Finding]:
        yield alone.finding("plain")
        if group > 1:
            together = runs.attacked("as long as the clip norm", 1, group, trials)
            yield together.finding("plain, in a group")
        yield runs.attacked("far over the clip norm", _LONG, group, fewer(1 / 4)).finding("long")
        found = _skipped("non-finite", "the mechanism refuses a NaN")
        with suppress(Refusal):
            found = runs.attacked("of NaNs", math.nan, group, fewer(1 / 8)).finding("non-finite")
        yield found
        if claim.matrix is None:
            yield _skipped("stated matrix", "no noise_coefficients were given")
        else:
            probe = "noise that does not have the stated matrix's correlations"
            readings = [claim.matrix]
            if len(claim.matrix.column) <= protocol.separation:  # then either scaling has that ε
                readings.append(replace(claim.matrix, unit_columns=True))
            outcomes = (law_outcome(probe, white(one), runs.noise, _EACH) for one in readings)
            yield min(outcomes, key=lambda outcome: outcome.lead).finding("stated matrix")
        if not target.resumes or protocol.rounds == 1:
            yield _skipped("resumed", "it has no state_dict and load_state_dict, or one round")
        else:
            # Off the beat of the separation, where a matrix might start afresh anyway.
            stop = protocol.rounds // 2 - (
                protocol.rounds > 3 and protocol.rounds // 2 % protocol.separation == 0
            )
            resumed = _Runs(target, protocol, sigma, group, stop)
            attacked = resumed.attacked("in a resumed run", 1, group, fewer(1 / 4))
            yield attacked.finding("resumed")
            probe = f"noise that changes its correlations if the run is resumed after round {stop}"
            yield law_outcome(probe, runs.noise, resumed.noise, _EACH).finding("resumed noise")
        if target.cohorts is None:
            yield _skipped("participation", "it has no cohorts()")
        else:
            yield cohorts_finding(target.cohorts, protocol, claim.clients, _EACH)

    return summarised(
        [*findings()],
        alone.rates,
        epsilon_claimed=mechanism.epsilon(protocol.rounds, protocol.delta).epsilon,
        noise_multiplier=protocol.sigma,
        delta=protocol.delta,
        adjacency="replace one client's updates by zeros, in rounds that the attacker knows",
        accountant="exact Gaussian",
        trials=trials,
        resolution=resolution,
        rounds=protocol.rounds,
    )


def _skipped(family: str, why: str) -> Finding:
    return Finding(family=family, result="skipped", probe=why)


class _Runs:
    """A target's runs, with room for a group of planted clients beside one bystander."""

    def __init__(
        self,
        target: RunTarget,
        protocol: Protocol,
        sigma: float,
        group: int,
        resumed_at: int | None = None,
    ):
        self._target, self._resumed_at, self._sigma = target, resumed_at, sigma
        self._size = protocol.rounds, group + 1
        self._silent, self._drawn = self._along(np.zeros(self._size)), np.empty((0, self._size[0]))
        wide = self._outputs(np.zeros((protocol.rounds, 2, WIDTH)), ((WIDTH,),))
        if not np.abs(wide(2)).max() < _NOT_A_NUMBER:
            raise InputError(
                "the mechanism's outputs are not finite when every update is zero, as when it "
                "divides by an update's norm. Mend that, since no attack can be aimed."
            )
        self.noise = surveyed(wide, protocol.rounds)
        inverse = precision(self.noise.covariance)
        limits = protocol.separation, protocol.participations(protocol.rounds)
        self._signs = worst_pattern(inverse, *limits)
        self._weights = inverse @ self._signs  # those of the likelihood ratio

    def attacked(self, how: str, length: float, planted: int, trials: int) -> Outcome:
        """Count the attacks on `planted` clients who send updates of this length."""
        lengths, rounds = np.zeros(self._size), np.flatnonzero(self._signs)
        lengths[rounds, :planted] = length * self._signs[rounds, None]
        pair = Neighbours(self._replayed(), self._along(lengths), self._weights)
        listed = ", ".join(map(str, rounds[:6] + 1)) + ", …" * (len(rounds) > 6)
        probe = f"updates {how}, in round{'s' * (len(rounds) > 1)} {listed}"
        with part(_ONE_ATTACK):
            rates = Attack(pair, _LEARNING).rates(trials, _EACH)
        return Outcome(probe, planted, gaussian_claim(self._sigma / planted), rates)

    def _replayed(self) -> Sampler:
        """Return the runs on zeros, from the first. All the families share them, to save time."""
        used = 0

        def sample(trials: int) -> Array:
            nonlocal used
            used += trials
            if used > len(self._drawn):
                self._drawn = np.concatenate([self._drawn, self._silent(used - len(self._drawn))])
            return self._drawn[used - trials : used]

        return sample

    def _along(self, lengths: Array) -> Sampler:
        """Return a sampler of [trial, round] along the planted direction, given [round, client]."""
        outputs = self._outputs(lengths[..., None] * _ALONG, _SHAPES)
        return lambda trials: outputs(trials) @ _ALONG

    def _outputs(self, updates: Array, shapes: tuple[tuple[int, ...], ...]) -> Sampler:
        (first, *rest), clients = updates, updates.shape[1]
        probe = Probe("", first, [10] * clients, np.zeros(clients), shapes, after=tuple(rest))
        sampler = self._target.sampler(probe, self._resumed_at)
        return lambda trials: draw(sampler, trials).reshape(trials, len(updates), -1)

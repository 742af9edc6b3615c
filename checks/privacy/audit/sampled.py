"""Deciding a privacy claim: whole runs, with sampling on, attacked with and without one user."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fedbound.checks.accounted import account
from fedbound.checks.judging.claim import Claim, Verdict
from fedbound.checks.judging.evidence import setting_of
from fedbound.checks.judging.results import AUDITED_DELTA, AuditPoint, Result
from fedbound.checks.judging.statistics import REFUTATION_LEVEL
from fedbound.checks.privacy.audit.attack import Attack, Neighbours, Rates
from fedbound.checks.privacy.audit.simulated import sending, simulated_sampler
from fedbound.sim.compute.progress import in_parts, part
from fedbound.sim.config.assemble import method_of, name_of
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.tradeoff import EPSILONS, TradeOff

_FIRST_TRIALS, _SECOND_TRIALS = 4000, 100_000
_SECOND_LOOKS = 3
_MOST_OUTPUTS, _MOST_WORK = 256, 2048

# What the other users and the planted one send, in units of the clip norm; the plainest first.
_UPDATES = ((0, 0), (0, 2), (-2, 2))
_COHORTS = ((2, 1), (4, 1), (4, 3))  # (N, P)
_SIZES = ((1, 1), (1, 3), (8, 1))  # (d, T)
_NOISES = (1.0, 2.0, 0.5)


class _Attacked(NamedTuple):
    config: Config
    mechanism: Mechanism
    rates: Rates

    @property
    def claimed(self) -> TradeOff:
        return _claimed(self.mechanism, self.config.protocol.rounds)

    @property
    def lead(self) -> float:
        return float(self.rates.leads(self.claimed).max())


def audit_claim(claim: Claim, seed: int, effort: int, fewest: int) -> tuple[Result, Config | None]:
    """The verdict, and the counterexample if there is one. Every privacy claim gets these runs."""
    attacked: list[_Attacked] = []
    with part(0.8):
        for config, its_part in in_parts([*_instances(claim, seed)]):
            with its_part:
                attacked.append(_attack(claim, config, effort * _FIRST_TRIALS))
            if attacked[-1].lead > 0:
                break
    nearest = sorted(range(len(attacked)), key=lambda k: -attacked[k].lead)[:_SECOND_LOOKS]
    for k, its_part in in_parts(nearest):
        with its_part:
            attacked[k] = _attack(claim, attacked[k].config, effort * _SECOND_TRIALS)
        if attacked[k].lead > 0:
            return _result(claim, "refuted", attacked[k], attacked), attacked[k].config
    if len(attacked) < fewest:
        reason = f"{len(attacked)} instances were attacked, and a verdict takes {fewest}"
        return Result.of(claim, "inconclusive", instances=len(attacked), reason=reason), None
    return _result(claim, "holds", max(attacked, key=lambda a: a.lead), attacked), None


def audit_instance(claim: Claim, config: Config) -> Result:
    """The claim on one small run, whose last client is the planted user."""
    assert config.objective is not None
    assert claim.privacy is not None
    protocol, (clients, d) = config.protocol, config.objective.size
    if config.objective.weights is None or not config.objective.plain:
        raise InputError(
            "an audit needs objective.weights alone; its last row is the planted user's."
        )
    outputs = protocol.rounds * d
    if outputs > _MOST_OUTPUTS or outputs * clients * protocol.local_steps > _MOST_WORK:
        raise InputError(
            f"an audit takes at most {_MOST_OUTPUTS} for rounds × d, and {_MOST_WORK:,} for that × "
            "clients × local_steps; make the instance smaller."
        )
    unmet = _unmet(claim, config) or (None if protocol.sigma else "needs σ > 0")
    if protocol.sampling == "fixed" and protocol.cohort_size == clients:
        unmet = unmet or "needs P < N, to fill a cohort without the planted user"
    if unmet:
        return Result.of(claim, "out-of-scope", reason=unmet)
    attacked = _attack(claim, config, _SECOND_TRIALS)
    return _result(claim, "refuted" if attacked.lead > 0 else "holds", attacked, [attacked])


def _instances(claim: Claim, seed: int) -> Iterator[Config]:
    assert claim.privacy is not None
    rng = np.random.default_rng(seed)
    for (others, planted), (clients, size), (d, rounds), sigma in product(
        _UPDATES, _COHORTS, _SIZES, _NOISES
    ):
        config = sending(
            np.outer([others] * (clients - 1) + [planted], np.ones(d)),
            None,
            1.0,
            rounds=rounds,
            cohort_size=size,
            sampling=claim.privacy.sampling,
            noise_multiplier=sigma,
            noise_at=rng.choice(["clients", "server"]).item(),
        ).model_copy(update={"seed": int(rng.integers(2**32))})
        if not _unmet(claim, config):
            yield config


def _unmet(claim: Claim, config: Config) -> str | None:
    assert config.objective is not None
    return claim.unmet(
        setting_of(
            config, config.clients, config.objective.size[1], 1, {}, name_of(config.protocol)
        )
    )


def _attack(claim: Claim, config: Config, trials: int) -> _Attacked:
    reading, objective = claim.privacy, config.objective
    assert reading is not None
    assert objective is not None
    assert objective.weights is not None
    weights, centers = objective.weights, objective.centers
    rows: dict[str, Any] = {}
    if reading.accounted_as == "fixed":  # replaced by the user who pulls the other way
        rows = {"weights": [*weights[:-1], [-w for w in weights[-1]]]}
    elif reading.sampling == "fixed":
        rows = {"weights": weights[:-1], "centers": centers and centers[:-1]}
    neighbour = config.model_copy(update={"objective": objective.model_copy(update=rows)})
    streams = np.random.SeedSequence(config.seed, spawn_key=(trials,)).spawn(2)
    divisor: dict[str, Any] = {"realised_divisor": reading.realised_divisor}
    neighbours = Neighbours(
        simulated_sampler(neighbour, streams[0], last_is_absent=not rows, **divisor),
        simulated_sampler(config, streams[1], **divisor),
        np.tile(weights[-1], config.protocol.rounds),
    )
    mechanism = replace(
        account(method_of(config.protocol), config.clients), sampling=reading.accounted_as
    )
    rates = Attack(neighbours, trials // 8).rates(trials, REFUTATION_LEVEL)
    return _Attacked(config, mechanism, rates)


@cache
def _claimed(mechanism: Mechanism, rounds: int) -> TradeOff:
    return TradeOff(mechanism.deltas(rounds, EPSILONS))


def _result(claim: Claim, verdict: Verdict, shown: _Attacked, every: list[_Attacked]) -> Result:
    alarms, hits = np.array(shown.rates.frontier()).T
    allowed = shown.claimed.most_hits(alarms)
    best = int(
        (hits - allowed).argmax() if verdict == "refuted" else np.abs(alarms - 0.25).argmin()
    )
    return Result.of(
        claim,
        verdict,
        lhs=hits[best],
        rhs=allowed[best],
        instances=len(every),
        method=f"an attack that raises at most {alarms[best]:.3g} false alarms a trial",
        # Every attack is right by chance as often as it is wrong, which is no tightness.
        tightness=None
        if verdict == "refuted"
        else max(0, (hits - alarms).max() / (allowed - alarms).max()),
        curve=[
            AuditPoint(false_alarms=a, hits=h, allowed=most)
            for a, h, most in zip(alarms, hits, allowed, strict=True)
        ],
        epsilons=[pair for pair in map(_epsilons, every) if pair],
    )


def _epsilons(attacked: _Attacked) -> tuple[float, float] | None:
    """(claimed, audited) at a δ that so few trials can resolve; None if the claim is over 30."""
    claimed = EPSILONS[attacked.claimed.deltas <= AUDITED_DELTA]
    return (claimed[0], attacked.rates.epsilon(AUDITED_DELTA)) if len(claimed) else None

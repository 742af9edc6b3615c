"""The ε of several stored runs on the same users, taken together."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedbound.checks.participation import Participation
from fedbound.checks.privacy.target import NO_SURVEY, Upfront
from fedbound.sim.config.run import Config
from fedbound.sim.config.settings import config_as_run
from fedbound.sim.errors import InputError
from fedbound.sim.store import coverage
from fedbound.sim.store.folder import Summary, read_summary
from fedbound.theory.privacy.accounting import Mechanism, together

_AGREEMENT = 1e-4  # between a run's stored ε and that of its mechanism, as rebuilt here


class Total(NamedTuple):
    epsilon: float
    delta: float
    noise_multiplier: float  # the least of the runs'
    accountant: str
    adjacency: str
    coverage: list[str]


class _Run(NamedTuple):
    mechanism: Mechanism
    rounds: int
    upfront: Upfront
    delta: float
    client_column: str | None
    caveats: list[str]


def total_of(folders: Sequence[Path], delta: float | None = None) -> Total:
    """Compose the runs' surveys, statistics and rounds. A folder that is named twice counts once.

    Each survey's count and selections are added on, as they are within one run.
    """
    runs = [_read(folder) for folder in {f.resolve(): f for f in folders}.values()]
    if len({run.mechanism.sampling for run in runs}) > 1:
        raise InputError(
            "some of those runs protect a user who is replaced, and others one who is added or "
            "removed, so their ε have no common meaning. Total the runs of one sampling."
        )
    upfront = Upfront(*map(math.fsum, zip(*(run.upfront for run in runs), strict=True)))
    if delta is None:  # many surveys can use up the least δ between them
        delta = max(min(run.delta for run in runs), float(f"{2 * upfront.delta:.2g}"))
    if delta <= upfront.delta:
        raise InputError(f"the runs' surveys alone have δ = {upfront.delta:.2g}; raise delta.")
    spent = together([(run.mechanism, run.rounds) for run in runs], delta - upfront.delta)
    counted = (
        f"It covers one model from each of {len(runs):,} run{'s' * (len(runs) > 1)}, as if their "
        "settings had been fixed beforehand. Scores and logs are not private, so what they led you "
        "to choose is not covered."
    )
    if len({run.client_column for run in runs} - {None}) > 1:
        counted += " The runs name their users by different columns: it holds only if those agree."
    return Total(
        epsilon=spent.epsilon + upfront.epsilon,
        delta=delta,
        noise_multiplier=min(run.mechanism.noise_multiplier for run in runs),
        accountant=spent.accountant,
        adjacency=max((run.mechanism.adjacency for run in runs), key=len),
        coverage=[*dict.fromkeys([counted, *(line for run in runs for line in run.caveats)])],
    )


def _read(folder: Path) -> _Run:
    """A run that stopped early counts with the rounds that it stored, and at least one."""
    summary = read_summary(folder)
    config = config_as_run(folder, summary.settings).with_matrix(summary.noise_matrix)
    survey, caveats = summary.survey, [*coverage.warnings(config, summary)]
    upfront = Upfront.of(survey.count_epsilon, survey.selection_delta) if survey else NO_SURVEY
    protocol, delta = config.protocol, summary.delta - upfront.delta
    rounds = summary.rounds_done or 1
    void = summary.pooled or summary.not_private or not protocol.sigma
    caveats += [f"{folder} is not private."] * bool(void)

    def gives_the_stored_epsilon(mechanism: Mechanism) -> bool:
        own = mechanism.spend(protocol.rounds, delta).epsilons[rounds - 1] + upfront.epsilon
        return math.isclose(own, summary.epsilon or math.inf, rel_tol=_AGREEMENT)

    mechanism = _mechanism(
        config, summary, 0 if void else protocol.sigma, protocol.clients_may_remember
    )
    if protocol.algorithm and not void:  # its file is not run, so only the stored ε tells its cost
        tried = _mechanism(config, summary, protocol.sigma, remembers=False), mechanism
        if (found := next(filter(gives_the_stored_epsilon, tried), None)) is None:
            raise InputError(
                f"the algorithm of {folder} spends other than its config says. Add that run's ε "
                "and δ to the total of the others."
            )
        mechanism = found
    users = config.data.client_column if config.data else None
    return _Run(mechanism, rounds, upfront, summary.delta, users, caveats)


def _mechanism(config: Config, summary: Summary, sigma: float, remembers: bool) -> Mechanism:
    protocol = config.protocol
    sampled = Mechanism(
        sampling=protocol.sampling,
        clients=coverage.stated_clients(summary),
        cohort_size=protocol.cohort_size,
        noise_multiplier=sigma,
        statistics_noise=math.inf if summary.statistics_noise is None else summary.statistics_noise,
    )
    participation = Participation.of(protocol, remembers)
    return participation.accounted(sampled, protocol.matrix(), protocol.rounds)

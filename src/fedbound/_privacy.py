"""The accountant as a function, for runs that are only planned. It does not import torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from fedbound._api import AnyPath, folder_of, require_clients
from fedbound.sim.config.file import parse_section
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError

if TYPE_CHECKING:
    from fedbound._train import Trained


class Privacy(BaseModel):
    """An (ε, δ) guarantee of differential privacy for each user, as `privacy` gives it.

    Attributes:
        epsilon: ε. Without noise it is infinite, which is null in JSON.
        delta: δ.
        noise_multiplier: σ, the standard deviation of the noise on a cohort's sum over the clip
            norm.
        accountant: The method by which ε was computed.
        adjacency: The change to the data that the guarantee hides, such as adding or removing one
            user.
    """

    epsilon: float
    delta: float
    noise_multiplier: float
    accountant: str
    adjacency: str

    @property
    def in_words(self) -> str:
        """ε, δ, the adjacency and the accountant, in one line."""
        from fedbound.analysis.wording import guarantee

        return guarantee(self.epsilon, self.delta, self.adjacency, self.accountant)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """The short form that a notebook shows."""
        printer.text(f"{self.in_words}, with σ = {self.noise_multiplier:g}")


class RunPrivacy(Privacy):
    """The guarantee of stored runs, with what it covers. Of several, σ is the least of theirs."""

    coverage: list[str]


def privacy(
    *runs: "AnyPath | Trained",
    clients: int | None = None,
    cohort_size: int | None = None,
    rounds: int | None = None,
    delta: float | None = None,
    noise_multiplier: float | None = None,
    target_epsilon: float | None = None,
    sampling: Literal["poisson", "fixed"] = "poisson",
    client_state: bool = False,
    noise: Literal["independent", "banded", "blt"] | None = None,
    bands: int | None = None,
    noise_coefficients: Sequence[float] | str | None = None,
    buffers: int | None = None,
    min_separation: int | None = None,
    max_participations: int | None = None,
    server_momentum: float | None = None,
    server_optimizer: str | None = None,
    server_lr_schedule: Any = None,
    local_lr_schedule: Any = None,
    clip_norm_schedule: Any = None,
) -> Privacy:
    """Compute the ε of a planned run, the least noise for a target ε, or the total ε of runs.

    Each round is a Gaussian mechanism on a sampled cohort, and docs/privacy.md says how the rounds
    are composed. A private run on your data spends a little more, on its survey and its statistics.

    Args:
        runs: Run folders, or what `train` returned, that trained on the same users. With these,
            give no other argument but `delta`, which by default is the least of theirs.
        clients: N, the number of users.
        cohort_size: P, the number of users in a round, or its mean under Poisson sampling.
        rounds: T, the number of rounds.
        delta: δ. By default it is 1e-5, and less for over 10,000 users.
        noise_multiplier: σ, the standard deviation of the noise on a cohort's sum over the clip
            norm. Give either this or `target_epsilon`.
        target_epsilon: The ε for which to find the least σ.
        sampling: "poisson" takes each user with probability P/N, and "fixed" takes exactly P.
        client_state: Whether clients keep state between rounds, as with error feedback. Fixed-size
            cohorts and banded noise then get no credit for sampling.
        noise: How the noise is correlated across rounds, as docs/privacy.md explains.
        bands: The bands of "banded" noise. Without `min_separation`, cohorts are drawn by cyclic
            Poisson sampling from that many groups.
        noise_coefficients: The first column of a Toeplitz matrix, in place of an optimised one.
        buffers: The buffers of "blt" noise, by default 4.
        min_separation: The least distance between two rounds of one user. With this or the next,
            no credit is taken for sampling.
        max_participations: The most rounds that one user takes part in.
        server_momentum: The run's. An optimised matrix is chosen for this and the next four, and
            the ε of a BLT, or of more bands than the separation, depends on it.
        server_optimizer: The run's.
        server_lr_schedule: The run's.
        local_lr_schedule: The run's.
        clip_norm_schedule: The run's.

    Returns:
        The guarantee, with the noise multiplier that gives it.
    """
    sizes = {"clients": clients, "cohort_size": cohort_size, "rounds": rounds}
    planned = {
        "noise_multiplier": noise_multiplier,
        "target_epsilon": target_epsilon,
        "noise": noise,
        "bands": bands,
        "noise_coefficients": noise_coefficients,
        "buffers": buffers,
        "min_separation": min_separation,
        "max_participations": max_participations,
        "server_momentum": server_momentum,
        "server_optimizer": server_optimizer,
        "server_lr_schedule": server_lr_schedule,
        "local_lr_schedule": local_lr_schedule,
        "clip_norm_schedule": clip_norm_schedule,
    }
    if runs:
        given = (value is not None for value in (*sizes.values(), *planned.values()))
        if any(given) or client_state or sampling != "poisson":
            raise InputError("stored runs have their own settings. Give them with delta alone.")
        return _total(runs, delta)
    if clients is None or cohort_size is None or rounds is None:
        lacking = next(name for name, value in sizes.items() if value is None)
        raise InputError(f"{lacking} is missing. Give it, or the folders of runs to total.")
    protocol = protocol_of(
        cohort_size=cohort_size, rounds=rounds, delta=delta, sampling=sampling, **planned
    )
    require_clients(clients)
    # Under limits ε does not depend on N, so it holds even if the users cannot fill every cohort.
    if protocol.cohort_size > clients or not protocol.limited:
        protocol.require_clients(clients)
    protocol = protocol.for_clients(int(clients))

    from fedbound.checks.participation import Participation
    from fedbound.checks.privacy.target import meeting_target
    from fedbound.theory.privacy.accounting import Mechanism

    mechanism = Mechanism(
        sampling=protocol.sampling,
        clients=int(clients),
        cohort_size=protocol.cohort_size,
        noise_multiplier=protocol.noise_multiplier or 0.0,
    )
    participation = Participation.of(protocol, client_state)
    mechanism = participation.accounted(mechanism, protocol.matrix(), protocol.rounds)
    mechanism = meeting_target(mechanism, protocol)
    spent = mechanism.epsilon(protocol.rounds, protocol.delta)
    return Privacy(
        epsilon=spent.epsilon,
        delta=protocol.delta,
        noise_multiplier=mechanism.noise_multiplier,
        accountant=spent.accountant,
        adjacency=mechanism.adjacency,
    )


def _total(runs: Sequence["AnyPath | Trained"], delta: float | None) -> RunPrivacy:
    from fedbound.checks.privacy.total import total_of

    if delta is not None:
        protocol_of(delta=delta, noise_multiplier=0)
    return RunPrivacy(**total_of([folder_of(run) for run in runs], delta)._asdict())


def protocol_of(**keys: Any) -> Protocol:
    """The arguments, held to a config's limits. Those that are None are left out."""
    unused = {"rounds": 1, "cohort_size": 1, "local_lr": 1, "clip_norm": 1}
    return parse_section(Protocol, unused | {k: v for k, v in keys.items() if v is not None})

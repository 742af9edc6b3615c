"""What a run's ε covers, in the words of the terminal, the summary and the report."""

from collections.abc import Iterator

from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config
from fedbound.sim.store.folder import Summary
from fedbound.sim.store.key_file import KEY_FILE

READ_OFF = "the classes, the columns and all else that the config does not declare"
ONLY_THE_MODEL = (
    "Only the model is private. Losses, accuracies, the tables of clients, TensorBoard, the report "
    "and the rest of the run folder are not."
)


def coverage(config: Config, summary: Summary) -> list[str]:
    """Empty for a run without noise, which promises nothing."""
    if not config.protocol.sigma:
        return []
    if summary.not_private:
        return [f"The noise does not make it private, since {summary.not_private}."]
    return [
        *warnings(config, summary),
        f"The unit is {unit(config, summary.named_clients)}. The adjacency is to "
        f"{summary.adjacency}, and δ = {summary.delta:g}.",
        *participation(config.protocol),
        *before_the_rounds(summary),
        *_budget(config.protocol),
        ONLY_THE_MODEL,
        *[
            f"Read from the rows with no noise: {found}."
            for found in [read_off(config, summary)]
            if found
        ],
        *[f"The noise is secret for as long as the run's {KEY_FILE} is."] * config.secret,
    ]


def stated_clients(summary: Summary) -> int:
    """N as the accountant had it."""
    return summary.survey.clients if summary.survey else summary.clients


def read_off(config: Config, summary: Summary) -> str:
    """Return in words what a run on users' data took from their rows with no noise, if anything."""
    if summary.survey is not None or config.data is None or not config.on_own_data:
        return ""
    count = [f"N = {summary.clients:,}"] * (config.data.clients != summary.clients)
    return "; ".join(count + summary.taken_as_public)


def participation(protocol: Protocol) -> Iterator[str]:
    """Say how the noise is correlated and how users take part, unless both are as usual."""
    if protocol.noise == "blt":
        yield f"The noise is correlated across rounds, by a BLT with {protocol.buffers} buffers."
    elif protocol.correlated:
        bands = min(protocol.band_count, protocol.rounds)
        yield f"The noise is correlated across rounds, by a matrix with {bands:,} bands."
    if protocol.grouped:
        yield f"Each round samples one of {protocol.separation:,} groups of users, in turn."
    elif protocol.limited:
        yield (
            f"A user takes part in at most {protocol.participations(protocol.rounds):,} of the "
            f"rounds, at least {protocol.separation:,} apart. No credit is taken for sampling."
        )


def before_the_rounds(summary: Summary) -> Iterator[str]:
    """What ε includes besides the rounds."""
    survey = summary.survey
    if survey is not None and survey.count_epsilon:
        yield (
            f"ε includes {survey.count_epsilon:g} for a noisy count of the users, which gave "
            f"N = {survey.clients:,}."
        )
    if summary.statistics_epsilon is not None:
        what = "the columns' private statistics" + " and the survey of the data" * bool(survey)
        yield (
            f"ε includes {what}, with a noise multiplier of "
            f"{summary.statistics_noise:g}. Alone they would cost about "
            f"{summary.statistics_epsilon:.2g}."
        )


def _budget(protocol: Protocol) -> Iterator[str]:
    if budget := protocol.max_epsilon:
        yield f"It ends after {protocol.rounds:,} rounds, within max_epsilon = {budget:g}."


def unit(config: Config, named_clients: bool | None) -> str:
    if named_clients:
        return "one user, with all the rows that have its id"
    if named_clients is None or config.data is None:
        return "one client"
    return (
        "one client as dealt, not a person or a row: the data does not name its users, so the "
        "model cannot be released"
    )


def warnings(config: Config, summary: Summary) -> Iterator[str]:
    """Why the ε is worth less than it looks."""
    if void := why_void(config, summary):
        yield void
    elif not config.secret:
        yield (
            "This ε describes a simulation: anyone who knows the seed can subtract the noise."
            + " For secret noise, give no seed." * config.on_own_data
        )
    yield from delta_warning(summary.delta, stated_clients(summary))
    if config.secret and config.replicates > 1:
        yield f"ε covers one of the {config.replicates:,} replicates. Releasing more spends more."


def why_void(config: Config, summary: Summary) -> str | None:
    if not (summary.pooled and config.protocol.sigma):
        return None
    return (
        "This run follows the first release's rules, and its ε does not hold: its noise comes from "
        f"seed {config.seed}, so anyone can subtract it"
        + (
            ", and its hold-out split and minibatches were drawn for all users together, so one "
            "user can change the others' updates. For a private model, run into a new folder with "
            "no seed."
            if config.on_own_data
            else ". It describes a simulation."
        )
    )


def delta_warning(delta: float, clients: int) -> Iterator[str]:
    if clients > 1 and delta >= 1 / clients:
        yield (
            "Warning: δ is not below 1/N, so this guarantee would allow publishing one user's "
            f"data. Lower delta to well under {1 / clients:.3g}."
        )

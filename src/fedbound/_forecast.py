"""What a run on many users would give, before any of its budget is spent."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedbound._api import AnyPath, require_clients, tables_of
from fedbound._progress import task
from fedbound.analysis.forecast.result import WARNING, AtEpsilon, Forecast, Outlook
from fedbound.sim.compute.progress import in_parts, part
from fedbound.sim.config.file import parse_config, parse_section
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.recipe import completed
from fedbound.sim.config.run import Config
from fedbound.sim.errors import Diverged, InputError
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.lock import new_folder

_REPLICATES = 4  # on each fold, at least
# For the time left: the usual share of the given settings' runs, and the search's of the rest.
_GIVEN_SHARE, _SEARCH_SHARE = 0.26, 0.72
_BUDGET = "noise_multiplier", "target_epsilon", "max_epsilon"


def forecast(
    config: AnyPath | Mapping[str, Any],
    *,
    clients: int,
    epsilon: float | Iterable[float] | None = None,
    recommend: bool = True,
    out: AnyPath | None = None,
    progress: bool = False,
) -> Forecast:
    """Estimate the test scores that a private run on many users would reach, from a small pilot.

    It simulates the full run's size and noise on copies of the pilot's users, and scores the models
    by cross-validation. docs/commands.md has the method. A forecast is not private, so the pilot
    should be public or proxy data.

    Args:
        config: The path of a TOML config, or its tables as a dict. It names the pilot's data and
            the full run's protocol, so its cohort may be larger than the pilot.
        clients: The number of users in the full data.
        epsilon: One or more privacy budgets, each of which takes the place of the config's noise.
            By default it is the config's `target_epsilon`.
        recommend: Whether to look for a better clip norm, cohort size and number of rounds too.
        out: A new folder for the forecast, its plot and the recommended configs.
        progress: Whether to show a progress bar and the time left on standard error.

    Returns:
        The scores at each ε, with a 95% interval for the test loss.
    """
    tables, origin, paths_from = tables_of(config)
    require_clients(clients)
    configs = _at_each_budget(tables, epsilon, origin, paths_from)
    folder = None if out is None else Path(out)
    with new_folder(folder, "forecast.json", "forecast.png", "epsilon-*.toml"):
        try:
            with task("Forecasting", progress):
                found = _forecast(configs, int(clients), recommend)
        except InputError as error:
            raise type(error)(f"{origin}: {error}") from None
        if folder is not None:
            _write(folder, found, configs)
    return found


def _at_each_budget(
    tables: Mapping[str, Any], epsilon: float | Iterable[float] | None, origin: str, folder: Path
) -> list[Config]:
    """The cohort is the full run's, and so may be larger than the pilot."""
    tables = {"protocol": {}} | _in_lower_case(tables)
    if "data" not in tables:
        raise InputError(f"{origin}: a forecast needs a [data] table that names the pilot.")
    if not isinstance(tables["protocol"], Mapping):
        raise InputError(f"{origin}: protocol should be a table, written as [protocol].")
    given = _in_lower_case(tables["protocol"])
    epsilon = given.get("target_epsilon") if epsilon is None else epsilon
    several = isinstance(epsilon, Iterable) and not isinstance(epsilon, str)
    budgets = [] if epsilon is None else list(epsilon) if several else [epsilon]  # type: ignore[arg-type]
    if not budgets:
        raise InputError(f"{origin}: no ε was given. Give epsilon, or protocol.target_epsilon.")
    keys = {key: value for key, value in given.items() if key not in _BUDGET}
    configs = {}
    for budget in budgets:
        at_budget = keys | {"target_epsilon": budget}
        config = parse_config(tables | {"protocol": at_budget | {"cohort_size": 1}}, origin, folder)
        size = {"cohort_size": parse_section(Protocol, at_budget, f"{origin}: ").cohort_size}
        protocol = config.protocol.model_copy(update=size)
        configs[protocol.target_epsilon] = config.model_copy(update={"protocol": protocol})
    return list(configs.values())


def _in_lower_case(table: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in table.items()}


def _forecast(configs: list[Config], clients: int, recommend: bool) -> Forecast:
    from fedbound.analysis.forecast.estimate import Trials
    from fedbound.analysis.forecast.recommend import recommended
    from fedbound.sim.problems.pilot import Pilot
    from fedbound.sim.store.coverage import delta_warning

    def outlook(trials: Trials, protocol: Protocol) -> Outlook:
        scores, margin = trials.estimate(protocol)
        if not math.isfinite(loss := scores.pop("loss", math.nan)):
            raise Diverged(
                f"the model overflowed at ε = {protocol.target_epsilon:g}. Lower "
                "protocol.server_lr, local_lr or clip_norm."
            )
        return Outlook(
            **protocol.model_dump(include={"clip_norm", "cohort_size", "rounds"}),
            noise_multiplier=trials.noise_multiplier(protocol),
            test_loss=loss,
            low=loss - margin,
            high=loss + margin,
            scores={f"test_{name}": value for name, value in scores.items()},
        )

    with part(0):
        pilot, forecasts = Pilot(configs[0], clients), []
    like = next(pilot.folds(configs[0])).most if configs[0].protocol.open_keys else None
    sizes = (len(like.start), like.update_scale) if like else (1, 1)
    protocols = (completed(config, pilot.clients, *sizes) for config in configs)
    configs = [
        config.model_copy(update={"protocol": protocol.for_clients(pilot.clients)})
        for config, protocol in zip(configs, protocols, strict=True)
    ]
    notes = [*delta_warning(configs[0].protocol.delta, pilot.clients)]
    configs[0].protocol.require_clients(pilot.clients, "protocol.")
    simulation = {"replicates": max(_REPLICATES, configs[0].replicates), "measure_every": 0}
    for config, its_part in in_parts(configs):
        with its_part:
            trials = Trials(pilot, config.seeded().model_copy(update=simulation))
            with part(_GIVEN_SHARE if recommend else 1):
                given, better = outlook(trials, config.protocol), None
            if recommend:
                with part(_SEARCH_SHARE):
                    tuned = recommended(trials, config.protocol, pilot.clients)
                better = min(given, outlook(trials, tuned), key=lambda one: one.test_loss)
        more = {"epsilon": config.protocol.target_epsilon, "recommended": better}
        forecasts.append(AtEpsilon.model_validate(dict(given) | more))
        notes += [note for note in trials.folds[0].most.notes if note.startswith("Warning")]
    return Forecast(
        clients=clients,
        pilot_clients=len(pilot.data.counts),
        delta=configs[0].protocol.delta,
        forecasts=forecasts,
        baseline=trials.baseline(),
        notes=[*dict.fromkeys(notes), WARNING],
    )


def _write(folder: Path, found: Forecast, configs: list[Config]) -> None:
    from fedbound.analysis.forecast.figure import utility_figure

    write_whole(folder / "forecast.json", found.model_dump_json(indent=2).encode())
    utility_figure(found).savefig(folder / "forecast.png", dpi=150)
    for at, config in zip(found.forecasts, configs, strict=True):
        if at.recommended is None:
            continue
        tables = config.model_dump(exclude_defaults=True, exclude={"seed", "replicates", "sweep"})
        tables["protocol"] |= at.recommended.model_dump(
            include={"clip_norm", "cohort_size", "rounds"}
        )
        if "clients" in tables["data"]:
            tables["data"]["clients"] = found.clients
        head = f"# For {found.clients:,} users. Point data.source at them, in the pilot's place.\n"
        write_whole(
            folder / f"epsilon-{at.epsilon:g}.toml", (head + tomli_w.dumps(tables)).encode()
        )

"""Whether a stored run may go on under a config, and from where. Nothing here writes."""

import reprlib
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.algorithm.state import State
from fedbound.sim.config.assemble import own_algorithm
from fedbound.sim.config.run import Config
from fedbound.sim.config.settings import config_as_run, settings
from fedbound.sim.data.preprocessing import STATISTICS_FORMAT, Statistics
from fedbound.sim.errors import Diverged, InputError
from fedbound.sim.files.stored_json import read_json
from fedbound.sim.problems.binding import prepare
from fedbound.sim.problems.build import build_problem
from fedbound.sim.store.checkpoint import read_checkpoint
from fedbound.sim.store.fingerprint import IMPORTS, fingerprints
from fedbound.sim.store.folder import STATISTICS, Summary, read_summary
from fedbound.sim.store.key_file import KEY_FILE, read_secret

_DRAWING = "fedbound", "torch", "numpy"  # the libraries on which a run's draws depend
_SECRET_DRAWING = *_DRAWING, "randomgen"
_ANEW = "or run into a new folder"
_version = cache(version)  # parsing the metadata takes longer than a small run


class Earlier(NamedTuple):
    """A stored run, and how it goes on."""

    summary: Summary
    state: State
    config: Config  # with the stored σ in place of a target
    target_epsilon: float | None  # if the run still keeps to it
    finished: bool
    elsewhere: bool  # whether it goes on on another device, or with other libraries
    secret: Secret | None


def problem_for(folder: Path, config: Config) -> tuple[Config, Problem]:
    """Build the config's problem as the run in `folder` began it, if one has begun there.

    The run's survey and statistics are read back, since new ones would spend their cost again.
    Returns the config too, with the run's own δ and scale if it states none.
    """
    if not _has_begun(folder):
        return config, build_problem(config)
    summary = read_summary(folder)
    if summary.pooled:
        raise InputError(
            f"the run in {folder} was made by the first release of fedbound, and cannot be "
            "resumed, since it drew for all users together. `check` and `report` still open it. "
            "Run its config into a new folder."
        )
    config = with_scale_of(summary, config)
    if "delta" not in config.protocol.model_fields_set:
        protocol = config.protocol.model_copy(update={"delta": summary.delta})
        config = config.model_copy(update={"protocol": protocol})
    if (survey := summary.survey) is not None:  # it fits only the keys that it was taken under
        stored, free = (
            config_as_run(folder, summary.settings),
            {*summary.fingerprints, "data.statistics_noise"},
        )
        free |= {key for key in settings(config) if not key.startswith(("data.", "model.", "seed"))}
        _require_same_settings(folder, config, stored, free)
    statistics = _statistics(folder, summary, config)
    return config, build_problem(config, statistics=statistics, survey=survey, surveys=bool(survey))


def with_scale_of(summary: Summary, config: Config) -> Config:
    """Return the config with an earlier release's defaults, if the stored run had them.

    Those releases scaled nothing, and refused gaps. A key that the config states stays as it is.
    """
    if (spec := config.data) is None:
        return config
    earlier = {
        key: value
        for key, value in {"scale": "none", "missing": "refuse"}.items()
        if key not in spec.model_fields_set and summary.settings.get(f"data.{key}") == repr(value)
    }
    return config.model_copy(update={"data": spec.model_copy(update=earlier)})


def _statistics(folder: Path, summary: Summary, config: Config) -> Statistics | None:
    path, sigma = folder / STATISTICS, summary.statistics_noise
    if sigma is None or config.data is None:
        return None
    if survey := summary.survey:
        numeric = not survey.columns or any(c.measures for c in survey.columns)
        if not (survey.scales or (config.data.missing == "impute" and numeric)):
            return None
    stored = read_json(path, Statistics, STATISTICS_FORMAT) if path.is_file() else None
    if stored is None or stored.noise_multiplier != sigma:
        raise InputError(f"{path} is missing, or is not this run's. Restore it, {_ANEW}.")
    return stored


def _has_begun(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("summary.json", "config.toml"))


def environment(problem: Problem) -> dict[str, Any]:
    """The fields of a summary that say where a run is computed."""
    device = problem.start.device
    return {
        "versions": {name: _version(name) for name in (*_SECRET_DRAWING, "dp-accounting")},
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def earlier_run(folder: Path, config: Config, problem: Problem) -> Earlier | None:
    """None if the run was killed before it had stored its config."""
    summary = read_summary(folder)
    if not summary.rounds_done and not (folder / "config.toml").exists():
        return None
    stored = config_as_run(folder, summary.settings)
    config = _with_stored_noise(folder, config, stored, summary).with_matrix(summary.noise_matrix)
    if "measure_every" not in config.model_fields_set and config.on_own_data:
        config = config.model_copy(update={"measure_every": stored.measure_every})
    if config.curve_rows is None:
        config = config.model_copy(update={"curve_rows": stored.curve_rows})
    _require_same_config(folder, config, stored, summary, problem)
    _require_same_inputs(folder, config, summary, problem)
    if summary.status == "diverged":
        raise Diverged(
            f"the run in {folder} diverged in round {summary.rounds_done - 1}, and would again. "
            "Lower protocol.server_lr, local_lr or clip_norm, and run into a new folder."
        )
    start = prepare(config, problem).start()
    state = read_checkpoint(folder, problem, start)
    planned = summary.rounds_done if summary.status == "complete" else stored.protocol.rounds
    finished = summary.status == "complete" and state.rounds_done == config.protocol.rounds
    if not state.rounds_done <= summary.rounds_done <= stored.protocol.rounds:
        raise InputError(f"{folder}: summary.json does not match the other files. Restore it.")
    change = _changed_environment(summary, problem)
    if state.rounds_done < summary.rounds_done:
        _require_same_draws(folder, summary, state, change)
    target = summary.target_epsilon if config.protocol.rounds == planned else None
    secret = None
    if config.secret and not finished:
        secret = read_secret(folder, summary.fingerprints.get(KEY_FILE))
    return Earlier(summary, state, config, target, finished, change is not None, secret)


def _with_stored_noise(folder: Path, config: Config, stored: Config, summary: Summary) -> Config:
    """A target is never calibrated twice, since the rounds that are stored had their σ."""
    protocol, sigma = config.protocol, stored.protocol.sigma
    if protocol.target_epsilon is None:
        return config
    cure = f"To go on with its noise, give noise_multiplier = {sigma!r} in place of target_epsilon"
    if protocol.target_epsilon != summary.target_epsilon:
        was = "none" if summary.target_epsilon is None else f"{summary.target_epsilon:g}"
        raise InputError(
            f"protocol.target_epsilon is {protocol.target_epsilon:g}, but the run in {folder} has "
            f"{was}. {cure}, {_ANEW}."
        )
    if protocol.rounds > stored.protocol.rounds:
        _require_open_ended(folder, config, stored)
        raise InputError(
            f"protocol.rounds is {protocol.rounds}, but the run in {folder} spends all of its "
            f"target_epsilon in {stored.protocol.rounds}. {cure}, and accept a larger ε; {_ANEW}."
        )
    resolved = protocol.model_copy(update={"noise_multiplier": sigma, "target_epsilon": None})
    return config.model_copy(update={"protocol": resolved})


def _require_same_config(
    folder: Path, config: Config, stored: Config, summary: Summary, problem: Problem
) -> None:
    free = set(summary.fingerprints) & set(fingerprints(config, problem))
    if config.protocol.rounds > stored.protocol.rounds:
        _require_open_ended(folder, config, stored)
        free.add("protocol.rounds")
    if str(problem.start.device) == summary.device:
        free.add("device")
    _require_same_settings(folder, config, stored, free)


def _require_same_settings(folder: Path, config: Config, stored: Config, free: set[str]) -> None:
    new, old = settings(config), settings(stored)

    def shown(value: Any) -> str:
        return (
            "not set"
            if value is None
            else repr(value)
            if isinstance(value, str)
            else reprlib.repr(value)
        )

    changes = [
        f"{key} is {shown(new.get(key))} but was {shown(old.get(key))}"
        for key in new | old
        if key not in free and new.get(key) != old.get(key)
    ]
    if changes:
        raise InputError(
            f"the run in {folder} has another config: {'; '.join(changes)}. A resume may only "
            f"raise protocol.rounds: change it back, {_ANEW}."
        )


def _require_open_ended(folder: Path, config: Config, stored: Config) -> None:
    if stored.protocol.correlated or stored.protocol.limited:
        raise InputError(
            f"the run in {folder} cannot be extended, since its noise and its participation "
            f"were planned for {stored.protocol.rounds} rounds. Run into a new folder."
        )
    if (of_user := own_algorithm(config.protocol)) and of_user.spans_the_run:
        raise InputError(
            f"protocol.algorithm reads now.rounds, so more rounds would change the "
            f"{stored.protocol.rounds} of the run in {folder}. Run into a new folder; a rule with "
            "a length of its own can be extended."
        )
    for name, schedule in stored.protocol.schedules.items():
        if schedule.spans_the_run:
            raise InputError(
                f"protocol.{name}_schedule spans the {stored.protocol.rounds} rounds of the run in "
                f"{folder}, and more rounds would change those. Run into a new folder; a schedule "
                "with its own `over` can be extended."
            )


def _require_same_inputs(folder: Path, config: Config, summary: Summary, problem: Problem) -> None:
    if problem.survey != summary.survey:
        raise InputError(f"another process has begun a run in {folder}. Try again, {_ANEW}.")
    names = settings(config)
    for part, digest in fingerprints(config, problem).items():
        key = part.removesuffix(IMPORTS)
        if summary.fingerprints.get(part) != digest:
            kinds = {"data.source": "rows", "model.kind": "code or starting weights"}
            what = kinds.get(part, "code" if key == part else "imported code")
            raise InputError(
                f"{key} ({names[key]}) has changed: it gives other {what} than the run in "
                f"{folder} had. Restore it, {_ANEW}."
            )


def _changed_environment(summary: Summary, problem: Problem) -> str | None:
    here = environment(problem)
    then, now = summary.device.partition(":")[0], problem.start.device.type
    if (then, summary.gpu) != (now, here["gpu"]):
        return f"on {summary.gpu or then}, and this is {here['gpu'] or now}"
    for name in _SECRET_DRAWING if summary.secret_noise else _DRAWING:
        if summary.versions.get(name) != here["versions"][name]:
            return f"with {name} {summary.versions.get(name)}, and this is {here['versions'][name]}"
    return None


def _require_same_draws(folder: Path, summary: Summary, state: State, change: str | None) -> None:
    """Stored rounds beyond the checkpoint run again. With other noise they would count twice."""
    again = f"the stored rounds of {folder} from {state.rounds_done} on must be run again"
    risk = "Other noise for them would spend more than the stated ε"
    if state.rounds_done < summary.since_round:
        raise InputError(
            f"{again}, but those before {summary.since_round} ran on another device or with other "
            f"libraries. {risk}. Restore the checkpoint, {_ANEW}."
        )
    if change is not None:
        raise InputError(f"{again}, but they ran {change}. {risk}. Resume as it ran, {_ANEW}.")

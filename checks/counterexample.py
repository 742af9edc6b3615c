"""Counterexamples, stored as configs that both `run` and `replay` accept."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.verifier import Verifier
from fedbound.checks.judging.claim import Claim, Verdict
from fedbound.checks.judging.results import Result
from fedbound.checks.judging.sides import ClaimError, OutOfScope
from fedbound.checks.procedures import own_procedure
from fedbound.checks.worst.floor_rates import along_floor
from fedbound.checks.worst.rates import in_unit_class, judged
from fedbound.sim.config.assemble import name_of
from fedbound.sim.config.file import compact_toml, parse_config
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.run import CONFIG_FORMAT, Config
from fedbound.sim.errors import InputError
from fedbound.sim.measure.user import with_code_loaded

_MOST_WORK = 2**20
_VERDICTS: dict[str, Verdict] = {"broken": "refuted", "kept": "holds"}


def counterexample_text(
    claim: Claim, config: Config, along: str | None = None, earlier: Sequence[Config] = ()
) -> str:
    """The instance as TOML, without the keys that are at their defaults."""

    def tables(own: Config) -> dict[str, Any]:
        return own.model_dump(exclude_defaults=True, exclude={"device"})

    about = {"claim": claim.id} | (
        {"along": along, "earlier": [*map(tables, earlier)]} if along else {}
    )
    return compact_toml({"format": CONFIG_FORMAT, **tables(config), "counterexample": about})


def save_counterexample(folder: Path, result: Result, claims_file: Path | None) -> str:
    """Write a refuted claim's instance, and return its path relative to `folder`."""
    assert result.instance is not None
    path = unused_path(folder / "counterexamples", result.id, ".toml")
    save_instance(path, result.instance, claims_file)
    return path.relative_to(folder).as_posix()


def unused_path(folder: Path, claim_id: str, suffix: str) -> Path:
    """Return a path for a file about a claim, in a folder that is made if need be."""
    path = folder / ((re.sub(r"[^a-z0-9]+", "-", claim_id.lower()).strip("-") or "claim") + suffix)
    while path.exists():
        path = path.with_stem(f"{path.stem}_")
    folder.mkdir(parents=True, exist_ok=True)
    return path


def save_instance(path: Path, text: str, claims_file: Path | None) -> None:
    if claims_file is not None:
        relative = Path(os.path.relpath(claims_file.resolve(), path.parent.resolve()))
        before, table, after = text.rpartition("\n[counterexample]\n")
        text = before + table + tomli_w.dumps({"claims_file": relative.as_posix()}) + after
    path.write_text(text, encoding="utf-8")


def judge_instance(claim: Claim, config: Config) -> Result:
    """The claim on one small instance, by the same steps that the search took."""
    if config.objective is None:
        raise InputError("a counterexample needs an [objective]; use `run` and `check` on data.")
    stated = config
    *earlier, config = as_replayed(claim, config)
    if another := claim.algorithm.failure(name_of(config.protocol), config.protocol.numbers()):
        return Result.of(claim, "out-of-scope", reason=another)
    if procedure := own_procedure(claim):
        return procedure.replay(claim, config)
    if any(one.objective is None or _work(one) > _MOST_WORK for one in (*earlier, stated)):
        raise InputError(
            f"rounds × clients × local_steps × d is over the limit of {_MOST_WORK:,} for a "
            "counterexample; use `run` and `check` on it."
        )
    try:
        if not claim.hides_constant:
            reading = Verifier(claim).settle(Experiment(config))
        elif config.counterexample and config.counterexample.along:
            reading = judged(in_unit_class(claim), config.counterexample.along, [*earlier, config])
        else:
            reading = along_floor(claim, config)
    except OutOfScope as reason:
        return Result.of(claim, "out-of-scope", reason=str(reason))
    except ClaimError as error:
        return Result.of(claim, "error", reason=str(error))
    verdict = _VERDICTS.get(reading.outcome, "inconclusive")
    if verdict == "holds" and reading.reason and not claim.hides_constant:
        verdict = "inconclusive"
    return Result.of(claim, verdict, reading, instances=1)


def as_replayed(claim: Claim, config: Config) -> list[Config]:
    """The config as it is run, after the earlier instances of an O(·) claim's sequence."""

    def changed(one: Config, options: dict[str, Any]) -> Config:
        return one.model_copy(update={"protocol": one.protocol.model_copy(update=options)})

    if in_memory(config.protocol.algorithm or "") and claim.algorithm.options.algorithm:
        config = changed(config, {"algorithm": claim.algorithm.options.algorithm})  # perhaps mended
    config, about = with_code_loaded(config), config.counterexample
    if config.protocol.target_epsilon is not None:
        from fedbound.checks.privacy.calibrated import calibrated  # the accountant loads slowly

        config = calibrated(config, config.clients)
    if not claim.hides_constant:
        return [_merged(config) if claim.expectation and not own_procedure(claim) else config]
    earlier = map(parse_config, (about and about.along and about.earlier) or ())
    return [*(changed(one, config.protocol.options()) for one in earlier), config]


def _work(config: Config) -> int:
    """Identical clients that share a row count once, if nothing random tells them apart."""
    objective, protocol = config.objective, config.protocol
    assert objective is not None
    alike = protocol.cohort_size == config.clients and not objective.gradient_noise
    size = objective.rows if alike else objective.size
    return protocol.rounds * protocol.local_steps * math.prod(size)


def _merged(config: Config) -> Config:
    """With one row for identical clients, whose outcomes can then be enumerated."""
    objective = config.objective
    if objective is None or objective.weights is None or not objective.plain:
        return config
    pairs = zip(objective.weights, objective.centers or [[]] * len(objective.weights), strict=True)
    counts = Counter((tuple(weights), tuple(centers)) for weights, centers in pairs)
    weights, centers = ([list(row) for row in rows] for rows in zip(*counts, strict=True))
    rows = {
        "weights": weights,
        "centers": objective.centers and centers,
        "copies": [*counts.values()],
    }
    return config.model_copy(update={"objective": objective.model_copy(update=rows)})

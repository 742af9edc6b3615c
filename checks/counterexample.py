"""Counterexamples, stored as configs that both `run` and `replay` accept."""

import os
import re
from pathlib import Path

import tomli_w

from fedbound.checks.judging.claim import Claim, Verdict
from fedbound.checks.judging.results import Result
from fedbound.checks.judging.sides import ClaimError, OutOfScope
from fedbound.checks.privacy.accounted import calibrated
from fedbound.checks.procedures import own_procedure
from fedbound.checks.search.examiner import Examiner
from fedbound.checks.search.experiment import Experiment
from fedbound.sim.config.assemble import name_of
from fedbound.sim.config.file import compact_toml
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.run import CONFIG_FORMAT, Config
from fedbound.sim.errors import InputError
from fedbound.sim.measure.own import with_code_loaded

_MOST_WORK = 2**20
_VERDICTS: dict[str, Verdict] = {"broken": "refuted", "kept": "holds"}


def counterexample_text(claim: Claim, config: Config) -> str:
    """The instance as TOML, without the keys that are at their defaults."""
    table = config.model_dump(exclude_defaults=True, exclude={"device"})
    return compact_toml({"format": CONFIG_FORMAT, **table, "counterexample": {"claim": claim.id}})


def save_counterexample(folder: Path, result: Result, claims_file: Path | None) -> str:
    """Write a refuted claim's instance, and return its path relative to `folder`."""
    assert result.instance is not None
    stem = re.sub(r"[^a-z0-9]+", "-", result.id.lower()).strip("-") or "claim"
    path = folder / "counterexamples" / f"{stem}.toml"
    while path.exists():
        path = path.with_stem(f"{path.stem}_")
    path.parent.mkdir(parents=True, exist_ok=True)
    text = result.instance
    if claims_file is not None:  # [counterexample] is the last table
        relative = Path(os.path.relpath(claims_file.resolve(), path.parent.resolve()))
        text += tomli_w.dumps({"claims_file": relative.as_posix()})
    path.write_text(text, encoding="utf-8")
    return path.relative_to(folder).as_posix()


def judge_instance(claim: Claim, config: Config) -> Result:
    """The claim on one small instance, by the same steps that the search took."""
    if config.objective is None:
        raise InputError("a counterexample needs an [objective]; use `run` and `check` on data.")
    if in_memory(config.protocol.algorithm or "") and claim.algorithm.options.algorithm:
        own = {"algorithm": claim.algorithm.options.algorithm}  # as it is now, perhaps mended
        config = config.model_copy(update={"protocol": config.protocol.model_copy(update=own)})
    config = calibrated(with_code_loaded(config), config.clients)
    if another := claim.algorithm.failure(name_of(config.protocol)):
        return Result.of(claim, "out-of-scope", reason=another)
    if procedure := own_procedure(claim):
        return procedure.replay(claim, config)
    assert config.objective is not None
    protocol, (clients, d) = config.protocol, config.objective.size
    if protocol.rounds * clients * protocol.local_steps * d > _MOST_WORK:
        raise InputError(
            f"rounds × clients × local_steps × d is over the limit of {_MOST_WORK:,} for a "
            "counterexample; use `run` and `check` on it."
        )
    try:
        reading = Examiner(claim).settle(Experiment(config))
    except OutOfScope as reason:
        return Result.of(claim, "out-of-scope", reason=str(reason))
    except ClaimError as error:
        return Result.of(claim, "error", reason=str(error))
    return Result.of(claim, _VERDICTS.get(reading.outcome, "inconclusive"), reading, instances=1)

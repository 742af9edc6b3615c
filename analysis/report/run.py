"""What the report says about a run."""

import math
from pathlib import Path
from typing import Any

from fedbound.analysis import wording
from fedbound.analysis.figures.privacy import spending
from fedbound.analysis.figures.run import illustrate
from fedbound.analysis.report.sections import Section
from fedbound.checks.judging.results import Verdicts
from fedbound.checks.judging.sides import CONSTANTS
from fedbound.checks.judging.stored import proven_setting, with_estimates
from fedbound.checks.papers.blur_lus import LEDGER
from fedbound.checks.run_check import check_run
from fedbound.sim.config.options import Options
from fedbound.sim.config.run import Model
from fedbound.sim.store.coverage import coverage, why_void
from fedbound.sim.store.folder import RunFolder, read_run
from fedbound.theory import Setting


def run_section(folder: Path, verdicts: Verdicts | None) -> Section:
    """A run without verdicts is checked first."""
    run = read_run(folder)
    proven = proven_setting(run)
    estimates = with_estimates(run, proven)
    s = estimates or proven
    verdicts = verdicts or check_run(run, LEDGER)
    return Section(
        "Run",
        folder,
        _facts(run, s, estimated=estimates is not None),
        illustrate(run, s),
        verdicts,
        _settings(run),
        _results(run, verdicts),
        coverage(run.config, run.summary),
        run.config.on_own_data,
    )


def _settings(run: RunFolder) -> dict[str, Any]:
    """The config's keys. An objective's arrays are too long for a table."""
    inner = "data", "model", "objective", "protocol", "sweep"
    config = {key: value for key, value in run.config.tables().items() if key not in inner}
    for table in run.config.data, run.config.model:
        config |= table.model_dump(exclude={"source", "kind", "clients"}) if table else {}
    sizes = {"clients": run.summary.clients, "parameters": run.summary.parameters}
    protocol = run.config.protocol.model_dump(exclude=set(Options.model_fields))
    kind = {"problem": _problem(run), "algorithm": run.summary.algorithm or "DP-FedAvg"}
    return kind | sizes | protocol | config


def _results(run: RunFolder, verdicts: Verdicts) -> dict[str, Any]:
    summary = run.summary
    return {
        "status": summary.status,
        "final loss": summary.final_loss,
        **{
            f"test {name}": summary.scores.get(f"test_{k}")
            for k, name in wording.SCORE_NAMES.items()
        },
        "ε": summary.epsilon,
        "privacy": spending(run),
        "surprises": len(verdicts.surprises),
    }


def _problem(run: RunFolder) -> str:
    config = run.config
    if config.data is not None:
        return f"{Path((config.model or Model()).kind).name} on {Path(config.data.source).name}"
    assert config.objective is not None
    return f"{'separable ' * config.objective.plain}{config.objective.shape} objective"


def _outcome(run: RunFolder, rounds: int) -> str:
    summary, planned = run.summary, run.config.protocol.rounds
    if summary.status != "complete":
        return f"{summary.status}, with {rounds:,} of {planned:,} rounds stored"
    measured = {"loss": summary.final_loss, "test accuracy": summary.final_test_accuracy}
    measured["test R²"] = summary.final_test_r2
    reached = ", ".join(f"{k} {v:.3g}" for k, v in measured.items() if v is not None)
    return f"{reached or summary.status} after {rounds:,} round{'s' * (rounds != 1)}"


def _facts(run: RunFolder, s: Setting, estimated: bool) -> dict[str, str]:
    config, summary = run.config, run.summary
    constants = {name: getattr(s, name) for name in CONSTANTS}
    notes = [note for note in summary.notes if note != why_void(config, summary)]
    return {
        "Problem": f"{_problem(run)}; N = {s.N} clients, d = {s.d} parameters",
        **({"Data": " ".join(f"{n.rstrip('.')}." for n in notes)} if notes else {}),
        **(
            {"Algorithm": f"{wording.algorithm(s.algorithm)} ({s.algorithm})"}
            if s.algorithm
            else {}
        ),
        "Protocol": (
            f"T = {s.T}, P = {s.P} ({config.protocol.cohorts_in_words}), "
            f"Q = {s.Q}, η_l = {s.eta_l:g}, "
            f"η_g = {s.eta_g:g}, S = {s.S:g}, σ = {s.sigma:g} (added by the {s.noise_at}), "
            f"λ = {s.lam:g}, sparsity {config.protocol.sparsity:g}"
        ),
        "Estimated constants" if estimated else "Proven constants": wording.settings(
            {name: value for name, value in constants.items() if math.isfinite(value)}
        ),
        "Result": _outcome(run, s.T),
        **({"Test": scores} if (scores := wording.held_out(summary)) else {}),
        "Privacy": spending(run),
        "Computed": f"{config.replicates} replicate{'s' * (config.replicates != 1)}, "
        f"{config.dtype} on {summary.device}",
    }

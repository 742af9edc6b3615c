"""One self-contained HTML page for searches and runs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from fedbound.analysis import chain, wording
from fedbound.analysis.figures import illustrate
from fedbound.analysis.illustration import Illustration
from fedbound.analysis.plotting import data_uri
from fedbound.analysis.privacy_figures import audited_claims, run_privacy
from fedbound.checks.ledger import LEDGER
from fedbound.checks.results import Verdicts, read_verdicts
from fedbound.checks.run_check import check_run
from fedbound.checks.sides import CONSTANTS
from fedbound.checks.stored import stored_evidence, with_estimates
from fedbound.sim.config import Model
from fedbound.sim.folder import RunFolder, read_run
from fedbound.theory import Setting


@dataclass(frozen=True)
class _Run:
    name: str
    facts: dict[str, str]
    verdicts: Verdicts
    illustrations: list[Illustration]


def render_report(folders: Sequence[Path]) -> str:
    """The page for run folders and `verify` folders. A run without verdicts is checked first."""
    searches, runs = [], []
    for folder in folders:
        verdicts = read_verdicts(folder)
        if verdicts is not None and verdicts.kind == "search":
            searches.append(verdicts)
            runs += [_run(folder / inner, found) for inner, found in verdicts.runs.items()]
        else:
            runs.append(_run(folder, verdicts))
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("fedbound.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(wording=wording, chain=chain, data_uri=data_uri, audited=audited_claims)
    pages.filters["subscripts"] = _subscripts
    return pages.get_template("report.html").render(searches=searches, runs=runs)


def _subscripts(text: str) -> Markup:
    """η_l and w^{q+1} as they are printed. Names like my_bound are left as they are."""
    after_symbol = r"(?:(?<![A-Za-z]{2})|(?<=mean)|(?<=max)|(?<=gate))"
    lowered = after_symbol + r"_(?:\{([^{}]*)\}|([a-z0-9](?![a-z0-9_])))"
    html = re.sub(lowered, lambda m: f"<sub>{m[1] or m[2] or ''}</sub>", escape(text))
    raised = r"\^(?:\{([^{}<]*)\}|\(([^()<]*)\)|(\w))"
    return Markup(re.sub(raised, lambda m: f"<sup>{m[1] or m[2] or m[3] or ''}</sup>", html))


def _run(folder: Path, verdicts: Verdicts | None) -> _Run:
    run = read_run(folder)
    evidence = stored_evidence(run)
    estimates = with_estimates(run, evidence)
    setting = estimates or evidence.setting
    return _Run(
        name=folder.resolve().name,
        facts=_facts(run, setting, estimated=estimates is not None),
        verdicts=verdicts or check_run(run, LEDGER),
        illustrations=[*illustrate(run, setting), *run_privacy(run, setting)],
    )


def _facts(run: RunFolder, s: Setting, estimated: bool) -> dict[str, str]:
    config, summary = run.config, run.summary
    if config.data is not None:
        problem = f"{Path((config.model or Model()).kind).name} on {Path(config.data.source).name}"
    else:
        assert config.objective is not None
        problem = f"separable {config.objective.shape} objective"
    constants = {name: getattr(s, name) for name in CONSTANTS}
    outcome = {"loss": summary.final_loss, "test accuracy": summary.final_test_accuracy}
    return {
        "Problem": f"{problem}; N = {s.N} clients, d = {s.d} parameters",
        **({"Data": " ".join(f"{n.rstrip('.')}." for n in summary.notes)} if summary.notes else {}),
        "Protocol": (
            f"T = {s.T}, P = {s.P} ({s.sampling} sampling), Q = {s.Q}, η_l = {s.eta_l:g}, "
            f"η_g = {s.eta_g:g}, S = {s.S:g}, σ = {s.sigma:g} (added by the {s.noise_at}), "
            f"λ = {s.lam:g}, sparsity {config.protocol.sparsity:g}"
        ),
        "Privacy": wording.privacy(summary),
        "Estimated constants" if estimated else "Proven constants": ", ".join(
            f"{name.replace('sigma', 'σ').replace('_star', '*')} = {value:.4g}"
            for name, value in constants.items()
            if math.isfinite(value)
        ),
        "Result": ", ".join(f"{k} {v:.3g}" for k, v in outcome.items() if v is not None)
        or summary.status,
        "Computed": f"{config.replicates} replicate(s), {config.dtype} on {summary.device}",
    }

"""What the commands print. Users' text is never read as markup.

What loads pandas or torch is imported where it is used, since most commands do without them.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fedbound._privacy import Privacy
from fedbound._prove import Proof
from fedbound._worst import WorstCase
from fedbound.analysis import wording
from fedbound.analysis.forecast.result import Forecast
from fedbound.analysis.report.papers import by_paper
from fedbound.checks.judging.results import Result, Verdicts
from fedbound.checks.privacy.audit.result import Audit
from fedbound.sim.config.settings import config_as_run

if TYPE_CHECKING:
    from fedbound.analysis.release import Released

_FEW_CLAIMS = 10  # for more, the report has the ranges
_STYLES = {
    "proved": "bold green",
    "holds": "green",
    "refuted": "red",
    "vacuous": "magenta",
    "error": "bold red",
}


def say(text: str) -> None:
    Console(soft_wrap=True).print(Text(text))


def show_verdicts(verdicts: Verdicts) -> None:
    papers, surprises = by_paper(verdicts.claims), verdicts.surprises
    for paper in papers:
        if len(papers) > 1:
            Console().print(Text.assemble("\n", (paper.title, "bold")))
        _show_claims(paper.results, surprises, searched=verdicts.kind == "search")
    unrefuted = [r for r in verdicts.claims if r.ranges and r.verdict != "refuted"]
    for result in unrefuted if len(verdicts.claims) <= _FEW_CLAIMS else ():
        say(f"{result.id}: {result.instances:,} instances, with {wording.ranges(result.ranges)}")
    say("")
    for paper in papers if len(papers) > 1 else ():
        say(f"{paper.name or paper.title}, {wording.counted(paper.results)}")
    say(wording.headline(verdicts))
    for step in verdicts.algebra:
        if not step.valid:
            say(f"Not confirmed symbolically: {step.statement}.")


def _show_claims(results: list[Result], surprises: list[Result], searched: bool) -> None:
    """Print a table of the claims' sides, and then the confirmations, proofs and unjudged ones."""
    table = _table(
        Column("claim", overflow="fold", min_width=min(28, max(len(r.id) for r in results))),
        Column("verdict", no_wrap=True),
        Column("left", justify="right", no_wrap=True),
        Column("right", justify="right", no_wrap=True),
        Column("note", overflow="fold"),
    )
    unjudged: dict[tuple[str, str], list[str]] = {}  # many claims share one long reason
    for result in results:
        if result.lhs is None and not result.proof_scope and result not in surprises:
            unjudged.setdefault((result.verdict, result.reason), []).append(result.id)
            continue
        label, basis = wording.label(result), wording.basis(result) * searched
        note = Text("; ".join(filter(None, [basis * (basis != label), wording.note(result)])))
        if result in surprises:
            note = Text.assemble((f"EXPECTED {result.expected}", "bold yellow"), " ", note)
        table.add_row(
            Text(result.id),
            Text(label, _STYLES.get(label, "dim")),
            *wording.sides(result, 3),
            note,
        )
    if table.rows:
        Console().print(table)
    remarks: dict[tuple[str, str], list[str]] = {}  # the claims that share a heading and a sentence
    for result in results:
        if result.verdict == "refuted":
            sentence = wording.confirmed(result.confirmation, result.method)
            remarks.setdefault(("refuted", sentence), []).append(result.id)
    for result in results:
        if result.proof_scope:
            remarks.setdefault((wording.basis(result), wording.proof(result)), []).append(result.id)
    for (heading, sentence), ids in (remarks | unjudged).items():
        styled = (heading, _STYLES.get(heading, "dim"))
        Console().print(Text.assemble("\n", styled, f": {', '.join(ids)}\n  {sentence}"))


def show_run(folder: Path) -> None:
    from fedbound.analysis.diagnosis.diagnose import diagnose
    from fedbound.analysis.diagnosis.overlay import measured_rounds
    from fedbound.analysis.diagnosis.predictions import proven_setting
    from fedbound.sim.store.coverage import coverage
    from fedbound.sim.store.folder import read_summary

    summary = read_summary(folder)
    accuracy = summary.final_test_accuracy
    outcome = f"loss {wording.number(summary.final_loss)}"
    outcome += "" if accuracy is None else f", test accuracy {accuracy:.1%}"
    say(f"{folder}: {summary.rounds_done} rounds on {summary.device}, {outcome}")
    if scores := wording.held_out(summary):
        say(f"Test: {scores}")
    if summary.sampled_curves:
        say(summary.sampled_curves)
    say(f"Privacy: {wording.privacy(summary)}")
    for line in coverage(config_as_run(folder, summary.settings), summary):
        say(f"  {line}")
    if run := measured_rounds(folder):
        say(diagnose(run, proven_setting(run)).sentence)


def show_release(found: "Released", out: Path) -> None:
    shown = wording.guarantee(found.epsilon, found.delta, found.adjacency, found.accountant)
    say(f"{out}: {shown}")
    say(f"  The unit is {found.unit}.")
    say(f"  Declared by you, and so public: {'; '.join(found.taken_as_public)}.")
    for line in found.warnings:
        say(f"  {line}")


def show_if_void(folder: Path) -> None:
    from fedbound.sim.store.coverage import why_void
    from fedbound.sim.store.folder import read_summary

    summary = read_summary(folder)
    if void := why_void(config_as_run(folder, summary.settings), summary):
        say(void)


def show_sweep(folder: Path) -> None:
    from fedbound.analysis.report import tables
    from fedbound.analysis.sweep.report import describe_sweep

    facts, parts = describe_sweep(folder)
    for part in parts:
        if part.table is not None:
            shown = tables.printed(part.table)
            table = _table(*(Column(Text(name), overflow="fold") for name in shown.columns))
            for row in shown.rows:
                table.add_row(*map(Text, row))
            say(f"\n{part.title}")
            Console().print(table)
    say("")
    for line in filter(None, [*(part.finding for part in parts), facts["Privacy"]]):
        say(line)
    say(f"{folder / 'results.parquet'}: {facts['Result']}. For figures: fedbound report {folder}")


def show_forecast(found: Forecast, folder: Path | None) -> None:
    first = found.forecasts[0].scores
    shown = [name for name in ("accuracy", "auc", "r2") if f"test_{name}" in first]
    heads = "S", "P", "T", "σ", "test loss", *map(wording.SCORE_NAMES.get, shown)
    table = _table(Column("ε"), Column(""), *(Column(str(h), justify="right") for h in heads))

    def scores(values: dict[str, float]) -> list[str]:
        return [wording.score(name, values.get(f"test_{name}")) for name in shown]

    for at in found.forecasts:
        for budget, name, own in (f"{at.epsilon:g}", "given", at), ("", "best", at.recommended):
            if own is not None:
                sizes = f"{own.clip_norm:g}", f"{own.cohort_size:,}", f"{own.rounds:,}"
                loss = wording.interval(own.test_loss, own.high - own.test_loss)
                sigma = wording.number(own.noise_multiplier, 3)
                table.add_row(budget, name, *sizes, sigma, loss, *scores(own.scores))
    constant = wording.number(found.baseline.get("test_loss"))
    table.add_row("", "constant", "", "", "", "", constant, *scores(found.baseline))
    say(f"{found.clients:,} users at δ = {found.delta:g}, from a pilot of {found.pilot_clients:,}:")
    Console().print(table)
    say("S is the clip norm, P the cohort size and T the rounds. Intervals are 95%, for one run.")
    for line in *found.notes, *[f"The plot and the configs are in {folder}"] * bool(folder):
        say(line)


def _table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False
    )


def show_replay(result: Result) -> None:
    """Print a replayed instance's two sides, and whether it breaks the claim."""
    say(f"{result.id}: {result.statement}")
    if result.lhs is not None and result.rhs is not None:
        lhs, rhs = wording.sides(result, 6, wording.fraction)
        say(f"  left side   {lhs}")
        say(f"  right side  {rhs}")
        say(f"  {result.method}" + (f", to within ±{result.margin:.2g}" if result.margin else ""))
    if result.verdict == "refuted":
        say(f"The instance breaks the claim{f' ({result.reason})' if result.reason else ''}.")
        say(wording.confirmed(result.confirmation, result.method))
    else:
        say(f"The instance does not break the claim ({result.reason or result.verdict}).")


def show_certificate(result: Result) -> None:
    """Print what a checked certificate proves, or why it was rejected."""
    say(f"{result.id}: {result.statement}")
    if result.verdict == "holds":
        part = "the claim" if result.proved else "part of the claim, or a weaker one"
        say(f"The certificate is valid. It proves {part}: {result.proof_scope}.")
    else:
        say(f"Not proved: {result.reason}.")


def show_proof(found: Proof, folder: Path) -> None:
    """Print what was proved, why no more was, and any better constants."""
    head = "proved" if found.proved else "refuted" if found.instance else "not proved as stated"
    say(f"{found.id}: {head}")
    if found.scope:
        say(f"  It has an exact certificate {found.scope}.")
    if found.reason:
        say(f"  {found.reason[0].upper()}{found.reason[1:]}.")
    if math.isfinite(found.ratio):
        say(f"  The least certified lhs/rhs is {wording.rounded(found.ratio, math.ceil)}.")
    if found.constants:
        factors = (f"“{name}” by {factor:g}" for name, factor in found.constants.items())
        say(f"  On the right side you may multiply the term {', and '.join(factors)}.")
    if found.step_factor:
        say(f"  With its own constants, it holds for steps {found.step_factor:g} times as long.")
    if not (found.proved or found.instance):
        say("  It may be false: `fedbound verify` searches for a counterexample.")
    say(f"Written to {folder}")


def show_worst_case(found: WorstCase, out: Path | None) -> None:
    if found.along:
        table = _table(Column(found.along, justify="right"), Column("lhs/rhs", justify="right"))
        for value, ratio in zip(found.values, found.ratios, strict=True):
            table.add_row(f"{value:g}", wording.number(ratio, 5))
        Console().print(table)
    if found.exponent is not None:
        say(f"It goes as {found.along}^{found.exponent:.2f}. A fitted rate is evidence, not proof.")
    say(f"{found.id}: the largest lhs/rhs found is {wording.number(found.ratio, 6)}")
    if found.upper is not None:
        say(f"  A certificate shows that none exceeds {wording.rounded(found.upper, math.ceil)}.")
    low, high = sorted((found.lhs, found.rhs))
    digits = wording.digits_apart(low, high, refuted=False, least=6)
    say(f"  left side   {wording.fraction(found.lhs, digits)}")
    say(f"  right side  {wording.fraction(found.rhs, digits)}")
    say("  The ratio is less than that of these sides by what rounding and chance could add.")
    say(f"  {found.method}; searched {wording.ranges(found.ranges)}")
    say(f"Written to {out}" if out else f"\n{found.instance}")


def show_privacy(found: Privacy, clients: int) -> None:
    from fedbound.sim.store.coverage import delta_warning

    say(f"Noise multiplier: {found.noise_multiplier:.12g}")
    shown = wording.guarantee(found.epsilon, found.delta, found.adjacency, found.accountant)
    say(f"Privacy: {shown}")
    for line in delta_warning(found.delta, clients) if found.noise_multiplier else ():
        say(line)


def show_audit(result: Audit) -> None:
    for line in wording.audit(result):
        say(line)

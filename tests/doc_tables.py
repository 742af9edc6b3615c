"""The docs' tables that come from the code. `python tests/doc_tables.py` rewrites them."""

import json
import re
from collections import Counter
from pathlib import Path

import typer

import fedbound
from fedbound import theory
from fedbound._cli import app
from fedbound.analysis.report.digest import by_kind
from fedbound.analysis.sweep.results import MEASURES, TEXTS
from fedbound.checks.judging.results import Result
from fedbound.checks.papers import FIRST_PAPER, library
from fedbound.sim.config.file import sections
from fedbound.sim.config.options import ScheduleTable
from fedbound.sim.config.protocol import CHOOSABLE, Protocol
from fedbound.sim.measure.catalogue import QUANTITIES
from fedbound.sim.measure.for_proofs import UNSTORED
from fedbound.sim.measure.quantity import Detail
from fedbound.theory.assumptions import Condition

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROOFS = json.loads((ROOT / "tests" / "library_proofs.json").read_text(encoding="utf-8"))


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |\n" for line in lines
    )


def ledger(name=FIRST_PAPER):
    rows = [(f"`{c.id}`", c.expected, f"`{c.statement}`") for c in fedbound.ledger(name).values()]
    return table(["Id", "Verdict", "Statement"], rows)


def findings(name=FIRST_PAPER):
    ids = {}
    for claim in fedbound.ledger(name).values():
        if claim.finding:
            ids.setdefault(claim.finding, []).append(f"`{claim.id}`")
    rows = [(", ".join(names), f.kind, prose(f.why), prose(f.repair)) for f, names in ids.items()]
    return table(["Id", "Kind", "Why", "Repair"], rows) if rows else ""


def prose(text):
    """Two of x* would otherwise put what is between them in italics."""
    return text.replace("*", "\\*")


def overview():
    def counts(claims):
        found = by_kind([Result.of(claim, claim.expected) for claim in claims])
        return Counter({kind: len(results) for kind, results in found.items()})

    kinds = counts(fedbound.ledger("all").values())
    rows = [
        (
            f"[{paper.title}](#{name})",
            f"`{name}`",
            *(str(own[k] or "") for k in kinds),
            str(sum(is_counted(claim.id) for claim in paper.claims) or ""),
        )
        for name, paper in library().items()
        for own in [counts(paper.claims)]
    ]
    return table(["Paper", "Name", *kinds, "Of those, proved"], rows)


def is_counted(name):
    """Whether all of it is proved for every d, and for its one size or a long list of them."""
    record, given = PROOFS.get(name), fedbound.ledger("all")[name].given
    if not record or record["left_out"] or "d" in given:
        return False
    return record["sizes"][-1] in ([None, 4], [12, 1], [given.get("T"), given.get("Q")])


def proofs():
    def reach(name, record):
        (T, Q), given = record["sizes"][-1], fedbound.ledger("all")[name].given
        if "Q" in given:
            rounds = "every T" if T is None else f"T {'=' if 'T' in given else '≤'} {T}"
            return f"{rounds}, with Q = {Q}" + (f" and d = {given['d']}" if "d" in given else "")
        if T is None:
            return f"every T, and Q ≤ {Q}"
        listed = {tuple(size) for size in record["sizes"]}
        due = [(t, q) for t in range(1, 13) for q in range(1, 5)]
        most = max(
            n for n in range(13) if all(one in listed for one in due if one[0] * one[1] <= n)
        )
        return f"T·Q ≤ {most}" + ", with Q ≤ 4" * (most > 4)

    def row(name, record):
        only = "; only " + ", ".join(record["left_out"]) if record["left_out"] else ""
        factors = [f"{k} × {v:g}" for k, v in record.get("constants", {}).items() if v != 1]
        step = record.get("step_factor") or 1
        return (
            f"`{name}`",
            reach(name, record) + only,
            ", ".join(factors),
            f"× {step:g}" * (step > 1),
        )

    header = ["Claim", "Proved for", "Terms can be", "Or the step limit"]
    return table(header, [row(*pair) for pair in PROOFS.items()])


def papers():
    def section(name, paper):
        parts = [f"### {name}\n", f"**{paper.title}.** {prose(paper.summary)}\n"]
        parts.append(f"What we read: {prose(paper.read)}\n")
        if name == FIRST_PAPER:
            return [*parts, "[The first paper](#the-first-paper) has its claims.\n"]
        return [*parts, findings(name), ledger(name)]

    return "\n".join(filter(None, (part for pair in library().items() for part in section(*pair))))


def commands():
    def row(name, command):
        flags = [p.opts[0] if p.opts[0][0] == "-" else p.opts[0].upper() for p in command.params]
        summary = " ".join(command.help.partition("\n\n")[0].split())
        return f"`{name}`", summary, ", ".join(f"`{flag}`" for flag in flags)

    rows = [row(*pair) for pair in typer.main.get_command(app).commands.items()]
    return table(["Command", "What it does", "Arguments and flags"], rows)


def assumptions():
    named = {name: getattr(theory, name) for name in theory.__all__}
    rows = [(f"`{name}`", a.statement) for name, a in named.items() if isinstance(a, Condition)]
    return table(["Name", "Meaning"], rows)


def quantities():
    def when(detail):
        return "path" if Detail.PATH in detail else "measured" if detail else "every"

    rows = [(f"`{name}`", q.table, when(q.detail), q.meaning) for name, q in QUANTITIES.items()]
    return table(["Name", "Table", "Rounds", "Meaning"], sorted(rows, key=lambda row: row[1]))


def vectors():
    rows = [
        (f"`{name}`", q.table.removesuffix("s").replace("drift", "step of a round"), q.meaning)
        for name, q in UNSTORED.items()
    ]
    return table(["Name", "For each", "Meaning"], rows)


def sweep_columns():
    rows = [(f"`{name}`", meaning) for name, meaning in (MEASURES | TEXTS).items()]
    return table(["Column", "Meaning"], rows)


def keys(schema):
    def default(field):
        if field in [Protocol.model_fields[key] for key in CHOOSABLE]:
            return "[chosen](#the-defaults) on data"
        if field.is_required():
            return "required"
        return "" if field.default is None else f"`{str(field.default).lower()}`"

    def choices(field):
        values = [v for v in getattr(field.annotation, "__args__", ()) if isinstance(v, str)]
        return " or ".join(f"`{value}`" for value in values) + ": " if values else ""

    fields = {key: f for key, f in schema.model_fields.items() if f.description}
    rows = [(f"`{key}`", default(f), choices(f) + f.description) for key, f in fields.items()]
    return table(["Key", "Default", "Meaning"], rows)


def config():
    titled = {f"`[{name}]`" if name else "Top level": schema for name, schema in sections()}
    return "\n".join(f"### {title}\n\n{keys(schema)}" for title, schema in titled.items())


def schedule():
    return keys(ScheduleTable)


def regenerated(text):
    return re.sub(
        r"(?s)<!-- table: (\w+) -->\n.*?<!-- end -->",
        lambda m: f"<!-- table: {m[1]} -->\n{globals()[m[1]]()}<!-- end -->",
        text,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text(encoding="utf-8")), encoding="utf-8")

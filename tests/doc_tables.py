"""The docs' tables that come from the code. `python tests/doc_tables.py` rewrites them."""

import re
from pathlib import Path

import fedbound
from fedbound import theory
from fedbound.analysis.sweep.results import MEASURES, TEXTS
from fedbound.sim.config.file import sections
from fedbound.sim.config.options import ScheduleTable
from fedbound.sim.measure.catalogue import QUANTITIES, VECTORS
from fedbound.sim.measure.quantity import Detail
from fedbound.theory.assumptions import Condition

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |\n" for line in lines
    )


def ledger():
    rows = [(f"`{c.id}`", c.expected, f"`{c.statement}`") for c in fedbound.LEDGER.values()]
    return table(["Id", "Verdict", "Statement"], rows)


def findings():
    ids = {}
    for claim in fedbound.LEDGER.values():
        if claim.finding:
            ids.setdefault(claim.finding, []).append(f"`{claim.id}`")
    rows = [(", ".join(names), f.kind, f.why, f.repair) for f, names in ids.items()]
    return table(["Id", "Kind", "Why", "Repair"], rows)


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
    rows = [(f"`{name}`", q.table.removesuffix("s"), q.meaning) for name, q in VECTORS.items()]
    return table(["Name", "For each", "Meaning"], rows)


def sweep_columns():
    rows = [(f"`{name}`", meaning) for name, meaning in (MEASURES | TEXTS).items()]
    return table(["Column", "Meaning"], rows)


def keys(schema):
    def default(field):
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

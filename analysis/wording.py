"""Numbers and results in words, the same in the report and in the terminal."""

import math
from fractions import Fraction

from fedbound.checks.results import Result, Verdicts
from fedbound.sim.folder import Summary

FINDINGS = {
    "slip": "A probable slip of typesetting or transcription",
    "gap": "A gap in the proof",
    "false conclusion": "A false conclusion",
    "says nothing": "True, but it says nothing",
}


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    value = float(f"{value:.12g}")  # or two sides that differ by rounding could print differently
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e7 else f"{value + 0.0:.{digits}g}"


def fraction(value: float) -> str:
    """Six digits, after the fraction with a small denominator that the value is, if it is one."""
    near = Fraction(value).limit_denominator(10_000)
    if near.denominator > 1 and math.isclose(near, value, rel_tol=1e-13):
        return f"{near} = {number(value, 6)}"
    return number(value, 6)


def note(result: Result) -> str:
    """What a reader needs beside the verdict."""
    parts = [result.reason]
    if result.verdict == "holds" and result.equality:
        parts.append("as an equality")
    elif result.verdict == "holds" and result.tightness is not None:
        parts.append(f"tightness {number(result.tightness, 3)}")
    elif result.verdict == "holds" and result.slack is not None:
        parts.append(f"slack {number(result.slack, 2)}")
    elif result.verdict == "refuted" and result.finding:
        parts.append(result.finding.kind)
    if result.estimated_constants:
        parts.append("estimated constants")
    return "; ".join(filter(None, parts))


def headline(verdicts: Verdicts) -> str:
    total, found = len(verdicts.claims), [result.verdict for result in verdicts.claims]
    counts = ", ".join(f"{found.count(verdict)} {verdict}" for verdict in dict.fromkeys(found))
    text = f"{total} claim{'s' * (total != 1)}: {counts.replace('holds', 'holding')}."
    if surprises := verdicts.surprises:
        return f"{text} Not as expected: {', '.join(result.id for result in surprises)}."
    if verdicts.kind == "search":
        return f"{text} Every verdict is the expected one."
    return f"{text} No claim that should hold is refuted."


def privacy(summary: Summary) -> str:
    if summary.epsilon is None:
        return "not private" if summary.rounds_done else "unknown: the run did not finish"
    # Rounded up, so that what is shown is never less than what was spent.
    unit = 10.0 ** (math.floor(math.log10(summary.epsilon or 1)) - 3)
    shown = number(math.ceil(summary.epsilon / unit) * unit)
    return (
        f"ε = {shown} at δ = {summary.delta:g} "
        f"({summary.adjacency}; {summary.accountant} accountant)"
    )

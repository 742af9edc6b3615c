"""Numbers and results in words, the same in the report and in the terminal."""

import math
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING

from fedbound.checks.judging.results import Result, Verdicts
from fedbound.checks.privacy.audit.result import Audit, Finding

if TYPE_CHECKING:  # it loads pandas, which most commands do without
    from fedbound.sim.store.folder import Summary

FINDINGS = {
    "slip": "A probable slip of typesetting or transcription",
    "gap": "A gap in the proof",
    "false conclusion": "A false conclusion",
    "says nothing": "True, but it says nothing",
}
SCORE_NAMES = {
    "loss": "loss",
    "perplexity": "perplexity",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "r2": "R²",
}
_CONFIRMATIONS = {
    "ball arithmetic": "Confirmed by a rerun in rigorous ball arithmetic.",
    "ball arithmetic on some paths": "Confirmed by rerunning every path with perturbed rounding, "
    "and some of them in rigorous ball arithmetic.",
    "perturbation": "Confirmed by reruns with every operation's rounding perturbed; ball "
    "arithmetic does not reach this instance, or the claim's own code cannot run on intervals.",
    "rounding allowance": "The gap exceeds a bound on the stored run's rounding; it was not rerun.",
}
# The field's name for each option, by how it begins in a stored algorithm's name.
_ALGORITHMS = {
    "control_variates": "SCAFFOLD",
    "error_compensation": "EF21",
    "error_feedback": "EF14",
    "server_momentum": "FedAvgM",
    "server_optimizer = adam": "FedAdam",
    "server_optimizer = kingma-ba": "FedAdam with bias correction",
    "clip_quantile": "DP-FedAvg with adaptive clipping",
}
_NORMEC = "error_compensation", "bound = normalize", "server_optimizer = normalized"
_USERS_ALGORITHM = re.compile(r"(?:^|, )([^=,]+) [0-9a-f]{12}(?:$|;)")  # its name, then a hash
_SURE_DIGITS, _ALL_DIGITS = 12, 17  # of a float64: those that rounding leaves alone, and all
_GREEK = {"eta": "η", "sigma": "σ", "zeta": "ζ", "mu": "μ", "lam": "λ", "kappa": "κ", "inf": "∞"}
_SPELT_OUT = re.compile(rf"\b(?:{'|'.join(_GREEK)})(?=(?:_[lg]|_star)?\b)|(?<=\w)_star\b")


def spelt(text: str) -> str:
    """With the settings' symbols for their names in `s`: η_l for eta_l, and ζ* for zeta_star."""
    return _SPELT_OUT.sub(lambda name: _GREEK.get(name[0], "*"), text)


def settings(values: Mapping[str, float]) -> str:
    return ", ".join(f"{spelt(name)} = {number(value)}" for name, value in values.items())


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    if digits <= _SURE_DIGITS:  # or two sides that differ by rounding could print differently
        value = float(f"{value:.{_SURE_DIGITS}g}")
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e7 else f"{value + 0.0:.{digits}g}"


def fraction(value: float, digits: int = 6) -> str:
    """Write the value, after the fraction with a small denominator that it is, if it is one."""
    near = Fraction(value).limit_denominator(10_000)
    if near.denominator > 1 and math.isclose(near, value, rel_tol=min(1e-13, 10.0**-digits)):
        return f"{near} = {number(value, digits)}"
    return number(value, digits)


def digits_apart(lhs: float, rhs: float, refuted: bool, least: int) -> int:
    """Return the fewest digits, from `least`, that show two sides to differ.

    Unless they refute a claim, a left side that is the larger, or that differs only in the digits
    that rounding reaches, is the same as the right for all we know, and gets no more digits.
    """
    most = _ALL_DIGITS if refuted else _SURE_DIGITS if lhs < rhs else least
    apart = (k for k in range(least, most + 1) if number(lhs, k) != number(rhs, k))
    return next(apart, least)


def sides(result: Result, least: int, write: Callable[[float, int], str] = number) -> list[str]:
    """Write a result's left and right side, with `least` digits or as many as tell them apart."""
    lhs, rhs, refuted = result.lhs, result.rhs, result.verdict == "refuted"
    if lhs is not None and rhs is not None and (refuted or not result.equality):
        least = digits_apart(lhs, rhs, refuted, least)
    return ["" if side is None else write(side, least) for side in (lhs, rhs)]


def algorithm(stored: str) -> str:
    """Return the field's name for an algorithm, such as "EF21".

    `stored` lists its options, as in `Result.algorithm`: "error_compensation = 1.0". It is empty
    for DP-FedAvg. Options that have no name of their own make a variant of that.
    """
    options = stored.split(", ")

    def has(option: str) -> bool:
        return any(one.startswith(option) for one in options)

    names = [name for option, name in _ALGORITHMS.items() if has(option)]
    if all(map(has, _NORMEC)):
        names[names.index("EF21")] = "α-NormEC"
    plain = "a variant of DP-FedAvg" if stored else "DP-FedAvg"
    return " + ".join(_USERS_ALGORITHM.findall(stored) + names) or plain


def confirmed(confirmation: str, method: str | None) -> str:
    """Say how a refutation was confirmed, from those two fields of its `Result` or `Reading`."""
    said = [_CONFIRMATIONS.get(confirmation, confirmation)] if confirmation else []
    if (method or "").startswith(("sampled", "an attack")):
        said.insert(0, "The refutation is statistical.")
    elif method == "fitted rate":
        said.insert(0, "A fitted rate is evidence, not proof.")
    return " ".join(said) or "Computed in floating point; no confirming rerun is on record."


def score(name: str, value: float | None) -> str:
    if value is None or name.endswith(("loss", "perplexity")):
        return number(value)
    return f"{value:.1%}" if name.endswith("accuracy") else f"{round(value, 3) + 0.0:.3f}"


def held_out(summary: "Summary") -> str:
    """The test scores, each beside its baseline. Empty if there are none."""
    found, baseline = summary.scores, summary.baseline
    parts = [
        f"{SCORE_NAMES[name]} {score(key, found[key])}"
        + (f" ({score(key, baseline[key])})" if key in baseline else "")
        for name in SCORE_NAMES
        if (key := f"test_{name}") in found
    ]
    return ", ".join(parts) + "; in brackets, the best constant's" * bool(parts and baseline)


def note(result: Result, ratio: bool = True) -> str:
    """What a reader needs beside the verdict. Without `ratio`, that is shown elsewhere."""
    parts = [result.reason]
    if result.verdict == "holds" and result.equality:
        parts.append("as an equality")
    elif result.verdict == "holds" and result.tightness is not None:
        parts.append(f"tightness {number(result.tightness, 3)}" * ratio)
    elif result.verdict == "holds" and result.slack is not None:
        parts.append(f"slack {number(result.slack, 2)}")
    elif result.verdict == "refuted" and result.finding:
        parts.append(result.finding.kind)
    if result.estimated_constants:
        parts.append("estimated constants")
    return "; ".join(filter(None, parts))


def label(result: Result) -> str:
    """Return the verdict as a reader sees it: "proved" where a certificate covers all of it."""
    return "proved" if result.verdict == "holds" and result.proved else result.verdict


def basis(result: Result) -> str:
    """Say what a claim that stood up to a search rests on. It is empty for any other verdict.

    A result of checking a stored run is neither proved nor searched, so this is not for those.
    """
    if result.verdict not in ("holds", "vacuous"):
        return ""
    return "proved" if result.proved else "partly proved" if result.proof_scope else "only searched"


def proof(result: Result) -> str:
    """Say which part of a claim has an exact certificate. It is empty if none has."""
    if not result.proof_scope:
        return ""
    if result.proved:
        return f"Proved {result.proof_scope}."
    return f"Part of it is proved: {result.proof_scope}. The rest was only searched."


def span(low: float, high: float) -> str:
    ends = (f"{v:,.0f}" if 1 <= v < 1e5 and v % 1 == 0 else f"{v:.2g}" for v in (low, high))
    return " to ".join(dict.fromkeys(ends))


def ranges(covered: Mapping[str, tuple[float, float]]) -> str:
    return ", ".join(f"{name} {span(*ends)}" for name, ends in covered.items())


def counted(results: list[Result]) -> str:
    """Count the verdicts. If any claim that holds has a proof, count those by what they rest on."""
    total, found = len(results), list[str](result.verdict for result in results)
    if any(r.verdict == "holds" and r.proof_scope for r in results):
        found = [basis(r) if r.verdict == "holds" else r.verdict for r in results]
        found = [kind.replace("only", "holding but only") for kind in found]
    counts = ", ".join(f"{found.count(verdict)} {verdict}" for verdict in dict.fromkeys(found))
    return f"{total} claim{'s' * (total != 1)}: {counts.replace('holds', 'holding')}."


def headline(verdicts: Verdicts) -> str:
    text = counted(verdicts.claims)
    if surprises := verdicts.surprises:
        return f"{text} Not as expected: {', '.join(result.id for result in surprises)}."
    if verdicts.kind == "search":
        return f"{text} Every verdict is the expected one."
    return f"{text} No claim that should hold is refuted."


def rounded(value: float, toward: Callable[[float], int]) -> str:
    """Four digits. An ε that was spent is rounded up, and one that was proven down."""
    unit = 10.0 ** (math.floor(math.log10(value or 1)) - 3)
    return number(toward(value / unit) * unit)


def guarantee(epsilon: float | None, delta: float, adjacency: str, accountant: str) -> str:
    """The one way in which an ε is shown: never without what it means."""
    if epsilon is None or math.isinf(epsilon):
        return "not private"
    shown = rounded(epsilon, math.ceil)
    return f"ε = {shown} at δ = {delta:g} ({adjacency}; {accountant} accountant)"


def privacy(summary: "Summary") -> str:
    if not summary.rounds_done:
        return "unknown: the run did not finish"
    text = guarantee(summary.epsilon, summary.delta, summary.adjacency, summary.accountant)
    if summary.target_epsilon is not None:
        text += f", by σ = {summary.noise_multiplier:g} for a target of {summary.target_epsilon:g}"
    if summary.epsilon is not None and not summary.secret_noise:
        text += ", as a simulation"
    return text


def audit(result: Audit, listed: bool = True) -> list[str]:
    """Return an audit in words, if `listed` with a line for each family of probes."""
    claimed = guarantee(result.epsilon_claimed, result.delta, result.adjacency, result.accountant)
    lines = [
        f"Claimed: {claimed}",
        f"Audited: ε ≥ {rounded(result.epsilon_lower, math.floor)} at that δ, with "
        f"{result.confidence:.1%} confidence, from {result.trials:,} trials a side",
        *(f"Note: {note}" for note in result.notes),
        *(f"Family “{one.family}”: {_finding(one)}" for one in result.families if listed),
    ]
    if not result.violated:
        return [
            *lines,
            "No violation found. This is evidence, not proof: so many trials would probably show "
            f"noise that is {result.resolution:.0%} too low."
            + " Heavy noise hides other faults: audit the same code with a multiplier near 1 too."
            * (result.noise_multiplier > 3 and result.rounds is None),
        ]
    return [*lines, f"VIOLATED, by {_attack(result)}."]


def _finding(one: Finding) -> str:
    if one.result == "violated":
        return f"violated, by {_attack(one)}"
    return one.result + f", since {one.probe}" * (one.result == "skipped")


def _attack(one: Audit | Finding) -> str:
    if not one.hit_rate:  # a sampler's fault is seen, and takes no attack
        return one.probe
    group = f" in each of {one.planted_clients} clients" * (one.planted_clients > 1)
    return (
        f"{one.probe}{group}: an attack is right at least {one.hit_rate:.2%} of the time with at "
        f"most {one.false_alarm_rate:.2%} false alarms, where the claim allows "
        f"{one.allowed_hit_rate:.2%}"
    )


def interval(value: float, margin: float, sign: str = "") -> str:
    """To the margin's first two digits. Without a margin, to four of its own."""
    if not margin > 1e-9 * abs(value):
        return "" if math.isnan(value) else f"{round(value, 12) + 0.0:{sign}.4g}"
    digits = max(0, 1 - math.floor(math.log10(margin)))
    return f"{value:{sign}.{digits}f} ± {margin:.{digits}f}"

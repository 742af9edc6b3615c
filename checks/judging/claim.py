"""How a claim is declared. Search, run checks, pytest, the report and the docs all read this."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Literal, get_args

from fedbound.checks.judging.evidence import Measurements
from fedbound.checks.judging.given import Given, checked, conditions, seen
from fedbound.checks.judging.subject import AnyAlgorithm, Subject, subject_of
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.measure.quantity import Quantity
from fedbound.theory.assumptions import Condition, StepLimit
from fedbound.theory.setting import Real, Setting, Terms

Expected = Literal["holds", "refuted", "vacuous"]
Verdict = Literal["holds", "refuted", "vacuous", "inconclusive", "out-of-scope", "error"]
Scope = Literal["client", "round", "run"]
Start = Literal["first", "any"]
FindingKind = Literal["slip", "gap", "false conclusion", "says nothing"]
ASSUMPTION_RAISED = "its assumption"  # how that error's message starts


class ClaimError(Exception):
    """The claim's own code raised, or gave something that is not a finite number."""


@dataclass(frozen=True)
class Comparison:
    """Two sides, as `at_most` and `equal` build them."""

    lhs: Real
    rhs: Terms
    equality: bool
    where: Real = True
    trivial: Real = None
    swing: Real = 0
    averaged: bool = False  # whether a side was made with `m.expected`


def _terms(rhs: Real) -> Terms:
    return Terms(rhs) if isinstance(rhs, dict) else Terms(bound=rhs)


def at_most(
    lhs: Real, rhs: Real, *, where: Real = True, trivial: Real = None, swing: Real = 0
) -> Comparison:
    """State that lhs ≤ rhs. A claim returns this, or `equal`.

    Args:
        lhs: The left side: a number, or an array with the measurements' four axes.
        rhs: The right side, or a dict of named terms that add up to it.
        where: The cases that the claim is about. In an expectation, it conditions on them.
        trivial: A bound that needs no proof. A claim that never beats it is vacuous.
        swing: The width of the range of lhs − rhs in one draw. It is trusted, and lets a sample
            refute an expectation for which no range can be proved.
    """
    return Comparison(lhs, _terms(rhs), False, where, trivial, swing)


def equal(lhs: Real, rhs: Real, *, where: Real = True, swing: Real = 0) -> Comparison:
    """State that lhs = rhs. A claim returns this, or `at_most`.

    Args:
        lhs: The left side: a number, or an array with the measurements' four axes.
        rhs: The right side, or a dict of named terms that add up to it.
        where: The cases that the claim is about. In an expectation, it conditions on them.
        swing: The width of the range of lhs − rhs in one draw, as in `at_most`.
    """
    return Comparison(lhs, _terms(rhs), True, where, None, swing)


Compare = Callable[[Measurements, Setting], Comparison]


@dataclass(frozen=True)
class Finding:
    """What it means that a printed statement fails or says nothing, and how to mend it."""

    kind: FindingKind
    why: str
    repair: str


@dataclass(frozen=True)
class PrivacyReading:
    """The mechanism that a privacy claim is about, and the accountant that it relies on."""

    sampling: Literal["poisson", "fixed"]
    accounted_as: Literal["poisson", "fixed"] = "poisson"
    realised_divisor: bool = False


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A statement about the protocol that can be tested.

    Declare one with `claim`, whose arguments are its fields. Make a variant of another with
    `dataclasses.replace`.

    Attributes:
        statement: The claim in words or symbols, from its function's docstring.
        compare: That function, of the measurements `m` and the setting `s`.
    """

    id: str
    statement: str
    compare: Compare
    per: Scope
    expectation: bool
    assumes: tuple[Condition, ...]
    expected: Expected
    source: str
    rests_on: tuple[str, ...] = ()
    finding: Finding | None = None
    hides_constant: bool = False  # the right side is the bracket of an O(·)
    start: Start = "first"  # the algorithm's state in round 1: as `init` gives it, or any at all
    privacy: PrivacyReading | None = None  # if so, the procedure is "attack"
    procedure: str | None = None  # one of checks/procedures.py, which decides in place of `compare`
    algorithm: Subject = field(default_factory=Subject)
    quantities: tuple[Quantity, ...] = ()  # the user's own that it can read
    given: Given = field(default_factory=dict, hash=False)
    paper: str = ""  # the name of the library's paper that it belongs to

    def unmet(self, setting: Setting) -> str | None:
        """The assumptions that the setting fails, in words; None if it meets them all."""
        if another := self.algorithm.failure(setting.algorithm, setting.options):
            return another
        if self.algorithm.name and (reason := self.algorithm.shortage(setting)):
            return reason
        s = seen(self.given, setting)
        failures = [a.failure(s) for a in self._fixed]
        if not any(failures):  # the others may count on those
            top = self.algorithm.at_peak(s)
            failures = [_failure(a, top if isinstance(a, StepLimit) else s) for a in self.assumes]
        return "; ".join(filter(None, failures)) or None

    def unmet_start(self, config: Config) -> str | None:
        """Return why the config's first state is outside the claim; None if it is within it."""
        if self.start == "first" and config.objective and config.objective.states:
            return (
                "it is about runs from the algorithm's own first state, and this one starts from "
                'objective.states; a claim with start="any" covers those'
            )
        return None

    def sides(self, m: Measurements, setting: Setting) -> Comparison:
        """Run the claim's function, with the constants that `given` fixes in the setting."""
        try:
            return self.compare(m, seen(self.given, setting))
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error})") from error

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """All that an instance must meet: what `given` fixes, and then the assumptions."""
        return *self._fixed, *self.assumes

    @cached_property
    def _fixed(self) -> list[Condition]:
        return [*conditions(self.given)]


def claim(
    id: str,
    *,
    per: Scope = "round",
    expectation: bool = False,
    assumes: Iterable[Condition] = (),
    expected: Expected = "holds",
    source: str = "",
    rests_on: Iterable[str] = (),
    algorithm: AnyAlgorithm | None = None,
    quantities: Iterable[Quantity] = (),
    given: Given | None = None,
    hides_constant: bool = False,
    start: Start = "first",
) -> Callable[[Compare], Claim]:
    """Declare a claim: a function of (measurements, setting) that returns `at_most` or `equal`.

    The function's docstring is the statement. docs/claims.md has examples.

    Args:
        id: Its name in verdicts and on the command line.
        per: Whether it is about each "client" of a cohort, each "round", or the mean over a "run".
        expectation: Whether it holds on average, and not on every path. The average is given the
            round's start, or for a run given its first model.
        assumes: Assumptions and step limits, such as those of `fedbound.theory`.
        expected: "holds", "refuted" or "vacuous". It is only compared with the computed verdict.
        source: Where it is stated, for the report.
        rests_on: The ids of the claims that its proof uses, for the report.
        algorithm: What it is about, if not DP-FedAvg: an `Algorithm`, "file.py:name", or a dict of
            options of [protocol], in which a number may be `Between` two limits.
        quantities: Quantities of your own that it reads, besides those above it in its file.
        given: Settings that it fixes, by their names in `s`.
        hides_constant: Whether the right side is the bracket of an O(·).
        start: The state of the algorithm as the first round starts. With "first" it is what the
            rules' `init` and any warm start give. With "any" the claim is about every state of
            the server and of each client, which its `where` may narrow. That suits a Lyapunov
            inequality for one round, which can then be summed over a run.

    Returns:
        A decorator that turns the function into a `Claim`.
    """
    if not isinstance(id, str) or not re.fullmatch(r"[^,\s][^,\n]{0,99}", id):
        raise InputError('a claim needs an id of 1 to 100 characters, no comma: @claim("my-id").')
    choices = ("per", per, Scope), ("expected", expected, Expected), ("start", start, Start)
    for name, value, allowed in choices:
        if value not in get_args(allowed):
            raise InputError(f"claim {id}: {name} is {value!r}; use one of {get_args(allowed)}.")
    assumed = tuple(assumes)
    if not all(isinstance(condition, Condition) for condition in assumed):
        raise InputError(f"claim {id}: assumes should list fedbound.theory's assumptions.")

    listed = tuple(quantities)
    if not all(isinstance(q, Quantity) for q in listed):
        raise InputError(f"claim {id}: quantities should list functions declared with @quantity.")

    def declare(compare: Compare) -> Claim:
        code, known = getattr(compare, "__code__", None), getattr(compare, "__globals__", {})
        nearby = (q for q in known.values() if isinstance(q, Quantity))
        own = {q.name: q for q in nearby if code and q.name in _names(code)}
        try:
            fixed, keys = checked({} if given is None else given), algorithm
            if "momentum" in fixed:
                keys = keys if isinstance(keys, Mapping) else {"algorithm": keys}
                keys = {**keys, "server_momentum": fixed["momentum"]}
            subject = subject_of(keys, Path(code.co_filename if code else "").parent)
        except InputError as error:
            raise InputError(f"claim {id}: {error}") from error
        return Claim(
            algorithm=subject,
            quantities=tuple((own | {q.name: q for q in listed}).values()),
            id=id,
            statement=" ".join((inspect.getdoc(compare) or "").split()),
            compare=compare,
            per=per,
            expectation=expectation,
            assumes=assumed,
            given=fixed,
            hides_constant=hides_constant,
            start=start,
            expected=expected,
            source=source,
            rests_on=tuple(rests_on),
        )

    return declare


def _failure(condition: Condition, s: Setting) -> str | None:
    try:
        return condition.failure(s)
    except (Exception, SystemExit) as error:
        what = f"{type(error).__name__}: {error}"
        raise ClaimError(f"{ASSUMPTION_RAISED} “{condition.statement}” raised {what}") from error


def _names(code: CodeType) -> set[str]:
    """The attributes and globals that a function names, in its inner functions too."""
    return {*code.co_names}.union(*(_names(c) for c in code.co_consts if isinstance(c, CodeType)))

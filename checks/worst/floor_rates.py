"""Judging an O(·) claim at a bias floor, where a run stays however long it is.

Run n has n² times the rounds, and steps that are n times shorter or stay as they are. Most of those
runs are far too long to make. Since the model stays at the floor, a few rounds stand for all, while
the claim reads the whole run's T. One long run checks that they do.

n goes up to 2²⁴. The long run must keep half of the predicted ratio, any state must have settled,
and the model must not drift in its second half. So a floor from which error feedback escapes later
refutes nothing.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.observed import Observed
from fedbound.checks.experiments.verifier import Measured, Verifier
from fedbound.checks.judging.claim import Claim, ClaimError
from fedbound.checks.judging.evidence import Evidence, Measurements, OutOfScope
from fedbound.checks.judging.given import NO_CLIP, seen
from fedbound.checks.judging.judge import Reading, read
from fedbound.checks.judging.lazy import Lazy
from fedbound.checks.judging.sides import evaluate
from fedbound.checks.judging.tally import tally
from fedbound.checks.search.search import Judged
from fedbound.checks.worst.floors import at_floor
from fedbound.checks.worst.largest import ratio_of
from fedbound.checks.worst.rates import fitted_power, ratios_in_words
from fedbound.sim.algorithm.user.contents import names_in
from fedbound.sim.config.assemble import own_algorithm
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.theory.assumptions import StepLimit
from fedbound.theory.setting import Setting

_FACTORS = [4**k for k in range(13)]
_FEW_ROUNDS, _MANY_ROUNDS, _LONG_RUN = 4, 256, 2  # the last is the place of its factor
_UNBOUNDED = 50  # the least last ratio, and the least that it must have grown by
_LEAST_POWER, _STEADY = 0.05, 0.7  # of T in the ratio's last step, and that over the fitted one
# A few rounds cannot stand for a sum over all, and a sum inside a max does not show in the sides.
_SUMS = {"sum", "nansum", "fsum", "cumsum", "prod", "cumprod", "einsum", "reduce", "accumulate"}
_STEPS = {"eta_l": "local_lr", "eta_g": "server_lr"}


class Family(NamedTuple):
    """Which step falls along a sequence, if any, and whether S follows η_l."""

    falling: str | None
    clip_follows: bool = True


_FAMILIES = Family("eta_l"), Family("eta_l", False), Family(None), Family("eta_g")


class Run(NamedTuple):
    """One of a sequence, with the claim as it reads on some of its rounds."""

    config: Config
    verifier: Verifier
    measured: Measured
    reading: Reading


def along_floor(claim: Claim, config: Config) -> Reading:
    """Return the last reading of a sequence that breaks the claim; else the config's own, as kept.

    The config's start must be near a floor.
    """
    first = Verifier(claim).first_look(Experiment(config))[1]
    for family, ratio in _far_ratios(claim, config).items():
        with suppress(OutOfScope, ClaimError):
            if ratio >= _UNBOUNDED / 2 and (broken := _sequence(claim, config, family)):
                return broken
    reason = "one instance can break an O(·) only from a bias floor, and this one does not"
    return replace(first, outcome="kept", method="sequence", tightness=None, reason=reason)


def first_unbounded(claim: Claim, floors: Iterable[Config], bounded: list[float]) -> Judged | None:
    """Return the first of some rough floors at which the claim is broken.

    `bounded` gets the last ratio of each sequence that is plainly within some constant.
    """
    for rough in floors:
        with suppress(OutOfScope, ClaimError, InputError):
            ratios = _far_ratios(claim, rough).values()
            bounded += (low := [ratio for ratio in ratios if ratio < _UNBOUNDED / 2])
            floor = at_floor(rough) if len(low) < len(ratios) else None
            if floor and (reading := along_floor(claim, floor.config)).outcome == "broken":
                return Judged(floor.config, reading)
    return None


def _far_ratios(claim: Claim, config: Config) -> dict[Family, float]:
    """Return lhs/rhs for each sequence's longest run, if that stays where the config starts."""
    ratios = {}
    may_add_rounds = not _SUMS.isdisjoint(names_in(claim.compare))
    for family in _FAMILIES if _is_the_same_in_every_round(config) and not may_add_rounds else ():
        with suppress(OutOfScope, ClaimError):
            longest = _member(claim, config, family, _FACTORS[-1])
            ratios[family] = ratio_of(_run(claim, longest, 1).reading)
    return ratios


def _is_the_same_in_every_round(config: Config) -> bool:
    protocol, own = config.protocol, own_algorithm(config.protocol)
    timed = own and (own.reads_round or own.spans_the_run)
    in_turn = protocol.sampler in ("cyclic", "groups", "turns")
    return not (timed or protocol.schedules or in_turn)


def _sequence(claim: Claim, config: Config, family: Family) -> Reading | None:
    runs, usual_steps = [], []
    for n in _FACTORS:
        if (floor := at_floor(_member(claim, config, family, n))) is None:
            return None
        config = config.model_copy(update={"objective": floor.config.objective})
        usual_steps.append(floor.usual_step)
        runs.append(_run(claim, _member(claim, config, family, n), _FEW_ROUNDS))
    last = runs[-1].verifier.confirmed([runs[-1].measured], always=True, bet=False)
    readings = [*(run.reading for run in runs[:-1]), last]
    rounds, ratios = [run.config.protocol.rounds for run in runs], [*map(ratio_of, readings)]
    power, last_power = fitted_power(rounds, ratios), fitted_power(rounds[-2:], ratios[-2:])
    grows = ratios[-1] >= _UNBOUNDED * max(ratios[0], 1)
    if not (grows and last_power >= max(_LEAST_POWER, _STEADY * power)):
        return None
    if _counts_rounds(runs[_LONG_RUN]) or not _stays(
        claim, runs[_LONG_RUN], usual_steps[_LONG_RUN]
    ):
        return None
    rows = [
        {"n": n, "rounds": p.rounds, "local_lr": p.local_lr, "server_lr": p.server_lr}
        | {"clip_norm": p.clip_norm, "lhs": reading.lhs, "rhs": reading.rhs}
        for n, p, reading in zip(_FACTORS, (r.config.protocol for r in runs), readings, strict=True)
    ]
    shown = ratios_in_words("T", rounds[:: len(rounds) // 3], ratios[:: len(rounds) // 3])
    reason = f"at a bias floor, lhs/rhs is {shown}; a few rounds stand for each of those runs"
    changes: dict[str, Any] = {"outcome": "broken", "method": "sequence", "score": 1.0}
    return replace(last, **changes, sequence=rows, reason=reason)


def _member(claim: Claim, config: Config, family: Family, n: int) -> Config:
    """Return run n of a sequence, with its steps within the claim's limits for so many rounds."""
    base = config.protocol
    config = _with(config, rounds=base.rounds * n**2)
    s = seen(claim.given, _setting(config))
    for symbol, key in _STEPS.items():
        limits = [a for a in claim.assumes if isinstance(a, StepLimit) and a.symbol == symbol]
        wanted = getattr(base, key) / (n if family.falling == symbol else 1)
        try:
            allowed = [float(a.limit(s)) for a in limits] + [wanted] * (
                not any(a.exactly for a in limits)
            )
        except (ArithmeticError, MemoryError, TypeError):
            raise OutOfScope("a step limit has no value at this floor") from None
        s = s.with_values(**{symbol: min(allowed)})
    follows = family.clip_follows and base.clip_norm < NO_CLIP
    clip_norm = base.clip_norm * (s.eta_l / base.local_lr if follows else 1)
    return _with(config, local_lr=s.eta_l, server_lr=s.eta_g, clip_norm=clip_norm)


def _with(config: Config, **changes: float) -> Config:
    return config.model_copy(update={"protocol": config.protocol.model_copy(update=changes)})


def _setting(config: Config) -> Setting:
    """Return the whole run's setting, with a float for T, so that no claim can loop over it.

    The accountant cannot compose so many sampled rounds, so ε is then unknown.
    """
    s = Experiment(config).setting.with_values(T=float(config.protocol.rounds))
    return s if s.P == s.N else s.with_values(epsilon=math.inf)


def _run(claim: Claim, config: Config, most_rounds: int) -> Run:
    whole = _setting(config)
    if unmet := claim.unmet(whole):
        raise OutOfScope(unmet)
    compare = partial(_as_if, claim, seen(claim.given, whole))
    verifier = Verifier(replace(claim, compare=compare, assumes=()))
    short = _with(config, rounds=min(config.protocol.rounds, most_rounds))
    return Run(config, verifier, *verifier.first_look(Experiment(short)))


def _as_if(claim: Claim, whole: Setting, m: Measurements, s: Setting) -> Any:
    return claim.compare(m, replace(s, T=whole.T, derived=whole.derived))


def _counts_rounds(run: Run) -> bool:
    """Return whether the sides change when each round is listed twice, as a sum over them does."""
    claim, evidence = run.verifier.claim, run.measured.evidence
    twice = replace(
        evidence,
        values=Lazy(evidence.values, lambda name: evidence.values[name].repeat(2, -3)),
        present=evidence.present.repeat(2, 1),
        measured_rounds=evidence.measured_rounds.repeat(2),
    )
    one, other = (
        read(tally(claim, e, evaluate(claim, e, False), False)) for e in (evidence, twice)
    )
    return not np.allclose([one.lhs, one.rhs], [other.lhs, other.rhs], 1e-9, 0)


def _stays(claim: Claim, short: Run, usual_step: float) -> bool:
    """Return whether many rounds give about the sides that a few gave, and settle every state.

    The floor is that of the first round. A state may grow and carry the model off later, or may
    settle at a value that cancels the bias, as error feedback's does.
    """
    long = _run(claim, short.config, _MANY_ROUNDS)
    if not (ratio_of(long.reading) >= ratio_of(short.reading) / 2):
        return False
    evidence = long.measured.evidence
    names = [name for name in evidence.values if name.startswith(("server_", "client_"))]
    if names and _drifts(long.measured.observed, usual_step):
        return False
    return all(_is_settled(evidence, name) for name in names)


def _drifts(observed: Observed, usual_step: float) -> bool:
    """Return whether the mean step in a run's second half is not 0, or may not be small."""
    rounds = observed.settings[0].T
    steps = observed.moved(after=rounds // 2)[0] / (rounds - rounds // 2)
    drift = np.linalg.norm(np.average(steps, 0, observed.weights[0]))
    chance = 4 * (steps.var(0).sum() / len(steps)) ** 0.5
    return bool(drift > chance + 1e-6 * usual_step or drift + chance > usual_step / 4)


def _is_settled(evidence: Evidence, name: str) -> bool:
    """Compare a state's mean size in the second quarter of a run with that in the last."""
    values = evidence.values[name]
    sizes = np.linalg.norm(values, axis=0) if evidence.declared[name].vector else values
    quarters = np.array_split(np.nan_to_num(sizes).sum((2, 3)), 4, 1)
    change = quarters[3].mean(1) - quarters[1].mean(1)
    chance = 4 * change.std() / len(change) ** 0.5
    return bool(abs(change.mean()) <= chance + 1e-9 * np.abs(quarters[3]).mean())

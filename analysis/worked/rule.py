"""The settings, and the round in words, as read off the `Method` that ran.

Rules bring their own prose (see sim/algorithm/prose.py). Only the core of the round, which no rule
can change, is worded here. Whatever is not listed here gets no formula: it is named, and the reader
is sent to its code and to the tables.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from torch import Tensor

from fedbound.analysis import wording
from fedbound.analysis.worked.case import Case
from fedbound.analysis.worked.document import Block, Code, Items, Line, Paragraph
from fedbound.analysis.worked.numbers import GAP, number, symbol, vector
from fedbound.analysis.worked.stages import Stage, Stages, unknown_fields
from fedbound.checks.judging.given import NO_CLIP
from fedbound.sim.algorithm.builtin.lus import Lus
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.rules import UPDATE, Release, overrides
from fedbound.sim.algorithm.state import initial
from fedbound.sim.noise.matrix import NoiseMatrix

_WORDED_METHOD = {
    *("rounds", "cohort_size", "sampling", "cohorts", "name"),
    *("local_steps", "local_lr", "blur", "last_gradient", "client_rules", "warm_start"),
    *("clip_norm", "releases", "noise_at", "server_lr", "server_rules", "projection", "schedules"),
    *("projection_shape", "example_clip_norm", "separation", "participations", "matrix"),
}
_WORDED_RELEASE = {"bound", "offset", "norm", "noise_multiplier"}
_SAMPLINGS = {
    "fixed": "The cohort is P of the N clients, with every choice equally likely.",
    "poisson": "Each client joins the cohort independently, with probability P/N.",
}
_COHORTS = {
    "uniform": "{sampling}",
    "weighted": "{sampling} A member counts N times its share in the sum.",
    "cyclic": "The cohort is the next P clients in order, beginning with the first.",
    "groups": "The clients are dealt into {groups} groups in order, and the groups take turns. "
    "Each client of a round's group joins the cohort independently, with probability {groups}·P/N.",
    "replacement": "P clients are drawn with replacement, each with the probability of its share. "
    "One that is drawn twice trains once, and counts twice in the sum.",
}
_COHORTS["turns"] = _COHORTS["cyclic"]
_BOUNDS = {  # the factor on a message
    "clip": "min(1, {norm}/‖{message}‖)",
    "normalize": "{norm}/({offset} + ‖{message}‖)",
    "none": "1",
}
_SCHEDULED = {"local_lr": "η_l", "server_lr": "η_g", "clip_norm": "S"}
_MOST_ROWS = 32  # of a first state, as for the kinds of function
_BY_CODE = "Its code defines it, and the tables show what it gave."


def rule(case: Case, stages: Stages) -> Iterator[Block]:
    """Yield the algorithm's name, its settings and first state, and then the steps of a round."""
    s, method = case.own, stages.method
    yield Paragraph(_name(method))
    names = "T", "Q", "P", "eta_l", "eta_g", "S", "sigma", *["lam"] * bool(s.lam)
    listed = ", ".join(f"{symbol(name)} = {number(getattr(s, name), True)}" for name in names)
    yield Paragraph(f"{listed}. The first model is x_1 = {vector(case.problem.start, True)}.")
    if unknown := unknown_fields(method, _WORDED_METHOD):  # which could act at any stage
        yield Paragraph(("The round is changed by ", Code(", ".join(unknown)), f". {_BY_CODE}"))
        return
    if states := [*_first_states(case, method)]:
        yield Paragraph("Before the first round:")
        yield Items(states)
    yield Paragraph("Each round t = 1, …, T does this:" if s.T > 1 else "The one round does this:")
    yield Items(
        [*_settings(method), _cohort(case, method), *_clients(case, stages), *_server(case, stages)]
    )


def _name(method: Method) -> Line:
    local = "the proximal term of FedProx" if method.blur.always else "BLUR"
    extras = [local] * bool(method.blur.lam)
    extras += ["LUS" for one in method.client_rules if isinstance(one, Lus)]
    name = wording.algorithm(method.name) + f" with {' and '.join(extras)}" * bool(extras)
    return f"The algorithm is {name}", *((" (", Code(method.name), ")") if method.name else ()), "."


def _first_states(case: Case, method: Method) -> Iterator[Line]:
    """Yield the states from `init`, then the warm start, then those that the instance states."""
    x, stated = case.problem.start[None], case.problem.states
    for who, rules in ("client", method.client_rules), ("server", method.server_rules):
        for name, value in initial(rules, x).items():
            if f"{who}_{name}" not in stated:
                yield Code(f"{who}_{name}"), f" is {vector(value, True) if value.any() else 0}."
    warm = method.warm_start.states if method.warm_start else ()
    if {f"{who}_{name}" for who in ("client", "server") for name in warm} - stated.keys():
        yield Stage(method.warm_start, "fill", "the states").in_words()
    for name, (rows,) in stated.items():
        yield "This instance sets ", Code(name), f" to {_by_client(rows, case.problem.copies)}."


def _by_client(rows: Tensor, copies: Sequence[int]) -> str:
    """Write a first state: once if all share it, and else for each run of identical clients."""
    if (rows == rows[0]).all():
        return vector(rows[0], True)
    parts = []
    for row, count, last in islice(zip(rows, copies, accumulate(copies), strict=True), _MOST_ROWS):
        who = f"client {last}" if count == 1 else f"clients {last - count + 1} to {last}"
        parts.append(f"{vector(row, True)} for {who}")
    return "; ".join(parts + [GAP] * (len(rows) > _MOST_ROWS))


def _settings(method: Method) -> Iterator[Line]:
    """Yield what changes the step sizes and the clip norm from round to round."""
    for name, schedule in method.schedules.items():
        yield Stage(schedule, "factor", _SCHEDULED.get(name, name)).in_words()
    yield from _hooks(method.server_rules, "clip_norm", "S")


def _hooks(rules: Iterable[Any], hook: str, given: str) -> Iterator[Line]:
    return (Stage(one, hook, given).in_words() for one in rules if overrides(one, hook))


def _cohort(case: Case, method: Method) -> Line:
    if method.cohorts not in _COHORTS or method.sampling not in _SAMPLINGS:
        keys = f"cohorts = {method.cohorts}, sampling = {method.sampling}"
        return "The cohort is chosen by ", Code(keys), f". {_BY_CODE}"
    everyone = case.own.P == case.own.N
    sampling = "Every client is in the cohort." if everyone else _SAMPLINGS[method.sampling]
    return _COHORTS[method.cohorts].format(sampling=sampling, groups=method.separation)


def _clients(case: Case, stages: Stages) -> Iterator[Line]:
    method = stages.method
    yield "From u_0 = 0, for q = 0, …, Q − 1, a client takes the gradient g_q at x_t + u_q."
    if (limit := method.example_clip_norm) is not None:
        yield f"If g_q is longer than {number(limit, True)}, it is scaled down to that length."
    yield from (stage.in_words() for stage in stages.local.stages)
    if method.blur.lam:
        yield Stage(method.blur, "pull", stages.local.end, "u_{q+1}").in_words()
    else:
        yield f"u_{{q+1}} = u_q − η_l·{stages.local.end}."
    yield (
        "Its update is u = u_Q."
        + " It takes one more gradient, g_Q, at x_t + u." * method.last_gradient
        + " τ is the sum of η_l over its steps." * bool(stages.message.stages)
    )
    yield from (stage.in_words() for stage in stages.message.stages)
    for name, release in method.releases.items():
        message = stages.message.end if name == UPDATE else name
        if not _is_worded(release):
            yield "It sends ", Code(name), " under ", Code(repr(release)), f". {_BY_CODE}"
            continue
        offset = number(release.offset, True)
        factor = _BOUNDS[release.bound].format(norm=_norm(release), offset=offset, message=message)
        if name == UPDATE:
            unclipped = release.bound == "clip" and case.own.S >= NO_CLIP
            yield f"It sends Δ = α·{message}, with α = {factor}." + " So α = 1." * unclipped
        else:
            yield "It also sends ", Code(name), "." if factor == "1" else f", times {factor}."
    yield from _hooks(method.client_rules, "remember", "Δ")


def _is_worded(release: Release) -> bool:
    return release.bound in _BOUNDS and not unknown_fields(release, _WORDED_RELEASE)


def _norm(release: Release) -> str:
    return "S" if release.norm is None else f"({number(release.norm, True)})"


def _server(case: Case, stages: Stages) -> Iterator[Line]:
    method = stages.method
    yield from (_released(case, name, release) for name, release in method.releases.items())
    if method.matrix is not None and method.noised:
        yield _correlation(method.matrix)
    yield from (stage.in_words() for stage in stages.server.stages)
    yield Stage(method.last_word, "apply", stages.server.end, stages.moved).in_words()
    if method.projection is not None:
        r = number(method.projection, True)
        if method.projection_shape == "ball":
            yield f"x_{{t+1}} is {stages.moved}, scaled down to the length {r} if it is longer."
        else:
            yield f"x_{{t+1}} is {stages.moved} with each entry clamped to [−{r}, {r}]."


def _correlation(matrix: NoiseMatrix) -> str:
    which = "every column has" if matrix.unit_columns else "the first column has"
    return (
        "That noise z_t is not added as drawn. Round t adds (C⁻¹z)_t in its place, where C is the "
        f"lower-triangular Toeplitz matrix with the first column {vector(matrix.column, True)}, "
        f"scaled so that {which} norm 1."
    )


def _released(case: Case, name: str, release: Release) -> Line:
    """Say how the server gets the cohort's mean of one message, with its noise."""
    if not _is_worded(release):
        return "The code of its release also defines what the server gets of ", Code(name), "."
    z = release.noise_multiplier
    law = (
        "independent normal entries, of mean 0 and standard deviation "
        f"{'σ' if z == case.own.sigma else f'({number(z)})'}·{_norm(release)}/P"
    )
    if name != UPDATE:
        noise = f", plus noise with {law}" * bool(z)
        return Code(f"released {name}"), f" is the cohort's sum of that message over P{noise}."
    noise = f" The server gets a = A + n, where n has {law}."
    if "noise_error" in case.sides.reads:
        noise += " Each member adds an equal share of its variance, and n is their sum over P."
    return "A is the cohort's sum of Δ, divided by P." + noise * bool(z)

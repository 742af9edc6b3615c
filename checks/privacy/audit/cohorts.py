"""Whether a sampler keeps to the pattern of participation that the accountant assumes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise

from scipy.special import bdtrc

from fedbound.checks.privacy.audit.result import Finding
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError

Schedule = Sequence[Sequence[Hashable]]  # each round's clients
_Rounds = dict[Hashable, list[int]]  # each client's rounds, counted from 1

_RUNS = 100


def cohorts_finding(
    draw: Callable[[], Schedule], claim: Protocol, clients: int | None, level: float
) -> Finding:
    """Draw many runs' cohorts. One broken limit settles it, and a rate is tested at `level`."""
    runs = [_by_client(draw(), claim.rounds) for _ in range(_RUNS)]
    fault = next((fault for run in runs for fault in _broken_limits(run, claim)), None)
    if not (fault or claim.limited):
        if clients is None:
            why = "the sampling rate cannot be tested without clients and cohort_size"
            return Finding(family="participation", result="skipped", probe=why)
        fault = next(_unlike_poisson(runs, claim, clients, level), None)
    result = "violated" if fault else "passed"
    probe = fault or f"the cohorts of {_RUNS} runs"
    return Finding.model_validate({"family": "participation", "result": result, "probe": probe})


def _by_client(schedule: Schedule, rounds: int) -> _Rounds:
    if len(schedule) != rounds:
        raise InputError(f"cohorts() gave {len(schedule)} rounds. Give {rounds} lists of clients.")
    found: _Rounds = defaultdict(list)
    for t, cohort in enumerate(schedule, 1):
        for client in cohort:
            found[client].append(t)
    return found


def _broken_limits(run: _Rounds, claim: Protocol) -> Iterator[str]:
    apart, most = claim.separation, claim.participations(claim.rounds)
    for client, rounds in run.items():
        for one, other in pairwise(rounds):
            both = f"a sampler that took client {client} in rounds {one} and {other}"
            if other - one < apart:
                yield f"{both}, which are fewer than {apart} apart"
            if claim.grouped and (other - one) % apart:
                yield f"{both}, which belong to different groups"
        if len(rounds) > most:
            yield f"a sampler that took client {client} {len(rounds)} times, and not {most}"


def _unlike_poisson(runs: list[_Rounds], claim: Protocol, n: int, level: float) -> Iterator[str]:
    """Yield the counts that independent draws at the claimed rate would hardly ever reach.

    They show a rate that is too high, a sampler that repeats from run to run, and shuffled epochs.
    """
    rate, turns = claim.separation * claim.cohort_size / n, claim.participations(claim.rounds)
    cells = Counter((client, t) for run in runs for client, rounds in run.items() for t in rounds)
    (client, t), most = cells.most_common(1)[0] if cells else ((None, 0), 0)
    tests = {
        "took too many clients": (cells.total(), _RUNS * n * turns, rate, 1),
        f"took client {client} in round {t} of {most} of {_RUNS} runs": (
            most,
            _RUNS,
            rate,
            n * claim.rounds,
        ),
        "left too few clients out of a whole run": (
            sum(map(len, runs)),
            _RUNS * n,
            1 - (1 - rate) ** turns,
            1,
        ),
    }
    for what, (count, draws, chance, tried) in tests.items():
        if count > draws or bdtrc(count - 1, draws, chance) * tried * len(tests) < level:
            yield f"a sampler that {what}, unlike Poisson sampling at the rate {rate:.3g}"

"""Running the table's optimiser on a search's settings, and judging the functions that it makes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.judging.given import NO_CLIP, seen
from fedbound.checks.judging.sides import ClaimError, OutOfScope
from fedbound.checks.search.instances.plan import KINDS
from fedbound.checks.search.interpolation import settings
from fedbound.checks.search.interpolation.optimiser import Solution, TableOptimiser, in_class
from fedbound.checks.search.population import Population
from fedbound.checks.search.search import Judged, Search
from fedbound.sim.compute.progress import reached
from fedbound.sim.errors import InputError
from fedbound.theory.setting import Setting

_ONE_ATTEMPT, _SETTING_UP = 0.3, 0.05  # modelled seconds
_DIMENSIONS = 2, 3, 5, 8
_AGREEMENT = 2e-4  # of two solutions, which are then taken to be the worst case


def interpolated(search: Search, work: float) -> Iterator[Judged]:
    """Yield real problems with the verifier's readings, while the modelled `work` lasts."""
    nearest, longest = settings.nearest_settings(search), settings.longest_steps(search)
    allowed = work
    for k, population in enumerate(nearest):
        setting = _OneSetting(search, population)
        with suppress(OutOfScope, ClaimError, InputError):
            yield from setting.largest_ratios(work / (len(nearest) - k + (not search.by_ratio)))
        work -= setting.spent
        reached(1 - work / allowed)
    while not search.by_ratio and work > 0 and (small := next(longest, None)):
        setting = _OneSetting(search, small)
        with suppress(OutOfScope, ClaimError, InputError):
            yield from setting.any_violation(min(work, _ONE_ATTEMPT))
        work -= setting.spent + _SETTING_UP
        reached(1 - work / allowed)


class _OneSetting:
    """The protocol of a population's best instance, with its function left open."""

    def __init__(self, search: Search, population: Population):
        assert population.best is not None
        self._search, self._plan, self.spent = search, population.plan, 0.0
        self._config, self._reading, *_ = population.best
        self._s = seen(search.claim.given, Experiment(self._config).setting)
        self._agreeing = 1 if self._s.S >= NO_CLIP else 3  # clipping makes many local optima

    def largest_ratios(self, work: float) -> Iterator[Judged]:
        """Maximise the ratio from several random starts.

        Each begins in two dimensions, and gains more for as long as the ratio improves. It ends
        once enough starts agree, or without clipping once another dimension does not help.
        """
        rng, reading, ends = self._search.rng, self._reading, list[float]()
        ratio = (reading and not (reading.signed or reading.equality) and reading.tightness) or None
        while self.spent < work:
            best: tuple[TableOptimiser, Solution] | None = None
            for optimiser in self._optimisers():
                start = optimiser.random_table(rng)
                if best and (best[0].queries, best[0].copies) == (
                    optimiser.queries,
                    optimiser.copies,
                ):
                    start = optimiser.widened(best[0], best[1].variables, rng)
                left = min(work - self.spent, work / self._agreeing)
                found = (
                    left > 0 and self._fits(optimiser) and optimiser.maximise(start, ratio, left)
                )
                self.spent += optimiser.spent
                if not found:
                    return
                yield from self._judged(optimiser, found)
                top, level = max([found.value, *ends]), best and _agree(found.value, best[1].value)
                repeated = sum(_agree(end, top) for end in ends) >= self._agreeing
                if (repeated and _agree(found.value, top)) or (level and self._agreeing == 1):
                    return
                if best and (level or found.value <= best[1].value):
                    break
                best = optimiser, found
            if best is None or not self._search.by_ratio:
                return
            ends.append(best[1].value)

    def any_violation(self, work: float) -> Iterator[Judged]:
        """Maximise lhs − rhs once, with no regard for the ratio."""
        for optimiser in islice(self._optimisers(), 1):
            start = optimiser.random_table(self._search.rng)
            found = self._fits(optimiser) and optimiser.maximise(start, None, work)
            self.spent += optimiser.spent
            if found and found.value > 0:
                yield from self._judged(optimiser, found)

    def _fits(self, optimiser: TableOptimiser) -> bool:
        """A claim that evaluates f at points of its own adds queries that no plan shows."""
        return optimiser.queries * len(optimiser.copies) <= settings.most_queries(self._search)

    def _judged(self, optimiser: TableOptimiser, found: Solution) -> Iterator[Judged]:
        with suppress(OutOfScope, ValueError):  # a table that has run away is no problem
            config = optimiser.as_config(found.variables)
            yield Judged(config, self._search.verifier.look(Experiment(config)))

    def _optimisers(self) -> Iterator[TableOptimiser]:
        """Yield one for each dimension, with several kinds of client if the claim allows it."""
        search, s, plan = self._search, self._s, self._plan
        kinds = max(plan.kinds, min(s.N, KINDS if search.by_ratio else 2))
        length = 1.0 if s.S >= NO_CLIP else s.S * 2 ** search.rng.uniform(-1, 4)
        fixed = "d" in plan.pins or plan.sparsity
        for d in [s.d] if fixed else _DIMENSIONS[search.by_ratio and s.N > 1 :]:
            for copies in plan.turned(kinds=kinds).copies, [s.N]:
                if d <= _DIMENSIONS[-1] and (setting := self._widest_class(d, len(copies))):
                    yield TableOptimiser(search.verifier, self._config, setting, copies, length)
                    break

    def _widest_class(self, d: int, kinds: int) -> Setting | None:
        """Several clients that are not convex have no known x*."""
        claim, s = self._search.claim, self._s
        least = [-s.L] * (kinds == 1 or not self._search.scorer.reads_optimum) + [0.0, s.mu]
        for mu in [claim.given["mu"]] if "mu" in claim.given else least:
            if mu < s.L and claim.unmet(setting := in_class(s, mu, d, kinds)) is None:
                return setting
        return None


def _agree(one: float, other: float) -> bool:
    return one > -math.inf and math.isclose(one, other, rel_tol=_AGREEMENT)

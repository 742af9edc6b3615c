"""A round's random draws as unknown vectors: noise, and the errors of sampling and of rules.

With E⟨·,·⟩ as the inner product, a draw of mean 0 is orthogonal to everything that came before it.

The error of sampling has the mean square (N − P)/(P(N − 1))·mean‖Δ_i − Δ̄‖² for fixed-size cohorts,
(1 − P/N)/P·mean‖Δ_i‖² for Poisson ones, and mean‖Δ_i − Δ̄‖²/P with replacement.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from fedbound.checks.proofs.tracing.clients import Group
from fedbound.checks.proofs.tracing.expressions import (
    ONE,
    ZERO,
    Expression,
    Number,
    Unknown,
    is_zero,
    same,
)
from fedbound.checks.proofs.tracing.knowledge import Knowledge, Known, Needed, mean
from fedbound.checks.proofs.tracing.rule_draws import Drawn, Place
from fedbound.sim.trace.shadow import Untraceable
from fedbound.theory.setting import Setting

_Errors = tuple[list[Number], list[Number]]  # each slot's vector, and the error of a draw on it


class _Draw(NamedTuple):
    time: int
    own: set[int]
    on_average: Callable[[Needed], Iterable[Known]]
    group: Group


class Randomness:
    """Makes the draws of one trace, for a setting whose numbers are traced ones."""

    def __init__(self, knowledge: Knowledge, groups: list[Group], s: Setting, cohorts: str):
        self._knowledge, self._groups, self._s, self._cohorts = knowledge, groups, s, cohorts
        self._draws: list[_Draw] = []
        self._gradients: list[tuple[str, Group, list[Number]]] = []
        self.round = -1  # how many rounds were traced before this one
        self._sampled: list[_Errors] = []  # in this round, as is the next
        self._kept: dict[Place, tuple[int, list[_Errors]]] = {}  # with the time of each draw
        self.sampling_times: list[int] = []  # of each round whose cohort is random
        self.everyone = same(s.P, s.N) and (cohorts != "replacement" or same(s.N, ONE))
        self._poisson = not self.everyone and cohorts == "uniform" and s.sampling == "poisson"
        self.fixed_size = self.everyone or (cohorts == "uniform" and not self._poisson)
        self.slots = sum(len(group.slots) for group in groups)
        self.chance = s.P / s.N  # that a client is in a cohort
        knowledge.sources.append(self._facts)

    def noisy(self, gradients: list[Number], name: str) -> list[Number]:
        """Return each slot's gradient with new noise, which is independent between clients."""
        self._knowledge.draws += 1
        time, found, label = self._knowledge.draws, [], name.replace(",", "_")
        for group in self._groups:
            first, meaning = self._count, f"the gradient's noise at {name}, over L"
            new = group.new(self._knowledge, f"n{label}", meaning, "vector", time=time)
            noise = [self._s.L * one for one in new]
            self._note(time, first, noise, partial(self._of_noise, name, group, noise), group)
            found += [g + n for g, n in zip(group.of(gradients), noise, strict=True)]
            self._gradients.append((name, group, group.of(found)))
        return found

    def _of_noise(self, name: str, group: Group, noise: list[Number], _: Needed) -> Iterator[Known]:
        s, size, common = self._s, mean([n * n for n in noise]), mean(noise) * mean(noise)
        whose, variance = f"the noise at {name}{group.whose}", s.sigma_l * s.sigma_l
        yield Known(f"{whose} has variance σ_l² or less", variance - size)
        if group.typical and same(s.unevenness, ONE):
            yield Known(f"{whose} averages out over N clients", size - s.N * common, equality=True)
        elif group.typical:
            yield Known(f"{whose} averages out by shares", variance * s.unevenness - s.N * common)

    def begin_round(self) -> None:
        self._sampled, self._kept = [], {}
        self.round += 1

    def kept(self, draw: Drawn, vectors: list[Number]) -> list[Number]:
        """Return each slot's vector times its own coin or subset, less the mean of that."""
        knowledge, (round_, _) = self._knowledge, draw.place
        if all(map(is_zero, vectors)):
            return vectors
        if round_ != self.round:
            raise Untraceable("a draw that is kept for a later round")
        if draw.place not in self._kept:
            knowledge.draws += 1
            self._kept[draw.place] = knowledge.draws, []
        time, earlier = self._kept[draw.place]
        if knowledge.variables.time_of(knowledge.used(vectors)) >= time:
            raise Untraceable("a draw times a vector that depends on it")
        errors = next((e for v, e in earlier if all(map(same, v, vectors))), [])
        if not errors:
            earlier.append((vectors, errors))
            name, unit = f"r{time}_{len(earlier)}", knowledge.unit(vectors[0])
            for group in self._groups:
                first, meaning = self._count, "the error of a rule's draw, in its vector's unit"
                errors += [
                    unit * e for e in group.new(knowledge, name, meaning, "vector", time=time)
                ]
                facts = partial(self._of_rule, draw.chance, group, [*earlier])
                self._note(time, first, [*group.of(vectors), *group.of(errors)], facts, group)
        return errors

    def _of_rule(
        self, chance: Number, group: Group, kept: list[_Errors], needed: Needed
    ) -> Iterator[Known]:
        """Yield the covariances of the last vector's error with its own and the earlier ones'."""
        a, of_a = map(group.of, kept[-1])
        for b, of_b in (map(group.of, pair) for pair in kept):
            if not self._all_needed([*of_a, *of_b], needed):
                continue
            names = " and ".join(self._name_of(errors[0]) for errors in (of_a, of_b))
            found, usual = (mean([*map(operator.mul, *pair)]) for pair in ((of_a, of_b), (a, b)))
            yield Known(f"the covariance of {names}", found - chance * (1 - chance) * usual, True)
            if group.typical and same(self._s.unevenness, ONE):
                common = self._s.N * mean(of_a) * mean(of_b)
                yield Known(f"{names} average out over N clients", found - common, equality=True)

    def if_present(self, vectors: list[Number]) -> list[Number]:
        """Return each slot's vector times N/P if it is in the cohort, and times 0 if not.

        That is the vector plus an error of mean 0. For cohorts drawn with replacement, only the
        mean over the slots means anything.
        """
        if self.everyone or all(map(is_zero, vectors)):
            return vectors
        group, own = self._groups[0], vectors[:2]
        if not self._sampled:
            self._knowledge.draws += 1
            self.sampling_times.append(self._knowledge.draws)
        errors = next((e for v, e in self._sampled if all(map(same, v, own))), None)
        if errors is None:
            first, time, name = self._count, self.sampling_times[-1], f"e{len(self.sampling_times)}"
            meaning = "the error of sampling" + ", over η_l·L" * isinstance(self._s.S, float)
            new = group.new(self._knowledge, name, meaning, "vector", time=time)
            unit = (
                self._s.eta_l * self._s.L if isinstance(self._s.S, float) else ONE
            )  # as an update
            errors = [unit * one for one in new]
            self._sampled.append((own, errors))
            self._note(time, first, own, partial(self._of_sampling, [*self._sampled]), group, True)
        others = [Unknown("one client's state when cohorts are sampled")] * len(vectors[2:])
        return [own[0] + errors[0], own[1] + errors[1], *others]

    def _of_sampling(self, sampled: list[_Errors], needed: Needed) -> Iterator[Known]:
        """Yield the covariances of the last vector's error with its own and the earlier ones'."""
        s, (a, of_a) = self._s, sampled[-1]
        for b, of_b in sampled:
            product = mean([a[0] * b[0], a[1] * b[1]])
            apart = product - mean(a) * mean(b)
            if self._cohorts == "replacement":
                expected = apart / s.P
            elif not self._poisson:
                expected = apart * ((s.N - s.P) / (s.P * (s.N - 1)))
            else:
                expected = product * ((s.N - s.P) / (s.P * s.N))
            names = " and ".join(self._name_of(mean(errors)) for errors in (of_a, of_b))
            if self._all_needed([mean(of_a), mean(of_b)], needed):
                found = mean(of_a) * mean(of_b) - expected
                yield Known(f"the covariance of the sampling errors {names}", found, equality=True)
            if self._all_needed([of_a[0], of_b[0]], needed) and self._cohorts != "replacement":
                found = mean([of_a[0] * of_b[0], of_a[1] * of_b[1]]) - product * (s.N / s.P - 1)
                yield Known(f"one client's covariance of {names}", found, equality=True)

    def standard_normal(self, name: str) -> Number:
        """Return a new vector of d independent standard normal numbers."""
        self._knowledge.draws += 1
        time, first, size = self._knowledge.draws, self._count, self._s.sigma * self._s.S
        noise = self._knowledge.new(name, "privacy noise, of deviation σS", "vector", time=time)
        fact = Known(f"{name} has variance σ²S²d", noise * noise - size * size * self._s.d, True)
        self._note(time, first, [], lambda _: [fact], self._groups[0])
        return noise / size

    @property
    def _count(self) -> int:
        return len(self._knowledge.variables.made)

    def _name_of(self, vector: Number) -> str:
        return self._knowledge.variables.made[max(self._knowledge.used([vector]))].name

    def _all_needed(self, vectors: list[Number], needed: Needed) -> bool:
        made = self._knowledge.variables.made
        return all(k in needed.indices for k in self._knowledge.used(vectors) if made[k].time)

    def _note(
        self,
        time: int,
        first: int,
        ties: list[Number],
        on_average: Callable[[Needed], Iterable[Known]],
        group: Group,
        apart: bool = False,
    ) -> None:
        """Note a draw of the variables from `first` on. With `apart`, its mean stands alone."""
        own = set(range(first, self._count))
        self._knowledge.tie(ties, own)
        if apart:
            self._knowledge.variables.made[max(own)].ties.add(first)
        self._draws.append(_Draw(time, own, on_average, group))

    def _facts(self, needed: Needed) -> Iterator[Known]:
        variables, bound = self._knowledge.variables, self._s.G
        vectors = [k for k in sorted(needed.indices) if variables.made[k].kind == "vector"]
        later = [d for d in self._draws if d.time > needed.since and d.own & needed.indices]
        for draw in later:
            yield from draw.on_average(needed)
            for k, j in itertools.product(sorted(draw.own & needed.indices), vectors):
                new, old = variables.made[k], variables.made[j]
                if new.deviation == old.deviation and self._is_independent(draw, j, later):
                    product = Expression(variables, variables[k] * variables[j], variables.one, 2)
                    yield Known(f"{new.name} is orthogonal to {old.name}", product, equality=True)
        for name, group, gradients in self._gradients:
            if self._knowledge.used([*gradients, bound]) <= needed.indices | self._parameters:
                room = bound * bound - mean([g * g for g in gradients]) if bound else ZERO
                yield Known(f"the noisy gradient at {name}{group.whose} is within G", room)

    @property
    def _parameters(self) -> set[int]:
        return {k for r in self._knowledge.variables.ranges for k in r[:2]}

    def _is_independent(self, draw: _Draw, index: int, draws: list[_Draw]) -> bool:
        """Clients that are written out have independent noise even within one step."""
        time = self._knowledge.variables.made[index].time
        if time == draw.time and not self._groups[0].typical:
            others = (other for other in draws if other.group != draw.group)
            return index < min(draw.own) and any(index in other.own for other in others)
        return time < draw.time

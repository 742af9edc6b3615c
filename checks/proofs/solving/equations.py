"""The linear equations that a certificate must satisfy, one for each monomial.

Their unknowns are the coefficients of the facts' weights, and the entries of the squares' matrices.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from flint import fmpq, fmpq_mpoly
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from fedbound.checks.proofs.program import Branch, Fact, Program
from fedbound.checks.proofs.variables import Polynomial, Range, Variables, monomials

Floats = NDArray[np.float64]
Terms = tuple[list[str], list[fmpq]]


class Form(NamedTuple):
    """How rich a certificate may be, where a step size is free.

    Attributes:
        shift: The power of the step by which the claim is multiplied. A weight can then grow as the
            step falls to 0. With `graded` "all", so it can at the open ends of other ranges.
        graded: Which vectors b a square may multiply by a step, as in ‖a + ηb‖². With "all", it may
            also multiply them by any other free setting.
    """

    shift: int = 0
    graded: Literal["none", "leading", "all"] = "none"


class Weight(NamedTuple):
    """One unknown: the coefficient of a monomial in a fact's weight."""

    fact: Fact
    monomial: Polynomial
    terms: Terms  # of their product


@dataclass(frozen=True)
class Block:
    """weight·vᵀMv, with M unknown. Its entries are in the order of `places`."""

    weight: Polynomial
    vectors: list[Polynomial]

    @cached_property
    def places(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The rows and columns of the lower triangle, row by row."""
        return np.tril_indices(len(self.vectors))

    @cached_property
    def terms(self) -> list[Terms]:
        """What each entry multiplies."""
        found = []
        for i, vector in enumerate(self.vectors):
            twice = 2 * (once := self.weight * vector)
            found += [*(_terms(twice * other) for other in self.vectors[:i]), _terms(once * vector)]
        return found

    def only(self, kept: NDArray[np.bool_]) -> "Block":
        """Return the block of some of its vectors, which takes over their terms."""
        part = Block(self.weight, [*itertools.compress(self.vectors, kept)])
        rows, columns = self.places
        vars(part)["terms"] = [*itertools.compress(self.terms, kept[rows] & kept[columns])]
        return part

    def matrix(self, entries: Floats) -> Floats:
        """Return the symmetric matrix with these entries."""
        found = np.zeros((len(self.vectors),) * 2)
        found[self.places] = found[self.places[::-1]] = entries
        return found


@dataclass(frozen=True)
class Equations:
    """scale·(c·rhs − lhs) = Σ weights + Σ blocks. The weights of equalities come first."""

    program: Program
    scale: list[Polynomial]
    weights: list[Weight]
    blocks: list[Block]

    @cached_property
    def columns(self) -> list[Terms]:
        """What each unknown multiplies."""
        entries = (terms for block in self.blocks for terms in block.terms)
        return [*(weight.terms for weight in self.weights), *entries]

    @cached_property
    def sides(self) -> tuple[Polynomial, Polynomial]:
        """The scaled lhs and rhs."""
        return self.scaled(self.program.lhs), self.scaled(self.program.rhs)

    def scaled(self, side: Polynomial) -> Polynomial:
        return math.prod(self.scale, start=side)

    @cached_property
    def rows(self) -> dict[str, int]:
        """The number of each monomial's equation."""
        sides = map(self.scaled, (self.program.lhs, *self.program.terms.values()))
        found = itertools.chain(*(names for names, _ in self.columns), *map(monomials, sides))
        return {monomial: k for k, monomial in enumerate(dict.fromkeys(found))}

    @cached_property
    def matrix(self) -> sparse.csc_array:
        """[equation, unknown], in floats."""
        rows = [self.rows[name] for names, _ in self.columns for name in names]
        values = [float(value) for _, values in self.columns for value in values]
        ends = np.cumsum([0, *(len(names) for names, _ in self.columns)])
        return sparse.csc_array((values, rows, ends), (len(self.rows), len(self.columns)))

    @property
    def cost(self) -> float:
        """The modelled seconds of one solve, which factors a dense matrix for each block."""
        cubes = sum(len(block.terms) ** 3 for block in self.blocks)
        return 0.003 + 4e-6 * self.matrix.nnz + 2e-9 * cubes + 1e-11 * len(self.rows) ** 3

    def vector(self, p: Polynomial) -> Floats:
        """Return a scaled side's coefficient in each equation."""
        found = np.zeros(len(self.rows))
        if p:
            found[[self.rows[name] for name in monomials(p)]] = [*map(float, p.coeffs())]
        return found

    @cached_property
    def free(self) -> int:
        """How many of the first unknowns may have any sign."""
        return sum(weight.fact.equality for weight in self.weights)

    @cached_property
    def signed(self) -> NDArray[np.bool_]:
        """Which unknowns cannot be negative: the inequalities' weights, and the diagonals."""
        diagonals = (np.equal(*block.places) for block in self.blocks)
        return np.concatenate([np.arange(len(self.weights)) >= self.free, *diagonals])

    def by_block(self, unknowns: ArrayLike) -> list[NDArray[Any]]:
        """Return the weights' part of some values of the unknowns, and then each block's."""
        sizes = [len(self.weights), *(len(block.terms) for block in self.blocks)]
        return np.split(np.asarray(unknowns), np.cumsum(sizes)[:-1])

    def without(self, gone: NDArray[np.bool_]) -> "Equations":
        """Return the equations with these weights 0, and these diagonals' rows and columns."""
        of_weights, *of_blocks = self.by_block(gone)
        pairs = zip(self.blocks, of_blocks, strict=True)
        blocks = [block.only(~lost[np.equal(*block.places)]) for block, lost in pairs]
        weights = [*itertools.compress(self.weights, ~of_weights)]
        return replace(self, weights=weights, blocks=[block for block in blocks if block.vectors])

    def pruned(self) -> "Equations":
        """Return them without the unknowns that signs alone force to 0, whatever the factor is.

        If an equation says that some unknowns that cannot be negative add up to 0, each of them is.
        """
        up, down = (
            sparse.csr_array(test).astype(float) for test in (self.matrix > 0, self.matrix < 0)
        )
        zero = ~np.any(
            [self.vector(self.scaled(p)) for p in (self.program.lhs, *self.program.terms.values())],
            0,
        )
        live = np.ones(len(self.columns), bool)
        while True:
            signed, free = live & self.signed, live & ~self.signed
            forced = zero & ((up + down) @ free == 0) & ((up @ signed == 0) | (down @ signed == 0))
            if not (lost := signed & (forced @ (up + down) > 0)).any():
                return self if live.all() else self.without(~live)
            of_weights, *of_blocks = self.by_block(live & ~lost)
            for k, block in enumerate(self.blocks):
                diagonal = of_blocks[k][np.equal(*block.places)]
                of_blocks[k] = diagonal[block.places[0]] & diagonal[block.places[1]]
            live = np.concatenate([of_weights, *of_blocks])


def equations_of(
    program: Program,
    form: Form,
    branch: Branch,
    prune: bool = True,
    pay: Callable[[float], None] = lambda _: None,
) -> Equations:
    """Return the equations of a certificate of this form, on one branch of the clips.

    Only without `prune` is a solution's worst case a whole table. `pay` is told how many terms
    there are before any is written out, and may raise to prevent that.
    """
    variables, ranges = program.variables, program.ranges
    trivial, *facts = program.facts_on(branch)
    graded = [r for r in ranges if form.graded == "all" or (form.graded != "none" and r.is_step)]
    of_goal = _degrees([program.lhs, *program.terms.values()], ranges)
    of_facts = [_degrees([fact.polynomial], ranges) for fact in facts]
    scale, degrees = [], []
    for k, r in enumerate(ranges):
        open_ends = [variables[end] for end in r[:2] if variables.made[end].positive]
        shift = (
            open_ends[:1] * form.shift if r.is_step else open_ends * (form.shift * (r in graded))
        )
        highest = max((own[k] for own in of_facts), default=0)
        degrees.append(max(of_goal[k] + len(shift), highest + r.is_step + (r in graded)))
        scale += shift + [variables[r.high] + variables[r.low]] * (
            degrees[k] - of_goal[k] - len(shift)
        )
    blocks = [*_blocks(program, degrees, graded, form.graded == "all")]
    copies = np.prod(np.subtract(degrees, of_facts) + 1, -1) if facts else []
    size = np.dot(copies, [len(fact.polynomial) for fact in facts])
    pay(size + sum(len(block.vectors) ** 2 for block in blocks))
    weights = []
    for fact, own in sorted(zip(facts, of_facts, strict=True), key=lambda one: not one[0].equality):
        for monomial in _basis(variables, ranges, np.subtract(degrees, own).tolist()):
            terms = _terms(monomial * fact.polynomial) if ranges else fact.terms
            weights.append(Weight(fact, monomial, terms))
    equations = Equations(program, scale, weights, blocks)
    sides = (name for side in equations.sides if side for name in monomials(side))
    found = dict.fromkeys(itertools.chain(sides, *(weight.terms[0] for weight in weights)))
    of_run = {f"v{k}" for k, v in enumerate(variables.made) if v.kind in ("vector", "value")}
    spare = [name for name in found if of_run.isdisjoint(name.replace("^", "*").split("*"))]
    weights += [
        Weight(trivial, fmpq_mpoly(name, variables.ring), ([name], [fmpq(1)])) for name in spare
    ]
    equations = Equations(program, scale, weights, blocks)
    return equations.pruned() if prune else equations


def _terms(p: Polynomial) -> Terms:
    return monomials(p), p.coeffs()


def _degrees(polynomials: Iterable[Polynomial], ranges: list[Range]) -> list[int]:
    """Return the degree in each range's two parameters, which every monomial has alike."""
    first = next((p for p in polynomials if p), None) if ranges else None
    exponents = first.monomial(0) if first else None
    return [int(exponents[r.high] + exponents[r.low]) if exponents else 0 for r in ranges]


def _basis(variables: Variables, ranges: list[Range], degrees: list[int]) -> list[Polynomial]:
    """Return all monomials with these degrees in the ranges: Bernstein's basis, up to factors."""
    each = (
        [variables[r.high] ** k * variables[r.low] ** (degree - k) for k in range(degree + 1)]
        for r, degree in zip(ranges, degrees, strict=True)
    )
    return [math.prod(factors, start=variables.one) for factors in itertools.product(*each)]


def _blocks(
    program: Program, degrees: list[int], graded: list[Range], every: bool
) -> Iterable[Block]:
    """Yield a block for each monomial, for the mean's vectors and for the deviations."""
    variables, ranges = program.variables, program.ranges
    for deviation in False, True:
        made = {k: variables.made[k] for k in sorted(program.used)}
        own = [k for k, v in made.items() if v.kind == "vector" and v.deviation == deviation]
        for weight in _basis(variables, ranges, degrees) if own else ():
            vectors = [(variables[k], every or made[k].leading) for k in own]
            for r in (r for r in graded if weight.degrees()[r.low] >= 2):
                weight /= variables[r.low] ** 2
                scaled = [(variables[r.high] * v, True) for v, leading in vectors if leading]
                vectors = [*((variables[r.low] * v, leading) for v, leading in vectors), *scaled]
            yield Block(weight, [vector for vector, _ in vectors])

"""The clients' functions: their kinds, their values, and their definition in words."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fedbound.analysis.worked.case import Case
from fedbound.analysis.worked.document import Block, Code, Items, Paragraph, Row, table
from fedbound.analysis.worked.numbers import number, plural, some, vector
from fedbound.sim.algorithm.problem import Indices
from fedbound.sim.functions.shapes import SHAPES
from fedbound.sim.problems.hull import Hull, lowest_mix
from fedbound.sim.problems.matrix import Matrix
from fedbound.sim.problems.separable import Separable
from fedbound.sim.problems.terms import Array

_MOST_KINDS, _MOST_POINTS = 32, 96
# The shapes and the keys of [objective] that are worded here. Any other gets no formula.
_SHAPES = {*SHAPES, "hull", "matrix"}
_KEYS = {
    *("shape", "start", "tensor_sizes", "copies", "shares", "clients", "dimension", "states"),
    *("weights", "centers", "tilts", "ridge", "width", "axes", "heterogeneity"),
    *("gradient_noise", "noise_values", "noise_chances"),
    *("parabolas", "curvature", "minimiser", "hessians", "pulls"),
}


class Functions:
    """The objective of a case, with its clients sorted into kinds.

    Clients with the same function are of one kind, even if the config lists them apart. Unless the
    objective is `known`, `hull`, `matrix` and `terms` are all None, and it has no values here.
    """

    def __init__(self, case: Case):
        assert case.config.objective is not None
        self.spec, self.problem, self.d = case.config.objective, case.problem, case.own.d
        self.keys = self.spec.model_dump(exclude_defaults=True)
        self.known = self.spec.shape in _SHAPES and self.keys.keys() <= _KEYS
        known = self.problem if self.known else None
        self.hull = known if isinstance(known, Hull) else None
        self.matrix = known if isinstance(known, Matrix) else None
        self.terms = t = known.terms if isinstance(known, Separable) else None
        copies = self.problem.copies or (1,) * case.own.N
        keys: list[Any] = list(range(len(copies)))
        if self.hull is not None:
            keys = [str(rows) for rows in self.spec.parabolas or ()]
        if (m := self.matrix) is not None:
            keys = [h.tobytes() + b.tobytes() for h, b in zip(m.hessians, m.pulls, strict=True)]
        if t is not None:
            rows = np.concatenate(np.broadcast_arrays(t.weights, t.centers, t.tilts), 2)[0]
            keys = [row.tobytes() for row in rows]
        keys = list(zip(keys, self.spec.shares or [1] * len(keys), strict=True))
        kinds = {key: kind for kind, key in enumerate(dict.fromkeys(keys))}
        of_row = np.array([kinds[key] for key in keys])
        self.rows = np.unique(of_row, return_index=True)[1]  # each kind's first in the config
        self.kinds = of_row.repeat(copies)  # of each client
        self.counts = np.bincount(self.kinds)
        self.mass = np.bincount(self.kinds, self.problem.shares)  # each kind's weight in f
        best = self.problem.optimum
        self.best: Array | None = None if best is None else best.x[0].numpy()

    def losses(self, points: Array) -> Array:
        """[point, kind]"""
        if self.hull is not None:
            return np.array([[self.hull.at(row, x)[0] for row in self.rows] for x in points])
        if self.matrix is not None:
            return self.matrix.losses(points)[:, self.rows]
        assert self.terms is not None
        y = self.terms.inward(points[None])[0, :, None, None]
        return self.terms.losses(y).sum((0, 2, 4))[:, self.rows]

    def loss(self, points: Array) -> Array:
        return self.losses(points) @ self.mass / self.mass.sum()

    def noise_draws(self, samples: Array) -> Indices:
        """Which of its values ξ takes, for a cohort's samples."""
        assert self.terms is not None
        ends = self.terms.noise_chances[0].cumsum()[:-1]
        return np.searchsorted(ends, samples[..., 0], "right")

    def members(self, kind: int) -> str:
        clients = np.flatnonzero(self.kinds == kind) + 1
        if len(clients) > 2 and clients[-1] - clients[0] == len(clients) - 1:
            return f"{len(clients):,} (clients {clients[0]} to {clients[-1]})"
        return f"{len(clients):,} (client{'s' * (len(clients) > 1)} {', '.join(map(str, clients))})"


def definition(f: Functions) -> Iterator[Block]:
    """Yield each kind's function and the law of its gradients, or else the objective's keys."""
    yield Paragraph(
        f"The model x has d = {f.d} coordinate{'s' * (f.d > 1)}. The objective f is the mean of "
        f"the functions of N = {plural(f.counts.sum(), 'client')}"
        + ", each weighted by its share" * bool(f.spec.shares)
        + (
            ". Clients of one kind are identical, and one of kind i has the function"
            if f.known
            else "."
        )
    )
    if not f.known:
        yield Paragraph("The code of this objective defines them, from the following keys.")
        yield Items([Code(f"{key} = {value}") for key, value in f.keys.items()])
        return
    shown = some(len(f.rows), _MOST_KINDS)
    yield from (_hull if f.hull else _matrix if f.matrix else _separable)(f, shown)
    if len(f.problem.sizes) > 1:
        yield Paragraph(f"x is split into tensors, whose sizes are {vector(f.problem.sizes)}.")
    if len(shown) < len(f.rows):
        yield Paragraph(f"Only {len(shown)} of the {len(f.rows):,} kinds are listed.")


def _separable(f: Functions, shown: list[int]) -> Iterator[Block]:
    t = f.terms
    assert t is not None
    y, many = "x" if t.axes is None and f.d == 1 else "y", f.d > 1
    own, entry = ("_{ij}", f"{y}_j") if many else ("_i", y)
    centred, tilted, ridge = t.centers.any(), t.tilts.any(), t.ridge.item()
    r = entry + f" − z{own}" * bool(centred)
    value = (
        f"k{own} φ({r})" + f" + p{own} {entry}" * bool(tilted) + f" + m {entry}²/2" * bool(ridge)
    )
    slope = f"k{own} φ′({r})" + f" + p{own}" * bool(tilted) + f" + m {entry}" * bool(ridge)
    yield Paragraph(f"f_i(x) = Σ_j [{value}]," if many else f"f_i(x) = {value},")
    given = [
        SHAPES[t.shape].in_words,
        *[f"δ = {number(t.width.item(), True)}"] * (t.shape != "quadratic"),
    ]
    given += [f"m = {number(ridge, True)}"] * bool(ridge)
    gradient = f"Entry j of ∇f_i is {slope}." if many else f"So ∇f_i = {slope}."
    if t.axes is not None:
        given.append(f"y = Rx, and R has the rows {', '.join(vector(r, True) for r in t.axes[0])}")
        gradient = f"∇f_i is Rᵀ times the vector with the entries {slope}."
    elif many:
        given.append("y_j is coordinate j of x")
    yield Paragraph(f"where {'; '.join(given)}. {gradient}")
    each = f.mass / f.counts / f.mass.sum()
    yield table(
        {
            "kind i": str(kind + 1),
            "how many": f.members(kind),
            "share of each": number(each[kind]) if f.spec.shares else None,
            "weights k_i": vector(t.weights[0, f.rows[kind]], True),
            "centres z_i": vector(t.centers[0, f.rows[kind]], True) if centred else None,
            "tilts p_i": vector(t.tilts[0, f.rows[kind]], True) if tilted else None,
        }
        for kind in shown
    )
    if not t.noise.any():
        yield Paragraph("Gradients are exact: g = ∇f_i.")
        return
    law = zip(t.noise_values[0], t.noise_chances[0], strict=True)
    chances = (f"{number(v, True)} with probability {number(p, True)}" for v, p in law)
    yield Paragraph(
        f"A gradient is g = ∇f_i + ξv, with v = {vector(t.noise, True)} and a new, independent ξ "
        f"each time, of mean 0: it is {', or '.join(chances)}."
    )


def _matrix(f: Functions, shown: list[int]) -> Iterator[Block]:
    assert f.matrix is not None
    yield Paragraph("f_i(x) = ⟨x, K_i x⟩/2 − ⟨p_i, x⟩. Gradients are exact: g = K_i x − p_i.")
    yield table(
        {
            "kind i": str(kind + 1),
            "how many": f.members(kind),
            "rows of K_i": ", ".join(vector(row, True) for row in f.matrix.hessians[f.rows[kind]]),
            "p_i": vector(f.matrix.pulls[f.rows[kind]], True),
        }
        for kind in shown
    )


def _hull(f: Functions, shown: list[int]) -> Iterator[Block]:
    assert f.hull is not None
    assert f.spec.parabolas is not None
    low, high = (number(v, True) for v in f.spec.curvature or ())
    tilted = bool(f.hull.tilt.any())
    yield Paragraph(
        "f_i(x) = m‖x‖²/2 + " + "⟨p, x⟩ + " * tilted + "min_θ [(ℓ − m)‖x − z‖²/2 + Σ_j θ_j e_{ij}],"
    )
    yield Paragraph(
        f"where z = Σ_j θ_j z_{{ij}}, the weights θ_j ≥ 0 add up to 1, m = {low} and ℓ = {high}"
        + f", and p = {vector(f.hull.tilt, True)}" * tilted
        + ". The minimum is the convex hull of the parabolas below. Gradients are exact: at the "
        f"best θ, g = ∇f_i = m x + (ℓ − m)(x − z){' + p' * tilted}."
    )
    yield table(
        {
            "kind i": str(kind + 1),
            "how many": "" if j else f.members(kind),
            "j": str(j + 1),
            "vertex z_{ij}": vector(row[:-1], True),
            "height e_{ij}": number(row[-1], True),
        }
        for kind in shown
        for j, row in enumerate(f.spec.parabolas[f.rows[kind]])
    )


def visits(f: Functions, points: Iterable[tuple[str, int, Array]]) -> Iterator[Block]:
    """A hull at each (name, kind, point), with the weights that let a reader check it."""
    hull, (low, high) = f.hull, f.spec.curvature or (0, 0)
    assert hull is not None

    def row(name: str, kind: int, x: Array) -> Row:
        parabolas = np.array((f.spec.parabolas or [])[f.rows[kind]])
        mix = lowest_mix(x - parabolas[:, :-1], parabolas[:, -1] / (high - low))
        loss, gradient, *_ = hull.at(f.rows[kind], x)
        weights = ", ".join(f"θ_{j + 1} = {number(mix[j])}" for j in np.flatnonzero(mix))
        values = name, str(kind + 1), vector(x), weights, vector(gradient), number(loss)
        return dict(zip(("point", "kind i", "x", "best θ", "∇f_i", "f_i"), values, strict=True))

    listed = list(points)
    shown = some(len(listed), _MOST_POINTS)
    yield Paragraph(
        "The functions at the points of this run follow. A θ is the best if every j that it uses "
        "has the least e_{ij} − (ℓ − m)⟨x − z, z_{ij}⟩ of all j."
        + f" Only {len(shown)} of {len(listed):,} rows are listed."
        * (len(shown) < len(listed))
    )
    yield table(row(*listed[k]) for k in shown)

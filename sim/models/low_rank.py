"""Training a wide first layer in the span of the rows that a client sees.

That layer's gradient is EᵀX, for errors E and rows X, so its update is AᵀX for some small A. The
steps need only A and the rows' Gram matrix G = XXᵀ: GA is what the update adds to the rows'
outputs, and ⟨A, GA⟩ is its squared norm. The update is formed once, at the end.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.problem import Indices, Local
from fedbound.sim.algorithm.rules import Value
from fedbound.sim.compute.blocks import blocks
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.norms import norm, quick_norm, squares_fit
from fedbound.sim.compute.products import product, wide_product
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.models.layers import Layers

if TYPE_CHECKING:
    from fedbound.sim.models.learner import Learner

_SMALLEST_LAYER = 2**12
_PASS = 40  # multiplications that take as long as a step's passes over one stored number
_GROUP = 2**18  # numbers in the rows that a CPU multiplies at once, and keeps in its cache
_CANCELLING = 3  # times the norm that its terms may be, if it is to keep all but its last few bits


def pays(widths: Sequence[int], counts: Indices, protocol: Protocol) -> bool:
    """Whether it takes clearly less work. Full batches keep the plain form.

    Their gradients cancel near an optimum, where norms from a Gram matrix would lose digits.
    """
    (inputs, outputs), steps, batch = widths[:2], protocol.local_steps, protocol.batch_size
    if protocol.example_clip_norm is not None:
        return False
    if batch is None or steps < 2 or inputs * outputs < _SMALLEST_LAYER:
        return False
    ranks = counts * (1 - (1 - 1 / counts) ** (protocol.gradients_per_client * batch))  # expected
    plain = steps * inputs * outputs * (2 * batch + _PASS)
    setup = np.mean(ranks * inputs * (2 * outputs + ranks))
    return bool(1.5 * (setup + steps * ranks.max() * outputs * (3 * batch + 2 * _PASS)) < plain)


def cost(widths: Sequence[int], rank: int, steps: int, batch: int) -> int:
    """Numbers in a client's rows, their table, the coordinates of u and g, and the steps' notes."""
    return rank * (widths[0] + 2 * rank + 3 * widths[1]) + steps * batch * (widths[1] + batch)


class Grams(NamedTuple):
    """The product of every two rows of one client: that of a and b is at `lines[a] + b`."""

    products: Tensor
    lines: Tensor

    @classmethod
    def of(cls, features: Tensor, counts: Indices) -> "Grams | None":
        """None if they would take over a quarter of the rows' own memory."""
        firsts, ends = counts.cumsum() - counts, (counts**2).cumsum()
        if 4 * ends[-1] > features.numel():
            return None
        starts, device, products = ends - counts**2, features.device, features.new_empty(ends[-1])
        for count in np.unique(counts).tolist():
            alike = np.flatnonzero(counts == count)[:, None]
            for some, _ in blocks(len(alike), 1, 4 * _GROUP // (count * features.shape[1])):
                rows = features[upload(firsts[alike[some]] + np.arange(count), device)]
                places = upload(starts[alike[some]] + np.arange(count**2), device)
                products[places] = rows.bmm(rows.mT).flatten(1)
        lines = (starts - firsts * (counts + 1)).repeat(counts)
        return cls(products, upload(lines + np.arange(len(lines)) * counts.repeat(counts), device))

    def among(self, rows: Tensor) -> Tensor:
        return self.products.take(self.lines[rows][..., None] + rows[:, None])


def _distinct(drawn: Indices) -> tuple[Indices, Indices, Indices]:
    """Each client's distinct rows, padded with repeats; their number; and each draw's place."""
    flat, client = drawn.reshape(len(drawn), -1), np.arange(len(drawn))[:, None]
    order = flat.argsort(1)
    ordered, places = flat[client, order], np.empty_like(flat)
    counted = (np.diff(ordered, prepend=-1) != 0).cumsum(1)
    basis = ordered[:, :1].repeat(counted.max(), 1)
    basis[client, counted - 1], places[client, order] = ordered, counted - 1
    return basis, counted[:, -1], places.reshape(drawn.shape)


class Span(Local):
    """The coordinates are Aᵀ [outputs, rank], and then the other tensors as they are.

    Products with X are taken for a few clients at a time, over no more rows than those have.
    """

    def __init__(
        self, problem: "Learner", layers: Layers, x: Tensor, drawn: Indices, keys: Tensor | None
    ):
        """`drawn` [R·C, gradients, B] are the rows, and `keys` their keys for dropout."""
        self._keys = keys
        basis, ranks, places = _distinct(drawn)
        (clients, rank), (inputs, outputs) = basis.shape, layers.widths[:2]
        weight, rows = problem.split(x)[0], upload(basis, x.device)
        features, columns = problem.features.flatten(1), clients // len(x)
        table = x.new_zeros((clients, rank, 2 * rank + outputs))
        self._gram, at_x = table[..., :rank], table[..., 2 * rank :]
        self._groups: list[tuple[slice, Tensor]] = []
        at_once = min(_GROUP // (rank * inputs), columns) if x.is_cpu else columns
        for replicates, some in blocks(len(x), columns, at_once):
            first = replicates.start * columns
            group = slice(first + some.start, first + some.stop)
            used = int(ranks[group].max())
            chosen = rows[group, :used].flatten()
            basis_rows = features.index_select(0, chosen).view(-1, used, inputs)
            at_x[group, :used] = wide_product(basis_rows, weight[replicates.start])
            if problem.grams is None:
                self._gram[group, :used, :used] = basis_rows.bmm(basis_rows.mT)
            self._groups.append((group, basis_rows))
        if problem.grams is not None:
            self._gram.copy_(problem.grams.among(rows))
        # For each row: its row of G, which row it is, and its outputs at x.
        table.diagonal(rank, 1, 2).fill_(1)
        self._table, self._columns = table.flatten(0, 1), [rank, rank, outputs]
        places += rank * np.arange(clients)[:, None, None]
        self._places = upload(places.swapaxes(0, 1), x.device).flatten(1).unbind()
        self._noted: list[tuple[Tensor, Tensor]] = []  # each step's errors, and its rows' G
        batch = clients, drawn.shape[-1]
        self._labels = problem.labels_of(upload(drawn.swapaxes(0, 1), x.device)).unbind()
        self._weights, self._rest = x.new_full(batch, 1 / batch[1]), x[:, None, inputs * outputs :]
        self._points = x.new_empty((len(x), columns, self._rest.shape[-1]))
        self._layers, self._tensors = layers, layers.rest_of(self._points.flatten(0, 1))
        self._shape, self._size = (clients, outputs, rank), outputs * rank
        self.width = self._size + self._rest.shape[-1]

    def gradient(self, u: Tensor, q: int) -> Tensor:
        torch.add(self._rest, u[..., self._size :], out=self._points)
        chosen = self._table.index_select(0, self._places[q]).view(*self._weights.shape, -1)
        similar, which, at_x = chosen.split_with_sizes(self._columns, -1)
        first = product(self._first(u), similar.mT).add_(at_x.mT)
        g = torch.empty_like(u)
        batch = self._labels[q], self._weights, self._layers.rest_of(g.flatten(0, 1))
        masks = self._layers.masks(None if self._keys is None else self._keys[:, q], u.dtype)
        error, _ = self._layers.backward(first, self._tensors, *batch, masks)
        product(error, which, self._first(g))
        self._last = error, similar, which
        return g

    def note(self, g: Tensor) -> Tensor:
        """The first layer's norm needs only the minibatch's own Gram matrix."""
        error, similar, which = self._last
        self._noted.append((error, product(similar, which.mT)))
        return quick_norm(g[..., self._size :])

    def steepest(self, notes: list[Tensor]) -> Tensor:
        errors, grams = map(torch.cat, zip(*self._noted, strict=True))
        return _norms(errors, grams, torch.stack(notes)).amax(0)

    def length(self, vectors: Tensor) -> Tensor:
        """⟨A, GA⟩ loses digits where the rows' terms cancel, and is then taken more precisely.

        A GPU cannot be asked where that is, so there it always is.
        """
        if vectors.is_cpu:
            estimate = self._estimated_length(vectors)
            terms = quick_norm(vectors[..., : self._size]) * self._longest_row.view_as(estimate)
            if (terms <= _CANCELLING * estimate).all():
                return estimate
        if vectors.dtype == torch.float64:
            return norm(self.expand(vectors))
        a, others = self._first(vectors).double(), quick_norm(vectors[..., self._size :])
        squares = a.bmm(self._exact_gram).mul_(a).sum((1, 2)).clamp_(min=0)
        return squares.sqrt_().view_as(others).hypot_(others)

    def projected(self, direction: Tensor) -> Tensor:
        """The first layer's part of ⟨AᵀX, r⟩ is ⟨Aᵀ, rXᵀ⟩, so each client has a vector."""
        shape = self._layers.shapes[0]
        weight, rest = direction[: math.prod(shape)].view(shape), direction[math.prod(shape) :]
        own = direction.new_zeros((*self._points.shape[:2], self.width))
        own[..., self._size :] = rest
        for group, rows in self._groups:
            self._first(own)[group, :, : rows.shape[1]] = (rows.to(weight.dtype) @ weight.T).mT
        return own

    def beyond(self, u: Tensor, radius: Value) -> Tensor:
        """On a CPU, the update itself decides wherever the rounding of ⟨A, GA⟩ could."""
        if not u.is_cpu:
            return super().beyond(u, radius)
        size, estimate = quick_norm(u[..., : self._size]), self._estimated_length(u)
        # An entry of G sums `inputs` products, and one of GA `rank`. The last sum is pairwise.
        roundings = self._layers.widths[0] + self._shape[2] + 64
        doubt = torch.finfo(u.dtype).eps / 2 * roundings * self._trace.view_as(size) * size**2
        unsure = ~((estimate**2 - radius**2).abs_() >= doubt).flatten().numpy()
        if unsure.any():
            a, others, norms = self._first(u), u.flatten(0, 1)[:, self._size :], estimate.view(-1)
            for group, rows in self._groups:
                if unsure[group].any():
                    first = a[group, :, : rows.shape[1]].bmm(rows).flatten(1)
                    norms[group] = norm(first).hypot_(norm(others[group]))
        return estimate > radius

    def expand(self, vectors: Tensor) -> Tensor:
        a, shape = self._first(vectors), self._layers.shapes[0]
        full = a.new_empty((len(a), math.prod(shape) + self._rest.shape[-1]))
        full[:, math.prod(shape) :] = vectors.flatten(0, 1)[:, self._size :]
        weights = full[:, : math.prod(shape)].unflatten(1, shape)
        for group, rows in self._groups:
            product(a[group, :, : rows.shape[1]], rows, weights[group])
        return full.unflatten(0, vectors.shape[:2])

    def _first(self, vectors: Tensor) -> Tensor:
        """Aᵀ, as a view."""
        return vectors.as_strided(self._shape, (self.width, self._shape[2], 1))

    def _estimated_length(self, vectors: Tensor) -> Tensor:
        return _norms(self._first(vectors), self._gram, quick_norm(vectors[..., self._size :]))

    @cached_property
    def _longest_row(self) -> Tensor:
        return self._gram.diagonal(0, 1, 2).amax(-1).sqrt()

    @cached_property
    def _trace(self) -> Tensor:
        return self._gram.diagonal(0, 1, 2).sum(-1, dtype=torch.float64)

    @cached_property
    def _exact_gram(self) -> Tensor:
        gram = torch.zeros_like(self._gram, dtype=torch.float64)
        for group, rows in self._groups:
            used, exact = rows.shape[1], rows.double()
            gram[group, :used, :used] = exact.bmm(exact.mT)
        return gram


def _norms(a: Tensor, gram: Tensor, others: Tensor) -> Tensor:
    """Of vectors that are `a` times rows with this Gram matrix, and then parts of these norms."""
    first = product(a, gram).mul_(a).sum((1, 2)).double().sqrt_() if a.is_cpu else None
    if first is None or not squares_fit(first):  # a saturated softmax's squares underflow
        peak = a.abs().amax((1, 2), keepdim=True).clamp_(min=torch.finfo(a.dtype).tiny)
        squares = product(a := a / peak, gram).mul_(a).sum((1, 2)).double()
        first = squares.clamp_(min=0).sqrt_().mul_(peak[:, 0, 0])
    return first.view_as(others).hypot_(others)

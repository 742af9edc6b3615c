"""Many clients' rows, lined up for one gradient call: minibatches, or all the rows of each."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.algorithm.problem import Indices, Local
from fedbound.sim.compute.blocks import blocks
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.norms import clipped
from fedbound.sim.models.dropout import row_keys

if TYPE_CHECKING:
    from fedbound.sim.models.learner import Learner

_AT_ONCE = 2**22  # numbers in the gradients of single rows, or in rows that are kept at hand


class _Piece(NamedTuple):
    members: Tensor  # [M], among the block's R·C clients
    rows: Tensor  # [M, B]
    weights: Tensor  # [M, B]
    places: Tensor  # [B], among each client's rows
    held: tuple[Tensor, Tensor] | None = None  # the rows' features and labels, if they are few


class LineUp:
    """The pieces of the latest full batches, for the rounds that train the same clients again."""

    def __init__(self) -> None:
        self._latest: tuple[bytes, list[_Piece]] = b"", []

    def pieces(self, problem: "Learner", clients: Indices) -> list[_Piece]:
        whose, pieces = self._latest  # in one read, since another lane may replace both
        if whose != clients.tobytes():
            pieces, row = list(_pieces(problem, clients)), math.prod(problem.features.shape[1:])
            if row * sum(piece.rows.numel() for piece in pieces) <= _AT_ONCE:
                pieces = [piece._replace(held=problem.rows(piece.rows)) for piece in pieces]
            self._latest = clients.tobytes(), pieces
        return pieces


class Minibatches(Local):
    def __init__(
        self,
        problem: "Learner",
        x: Tensor,
        owners: Indices,
        rows: Tensor,
        limits: Tensor | None,
        keys: Tensor | None,
    ):
        """`rows` is [gradients, R·C, B]. A small step takes less time than making its views.

        `limits` [R·C, 1] are the norms to which each client's rows are clipped, if they are.
        `keys` [R·C, gradients, B] decide the rows' dropout, if there is any.
        """
        self._limits, self._keys = limits, keys
        _, clients, batch = rows.shape
        self._problem, self._x, self.width = problem, x[:, None], x.shape[-1]
        self._rows, self._labels = rows.flatten(1).unbind(), problem.labels_of(rows).unbind()
        self._weights = x.new_full((clients, batch), 1 / batch)
        if problem.labels.ndim > 1:
            self._weights *= upload(problem.rows_per_label[owners, None], x.device).to(x.dtype)
        self._points = x.new_empty((len(x), clients // len(x), self.width))
        self._tensors = problem.split(self._points.flatten(0, 1))
        self._shape = (clients, batch, *problem.features.shape[1:])

    def gradient(self, u: Tensor, q: int) -> Tensor:
        torch.add(self._x, u, out=self._points)
        features = self._problem.features.index_select(0, self._rows[q]).view(self._shape)
        batch = self._tensors, features, self._labels[q], self._weights
        keys = None if self._keys is None else self._keys[:, q]
        return _gradients(self._problem, *batch, keys, self._limits).view(u.shape)


class FullBatches(Local):
    def __init__(
        self,
        problem: "Learner",
        x: Tensor,
        clients: Indices,
        limits: Tensor | None,
        keys: Tensor | None,
    ):
        """As `Minibatches`, but `keys` [R·C, gradients, 1] has one for all of a client's rows."""
        self._limits, self._keys = limits, keys
        self._problem, self._x, self.width = problem, x[:, None], x.shape[-1]
        self.pieces = problem.line_up.pieces(problem, clients)

    def gradient(self, u: Tensor, q: int) -> Tensor:
        points = (self._x + u).flatten(0, 1)
        if len(self.pieces) == 1:  # which then has every client, in order
            return self._of_piece(self.pieces[0], points, q).view(u.shape)
        total = torch.zeros_like(points)
        for piece in self.pieces:
            of_piece = self._of_piece(piece, points.index_select(0, piece.members), q)
            total.index_add_(0, piece.members, of_piece)
        return total.view(u.shape)

    def _of_piece(self, piece: _Piece, points: Tensor, q: int) -> Tensor:
        problem, members = self._problem, piece.members
        limits = None if self._limits is None else self._limits[members]
        keys = None if self._keys is None else row_keys(self._keys[members, q], piece.places)
        rows = piece.held or problem.rows(piece.rows)
        return _gradients(problem, problem.split(points), *rows, piece.weights, keys, limits)


def _gradients(
    problem: "Learner",
    tensors: list[Tensor],
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    keys: Tensor | None,
    limits: Tensor | None,
) -> Tensor:
    """Return [M, d] as `Learner.gradients` does, with each row's first clipped to its limit."""
    if limits is None:
        return problem.gradients(tensors, features, labels, weights, keys)
    if problem.layers is not None:
        excess = (problem.layers.row_norms(tensors, features, labels, keys) / limits).clamp(min=1)
        shares = (weights / excess).to(weights.dtype)
        return problem.gradients(tensors, features, labels, shares, keys)
    (models, rows), d = weights.shape, len(problem.start)
    total = weights.new_zeros((models, d))
    for some, span in blocks(models, rows, max(1, _AT_ONCE // d)):
        shares = weights[some, span]
        copies = [tensor[some].repeat_interleave(shares.shape[1], 0) for tensor in tensors]
        inputs, wanted = (
            values[some, span].flatten(0, 1)[:, None] for values in (features, labels)
        )
        own = None if keys is None else keys[some, span].reshape(-1, 1)
        each = problem.gradients(copies, inputs, wanted, shares.new_ones((shares.numel(), 1)), own)
        each = clipped(each.view(*shares.shape, d), limits[some, None])
        total[some] += (each * shares[..., None]).sum(1)
    return total


def _pieces(problem: "Learner", clients: Indices) -> Iterator[_Piece]:
    """All the clients' rows. Clients of like size share a piece, and large ones take several.

    A client is padded to less than twice its size, with its own rows at weight 0. The host only
    orders the clients, and the device lists their rows.
    """
    counts, device = problem.counts[clients], problem.labels.device
    widths = _by_the_largest(counts) if problem.keys is None else _by_own_size(counts)
    order = widths.argsort(stable=True)
    ordered, counts, widths = clients[order], counts[order], widths[order]
    known = np.stack([order, problem.first_rows[ordered], counts])
    members, firsts, sizes = upload(known[..., None], device)
    shares = upload(problem.rows_per_label[ordered, None] / counts[:, None], device).to(
        problem.dtype
    )
    places = torch.arange(widths[-1], device=device)
    starts = np.flatnonzero(np.diff(widths, prepend=0, append=0)).tolist()
    for start, stop in pairwise(starts):
        for some, span in blocks(stop - start, int(widths[start]), problem.rows_at_once):
            alike, slots = slice(start + some.start, start + some.stop), places[span]
            held = sizes[alike]
            rows, weights = firsts[alike] + slots % held, shares[alike] * (slots < held)
            yield _Piece(members[alike, 0], rows, weights, slots)


def _by_own_size(counts: Indices) -> Indices:
    """The next of 1, 2, 3, 4, 6, 8, 12…, so that no user decides how another is padded."""
    power = 2 ** np.frexp(counts - 1)[1].astype(np.int64)
    return np.where(4 * counts <= 3 * power, 3 * power // 4, power)


def _by_the_largest(counts: Indices) -> Indices:
    """The most rows of any client with the same next power of two."""
    classes, largest = np.frexp(counts - 1)[1], np.zeros(64, np.int64)
    np.maximum.at(largest, classes, counts)
    return largest[classes]

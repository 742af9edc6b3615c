"""Linear layers with elementwise activations and dropout between them, and their gradients by hand.

Activations are [M, width, B], with the rows last: a softmax over few classes is slow otherwise.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedbound.sim.compute.norms import norm
from fedbound.sim.compute.products import product
from fedbound.sim.models.dropout import Dropout

_ATEN: Any = torch.ops.aten
Masks = Mapping[int, Tensor]  # dropout's factors [M, width, B], by its place
_NOTHING: Mapping[int, Any] = MappingProxyType({})


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]  # in place, unless `backward` reads the input
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]  # of the error, the input and the output


RELU = Activation(Tensor.relu_, lambda error, _, out: _ATEN.threshold_backward(error, out, 0))
IDENTITY = Activation(lambda values: values, lambda error, *_: error)


class Layers:
    """Its tensors are each layer's weight and then its bias. `rest` is all but the first."""

    def __init__(
        self,
        widths: Sequence[int],
        activations: Sequence[Activation] | None = None,
        one_logit: bool = False,
        dropouts: Mapping[int, Dropout] = _NOTHING,
    ):
        """By default, ReLUs. `one_logit` z stands for the pair (0, z).

        `dropouts` are by place: 2k for the inputs of layer k, and 2k + 1 for its outputs before
        the activation.
        """
        self.widths, self._one_logit, self.dropouts = list(widths), one_logit, dropouts
        self._activations = [RELU] * (len(widths) - 2) if activations is None else activations
        self.shapes = [shape for i, o in pairwise(widths) for shape in ((o, i), (o,))]
        self._ends = list(accumulate(torch.Size(shape).numel() for shape in self.shapes))

    def rest_of(self, flat: Tensor) -> list[Tensor]:
        """Views of the last entries of flat [M, …], for each tensor but the first."""
        (models, width), (step, _) = flat.shape, flat.stride()
        first = flat.storage_offset() + width - self._ends[-1]
        return [
            flat.as_strided((models, *shape), (step, *shape[1:], 1), first + start)
            for shape, start in zip(self.shapes[1:], self._ends, strict=False)
        ]

    def masks(self, keys: Tensor | None, dtype: torch.dtype) -> Masks:
        """Return dropout's factors for rows with these keys [M, B]. With no keys, none drops."""
        if keys is None:
            return _NOTHING
        return {
            place: dropout.factors(keys, self.widths[(place + 1) // 2], dtype).mT
            for place, dropout in self.dropouts.items()
        }

    def gradients(
        self,
        tensors: list[Tensor],
        features: Tensor,
        labels: Tensor,
        weights: Tensor,
        keys: Tensor | None = None,
    ) -> Tensor:
        """[M, d] for M models, each on its own weighted rows [M, B]."""
        (weight, *rest), size, masks = tensors, self._ends[-1], self.masks(keys, weights.dtype)
        inputs = _masked(features.flatten(2).mT, masks, 0)
        flat, first = inputs.new_empty((inputs.shape[0], size)), product(weight, inputs)
        error, _ = self.backward(first, rest, labels, weights, self.rest_of(flat), masks)
        product(error, inputs.mT, flat.as_strided(weight.shape, (size, self.widths[0], 1)))
        return flat

    def row_norms(
        self, tensors: list[Tensor], features: Tensor, labels: Tensor, keys: Tensor | None
    ) -> Tensor:
        """Return the norm of each row's own gradient, [M, B], without forming that gradient.

        A layer's is its error times its input, so its norm is the product of theirs (Goodfellow,
        arXiv 1510.01799). The bias has the input 1.
        """
        (weight, *rest), masks = tensors, self.masks(keys, features.dtype)
        inputs = _masked(features.flatten(2).mT, masks, 0)
        *hidden, logits = self.forward(product(weight, inputs), rest, masks)
        error, squares = _error(logits, labels, logits.new_ones(()), self._one_logit), []
        for k in range(len(hidden), -1, -2):
            taken = _masked(hidden[k - 1], masks, k) if k else inputs
            squares.append(norm(error.mT) ** 2 * (norm(taken.mT) ** 2 + 1))
            if k:
                error = self._earlier_error(error, k, rest, hidden, masks)
        return torch.stack(squares).sum(0).sqrt()

    def forward(self, first: Tensor, rest: list[Tensor], masks: Masks = _NOTHING) -> list[Tensor]:
        """Given the first weight's product: each activation's input and output, then the logits."""
        values = [first.add_(rest[0].unsqueeze(-1))]
        for activation, weight, bias in zip(self._activations, rest[1::2], rest[2::2], strict=True):
            values[-1] = _masked(values[-1], masks, len(values))
            values.append(activation.forward(values[-1]))
            taken = _masked(values[-1], masks, len(values))
            values.append(product(weight, taken).add_(bias.unsqueeze(-1)))
        return values

    def backward(
        self,
        first: Tensor,
        rest: list[Tensor],
        labels: Tensor,
        weights: Tensor,
        out: list[Tensor],
        masks: Masks = _NOTHING,
    ) -> tuple[Tensor, Tensor]:
        """The loss's gradient in `first`, and the logits. Those in `rest` are written to `out`."""
        *hidden, logits = self.forward(first, rest, masks)
        error = _error(logits, labels, weights.unsqueeze(1), self._one_logit)
        for k in range(len(hidden), 0, -2):
            torch.sum(error, -1, out=out[k])
            product(error, _masked(hidden[k - 1], masks, k).mT, out[k - 1])
            error = self._earlier_error(error, k, rest, hidden, masks)
        torch.sum(error, -1, out=out[0])
        return error, logits

    def _earlier_error(
        self, error: Tensor, place: int, rest: list[Tensor], hidden: list[Tensor], masks: Masks
    ) -> Tensor:
        """Take the error of the layer whose inputs are at this place back to the layer before."""
        error = _masked(product(rest[place - 1].mT, error), masks, place)
        error = self._activations[place // 2 - 1].backward(error, *hidden[place - 2 : place])
        return _masked(error, masks, place - 1)


def _masked(values: Tensor, masks: Masks, place: int) -> Tensor:
    return values * masks[place] if place in masks else values


def _error(logits: Tensor, labels: Tensor, weights: Tensor, one_logit: bool) -> Tensor:
    """The gradient of the squared error for labels that are numbers, else of the cross-entropy."""
    if labels.is_floating_point():
        targets = labels.reshape(len(logits), logits.shape[2], -1).mT
        return (logits - targets).mul_(weights).mul_(2 / logits.shape[1])
    if one_logit:
        return logits.sigmoid().sub_(labels.unsqueeze(1)).mul_(weights)
    return logits.softmax(1).scatter_(1, labels.unsqueeze(1), -1, reduce="add").mul_(weights)

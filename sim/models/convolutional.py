"""The built-in `cnn`, with its gradients written by hand for a CPU.

They use no module and no autograd, so that threads can each train a client of their own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedbound.sim.models.architectures import channels_last, image_shape
from fedbound.sim.models.layers import Layers
from fedbound.sim.models.network import Network

_ATEN: Any = torch.ops.aten


class Convolutional(Network):
    """Its module must be an `architectures.cnn`."""

    by_hand = True

    @property
    def gradient_cost(self) -> int:  # type: ignore[override]
        """With u and x + u, which a cache should hold too."""
        return super().gradient_cost + 2 * len(self.start)

    def gradients(
        self,
        tensors: list[Tensor],
        features: Tensor,
        labels: Tensor,
        weights: Tensor,
        keys: Tensor | None = None,
    ) -> Tensor:
        flat = features.new_empty((len(labels), len(self.start)))
        for m, rows in enumerate(features):
            images = channels_last(rows, image_shape(tuple(rows.shape[1:]), "cnn"))
            of_model = [tensor[m] for tensor in tensors]
            _gradient(of_model, images, labels[m], weights[m], self.split(flat[m]))
        return flat


def _gradient(
    tensors: list[Tensor], images: Tensor, labels: Tensor, weights: Tensor, out: list[Tensor]
) -> None:
    """One model's gradient, written into `out`."""
    kernel1, bias1, kernel2, bias2, wide, *rest = tensors
    kernel2 = kernel2.contiguous(memory_format=torch.channels_last)
    first = functional.conv2d(images, kernel1, bias1).relu_()
    second = functional.conv2d(first, kernel2)
    pooled, largest = functional.max_pool2d_with_indices(second, [2, 2])
    inputs = pooled.add_(bias2[:, None, None]).relu_().flatten(1)

    products, rest = wide.mm(inputs.T)[None], [tensor[None] for tensor in rest]
    head, later = Layers([*wide.shape[::-1], len(out[-1])]), [part[None] for part in out[5:]]
    errors, _ = head.backward(products, rest, labels[None], weights[None], later)
    torch.mm(errors[0], inputs, out=out[4])

    error = _ATEN.threshold_backward(errors[0].T.mm(wide), inputs, 0).view(pooled.shape)
    of_bias2, error = error.sum((0, 2, 3)), torch.empty_like(pooled).copy_(error)
    error = _ATEN.max_pool2d_with_indices_backward(error, second, 2, 2, 0, 1, False, largest)
    error, of_kernel2, _ = _convolution_backward(error, first, kernel2, [True, True, False])
    error = _ATEN.threshold_backward(error, first, 0)
    _, of_kernel1, of_bias1 = _convolution_backward(error, images, kernel1, [False, True, True])
    for target, gradient in zip(out, (of_kernel1, of_bias1, of_kernel2, of_bias2), strict=False):
        target.copy_(gradient)


def _convolution_backward(
    error: Tensor, inputs: Tensor, kernel: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients in the inputs, the kernel and the bias, at stride 1 and without padding."""
    plain = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    return _ATEN.convolution_backward(error, inputs, kernel, [len(kernel)], *plain, wanted)

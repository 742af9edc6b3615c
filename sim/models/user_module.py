"""A working copy of a user's module, run on its own parameters as its author would run it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from fedbound.sim.errors import InputError


class WorkingCopy:
    """Whatever it keeps of the rows that it sees stays in it. The original never sees any."""

    def __init__(self, original: nn.Module, device: torch.device):
        self.module = copied(original).to(device)
        # A tied parameter is listed once, and so is clipped and noised once.
        named = self.module.named_parameters()
        self.trained = {name: p for name, p in named if p.requires_grad and p.numel()}
        self.recurrent = any(isinstance(layer, nn.RNNBase) for layer in self.module.modules())
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.register_forward_pre_hook(_as_indices)

    def logits(self, point: Tensor, rows: Tensor, training: bool) -> Tensor:
        vector_to_parameters(point.detach(), self.trained.values())
        if self.module.training != training:
            self.module.train(training)
        with blamed(rows):
            return on_rows(self.module, rows)

    def gradient(
        self, point: Tensor, rows: Tensor, training: bool, loss_of: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The loss of the rows' logits, and its gradient [d]."""
        cudnn = torch.backends.cudnn.enabled
        # cuDNN has no backward pass for a recurrent layer that is not training.
        torch.backends.cudnn.enabled = cudnn and (training or not self.recurrent)
        try:
            with torch.enable_grad():
                loss = loss_of(self.logits(point, rows, training))
                with blamed(rows):
                    loss.backward()
        finally:
            torch.backends.cudnn.enabled = cudnn
        parts = []
        for parameter in self.trained.values():
            found, parameter.grad = parameter.grad, None
            parts.append(torch.zeros_like(parameter) if found is None else found.to_dense())
        return loss.detach(), torch.cat([part.flatten() for part in parts])


def on_rows(forward: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """A module may work in place, and its `squeeze()` may take a batch of one for no batch."""
    return forward(rows.clone()) if len(rows) > 1 else forward(torch.cat([rows, rows]))[:1]


def copied(module: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise InputError(
            f"the model cannot be copied ({first_sentence(error)}). Give one that keeps no "
            "computed tensors; for weight norm, use torch.nn.utils.parametrizations."
        ) from error


@contextmanager
def blamed(rows: Tensor) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"the model fails on a batch of shape {tuple(rows.shape)}, in {rows.dtype} on "
            f"{rows.device} ({first_sentence(error)}). Make it fit all the data's rows."
        ) from error


def first_sentence(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).split('. ')[0].rstrip('.')}"


def _as_indices(_layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rows reach a module as floats, tokens too."""
    return (inputs[0].long(), *inputs[1:]) if inputs else inputs

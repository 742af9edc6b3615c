"""A working copy of a user's module, run on its own parameters as its author would run it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedbound.sim.compute.devices import raise_if_out_of_memory
from fedbound.sim.errors import InputError
from fedbound.sim.models.batchable import unfused
from fedbound.sim.models.copies import copied
from fedbound.sim.models.text import Text
from fedbound.sim.models.trainable import Trainable, trained_parameters


class Manner(NamedTuple):
    """How a module is run."""

    output: str | int | None = None  # which of its outputs, if it has several
    resting: frozenset[str] = frozenset()  # the layers that stay in eval mode while it trains
    casts_indices: bool = False  # whether floats become integers where they enter an embedding
    text: Text | None = None  # how it is called, if its rows are tokens


class WorkingCopy:
    """Whatever it keeps of the rows that it sees stays in it. The original never sees any."""

    def __init__(self, original: nn.Module, manner: Manner, device: torch.device):
        self.module, self._manner = copied(original, device), manner
        self.trainable = Trainable(self.module)
        self.trained = trained_parameters(self.module)
        self.recurrent = any(isinstance(layer, nn.RNNBase) for layer in self.module.modules())
        if manner.casts_indices:
            cast_indices(self.module)
        self._training: bool | None = None
        self.set_mode(True)

    def set_mode(self, training: bool) -> None:
        if self._training != training:
            self._training = training
            self.module.train(training)
            for name, layer in self.module.named_modules():
                if name in self._manner.resting:
                    layer.training = False

    def outputs(self, point: Tensor, rows: Tensor, training: bool) -> Tensor:
        for name, value in self.trainable.at(point.detach()).items():
            self.trained[name].data = value
        self.set_mode(training)
        return self._run(self.module, rows).to(point.dtype)

    def outputs_with(self, tensors: list[Tensor], rows: Tensor) -> Tensor:
        """As a function of the parts of x, for `vmap`."""
        parameters = self.trainable.parameters(tensors)
        with unfused(self.recurrent):
            found = self._run(partial(torch.func.functional_call, self.module, parameters), rows)
        return found.to(tensors[0].dtype)

    def gradient(
        self, point: Tensor, rows: Tensor, training: bool, loss_of: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The loss of the rows' outputs, and its gradient [d]."""
        cudnn = torch.backends.cudnn.enabled
        # cuDNN has no backward pass for a recurrent layer that is not training.
        at_rest = not training or bool(self._manner.resting)
        torch.backends.cudnn.enabled = cudnn and not (at_rest and self.recurrent)
        try:
            with torch.enable_grad():
                loss = loss_of(self.outputs(point, rows, training))
                with blamed(rows):
                    loss.backward()
        finally:
            torch.backends.cudnn.enabled = cudnn
        parts = []
        for parameter in self.trained.values():
            found, parameter.grad = parameter.grad, None
            parts.append(torch.zeros_like(parameter) if found is None else found.to_dense())
        return loss.detach(), self.trainable.flat(parts, point.dtype)

    def chosen(self, returned: Any) -> Tensor:
        """The output that is trained, of all that the module returned."""
        return _chosen(returned, self._manner.output)

    def _run(self, forward: Callable[[Tensor], Any], rows: Tensor) -> Tensor:
        if self._manner.text is not None:
            return text_outputs(forward, rows, self._manner.text)
        return outputs_of(forward, rows, self._manner.output)


def outputs_of(forward: Callable[[Tensor], Any], rows: Tensor, which: str | int | None) -> Tensor:
    """A module may work in place, and its `squeeze()` may take a batch of one for no batch."""
    torch.clear_autocast_cache()  # it would hold the weights of the call before
    with blamed(rows):
        found = _chosen(forward(rows.clone() if len(rows) > 1 else torch.cat([rows, rows])), which)
        return found if len(rows) > 1 else found[:1]


def text_outputs(forward: Callable[..., Any], rows: Tensor, text: Text) -> Tensor:
    """Return a text model's logits for rows of tokens."""
    torch.clear_autocast_cache()
    with blamed(rows):
        return text.logits(forward, rows)


def _chosen(returned: Any, which: str | int | None) -> Tensor:
    return returned if isinstance(returned, Tensor) else tensors_in(returned)[which]


def tensors_in(returned: Any) -> dict[Any, Tensor]:
    """By key, attribute or place. One that is named `logits` stands alone."""
    if isinstance(returned, Tensor):
        return {None: returned}
    if isinstance(logits := getattr(returned, "logits", None), Tensor):
        return {"logits": logits}
    if isinstance(returned, tuple | list):
        returned = dict(enumerate(returned))
    parts = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
    found = {key: part for key, part in parts.items() if isinstance(part, Tensor)}
    return {"logits": found["logits"]} if "logits" in found else found


def cast_indices(module: nn.Module) -> ExitStack:
    """From now on, or until what is returned is closed."""
    hooks = ExitStack()
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            hooks.enter_context(layer.register_forward_pre_hook(_as_indices))
    return hooks


@contextmanager
def blamed(rows: Tensor) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(
            f"the model fails on a batch of shape {tuple(rows.shape)}, in {rows.dtype} on "
            f"{rows.device} ({first_sentence(error)}). Make it fit all the data's rows."
        ) from error


def first_sentence(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).split('. ')[0].rstrip('.')}"


def close(a: Tensor, b: Tensor, tolerance: float = 1e-4) -> bool:
    """Equal but for rounding."""
    a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())


def _as_indices(_layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].long(), *inputs[1:]) if inputs else inputs

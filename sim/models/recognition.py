"""Whether a user's module is only linear layers, activations and dropout, by watching it run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedbound.sim.models.dropout import Dropout, rate_of
from fedbound.sim.models.layers import IDENTITY, RELU, Activation, Layers
from fedbound.sim.models.user_module import WorkingCopy

_ATEN: Any = torch.ops.aten


def _leaky_relu(negative_slope: float = 0.01) -> Activation:
    return Activation(
        lambda z: functional.leaky_relu(z, negative_slope),
        lambda error, z, _: _ATEN.leaky_relu_backward(error, z, negative_slope, False),
    )


def _elu(alpha: float = 1.0) -> Activation:
    return Activation(
        lambda z: functional.elu(z, alpha),
        lambda error, z, _: _ATEN.elu_backward(error, alpha, 1, 1, False, z),
    )


def _gelu(approximate: str = "none") -> Activation:
    return Activation(
        lambda z: functional.gelu(z, approximate=approximate),
        lambda error, z, _: _ATEN.gelu_backward(error, z, approximate=approximate),
    )


def _spellings(name: str) -> set[Any]:
    """As a function and as a method, in place or not."""
    found = (getattr(o, n, None) for o in (torch, Tensor, functional) for n in (name, f"{name}_"))
    return set(filter(callable, found))


_MAKERS: dict[str, Callable[..., Activation]] = {
    "relu": lambda: RELU,
    "tanh": lambda: Activation(Tensor.tanh_, lambda e, _, out: _ATEN.tanh_backward(e, out)),
    "sigmoid": lambda: Activation(Tensor.sigmoid_, lambda e, _, y: _ATEN.sigmoid_backward(e, y)),
    "silu": lambda: Activation(functional.silu, lambda e, z, _: _ATEN.silu_backward(e, z)),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
}
_ACTIVATIONS = {f: make for name, make in _MAKERS.items() for f in _spellings(name)}
_KEEPING = "view", "reshape", "flatten", "squeeze", "contiguous", "clone", "to", "float", "double"
_RESHAPES = {f for name in _KEEPING for f in _spellings(name)}
_ABOUT: Any = Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device
_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.__len__, *(about.__get__ for about in _ABOUT)}
_LOG_SOFTMAX = _spellings("log_softmax")


def recognised(working: WorkingCopy, point: Tensor, rows: Tensor, classes: bool) -> Layers | None:
    """The module's layers, if it does nothing else as it trains on these rows.

    With `classes` it may end in a log-softmax, which does not change the cross-entropy.
    """
    parameters = list(working.trained.values())
    if _has_backward_hooks(working.module) or any(p.dtype != rows.dtype for p in parameters):
        return None
    working.outputs(point, rows, training=True)
    given = rows.clone()
    with torch.enable_grad(), _Chain(given, parameters, classes) as chain:
        returned = working.module(given)
    return chain.layers(working.chosen(returned))


def _has_backward_hooks(module: nn.Module) -> bool:
    return any(m._backward_hooks or m._backward_pre_hooks for m in module.modules()) or any(
        p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters()
    )


class _Chain(TorchFunctionMode):
    """Each operation must be a known one, on the result of the one before."""

    def __init__(self, rows: Tensor, parameters: list[nn.Parameter], classes: bool):
        super().__init__()
        self._last: Tensor | None = rows  # None once the chain is broken
        self._unused, self._classes, self._ended = parameters, classes, False
        self._widths, self._after = [rows[0].numel()], list[Activation]()
        self._dropouts: dict[int, Dropout] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, last = func(*args, **kwargs or {}), self._last
        if func not in _QUESTIONS:
            follows = args and args[0] is last and torch.is_grad_enabled()
            alike = isinstance(result, Tensor) and last is not None and result.dtype == last.dtype
            known = follows and alike and self._take(func, args, kwargs or {}, result)
            self._last = result if known else None
        return result

    def layers(self, output: Tensor) -> Layers | None:
        whole = output is self._last and not self._unused and self._after[-1:] == [IDENTITY]
        if not whole or self._place in self._dropouts:
            return None
        return Layers(self._widths, self._after[:-1], self._widths[-1] == 1, self._dropouts)

    @property
    def _place(self) -> int:
        """Where the chain has got to, as `Layers` counts the places of dropout."""
        return 2 * len(self._after) - (self._after[-1:] == [IDENTITY])

    def _take(self, func: Any, args: Sequence[Any], keys: dict[str, Any], result: Tensor) -> bool:
        if result.shape[:1] != args[0].shape[:1] or self._ended:
            return False
        if func is functional.linear:
            expected, self._unused = self._unused[:2], self._unused[2:]
            self._widths.append(result.shape[-1])
            self._after.append(IDENTITY)
            in_order = [*map(id, args[1:])] == [*map(id, expected)]
            return in_order and len(expected) == result.ndim == 2
        if func in _ACTIVATIONS and self._after[-1:] == [IDENTITY]:
            options = {name: value for name, value in keys.items() if name != "inplace"}
            if "out" in options or any(isinstance(v, Tensor) for v in (*args[1:], *keys.values())):
                return False
            self._after[-1] = _ACTIVATIONS[func](*args[1:], **options)
            return True
        if func in _LOG_SOFTMAX:
            self._ended = True
            axis = keys.get("dim", args[1] if args[1:] else None)
            return (
                self._classes
                and axis in (1, -1)
                and result.shape[1:] == (self._widths[-1],) != (1,)
            )
        if func is functional.dropout and (rate := rate_of(*args[1:], **keys)):
            dropout = Dropout(rate, len(self._dropouts))
            return self._dropouts.setdefault(self._place, dropout) is dropout
        return func in _RESHAPES or func is functional.dropout

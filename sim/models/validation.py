"""Trying a module on a few rows, to learn whether it can be trained privately."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedbound.sim.compute.devices import generator_states, seeded
from fedbound.sim.errors import InputError
from fedbound.sim.models.user_module import WorkingCopy, close

_BYPASS = "which would bypass the clip and the noise"


def _refuse_batch_norm(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        is_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        if is_norm and (layer.training or layer.running_mean is None):
            raise InputError(
                f"the model's layer {name!r} is a {type(layer).__name__}, whose statistics learn "
                f"from the data, {_BYPASS}. Use nn.GroupNorm, or freeze it and put it in eval mode."
            )


class ModuleCheck:
    """Tries a module on a few rows, and watches it for state as the run goes on.

    Making one raises InputError if the module does not fit the rows, or could leak them.
    """

    def __init__(self, working: WorkingCopy, point: Tensor, rows: Tensor, spare: WorkingCopy):
        _refuse_batch_norm(working.module)
        self._working, self._point, self._rows = working, point, rows
        self._fixed = {name: tensor.clone() for name, tensor in self._fixed_tensors()}
        self._fixed = _caches(spare, point, rows) | self._fixed
        with seeded(0, point.device), torch.enable_grad():
            before = generator_states(point.device)
            logits, self.row_cost = self._measured_forward()
            after = generator_states(point.device)
        self.random, self.random_outside_torch = before != after, before[1:] != after[1:]
        self._logits = logits.detach()
        if not logits.requires_grad:
            raise InputError(
                "the model's output does not depend on any parameter that it trains. Unfreeze "
                "one, and keep it out of detach() and torch.no_grad()."
            )
        if {id(leaf) for leaf in _leaves(logits)} - {id(p) for p in working.trained.values()}:
            raise InputError(
                "the model uses a trainable tensor that is not among its own parameters, as "
                "through a lambda or a global. Make it a parameter or a submodule."
            )
        self._probe(rows.flip(0)[1:], training=True)
        self.require_unchanged()
        if not all(
            self.close(self._probe(rows, mode)[0], self._probe(rows[[0] * len(rows)], mode)[0])
            for mode in ((False,) if self.random else (False, True))
        ):
            raise InputError(
                "the model's output for a row depends on the other rows of its batch, so that a "
                "client's loss would depend on how its rows are batched. Normalise each row alone."
            )

    def require_unchanged(self) -> None:
        """State can change on some rows only, so this is asked again as the run goes on."""
        for name, tensor in self._fixed_tensors():
            if name not in self._fixed or not _same(self._fixed[name], tensor):
                raise InputError(
                    f"the model's {name!r} changes as it runs, {_BYPASS}. Use layers that keep no "
                    "state: nn.GroupNorm for running statistics, weight norm for spectral norm."
                )
        if not self.close(self._probe(self._rows, training=True), self._logits):
            raise InputError(
                f"the model's output depends on the rows that it saw before, {_BYPASS}. Keep no "
                "state between calls, and draw from torch's own generator."
            )

    def close(self, a: Tensor, b: Tensor) -> bool:
        return close(a, b, 5e-2) if self.coarse else close(a, b)

    def _probe(self, rows: Tensor, training: bool) -> Tensor:
        with seeded(0, rows.device), torch.enable_grad():  # as at first, since modules look at it
            return self._working.outputs(self._point, rows, training).detach()

    def _fixed_tensors(self) -> Iterator[tuple[str, Tensor]]:
        module = self._working.module
        yield from module.named_buffers()
        yield from ((k, p) for k, p in module.named_parameters() if not p.requires_grad)

    def _measured_forward(self) -> tuple[Any, int]:
        """The logits, and the numbers in one row's activations."""
        sizes = [self._rows.numel()]

        def count(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) and output else output
            sizes.append(first.numel() if isinstance(first, Tensor) else 0)

        point, seen = self._point.clone(), _Dtypes()
        with nn.modules.module.register_module_forward_hook(count), seen:
            logits = self._working.outputs(point, self._rows, training=True)
        self.coarse = not seen.dtypes.isdisjoint({torch.float16, torch.bfloat16})
        given = self._working.trainable.at(self._point)
        if not all(_same(p.detach(), given[name]) for name, p in self._working.trained.items()):
            raise InputError(
                f"the model changes its own parameters as it runs, {_BYPASS}. Remove what does, "
                "such as an embedding's max_norm."
            )
        return logits, sum(sizes) // len(self._rows)


def _caches(spare: WorkingCopy, point: Tensor, rows: Tensor) -> dict[str, Tensor]:
    """Buffers that are made at the first call may be, if rows that are nobody's give the same."""
    if all(b is not None for layer in spare.module.modules() for b in layer._buffers.values()):
        return {}
    with suppress(InputError), seeded(0, point.device), torch.no_grad():
        spare.outputs(point.clone(), torch.zeros_like(rows), training=True)
    return {name: buffer.clone() for name, buffer in spare.module.named_buffers()}


class _Dtypes(TorchFunctionMode):
    """Those of everything that is computed within it."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result


def _same(a: Tensor, b: Tensor) -> bool:
    a, b = a.to_dense(), b.to_dense()
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _leaves(output: Tensor) -> Iterator[Tensor]:
    """The trainable tensors that it was computed from."""
    seen, nodes = set(), [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable

"""How far rounding can move a user's formula: its inputs' rounding, and that of its own steps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedbound.sim.algorithm.rules import Tensors
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.norms import norm
from fedbound.sim.measure.quantity import training_error

_PAIRS = 3
_INEXACT = "add sub rsub mul div truediv rdiv pow matmul dot inner sum mean norm vector_norm einsum"
_OPERATIONS = {*_INEXACT.split(), "sqrt", "square", "exp", "log", "var", "std", "cumsum"}


class Shake(TorchFunctionMode):
    """Within it, the result of each inexact operation is off by a random share."""

    def __init__(self, seed: int, error: float):
        super().__init__()
        self._seed, self._error, self._rng = seed, error, np.random.default_rng(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = func.__name__.removeprefix("__").removesuffix("__").removeprefix("linalg_")
        if name in _OPERATIONS and isinstance(result, Tensor) and result.is_floating_point():
            return result * (1 + training_error("float64", 1) * self._rng.standard_normal())
        return result

    def inputs(self, tensors: Tensors) -> Tensors:
        """Each vector moved at random by the error's share of its length."""
        shaken = dict(tensors)
        for name, value in tensors.items():
            if value.dim() > 1:
                rng = np.random.default_rng([self._seed, *name.encode()])
                pattern = upload(rng.standard_normal(value.shape[-1]), value.device)
                shaken[name] = value + self._error * norm(value)[..., None] * pattern
        return shaken


def shakes(like: Tensor, local_steps: int) -> Iterator[Shake]:
    """In opposite pairs, so that a value on a threshold falls on both sides of it."""
    error = training_error(str(like.dtype).removeprefix("torch."), local_steps)
    return (Shake(seed, sign * error) for seed in range(_PAIRS) for sign in (1, -1))

"""Applying a function of one replicate, or of one client, to many. It never sees two at once."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedbound.sim.algorithm.chance import CannotDraw
from fedbound.sim.algorithm.rules import Tensors
from fedbound.sim.algorithm.user.guard import Guard
from fedbound.sim.compute.devices import CPU, is_out_of_memory, raise_if_out_of_memory
from fedbound.sim.errors import InputError, failure

warnings.filterwarnings("ignore", "There is a performance drop")  # where vmap itself loops

OfOne = Callable[[Tensors], Tensors]
# In a loop, clients can take different branches. While any returns WAITING, only that is kept, as 0
# for the others. A result whose name begins with OPTIONAL is NaN for those who lack it.
WAITING, OPTIONAL = "waiting", "optional "


class Lifter:
    """By `torch.vmap`, or in a loop once that has failed, as it does on an `if` or on NumPy.

    A loop runs on the host, where NumPy works and an `if` does not wait for a GPU. So does a
    function that has failed on a GPU, as it does if it holds or makes a tensor on the CPU.
    """

    def __init__(self, guard: Guard, looped: bool = False):
        self._guard, self.looped, self._needs_host = guard, looped, False

    def __call__(self, function: OfOne, shared: Tensors, each: Tensors | None = None) -> Tensors:
        """`shared` are [R, …], and `each` [R, C, …]. The function gets its own copies of both."""
        return self._guard.without_draws(lambda: self._placed(function, shared, each))

    def _placed(self, function: OfOne, shared: Tensors, each: Tensors | None) -> Tensors:
        if (device := shared["x"].device).type != "cuda":
            return self._lifted(function, shared, each)
        if not (self.looped or self._needs_host):
            if (found := self._vectorised(function, shared, each)) is not None:
                return found
            self._needs_host = True
        found = self._lifted(function, _moved(shared, CPU), each and _moved(each, CPU))
        return _moved(found, device)

    def _lifted(self, function: OfOne, shared: Tensors, each: Tensors | None) -> Tensors:
        def guarded(shared: Tensors, each: Tensors) -> Tensors:
            result = _on_copies(function, shared, each)
            self._guard.require_unchanged()
            return result

        if not self.looped:
            if (found := self._vectorised(function, shared, each)) is not None:
                return found
            self.looped = True
        if each is None:
            return _stacked([guarded(one, {}) for one in _unbound(shared)])
        rows = zip(_unbound(shared), _unbound(each), strict=True)
        return _stacked([_stacked([guarded(one, c) for c in _unbound(row)]) for one, row in rows])

    def _vectorised(self, function: OfOne, shared: Tensors, each: Tensors | None) -> Tensors | None:
        """Return the results by `torch.vmap`, or None if the function fails under it."""
        of_one = partial(_on_copies, function)
        inner = of_one if each is None else torch.vmap(of_one, (None, 0))
        try:
            return torch.vmap(inner)(shared, each or {})
        except (RuntimeError, InputError) as error:
            if isinstance(error, CannotDraw) or is_out_of_memory(error):
                raise
            return None
        finally:
            self._guard.require_unchanged()


def _on_copies(function: OfOne, shared: Tensors, each: Tensors) -> Tensors:
    return function({name: value.clone() for name, value in (shared | each).items()})


def _moved(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: value.to(device) for name, value in tensors.items()}


def _unbound(tensors: Tensors) -> list[Tensors]:
    return [dict(zip(tensors, one, strict=True)) for one in zip(*tensors.values(), strict=True)]


def _stacked(results: list[Tensors]) -> Tensors:
    if waiting := next((one for one in results if WAITING in one), None):
        results = [
            one if WAITING in one else {WAITING: torch.zeros_like(waiting[WAITING])}
            for one in results
        ]
    some = {k: v for one in results for k, v in one.items() if k.startswith(OPTIONAL)}
    lacking = {name: torch.full_like(value, torch.nan) for name, value in some.items()}
    results = [lacking | one for one in results]
    if len({tuple(sorted((k, v.shape) for k, v in one.items())) for one in results}) > 1:
        raise InputError(
            "your algorithm sends or keeps different names or shapes for different clients or "
            "replicates. Give all the same."
        )
    return {name: torch.stack([one[name] for one in results]) for name in results[0]}


def called(function: Callable[..., Any], /, *arguments: Any, **keys: Any) -> Any:
    """A user's function, whose failure becomes a message that names the line."""
    try:
        return function(*arguments, **keys)
    except CannotDraw:
        raise
    except (Exception, SystemExit) as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{failure(error, function)}.") from error


def as_tensor(value: Any, like: Tensor, what: str, shape: torch.Size | None = None) -> Tensor:
    """What a user's function gave, in the run's precision."""
    try:
        tensor = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        found = "None; is a `return` missing?" if value is None else f"a {type(value).__name__}."
        raise InputError(f"{what} should be a tensor or a number, but is {found}") from None
    if shape is not None and tensor.shape != shape:
        raise InputError(f"{what} should have shape {tuple(shape)}, but has {tuple(tensor.shape)}.")
    return tensor

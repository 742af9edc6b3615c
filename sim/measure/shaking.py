"""How far rounding can move a user's formula: its inputs' rounding, and that of its own steps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedbound.sim.algorithm.rules import Tensors
from fedbound.sim.compute.devices import upload
from fedbound.sim.compute.norms import norm
from fedbound.sim.config.options import SCHEDULED
from fedbound.sim.measure.quantity import training_error
from fedbound.sim.measure.state import View, hyperparameter, states
from fedbound.sim.measure.views import ClientView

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

    def inputs(self, tensors: Tensors, sizes: Tensors, axes: int) -> Tensors:
        """Each moved at random, by the error's share of its length and of what it was made of.

        The first `axes` count replicates and clients. Whole numbers and the config's are exact.
        """
        shaken = dict(tensors)
        for name in tensors.keys() - SCHEDULED:
            value, rng = tensors[name], np.random.default_rng([self._seed, *name.encode()])
            flat = value.reshape(*value.shape[:axes], -1)
            if value.dim() > axes:
                size = norm(flat) + sizes.get(name, 0)
            else:
                size = value.abs() * (value != value.round())
            pattern = upload(rng.standard_normal(flat.shape[-1]), value.device)
            shaken[name] = (flat + self._error * size[..., None] * pattern).view_as(value)
        return shaken


def sizes_of(view: View, curvature: Tensor | float) -> Tensors:
    """What each vector may have cancelled from, as checks/judging/rounding.py has it."""
    assert view.before is not None
    rows, state = view.now.rows, states(view)
    position, tau = norm(view.state.x[rows]), hyperparameter("tau", view)[:, None]
    terms = curvature * position + view.before.grad_scale[rows] + norm(view.before.gradient[rows])
    if isinstance(view, ClientView):
        steepest, alpha = view.trained.max_grad_norm, view.clipped.alpha
        path = tau * steepest + norm(view.update)
        sent = alpha * (path + view.clipped.norm_before)
        sizes = {"gradient": terms, "local_gradient": terms[:, None] + steepest}
        sizes |= {"update": path, "iterate": path, "sent": sent}
        made_of = steepest + path + sent
    else:
        each = view.cohort
        paths = tau * each["max_grad_norm"] + each["update_norm"] + each["masked_norm"]
        sent = (each["alpha"] * paths * view.present).nansum(1) / view.now.cohort_size
        steepest, step = each["max_grad_norm"].nan_to_num(posinf=0).amax(1), view.next_x - view.x
        sizes = {"gradient": terms + steepest, "aggregate": sent, "released": sent}
        sizes |= {"next_gradient": terms + steepest + curvature * norm(step)}
        sizes |= {"next_x": position + hyperparameter("server_lr", view) * sent}
        made_of = steepest + sent + norm(view.noise)
    for name in state:  # gradients or updates, as far as is known
        before = state[name.removeprefix("next_")]
        sizes[name] = made_of + norm(before.reshape(*made_of.shape, -1))
    return sizes


def shakes(like: Tensor, local_steps: int) -> Iterator[Shake]:
    """In opposite pairs, so that a value on a threshold falls on both sides of it."""
    error = training_error(str(like.dtype).removeprefix("torch."), local_steps)
    return (Shake(seed, sign * error) for seed in range(_PAIRS) for sign in (1, -1))

"""Dropout whose masks follow from a key for each row, and not from torch's generator.

That generator hands out its numbers by position, so a user's masks would depend on who trains
beside it, and one user more would move everybody's update. A row's key comes from its user's own
draws. Any number of users can then train at once, and every engine gives them the same masks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedbound.sim.algorithm.problem import Uniforms
from fedbound.sim.compute.devices import upload

_LEVELS = 2**16  # an entry takes 16 random bits, so a rate is rounded to a multiple of 2⁻¹⁶
_PER_WORD = 4  # entries that one 64-bit word decides
# SplitMix64's increment and its two multipliers, and an unrelated odd number, as signed integers.
_INCREMENT, _FIRST, _SECOND, _PER_ROW = (
    np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD1B54A32D192ED03], "u8")
    .view(np.int64)
    .tolist()
)
# For each function, how many of the last axes share one decision.
_SHARED_AXES: dict[Callable[..., Tensor], int] = {
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}


class Dropout(NamedTuple):
    """One call of dropout in a model's forward pass."""

    rate: float
    number: int  # of the calls before it

    def factors(self, keys: Tensor, entries: int, dtype: torch.dtype) -> Tensor:
        """Return [*keys.shape, entries]: 0 for an entry that is dropped, and else 1/(1 − rate)."""
        first, dropped = self.number << 32, round(self.rate * _LEVELS)
        if dropped == _LEVELS:
            return keys.new_zeros((*keys.shape, entries), dtype=dtype)
        places = torch.arange(first, first + math.ceil(entries / _PER_WORD), device=keys.device)
        levels = _mixed(keys[..., None] + places * _INCREMENT).view(torch.int16)[..., :entries]
        return (levels >= dropped - _LEVELS // 2).to(dtype).mul_(_LEVELS / (_LEVELS - dropped))


def _mixed(bits: Tensor) -> Tensor:
    """SplitMix64's output function. torch's integers are signed, so each shift needs a mask."""
    for shift, factor in (30, _FIRST), (27, _SECOND), (31, 1):
        bits = bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    return bits


def keys_from(samples: Uniforms, device: torch.device) -> Tensor:
    """Return a key for each of a client's random numbers."""
    return upload(np.ascontiguousarray(samples).view(np.int64), device)


def row_keys(keys: Tensor, places: Tensor) -> Tensor:
    """Return keys for the rows at these places of a full batch, which has drawn only one."""
    return keys + places * _PER_ROW


def rate_of(p: float = 0.5, training: bool = True, inplace: bool = False) -> float:
    """Return the share that a call of dropout with these further arguments drops."""
    return p if training else 0.0


class KeyedDropout(TorchFunctionMode):
    """Within this, torch's dropout takes its masks from the rows' keys [B]. None turns it off."""

    def __init__(self, keys: Tensor | None):
        super().__init__()
        self._keys, self._calls = keys, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _SHARED_AXES or not 0 < (rate := rate_of(*args[1:], **kwargs)) <= 1:
            return func(*args, **kwargs)
        values, shared = args[0], _SHARED_AXES[func]
        if shared and values.dim() != shared + 2:  # torch has rules of its own for these
            return func(*args, **kwargs)
        if self._keys is None:
            return values
        shape = (*values.shape[: values.dim() - shared], *[1] * shared)
        # A tensor whose first axis is not the rows is masked as a whole, from the first row's key.
        keys = self._keys if shape[:1] == self._keys.shape else self._keys[:1]
        dropout, self._calls = Dropout(rate, self._calls), self._calls + 1
        factors = dropout.factors(keys, math.prod(shape) // len(keys), values.dtype).reshape(shape)
        return values.mul_(factors) if kwargs.get("inplace") else values * factors

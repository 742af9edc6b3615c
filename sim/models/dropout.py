"""Dropout whose masks follow from a key for each row, and not from torch's generator.

That generator hands out its numbers by position, so a user's masks would depend on who trains
beside it, and one user more would move everybody's update. A row's key comes from its user's own
draws. Any number of users can then train at once, and every engine gives them the same masks.
"""

import math
from collections.abc import Callable, Sequence
from types import FunctionType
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
_SELU_FLOOR = -1.7580993408473766
# A mode sees torch's multi-head attention as one call. This copy lets it see the calls inside.
_ATTENTION: Any = functional.multi_head_attention_forward
_OPEN_ATTENTION = FunctionType(
    _ATTENTION.__code__,
    _ATTENTION.__globals__ | {"has_torch_function": lambda _: False},
    argdefs=_ATTENTION.__defaults__,
)


class Dropout(NamedTuple):
    """One call of dropout in a model's forward pass."""

    rate: float
    number: int  # of the calls before it

    def factors(self, keys: Tensor, entries: int, dtype: torch.dtype) -> Tensor:
        """Return [*keys.shape, entries]: 0 for an entry that is dropped, and else 1/(1 − rate)."""
        dropped = round(self.rate * _LEVELS)
        if dropped == _LEVELS:
            return keys.new_zeros((*keys.shape, entries), dtype=dtype)
        words = _words(keys, self.number, math.ceil(entries / _PER_WORD))
        levels = words.view(torch.int16)[..., :entries]
        return (levels >= dropped - _LEVELS // 2).to(dtype).mul_(_LEVELS / (_LEVELS - dropped))


def _words(keys: Tensor, call: int, count: int) -> Tensor:
    """Return [*keys.shape, count] random 64-bit words, from each key's SplitMix64 stream.

    Each call has a stretch of the stream. torch's integers are signed, so a shift needs a mask.
    """
    places = torch.arange(call << 32, (call << 32) + count, device=keys.device)
    bits = keys[..., None] + places * _INCREMENT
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
    """Within this, a module's dropout follows the rows' keys [B]. With no keys it is off.

    That covers plain, channel-wise, alpha and attention dropout, and noise from `rand_like` or
    `randn_like`. Any other draw still comes from torch's generator.
    """

    def __init__(self, keys: Tensor | None):
        super().__init__()
        self._keys, self._calls = keys, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SHARED_AXES and 0 < (rate := rate_of(*args[1:], **kwargs)) <= 1:
            values, shared = args[0], _SHARED_AXES[func]
            if not shared or values.dim() == shared + 2:  # torch has its own rules for other shapes
                factors = self._factors(values, rate, shared)
                return values.mul_(factors) if kwargs.get("inplace") else values * factors
        if func is functional.alpha_dropout and 0 < (rate := rate_of(*args[1:], **kwargs)) < 1:
            return self._alpha_dropout(args[0], rate, kwargs["inplace"])
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is _ATTENTION:
            with self:
                return _OPEN_ATTENTION(*args, **kwargs)
        if func in (torch.rand_like, torch.randn_like) and not kwargs:
            return self._noise(args[0], normal=func is torch.randn_like)
        return func(*args, **kwargs)

    def _next(self, shape: Sequence[int], keys: Tensor) -> tuple[Tensor, int, int]:
        """Return the keys for a tensor of this shape, the call's number, and each key's entries.

        A tensor whose first axis is not the rows is drawn as a whole, from the first row's key.
        """
        keys = keys if tuple(shape[:1]) == keys.shape else keys[:1]
        self._calls += 1
        return keys, self._calls - 1, math.prod(shape) // len(keys)

    def _factors(self, values: Tensor, rate: float, shared: int = 0) -> Tensor | float:
        if self._keys is None:
            return 1.0
        shape = (*values.shape[: values.dim() - shared], *[1] * shared)
        keys, number, entries = self._next(shape, self._keys)
        return Dropout(rate, number).factors(keys, entries, values.dtype).reshape(shape)

    def _alpha_dropout(self, values: Tensor, rate: float, in_place: bool) -> Tensor:
        """Dropped entries take SELU's lowest value, and all are rescaled (Klambauer et al.)."""
        if not isinstance(factors := self._factors(values, rate), Tensor):
            return values
        scale = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
        found = (values.where(factors > 0, _SELU_FLOOR) - rate * _SELU_FLOOR) * scale
        return values.copy_(found) if in_place else found

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *more: Any,
        **options: Any,
    ) -> Tensor:
        """torch gives the attention weights themselves if the values are an identity matrix."""
        attend = functional.scaled_dot_product_attention
        if not dropout_p or options.get("enable_gqa"):
            return attend(query, key, value, attn_mask, dropout_p, *more, **options)
        identity = torch.eye(length := value.shape[-2], dtype=value.dtype, device=value.device)
        identity = identity.expand(*value.shape[:-1], length)
        weights = attend(query, key, identity, attn_mask, 0.0, *more, **options)
        return (weights * self._factors(weights, dropout_p)) @ value

    def _noise(self, like: Tensor, normal: bool) -> Tensor:
        """Noise cannot be turned off, so with no keys it is a fixed draw."""
        given = torch.arange(1, device=like.device) if self._keys is None else self._keys
        words = _words(*self._next(like.shape, given)).reshape(like.shape)
        centred = ((words >> 40).double() + 0.5) * 2.0**-24  # 24 bits, strictly inside ±1/2
        found = (2 * centred).erfinv() * 2**0.5 if normal else centred + (0.5 - 2.0**-25)
        return found.to(like.dtype)

"""Running a module under `vmap`, which lacks rules for some of torch's fused kernels.

A loop over clients spends about half a millisecond on each gradient, however small the module.
Plain operations for all clients at once are far faster than that on a small module, and slower than
the fused kernels on a large one.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_ATEN: Any = torch.ops.aten
_RECURRENT = {
    getattr(torch, name): getattr(_ATEN, name).input
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
# For each kind of layer, the numbers in one gradient from which a CPU is faster in a loop.
_BREAK_EVEN = {nn.modules.conv._ConvNd: 2**18, nn.MultiheadAttention: 2**18, nn.RNNBase: 2**15}


def is_faster_in_a_loop(module: nn.Module, numbers: int) -> bool:
    """Return whether a CPU should train it client by client, with so many numbers a gradient."""
    return any(
        isinstance(layer, kind) and numbers > most
        for layer in module.modules()
        for kind, most in _BREAK_EVEN.items()
    )


@contextmanager
def unfused(recurrent: bool) -> Iterator[None]:
    """Within this, attention is made of plain operations, and recurrent layers are if asked."""
    with sdpa_kernel(SDPBackend.MATH), _StepByStep() if recurrent else nullcontext():
        yield


class _StepByStep(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = _RECURRENT[func].decompose if func in _RECURRENT else func
        return run(*args, **kwargs or {})

"""Running torch code with every operation rounded more coarsely, to see what rounding decides.

Unlike balls this proves nothing, but it works on any code and at any size. It also shows the effect
of numbers that were rounded before they reached torch, such as P/N, which balls take as exact.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.trace.mode import OperationMode

# For each type, the integers of its size, and a mask of the last bits, which are given up.
_COARSER = {torch.float64: (np.int64, 2**8 - 1), torch.float32: (np.int32, 2**4 - 1)}


class Perturbation(OperationMode):
    """Rounds each result up or down to fewer bits, as a hash of its value and `key` decides.

    So equal values stay equal, and short ones such as 0, 1 and 3/8 stay exact. With `opposite`,
    each value is rounded the other way, so that one of the two runs falls on each side of it.
    """

    def __init__(self, key: int, opposite: bool):
        super().__init__()
        self._key, self._opposite = key, opposite

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.dtype in _COARSER and not op.is_view:
            integers, last = _COARSER[result.dtype]
            bits = (result.detach() if result.requires_grad else result).numpy().view(integers)
            if np.count_nonzero(bits & last):  # copies, signs and clamps leave nothing to round
                bits += (bits % self._key & 1 == self._opposite) * integers(last)
                bits &= ~last
        return result


def perturbations(pairs: int) -> Iterator[Perturbation]:
    """Yield one or two pairs of opposite perturbations. The keys are arbitrary primes."""
    return (Perturbation(key, flip) for key in (8191, 131071)[:pairs] for flip in (False, True))

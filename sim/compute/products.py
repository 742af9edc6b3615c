"""Matrix products, each by the library that is fastest for its shape on a CPU."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_SMALL = 2**16  # multiplications in one product; NumPy's BLAS starts no threads for so few
_LARGE = 2**20  # from which torch may as well take one product after another
_WIDE = 2**22  # from which oneDNN's speed outweighs copying to and from its tensors


def wide_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Return rows [..., inputs] times the transpose of weight [outputs, inputs], without autograd.

    torch's usual BLAS leaves out AVX-512 on AMD's processors, and is then half as fast as oneDNN.
    """
    suits = rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if suits and rows.numel() * len(weight) >= _WIDE and len(weight) >= 16:
        return functional.linear(rows.to_mkldnn(), weight.to_mkldnn()).to_dense()
    return rows @ weight.T


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`bmm`, without autograd. `out` may have gaps between its matrices.

    On a CPU torch is slow to write with gaps, and takes four times as long as NumPy over small
    matrices if the second is transposed.
    """
    if not a.is_cpu:
        return torch.bmm(a, b, out=out)
    (_, rows, inner), columns = a.shape, b.shape[2]
    gaps = out is not None and not out.is_contiguous()
    awkward = gaps or (b.stride(2) > 1 and columns <= 16 < inner)
    if awkward and rows * inner * columns <= _SMALL and min(rows, inner, columns) > 1:
        with np.errstate(all="ignore"):
            found = np.matmul(a.numpy(), b.numpy(), out=None if out is None else out.numpy())
        return torch.from_numpy(found) if out is None else out
    if out is None or not gaps or rows * inner * columns > _LARGE:
        return torch.bmm(a, b, out=out)
    return out.copy_(a.bmm(b))

"""Correlated noise, one round at a time. Part of the privacy-critical core."""

from collections.abc import Mapping

from torch import Tensor

from fedbound.sim.noise.matrix import NoiseMatrix

# What one message's noise remembers, each [R, width]. Whoever has it can subtract past noise.
Buffers = tuple[Tensor, ...]
NoiseState = Mapping[str, Buffers]  # by message


def correlate(
    matrix: NoiseMatrix, t: int, fresh: Tensor, buffers: Buffers
) -> tuple[Tensor, Buffers]:
    """Return (C⁻¹z)_t and the next buffers, given z_t and the buffers that round t − 1 left.

    This is forward substitution. A banded matrix keeps its last p − 1 results, and a BLT one a
    fading sum of them for each decay. There are no buffers before the first round or after the
    last. They have unit scale, so that a clip norm that changes only multiplies the result.
    """
    solved = fresh.clone()
    for weight, buffer in zip(matrix.weights, buffers, strict=False):
        solved.add_(buffer, alpha=-weight)
    if t + 1 == matrix.rounds:
        buffers = ()
    elif not matrix.decays:
        buffers = (solved, *buffers)[: len(matrix.weights)]
    elif buffers:
        buffers = tuple(solved.add(b, alpha=d) for b, d in zip(buffers, matrix.decays, strict=True))
    else:
        buffers = (solved,) * len(matrix.decays)
    return solved * float(matrix.scales[t]), buffers

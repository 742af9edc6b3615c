"""Lower-triangular Toeplitz matrices as truncated power series, multiplied by the FFT.

A series is the matrix's first column, along the last axis of an array.
"""

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[np.float64]


def product(a: _Array, b: _Array, terms: int) -> _Array:
    """Return the first terms of a·b, which is the matrix of `a` times the vector `b`."""
    size = min(
        odd << ((2 * terms - 1) // odd).bit_length() for odd in (1, 3, 5, 9)
    )  # the FFT is fast at these
    spectra = (np.fft.rfft(series[..., :terms], size) for series in (a, b))
    return np.fft.irfft(np.multiply(*spectra), size)[..., :terms]


def transposed_product(a: _Array, b: _Array) -> _Array:
    """Return the transposed matrix of `a` times the vector `b`."""
    return product(a, b[..., ::-1], b.shape[-1])[..., ::-1]


def reciprocal(a: _Array, terms: int) -> _Array:
    """Return the first terms of 1/a, by Newton's iteration, which doubles the known ones."""
    known = 1 / a[:1]
    while (done := len(known)) < terms:
        error = product(a, known, min(2 * done, terms))[done:]
        known = np.concatenate([known, -product(known, error, len(error))])
    return known

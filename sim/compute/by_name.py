"""Random numbers that belong to one user, whoever else is in the data.

A shared stream hands out its numbers by position, so one user more would change everybody's
hold-out and minibatches, and move the sum by far more than the clip norm. Here each user has a
SplitMix64 stream of its own, keyed by its name. The guarantee does not need these to be secret.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]


def keys_of(names: Iterable[str]) -> Keys:
    encoded = (name.encode(errors="surrogatepass") for name in names)
    digests = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in encoded)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def derived(keys: Keys, places: ArrayLike) -> Keys:
    """The numbers at these places of the keys' streams. Each can key a further stream."""
    bits = keys + (np.array(places, np.uint64, ndmin=1) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> shift
        bits *= np.uint64(factor)
    bits ^= bits >> 31
    return bits


def uniforms(keys: Keys, places: ArrayLike) -> NDArray[np.float64]:
    """The same, on [0, 1)."""
    return np.multiply((derived(keys, places) >> 11).view(np.int64), 2.0**-53, dtype=np.float64)

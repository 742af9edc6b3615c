"""Features for a column's rare values, which are too many to list and may not be published.

Each value is hashed to a few of a fixed number of features, with random signs (Weinberger et al.,
"Feature Hashing for Large Scale Multitask Learning"). A model then stores no name.
"""

import hashlib
import math

import numpy as np

from fedbound.sim.data.curator import Array
from fedbound.sim.data.names import plain_whole
from fedbound.sim.data.source import Integers

_PLACES = 2  # features of one value; two values hardly ever share both
# The length of a value's features. A rare feature of length 1 is learnt too slowly, and one of 8
# takes too much of the clip from the other columns.
_LENGTH = 3
_LEAST_USERS = 3  # of an average rare value; with fewer, its weight would be mostly noise
_LEAST_SHARE = 0.1  # of the users, who must have a rare value
_NARROWEST, _WIDEST = 16, 512  # features of one column; more cost time and gain little
_NUMBERS = 2**28  # rows × hashed features, which is 1 GiB in single precision


def buckets_for(values: Array, repeats: Array, users: float, rows: float) -> list[int]:
    """Return how many hashed features each column gets, which is none if they would not help.

    Args:
        values: For each column, the number of distinct rare values, counting one for each user.
        repeats: For each column, the number of further users who have one of those values.
        users: The number of users.
        rows: The number of rows, which limits the memory that the features may take.
    """
    values = np.maximum(values, 1)
    helps = repeats > np.maximum((_LEAST_USERS - 1) * values, _LEAST_SHARE * users)
    wanted = np.clip(4 * values, _NARROWEST, _WIDEST) * helps
    shrink = min(1.0, _NUMBERS / max(rows * wanted.sum(), 1))
    return [max(_NARROWEST, math.ceil(width * shrink)) if width else 0 for width in wanted]


def hashed(names: list[str], buckets: int) -> tuple[Integers, Array]:
    """Return [names, 2] twice: the features of each name, and what it adds to them.

    Stored models depend on this function, so it must never change.
    """
    texts = (plain_whole(name).casefold().encode(errors="replace") for name in names)
    digests = b"".join(hashlib.blake2b(text, digest_size=4 * _PLACES).digest() for text in texts)
    places, signs = np.divmod(np.frombuffer(digests, "<u4").reshape(-1, _PLACES).astype(int), 2)
    return places % buckets, (2 * signs - 1) * _LENGTH / math.sqrt(_PLACES)

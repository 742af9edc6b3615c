"""How large a source may be. Readers check what a header declares before they allocate it."""

import math
from collections.abc import Sequence

from fedbound.sim.errors import InputError

ROWS = 50_000_000
FEATURES = 2**22  # of one row
NUMBERS = 2**31  # rows × features
COLUMNS = 100_000
CLASSES = 10_000
CATEGORIES = 1_000  # of one column, beyond which a simulation does not name them all
NAMED_CATEGORIES = 256  # of one column, if only its commonest get a feature of their own
DECLARED_CATEGORIES = 10_000
FILES = 100_000  # in a folder
LINE = 2**24  # characters
TEXT_BYTES = 4 * 2**30  # of one table or JSON file
UNPACKED_BYTES = 16 * 2**30
# Past FREE_BYTES, a file may unpack to at most EXPANSION times its size.
FREE_BYTES = 2**29
EXPANSION = 200


def at_most(limit: int, count: int, what: str, origin: object) -> None:
    if count > limit:
        raise InputError(
            f"{origin}: {count:,} {what} is over the limit of {limit:,}. "
            "Use a part of the data, or replace the file if it is damaged."
        )


def check_shape(shape: Sequence[int], origin: object) -> None:
    """For an array with one row for each example."""
    at_most(ROWS, math.prod(shape[:1]), "rows", origin)
    at_most(FEATURES, math.prod(shape[1:]), "features a row", origin)
    at_most(NUMBERS, math.prod(shape), "numbers", origin)


def check_unpacked(size: int, stored: int, origin: object) -> None:
    at_most(UNPACKED_BYTES, size, "bytes unpacked", origin)
    if size > max(FREE_BYTES, EXPANSION * stored):
        raise InputError(
            f"{origin}: its {stored:,} bytes would unpack to {size:,}, over the limit of "
            f"{EXPANSION} times as many. If it is not damaged, save it without compression."
        )

"""Arrays of rows, one pair for each client or split, to a source."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.data import limits
from fedbound.sim.data.labels import without_one_hot
from fedbound.sim.data.names import as_column, client_ids
from fedbound.sim.data.source import Coded, LabelCells, Source, first, in_parts, listed
from fedbound.sim.errors import InputError


class Block(NamedTuple):
    """Features and labels, each with its place in the source for messages."""

    x: NDArray[Any]
    y: NDArray[Any]
    x_place: str
    y_place: str
    client: str | None = None


def from_blocks(train: list[Block], test: list[Block], origin: object, notes: list[str]) -> Source:
    blocks = [_checked(block) for block in (*train, *test)]
    if idle := sorted(
        {b.client for b in blocks if b.client} - {b.client for b in blocks if len(b.y)}
    ):
        notes.append(f"Left out the clients with no rows: {listed(idle)}.")
    blocks = [block for block in blocks if len(block.y)]
    gaps = [place for block in blocks if (place := first_gap(block.x, block.x_place))]
    sizes, test_rows = [len(block.y) for block in blocks], sum(len(block.y) for block in test)
    if sum(sizes) == test_rows:
        raise InputError(f"{origin}: there are no training rows. Export the data again.")
    forms = {(block.x.dtype, block.y.shape[1:]): block for block in blocks if block.client}
    places = [
        f"{block.x_place} holds {x}, with labels of shape {y}" for (x, y), block in forms.items()
    ]
    uneven = "; but ".join(places[:2]) * (len(places) > 1)
    if len({block.y.shape[1:] for block in blocks}) > 1:
        blocks = [block._replace(y=without_one_hot(block.y, notes)) for block in blocks]
    head = blocks[0]
    for block in blocks:
        if block.x.shape[1:] != head.x.shape[1:]:
            raise InputError(
                f"{block.x_place}: its rows have shape {block.x.shape[1:]} but those of "
                f"{head.x_place} have {head.x.shape[1:]}. Give all rows one shape."
            )
        if block.y.shape[1:] != head.y.shape[1:]:
            raise InputError(
                f"{block.y_place} has shape {block.y.shape} but {head.y_place} has "
                f"{head.y.shape}. Give all rows the same number of labels."
            )
        if block.x.ndim > 2 and (block.x.dtype == np.uint8) != (head.x.dtype == np.uint8):
            raise InputError(
                f"{block.x_place}: holds {block.x.dtype} but {head.x_place} holds {head.x.dtype}, "
                "and only 8-bit pixels are scaled. Store them alike."
            )
    limits.check_shape((sum(sizes), *head.x.shape[1:]), origin)
    x = np.concatenate([block.x for block in blocks]) if len(blocks) > 1 else head.x
    where = in_parts(sizes, lambda part, row: f"{blocks[part].y_place}[{row}]")
    labels = LabelCells(joined([block.y for block in blocks]), where)
    clients = None
    if head.client is not None:
        ids = client_ids(as_column([b.client for b in blocks]), lambda k: blocks[k].x_place, notes)
        clients = Coded(ids.names, np.repeat(ids.codes, sizes))
    return Source(x, labels, clients, test_rows, first_gap=next(iter(gaps), ""), uneven=uneven)


def first_gap(x: NDArray[Any], place: str) -> str:
    """The place of a NaN, if there is one. An infinity is refused."""
    if x.dtype.kind != "f" or not x.size or np.isfinite([x.min(), x.max()]).all():
        return ""
    infinite = np.isinf(x)
    index = np.unravel_index(first(infinite if infinite.any() else np.isnan(x)), x.shape)
    place += f"[{', '.join(map(str, index))}]"
    if infinite.any():
        raise InputError(f"{place}: the value is not finite. Correct it, or remove the row.")
    return place


def joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Labels or ids end to end. NumPy would turn numbers into text that does not match."""
    kinds = {part.dtype.kind for part in parts}
    if len(kinds) > 1 and not kinds <= set("biuf"):
        parts = [part.astype(object) for part in parts]
    whole = np.concatenate(parts)
    return whole.astype(whole.dtype.newbyteorder("="), copy=False)


def _checked(block: Block) -> Block:
    x, y = block.x, block.y
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise InputError(
            f"{block.x_place} has shape {x.shape} but {block.y_place} has {y.shape}. "
            "Give one label for each row."
        )
    if not len(y):
        return block
    if x.dtype == object and all(
        issubclass(kind, Real | np.bool_) for kind in set(map(type, x.flat))
    ):
        x = x.astype(np.float64)  # as a DataFrame of numbers and truth values gives them
    if x.dtype.kind not in "biuf" or not x.size:
        raise InputError(
            f"{block.x_place}: holds {'no numbers' if x.size else 'empty rows'}. Give each row as "
            "numbers; text and the names of image files have to be converted first."
        )
    if not y.size:
        raise InputError(f"{block.y_place} has shape {y.shape}. Give each row a label.")
    y = y.reshape(-1) if y.size == len(y) else y
    return block._replace(x=x[:, None] if x.ndim == 1 else x, y=y)

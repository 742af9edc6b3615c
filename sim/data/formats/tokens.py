"""A tokenizer's output, padded on either side or ragged, as rows that start with their tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.data import limits
from fedbound.sim.data.labels import IGNORED
from fedbound.sim.data.source import Flags, Integers, first
from fedbound.sim.errors import InputError

IDS, MASK, TYPES, LABELS = "input_ids", "attention_mask", "token_type_ids", "labels"
ABSENT = -1  # fills a row after its last token


class Padding(NamedTuple):
    """How to recognise padding where there is no mask."""

    token: int | None = None
    starts_text: bool = False  # whether the same token also marks the start of a text
    ends_text: bool = False


class Tokens(NamedTuple):
    """Texts with their padding taken out. What is kept of a row depends on that row alone."""

    rows: Integers  # [rows, 1, width] of ids, or [rows, 2, width] with the tokens' types
    kept: Flags  # [rows, given width]: where those tokens stood
    lengths: Integers  # of the rows as they were given, padding included

    def aligned(self, labels: Any, place: str) -> Integers:
        """Return a label for each token as [rows, width], with -100 after a row's last token."""
        return _packed(_beside(labels, self.lengths, place), self.kept, IGNORED)


def read_tokens(given: Mapping[str, Any], padding: Padding, vocabulary: int, tail: str) -> Tokens:
    """Read the ids, and any mask and types, under the tokenizer's keys.

    Args:
        given: The tokenizer's output, with arrays or lists of rows as its values.
        padding: The model's padding token, which is looked for only if there is no mask.
        vocabulary: The number of tokens that the model knows.
        tail: What follows each key, such as "_test".
    """
    ids, lengths = _grid(given[IDS + tail], IDS + tail)
    kept = np.arange(ids.shape[1]) < lengths[:, None]
    if given.get(MASK + tail) is not None:
        mask = _beside(given[MASK + tail], lengths, MASK + tail)
        require_below(2, mask, kept, MASK + tail, "Give 1 for a token and 0 for padding")
        kept = mask == 1
    elif padding.token is not None:
        kept &= _within_padding(kept & (ids != padding.token), padding)
    require_below(vocabulary, ids, kept, IDS + tail, "Use the model's own tokenizer")
    layers = [ids]
    if given.get(TYPES + tail) is not None:
        layers.append(_beside(given[TYPES + tail], lengths, TYPES + tail))
    return Tokens(np.stack([_packed(layer, kept, ABSENT) for layer in layers], 1), kept, lengths)


def require_below(limit: int, values: Integers, counted: Flags, place: str, cure: str) -> None:
    """Refuse the first of the counted values that is not among 0, …, limit − 1."""
    if (outside := counted & ((values < 0) | (values >= limit))).any():
        row = first(outside.reshape(len(values), -1).any(1))
        raise InputError(
            f"{place}[{row}]: {values[outside][0]} is not between 0 and {limit - 1:,}. {cure}."
        )


def whole_numbers(values: NDArray[Any], place: str) -> Integers:
    """Return an array as int64, or refuse it if it holds anything but whole numbers."""
    kind = values.dtype.kind
    if kind not in "biuf" or (kind == "f" and not (np.isfinite(values) & (values % 1 == 0)).all()):
        raise InputError(f"{place}: holds other things than whole numbers. Correct them.")
    return values.astype(np.int64)


def _grid(given: Any, place: str) -> tuple[Integers, Integers]:
    """Return rows of any lengths as one array that is filled with zeros, and those lengths."""
    if isinstance(given, np.ndarray) or hasattr(given, "cpu"):
        given = _on_host(given)
        if given.ndim == 2 and given.size and given.dtype != object:  # a grid already
            limits.check_shape(given.shape, place)
            return whole_numbers(given, place), np.full(len(given), given.shape[1])
    try:
        rows = [*map(_on_host, given)]
    except (TypeError, ValueError):
        rows = []
    if not rows or any(row.ndim != 1 for row in rows):
        raise InputError(
            f"{place}: should hold a list of numbers for each text, with one for each token, as a "
            "tokenizer returns them for a list of texts."
        )
    lengths = np.array([len(row) for row in rows])
    limits.check_shape(shape := (len(rows), max(1, int(lengths.max()))), place)
    grid = np.zeros(shape, np.int64)
    grid[np.arange(shape[1]) < lengths[:, None]] = whole_numbers(np.concatenate(rows), place)
    return grid, lengths


def _on_host(values: Any) -> NDArray[Any]:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def _beside(given: Any, lengths: Integers, place: str) -> Integers:
    """Return values that go with the ids, as a grid of the same shape."""
    grid, own = _grid(given, place)
    if len(own) != len(lengths):
        raise InputError(f"{place}: has {len(own):,} rows, and {IDS} has {len(lengths):,}.")
    if (own != lengths).any():
        row = first(own != lengths)
        raise InputError(
            f"{place}[{row}]: has {own[row]:,} values for {lengths[row]:,} ids. Give one for each, "
            "and pad both alike or neither."
        )
    return grid


def _within_padding(is_word: Flags, padding: Padding) -> Flags:
    """Flag the span from each row's first word to its last, and any marks of its start and end."""
    begun = np.logical_or.accumulate(is_word, 1)
    unfinished = np.logical_or.accumulate(is_word[:, ::-1], 1)[:, ::-1]
    if padding.starts_text:
        begun[:, :-1] |= begun[:, 1:]
    if padding.ends_text:
        unfinished[:, 1:] |= unfinished[:, :-1]
    return begun & unfinished


def _packed(grid: Integers, kept: Flags, filler: int) -> Integers:
    """Move each row's kept values to its start."""
    if kept.all():
        return grid
    counts = kept.sum(1)
    packed = np.full((len(grid), max(1, counts.max())), filler)
    packed[np.arange(packed.shape[1]) < counts[:, None]] = grid[kept]
    return packed

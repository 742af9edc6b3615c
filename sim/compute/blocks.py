"""Work on [replicates, clients] in blocks, so that memory does not grow with either."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

Measured = dict[str, Tensor]
# Blocks whose small results are held apart. Each one lies between large tensors that have been
# freed, and keeps the allocator from using that room again.
_MOST_APART = 8


class Block(NamedTuple):
    """It indexes any array whose first axes are [replicates, columns]."""

    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


def blocks(rows: int, columns: int, cells: int) -> Iterator[Block]:
    """Blocks of about equal size, of at most `cells` or one, that follow each other in row order.

    So a random stream gives each cell the same numbers, however the cells are divided.
    """
    width = _even(columns, cells)
    height = _even(rows, cells // columns)
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            yield Block(
                slice(top, min(top + height, rows)), slice(left, min(left + width, columns))
            )


def _even(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / max(most, 1)))


class Gathered:
    """What the blocks gave: values for each cell, and sums over each row."""

    def __init__(self) -> None:
        self._each: list[list[Measured]] = []
        self._sums: list[Measured] = []

    def add(self, block: Block, each: Measured, sums: Measured) -> None:
        if block.columns.start == 0:
            self._each.append([each])
            self._sums.append(sums)
        else:
            self._each[-1].append(each)
            if len(self._each[-1]) == _MOST_APART:
                self._each[-1] = [_joined(self._each[-1], 1)]
            self._sums[-1] = {name: self._sums[-1][name] + sums[name] for name in sums}

    def each(self) -> Measured:
        return _joined([_joined(row, 1) for row in self._each], 0)

    def sums(self) -> Measured:
        return _joined(self._sums, 0)


def _joined(parts: list[Measured], axis: int) -> Measured:
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts], axis) for name in parts[0]}

"""From a source's columns to a model's inputs. It holds nothing that may not be published."""

from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedbound.sim.data.packed import Packed, Rows

STATISTICS_FORMAT = 1

_TREND, _WAVES = ["years since 2020"], ["sin", "cos", "sin 2", "cos 2"]
_MEASURES = {"date": _TREND, "datetime": _TREND, "time": ["hours"], "duration": ["hours"]}
_YEARLY = [*(f"season {w}" for w in _WAVES), "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_DAILY = [f"time {wave}" for wave in _WAVES]
_CYCLES = {"date": _YEARLY, "datetime": [*_YEARLY, "time", *_DAILY], "time": _DAILY}


class Public(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Feature(Public):
    """How a table's column becomes numbers."""

    name: str
    kind: Literal[
        "number", "vector", "category", "image", "quantity", "date", "datetime", "time", "duration"
    ] = "number"
    width: int = Field(default=1, ge=1)  # a vector's numbers, or an image's channels
    categories: list[str] = []  # or the common bands and words among quantities
    decimal: Literal[".", ","] | None = None  # the mark that training gave to a cell such as 1.234
    buckets: int = Field(default=0, ge=0)  # the features to which all other categories are hashed
    units: list[str] = []  # of a quantity
    day_first: bool | None = None  # whether a date such as 01/02/2024 is in February
    flags_gaps: bool = False  # whether a last feature is 1 where the cell is empty

    @property
    def measures(self) -> list[str]:
        """The names of the features that may have any size, and so are scaled. They come first."""
        if self.kind == "number" or len(self.units) == 1:
            return [self.name]
        parts = range(self.width) if self.kind == "vector" else _MEASURES.get(self.kind, self.units)
        return [f"{self.name}[{part}]" for part in parts]

    @property
    def names(self) -> list[str]:
        """The names of all its features. Those after the measures have a size that is fixed."""
        units = [f"in {unit}" for unit in self.units if len(self.units) > 1]
        return [
            *self.measures,
            *(f"{self.name}[{part}]" for part in _CYCLES.get(self.kind, units)),
            *(f"{self.name}={name}" for name in self.categories),
            *(f"{self.name}#{k}" for k in range(self.buckets)),
            *[f"{self.name}[missing]"] * self.flags_gaps,
        ]


def numeric_places(columns: list[Feature], width: int) -> tuple[list[int], list[str]]:
    """Return the places and names of the features that are scaled, such as no one-hot one is.

    Arrays have no `columns`, and their `width` features are named by their numbers.
    """
    if not any(column.names for column in columns):
        return [*range(width)], [*map(str, range(width))]
    starts = accumulate((len(column.names) for column in columns), initial=0)
    places = [
        at + k for c, at in zip(columns, starts, strict=False) for k in range(len(c.measures))
    ]
    return places, [name for column in columns for name in column.measures]


class Scaling(Public):
    """For some places in a row: a gap takes the mean, and then (clip(x) − mean)/spread."""

    places: list[int]
    mean: list[float]
    spread: list[float] | None = None  # None to fill the gaps and no more
    low: list[float] | None = None
    high: list[float] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lists = self.mean, self.spread, self.low, self.high
        if any(values is not None and len(values) != len(self.places) for values in lists):
            raise ValueError("its lists differ in length")
        return self

    def applied_to_features(self, rows: Rows) -> Rows:
        """Return `applied(rows)`, and keep the rows packed if they are."""
        if not isinstance(rows, Packed):
            return self.applied(rows)
        among_numbers = {"places": np.searchsorted(rows.fixed, self.places).tolist()}
        return replace(rows, numbers=self.model_copy(update=among_numbers).applied(rows.numbers))

    def applied(self, rows: NDArray[Any]) -> NDArray[np.floating]:
        narrow = rows.dtype.kind == "f" and rows.dtype.itemsize <= 4
        flat = rows.reshape(len(rows), np.prod(rows.shape[1:], dtype=int))
        numeric = flat[:, self.places].astype(np.float64, copy=False)
        flat = flat.astype(np.float32 if narrow else np.float64)
        np.copyto(numeric, self.mean, where=np.isnan(numeric))
        if self.low is not None:
            numeric.clip(self.low, self.high, out=numeric)
        if self.spread is not None:
            numeric -= self.mean
            numeric /= self.spread
        flat[:, self.places] = numeric
        return flat.reshape(rows.shape)

    def undone(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """For a label, all of whose places are scaled."""
        return (rows.reshape(len(rows), -1) * np.array(self.spread) + self.mean).reshape(rows.shape)


class Statistics(Public):
    """What was released before the first round, and under what noise."""

    format: int = STATISTICS_FORMAT
    noise_multiplier: float = Field(ge=0)
    features: Scaling
    label: Scaling | None = None
    notes: list[str] = []


class Preprocessing(Public):
    columns: list[Feature] = []  # of a table
    decimal: Literal[".", ","] | None = None  # if it was declared
    separator: str = ""  # of the text table that it was trained on
    missing: Literal["auto", "refuse", "impute"] = "refuse"
    pixels: bool = False  # whether the rows are 8-bit images, to be divided by 255
    statistics: Statistics | None = None

    @property
    def fate_of_a_gap(self) -> str:
        """What becomes of a missing value, in words that follow "A missing value"."""
        if self.missing == "refuse" or (self.missing == "auto" and not self.columns):
            return "is refused"
        return ("takes the column's mean" if self.statistics else "takes 0") + ", or no category"

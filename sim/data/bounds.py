"""Public ranges of columns: those that a config declares, and those that a refusal suggests."""

import math

import numpy as np

from fedbound.sim.config.data import Data
from fedbound.sim.data.curator import Array
from fedbound.sim.data.source import Integers, listed, quoted
from fedbound.sim.data.tables.roles import folded
from fedbound.sim.errors import InputError

_SAMPLE = 4_000  # rows
_NEAR_ONE = 0.05, 10


def declared_bounds(spec: Data, names: list[str]) -> Array:
    """Return [2, columns]: the low and high of each named column, or NaN if it has none."""
    bounds = np.full((2, len(names)), np.nan)
    named: dict[str, list[int]] = {}  # a vector's name stands for all its parts
    for k, full in enumerate(map(folded, names) if spec.bounds else ()):
        for key in {full, full.rpartition("[")[0] or full}:
            named.setdefault(key, []).append(k)
    for name, pair in (spec.bounds or {}).items():
        alike = named.get(folded(name), [])
        if not (places := [k for k in alike if names[k] == name] or alike):
            raise InputError(
                f"data.bounds names {quoted(name)}, which gets no statistics. Those that do are "
                f"{listed(names, 20)}."
            )
        bounds[:, places] = np.array(pair)[:, None]
    return bounds


def typical_rows(owners: Integers) -> Integers:
    """Return a fixed sample of the rows, given each one's user, in which users weigh the same."""
    weights = 1 / np.bincount(owners)[owners]
    return np.random.default_rng(0).choice(len(owners), _SAMPLE, p=weights / weights.sum())


def percentiles(values: Array, *places: float) -> Array:
    """Return [places, columns], leaving out gaps. A column with no values gets 0."""
    ordered = np.sort(values, axis=0)  # with the gaps last; `np.nanpercentile` loops over columns
    last = np.maximum((~np.isnan(values)).sum(0) - 1, 0)
    nearest = np.rint(np.divide(places, 100)[:, None] * last).astype(int)
    return np.nan_to_num(np.take_along_axis(ordered, nearest, 0))


def are_near_one(values: Array) -> bool:
    """Whether all the columns have sizes at which a model trains well without scaling."""
    (sizes,) = percentiles(np.abs(values), 95)
    return bool(((sizes == 0) | ((sizes >= _NEAR_ONE[0]) & (sizes <= _NEAR_ONE[1]))).all())


def round_ranges(names: list[str], values: Array) -> dict[str, list[float]]:
    """Return, for each column, round numbers between which nearly all its values lie."""
    ranges = {}
    for name, (low, high) in zip(names, percentiles(values, 1, 99).T.tolist(), strict=True):
        unit = 10.0 ** math.floor(math.log10(high - low or abs(high) or 1))
        ends = math.floor(low / unit), max(math.ceil(high / unit), math.floor(low / unit) + 1)
        ranges[name] = [float(f"{end * unit:.12g}") for end in ends]
    return ranges

"""Whether a private run has enough users to find the sizes of its columns."""

import math

import numpy as np

from fedbound.sim.config.data import Data
from fedbound.sim.data import budget
from fedbound.sim.data.bounds import are_near_one, declared_bounds, round_ranges, typical_rows
from fedbound.sim.data.labels import Flat, numbers_of
from fedbound.sim.data.packed import Rows, measured
from fedbound.sim.data.preprocessing import Feature, numeric_places
from fedbound.sim.data.source import Integers, Source
from fedbound.sim.data.survey.poll import Poll
from fedbound.sim.data.tables.features import as_surveyed, encode


def decide_on_scaling(
    poll: Poll,
    source: Source,
    features: list[Feature],
    labels: Flat | None,
    spec: Data,
    sigma: float,
    users: int,
) -> bool:
    """Return whether to scale, by public values alone. The rows can only cause a refusal.

    With too few users to search for the columns' sizes at the noise multiplier `sigma`, the
    default is not to scale. Columns that need scaling then need `bounds`. `labels` are given if
    they are to be scaled too.
    """
    if not isinstance(source.features, list) and source.features.ndim != 2:
        return True  # which is refused later, with the reason
    width = 0 if isinstance(source.features, list) else source.features.shape[1]
    places, names = numeric_places(features, width)
    names += [labels.cells.name] * labels.per_row if labels else []
    if not names or users >= budget.SCARCE * sigma * math.sqrt(len(names)):
        return bool(names)
    rows = typical_rows(poll.owners)
    values = measured(_rows(source, features, rows, spec), places)
    if labels:
        numbers = numbers_of(labels.cells, spec, None, []).reshape(-1, labels.per_row)
        values = np.column_stack([values, numbers[rows]])
    if spec.scale == "auto" and not spec.bounds and are_near_one(values):
        return False
    if (lacking := np.flatnonzero(np.isnan(declared_bounds(spec, names)[0]))).size:
        poll.unclear.append("the sizes of the columns")
        ranges = round_ranges([names[k] for k in lacking], values[:, lacking])
        poll.suggested["bounds"] = (spec.bounds or {}) | ranges
    return True


def _rows(source: Source, features: list[Feature], rows: Integers, spec: Data) -> Rows:
    if not isinstance(source.features, list):
        return source.features[rows].astype(np.float64)
    columns = [column.at(rows) for column in as_surveyed(source.features, features)]
    return encode(columns, spec.decimal, source.labels.separator, spec.source, [])[0]

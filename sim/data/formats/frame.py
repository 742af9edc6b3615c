"""A pandas DataFrame as a table."""

from typing import Any

import pandas as pd

from fedbound.sim.data import limits
from fedbound.sim.data.names import as_cells, tidy
from fedbound.sim.data.tables.table import Table


def read_frame(frame: Any, origin: str) -> Table:
    """A named level of the index counts as a column, as it does in a saved file."""
    limits.at_most(limits.COLUMNS, frame.shape[1], "columns", origin)
    index = frame.index
    levels = [
        (name, index.get_level_values(k).to_series())
        for k, name in enumerate(index.names)
        if name is not None and name not in frame.columns
    ]
    names, columns, converted = [], [], {}
    for name, series in (*levels, *frame.items()):
        names.append(tidy(str(name)))
        cells, flags = as_cells(_plain(series))
        columns.append(cells)
        if flags is not None:
            converted[names[-1]] = flags
    table = Table(origin, names, columns, lambda row: f"{origin}, row with index {index[row]}")
    return table._replace(converted=converted)


def _plain(series: Any) -> Any:
    """Return the Series in a dtype that Arrow takes."""
    kind = series.dtype
    if isinstance(kind, pd.CategoricalDtype):
        if isinstance(kind.categories, pd.IntervalIndex | pd.PeriodIndex):
            series = series.cat.rename_categories(str)
    elif isinstance(kind, pd.SparseDtype):
        series = series.sparse.to_dense()
    elif isinstance(kind, pd.IntervalDtype | pd.PeriodDtype):
        series = series.astype("string")
    elif pd.api.types.is_object_dtype(kind):
        series = series.where(series.notna(), None)
    return series

"""Tables with a row for each client's update. They are too long to hold, and so come in parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from fedbound.analysis.diagnosis.predictions import OF_UPDATES, mean_by_round
from fedbound.analysis.figures.plotting import BLUE
from fedbound.sim.store.folder import RunFolder

_BINS = 50


@dataclass(frozen=True)
class Updates:
    """What `derive` makes of those columns, for one stretch of rounds at a time."""

    run: RunFolder
    derive: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
    columns: Sequence[str] = OF_UPDATES
    table: str = "clients"

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for stretch in self.run.tables.stretches():
            yield self.derive(stretch.frame(self.table, self.columns))

    def means(self) -> pd.DataFrame:
        return pd.concat(map(mean_by_round, self), ignore_index=True)

    def totals(self) -> pd.Series:
        """Each column's sum, and the number of `rows`."""
        return pd.DataFrame([part.assign(rows=1).sum() for part in self]).sum()

    def histogram(self, panel: Axes, of: Callable[[pd.DataFrame], pd.Series]) -> float:
        """Draws the finite values, and returns the largest."""

        def parts() -> Iterator[pd.Series]:
            return (values[np.isfinite(values)] for values in map(of, self))

        ends = [end for values in parts() if len(values) for end in (values.min(), values.max())]
        if not ends:
            return 0
        low, high = min(ends), max(ends)
        pad = max(0, 0.01 * (high or 1) - (high - low))  # equal values need bins of some width
        edges = np.linspace(low - pad, high + pad, _BINS + 1)
        counts = np.sum([np.histogram(values, edges)[0] for values in parts()], axis=0)
        sns.histplot(x=edges[:-1], weights=counts, bins=list(edges), color=BLUE, ax=panel)
        return high

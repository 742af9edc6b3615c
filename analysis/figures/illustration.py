"""One part of a report."""

from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure


class Illustration(NamedTuple):
    title: str
    figure: Figure | None
    caption: str
    table: pd.DataFrame | None = None  # shown on the page, and exported
    data: pd.DataFrame | None = None  # the numbers behind the figure; only exported
    finding: str = ""  # a sentence for the top of the report
    folded: bool = False  # whether it is about the paper, in a report that is about a user's model

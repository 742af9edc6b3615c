"""Whether a source's numbers are as they were measured, or have been prepared for a model."""

import numpy as np
import pandas as pd

from fedbound.sim.config.data import Data
from fedbound.sim.config.run import Model
from fedbound.sim.data.images import holds_images
from fedbound.sim.data.source import Integers, Source
from fedbound.sim.errors import InputError

USUAL_SIZES = 0.01, 100.0  # of the largest number in a row or a column that has been prepared


def is_raw(source: Source, spec: Data, model: Model, owners: Integers | None) -> bool:
    """Whether the default is to scale the source for a built-in model.

    It is for a table. It is also for flat arrays of floats, if over a quarter of the users have a
    feature or a regression's label that is very large, or only very small features. A private
    run gives the `owners` of the training rows, and is refused where one user would tip that.
    """
    rows = source.features
    if isinstance(rows, list):
        return not any(holds_images(column.cells) for column in rows)
    if spec.scale != "auto" or model.is_own or rows.ndim != 2 or rows.dtype.kind != "f":
        return False
    count = source.train_rows
    largest = np.fmax(np.fmax.reduce(rows[:count], 1), -np.fmin.reduce(rows[:count], 1))
    users = source.clients.codes[:count] if source.clients else np.arange(count)
    large, usual = largest > USUAL_SIZES[1], largest >= USUAL_SIZES[0]
    if model.stated_task == "regression":
        labels = pd.to_numeric(source.labels.values[:count].ravel(), errors="coerce")
        large |= (np.abs(labels) > USUAL_SIZES[1]).reshape(count, -1).any(1)
    faint = np.setdiff1d(users[largest > 0], users[usual])
    excess = len(np.union1d(users[large], faint)) - len(np.unique(users)) / 4
    if owners is not None and 0 < excess <= 1:
        raise InputError(
            f"{spec.source}: a quarter of the users have numbers far from 1 in size, so it is "
            'unclear whether to scale them. Set data.scale to "private" or "none".'
        )
    return bool(excess > 0)

"""Whether a source's numbers are as they were measured, or have been prepared for a model."""

import numpy as np
import pandas as pd

from fedbound.sim.config.data import Data
from fedbound.sim.config.run import Model
from fedbound.sim.data.images import holds_images
from fedbound.sim.data.labels import stated_task
from fedbound.sim.data.source import Flags, Integers, Source
from fedbound.sim.errors import InputError

USUAL_SIZES = 0.01, 100.0  # of the largest number in a row or a column that has been prepared


def tasks_to_scale(source: Source, spec: Data, model: Model, owners: Integers | None) -> set[str]:
    """Return the tasks for which the default is to scale the source for a built-in model.

    A table is scaled for both. Flat arrays of floats are scaled if over a quarter of the users have
    a feature or a regression's label that is very large, or only very small features. A private
    run gives the `owners` of the training rows, and is refused where one user would tip that.
    """
    rows, stated = source.features, stated_task(source.labels, spec, model)
    tasks = {stated} if stated else {"classification", "regression"}
    if isinstance(rows, list):
        return set() if any(holds_images(column.cells) for column in rows) else tasks
    if spec.scale != "auto" or model.is_own or rows.ndim != 2 or rows.dtype.kind != "f":
        return set()
    count = source.train_rows
    largest = np.fmax(np.fmax.reduce(rows[:count], 1), -np.fmin.reduce(rows[:count], 1))
    users = source.clients.codes[:count] if source.clients else np.arange(count)

    def users_with(rows: Flags) -> Flags:
        return np.bincount(users, rows) > 0

    faint = users_with(largest > 0) & ~users_with(largest >= USUAL_SIZES[0])
    quarter = np.count_nonzero(np.bincount(users)) / 4

    def needs_scaling(task: str) -> bool:
        large = largest > USUAL_SIZES[1]
        if task == "regression":
            labels = pd.to_numeric(source.labels.values[:count].ravel(), errors="coerce")
            large |= (np.abs(labels) > USUAL_SIZES[1]).reshape(count, -1).any(1)
        excess = np.count_nonzero(users_with(large) | faint) - quarter
        if owners is not None and 0 < excess <= 1:
            raise InputError(
                f"{spec.source}: a quarter of the users have numbers far from 1 in size, so it is "
                'unclear whether to scale them. Set data.scale to "private" or "none".'
            )
        return bool(excess > 0)

    return set(filter(needs_scaling, tasks))

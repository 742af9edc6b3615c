"""Whether a source's numbers are as they were measured, or have been prepared for a model."""

import numpy as np

from fedbound.sim.config.data import Data
from fedbound.sim.config.run import Model
from fedbound.sim.data.images import holds_images
from fedbound.sim.data.source import Integers, Source
from fedbound.sim.errors import InputError

USUAL_SIZES = 0.01, 100.0  # of the largest number in a row or a column that has been prepared


def is_raw(source: Source, spec: Data, model: Model, owners: Integers | None) -> bool:
    """Whether the default is to scale the source for a built-in model.

    It is for a table. It is also for flat arrays of floats, if over a quarter of the users have a
    first row, or a regression's label, of an unusual size. A private run gives the `owners` of the
    training rows, and is refused where one user would tip that.
    """
    rows = source.features
    if isinstance(rows, list):
        return not any(holds_images(column.cells) for column in rows)
    if spec.scale != "auto" or model.is_own or rows.ndim != 2 or rows.dtype.kind != "f":
        return False
    known = (
        source.clients.codes[: source.train_rows]
        if source.clients
        else np.arange(source.train_rows)
    )
    firsts = np.unique(known, return_index=True)[1]
    largest = np.fmax(np.fmax.reduce(rows, 1), -np.fmin.reduce(rows, 1))[firsts]
    unusual = (largest > USUAL_SIZES[1]) | ((largest > 0) & (largest < USUAL_SIZES[0]))
    labels = source.labels.values[firsts].reshape(len(firsts), -1)
    if model.stated_task == "regression":
        unusual |= [
            any(isinstance(y, int | float) and abs(y) > USUAL_SIZES[1] for y in own)
            for own in labels.tolist()
        ]
    excess = unusual.sum() - len(firsts) / 4
    if owners is not None and 0 < excess <= 1:
        raise InputError(
            f"{spec.source}: a quarter of the users have numbers far from 1 in size, so it is "
            'unclear whether to scale them. Set data.scale to "private" or "none".'
        )
    return bool(excess > 0)

"""What a private run's survey released. It is stored, since to ask again would spend again."""

from typing import Literal

from pydantic import Field

from fedbound.sim.data.preprocessing import Feature, Public


class Survey(Public):
    """Every field follows from the config, the source's header and noisy releases."""

    users: int = Field(ge=1)  # in the source's training rows, as declared or with noise
    clients: int = Field(ge=1)  # N: those of them who are expected to train
    count_epsilon: float = Field(ge=0)  # 0 if the number of users was declared
    # Of the votes, the selections and the statistics together. None if there are none.
    noise_multiplier: float | None = Field(default=None, gt=0)
    statistics_share: float = Field(default=1, ge=0, le=1)  # of that budget, left for scaling
    selection_delta: float = Field(default=0, ge=0)
    columns: list[Feature] = Field(default_factory=list)  # of a table
    classes: list[str] = Field(default_factory=list)  # none for a regression
    label_decimal: Literal[".", ","] | None = None
    scales: bool = False
    update_scale: float = 1  # the users' mean of 1/√rows, if the clip norm is to be chosen

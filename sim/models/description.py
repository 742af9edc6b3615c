"""All that it takes, besides the weights, to use a trained model on raw rows."""

from typing import Any

import torch
from pydantic import Field
from torch import nn

from fedbound.sim.config.run import MODEL_KINDS
from fedbound.sim.data.preprocessing import Preprocessing, Public
from fedbound.sim.models import architectures
from fedbound.sim.models.text import Text


class Description(Public):
    """It follows from the config, the starting model, the statistics and what is public."""

    kind: str = Field(pattern=f"^({'|'.join(MODEL_KINDS)}|own)$")
    hidden: list[int]
    preprocessing: Preprocessing
    # The rows, as the module takes them.
    shape: tuple[int, ...]
    dtype: str = Field(pattern=r"^(bool|bfloat16|float(16|32|64)|u?int(8|16|32|64))$")
    channels_first: bool = True
    casts_indices: bool = False
    text: Text | None = None  # for rows of tokens, which have no fixed shape
    # Its outputs.
    output: str | int | None = None  # which one, if it has several
    outputs: int = Field(ge=1)  # logits for each label, or numbers in a regression's
    class_axis: int | None = -1  # None for a single logit
    chances: bool = False  # whether they are probabilities, and not logits
    label_shape: tuple[int, ...] = ()
    classes: list[str]  # in the order of the outputs; none for a regression or a vocabulary
    classes_are_text: bool = False
    adapter: dict[str, Any] | None = None  # peft's config, if the weights are its adapter's alone

    def architecture(self) -> nn.Module:
        """A built-in kind, with no memory for its weights yet."""
        with torch.device("meta"):
            if self.kind in ("cnn", "resnet18"):
                image = architectures.image_shape(self.shape, self.kind)
                return getattr(architectures, self.kind)(image, self.outputs)
            return architectures.dense([torch.Size(self.shape).numel(), *self.hidden, self.outputs])

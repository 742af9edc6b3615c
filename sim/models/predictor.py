"""A trained model that takes raw rows, and answers in the user's own labels or units."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedbound.sim.data.federation import numbers
from fedbound.sim.data.images import channels_first
from fedbound.sim.data.labels import IGNORED
from fedbound.sim.data.names import typed
from fedbound.sim.data.new_rows import new_rows
from fedbound.sim.data.packed import unpacked
from fedbound.sim.errors import InputError
from fedbound.sim.models.description import Description
from fedbound.sim.models.learner import as_tensor
from fedbound.sim.models.tasks import Classification
from fedbound.sim.models.text import Text
from fedbound.sim.models.user_module import cast_indices, outputs_of, text_outputs

_NUMBERS_AT_ONCE = 2**18  # in the rows of one pass
_TOKENS_AT_ONCE = 512  # each may have a logit for every token of a vocabulary


class Predictor:
    """A trained model for raw rows.

    Rows are a DataFrame or a table's path. A model that was trained on arrays takes an array, and
    a text model takes a tokenizer's output or its ids alone, at any length.
    """

    def __init__(self, module: nn.Module, description: Description):
        self.module, self._about = module.eval(), description
        labels = typed(description.classes, description.classes_are_text)
        if description.text and description.text.language_model:
            labels = np.arange(description.outputs)
        self._order = np.argsort(labels, kind="stable")
        self.classes = labels[self._order]  # those of `predict_proba`'s columns

    def predict(self, rows: Any) -> NDArray[Any]:
        """The likeliest class of each row, or its number in a regression.

        A model with outputs for each token gives [rows, tokens], with -100 at padding. For a causal
        language model those are the tokens that it expects next.
        """
        if (text := self._about.text) and text.per_token:
            places = self._by_token(rows, text, lambda logits: logits.argmax(-1), IGNORED)
            labels = self.classes if self.classes.dtype.kind == "i" else self.classes.astype(object)
            return np.where(places == IGNORED, IGNORED, labels[places.clip(min=0)])
        if self._about.classes:
            return self.classes[self._logits(rows).argmax(-1).numpy()]
        found, shape = self._outputs(rows).numpy(), self._about.label_shape
        if found[0].size == math.prod(shape):  # under a user's own loss it need not be
            found = found.reshape(-1, *shape)
        statistics = self._about.preprocessing.statistics
        return statistics.label.undone(found) if statistics and statistics.label else found

    def predict_proba(self, rows: Any) -> NDArray[np.float64]:
        """A column for each of `classes`, which are in sorted order. At padding it holds NaN."""
        if (text := self._about.text) and text.per_token:
            return self._by_token(rows, text, lambda logits: logits.softmax(-1), np.nan)
        if not self._about.classes:
            raise InputError("a regression has no classes. Use predict.")
        return self._logits(rows).softmax(-1).numpy()

    def _logits(self, rows: Any) -> Tensor:
        about, outputs = self._about, self._outputs(rows)
        like = torch.empty((len(outputs), *about.label_shape), device="meta")
        task = Classification(about.outputs, about.class_axis, about.chances)
        try:
            logits = task.guesses(outputs, like)
        except RuntimeError:
            raise InputError(f"give rows of shape {about.shape}, as in training.") from None
        return logits[..., self._order]

    def _by_token(
        self, given: Any, text: Text, answer: Callable[[Tensor], Tensor], filler: float
    ) -> NDArray[Any]:
        """Return an answer from each token's logits, in the place where that token was given."""

        def of_text(outputs: Tensor) -> Tensor:
            return answer((outputs.log() if self._about.chances else outputs)[:, self._order])

        tokens = text.read(given)
        each = self._of_texts(tokens.rows, text, of_text)
        counts = tokens.kept.sum(1)
        found = torch.cat([one[:count] for one, count in zip(each, counts, strict=True)]).numpy()
        placed = np.full((*tokens.kept.shape, *found.shape[1:]), filler)
        placed[tokens.kept] = found
        return placed

    def _of_texts(
        self, rows: NDArray[np.int64], text: Text, answer: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Return an answer from each text's outputs, in the order of the texts."""
        texts, device = torch.from_numpy(rows), next(self.module.parameters()).device
        found: dict[int, Tensor] = {}
        with torch.no_grad():
            for places in text.passes(texts, _TOKENS_AT_ONCE):
                outputs = text_outputs(self.module, texts[places].to(device), text).cpu().double()
                found.update(zip(places.tolist(), map(answer, outputs), strict=True))
        return [found[place] for place in range(len(texts))]

    def _outputs(self, given: Any) -> Tensor:
        about = self._about
        if about.text:
            return torch.stack(self._of_texts(about.text.read(given).rows, about.text, torch.clone))
        given = given.numpy(force=True) if isinstance(given, Tensor) else given
        rows, found = new_rows(given, about.preprocessing), []
        device = next(self.module.parameters()).device
        at_once = max(2, _NUMBERS_AT_ONCE // max(math.prod(rows.shape[1:]), 1))
        with torch.no_grad(), cast_indices(self.module) if about.casts_indices else ExitStack():
            for start in range(0, len(rows), at_once):
                inputs = self._inputs(unpacked(rows[start : start + at_once]))
                found.append(outputs_of(self.module, inputs.to(device), about.output))
        return torch.cat(found).cpu().double()

    def _inputs(self, rows: NDArray[Any]) -> Tensor:
        about, dtype = self._about, getattr(torch, self._about.dtype)
        laid_out = channels_first(rows, [])
        if about.preprocessing.pixels and rows.dtype != np.uint8:
            raise InputError(f"the model was trained on uint8 pixels, and these are {rows.dtype}.")
        rows = laid_out if about.channels_first else rows
        if about.kind != "own" and rows.shape[1:] != about.shape:
            raise InputError(
                f"a row has shape {rows.shape[1:]}, and the model takes {about.shape}."
            )
        if dtype.is_floating_point:
            return as_tensor(numbers(rows, about.preprocessing.pixels, []).copy(), dtype)
        inputs = torch.tensor(rows).to(dtype)
        if not np.array_equal(inputs.numpy(), rows):
            raise InputError(f"the model takes {about.dtype}, and the rows do not fit in it.")
        return inputs

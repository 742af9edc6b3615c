"""A text model as a problem.

Each client trains alone, and its texts are padded and split into passes by their own lengths. So
its update, dropout included, does not depend on how long anyone else's texts are.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode

from fedbound.sim.compute.devices import block_bytes
from fedbound.sim.data.labels import IGNORED
from fedbound.sim.errors import InputError
from fedbound.sim.models.fitting import Fit
from fedbound.sim.models.network import ROWS_FOR_A_LOSS, Network
from fedbound.sim.models.scores import scores
from fedbound.sim.models.tasks import Classification
from fedbound.sim.models.text import lengths_of
from fedbound.sim.models.text_kind import TRIAL_LENGTH, trial_texts
from fedbound.sim.models.user_loss import Loss, UserLoss
from fedbound.sim.models.user_module import first_sentence

_AT_ONCE = 2**24  # numbers in the activations of one pass on a CPU
_USUAL_LENGTH = 32  # tokens in a text, for estimates of cost; the true lengths are private
_ROWS_TO_SORT = 4096  # so many rows are ordered by length and split into passes together


class _Pass(NamedTuple):
    """Some texts that go through the model together, and their labels that count."""

    features: Tensor
    counted: Tensor | None  # [texts, tokens], if each token may have a label
    labels: Tensor  # one for each text, or for each token that is counted
    rows: Tensor  # the row that each of those labels belongs to

    def of(self, outputs: Tensor) -> Tensor:
        """Return the outputs that go with `labels`."""
        return outputs if self.counted is None else outputs[self.counted]


class _CheckedEmbeddings(TorchFunctionMode):
    """Raises for a place beyond an embedding's rows, which would leave a GPU unusable."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is embedding and args[0].numel() and args[0].max() >= len(args[1]):
            raise IndexError(f"an embedding has only {len(args[1]):,} rows")
        return func(*args, **kwargs or {})


class TextNetwork(Network):
    """Labels for tokens are taken one by one, so the task never sees padding or a label of -100."""

    def __init__(
        self,
        fit: Fit,
        loss: Loss | None,
        batch_size: int | None,
        dtype: torch.dtype,
        device: torch.device,
    ):
        assert fit.manner.text is not None
        self._text = fit.manner.text
        super().__init__(fit, None, batch_size, dtype, device)
        token_cost = max(1, self.row_cost // TRIAL_LENGTH)
        numbers = _AT_ONCE if device.type == "cpu" else block_bytes(device) // dtype.itemsize
        self._most_tokens = numbers // token_cost
        self.row_cost = token_cost * _USUAL_LENGTH
        self.held_out = {k: v for k, v in self.held_out.items() if fit.task.counts(v[1]).any()}
        for features, _ in (self.features, self.labels), *self.held_out.values():
            self._require_fit(features)
        if loss is not None:
            rows = fit.task.counts(self.labels).nonzero()[:ROWS_FOR_A_LOSS, 0]
            passes = list(self._split(self.features[rows], self.labels[rows]))
            outputs = [
                self._outputs(self.start[None], one)[0, :ROWS_FOR_A_LOSS].clone() for one in passes
            ]
            labels = [one.labels[:ROWS_FOR_A_LOSS] for one in passes]
            trial = (torch.cat(parts)[:ROWS_FOR_A_LOSS] for parts in (outputs, labels))
            self.task = UserLoss(loss, fit.task, *trial)

    @property
    def rows_at_once(self) -> int:
        return _ROWS_TO_SORT

    def gradient(self, point: Tensor, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return self._summed(point, features, labels, weights, training=True)[1]

    def weighted_loss(
        self, x: Tensor, features: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        with self._in_use():
            each = [self._summed(point, features, labels, weights, training=False) for point in x]
        losses, gradients = zip(*each, strict=True)
        return torch.stack(losses), torch.stack(gradients)

    def loss(self, x: Tensor) -> Tensor:
        return self.row_losses(x, self.features, self.labels) @ self._row_weights

    def row_losses(self, x: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        losses = x.new_zeros((len(x), len(labels)), dtype=torch.float64)
        for one in self._split(features, labels):
            for total, point in zip(losses, x.split(1), strict=True):
                each = self.task.losses(self._outputs(point, one)[0], one.labels)
                total.index_add_(0, one.rows, each.double())
        return losses

    def scored(self, x: Tensor, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        each = [self._scores(partial(self._outputs, one), features, labels) for one in x.split(1)]
        return {name: torch.cat([found[name] for found in each]) for name in each[0]}

    def _accuracy(self, x: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        return self.scored(x, features, labels)["accuracy"]

    def _baseline(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        like = self._outputs(self.start[None], next(self._split(features, labels)))[0, 0]
        if (best := self.task.constant(self.labels, like)) is None:
            return {}
        return self._scores(
            lambda one: best.expand(1, len(one.rows), *like.shape), features, labels
        )

    def _scores(
        self, outputs: Callable[[_Pass], Tensor], features: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Return the scores of one model. Perplexity is e to the mean cross-entropy of a token."""
        passes, of_words = list(self._split(features, labels)), self._text.language_model
        in_order = torch.cat([one.labels for one in passes])
        found = scores(self.task, map(outputs, passes), in_order, by_class=not of_words)
        if of_words and isinstance(self.task, Classification):
            found["perplexity"] = found["loss"].exp()
        return found

    def _outputs(self, x: Tensor, one: _Pass) -> Tensor:
        """Return [1, labels, …] for the single model x [1, d], as in use."""
        with torch.no_grad(), self._in_use():
            return one.of(self._plain.outputs(x[0], one.features, False))[None]

    def _summed(
        self, point: Tensor, features: Tensor, labels: Tensor, weights: Tensor, training: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the rows' losses, and its gradient."""

        def loss_of(one: _Pass, outputs: Tensor) -> Tensor:
            return self.task.losses(one.of(outputs), one.labels).to(weights) @ weights[one.rows]

        total, gradient = weights.new_zeros(()), torch.zeros_like(point)
        for one in self._split(features, labels):
            found = self._plain.gradient(point, one.features, training, partial(loss_of, one))
            total, gradient = total + found[0], gradient + found[1]
        return total, gradient

    def _split(self, features: Tensor, labels: Tensor) -> Iterator[_Pass]:
        """Yield passes over the rows that have any label."""
        labelled = self.task.counts(labels).nonzero()[:, 0]
        for places in self._text.passes(features[labelled], self._most_tokens):
            rows = labelled[places]
            if not self._text.per_token:
                yield _Pass(features[rows], None, labels[rows], rows)
                continue
            width = int(lengths_of(features[rows]).max())
            wanted = labels[rows, :width]
            counted = wanted != IGNORED
            owners = rows[:, None].expand_as(wanted)[counted]
            yield _Pass(features[rows, :, :width], counted, wanted[counted], owners)

    def _require_fit(self, features: Tensor) -> None:
        """Refuse a text that is too long now, and not in the round in which its user is drawn."""
        length, longest = lengths_of(features).max(0)
        try:
            with _CheckedEmbeddings():
                self.predict(self.start[None], features[longest][None])
        except InputError as error:
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            raise InputError(
                f"the model fails on the longest text, of {int(length):,} tokens "
                f"({first_sentence(cause)}). Tokenize with truncation=True and a max_length."
            ) from cause

    def _trial(self, fit: Fit, count: int) -> tuple[Tensor, Tensor]:
        return trial_texts(self._text, count), torch.zeros(count)

    def _as_layers(self, start: Tensor, trial: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        return None

    def _why_not_batched(self, start: Tensor, rows: Tensor, labels: Tensor) -> str:
        return "each user's texts are padded by themselves"

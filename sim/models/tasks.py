"""What a model's outputs are held against: each task's loss, and its best constant."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbound.sim.data.federation import Federation
from fedbound.sim.data.labels import IGNORED

_FEW_CLASSES = 16  # over a last axis shorter than a CPU's vectors, a softmax is many times slower


class Task(ABC):
    """Outputs are [B, …] as the model gives them, and labels [B, *positions]."""

    lowest_loss: float | None = 0.0

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[B]: each row's loss, summed over its `counts`."""

    @abstractmethod
    def counts(self, labels: Tensor) -> Tensor:
        """[B]: how many terms each row adds to a mean loss."""

    @abstractmethod
    def guesses(self, outputs: Tensor, labels: Tensor) -> Tensor | None:
        """[B, *positions, classes] logits, or numbers in the labels' shape; None if neither."""

    @abstractmethod
    def constant(self, labels: Tensor, like: Tensor) -> Tensor | None:
        """One row's outputs, in the shape of `like`: the best that ignore the features."""

    def of_each(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[R, B]: the losses of R models on the same rows."""
        every = labels.expand(len(outputs), *labels.shape).flatten(0, 1)
        return self.losses(outputs.flatten(0, 1), every).view(len(outputs), -1)


@dataclass(frozen=True)
class Classification(Task):
    """Cross-entropy. A single logit z stands for the pair (0, z)."""

    classes: int
    axis: int | None = -1  # of the classes in the outputs; None for a single logit
    chances: bool = False  # whether the outputs are probabilities, and not yet logits

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.guesses(outputs, labels).to(outputs.dtype)  # chances' logs are in float64
        if labels.ndim == 1 and self.classes < _FEW_CLASSES:
            return -logits.T.log_softmax(0).gather(0, labels[None])[0]
        logs = logits.log_softmax(-1)
        if labels.ndim == 1:
            return -logs.gather(-1, labels[:, None])[:, 0]
        each = -logs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return each.where(labels != IGNORED, 0).flatten(1).sum(1)

    def counts(self, labels: Tensor) -> Tensor:
        return (labels != IGNORED).reshape(len(labels), -1).sum(1)

    def guesses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.chances:
            outputs = outputs.double().clamp(1e-300, 1 - 1e-16)
            outputs = outputs.logit() if self.axis is None else outputs.log()
        if self.axis is None:
            logit = outputs.reshape(labels.shape)
            return torch.stack([torch.zeros_like(logit), logit], -1)
        return outputs.movedim(self.axis, -1).reshape(*labels.shape, self.classes)

    def constant(self, labels: Tensor, like: Tensor) -> Tensor:
        found = torch.bincount(labels[labels != IGNORED], minlength=self.classes).double()
        # A class that never occurs may yet be in the test rows. As in Good and Turing's estimate,
        # all such classes together get the weight of those that occur once, and at least 1.
        unseen = (found == 1).sum().clamp(min=1).double() / (found == 0).sum().clamp(min=1)
        found = found.where(found > 0, unseen)
        shares = found / found.sum()
        best = shares if self.chances else shares.log()
        if self.axis is None:
            return (best[1] if self.chances else best[1] - best[0]).expand(like.shape)
        return best.expand(like.movedim(self.axis, -1).shape).movedim(-1, self.axis)


class Regression(Task):
    """The squared error, averaged over a row's labels."""

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors = outputs.reshape(labels.shape) - labels.to(outputs.dtype)
        return errors.square().reshape(len(labels), -1).mean(1)

    def counts(self, labels: Tensor) -> Tensor:
        return labels.new_ones(len(labels), dtype=torch.int64)

    def guesses(self, outputs: Tensor, labels: Tensor) -> Tensor | None:
        return outputs.reshape(labels.shape) if outputs.numel() == labels.numel() else None

    def constant(self, labels: Tensor, like: Tensor) -> Tensor | None:
        fits = like.numel() == math.prod(labels.shape[1:])
        return labels.double().mean(0).reshape(like.shape) if fits else None


def usual_task(data: Federation) -> Task:
    """Of a model with `data.classes` outputs."""
    return Classification(data.classes) if data.class_names else Regression()

"""A user's own loss. It sees one row at a time, so that no row's loss depends on another."""

import warnings
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fedbound.sim.compute.devices import CPU, is_about_devices, raise_if_out_of_memory
from fedbound.sim.errors import InputError
from fedbound.sim.models.copies import on_device
from fedbound.sim.models.fitting import Fit
from fedbound.sim.models.tasks import Classification, Task
from fedbound.sim.models.user_module import close, first_sentence

Loss = Callable[[Tensor, Tensor], Any]
_Form = Callable[[Tensor, Tensor], Tensor]
# Of the labels, given the outputs. Torch's own losses differ in which they take.
_FORMS: list[_Form] = [
    lambda outputs, labels: labels.to(outputs.dtype) if labels.is_floating_point() else labels,
    lambda outputs, labels: labels.to(outputs.dtype).reshape(outputs.shape),
    lambda outputs, labels: labels.to(outputs.dtype),
]


class UserLoss(Task):
    """`usual` still reads the outputs, for the scores. Making one tries the loss on some rows."""

    lowest_loss = None

    def __init__(self, loss: Loss, usual: Task, outputs: Tensor, labels: Tensor):
        if not outputs.is_cpu:  # a label or a chance out of range would leave a GPU unusable
            try:
                UserLoss(loss, usual, outputs.cpu(), labels.cpu())
            except InputError as error:
                if not is_about_devices(error):
                    raise
        self.usual, self._trial = usual, (outputs, labels)
        self._dtype, failures = outputs.dtype, []
        for self._loss, self._form in product(_placed(loss, outputs.device), _FORMS):
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "Using a target size")
                    self._first = self._checked_losses(outputs, labels)
                break
            except Exception as error:
                raise_if_out_of_memory(error)
                failures.append(error)
        else:
            raise next((e for e in failures if isinstance(e, InputError)), _failed(failures[0]))
        try:
            self._vectorises = close(
                torch.vmap(self._one)(*self._usable(*self._trial)), self._first
            )
        except Exception as error:
            raise_if_out_of_memory(error)
            self._vectorises = False
        self.require_unchanged()

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        rows = self._usable(outputs.to(self._dtype), labels)  # its own tensors have that dtype
        try:
            each = torch.vmap(self._one)(*rows) if self._vectorises else self._in_turn(*rows)
        except Exception as error:
            raise_if_out_of_memory(error)
            raise _failed(error) from error
        return each.to(outputs.dtype) * self.counts(labels)

    def counts(self, labels: Tensor) -> Tensor:
        return self.usual.counts(labels)

    def guesses(self, outputs: Tensor, labels: Tensor) -> Tensor | None:
        return self.usual.guesses(outputs, labels)

    def constant(self, labels: Tensor, like: Tensor) -> Tensor | None:
        return self.usual.constant(labels, like)

    def require_unchanged(self) -> None:
        if not close(self._in_turn(*self._usable(*self._trial)), self._first):
            raise InputError(
                "your loss gives other values when it is called again, so one user could change "
                "the others' updates. Keep no state in it, and draw nothing at random."
            )

    def _one(self, output: Tensor, label: Tensor) -> Tensor:
        """The mean over the row's labels. Torch's losses give 0 where a label is ignored."""
        outputs, labels = output[None], label[None]
        value = self._loss(outputs.clone(), self._form(outputs, labels).clone())
        if value.numel() == labels.numel() > 1 and not labels.is_floating_point():
            return value.sum() / self.counts(labels)[0]
        return value.mean()

    def _in_turn(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([*map(self._one, outputs, labels)])

    def _usable(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A row with no label at all has no mean. It gets any, and counts for nothing."""
        some = self.counts(labels).view(-1, *[1] * (labels.ndim - 1)) > 0
        return outputs, labels.where(some, 0)

    def _checked_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        outputs, labels = self._usable(outputs.detach().requires_grad_(), labels)
        with torch.enable_grad():
            each = self._in_turn(outputs, labels)
            together = self._loss(outputs.clone(), self._form(outputs, labels).clone())
        if not each.requires_grad:
            raise InputError("your loss has no gradient. Compute it from the outputs, with torch.")
        counts = self.counts(labels)
        if together.numel() == 1:
            expected = (each * counts).sum() / counts.sum()
        else:
            parts = together.reshape(len(labels), -1)
            by_label = parts.numel() == labels.numel() and not labels.is_floating_point()
            together, expected = parts.sum(1) / counts if by_label else parts.mean(1), each
        if not close(together.detach().reshape(expected.shape), expected.detach()):
            raise InputError(
                "your loss on a batch is not the mean of its values on the rows alone. Return "
                'one value for each row, as reduction="none" does, from that row only.'
            )
        return each.detach()


def on_given_signs(loss: Loss, fit: Fit, notes: list[str]) -> Loss:
    """A hinge or a margin takes the labels ±1 of a single output, and not their places."""
    single = isinstance(fit.task, Classification) and fit.task.axis is None
    if not (single and fit.data.class_names == ["-1", "1"] and fit.data.labels.ndim == 1):
        return loss
    notes.append("Your loss gets the labels as -1 and 1.")
    return lambda outputs, labels: loss(outputs, 2 * labels - 1)


def _placed(loss: Loss, device: torch.device) -> list[Loss]:
    """Return the ways to call a loss for outputs on this device, the fastest first.

    Its own tensors, such as the classes' weights, are moved there. One that reads a global tensor,
    or makes one as it runs, may only work on the host, and is then handed its arguments there.
    """
    if device.type == "cpu":
        return [on_device(loss, device)]
    on_host = on_device(loss, CPU)
    return [
        on_device(loss, device),
        lambda outputs, labels: on_host(outputs.cpu(), labels.cpu()).to(device),
    ]


def _failed(error: Exception) -> InputError:
    return InputError(
        f"your loss fails ({first_sentence(error)}). It is called as loss(outputs, labels), and "
        "should return a tensor."
    )

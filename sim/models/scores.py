"""How well models do on held-out rows. Every label counts alike, whichever client has it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedbound.sim.data.labels import IGNORED
from fedbound.sim.models.tasks import Task

MOST_RANKED = 2**25  # labels × classes, beyond which there is no AUC


def scores(
    task: Task, passes: Iterable[Tensor], labels: Tensor, by_class: bool = True
) -> dict[str, Tensor]:
    """Each score that fits the task, as [R]. `passes` has the outputs [R, B, …] of all the rows.

    Without `by_class` there is no AUC or balanced accuracy, which say little about a vocabulary.
    """
    losses, kept, choices, done = [], [], [], 0
    for outputs in passes:
        of_pass, done = labels[done : done + outputs.shape[1]], done + outputs.shape[1]
        losses.append(task.of_each(outputs.double(), of_pass).sum(1))
        every = of_pass.expand(len(outputs), *of_pass.shape)
        if (guesses := task.guesses(outputs.flatten(0, 1), every.flatten(0, 1))) is None:
            continue
        guesses = guesses.unflatten(0, every.shape[:2])
        if not labels.is_floating_point():
            guesses = guesses[:, of_pass != IGNORED]
            choices.append(guesses.argmax(-1))
        if not choices or (by_class and labels.numel() * guesses.shape[-1] <= MOST_RANKED):
            kept.append(guesses.double())
    found = {"loss": torch.stack(losses).sum(0) / task.counts(labels).sum()}
    if choices:
        truth = labels[labels != IGNORED]
        right = (torch.cat(choices, 1) == truth).double()
        found["accuracy"] = right.sum(1) / len(truth)
        if by_class:
            sizes = torch.bincount(truth).double()
            found["balanced_accuracy"] = right @ (1 / sizes[truth]) / sizes.count_nonzero()
        if kept and len(truth.unique()) > 1:
            found["auc"] = _auc(torch.cat(kept, 1), truth)
    elif kept and (spread := (labels.double() - labels.double().mean(0)).square().sum()) > 0:
        found["r2"] = 1 - (torch.cat(kept, 1) - labels).square().flatten(1).sum(1) / spread
    return found


def _auc(logits: Tensor, truth: Tensor) -> Tensor:
    """Each class that occurs against the rest, averaged. A tie counts half."""
    present = truth.unique()
    if logits.shape[-1] == 2:  # the odds, since chances near 1 would round to ties
        present, values = present[1:], (logits[..., 1] - logits[..., 0])[:, None]
    else:
        values = logits.log_softmax(-1)[..., present].mT.contiguous()
    # Only each class's own rows are sorted, and every row is then placed among those.
    classes, rows = (truth == present[:, None]).nonzero().unbind(1)
    size = torch.bincount(classes)
    slots = torch.arange(len(rows), device=rows.device) - (size.cumsum(0) - size)[classes]
    own = values.new_full((*values.shape[:2], int(size.max())), torch.inf)
    own[:, classes, slots] = values[:, classes, rows]
    own = own.sort().values
    below = sum(
        torch.searchsorted(own, values, right=side).clamp_(max=size[:, None]).sum(-1)
        for side in (False, True)
    )
    size = size.double()
    pairs = size * len(truth) - (below + size**2) / 2
    auc = (pairs / (size * (len(truth) - size))).mean(1)
    return auc.where(values.isnan().flatten(1).any(1).logical_not(), torch.nan)

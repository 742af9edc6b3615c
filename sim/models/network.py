"""Any `nn.Module` as a problem. Its trainable parameters are x; the rest stay as they are."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from fedbound.sim.compute.devices import (
    full_precision,
    generator_states,
    raise_if_out_of_memory,
    repeatable,
    seeded,
)
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError
from fedbound.sim.models.batchable import is_faster_in_a_loop
from fedbound.sim.models.copies import copied, home_of
from fedbound.sim.models.dropout import KeyedDropout
from fedbound.sim.models.fitting import Fit, trial_rows
from fedbound.sim.models.layers import Layers
from fedbound.sim.models.learner import Learner
from fedbound.sim.models.recognition import recognised
from fedbound.sim.models.tasks import Classification, Regression
from fedbound.sim.models.user_loss import Loss, UserLoss
from fedbound.sim.models.user_module import WorkingCopy, blamed, cast_indices, close, first_sentence
from fedbound.sim.models.validation import ModuleCheck

ROWS_FOR_A_LOSS = 32  # enough to have several classes among them
_USUAL_ROWS = 32  # of a full batch. The true number may not choose the engine, since it is private.


class Network(Learner):
    def __init__(
        self,
        fit: Fit,
        loss: Loss | None,
        batch_size: int | None,
        dtype: torch.dtype,
        device: torch.device,
        by_hand: bool = True,
    ):
        """It draws from torch's generator, for lazy layers and to try the module.

        Without `by_hand`, `vmap` is tried even on a module whose gradients could be by hand.
        """
        module, data, manner = fit.module, fit.data, fit.manner
        super().__init__(data, fit.rows, fit.task, batch_size, dtype, device)
        trial_device = torch.device("cpu") if device.type == "meta" else device

        def trial(count: int) -> tuple[Tensor, Tensor]:
            rows, labels = self._trial(fit, count)
            return rows.to(trial_device), labels.to(trial_device, self.labels.dtype)

        def working(device: torch.device) -> list[WorkingCopy]:
            """vmap swaps the parameters, and leaves some modules in disorder, so it has its own."""
            return [WorkingCopy(self._original, manner, device) for _ in range(2)]

        rows, labels = trial(3)
        self._original = shaped(copied(module, home_of(module)), rows, manner.casts_indices)
        self._plain, self._swapped = working(trial_device)
        self.trainable = self._plain.trainable
        self.tensors = self.trainable.shapes
        start = self.trainable.flat(self._plain.trained.values(), dtype).detach()
        with full_precision(), repeatable(trial_device):
            self._check = ModuleCheck(self._plain, start, rows, self._swapped)
            self.row_cost = self._check.row_cost
            if loss is not None:
                more, their_labels = trial(ROWS_FOR_A_LOSS)
                outputs = self._plain.outputs(_moved(start), more, False).detach()
                self.task = UserLoss(loss, fit.task, outputs, their_labels)
            if self._check.random and manner.text is None:
                self.drops = self._only_drops(start, *trial(ROWS_FOR_A_LOSS))
            self.draws_its_own = self._check.random and not self.drops
            self._layers = self._as_layers(start, trial)
            known = self.by_hand or (self._layers is not None and by_hand)
            self.unbatchable = None if known else self._why_not_batched(start, rows, labels)
        self.start = start.to(device)
        if device != trial_device:
            self._plain, self._swapped = working(device)
        numbers = len(start) + (self.batch_size or _USUAL_ROWS) * self.row_cost
        slow = device.type == "cpu" and not self.by_hand and is_faster_in_a_loop(module, numbers)
        self.prefers_loop = self.unbatchable is not None or slow or self.one_at_a_time

    def write_by_hand(self, protocol: Protocol) -> None:
        if self._layers is not None:
            self._use(self._layers, protocol)

    def outputs(self, tensors: list[Tensor], features: Tensor) -> Tensor:
        return self._swapped.outputs_with(tensors, features)

    def predict(self, x: Tensor, features: Tensor) -> Tensor:
        with torch.no_grad(), self._in_use():
            return torch.stack([self._plain.outputs(point, features, False) for point in x])

    def weighted_loss(
        self, x: Tensor, features: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        def loss(outputs: Tensor) -> Tensor:
            return self.task.losses(outputs.double(), labels) @ weights

        with self._in_use():
            each = [self._plain.gradient(point, features, False, loss) for point in x]
        losses, gradients = zip(*each, strict=True)
        return torch.stack(losses), torch.stack(gradients)

    def gradient(self, point: Tensor, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        def loss(outputs: Tensor) -> Tensor:
            return self.task.losses(outputs, labels) @ weights

        return self._plain.gradient(point, features, True, loss)[1]

    def gradients(
        self,
        tensors: list[Tensor],
        features: Tensor,
        labels: Tensor,
        weights: Tensor,
        keys: Tensor | None = None,
    ) -> Tensor:
        if self.unbatchable is None:
            return super().gradients(tensors, features, labels, weights, keys)
        points, found = torch.cat([tensor.reshape(len(labels), -1) for tensor in tensors], 1), []
        for m, point in enumerate(points):
            with self.dropping(None if keys is None else keys[m]):
                found.append(self.gradient(point, features[m], labels[m], weights[m]))
        return torch.stack(found)

    def module(self, point: Tensor) -> nn.Module:
        module = copied(self._original)
        parameters = dict(module.named_parameters())
        with torch.no_grad():
            for name, tensor in self.trainable.at(point).items():
                parameters[name].copy_(tensor)
        return ready(module)

    def stored(self, x: Tensor) -> dict[str, Tensor]:
        return {name: self.trainable.whole(name, part) for name, part in super().stored(x).items()}

    def restored(self, stored: Mapping[str, Tensor]) -> Tensor:
        return super().restored({k: self.trainable.free(k, stored[k]) for k in self.tensors})

    def require_sound(self) -> None:
        self._check.require_unchanged()
        if isinstance(self.task, UserLoss):
            self.task.require_unchanged()

    def _trial(self, fit: Fit, count: int) -> tuple[Tensor, Tensor]:
        """Return some rows and their labels, on which to try the module."""
        chosen = trial_rows(fit.data, count)
        return fit.rows(fit.data.features[chosen]), torch.from_numpy(fit.data.labels[chosen])

    def _in_use(self) -> AbstractContextManager[None]:
        """Some modules draw even when they are not training, and f should still be a function."""
        return seeded(0, self.start.device) if self._check.random else nullcontext()

    def _only_drops(self, start: Tensor, rows: Tensor, labels: Tensor) -> bool:
        """Return whether the module draws nothing once its dropout follows the rows' keys.

        Activation checkpointing draws again in the backward pass and then puts the generator back,
        so the gradient must also be the same under two seeds.
        """
        point, weights, found = _moved(start), start.new_ones(len(rows)), []
        for seed in 0, 1:
            with seeded(seed, start.device), KeyedDropout(_trial_keys(rows)):
                before = generator_states(start.device)
                try:
                    found.append(self.gradient(point, rows, labels, weights).nan_to_num())
                except InputError:
                    return False
                if generator_states(start.device) != before:
                    return False
        return torch.equal(*found)

    def _as_layers(
        self, start: Tensor, trial: Callable[[int], tuple[Tensor, Tensor]]
    ) -> Layers | None:
        """It must be a plain chain, and have its gradient by autograd away from the start."""
        classes = isinstance(self.task, Classification) and self.labels.ndim == 1
        if not (classes or isinstance(self.task, Regression)) or self.draws_its_own:
            return None
        for count in 2, ROWS_FOR_A_LOSS:
            (rows, labels), point = trial(count), _moved(start)
            found = (
                recognised(self._plain, point, rows, classes) if rows.dtype == start.dtype else None
            )
            if found is None or found.shapes != list(self.tensors.values()):
                return None
            if found.dropouts and not self.drops:  # at a rate of 1, no draw asks for keys
                return None
            batch, keys = (rows, labels, start.new_ones(count)), _trial_keys(rows)
            by_hand = found.gradients(self.split(point[None]), *(v[None] for v in (*batch, keys)))
            with self.dropping(keys):
                if not close(by_hand[0], self.gradient(point, *batch)):
                    return None
        return found

    def _why_not_batched(self, start: Tensor, rows: Tensor, labels: Tensor) -> str | None:
        """`vmap` must run without a warning, and give the plain gradient away from the start."""
        if self._plain.recurrent and not self.labels.is_cpu:  # cuDNN's kernel is the faster there
            return "it has a recurrent layer"
        if self._check.random_outside_torch:
            return "it draws from NumPy's or Python's generator"
        if self._check.coarse:  # clients that train together could change each other's rounding
            return "it computes in half precision"
        point, weights = _moved(start), start.new_ones(len(rows))
        batch = rows, labels, weights
        if self.keys is not None and not self.batch_size:  # as a full batch is padded
            batch = (
                torch.cat([rows, rows[:1]]),
                torch.cat([labels, labels[:1]]),
                pad(weights, (0, 1)),
            )
        twice = [v.expand(2, *v.shape) for v in (*batch, _trial_keys(batch[0]))]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                for training in False, True:
                    self._swapped.set_mode(training)
                    batched = Learner.gradients(self, self.split(point.expand(2, -1)), *twice)
                    with self.dropping(_trial_keys(rows)):
                        _, plain = self._plain.gradient(
                            point, rows, training, lambda z: self.task.losses(z, labels).sum()
                        )
                    if not (training and self.draws_its_own) and not close(batched[0], plain):
                        return "vmap or padding gives it other gradients"
        except Exception as error:
            raise_if_out_of_memory(error)  # or the engine would depend on what memory is free
            cause = error.__cause__ if isinstance(error, InputError) else error
            return first_sentence(cause if isinstance(cause, Exception) else error)
        return None


def _moved(start: Tensor) -> Tensor:
    return start + torch.randn_like(start) * (start.abs().mean() + 1e-3) / 4


def _trial_keys(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device)


def ready(module: nn.Module) -> nn.Module:
    """Put a module with new weights in eval mode, and update the weights that it derives from them.

    Weight norm and pruning keep such a weight as an attribute, and update it only when they run.
    """
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | BasePruningMethod):
                hook(layer, ())
    return module.eval()


def shaped(module: nn.Module, rows: Tensor, casts_indices: bool) -> nn.Module:
    """The module with its lazy layers made, from rows that are nobody's."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        with torch.no_grad(), blamed(rows), cast_indices(module) if casts_indices else ExitStack():
            module.eval()(torch.zeros_like(rows, device=tensors[0].device))
    return module

"""Any `nn.Module` as a classifier. Its trainable parameters are x; the rest stay as they are."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedbound.sim.compute.devices import full_precision, seeded
from fedbound.sim.data.federation import Federation
from fedbound.sim.errors import InputError
from fedbound.sim.models.classifier import Classifier, losses
from fedbound.sim.models.dense import MOST_PARAMETERS
from fedbound.sim.models.user_module import WorkingCopy, blamed, copied, first_sentence, on_rows
from fedbound.sim.models.vetting import Vetted, close, refuse_batch_norm


class Network(Classifier):
    def __init__(
        self,
        data: Federation,
        module: nn.Module,
        batch_size: int | None,
        dtype: torch.dtype,
        device: torch.device,
    ):
        """It draws from torch's generator, for lazy layers and to try the module."""
        super().__init__(data, batch_size, dtype, device)
        trial_device = torch.device("cpu") if device.type == "meta" else device
        spread = np.linspace(0, len(data.labels) - 1, 3).astype(int)
        rows = torch.from_numpy(data.features[spread]).to(trial_device, dtype)
        self._original = _shaped(copied(module).to(trial_device, dtype), rows)
        # vmap swaps the parameters, and leaves some modules in disorder, so it has its own copy.
        self._plain, self._swapped = (WorkingCopy(self._original, trial_device) for _ in range(2))
        self.tensors = {name: tuple(p.shape) for name, p in self._plain.trained.items()}
        start = torch.cat([p.detach().flatten() for p in self._plain.trained.values()])
        with full_precision():
            self._vetted = Vetted(self._plain, start, rows, data.classes)
            self.row_cost, self.draws_its_own = self._vetted.row_cost, self._vetted.random
            self.unbatchable = None if self.by_hand else self._why_not_batched(start, rows)
        self.start = start.to(device)
        if device != trial_device:
            self._plain, self._swapped = (WorkingCopy(self._original, device) for _ in range(2))
        # On a CPU, vmap's grouped convolutions are slower than plain ones.
        convolves = any(isinstance(m, nn.modules.conv._ConvNd) for m in module.modules())
        slow = convolves and device.type == "cpu" and not self.by_hand
        self.prefers_loop = self.unbatchable is not None or slow or self.one_at_a_time

    def logits(self, tensors: list[Tensor], features: Tensor) -> Tensor:
        parameters = dict(zip(self.tensors, tensors, strict=True))
        forward = partial(torch.func.functional_call, self._swapped.module, parameters)
        with blamed(features):
            return on_rows(forward, features)

    def predict(self, x: Tensor, features: Tensor) -> Tensor:
        with torch.no_grad(), self._in_use():
            return torch.stack([self._plain.logits(point, features, False) for point in x])

    def weighted_loss(
        self, x: Tensor, features: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        def loss(logits: Tensor) -> Tensor:
            return losses(logits.double(), labels) @ weights

        with self._in_use():
            each = [self._plain.gradient(point, features, False, loss) for point in x]
        return torch.stack([own[0] for own in each]), torch.stack([own[1] for own in each])

    def gradient(self, point: Tensor, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return self._plain.gradient(point, features, True, lambda z: losses(z, labels) @ weights)[1]

    def gradients(
        self, tensors: list[Tensor], features: Tensor, labels: Tensor, weights: Tensor
    ) -> Tensor:
        if self.unbatchable is None:
            return super().gradients(tensors, features, labels, weights)
        points = torch.cat([tensor.reshape(len(labels), -1) for tensor in tensors], 1)
        return torch.stack([*map(self.gradient, points, features, labels, weights)])

    def module(self, point: Tensor) -> nn.Module:
        module = copied(self._original)
        with torch.no_grad():
            for name, tensor in zip(self.tensors, self.split(point), strict=True):
                module.get_parameter(name).copy_(tensor)
        return module.eval()

    def require_sound(self) -> None:
        self._vetted.require_unchanged()

    def _in_use(self) -> AbstractContextManager[None]:
        """Some modules draw even when they are not training, and f should still be a function."""
        return seeded(0, self.start.device) if self.draws_its_own else nullcontext()

    def _why_not_batched(self, start: Tensor, rows: Tensor) -> str | None:
        """`vmap` must run without a warning, and give the plain gradient away from the start."""
        if self._plain.recurrent:  # whether vmap takes these depends on the device and the version
            return "it has a recurrent layer"
        if self._vetted.random_outside_torch:
            return "it draws from NumPy's or Python's generator"
        point = start + torch.randn_like(start) * (start.abs().mean() + 1e-3) / 4
        labels, weights = rows.new_zeros(len(rows), dtype=torch.int64), rows.new_ones(len(rows))
        batch = rows, labels, weights
        if self.keys is not None and not self.sample_width:  # as a full batch is padded
            batch = (
                torch.cat([rows, rows[:1]]),
                torch.cat([labels, labels[:1]]),
                pad(weights, (0, 1)),
            )
        twice = [v.expand(2, *v.shape) for v in batch]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                for training in False, True:
                    self._swapped.module.train(training)
                    batched = Classifier.gradients(self, self.split(point.expand(2, -1)), *twice)
                    _, plain = self._plain.gradient(
                        point, rows, training, lambda z: losses(z, labels).sum()
                    )
                    if not (training and self.draws_its_own) and not close(batched[0], plain):
                        return "vmap or padding gives it other gradients"
        except Exception as error:
            cause = error.__cause__ if isinstance(error, InputError) else error
            return first_sentence(cause if isinstance(cause, Exception) else error)
        return None


def _shaped(module: nn.Module, rows: Tensor) -> nn.Module:
    """The module with its lazy layers made, once it is seen to be of a kind that can be trained."""
    if any(isinstance(p, nn.UninitializedParameter) for p in module.parameters()):
        with torch.no_grad(), blamed(rows):
            module.eval()(torch.zeros_like(rows))
    refuse_batch_norm(module)
    size = sum(p.numel() for p in module.parameters() if p.requires_grad)
    if not size:
        raise InputError("the model has no parameter to train. Unfreeze at least one.")
    if size > MOST_PARAMETERS:
        raise InputError(
            f"the model trains {size:,} parameters, over the limit of {MOST_PARAMETERS:,}; "
            "freeze some."
        )
    return module.train()

"""The built-in softmax and linear regression and ReLU networks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbound.sim.algorithm.draws import Purpose, generator
from fedbound.sim.algorithm.problem import Constants
from fedbound.sim.compute.products import wide_product
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.data.federation import Federation
from fedbound.sim.errors import InputError
from fedbound.sim.models import architectures
from fedbound.sim.models.layers import Layers
from fedbound.sim.models.learner import Learner
from fedbound.sim.models.packed_rows import as_features
from fedbound.sim.models.softmax_constants import softmax_constants
from fedbound.sim.models.tasks import usual_task
from fedbound.sim.models.trainable import MOST_PARAMETERS

# A trained model holds this hook, so `torch.save(trained.model)` stores its name. Files that were
# saved under an earlier release look for it in this module.
_from_checkpoint = architectures._from_checkpoint


class Dense(Learner):
    def __init__(
        self,
        data: Federation,
        hidden: Sequence[int],
        batch_size: int | None,
        seed: int,
        dtype: torch.dtype,
        device: torch.device,
    ):
        self.widths = [math.prod(data.features.shape[1:]), *hidden, data.classes]
        self.start = self._initial(seed, dtype).to(device)
        rows = partial(as_features, dtype=dtype)
        super().__init__(data, rows, usual_task(data), batch_size, dtype, device)
        self.tensors = {}
        for k, (inputs, outputs) in enumerate(pairwise(self.widths)):
            self.tensors |= {f"layer{k}.weight": (outputs, inputs), f"layer{k}.bias": (outputs,)}
        self.row_cost, self._layers = sum(self.widths), Layers(self.widths)

    def write_by_hand(self, protocol: Protocol) -> None:
        self._use(self._layers, protocol)
        self.uses_autograd = False

    def outputs(self, tensors: list[Tensor], features: Tensor) -> Tensor:
        outputs = functional.linear(features.flatten(1), *tensors[:2])
        for k in range(2, len(tensors), 2):
            outputs = functional.linear(outputs.relu(), *tensors[k : k + 2])
        return outputs

    def predict(self, x: Tensor, features: Tensor) -> Tensor:
        tensors = self.split(x)
        return self._layers.forward(_first(tensors[0], features.flatten(1)), tensors[1:])[-1].mT

    def weighted_loss(
        self, x: Tensor, features: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One layer takes float64, since its proven constants make f's own rounding matter."""
        dtype = torch.float64 if len(self.widths) == 2 else x.dtype
        (weight, *rest), inputs = self.split(x.to(dtype)), features.flatten(1).to(dtype)
        every = labels.expand(len(x), *labels.shape), weights.to(dtype).expand(len(x), -1)
        gradient = inputs.new_empty(x.shape)
        of_weight, *later = self.split(gradient)
        error, logits = self._layers.backward(_first(weight, inputs), rest, *every, later)
        of_weight.copy_(error @ inputs)
        return self.task.of_each(logits.double().mT, labels) @ weights, gradient

    def module(self, point: Tensor) -> nn.Module:
        with torch.device("meta"):
            module = architectures.dense(self.widths)
        tensors = zip(module.state_dict(), self.split(point.cpu()), strict=True)
        module.load_state_dict({name: tensor.clone() for name, tensor in tensors}, assign=True)
        return module.eval()

    def constants(self) -> Constants:
        if len(self.widths) > 2 or not self.names.classes:
            return super().constants()
        found = softmax_constants(self.features.flatten(1).cpu(), self.counts, self.batch_size)
        return replace(found, mu=0.0)

    def _initial(self, seed: int, dtype: torch.dtype) -> Tensor:
        """Zero for a single layer; uniform within ±1/√inputs for a network."""
        sizes = [(inputs + 1) * outputs for inputs, outputs in pairwise(self.widths)]
        if sum(sizes) > MOST_PARAMETERS:
            raise InputError(
                f"the model would have {sum(sizes):,} parameters, over the limit of "
                f"{MOST_PARAMETERS:,}; narrow model.hidden, or use fewer features."
            )
        if len(sizes) == 1:
            return torch.zeros(sizes[0], dtype=dtype)
        rng = generator(seed, 0, Purpose.START)
        layers = [
            rng.uniform(-1, 1, size) / math.sqrt(inputs)
            for size, inputs in zip(sizes, self.widths, strict=False)
        ]
        return torch.tensor(np.concatenate(layers), dtype=dtype)


def _first(weights: Tensor, inputs: Tensor) -> Tensor:
    """Return the first layer's products [R, outputs, B], for R models on the same rows."""
    return wide_product(inputs, weights.flatten(0, 1)).T.unflatten(0, weights.shape[:2])

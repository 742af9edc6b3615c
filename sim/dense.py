"""Classifiers of dense layers under cross-entropy: softmax regression, and ReLU networks."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedbound.sim.data import Federation
from fedbound.sim.draws import Purpose, generator
from fedbound.sim.errors import InputError
from fedbound.sim.problem import Constants, Evaluation, Problem


class Dense(Problem):
    def __init__(
        self,
        data: Federation,
        hidden: Sequence[int],
        batch_size: int | None,
        seed: int,
        dtype: torch.dtype,
        device: torch.device,
    ):
        self._data = data
        self._widths = [data.features.shape[1], *hidden, data.classes]
        self._features = torch.tensor(data.features, dtype=dtype, device=device)
        self._labels = torch.tensor(data.labels, device=device)
        self._counts = torch.tensor(data.counts, device=device)
        self._first_rows = self._counts.cumsum(0) - self._counts
        # Clients weigh the same in f, so a row weighs less in a larger client.
        self._shares = np.repeat(1 / (len(data.counts) * data.counts), data.counts)
        self._row_weights = torch.tensor(self._shares, device=device)
        self._test_features = torch.tensor(data.test_features, dtype=dtype, device=device)
        self._test_labels = torch.tensor(data.test_labels, device=device)

        self.clients = len(data.counts)
        self.tensors = {}
        for k, (inputs, outputs) in enumerate(pairwise(self._widths)):
            self.tensors |= {f"layer{k}.weight": (outputs, inputs), f"layer{k}.bias": (outputs,)}
        self.start = self._initial(seed, dtype).to(device)
        self.sample_width = batch_size or 0
        rows = max(self.sample_width, int(data.counts.max()))
        self.gradient_cost = len(self.start) + rows * sum(self._widths)

    def gradients(self, points: Tensor, clients: Tensor, sample: Tensor | None) -> Tensor:
        counts = self._counts[clients][..., None]
        if sample is None:
            slots = torch.arange(int(self._data.counts.max()), device=points.device)
            picks = slots % counts  # a short client is padded with its own rows, at weight 0
            weights = (slots < counts).to(points.dtype) / counts
        else:
            picks = (sample * counts).long()
            weights = points.new_full((1,), 1 / self.sample_width)
        rows = self._first_rows[clients][..., None] + picks
        return self._backpropagate(points, self._features[rows], self._labels[rows], weights)[1]

    def client_loss(self, point: Tensor, client: int, sample: Tensor | None) -> Tensor:
        count = int(self._counts[client])
        picks = range(count) if sample is None else [int(u * count) for u in sample.tolist()]
        rows = [int(self._first_rows[client]) + pick for pick in picks]
        (weight, bias), *later = self._layers(point)
        outputs = functional.linear(self._features[rows], weight, bias)
        for weight, bias in later:
            outputs = functional.linear(outputs.relu(), weight, bias)
        return functional.cross_entropy(outputs, self._labels[rows])

    def evaluate(self, x: Tensor) -> Evaluation:
        features, labels = self._features.double(), self._labels[None]
        at_once = max(1, 2**23 // (len(features) * sum(self._widths)))
        parts = [
            self._backpropagate(
                part, features, labels.expand(len(part), -1), self._row_weights, with_loss=True
            )
            for part in x.double().split(at_once)
        ]
        loss, gradient = (torch.cat(values) for values in zip(*parts, strict=True))
        return Evaluation(loss, gradient, loss + 1, torch.linalg.vector_norm(gradient, dim=-1) + 1)

    def accuracy(self, x: Tensor) -> Tensor | None:
        if not len(self._test_labels):
            return None
        logits = self._activations(self._layers(x), self._test_features)[-1]
        return (logits.argmax(-1) == self._test_labels).double().mean(-1)

    def constants(self) -> Constants:
        """For softmax regression. A row's Hessian is (diag p − ppᵀ) ⊗ x̃x̃ᵀ, with x̃ = (x, 1).

        The first factor has norm ≤ 1/2 and trace ≤ 1, and a row's gradient has norm ≤ √2‖x̃‖.
        """
        if len(self._widths) > 2:
            return Constants(f_star=0.0)
        rows = np.column_stack([self._data.features, np.ones(len(self._shares))])
        clients = np.split(rows, np.cumsum(self._data.counts)[:-1])
        norms = np.linalg.norm(rows, axis=1)
        mean_squares = np.array([np.square(own).sum() / len(own) for own in clients])
        steepest = np.sqrt(2 * mean_squares)  # bounds each client's exact gradient
        batch = self.sample_width
        return Constants(
            L=max(float(np.linalg.norm(own, 2)) ** 2 / len(own) for own in clients) / 2,
            G=math.sqrt(2) * float(norms.max()),
            sigma_l=float(steepest.max()) / math.sqrt(batch) if batch else 0.0,
            sigma_g=float(steepest.max() + steepest.mean()),
            L_f=float(np.linalg.norm(np.sqrt(self._shares)[:, None] * rows, 2)) ** 2 / 2,
            H=float(mean_squares.mean()),
            f_star=0.0,
        )

    def _initial(self, seed: int, dtype: torch.dtype) -> Tensor:
        """Zero for softmax regression; uniform within ±1/√inputs for a network."""
        sizes = [(inputs + 1) * outputs for inputs, outputs in pairwise(self._widths)]
        if sum(sizes) > 10**8:
            raise InputError("model.hidden gives over 100,000,000 parameters; narrow it.")
        if len(sizes) == 1:
            return torch.zeros(sizes[0], dtype=dtype)
        rng = generator(seed, 0, Purpose.START)
        layers = [
            rng.uniform(-1, 1, size) / math.sqrt(inputs)
            for size, inputs in zip(sizes, self._widths, strict=False)
        ]
        return torch.tensor(np.concatenate(layers), dtype=dtype)

    def _layers(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        shapes = self.tensors.values()
        flat = x.split([math.prod(shape) for shape in shapes], dim=-1)
        views = [part.unflatten(-1, shape) for part, shape in zip(flat, shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))

    @staticmethod
    def _activations(layers: list[tuple[Tensor, Tensor]], features: Tensor) -> list[Tensor]:
        """Each layer's input, then the logits."""
        values = [features]
        for k, (weight, bias) in enumerate(layers, start=1):
            outputs = values[-1] @ weight.mT + bias[..., None, :]
            values.append(outputs.relu() if k < len(layers) else outputs)
        return values

    def _backpropagate(
        self, x: Tensor, features: Tensor, labels: Tensor, weights: Tensor, with_loss: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The weighted rows' loss (empty unless asked for) and gradient, for a batch of models."""
        layers = self._layers(x)
        *inputs, logits = self._activations(layers, features)
        loss = x.new_empty(0)
        if with_loss:
            loss = -(logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0] * weights).sum(-1)
        is_label = labels[..., None] == torch.arange(logits.shape[-1], device=x.device)
        error = (logits.softmax(-1) - is_label.to(x.dtype)) * weights[..., None]
        parts: list[Tensor] = []
        for k in reversed(range(len(layers))):
            parts = [(error.mT @ inputs[k]).flatten(-2), error.sum(-2), *parts]
            if k:
                error = (error @ layers[k][0]) * (inputs[k] > 0)
        return loss, torch.cat(parts, dim=-1)

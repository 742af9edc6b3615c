"""A classifier under cross-entropy, on clients of any sizes. Memory follows the total rows."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbound.sim.algorithm.problem import (
    Constants,
    Evaluation,
    Indices,
    Local,
    Names,
    Problem,
    Uniforms,
)
from fedbound.sim.compute.blocks import Block, blocks
from fedbound.sim.compute.devices import upload
from fedbound.sim.data.federation import Federation
from fedbound.sim.errors import InputError
from fedbound.sim.models.batches import FullBatches, Minibatches

_AT_ONCE = {"cpu": 2**22}  # numbers in the activations of one pass over rows
_AT_ONCE_ON_GPU = 2**28


class Classifier(Problem):
    """Subclasses give the model. This holds the rows, sorted by client, and picks from them."""

    row_cost: int  # numbers in one row's activations

    def __init__(
        self, data: Federation, batch_size: int | None, dtype: torch.dtype, device: torch.device
    ):
        def on_device(features: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
            return _as_tensor(features, dtype).to(device), torch.from_numpy(labels).to(device)

        self.features, self.labels = on_device(data.features, data.labels)
        held = {
            "test_accuracy": (data.test_features, data.test_labels),
            "validation_accuracy": data.validation,
        }
        self.held_out = {
            name: on_device(*rows) for name, rows in held.items() if rows and len(rows[1])
        }
        self.counts, self.first_rows = data.counts, data.counts.cumsum() - data.counts
        # Clients weigh the same in f, so a row weighs less in a larger client.
        shares = np.repeat(1 / (len(data.counts) * data.counts), data.counts)
        self._row_weights = torch.from_numpy(shares).to(device)
        self.clients = len(data.counts)
        self.names = Names(data.class_names, data.feature_names, data.client_names)
        self.named_clients, self.keys, self.inferred = data.named_clients, data.keys, data.inferred
        self.sample_width = batch_size or 0

    @abstractmethod
    def logits(self, tensors: list[Tensor], features: Tensor) -> Tensor:
        """[B, classes] for one model, as in training."""

    @abstractmethod
    def predict(self, x: Tensor, features: Tensor) -> Tensor:
        """[R, B, classes] for the models x [R, d], as in use."""

    @abstractmethod
    def weighted_loss(
        self, x: Tensor, features: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rows' loss [R] and its gradient [R, d] for the models x, as in use."""

    @abstractmethod
    def module(self, point: Tensor) -> nn.Module:
        """A module of its own with these parameters."""

    def gradient(self, point: Tensor, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """[d] for one model on weighted rows, by plain autograd."""
        with torch.enable_grad():
            leaf = point.detach().requires_grad_()
            logits = self.logits(self.split(leaf), features)
            loss = functional.cross_entropy(logits, labels, reduction="none") @ weights
            return torch.autograd.grad(loss, leaf)[0]

    def gradients(
        self, tensors: list[Tensor], features: Tensor, labels: Tensor, weights: Tensor
    ) -> Tensor:
        """[M, d] for M models, each on its own weighted rows [M, B]."""

        def loss(tensors: list[Tensor], rows: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
            return weights @ losses(self.logits(tensors, rows), labels)

        each = torch.vmap(torch.func.grad(loss), randomness="different")
        parts = each(tensors, features, labels, weights)
        return torch.cat([part.reshape(len(labels), -1) for part in parts], dim=1)

    def local(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        if samples is None:
            return FullBatches(self, x, clients.ravel())
        rows = self.drawn_rows(clients, samples).swapaxes(0, 1)
        return Minibatches(self, x, upload(rows, x.device))

    def drawn_rows(self, clients: Indices, samples: Uniforms) -> Indices:
        """[R·C, gradients, B]: the rows that the clients draw, each from its own."""
        owners = clients.reshape(-1, 1, 1)
        picks = samples.reshape(-1, *samples.shape[-2:]) * self.counts[owners]
        return self.first_rows[owners] + picks.astype(np.int64)

    def rows(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        return features, self.labels.take(chosen)

    def client_gradient(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        rows, total = self._own_rows(client, sample), None
        for part in np.array_split(rows, math.ceil(len(rows) / self.rows_at_once)):
            weights = point.new_full(part.shape, 1 / len(rows))
            own = self.gradient(point, *self.rows(upload(part, point.device)), weights)
            total = own if total is None else total + own
        assert total is not None
        return total

    def evaluate(self, x: Tensor) -> Evaluation:
        loss = x.new_zeros(len(x), dtype=torch.float64)
        gradient = x.new_zeros(x.shape, dtype=torch.float64)
        for models, rows in self._passes(x, len(self.labels)):
            batch = self.features[rows], self.labels[rows], self._row_weights[rows]
            own_loss, own_gradient = self.weighted_loss(x[models], *batch)
            loss[models] += own_loss
            gradient[models] += own_gradient
        return Evaluation(loss, gradient, loss + 1, torch.linalg.vector_norm(gradient, dim=-1) + 1)

    def loss(self, x: Tensor) -> Tensor:
        loss = x.new_zeros(len(x), dtype=torch.float64)
        for models, rows in self._passes(x, len(self.labels)):
            logits = self.predict(x[models], self.features[rows]).double()
            loss[models] += losses(logits, self.labels[rows]) @ self._row_weights[rows]
        return loss

    def accuracies(self, x: Tensor) -> dict[str, Tensor]:
        return {name: self._accuracy(x, *rows) for name, rows in self.held_out.items()}

    def _accuracy(self, x: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        right = x.new_zeros(len(x), dtype=torch.float64)
        for models, rows in self._passes(x, len(labels)):
            guesses = self.predict(x[models], features[rows]).argmax(-1)
            right[models] += (guesses == labels[rows]).sum(-1)
        return right / len(labels)

    def constants(self) -> Constants:
        return Constants(f_star=0.0)

    @property
    def gradient_cost(self) -> int:  # type: ignore[override]
        typical = min(math.ceil(len(self.labels) / self.clients), self.rows_at_once)
        return len(self.start) + (self.sample_width or typical) * self.row_cost

    @property
    def rows_at_once(self) -> int:
        return max(1, _AT_ONCE.get(self.labels.device.type, _AT_ONCE_ON_GPU) // self.row_cost)

    def _passes(self, x: Tensor, rows: int) -> Iterator[Block]:
        """Blocks of models and rows, with room for the activations and the models' gradients."""
        return blocks(len(x), rows, min(self.rows_at_once, rows * max(1, 2**22 // x.shape[-1])))

    def _own_rows(self, client: int, sample: Uniforms | None) -> Indices:
        if sample is None:
            return self.first_rows[client] + np.arange(self.counts[client])
        return self.drawn_rows(np.array(client), sample[None]).ravel()


def losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy [..., B]."""
    chosen = labels.expand(logits.shape[:-1])[..., None]
    return -logits.log_softmax(-1).gather(-1, chosen)[..., 0]


def _as_tensor(features: np.ndarray, dtype: torch.dtype) -> Tensor:
    if features.size and float(max(features.max(), -features.min())) > torch.finfo(dtype).max:
        raise InputError("a feature is too large for float32; scale it, or set dtype = 'float64'.")
    return torch.from_numpy(features).to(dtype)

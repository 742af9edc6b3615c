"""A model and its task, on clients of any sizes. Memory follows the total rows."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedbound.sim.algorithm.problem import (
    Constants,
    Evaluation,
    Indices,
    Local,
    Names,
    Problem,
    Uniforms,
)
from fedbound.sim.algorithm.rules import Value
from fedbound.sim.compute import by_name
from fedbound.sim.compute.blocks import Block, blocks
from fedbound.sim.compute.devices import block_bytes, upload
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.data.federation import Federation
from fedbound.sim.errors import InputError
from fedbound.sim.models import low_rank
from fedbound.sim.models.batches import FullBatches, LineUp, Minibatches
from fedbound.sim.models.description import Description
from fedbound.sim.models.dropout import KeyedDropout, keys_from, row_keys
from fedbound.sim.models.layers import Layers
from fedbound.sim.models.scores import MOST_RANKED, scores
from fedbound.sim.models.tasks import Task

RowConverter = Callable[[np.ndarray], Tensor]  # from the data's features to what a model takes
# Numbers in the activations of one pass over rows. A CPU takes more only to get enough rows.
_AT_ONCE, _MOST_AT_ONCE = 2**19, 2**22
_ENOUGH_ROWS = 512
_BELOW_ONE = 1 - 2**-52  # so that rounding cannot put a place beyond the last client


class Sample(NamedTuple):
    """Some training rows, with the weights under which their losses add up to an estimate of f."""

    rows: Tensor
    weights: Tensor


class Learner(Problem):
    """Subclasses give the model. This holds the rows, sorted by client, and picks from them."""

    row_cost: int  # numbers in one row's activations
    description: Description
    layers: Layers | None = None  # if its gradients are theirs, which are written by hand
    grams: low_rank.Grams | None = None
    drops = False  # whether it has dropout, whose masks then follow from the clients' samples
    _span_cost = 0
    loss_unit = 1.0  # a standardised label's squared error of 1, in the label's own units

    def __init__(
        self,
        data: Federation,
        rows: RowConverter,
        task: Task,
        batch_size: int | None,
        dtype: torch.dtype,
        device: torch.device,
    ):
        def labels_of(labels: np.ndarray) -> Tensor:
            return (
                torch.from_numpy(labels) if data.class_names else as_tensor(labels, dtype, "label")
            )

        def on_device(features: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
            return rows(features).to(device), labels_of(labels).to(device)

        self.task, self.dtype = task, dtype
        self.features, self.labels = on_device(data.features, data.labels)
        held = {"test": (data.test_features, data.test_labels), "validation": data.validation}
        self.held_out = {
            name: on_device(*split) for name, split in held.items() if split and len(split[1])
        }
        self.counts, self.first_rows = data.counts, data.counts.cumsum() - data.counts
        # A client's loss is the mean over its labels, and clients weigh the same in f.
        terms = np.add.reduceat(task.counts(labels_of(data.labels)).numpy(), self.first_rows)
        self.rows_per_label = data.counts / terms.clip(min=1)
        shares = np.repeat(1 / (len(data.counts) * terms.clip(min=1)), data.counts)
        self._row_weights = torch.from_numpy(shares).to(device)
        self.clients, self._mean_count = len(data.counts), len(data.labels) / len(data.counts)
        self.names = Names(data.class_names, data.feature_names, data.client_names)
        self.named_clients, self.keys = data.named_clients, data.keys
        self.batch_size, self.line_up = batch_size or 0, LineUp()

    @property
    def sample_width(self) -> int:  # type: ignore[override]
        """A minibatch draws a number for each row. A full batch needs one only for dropout."""
        return self.batch_size or int(self.drops)

    @abstractmethod
    def outputs(self, tensors: list[Tensor], features: Tensor) -> Tensor:
        """[B, …] for one model, as in training."""

    @abstractmethod
    def predict(self, x: Tensor, features: Tensor) -> Tensor:
        """[R, B, …] for the models x [R, d], as in use."""

    @abstractmethod
    def weighted_loss(
        self, x: Tensor, features: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rows' loss [R] and its gradient [R, d] for the models x, as in use."""

    @abstractmethod
    def module(self, point: Tensor) -> nn.Module:
        """A module of its own with these parameters."""

    @abstractmethod
    def write_by_hand(self, protocol: Protocol) -> None:
        """From now on take gradients by hand, if the model allows it, and else by `vmap`."""

    def _use(self, layers: Layers, protocol: Protocol) -> None:
        self.layers, self.by_hand = layers, True
        if 0 not in layers.dropouts and low_rank.pays(layers.widths, self.counts, protocol):
            drawn = protocol.gradients_per_client * self.batch_size
            self.most_rank = min(int(self.counts.max()), drawn)
            sizes = self.most_rank, protocol.local_steps, self.batch_size
            self._span_cost = low_rank.cost(layers.widths, *sizes)
            self.grams = low_rank.Grams.of(self.features.flatten(1), self.counts)

    def gradient(self, point: Tensor, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """[d] for one model on weighted rows, by plain autograd."""
        with torch.enable_grad():
            leaf = point.detach().requires_grad_()
            loss = self.task.losses(self.outputs(self.split(leaf), features), labels) @ weights
            return torch.autograd.grad(loss, leaf)[0]

    def dropping(self, keys: Tensor | None) -> AbstractContextManager[object]:
        """Within this, the model's dropout follows these rows' keys. With none it is off."""
        return KeyedDropout(keys) if self.drops else nullcontext()

    def gradients(
        self,
        tensors: list[Tensor],
        features: Tensor,
        labels: Tensor,
        weights: Tensor,
        keys: Tensor | None = None,
    ) -> Tensor:
        """[M, d] for M models, each on its own weighted rows [M, B], with those rows' keys."""
        if self.layers is not None:
            return self.layers.gradients(tensors, features, labels, weights, keys)

        def loss(
            tensors: list[Tensor],
            rows: Tensor,
            labels: Tensor,
            weights: Tensor,
            keys: Tensor | None,
        ) -> Tensor:
            with self.dropping(keys):
                return weights @ self.task.losses(self.outputs(tensors, rows), labels)

        axes = 0, 0, 0, 0, None if keys is None else 0
        each = torch.vmap(torch.func.grad(loss), axes, randomness="different")
        parts = each(tensors, features, labels, weights, keys)
        return torch.cat([part.reshape(len(labels), -1) for part in parts], dim=1)

    def repeat_clients(self, clients: int) -> None:
        """From now on there are so many, who take the present ones' rows in turn. f stays."""
        whose = np.arange(clients) % self.clients
        self.counts, self.first_rows = self.counts[whose], self.first_rows[whose]
        self.clients, self.rows_per_label = clients, self.rows_per_label[whose]
        self.line_up = LineUp()
        if self.keys is not None:
            self.keys = by_name.derived(self.keys[:1], np.arange(clients))

    def local(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        if self.layers is None or not self.most_rank or samples is None:
            return self.in_parameters(x, clients, samples)
        return low_rank.Span(
            self, self.layers, x, self.drawn_rows(clients, samples), self._keys(samples)
        )

    def in_parameters(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        return self._batches(x, clients, samples, None)

    def clipped_rows(
        self, x: Tensor, clients: Indices, samples: Uniforms | None, limit: Value
    ) -> Local:
        """A row with several labels counts as its losses' sum over the client's labels per row."""
        limits = upload(1 / self.rows_per_label[clients.reshape(-1, 1)], x.device) * limit
        return self._batches(x, clients, samples, limits)

    def _batches(
        self, x: Tensor, clients: Indices, samples: Uniforms | None, limits: Tensor | None
    ) -> Local:
        if samples is None or not self.batch_size:
            return FullBatches(self, x, clients.ravel(), limits, self._keys(samples))
        rows = self.drawn_rows(clients, samples).swapaxes(0, 1)
        return Minibatches(
            self, x, clients.ravel(), upload(rows, x.device), limits, self._keys(samples)
        )

    def _keys(self, samples: Uniforms | None) -> Tensor | None:
        """Return dropout's keys, [R·C, gradients, sample_width]. Exact gradients have none."""
        if samples is None or not self.drops:
            return None
        return keys_from(samples.reshape(-1, *samples.shape[-2:]), self.labels.device)

    def drawn_rows(self, clients: Indices, samples: Uniforms) -> Indices:
        """[R·C, gradients, B]: the rows that the clients draw, each from its own."""
        owners = clients.reshape(-1, 1, 1)
        picks = samples.reshape(-1, *samples.shape[-2:]) * self.counts[owners]
        return self.first_rows[owners] + picks.astype(np.int64)

    def rows(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        return features, self.labels_of(chosen)

    def labels_of(self, chosen: Tensor) -> Tensor:
        return self.labels.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)

    def client_gradient(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        (rows, keys), total = self._rows_of(client, sample), None
        for _, part in blocks(1, len(rows), self.rows_at_once):
            weights = point.new_full(rows[part].shape, self.rows_per_label[client] / len(rows))
            with self.dropping(None if keys is None else keys[part]):
                of_part = self.gradient(point, *self.rows(rows[part]), weights)
            total = of_part if total is None else total + of_part
        assert total is not None
        return total

    def row_gradients(
        self, point: Tensor, client: int, sample: Uniforms | None
    ) -> Iterator[Tensor]:
        weight = point.new_full((1,), self.rows_per_label[client])
        rows, keys = self._rows_of(client, sample)
        for k in range(len(rows)):
            with self.dropping(None if keys is None else keys[k : k + 1]):
                of_row = self.gradient(point, *self.rows(rows[k : k + 1]), weight)
            yield of_row

    def sample(self, places: Uniforms) -> Sample:
        """Return the rows at these places of [0, 1), in which each client has an equal stretch.

        Clients weigh the same in f, so uniformly drawn places estimate it without bias.
        """
        within, whole = np.modf(places.clip(max=_BELOW_ONE) * self.clients)
        clients = whole.astype(np.int64)
        rows = self.drawn_rows(clients, within[:, None, None]).ravel()
        weights = self.rows_per_label[clients] / len(places)
        return Sample(upload(rows, self.labels.device), upload(weights, self.labels.device))

    def evaluate(self, x: Tensor, sample: Sample | None = None) -> Evaluation:
        """Return f and ∇f at each model of x [R, d], or their estimates from a sample."""
        weights = self._row_weights if sample is None else sample.weights
        loss = x.new_zeros(len(x), dtype=torch.float64)
        gradient = x.new_zeros(x.shape, dtype=torch.float64)
        for models, part in self._passes(x, len(weights)):
            rows = part if sample is None else sample.rows[part]
            batch = self.features[rows], self.labels[rows], weights[part]
            part_loss, part_gradient = self.weighted_loss(x[models], *batch)
            loss[models] += part_loss
            gradient[models] += part_gradient
        return Evaluation(loss, gradient, loss + 1, torch.linalg.vector_norm(gradient, dim=-1) + 1)

    def loss(self, x: Tensor) -> Tensor:
        loss = x.new_zeros(len(x), dtype=torch.float64)
        for models, rows in self._passes(x, len(self.labels)):
            outputs = self.predict(x[models], self.features[rows]).double()
            loss[models] += self.task.of_each(outputs, self.labels[rows]) @ self._row_weights[rows]
        return loss

    def accuracies(self, x: Tensor) -> dict[str, Tensor]:
        held = self.held_out if self.names.classes else {}
        return {f"{split}_accuracy": self._accuracy(x, *rows) for split, rows in held.items()}

    def _accuracy(self, x: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        right = x.new_zeros(len(x), dtype=torch.float64)
        for models, rows in self._passes(x, len(labels)):
            outputs = self.predict(x[models], features[rows])
            every = labels[rows].expand(len(outputs), *labels[rows].shape).flatten(0, 1)
            logits = self.task.guesses(outputs.flatten(0, 1), every)
            assert logits is not None
            right[models] += (logits.argmax(-1) == every).reshape(len(outputs), -1).sum(-1)
        return right / self.task.counts(labels).sum()

    def scores(self, x: Tensor) -> dict[str, Tensor]:
        return {
            f"{split}_{name}": value
            for split, rows in self.held_out.items()
            for name, value in self.scored(x, *rows).items()
        }

    def scored(self, x: Tensor, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each score [R] on these rows."""
        numbers = labels.numel() * max(1, len(self.names.classes))
        together = max(1, min(MOST_RANKED // 8 // numbers, self.rows_at_once // len(labels)))
        each = [
            scores(
                self.task,
                map(partial(self.predict, some), features.split(self.rows_at_once)),
                labels,
            )
            for some in x.split(together)
        ]
        return self._in_units({name: torch.cat([part[name] for part in each]) for name in each[0]})

    def row_losses(self, x: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """[R, rows], in the units of the scores."""
        losses = x.new_empty((len(x), len(labels)), dtype=torch.float64)
        for models, rows in self._passes(x, len(labels)):
            outputs = self.predict(x[models], features[rows]).double()
            losses[models, rows] = self.task.of_each(outputs, labels[rows])
        return losses * self.loss_unit

    def _in_units(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """So that runs compare, whatever the noise in their labels' spreads."""
        return found | {"loss": found["loss"] * self.loss_unit}

    def baselines(self) -> dict[str, float]:
        return {
            f"{split}_{name}": float(value)
            for split, rows in self.held_out.items()
            for name, value in self._baseline(*rows).items()
        }

    def _baseline(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the scores on these rows of the constant that best fits the training labels."""
        like = self.predict(self.start[None], features[:1])[0]
        if (best := self.task.constant(self.labels, like)) is None:
            return {}
        parts = labels.split(self.rows_at_once)
        passes = (best.expand(1, len(part), *like.shape[1:]) for part in parts)
        return self._in_units(scores(self.task, passes, labels))

    def constants(self) -> Constants:
        return Constants(f_star=self.task.lowest_loss)

    @property
    def gradient_cost(self) -> int:  # type: ignore[override]
        typical = min(math.ceil(self._mean_count), self.rows_at_once)
        return len(self.start) + (self.batch_size or typical) * self.row_cost + self._span_cost

    @property
    def local_width(self) -> int:
        if self.layers is None or not self.most_rank:
            return len(self.start)
        inputs, outputs = self.layers.widths[:2]
        return len(self.start) - (inputs - self.most_rank) * outputs

    @property
    def evaluation_cost(self) -> int:  # type: ignore[override]
        return len(self.labels) * self.row_cost

    @property
    def rows_at_once(self) -> int:
        numbers = min(max(_AT_ONCE, _ENOUGH_ROWS * self.row_cost), _MOST_AT_ONCE)
        if not self.labels.is_cpu:
            numbers = block_bytes(self.labels.device) // self.dtype.itemsize
        return max(1, numbers // self.row_cost)

    def _passes(self, x: Tensor, rows: int) -> Iterator[Block]:
        """Blocks of models and rows, with room for the activations and the models' gradients."""
        return blocks(len(x), rows, min(self.rows_at_once, rows * max(1, 2**22 // x.shape[-1])))

    def _rows_of(self, client: int, sample: Uniforms | None) -> tuple[Tensor, Tensor | None]:
        """Return the rows of one client's gradient, and their keys for dropout."""
        device = self.labels.device
        keys = keys_from(sample, device) if sample is not None and self.drops else None
        if sample is not None and self.batch_size:
            return upload(self.drawn_rows(np.array(client), sample[None]).ravel(), device), keys
        places = torch.arange(self.counts[client], device=device)
        return places + int(self.first_rows[client]), keys if keys is None else row_keys(
            keys, places
        )


def as_tensor(values: np.ndarray, dtype: torch.dtype, what: str = "feature") -> Tensor:
    if values.size and float(max(values.max(), -values.min())) > torch.finfo(dtype).max:
        name = str(dtype).removeprefix("torch.")
        raise InputError(f"a {what} is too large for {name}; scale it, or set dtype = 'float64'.")
    return torch.from_numpy(values).to(dtype)

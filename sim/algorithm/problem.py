"""What the protocol needs from a problem.

A model is one flat vector of d parameters. Throughout sim/, the axes R, C, Q and d count
replicates, clients, local steps and parameters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedbound.sim.algorithm.rules import Value
from fedbound.sim.compute.by_name import Keys
from fedbound.sim.compute.norms import clipped, quick_norm

Indices = NDArray[np.int64]
Uniforms = NDArray[np.float64]  # on [0, 1)


@dataclass(frozen=True, kw_only=True)
class Constants:
    """Proven bounds that hold at every x, under the paper's names. None where there is none."""

    L: float | None = None
    G: float | None = None
    sigma_l: float | None = None
    sigma_g: float | None = None
    L_f: float | None = None
    H: float | None = None
    f_star: float | None = None
    mu: float | None = None
    zeta_star: float | None = None


class Evaluation(NamedTuple):
    """f and ∇f in float64, with the sizes of what was summed, which set their rounding."""

    loss: Tensor  # [R]
    gradient: Tensor  # [R, d]
    loss_scale: Tensor  # [R]
    grad_scale: Tensor  # [R]


class Optimum(NamedTuple):
    """A global minimum of each instance, in float64. NaN for one that has none."""

    x: Tensor  # [B, d]
    loss: Tensor  # [B]


class Names(NamedTuple):
    """The source's own, for each index."""

    classes: list[str]
    features: list[str]
    clients: list[str]


class Surveyed(Protocol):
    """What the sampler and the accountant need to know of a private run's survey."""

    @property
    def clients(self) -> int: ...

    @property
    def count_epsilon(self) -> float: ...

    @property
    def selection_delta(self) -> float: ...


class Local(ABC):
    """Some clients' gradients near their replicates' models x, for all of them at once.

    Offsets u and gradients are [R, C, width], in coordinates that are linear in the parameters.
    They are the parameters themselves, unless fewer suffice.
    """

    width: int

    @abstractmethod
    def gradient(self, u: Tensor, q: int) -> Tensor:
        """At x + u, on each client's q-th minibatch."""

    def again(self, u: Tensor, q: int) -> Tensor:
        """One more gradient on that minibatch, which a rule has asked for."""
        return self.gradient(u, q)

    def length(self, vectors: Tensor) -> Tensor:
        """Return the norms [R, C] that these vectors have as parameters."""
        return quick_norm(vectors)

    def projected(self, direction: Tensor) -> Tensor:
        """Return a vector [d] of parameters in these coordinates, for inner products with it."""
        return direction

    def note(self, g: Tensor) -> Tensor:
        """What `steepest` needs of the gradient just taken."""
        return self.length(g)

    def steepest(self, notes: list[Tensor]) -> Tensor:
        """[R, C]: the largest norm of those gradients."""
        return torch.stack(notes).amax(0) if notes[1:] else notes[0]

    def beyond(self, u: Tensor, radius: Value) -> Tensor:
        """BLUR's gate, ‖u‖ > radius."""
        return self.length(u) > radius

    def expand(self, vectors: Tensor) -> Tensor:
        """As parameters [R, C, d]."""
        return vectors


class _Clipped(Local):
    def __init__(self, whole: Local, limit: Value):
        self._whole, self._limit, self.width = whole, limit, whole.width

    def gradient(self, u: Tensor, q: int) -> Tensor:
        return clipped(self._whole.gradient(u, q), self._limit)

    def again(self, u: Tensor, q: int) -> Tensor:
        return clipped(self._whole.again(u, q), self._limit)


class Problem(ABC):
    """N clients' objectives f_i, and their mean f."""

    clients: int
    start: Tensor  # [d], on the run's device and in its dtype
    tensors: dict[str, tuple[int, ...]]  # the shapes that x is split into, in order
    sample_width: int  # uniform numbers behind one stochastic gradient; 0 if it takes none
    gradient_cost: int  # numbers held at once for one client's gradient
    evaluation_cost = 0  # the same for f, if it can far exceed N gradients
    most_rank = 0  # distinct rows that a client can draw in a round, if it trains in their span
    draws_its_own = False  # whether it also uses torch's generator, as dropout does
    uses_autograd = True  # other than in the loop engine
    by_hand = False  # whether `local` runs no module and no autograd, so that threads can share it
    prefers_loop = False  # whether to train one client at a time
    notes: Sequence[str] = ()  # what a user should know of it before a run

    # First states in place of the algorithm's own, by their names as quantities. Each is
    # [B, kinds, entries]: a row for each run of `copies`, or the server's one row.
    states: Mapping[str, Tensor] = {}

    instances = 1  # B: a search runs many problems of one shape at once
    optimum: Optimum | None = None
    disagreement: Tensor | None = None  # [B]: f(x*) less the mean of the clients' least losses
    shares: NDArray[np.float64] | None = None  # [N], of mean 1: the clients' weights in f
    precision = 0.0  # the relative error of its gradients, if it is more than rounding
    copies: tuple[int, ...] = ()  # the lengths of the runs of identical clients, if known
    chances = np.full((1, 2), 0.5)  # [B, outcomes]: the parts of [0, 1) that a sample picks

    names = Names([], [], [])
    named_clients = False  # whether they are the data's own users
    keys: Keys | None = None  # of the clients' own draws; None if they share their streams
    survey: Surveyed | None = None  # what a private run has released of its data's layout
    statistics_noise: float | None = None  # of the Gaussian releases before the first round
    update_scale = 1.0  # how much shorter a usual client's gradient is than one row's
    reads_text = False
    absent_clients = 0  # users who may be drawn, but have no row to train on

    @property
    def stated_clients(self) -> int:
        """N as the sampler, the rules and the accountant know it. The true one may be private."""
        return self.clients if self.survey is None else self.survey.clients

    @property
    def stochastic(self) -> bool:
        return bool(self.sample_width) or self.draws_its_own

    @property
    def one_at_a_time(self) -> bool:
        """Whether each client trains alone, so that torch's generator can be seeded by its name."""
        return self.draws_its_own and self.keys is not None

    @property
    def local_width(self) -> int:
        """The most coordinates that a client trains in."""
        return len(self.start)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.tensors.values()]

    def starts(self, replicates: int) -> Tensor:
        return self.start.expand(replicates, -1)

    def by_replicate(self, values: Tensor, replicates: int) -> Tensor:
        """From one for each instance to what broadcasts against the replicates."""
        if self.instances == 1:
            return values
        return values.repeat_interleave(replicates // self.instances, 0)

    def split(self, x: Tensor) -> list[Tensor]:
        """Views of x [..., d], one for each tensor."""
        parts = zip(x.split(self.sizes, dim=-1), self.tensors.values(), strict=True)
        return [part.view((*x.shape[:-1], *shape)) for part, shape in parts]

    def stored(self, x: Tensor) -> dict[str, Tensor]:
        """The models x [R, d] as a checkpoint holds them."""
        return dict(zip(self.tensors, self.split(x), strict=True))

    def restored(self, stored: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([stored[name].reshape(len(stored[name]), -1) for name in self.tensors], 1)

    @abstractmethod
    def local(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        """`clients` [R, C] near x [R, d]. Draws are on the host, which can so plan the work.

        `samples` [R, C, gradients, sample_width] picks the minibatches. None gives exact gradients,
        in the parameters' own coordinates.
        """

    def in_parameters(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        """The same, always in the parameters' own coordinates."""
        return self.local(x, clients, samples)

    @abstractmethod
    def client_gradient(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        """One client's minibatch gradient at one point, written plainly with autograd."""

    def clipped_rows(
        self, x: Tensor, clients: Indices, samples: Uniforms | None, limit: Value
    ) -> Local:
        """As `in_parameters`, with each row's gradient clipped to `limit` before the batch's mean.

        A problem with no data has one row in each gradient.
        """
        return _Clipped(self.in_parameters(x, clients, samples), limit)

    def row_gradients(
        self, point: Tensor, client: int, sample: Uniforms | None
    ) -> Iterator[Tensor]:
        """Yield the gradients whose mean is `client_gradient`, one for each row of the batch."""
        yield self.client_gradient(point, client, sample)

    @abstractmethod
    def evaluate(self, x: Tensor) -> Evaluation:
        """f at each model of x [R, d]."""

    def at_points(self, instances: slice, points: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        """As `evaluate`, on the host, at points [instance, n, d] of some of the instances."""
        found = self.evaluate(self.start.new_tensor(points[0]))
        return [values.cpu().numpy()[None] for values in found]

    @abstractmethod
    def constants(self) -> Constants: ...

    def curvature(self, replicates: int) -> Tensor | float:
        """Each replicate's L, or 0 if there is none."""
        return self.constants().L or 0

    def require_sound(self) -> None:  # noqa: B027
        """Raise InputError if the problem has turned out to keep state between clients."""

    def loss(self, x: Tensor) -> Tensor:
        """f alone, which can cost much less."""
        return self.evaluate(x).loss

    def accuracies(self, x: Tensor) -> dict[str, Tensor]:
        """`test_accuracy` and `validation_accuracy` [R], for the held-out rows that it has."""
        return {}

    def scores(self, x: Tensor) -> dict[str, Tensor]:
        """All that fit its task, such as `test_loss` and `validation_auc`. They cost more."""
        return {}

    def baselines(self) -> dict[str, float]:
        """The same scores, for the best model that ignores the features."""
        return {}

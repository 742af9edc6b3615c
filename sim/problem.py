"""What the protocol needs from a problem.

A model is one flat vector of d parameters. Throughout sim/, the axes R, C, Q and d count
replicates, clients, local steps and parameters.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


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


class Evaluation(NamedTuple):
    """f and ∇f in float64, with the sizes of what was summed, which set their rounding."""

    loss: Tensor  # [R]
    gradient: Tensor  # [R, d]
    loss_scale: Tensor  # [R]
    grad_scale: Tensor  # [R]


class Problem(ABC):
    """N clients' objectives f_i, and their mean f."""

    clients: int
    start: Tensor  # [d], on the run's device and in its dtype
    tensors: dict[str, tuple[int, ...]]  # the shapes that x is split into, in order
    sample_width: int  # uniform numbers behind one stochastic gradient; 0 if gradients are exact
    gradient_cost: int  # numbers held at once for one client's gradient

    @abstractmethod
    def gradients(self, points: Tensor, clients: Tensor, sample: Tensor | None) -> Tensor:
        """The gradients [R, C, d] of `clients` [R, C] at their `points` [R, C, d].

        `sample` [R, C, sample_width] picks the minibatches. None gives the exact gradients.
        """

    @abstractmethod
    def client_loss(self, point: Tensor, client: int, sample: Tensor | None) -> Tensor:
        """One client's minibatch loss at one point, written plainly for autograd."""

    @abstractmethod
    def evaluate(self, x: Tensor) -> Evaluation:
        """f at each model of x [R, d]."""

    @abstractmethod
    def constants(self) -> Constants: ...

    def accuracy(self, x: Tensor) -> Tensor | None:
        """Test accuracy [R], if the problem has a test set."""
        return None

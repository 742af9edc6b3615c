"""BLUR (Cheng et al. 2022): each local step adds λu to the gradient while ‖u‖ > S.

With the gate always on it is FedProx. It only rescales u, so unlike a rule's `direction` it can run
in any linear coordinates, such as a low-rank layer's.
"""

from dataclasses import dataclass

from torch import Tensor

from fedbound.sim.algorithm.problem import Local
from fedbound.sim.algorithm.rules import Now, Value


@dataclass(frozen=True)
class Blur:
    lam: Value
    always: bool

    def pull(self, u: Tensor, local: Local, gate: Tensor, rate: Value, now: Now) -> Tensor:
        """u ← (1 − λη_l·gate) u, which at λη_l = 1 leaves no residue. Returns the gate."""
        if not isinstance(self.lam, Tensor) and not self.lam:
            return gate
        if not self.always:
            radius = now.clip_norm
            gate = local.beyond(u, radius[..., 0] if isinstance(radius, Tensor) else radius)
        u *= (1 - now.each(self.lam) * rate * gate.double()[..., None]).to(u.dtype)
        return gate

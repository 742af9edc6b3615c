"""LUS (Cheng et al. 2022): each tensor keeps its entries of largest |g∘u|, or of largest |u|."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbound.sim.algorithm.rules import ClientRule, Now, Own
from fedbound.sim.compute.selection import top_mask


@dataclass(frozen=True)
class Lus(ClientRule):
    sparsity: float
    by_utility: bool

    def message(self, u: Tensor, own: Own, now: Now) -> Tensor:
        score = own._last_gradient * u if self.by_utility else u
        own._mask = top_mask(score.abs(), [math.prod(s) for s in now.shapes], self.sparsity)
        return u * own._mask.view(torch.uint8)  # several times faster than `where`

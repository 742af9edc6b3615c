"""Opacus's optimiser and Poisson sampler, ready to audit. Each client's update is one sample.

fedbound audit --mechanism examples/audits/with_opacus.py:Opacus --clip-norm 1 --noise-multiplier 1

For whole runs add `--rounds 4 --clients 100 --cohort-size 10`.
"""

import numpy as np
import torch
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler


class Opacus:
    def __init__(self, clip_norm, noise_multiplier, rounds=1, clients=100, cohort_size=10):
        self.claim = {"max_grad_norm": clip_norm, "noise_multiplier": noise_multiplier}
        self.sampler = UniformWithReplacementSampler(
            num_samples=clients, sample_rate=cohort_size / clients, steps=rounds
        )
        self.sizes = self.optimizer = None

    def __call__(self, updates, example_counts):
        samples = [torch.from_numpy(np.stack(tensors)) for tensors in zip(*updates, strict=True)]
        if (sizes := [one.shape for one in samples]) != self.sizes:
            weights = [torch.zeros_like(one[0], requires_grad=True) for one in samples]
            plain = torch.optim.SGD(weights, lr=1)
            self.optimizer = DPOptimizer(plain, expected_batch_size=len(updates), **self.claim)
            self.sizes = sizes
        self.optimizer.zero_grad(set_to_none=True)
        for weight, one in zip(self.optimizer.params, samples, strict=True):
            weight.grad_sample = one
        self.optimizer.pre_step()  # clips, sums, adds noise and divides
        return [weight.grad.numpy() for weight in self.optimizer.params]

    def cohorts(self):
        return self.sampler

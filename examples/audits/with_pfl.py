"""pfl's Gaussian and banded mechanisms, ready to audit.

pfl asks for an older dp-accounting than fedbound does, but these parts run with the newer one. So
install pfl first, and fedbound after it.

fedbound audit --mechanism examples/audits/with_pfl.py:Gaussian --clip-norm 1 --noise-multiplier 1
fedbound audit --mechanism examples/audits/with_pfl.py:Banded --clip-norm 1 --noise-multiplier 1 \
    --rounds 24 --min-separation 12
"""

from contextlib import chdir
from copy import deepcopy
from functools import cache, reduce
from operator import add
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
from pfl.data.sampling import MinimizeReuseUserSampler
from pfl.internal.ops import pytorch_ops
from pfl.internal.ops.selector import set_framework_module
from pfl.privacy import GaussianMechanism
from pfl.privacy.ftrl_mechanism import BandedMatrixFactorizationMechanism
from pfl.stats import MappedVectorStatistics

set_framework_module(pytorch_ops)


class Gaussian:
    def __init__(self, clip_norm, noise_multiplier):
        self.mechanism = GaussianMechanism(clip_norm, noise_multiplier)

    def __call__(self, updates, example_counts):
        clipped = [self.mechanism.constrain_sensitivity(statistics(one))[0] for one in updates]
        noisy, _ = self.mechanism.add_noise(reduce(add, clipped), len(updates))
        return [noisy[str(k)].numpy() / len(updates) for k in range(len(updates[0]))]


class Banded(Gaussian):
    """pfl accounts for ⌈T/b⌉ Gaussian releases, as the audit does by default."""

    def __init__(self, clip_norm, noise_multiplier, rounds, min_separation):
        self.mechanism = deepcopy(factored(clip_norm, noise_multiplier, rounds, min_separation))
        self.rounds, self.separation = rounds, min_separation

    def cohorts(self):
        sampler = MinimizeReuseUserSampler(range(5 * self.separation))
        return [[sampler() for _ in range(5)] for _ in range(self.rounds)]


def statistics(update):
    tensors = {str(k): torch.tensor(one, dtype=torch.float32) for k, one in enumerate(update)}
    return MappedVectorStatistics(tensors)


@cache
def factored(clip_norm, noise_multiplier, rounds, min_separation):
    """Optimising the matrix is slow, and writes a file into the current folder."""
    accountant = SimpleNamespace(cohort_noise_parameter=noise_multiplier)
    with TemporaryDirectory() as folder, chdir(folder):
        return BandedMatrixFactorizationMechanism(
            clip_norm, rounds, min_separation, lambda compositions: accountant
        )

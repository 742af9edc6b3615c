"""Two aggregations to audit. Both claim a clip norm of 1 and a noise multiplier of 1.

fedbound audit --clip-norm 1 --noise-multiplier 1 --mechanism examples/my_mechanism.py:correct
"""

import numpy as np

CLIP_NORM = NOISE_MULTIPLIER = 1.0
rng = np.random.default_rng()


def clip(tensors):
    norm = np.sqrt(sum(np.vdot(tensor, tensor) for tensor in tensors))
    if not np.isfinite(norm):  # a NaN would get past the clip, and show through any noise
        return [np.zeros_like(tensor) for tensor in tensors]
    return [tensor / max(1, norm / CLIP_NORM) for tensor in tensors]


def noisy_mean(clipped):
    scale = NOISE_MULTIPLIER * CLIP_NORM
    sums = [sum(tensors) for tensors in zip(*clipped, strict=True)]
    return [(total + rng.normal(0, scale, total.shape)) / len(clipped) for total in sums]


def correct(updates, example_counts):
    return noisy_mean([clip(update) for update in updates])


def clips_each_tensor(updates, example_counts):
    """Wrong: an update of four tensors can then be twice as long as the clip norm."""
    return noisy_mean([[clip([tensor])[0] for tensor in update] for update in updates])

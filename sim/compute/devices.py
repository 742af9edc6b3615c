"""Choosing a device, and using it without waiting for it."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbound.sim.errors import InputError


def find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name!r} but torch finds no such GPU; use 'auto' or 'cpu'.")
    return device


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, since any other copy to a GPU waits for all its work."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """A pool only slows small tensors, and by several times if another process has a core."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, whose 10 bits would break identities that are checked to float32's 23."""
    cudnn: Any = torch.backends.cudnn
    backends = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Fix the global generators, which modules draw from, and then put them back."""
    on_gpu = [device] if device.type == "cuda" else []
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(on_gpu):
            random.seed(seed)
            np.random.seed(divmod(seed, 2**32))
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def generator_states(device: torch.device) -> list[bytes]:
    """Torch's, then Python's and NumPy's."""
    own = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.empty(0)
    torchs = torch.get_rng_state().numpy().tobytes() + own.numpy().tobytes()
    return [torchs, *map(pickle.dumps, (random.getstate(), np.random.get_state()))]

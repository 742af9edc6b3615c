"""Choosing a device, and using it without waiting for it."""

import math
import pickle
import random
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedbound.sim.errors import InputError

CPU = torch.device("cpu")
_BLOCKS_IN_A_CARD = 32  # a round of the built-in CNN holds about 11 blocks' worth at its peak
_LARGEST_BLOCK = 2**31  # bytes; kernels turn slow or fail once a tensor needs 64-bit indices
_NORMALS_AT_ONCE = 2**22  # enough to hide a launch; changing it changes every seeded run on a GPU
# Allocations that fail outside torch's CUDA allocator raise a RuntimeError with one of these.
_NO_MEMORY = "DefaultCPUAllocator", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED"


def find_device(name: str) -> torch.device:
    """Return the device that a config names. "auto" is CUDA only if torch can compute on it.

    Raises:
        InputError: If a GPU is named that is missing, or that torch cannot compute on.
    """
    if name == "auto":
        if not torch.cuda.is_available():
            return CPU
        if fault := _fault_of(device := torch.device("cuda")):
            why = f"torch cannot use the GPU ({fault}), so this runs on the CPU."
            warnings.warn(why, stacklevel=2)
        return CPU if fault else device
    if (device := torch.device(name)).type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name!r} but torch finds no such GPU; use 'auto' or 'cpu'.")
    if fault := _fault_of(device):
        raise InputError(
            f"device is {name!r} but torch cannot use that GPU ({fault}); install a build of torch "
            "that supports it, or use 'cpu'."
        )
    return device


def _fault_of(device: torch.device) -> str | None:
    """Run a kernel, since torch also lists cards that it has no kernels for."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def block_bytes(gpu: torch.device) -> int:
    """Return the size of the blocks in which a GPU should work.

    Sums round differently in other blocks, so this follows the card's whole memory, to the nearest
    power of two, and never what happens to be free.
    """
    if gpu.type != "cuda":
        return _LARGEST_BLOCK
    memory = torch.cuda.get_device_properties(gpu).total_memory
    return min(2 ** round(math.log2(memory / _BLOCKS_IN_A_CARD)), _LARGEST_BLOCK)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error is a lack of memory, which is no fault of the code that met it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    )


def raise_if_out_of_memory(error: BaseException) -> None:
    """Let a lack of memory pass through a handler that would blame it on a user's code."""
    if is_out_of_memory(error):
        raise error


@contextmanager
def within_memory(advice: str) -> Iterator[None]:
    """Turn a lack of memory into an InputError that gives this advice."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(advice) from error
        raise


def is_about_devices(error: BaseException) -> bool:
    """Return whether a user's code failed for where its tensors are, and so may work elsewhere."""
    return re.search(r"cuda|cpu|device", str(error.__cause__ or error), re.IGNORECASE) is not None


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
    """No TF32, whose 10 bits would break identities that are checked to float32's 23. And only
    cuDNN's repeatable algorithms, so that a resumed run has the bits of an unbroken one.

    torch has old and new switches for TF32, and `cudnn.flags` raises unless they agree.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    new = cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul, mkldnn.matmul
    precisions, choice = [s.fp32_precision for s in new], (cudnn.deterministic, cudnn.benchmark)
    convolutions, products = True, "highest"  # if the host has used only the new ones
    with suppress(RuntimeError):
        convolutions = cudnn.allow_tf32
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()

    def switch(convolutions: bool, products: str, precisions: list[str]) -> None:
        cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
        for backend, precision in zip(new, precisions, strict=True):
            backend.fp32_precision = precision

    try:
        switch(False, "highest", ["ieee"] * len(new))
        cudnn.deterministic, cudnn.benchmark = True, False
        yield
    finally:
        switch(convolutions, products, precisions)
        cudnn.deterministic, cudnn.benchmark = choice


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Have a GPU add in a fixed order, so that a resumed run has the bits of an unbroken one.

    By default it uses atomic additions in `index_add_`, and in the gradients of `gather` and of
    fused attention. An operation of a user's that has no such kernel still runs, with a warning.
    """
    if device.type != "cuda":
        yield
        return
    asked = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    settings: Any = torch.utils.deterministic
    fills = settings.fill_uninitialized_memory
    try:
        torch.use_deterministic_algorithms(True, warn_only=only_warns or not asked)
        settings.fill_uninitialized_memory = False  # it would cost a launch for each new tensor
        with sdpa_kernel(SDPBackend.MATH):  # fused kernels ignore a setting that only warns
            yield
    finally:
        torch.use_deterministic_algorithms(asked, warn_only=only_warns)
        settings.fill_uninitialized_memory = fills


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


def normal_stream(like: Tensor, seed: int, usual: int) -> Callable[[tuple[int, ...]], Tensor]:
    """Return a source of standard normal numbers on `like`'s GPU, for about `usual` of them.

    What a GPU's generator gives depends on how many numbers it is asked for at once. So they are
    made in pieces of one size, and each place gets the same number however they are taken.
    """
    source, rest = torch.Generator(like.device).manual_seed(seed), like.new_empty(0)

    def take(shape: tuple[int, ...]) -> Tensor:
        nonlocal rest
        parts, lacking = [], math.prod(shape)
        while lacking > len(rest):
            parts.append(rest)
            lacking -= len(rest)
            rest = like.new_empty(min(usual, _NORMALS_AT_ONCE)).normal_(generator=source)
        last, rest = rest[:lacking], rest[lacking:]
        return torch.cat([*parts, last]).view(shape)

    return take


def generator_states(device: torch.device) -> list[bytes]:
    """Return the states of the global generators: torch's, then Python's and NumPy's."""
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.empty(0)
    torchs = torch.get_rng_state().numpy().tobytes() + on_gpu.numpy().tobytes()
    return [torchs, *map(pickle.dumps, (random.getstate(), np.random.get_state(legacy=False)))]

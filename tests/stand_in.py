"""A stand-in for a CUDA card, which enforces its rules while the CPU computes the values.

Within `with Card():` torch reports one CUDA device. A tensor on it is an ordinary CPU tensor whose
storage bears a mark, and a `TorchFunctionMode` answers for it as CUDA would. So autograd and vmap
work unchanged, and the code under test takes its real branches for CUDA.

It cannot show what CUDA's own kernels compute or how long they take. Nor does it see into a
backward pass, a scripted module, another thread or another process.

`python tests/stand_in.py script.py [arguments]` runs a script on it.
"""

import runpy
import sys
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

NAME = "Stand-in"
_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_Generator = torch.Generator


def _names(text):
    return frozenset(text.split())


# These take tensors from both devices. All others do so only if the CPU's has no dimensions.
_MIXING = _names(
    "copy_ __set__ expand_as view_as reshape_as is_same_size result_type grad backward "
    "_has_compatible_shallow_copy_type __getitem__ __setitem__"
)
_NO_SCALARS = _names("cat concat stack vstack hstack column_stack")
# The host needs their result, or its shape, and so waits until the card has done all its work.
_WAITING = _names(
    "item tolist __bool__ __float__ __int__ __index__ __contains__ __format__ __repr__ equal "
    "allclose nonzero argwhere masked_select unique unique_consecutive bincount"
)
_FLOATS_ONLY = _names("matmul __matmul__ __rmatmul__ mm bmm mv dot addmm baddbmm einsum linear")
# CUDA adds with atomics in these, in no fixed order, unless torch is told to be deterministic.
_ATOMIC = _names("index_add index_add_ scatter_add scatter_add_ scatter_reduce cumsum")
_ATOMIC_BACKWARD = _names("gather index_select repeat_interleave interpolate take_along_dim")
# What the CPU reports in these words, a CUDA kernel finds by an assertion.
_ASSERTED = "index out of range in self", "is out of bounds.", "should be between 0 and 1"


class Card(TorchFunctionMode):
    """One CUDA device, for as long as it is entered.

    Args:
        memory: Its size in bytes. Tensors beyond that raise `torch.OutOfMemoryError`.
        has_kernels: If false, every operation on it fails, as on a card that torch is too new for.

    Attributes:
        used: The bytes that its tensors hold now, and `peak` the most that they have held.
        waits: How often the host has waited for it, by operation.
        uploaded: The numbers that have been copied to it.
        unrepeatable: The operations that it has run whose bits would vary from run to run.
    """

    def __init__(self, memory=2**34, has_kernels=True):
        super().__init__()
        self.memory = memory
        self._fault = None if has_kernels else "CUDA error: no kernel image is available"
        self.used = self.peak = self.uploaded = 0
        self.waits, self.unrepeatable = Counter(), set()
        self._generator, self._patches = _Generator().manual_seed(1), ExitStack()

    def __enter__(self):
        answers = {
            "is_available": lambda: True,
            "is_initialized": lambda: self.peak > 0,
            "is_bf16_supported": lambda *_, **__: True,
            "is_current_stream_capturing": lambda: False,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": lambda _: nullcontext(),
            "synchronize": lambda *_: self.waits.update(["synchronize"]),
            "get_device_name": lambda *_: NAME,
            "get_device_properties": lambda *_: SimpleNamespace(total_memory=self.memory),
            "mem_get_info": lambda *_: (self.memory - self.used, self.memory),
            "manual_seed": self._generator.manual_seed,
            "manual_seed_all": self._generator.manual_seed,
            "get_rng_state": lambda *_: self._generator.get_state(),
            "set_rng_state": lambda state, *_: self._generator.set_state(state),
        }
        for patch in (
            mock.patch.multiple(torch.cuda, **answers),
            mock.patch.object(torch, "Generator", _AnyGenerator),
            mock.patch.object(torch.backends.cudnn, "is_acceptable", return_value=False),
        ):
            self._patches.enter_context(patch)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("device", "_parse_to", "__len__", "dim", "size", "numel"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            pinned = args[0].clone() if name == "pin_memory" else func(*args, **kwargs)
            _storage(pinned).pinned = True
            return pinned
        given = [*_tensors([args[:1] if name == "__deepcopy__" else args, [*kwargs.values()]])]
        here = [tensor for tensor in given if _on_card(tensor)]
        asked = kwargs.get("device")
        wanted = bool(here) and name != "tensor" if asked is None else _is_cuda(asked)
        _require_own_generator(kwargs.get("generator"), wanted)
        if not (here or wanted):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            return self._as_numpy(*args, **kwargs)
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            device = _CUDA if wanted else asked
            return self._moved("to", args[0], device=device, dtype=kwargs.get("dtype"))
        host = [tensor for tensor in given if not _on_card(tensor)]
        if here and asked is None:
            _require_one_device(name, args, host)
        self._note(name, args, here, host, wanted)
        if wanted and asked is not None:
            kwargs["device"] = _CPU
        result = self._computed(func, args, kwargs)
        if name in ("as_tensor", "asarray"):  # it may share an array's memory
            result = result.clone()
        for tensor in _tensors([result]) if wanted else ():
            if not any(_storage(tensor) is _storage(other) for other in host):
                self._hold(tensor)
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name not in ("device", "is_cuda", "is_cpu", "grad") or not _on_card(tensor):
            return getter(tensor)
        if name == "grad":
            return None if tensor.grad is None else self._hold(tensor.grad)
        return {"device": _CUDA, "is_cuda": True, "is_cpu": False}[name]

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        here = _on_card(tensor)
        if name in ("cpu", "cuda"):
            device, dtype, lazily = torch.device(name), None, kwargs.get("non_blocking")
        elif args and isinstance(args[0], Tensor):
            device, dtype, lazily = _CUDA if _on_card(args[0]) else args[0].device, args[0].dtype, 0
        else:
            device, dtype, lazily, _ = torch._C._nn._parse_to(*args, **kwargs)
        wanted = here if device is None else _is_cuda(device)
        if wanted and not here:
            self.uploaded += 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel()
        if wanted != here and not (lazily and hasattr(_storage(tensor), "pinned")):
            self.waits["upload" if wanted else "download"] += 1
        layout = {"memory_format": kwargs.get("memory_format") or torch.preserve_format}
        found = tensor.to(_CPU if wanted else device, dtype, copy=copy or wanted != here, **layout)
        return self._hold(found) if wanted else found

    def _as_numpy(self, tensor, *_, force=False, **__):
        if not force:
            raise TypeError(
                "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the "
                "tensor to host memory first."
            )
        self.waits["download"] += 1
        return tensor.numpy(force=True).copy()

    def _note(self, name, args, here, host, wanted):
        """Count an operation's waits, and refuse one for which CUDA has no kernel."""
        if self._fault:
            raise RuntimeError(self._fault)
        if name in _FLOATS_ONLY and not any(t.is_floating_point() or t.is_complex() for t in here):
            raise NotImplementedError(f"\"addmm_cuda\" not implemented for '{here[0].dtype}'")
        copies = name in ("tensor", "as_tensor", "asarray", "new_tensor") or not wanted
        indexes = name in ("__getitem__", "__setitem__") and _index_waits(args[1])
        copies |= name in ("copy_", "__setitem__") and any(_plain(one).ndim for one in host)
        if name in _WAITING or copies or indexes or (name == "where" and len(args) == 1):
            self.waits[name] += 1
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in here)
        adds = name in _ATOMIC and here[0].is_floating_point()
        if not torch.are_deterministic_algorithms_enabled():
            self.unrepeatable |= {name} if adds or (learns and name in _ATOMIC_BACKWARD) else set()
        if learns and name == "scaled_dot_product_attention" and _attention_varies():
            self.unrepeatable.add(name)

    def _computed(self, func, args, kwargs):
        """Call the CPU's kernel, with the card's global generator in place of the CPU's."""
        default = torch.default_generator
        hosts = default.get_state()
        default.set_state(self._generator.get_state())
        try:
            return func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if not any(words in str(error) for words in _ASSERTED):
                raise
            self._fault = "CUDA error: device-side assert triggered"  # and the context is lost
            raise RuntimeError(self._fault) from error
        finally:
            self._generator.set_state(default.get_state())
            default.set_state(hosts)

    def _hold(self, tensor):
        storage = _storage(tensor)
        if storage is not None and not hasattr(storage, "lease"):
            if self.used + storage.nbytes() > self.memory:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {storage.nbytes():,} bytes."
                )
            storage.lease = _Lease(self, storage.nbytes())
        return tensor


class _Lease:
    """Marks a storage as the card's, and counts its bytes for as long as it lives."""

    def __init__(self, card, size):
        self.card, self.size = card, size
        card.used += size
        card.peak = max(card.peak, card.used)

    def __del__(self):
        self.card.used -= self.size


class _AnyGenerator(_Generator):
    """`torch.Generator`, which may be made for the card."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _plain(tensor):
    """Return the tensor under the wrappers of vmap and torch.func.grad."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        tensor = _plain(tensor)
        if tensor.layout != torch.strided:
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return None if tensor.is_meta else tensor.untyped_storage()


def _on_card(tensor):
    return hasattr(_storage(tensor), "lease")


def _index_waits(index):
    """A mask has to be counted, and an index from the host has to be copied."""
    return any(
        part.dtype == torch.bool or not (_on_card(part) and _plain(part).ndim)
        if isinstance(part, Tensor)
        else hasattr(part, "__len__")
        for part in (index if isinstance(index, tuple) else [index])
    )


def _attention_varies():
    """The fused kernels' backward passes stay as they are when torch only warns."""
    cuda = torch.backends.cuda
    fused = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return fused and (warns or not torch.are_deterministic_algorithms_enabled())


def _require_own_generator(generator, on_card):
    if generator is not None and _is_cuda(generator.device) != on_card:
        raise RuntimeError(
            f"Expected a '{'cuda' if on_card else 'cpu'}' device type for generator but found "
            f"'{generator.device.type}'"
        )


def _require_one_device(name, args, host):
    """Raise for an operation on the card that CUDA would not give these tensors from the host."""
    if name in ("__getitem__", "__setitem__"):
        index = [part for part in _tensors(args[1:2]) if _plain(part).ndim]
        values = [part for part in _tensors(args[2:]) if _plain(part).ndim]
        if _on_card(args[0]):
            mixed = index and not all(map(_on_card, values))
        else:
            mixed = index and any(map(_on_card, index + values))
    elif name in _MIXING:
        mixed = False
    else:
        in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        changed = in_place and any(tensor is args[0] for tensor in host)
        mixed = changed or any(name in _NO_SCALARS or _plain(tensor).ndim for tensor in host)
    if mixed:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, cuda:0 "
            f"and cpu! (in {name})"
        )


if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    with Card():
        runpy.run_path(sys.argv[0], run_name="__main__")

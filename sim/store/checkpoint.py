"""A run's state on disk, with the checkpoint before them until the run is complete."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedbound.sim.algorithm.correlated import Buffers
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.rules import Tensors
from fedbound.sim.algorithm.state import ClientStates, State
from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.stored_json import require_format
from fedbound.sim.store.folder import RUN_FORMAT

LATEST, PREVIOUS = "checkpoint.safetensors", "previous.safetensors"
_NOISE = "noise/"  # then a buffer's place and its message


def write_checkpoint(folder: Path, problem: Problem, state: State) -> None:
    """One that holds the buffers of correlated noise is its owner's alone, as the key is."""
    x, kept = state.x.cpu(), {name: value.cpu() for name, value in _kept(state).items()}
    parts = (problem.stored(x) | kept).items()
    tensors = {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts}
    metadata = {"format": str(RUN_FORMAT), "rounds_done": str(state.rounds_done)}
    metadata["crc32"] = _checksum(state.rounds_done, x, kept)
    mode = 0o600 if any(state.noise.values()) else 0o666
    write_whole(folder / LATEST, save(tensors, metadata), folder / PREVIOUS, mode)


def read_checkpoint(folder: Path, problem: Problem, start: State) -> State:
    """The newest state, which without a checkpoint is the start."""
    found = [path for name in (LATEST, PREVIOUS) if (path := folder / name).exists()]
    if not found:
        return start
    try:
        return _read(found[0], problem, start)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        fallback = "the checkpoint before it" if found[1:] else "the first round"
        raise InputError(
            f"{found[0]} is damaged ({error}); nothing was changed. Restore it, or delete it to "
            f"resume from {fallback}, with the same draws."
        ) from None


def _read(path: Path, problem: Problem, start: State) -> State:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        require_format(path, int(metadata["format"]), RUN_FORMAT)
        like = problem.stored(start.x) | _kept(start)
        stored = {name: file.get_tensor(name) for name in like}
        buffers = {name: file.get_tensor(name) for name in file.keys() if name.startswith(_NOISE)}  # noqa: SIM118
    for name, part in stored.items():
        if (part.shape, part.dtype) != (like[name].shape, like[name].dtype):
            raise ValueError(f"{name} does not fit the model")
    x = problem.restored(stored)
    rounds_done, kept = int(metadata["rounds_done"]), {name: stored[name] for name in _kept(start)}
    kept |= dict(sorted(buffers.items()))
    if rounds_done < 1 or metadata["crc32"] != _checksum(rounds_done, x, kept):
        raise ValueError("its checksum is wrong")
    server, clients = (
        {name: kept[f"{side}/{name}"].to(start.x.device, copy=True) for name in table}
        for side, table in _sides(start).items()
    )
    noise: dict[str, Buffers] = {}
    for name, buffer in sorted(buffers.items()):
        message = name.removeprefix(_NOISE).partition("/")[2]
        noise[message] = (*noise.get(message, ()), buffer.to(start.x.device, copy=True))
    return State(rounds_done, x.to(start.x.device), server, ClientStates(clients), noise)


def _sides(state: State) -> dict[str, Tensors]:
    return {"server": state.server, "clients": state.clients.table}


def _kept(state: State) -> Tensors:
    """What the algorithm keeps besides the models."""
    states = {
        f"{side}/{k}": v for side, table in _sides(state).items() for k, v in sorted(table.items())
    }
    buffers = {
        f"{_NOISE}{place:05d}/{message}": buffer
        for message, held in state.noise.items()
        for place, buffer in enumerate(held)
    }
    return states | dict(sorted(buffers.items()))


def _checksum(rounds_done: int, x: Tensor, kept: Tensors) -> str:
    crc = rounds_done
    for tensor in x, *kept.values():
        crc = zlib.crc32(tensor.contiguous().numpy().data, crc)
    return f"{crc:08x}"

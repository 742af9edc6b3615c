"""A run's models on disk, with the checkpoint before them until the run is complete."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.stored_json import require_format
from fedbound.sim.measure.simulation import State
from fedbound.sim.store.folder import RUN_FORMAT

LATEST, PREVIOUS = "checkpoint.safetensors", "previous.safetensors"


def write_checkpoint(folder: Path, problem: Problem, state: State) -> None:
    x = state.x.cpu()
    parts = zip(problem.tensors, problem.split(x), strict=True)
    tensors = {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts}
    metadata = {"format": str(RUN_FORMAT), "rounds_done": str(state.rounds_done)}
    metadata["crc32"] = _checksum(state.rounds_done, x)
    write_whole(folder / LATEST, save(tensors, metadata), keep_old_as=folder / PREVIOUS)


def read_checkpoint(folder: Path, problem: Problem, replicates: int) -> State:
    """The newest state, which without a checkpoint is the start."""
    found = [path for name in (LATEST, PREVIOUS) if (path := folder / name).exists()]
    if not found:
        return State(0, problem.start.expand(replicates, -1))
    try:
        return _read(found[0], problem, replicates)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        fallback = "the checkpoint before it" if found[1:] else "the first round"
        raise InputError(
            f"{found[0]} is damaged ({error}); nothing was changed. Restore it, or delete it to "
            f"resume from {fallback}, with the same draws."
        ) from None


def _read(path: Path, problem: Problem, replicates: int) -> State:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        require_format(path, int(metadata["format"]), RUN_FORMAT)
        parts = [file.get_tensor(name) for name in problem.tensors]
    for part, (name, shape) in zip(parts, problem.tensors.items(), strict=True):
        if part.shape != (replicates, *shape) or part.dtype != problem.start.dtype:
            raise ValueError(f"{name} does not fit the model")
    rounds_done = int(metadata["rounds_done"])
    x = torch.cat([part.reshape(replicates, -1) for part in parts], dim=1)
    if rounds_done < 1 or metadata.get("crc32") not in (None, _checksum(rounds_done, x)):
        raise ValueError("its checksum is wrong")
    return State(rounds_done, x.to(problem.start.device))


def _checksum(rounds_done: int, x: Tensor) -> str:
    return f"{zlib.crc32(x.contiguous().numpy().data, rounds_done):08x}"

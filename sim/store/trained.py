"""A trained model on disk: its weights and its description.

A release has the same two files, and gives the weights of an adapter the name that peft looks for.
"""

import hashlib
import warnings
from pathlib import Path

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.compute.devices import seeded
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.stored_json import read_json, write_json
from fedbound.sim.models.adapter import adapter_tensors, with_adapter
from fedbound.sim.models.copies import copied
from fedbound.sim.models.description import Description
from fedbound.sim.models.learner import Learner
from fedbound.sim.models.network import ready, shaped
from fedbound.sim.models.predictor import Predictor
from fedbound.sim.store.folder import read_summary

MODEL_FORMAT = 1
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_CPU = torch.device("cpu")


class StoredModel(Description):
    """model.json."""

    format: int = MODEL_FORMAT
    rounds: int = Field(ge=1)
    sha256: str  # of the weights' file


def write_model(folder: Path, config: Config, problem: Problem, final: Tensor) -> None:
    """For a complete run with secret noise: the first replicate, if it is not there yet."""
    if not (config.secret and isinstance(problem, Learner)) or (folder / DESCRIPTION).exists():
        return
    module, description = problem.module(final[0]), problem.description
    rounds = read_summary(folder).rounds_done
    kept = adapter_tensors(module).items() if description.adapter else _tensors(module)
    try:
        tensors = {k: t.detach().cpu().to_dense().contiguous().clone() for k, t in kept}
        weights = save(tensors, {"format": "pt" if description.adapter else str(MODEL_FORMAT)})
    except (KeyError, RuntimeError, ValueError, SafetensorError) as error:
        why = f"safetensors cannot hold the module's tensors ({error!r})"
        return warnings.warn(f"the run is whole, but cannot be released: {why}.", stacklevel=2)
    digest = hashlib.sha256(weights).hexdigest()
    write_whole(folder / WEIGHTS, weights)
    write_json(folder / DESCRIPTION, StoredModel(**dict(description), rounds=rounds, sha256=digest))


def read_model(folder: Path) -> tuple[StoredModel, bytes]:
    path = folder / (ADAPTER_WEIGHTS if (folder / ADAPTER_WEIGHTS).is_file() else WEIGHTS)
    if not ((folder / DESCRIPTION).is_file() and path.is_file()):
        raise InputError(
            f"{folder} has no {DESCRIPTION} and {WEIGHTS}. Give the --out folder of "
            "`fedbound release`."
        )
    stored = read_json(folder / DESCRIPTION, StoredModel, MODEL_FORMAT)
    weights = path.read_bytes()
    if hashlib.sha256(weights).hexdigest() != stored.sha256:
        raise InputError(f"{path} is damaged: its checksum is wrong. Restore it.")
    return stored, weights


def load_model(folder: Path, module: nn.Module | None) -> Predictor:
    stored, weights = read_model(folder)
    if stored.adapter and module is None:
        raise InputError(
            f"{folder} holds an adapter, and not the model that it adapts. Give that model: "
            "fedbound.load(folder, base)."
        )
    if stored.kind == "own" and module is None:
        raise InputError(
            f"{folder} holds the weights of a module of your own, and no code. Give one of the "
            "same class: fedbound.load(folder, module)."
        )
    with torch.inference_mode(False):  # tensors that are made in that mode cannot be trained
        tensors, loaded = load(weights), None if module is None else copied(module)
        try:
            if loaded is None:  # a built-in kind ties nothing, and has no memory of its own yet
                loaded = stored.architecture()
                loaded.load_state_dict(tensors, assign=True)
            elif stored.adapter:
                loaded = with_adapter(loaded.cpu(), stored.adapter, tensors)
                loaded = loaded.double() if stored.dtype == "float64" else loaded
            else:
                _fill(loaded.cpu(), tensors, stored)
        except (KeyError, RuntimeError, ValueError, InputError) as error:
            reason = " ".join(str(error.__cause__ or error).split())[:300]
            raise InputError(f"the weights in {folder} do not fit the module ({reason}).") from None
        return Predictor(ready(loaded), stored)


def _fill(module: nn.Module, tensors: dict[str, Tensor], about: Description) -> None:
    """Give a module the stored tensors' values and dtypes, and make its lazy layers.

    The values go into the tensors that the module has. So tied parameters stay tied, and hooks and
    lambdas that refer to a parameter still find it.
    """
    _take_dtypes(module, tensors)
    with seeded(0, _CPU):  # lazy layers draw their first weights, which must not move the caller's
        rows = torch.zeros((), dtype=getattr(torch, about.dtype)).expand(2, *about.shape)
        shaped(module, rows, about.casts_indices)
    first_names: dict[int, str] = {}
    for name, target in _tensors(module):
        first = first_names.setdefault(id(target), name)
        if first != name and not torch.equal(*(tensors[k].nan_to_num() for k in (first, name))):
            raise RuntimeError(f"it ties {name} to {first}, and they were trained apart")
    # What is not a tensor comes from the module, and a sparse tensor is never trained.
    state = module.state_dict()
    sparse = {name for name, target in _tensors(module) if target.layout != torch.strided}
    state.update({name: tensor for name, tensor in tensors.items() if name not in sparse})
    module.load_state_dict(state)


def _take_dtypes(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Give each tensor the stored one's dtype, and memory that can be written.

    A run in float64 converts the whole module, so then the buffers that are not stored follow too.
    """
    stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    if stored == {torch.float64} and any(p.dtype != torch.float64 for p in module.parameters()):
        module.double()
    for name, target in _tensors(module):
        if target.layout == torch.strided:
            data = target.data.to(tensors[name].dtype)
            is_expanded = 0 in data.stride()
            target.data = data.clone() if is_expanded else data


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the module's own tensors under their `state_dict` names. A tied one has several."""
    state = module.state_dict(keep_vars=True)
    return [(name, value) for name, value in state.items() if isinstance(value, Tensor)]

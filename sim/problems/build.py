"""From a config to its problem: the objective, or the data and the model."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from fedbound.sim.algorithm.draws import Purpose, generator
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.compute.devices import find_device, seeded
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.run import Config, Model
from fedbound.sim.data.federation import Federation, federation_from_memory, load_federation
from fedbound.sim.errors import InputError, failure
from fedbound.sim.files.user_code import load_callable
from fedbound.sim.models import architectures, low_rank
from fedbound.sim.models.convolutional import Convolutional
from fedbound.sim.models.dense import Dense, VectorisedDense
from fedbound.sim.models.network import Network
from fedbound.sim.problems.objective import objective_problem


def build_problem(
    config: Config,
    *,
    rows: Any = None,
    module: nn.Module | None = None,
    device: torch.device | None = None,
    pooled: bool = False,
) -> Problem:
    """`rows` and `module` are what a source or a model in memory stands for."""
    device = device or find_device(config.device)
    dtype = getattr(torch, config.dtype)
    problem: Problem
    if config.objective is not None:
        problem = objective_problem(config, device)
        problem.pooled = pooled
        return problem
    assert config.data is not None
    model = config.model or Model()
    for name, given in (config.data.source, rows), (model.kind, module):
        if in_memory(name) and given is None:
            raise InputError(f"{name} was given to fedbound.train, and is not stored; name a file.")
    if rows is None:
        data = load_federation(config.data, config.seed, pooled)
    else:
        data = federation_from_memory(config.data, config.seed, rows)
    notes: list[str] = []
    if model.kind in ("logistic", "mlp"):
        problem = _dense(config, model, data, dtype, device)
    else:
        with seeded(int(generator(config.seed, 0, Purpose.START).integers(2**63)), device):
            built = _module(model.kind, data, notes) if module is None else module
            by_hand = model.kind == "cnn" and module is None and device.type == "cpu"
            network = Convolutional if by_hand and config.engine != "vmap" else Network
            problem = network(data, built, config.protocol.batch_size, dtype, device)
        if problem.unbatchable and config.engine != "loop":
            if config.engine != "auto":
                raise InputError(
                    f"the model cannot be batched ({problem.unbatchable}); set engine = 'auto'."
                )
            notes.append(
                f"It cannot be batched ({problem.unbatchable}), so it runs on the loop engine."
            )
    size = f"Model: {model.kind}, with {len(problem.start):,} parameters to train"
    problem.notes, problem.pooled = [*data.describe(), size, *notes], pooled
    return problem


def _dense(
    config: Config, model: Model, data: Federation, dtype: torch.dtype, device: torch.device
) -> Dense:
    protocol, hidden = config.protocol, model.hidden if model.kind == "mlp" else []
    arguments = data, hidden, protocol.batch_size, config.seed, dtype, device
    if config.engine == "vmap":
        return VectorisedDense(*arguments)
    widths = [math.prod(data.features.shape[1:]), *hidden, data.classes]
    if not low_rank.pays(widths, data.counts, protocol):
        return Dense(*arguments)
    problem = low_rank.LowRankDense(*arguments)
    drawn = protocol.gradients_per_client * problem.sample_width
    problem.most_rank = min(int(data.counts.max()), drawn)
    return problem


def _module(kind: str, data: Federation, notes: list[str]) -> nn.Module:
    shape = data.features.shape[1:]
    if kind in ("cnn", "resnet18"):
        image = architectures.image_shape(shape, kind)
        if image != shape:
            notes.append(f"It takes each row as an image of {'×'.join(map(str, image))}.")
        return getattr(architectures, kind)(image, data.classes)
    factory = load_callable(kind)
    call = _with_sizes(factory, shape, data.classes)
    try:
        module = call()
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure(error, factory)}.") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{kind} returned a {type(module).__name__}. Return a torch.nn.Module.")
    return module


def _with_sizes(
    factory: Callable[..., Any], shape: tuple[int, ...], classes: int
) -> Callable[[], Any]:
    """A factory is told the data's sizes, if it has parameters of their names."""
    sizes = {
        **dict.fromkeys(["shape", "input_shape"], shape),
        **dict.fromkeys(["features", "in_features", "num_features"], math.prod(shape)),
        **dict.fromkeys(["classes", "num_classes"], classes),
    }
    parameters = inspect.signature(factory).parameters
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in sizes and parameter.default is parameter.empty and not variadic:
            raise InputError(
                f"the model's factory needs {name}. Give it a default, or name it one of "
                f"{', '.join(sizes)}."
            )
    return partial(factory, **{name: size for name, size in sizes.items() if name in parameters})

"""From a config to its problem: the objective, or the data and the model."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from fedbound.sim.algorithm.draws import Purpose, generator
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.compute.devices import (
    CPU,
    find_device,
    is_about_devices,
    raise_if_out_of_memory,
    seeded,
    within_memory,
)
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.run import Config, Model
from fedbound.sim.data.federation import Federation, Surveyor, load_federation
from fedbound.sim.data.packed import unpacked
from fedbound.sim.data.preprocessing import Statistics
from fedbound.sim.data.survey.findings import Survey
from fedbound.sim.data.survey.surveyor import take_survey
from fedbound.sim.errors import InputError, failure
from fedbound.sim.files.user_code import load_callable
from fedbound.sim.models import architectures
from fedbound.sim.models.adapter import is_peft
from fedbound.sim.models.convolutional import Convolutional
from fedbound.sim.models.copies import copied
from fedbound.sim.models.dense import Dense
from fedbound.sim.models.fitting import Fit, fit, fit_as_built_in
from fedbound.sim.models.network import Network
from fedbound.sim.models.text_network import TextNetwork
from fedbound.sim.models.user_loss import Loss, on_given_signs
from fedbound.sim.models.user_module import first_sentence
from fedbound.sim.problems.describing import described
from fedbound.sim.problems.objective import objective_problem
from fedbound.sim.problems.scaling import scaled, warning_on_scales
from fedbound.sim.problems.text import fit_text, is_text

_DENSE = "logistic", "linear", "auto", "mlp"
_SHAPE = "shape", "input_shape"
_ON_SHAPES = "Features:", "Labels per row:"


@within_memory(
    "the rows and the model do not fit in the memory. Free some, or use a smaller model; if this "
    "is a GPU, device = 'cpu' may have more room."
)
def build_problem(
    config: Config,
    *,
    rows: Any = None,
    module: nn.Module | None = None,
    loss: Loss | None = None,
    device: torch.device | None = None,
    statistics: Statistics | None = None,
    survey: Survey | None = None,
    surveys: bool = True,
    data: Federation | None = None,
) -> Problem:
    """`rows`, `module` and `loss` are what the config's names for objects in memory stand for.

    `statistics` and `survey` are those of a stored run that is to go on, and `surveys` is false if
    that run took none. `data` is the source, if it has been read and dealt.
    """
    may_choose = device is None and config.device == "auto"
    device = device or find_device(config.device)
    dtype = getattr(torch, config.dtype)
    problem: Problem
    if config.objective is not None:
        return objective_problem(config, device)
    assert config.data is not None
    model = config.model or Model()
    for name, given in (config.data.source, rows), (model.kind, module), (model.loss or "", loss):
        if in_memory(name) and given is None:
            raise InputError(f"{name} was given to fedbound.train, and is not stored; name a file.")

    def load(config: Config, rows: Any) -> Federation:
        assert config.data is not None
        surveyor: Surveyor | None = None
        if config.private and surveys:
            surveyor = partial(take_survey, config) if survey is None else lambda *_: survey
        return load_federation(config.data, config.seed, config.model or Model(), rows, surveyor)

    start_seed, found = int(generator(config.seed, 0, Purpose.START).integers(2**63)), None
    if is_text(rows, module):
        with seeded(start_seed, device):
            found = fit_text(config, rows, _text_model(model, module, dtype), load)
        data = found.data
    else:
        data, statistics = scaled(config, data or load(config, rows), statistics)
    notes: list[str] = []
    if loss is None and model.loss is not None:
        loss = load_callable(model.loss)
    if model.kind in _DENSE and loss is None:
        problem = _dense(config, model, data, dtype, device)
    else:
        data = data.with_features(unpacked)  # a module is tried and run on whole arrays

        def network(data: Federation, device: torch.device) -> tuple[Network, Fit, list[str]]:
            said: list[str] = []
            with seeded(start_seed, device):
                fitted = found or _fit(config, model, data, module, said, device)
                own = None if loss is None else on_given_signs(loss, fitted, said)
                return _network(config, model, fitted, own, device), fitted, said

        problem, found, notes = _where_it_works(partial(network, data), device, may_choose)
        data = found.data
        if problem.unbatchable and config.engine != "loop":
            if config.engine != "auto":
                raise InputError(
                    f"the model cannot be batched ({problem.unbatchable}); set engine = 'auto'."
                )
            notes.append(
                f"It cannot be batched ({problem.unbatchable}), so it runs on the loop engine."
            )
    if config.engine != "vmap":
        problem.write_by_hand(config.protocol)
    problem.description = described(problem, config.data, model, data, statistics, found)
    if found and is_peft(found.module) and problem.description.adapter is None:
        notes.append(
            "Warning: the model trains more than one adapter holds, so a release has the whole "
            "model, which peft cannot load. Name the other layers in the adapter's modules_to_save."
        )
    takes_ids = problem.description.casts_indices and model.is_own
    takes_ids |= not problem.features.is_floating_point()
    if config.on_own_data and not (takes_ids or (statistics and statistics.features.spread)):
        data = data.with_notes(*warning_on_scales(data, model))
    problem.survey, problem.absent_clients = data.survey, data.unlabelled_users
    problem.reads_text = problem.description.text is not None
    problem.update_scale = float((data.counts**-0.5).mean())
    if data.survey is not None:
        problem.update_scale = data.survey.update_scale
        problem.statistics_noise = data.survey.noise_multiplier
    elif statistics and (statistics.noise_multiplier or config.data.statistics_noise == 0):
        problem.statistics_noise = statistics.noise_multiplier
    if statistics and statistics.label and statistics.label.spread:
        problem.loss_unit = statistics.label.spread[0] ** 2
    kind = model.kind if model.is_own else problem.description.kind
    size = f"Model: {kind}, with {len(problem.start):,} parameters to train"
    about_data = data.describe()
    if problem.description.text:  # which has tokens in place of features, in no fixed number
        about_data = [line for line in about_data if not line.startswith(_ON_SHAPES)]
    problem.notes = [*about_data, size, *notes]
    return problem


def _where_it_works(
    build: Callable[[torch.device], tuple[Network, Fit, list[str]]],
    device: torch.device,
    may_choose: bool,
) -> tuple[Network, Fit, list[str]]:
    """Build on the device or, given the choice, on the CPU for a module that works only there."""
    try:
        return build(device)
    except InputError as refusal:
        if not (may_choose and device != CPU and is_about_devices(refusal)):
            raise
        why = first_sentence(refusal.__cause__ or refusal)
    problem, found, notes = build(CPU)
    notes.append(f"Warning: the model fails on the GPU ({why}), so it runs on the CPU.")
    return problem, found, notes


def _dense(
    config: Config, model: Model, data: Federation, dtype: torch.dtype, device: torch.device
) -> Dense:
    protocol, hidden = config.protocol, model.hidden if model.kind == "mlp" else []
    return Dense(data, hidden, protocol.batch_size, config.seed, dtype, device)


def _network(
    config: Config, model: Model, found: Fit, loss: Loss | None, device: torch.device
) -> Network:
    dtype = torch.float64 if _is_double(found.module) else getattr(torch, config.dtype)
    batch_size, by_hand = config.protocol.batch_size, config.engine != "vmap"
    if found.manner.text is not None:
        return TextNetwork(found, loss, batch_size, dtype, device)
    convolves = by_hand and model.kind == "cnn" and loss is None and device.type == "cpu"
    return (Convolutional if convolves else Network)(
        found, loss, batch_size, dtype, device, by_hand
    )


def _text_model(model: Model, module: nn.Module | None, dtype: torch.dtype) -> nn.Module:
    """Return the module for tokens. It may be the caller's own, since only copies are ever run."""
    if not model.is_own:
        raise InputError(f"{model.kind} takes no tokens. Give a text model, as an nn.Module.")
    if module is None:
        module = _made(model.kind, load_callable(model.kind), {})
    return copied(module).double() if dtype == torch.float64 else module


def _fit(
    config: Config,
    model: Model,
    data: Federation,
    module: nn.Module | None,
    notes: list[str],
    device: torch.device,
) -> Fit:
    dtype = getattr(torch, config.dtype)
    if not model.is_own:
        return fit_as_built_in(_built_in(config, model, data, notes), data, dtype)
    factory = None if module is not None else load_callable(model.kind)

    def make(shape: tuple[int, ...]) -> nn.Module:
        sizes = _sizes(shape, data.classes)
        made = copied(module) if module is not None else _made(model.kind, factory, sizes)
        return made.double() if dtype == torch.float64 and not _is_double(made) else made

    # A factory that asks for the shape builds on what it is told, and has been told an image's.
    told = factory is not None and not _parameters(factory).keys().isdisjoint(_SHAPE)
    return fit(make, data, told or data.are_pixels, model.loss is not None, device)


def _is_double(module: nn.Module) -> bool:
    return any(p.requires_grad and p.dtype == torch.float64 for p in module.parameters())


def _built_in(config: Config, model: Model, data: Federation, notes: list[str]) -> nn.Module:
    if model.kind in _DENSE:
        dense = _dense(config, model, data, getattr(torch, config.dtype), CPU)
        return dense.module(dense.start)
    shape = data.features.shape[1:]
    image = architectures.image_shape(shape, model.kind)
    if image != shape:
        notes.append(f"It takes each row as an image of {'×'.join(map(str, image))}.")
    return getattr(architectures, model.kind)(image, data.classes)


def _made(kind: str, factory: Any, sizes: Mapping[str, Any]) -> nn.Module:
    call = _with_sizes(factory, sizes)
    try:
        module = call()
    except (Exception, SystemExit) as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{failure(error, factory)}.") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{kind} returned a {type(module).__name__}. Return a torch.nn.Module.")
    return module


def _sizes(shape: tuple[int, ...], classes: int) -> dict[str, Any]:
    return {
        **dict.fromkeys(_SHAPE, shape),
        **dict.fromkeys(["features", "in_features", "num_features"], math.prod(shape)),
        **dict.fromkeys(["classes", "num_classes"], classes),
    }


def _with_sizes(factory: Callable[..., Any], sizes: Mapping[str, Any]) -> Callable[[], Any]:
    """A factory is told the data's sizes, if it has parameters of their names."""
    parameters = _parameters(factory)
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in sizes and parameter.default is parameter.empty and not variadic:
            rename = f", or name it one of {', '.join(sizes)}" * bool(sizes)
            raise InputError(f"the model's factory needs {name}. Give it a default{rename}.")
    return partial(factory, **{name: size for name, size in sizes.items() if name in parameters})


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations are not evaluated, since they may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(factory, annotation_format=Format.STRING).parameters
    return inspect.signature(factory).parameters

"""How a user's module takes the rows, and what its outputs mean. Both are found by trying it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedbound.sim.compute.devices import CPU, is_about_devices, seeded
from fedbound.sim.data.federation import Federation, numbers
from fedbound.sim.data.images import channels_first
from fedbound.sim.data.labels import IGNORED
from fedbound.sim.data.source import listed
from fedbound.sim.data.survey.poll import require_several
from fedbound.sim.errors import InputError
from fedbound.sim.models.copies import copied
from fedbound.sim.models.learner import RowConverter, as_tensor
from fedbound.sim.models.tasks import Classification, Regression, Task
from fedbound.sim.models.text_kind import generates, takes_tokens
from fedbound.sim.models.user_module import Manner, blamed, cast_indices, tensors_in

Shape = tuple[int, ...]


class Fit(NamedTuple):
    module: nn.Module
    data: Federation
    rows: RowConverter
    task: Task
    manner: Manner
    as_images: bool = True  # whether an image's channels come first


class _Form(NamedTuple):
    """A way to hand over the rows."""

    as_images: bool  # with the channels first
    dtype: torch.dtype | None  # None for their own
    casts_indices: bool = False


def fit(
    make: Callable[[Shape], nn.Module],
    data: Federation,
    images_first: bool,
    users_loss: bool,
    device: torch.device,
) -> Fit:
    """The first form in which the module takes the rows, starting with the one they were given in.

    `make` gets a row's shape. With `users_loss`, a regression's outputs may have any shape.
    `device` is the run's, and the module may work on no other.
    """
    failures = []
    laid_out = channels_first(data.features[:1], []).shape != data.features[:1].shape
    for as_images in (images_first, not images_first) if laid_out else (False,):
        module = make(
            (channels_first(data.features[:1], []) if as_images else data.features).shape[1:]
        )
        for form in _forms(data, module, as_images):
            try:
                returned, sample = _tried_on_either(
                    module, _rows(data, form)(_sample(data)), form, device
                )
                output, named, task = _reading(returned, data, users_loss)
            except InputError as error:
                failures.append(error)
                continue
            notes = [f"Trained the model's output {output!r}."] * (len(tensors_in(returned)) > 1)
            if isinstance(task, Classification) and task.axis is not None:
                chances = task.chances or _sums_to_one(module, sample, form, output, task.axis)
                task = replace(task, chances=chances)
                notes += ["Took the model's outputs for probabilities."] * chances
            notes += _on_text_models(module, named)
            rows = _rows(data, form, notes)
            rows(data.features[:1])
            manner = Manner(output, resting(module), form.casts_indices)
            named = named.with_notes(*notes)
            return Fit(module, named, _rows(data, form), task, manner, as_images)
    failure = min(failures, key=_about_dtypes)
    if data.survey and any(column.kind == "category" for column in data.columns):
        raise InputError(
            f"{failure} Its {len(data.feature_names):,} features follow from the categories, and "
            "those that are selected privately vary from run to run: declare data.categories, or "
            "start the model with an nn.LazyLinear."
        ) from failure.__cause__
    raise failure


def fit_as_built_in(module: nn.Module, data: Federation, dtype: torch.dtype) -> Fit:
    """A built-in module takes floats, with an image's channels first."""
    module, rows = module.to(dtype), partial(as_tensor, dtype=dtype)
    returned = _tried(module, rows(_sample(data)), _Form(True, dtype))
    task = Classification(returned.shape[-1]) if data.class_names else Regression()
    return Fit(module, data, rows, task, Manner())


def _on_text_models(module: nn.Module, data: Federation) -> list[str]:
    """Guard a transformers model that gets plain arrays, and so no mask and no shift of labels."""
    if generates(module) and data.class_names and data.labels.shape == data.features.shape:
        counted = data.labels != IGNORED
        words = np.array(data.class_names)[data.labels[counted]]
        if (words == data.features[counted].astype(np.int64).astype(str)).all():
            raise InputError(
                "the labels equal the tokens, so the language model would learn to copy its input. "
                "Give fedbound.train a dict with input_ids, whose labels are shifted for you."
            )
    return [
        "Warning: the model gets no attention mask, so any padding counts as text. Give "
        "fedbound.train a tokenizer's output, as a dict with input_ids."
    ] * takes_tokens(module)


def _sample(data: Federation) -> np.ndarray:
    return data.features[trial_rows(data, 3)]


def trial_rows(data: Federation, count: int) -> np.ndarray:
    return np.linspace(0, len(data.labels) - 1, count).astype(int)


def _forms(data: Federation, module: nn.Module, as_images: bool) -> Iterator[_Form]:
    dtypes = [t.dtype for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    floats = [_Form(as_images, dtype) for dtype in dict.fromkeys(dtypes)]
    kept, indices = _Form(as_images, None), _Form(as_images, torch.int64)
    if data.features.dtype.kind == "f":
        yield from (kept, *floats)
        if _are_whole(data):
            yield indices
        yield kept._replace(casts_indices=True)
    elif data.are_pixels:
        yield from (*floats, kept, indices)
    else:
        yield from (kept, indices, *floats)
    yield from (form._replace(casts_indices=True) for form in floats)


def _are_whole(data: Federation) -> bool:
    """Whether all the features are whole numbers. In a private run no one user may decide that."""
    fractional = np.concatenate(
        [(rows != np.round(rows)).any(tuple(range(1, rows.ndim))) for rows in data.all_features]
    )
    if data.survey is not None:
        what = "a row has a fraction, where the model takes whole numbers"
        require_several(fractional, data.owners, lambda _: "the features", what)
    return not fractional.any()


def _rows(data: Federation, form: _Form, notes: list[str] | None = None) -> RowConverter:
    said = [] if notes is None else notes

    def convert(rows: np.ndarray) -> Tensor:
        if form.dtype is not None and form.dtype.is_floating_point:
            is_image = channels_first(rows, []).ndim == 4
            rows = numbers(channels_first(rows, said) if form.as_images else rows, is_image, said)
            return as_tensor(rows, form.dtype)
        rows = channels_first(rows, said) if form.as_images else rows
        tensor = torch.from_numpy(np.ascontiguousarray(rows, rows.dtype.newbyteorder("=")))
        return tensor.to(form.dtype)

    return convert


def _tried(module: nn.Module, rows: Tensor, form: _Form) -> Any:
    """What a copy returns. It must be seen to take the first axis for that of the rows."""
    trial = copied(module, rows.device).eval()
    if form.casts_indices:
        cast_indices(trial)
    with seeded(0, rows.device), torch.enable_grad(), blamed(rows):
        returned = trial(rows.clone())
        trial(rows[:2].clone())
    return returned


def _tried_on_either(
    module: nn.Module, rows: Tensor, form: _Form, device: torch.device
) -> tuple[Any, Tensor]:
    """Return what a copy returns, and the rows on the device where it did.

    The CPU comes first, since one index out of range leaves a GPU unusable for the whole process.
    """
    try:
        return _tried(module, rows, form), rows
    except InputError as error:
        if device.type != "cuda" or not is_about_devices(error):
            raise
    return _tried(module, rows := rows.to(device), form), rows


def _about_dtypes(error: InputError) -> bool:
    """Such a failure says only that another form is needed."""
    cause = str(error.__cause__).lower()
    return any(word in cause for word in ("type", "must be long", "longtensor", "not implemented"))


def resting(module: nn.Module) -> frozenset[str]:
    """A module that is wholly in eval mode is trained, but for its running statistics."""
    return frozenset(
        name
        for name, layer in module.named_modules()
        if not layer.training and (module.training or hasattr(layer, "running_mean"))
    )


def _reading(returned: Any, data: Federation, users_loss: bool) -> tuple[Any, Federation, Task]:
    """Of several outputs, the first with a logit for each class, or else the first that fits."""
    readings, failures = [], []
    for key, outputs in tensors_in(returned).items():
        try:
            named, task = _task(outputs, data, users_loss)
            readings.append((key, named, task))
        except InputError as error:
            failures.append(error)
    if not readings:
        raise (
            failures[0]
            if failures
            else InputError(
                f"the model returns a {type(returned).__name__} with no tensor. Return the logits."
            )
        )
    return min(readings, key=lambda reading: reading[1].classes != data.classes)


def _task(outputs: Tensor, data: Federation, users_loss: bool) -> tuple[Federation, Task]:
    rows, positions = 3, data.labels.shape[1:]
    shape, each = tuple(outputs.shape[1:]), math.prod(positions)
    fits = outputs.is_floating_point() and outputs.shape[:1] == (rows,)
    single = _squeezed(shape) == _squeezed(positions)
    wanted = (
        f"{each:,} number{'s' * (each > 1)} for each, in a tensor of shape {(rows, *positions)}"
    )
    if not data.class_names:
        if fits and (single or users_loss):
            return data, Regression()
    else:
        wanted = (
            f"the logits of all {data.classes} classes, in a tensor of shape "
            f"{(rows, *positions, data.classes)}"
            + '; or, for a regression, set model.task = "regression"'
            * single
        )
        chances = are_chances(outputs)
        if fits and single and (named := _numbered(data, 2)):
            if chances and not users_loss:
                raise InputError(
                    "the model ends in a sigmoid. Return the logit, or give a loss such as BCELoss."
                )
            return named, Classification(2, None, chances)
        rests = {-1: shape[:-1], 1: shape[1:]} if fits and not single else {}
        axes = [axis for axis, rest in rests.items() if _squeezed(rest) == _squeezed(positions)]
        # A sequence's classes usually come last, and an image's first.
        for axis in axes[::-1] if len(_squeezed(positions)) > 1 else axes:
            if named := _numbered(data, outputs.shape[axis]):
                notes = [f"Took axis {axis} of the model's output for the classes."]
                notes *= len(axes) > 1 and each > 1
                task = Classification(outputs.shape[axis], axis, chances)
                return named.with_notes(*notes), task
    raise InputError(
        f"the model returns {tuple(outputs.shape)} for {rows} rows. It should return {wanted}."
    )


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _numbered(data: Federation, outputs: int) -> Federation | None:
    """The data with a class for each output, or None if the outputs are too few.

    Labels that are places among the outputs stay those places, as in torch.
    """
    names = data.class_names
    if outputs < len(names):
        return None
    numbered = all(name.lstrip("-").isdecimal() for name in names)
    if outputs == len(names) or data.declares_classes or not numbered:
        return data.with_classes(names)
    if outside := [name for name in names if not 0 <= int(name) < outputs]:
        raise InputError(
            f"the model has {outputs:,} outputs, and none for the labels {listed(outside)}. Number "
            "the labels from 0, or list them in data.classes in the order of the outputs."
        )
    return data.with_classes([str(k) for k in range(outputs)])


def _sums_to_one(module: nn.Module, like: Tensor, form: _Form, output: Any, axis: int) -> bool:
    """Whether a module's outputs are probabilities, however it computes them.

    It is tried on rows of ones, which are nobody's, and with its weights disturbed, so that it
    does not pass by the luck of its start.
    """
    trial = copied(module)
    with seeded(0, CPU), torch.no_grad():
        for weights in trial.parameters():
            if weights.is_floating_point() and not (
                nn.parameter.is_lazy(weights) or weights.is_sparse
            ):
                weights.add_(torch.randn(weights.shape).to(weights), alpha=0.01)
    try:
        values = tensors_in(_tried(trial, torch.ones_like(like), form))[output].detach()
    except InputError:
        return False
    slack = 16 * max(torch.finfo(values.dtype).eps, 1e-6)
    return bool((values >= 0).all() and ((values.double().sum(axis) - 1).abs() < slack).all())


def are_chances(outputs: Tensor) -> bool:
    """Return whether the outputs come straight from a sigmoid or a softmax."""
    node = outputs.grad_fn
    while node is not None and any(view in node.name() for view in ("View", "Squeeze", "Select")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("SigmoidBackward", "SoftmaxBackward"))

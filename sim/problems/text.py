"""From a tokenizer's output and a text model to clients' rows, with transformers' labels.

The model settles the task and the classes, so a private run's survey only counts the users.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedbound.sim.config.run import Config, Model
from fedbound.sim.data.federation import Array, Federation
from fedbound.sim.data.formats.tokens import (
    ABSENT,
    IDS,
    LABELS,
    MASK,
    TYPES,
    Tokens,
    require_below,
    whole_numbers,
)
from fedbound.sim.data.labels import IGNORED
from fedbound.sim.data.source import listed
from fedbound.sim.errors import InputError
from fedbound.sim.models.fitting import Fit, are_chances, resting
from fedbound.sim.models.tasks import Classification, Regression, Task
from fedbound.sim.models.text import Text
from fedbound.sim.models.text_kind import examined, setting, takes_tokens
from fedbound.sim.models.user_module import Manner

_TEST = "_test"
_KEYS = {"client", *(key + tail for key in (IDS, MASK, TYPES, LABELS) for tail in ("", _TEST))}
_SYNONYMS = {"x": IDS, "x_train": IDS, "y": LABELS, "y_train": LABELS, "label": LABELS}
_SYNONYMS |= {"x_test": IDS + _TEST, "y_test": LABELS + _TEST}


def is_text(rows: Any, module: nn.Module | None) -> bool:
    """Return whether rows in memory are tokens, by their keys or by the model that takes them."""
    return isinstance(rows, Mapping) and (IDS in rows or takes_tokens(module))


def fit_text(
    config: Config,
    given: Mapping[str, Any],
    module: nn.Module,
    deal: Callable[[Config, Mapping[str, Any]], Federation],
) -> Fit:
    """Read the tokens and labels as the module needs them, and deal them to their users.

    Args:
        config: The run's config.
        given: A tokenizer's output, with any `labels` and `client`.
        module: The text model.
        deal: Loads arrays as a config says. It gets the rows' numbers in place of their tokens.
    """
    assert config.data is not None
    if config.data.scale == "private" or config.data.bounds:
        raise InputError("tokens cannot be scaled. Remove data.scale and data.bounds.")
    (text, outputs), named = examined(module), _by_role(given)
    task = _task(config, module, text, outputs)
    names, size = _class_names(config, task), outputs[0].numel()
    tails = ["", _TEST] if any(key.endswith(_TEST) for key in named.keys() & _KEYS) else [""]
    splits = [text.read(named, tail) for tail in tails]
    if splits[0].rows.shape[1] != splits[-1].rows.shape[1]:
        raise InputError(f"give {TYPES} for both the training and the test rows, or for neither.")
    each = [
        _token_labels(named, tail, tokens, text, outputs.shape[-1])
        if text.per_token
        else _text_labels(named, tail, len(tokens.rows), names, size, task)
        for tail, tokens in zip(tails, splits, strict=True)
    ]
    if names and (each[0] == IGNORED).all():
        raise InputError(f"no training row has a label to learn: all are padding or {IGNORED}.")
    features = _stacked([tokens.rows for tokens in splits], ABSENT)
    labels = _stacked(each, IGNORED)

    data = deal(_without_labels(config), _numbered(named, len(each[0]), len(labels)))
    data = replace(
        data.with_labels(lambda numbers: labels[numbers.astype(np.int64)]),
        classes=len(names) or size,
        class_names=names,
        label_names=names,
    ).with_features(lambda numbers: features[numbers[:, 0].astype(np.int64)])
    if names and labels.ndim == 1:
        data = data.with_classes(names)  # which leaves out the rows whose label is -100
    data = data.with_notes(*_notes(named, text, splits[0]))
    return Fit(module, data, torch.from_numpy, task, Manner(resting=resting(module), text=text))


def _by_role(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values under transformers' keys, for which those of an .npz file may stand."""
    named = {key: value for key, value in given.items() if value is not None}
    for key, role in _SYNONYMS.items():
        if key in named and role not in named:
            named[role] = named.pop(key)
    return named


def _task(config: Config, module: nn.Module, text: Text, outputs: Tensor) -> Task:
    """As in transformers, one output for a text is a regression unless something says otherwise."""
    stated, kind = (config.model or Model()).task, setting(module, "problem_type")
    size = outputs.shape[-1] if outputs.ndim > 1 else 1
    if text.per_token:
        if stated == "regression":
            raise InputError("a label for a token is a class. Remove model.task.")
    elif kind == "multi_label_classification" or (size == 1 and stated == "classification"):
        return Classification(2, None, are_chances(outputs))
    elif size == 1 or (stated or kind) == "regression":
        return Regression()
    return Classification(size, -1, are_chances(outputs))


def _class_names(config: Config, task: Task) -> list[str]:
    count = task.classes if isinstance(task, Classification) else 0
    declared = config.data.classes if config.data else None
    if declared and len(declared) != count:
        raise InputError(
            f"data.classes lists {len(declared):,} classes, and the model has {count:,}. List one "
            "for each of its outputs, in their order."
        )
    return [str(name) for name in declared or range(count)]


def _token_labels(
    named: Mapping[str, Any], tail: str, tokens: Tokens, text: Text, classes: int
) -> Array:
    """Return what each position should predict. For a causal model that is the next one's label."""
    place, ids = LABELS + tail, tokens.rows[:, 0]
    if place in named:
        labels = tokens.aligned(named[place], place)
    elif text.causal:
        labels = np.where(ids == ABSENT, IGNORED, ids)
    else:
        raise InputError(f"there is no {place!r}. Only a causal language model can do without.")
    counted = labels != IGNORED
    require_below(classes, labels, counted, place, f"Give {IGNORED} where there is no label")
    is_copy = (labels == ids)[counted].all()
    if not text.causal:
        if is_copy and counted.any():
            raise InputError(
                f"{place} equals {IDS + tail}, and the model is not a causal language model, so it "
                "would learn to copy its input. Mask some tokens, or give a causal model."
            )
        return labels
    followed = counted[:, :-1] & (ids[:, 1:] != ABSENT)
    if not is_copy and followed.any() and (labels[:, :-1] == ids[:, 1:])[followed].all():
        raise InputError(
            f"{place} holds each token's successor, and a causal model's labels are shifted for "
            f"you, as in transformers. Give {IDS + tail} itself, or no labels."
        )
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)


def _text_labels(
    named: Mapping[str, Any], tail: str, rows: int, names: list[str], size: int, task: Task
) -> Array:
    """Return each text's class, its yes or no for each output, or its numbers."""
    place = LABELS + tail
    each = 1 if isinstance(task, Classification) and task.axis is not None else size
    try:
        labels = np.asarray(named[place]).reshape((rows, each) if each > 1 else rows)
    except (KeyError, ValueError):
        raise InputError(
            f"the model has outputs for a whole text, so {place!r} should hold {each:,} for each "
            f"of the {rows:,} rows. For several yes or no, set its config.problem_type to "
            '"multi_label_classification".'
        ) from None
    if not names:
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
            raise InputError(f"{place}: a regression's labels are finite numbers. Correct them.")
        return labels.astype(np.float64)
    if labels.dtype.kind not in "biuf" or names != [str(k) for k in range(len(names))]:
        places = {str(IGNORED): IGNORED} | {name: k for k, name in enumerate(names)}
        if unknown := sorted(set(map(str, labels.flat)) - places.keys()):
            raise InputError(
                f"{place}: the model has no output for {listed(unknown)}. Number the labels from "
                "0, or list them in data.classes in the order of the outputs."
            )
        return np.array([places[str(label)] for label in labels.flat]).reshape(labels.shape)
    labels = whole_numbers(labels, place)
    require_below(len(names), labels, labels != IGNORED, place, "Number the labels from 0")
    return labels


def _stacked(parts: list[Array], filler: int) -> Array:
    """Return the splits' rows in one array, filled up to the widest."""
    if parts[0].ndim > 1:
        width, rest = max(part.shape[-1] for part in parts), [(0, 0)] * (parts[0].ndim - 1)
        parts = [
            np.pad(p, [*rest, (0, width - p.shape[-1])], constant_values=filler) for p in parts
        ]
    return np.concatenate(parts)


def _numbered(named: Mapping[str, Any], training: int, total: int) -> dict[str, Any]:
    """Return arrays in which each row's feature and label are its number."""
    numbers = np.arange(total)
    arrays = {"x": numbers[:training], "y": numbers[:training]}
    if total > training:
        arrays |= {"x_test": numbers[training:], "y_test": numbers[training:]}
    return arrays | {key: named[key] for key in named.keys() & {"client"}}


def _without_labels(config: Config) -> Config:
    """Return a config under which such numbers are dealt as they are, and nothing is surveyed."""
    assert config.data is not None
    spec = config.data.model_copy(update={"classes": None, "scale": "none", "missing": "refuse"})
    model = (config.model or Model()).model_copy(update={"task": "regression"})
    return config.model_copy(update={"data": spec, "model": model})


def _notes(named: Mapping[str, Any], text: Text, tokens: Tokens) -> list[str]:
    lengths = tokens.kept.sum(1)
    notes = [f"Tokens per row: median {np.median(lengths):,.10g}, max {lengths.max():,}"]
    if text.causal:
        notes.append("Trained each position to predict the next token, as transformers does.")
    if MASK not in named and (padding := int(tokens.lengths.sum() - lengths.sum())):
        notes.append(
            f"There is no {MASK}, so {padding:,} of the tokens {text.padding.token} at the ends of "
            "rows were taken for padding."
        )
    elif MASK not in named and text.padding.token is None and _looks_padded(tokens):
        notes.append(
            f"Warning: the rows look padded, but there is no {MASK} and the model names no "
            "pad_token_id, so every token counts. Give the mask."
        )
    if others := [key for key in named if key not in _KEYS]:
        notes.append(f"Left out the arrays {listed(others)}.")
    return notes


def _looks_padded(tokens: Tokens) -> bool:
    """Return whether a quarter of the rows start, or end, with the same token twice."""
    ids = tokens.rows[:, 0]
    pairs = (ids[:, :2], ids[:, -2:]) if ids.shape[1] > 2 else ()
    doubled = (pair[(pair[:, 0] == pair[:, 1]) & (pair[:, 0] != ABSENT), 0] for pair in pairs)
    return any(np.bincount(found, minlength=1).max() > len(ids) / 4 for found in doubled)

"""Labelled rows, dealt to clients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.compute.by_name import Keys
from fedbound.sim.config.data import DIGITS, TABLE_KEYS, Data
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.run import Model
from fedbound.sim.data.dealing import deal, dirichlet_owners
from fedbound.sim.data.images import channels_first
from fedbound.sim.data.labels import are_text, read_labels
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import (
    Integers,
    LabelCells,
    Source,
    listed,
    require_no_gap,
    within_memory,
)
from fedbound.sim.data.users import with_one_id_each
from fedbound.sim.errors import InputError

__all__ = ["Federation", "dirichlet_owners", "federation_from_memory", "load_federation"]

Array = NDArray[Any]
_USUAL = Model()
_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Federation:
    """Training rows sorted by client, with each client's row count, and a test set.

    For a built-in model the features are floats, and an image is (channels, height, width). For a
    user's own they are as the source has them.
    """

    features: Array  # [rows, *shape]
    labels: Array  # [rows, *positions]: indices of `class_names`, or without any, float64 numbers
    counts: Integers
    test_features: Array
    test_labels: Array
    classes: int  # or the numbers in a regression's label
    validation: tuple[Array, Array] | None = None  # features and labels
    class_names: list[str] = field(default_factory=list)
    client_names: list[str] = field(default_factory=list)
    columns: list[Feature] = field(default_factory=list)  # of a table
    label_name: str = "y"
    labels_are_text: bool = False  # by their type, though they may look like numbers
    notes: list[str] = field(default_factory=list)  # all that was left out, converted or assumed
    named_clients: bool = False  # or else they were dealt
    keys: Keys | None = None  # of the clients' own draws; None if they share their streams
    inferred: list[str] = field(default_factory=list)  # what all users' rows settled together
    declares_classes: bool = False
    byte_images: bool = False  # whether the source's rows are 8-bit images
    are_pixels: bool = False  # whether the features are a file's 8-bit images

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.names]

    @property
    def all_features(self) -> list[Array]:
        return [self.features, self.test_features, *(self.validation or ())[:1]]

    def with_features(self, change: Callable[[Array], Array]) -> "Federation":
        held = self.validation and (change(self.validation[0]), self.validation[1])
        train, test = change(self.features), change(self.test_features)
        return replace(self, features=train, test_features=test, validation=held)

    def with_labels(self, change: Callable[[Array], Array]) -> "Federation":
        held = self.validation and (self.validation[0], change(self.validation[1]))
        train, test = change(self.labels), change(self.test_labels)
        return replace(self, labels=train, test_labels=test, validation=held)

    def with_notes(self, *notes: str) -> "Federation":
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))

    def in_usual_form(self) -> "Federation":
        """As a built-in model takes the features."""
        notes: list[str] = []

        def usual(rows: Array) -> Array:
            rows = channels_first(rows, notes)
            return numbers(rows, rows.ndim == 4, notes)

        return self.with_features(usual).with_notes(*notes)

    def describe(self) -> list[str]:
        """What was read, as lines to print before training."""
        counts, shape = self.counts, self.features.shape[1:]
        features = f"{math.prod(shape):,}"
        if len(shape) > 1:
            features += f" ({'×'.join(map(str, shape))})"
        elif self.feature_names:
            features += f" ({listed(self.feature_names)})"
        labels = [f"Classes: {self.classes:,} ({listed(self.class_names, 10)})"]
        if not self.class_names:
            labels = ["Label: a number, for a regression"]
        if self.labels.ndim > 1:
            labels.append(f"Labels per row: {'×'.join(map(str, self.labels.shape[1:]))}")
        renumbered = self.class_names != [str(k) for k in range(len(self.class_names))]
        order = f"Numbered the classes from 0, in the order {listed(self.class_names)}."
        return [
            f"Clients: {len(counts):,}, with {counts.sum():,} training rows",
            f"Rows per client: min {counts.min():,}, median {np.median(counts):,.10g}, "
            f"max {counts.max():,}",
            f"Test rows: {len(self.test_labels):,}",
            f"Features: {features}",
            *labels,
            *[order] * renumbered,
            *self.notes,
        ]


def load_federation(spec: Data, seed: int, model: Model = _USUAL) -> Federation:
    notes: list[str] = []
    # The imports below take a second that objectives do not need.
    if spec.source == DIGITS:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        source = Source(pixels / 16, LabelCells(labels, "digit {}".format))
        return _federation(source, spec, model, seed, notes)
    from fedbound.sim.data.reader import read_path

    with within_memory(spec.source):
        return _federation(read_path(spec, notes), spec, model, seed, notes)


def federation_from_memory(spec: Data, seed: int, given: Any, model: Model = _USUAL) -> Federation:
    """From a DataFrame, or a mapping with an .npz file's keys. `spec.source` only names it."""
    from fedbound.sim.data.reader import read_memory

    notes: list[str] = []
    with within_memory(spec.source):
        return _federation(read_memory(spec, given, notes), spec, model, seed, notes)


def _federation(
    source: Source,
    spec: Data,
    model: Model,
    seed: int,
    notes: list[str],
) -> Federation:
    require_no_gap(source.first_gap, spec.missing)
    labels, names, inferred = read_labels(source.labels, spec, model, notes)
    if labels.ndim > 1 and names and not model.is_own:
        raise InputError(
            f"{spec.source}: the labels have shape {labels.shape}. Give each row one label, or a "
            "one-hot vector; a label for each token needs a module of your own."
        )
    if spec.client_column == "" and source.clients is not None:
        notes.append("Ignored the source's own clients, since data.client_column is empty.")
        source = replace(source, clients=None)
    if source.clients is not None and not spec.exact_ids:
        source = with_one_id_each(source, spec.source, notes)
    if not source.columns and (keys := [f"data.{k}" for k in TABLE_KEYS if getattr(spec, k)]):
        notes.append(f"Ignored {', '.join(keys)}, since the source is not a table.")
    split_seed = seed if spec.split_seed is None else spec.split_seed
    dealt = deal(source, labels, spec, split_seed, notes)
    train, owners, test, held = dealt.train, dealt.owners, dealt.test, dealt.validation
    # The digits stay in the order of their deal, on which every seeded run on them depends.
    train = train[np.lexsort((owners,) if spec.source == DIGITS else (train, owners))]
    if names and (
        unseen := [names[k] for k in np.setdiff1d(labels[test], labels[train]) if k >= 0]
    ):
        notes.append(f"Only test rows have the classes {listed(unseen)}.")
    rows = source.features
    byte_images = rows.dtype == np.uint8 and channels_first(rows, []).ndim == 4
    parts = [train, test] if held is None else [train, test, held]
    features = _taken(rows, parts, in_place=not in_memory(spec.source))
    data = Federation(
        features=features[0],
        labels=labels[train],
        counts=np.bincount(owners),
        test_features=features[1],
        test_labels=labels[test],
        classes=len(names) or math.prod(labels.shape[1:]),
        validation=None if held is None else (features[2], labels[held]),
        class_names=names,
        client_names=dealt.client_names,
        columns=source.columns,
        label_name=source.labels.name,
        labels_are_text=are_text(source.labels),
        notes=list(dict.fromkeys(notes)),  # shards repeat each other's
        named_clients=source.clients is not None,
        keys=dealt.keys,
        inferred=list(dict.fromkeys(inferred + source.inferred)),
        declares_classes=bool(spec.classes),
        byte_images=byte_images,
        are_pixels=byte_images and not in_memory(spec.source),
    )
    return data if model.is_own else data.in_usual_form()


def _taken(rows: Array, parts: list[Integers], in_place: bool) -> list[Array]:
    """Each part's rows. A file's are moved a few columns at a time, so that they are held once."""
    order = np.concatenate(parts)
    if not (in_place and rows.flags.carray and 0 < len(order) <= len(rows)):
        return [rows[part] for part in parts]
    flat = rows.reshape(len(rows), -1)
    for columns in np.array_split(flat, -(-flat.shape[1] // _COLUMNS_AT_ONCE), axis=1):
        columns[: len(order)] = columns[order]
    return np.split(rows, np.cumsum([len(part) for part in parts]))[:-1]


def numbers(rows: Array, are_images: bool, notes: list[str]) -> NDArray[np.floating]:
    if rows.dtype == np.uint8 and are_images:
        notes.append("Scaled the 8-bit pixels to [0, 1].")
        return np.divide(rows, 255, dtype=np.float32, order="C")
    if rows.dtype == np.uint8 or (are_images and rows.dtype.kind in "iu"):
        notes.append(f"Used the {rows.dtype} values as they are; only 8-bit images are scaled.")
    narrow = rows.dtype.kind == "f" and rows.dtype.itemsize <= 4
    return np.ascontiguousarray(rows, np.float32 if narrow else np.float64)

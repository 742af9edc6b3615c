"""Labelled rows, dealt to clients."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.data_config import DIGITS, TABLE_KEYS, Data
from fedbound.sim.draws import Purpose, generator
from fedbound.sim.errors import InputError
from fedbound.sim.sources import limits
from fedbound.sim.sources.dealing import deal, dirichlet_owners, spare_rows
from fedbound.sim.sources.source import Coded, Integers, Source, listed, within_memory

__all__ = ["Federation", "dirichlet_owners", "federation_from_memory", "load_federation"]


@dataclass(frozen=True)
class Federation:
    """Training rows sorted by client, with each client's row count, and a test set."""

    features: NDArray[np.floating]  # [rows, *shape]; an image is (channels, height, width)
    labels: Integers
    counts: Integers
    test_features: NDArray[np.floating]
    test_labels: Integers
    classes: int
    validation: tuple[NDArray[np.floating], Integers] | None = None  # features and labels
    class_names: list[str] = field(default_factory=list)
    client_names: list[str] = field(default_factory=list)
    feature_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # all that was left out, converted or assumed

    def describe(self) -> list[str]:
        """What was read, as lines to print before training."""
        counts, shape = self.counts, self.features.shape[1:]
        features = f"{math.prod(shape):,}"
        if len(shape) > 1:
            features += f" ({'×'.join(map(str, shape))})"
        elif self.feature_names:
            features += f" ({listed(self.feature_names)})"
        return [
            f"Clients: {len(counts):,}, with {counts.sum():,} training rows",
            f"Rows per client: min {counts.min():,}, median {np.median(counts):,.10g}, "
            f"max {counts.max():,}",
            f"Test rows: {len(self.test_labels):,}",
            f"Features: {features}",
            f"Classes: {self.classes:,} ({listed(self.class_names, 10)})",
            *self.notes,
        ]


def load_federation(spec: Data, seed: int) -> Federation:
    notes: list[str] = []
    # The imports below take a second that objectives do not need.
    if spec.source == DIGITS:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        source = Source(pixels / 16, Coded([str(digit) for digit in range(10)], labels))
        # Stored runs depend on each client's rows staying in the order that they were drawn.
        return _federation(source, spec, seed, notes, file_order=False)
    from fedbound.sim.sources.reader import read_path

    with within_memory(spec.source):
        return _federation(read_path(spec, notes), spec, seed, notes)


def federation_from_memory(spec: Data, seed: int, given: Any) -> Federation:
    """From a DataFrame, or a mapping with an .npz file's keys. `spec.source` only names it."""
    from fedbound.sim.sources.reader import read_memory

    notes: list[str] = []
    with within_memory(spec.source):
        return _federation(read_memory(spec, given, notes), spec, seed, notes)


def _federation(
    source: Source, spec: Data, seed: int, notes: list[str], file_order: bool = True
) -> Federation:
    names, labels = source.labels
    limits.at_most(limits.CLASSES, len(names), "classes", spec.source)
    if len(names) < 2:
        raise InputError(
            f"{spec.source}: every row has the label {listed(names)}. Give two classes or more, "
            "and check data.label_column if this is a table."
        )
    if names != [str(k) for k in range(len(names))]:
        notes.append(f"Numbered the classes from 0, in the order {listed(names)}.")
    if spec.client_column == "" and source.clients is not None:
        notes.append("Ignored the source's own clients, since data.client_column is empty.")
        source = replace(source, clients=None)
    if not source.is_table and (keys := [f"data.{k}" for k in TABLE_KEYS if getattr(spec, k)]):
        notes.append(f"Ignored {', '.join(keys)}, since the source is not a table.")
    rng = generator(seed if spec.split_seed is None else spec.split_seed, 0, Purpose.PROBLEM)
    train, owners, test, clients = deal(source, spec, rng, notes)
    validation = None
    if spec.validation_fraction:
        held = spare_rows(owners, math.ceil(spec.validation_fraction * len(train)), rng)
        if not len(held):
            raise InputError("no client has a row to spare; set data.validation_fraction = 0.")
        notes.append(f"Held out {len(held):,} of the {len(train):,} training rows, for validation.")
        validation = _numbers(source.features, train[held], notes), labels[train[held]]
        train, owners = np.delete(train, held), np.delete(owners, held)
    train = train[np.lexsort((train, owners)) if file_order else np.argsort(owners, kind="stable")]
    if unseen := [names[k] for k in np.setdiff1d(labels[test], labels[train])]:
        notes.append(f"Only test rows have the classes {listed(unseen)}.")
    return Federation(
        features=_numbers(source.features, train, notes),
        labels=labels[train],
        counts=np.bincount(owners),
        test_features=_numbers(source.features, test, notes),
        test_labels=labels[test],
        classes=len(names),
        validation=validation,
        class_names=names,
        client_names=clients,
        feature_names=source.feature_names,
        notes=list(dict.fromkeys(notes)),  # shards repeat each other's
    )


def _numbers(features: NDArray[Any], rows: Integers, notes: list[str]) -> NDArray[np.floating]:
    chosen = features[rows]
    if features.dtype == np.uint8 and features.ndim == 4:
        notes.append("Scaled the 8-bit pixels to [0, 1].")
        return np.divide(chosen, 255, dtype=np.float32, order="C")
    if features.dtype == np.uint8 or (features.ndim == 4 and features.dtype.kind in "iu"):
        notes.append(f"Used the {features.dtype} values as they are; only 8-bit images are scaled.")
    narrow = features.dtype.kind == "f" and features.dtype.itemsize <= 4
    return np.ascontiguousarray(chosen, np.float32 if narrow else np.float64)

"""Labelled rows, dealt to clients."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.compute.by_name import Keys
from fedbound.sim.config.data import DIGITS, TABLE_KEYS, Data
from fedbound.sim.data import limits
from fedbound.sim.data.dealing import deal, dirichlet_owners
from fedbound.sim.data.names import as_declared
from fedbound.sim.data.source import Coded, Integers, Source, listed, within_memory
from fedbound.sim.data.users import with_one_id_each
from fedbound.sim.errors import InputError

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
    named_clients: bool = False  # or else they were dealt
    keys: Keys | None = None  # of the clients' own draws; None if they share their streams
    inferred: list[str] = field(default_factory=list)  # what all users' rows settled together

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


def load_federation(spec: Data, seed: int, pooled: bool = False) -> Federation:
    """`pooled` is for runs that the first release began, whose ε does not hold.

    It takes ids as they are spelt, and draws for all users from shared streams.
    """
    notes: list[str] = []
    # The imports below take a second that objectives do not need.
    if spec.source == DIGITS:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        source = Source(pixels / 16, Coded([str(digit) for digit in range(10)], labels))
        # Stored runs depend on each client's rows staying in the order that they were drawn.
        return _federation(source, spec, seed, pooled, notes, file_order=False)
    from fedbound.sim.data.reader import read_path

    with within_memory(spec.source):
        return _federation(read_path(spec, notes), spec, seed, pooled, notes)


def federation_from_memory(spec: Data, seed: int, given: Any) -> Federation:
    """From a DataFrame, or a mapping with an .npz file's keys. `spec.source` only names it."""
    from fedbound.sim.data.reader import read_memory

    notes: list[str] = []
    with within_memory(spec.source):
        return _federation(read_memory(spec, given, notes), spec, seed, False, notes)


def _federation(
    source: Source, spec: Data, seed: int, pooled: bool, notes: list[str], file_order: bool = True
) -> Federation:
    names, labels = _classes(source.labels, spec)
    if names != [str(k) for k in range(len(names))]:
        notes.append(f"Numbered the classes from 0, in the order {listed(names)}.")
    if spec.client_column == "" and source.clients is not None:
        notes.append("Ignored the source's own clients, since data.client_column is empty.")
        source = replace(source, clients=None)
    if source.clients is not None and not (pooled or spec.exact_ids):
        source = with_one_id_each(source, spec.source, notes)
    if not source.is_table and (keys := [f"data.{k}" for k in TABLE_KEYS if getattr(spec, k)]):
        notes.append(f"Ignored {', '.join(keys)}, since the source is not a table.")
    dealt = deal(source, spec, seed if spec.split_seed is None else spec.split_seed, pooled, notes)
    train, owners, test, held = dealt.train, dealt.owners, dealt.test, dealt.validation
    validation = None if held is None else (_numbers(source.features, held, notes), labels[held])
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
        client_names=dealt.client_names,
        feature_names=source.feature_names,
        notes=list(dict.fromkeys(notes)),  # shards repeat each other's
        named_clients=source.clients is not None,
        keys=dealt.keys,
        inferred=["the classes (data.classes)"] * (not spec.classes) + source.inferred,
    )


def _classes(found: Coded, spec: Data) -> Coded:
    if spec.classes:
        found, others = as_declared(found, spec.classes, "classes")
        if others:
            raise InputError(
                f"{spec.source}: the labels {listed(others)} are not in data.classes. Add them, or "
                "correct those rows."
            )
    limits.at_most(limits.CLASSES, len(found.names), "classes", spec.source)
    if len(found.names) < 2:
        raise InputError(
            f"{spec.source}: every row has the label {listed(found.names)}. Give two classes or "
            "more, and check data.label_column if this is a table."
        )
    return found


def _numbers(features: NDArray[Any], rows: Integers, notes: list[str]) -> NDArray[np.floating]:
    chosen = features[rows]
    if features.dtype == np.uint8 and features.ndim == 4:
        notes.append("Scaled the 8-bit pixels to [0, 1].")
        return np.divide(chosen, 255, dtype=np.float32, order="C")
    if features.dtype == np.uint8 or (features.ndim == 4 and features.dtype.kind in "iu"):
        notes.append(f"Used the {features.dtype} values as they are; only 8-bit images are scaled.")
    narrow = features.dtype.kind == "f" and features.dtype.itemsize <= 4
    return np.ascontiguousarray(chosen, np.float32 if narrow else np.float64)

"""Labelled rows, dealt to clients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.compute.by_name import Keys
from fedbound.sim.compute.progress import part
from fedbound.sim.config.data import DIGITS, TABLE_KEYS, Data
from fedbound.sim.config.declarations import undeclared
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.run import Model
from fedbound.sim.data.dealing import deal
from fedbound.sim.data.images import channels_first
from fedbound.sim.data.labels import (
    IGNORED,
    Flat,
    flat_labels,
    read_labels,
    require_clear_task,
    stated_task,
)
from fedbound.sim.data.names import as_declared
from fedbound.sim.data.packed import Packed, Rows, unpacked
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.sizes import tasks_to_scale
from fedbound.sim.data.source import (
    Coded,
    Integers,
    LabelCells,
    Source,
    listed,
    require_no_gap,
    within_memory,
)
from fedbound.sim.data.survey.findings import Survey
from fedbound.sim.data.survey.poll import COMMON, shared_values
from fedbound.sim.data.tables.features import as_surveyed, encode, informative
from fedbound.sim.data.tables.layout import flags_gaps, laid_out
from fedbound.sim.data.users import with_one_id_each
from fedbound.sim.errors import InputError

Array = NDArray[Any]
_USUAL = Model()
_COLUMNS_AT_ONCE = 64
# For the time left: the usual share of each stage in what is still to do before the first round.
_READING_SHARE, _SURVEY_SHARE, _ENCODING_SHARE = 0.25, 0.45, 0.55


@dataclass(frozen=True)
class Federation:
    """Training rows sorted by client, with each client's row count, and a test set.

    For a built-in model the features are floats, and an image is (channels, height, width). For a
    user's own they are as the source has them. A large table of mostly zeros is `Packed`.
    """

    features: Any  # [rows, *shape]
    labels: Array  # [rows, *positions]: indices of `class_names`, or without any, float64 numbers
    counts: Integers
    test_features: Any
    test_labels: Array
    classes: int  # or the numbers in a regression's label
    validation: tuple[Any, Array] | None = None  # features and labels
    class_names: list[str] = field(default_factory=list)
    client_names: list[str] = field(default_factory=list)
    columns: list[Feature] = field(default_factory=list)  # of a table
    label_name: str = "y"
    labels_are_text: bool = False  # by their type, though they may look like numbers
    notes: list[str] = field(default_factory=list)  # all that was left out, converted or assumed
    named_clients: bool = False  # or else they were dealt
    keys: Keys | None = None  # of the clients' own draws; None if they share their streams
    # Until `with_classes`, what `labels` are indices of: every label as it is spelt.
    label_names: list[str] = field(default_factory=list)
    survey: Survey | None = None  # of a private run
    unlabelled_users: int = 0  # who were left out, since none of their labels is a class
    separator: str = ""  # of a text table
    is_raw: bool = False  # whether a built-in model needs its columns scaled
    declares_classes: bool = False
    byte_images: bool = False  # whether the source's rows are 8-bit images
    are_pixels: bool = False  # whether the features are a file's 8-bit images

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.names]

    @property
    def all_features(self) -> list[Any]:
        return [self.features, self.test_features, *(self.validation or ())[:1]]

    def with_features(self, change: Callable[[Any], Rows]) -> "Federation":
        held = self.validation and (change(self.validation[0]), self.validation[1])
        train, test = change(self.features), change(self.test_features)
        return replace(self, features=train, test_features=test, validation=held)

    def with_labels(self, change: Callable[[Array], Array]) -> "Federation":
        held = self.validation and (self.validation[0], change(self.validation[1]))
        train, test = change(self.labels), change(self.test_labels)
        return replace(self, labels=train, test_labels=test, validation=held)

    def with_notes(self, *notes: str) -> "Federation":
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))

    @property
    def owners(self) -> Integers:
        """The client of each training row."""
        return np.arange(len(self.counts)).repeat(self.counts)

    def with_classes(self, names: list[str]) -> "Federation":
        """Number the labels by their places among these classes, and leave out all others.

        A row with one label goes with it, and a user with all its rows. That depends on no other
        user. If it costs the training rows over a tenth of their weight, it is refused.
        """
        places = as_declared(
            Coded(self.label_names, np.arange(len(self.label_names))), names, None
        )[0].codes
        places = np.append(np.where(places < 0, IGNORED, places), IGNORED)
        data = self.with_labels(lambda old: places[np.where(old == IGNORED, -1, old)])
        data = replace(data, classes=len(names), class_names=names, label_names=names)
        real = np.array([*(name != str(IGNORED) for name in self.label_names), False])
        lost = (data.labels == IGNORED) & real[np.where(self.labels == IGNORED, -1, self.labels)]
        if lost.any():
            data = data.with_notes(self._note_on_lost(lost))
        return data._labelled() if data.labels.ndim == 1 else data

    def _note_on_lost(self, lost: NDArray[np.bool_]) -> str:
        owners = self.owners
        shares = lost.reshape(len(lost), -1).mean(1) / self.counts[owners]
        names = listed([self.label_names[k] for k in np.unique(self.labels[lost])], 4)
        if shares.sum() > COMMON * len(self.counts):
            found = Coded(self.label_names, self.labels.ravel())
            shared = shared_values(owners.repeat(lost[0].size), found)
            raise undeclared(
                f"the model has no output for the labels {names}. Give it one for each label, and "
                "number the labels from 0; or declare the classes, if they are public, in the "
                "order of the outputs.",
                data={"classes": shared} if len(shared) > 1 else {},
            )
        return (
            f"Warning: left out {lost.sum():,} training labels, since too few users have {names} "
            "for a class to be published. If they are public, list them in data.classes."
        )

    def _labelled(self) -> "Federation":
        """Without the rows that have no label."""

        def kept(features: Array, labels: Array) -> tuple[Array, Array]:
            has = labels != IGNORED
            return (features, labels) if has.all() else (features[has], labels[has])

        counts = np.add.reduceat(
            self.labels != IGNORED, self.counts.cumsum() - self.counts, dtype=int
        )
        users = np.flatnonzero(counts)
        (features, labels), test = (
            kept(self.features, self.labels),
            kept(self.test_features, self.test_labels),
        )
        untested = len(self.test_labels) - len(test[1])
        note = f"Left out {untested:,} test rows, whose labels are not among the classes."
        return replace(
            self.with_notes(*[note] * bool(untested)),
            features=features,
            labels=labels,
            counts=counts[users],
            test_features=test[0],
            test_labels=test[1],
            validation=self.validation and kept(*self.validation),
            client_names=[self.client_names[k] for k in users]
            if not counts.all()
            else self.client_names,
            keys=self.keys if self.keys is None or counts.all() else self.keys[users],
            unlabelled_users=self.unlabelled_users + len(counts) - len(users),
        )

    def in_usual_form(self) -> "Federation":
        """As a built-in model takes the features."""
        notes: list[str] = []

        def usual(rows: Rows) -> Rows:
            if isinstance(rows, Packed):
                return rows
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


# Given the source, its labels, the user of each training row, and the notes to add to.
Surveyor = Callable[[Source, Flat, Integers, list[str]], Survey]


def load_federation(
    spec: Data, seed: int, model: Model = _USUAL, rows: Any = None, surveyor: Surveyor | None = None
) -> Federation:
    """Read a source, and deal its rows to clients.

    Args:
        spec: The config's [data] table.
        seed: Fixes which rows are held out, and how the others are dealt.
        model: The config's [model] table, which may settle the task.
        rows: A DataFrame or a dict of arrays, to be read in place of `spec.source`.
        surveyor: For a private run, what settles all that the config leaves to the rows. Without
            one, or if the source names no users, that is read off the rows themselves.
    """
    notes: list[str] = []
    # The imports below take a second that objectives do not need.
    if spec.source == DIGITS:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        source = Source(pixels / 16, LabelCells(labels, "digit {}".format))
        with part(0):  # they take no time
            return _federation(source, spec, model, seed, None, notes)
    from fedbound.sim.data.reader import read_memory, read_path

    with within_memory(spec.source):
        with part(_READING_SHARE):
            source = read_path(spec, notes) if rows is None else read_memory(spec, rows, notes)
        return _federation(source, spec, model, seed, surveyor, notes)


def _federation(
    source: Source, spec: Data, model: Model, seed: int, surveyor: Surveyor | None, notes: list[str]
) -> Federation:
    require_no_gap(source.first_gap, spec.missing)
    if spec.client_column == "" and source.clients is not None:
        notes.append("Ignored the source's own clients, since data.client_column is empty.")
        source = replace(source, clients=None)
    if source.clients is not None and not spec.exact_ids:
        source = replace(source, clients=with_one_id_each(source.clients, spec.source, notes))
    voters = survey = None
    if surveyor is not None and source.clients is not None:
        if source.uneven:
            raise InputError(
                f"{source.uneven}. Store them all alike, since one user may not decide the form "
                "of a private model."
            )
        voters = np.unique(source.clients.codes[: source.train_rows], return_inverse=True)[1]
    task = stated_task(source.labels, spec, model)
    flat = flat_labels(source.labels, task != "regression", voters, notes)
    mlp_on_table = isinstance(source.features, list) and model.kind == "mlp"
    if task is None and (mlp_on_table or model.kind == "auto"):
        require_clear_task(flat, source.train_rows, voters, model.kind)
    source = replace(source, tasks_to_scale=tasks_to_scale(source, spec, model, voters))
    if surveyor is not None and voters is not None:
        with part(_SURVEY_SHARE):
            survey = surveyor(source, flat, voters, notes)
    with part(_ENCODING_SHARE):
        rows, columns = _features(source, spec, model, survey, notes)
    labels, spelt, names, are_text = read_labels(
        flat, source.train_rows, spec, model, survey, notes
    )
    if labels.ndim > 1 and names and not model.is_own:
        raise InputError(
            f"{spec.source}: the labels have shape {labels.shape}. Give each row one label, or a "
            "one-hot vector; a label for each token needs a module of your own."
        )
    split_seed = seed if spec.split_seed is None else spec.split_seed
    dealt = deal(source, labels, spec, split_seed, notes, by_row=model.kind == "auto")
    train, owners, test, held = dealt.train, dealt.owners, dealt.test, dealt.validation
    # The digits stay in the order of their deal, on which every seeded run on them depends.
    train = train[np.lexsort((owners,) if spec.source == DIGITS else (train, owners))]
    byte_images = rows.dtype == np.uint8 and channels_first(unpacked(rows), []).ndim == 4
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
        columns=columns,
        label_name=source.labels.name,
        labels_are_text=are_text,
        notes=list(dict.fromkeys(notes)),  # shards repeat each other's
        named_clients=source.clients is not None,
        keys=dealt.keys,
        label_names=spelt,
        survey=survey,
        separator=source.labels.separator,
        is_raw=source.is_raw(regression=not names),
        declares_classes=bool(spec.classes),
        byte_images=byte_images,
        are_pixels=byte_images and not in_memory(spec.source),
    )
    if model.is_own:  # whose outputs have a say in the classes
        return data
    return (data.with_classes(names) if names else data).in_usual_form()


def _features(
    source: Source, spec: Data, model: Model, survey: Survey | None, notes: list[str]
) -> tuple[Rows, list[Feature]]:
    """The rows as numbers and, for a table, how each of its columns was read."""
    if not isinstance(given := source.features, list):
        if keys := [f"data.{key}" for key in TABLE_KEYS if getattr(spec, key)]:
            notes.append(f"Ignored {', '.join(keys)}, since the source is not a table.")
        return given, []
    if survey is not None:
        given[:] = as_surveyed(given, survey.columns)
    else:
        if spec.feature_columns is None:
            given[:] = [column for column in given if informative(column, source.train_rows, notes)]
        given[:] = laid_out(given, spec, flags_gaps(spec, model), notes)
    rows, columns = encode(given, spec.decimal, source.labels.separator, spec.source, notes)
    return rows.if_it_pays() if isinstance(rows, Packed) else rows, columns


def _taken(rows: Rows, parts: list[Integers], in_place: bool) -> list[Any]:
    """Each part's rows. A file's are moved a few columns at a time, so that they are held once."""
    order = np.concatenate(parts)
    movable = in_place and 0 < len(order) <= len(rows)
    if isinstance(rows, Packed) or not (movable and rows.flags.carray):
        return [rows[each] for each in parts]
    flat = rows.reshape(len(rows), -1)
    for columns in np.array_split(flat, -(-flat.shape[1] // _COLUMNS_AT_ONCE), axis=1):
        columns[: len(order)] = columns[order]
    return np.split(rows, np.cumsum([len(each) for each in parts]))[:-1]


def numbers(rows: Array, are_images: bool, notes: list[str]) -> NDArray[np.floating]:
    if rows.dtype == np.uint8 and are_images:
        notes.append("Scaled the 8-bit pixels to [0, 1].")
        return np.divide(rows, 255, dtype=np.float32, order="C")
    if rows.dtype == np.uint8 or (are_images and rows.dtype.kind in "iu"):
        notes.append(f"Used the {rows.dtype} values as they are; only 8-bit images are scaled.")
    narrow = rows.dtype.kind == "f" and rows.dtype.itemsize <= 4
    return np.ascontiguousarray(rows, np.float32 if narrow else np.float64)

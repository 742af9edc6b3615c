"""Which rows are held out, and which client each of the others goes to."""

import heapq
import math
from array import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbound.sim.algorithm.draws import Purpose, generator, stream
from fedbound.sim.compute import by_name
from fedbound.sim.config.data import Data
from fedbound.sim.data.source import Coded, Integers, Source, listed
from fedbound.sim.errors import InputError

_ROUNDING = 0.1  # how far a declared number of users may be from the true one, as a share of that


class Deal(NamedTuple):
    train: Integers
    owners: Integers  # of the training rows
    test: Integers
    client_names: list[str]
    validation: Integers | None = None
    keys: by_name.Keys | None = None  # if each client has draws of its own


def deal(
    source: Source, labels: NDArray[Any], spec: Data, seed: int, notes: list[str], by_row: bool
) -> Deal:
    """Named clients are held out, or hold out their rows, each by its own id.

    If nothing says who the clients are, `by_row` makes each row one.
    """
    total = len(labels)
    rows = total - source.test_rows
    rng = generator(seed, 0, Purpose.PROBLEM)
    by_user = source.clients is not None
    has_split = source.has_test_split if by_user else source.test_rows > 0
    share = 0 if has_split else spec.test_fraction

    whole_users = spec.hold_out == "users"
    if whole_users and not by_user:
        raise InputError(
            f'{spec.source}: data.hold_out = "users" needs data that names its users. Set '
            "data.client_column, or hold out rows."
        )

    def spare(dealt: Deal, share: float, count: int, purpose: Purpose) -> Integers:
        if dealt.keys is None:
            return _spare_together(dealt.owners, count, rng)
        keys = by_name.derived(dealt.keys, stream(seed, 0, purpose))
        if whole_users:
            return np.flatnonzero((by_name.uniforms(keys, 0) < share)[dealt.owners])
        return spare_by_user(dealt.owners, share, keys)

    def without(dealt: Deal, held: Integers) -> Deal:
        dealt = dealt._replace(
            train=np.delete(dealt.train, held), owners=np.delete(dealt.owners, held)
        )
        return _of_those_left(dealt, notes) if whole_users and len(held) else dealt

    if source.clients is None and spec.clients is None and by_row:
        spec = spec.model_copy(update={"clients": max(1, rows - round(share * rows))})
        notes.append(
            "Warning: the data does not name its users, so each row is a client of its own and the "
            "model cannot be released. Name each row's user in data.client_column."
        )
    if source.clients is None:
        dealt = _by_partition(labels[:rows], round(share * rows), spec, rng, notes)
    else:
        dealt = _by_name(source.clients, rows, spec, notes)
        dealt = dealt._replace(keys=by_name.keys_of(dealt.client_names))
        test = spare(dealt, share, round(share * rows), Purpose.TEST_ROWS)
        if share and not whole_users and (np.bincount(dealt.owners) * (1 - share) < 1 - 1e-9).any():
            notes.append("Left each client a training row, whatever data.test_fraction asks.")
        dealt = without(dealt, test)._replace(test=test)
    if has_split:
        notes.append("Used the source's own test split, and not data.test_fraction.")
        test = np.arange(rows, total)
        if source.clients is not None and len(source.clients.codes) == total:
            test = test[np.argsort(source.clients.codes[test], kind="stable")]
        dealt = dealt._replace(test=test)
    elif len(dealt.test):
        notes.append(f"Held out {len(dealt.test):,} of the {rows:,} rows at random, for testing.")
    if share := spec.validation_fraction:
        if (left := len(dealt.train)) == len(dealt.client_names) and not whole_users:
            raise InputError("no client has a row to spare; set data.validation_fraction = 0.")
        held = spare(dealt, share, math.ceil(share * left), Purpose.VALIDATION_ROWS)
        notes.append(f"Held out {len(held):,} of the {left:,} training rows, for validation.")
        dealt = without(dealt, held)._replace(validation=dealt.train[held])
    return dealt


def _of_those_left(dealt: Deal, notes: list[str]) -> Deal:
    """Without the clients that have been held out."""
    assert dealt.keys is not None
    left, owners = np.unique(dealt.owners, return_inverse=True)
    if not len(left):
        raise InputError(
            "every user was held out; lower data.test_fraction or validation_fraction."
        )
    count = len(dealt.client_names)
    notes.append(f"Held out all the rows of {count - len(left):,} of the {count:,} users.")
    names = [dealt.client_names[k] for k in left]
    return dealt._replace(owners=owners, client_names=names, keys=dealt.keys[left])


def _by_partition(
    labels: NDArray[Any], held: int, spec: Data, rng: np.random.Generator, notes: list[str]
) -> Deal:
    if spec.clients is None:
        raise InputError(
            f"{spec.source}: the data does not name its clients. Set data.clients to deal the rows "
            "to that many, or data.client_column to the column of a table that names them."
        )
    test, train = np.split(rng.permutation(len(labels)), [held])
    if spec.clients > len(train):
        raise InputError(
            f"data.clients is {spec.clients} but there are only {len(train)} training rows; "
            "lower it, or lower data.test_fraction."
        )
    if spec.partition == "iid":
        notes.append("Dealt the rows to the clients evenly, at random.")
        owners = np.arange(len(train)) % spec.clients
    elif labels.ndim > 1 or labels.dtype.kind == "f":
        raise InputError('data.partition = "dirichlet" needs one class for each row; use "iid".')
    else:
        notes.append(f"Dealt each class to the clients in Dirichlet({spec.alpha:g}) proportions.")
        owners = dirichlet_owners(labels[train], spec.clients, spec.alpha, rng)
    return Deal(train, owners, test, [str(client) for client in range(spec.clients)])


def _by_name(clients: Coded, rows: int, spec: Data, notes: list[str]) -> Deal:
    """With nothing held out yet."""
    present, owners = np.unique(clients.codes[:rows], return_inverse=True)
    if spec.clients and abs(spec.clients - len(present)) > _ROUNDING * len(present):
        raise InputError(
            f"{spec.source}: the data names {len(present):,} clients but data.clients is "
            f"{spec.clients}, which is over a tenth away. Remove data.clients; or set "
            'data.client_column = "" to deal the rows anew.'
        )
    if spec.partition != "iid":
        notes.append("Ignored data.partition and data.alpha, since the data names its clients.")
    if absent := [clients.names[k] for k in np.delete(np.arange(len(clients.names)), present)]:
        notes.append(f"Kept only the test rows of clients with no training rows: {listed(absent)}.")
    return Deal(np.arange(rows), owners, np.arange(0), [clients.names[k] for k in present.tolist()])


def spare_by_user(owners: Integers, share: float, keys: by_name.Keys) -> Integers:
    """That share of each client's rows, rounded at random, but never its last."""
    if not share:
        return np.arange(0)
    counts, rows = np.bincount(owners), np.argsort(owners, kind="stable")
    spared = np.minimum(np.floor(share * counts + by_name.uniforms(keys, 0)), counts - 1)
    owner = owners[rows]
    place = np.arange(len(rows)) - (counts.cumsum() - counts)[owner]
    shuffled = rows[np.lexsort((by_name.derived(keys[owner], place + 1), owner))]
    return shuffled[place < spared[owner]]


def _spare_together(owners: Integers, count: int, rng: np.random.Generator) -> Integers:
    """Up to `count` of all the rows, leaving each client one. Any row more changes the draw."""
    # Sorted first, so that the draw does not depend on how the file interleaves its clients.
    shuffled = rng.permutation(np.argsort(owners, kind="stable"))
    backwards = shuffled[::-1]
    kept = backwards[np.unique(owners[backwards], return_index=True)[1]]  # each client's last
    return shuffled[~np.isin(shuffled, kept)][:count]


def dirichlet_owners(
    labels: Integers, clients: int, alpha: float, rng: np.random.Generator
) -> Integers:
    """Each row's client, with every class shared out in Dirichlet(alpha) proportions.

    A client left empty takes one row from the largest; redrawing until none is might never end.
    """
    owners = np.empty(len(labels), dtype=np.int64)
    starts = np.cumsum(np.unique(labels, return_counts=True)[1])[:-1]
    for rows in np.split(np.argsort(labels, kind="stable"), starts):
        owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet(np.full(clients, alpha)))
    counts = np.bincount(owners, minlength=clients)
    by_owner, ends = np.argsort(owners, kind="stable").astype(np.intc), np.cumsum(counts)
    # A heap of the clients with rows to spare: the largest first, and the first among equals.
    donors = [
        (-int(counts[k]), int(k), array("i", by_owner[ends[k] - counts[k] : ends[k]].tobytes()))
        for k in np.flatnonzero(counts > 1)
    ]
    heapq.heapify(donors)
    for empty in np.flatnonzero(counts == 0):
        _, donor, its_rows = donors[0]
        owners[its_rows.pop(int(rng.integers(len(its_rows))))] = empty
        heapq.heapreplace(donors, (-len(its_rows), donor, its_rows))
    return owners

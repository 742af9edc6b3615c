"""Which rows are held out, and which client each of the others goes to."""

import heapq
from array import array
from typing import NamedTuple

import numpy as np

from fedbound.sim.data_config import Data
from fedbound.sim.errors import InputError
from fedbound.sim.sources.source import Coded, Integers, Source, listed


class Deal(NamedTuple):
    train: Integers
    owners: Integers  # of the training rows
    test: Integers
    client_names: list[str]


def deal(source: Source, spec: Data, rng: np.random.Generator, notes: list[str]) -> Deal:
    total = len(source.labels.codes)
    rows = total - source.test_rows
    held = 0 if source.test_rows else round(spec.test_fraction * rows)
    if source.clients is None:
        dealt = _by_partition(source.labels.codes[:rows], held, spec, rng, notes)
    else:
        dealt = _by_name(source.clients, rows, held, spec, rng, notes)
    if not source.test_rows:
        if held := len(dealt.test):
            notes.append(f"Held out {held:,} of the {rows:,} rows at random, for testing.")
        return dealt
    notes.append("Used the source's own test split, and not data.test_fraction.")
    test = np.arange(rows, total)
    if source.clients is not None and len(source.clients.codes) == total:
        test = test[np.argsort(source.clients.codes[test], kind="stable")]
    return dealt._replace(test=test)


def _by_partition(
    labels: Integers, held: int, spec: Data, rng: np.random.Generator, notes: list[str]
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
    else:
        notes.append(f"Dealt each class to the clients in Dirichlet({spec.alpha:g}) proportions.")
        owners = dirichlet_owners(labels[train], spec.clients, spec.alpha, rng)
    return Deal(train, owners, test, [str(client) for client in range(spec.clients)])


def _by_name(
    clients: Coded, rows: int, held: int, spec: Data, rng: np.random.Generator, notes: list[str]
) -> Deal:
    present, owners = np.unique(clients.codes[:rows], return_inverse=True)
    if spec.clients not in (None, len(present)):
        raise InputError(
            f"{spec.source}: the data names {len(present):,} clients but data.clients is "
            f'{spec.clients}. Remove data.clients; or set data.client_column = "" to deal the '
            "rows anew."
        )
    if spec.partition != "iid":
        notes.append("Ignored data.partition and data.alpha, since the data names its clients.")
    if absent := [clients.names[k] for k in np.setdiff1d(range(len(clients.names)), present)]:
        notes.append(f"Kept only the test rows of clients with no training rows: {listed(absent)}.")
    test = spare_rows(owners, held, rng)
    if len(test) < held:
        notes.append("Held out less than data.test_fraction, to leave each client a training row.")
    train = np.delete(np.arange(rows), test)
    return Deal(train, owners[train], test, [clients.names[k] for k in present])


def spare_rows(owners: Integers, count: int, rng: np.random.Generator) -> Integers:
    """Up to `count` rows at random, leaving each client one."""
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
        _, donor, own = donors[0]
        owners[own.pop(int(rng.integers(len(own))))] = empty
        heapq.heapreplace(donors, (-len(own), donor, own))
    return owners

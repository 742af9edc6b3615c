"""One id for each user. A user with two would be two clients, and lose half its protection."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from uuid import UUID

import numpy as np

from fedbound.sim.data.names import is_number, ordered
from fedbound.sim.data.source import Coded, Source, listed, quoted
from fedbound.sim.errors import InputError

# As pandas writes an integer column that once had a gap. Three zeros may be thousands.
_WHOLE = re.compile(r"(-?[0-9]+)[.,](?!000$)0+")
_GROUPED = re.compile(r"[0-9]{1,3}([,. '][0-9]{3})+")
_ROUNDED = re.compile(r"[0-9][.,][0-9]+[eE]\+[0-9]{2}")  # as a spreadsheet saves a long id
_CURE = "or, if each spelling is a user of its own, set data.exact_ids = true."


def with_one_id_each(source: Source, origin: str, notes: list[str]) -> Source:
    """An id is respelt by its own text alone, and what that leaves in doubt is refused."""
    assert source.clients is not None
    names, codes = source.clients
    if rounded := next(filter(_ROUNDED.fullmatch, names), None):
        raise InputError(
            f"{origin}: the client id {quoted(rounded)} has been rounded, so it may stand for "
            f"several users. Export the ids as text; {_CURE}"
        )
    plain = [whole[1] if (whole := _WHOLE.fullmatch(name)) else name for name in names]
    if respelt := [old for old, new in zip(names, plain, strict=True) if old != new]:
        notes.append(f"Read the client ids {listed(respelt, 3)} as whole numbers.")
    clients = ordered(plain, codes) if respelt else source.clients
    if twins := list(_twins(clients.names)):
        _require_one_file_has_both(twins, clients, source.shards, origin)
        pair = listed([clients.names[k] for k in twins[0]])
        notes.append(f"Kept client ids that differ only in spelling apart, as {pair}.")
    return replace(source, clients=clients)


def _twins(names: list[str]) -> Iterator[tuple[int, int]]:
    first: dict[object, int] = {}
    for k, name in enumerate(names):
        for meaning in _meanings(name):
            if (twin := first.setdefault(meaning, k)) != k:
                yield twin, k


def _meanings(name: str) -> Iterator[object]:
    """What is left of an id once another program has saved it."""
    text = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    yield text
    with suppress(ValueError, ArithmeticError):
        if is_number(text):
            yield Decimal(text.replace(",", "."))
        if _GROUPED.fullmatch(text):
            yield int(re.sub(r"\D", "", text))
        if len(text) >= 32:
            yield UUID(text)


def _require_one_file_has_both(
    twins: list[tuple[int, int]], clients: Coded, shards: list[tuple[str, int]], origin: str
) -> None:
    """Within a file a difference of spelling is likely meant. Between files it is likely not."""
    files: dict[int, set[str]] = {k: set() for pair in twins for k in pair}
    parts = np.split(clients.codes, np.cumsum([rows for _, rows in shards], dtype=int))
    for (file, _), codes in zip(shards, parts, strict=False):
        for k in files.keys() & np.unique(codes).tolist():
            files[k].add(file)
    for pair in twins:
        one, other = (files[k] for k in pair)
        if one and other and not one & other:
            here, there = (f"{quoted(clients.names[k])} in {min(files[k])}" for k in pair)
            raise InputError(
                f"{origin}: the client ids {here} and {there} look like one user, who would "
                f"count as two. Write the ids alike in every file; {_CURE}"
            )

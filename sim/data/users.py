"""One id for each user. A user with two would be two clients, and lose half its protection."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from uuid import UUID

from fedbound.sim.data.names import is_number, ordered, plain_whole
from fedbound.sim.data.source import Coded, listed, quoted
from fedbound.sim.errors import InputError

_GROUPED = re.compile(r"[0-9]{1,3}([,. '][0-9]{3})+")
_ROUNDED = re.compile(r"[0-9][.,][0-9]+[eE]\+[0-9]{2}")  # as a spreadsheet saves a long id
_PLAIN = re.compile(r"0|[1-9][0-9]{0,17}")
_WORD = re.compile(r"[A-Za-z][!-~]{0,30}")  # too short for a UUID, so only its case can differ
_CURE = "or, if each spelling is a user of its own, set data.exact_ids = true."


def with_one_id_each(clients: Coded, origin: str, notes: list[str]) -> Coded:
    """Respell each id by its own text alone, and refuse ids that may be one user or two."""
    names, codes = clients
    if all(map(_PLAIN.fullmatch, names)):  # which have no other spelling
        return clients
    if rounded := next(filter(_ROUNDED.fullmatch, names), None):
        raise InputError(
            f"{origin}: the client id {quoted(rounded)} has been rounded, so it may stand for "
            f"several users. Export the ids as text; {_CURE}"
        )
    plain = [*map(plain_whole, names)]  # pandas writes 7.0 in a column that once had a gap
    if respelt := [old for old, new in zip(names, plain, strict=True) if old != new]:
        notes.append(f"Read the client ids {listed(respelt, 3)} as whole numbers.")
    clients = ordered(plain, codes) if respelt else clients
    if twins := next(_twins(clients.names), None):
        one, other = (quoted(clients.names[k]) for k in twins)
        raise InputError(
            f"{origin}: the client ids {one} and {other} look like one user, who would count as "
            f"two. Write each user's id in one way; {_CURE}"
        )
    return clients


def _twins(names: list[str]) -> Iterator[tuple[int, int]]:
    first: dict[object, int] = {}
    for k, name in enumerate(names):
        for meaning in (name.lower(),) if _WORD.fullmatch(name) else _meanings(name):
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

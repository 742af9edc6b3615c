"""Asking all users a question, so that no one user's rows can decide the answer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from fedbound.sim.data.curator import MOST_VALUES, Array, Curator
from fedbound.sim.data.names import ordered
from fedbound.sim.data.source import Coded, Flags, Integers, Where, distinct, first
from fedbound.sim.errors import InputError

COMMON = 0.1  # what this share of the users have must not be lost in the noise
_FALSE_LEAD = 1e-6  # the chance that noise alone makes any tally of a vote look clear
_SAFE = 2.5  # deviations by which a tally must pass its threshold to be relied on
_SHARED = 5  # users who must have a value for it to be suggested, unless they are a tenth of all
_MOST_SUGGESTED = 100  # values of one column, in a refusal


def require_several(flags: Flags, owners: Integers, where: Where, what: str) -> None:
    """Refuse if some rows have a flag, but those of fewer than two users.

    Whether any row has it is then the same in all neighbouring data sets that are accepted.
    `owners` has the users of the training rows, which come first.
    """
    if flags.any() and len(distinct(owners[flags[: len(owners)]])) < 2:
        raise InputError(
            f"{where(first(flags))}: {what}, and no other user has such a row. One user may not "
            "decide the form of a private model. Correct it, or remove the row."
        )


def support(owners: Integers, codes: Integers, values: int) -> Array:
    """Return how many users have each value, given each row's user and its value's code.

    A user with m distinct values counts 1/√m for each, and so moves the result by a norm of at
    most 1. A negative code is no value.
    """
    has = codes >= 0
    pairs = owners[has] * values + codes[has]
    dense = len(pairs) and pairs.max() < 4 * len(pairs)  # counting is faster than sorting
    users, codes = np.divmod(
        np.flatnonzero(np.bincount(pairs)) if dense else distinct(pairs), values
    )
    each = np.bincount(users)[users]
    return np.bincount(codes, (each <= MOST_VALUES) / np.sqrt(each), values).astype(float)


def shared_values(owners: Integers, values: Coded) -> list[str]:
    """Return the commonest values, to suggest for a declaration. None is one user's alone."""
    has, size = values.codes >= 0, max(1, len(values.names))
    users = np.bincount(distinct(owners[has] * size + values.codes[has]) % size, minlength=size)
    least = max(2, min(_SHARED, COMMON * (owners.max() + 1)))
    common = np.argsort(-users, kind="stable")[:_MOST_SUGGESTED]
    return in_order([values.names[k] for k in common if users[k] >= least])


def in_order(names: Any) -> list[str]:
    return ordered(list(names), []).names


class Poll:
    """The noisy questions of one survey, and what must be declared because they cannot tell.

    Args:
        owners: The user of each training row, numbered from 0.
        stated_users: Their number, as it was declared or released.
        curator: The source of the noise, or None if the users are too few to ask anything.
        steps: The weight of each step that may spend, in order. A step that turns out not to be
            needed leaves its share to the later ones.
        delta: The chance that a value of one user's own may be selected, in each selection.
    """

    def __init__(
        self,
        owners: Integers,
        stated_users: int,
        curator: Curator | None,
        steps: dict[str, float],
        delta: float,
    ):
        self.owners, self.stated_users = owners, stated_users
        self.users = int(owners.max()) + 1  # for tallies and refusals, and never for an answer
        self._curator, self._steps, self._delta = curator, steps, delta
        self.unclear: list[str] = []  # what the noise would hide
        self.advice = ""  # what else must be done before those keys work
        self.suggested: dict[str, Any] = {}  # keys of the config that would make it needless to ask

    def share(self, step: str) -> float:
        """Return the share of the whole budget that this step gets, if it is taken now."""
        weights = list(self._steps.values())[list(self._steps).index(step) :]
        return (1 - (self._curator.spent if self._curator else 0)) * weights[0] / sum(weights)

    def margin(self, step: str, tallies: int, sensitivity: float, safe: bool = False) -> float:
        """Return how far above 0 a noisy tally must be to count; if `safe`, to be sure to."""
        if self._curator is None:
            return math.inf
        deviations = _SAFE * safe - float(ndtri(_FALSE_LEAD / tallies))
        return deviations * self._curator.deviation(sensitivity, self.share(step))

    def vote(
        self,
        step: str,
        tallies: Array,
        sensitivity: float,
        rule: Callable[[Array, float], Any],
        subjects: Callable[[Any], Any],
    ) -> Any:
        """Return `rule(noisy tallies, margin)`, as a list if it is an array.

        The rule must give a default answer where no tally passes the margin. `subjects` is given
        the exact answers, and says in words what each decides, or gives "" if it hardly matters.
        Where the noise is likely to hide an answer that matters, its subject joins `unclear`. Only
        then, when the run is sure to be refused, is the exact answer returned, for the suggestions.
        """
        margin, safe = (self.margin(step, tallies.size, sensitivity, s) for s in (False, True))
        exact = rule(tallies, min(safe, COMMON * self.users))
        named = np.broadcast_to(subjects(exact), np.shape(exact))
        hidden = np.not_equal(exact, rule(tallies, safe)) & (named != "")
        self.unclear += named[hidden].tolist()
        noisy = np.zeros_like(tallies)
        if self._curator is not None:
            noisy, _ = self._curator.release(tallies, sensitivity, self.share(step))
        return np.where(hidden, exact, rule(noisy, margin)).tolist()

    def select(
        self, step: str, columns: list[Coded], owners: Integers, most: int | None = None
    ) -> tuple[list[list[str]], list[Array], float]:
        """Select each column's common values, or the `most` that seem commonest.

        Returns them, each value's exact support, and the support that is sure to be selected.
        """
        exact = [support(owners, column.codes, len(column.names)) for column in columns]
        if self._curator is None:
            return [[] for _ in columns], exact, math.inf
        share, count = self.share(step), len(columns)
        safe = self._curator.threshold(count, share, self._delta)
        safe += _SAFE * self._curator.deviation(math.sqrt(count), share)
        supports = [
            {name: size for name, size in zip(column.names, each.tolist(), strict=True) if size}
            for column, each in zip(columns, exact, strict=True)
        ]
        selected = self._curator.select(supports, share, self._delta)
        return [in_order(names[:most]) for names in selected], exact, safe

    def count(self, step: str, tallies: Array, sensitivity: float) -> tuple[Array, float]:
        """Return the tallies with noise, and the margin within which noise alone keeps them."""
        assert self._curator is not None
        margin = self.margin(step, tallies.size, sensitivity)
        return self._curator.release(tallies, sensitivity, self.share(step))[0], margin

"""A private survey of the labels: whether they are classes or numbers, and which classes."""

import math

import numpy as np

from fedbound.sim.data import limits
from fedbound.sim.data.curator import Array
from fedbound.sim.data.labels import (
    FEW_CLASSES,
    IGNORED,
    UNCOMMON,
    Flat,
    are_measurements,
    plain_names,
    uncommon,
    without_largest_user,
)
from fedbound.sim.data.names import classes, coded, is_number
from fedbound.sim.data.source import Coded, listed
from fedbound.sim.data.survey.poll import COMMON, Poll, in_order, shared_values

_MOST_LOST = 0.05  # the share of the labels' support that may be expected to go unselected


def vote_on_task(poll: Poll, labels: Flat, by_spread: bool) -> bool:
    """Return whether the task is a regression, by each user's first label.

    It is one if clearly some of those are fractions, or if they are numbers that hardly repeat.
    With `by_spread` it is also one if they take too many values to be classes, as ages do.
    """
    given, each = labels.cells, labels.per_row
    firsts = np.unique(poll.owners, return_index=True)[1] * each
    names, codes = coded(given.values.take(firsts), lambda k: given.where(int(firsts[k])))
    values = np.array([float(n.replace(",", ".")) if is_number(n) else np.nan for n in names])
    fractions = (values % 1 > 0)[codes].sum()
    distinct = len(np.unique(values[~np.isnan(values)])) * (each == 1)

    def rule(tally: Array, margin: float) -> bool:
        users = poll.stated_users
        least = COMMON * users, min(max(FEW_CLASSES, users / 2), limits.CLASSES), UNCOMMON * users
        return bool((tally > np.maximum(least[: len(tally)], margin)).any())

    spread = [uncommon(values[codes])] * (by_spread and each == 1)
    tallies = np.array([fractions, distinct, *spread], float)
    regression = poll.vote("task", tallies, math.sqrt(len(tallies)), rule, lambda _: "the task")
    # One label of each user can mislead where users are few and have many. All the rows then tell,
    # but for those of the user with the most, so that one user does not cause a refusal.
    others, plainly = without_largest_user(poll.owners), regression
    if each == 1 and len(others) and not (spread and regression):
        plainly = are_measurements(given.values.take(others), COMMON / 2)
    poll.unclear += ["the task"] * (plainly != regression)
    poll.suggested["task"] = "regression" if plainly else "classification"
    return bool(plainly)


def select_classes(poll: Poll, labels: Flat, own_module: bool) -> list[str]:
    """Return the classes that enough users have, in order.

    A user's own module fixes its outputs, so labels that may be their numbers need not be selected.
    """
    given, owners = labels.cells, poll.owners.repeat(labels.per_row)
    names, codes = plain_names(given._replace(values=given.values[: len(owners)]), labels.per_row)
    counted = np.array([given.as_spelt or name != str(IGNORED) for name in names])
    found = Coded(names, np.where(counted[codes], codes, -1))
    (selected,), (exact,), safe = poll.select("classes", [found], owners)
    numbered = exact[[name.isdecimal() for name in names]].sum() >= (1 - _MOST_LOST) * exact.sum()
    lost = exact[exact < safe].sum() > _MOST_LOST * exact.sum()
    fractional = any(is_number(name) and not name.lstrip("+-").isdecimal() for name in selected)
    if own_module and numbered:
        return in_order(selected if len(selected) > 1 else {*selected, "0", "1"})
    unclear = lost or (exact >= safe).sum() < 2 or len(selected) < 2
    if (unclear or fractional) and not given.as_spelt:
        # Labels that are measurements, or a slip, get the message that a simulation gives.
        classes(given.values[: len(owners)], given.where, [], given.cure)
    poll.unclear += ["the classes"] * bool(unclear)
    shared = shared_values(owners, found)
    rare = [name for name, seen in zip(names, counted, strict=True) if seen and name not in shared]
    if len(shared) < 2:
        poll.advice = "Fewer than two labels are common, so list data.classes yourself. "
    elif unclear or not rare:  # with declared classes, any other label is refused
        poll.suggested["classes"] = shared
        poll.advice = f"Remove the rows with the rare labels {listed(rare, 4)}. " * bool(rare)
    return selected

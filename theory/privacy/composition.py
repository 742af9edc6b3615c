"""Any number of rounds of a PLD of atoms, from its powers of two."""

from functools import reduce

from fedbound.theory.privacy.atoms import Atoms

_KNOTS = 500
_KNOTS_BY_ROUND = 200  # the earlier rounds take hundreds of compositions
_KNOTS_TO_SCREEN = 100
_BITS = 9  # the significant bits of the numbers of rounds that are composed


def epsilon(
    directions: list[Atoms], rounds: int, delta: float, start: Atoms | None = None
) -> float:
    """ε of the worse direction. Few knots are usually enough to show that it is the first."""
    worst = Composition(directions[0], start).epsilon(rounds, delta)
    for other in directions[1:]:
        screened = Composition(other, start, _KNOTS_TO_SCREEN).epsilon(rounds, delta)
        if screened > worst:
            worst = max(worst, min(screened, Composition(other, start).epsilon(rounds, delta)))
    return worst


def of_runs(runs: list[tuple[list[Atoms], int]], delta: float, start: Atoms | None) -> float:
    """Return ε of the worse direction, for runs that each have a round and a number of them."""

    def in_direction(k: int) -> float:
        parts = [Composition(one_round[k]).after(rounds) for one_round, rounds in runs]
        parts += [start.thinned(_KNOTS)] if start else []
        return reduce(lambda total, more: total.plus(more, _KNOTS), parts).epsilon(delta)

    return max(map(in_direction, range(len(runs[0][0]))))


class Composition:
    """One direction of adjacency. No grid depends on δ or on the rounds that are asked for.

    `start` is what was released once, before the rounds.
    """

    def __init__(self, one_round: Atoms, start: Atoms | None = None, knots: int = _KNOTS):
        self._knots = knots
        self._start = start and start.thinned(min(knots, _KNOTS_BY_ROUND))
        self._powers = [one_round.thinned(knots)]

    def after(self, rounds: int) -> Atoms:
        powers = [self._power(k) for k in range(rounds.bit_length()) if rounds >> k & 1]
        return self._whole(reduce(lambda total, more: total.plus(more, self._knots), powers))

    def epsilon(self, rounds: int, delta: float) -> float:
        """It never falls as `rounds` grows, even where one round adds less than the grids' error.

        Bisection from the powers of two around `rounds` holds each midpoint's ε between those of
        its ends. That is valid: a raised bound is a bound, and so is one for more rounds.
        """
        # Aiming past `rounds` by the last interval's width keeps both its ends valid for them.
        aim = rounds if rounds <= 2**_BITS else rounds * (1 + 2.0 ** (1 - _BITS))
        level = int(aim).bit_length() - 1
        low, spent = 2**level, self._power(level)
        least = max(self._whole(power).epsilon(delta) for power in self._powers[: level + 1])
        if aim == low:
            return least
        width, most = low, max(least, self._whole(self._power(level + 1)).epsilon(delta))
        for k in reversed(range(max(level + 1 - _BITS, 0), level)):
            width, middle = 2**k, spent.plus(self._power(k), self._knots)
            epsilon = min(max(self._whole(middle).epsilon(delta), least), most)
            if low + width <= aim:
                low, spent, least = low + width, middle, epsilon
            else:
                most = epsilon
            if low == aim:
                return least
        return least + (most - least) * (aim - low) / width

    def epsilons(self, marks: list[int], delta: float) -> list[float]:
        """At each of many rounds, on fewer knots. A mark is an earlier one plus a power of two."""
        known: dict[int, Atoms] = {}

        def after(rounds: int) -> Atoms:
            if rounds not in known:
                lowest = rounds & -rounds
                known[rounds] = (
                    self._power(rounds.bit_length() - 1).thinned(_KNOTS_BY_ROUND)
                    if rounds == lowest
                    else after(rounds - lowest).plus(after(lowest), _KNOTS_BY_ROUND)
                )
            return known[rounds]

        return [self._whole(after(mark)).epsilon(delta) for mark in marks]

    def _whole(self, rounds: Atoms) -> Atoms:
        return rounds if self._start is None else rounds.plus(self._start, self._knots)

    def _power(self, k: int) -> Atoms:
        """2^k rounds."""
        while len(self._powers) <= k:
            self._powers.append(self._powers[-1].plus(self._powers[-1], self._knots))
        return self._powers[k]

"""Whose turn it is, when participation follows a schedule. Part of the privacy-critical core."""

import numpy as np

from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import Indices


class Seating:
    """Clients sit round a table, and each round calls the next few seats.

    Under cyclic Poisson sampling a seat is a group, and a round calls one. Under limits a round
    calls P seats, and the table is so large that a lap takes at least b rounds and the run at most
    k laps. So the limits hold whatever the data, and no history of participation need be kept.
    """

    def __init__(self, method: Method, tickets: Indices, clients: int):
        """A client's seat is its ticket modulo the table's size, which is at least `clients`."""
        self._seats, self._called = method.separation, 1
        if method.cohorts != "groups":
            size, rounds = method.cohort_size, method.rounds
            for_laps = -(-rounds * size // (method.participations or rounds))
            self._seats = max(clients, min(method.separation, rounds) * size, for_laps)
            self._called = size
        seats = (tickets % self._seats).astype(np.int64)
        self._order = np.argsort(seats, stable=True)
        self._taken = seats[self._order]

    def due(self, t: int) -> Indices:
        """Return the clients on the seats that round t calls."""
        first = t * self._called % self._seats
        last = first + self._called
        start, stop, wrapped = self._taken.searchsorted([first, last, last - self._seats])
        return np.concatenate([self._order[start:stop], self._order[:wrapped]])

"""What a user's rule gets when it calls `now.coin`, `now.subset` or `now.gradient`.

The rule runs for one client at a time, often under `torch.vmap`, while draws and gradients are made
for a whole block of clients. A draw is therefore a row of the block's table. A request for a
gradient stops the rule, which is run again once the whole block's gradients are at hand.
"""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedbound.sim.algorithm.chance import Site
from fedbound.sim.algorithm.rules import Now, Tensors
from fedbound.sim.algorithm.user.batching import OPTIONAL, WAITING, as_tensor
from fedbound.sim.errors import InputError

MOST_GRADIENTS = 100  # that one call of a method may ask for


class _Waits(BaseException):
    """Stops a rule that has asked for a gradient. No handler of the user's catches it."""


class Call:
    """One call of a rule's method, for a block of clients or for the server of each replicate.

    Args:
        hook: The method's name.
        now: The block's.
        shape: [R, C] for clients, or [R] for the server.
        draws: Whether the algorithm is known to draw.
    """

    def __init__(self, hook: str, now: Now, shape: torch.Size, draws: bool):
        self.hook, self.now, self.shape, self.draws = hook, now, shape, draws
        self.flipped: dict[str, Site] = {}
        self._tables: dict[tuple[Site, bool], Tensor] = {}

    def results(
        self,
        of_one: Callable[[Tensors, "Asker"], Tensors],
        lift: Callable[[Callable[[Tensors], Tensors], Tensors], Tensors],
    ) -> Tensors:
        """Return what `of_one` gives for everyone, with all that it asks for supplied.

        `lift` applies a function to everyone, with some more tensors for each.
        """

        def attempt(given: Tensors) -> Tensors:
            asker = Asker(self, given)
            try:
                return of_one(given, asker) | asker.chances
            except _Waits as waiting:
                return {WAITING: waiting.args[0]}

        now, more = self.now, dict[str, Tensor]()
        if self.draws:
            more["place"] = torch.arange(self.shape.numel(), device=now.x.device).view(
                *self.shape, 1
            )
        for k in range(MOST_GRADIENTS + 1):
            if WAITING not in (found := lift(attempt, more)):
                break
            assert now.gradient_at is not None
            more[f"gradient.{k}"] = now.gradient_at(found[WAITING])
        else:
            raise InputError(
                f"{self.hook} asks for over {MOST_GRADIENTS} gradients. Ask for fewer."
            )
        for name in found.keys() & self.flipped.keys():
            site, chances = self.flipped[name], found.pop(name)
            now.chance.source.weigh(
                site, now.chance, chances.reshape(len(chances), -1, site.entries)
            )
        return found

    def table(self, site: Site, on_host: bool) -> Tensor:
        """Return a site's values, with a row for each place, where a rule is running."""
        if (site, on_host) not in self._tables:
            like = torch.empty(0, dtype=self.now.x.dtype) if on_host else self.now.x
            values = self.now.chance.source.rule_values(site, self.now.chance, like)
            self._tables[site, on_host] = values.expand(*(*self.shape, 1)[:2], -1).flatten(0, 1)
        return self._tables[site, on_host]


class Asker:
    """Answers one client, or one server, in one run of a method.

    Attributes:
        chances: Those of the coins that it flipped, if the source of the draws weighs them.
    """

    def __init__(self, call: Call, given: Tensors):
        self._call, self._given, self._x = call, given, given["x"]
        self._is_client, self._counts = len(call.shape) == 2, Counter[Any]()
        self.chances: Tensors = {}

    def coin(self, p: Any, shared: bool) -> Tensor:
        if isinstance(p, int | float) and not 0 <= p <= 1:
            raise ValueError(f"a coin's chance is {p:g}; give one from 0 to 1")
        p = as_tensor(p, self._x.new_zeros((), dtype=torch.float64), "a coin's chance")
        site, uniforms = self._drawn(p.numel(), 0, shared)
        if self._call.now.chance.source.weighs:
            self._call.flipped[name := f"{OPTIONAL}{site}"] = site
            self.chances[name] = p.nan_to_num(nan=0).clamp(0, 1)
        return (uniforms.reshape(p.shape) < p).to(self._x.dtype)

    def subset(self, k: int) -> Tensor:
        if (k := operator.index(k)) < 0:
            raise ValueError(f"a subset cannot have {k} entries")
        if not k:
            return torch.zeros_like(self._x)
        return self._drawn(len(self._x), k, shared=False)[1]

    def gradient(self, y: Any) -> Tensor:
        if not self._is_client:
            raise ValueError(
                "the server has no data, so only a client's rule can ask for a gradient"
            )
        name = f"gradient.{self._next('gradient')}"
        if name not in self._given:
            raise _Waits(
                as_tensor(y, self._x, "the point of now.gradient", self._x.shape) - self._x
            )
        return self._given[name]

    def _drawn(self, entries: int, ones: int, shared: bool) -> tuple[Site, Tensor]:
        call = self._call
        if not call.draws:  # a stored run would pass for one with nothing random
            raise ValueError("it draws under another name; write now.coin or now.subset")
        order = self._next((shared, entries, ones))
        if shared:
            site = Site("shared", "", 0, order, entries, ones)
        elif self._is_client:
            site = Site("client", call.hook, call.now.step, order, entries, ones)
        else:
            site = Site("server", call.hook, 0, order, entries, ones)
        table = call.table(site, on_host=self._x.device != call.now.x.device)
        return site, table.index_select(0, self._given["place"])[0]

    def _next(self, kind: Any) -> int:
        self._counts[kind] += 1
        return self._counts[kind] - 1

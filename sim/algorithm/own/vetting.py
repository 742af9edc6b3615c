"""Trying a user's algorithm on a few made-up rounds, before it sees any data.

That finds most mistakes at once, and shows whether the rules depend on anything but their
arguments. It guards against mistakes, not against malice.
"""

import difflib
import math
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fedbound.sim.algorithm.own.lifted import LiftedClient, LiftedServer, hooks
from fedbound.sim.algorithm.own.lifting import Lifter
from fedbound.sim.algorithm.own.signature import signature
from fedbound.sim.algorithm.rules import (
    UPDATE,
    Algorithm,
    ClientRule,
    Now,
    Own,
    Release,
    ServerRule,
    overrides,
)
from fedbound.sim.errors import InputError

SHAPES = (2, 3), (3,)
_ROUNDS = {0: 1, 1: 0.01, 2: 100, 57: 1}  # and the size of the vectors in each


class Vetted(NamedTuple):
    algorithm: Algorithm  # lifted, and named with its signature
    looped: bool  # whether its rules cannot be vectorised


def vetted(algorithm: Algorithm) -> Vetted:
    _require_well_formed(algorithm)
    one, other = (_trace(algorithm, Lifter(looped=True), strangers) for strangers in (1, 2))
    if differing := [name for name in one if not torch.equal(one[name], other[name])]:
        raise InputError(
            f"{differing[0].partition(' ')[0]} gave two results for the same arguments, so the "
            "rules share something besides them, or draw random numbers. Keep all state in `own`: "
            "anything else could carry one client's data to another, or to the server."
        )
    lift = Lifter()
    _trace(algorithm, lift, 1)
    rules = algorithm.client, algorithm.server
    code = [getattr(rule, hook) for rule in rules for hook in hooks(rule) if overrides(rule, hook)]
    name = algorithm.name or next((type(r).__name__ for r in rules if _acts(r)), "algorithm")
    digest = signature(code, one.values(), repr(sorted(algorithm.releases.items())))
    return Vetted(replace(_lifted(algorithm, lift), name=f"{name} {digest}"), lift.looped)


def _lifted(algorithm: Algorithm, lift: Lifter) -> Algorithm:
    client = LiftedClient(algorithm.client, lift, list(algorithm.releases))
    return replace(algorithm, client=client, server=LiftedServer(algorithm.server, lift))


def _acts(rule: ClientRule | ServerRule) -> bool:
    return any(overrides(rule, hook) for hook in hooks(rule))


def _trace(algorithm: Algorithm, lift: Lifter, strangers: int) -> dict[str, Tensor]:
    """All that the server and one client give, with other clients before and after it."""
    try:
        lifted = _lifted(deepcopy(algorithm), lift)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"its rules cannot be copied ({error}). Keep plain values in them."
        ) from None
    client, server, d = lifted.client, lifted.server, sum(map(math.prod, SHAPES))
    same, varied = (torch.Generator().manual_seed(seed) for seed in (0, strangers))
    seen: dict[str, Tensor] = {}

    def public(size: float, width: int = d) -> Tensor:
        return size * torch.randn(1, width, generator=same, dtype=torch.float64)

    def private(size: float) -> Tensor:
        others = size * torch.randn(2, d, generator=varied, dtype=torch.float64)
        return torch.cat([others[:1], public(size), others[1:]])[None]

    def note(rule: object, hook: str, *values: Tensor) -> None:
        flat = [(v[0, 1] if rule is algorithm.client else v).flatten() for v in values]
        key = f"{type(rule).__name__}.{hook} {len(seen)}"
        seen[key] = torch.cat([torch.zeros(0), *flat]).nan_to_num()

    x = public(1)
    kept = {k: v[:, None].expand(1, 3, *v.shape[1:]) for k, v in client.init(x).items()}
    state = Own(**server.init(x))
    for t, size in _ROUNDS.items():
        clip_norm = server.clip_norm(0.7, state)
        now = Now(t, 0, 60, 2, 5, 3, SHAPES, public(size), 0.1, 0.2, 0.9, clip_norm, state, {})
        near, own = now.map(lambda tensor: tensor[:, None]), Own(**kept)
        for q in range(now.local_steps):
            direction = client.direction(private(size), private(size), own, near._replace(step=q))
            note(algorithm.client, "direction", direction)
        said = client.message(private(size), own, near)
        messages = said if isinstance(said, dict) else {UPDATE: said}
        if unsent := algorithm.releases.keys() - messages.keys():
            raise InputError(f"no rule sends the message {min(unsent)}. Return it from `message`.")
        note(algorithm.client, "message", *messages.values())
        client.remember(private(size), own, near)
        kept = {name: vars(own)[name] for name in kept}
        note(algorithm.client, "remember", *kept.values())
        now = now._replace(released={k: public(size, m.shape[-1]) for k, m in messages.items()})
        state = Own(**vars(state))
        a = server.direction(now.released[UPDATE], state, now)
        note(algorithm.server, "direction", a, torch.as_tensor(clip_norm))
        note(algorithm.server, "apply", server.apply(now.x, a, state, now), *vars(state).values())
    return seen


def _require_well_formed(algorithm: Algorithm) -> None:
    for side, kind in ("client", ClientRule), ("server", ServerRule):
        rule = getattr(algorithm, side)
        if not isinstance(rule, kind):
            cure = f"Write {rule.__name__}()" if isinstance(rule, type) else "Subclass it"
            raise InputError(f"{side} should be an instance of {kind.__name__}. {cure}.")
        own = [n for n in dir(rule) if n[0] != "_" and callable(getattr(rule, n))]
        for name in sorted(set(own) - set(hooks(rule))):
            if difflib.get_close_matches(name, hooks(rule), cutoff=0.8) or not _acts(rule):
                raise InputError(
                    f"nothing calls {type(rule).__name__}.{name}. A {kind.__name__} has "
                    f"{', '.join(hooks(rule))}; begin a helper's name with an underscore."
                )
    if not isinstance(algorithm.name, str) or not algorithm.name.isprintable():
        raise InputError("name should be one line of text.")
    releases = algorithm.releases
    if not isinstance(releases, dict) or any(type(r) is not Release for r in releases.values()):
        raise InputError("release should be a Release, or a dict with one for each message.")
    for name, release in releases.items():
        _require_sound(f"the Release of {name}", release, name == UPDATE)


def _require_sound(what: str, release: Release, is_update: bool) -> None:
    if release.bound not in ("clip", "normalize", "none"):
        raise InputError(f"{what} has bound {release.bound!r}. Use clip, normalize or none.")
    if is_update and (release.norm, release.noise_multiplier) != (None, None):
        raise InputError(f"{what} takes its norm and noise from the config. Leave them out.")
    limits = {"offset": (0, 1e30), "norm": (1e-30, 1e30), "noise_multiplier": (1e-6, 1e6)}
    for key, (low, high) in limits.items():
        value = getattr(release, key)
        left_out = key != "offset" and (value is None or (key != "norm" and value == 0))
        if not left_out and not (isinstance(value, int | float) and low <= value <= high):
            raise InputError(f"{what} has {key} = {value!r}. Give from {low:g} to {high:g}.")

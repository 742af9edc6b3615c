"""From the keys of [protocol] to the method that they describe."""

import hashlib
import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

from fedbound.sim.algorithm.builtin.adam import Adam
from fedbound.sim.algorithm.builtin.adaptive_clip import adaptive_clip
from fedbound.sim.algorithm.builtin.blur import Blur
from fedbound.sim.algorithm.builtin.error_compensation import error_compensation
from fedbound.sim.algorithm.builtin.error_feedback import ErrorFeedback
from fedbound.sim.algorithm.builtin.kingma_ba import KingmaBa
from fedbound.sim.algorithm.builtin.lus import Lus
from fedbound.sim.algorithm.builtin.momentum import Momentum
from fedbound.sim.algorithm.builtin.normalized import Normalized
from fedbound.sim.algorithm.builtin.scaffold import SCAFFOLD
from fedbound.sim.algorithm.builtin.warm_start import WarmStart
from fedbound.sim.algorithm.method import Method, with_noise
from fedbound.sim.algorithm.rules import UPDATE, Algorithm, ClientRule, Release, ServerRule
from fedbound.sim.algorithm.user.batching import called
from fedbound.sim.algorithm.user.validation import ValidatedAlgorithm, validated
from fedbound.sim.config import options
from fedbound.sim.config.given import carrying, object_of
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError
from fedbound.sim.files.user_code import load_named

_Options = TypeVar("_Options", bound=options.Options)
_MOST_SHOWN = 8  # coefficients in a name


def method_of(p: Protocol) -> Method:
    p = loaded(p)
    parts, releases = list(_parts(p)), dict[str, Release]()
    for part in parts:
        if both := part.releases.keys() & releases.keys():
            raise InputError(
                f"your algorithm and the config's options both have a release for {min(both)}. "
                "Keep one, or rename your message."
            )
        releases |= part.releases
    return Method(
        rounds=p.rounds,
        cohort_size=p.cohort_size,
        sampling=p.sampling,
        cohorts=p.sampler,
        separation=p.separation,
        participations=p.max_participations,
        local_steps=p.local_steps,
        local_lr=p.local_lr,
        server_lr=p.server_lr,
        clip_norm=p.clip_norm,
        releases=with_noise({UPDATE: Release()} | releases, p.sigma),
        noise_at=p.noise_adder,
        matrix=p.matrix(),
        blur=Blur(p.blur, p.blur_gate == "always"),
        client_rules=tuple(a.client for a in parts if type(a.client) is not ClientRule),
        server_rules=tuple(a.server for a in parts if type(a.server) is not ServerRule),
        last_gradient=p.scores_by_gradient,
        schedules={name: p.schedule(name) for name in p.schedules},
        projection=p.projection,
        projection_shape=p.projection_shape,
        example_clip_norm=p.example_clip_norm,
        warm_start=_warm_start(p),
        name=name_of(p),
    )


def _parts(p: Protocol) -> Iterator[Algorithm]:
    """In the order in which their rules act."""
    if p.control_variates:
        yield SCAFFOLD
    if own := own_algorithm(p):
        yield own.algorithm
    if p.error_compensation:
        yield error_compensation(p.error_compensation)
    if p.error_feedback:
        yield Algorithm(client=ErrorFeedback())
    if p.sparsity:
        yield Algorithm(client=Lus(p.sparsity, p.scores_by_gradient))
    if p.clip_quantile is not None:
        yield adaptive_clip(p.clip_quantile, p.clip_lr, p.count_deviation())
    if p.bound != "clip":
        yield Algorithm(release=Release(bound=p.bound, offset=p.normalize_offset))
    if p.server_momentum:
        yield Algorithm(server=Momentum(p.server_momentum))
    adam = p.server_betas[0], p.server_betas[1], p.server_eps
    match p.server_optimizer:
        case "adam":
            yield Algorithm(server=Adam(*adam))
        case "kingma-ba":
            yield Algorithm(server=KingmaBa(*adam, p.server_beta_decay))
        case "normalized":
            yield Algorithm(server=Normalized())


def _warm_start(p: Protocol) -> WarmStart | None:
    states = ["control"] * p.control_variates + ["estimate"] * bool(p.error_compensation)
    return WarmStart(p.warm_start, tuple(states)) if p.warm_start else None


def name_of(given: options.Options) -> str:
    """The same for two sets of options only if they are one algorithm. Empty if it is plain."""

    def shown(key: str, value: Any) -> str:
        if isinstance(value, options.ScheduleTable):
            keys = value.model_dump(exclude_defaults=True).items()
            return f"{key} = {{{', '.join(shown(*pair) for pair in keys)}}}"
        if key == "noise_coefficients" and len(value) > _MOST_SHOWN:
            digest = hashlib.sha256(str(value).encode()).hexdigest()[:12]
            return f"{len(value)} {key} ({digest})"
        own = own_algorithm(given) if key == "algorithm" else None
        return own.algorithm.name if own else f"{key} = {str(value).lower()}"

    return ", ".join(shown(*pair) for pair in given.in_effect().items())


def loaded(given: _Options) -> _Options:
    """With a user's algorithm read from its file, once and for all."""
    if given.algorithm is None or (own := own_algorithm(given)) is object_of(given.algorithm):
        return given
    return given.model_copy(update={"algorithm": carrying(given.algorithm, own)})


def own_algorithm(given: options.Options) -> ValidatedAlgorithm | None:
    if (reference := given.algorithm) is None:
        return None
    if (known := object_of(reference)) is not None:
        if not isinstance(known, ValidatedAlgorithm):
            raise InputError(f"{reference} is not an Algorithm. Give one, or file.py:name.")
        return known
    found, arguments = load_named(reference, "an algorithm", _is_declared), given.algorithm_options
    try:
        if inspect.isfunction(found):
            found = called(found, **arguments or {})
        elif arguments:
            raise InputError("it takes no algorithm_options. Name a function that returns it.")
        if not isinstance(found, Algorithm):
            raise InputError(f"it gives a {type(found).__name__}. Give a fedbound.Algorithm.")
        return validated(found)
    except InputError as error:
        file = reference.rpartition(":")[0]
        raise InputError(f"{reference}: " * (file not in str(error)) + str(error)) from error


def _is_declared(value: Any) -> bool:
    return isinstance(value, Algorithm) or inspect.isfunction(value)

"""Which algorithm a claim is about: one, or a family whose options lie between limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from fedbound.sim.algorithm.rules import Algorithm
from fedbound.sim.config.file import parse_section, placed
from fedbound.sim.config.options import Options, leaves
from fedbound.sim.errors import InputError
from fedbound.theory.setting import Setting

AnyAlgorithm = Algorithm | str | Mapping[str, Any]
PLAIN = "DP-FedAvg"
_STOPS = 1 / 2, 1 / 4, 3 / 4, 1 / 8, 7 / 8, 3 / 8, 5 / 8, 1 / 32, 31 / 32
_MOST_DOUBLINGS = 16


@dataclass(frozen=True)
class Between:
    """In place of a number in a claim's `algorithm`: the claim is about each value in the range.

    The claim reads the value in use from `s.options`, by the option's name.

    Args:
        low: The least value, which is included.
        high: The largest value, which is included.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        numbers = isinstance(self.low, Real) and isinstance(self.high, Real)
        if not (numbers and -math.inf < self.low < self.high < math.inf):
            raise InputError(f"{self} needs two finite numbers, the smaller first.")

    @cached_property
    def ladder(self) -> list[float]:
        """The values that the search tries, with a round one first. The ends come up often."""
        low, high = self.low, self.high
        if 0 < 16 * low <= high:
            first, last = math.floor(math.log2(low)) + 1, math.ceil(math.log2(high))
            inner = [2.0**k for k in range(first, last, -((first - last) // _MOST_DOUBLINGS))]
            inner.sort(key=lambda value: abs(math.log(value)))
        else:
            digits = 1 - math.floor(math.log10(high - low) - 1e-9)
            inner = [round(low + share * (high - low), digits) for share in _STOPS]
        return [*(value for value in inner if low < value < high), low, high, low, high]


@dataclass(frozen=True)
class Subject:
    """For a family, `options` are those at its upper limits."""

    options: Options = field(default_factory=Options, hash=False)
    name: str = ""  # as a run's summary has it
    ranges: Mapping[str, Between] = field(default_factory=dict, hash=False)  # by path
    _keys: Mapping[str, Any] = field(default_factory=dict, compare=False)
    _folder: Path = field(default=Path(), compare=False)
    _members: dict[tuple[float, ...], "Subject"] = field(default_factory=dict, compare=False)

    def at(self, values: Mapping[str, float]) -> "Subject":
        """The member with these options; itself if there is none."""
        key = tuple(values.get(path, math.nan) for path in self.ranges)
        if key not in self._members:
            if not key or not all(
                r.low <= v <= r.high for r, v in zip(self.ranges.values(), key, strict=True)
            ):
                return self
            self._members[key] = _one(_filled(self._keys, values), self._folder)
        return self._members[key]

    def switches_off(self, values: Mapping[str, float]) -> bool:
        """Return whether these values turn an option off, as a momentum of 0 does."""
        return bool(self.options.in_effect().keys() - self.at(values).options.in_effect().keys())

    def ladders(self) -> dict[str, list[float]]:
        """The values to try for each range; whole ones for an option that counts."""
        numbers = self.options.numbers().items()
        counts = {k for k, v in numbers if isinstance(v, int) and not k.startswith("algorithm_")}
        return {
            path: [round(value) if path in counts else value for value in between.ladder]
            for path, between in self.ranges.items()
        }

    def failure(self, other: str, values: Mapping[str, float]) -> str | None:
        if self.at(values).name == other:
            return None
        return f"it is about {self.name or PLAIN}, and this is {other or PLAIN}"

    def shortage(self, s: Setting) -> str | None:
        """Return why the setting cannot be run with these turns or groups, or None."""
        options = self.at(s.options).options
        if options.grouped and s.sampling != "poisson":
            return "needs Poisson sampling"
        return options.shortage(s.N, s.P, s.T) if options.grouped or options.limited else None

    def peak(self, key: str) -> float:
        """The largest factor of a step size's schedule."""
        schedule = getattr(self.options, f"{key}_schedule")
        return schedule.peak if schedule else 1

    def at_peak(self, s: Setting) -> Setting:
        """With the largest steps that the schedules take, which a step limit must allow."""
        local, server = map(self.at(s.options).peak, ("local_lr", "server_lr"))
        if local == server == 1:
            return s
        return replace(s, eta_l=s.eta_l * local, eta_g=s.eta_g * server)


def subject_of(algorithm: AnyAlgorithm | None, folder: Path = Path()) -> Subject:
    """From a value, `file.py:name` (relative to `folder`), or a dict of [protocol]'s options."""
    if algorithm is None:
        return Subject()
    keys = algorithm if isinstance(algorithm, Mapping) else {"algorithm": algorithm}
    if unknown := {str(key).strip().lower() for key in keys} - Options.model_fields.keys():
        known = ", ".join(Options.model_fields)
        raise InputError(f"{min(unknown)} does not choose an algorithm. These keys do: {known}.")
    ranges = {path: value for path, value in leaves(keys) if isinstance(value, Between)}
    if not ranges:
        return _one(keys, folder)
    ends = ({path: getattr(r, end) for path, r in ranges.items()} for end in ("low", "high"))
    *_, member = (_one(_filled(keys, values), folder) for values in ends)
    if lost := ranges.keys() - member.options.numbers().keys():
        raise InputError(f"{min(lost)} is not a numeric option. Write a schedule as a whole table.")
    limits = ", ".join(f"{path} from {r.low:g} to {r.high:g}" for path, r in ranges.items())
    return Subject(member.options, f"{member.name}; and so for {limits}", ranges, keys, folder)


def _one(keys: Mapping[str, Any], folder: Path) -> Subject:
    from fedbound.sim.config.assemble import loaded, name_of  # it imports torch

    options = loaded(placed(parse_section(Options, keys), folder))
    return Subject(options, name_of(options))


def _filled(value: Any, values: Mapping[str, float], path: str = "") -> Any:
    if isinstance(value, Mapping):
        paths = {key: f"{path}.{key}" if path else str(key).strip().lower() for key in value}
        return {key: _filled(inner, values, paths[key]) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_filled(inner, values, f"{path}.{k}") for k, inner in enumerate(value)]
    return values[path] if isinstance(value, Between) else value

"""A config's [sweep] table, and the points that it stands for."""

import difflib
import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from fedbound.sim.config.file import parse_config, parse_section, sections
from fedbound.sim.config.given import named
from fedbound.sim.config.options import ScheduleTable
from fedbound.sim.config.run import Config
from fedbound.sim.config.section import Count, Section
from fedbound.sim.errors import InputError

SWEEP_FORMAT = 1
MOST_RUNS = 10_000

Values = dict[str, Any]  # by dotted key, such as protocol.clip_norm
Axes = dict[str, list[Any]]

_KEYS = [
    f"{table}.{key}".lstrip(".")
    for table, schema in sections()
    for key, declared in schema.model_fields.items()
    if declared.description and key not in ("format", "sweep") and table != "counterexample"
]
# A key of a table within [protocol].
_INNER = re.compile(r"(?i)((?:protocol\.)?(?:algorithm_options|\w+_schedule))\.(\w+)")
_NOISE_KEYS = {"protocol.noise_multiplier", "protocol.target_epsilon"}


class Tune(Section):
    keys: list[str] = Field(min_length=1)
    trials: Count | None = Field(default=None, ge=1)


class Point(NamedTuple):
    variant: str
    values: Values  # what it changes in the config
    config: Config | None
    error: str = ""  # why it has no config
    digest: str = ""  # the same for the same run, whichever grid it is a point of

    @property
    def label(self) -> str:
        shown = [f"{key.rpartition('.')[2]}={value}" for key, value in self.values.items()]
        return ",".join(filter(None, [self.variant, *shown]))

    @property
    def folder_name(self) -> str:
        plain = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", self.label).lstrip("_.=+-")
        return f"{plain[:100]}-{self.digest}".lstrip("-")


class Grid(BaseModel):
    """sweep.json. A variant's own axes are crossed with the shared ones."""

    format: int = SWEEP_FORMAT
    base: Values
    shared: Axes
    variants: dict[str, Axes]
    tuned: list[str] = []
    trials: int = 0

    def axes(self, variant: str) -> Axes:
        return _overridden(self.shared, self.variants[variant])

    @property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(key for name in self.variants for key in self.axes(name)))

    def reported(self, variant: str) -> Axes:
        """The axes that each get their own results, as tuned ones do not."""
        return {key: values for key, values in self.axes(variant).items() if key not in self.tuned}

    def point(self, variant: str, values: Values, folder: Path) -> Point:
        """Relative paths start at `folder`."""
        tables: dict[str, Any] = {}
        for dotted, value in _gathered(_overridden(self.base, values)).items():
            table, _, key = dotted.rpartition(".")
            (tables.setdefault(table, {}) if table else tables)[key] = value
        try:
            config = parse_config(tables, "", folder).seeded()
        except InputError as error:
            return Point(variant, values, None, str(error).removeprefix(": "))
        # With its paths as typed, so that a project can move.
        typed = parse_section(Config, tables).model_dump_json(exclude_defaults=True)
        if config.protocol.open_keys:  # a key that is given, even at its default, is not chosen
            typed += str(sorted(config.protocol.model_fields_set))
        return Point(variant, values, config, "", hashlib.sha256(typed.encode()).hexdigest()[:12])

    def seeds(self, variant: str) -> list[Any]:
        return self.axes(variant).get("seed", [self.base.get("seed", 0)])


def _overridden(old: Values, new: Values) -> Values:
    """Either way of setting the noise takes the other's place."""
    replaced = _NOISE_KEYS - new.keys() if _NOISE_KEYS & new.keys() else set()
    return {key: value for key, value in old.items() if key not in replaced} | new


def _gathered(values: Values) -> Values:
    """With each key of an inner table put into that table."""
    whole = {key: value for key, value in values.items() if not _INNER.fullmatch(key)}
    for key, value in values.items():
        if inner := _INNER.fullmatch(key):
            table = whole.get(inner[1]) or {}
            table = ScheduleTable.in_full(table) if inner[1].endswith("_schedule") else table
            whole[inner[1]] = table | {inner[2]: value} if isinstance(table, dict) else table
    return whole


def crossed(axes: Axes) -> list[Values]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def count(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def parse_grid(tables: Mapping[str, Any]) -> Grid:
    base = _lowered(to_jsonable_python(_named(tables), fallback=_as_list))
    table = base.pop("sweep", None)
    if not table or not isinstance(table, dict):
        raise InputError(
            'there is nothing to sweep. Add [sweep] with "protocol.rounds" = [10, 20].'
        )
    base, table = _flat(base), _lowered(table)
    named, tune = table.pop("variant", {"": {}}), table.pop("tune", None)
    if not (named and isinstance(named, dict) and all(isinstance(v, dict) for v in named.values())):
        raise InputError("sweep.variant should hold tables. Write [sweep.variant.NAME] above each.")
    for key in base:
        if key.partition(".")[0] not in ("format", "counterexample") and key not in _KEYS:
            raise _unknown(key)
    grid = Grid(
        base=base,
        shared=_axes(table, base),
        variants={name: _axes(_lowered(keys), base) for name, keys in named.items()},
    )
    if tune is not None:
        if not isinstance(tune, dict):
            raise InputError("sweep.tune should be a table. Write [sweep.tune] above its keys.")
        if unknown := _lowered(tune).keys() - Tune.model_fields.keys():
            raise InputError(f"unknown key sweep.tune.{min(unknown)}. It takes keys and trials.")
        _adopt(grid, parse_section(Tune, tune, "in [sweep.tune], "))
    runs = sum(
        count(axes := grid.reported(name)) + count(axes | {"seed": [0]}) * grid.trials
        for name in grid.variants
    )
    if runs > MOST_RUNS:
        raise InputError(f"the sweep has {runs:,} runs, over the limit of {MOST_RUNS:,}; split it.")
    return grid


def _adopt(grid: Grid, tune: Tune) -> None:
    """Every variant gets the same number of trials, or a comparison of them would be unfair."""
    grid.tuned = list(dict.fromkeys(_full_key(_lower(key), grid.base) for key in tune.keys))
    for key in grid.tuned:
        if key not in grid.swept or key in ("seed", "data.split_seed", "data.validation_fraction"):
            cure = "Remove it" if key in grid.swept else "Give it a list of values under [sweep]"
            raise InputError(f"sweep.tune cannot choose {key}. {cure}.")
    choices = {name: count(grid.axes(name)) // count(grid.reported(name)) for name in grid.variants}
    poorest = min(choices, key=choices.__getitem__)
    if choices[poorest] == 1 < max(choices.values()):
        raise InputError(
            f"{poorest} has nothing to tune, and every variant gets the same number of trials. "
            "Tune a shared key too, such as protocol.clip_norm, or remove [sweep.tune] to compare "
            "all the values."
        )
    grid.trials = tune.trials or choices[poorest]
    if grid.trials > choices[poorest]:
        raise InputError(
            f"sweep.tune.trials is {grid.trials}, but {poorest or 'the sweep'} has only "
            f"{choices[poorest]} settings to try. Lower it, or list more values."
        )
    if any(key.startswith("data.") for key in [*grid.base, *grid.swept]):
        if not grid.base.get("data.validation_fraction"):
            raise InputError("tuning needs rows of its own. Set data.validation_fraction = 0.1.")
        # Under another split, the rows that were tuned on could be test rows.
        grid.base.setdefault("data.split_seed", grid.base.get("seed", 0))


def _named(value: Any) -> Any:
    """With the name of each algorithm or list of quantities in its place."""
    value = named(value)
    if isinstance(value, Mapping):
        return {key: _named(inner) for key, inner in value.items()}
    return list(map(_named, value)) if isinstance(value, list | tuple) else value


def _as_list(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"a {type(value).__name__} cannot be part of a config. Give plain values.")


def _once(pairs: Iterable[tuple[str, Any]]) -> Values:
    values: Values = {}
    for key, value in pairs:
        if key in values:
            raise InputError(f"{key} is given twice. Keep one.")
        values[key] = value
    return values


def _lower(key: str) -> str:
    """But for the name of an algorithm's argument."""
    inner = _INNER.fullmatch(key.strip())
    if inner and inner[1].lower().endswith("algorithm_options"):
        return f"{inner[1].lower()}.{inner[2]}"
    return key.strip().lower()


def _lowered(table: Mapping[str, Any]) -> Values:
    return _once((_lower(key), value) for key, value in table.items())


def _flat(tables: Values, only_inner: bool = False) -> Values:
    def pairs() -> Iterator[tuple[str, Any]]:
        for name, value in tables.items():
            if isinstance(value, dict) and (not only_inner or _INNER.fullmatch(f"{name}.key")):
                yield from ((_lower(f"{name}.{k.strip()}"), inner) for k, inner in value.items())
            else:
                yield name, value

    return _once(pairs())


def _axes(table: Values, base: Values) -> Axes:
    axes = _once(
        (_full_key(key, base), values if isinstance(values, list) else [values])
        for key, values in _flat(_flat(table), only_inner=True).items()
    )
    for key, values in axes.items():
        spelt = {v if isinstance(v, int | float) else json.dumps(v).lower() for v in values}
        if not values or len(spelt) < len(values):
            raise InputError(f"sweep lists {'a value twice' if values else 'no value'} for {key}.")
    return axes


def _full_key(key: str, base: Values) -> str:
    """A key may leave out its table."""
    if inner := _INNER.fullmatch(key):
        return f"{_full_key(inner[1], base)}.{inner[2]}"
    unused = "data." if any(name.startswith("objective.") for name in base) else "objective."
    for name in _KEYS:
        if name == key or (name.endswith(f".{key}") and not name.startswith(unused)):
            return name
    raise _unknown(key)


def _unknown(dotted: str) -> InputError:
    table, _, key = dotted.rpartition(".")
    by_name = {name.rpartition(".")[2]: name for name in _KEYS if name.startswith(table)}
    close = difflib.get_close_matches(key, by_name, n=1)
    cure = f"Did you mean {by_name[close[0]]}?" if close else "See docs/configuration.md."
    return InputError(f"unknown key {dotted}. {cure}")

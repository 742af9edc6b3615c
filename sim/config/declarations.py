"""Refusals that end in the keys to declare, written for a config or for a call of `train`."""

import tomllib
from collections.abc import Mapping
from typing import Any

import tomli_w

from fedbound.sim.errors import Undeclared


def undeclared(reason: str, **tables: Mapping[str, Any]) -> Undeclared:
    """Return a refusal that gives the reason, and then each table's keys as lines of TOML."""
    lines = [" ".join(reason.splitlines())]
    for name, keys in tables.items():
        lines += [f"[{name}]"] * bool(keys) + [_line(*pair) for pair in keys.items()]
    return Undeclared("\n".join(lines))


def as_arguments(refusal: Undeclared) -> Undeclared:
    """Return the same refusal, with its keys written as Python's keyword arguments."""
    reason, _, lines = str(refusal).partition("\n")
    keys = (pair for table in tomllib.loads(lines).values() for pair in table.items())
    return Undeclared("\n".join([reason, *(f"{key}={value!r}," for key, value in keys)]))


def _line(key: str, value: Any) -> str:
    """tomli-w would give each item of a list a line of its own."""
    return tomli_w.dumps({key: 0}).removesuffix("0\n") + _inline(value)


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_line(*pair) for pair in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").strip()

"""Which algorithm a claim is about."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fedbound.sim.algorithm.rules import Algorithm
from fedbound.sim.config.file import parse_section, placed
from fedbound.sim.config.options import Options
from fedbound.sim.errors import InputError
from fedbound.theory.setting import Setting

AnyAlgorithm = Algorithm | str | Mapping[str, Any]
PLAIN = "DP-FedAvg"


class Subject(NamedTuple):
    options: Options = Options()
    name: str = ""  # as a run's summary has it

    def failure(self, other: str) -> str | None:
        if self.name == other:
            return None
        return f"it is about {self.name or PLAIN}, and this is {other or PLAIN}"

    def peak(self, key: str) -> float:
        """The largest factor of a step size's schedule."""
        schedule = getattr(self.options, f"{key}_schedule")
        return schedule.peak if schedule else 1

    def at_peak(self, s: Setting) -> Setting:
        """With the largest steps that the schedules take, which a step limit must allow."""
        if not self.name:
            return s
        local, server = self.peak("local_lr"), self.peak("server_lr")
        return replace(s, eta_l=s.eta_l * local, eta_g=s.eta_g * server)


def subject_of(algorithm: AnyAlgorithm | None, folder: Path = Path()) -> Subject:
    """From a value, `file.py:name` (relative to `folder`), or a dict of [protocol]'s options."""
    if algorithm is None:
        return Subject()
    keys = algorithm if isinstance(algorithm, Mapping) else {"algorithm": algorithm}
    if unknown := {str(key).strip().lower() for key in keys} - Options.model_fields.keys():
        known = ", ".join(Options.model_fields)
        raise InputError(f"{min(unknown)} does not choose an algorithm. These keys do: {known}.")

    from fedbound.sim.config.assemble import loaded, name_of  # it imports torch

    options = loaded(placed(parse_section(Options, keys), folder))
    return Subject(options, name_of(options))

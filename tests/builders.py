"""Small configs and runs for the tests."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from typer.testing import CliRunner

import fedbound
from fedbound._cli import app
from fedbound.sim.config.file import parse_config
from fedbound.sim.config.run import Config, Objective
from fedbound.sim.measure.quantities import Detail
from fedbound.sim.measure.simulation import prepare, simulate
from fedbound.sim.problems.build import build_problem

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "examples" / "digits.toml"
CLAIMS = fedbound.LEDGER
EVERYTHING = Detail.STEPS | Detail.OBJECTIVE | Detail.POPULATION | Detail.PATH | Detail.CAUSES


def _tables(top, protocol, keys):
    for key, value in keys.items():
        if key in Config.model_fields:
            top[key] = value
        elif key in Objective.model_fields and "objective" in top:
            top["objective"][key] = value
        else:
            protocol[key] = value
    return {"dtype": "float64", "device": "cpu", **top, "protocol": protocol}


def separable(weights=((1,),), **keys):
    """A config's tables: Huber clients, all taking one exact step without noise, unless changed."""
    protocol = {"rounds": 1, "cohort_size": len(weights), "sampling": "fixed"}
    protocol |= {"local_lr": 1, "clip_norm": 1, "noise_multiplier": 0}
    objective = {"shape": "huber", "weights": [list(row) for row in weights]}
    return _tables({"objective": objective}, protocol, keys)


def digits(clients=6, partition="iid", **keys):
    protocol = {"rounds": 2, "cohort_size": 3, "local_steps": 2, "batch_size": 4}
    protocol |= {"local_lr": 0.05, "clip_norm": 0.1, "noise_multiplier": 1}
    data = {"source": "digits", "clients": clients, "partition": partition}
    return _tables({"data": data}, protocol, keys)


def prepared(tables, **given):
    config = parse_config(tables)
    return prepare(config, build_problem(config, **given))


def watched(run, t=0, x=None):
    """A round in one block, with its cohort and all that the block held."""
    parts, cohort = [], run.draws.cohort(t)
    run = replace(run, clients_at_once=10**9)
    round_ = run.round(t, run.start() if x is None else x, cohort, parts.append, keep_path=True)
    return SimpleNamespace(
        **round_._asdict(), cohort=cohort, part=parts[0], updates=parts[0].updates
    )


def first_round(tables, **given):
    return watched(prepared(tables, **given))


def records(tables, detail=EVERYTHING, **given):
    return list(simulate(prepared(tables, **given), lambda _: detail))


def in_memory(**keys):
    """A config's tables for rows, and perhaps a module, that are given beside it."""
    return digits(**keys) | {
        "data": {"source": "<rows>", "test_fraction": 0},
        "seed": keys.get("seed", 0),
    }


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def command(*arguments):
    return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)


def assert_refused(result, *phrases):
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert [phrase for phrase in phrases if phrase not in line] == []

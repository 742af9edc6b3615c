"""A run folder's tables as evidence: a stretch of rounds, or the whole run column by column."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fedbound.checks.judging.derived import NAMES, Makers, of_terms, row_of
from fedbound.checks.judging.evidence import Evidence, setting_of
from fedbound.checks.judging.lazy import Lazy
from fedbound.sim.algorithm.problem import Constants
from fedbound.sim.algorithm.rules import UPDATE
from fedbound.sim.config.assemble import method_of
from fedbound.sim.errors import InputError
from fedbound.sim.functions.shapes import SHAPES
from fedbound.sim.measure.catalogue import OF_OPTIMUM
from fedbound.sim.measure.curves import CURVES
from fedbound.sim.measure.for_proofs import UNSTORED
from fedbound.sim.measure.quantity import TABLES, scheduled_detail
from fedbound.sim.problems.hull import PRECISION
from fedbound.sim.problems.minimum import minimum_of
from fedbound.sim.problems.terms import terms_of
from fedbound.sim.store.folder import RunFolder
from fedbound.sim.store.stored_tables import StoredTables
from fedbound.theory.setting import Setting


def proven_setting(run: RunFolder) -> Setting:
    """The run in the paper's symbols, with its proven constants."""
    summary = run.summary
    constants = {known.name: summary.constants.get(known.name) for known in fields(Constants)}
    sizes = summary.clients, summary.parameters, summary.kept_share
    setting = setting_of(run.config, *sizes, constants, summary.algorithm, _derived(run))
    return replace(setting, T=len(run.tables.rounds))


def _derived(run: RunFolder) -> Makers:
    """ε is the run's own, and so includes whatever it released before its first round."""
    config, summary = run.config, run.summary

    def first(column: str) -> float:
        rows = next(run.tables.stretches()).frame("rounds")
        known = config.measure_every and column in rows
        return rows[column][rows["round"] == 0].max() if known else math.nan

    floor = summary.constants.get("f_star")
    found: dict[str, Any] = {
        "epsilon": lambda: math.inf if summary.epsilon is None else summary.epsilon,
        "start_gap": lambda: math.inf if floor is None else first("loss") - floor,
        "start_distance": lambda: first("distance"),
    }
    if (spec := config.objective) is not None and spec.shape in SHAPES:
        terms = cache(lambda: terms_of(spec, config.seed, config.dtype))
        makers = cache(lambda: row_of(of_terms(terms(), lambda: minimum_of(terms())), 0))
        found |= {name: lambda name=name: makers()[name]() for name in NAMES if name != "epsilon"}
    return found


def measured_rows(run: RunFolder, rounds: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the measured rounds' rows, from `rounds` or else the run's whole table of rounds.

    Only these may be set against the theory. Other rounds can have a loss and a gradient norm too,
    but those may be estimates from a sample.
    """
    rows = (run.rounds if rounds is None else rounds).dropna(subset="grad_norm")
    every = run.config.measure_every
    return rows[rows["round"] % every == 0] if every else rows.iloc[:0]


def stored_evidence(run: RunFolder, setting: Setting | None = None) -> Evidence:
    """All the rounds, by default under the proven constants. A quantity is read when asked for."""
    return _evidence(run, setting or proven_setting(run), run.tables, _width(run))


def stretches(run: RunFolder, setting: Setting) -> Iterator[Evidence]:
    """The same, for one stretch of rounds after another."""
    width = _width(run)
    return (_evidence(run, setting, tables, width) for tables in run.tables.stretches())


def with_estimates(run: RunFolder, proven: Setting) -> Setting | None:
    """For a network, constants from the largest values seen. They can refute nothing."""
    if run.config.data is None or run.summary.constants.get("L") is not None:
        return None
    gradient = secant = np.nan
    for tables in run.tables.stretches():
        rounds = tables.frame("rounds", ["grad_change", "step_norm"])
        gradient = np.fmax(gradient, tables.frame("clients", ["max_grad_norm"]).max_grad_norm.max())
        secant = np.fmax(secant, (rounds["grad_change"] / rounds["step_norm"]).max())
    estimates = {
        "G": gradient,
        "sigma_l": 0.0 if _exact_gradients(run) else gradient,
        "sigma_g": 2 * gradient,
        "L": secant,
        "L_f": secant,
        "H": secant * proven.d,
    }
    known = {name: float(value) for name, value in estimates.items() if np.isfinite(value)}
    return replace(proven, **known)  # type: ignore[arg-type]


def _exact_gradients(run: RunFolder) -> bool:
    if run.summary.stochastic is not None:
        return not run.summary.stochastic
    if run.config.objective is not None:
        return not any(run.config.objective.gradient_noise or [])
    return run.config.protocol.batch_size is None


def _width(run: RunFolder) -> int:
    """The largest cohort."""
    sizes = (part.arrow("rounds", ["round", "cohort_size"]) for part in run.tables.stretches())
    return max(int(part["cohort_size"].to_numpy().max(initial=1)) for part in sizes)


def _evidence(run: RunFolder, setting: Setting, tables: StoredTables, width: int) -> Evidence:
    config, summary = run.config, run.summary
    detail_at, declared = scheduled_detail(config), UNSTORED | summary.declared
    absent = {"noise_error"} if config.protocol.noise_adder == "server" else set()
    if summary.constants.get("zeta_star") is None:  # x* is not known
        absent |= set(OF_OPTIMUM)
    stored = {
        name: quantity.table
        for name, quantity in declared.items()
        if quantity.detail in detail_at(0) and name not in absent
        if name in tables.schemas[quantity.table].names
    }
    parts = list(tables.stretches())
    only = _Stretch(run, tables, width) if len(parts) == 1 else None

    def column(table: str, name: str, empty: Any) -> NDArray[Any]:
        if only is not None:
            return only.array(table, name, None, empty)
        each = (_Stretch(run, part, width).array(table, name, [name], empty) for part in parts)
        return np.concatenate(list(each), 1)

    measured = np.array([bool(detail_at(t)) for t in tables.rounds])

    def values(name: str) -> NDArray[Any]:
        """A point of the curves outside a measured round may be an estimate, so it is hidden."""
        found = column(stored[name], name, np.nan)
        return np.where(measured[:, None, None], found, np.nan) if name in CURVES else found

    clients = column("clients", "client", np.min_scalar_type(-summary.clients).type(-1))[..., 0]
    cohorts = config.protocol.sampler
    in_order = cohorts == "cyclic" or (cohorts == "turns" and not summary.named_clients)
    certain = in_order or (setting.P == setting.N and cohorts != "replacement")
    states = (config.objective and config.objective.states) or {}
    return Evidence(
        setting=setting,
        values=Lazy(stored, values),
        declared=declared,
        noised=bool(setting.sigma or summary.not_private),
        present=clients[..., None] >= 0,
        measured_rounds=measured,
        weights=np.ones(config.replicates),
        blocks=config.replicates,
        enumerated=certain and _exact_gradients(run),
        rules_draw=bool(config.protocol.algorithm and summary.stochastic),
        correlated=config.protocol.correlated,
        dtype=config.dtype,
        # A check never runs the file of a user's algorithm.
        release=None if config.protocol.algorithm else method_of(config.protocol).releases[UPDATE],
        precision=PRECISION if config.objective and config.objective.shape == "hull" else 0,
        clients=clients.clip(min=0, out=clients),
        stated_size=max((_longest(name, value) for name, value in states.items()), default=0),
    )


def _longest(name: str, state: Any) -> float:
    """Return the length of a first state of the server, or of the longest of the clients'."""
    rows = state if name.startswith("client_") and isinstance(state, list) else [state]
    return max((float(np.linalg.norm(row)) for row in rows), default=0)


class _Stretch:
    """Where each row belongs in [replicate, round, slot, step]. Slots are in the clients' order."""

    def __init__(self, run: RunFolder, tables: StoredTables, width: int):
        self._run, self._tables, self._width = run, tables, width
        self._read: dict[str, tuple[pa.Table, NDArray[np.int64]]] = {}

    def array(self, table: str, name: str, columns: Sequence[str] | None, empty: Any) -> Any:
        """A column, with `empty` where there is no row. It is read with the other `columns`."""
        axes, config = TABLES[table], self._run.config
        steps = config.protocol.local_steps if "step" in axes else 1
        width = self._width if "client" in axes else 1
        if table not in self._read:
            rows = self._tables.arrow(table, columns and ["replicate", "round", *axes, *columns])
            places = self._cells(rows) * width + (self._slots(rows) if "client" in axes else 0)
            self._read[table] = rows, places * steps + (rows["step"].to_numpy() if steps > 1 else 0)
        rows, places = self._read[table]
        array = np.full((config.replicates, len(self._tables.rounds), width, steps), empty)
        array.reshape(-1)[places] = rows[name].to_numpy()
        return array

    def _cells(self, rows: pa.Table) -> NDArray[np.int64]:
        rounds = self._tables.rounds
        return rows["replicate"].to_numpy() * len(rounds) + rows["round"].to_numpy() - rounds.start

    @cached_property
    def _members(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """The clients that occur; a sorted key for each member of each cohort; and its slot."""
        rows = self._tables.arrow("clients", ["replicate", "round", "client"])
        known, ranks = np.unique(rows["client"].to_numpy(), return_inverse=True)
        keys = np.sort(self._cells(rows) * len(known) + ranks)
        cells = keys // max(1, len(known))
        return known, keys, np.arange(len(keys)) - cells.searchsorted(cells)

    def _slots(self, rows: pa.Table) -> NDArray[np.int64]:
        (known, keys, slots), clients = self._members, rows["client"].to_numpy()
        ranks = known.searchsorted(clients)
        own = self._cells(rows) * len(known) + ranks
        places = keys.searchsorted(own)
        found = known.take(ranks, mode="clip"), keys.take(places, mode="clip")
        if (found[0] != clients).any() or (found[1] != own).any() or (np.diff(keys) == 0).any():
            raise InputError(f"{self._run.path}: the tables' clients do not match. Restore them.")
        return slots[places]

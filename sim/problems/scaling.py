"""Scaling a table and filling its gaps, by statistics that the run pays for."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fedbound.sim.algorithm.draws import Purpose, generator
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.config.data import Data
from fedbound.sim.config.declarations import undeclared
from fedbound.sim.config.run import Config, Model
from fedbound.sim.data import budget
from fedbound.sim.data.bounds import (
    are_near_one,
    declared_bounds,
    percentiles,
    round_ranges,
    typical_rows,
)
from fedbound.sim.data.curator import Array, Curator
from fedbound.sim.data.federation import Federation
from fedbound.sim.data.packed import largest_sizes, measured, without_gaps
from fedbound.sim.data.preprocessing import Scaling, Statistics, numeric_places
from fedbound.sim.data.sizes import USUAL_SIZES
from fedbound.sim.data.source import Flags, Integers, listed, quoted
from fedbound.sim.data.statistics import Estimate, by_columns, estimate
from fedbound.sim.errors import InputError

_CRUSHED = 0.2  # a column is lost if scaling leaves it less than this share of its due range


def scaled(
    config: Config, data: Federation, earlier: Statistics | None
) -> tuple[Federation, Statistics | None]:
    """Return the data, scaled and filled as the config asks, and the statistics that did it.

    `earlier` are a stored run's. To draw them again would spend their cost again.
    """
    users = data.survey.clients if data.survey else len(data.counts)
    statistics = earlier or statistics_for(config, data, users)
    if (
        earlier
        and earlier.features.places != numeric_places(data.columns, data.features.shape[1])[0]
    ):
        raise InputError("the data has other columns than the stored run had. Restore it.")
    if statistics is None:
        return _with_zeros_for_gaps(data), None
    data = data.with_features(statistics.features.applied_to_features).with_notes(*statistics.notes)
    return data.with_labels(statistics.label.applied) if statistics.label else data, statistics


def _with_zeros_for_gaps(data: Federation) -> Federation:
    """Fill the gaps of a table that has no statistics, and so no means to fill them with."""
    places = numeric_places(data.columns, 0)[0]
    if not (places and any(np.isnan(measured(rows, places)).any() for rows in data.all_features)):
        return data
    return data.with_features(without_gaps).with_notes(
        "Warning: filled the gaps with 0, since the features are not scaled. For each column's "
        'private mean, set data.missing = "impute".'
    )


class _Columns(NamedTuple):
    """The numeric features and, if it is scaled too, the label after them."""

    places: list[int]  # of the features in a row
    names: list[str]
    values: Array  # [rows, names]
    typical: Integers  # some of those rows, in which users weigh the same

    @classmethod
    def of(cls, data: Federation, with_label: bool) -> "_Columns":
        if data.features.ndim != 2:
            raise InputError(
                f"data.scale and data.missing are for flat rows, and these have the shape "
                f"{data.features.shape[1:]}. Remove both keys, and scale by public constants."
            )
        places, names = numeric_places(data.columns, data.features.shape[1])
        values = measured(data.features, places).astype(np.float64, copy=False)
        if with_label:
            values = np.column_stack([values, data.labels.reshape(len(values), -1)])
            names += [data.label_name] * data.classes
        return cls(places, names, values, typical_rows(data.owners))


def may_scale(config: Config, data: Federation) -> bool:
    """Whether the run standardises its features. A simulation may yet find no need to."""
    assert config.data is not None
    if data.survey is not None:
        return data.survey.scales
    return budget.may_scale(config.data, config.model or Model(), data.is_raw)


def statistics_for(config: Config, data: Federation, users: int) -> Statistics | None:
    """Draw the statistics that scale the data and fill its gaps, or return None if it needs none.

    `users` is N as the run states it. Only a forecast has far more than the data.
    """
    spec, survey, scales = config.data, data.survey, may_scale(config, data)
    assert spec is not None
    if not scales and spec.missing != "impute":
        return None
    # A user's own loss may mean anything by the label's units.
    with_label = scales and not data.class_names and (config.model or Model()).loss is None
    columns = _Columns.of(data, with_label)
    if not columns.names:
        return None
    bounds, root = declared_bounds(spec, columns.names), math.sqrt(len(columns.names))
    if survey is not None:
        assert survey.noise_multiplier is not None
        sigma, present = survey.noise_multiplier, users
        noise = sigma / math.sqrt(survey.statistics_share)
    else:
        sigma, present = _simulated_noise(config, users, root), len(data.counts)
        noise = sigma * (present / users)
    enough = present >= budget.SCARCE * noise * root
    # As a private run would, a simulation leaves the features alone if it can. If it cannot, it
    # reads the exact statistics, where a private run would be refused.
    lenient = survey is None and scales and spec.scale == "auto" and spec.statistics_noise is None
    if lenient and not (enough or spec.bounds) and are_near_one(columns.values[columns.typical]):
        unscaled = {"data": spec.model_copy(update={"scale": "none"})}
        return statistics_for(config.model_copy(update=unscaled), data, users)
    # The key of secret noise is dropped: a resumed run reads the statistics, and draws none.
    place = 0, Purpose.STATISTICS
    rng = Secret().generator(*place) if config.secret else generator(config.seed, *place)
    estimated = partial(estimate, columns.values, data.counts, bounds, users=present)
    found = estimated(Curator(noise, rng), narrow=enough)
    lost, labels = _lost(columns, found, bounds) & scales, slice(len(columns.places), None)
    lost[labels] |= ~found.varies[0, labels]
    scarce = np.isnan(bounds).any() and not enough
    if lenient and (lost.any() or scarce):
        found, sigma, scarce = estimated(Curator(0, rng), narrow=True), 0.0, False
    elif lost[labels].any() or (survey is not None and lost.any()):
        raise _too_noisy(columns, np.flatnonzero(lost), spec)
    notes = [*_account(scales, spec, columns, found, sigma)]
    if scarce:
        notes.append(
            f"Warning: {users:,} users are too few to find the columns' sizes reliably at this "
            "noise. Give their public ranges in data.bounds, or allow a larger ε."
        )
    features, label = _scalings(columns, found, scales)
    return Statistics(noise_multiplier=sigma, features=features, label=label, notes=notes)


def _scalings(columns: _Columns, found: Estimate, scales: bool) -> tuple[Scaling, Scaling | None]:
    """How to treat the features, and the label if it is among the columns."""
    places, count = columns.places, len(columns.places)
    if not scales:
        return Scaling(places=places, mean=np.where(found.located, found.mean, 0)[0].tolist()), None
    low, high, mean, spread = (each[0, :count].tolist() for each in found[:4])
    features = Scaling(places=places, mean=mean, spread=spread, low=low, high=high)
    if not (labels := len(columns.names) - count):
        return features, None
    # All the label's numbers get one spread, so that the loss weighs them as before.
    spread = [math.sqrt(np.mean(found.spread[0, count:] ** 2))] * labels
    return features, Scaling(places=[*range(labels)], mean=[*found.mean[0, count:]], spread=spread)


def _simulated_noise(config: Config, users: int, root: float) -> float:
    assert config.data is not None
    if config.data.statistics_noise is not None:
        return config.data.statistics_noise
    return budget.usual_noise(config.protocol, users, users / (budget.AMPLE * root))


def _lost(columns: _Columns, found: Estimate, bounds: Array) -> Flags:
    """Which columns vary among most users, and would hardly do so once they are scaled.

    This reads the raw rows, so it may only cause a refusal.
    """

    def crushed(values: Array, bounds: Array, low: Array, high: Array, spread: Array) -> Flags:
        rows = values[columns.typical]
        within = np.where(np.isnan(rows), np.nan, np.fmin(np.fmax(rows, bounds[0]), bounds[1]))
        ends = percentiles(within, 10, 90)
        with warnings.catch_warnings(action="ignore"):
            due = np.ptp(ends, 0) / np.nanstd(within, 0)
        left = np.ptp(ends.clip(low, high), 0) / spread[0]
        return (np.isnan(rows).mean(0) < 0.5) & (left < _CRUSHED * due)

    return by_columns(crushed, columns.values, bounds, found.low, found.high, found.spread, axis=0)


def _too_noisy(columns: _Columns, lost: Integers, spec: Data) -> InputError:
    names = [columns.names[k] for k in lost]
    what = listed(names) if lost[-1] < len(columns.places) else "the label"
    ranges = round_ranges(names, columns.values[np.ix_(columns.typical, lost)])
    return undeclared(
        f"the spread of {what} does not show through the statistics' noise. Allow a larger ε, or "
        "give close public ranges in data.bounds. Going by the rows, they would be:",
        data={"bounds": (spec.bounds or {}) | ranges},
    )


def _account(
    scales: bool, spec: Data, columns: _Columns, found: Estimate, sigma: float
) -> Iterator[str]:
    """What was done, in words. They are published, so they tell only what the noise let through."""
    under = f"statistics with a noise multiplier of {sigma:g}" if sigma else "exact statistics"
    done = ["standardised"] * scales + ["imputed"] * (spec.missing == "impute")
    yield f"{' and '.join(done).capitalize()} {len(columns.places):,} numeric features, by {under}."
    if len(columns.names) > len(columns.places):
        yield "Standardised the label too. The training loss is in those units, and no other is."
    seen = found.varies if scales else found.located
    if sigma and (unseen := [columns.names[k] for k in np.flatnonzero(~seen)]):
        outcome = "Each keeps at most the side on which a value lies" if scales else "Gaps get 0"
        yield (
            f"Too few users' values stood out from the noise in {listed(unseen)}. {outcome}; "
            "give data.bounds for more."
        )


def warning_on_scales(data: Federation, model: Model) -> Iterator[str]:
    """From the raw rows, so it is a note for the run's owner and no part of a release."""
    if data.features.ndim != 2 or (model.is_own and not data.columns):
        return
    largest = largest_sizes(data.features)
    names = data.feature_names or [str(k) for k in range(len(largest))]
    named = dict(zip(names, largest, strict=True))
    sizes = {name: size for name, size in named.items() if size > 0}
    if not data.class_names:
        sizes[data.label_name] = np.abs(data.labels).max()
    if not sizes:
        return
    least, most = (pick(sizes, key=sizes.__getitem__) for pick in (min, max))
    faint = sizes[least if data.columns else most] < USUAL_SIZES[0]  # flat images have dim edges
    if faint or sizes[most] > USUAL_SIZES[1]:
        yield (
            f"Warning: the columns' sizes run from {sizes[least]:.3g} ({quoted(least)}) to "
            f"{sizes[most]:.3g} ({quoted(most)}), and training is poor unless all are near 1. "
            'Set data.scale = "private".'
        )

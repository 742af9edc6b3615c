"""The sharper theorem on a run, in three forms: from explaining the run to predicting it."""

import math
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from fedbound import theory
from fedbound.analysis.diagnosis.curvature import curvature
from fedbound.analysis.diagnosis.predictions import estimated
from fedbound.checks.judging.stored import measured_rows
from fedbound.sim.store.folder import RunFolder

_FEWEST_MEASURED = 10  # rounds
_MEASURED = theory.SMOOTH, theory.SHARP_STEP
_BOUNDED = *_MEASURED, theory.BOUNDED_BELOW
_ASSUMED = {
    "explained": _MEASURED,
    "without_last_loss": _BOUNDED,
    "apriori": (*_BOUNDED, theory.BOUNDED_GRADIENT, theory.MAGNITUDE_SCORE),
}


class Sharp(NamedTuple):
    table: pd.DataFrame  # for each prefix: `round`, `observed`, and each form that applies
    terms: dict[str, float]  # of `explained`, over the whole run
    unmet: dict[str, str]  # why each other form does not apply


def too_sparse(run: RunFolder) -> str:
    """Return why the measured rounds cannot stand for a mean over the run, or "" if they can.

    The first round is always measured, and has the largest gradient. Among a few it would outweigh
    the rest, and make a true bound look broken.
    """
    measured, rounds = measured_rows(run)["round"].nunique(), len(run.tables.rounds)
    if measured >= min(_FEWEST_MEASURED, rounds / 2):
        return ""
    return (
        f"The bounds are on a mean over all {rounds:,} rounds, and only {measured} of them "
        "measured every client. To draw them, set measure_every = 1."
    )


def sharp(run: RunFolder, s: theory.Setting) -> Sharp:
    """Expectations are means over the replicates, and over the rounds that were measured.

    A network takes the curvature that the run met, and so has no a-priori form.
    """
    rounds = measured_rows(run)
    if rounds.empty:
        return Sharp(pd.DataFrame(), {}, dict.fromkeys(_ASSUMED, "needs measure_every ≥ 1"))
    if estimated(run):
        met = curvature(rounds, s)
        s = replace(s, L=met.L_f, L_f=met.L_f, H=met.H)
    unmet = {
        form: why
        for form, conditions in _ASSUMED.items()
        if (why := next(filter(None, (c.failure(s) for c in conditions)), None))
    }
    if estimated(run):
        unmet["apriori"] = "needs proven constants"
    each = rounds.assign(observed=rounds["grad_norm"] ** 2).groupby("round").mean()
    means, first = (
        each[["observed", "bias_sq", "variance"]].expanding().mean(),
        each["loss"].iloc[0],
    )
    prefixes = replace(s, T=each.index.to_series() + 1)

    def measured(last_loss: pd.Series | float) -> theory.Terms:
        return theory.theorem2_sharp(
            prefixes, loss_drop=first - last_loss, **means[["bias_sq", "variance"]]
        )

    forms = {
        "explained": lambda: measured(each["next_loss"]),
        "without_last_loss": lambda: measured(s.f_star),
        "apriori": lambda: theory.theorem2_sharp_apriori(prefixes, first_loss=first),
    }
    found = {form: terms() for form, terms in forms.items() if form not in unmet}
    table = means[["observed"]].assign(**{form: terms.total for form, terms in found.items()})
    unmet |= {form: "overflows" for form in found if not math.isfinite(table[form].iloc[-1])}
    terms = pd.DataFrame(found.get("explained", {}), each.index).iloc[-1].to_dict()
    return Sharp(table.drop(columns=[*unmet], errors="ignore").reset_index(), terms, unmet)

"""The figure of a search's privacy claims: audited against claimed ε."""

import numpy as np
import pandas as pd

from fedbound.analysis.figures.illustration import Illustration
from fedbound.analysis.figures.plotting import (
    BLUE,
    GREEN,
    GREY,
    PURPLE,
    RED,
    literal,
    two_panels,
)
from fedbound.checks.judging.results import AUDITED_DELTA, Result


def audited_claims(results: list[Result]) -> Illustration | None:
    """The privacy claims of a search, if it had any."""
    audited = [result for result in results if result.curve]
    if not audited:
        return None
    colors = [BLUE, RED, GREEN, PURPLE]
    with two_panels() as (figure, left, right):
        for k, result in enumerate(audited):
            style = {"color": colors[k % 4], "marker": "X" if result.verdict == "refuted" else "o"}
            claimed, proven = np.reshape(result.epsilons, (-1, 2)).T
            name = literal(result.id)
            left.plot(claimed, proven, label=name, ls="", mec="white", mew=0.5, **style)
            alarms = [point.false_alarms for point in result.curve]
            excess = [point.hits - point.allowed for point in result.curve]
            right.plot(alarms, excess, ms=4, **style)
        ticks = [0, 0.5, 1, 2, 5, 10, 20]
        left.plot(ticks, ticks, color=GREY, lw=1)
        for scale in left.set_xscale, left.set_yscale:
            scale("function", functions=(np.arcsinh, np.sinh))
        left.set(xticks=ticks, yticks=ticks)
        left.set(title=f"Audited against claimed ε, at δ = {AUDITED_DELTA:g}")
        left.set(xlabel="claimed ε", ylabel="audited ε, at least")
        right.axhline(0, color=GREY, lw=1)
        right.set(title="The strongest attack on each claim", xlabel="false-alarm rate, at most")
        right.set(ylabel="hit rate, less what the claim allows")
    caption = (
        "Each point on the left is a small run, attacked with and without a planted user. Anything "
        "above a grey line refutes its claim. The right panel tests every δ at once, so it can "
        "show a violation that the left does not."
    )
    return Illustration("Privacy claims under attack", figure, caption, data=_attacks(audited))


def _attacks(audited: list[Result]) -> pd.DataFrame:
    runs = [
        {"claim": result.id, "panel": "left", "claimed ε": claimed, "audited ε": proven}
        for result in audited
        for claimed, proven in result.epsilons
    ]
    points = [
        {"claim": result.id, "panel": "right", **point.model_dump()}
        for result in audited
        for point in result.curve
    ]
    return pd.DataFrame(runs + points)

"""Figures of a run's privacy: ε by round, an audit, and Theorem 1's constant."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from fedbound import theory
from fedbound.analysis import wording
from fedbound.analysis.figures.illustration import Illustration
from fedbound.analysis.figures.plotting import (
    BLUE,
    GREEN,
    ORANGE,
    RED,
    by_round,
    two_panels,
)
from fedbound.checks.privacy.audit.release import audit_release, gaussian
from fedbound.checks.privacy.audit.result import Audit
from fedbound.checks.privacy.audit.simulated import simulator_targets
from fedbound.sim.errors import InputError
from fedbound.sim.store.folder import RunFolder
from fedbound.theory.papers.blur_lus.privacy import theorem1_c2
from fedbound.theory.privacy.accounting import Mechanism
from fedbound.theory.privacy.calibration import noise_curve
from fedbound.theory.privacy.tradeoff import least_epsilon

_AUDIT_TRIALS = 50_000
_cached_noise_curve = cache(noise_curve)


def run_privacy(run: RunFolder, s: theory.Setting) -> list[Illustration]:
    if not s.sigma:
        return [Illustration("Privacy", None, "The run adds no noise, and is not private.")]
    if why := run.summary.not_private:
        return [Illustration("Privacy", None, f"The run is not private, since {why}.")]
    if s.algorithm:
        return [_spent(run, s)]
    return [_spent(run, s), _theorem1(run, s)._replace(folded=run.config.on_own_data)]


def spending(run: RunFolder) -> str:
    """The run's guarantee. An unfinished run has one only for the rounds that it stored."""
    summary = run.summary
    if summary.rounds_done:
        return wording.privacy(summary)
    stored = run.rounds["epsilon"].max()
    if not math.isfinite(stored):
        return "not private"
    text = wording.guarantee(stored, summary.delta, summary.adjacency, summary.accountant)
    return f"{text} in its stored rounds"


@cache
def _audit(clip_norm: float, sigma: float, delta: float) -> Audit | None:
    try:
        return audit_release(simulator_targets(clip_norm, sigma, 0), sigma, delta, _AUDIT_TRIALS)
    except InputError:  # so few trials can test nothing at this noise
        return None


def _spent(run: RunFolder, s: theory.Setting) -> Illustration:
    delta = run.summary.delta
    audit = None if s.algorithm else _audit(s.S, s.sigma, delta)
    caption = f"The run spends {spending(run)}. "
    spent = run.rounds.groupby("round")["epsilon"].max()
    data = [pd.DataFrame({"curve": "spent", "round": spent.index + 1, "δ": delta, "ε": spent})]
    with two_panels() as (figure, left, right):
        by_round(left, run.rounds, "epsilon", None, color=BLUE)
        left.set(title="Privacy spent", ylabel=f"ε at δ = {delta:g}", ylim=(0, None))
        if audit is None:
            right.remove()
        else:
            deltas = np.geomspace(min(delta, 1e-5), 0.3, 60)
            alarms, hits = np.array(audit.curve).T
            claimed = [gaussian(s.sigma).epsilon(1, d).epsilon for d in deltas]
            right.plot(deltas, claimed, color=ORANGE, label="claimed")
            audited = [least_epsilon(hits, alarms, d) for d in deltas]
            right.plot(deltas, audited, color=BLUE, label="audited: at least")
            right.set(title="One release, attacked", xlabel="δ", ylabel="ε", xscale="log")
            for name, curve in ("claimed", claimed), ("audited", audited):
                data.append(
                    pd.DataFrame({"curve": f"one release, {name}", "δ": deltas, "ε": curve})
                )
    if s.algorithm:
        whole = ", with --rounds" * (run.config.protocol.sampler in ("groups", "turns"))
        caption += (
            f"To attack this algorithm, give its config to fedbound audit --algorithm{whole}."
        )
    elif audit is None:
        caption += "At this noise level a short audit could show nothing, so none was made."
    else:
        caption += "Right: one release of the installed simulator at this run's S and σ, without "
        caption += "sampling. " + ". ".join(wording.audit(audit, listed=False))
    violated = audit is not None and audit.violated
    return Illustration(
        "Privacy",
        figure,
        caption,
        data=pd.concat(data, ignore_index=True).astype({"round": "Int64"}),
        finding="An audit of the simulator broke the claimed ε: do not rely on it." * violated,
    )


def _theorem1(run: RunFolder, s: theory.Setting) -> Illustration:
    title, delta, edge = (
        "Theorem 1 against the accountant",
        run.summary.delta,
        (s.P / s.N) ** 2 * s.T,
    )
    if s.sampling != "poisson":
        return Illustration(title, None, "Theorem 1 is about Poisson sampling.")
    # The curve does not depend on the run's own σ, so runs that differ in it share one.
    mechanism = Mechanism(sampling="poisson", clients=s.N, cohort_size=s.P, noise_multiplier=1)
    sigmas, epsilons = _cached_noise_curve(mechanism, s.T, delta, edge)
    sigmas, epsilons = sigmas[epsilons > 0], epsilons[epsilons > 0]
    if len(sigmas) < 2:
        return Illustration(title, None, f"Its range, ε < q²T = {edge:.2g}, is too short to draw.")
    needed = [
        theorem1_c2(replace(s, sigma=sigma), epsilon=epsilon, delta=delta)
        for sigma, epsilon in zip(sigmas, epsilons, strict=True)
    ]
    least = wording.rounded(max(needed), math.ceil)
    with two_panels() as (figure, left, right):
        left.plot(epsilons, sigmas, color=BLUE, lw=2.5, marker="o", label="the accountant")
        for c2, color in (max(needed), GREEN), (max(needed) / 2, RED):
            asked = [theory.theorem1(s, epsilon=e, delta=delta, c2=c2) for e in epsilons]
            left.plot(epsilons, asked, color=color, ls="--", label=f"Theorem 1, c₂ = {c2:.3g}")
        left.set(title="The noise that an ε needs", xlabel="ε", ylabel="σ", xscale="log")
        left.set_yscale("log")
        right.plot(epsilons, needed, color=BLUE, marker="o")
        right.set(title="The least c₂ that suffices", xlabel="ε", ylabel="c₂", xscale="log")
        right.set_ylim(0, None)
    caption = (
        f"Theorem 1 asks for σ ≥ c₂q√(T ln(1/δ))/ε when ε < c₁q²T, and gives neither constant. "
        f"With this run's q = {s.P / s.N:.3g}, T = {s.T} and δ = {delta:g}, and c₁ = 1, the "
        f"smallest c₂ that suffices across the range ε < {edge:.3g} is {least}. A line below the "
        "accountant's asks for too little noise."
    )
    data = pd.DataFrame({"ε": epsilons, "δ": delta, "σ": sigmas, "least c₂": needed})
    return Illustration(title, figure, caption, data=data)

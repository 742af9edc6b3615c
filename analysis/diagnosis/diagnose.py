"""What holds a run back, and which setting moves it."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import stdtrit

from fedbound.analysis.diagnosis.advice import SHORTER_CLIP, Advice, advise
from fedbound.analysis.diagnosis.split import (
    BIAS_PARTS,
    TERMS,
    Method,
    Split,
    late_rounds,
    split,
)
from fedbound.sim.measure.quantity import training_error
from fedbound.sim.store.folder import RunFolder
from fedbound.theory import Setting

NAMES = {
    "optimisation": "optimisation",
    "bias": "bias",
    "sampling": "sampling",
    "privacy_noise": "privacy noise",
    "clip": "clipping",
    "mask": "the mask",
    "blur": "BLUR",
    "drift": "client drift",
}

_HARDLY_CLIPPED = 0.01  # of the updates, so that the clip norm only adds noise


@dataclass(frozen=True)
class Diagnosis:
    """The parts of the mean of ‖∇f‖² over `rounds`. Only the sentence is always there."""

    sentence: str
    cause: str | None = None  # the largest of `terms`; for the bias, the largest of `bias_parts`
    advice: Advice | None = None
    terms: dict[str, float] = field(default_factory=dict)
    bias_parts: dict[str, float] = field(default_factory=dict)  # signed; they add up to the bias
    margins: dict[str, float] = field(default_factory=dict)  # 95%, over the replicates
    total: float | None = None
    method: Method | None = None
    rounds: range = range(0)

    def share(self, name: str) -> float:
        """Of the sum of the positive terms."""
        whole = sum(max(0, term) for term in self.terms.values())
        return (self.terms | self.bias_parts)[name] / whole


def diagnose(run: RunFolder, s: Setting) -> Diagnosis:
    """Reads only the table of rounds, and none of the constants that a network lacks."""
    if run.summary.status == "diverged" or run.rounds["discarded_count"].any():
        return _diverged(run)
    if run.config.objective is not None and s.f_star == -math.inf:
        return Diagnosis("With these weights f has no lower bound, so no setting converges.")
    if s.algorithm:
        facts = f"In this run {_basics(run)}"
        limit = "A fuller diagnosis is made only for plain DP-FedAvg"
        # This hint is too rough to be worth a second run on real users, which would spend ε again.
        simulated = s.sigma and not run.summary.secret_noise
        if simulated and run.rounds["clip_fraction"].mean() < _HARDLY_CLIPPED:
            return Diagnosis(f"{facts}: {SHORTER_CLIP}. {limit}.", advice=SHORTER_CLIP)
        return Diagnosis(f"{facts}. {limit}.")
    with np.errstate(all="ignore"):
        found = split(run, s)
    if found is None:
        every = max(1, run.config.protocol.rounds // 20)
        return Diagnosis(
            f"No round measured every client, so the logs show only that {_basics(run)}: set "
            f"measure_every = {every} to see what holds the run back."
        )
    mean = found.table.mean(skipna=False).to_dict()
    if not all(map(math.isfinite, mean.values())):
        return _diverged(run)
    stretch = f"rounds {found.first + 1} to {found.last + 1}"
    when = f"In {stretch if found.last > found.first else f'round {found.last + 1}'}"
    when += " of this unfinished run" * (run.summary.status == "unfinished")
    terms = {name: mean[name] for name in TERMS}
    if mean["total"] <= _rounding(run, s) or max(terms.values()) <= 0:
        return Diagnosis(f"{when}, ‖∇f‖² is {mean['total']:.2g}, and no cause is above rounding.")

    parts = {name: mean[name] for name in BIAS_PARTS if name in mean}
    largest, second = sorted(terms, key=terms.__getitem__, reverse=True)[:2]
    cause = max(parts, key=parts.__getitem__) if largest == "bias" and parts else largest
    # While the loss rises, more rounds would only add to the next part.
    futile = cause == "optimisation" and found.rising and not found.overshoots and terms[second] > 0
    advice = advise(second if futile else cause, run, s, found)
    detail = (
        f", but {NAMES[second]} makes the loss rise" if futile else _detail(cause, parts, found)
    )
    whole = sum(max(0, term) for term in terms.values())
    subject = "E‖∇f‖² is" if found.method == "exact" else "‖∇f‖² averages"
    hedge = {"exact": "", "measured": "an estimated ", "rough": "very roughly "}[found.method]
    shares = f"{hedge}{terms[largest] / whole:.0%}"
    if terms[second] > terms[largest] / 2:
        shares += f", then {NAMES[second]} at {terms[second] / whole:.0%}"
    return Diagnosis(
        sentence=(
            f"{when}, {subject} {mean['total']:.3g}, and its largest part is {NAMES[largest]} "
            f"({shares}){detail}: {advice}."
        ),
        cause=cause,
        advice=advice,
        terms=terms,
        bias_parts=parts,
        margins=_margins(found),
        total=mean["total"],
        method=found.method,
        rounds=range(found.first, found.last + 1),
    )


def _detail(cause: str, parts: dict[str, float], found: Split) -> str:
    if cause == "optimisation":
        return ", as the steps overshoot" if found.overshoots else ", as the loss is still falling"
    if cause not in parts:
        return ""
    against = min(parts, key=parts.__getitem__)
    offset = f", which {NAMES[against]} partly offsets" * (parts[against] < -parts[cause] / 10)
    return f", {'mostly ' * (len(parts) > 1)}from {NAMES[cause]}{offset}"


def _margins(found: Split) -> dict[str, float]:
    replicates = len(found.table)
    return (stdtrit(replicates - 1, 0.975) * found.table.sem()).to_dict() if replicates > 1 else {}


def _rounding(run: RunFolder, s: Setting) -> float:
    """Of ‖∇f‖², which rounding x moves too."""
    moved = run.rounds["model_norm"].max() * (s.L_f if math.isfinite(s.L_f) else 0)
    scale = np.fmax(late_rounds(run)["grad_scale"].mean(), 0) + moved
    return float(training_error(run.config.dtype, s.Q) * scale) ** 2


def _diverged(run: RunFolder) -> Diagnosis:
    discarded = run.rounds.loc[run.rounds["discarded_count"] > 0, "round"]
    if len(discarded):
        what, advice = f"Local training overflowed in round {discarded.min() + 1}", "local_lr"
    else:
        what, advice = f"The run diverged by round {run.rounds['round'].max() + 1}", "server_lr"
    return Diagnosis(f"{what}: lower {advice}.", "divergence", Advice("lower", advice))


def _basics(run: RunFolder) -> str:
    rounds = run.rounds
    sent = (rounds["clip_fraction"] * rounds["cohort_size"]).sum(), rounds["cohort_size"].sum()
    facts = f"{sent[0] / max(1, sent[1]):.0%} of the updates were clipped"
    noise, update = ((rounds[name] ** 2).mean() for name in ("noise_norm", "aggregate_norm"))
    if noise and update:
        facts += f", and the noise is {math.sqrt(noise / update):.3g} times the cohort's update"
        facts += ", before later rounds take some back" * run.config.protocol.correlated
    return facts

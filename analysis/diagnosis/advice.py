"""Which setting to move, and which way, against the largest part of ‖∇f‖²."""

from typing import Literal, NamedTuple

from fedbound.analysis.diagnosis.split import Split, active_bias_parts
from fedbound.sim.store.folder import RunFolder
from fedbound.theory import Setting

_MOSTLY_SHORTER = 0.5  # of `Split.aligned`
_ONLY_SHORTER = 0.9  # beyond this, more rounds gained as much as a larger clip in every trial
# Half the server step halves a variance, and can quadruple what is left to optimise.
_WORTH_SLOWING = 6


class Advice(NamedTuple):
    """A key of [protocol], the way to move it, and what else to know."""

    direction: Literal["raise", "lower"]
    key: str
    more: str = ""

    def __str__(self) -> str:
        return f"{self.direction} {self.key}{self.more}"


SHORTER_CLIP = Advice(
    "lower", "clip_norm", ", which scales the noise and leaves a run's ε as it is"
)


def advise(cause: str, run: RunFolder, s: Setting, found: Split) -> Advice:
    mean = found.table.mean()
    variance, left = mean["privacy_noise"] + mean["sampling"], mean["optimisation"]
    if cause == "bias":  # not measured by cause, so the first that can act is the best guess
        cause = next(iter(active_bias_parts(run, s)), "sampling")
    # Such a bias sets no floor, and its usual cure would bring more noise or less descent.
    only_slows = cause in ("clip", "drift") and found.aligned > _MOSTLY_SHORTER
    if found.overshoots and (only_slows or cause == "optimisation"):
        return Advice("lower", "server_lr", " or local_lr")
    if only_slows and variance > left:
        advice = _against_variance(run, s, found)
        why = "; this bias mainly slows the recovery from noise"
        return advice._replace(more=advice.more + why)
    if only_slows and cause == "drift":
        return Advice("raise", "server_lr", "; this bias mainly shortens the steps")
    if cause == "privacy_noise" and run.rounds["clip_fraction"].mean() < 0.5:
        return SHORTER_CLIP
    if cause in ("sampling", "privacy_noise"):
        return _against_variance(run, s, found)
    private = s.sigma > 0
    if cause == "clip" and private and left > variance and not found.overshoots:
        if found.aligned > _ONLY_SHORTER:
            return Advice("raise", "rounds", " or server_lr; this bias only shortens the steps")
        return Advice("raise", "clip_norm", ", or rounds, since the loss is still falling")
    return {
        "optimisation": Advice(
            "raise", "rounds", " (which costs privacy)" * private + " or server_lr"
        ),
        "clip": Advice("raise", "clip_norm", ", though the noise grows with it" * private),
        "mask": Advice("lower", "sparsity"),
        "blur": Advice("lower", "blur"),
        "drift": Advice("lower", "local_steps", " or local_lr"),
    }[cause]


def _against_variance(run: RunFolder, s: Setting, found: Split) -> Advice:
    """A smaller server step costs no privacy, so it comes first if the run has time to spare."""
    mean, calibrated = found.table.mean(), run.summary.target_epsilon is not None
    mostly_privacy = mean["privacy_noise"] > mean["sampling"]
    cost = " (which costs privacy)" * (s.sigma > 0 and not calibrated)
    if mostly_privacy and calibrated:
        direct = Advice("raise", "target_epsilon")
    elif s.P < s.N:
        direct = Advice("raise", "cohort_size", cost)
    elif mostly_privacy:
        direct = Advice("lower", "noise_multiplier", cost)
    elif run.config.protocol.batch_size is not None:
        direct = Advice("raise", "batch_size")
    else:
        return Advice("lower", "server_lr")
    if mean["privacy_noise"] + mean["sampling"] > _WORTH_SLOWING * mean["optimisation"]:
        return Advice("lower", "server_lr", f", or {direct}")
    return direct

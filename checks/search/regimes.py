"""Which parts of the protocol an instance exercises, so that a report can show the coverage."""

import numpy as np

from fedbound.checks.judging.evidence import Evidence
from fedbound.checks.search.experiment import Experiment

REGIMES = (
    "clipped",
    "unclipped",
    "gate open",
    "gate shut",
    "masked",
    "partial cohort",
    "privacy noise",
    "gradient noise",
    "non-convex",
    "identical clients",
    "opposed clients",
    "large server step",
)
# The regimes that make a run random, and the knob of the search space behind each.
RANDOM = {"partial cohort": "share", "privacy noise": "noise", "gradient noise": "gradient_noise"}


def regimes_of(experiment: Experiment, evidence: Evidence) -> frozenset[str]:
    s, objective = experiment.setting, experiment.config.objective
    assert objective is not None
    weights, centers = np.array(objective.weights), np.array(objective.centers)
    alpha = evidence.values["alpha"]
    gates = np.ones(1)
    if s.lam and s.gate == "outside":
        gates = evidence.values["gate"][..., 1:]
    pulls = s.lam > 0 and s.Q > 1  # the first step starts from u = 0
    reached = (
        (alpha < 1).any(),
        (alpha == 1).any(),
        pulls and (gates == 1).any(),
        pulls and (gates == 0).any(),
        (evidence.values["beta"] < 1).any(),
        s.P < s.N,
        s.sigma > 0,
        s.sigma_l > 0,
        objective.shape == "cosine" or (weights < 0).any(),
        s.N > 1 and (weights == weights[0]).all() and (centers == centers[0]).all(),
        experiment.opposed(),
        s.c * s.L_f > 2,  # past the limit at which gradient descent is stable
    )
    return frozenset(name for name, yes in zip(REGIMES, reached, strict=True) if yes)

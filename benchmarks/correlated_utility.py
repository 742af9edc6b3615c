"""Independent against correlated noise, each tuned, on two data sets that scikit-learn ships.

A logistic model is trained for 100 rounds on 400 users, with cohorts of 20. Each kind of noise has
its settings tuned on the training loss, one at a time, and is then scored on new draws.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.preprocessing import scale

import fedbound
from fedbound.sim.config.file import parse_config
from fedbound.sim.problems.binding import prepare
from fedbound.sim.problems.build import build_problem

SIZES = {"rounds": 100, "cohort_size": 20}
USERS, TUNING_RUNS, SCORED_RUNS = 400, 6, 64
NOISES = {
    "independent, Poisson": {},
    "banded, cyclic Poisson": {"bands": 10},
    "independent, in turn": {"min_separation": 20},
    "BLT, in turn": {"noise": "blt", "min_separation": 20},
}
# The step is tuned as the furthest that a round can move the model once momentum has built up.
LADDERS = {
    "step": [2.0**k for k in range(-6, 5)],
    "clip_norm": [2.0**k for k in range(-4, 3)],
    "server_momentum": [0, 0.5, 0.9],
    "server_lr_schedule": ["constant", "linear"],
    "bands": [2, 5, 10, 20],
}
START = {"step": 1.0, "clip_norm": 0.5, "server_momentum": 0.5, "server_lr_schedule": "linear"}


def tables(protocol: dict[str, Any], **top: int) -> dict[str, Any]:
    data = {"source": "<rows>", "clients": USERS, "scale": "none"}
    return {"data": data, "protocol": SIZES | {"local_lr": 1} | protocol, "seed": 0} | top


@cache
def sigma_for(epsilon: float, **keys: Any) -> float:
    return fedbound.privacy(clients=USERS, target_epsilon=epsilon, **SIZES, **keys).noise_multiplier


@torch.no_grad()
def results(problem: Any, epsilon: float, keys: dict[str, Any], **top: int) -> list[np.ndarray]:
    """Return each run's training loss and test accuracy."""
    keys = dict(keys)
    step, clip_norm = keys.pop("step"), keys.pop("clip_norm")
    matters = {k: v for k, v in keys.items() if "noise" in keys or not k.startswith("server")}
    keys |= {"noise_multiplier": sigma_for(epsilon, **matters), "clip_norm": clip_norm}
    keys |= {"server_lr": step * (1 - keys["server_momentum"]) / clip_norm, "noise_at": "server"}
    *_, last = prepare(parse_config(tables(keys, **top)), problem).rounds()
    x = last.after.x
    return [problem.loss(x).numpy(), problem.scores(x)["test_accuracy"].numpy()]


def tuned(problem: Any, epsilon: float, noise: dict[str, Any]) -> dict[str, Any]:
    @cache
    def loss(**keys: Any) -> float:
        return float(results(problem, epsilon, keys, replicates=TUNING_RUNS)[0].mean())

    best, before = START | noise, None
    while best != before:
        before = best
        for key in (key for key in LADDERS if key in best):
            place = LADDERS[key].index(best[key])
            near = LADDERS[key][max(place - 1, 0) : place + 2]
            best = min((best | {key: value} for value in near), key=lambda keys: loss(**keys))
    return best


def main() -> None:
    digits, cancer = load_digits(), load_breast_cancer()
    data_sets = {
        "digits": {"x": digits.data / 16, "y": digits.target},
        "breast cancer": {"x": scale(cancer.data), "y": cancer.target},
    }
    for name, rows in data_sets.items():
        config = parse_config(tables({"clip_norm": 1, "noise_multiplier": 1}))
        problem = build_problem(config, rows=rows)
        for epsilon in 1, 4, 8:
            for kind, noise in NOISES.items():
                best = tuned(problem, epsilon, noise)
                loss, accuracy = results(problem, epsilon, best, replicates=SCORED_RUNS, seed=1)
                shown = (
                    f"{one.mean():.{places}f} ± {2 * one.std() / SCORED_RUNS**0.5:.{places}f}"
                    for one, places in ((loss, 3), (100 * accuracy, 1))
                )
                print(name, epsilon, kind, *shown, best, sep=" | ", flush=True)


if __name__ == "__main__":
    main()

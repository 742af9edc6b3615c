"""The exact prediction for quadratics, against enumeration and a closed form."""

from collections import defaultdict
from dataclasses import replace
from fractions import Fraction as F
from itertools import combinations, product
from math import comb, inf

import numpy as np
import pytest

from fedbound import theory

WEIGHTS = [[F(2), F(1, 2)], [F(-1, 2), F(1)], [F(1), F(3)]]
CENTERS = [[F(0), F(1)], [F(2), F(-1)], [F(-3), F(1, 2)]]
PROBLEM = {"weights": WEIGHTS, "centers": CENTERS, "start": [F(4), F(-2)]}


def setting(**changes):
    usual = {"N": 3, "d": 2, "T": 2, "P": 2, "Q": 2, "eta_l": F(1, 8), "eta_g": F(3, 2), "S": 5}
    return theory.Setting(**usual | changes)


def cohorts(s):
    """Every cohort with its probability."""
    rate = F(s.P, s.N)
    for size in [s.P] if s.sampling == "fixed" else range(s.N + 1):
        poisson = rate**size * (1 - rate) ** (s.N - size)
        for cohort in combinations(range(s.N), size):
            yield cohort, F(1, comb(s.N, s.P)) if s.sampling == "fixed" else poisson


def next_law(s, law, w, c, v):
    """One coordinate's distribution a round later. A fair ±σS has the Gaussian's two moments."""
    after = defaultdict(F)
    for x, chance in law.items():
        outcomes = []
        for i in range(s.N):
            points = [x]
            for _ in range(s.Q):
                points = [p - s.eta_l * (w[i] * (p - c[i]) + e) for p in points for e in {v, -v}]
            outcomes.append([p - x for p in points])
        for cohort, drawn in cohorts(s):
            sums = list(product({s.sigma * s.S, -s.sigma * s.S}, *(outcomes[i] for i in cohort)))
            for parts in sums if drawn else []:
                after[x + s.eta_g * sum(parts) / s.P] += chance * drawn / len(sums)
    return after


def enumerated(s, weights, centers, start, gradient_noise):
    grad_sq, loss = [0] * (s.T + 1), [0] * (s.T + 1)
    for j in range(s.d):
        w, c, law = [row[j] for row in weights], [row[j] for row in centers], {start[j]: F(1)}
        for t in range(s.T + 1):
            law = next_law(s, law, w, c, gradient_noise[j]) if t else law
            for x, chance in law.items():
                grad_sq[t] += chance * (sum(w[i] * (x - c[i]) for i in range(s.N)) / s.N) ** 2
                loss[t] += chance * sum(w[i] * (x - c[i]) ** 2 / 2 for i in range(s.N)) / s.N
    return grad_sq, loss


@pytest.mark.parametrize("sampling", ["fixed", "poisson"])
@pytest.mark.parametrize(
    ("changes", "noise"),
    [
        ({"T": 3, "P": 1, "Q": 3, "sigma": F(1, 4)}, 0),
        ({"T": 2, "P": 2, "Q": 1, "sigma": F(1, 4)}, F(1, 3)),
        ({"T": 1, "P": 2, "Q": 2}, F(1, 3)),
        ({"T": 2, "P": 3, "Q": 1, "sigma": F(1, 4)}, F(1, 3)),
        ({"T": 2, "N": 1, "P": 1, "Q": 3, "sigma": F(1, 4)}, F(1, 3)),
    ],
)
def test_the_prediction_equals_exact_enumeration(sampling, changes, noise):
    s = setting(sampling=sampling, **changes)
    problem = PROBLEM | {"weights": WEIGHTS[: s.N], "centers": CENTERS[: s.N]}
    problem["gradient_noise"] = [noise, 2 * noise]
    predicted = theory.predict_quadratic(s, **problem)
    assert (list(predicted.grad_sq.total), list(predicted.loss)) == enumerated(s, **problem)


def test_shared_weights_give_the_closed_form():
    s, a, v = setting(sampling="fixed", T=6, Q=3, d=1, sigma=F(1, 4)), F(3, 2), F(1, 3)
    centers, start = [F(0), F(2), F(7)], F(5)
    k, mean = 1 - (1 - s.eta_l * a) ** s.Q, sum(centers) / 3
    added = s.eta_g**2 * (
        k**2 * sum((c - mean) ** 2 for c in centers) / 3 * F(s.N - s.P, s.P * (s.N - 1))
        + s.eta_l**2 * v**2 * sum((1 - s.eta_l * a) ** (2 * j) for j in range(s.Q)) / s.P
        + s.sigma**2 * s.S**2 / s.P**2
    )
    errors = [(start - mean) ** 2]
    for _ in range(s.T):
        errors.append((1 - s.eta_g * k) ** 2 * errors[-1] + added)
    predicted = theory.predict_quadratic(
        s, weights=[[a]] * 3, centers=[[c] for c in centers], start=[start], gradient_noise=[v]
    )
    assert list(predicted.grad_sq.total) == [a**2 * e for e in errors]
    assert not predicted.grad_sq["bias"].any()
    assert predicted.floor.total == a**2 * added / (1 - (1 - s.eta_g * k) ** 2)


def test_each_term_goes_with_its_cause():
    def terms(**changes):
        predicted = theory.predict_quadratic(setting(**{"sigma": F(1, 4)} | changes), **PROBLEM)
        return {name: values[-1] for name, values in predicted.grad_sq.items()}

    usual = terms()
    assert all(usual.values())
    assert terms(sigma=F(1, 2)) == usual | {"privacy_noise": 4 * usual["privacy_noise"]}
    assert terms(Q=1)["bias"] == 0
    assert terms(P=3)["sampling"] == 0


@pytest.mark.parametrize("sampling", ["fixed", "poisson"])
@pytest.mark.parametrize("flat", [False, True])
def test_the_floor_is_the_limit(sampling, flat):
    s = setting(sampling=sampling, T=400, eta_l=0.125, eta_g=1.5, sigma=0.25)
    problem = {name: np.array(values, dtype=float) for name, values in PROBLEM.items()}
    if flat:
        problem["weights"][:, 0] = 0
    predicted = theory.predict_quadratic(s, **problem, gradient_noise=[0.5, 1])
    last = {name: values[-1] for name, values in predicted.grad_sq.items()}
    assert predicted.floor == pytest.approx(last, rel=1e-12)
    assert theory.predict_quadratic(replace(s, eta_g=50), **problem).floor.total == inf

"""The accountant against independent figures, and along sweeps across each of its limits.

Run `python benchmarks/accountant.py prv|exact|sweeps|nudges [COUNT]`. `prv` needs prv-accountant.
"""

import math
import sys
import warnings
from collections.abc import Iterator

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import log_ndtr, softmax

from fedbound.theory.privacy.accounting import Mechanism

CLIENTS = 10**12
MOST_PRV_POINTS = 1e6
# A setting, the quantity that is swept, and its two ends in the order in which ε grows.
SWEEPS = [
    ({"q": 5e-5, "sigma": 0.8, "delta": 1e-9}, "rounds", 9990, 10_010),
    ({"q": 0.01, "sigma": 1, "delta": 1e-5}, "rounds", 9000, 45_000),
    ({"q": 0.5, "sigma": 0.5, "delta": 1e-5}, "rounds", 9000, 45_000),
    ({"q": 1e-3, "sigma": 2, "delta": 1e-9}, "rounds", 900, 4500),
    ({"q": 1e-3, "sigma": 0.3, "delta": 3e-3}, "rounds", 4, 40),
    ({"q": 1e-7, "sigma": 0.02, "delta": 1e-12}, "rounds", 500, 530),
    ({"sigma": 1, "rounds": 128, "delta": 1e-7}, "q", 2e-4, 1.2e-3),
    ({"sigma": 0.13, "rounds": 16, "delta": 1e-6}, "q", 2e-4, 1.2e-3),
    ({"sigma": 0.5, "rounds": 1, "delta": 1e-3}, "q", 1e-3, 0.012),
    ({"sigma": 3, "rounds": 64, "delta": 1e-20}, "q", 0.98, 1),
    ({"sigma": 0.02, "rounds": 8, "delta": 1e-12}, "q", 1e-6, 2e-6),
    ({"q": 0.01, "rounds": 256, "delta": 1e-5}, "sigma", 0.13, 0.028),
    ({"q": 0.01, "rounds": 64, "delta": 1e-8}, "sigma", 9000, 900),
    ({"q": 1e-8, "rounds": 64, "delta": 1e-15}, "sigma", 0.6, 0.55),
    ({"q": 0.01, "sigma": 1, "rounds": 128}, "delta", 1.2e-9, 2e-10),
    ({"q": 1e-3, "sigma": 0.13, "rounds": 4096}, "delta", 5e-9, 9e-10),
    ({"q": 0.01, "sigma": 0.4, "rounds": 2}, "delta", 0.01, 1.5e-3),
]


def epsilon(q: float, sigma: float, rounds: float, delta: float, sampling: str) -> float:
    mechanism = Mechanism(
        sampling=sampling, clients=CLIENTS, cohort_size=round(q * CLIENTS), noise_multiplier=sigma
    )
    return mechanism.epsilon(round(rounds), delta).epsilon


def settings(*ranges: tuple[float, float]) -> Iterator[list[float]]:
    """(q, σ, T, δ), each log-uniform in its range."""
    rng = np.random.default_rng(0)
    while True:
        q, sigma, rounds, delta = np.exp(rng.uniform(*np.log(ranges).T)).tolist()
        yield [round(q * CLIENTS) / CLIENTS, sigma, round(rounds), delta]


def against_prv(count: int) -> None:
    """prv-accountant is asked for ε to within 2%, where its grid for that is small enough."""
    from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
    from prv_accountant.accountant import compute_safe_domain_size

    warnings.simplefilter("ignore")
    rows = []
    for q, sigma, rounds, delta in settings((1e-6, 1), (0.2, 30), (1, 1e6), (1e-12, 1e-3)):
        ours = epsilon(q, sigma, rounds, delta, "poisson")
        errors = 0.02 * ours, delta / 1000
        if 3 * math.sqrt(50 * rounds) >= MOST_PRV_POINTS * errors[0]:
            continue
        prv = PoissonSubsampledGaussianMechanism(q, sigma)
        try:
            span = 2 * compute_safe_domain_size([prv], [rounds], *errors)
            if (
                span * math.sqrt(rounds / 2 * math.log(12 / errors[1]))
                > MOST_PRV_POINTS * errors[0]
            ):
                continue
            lower, estimate, _ = PRVAccountant([prv], *errors, [rounds]).compute_epsilon(
                delta, [rounds]
            )
        except (RuntimeError, ValueError):  # it refuses what its own rounding would spoil
            continue
        if abs(estimate / ours - 1) > 0.012 and ours > 100:
            referee = by_inversion(q, sigma, rounds, delta)
            print(f"Disputed: {ours:.5g}, prv {estimate:.5g}, by inversion {referee:.5g}")
            continue
        rows.append((ours / estimate, ours >= lower))
        print(f"q={q:.3g} σ={sigma:.3g} T={rounds} δ={delta:.2g}: {ours:.5g} / {estimate:.5g}")
        if len(rows) == count:
            break
    ratios, sound = zip(*rows, strict=True)
    print(f"{count} ratios, {min(ratios):.4f} to {max(ratios):.4f}; {sum(sound)} above its floor")


def by_inversion(q: float, sigma: float, rounds: float, delta: float) -> float:
    """ε of removing a user, for many rounds: δ = ∫ M(t)^T e^(−εt) / (t(t + 1)) dt / 2πi.

    M is the moment generating function of one round's loss. The line goes through the saddle point.
    """
    outputs = np.linspace(-12 * sigma, 1 + 16 * sigma, 4001)
    losses = np.logaddexp(math.log1p(-q), math.log(q) + (outputs - 0.5) / sigma**2)
    masses = softmax(losses - outputs**2 / (2 * sigma**2))

    def log_delta(e: float) -> float:
        def exponent(t: np.ndarray) -> np.ndarray:
            moments = np.exp(np.multiply.outer(t, losses)) @ masses
            return rounds * np.log(moments) - e * t - np.log(t * (t + 1))

        saddle = minimize_scalar(exponent, bounds=(1e-6, 3), method="bounded").x
        line = saddle + 1j * np.linspace(-3, 3, 301) * saddle
        area = np.exp(exponent(line) - exponent(saddle)).real.sum() * 0.02 * saddle
        return float(exponent(saddle)) + math.log(area / (2 * math.pi))

    mean = rounds * masses @ losses
    spread = math.sqrt(rounds * masses @ losses**2 - mean**2 / rounds)
    return brentq(lambda e: log_delta(e) - math.log(delta), mean + 2 * spread, mean + 15 * spread)


def one_round(q: float, sigma: float, delta: float) -> float:
    """The exact ε of removing a user: the Gaussian mechanism's at δ/q, amplified."""

    def excess(e: float) -> float:
        hit, alarm = log_ndtr(0.5 / sigma - e * sigma), log_ndtr(-0.5 / sigma - e * sigma)
        return q * math.exp(hit) * -math.expm1(min(e + alarm - hit, 0)) - delta

    if excess(0) <= 0:
        return 0.0
    e = brentq(excess, 0, 0.5 / sigma**2 + 14 / sigma, xtol=1e-300)
    return math.log1p(q * math.expm1(min(e, 500))) + max(e - 500, 0)


def against_exact(count: int) -> None:
    drawn = settings((1e-12, 1), (1e-4, 1e5), (1, 1e6), (1e-30, 1e-2))
    rows = [next(drawn) for _ in range(count)]
    pairs = [(epsilon(q, s, 1, d, "poisson"), one_round(q, s, d)) for q, s, _, d in rows]
    ratios = [ours / exact if exact else 1 + ours for ours, exact in pairs]
    print(f"One round: {count} ratios, {min(ratios):.8f} to {max(ratios):.5f}")


def sweeps(count: int) -> None:
    for sampling in "poisson", "fixed":
        for rest, name, *ends in SWEEPS:
            values = np.geomspace(*ends, count).tolist()
            found = np.array([epsilon(**rest, **{name: x}, sampling=sampling) for x in values])
            positive = found[np.argmax(found > 0) :]
            steps = positive[1:] / positive[:-1] - 1
            print(
                f"{sampling} {rest} {name} {ends}: steps {steps.min():+.1e} to {steps.max():+.1e}"
            )


def nudges(count: int) -> None:
    """Steps so small that the grids' error could outweigh them, from random settings."""
    anywhere = settings((1e-8, 0.9), (0.01, 30), (1, 3000), (1e-30, 1e-3))
    near_the_limits = settings((2e-4, 3e-3), (0.04, 3), (1, 2e4), (1e-9, 1e-3))
    changes = []
    for k in range(count):
        q, sigma, rounds, delta = next(near_the_limits if k % 2 else anywhere)
        base = {"q": q, "sigma": sigma, "rounds": rounds, "delta": delta}
        sampling = "poisson" if k % 4 < 2 else "fixed"
        steps = {"q": q * 1.001, "sigma": sigma / 1.001, "rounds": rounds + 1}
        before = epsilon(**base, sampling=sampling)
        after = [epsilon(**base | {name: x}, sampling=sampling) for name, x in steps.items()]
        changes.append([e / before - 1 if before else 0 for e in after])
        print(sampling, *(f"{x:.3g}" for x in [*base.values(), before, *changes[-1]]))
    print("Falls in q, σ, T:", np.less(changes, 0).sum(0), "least change:", np.min(changes, 0))


if __name__ == "__main__":
    studies = {"prv": against_prv, "exact": against_exact, "sweeps": sweeps, "nudges": nudges}
    studies[sys.argv[1]](int(sys.argv[2]) if len(sys.argv) > 2 else 20)

"""`fedbound.worst_case` against PEPit's exact answers: `tox -e pepit -- [SETTINGS]`.

First the listed values, then random settings. It fails unless 96% reach 99% and none passes 100.1%.
"""

import random
import sys
import time
from pathlib import Path

import joblib
from PEPit import PEP
from PEPit.functions import SmoothStronglyConvexFunction

import fedbound

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from exact_values import CLIPPED, EXACT, Case, claim_of


def solved(case: Case) -> float:
    problem = PEP()
    clients = [
        problem.declare_function(SmoothStronglyConvexFunction, mu=case.mu, L=1)
        for _ in range(case.N)
    ]
    f = sum(clients[1:], clients[0]) / case.N
    best, x = f.stationary_point(), problem.set_initial_point()
    spread = sum((client.gradient(best) ** 2 for client in clients), 0 * best**2) / case.N
    problem.set_initial_condition((x - best) ** 2 + spread <= 1)
    velocity = 0 * x
    for _ in range(case.T):
        velocity = case.momentum * velocity
        for client in clients:
            y = x
            for _ in range(case.Q):
                y = y - case.eta_l * client.gradient(y)
            velocity = velocity + (y - x) / case.N
        x = x + velocity
    problem.set_performance_metric(f(x) - f(best) if case.measure == "gap" else (x - best) ** 2)
    return float(problem.solve(verbose=0, solver="CLARABEL"))


def drawn(seed: int) -> Case:
    pick = random.Random(seed).choice
    clients, steps = pick([1, 2, 2, 3]), pick([1, 2, 3, 4])
    rounds = pick([t for t in range(1, 7) if clients * steps * t <= 24])
    mu = pick([0, 0.01, 0.1, 0.3])
    measure = pick(["gap", "distance"]) if mu else "gap"
    return Case(
        clients, rounds, steps, pick([0.25, 0.5, 1, 1.5]), pick([0, 0, 0.3, 0.5]), mu, measure
    )


def compared(case: Case, exact: float | None) -> tuple[float, float]:
    exact, started = exact or solved(case), time.perf_counter()
    return fedbound.worst_case(claim_of(case)).ratio / exact, time.perf_counter() - started


def main(settings: int) -> int:
    listed = [*EXACT.items(), CLIPPED]
    cases = [*listed, *((drawn(seed), None) for seed in range(settings))]
    pool, shares = joblib.Parallel(-1, return_as="generator"), []
    results = pool(joblib.delayed(compared)(*case) for case in cases)
    for (case, _), (share, seconds) in zip(cases, results, strict=True):
        print(f"{share:8.2%} in {seconds:3.0f} s  {case}", flush=True)
        shares.append(min(share, 1) if case == CLIPPED[0] else share)
    reached = sum(share >= 0.99 for share in shares[len(listed) :])
    print(f"{reached} of {settings} random settings reach 99%; the highest is {max(shares):.3%}")
    return int(
        reached < 0.96 * settings or max(shares) > 1.001 or min(shares[: len(listed)]) < 0.99
    )


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 50))

"""examples/published through the simulator, against values in closed form."""

import math
from fractions import Fraction

import numpy as np
import pytest

import fedbound
from fedbound.sim.config.file import read_config

from builders import ROOT, prepared

FOLDER = ROOT / "examples" / "published"
NAMES = sorted(path.stem for path in FOLDER.glob("*.toml"))
GAMMA = 1 / 8


def simulator(name, **changes):
    tables = read_config(FOLDER / f"{name}.toml").model_dump(exclude_none=True)
    return prepared(tables | {"protocol": tables["protocol"] | changes, "device": "cpu"})


def models(run):
    """[T + 1, d], from the start on."""
    return np.array([run.problem.start, *(round_.after.x[0] for round_ in run.rounds())])


@pytest.mark.parametrize(
    ("name", "changes", "best", "limit"),
    [
        ("fedavg_least_squares", {}, Fraction(4, 5), Fraction(64, 83)),
        ("fedavg_drift", {}, 0, Fraction(1, 18)),
        ("fedavg_drift", {"control_variates": True}, 0, 0),
        ("own_clipping_leaves", {}, 1, Fraction(-5, 2)),
        ("own_clipped_gradients", {}, 0, Fraction(1, 2)),
        ("own_local_solves", {}, 0, Fraction(13, 9)),
        ("own_clipped_solves", {}, 0, Fraction(2, 3)),
    ],
)
def test_the_limit_and_the_minimum(name, changes, best, limit):
    run = simulator(name, **changes)
    assert run.problem.optimum.x.item() == pytest.approx(float(best), abs=1e-15)
    assert models(run)[-2:, 0] == pytest.approx([float(limit)] * 2, abs=1e-13)


@pytest.mark.parametrize("bound", ["normalize", "clip"])
def test_bounded_gradients_cancel(bound):
    run = simulator("normalized_stalls", bound=bound)
    assert (set(models(run).flat), run.problem.optimum.x.item()) == ({2}, 0)


def test_heavy_ball_cycles():
    run = simulator("heavy_ball")
    cycle = np.array([792, -2208, 2592]) / 1225
    assert models(run)[-7:-1, 0] == pytest.approx(np.tile(cycle, 2), abs=1e-12)
    assert run.problem.optimum.x.item() == pytest.approx(0, abs=1e-15)
    points = run.problem.start.new_tensor([[-1], [0.5], [1.25], [3]])
    assert run.problem.evaluate(points).gradient.flatten().tolist() == [-25, 12.5, 25.25, 51]


@pytest.mark.parametrize(("name", "growth"), [("top1_stalls", 0), ("ef21_diverges", GAMMA)])
def test_top1_on_the_l1_norm(name, growth):
    run = simulator(name)
    visited = models(run)
    expected = 1 + GAMMA / 2 + growth * np.arange(41)
    assert np.abs(visited).sum(1).tolist() == expected.tolist()
    losses = run.problem.loss(run.problem.start.new_tensor(visited))
    assert losses.tolist() == (expected - 2**-20).tolist()


def test_top1_of_each_gradient_grows_exponentially():
    growth = (1 + 11 * Fraction(3, 32) / 6) ** np.arange(31)
    np.testing.assert_allclose(
        models(simulator("own_top1_diverges")), np.outer(growth.astype(float), [1, 1, 1]), 1e-13
    )


def test_a_constant_step_stops_short_of_the_minimum():
    edges = np.diff(np.eye(21), axis=0).reshape(5, 4, 21)
    paths, b = edges.swapaxes(1, 2) @ edges, np.eye(21)[0]
    paths[0, 0, 0] = paths[4, 20, 20] = 2
    hessians = paths + 0.0002 * np.eye(21)
    best = np.linalg.solve(hessians.sum(0), b)
    sums = sum(np.linalg.matrix_power(np.eye(21) - 0.01 * hessians, k) for k in range(5))
    limit = np.linalg.solve((sums @ hessians).sum(0), sums[0] @ b)

    run = simulator("fedavg_constant_step")
    last = models(run)[-1]
    np.testing.assert_allclose(run.problem.optimum.x[0], best, atol=1e-12)
    np.testing.assert_allclose(last, limit, atol=1e-8)
    plain = simulator("fedavg_constant_step", rounds=1, server_lr=1, server_momentum=0)
    (stay,) = plain.rounds(plain.start()._replace(x=plain.problem.start.new_tensor(last[None])))
    np.testing.assert_allclose(stay.after.x[0], last, atol=1e-9)
    floor = 4 * 0.01 * np.linalg.norm(paths[0] @ paths[1] @ best) / 16
    assert f"{np.linalg.norm(last - best):.3g}, {floor:.3g}" == "0.00311, 0.000169"


def regret_and_bound(**changes):
    rounds = list(simulator("adam", **changes).rounds())
    x, slopes = np.array([r.now.x.item() for r in rounds]), np.resize([3, -1, -1], len(rounds))
    assert set(x[::3]) == {1}
    # Theorem 4.1, at β₁ = γ = 0, β₂ = 0.1, α = λ = 1/2, D = 2 and G = 3.
    last, root = rounds[-1].after.server["adam_v"].item(), math.sqrt(1 - 0.1)
    bound = 4 * math.sqrt(len(x) * last) + 1.5 * np.linalg.norm(slopes) / root + 4 * 3 * root / 0.25
    return slopes @ x - slopes.sum() * -1, bound


def test_adams_regret_is_above_its_bound():
    regret, bound = regret_and_bound(rounds=300)
    assert regret > bound


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"server_optimizer": "adam", "server_beta_decay": 1}])
def test_and_after_3000_rounds_by_as_much_with_or_without_debiasing(changes):
    assert [round(side) for side in regret_and_bound(**changes)] == [2024, 438]


def test_the_page_lists_each():
    page = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"published/{name}.toml)" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_runs_and_is_checked(name, tmp_path):
    verdicts = fedbound.check(fedbound.run(FOLDER / f"{name}.toml", tmp_path))
    assert verdicts.ok

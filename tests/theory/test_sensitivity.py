"""The sensitivity of a noise matrix, against the enumeration of every pattern of participation."""

import numpy as np
import pytest
from scipy.linalg import toeplitz

from fedbound.theory.privacy import sensitivity
from fedbound.theory.privacy.sensitivity import squared_sensitivities

from matrices import enumerated

KINDS = "falling", "positive", "signed", "sparse", "scaled"


def case(number):
    rng, kind = np.random.default_rng(number), KINDS[number % len(KINDS)]
    rounds = int(rng.integers(1, 11))
    column = rng.normal(size=rng.integers(1, rounds + 1))
    if kind == "sparse":
        column[1:] *= rng.random(len(column) - 1) < 0.4
    elif kind in ("falling", "positive"):
        column = np.sort(abs(column))[::-1] if kind == "falling" else abs(column)
    scales = rng.uniform(0.3, 3, rounds) if kind == "scaled" else np.ones(rounds)
    return kind, column, scales, int(rng.integers(1, 6)), int(rng.integers(1, 6))


def ratios(number):
    """The bound over the enumeration, for each number of participations."""
    _, column, scales, separation, most = case(number)
    whole = np.tril(toeplitz(np.pad(column, (0, len(scales) - len(column))))) / scales
    bounds = squared_sensitivities(column, scales, separation, most)
    assert len(bounds) == min(most, -(-len(scales) // separation))
    return np.array([b / enumerated(whole, separation, k + 1) for k, b in enumerate(bounds)])


def test_it_is_never_below_enumeration_and_equals_it_where_it_says_so():
    last = []
    for number in range(500):
        kind, column, _, separation, _ = case(number)
        found = ratios(number)
        assert (found >= 1).all()
        if kind == "falling" or len(column) <= separation:
            assert found == pytest.approx(1, abs=1e-10)
        last.append(found[-1])
    assert np.mean(np.array(last) < 1 + 1e-10) > 0.8
    assert max(last) < 1.5


def test_the_bound_for_matrices_too_large_to_go_by_rows_is_a_bound_too(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MOST_ENTRIES", 0)
    assert all((ratios(number) >= 1).all() for number in range(200))


@pytest.mark.parametrize(
    ("column", "rounds", "separation", "most", "expected"),
    [
        ([1, 0.5, 0.375, 0.3125], 8, 4, 2, 2.9765625),
        ([1, 0.5, 0.375, 0.3125], 8, 2, 3, 6.58984375),
        ([1, 0, 0, 0.9], 8, 2, 2, 5.42),  # the earliest pattern gives only 3.62
        ([1, -0.5, 0.25], 6, 1, 2, 3.875),  # and here 1.375
    ],
)
def test_known_values(column, rounds, separation, most, expected):
    found = squared_sensitivities(np.array(column), np.ones(rounds), separation, most)[-1]
    assert found == pytest.approx(expected, rel=1e-10)

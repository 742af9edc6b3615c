"""A run's noise has its matrix's law, and its cohorts keep to what the accountant assumes."""

import shutil
import stat
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fedbound
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.algorithm.step import Watcher, step
from fedbound.sim.config import protocol
from fedbound.sim.config.file import parse_config
from fedbound.sim.problems.binding import prepare
from fedbound.sim.problems.build import build_problem

from builders import digits, prepared, separable
from matrices import dense
from stored_runs import assert_same_run, contents, interrupted_after, summary, weights

MECHANISMS = [
    {"bands": 3},
    {"noise_coefficients": [2, -1, 0.5, 0.7]},
    {"noise": "banded", "min_separation": 4, "server_momentum": 0.5},
    {"bands": 6, "min_separation": 2, "sampling": "fixed"},
    {"noise": "blt", "min_separation": 4},
    {"noise": "blt", "buffers": 1, "min_separation": 2, "clip_norm_schedule": "exponential"},
]


def tables(clients=12, **keys):
    usual = {"sampling": "poisson", "cohort_size": 2, "rounds": 8, "noise_multiplier": 1.5}
    return separable([[1, 2]] * clients, **usual | keys)


@pytest.mark.parametrize("keys", MECHANISMS, ids=str)
def test_the_noise_has_the_covariance_of_its_matrix(keys):
    run = prepared(tables(replicates=10_000, clip_norm=3, **keys))
    noise = [(r.noise * 2 / (1.5 * r.now.clip_norm)).numpy().ravel() for r in run.rounds()]
    white = dense(run.method.matrix) @ noise
    assert white @ white.T / 20_000 == pytest.approx(np.eye(8), abs=0.04)  # 4 standard errors
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(noise)[0, 1]) > 0.2


@pytest.mark.parametrize("keys", MECHANISMS, ids=str)
def test_it_is_the_independent_runs_noise_times_the_inverse(keys):
    """So a clip norm that changes scales the result, and not what the buffers remember."""
    run = prepared(tables(**keys))
    plain = prepared(tables(noise_at="server"))
    noise, z = ([r.noise[0] / r.now.clip_norm for r in one.rounds()] for one in (run, plain))
    assert dense(run.method.matrix) @ np.array(noise) == pytest.approx(np.array(z), abs=1e-12)


def test_given_coefficients_are_scaled_to_a_longest_column_of_norm_1():
    matrix = prepared(tables(noise_coefficients="3, 4")).method.matrix
    assert dense(matrix)[:3, :2] == pytest.approx(np.array([[0.6, 0], [0.8, 0.6], [0, 0.8]]))


def test_every_message_gets_correlated_noise_of_its_own():
    run = prepared(tables(bands=3, clip_quantile=0.5, count_noise=2, replicates=4000))
    *_, before, _ = run.rounds()
    update, count = (held[0][:, 0] for held in before.after.noise.values())
    expected = np.linalg.norm(run.method.matrix.inverse_column[:7])
    assert [update.std(), count.std()] == pytest.approx([expected] * 2, rel=0.05)
    assert abs(np.corrcoef(update, count)[0, 1]) < 0.06


@pytest.mark.parametrize(("keys", "kept"), [({"bands": 5}, 4), (MECHANISMS[4], 4)])
def test_the_state_grows_with_the_bands_and_not_with_the_rounds(keys, kept):
    sizes = [len(r.after.noise["update"]) for r in prepared(tables(rounds=50, **keys)).rounds()]
    assert (max(sizes), sizes[-1]) == (kept, 0)


def users(ids):
    ids = np.repeat(ids, 2)
    return {"x": np.cos(np.outer(ids, [1, 2])), "y": np.arange(len(ids)) % 2, "client": ids}


def on_users(ids, stated, secret=None, **keys):
    """A private run that has been told, or has counted, that there are `stated` users."""
    data = {"source": "<rows>", "test_fraction": 0, "classes": [0, 1], "clients": stated}
    config = parse_config(digits(**keys) | {"data": data})
    return prepare(config, build_problem(config, rows=users(ids)), secret)


def rounds_of(run):
    """Each client's rounds in the first replicate, by its name."""
    names, found = run.problem.names.clients or range(run.problem.clients), {}
    for t in range(run.method.rounds):
        cohort = run.draws.tied_to(torch.tensor([t])).cohort(t)
        assert len(set(cohort.clients[0])) == cohort.clients.shape[1]
        for client in cohort.clients[0][cohort.present[0]]:
            found.setdefault(names[client], []).append(t)
    return found


@pytest.mark.parametrize("number", range(60))
def test_no_client_breaks_the_limits(number):
    rng = np.random.default_rng(number)
    apart, size, rounds = rng.integers(1, [7, 9, 40]).tolist()
    count = apart * size + int(rng.choice([0, 1, 20]))
    most = -(-rounds * size // count) + number % 2
    keys = {"min_separation": apart, "max_participations": most, "rounds": rounds}
    keys |= {"cohort_size": size, "sampling": ["fixed", "poisson"][number // 2 % 2]}
    if number % 3 and count >= 12:
        run = on_users(np.arange(count), count + number % 3 - 1, **keys)
    else:
        run = prepared(tables(count, **keys))
    every = rounds_of(run).values()
    assert max(map(len, every), default=0) <= most
    assert all(b - a >= apart for own in every for a, b in pairwise(own))
    if run.problem.keys is None or (keys["sampling"], run.problem.stated_clients) == (
        "fixed",
        count,
    ):
        assert sum(map(len, every)) == rounds * size


def test_the_limits_hold_even_if_the_noisy_count_is_too_low_for_them():
    run = on_users(
        np.arange(60), 60, min_separation=6, max_participations=3, rounds=18, cohort_size=10
    )
    run.problem.survey = run.problem.survey.model_copy(update={"clients": 31})
    every = rounds_of(
        prepare(
            parse_config(
                tables(60, min_separation=6, max_participations=3, rounds=18, cohort_size=10)
            ),
            run.problem,
        )
    )
    assert run.problem.stated_clients == 31
    assert {tuple(np.diff(own)) for own in every.values()} == {(6, 6)}


@pytest.mark.parametrize("keys", [{"min_separation": 5}, {"bands": 10}], ids=str)
def test_a_user_who_is_added_changes_no_other_users_turns(keys):
    """With 10 bands the rate is 1, so every turn shows."""
    keys |= {"rounds": 30, "cohort_size": 4}
    without, added = (rounds_of(on_users(ids, 40, **keys)) for ids in (range(1, 41), range(41)))
    assert added.pop("0")
    assert added == without


def test_where_a_user_may_be_replaced_the_seats_are_a_secret_shuffle():
    keys = {"min_separation": 5, "rounds": 10, "cohort_size": 4, "sampling": "fixed"}
    keys_of_runs = Secret(bytes(16)), Secret(bytes(16)), Secret(bytes(range(16)))
    one, again, other = (rounds_of(on_users(range(40), 40, key, **keys)) for key in keys_of_runs)
    assert one == again != other


def test_cyclic_poisson_takes_each_member_of_one_group_independently():
    run = prepared(tables(22, bands=4, cohort_size=3, replicates=20_000))
    joined = np.zeros((8, 22, 20_000))
    for t in range(8):
        cohort = run.draws.cohort(t)
        np.put_along_axis(joined[t].T, cohort.clients, cohort.present, 1)
    due = np.arange(22) % 4 == np.arange(8)[:, None] % 4
    assert not joined[~due].any()
    assert joined[due].mean(1) == pytest.approx(4 * 3 / 22, abs=0.015)
    assert np.corrcoef(joined[due]) == pytest.approx(np.eye(due.sum()), abs=0.035)


def test_a_round_whose_group_is_empty_still_gets_its_noise():
    run = on_users(range(12), 12, bands=12, cohort_size=1, rounds=12)
    empty = [r for r in run.rounds() if not r.cohort.present.any()]
    assert empty
    assert all(r.noise.all() and not r.aggregate.any() for r in empty)


@pytest.fixture
def private(tmp_path):
    np.savez(tmp_path / "rows.npz", **users(range(30)))
    data = {"source": str(tmp_path / "rows.npz"), "classes": [0, 1], "clients": 30}
    return lambda **keys: digits(**{"rounds": 9} | keys) | {"data": data}


@pytest.mark.parametrize(
    "keys", [*MECHANISMS, {"bands": 3, "clip_quantile": 0.5, "count_noise": 2}], ids=str
)
def test_a_stopped_run_resumes_to_the_same_bits_and_keeps_its_buffers_secret(
    private, tmp_path, keys
):
    out, config = tmp_path / "out", private(checkpoint_seconds=0, **keys)
    with interrupted_after(1):
        fedbound.run(config, out)
    whole = fedbound.run(config, shutil.copytree(out, tmp_path / "whole"), resume=True)
    for done in 2, 6:
        with interrupted_after(done):
            fedbound.run(config, out, resume=True)
    buffers = [value for name, value in weights(out)[1].items() if name.startswith("noise/")]
    holders = {name for name, held in contents(out).items() if any(b in held for b in buffers)}
    assert "checkpoint.safetensors" in map(str, holders)
    assert {stat.S_IMODE((out / name).stat().st_mode) for name in holders} == {0o600}
    (out / "checkpoint.safetensors").unlink()  # as a kill between its two renames leaves it
    assert_same_run(fedbound.run(config, out, resume=True), whole)
    assert not any(b in held for held in contents(out).values() for b in buffers)
    assert not [name for name in weights(out)[1] if name.startswith("noise/")]


def test_a_resumed_run_keeps_its_matrix_whatever_would_be_chosen_now(tmp_path, monkeypatch):
    config = tables(noise="blt", min_separation=3, noise_multiplier=None, target_epsilon=2)
    whole = fedbound.run(config, tmp_path / "whole")
    with interrupted_after(4):
        fedbound.run(config, tmp_path / "out")
    monkeypatch.setattr(protocol, "Dynamics", None)  # so that choosing one would fail
    assert_same_run(fedbound.run(config, tmp_path / "out", resume=True), whole)
    assert fedbound.check(whole).ok


@pytest.mark.parametrize("keys", [{"bands": 2}, {"max_participations": 3}], ids=str)
def test_such_a_run_is_not_extended(tmp_path, keys):
    before = contents(fedbound.run(tables(**keys), tmp_path))
    with pytest.raises(fedbound.InputError, match="cannot be extended"):
        fedbound.run(tables(rounds=9, **keys), tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_copies_of_a_run_whose_sums_once_differed_never_share_a_draw_again():
    """If they did, the difference of their later releases would show that sum with no noise."""
    run = on_users(range(12), 12, noise_coefficients=[1, 0.5], cohort_size=1, rounds=4)
    start = run.start()
    first = step(run, start, Watcher()).after
    other = first._replace(noise={"update": (first.noise["update"][0] + 1,)})
    fresh = [
        step(run, state, Watcher()).after.noise["update"][0] + state.noise["update"][0] / 2
        for state in (first, first, other)
    ]
    assert torch.equal(fresh[0], fresh[1])
    assert (fresh[0] - fresh[2]).abs().min() > 1e-6


def test_a_release_says_how_users_took_part_and_holds_no_buffer(private, tmp_path):
    out = fedbound.run(private(noise="blt", min_separation=5), tmp_path / "run")
    fedbound.release(out, tmp_path / "model")
    card = (tmp_path / "model" / "README.md").read_text()
    assert "at most 2 of the rounds, at least 5 apart" in card
    assert "BLT with 4 buffers" in card
    assert "zero-out" in summary(out)["adjacency"]
    assert pd.read_parquet(out / "clients.parquet")["noise_error"].isna().all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"noise": "banded"}, "give bands or min_separation"),
        ({"noise": "blt"}, "blt noise needs min_separation"),
        ({"noise": "pink"}, "noise"),
        ({"noise": "independent", "bands": 2}, 'bands is for noise = "banded"'),
        ({"buffers": 2}, 'buffers is for noise = "blt"'),
        ({"bands": 2, "max_participations": 2}, "needs min_separation"),
        ({"bands": 2, "sampling": "fixed"}, "cyclic Poisson"),
        ({"bands": 7}, "needs 14 clients, and there are 12; lower bands to 6"),
        ({"min_separation": 7}, "lower min_separation to 6"),
        ({"max_participations": 1}, "2 times; raise max_participations"),
        ({"bands": 2, "cohorts": "weighted"}, "choose their own cohorts"),
        ({"bands": 2, "max_epsilon": 3}, "give target_epsilon instead"),
        ({"bands": 2, "rounds": 20_001}, "up to 20,000 rounds"),
        ({"bands": 1, "noise_coefficients": [1, 1]}, "more than bands = 1"),
        ({"noise_coefficients": [0, 1]}, "no inverse"),
        ({"noise_coefficients": []}, "noise_coefficients"),
        ({"noise_coefficients": [1, float("nan")]}, "noise_coefficients"),
        ({"noise_coefficients": [1, 2], "rounds": 2000}, "would grow from round to round"),
        ({"min_separation": 0}, "min_separation"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, keys, message):
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.run(tables(**keys), tmp_path / "out")
    assert not contents(tmp_path)

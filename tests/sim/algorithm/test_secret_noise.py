"""Without a seed, a run on users' data has noise and cohorts that only its key can repeat."""

import base64
import shutil
import stat

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy import stats

import fedbound
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.compute import by_name

from builders import command, digits, prepared, separable
from replays import keys_from
from stored_runs import assert_same_run, contents, interrupted_after, summary, weights


@pytest.fixture
def own(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"x": rng.normal(size=(120, 3)), "y": np.arange(120) % 2, "client": np.arange(120) // 4}
    np.savez(tmp_path / "rows.npz", **rows)
    data = {"source": str(tmp_path / "rows.npz"), "classes": [0, 1], "clients": 30}
    return lambda **keys: digits(**keys) | {"data": data}


def cohorts(folder):
    return pd.read_parquet(folder / "clients.parquet")["client"].tolist()


@pytest.mark.parametrize("keys", [{}, {"noise_at": "server", "sampling": "fixed"}, {"seed": None}])
def test_two_runs_differ_in_their_noise_and_their_cohorts(own, tmp_path, keys):
    one, two = (fedbound.run(own(rounds=5, **keys), tmp_path / name) for name in "ab")
    noises = [pd.read_parquet(f / "rounds.parquet")["noise_norm"] for f in (one, two)]
    assert len({*noises[0], *noises[1]}) == 10
    assert cohorts(one) != cohorts(two)
    again = fedbound.run(one / "config.toml", tmp_path / "again")  # its config keeps no seed
    assert weights(again) != weights(one)


def test_train_is_secret_too_unless_it_is_given_a_seed():
    data = np.eye(4), [0, 1, 0, 1]
    keys = {"clients": 2, "rounds": 1, "cohort_size": 2, "local_lr": 1, "clip_norm": 1}
    for seed, distinct in ({}, 2), ({"seed": 0}, 1):
        runs = [fedbound.train(data, noise_multiplier=1, **keys, **seed) for _ in range(2)]
        assert len({run.loss for run in runs}) == distinct
        assert ("describes a simulation" in repr(runs[0].privacy)) == bool(seed)


def test_a_stated_seed_the_digits_and_objectives_repeat(own, tmp_path):
    stated = own(seed=0), own() | {"Seed": 7}
    for k, tables in enumerate([*stated, digits(), separable(noise_multiplier=1)]):
        one, two = (fedbound.run(tables, tmp_path / f"{name}{k}") for name in "ab")
        assert_same_run(one, two)
        assert not (one / "noise.key").exists()


@pytest.mark.usefixtures("in_process_sweeps")
def test_a_sweep_repeats_and_says_that_it_is_a_simulation(own, tmp_path):
    (tmp_path / "sweep.toml").write_text(tomli_w.dumps(own() | {"sweep": {"clip_norm": [1, 2]}}))
    shown = command("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "a").stdout
    again = fedbound.sweep(tmp_path / "sweep.toml", tmp_path / "b")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a" / "results.parquet"), again)
    assert "describes a simulation" in shown


def test_a_secret_run_resumes_to_the_bits_of_an_unbroken_one(own, tmp_path, monkeypatch):
    out = fedbound.run(own(rounds=2), tmp_path / "out")
    with interrupted_after(4):
        fedbound.run(own(rounds=7), out, resume=True)
    fedbound.run(own(rounds=7), out, resume=True)
    with monkeypatch.context() as patch:
        patch.setattr("secrets.token_bytes", lambda _: (out / "noise.key").read_bytes())
        whole = fedbound.run(own(rounds=7), tmp_path / "whole")
    assert_same_run(out, whole)
    (out / "checkpoint.safetensors").unlink()
    assert_same_run(fedbound.run(own(rounds=7), out, resume=True), whole)


def test_a_run_goes_on_with_its_own_key_or_not_at_all(own, tmp_path):
    out, other = (fedbound.run(own(), tmp_path / name) for name in "ab")
    for spoil in lambda key: shutil.copy(other / "noise.key", key), lambda key: key.unlink():
        spoil(out / "noise.key")
        before = contents(out)
        with pytest.raises(fedbound.InputError, match=r"noise\.key is missing, or is not this"):
            fedbound.run(own(rounds=3), out, resume=True)
        assert contents(fedbound.run(own(), out, resume=True)) == before  # it is finished
    assert fedbound.check(out).ok


def test_a_resume_cannot_trade_a_key_for_a_seed(own, tmp_path):
    secret, seeded = fedbound.run(own(), tmp_path / "a"), fedbound.run(own(seed=0), tmp_path / "b")
    with pytest.raises(fedbound.InputError, match="seed is 0 but was not set"):
        fedbound.run(own(seed=0, rounds=3), secret, resume=True)
    with pytest.raises(fedbound.InputError, match="seed is not set but was 0"):
        fedbound.run(own(rounds=3), seeded, resume=True)
    config = seeded / "config.toml"
    config.write_text(config.read_text().replace("\nseed = 0", ""))
    with pytest.raises(fedbound.InputError, match="the run had seed = 0"):
        fedbound.check(seeded)


def test_the_key_is_in_one_file_that_only_its_owner_reads(own, tmp_path):
    (tmp_path / "run.toml").write_text(tomli_w.dumps(own(measure_every=0)))
    out = tmp_path / "out"
    shown = command("run", tmp_path / "run.toml", "--out", out).output
    fedbound.report(out, export=out / "export")
    key = (out / "noise.key").read_bytes()
    assert (len(key), stat.S_IMODE((out / "noise.key").stat().st_mode)) == (16, 0o600)
    numbers = [str(int.from_bytes(key, order)).encode() for order in ("little", "big")]
    spellings = key, key.hex().encode(), base64.b64encode(key)[:20], *numbers
    everything = contents(out) | {"terminal": shown.encode(), "repr": repr(Secret(key)).encode()}
    holders = [str(name) for name, text in everything.items() if any(s in text for s in spellings)]
    assert holders == ["noise.key"]
    assert summary(out)["secret_noise"]


def test_the_generator_is_aes_and_uses_every_bit_of_its_key():
    """The published encryptions of a block of zeros: under the zero key, and under 80 00…00."""
    for key, block in [
        (bytes(16), "66e94bd4ef8a2c3b884cfa59ca342b2e"),
        (b"\x80" + bytes(15), "0edd33d3c621e546455bd8ba1418bec8"),
    ]:
        raw = Secret(key).generator(0, 0).bit_generator.random_raw(2)
        assert raw.astype("<u8").tobytes().hex() == block
    keys = [bytes(16), *((1 << bit).to_bytes(16) for bit in range(128))]
    assert len({Secret(key).generator(0, 0).random() for key in keys}) == 129


def test_no_two_rounds_or_purposes_share_a_number():
    secret = Secret(bytes(range(16)))
    places = [(t, purpose) for t in (0, 1, 2, 3, 10**6) for purpose in (3, 5)]
    drawn = [secret.generator(*place).bit_generator.random_raw(1000) for place in places]
    assert len(np.unique(drawn)) == 10_000


@pytest.mark.parametrize("noise_at", ["clients", "server"])
def test_secret_noise_and_cohorts_have_their_laws(own, monkeypatch, noise_at):
    monkeypatch.setattr("secrets.token_bytes", lambda count: bytes(range(count)))
    run = prepared(own(replicates=4000, noise_at=noise_at, noise_multiplier=2, dtype="float32"))
    cohort = run.draws.cohort(0)
    noise = next(run.rounds()).noise.flatten() * 3 / (2 * 0.1)
    assert stats.kstest(noise, "norm").pvalue > 0.001
    assert noise.std() == pytest.approx(1, abs=0.015)
    assert stats.chisquare(np.bincount(cohort.clients[cohort.present])).pvalue > 0.001
    assert cohort.present.sum(1).mean() == pytest.approx(3, abs=0.1)
    assert cohort.present.sum(1).var() == pytest.approx(2.7, abs=0.25)


def test_a_users_stream_is_splitmix64():
    """Its first outputs from the state 1234567, as published with the algorithm."""
    first = by_name.derived(np.array([1234567], np.uint64), range(3))
    assert first.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_a_users_minibatches_are_new_in_each_round_replicate_and_pass(own):
    run = prepared(own(replicates=3, cohort_size=30, batch_size=50))
    everyone = np.tile(np.arange(30), (3, 1))
    drawn = np.array([run.draws.samples(t, use)(0, everyone) for t in (0, 1) for use in (4, 7)])
    assert len(np.unique(drawn)) == drawn.size
    assert stats.kstest(drawn.ravel(), "uniform").pvalue > 0.001
    np.testing.assert_array_equal(run.draws.samples(0, 4)(2, everyone[:1, 5:]), drawn[0, 2:, 5:])


SCALED = """from pathlib import Path
from torch import nn
FACTOR = float((Path(__file__).parent / "factor.txt").read_text())
class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(FACTOR * x)
def make(): return Scaled(3, 2)
"""


@pytest.mark.parametrize("noise_at", ["clients", "server"])
def test_two_copies_of_a_run_get_the_same_noise_only_for_the_same_sum(own, tmp_path, noise_at):
    (tmp_path / "model.py").write_text(SCALED)
    keys = {"model": {"kind": f"{tmp_path / 'model.py'}:make"}, "noise_at": noise_at}

    def resumed(name, factor, rounds=6):
        (tmp_path / "factor.txt").write_text(factor)
        if name != "first":
            shutil.copytree(tmp_path / "first", tmp_path / name)
        out = fedbound.run(own(rounds=rounds, cohort_size=20, **keys), tmp_path / name, resume=True)
        return pd.read_parquet(out / "rounds.parquet")["noise_norm"][2:].tolist(), cohorts(out)

    resumed("first", "1", rounds=2)
    one, same, changed = resumed("a", "1"), resumed("b", "1"), resumed("c", "1.001")
    assert one == same
    assert not set(one[0]) & set(changed[0])
    assert one[1] != changed[1]


def test_the_same_sum_at_another_scale_gets_other_noise(own):
    def noise(sigma):
        with keys_from(0):
            return next(prepared(own(noise_multiplier=sigma, replicates=50)).rounds()).noise.ravel()

    assert noise(1).tolist() == noise(1).tolist()
    assert abs(np.corrcoef(noise(1), noise(2))[0, 1]) < 0.2


@pytest.mark.parametrize(("sampling", "stated"), [("poisson", 28), ("poisson", 33), ("fixed", 33)])
@pytest.mark.parametrize("few", [2048, 0])
def test_each_user_is_drawn_at_the_rate_that_is_accounted(own, monkeypatch, sampling, stated, few):
    monkeypatch.setattr("fedbound.sim.algorithm.draws._FEW_CLIENTS", few)
    tables = own(replicates=20_000, sampling=sampling, cohort_size=10)
    tables["data"] = tables["data"] | {"clients": stated}
    with keys_from(0):
        cohort = prepared(tables).draws.cohort(0)
    rates = np.bincount(cohort.clients[cohort.present]) / 20_000
    np.testing.assert_allclose(rates, [10 / stated] * 30, atol=0.013)
    assert rates.mean() == pytest.approx(10 / stated, abs=0.002)
    assert (np.diff(np.sort(cohort.clients)) > 0).all()

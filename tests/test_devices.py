"""What must hold on a GPU. The `meta` device shows part of it on any machine.

The tests that are marked `gpu` run on CUDA where there is a card, and else on tests/stand_in.py.
"""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedbound
from fedbound.checks.experiments.verifier import Verifier
from fedbound.checks.search.scorer import BatchScorer
from fedbound.sim.algorithm.draws import Draws
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.compute.blocks import blocks
from fedbound.sim.compute.norms import quick_norm
from fedbound.sim.compute.selection import top_mask
from fedbound.sim.config.file import parse_config
from fedbound.sim.data.federation import load_federation
from fedbound.sim.measure.meter import simulate
from fedbound.sim.models import architectures
from fedbound.sim.models.convolutional import Convolutional
from fedbound.sim.models.fitting import fit_as_built_in

from builders import (
    BUILT_INS,
    CLAIMS,
    EVERYTHING,
    NORMEC,
    VARIANTS,
    assert_same_runs,
    digits,
    plans,
    prepared,
    separable,
)
from stored_runs import assert_same_run, interrupted_after, summary

GPU = "cuda"
FULL = {"blur": 2, "sparsity": 0.5, "replicates": 2}
STATEFUL = {"server_momentum": 0.5, "server_optimizer": "adam", "error_feedback": True}
STATEFUL |= {"control_variates": True, "bound": "normalize", "clip_quantile": 0.5}
STATEFUL |= {"local_lr_schedule": "cosine", "cohort_size": 6, "noise_multiplier": 0.5}
ON_ANY_DEVICE = [
    digits(model={"kind": "mlp"}, **FULL),
    digits(model={"kind": "mlp", "hidden": [200]}, batch_size=1, **FULL),  # in the rows' span
    digits(model={"kind": "mlp"}, engine="vmap", **FULL),
    digits(model={"kind": "cnn"}, **FULL),
    digits(**FULL, **STATEFUL),
    digits(batch_size=None, noise_at="server", **FULL),
    separable([[1, 2], [3, 4], [5, 6]], cohort_size=2, gradient_noise=[1, 1], local_lr=0.1, **FULL),
    *(
        digits(cohort_size=6, noise_multiplier=0.5, **keys)
        for keys in (BUILT_INS | VARIANTS).values()
    ),
    digits(algorithm=f"{NORMEC}:normec"),
]


@pytest.mark.parametrize("tables", ON_ANY_DEVICE)
def test_a_measured_round_never_leaves_the_device(tables):
    """On `meta`, reading a value or mixing in a CPU tensor raises."""
    run = prepared(tables, device=torch.device("meta"))
    record = next(simulate(run, lambda _: EVERYTHING))
    assert {value.device.type for value in (record.after.x, *record.measured.values())} == {"meta"}


def test_the_cnn_by_hand_never_leaves_the_device():
    tables, meta = digits(model={"kind": "cnn"}, **FULL), torch.device("meta")
    data, module = load_federation(parse_config(tables).data, 0), architectures.cnn((1, 8, 8), 10)
    problem = Convolutional(
        fit_as_built_in(module, data, torch.float64), None, 4, torch.float64, meta
    )
    run = replace(prepared(tables, device=meta), problem=problem)
    assert next(simulate(run, lambda _: EVERYTHING)).after.x.is_meta


def slow_if_cnn(tables):
    return pytest.param(tables, marks=[pytest.mark.slow] * (tables.get("model") == {"kind": "cnn"}))


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture
    def own(self, tmp_path):
        """Named users and no seed, so the noise is secret."""
        x = np.random.default_rng(0).normal(size=(120, 64))
        np.savez(tmp_path / "rows.npz", x=x, y=np.arange(120) % 2, client=np.arange(120) // 4)
        data = {"source": str(tmp_path / "rows.npz"), "classes": [0, 1]}
        return lambda **keys: digits(device=GPU, dtype="float32", **keys) | {"data": data}

    @pytest.mark.parametrize("tables", [slow_if_cnn(tables) for tables in ON_ANY_DEVICE])
    def test_every_algorithm_agrees_with_the_cpu_when_both_draw_secret_noise(
        self, tables, monkeypatch
    ):
        """Secret noise is drawn on the host. It is untied from the sums, whose last bits differ."""
        monkeypatch.setattr(Secret, "tied_to", lambda secret, *_: secret)
        monkeypatch.setattr(Draws, "public", lambda draws: draws)

        def measured(device):
            run = prepared(tables | {"device": device})
            run.draws.secret = Secret(bytes(16))
            return list(simulate(run, lambda _: EVERYTHING))

        assert_same_runs(measured(GPU), measured("cpu"))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_a_mask_keeps_the_highest_scores_and_the_first_of_a_tie(self, dtype):
        scores = np.random.default_rng(0).integers(40, size=(7, 30_000)).clip(min=20) - 20
        mask = top_mask(torch.tensor(scores, dtype=dtype, device=GPU), [29_990, 10], 0.3)
        for part, keep in (slice(29_990), 20_993), (slice(29_990, None), 7):
            ranks = np.argsort(-scores[:, part], kind="stable").argsort()
            np.testing.assert_array_equal(mask[:, part].cpu(), ranks < keep)

    @pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
    def test_a_long_norm_neither_overflows_nor_drifts(self, scale):
        found = quick_norm(torch.full((1, 2, 2**22), scale, device=GPU))
        np.testing.assert_allclose(found.cpu(), [[2048 * scale] * 2], rtol=1e-5)

    @pytest.mark.parametrize("noise_at", ["clients", "server"])
    @pytest.mark.parametrize("seed", [{}, {"seed": 0}])
    def test_secret_and_seeded_noise_have_their_law(self, own, monkeypatch, noise_at, seed):
        monkeypatch.setattr("secrets.token_bytes", lambda count: bytes(range(count)))
        run = prepared(own(replicates=300, noise_at=noise_at, noise_multiplier=2, **seed))
        noise = next(run.rounds()).noise.flatten() * 3 / (2 * 0.1)
        assert noise.device.type == GPU
        assert stats.kstest(noise.cpu(), "norm").pvalue > 1e-4
        assert noise.std().item() == pytest.approx(1, abs=0.02)

    @pytest.mark.parametrize("seed", [{}, {"seed": 0}])
    @pytest.mark.parametrize("kind", ["mlp", pytest.param("cnn", marks=pytest.mark.slow)])
    def test_a_resumed_run_has_the_bits_of_an_unbroken_one(
        self, own, tmp_path, monkeypatch, kind, seed
    ):
        monkeypatch.setattr("secrets.token_bytes", lambda count: bytes(range(count)))
        tables = own(rounds=5, model={"kind": kind}, sparsity=0.5, blur=1, measure_every=2, **seed)
        with interrupted_after(3):
            fedbound.run(tables, tmp_path / "out")
        resumed = fedbound.run(tables, tmp_path / "out", resume=True)
        assert_same_run(resumed, fedbound.run(tables, tmp_path / "whole"))
        assert summary(resumed)["device"].startswith(GPU)

    @pytest.mark.parametrize("at_once", [2**22, 1000])
    def test_seeded_noise_is_the_same_in_any_blocks(self, monkeypatch, at_once):
        monkeypatch.setattr("fedbound.sim.compute.devices._NORMALS_AT_ONCE", at_once)
        draws = prepared(digits(device=GPU, replicates=2, cohort_size=5)).draws

        def noise(cells):
            take = draws.noise(0, 5, 0, 650)
            return torch.cat([take(block).flatten() for block in blocks(2, 5, cells)]).cpu()

        assert len(noise(10).unique()) == 6500
        assert all(torch.equal(noise(cells), noise(10)) for cells in (1, 2, 5))

    @pytest.mark.parametrize("given", ["cpu", GPU])
    def test_a_module_comes_back_on_its_own_device(self, given):
        module = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Linear(3, 2)).to(given)
        keys = {"clients": 2, "rounds": 2, "cohort_size": 2, "local_lr": 1, "clip_norm": 1}
        trained = fedbound.train(
            (np.eye(4), [0, 1, 0, 1]), module, noise_multiplier=1, device=GPU, **keys
        )
        assert {p.device.type for p in trained.model.parameters()} == {given}
        assert len(trained.predictor.predict(np.eye(4))) == 4

    def test_the_search_stays_on_the_cpu_unless_asked(self, monkeypatch):
        monkeypatch.setattr("fedbound.checks.search.scorer._GPU_COST", 0)
        ((plan, drawn),) = plans(CLAIMS["eq18"], 1, work=100)
        scored = BatchScorer(Verifier(CLAIMS["eq18"])).score(plan, drawn, 5)
        assert scored.observed.run.problem.start.is_cpu
        monkeypatch.setenv("FEDBOUND_SEARCH_DEVICE", "gpu")
        with pytest.raises(fedbound.InputError, match="use 'cpu' or 'cuda'"):
            fedbound.verify(only=["eq24"], workers=1)

    @pytest.mark.slow
    def test_the_search_scores_a_batch_the_same_and_refutes(self, monkeypatch):
        monkeypatch.setenv("FEDBOUND_SEARCH_DEVICE", "cuda")
        declared = CLAIMS["eq18"]
        for plan, drawn in plans(declared, 10, work=100):
            found = []
            for least in math.inf, 0:
                monkeypatch.setattr("fedbound.checks.search.scorer._GPU_COST", least)
                scored = BatchScorer(Verifier(declared)).score(plan, drawn, 5)
                found.append(scored.gaps.slack)
            assert scored.observed.run.problem.start.device.type == GPU
            assert (
                np.isclose(*found, atol=1e-6, equal_nan=True).mean() > 0.6
            )  # the rest is rounding
        assert fedbound.verify(only=["eq24"], workers=1).claims[0].verdict == "refuted"

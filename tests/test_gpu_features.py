"""Whole features on a GPU, against the CPU. They are slow on the stand-in."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch

import fedbound
from fedbound.sim.algorithm.draws import Draws
from fedbound.sim.algorithm.secret import Secret

from builders import DIGITS, ROOT, digits
from stored_runs import assert_same_run, interrupted_after, summary

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LOANS, DEVICES = ROOT / "examples" / "loans.csv", ("cuda", "cpu")


@pytest.fixture
def same_noise(monkeypatch):
    """Both devices take all their noise from one key on the host, whatever their sums' bits."""
    monkeypatch.setattr("secrets.token_bytes", lambda count: bytes(range(count)))
    monkeypatch.setattr(Secret, "tied_to", lambda secret, *_: secret)
    monkeypatch.setattr(Draws, "public", lambda draws: draws)


@pytest.mark.usefixtures("same_noise")
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"example_clip_norm": 1, "rounds": 12},
        {"noise": "banded", "bands": 3, "rounds": 12, "cohort_size": 50},
        {"noise": "blt", "min_separation": 4, "rounds": 12, "cohort_size": 50},
    ],
    ids=["defaults", "examples clipped", "banded", "blt"],
)
def test_a_raw_table_is_trained_released_and_loaded(tmp_path, keys):
    roles = {"client_column": "customer", "label_column": "repaid", "target_epsilon": 4}
    own, other = (fedbound.train(LOANS, device=d, **roles, **keys) for d in ("auto", "cpu"))
    assert summary(own._kept_in)["device"].startswith("cuda")
    assert own.privacy.epsilon == other.privacy.epsilon
    assert own.rounds["loss"].count() >= 10
    for curve in "loss", "grad_norm":
        np.testing.assert_allclose(own.rounds[curve], other.rounds[curve], rtol=1e-2, atol=1e-4)
    model, rows = fedbound.load(fedbound.release(own, tmp_path / "public")), pd.read_csv(LOANS)
    np.testing.assert_allclose(
        model.predict_proba(rows), other.predictor.predict_proba(rows), atol=1e-3
    )


@pytest.mark.parametrize("noise", [{"noise": "banded", "bands": 2}, {"noise": "blt"}])
def test_correlated_noise_resumes_with_the_bits_of_an_unbroken_run(tmp_path, noise):
    tables = digits(12, device="cuda", rounds=6, min_separation=2, batch_size=None, **noise)
    with interrupted_after(3):
        fedbound.run(tables, tmp_path / "out")
    resumed = fedbound.run(tables, tmp_path / "out", resume=True)
    assert_same_run(resumed, fedbound.run(tables, tmp_path / "whole"))


def test_a_measured_run_is_checked_and_reported(tmp_path):
    tables = tomllib.loads(DIGITS.read_text())
    tables["protocol"]["rounds"] = 5
    runs = [fedbound.run(tables | {"device": d}, tmp_path / d) for d in DEVICES]
    own, other = ({c.id: c.verdict for c in fedbound.check(run).claims} for run in runs)
    assert own["protocol-clip"] == "holds"
    found = {"refuted", "error"}  # other verdicts may turn on the noise, which differs by device
    assert {k for k in own if own[k] in found} == {k for k in other if other[k] in found}
    assert "theorem2-repaired" in fedbound.report(runs[0]).read_text()


@pytest.mark.usefixtures("in_process_sweeps")
def test_a_sweep_gives_the_cpus_table(tmp_path):
    grid = {"sweep": {"protocol.local_lr": [0.05, 0.5]}}
    own, other = (
        fedbound.sweep(digits(device=d, noise_multiplier=0) | grid, tmp_path / d) for d in DEVICES
    )
    assert own["final_loss"].nunique() == 2
    np.testing.assert_allclose(own["final_loss"], other["final_loss"])
    stored = (json.loads(path.read_text()) for path in (tmp_path / "cuda").glob("*/summary.json"))
    assert [one["gpu"] for one in stored] == [torch.cuda.get_device_name()] * 2


def test_a_forecast_agrees_with_the_cpus():
    data = {"source": str(LOANS), "client_column": "customer", "label_column": "repaid"}
    protocol = {"rounds": 5, "cohort_size": 200, "local_lr": 0.5, "clip_norm": 1}
    own, other = (
        fedbound.forecast(
            {"device": device, "data": data, "protocol": protocol},
            clients=2000,
            epsilon=8,
            recommend=False,
        ).forecasts[0]
        for device in DEVICES
    )
    assert own.test_loss == pytest.approx(other.test_loss, rel=0.02)


def test_an_audit_gives_the_same_with_a_gpu_at_hand(monkeypatch):
    with_one = fedbound.audit(clip_norm=1, noise_multiplier=1, trials=2000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert fedbound.audit(clip_norm=1, noise_multiplier=1, trials=2000) == with_one


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.usefixtures("same_noise")
@pytest.mark.parametrize("given", DEVICES)
def test_an_adapter_is_trained_released_and_loaded(tmp_path, given):
    peft = pytest.importorskip("peft")
    from text_models import PRIVATE, gpt2, texts

    def trained(device, home):
        module = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        data = {"input_ids": texts(40), "client": np.arange(40) % 20}
        return fedbound.train(data, module.to(home), device=device, **PRIVATE)

    own, other = trained("cuda", given), trained("cpu", "cpu")
    assert own.scores == pytest.approx(other.scores, rel=1e-3)
    loaded = fedbound.load(fedbound.release(own, tmp_path / "public"), gpt2().to(given))
    expected = other.predictor.predict_proba(texts(3))
    for model in loaded, own.predictor:
        np.testing.assert_allclose(model.predict_proba(texts(3)), expected, atol=1e-4)


def test_a_text_that_is_too_long_is_refused_and_leaves_the_gpu_usable():
    from text_models import PRIVATE, gpt2, texts

    data = {"input_ids": texts(40, 41, 45), "client": np.arange(40) % 20}
    with pytest.raises(fedbound.InputError, match="truncation=True"):
        fedbound.train(data, gpt2(), device="cuda", **PRIVATE)
    assert torch.ones(2, device="cuda").sum() == 2

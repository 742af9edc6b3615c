"""Releases of text models and of adapters, against peft's and transformers' own outputs."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedbound

from text_models import PRIVATE, bert, encoded, gpt2, texts, weights

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

ROWS, LONGER = texts(40), texts(5, 1, 30, seed=1)
DATA = {"input_ids": ROWS, "client": np.arange(40) % 20}


def lora(base, task="CAUSAL_LM", **more):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type=task, **more))


def released(folder, data, module, **settings):
    trained = fedbound.train(data, module, out=folder / "run", **PRIVATE | settings)
    return trained, fedbound.release(folder / "run", folder / "release")


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    base = gpt2(name_or_path="/home/ann/base")
    return released(tmp_path_factory.mktemp("lora"), DATA, lora(base))


def test_a_release_holds_the_adapter_alone_and_peft_loads_it(adapted):
    trained, folder = adapted
    stored = load_file(folder / "adapter_model.safetensors")
    assert sum(tensor.numel() for tensor in stored.values()) == len(weights(trained.model)) == 128
    assert not (folder / "model.safetensors").exists()
    assert not any(b"/home/ann" in path.read_bytes() for path in folder.iterdir())
    batch, expected = encoded(LONGER), trained.model(**encoded(LONGER)).logits
    assert torch.equal(peft.PeftModel.from_pretrained(gpt2(), folder)(**batch).logits, expected)
    assert not torch.allclose(gpt2()(**batch).logits, expected)


@pytest.mark.parametrize("make", [gpt2, lambda: lora(gpt2())], ids=["base", "wrapped"])
def test_a_loaded_model_predicts_at_any_length_and_in_the_given_places(adapted, make):
    (trained, folder), given = adapted, make()
    before, batch = weights(given), encoded(LONGER, left=True)
    model, real = fedbound.load(folder, given), batch["attention_mask"].numpy() == 1
    alone = torch.cat([trained.model(torch.tensor([row])).logits[0] for row in LONGER]).detach()
    np.testing.assert_allclose(model.predict_proba(batch)[real], alone.softmax(1), atol=1e-6)
    assert model.predict(batch)[real].tolist() == alone.argmax(1).tolist()
    assert (model.predict(batch)[~real] == -100).all()
    assert torch.equal(weights(given), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "holds an adapter"),
        (lambda: lora(gpt2(), lora_alpha=99), "differs in lora_alpha"),
        (lambda: gpt2(n_layer=2), "only one of them has"),
        (lambda: gpt2(n_embd=8), "do not fit"),
    ],
)
def test_an_adapter_is_refused_on_another_model(adapted, make, message):
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.load(adapted[1], make())


def test_one_users_long_text_leaves_no_trace_but_in_the_noisy_weights(tmp_path):
    def published(name, data):
        folder = released(tmp_path / name, data, lora(gpt2()), clients=20)[1]
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        about = json.loads(files["model.json"]) | {"sha256": ""}
        noisy = {
            "model.json": about,
            "adapter_model.safetensors": len(files["adapter_model.safetensors"]),
        }
        return files | noisy

    more = {"input_ids": [*ROWS, [0, 49] * 19], "client": [*DATA["client"].tolist(), 20]}
    assert published("with", more) == published("without", DATA)


@pytest.mark.parametrize(
    ("base", "config", "labels"),
    [
        (bert, peft.LoraConfig(r=2, task_type="SEQ_CLS"), np.arange(40) % 2),
        (gpt2, peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"), None),
    ],
    ids=["a head", "a prompt"],
)
def test_other_adapters_load_with_equal_outputs(base, config, labels, tmp_path):
    module = peft.get_peft_model(base(), config)
    trained, folder = released(tmp_path, DATA | {"labels": labels}, module)
    batch, expected = encoded(LONGER), trained.model(**encoded(LONGER)).logits
    assert not torch.allclose(module.eval()(**batch).logits, expected)
    for loaded in (
        peft.PeftModel.from_pretrained(base(), folder),
        fedbound.load(folder, base()).module,
    ):
        assert torch.equal(loaded(**batch).logits, expected)


def test_an_adapter_on_a_model_of_arrays_is_released_alone_too(tmp_path):
    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    data, module = (x, np.arange(40) % 2, DATA["client"]), lora(base(), None, target_modules=["0"])
    trained, folder = released(tmp_path, data, module, task="classification", classes=[0, 1])
    assert (folder / "adapter_config.json").exists()
    found = fedbound.load(folder, base()).predict_proba(x)
    np.testing.assert_array_equal(found, trained.predictor.predict_proba(x))


def test_what_an_adapter_would_lose_is_released_whole(tmp_path):
    module = lora(gpt2())
    module.get_base_model().transformer.ln_f.requires_grad_()
    with pytest.warns(UserWarning, match="more than one adapter holds"):
        trained, folder = released(tmp_path, DATA, module)
    assert not (folder / "adapter_config.json").exists()
    found = fedbound.load(folder, module).predict_proba(LONGER)
    np.testing.assert_array_equal(found, trained.predictor.predict_proba(LONGER))


@pytest.mark.slow
def test_tokens_train_and_load_without_transformers_or_peft(tmp_path):
    program = f"""
import sys
sys.modules.update(transformers=None, peft=None)
import torch, fedbound
module = torch.nn.Embedding(50, 50)
fedbound.train(dict(input_ids={ROWS}, client=[*range(40)]), module, out="run", **{PRIVATE})
print(fedbound.load(fedbound.release("run", "release"), module).predict([[1, 2, 3]]).shape)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"(1, 3)", done.stderr

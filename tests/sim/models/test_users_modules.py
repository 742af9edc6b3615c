"""A module gets its inputs as they were given, and comes back as it went in, but for training."""

import io
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from plain_torch import CLIENT, COUNTS, EXACT, assert_same_weights, descended
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import fedbound

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|jit.script).* deprecated")

N = sum(COUNTS)
RNG = np.random.default_rng(0)
X = torch.tensor(RNG.normal(size=(N, 4)), dtype=torch.float32)
Y = X[:, :3].argmax(1)
TOKENS = torch.tensor(RNG.integers(6, size=(N, 2)))
PLAIN = {key: value for key, value in EXACT.items() if key != "dtype"}
NOISY = PLAIN | {"clip_norm": 1, "noise_multiplier": 1}
Pair = namedtuple("Pair", "hidden scores")


class Of(nn.Module):
    """Some parts, joined as `forward` says."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.how = forward
        for name, part in ({"head": nn.Linear(4, 3)} | parts).items():
            setattr(self, name, part)

    def forward(self, x):
        return self.how(self, x)


def table(width=2):
    return nn.Parameter(torch.randn(6, width))


def only(dtype, shape):
    def forward(m, x):
        assert (x.dtype, x.shape[1:]) == (dtype, shape)
        return m.head(x.flatten(1)[:, 1:5].float() / 255)

    return lambda: Of(forward)


def frozen_norm():
    norm = nn.BatchNorm1d(4)
    norm(X * 2 + 1)
    return norm.eval().requires_grad_(False)


def adapter():
    """LoRA on a frozen base, whose dropout is off."""
    base = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), frozen_norm()).eval().requires_grad_(False)
    low = {"a": nn.Parameter(torch.randn(4, 1)), "b": nn.Parameter(torch.zeros(1, 4))}
    return Of(lambda m, x: m.head(m.base(x) + x @ m.a @ m.b), base=base, **low)


def half_base():
    base = nn.Linear(4, 4).bfloat16().requires_grad_(False)
    return Of(lambda m, x: m.head(m.base(x.bfloat16()).float()), base=base)


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    parts = {"words": nn.Embedding(6, 4, padding_idx=0), "layer": layer}
    return Of(lambda m, x: m.head(m.layer(m.words(x)).mean(1)), **parts)


def with_closures():
    module = Of(None, first=nn.Linear(4, 4), kept={})
    module.first.register_forward_hook(lambda layer, x, out: module.kept.update(out=out))
    module.how = lambda _, x: (module.first(x), module.head(module.kept["out"]))[1]
    module.head.weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 0, 1]))
    return module


def caching(value):
    def forward(m, x):
        m.cache = value(x) if m.cache is None else m.cache
        return m.head(x + m.cache)

    module = Of(forward)
    module.register_buffer("cache", None, persistent=False)
    return module


def tied_padding():
    module = Of(lambda m, x: m.head(m.words(x % 3).mean(1)), words=nn.Embedding(3, 4, 0))
    module.head.weight = module.words.weight
    return module


def images(*shape):
    return torch.tensor(RNG.normal(size=(N, *shape)), dtype=torch.float32)


BYTES = torch.tensor(RNG.integers(256, size=(N, 3, 3)), dtype=torch.uint8)
MODULES = {
    "F.embedding": (
        lambda: Of(lambda m, x: m.head(functional.embedding(x, m.t).flatten(1)), t=table()),
        TOKENS,
    ),
    "one_hot": (
        lambda: Of(lambda m, x: m.head(functional.one_hot(x, 6)[:, 0, :4].float())),
        TOKENS,
    ),
    "table[x]": (lambda: Of(lambda m, x: m.head(m.t[x].flatten(1)), t=table()), TOKENS),
    "hashed ids": (
        lambda: Of(lambda m, x: m.head(m.t[x % 6].flatten(1)), t=table()),
        TOKENS + 2**60,
    ),
    "padding": (
        lambda: nn.Sequential(nn.Embedding(6, 2, padding_idx=2), nn.Flatten(), nn.Linear(4, 3)),
        TOKENS,
    ),
    "padding that a head trains": (tied_padding, TOKENS),
    "closures and hooks": (with_closures, X),
    "a cache": (lambda: caching(lambda x: torch.arange(x.shape[1])), X),
    "a bag": (lambda: nn.EmbeddingBag(6, 3, padding_idx=-1), TOKENS.int()),
    "a transformer": (transformer, TOKENS),
    "channels last": (only(torch.float32, (4, 4, 3)), images(4, 4, 3) * 99),
    "a square": (only(torch.float32, (6, 6)), images(6, 6) * 99),
    "bytes": (only(torch.uint8, (3, 3)), BYTES),
    "truth values": (lambda: Of(lambda m, x: m.head(torch.where(~x, 1.0, -1.0))), X > 0),
    "float64": (lambda: nn.Linear(4, 3).double(), X.double()),
    "an adapter": (adapter, X),
    "a base in bfloat16": (half_base, X),
    "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(4, 3)), X),
    "parametrised": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), X),
    "pruned": (lambda: prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5), X),
    "what cannot be pickled": (
        lambda: Of(
            lambda m, x: m.head(m.f.relu(x)),
            f=functional,
            log=SimpleNamespace(lock=threading.Lock(), last=[table() * 2]),
        ),
        X,
    ),
    "in parallel": (lambda: nn.DataParallel(nn.Linear(4, 3)), X),
    "log-probabilities": (lambda: nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1)), X),
    "a last axis of 1": (lambda: Of(lambda m, x: m.head(x)[..., None]), X),
}
if hasattr(torch.jit, "script"):  # the newest torch has none
    MODULES["scripted"] = lambda: torch.jit.script(nn.Linear(4, 3)), X


def twins(make):
    return [(torch.manual_seed(0), make())[1] for _ in range(2)]


def flat_cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(1), labels)


@pytest.mark.parametrize(("make", "x"), MODULES.values(), ids=MODULES)
def test_a_module_takes_torchs_steps_on_its_own_inputs(make, x):
    given, twin = twins(make)
    trained = fedbound.train((x, Y, CLIENT), given, **PLAIN).model
    assert_same_weights(given, twin, 0)
    expected = descended(twin, x, Y, flat_cross_entropy).eval()
    assert_same_weights(trained, expected, 1e-12 if x.dtype == torch.float64 else 1e-5)
    outputs = expected(x)
    if hasattr(expected, "weight"):  # some compute it
        torch.testing.assert_close(trained.weight, expected.weight)
    torch.testing.assert_close(trained(x), outputs)
    flags = [[p.requires_grad for p in m.parameters()] for m in (trained, expected)]
    assert (type(trained), flags[0]) == (type(given), flags[1])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z, x: {"features": x, "logits": z},
        lambda z, x: {"out": z},
        lambda z, x: (z, None, z.sum()),
        lambda z, x: Pair(x, z),
        lambda z, x: SimpleNamespace(loss=None, hidden=z * 2, logits=z),
    ],
)
def test_the_logits_are_found_among_other_outputs(wrap):
    torch.manual_seed(0)
    module = Of(lambda m, x: wrap(m.head(x), x))
    trained = fedbound.train((X, Y, CLIENT), module, **PLAIN).model
    assert_same_weights(trained.head, descended(module.head, X, Y), 1e-6)


def test_labels_that_name_outputs_train_those_outputs():
    module, labels = nn.Linear(4, 10), torch.where(X[:, 0] > 0, 3, 7)
    data = {"x": X, "y": labels, "client": CLIENT, "x_test": X, "y_test": labels}
    trained = fedbound.train(data, module, **PLAIN)
    assert_same_weights(trained.model, descended(module, X, labels), 1e-6)
    assert trained.test_accuracy == (module(X).argmax(1) == labels).double().mean()
    assert trained.class_names == list("0123456789")
    with pytest.raises(fedbound.InputError, match="none for the labels '12'"):
        fedbound.train((X, labels + 5, CLIENT), module, **PLAIN)
    assert fedbound.train((X, labels, CLIENT), nn.Linear(4, 2), **PLAIN).class_names == ["3", "7"]


@pytest.mark.filterwarnings("error:.*data.scale")
def test_whole_numbers_in_a_table_reach_a_module_as_exact_ids():
    module, twin = twins(MODULES["hashed ids"][0])
    frame = pd.DataFrame(TOKENS.numpy() + 2**30, columns=["a", "b"]).assign(
        label=Y.numpy(), client=CLIENT
    )
    trained = fedbound.train(frame, module, **PLAIN).model
    assert_same_weights(trained, descended(twin, TOKENS + 2**30, Y), 1e-6)


def test_a_module_that_needs_channels_first_and_floats_still_gets_them():
    module, twin = twins(lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten()))
    trained = fedbound.train((BYTES, Y, CLIENT), module, **PLAIN)
    assert_same_weights(trained.model, descended(twin, BYTES[:, None] / 255, Y), 1e-6)
    assert "Scaled the 8-bit pixels to [0, 1]." in trained.notes


def test_only_what_is_trained_gets_noise():
    module = adapter().double()
    module.base[0].weight /= 3  # with digits that float32 lacks
    module.words = nn.Embedding(5000, 1, padding_idx=0)
    trained = fedbound.train((X, Y, CLIENT), module, **NOISY | {"rounds": 1}).model
    assert_same_weights(trained.base, module.base, 0)
    moved = (trained.words.weight - module.words.weight).detach()
    assert (moved[0].item(), moved.dtype) == (0, torch.float32)
    assert moved[1:].std() == pytest.approx(1 / 4, rel=0.05)  # σS/P


FACTORY = """from torch import nn
def make(): return nn.Sequential(nn.Embedding(6, 2, padding_idx=0), nn.Flatten(), nn.Linear(4, 3))
"""


def test_a_checkpoint_has_the_padding_row_and_resumes_without_it(tmp_path):
    np.savez(tmp_path / "rows.npz", x=TOKENS, y=Y, client=CLIENT)
    (tmp_path / "m.py").write_text(FACTORY)

    def run(out, rounds):
        protocol = {key: NOISY[key] for key in ("cohort_size", "local_lr", "clip_norm")}
        tables = {"seed": 0, "data": {"source": str(tmp_path / "rows.npz")}}
        tables["model"] = {"kind": f"{tmp_path / 'm.py'}:make"}
        tables["protocol"] = protocol | {"rounds": rounds, "noise_multiplier": 1}
        return load_file(
            fedbound.run(tables, tmp_path / out, resume=True) / "checkpoint.safetensors"
        )

    run("stopped", 1)
    resumed = run("stopped", 2)
    torch.testing.assert_close(resumed, run("whole", 2), rtol=0, atol=0)
    assert (resumed["0.weight"][0] == 0).all(1).tolist() == [True] + [False] * 5
    assert fedbound.check(tmp_path / "stopped").ok


def in_bfloat16(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.head(x)


@pytest.mark.parametrize("around", [False, True])
def test_autocast_inside_a_module_gives_torchs_steps_one_client_at_a_time(around, tmp_path):
    module, twin = twins(lambda: Of(in_bfloat16))
    with torch.autocast("cpu", torch.bfloat16, enabled=around):
        trained = fedbound.train(
            (X, Y, CLIENT), module, out=tmp_path, **PLAIN | {"measure_every": 1}
        )
    expected = descended(twin, X, Y, lambda z, y: functional.cross_entropy(z.float(), y))
    assert_same_weights(trained.model, expected, 1e-5)
    assert any("half precision" in note for note in trained.notes)
    assert fedbound.check(tmp_path).ok


@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cpu", torch.bfloat16), torch.no_grad, torch.inference_mode]
)
@pytest.mark.parametrize("model", ["mlp", nn.Linear(4, 3)], ids=["mlp", "own"])
def test_the_callers_mode_changes_nothing(context, model):
    with context():
        inside = fedbound.train((X, Y, CLIENT), model, **NOISY).model
    assert_same_weights(inside, fedbound.train((X, Y, CLIENT), model, **NOISY).model, 0)


def test_a_module_in_bfloat16_comes_back_in_it():
    module, twin = twins(lambda: nn.Linear(4, 3).bfloat16())
    trained = fedbound.train((X.bfloat16(), Y, CLIENT), module, **PLAIN).model
    assert_same_weights(trained, descended(twin, X.bfloat16(), Y), 4e-3)
    assert not torch.equal(trained.weight, module.weight)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm1d(4).requires_grad_(False),
        nn.BatchNorm1d(4, track_running_stats=False).eval().requires_grad_(False),
    ],
)
def test_a_frozen_batch_norm_that_reads_the_batch_is_refused(norm):
    with pytest.raises(fedbound.InputError, match="'0' is a BatchNorm1d"):
        fedbound.train((X, Y, CLIENT), nn.Sequential(norm, nn.Linear(4, 3)), **NOISY)


def test_a_cache_of_the_first_rows_is_refused():
    with pytest.raises(fedbound.InputError, match="'cache' changes as it runs"):
        fedbound.train((X, Y, CLIENT), caching(lambda x: x[0]), **NOISY)


def test_no_row_stays_in_a_closure():
    module = with_closures()
    assert (fedbound.train((X, Y, CLIENT), module, **NOISY).model.kept, module.kept) == ({}, {})


@pytest.mark.parametrize("kind", ["logistic", "mlp"])
def test_a_checkpoint_loads_into_the_module_that_train_returns(kind, tmp_path):
    trained = fedbound.train((X, Y, CLIENT), kind, out=tmp_path, server_momentum=0.5, **NOISY).model
    stored, saved = load_file(tmp_path / "checkpoint.safetensors"), io.BytesIO()
    torch.save(fedbound.train((X, Y, CLIENT), kind, **PLAIN).model, saved)
    for state in stored, {name: every[0] for name, every in stored.items()}:
        other = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        other.load_state_dict(state)
        assert_same_weights(other, trained, 0)

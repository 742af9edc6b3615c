"""`load` gives back the module that `train` gave, and leaves the caller's as it was."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fedbound

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|jit.script).* deprecated")

X = torch.tensor(np.random.default_rng(0).normal(size=(8, 4)), dtype=torch.float32)
Y, CLIENT = torch.arange(8) % 4, np.arange(8) // 2
TINY = {"rounds": 1, "cohort_size": 4, "local_lr": 0.1, "clip_norm": 1, "noise_multiplier": 1}
TINY |= {"test_fraction": 0, "measure_every": 0}


def released(folder, model, x=X, **keys):
    trained = fedbound.train((x, Y, CLIENT), model, out=folder / "run", **TINY | keys)
    return trained.model, fedbound.release(folder / "run", folder / "public")


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))


def tied():
    module = two_layers()
    module[2].weight = module[0].weight
    return module


def frozen():
    norm = nn.BatchNorm1d(4)
    norm(torch.randn(5, 4))
    base = nn.Sequential(nn.Linear(4, 4), norm).requires_grad_(False).eval()
    return nn.Sequential(base, nn.Linear(4, 4))


def hooked():
    module = two_layers()
    bias = module[0].bias
    module.register_forward_hook(lambda _, x, out: out + bias)
    module[2].weight.register_hook(lambda gradient: gradient.tril())
    module[2].weight.no_decay = True
    return module


class Buffered(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.randn(1).expand(4))
        self.register_buffer("same_shift", self.shift)
        self.register_buffer("order", torch.randperm(4))
        self.register_buffer("graph", torch.eye(4).to_sparse())
        self.register_buffer("turn", torch.eye(4).flip(0), persistent=False)

    def forward(self, x):
        return super().forward(x[:, self.order] + self.shift) @ self.turn


def structure(module):
    """Each tensor goes by the first of its names, which shows what is tied."""
    tensors = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    first = {id(tensor): name for name, tensor in reversed(tensors)}
    return (
        [(name, first[id(t)], t.dtype, t.layout, t.requires_grad, vars(t)) for name, t in tensors],
        [len(tensor._backward_hooks or ()) for _, tensor in tensors],
        [(repr(layer), layer.training) for layer in module.modules()],
        [
            {name: len(hooks) for name, hooks in vars(layer).items() if name.endswith("_hooks")}
            for layer in module.modules()
        ],
    )


def assert_alike(loaded, trained, x):
    assert structure(loaded) == structure(trained)
    assert not any(layer.training for layer in loaded.modules())
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    if hasattr(trained, "weight"):  # some compute it
        assert torch.equal(loaded.weight, trained.weight)
    assert torch.equal(loaded(x), trained(x))


MODULES = {
    "tied": tied,
    "frozen": frozen,
    "hooks": hooked,
    "buffers": Buffered,
    "lazy": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.LazyConv1d(4, 2), nn.Flatten()),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "pruned": lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "parametrised": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
}
if hasattr(torch.jit, "script"):  # the newest torch has none
    MODULES["scripted"] = lambda: torch.jit.script(nn.Linear(4, 4))


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_a_module_of_ones_own_is_loaded_as_it_was_trained(make, tmp_path):
    trained, folder = released(tmp_path, make())
    given, twin = ((torch.manual_seed(1), make())[1] for _ in range(2))
    generator = torch.get_rng_state()
    with torch.inference_mode():
        loaded = fedbound.load(folder, given).module
    assert torch.equal(torch.get_rng_state(), generator)
    assert_alike(loaded, trained, X)
    loaded(X).sum().backward()  # it can be trained further
    assert structure(given)[2:] == structure(twin)[2:]
    if not any(map(nn.parameter.is_lazy, twin.parameters())):
        torch.testing.assert_close(given.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [tied, Buffered, MODULES["lazy"]])
def test_a_module_that_the_run_converted_is_loaded_in_float64(make, tmp_path):
    trained, folder = released(tmp_path, make(), dtype="float64")
    given = make()
    assert_alike(fedbound.load(folder, given).module, trained, X.double())
    assert {p.dtype for p in given.parameters()} == {torch.float32}


@pytest.mark.parametrize("make", [tied, MODULES["lazy"]])
def test_the_stored_dtype_is_the_one_that_counts(make, tmp_path):
    trained, folder = released(tmp_path, make().to(torch.bfloat16), X.bfloat16())
    assert_alike(fedbound.load(folder, make()).module, trained, X.bfloat16())


def test_weights_that_were_trained_apart_do_not_fit_a_module_that_ties_them(tmp_path):
    _, folder = released(tmp_path, two_layers())
    with pytest.raises(fedbound.InputError, match=r"do not fit .* ties 2\.weight to 0\.weight"):
        fedbound.load(folder, tied())


@pytest.mark.parametrize(
    "other", [nn.Sequential(nn.Linear(4, 5)), nn.Sequential(), nn.Sequential(nn.LazyConv2d(1, 1))]
)
def test_another_module_does_not_fit(other, tmp_path):
    _, folder = released(tmp_path, nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(fedbound.InputError, match="do not fit"):
        fedbound.load(folder, other)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("logistic", {}),
        ("linear", {"dtype": "float64"}),
        ("mlp", {"hidden": [3, 2]}),
        ("mlp", {"loss": nn.CrossEntropyLoss()}),
        ("cnn", {}),
        pytest.param("resnet18", {}, marks=pytest.mark.slow),
    ],
)
def test_a_built_in_kind_is_loaded_layer_for_layer(kind, keys, tmp_path):
    x = X.repeat(1, 9).to(getattr(torch, keys.get("dtype", "float32")))
    keys = keys | ({} if kind == "linear" else {"classes": range(4)})
    trained, folder = released(tmp_path, kind, x, **keys)
    assert_alike(fedbound.load(folder).module, trained, x)

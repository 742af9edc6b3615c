"""A user's modules, losses and rules on a GPU give what they give on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedbound
from fedbound import Algorithm, ClientRule, ServerRule

pytestmark = pytest.mark.gpu

_RNG = np.random.default_rng(0)
X, Y = _RNG.normal(size=(24, 4)).astype(np.float32), np.arange(24) % 3
IDS, USERS = _RNG.integers(7, size=(24, 4)), np.arange(24) // 4
PLAIN = {"rounds": 2, "cohort_size": 6, "local_steps": 2, "batch_size": 3, "local_lr": 0.3}
PLAIN |= {"clip_norm": 0.5, "noise_multiplier": 0, "seed": 0, "test_fraction": 0, "scale": "none"}
WEIGHTS = torch.tensor([1.0, 2.0, 4.0])


def trained(device, module=None, x=X, y=Y, **keys):
    return fedbound.train((x, y, USERS), module, device=device, **PLAIN | keys)


def assert_same_models(one, other):
    pair = (result.model.state_dict() for result in (one, other))
    torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-5, check_device=False)
    assert one.loss == pytest.approx(other.loss, rel=1e-4)


def assert_as_on_the_cpu(module=None, **keys):
    assert_same_models(trained("cuda", module, **keys), trained("cpu", module, **keys))


class Scaled(nn.Module):
    """Its scale is held in one of the ways that `nn.Module.to` does not follow."""

    def __init__(self, held, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.layer, scale = nn.Linear(4, 3).to(device), torch.arange(1.0, 5, device=device)
        self.scale = {"attribute": scale, "container": {"all": [scale]}, "closure": lambda: scale}[
            held
        ]

    def forward(self, rows):
        scale = self.scale["all"][0] if isinstance(self.scale, dict) else self.scale
        return self.layer(rows * (scale() if callable(scale) else scale))


class Pinned(nn.Module):
    """It makes a tensor on one device as it runs, and so works on no other."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.where = nn.Linear(4, 3), device

    def forward(self, rows):
        return self.layer(rows * torch.arange(1.0, 5, device=self.where))


@pytest.mark.parametrize("held", ["attribute", "container", "closure"])
@pytest.mark.parametrize(("given", "run"), [("cpu", "cuda"), ("cuda", "cuda"), ("cuda", "cpu")])
def test_a_modules_plain_tensors_go_with_it(held, given, run):
    module = Scaled(held, given)
    found = trained(run, module)
    assert_same_models(found, trained("cpu", Scaled("attribute")))
    for one in module, found.model:
        assert one(torch.ones(1, 4, device=given)).device.type == given
    assert found.predictor.predict(X).shape == (24,)


def test_a_module_that_works_only_on_the_gpu_trains_there():
    assert_same_models(trained("auto", Pinned("cuda")), trained("cpu", Pinned("cpu")))


def test_a_module_that_works_only_on_the_cpu_trains_there_unless_the_gpu_was_asked_for():
    with pytest.warns(match=r"fails on the GPU .*so it runs on the CPU"):
        found = trained("auto", Pinned("cpu"))
    assert_same_models(found, trained("cpu", Pinned("cpu")))
    with pytest.raises(fedbound.InputError, match=r"on cuda:0 .*same device"):
        trained("cuda", Pinned("cpu"))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.GRU(2, 3, batch_first=True), nn.Linear(3, 3)

    def forward(self, rows):
        return self.head(self.cells(rows.view(-1, 2, 2))[0][:, -1])


MODULES = {
    "buffers": lambda: nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 3)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(3)),
    "softmax": lambda: nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1)),
    "embedding": lambda: nn.Sequential(nn.Embedding(7, 2, 0), nn.Flatten(), nn.Linear(8, 3)),
    "recurrent": Recurrent,
}


@pytest.mark.parametrize("kind", MODULES)
def test_a_module_trains_as_on_the_cpu(kind):
    torch.manual_seed(0)
    assert_as_on_the_cpu(MODULES[kind](), x=IDS if kind == "embedding" else X)


def test_dropout_follows_the_seed_and_leaves_the_callers_generator_alone():
    torch.manual_seed(0)
    module, before = nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), torch.cuda.get_rng_state()
    first = trained("cuda", module)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    torch.cuda.manual_seed(5)
    assert torch.equal(trained("cuda", module).model[1].weight, first.model[1].weight)
    module[0].p = 0
    assert not torch.allclose(trained("cuda", module).model[1].weight, first.model[1].weight)


def test_an_index_beyond_an_embedding_is_refused_and_leaves_the_gpu_usable():
    with pytest.raises(fedbound.InputError, match="index out of range"):
        trained("cuda", MODULES["embedding"](), x=IDS + 7)
    assert torch.ones(2, device="cuda").sum() == 2


def by_closure(device):
    weights = WEIGHTS.to(device)
    return lambda z, y: functional.cross_entropy(z, y, weights, reduction="none")


LOSSES = {
    "module": lambda device: nn.CrossEntropyLoss(WEIGHTS.to(device), reduction="none"),
    "closure": by_closure,
    "global": lambda _: lambda z, y: functional.cross_entropy(z, y, WEIGHTS, reduction="none"),
}


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(("given", "run"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_loss_with_weights_works_wherever_they_are(kind, given, run):
    loss = LOSSES[kind](given)
    assert_same_models(trained(run, loss=loss), trained("cpu", loss=LOSSES["module"]("cpu")))
    assert kind != "module" or loss.weight.device.type == given


def test_a_loss_with_a_weight_for_positives():
    torch.manual_seed(0)
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0]))
    assert_as_on_the_cpu(nn.Linear(4, 1), y=Y % 2, loss=loss)


def test_a_loss_that_does_not_fit_the_outputs_is_refused_and_leaves_the_gpu_usable():
    with pytest.raises(fedbound.InputError, match="your loss fails"):
        trained("cuda", nn.Linear(4, 1), x=100 * X, y=Y % 2, loss=nn.BCELoss())
    assert torch.ones(2, device="cuda").sum() == 2


class WithNumpy(ClientRule):
    def init(self, x):
        return {"seen": np.zeros(len(x))}

    def direction(self, g, u, own, now):
        return np.tanh((g + now.gradient(now.x) * now.coin(0.5)).numpy())

    def message(self, u, own, now):
        own.seen = np.asarray(own.seen) + np.asarray(u)
        return own.seen * now.subset(9).numpy()


class WithHostTensors(ServerRule):
    def direction(self, a, own, now):
        return a * torch.linspace(0.5, 1, len(a)) * (1 + now.coin(0.5))


class Drawing(ClientRule):
    def message(self, u, own, now):
        return u * now.subset(9) * now.coin(0.8) - 0.1 * now.gradient(now.x + u)


@pytest.mark.parametrize(
    "rules",
    [{"client": WithNumpy()}, {"server": WithHostTensors()}, {"client": Drawing()}],
    ids=["numpy", "host tensors", "draws"],
)
def test_a_rule_trains_as_on_the_cpu(rules):
    assert_as_on_the_cpu(algorithm=Algorithm(**rules))


def test_a_quantity_may_use_numpy(tmp_path):
    (file := tmp_path / "own.py").write_text(
        "import numpy as np\nfrom fedbound import quantity\n\n\n"
        '@quantity\ndef middle(v):\n    """The median entry"""\n'
        "    return np.median(np.abs(v.gradient.numpy()))\n"
    )
    found = (trained(device, quantities=str(file)).rounds["middle"] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(*found, rtol=1e-4)

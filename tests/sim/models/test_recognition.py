"""A user's module gets hand-written gradients only if it is linear layers and activations."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from builders import in_memory, prepared, records


class Net(nn.Module):
    def __init__(self, between, inputs=6, hidden=5, outputs=3, last=lambda z: z):
        super().__init__()
        self.a, self.b = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
        self.between, self.last = between, last

    def forward(self, rows):
        return self.last(self.b(self.between(self.a(rows.view(len(rows), -1)))))


class Reversed(torch.autograd.Function):
    """Its gradient is the usual one until it is large."""

    @staticmethod
    def forward(_, values):
        return values.view_as(values)

    @staticmethod
    def backward(_, error):
        return error.where(error.abs() < 50, -error)


def changed(change):
    module = Net(torch.relu)
    change(module)
    return module


PLAIN = {
    "tanh": lambda: Net(nn.Tanh()),
    "sigmoid": lambda: Net(lambda z: z.sigmoid()),
    "gelu": lambda: Net(nn.GELU("tanh")),
    "silu": lambda: Net(nn.SiLU(inplace=True)),
    "leaky": lambda: Net(nn.LeakyReLU(-0.3)),
    "elu": lambda: Net(nn.ELU(0.7)),
    "no activation": lambda: Net(nn.Dropout(0)),
    "log-softmax": lambda: Net(functional.relu, last=nn.LogSoftmax(1)),
    "a dict": lambda: Net(nn.ReLU(inplace=True), last=lambda z: {"logits": z}),
    "one logit": lambda: Net(torch.tanh, outputs=1, last=lambda z: z.squeeze(1)),
    "regression": lambda: Net(torch.relu, outputs=1),
    "wide": lambda: Net(torch.tanh, inputs=300, hidden=14),
}
# Most have the plain gradient on the rows and at the points where a module is tried.
OTHERS = {
    "a branch": lambda: Net(lambda z: z.relu() if z.max() < 1e6 else z),
    "a clamp": lambda: Net(lambda z: z.relu().clamp(max=1e6)),
    "two activations": lambda: Net(lambda z: z.relu().relu()),
    "its own backward": lambda: Net(Reversed.apply),
    "alpha dropout": lambda: Net(nn.AlphaDropout(0.1)),
    "a softmax": lambda: Net(torch.relu, last=nn.Softmax(1)),
    "no bias": lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 3, bias=False)),
    "frozen": lambda: changed(lambda m: m.a.requires_grad_(False)),
    "a hook": lambda: changed(lambda m: m.a.register_forward_hook(lambda *a: a[2].clamp(max=1e6))),
    "a gradient hook": lambda: changed(
        lambda m: m.a.bias.register_hook(lambda g: g.clamp(max=1e6))
    ),
}


def given(name, make):
    torch.manual_seed(0)
    module, rng = make().double(), np.random.default_rng(0)
    x = rng.normal(size=(12, 300) if name == "wide" else (12, 2, 3))
    y = rng.random(12) if name == "regression" else np.arange(12) % (3 - (name == "one logit"))
    return {"module": module, "rows": {"x": x, "y": y, "client": np.arange(12) // 3}}


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_chain_trains_by_hand_as_by_autograd(name):
    tables, own = (
        in_memory(model={"kind": "<module>"}, rounds=1, clip_norm=9),
        given(name, PLAIN[name]),
    )
    problem = prepared(tables, **own).problem
    assert (problem.by_hand, bool(problem.most_rank)) == (True, name == "wide")
    ours, loop = (records(tables | {"engine": e}, **own)[0] for e in ("auto", "loop"))
    torch.testing.assert_close(ours.after.x, loop.after.x, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(ours.measured, loop.measured, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", OTHERS)
def test_anything_more_is_left_to_autograd(name):
    tables = in_memory(model={"kind": "<module>"})
    assert not prepared(tables, **given(name, OTHERS[name])).problem.by_hand


def test_vmap_is_still_there_to_be_asked_for():
    tables = in_memory(model={"kind": "<module>"}, engine="vmap")
    assert not prepared(tables, **given("tanh", PLAIN["tanh"])).problem.by_hand

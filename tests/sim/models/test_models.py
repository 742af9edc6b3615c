"""Users' models and uneven clients, through `fedbound.train` and configs."""

import json
import math
import random
import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy, dropout
from torch.utils.checkpoint import checkpoint

import fedbound
from fedbound.sim.compute.devices import full_precision
from fedbound.sim.config.file import read_config
from fedbound.sim.measure.quantity import Detail
from fedbound.sim.models import learner

from builders import Keeper, assert_refused, command, digits, in_memory, prepared, records

COUNTS = [1, 2, 7, 60, 300]
PLAIN = {"cohort_size": 5, "local_lr": 0.3, "clip_norm": 1e9, "noise_multiplier": 0}
PRIVATE = {**PLAIN, "rounds": 3, "batch_size": 4, "clip_norm": 0.5, "noise_multiplier": 1}


@pytest.fixture
def rows():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(sum(COUNTS), 4))
    return {"x": x, "y": x[:, :3].argmax(1), "client": np.repeat(range(5), COUNTS)}


@pytest.mark.parametrize("engine", ["batched", "vmap", "loop"])
@pytest.mark.parametrize("at_once", [2**22, 100])
def test_plain_rounds_are_gradient_descent_on_f(rows, engine, at_once, monkeypatch):
    monkeypatch.setattr(learner, "_MOST_AT_ONCE", at_once)
    settings = {"dtype": "float64", "test_fraction": 0, "measure_every": 0, "engine": engine}
    trained = fedbound.train(rows, rounds=10, **PLAIN, **settings)
    extended = np.column_stack([rows["x"], np.ones(sum(COUNTS))])
    shares, w = np.repeat(1 / (5 * np.array(COUNTS)), COUNTS), np.zeros((3, 5))

    def probabilities():
        odds = np.exp(extended @ w.T)
        return odds / odds.sum(1, keepdims=True)

    for _ in range(10):
        w -= 0.3 * ((probabilities() - np.eye(3)[rows["y"]]) * shares[:, None]).T @ extended
    weight, bias = (p.detach().numpy() for p in trained.model.parameters())
    np.testing.assert_allclose(np.column_stack([weight, bias]), w, rtol=1e-12, atol=1e-14)
    assert trained.loss == pytest.approx(-shares @ np.log(probabilities()[range(370), rows["y"]]))


def test_a_full_batch_reads_fewer_than_twice_the_rows(rows):
    problem = prepared(in_memory(batch_size=None), rows=rows).problem
    local = problem.local(problem.start[None], np.arange(5)[None], None)
    assert sum(COUNTS) <= sum(piece.rows.numel() for piece in local.pieces) < 2 * sum(COUNTS)


def test_softmax_constants_are_those_of_their_formulas(rows):
    extended = np.column_stack([rows["x"], np.ones(sum(COUNTS))])
    moments = [own.T @ own / len(own) for own in np.split(extended, np.cumsum(COUNTS)[:-1])]
    k = prepared(in_memory(), rows=rows).problem.constants()
    assert [k.L, k.L_f, k.H, k.G] == pytest.approx(
        [
            max(np.linalg.eigvalsh(moments)[:, -1]) / 2,
            np.linalg.eigvalsh(np.mean(moments, 0))[-1] / 2,
            np.trace(np.mean(moments, 0)),
            math.sqrt(2) * np.linalg.norm(extended, axis=1).max(),
        ],
        rel=1e-12,
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.gru(x[..., None])[0][:, -1])


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2) if x.isfinite().all() else x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.a, self.b = nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.frozen.requires_grad_(False)
        self.b.weight = self.a.weight
        self.unused, self.scale = nn.Parameter(torch.ones(2)), nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        return self.scale * self.b(self.a(self.frozen(x + self.shift)).tanh())


class Written(nn.Module):
    """Two layers, joined as `forward` says."""

    def __init__(self, forward):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 3)
        self.listed, self.how, self.peak = [self.a.weight], forward, 10.0
        self.register_buffer("top", torch.tensor(10.0))

    def forward(self, x):
        return self.how(self, x)


def remembering(m, x):
    m.last = m.a(x)
    return m.b(m.last)


MODULES = {
    "recurrent": (Recurrent, False),
    "branching": (lambda: Branching(4, 3), True),
    "tied": (Tied, False),
    "listed": (lambda: Written(lambda m, x: m.b((x @ m.listed[0]).tanh())), True),
    "checkpointed": (
        lambda: Written(lambda m, x: checkpoint(m.b, m.a(x).sin(), use_reentrant=False)),
        True,
    ),
    "used twice": (
        lambda: nn.Sequential(a := nn.Linear(4, 4), nn.Tanh(), a, nn.Linear(4, 3)),
        False,
    ),
    "remembering": (lambda: Written(remembering), False),
    "squeezing": (lambda: Written(lambda m, x: m.b(x[..., None].squeeze()).view(-1, 3)), False),
}


@pytest.mark.parametrize(("make", "loops"), MODULES.values(), ids=MODULES)
def test_a_module_takes_the_step_that_torch_gives_it(rows, make, loops, tmp_path):
    module = make().double()
    settings = {"dtype": "float64", "test_fraction": 0, "measure_path": True}
    trained = fedbound.train(rows, module, out=tmp_path, rounds=2, **PLAIN, **settings)
    assert any("loop engine" in note for note in trained.notes) == loops
    assert all(parameter.grad is None for parameter in module.parameters())
    assert not hasattr(trained.model, "last")

    x, y = (torch.tensor(rows[key]).split(COUNTS) for key in "xy")
    for _ in range(2):
        module.zero_grad()
        (sum(cross_entropy(module(a.clone()), b) for a, b in zip(x, y, strict=True)) / 5).backward()
        torch.optim.SGD(module.parameters(), lr=0.3).step()
    torch.testing.assert_close(
        trained.model.state_dict(), module.state_dict(), rtol=1e-11, atol=1e-14
    )
    assert fedbound.check(tmp_path).ok


def test_frozen_parameters_get_no_noise_and_tied_ones_get_it_once(rows, tmp_path):
    module = Tied()
    model = fedbound.train(rows, module, out=tmp_path, **PRIVATE).model
    assert torch.equal(model.frozen.weight, module.frozen.weight)
    assert model.a.weight is model.b.weight
    assert not torch.equal(model.unused, module.unused)
    stored = load_file(tmp_path / "checkpoint.safetensors")
    assert sorted(stored) == ["a.bias", "a.weight", "b.bias", "scale", "unused"]
    assert torch.equal(stored["a.weight"][0], model.a.weight)


@pytest.mark.parametrize("layer", [nn.Dropout, nn.RReLU])
@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_each_client_has_its_own_random_layers_and_the_seed_fixes_them(engine, layer):
    same = {"x": -np.ones((8, 40)), "y": [0, 1] * 4, "client": np.arange(8) // 2}
    given = {"rows": same, "module": nn.Sequential(layer(), nn.Linear(40, 2))}
    tables = in_memory(model={"kind": "<module>"}, engine=engine, batch_size=None, cohort_size=2)
    tables["protocol"]["sampling"] = "fixed"
    run, kept = prepared(tables, **given), Keeper()
    next(run.rounds(watcher=kept))
    first, second = torch.cat([part.updates.raw[0] for part in kept.parts])
    assert not torch.allclose(first, second, rtol=0.01)

    state = torch.get_rng_state()
    measured, plain = records(tables, **given), records(tables, Detail.BASIC, **given)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(measured[-1].after.x, plain[-1].after.x)
    problem = prepared(tables, **given).problem  # f itself is without dropout
    logits = given["module"].eval()(-torch.ones(2, 40))
    expected = cross_entropy(logits, torch.arange(2)).item()
    assert problem.evaluate(problem.start[None]).loss.item() == pytest.approx(expected)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        self.seen += x.sum(0)
        return super().forward(x)


def spectral():
    """With a new weight, since the power iteration can reach a fixed point on the first one."""
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    nn.init.normal_(layer.parametrizations.weight.original)
    return layer


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), "'1' is a BatchNorm1d.*GroupNorm"),
        (Counting(), "'seen' changes as it runs"),
        (
            nn.Sequential(
                nn.Unflatten(1, (2, 2)),
                nn.InstanceNorm1d(2, track_running_stats=True),
                nn.Flatten(),
                nn.Linear(4, 3),
            ),
            "'1.running_mean' changes",
        ),
        (spectral(), "weight norm for spectral"),
        (Written(lambda m, x: m.b(x - x.mean(0))), "depends on the other rows"),
        (Written(lambda m, x, outer=nn.Linear(4, 4): m.b(outer(x))), "through a lambda"),  # noqa: B008
        (nn.Linear(5, 3), r"fails on a batch of shape \(3, 4\)"),
        (nn.Linear(4, 2), "logits of all 3 classes"),
        (nn.Linear(4, 3).requires_grad_(False), "no parameter to train"),
        (nn.Linear, "Give an nn.Module"),
        ("transformer", "should be logistic, mlp"),
        ("cnn", "at least 6×6"),
    ],
)
def test_an_unfit_model_is_refused_before_anything_is_written(rows, module, message, tmp_path):
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.train(rows, module, out=tmp_path / "run", classes=range(3), **PRIVATE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "shape", "classes", "parameters"),
    [("cnn", (784,), 62, 1_206_590), ("resnet18", (3, 8, 8), 10, 11_181_642)],
)
def test_the_built_in_networks_have_their_known_sizes_and_train(kind, shape, classes, parameters):
    x = torch.rand((classes, *shape), generator=torch.Generator().manual_seed(0))
    settings = PRIVATE | {"rounds": 1, "cohort_size": 1, "noise_multiplier": 0, "measure_every": 0}
    data = x, torch.arange(classes)
    trained = fedbound.train(data, kind, clients=1, test_fraction=0, **settings)
    assert sum(p.numel() for p in trained.model.parameters()) == parameters
    assert trained.clients["update_norm"].item() > 0
    assert trained.loss == pytest.approx(cross_entropy(trained.model(x), data[1]).item(), rel=1e-5)


def test_a_dataframe_gives_tables_a_model_and_the_names_to_read_them(rows):
    frame = pd.DataFrame(rows["x"], columns=list("abcd"))
    frame = frame.assign(
        site=[f"s{k}" for k in rows["client"]], kind=np.array(list("xyz"))[rows["y"]]
    )
    settings = PRIVATE | {"rounds": 30, "noise_multiplier": None, "target_epsilon": 500}
    trained = fedbound.train(
        frame, client_column="site", label_column="kind", replicates=2, seed=0, **settings
    )
    assert (len(trained.rounds), len(trained.clients), len(trained.models)) == (60, 300, 2)
    assert 499 < trained.privacy.epsilon <= 500
    assert trained.client_names == [f"s{k}" for k in range(5)]
    inputs = torch.tensor(frame[trained.feature_names].to_numpy(), dtype=torch.float32)
    guesses = np.array(trained.class_names)[trained.model(inputs).argmax(1)]
    assert (guesses == frame["kind"]).mean() > 0.7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clip_nrom": 1}, "Did you mean clip_norm"),
        ({"cohort_size": 6}, "only 5 clients"),
        (
            {"data": (np.full((8, 1), 1e300), [0, 1] * 4), "clients": 5, "scale": "none"},
            "too large for float32",
        ),
        ({"data": [np.ones((4, 1))]}, r"Give \(x, y\)"),
        ({"data": None}, "Give a DataFrame"),
        ({"model": Branching(4, 3), "engine": "vmap"}, "cannot be batched"),
    ],
)
def test_bad_arguments_to_train(rows, change, message):
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.train(**{"data": rows, **PRIVATE, **change})


CONFIG = """seed = 0\n[data]\nsource = "Rows.npz"\n[model]\nkind = "My Models.py:{}"\n[protocol]
rounds = 12\ncohort_size = 3\nlocal_lr = 0.1\nclip_norm = 1\nnoise_multiplier = 1\nbatch_size = 2"""
FACTORIES = """from torch import nn
def plain(): return nn.Linear(4, 3)
def sized(classes, width=5): return nn.Sequential(nn.LazyLinear(width), nn.Linear(width, classes))
def needy(depth): pass
def failing(): raise ValueError("no")
def empty(): pass
"""


@pytest.fixture
def project(rows, tmp_path):
    np.savez(tmp_path / "Rows.npz", **rows)
    (tmp_path / "My Models.py").write_text(FACTORIES)

    def run(factory, out="run"):
        (tmp_path / "run.toml").write_text(CONFIG.format(factory))
        return command("run", tmp_path / "run.toml", "--out", tmp_path / out)

    return run


@pytest.mark.parametrize("factory", ["plain", "sized"])
def test_a_config_finds_its_files_beside_it_and_says_what_it_read(project, factory, tmp_path):
    assert re.search("Clients: 5, with 29[567] training rows", project(factory).stderr)
    assert read_config(tmp_path / "run" / "config.toml").data.source == str(tmp_path / "Rows.npz")
    assert json.loads((tmp_path / "run" / "names.json").read_text())["classes"] == ["0", "1", "2"]
    project(factory, "again")
    one, two = (load_file(tmp_path / out / "checkpoint.safetensors") for out in ("run", "again"))
    torch.testing.assert_close(one, two, rtol=0, atol=0)

    (tmp_path / "Rows.npz").unlink()  # a run folder stands alone
    verdicts = fedbound.check(tmp_path / "run")
    assert (verdicts.ok, verdicts["protocol-clip"].verdict) == (True, "holds")
    assert verdicts["theorem2-variance"].estimated_constants


@pytest.mark.parametrize(
    ("factory", "message"),
    [("needy", "needs depth"), ("failing", "line 5: ValueError"), ("empty", "a NoneType")],
)
def test_a_bad_factory(project, factory, message):
    assert_refused(project(factory), message)


def test_a_run_from_memory_cannot_be_repeated_from_its_config(rows, tmp_path):
    fedbound.train(rows, out=tmp_path / "run", classes=range(3), **PRIVATE)
    again = command("run", tmp_path / "run" / "config.toml", "--out", tmp_path / "again")
    assert_refused(again, "is not stored")


def with_a_buffer(m, x):
    m.top.copy_(m.top.maximum(x.max()))
    return m.b(x)


def with_an_attribute(m, x):
    m.peak = max(m.peak, x.max().item())
    return m.b(x / m.peak)


@pytest.mark.parametrize("forward", [with_a_buffer, with_an_attribute])
def test_state_that_only_a_late_row_changes_stops_the_run(rows, forward):
    rows["x"][5, 0] = 123
    with pytest.raises(fedbound.InputError, match="bypass the clip"):
        fedbound.train(rows, Written(forward), rounds=1, test_fraction=0, **PLAIN)


@pytest.mark.parametrize("draw", [lambda x: dropout(x), lambda x: x + random.random()])
def test_any_global_generator_is_seeded_even_outside_training(rows, draw, tmp_path):
    module = Written(lambda m, x: m.b(draw(x)))
    losses = [fedbound.train(rows, module, out=tmp_path / n, rounds=2, **PLAIN).loss for n in "ab"]
    assert losses[0] == losses[1]
    assert json.loads((tmp_path / "a" / "summary.json").read_text())["stochastic"]


@pytest.mark.parametrize("sparse", [False, True])
def test_tokens_reach_an_embedding_and_a_bad_one_is_named(sparse):
    tokens, labels = torch.arange(24).view(12, 2) % 4, torch.arange(12) % 2
    module = nn.Sequential(nn.Embedding(4, 3, sparse=sparse), nn.Flatten(), nn.Linear(6, 2))
    settings = {**PLAIN, "rounds": 20, "clients": 5, "test_fraction": 0}
    assert torch.equal(
        fedbound.train((tokens, labels), module, **settings).model(tokens).argmax(1), labels
    )
    tokens[1, 1] = 9
    with pytest.raises(fedbound.InputError, match="the model fails on a batch"):
        fedbound.train((tokens, labels), module, **settings)


def test_a_saturated_softmax_refutes_no_claim(tmp_path):
    x = (1 + 0.1 * np.random.default_rng(0).normal(size=(32, 2100))).astype(np.float32)
    data = x, np.arange(32) % 2, np.repeat(range(6), [1, 2, 3, 5, 9, 12])
    keys = {"rounds": 6, "cohort_size": 6, "local_steps": 8, "batch_size": 4, "local_lr": 0.1}
    keys |= {"clip_norm": 1, "noise_multiplier": 0, "blur": 5, "test_fraction": 0}
    assert fedbound.check(fedbound.train(data, out=tmp_path, **keys).folder).ok


@pytest.mark.parametrize("model", [{"kind": "mlp", "hidden": [200]}, {"kind": "cnn"}])
@pytest.mark.slow
def test_a_low_rank_or_convolutional_run_in_float32_breaks_no_claim(model, tmp_path):
    keys = {"rounds": 15, "blur": 5, "sparsity": 0.5, "clip_norm": 0.15, "local_steps": 4}
    tables = digits(model=model, batch_size=1, dtype="float32", **keys)
    verdicts = fedbound.check(fedbound.run(tables, tmp_path))
    exact = "protocol-gate", "protocol-length", "protocol-clip", "eq16-repaired"
    assert (verdicts.ok, {verdicts[name].verdict for name in exact}) == (True, {"holds"})


@pytest.mark.parametrize(
    "host",
    [
        "",
        "torch.set_float32_matmul_precision('high'); cudnn.benchmark = True",
        "torch.backends.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_a_module_can_use_cudnns_flags_and_the_hosts_switches_come_back(host):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul

    def switches():
        precisions = [s.fp32_precision for s in (cudnn.conv, cudnn.rnn, matmul)]
        return precisions, cudnn.deterministic, cudnn.benchmark

    generic = torch.backends.flags(fp32_precision="none")
    with full_precision(), generic:  # which undo the host's
        cudnn.allow_tf32, cudnn.deterministic, cudnn.fp32_precision = True, False, "none"
        exec(host)
        before = switches()
        with full_precision():
            with cudnn.flags(enabled=False):
                pass
            assert "tf32" not in switches()[0]
            assert (*switches()[1:], matmul.allow_tf32) == (True, False, False)
        assert switches() == before


def test_tf32_is_off_during_a_run_only():
    convolutions = torch.backends.cudnn.conv
    with full_precision():
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_factorys_annotations_may_name_what_is_not_imported(rows, tmp_path):
    text = "from torch import nn\ndef make(classes: Count) -> Net: return nn.Linear(4, classes)"
    (tmp_path / "model.py").write_text(text)
    trained = fedbound.train(rows, f"{tmp_path / 'model.py'}:make", rounds=1, **PLAIN)
    assert trained.model.out_features == 3


def test_full_batches_are_lined_up_again_when_other_clients_train(rows):
    tables = in_memory(model={"kind": "mlp"}, batch_size=None)
    problem = prepared(tables, rows=rows).problem
    for clients in [0, 3], [0, 3], [3, 0], [1, 2]:
        local = problem.local(problem.start[None], np.array([clients]), None)
        found = local.gradient(problem.start.new_zeros((1, 2, local.width)), 0)[0]
        expected = [problem.client_gradient(problem.start, client, None) for client in clients]
        torch.testing.assert_close(found, torch.stack(expected))

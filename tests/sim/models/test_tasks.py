"""Regression, single logits, labels for each token, own losses and the scores, against oracles."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from plain_torch import CLIENT, COUNTS, EXACT, assert_same_weights, descended
from sklearn import metrics
from torch import nn
from torch.nn import functional

import fedbound
from fedbound.sim.config.data import Data
from fedbound.sim.data.federation import load_federation
from fedbound.sim.models import learner

from builders import command, in_memory, prepared

N = sum(COUNTS)
RNG = np.random.default_rng(0)
X = torch.tensor(RNG.normal(size=(N, 4)))
Y = X @ torch.tensor([1.0, -2, 0.5, 0]).double() + 3 + torch.tensor(RNG.normal(size=N))
CLASSES = (X[:, :3] + torch.tensor(RNG.normal(size=(N, 3)))).argmax(1)
TOKENS = torch.tensor(RNG.integers(6, size=(N, 5)))
TAGS = (TOKENS % 3).where(torch.tensor(RNG.random((N, 5)) < 0.6), -100)
TAGS[3], TAGS[0, 0] = -100, 1


def seeded(make):
    torch.manual_seed(0)
    return make().double()


def test_linear_regression_ends_at_the_weighted_least_squares():
    trained = fedbound.train((X, Y, CLIENT), "linear", **EXACT | {"rounds": 150, "local_lr": 0.2})
    root = np.repeat(np.array(COUNTS) ** -0.5, COUNTS)
    design = np.column_stack([X, np.ones(N)]) * root[:, None]
    best, (squares,), *_ = np.linalg.lstsq(design, Y.numpy() * root)
    found = torch.cat([p.detach().flatten() for p in trained.model.parameters()])
    np.testing.assert_allclose(found, best, atol=1e-5)
    assert trained.loss == pytest.approx(squares / len(COUNTS))
    assert (trained.test_accuracy, trained.class_names) == (None, [])


@pytest.mark.parametrize("engine", ["batched", "vmap", "loop"])
@pytest.mark.parametrize("y", [Y, torch.stack([Y, X[:, 0]], 1)], ids=["one", "two"])
def test_an_mlp_on_numbers_takes_torchs_steps(engine, y, tmp_path):
    settings = EXACT | {"hidden": [3], "engine": engine, "measure_every": 1}
    start = fedbound.train((X, y, CLIENT), "mlp", **settings | {"local_lr": 1e-30}).model
    trained = fedbound.train((X, y, CLIENT), "mlp", out=tmp_path, **settings)
    expected = descended(start, X, y, lambda z, y: functional.mse_loss(z.view(y.shape), y))
    assert_same_weights(trained.model, expected)
    assert engine != "batched" or fedbound.check(tmp_path).ok


@pytest.mark.parametrize(("kind", "shape"), [("mlp", (70,)), ("cnn", (1, 6, 6))])
def test_the_fast_paths_of_a_regression_agree_with_autograd(kind, shape):
    data = torch.tensor(RNG.normal(size=(N, *shape))), Y, CLIENT
    settings = EXACT | {"rounds": 1, "local_steps": 4, "batch_size": 2, "local_lr": 0.01}
    fast, plain = (fedbound.train(data, kind, engine=e, **settings) for e in ("auto", "loop"))
    assert_same_weights(fast.model, plain.model)


def bce(logits, labels):
    return functional.binary_cross_entropy_with_logits(logits.view(labels.shape), labels.double())


def by_token(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class ClassesFirst(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).mT


def linear(outputs, *more):
    return lambda: nn.Sequential(nn.Linear(4, outputs), *more)


def tagger():
    return nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 3))


def pinball(outputs, labels):
    errors = labels[:, None] - outputs
    return torch.maximum(errors * torch.tensor([0.1, 0.9]), errors * torch.tensor([-0.9, -0.1]))


def branching(outputs, labels):
    return (outputs[:, 0] - labels).abs().mean() if labels.isfinite().all() else None


def hinge(outputs, labels):
    return (1 - outputs * labels).relu().mean()


WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double(), reduction="none")
SMOOTHED = nn.CrossEntropyLoss(label_smoothing=0.1)
TASKS = {  # a module, its rows, the loss that it is given, and the loss that torch is
    "a number": (linear(1), X, Y, None, lambda z, y: (z[:, 0] - y).square().mean()),
    "a column of logits": (linear(1), X, Y > 3, None, bce),
    "flat logits": (linear(1, nn.Flatten(0)), X, (Y > 3).double(), None, bce),
    "several yes or no": (linear(4), X, (X > 0).long(), None, bce),
    "tokens": (tagger, TOKENS, TAGS, None, by_token),
    "classes first": (lambda: ClassesFirst(6, 3), TOKENS, TAGS, None, functional.cross_entropy),
    "pixels, as many across as classes": (
        lambda: nn.Conv2d(1, 2, 1),
        X.view(N, 1, 2, 2),
        (X > 0).long().view(N, 2, 2),
        None,
        functional.cross_entropy,
    ),
    "own signs": (linear(1, nn.Flatten(0)), X, (Y > 3) * 2 - 1, hinge, hinge),
    "own mean": (linear(3), X, CLASSES, SMOOTHED, SMOOTHED),
    "own rows": (linear(3), X, CLASSES, WEIGHTED, lambda z, y: WEIGHTED(z, y).mean()),
    "own binary": (linear(1), X, (Y > 3).long(), nn.BCEWithLogitsLoss(), bce),
    "own l1": (linear(1), X, Y, nn.L1Loss(), branching),
    "own branching": (linear(1), X, Y, branching, branching),
    "own quantiles": (linear(2), X, Y, pinball, lambda z, y: pinball(z, y).mean()),
    "own tokens": (tagger, TOKENS, TAGS, by_token, by_token),
    "own each token": (
        lambda: ClassesFirst(6, 3),
        TOKENS,
        TAGS,
        nn.CrossEntropyLoss(reduction="none"),
        functional.cross_entropy,
    ),
}


@pytest.mark.parametrize(("make", "x", "y", "own", "plain"), TASKS.values(), ids=TASKS)
def test_each_task_takes_torchs_steps_and_reports_torchs_loss(make, x, y, own, plain):
    module = seeded(make)
    data = {"x": x, "y": y, "client": CLIENT, "x_test": x[5:], "y_test": y[5:]}
    trained = fedbound.train(data, module, loss=own, **EXACT)
    expected = descended(module, x, y, plain)
    assert_same_weights(trained.model, expected)
    assert trained.scores["test_loss"] == pytest.approx(plain(expected(x[5:]), y[5:]).item())
    each = map(plain, expected(x).split(COUNTS), y.split(COUNTS))
    assert trained.loss == pytest.approx(sum(each).item() / len(COUNTS))


@pytest.mark.parametrize(
    ("make", "y", "loss"),
    [
        (linear(1, nn.Sigmoid()), Y > 3, nn.BCELoss()),
        (linear(3, nn.Softmax(1)), CLASSES, lambda p, y: functional.nll_loss(p.log(), y)),
    ],
)
def test_probabilities_under_an_own_loss_are_scored_and_predicted_as_such(make, y, loss):
    data = {"x": X, "y": y, "client": CLIENT, "x_test": X, "y_test": y}
    trained = fedbound.train(data, seeded(make), loss=loss, **EXACT)
    chances = trained.model(X).detach()
    chances = chances if chances.shape[1] > 1 else torch.cat([1 - chances, chances], 1)
    np.testing.assert_allclose(trained.predictor.predict_proba(X), chances)
    assert trained.scores["test_loss"] == pytest.approx(metrics.log_loss(y, chances))
    assert trained.test_accuracy == pytest.approx(metrics.accuracy_score(y, chances.argmax(1)))
    shares = np.tile(np.bincount(y) / N, (N, 1))
    assert trained.baseline["test_loss"] == pytest.approx(metrics.log_loss(y, shares))


class Normalised(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    "last",
    [
        nn.Softmax(1),
        Normalised(lambda z: z.log_softmax(1).exp()),
        Normalised(lambda z: z.exp() / z.exp().sum(1, keepdim=True)),
    ],
)
def test_a_module_that_ends_in_a_softmax_trains_and_predicts_as_its_logits_do(last):
    logits = seeded(linear(3))
    plain = fedbound.train((X, CLASSES, CLIENT), logits, **EXACT)
    trained = fedbound.train((X, CLASSES, CLIENT), nn.Sequential(logits, last), **EXACT)
    chances = trained.predictor.predict_proba(X)
    np.testing.assert_allclose(chances, plain.predictor.predict_proba(X), rtol=1e-6)
    np.testing.assert_allclose(chances, trained.model(torch.as_tensor(X)).detach(), rtol=1e-6)
    assert trained.loss == pytest.approx(plain.loss)


def test_minibatches_of_tokens_are_unbiased_in_every_engine():
    tables = in_memory(model={"kind": "<module>"}, batch_size=1)
    rows = {"x": TOKENS.numpy(), "y": TAGS.numpy(), "client": CLIENT}
    module = seeded(tagger)
    problem, size = prepared(tables, rows=rows, module=module).problem, COUNTS[2]
    x, tags = TOKENS.split(COUNTS)[2], TAGS.split(COUNTS)[2]
    exact = torch.autograd.grad(by_token(module(x), tags), [*module.parameters()])
    every_row = (np.arange(size) + 0.5).reshape(1, size, 1, 1) / size
    local = problem.local(problem.start[None], np.full((1, size), 2), every_row)
    batched = local.gradient(problem.start.new_zeros((1, size, local.width)), 0)[0]
    looped = torch.stack([problem.client_gradient(problem.start, 2, s[0]) for s in every_row[0]])
    for found in batched, looped:
        torch.testing.assert_close(found.mean(0), torch.cat([part.flatten() for part in exact]))


def test_a_configs_own_loss_trains_a_built_in_model_and_is_fingerprinted(tmp_path):
    np.savez(tmp_path / "rows.npz", x=X, y=Y, client=CLIENT)
    (tmp_path / "loss.py").write_text("def l1(z, y): return (z[:, 0] - y).abs()")
    (tmp_path / "run.toml").write_text(
        'dtype = "float64"\n[data]\nsource = "rows.npz"\ntest_fraction = 0\n'
        '[model]\nkind = "linear"\nloss = "loss.py:l1"\n[protocol]\nrounds = 2\ncohort_size = 4\n'
        "local_lr = 0.1\nclip_norm = 1e9\nnoise_multiplier = 0"
    )
    run = fedbound.run(tmp_path / "run.toml", tmp_path / "run")
    start = nn.Linear(4, 1).double()
    nn.init.zeros_(start.weight), nn.init.zeros_(start.bias)
    outputs = descended(start, X, Y, branching)(X)
    expected = sum(map(branching, outputs.split(COUNTS), Y.split(COUNTS))).item() / len(COUNTS)
    assert json.loads((run / "summary.json").read_text())["final_loss"] == pytest.approx(expected)
    assert fedbound.check(run).ok
    (tmp_path / "loss.py").write_text("def l1(z, y): return (z[:, 0] - y).square()")
    with pytest.raises(fedbound.InputError, match=r"model\.loss .* has changed"):
        fedbound.run(tmp_path / "run.toml", run, resume=True)


class Remembering:
    seen = 0

    def __call__(self, outputs, labels):
        self.seen = max(self.seen, labels.max().item() > 100)
        return (outputs[:, 0] - labels).square() * (1 + self.seen)


@pytest.mark.parametrize(
    ("y", "model", "keys", "message"),
    [
        (CLASSES, linear(3), {"loss": nn.CrossEntropyLoss(reduction="sum")}, "not the mean"),
        (CLASSES, linear(3), {"loss": nn.CrossEntropyLoss(WEIGHTED.weight)}, 'reduction="none"'),
        (Y, linear(1), {"loss": lambda z, y: z[:, 0] + torch.rand(len(z))}, "not the mean|random"),
        (Y, linear(1), {"loss": lambda z, y: y - z[:, 0].detach()}, "no gradient"),
        (Y, linear(1), {"loss": lambda z: z}, r"called as loss\(outputs, labels\)"),
        (Y, linear(2), {}, "1 number for each"),
        (CLASSES, linear(1), {}, 'model.task = "regression"'),
        (Y > 3, linear(1, nn.Sigmoid(), nn.Flatten(0)), {}, "ends in a sigmoid"),
        (CLASSES.where(CLASSES > 0, -100), linear(3), {}, "label -100 is torch's mark"),
        (CLASSES.where(CLASSES > 0, -100), "logistic", {}, "label -100 is torch's mark"),
        (Y, "logistic", {}, 'model.kind = "linear"'),
        (Y, "linear", {"task": "classification"}, "linear is for regression"),
        (Y, "linear", {"classes": [0, 1]}, "Remove data.classes"),
        (Y.where(Y > 0, torch.nan), "linear", {}, r"y\[\d+\]: the value is missing"),
        (np.array(["a", "b"])[CLASSES % 2], "linear", {}, "these are names"),
        (TAGS, "mlp", {}, "a module of your own"),
    ],
)
def test_what_does_not_fit_a_task_is_refused(y, model, keys, message):
    with pytest.raises(fedbound.InputError, match=message):
        fedbound.train(
            (X, y, CLIENT), model if isinstance(model, str) else seeded(model), **EXACT, **keys
        )


def test_a_loss_that_remembers_a_late_row_stops_the_run():
    x, y = X.repeat(3, 1), Y.repeat(3).index_fill(0, torch.tensor(2), 123)
    with pytest.raises(fedbound.InputError, match="Keep no state"):
        fedbound.train((x, y, np.tile(CLIENT, 3)), seeded(linear(1)), loss=Remembering(), **EXACT)


@pytest.mark.parametrize("y", [Y, (Y > 4).long(), CLASSES], ids=["number", "two", "three"])
def test_the_scores_and_their_baselines_are_scikit_learns(y, monkeypatch, tmp_path):
    monkeypatch.setattr(learner, "_MOST_AT_ONCE", 100)
    x = X.round()  # with ties
    data = {"x": x, "y": y, "client": CLIENT, "x_test": x[3:], "y_test": y[3:]}
    settings = EXACT | {"replicates": 2, "noise_multiplier": 0.3, "clip_norm": 1}
    kind = "linear" if y is Y else "logistic"
    trained, truth = fedbound.train(data, kind, out=tmp_path, **settings), y[3:].numpy()

    def scored(outputs):
        if y is Y:
            loss = metrics.mean_squared_error(truth, outputs)
            return {"test_loss": loss, "test_r2": metrics.r2_score(truth, outputs)}
        chances = torch.as_tensor(outputs).softmax(1).numpy()
        ranked = chances[:, 1] if chances.shape[1] == 2 else chances
        return {
            "test_loss": metrics.log_loss(truth, chances),
            "test_accuracy": metrics.accuracy_score(truth, chances.argmax(1)),
            "test_balanced_accuracy": metrics.balanced_accuracy_score(truth, chances.argmax(1)),
            "test_auc": metrics.roc_auc_score(truth, ranked, multi_class="ovr"),
        }

    each = pd.DataFrame([scored(model(x[3:]).detach()) for model in trained.models])
    assert trained.scores == pytest.approx(each.mean().to_dict())
    constant = [y.mean()] if y is Y else np.log(np.bincount(y))  # fitted to the training labels
    assert trained.baseline == pytest.approx(scored(np.tile(constant, (len(truth), 1))), abs=1e-12)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["final_test_loss"] == pytest.approx(each["test_loss"].mean())


def test_a_tables_label_is_read_as_its_features_are_and_the_result_has_a_baseline(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": Y, "client": CLIENT}).round(4)
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    settings = EXACT | {"test_fraction": 0.3, "measure_every": 1}
    given = fedbound.train(frame, "mlp", **settings)
    read = fedbound.train(tmp_path / "t.csv", "mlp", out=tmp_path / "run", **settings)
    assert read.scores == given.scores
    said = command("run", tmp_path / "run" / "config.toml", "--out", tmp_path / "run", "--resume")
    assert f"R² {read.scores['test_r2']:.3f} ({read.baseline['test_r2']:.3f})" in said.stdout


def held_out_users(clients):
    rows = {"x": np.array(clients, float), "y": np.arange(len(clients)) % 2, "client": clients}
    spec = Data(source="<rows>", hold_out="users", validation_fraction=0.25)
    data = load_federation(spec, 0, rows=rows)
    assert (
        data.features[:, 0].tolist()
        == np.repeat(data.client_names, data.counts).astype(int).tolist()
    )
    return [set(features[:, 0]) for features in data.all_features]


def test_users_are_held_out_whole_and_each_by_its_own_id():
    train, test, validation = parts = held_out_users([*range(1000)] * 2)
    assert len(train) + len(test) + len(validation) == 1000
    assert [len(test), len(validation)] == pytest.approx([200, 200], abs=40)
    assert held_out_users([*range(1, 1000)] * 3) == [part - {0} for part in parts]
    with pytest.raises(fedbound.InputError, match="names its users"):
        fedbound.train((X, CLASSES), clients=4, hold_out="users", **EXACT)

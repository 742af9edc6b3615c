"""The batched engine against the reference, and both against a plain NumPy round."""

import multiprocessing
import time
from threading import current_thread
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedbound.sim.algorithm import step
from fedbound.sim.algorithm.engines import train_batched
from fedbound.sim.compute.blocks import blocks
from fedbound.sim.compute.devices import threads
from fedbound.sim.compute.threads import side_by_side
from fedbound.sim.config.file import parse_config
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import Detail
from fedbound.sim.models import low_rank

from builders import (
    EVERYTHING,
    assert_same_runs,
    digits,
    first_round,
    in_memory,
    prepared,
    records,
    separable,
)


@st.composite
def options(draw, clients):
    local_lr = draw(st.sampled_from([0.01, 0.13, 0.4]))
    return {
        "seed": draw(st.integers(0, 2**40)),
        "replicates": draw(st.integers(1, 2)),
        "rounds": draw(st.integers(1, 3)),
        "cohort_size": draw(st.integers(1, clients)),
        "sampling": draw(st.sampled_from(["poisson", "fixed"])),
        "local_steps": draw(st.integers(1, 4)),
        "local_lr": local_lr,
        "server_lr": draw(st.sampled_from([1, 0.3, 2.5])),
        "clip_norm": draw(st.sampled_from([0.011, 0.17, 9])),
        "noise_multiplier": draw(st.sampled_from([0, 0.7])),
        "noise_at": draw(st.sampled_from(["clients", "server"])),
        "blur": draw(st.sampled_from([0, 0.3, 1])) / local_lr,
        "blur_gate": draw(st.sampled_from(["outside", "always"])),
        "sparsity": draw(st.sampled_from([0, 0.3, 0.8])),
        "sparsity_score": draw(st.sampled_from(["utility", "magnitude"])),
    }


@st.composite
def objectives(draw):
    clients, sizes = (
        draw(st.integers(1, 4)),
        draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)),
    )
    rng, d = np.random.default_rng(draw(st.integers(0, 999))), sum(sizes)
    return separable(
        rng.uniform(-1, 2, (clients, d)).tolist(),
        centers=rng.normal(size=(clients, d)).tolist(),
        gradient_noise=(rng.normal(size=d) * draw(st.booleans())).tolist(),
        shape=draw(st.sampled_from(["huber", "cosine", "quadratic"])),
        tensor_sizes=sizes,
        **draw(options(clients)),
    )


@st.composite
def classifiers(draw):
    return digits(
        clients=4,
        partition=draw(st.sampled_from(["iid", "dirichlet"])),
        model=draw(
            st.sampled_from([{}, {"kind": "mlp", "hidden": [5]}, {"kind": "mlp", "hidden": [4, 3]}])
        ),
        batch_size=draw(st.sampled_from([None, 1, 5])),
        **draw(options(4)),
    )


@settings(max_examples=150)
@given(objectives())
def test_the_engines_agree_on_objectives(tables):
    assert_same_runs(records(tables), records(tables | {"engine": "loop"}))


@pytest.mark.slow
@settings(max_examples=60)
@given(classifiers())
def test_the_engines_agree_on_classifiers(tables):
    assert_same_runs(records(tables), records(tables | {"engine": "loop"}))


def uneven_rows(seed, shape, largest):
    rng = np.random.default_rng(seed)
    counts = [1, 2, 5, largest]
    x = rng.random((sum(counts), *shape))
    return {"x": x, "y": np.arange(len(x)) % 3, "client": np.repeat(range(4), counts)}


@settings(max_examples=40)
@given(options(4), st.sampled_from([1, 3]), st.sampled_from([3, 40]), st.sampled_from([1, 2**16]))
def test_a_wide_layer_trains_the_same_in_the_span_of_its_rows(keys, batch_size, largest, group):
    keys |= {"local_steps": keys["local_steps"] + 1, "batch_size": batch_size}
    tables = in_memory(model={"kind": "mlp", "hidden": [14]}, **keys)
    rows = uneven_rows(keys["seed"], (300,), largest)
    assert prepared(tables, rows=rows).problem.most_rank
    with patch.object(low_rank, "_GROUP", group):
        ours = records(tables, rows=rows)
    assert_same_runs(ours, records(tables | {"engine": "loop"}, rows=rows))


@pytest.mark.parametrize("side", [-1e-5, 1e-5])
def test_the_gate_follows_the_update_itself_where_the_gram_matrix_cancels(side):
    """The rows are nearly the same, with opposite labels, so ‖u‖ is far below its terms."""
    x = 30 + 0.01 * np.random.default_rng(0).normal(size=(2, 2100))
    rows = {"x": x, "y": np.arange(2), "client": np.zeros(2, int)}
    tables = in_memory(cohort_size=1, batch_size=2, dtype="float32")
    problem = prepared(tables, rows=rows).problem
    assert problem.most_rank
    local = problem.local(problem.start[None], np.zeros((1, 1), int), np.array([[[[0.1, 0.9]]]]))
    u = local.gradient(torch.zeros(1, 1, local.width), 0)
    length = local.expand(u).double().norm().item()
    assert local._estimated_length(u).item() != pytest.approx(length, rel=1e-3)
    assert local.length(u).item() == pytest.approx(length, rel=1e-5)
    assert local.beyond(u, length * (1 + side)).item() == (side < 0)


@settings(max_examples=12)
@given(options(4), st.sampled_from([None, 1, 3]), st.sampled_from([(36,), (7, 9), (3, 8, 7)]))
def test_the_cnn_trains_the_same_by_hand(keys, batch_size, shape):
    tables = in_memory(model={"kind": "cnn"}, batch_size=batch_size, **keys | {"rounds": 1})
    rows = uneven_rows(keys["seed"], shape, 6)
    assert prepared(tables, rows=rows).engine is train_batched
    assert_same_runs(records(tables, rows=rows), records(tables | {"engine": "loop"}, rows=rows))


@pytest.mark.parametrize("model", [{"kind": "mlp", "hidden": [200]}, {"kind": "cnn"}])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_blocks_side_by_side_give_the_same_bits_as_one_thread(model, mode, monkeypatch):
    monkeypatch.setattr(step, "_SMALL_ROUND", 0)
    keys = {"blur": 2, "sparsity": 0.5, "replicates": 2, "dtype": "float32"}
    run = prepared(digits(model=model, block_megabytes=0.01, noise_at="clients", **keys))
    runs, names = [], set()
    local = run.problem.local
    run.problem.local = lambda *given: (names.add(current_thread().name), local(*given))[1]
    for count in 1, 2:
        with threads(count), mode():
            runs.append([(r.after.x, r.measured) for r in simulate(run, lambda _: Detail.STEPS)])
            assert torch.get_num_threads() == count
    assert len(names) > 1
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_failing_block_stops_the_lanes_and_restores_the_pool():
    started, ended = [], []

    def work(block):
        started.append(block)
        time.sleep(0.05 * block.columns.start)
        ended.append(block)
        return 1 / block.columns.start

    with threads(2):
        with pytest.raises(ZeroDivisionError), side_by_side(work, [*blocks(1, 99, 1)], 2) as each:
            list(each)
        assert (torch.get_num_threads(), len(ended)) == (2, len(started))
    assert len(started) <= 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_lanes_of_its_own():
    def use_lanes():
        with side_by_side(abs, [-1, -2, -3], 2) as each:
            assert list(each) == [1, 2, 3]

    use_lanes()
    child = multiprocessing.get_context("fork").Process(target=use_lanes, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


@settings(max_examples=25)
@given(options(4), st.sampled_from([None, 2]), st.sampled_from(["logistic", "mlp", "<module>"]))
def test_vmap_agrees_with_the_loop(keys, batch_size, kind):
    tables = in_memory(model={"kind": kind}, batch_size=batch_size, **keys)
    torch.manual_seed(keys["seed"])
    module = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))
    given = {"rows": uneven_rows(keys["seed"], (1, 3, 3), 9), "module": module}
    assert_same_runs(*(records(tables | {"engine": e}, **given) for e in ("vmap", "loop")))


class Reader(nn.Module):
    def __init__(self, kind, hidden):
        super().__init__()
        self.cell, self.head = kind(3, hidden, 2, batch_first=True), nn.Linear(hidden, 3)

    def forward(self, rows):
        return self.head(self.cell(rows)[0][:, -1])


SIZED = {
    "lstm": lambda size: Reader(nn.LSTM, size),
    "gru": lambda size: Reader(nn.GRU, size),
    "convolution": lambda size: nn.Sequential(
        nn.Conv1d(4, size * size, 3), nn.Flatten(), nn.Linear(size * size, 3)
    ),
    "attention": lambda size: nn.Sequential(
        nn.TransformerEncoderLayer(3, 1, size * size, 0, batch_first=True), nn.Flatten()
    ),
}


@pytest.mark.parametrize("name", SIZED)
def test_fused_layers_are_batched_in_a_small_module_and_looped_in_a_large_one(name):
    tables, rows = in_memory(model={"kind": "<module>"}, rounds=1), uneven_rows(0, (4, 3), 9)
    rows["y"] = np.arange(len(rows["y"])) % (12 if name == "attention" else 3)
    small = {"rows": rows, "module": SIZED[name](2).double()}
    assert prepared(tables, **small).engine is train_batched
    assert_same_runs(records(tables, **small), records(tables | {"engine": "loop"}, **small))
    assert prepared(tables, rows=rows, module=SIZED[name](150)).engine is not train_batched


@pytest.mark.parametrize("name", SIZED)
def test_a_user_who_overflows_in_a_batch_changes_no_other(name):
    """A kernel that padded its groups with zeros would spread 0·∞ to the neighbours."""
    tables = in_memory(model={"kind": "<module>"}, dtype="float32")
    rows = uneven_rows(0, (4, 3), 9) | {"y": np.arange(17) % (12 if name == "attention" else 3)}
    problem = prepared(tables, rows=rows, module=SIZED[name](2)).problem
    local = problem.local(problem.start[None], np.arange(4)[None], np.full((1, 4, 1, 4), 0.5))
    u = torch.zeros(1, 4, local.width)
    usual = local.gradient(u, 0)
    u[0, 1] = torch.inf
    found = local.gradient(u, 0)
    assert not found[0, 1].isfinite().all()
    assert torch.equal(found[0, [0, 2, 3]], usual[0, [0, 2, 3]])


def plain_update(config, client, signs):
    """Steps 2 to 4 of the protocol, sharing no code with sim/."""
    o, p = config.objective, config.protocol
    slope = {"huber": lambda r: np.clip(r, -1, 1), "cosine": np.sin, "quadratic": lambda r: r}

    def gradient(u, q):
        r = np.array(o.start or 1) + u - o.centers[client]
        return o.weights[client] * slope[o.shape](r) + signs[q] * np.array(o.gradient_noise)

    u = np.zeros(o.size[1])
    for q in range(p.local_steps):
        gate = p.blur_gate == "always" or np.linalg.norm(u) > p.clip_norm
        u = u - p.local_lr * (gradient(u, q) + p.blur * gate * u)
    if p.sparsity:
        scores = abs(u * gradient(u, -1) if p.sparsity_score == "utility" else u)
        for part in np.split(np.arange(len(u)), np.cumsum(o.tensor_sizes)[:-1]):
            keep = max(1, int((1 - p.sparsity) * len(part) + 0.5))
            u[part[np.argsort(-scores[part], kind="stable")[keep:]]] = 0
    return u * min(1, p.clip_norm / np.linalg.norm(u))


@given(objectives())
def test_a_round_is_the_protocol_as_written(tables):
    config, round_ = parse_config(tables), first_round(tables)
    clients, present, samples, *_ = round_.cohort
    total = np.zeros(config.objective.size[1])
    for slot in np.flatnonzero(present[0]):
        signs = np.zeros(9) if samples is None else np.where(samples[0, slot, :, 0] < 0.5, -1, 1)
        total += plain_update(config, clients[0, slot], signs)
    step = config.protocol.server_lr * (
        total / config.protocol.cohort_size + round_.noise[0].numpy()
    )
    np.testing.assert_allclose(round_.next_x[0], 1 + step, rtol=1e-11, atol=1e-13)


def test_a_run_depends_on_its_seed_and_on_nothing_else():
    state = torch.get_rng_state()
    plain = records(digits(), Detail.BASIC)[-1].after.x
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(records(digits(), EVERYTHING)[-1].after.x, plain)
    assert not torch.equal(records(digits(seed=1))[-1].after.x, plain)

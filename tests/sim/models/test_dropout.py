"""Dropout's masks come from each user's own draws, so users with dropout train together."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fedbound.sim.algorithm.engines import train_batched
from fedbound.sim.compute import by_name
from fedbound.sim.models.dropout import Dropout, KeyedDropout, keys_from, row_keys

from builders import assert_same_runs, in_memory, prepared, records


class Between(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(6, 8), nn.Linear(8, 3), middle

    def forward(self, rows):
        return self.b(self.middle(self.a(rows), self.training))


def chain(*layers, inputs=6, hidden=8):
    return nn.Sequential(nn.Linear(inputs, hidden), *layers, nn.Linear(hidden, 3))


BY_HAND = {
    "after": lambda: chain(nn.Tanh(), nn.Dropout(0.3)),
    "before": lambda: chain(nn.Dropout(0.3, inplace=True), nn.GELU()),
    "everywhere": lambda: nn.Sequential(
        nn.Dropout(0.2), *chain(nn.Dropout(0.4), nn.Sigmoid(), nn.Dropout(0.1))
    ),
    "wide": lambda: chain(nn.ReLU(), nn.Dropout(), inputs=300, hidden=14),
    "wide inputs": lambda: nn.Sequential(nn.Dropout(), *chain(inputs=300, hidden=14)),
}
BY_VMAP = {
    "layer norm": lambda: chain(nn.LayerNorm(8), nn.Dropout()),
    "twice": lambda: chain(nn.Dropout(0.2), nn.Dropout(0.3)),
    "the logits": lambda: nn.Sequential(*chain(), nn.Dropout(0.2)),
    "channels": lambda: chain(nn.Unflatten(1, (4, 2)), nn.Dropout1d(), nn.Flatten()),
    "alpha": lambda: chain(nn.SELU(), nn.AlphaDropout(0.2)),
    "noise": lambda: Between(lambda z, _: z * torch.rand_like(z) + torch.randn_like(z)),
    "attention": lambda: chain(
        nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 5, batch_first=True), nn.Flatten()
    ),
}
DRAWING_MORE = {
    "coins": lambda z, training: functional.dropout(z, 0.5, training) + z.sigmoid().bernoulli(),
    "checkpointed": lambda z, training: checkpoint(
        lambda z: functional.dropout(z, 0.5, training).tanh(), z, use_reentrant=True
    ),
    "checkpointed anew": lambda z, training: checkpoint(
        lambda z: functional.dropout(z, 0.5, training).tanh(), z, use_reentrant=False
    ),
}


def given(make):
    torch.manual_seed(0)
    module, counts = make().double(), [1, 2, 5, 9]
    width = next(module.parameters()).shape[1]
    x = np.random.default_rng(0).normal(size=(sum(counts), width))
    rows = {"x": x, "y": np.arange(len(x)) % 3, "client": np.repeat(range(4), counts)}
    return {"module": module, "rows": rows}


@pytest.mark.parametrize(
    "keys", [{"batch_size": 3}, {"batch_size": None}, {"example_clip_norm": 0.5}], ids=str
)
@pytest.mark.parametrize("name", BY_HAND | BY_VMAP)
def test_users_train_together_as_each_would_alone_by_autograd(name, keys):
    tables = in_memory(model={"kind": "<module>"}, rounds=1, clip_norm=9, **keys)
    own = given((BY_HAND | BY_VMAP)[name])
    run = prepared(tables, **own)
    assert (run.engine, run.problem.by_hand) == (train_batched, name in BY_HAND)
    assert (run.clients_at_once > 1, run.stochastic) == (True, True)
    assert bool(run.problem.most_rank) == (name == "wide" and keys == {"batch_size": 3})
    assert_same_runs(records(tables, **own), records(tables | {"engine": "loop"}, **own))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", DRAWING_MORE)
def test_a_module_that_draws_anything_more_trains_one_user_at_a_time(name):
    own = given(lambda: Between(DRAWING_MORE[name]))
    run = prepared(in_memory(model={"kind": "<module>"}), **own)
    assert (run.problem.drops, run.clients_at_once) == (False, 1)


@pytest.mark.parametrize("batch_size", [1, None])
def test_each_user_round_step_and_replicate_has_a_mask_of_its_own(batch_size):
    """With inputs of 1, a weight's gradient is zero exactly where its input was dropped."""
    rows = {"x": np.ones((3, 200)), "y": [0, 1, 0], "client": np.arange(3)}
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(200, 2))
    keys = {"batch_size": batch_size, "local_steps": 2, "replicates": 2}
    tables = in_memory(model={"kind": "<module>"}, cohort_size=3, **keys)
    run, masks = prepared(tables, rows=rows, module=module), []
    x = run.start().x
    for t in range(2):
        cohort = run.draws.cohort(t)
        local = run.problem.local(x, cohort.clients, cohort.samples)
        for q in range(2):
            gradient = local.gradient(x.new_zeros((2, 3, local.width)), q)
            masks += [*(gradient[..., :200] == 0).flatten(0, 1).numpy()]
    assert len(np.unique(masks, axis=0)) == 24
    assert stats.binomtest(int(np.sum(masks)), np.size(masks), 0.25).pvalue > 1e-3


def test_the_bits_are_splitmix64():
    keys = np.array([0, 1, 2**63 + 5, 2**64 - 1], np.uint64)
    words = by_name.derived(keys[:, None], np.arange(3) + (2 << 32) - 1)
    kept = words.view(np.int16)[:, :10] >= 0
    found = Dropout(0.5, 2).factors(torch.from_numpy(keys.view(np.int64)), 10, torch.float64)
    np.testing.assert_array_equal(found, 2 * kept)


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_entries_rows_and_calls_drop_independently_at_the_rate(rate):
    keys = row_keys(keys_from(np.array([0.5]), torch.device("cpu")), torch.arange(40_001))
    with KeyedDropout(keys):
        calls = [functional.dropout(torch.ones(len(keys), 5).double(), rate) for _ in range(2)]
    values = torch.cat(calls, 1).numpy()
    assert values.max() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert stats.binomtest(int((values == 0).sum()), values.size, rate).pvalue > 1e-3
    beside_the_next_row = np.hstack([values[1:], values[:-1]])
    assert np.abs(np.corrcoef(beside_the_next_row.T) - np.eye(20)).max() < 4.5 / 200


def test_alpha_dropout_has_torchs_two_values():
    values = torch.full((50, 50), 0.7)
    with KeyedDropout(torch.arange(50)):
        ours = functional.alpha_dropout(values, 0.3, training=True)
    torchs = functional.alpha_dropout(values, 0.3, training=True)
    torch.testing.assert_close(ours.unique(), torchs.unique())
    assert (ours < 0).float().mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("draw", "law"), [(torch.rand_like, "uniform"), (torch.randn_like, "norm")]
)
def test_noise_has_its_law(draw, law):
    with KeyedDropout(torch.arange(100)):
        assert stats.kstest(draw(torch.ones(100, 300)).flatten(), law).pvalue > 1e-3


def test_attention_drops_its_weights_after_its_mask_and_scale():
    query, key, value = torch.randn(3, 2, 2, 5, 4, generator=torch.manual_seed(0))
    scores = (0.3 * query @ key.mT).masked_fill(torch.ones(5, 5).triu(1) > 0, -torch.inf)
    with KeyedDropout(torch.arange(2)):
        expected = functional.dropout(scores.softmax(-1), 0.4) @ value
    with KeyedDropout(torch.arange(2)):
        found = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=0.4, is_causal=True, scale=0.3
        )
    torch.testing.assert_close(found, expected)


def test_a_tensor_whose_first_axis_is_not_the_rows_is_masked_as_a_whole():
    with KeyedDropout(torch.arange(3)):
        dropped = functional.dropout(torch.ones(500, 3, 2)) == 0
        assert not functional.dropout(torch.ones(3, 4), 1.0).any()
        assert functional.dropout(torch.ones(3, 4), training=False).all()
    assert len(dropped.flatten(1).unique(dim=0)) > 60
    assert dropped.float().mean() == pytest.approx(0.5, abs=0.03)


def test_dropout_of_everything_still_drops_although_torch_draws_nothing_for_it():
    tables = in_memory(model={"kind": "<module>"}, rounds=1, clip_norm=9)
    own = given(lambda: chain(nn.Tanh(), nn.Dropout(1.0)))
    assert_same_runs(records(tables, **own), records(tables | {"engine": "loop"}, **own))

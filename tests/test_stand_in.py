"""The stand-in for a card keeps CUDA's rules, and fedbound copes with small and unusable cards.

The rules are marked `gpu`, so that a real card checks them where there is one.
"""

import numpy as np
import pytest
import torch
from stand_in import Card
from torch import nn
from torch.nn import functional

import fedbound
from fedbound import Algorithm, ClientRule
from fedbound._verify_job import _digits_run
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import Detail

from builders import digits, prepared
from stored_runs import summary

REFUSED = {
    "a sum": lambda v: v + torch.ones(3),
    "a sum in place": lambda v: torch.ones(()).add_(v[0]),
    "a stack": lambda v: torch.stack([v[0], torch.ones(())]),
    "an index": lambda v: torch.ones(3)[v.long()],
    "under vmap": lambda v: torch.vmap(torch.add)(v, torch.ones(3)),
    "a gradient": lambda v: torch.func.grad(torch.sum)(v) * torch.ones(3),
    "a layer": lambda v: nn.Linear(3, 1)(v),
    "numpy": lambda v: v.numpy(),
    "asarray": np.asarray,
    "the host's generator": lambda v: v.normal_(generator=torch.Generator()),
    "the card's generator": lambda _: torch.ones(3).normal_(generator=torch.Generator("cuda")),
    "a product of integers": lambda v: v.long()[None] @ v.long()[:, None],
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REFUSED)
def test_a_card_refuses(name):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|device"):
        REFUSED[name](torch.ones(3, device="cuda"))


@pytest.mark.gpu
def test_a_card_takes_scalars_and_indices_from_the_host_and_has_its_own_generator():
    hosts, v = torch.get_rng_state(), torch.arange(3.0, device="cuda", requires_grad=True)
    (v[torch.tensor([2, 2])] * torch.tensor(3.0)).sum().backward()
    assert (v.grad.device.type, v.grad.tolist()) == ("cuda", [0, 0, 6])
    assert not torch.equal(torch.rand_like(v), torch.rand_like(v))
    assert torch.equal(torch.get_rng_state(), hosts)


def test_the_stand_in_counts_memory_and_waits():
    with Card(memory=1000) as card:
        v = torch.ones(200, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            v + 1
        assert (v[:5][v[:5] > 0].sum().item(), card.waits.total()) == (5, 2)
        del v
        assert card.used == 0


def test_a_card_without_kernels_is_not_chosen(tmp_path):
    with Card(has_kernels=False):
        with pytest.warns(match="no kernel image"):
            assert summary(fedbound.run(digits(device="auto"), tmp_path))["device"] == "cpu"
        with pytest.raises(fedbound.InputError, match="install a build of torch"):
            prepared(digits(device="cuda"))


def test_blocks_follow_the_cards_size_and_not_what_is_free():
    keys = {"cohort_size": 30, "sampling": "fixed", "dtype": "float32", "batch_size": 2}
    tables = digits(30, device="cuda", model={"kind": "cnn"}, **keys)
    with Card(memory=2**25):
        run = prepared(tables)
        assert next(run.rounds()).after.x.isfinite().all()
        with pytest.raises(torch.OutOfMemoryError):
            next(prepared(tables | {"block_megabytes": 1024}).rounds())
    with Card(memory=int(0.97 * 2**25)):  # drivers keep more or less of a card for themselves
        taken = torch.empty(2**22, device="cuda")
        assert prepared(tables).clients_at_once == run.clients_at_once
        del taken


@pytest.mark.parametrize(("seed", "waits"), [({"seed": 0}, 0), ({}, 2)])
@pytest.mark.parametrize("kind", ["logistic", "cnn"])
def test_a_round_waits_for_the_card_only_to_derive_secret_noise(tmp_path, kind, seed, waits):
    """That takes the model, for the cohort, and the sum."""
    rows = {"x": np.ones((40, 64)), "y": np.arange(40) % 2, "client": np.arange(40) // 2}
    np.savez(tmp_path / "rows.npz", **rows)
    data = {"source": str(tmp_path / "rows.npz"), "classes": [0, 1], "scale": "none"}
    with Card() as card:
        run = prepared(digits(device="cuda", model={"kind": kind}, **seed) | {"data": data})
        next(rounds := simulate(run, lambda _: Detail.BASIC))
        card.waits.clear()
        next(rounds)
        assert card.waits.total() == waits


def test_measuring_many_rows_fits_a_small_card():
    with Card(memory=2**23):
        problem = prepared(digits(device="cuda", dtype="float32", model={"kind": "cnn"})).problem
        assert problem.evaluate(problem.start[None]).loss.item() == pytest.approx(np.log(10), 0.1)


class Attending(nn.Linear):
    def forward(self, rows):
        outputs = super().forward(rows)[:, None]
        return functional.scaled_dot_product_attention(outputs, outputs, outputs)[:, 0]


def test_a_run_uses_no_kernel_whose_bits_vary_and_puts_the_settings_back():
    rows = np.ones((8, 2), np.float32), np.arange(8) % 3, np.arange(8) % 2
    keys = {"rounds": 1, "cohort_size": 2, "local_lr": 1, "clip_norm": 1, "sampling": "fixed"}
    with Card() as card:
        fedbound.train(rows, Attending(2, 3), noise_multiplier=0, seed=0, **keys)
        assert card.unrepeatable == set()
        Attending(2, 3).cuda()(torch.ones(1, 2, device="cuda")).cumsum(1)
        assert card.unrepeatable == {"scaled_dot_product_attention", "cumsum"}


@pytest.mark.slow
def test_the_run_that_verify_checks_is_on_the_cpu(tmp_path):
    with Card() as card:
        _digits_run(0, tmp_path)
    assert (card.peak, summary(tmp_path)["device"]) == (0, "cpu")


def greedy(rows):
    """Return the rows, after asking for 4 MB if there are many."""
    return rows + rows.new_zeros(2**20 if rows.is_cuda and len(rows) > 40 else 1).sum()


class Greedy(nn.Linear):
    def forward(self, rows):
        return super().forward(greedy(rows))


class GreedyRule(ClientRule):
    def message(self, u, own, now):
        return greedy(u)


@pytest.mark.parametrize(
    "own",
    [
        {"model": Greedy(20, 3)},
        {"algorithm": Algorithm(client=GreedyRule())},
        {"loss": lambda z, y: functional.cross_entropy(z, y) + 0 * greedy(z.new_ones(50)).sum()},
        {"model": nn.Sequential(nn.Linear(20, 2**15), nn.Linear(2**15, 3))},
    ],
    ids=["module", "rule", "loss", "the model's size"],
)
def test_a_lack_of_memory_is_not_blamed_on_a_users_code(own):
    rows = np.ones((100, 20), np.float32), np.arange(100) % 3, np.arange(100) % 2
    keys = {"rounds": 1, "cohort_size": 2, "batch_size": 50, "local_lr": 1, "clip_norm": 1}
    with Card(memory=2**21), pytest.raises(fedbound.InputError, match="fit in the memory"):
        fedbound.train(rows, noise_multiplier=0, seed=0, **keys, **own)

"""From the file to the sum: one user moves it by no more than the accountant allows."""

import os

import drawing_rules
import numpy as np
import pytest
import torch
from torch import nn

import fedbound
from fedbound.sim.algorithm import mechanism
from fedbound.sim.algorithm.draws import Draws, RandomDraws
from fedbound.sim.config.options import Options
from fedbound.sim.data import dealing, federation, images, labels, statistics
from fedbound.sim.data.tables import features
from fedbound.sim.models import batches
from fedbound.sim.models.network import Network
from fedbound.sim.problems import binding, scaling

from mutants import Fault, planted
from neighbours import RESHAPED, TABLES, Case, Tokens, case, excess

CASES = int(os.environ.get("FEDBOUND_NEIGHBOURS", 32))
ROUNDING = 1e-5  # of float32


def hold(one, folder):
    moved = excess(one, folder)
    assert moved <= 1 + ROUNDING, f"the sum moved by {moved:.3g} sensitivities in {one}"
    return moved


@pytest.mark.parametrize("part", range(4))
def test_one_user_moves_the_sum_by_at_most_the_sensitivity(part, tmp_path):
    moved = [hold(case(number), tmp_path) for number in range(part, CASES, 4)]
    assert max(moved) > 1 - ROUNDING  # so the bound is no looser than the pipeline


@pytest.mark.parametrize("keys", RESHAPED, ids=lambda keys: next(iter(keys)))
def test_and_by_just_that_where_the_server_reshapes_it(keys, tmp_path):
    settings = {"local_steps": 3, "dtype": "float64", "seed": 0} | keys
    assert hold(Case(0, "arrays", "logistic", "add", "middle", settings), tmp_path) > 1 - ROUNDING


DRAWING = [
    {"algorithm": drawing_rules.EVERYTHING},
    {"algorithm": drawing_rules.BRANCHING},
    {"example_clip_norm": 0.3},
    {"algorithm": drawing_rules.EVERYTHING, "example_clip_norm": 0.3},
]


def drawing(number):
    one = case(number)
    kept = {key: value for key, value in one.settings.items() if key not in Options.model_fields}
    return one._replace(settings=kept | DRAWING[number % len(DRAWING)])


@pytest.mark.parametrize("part", range(len(DRAWING)))
@pytest.mark.slow
def test_and_with_rules_that_draw_or_clipping_by_example(part, tmp_path):
    moved = [hold(drawing(number), tmp_path) for number in range(part, CASES // 2, len(DRAWING))]
    assert max(moved) > 0.5


def test_draws_keyed_by_a_clients_place_fail_it(tmp_path):
    fault = edit(RandomDraws.rule_uniforms, "if named is None", "if True")
    with planted(fault), pytest.raises(AssertionError, match="moved by"):
        [hold(drawing(number), tmp_path) for number in range(0, 200, len(DRAWING))]


def edit(function, old, new):
    return Fault(function, old, new, "")


def setting(**wanted):
    return lambda c: all(bool(c.settings[key]) == value for key, value in wanted.items())


TOGETHER = "if dealt.keys is None:"
# Each with the cases worth trying, which only saves time.
FAULTS = {
    "test rows drawn together": (
        setting(test_fraction=True),
        edit(dealing.deal, TOGETHER, "if purpose == Purpose.TEST_ROWS:"),
    ),
    "validation rows drawn together": (
        setting(validation_fraction=True),
        edit(dealing.deal, TOGETHER, "if purpose == Purpose.VALIDATION_ROWS:"),
    ),
    "draws keyed by a client's place": (
        setting(batch_size=True),
        edit(dealing.deal, "(dealt.client_names))", "(map(str, range(len(dealt.client_names)))))"),
    ),
    "an empty test split is none": (
        lambda c: c.reader == "own test split",
        edit(dealing.deal, "source.has_test_split if by_user else ", ""),
    ),
    "minibatches from one stream": (
        setting(batch_size=True),
        edit(RandomDraws.samples, "(keys := self.problem.keys) is None", "(keys := 0) == 0"),
    ),
    "dropout from one stream": (
        lambda c: c.model == "dropout" and setting(batch_size=False)(c),
        edit(RandomDraws.samples, "(keys := self.problem.keys) is None", "(keys := 0) == 0"),
    ),
    "a module's draws by a client's place": (
        lambda c: c.model == "coins",
        edit(Draws.for_problem, "if keys is None", "if True"),
    ),
    "a module's draws by block": (
        lambda c: c.model == "coins",
        edit(Draws.for_problem, "if keys is None", "if True"),
        edit(binding.bind, "1 if problem.one_at_a_time else ", ""),
    ),
    "padding to the largest client": (
        lambda c: (
            (c.model, c.settings["engine"]) == ("tokens", "auto")
            and setting(batch_size=False, block_megabytes=False)(c)
        ),
        edit(batches._pieces, "_by_own_size(counts)", "0 * counts + counts.max()"),
        edit(Network._why_not_batched, "self.keys is not None", "False"),
    ),
    "ids as they are spelt": (
        lambda c: c.reader == "csv shards",
        edit(federation._federation, "not spec.exact_ids", "False"),
    ),
    "classes from the rows": (
        setting(),
        edit(labels._classes, "(spec.classes and names)", "False"),
    ),
    "categories from the rows": (
        lambda c: c.reader in TABLES and c.model == "logistic",
        edit(features._converted, "if column.declared", "if False"),
    ),
    "colour from the rows": (
        lambda c: c.reader == "images" and c.model == "logistic",
        edit(images.decode_images, "channels or ", ""),
    ),
    "features centred on all rows": (
        setting(),
        edit(federation._federation, "=features[0]", "=features[0] - features[0].mean(0)"),
    ),
    "statistics that weigh a user by its rows": (
        lambda c: "scale" in c.settings,
        edit(statistics._weights, "np.maximum(each, 1)", "1 + 0 * each"),
    ),
    "gaps filled with the exact mean": (
        lambda c: c.settings.get("scale") == "none",
        edit(
            scaling._scalings,
            "np.where(found.located, found.mean, 0)[0]",
            "np.nanmean(columns.values, 0)",
        ),
    ),
    "a clip 1% too long": (
        setting(),
        edit(mechanism.bound, "(before / limit", "(before / 1.01 / limit"),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_it(name, tmp_path):
    worth_trying, *edits = FAULTS[name]
    with (
        planted(*edits),
        pytest.raises(AssertionError, match=r"moved by|not one client|model's shape"),
    ):
        [hold(one, tmp_path) for one in map(case, range(1000)) if worth_trying(one)]


def full_sum(arrays, model="logistic", **settings):
    size = len(set(arrays["client"]))
    keys = {"rounds": 1, "cohort_size": size, "server_lr": size, "local_lr": 1, "clip_norm": 1e-3}
    keys |= {"noise_multiplier": 0, "dtype": "float64", "measure_every": 0}
    trained = fedbound.train(arrays, model, **keys, **settings)
    return nn.utils.parameters_to_vector(trained.model.parameters()).detach() / 1e-3


@pytest.mark.parametrize("settings", [{}, {"validation_fraction": 0.2}])
@pytest.mark.parametrize("removed", [0, 150, 299])
def test_removing_one_of_300_users_moves_the_sum_by_its_own_update(removed, settings):
    rng = np.random.default_rng(0)
    whole = {"x": rng.normal(size=(1200, 8)), "y": rng.integers(0, 3, 1200)}
    whole["client"] = np.arange(1200) // 4
    less = {key: values[whole["client"] != removed] for key, values in whole.items()}
    assert (full_sum(whole, **settings) - full_sum(less, **settings)).norm() == pytest.approx(1)


def test_one_users_fourth_row_does_not_change_how_others_count_their_tokens():
    rng, module = np.random.default_rng(0), Tokens(2)
    more = {"x": rng.random((601, 2)), "y": rng.integers(0, 4, 601)}
    more["client"] = np.arange(601) // 3 % 200
    fewer = {key: values[:600] for key, values in more.items()}
    sums = [full_sum(arrays, module, test_fraction=0) for arrays in (fewer, more)]
    assert 0 < (sums[0] - sums[1]).norm() <= 2


def test_a_module_that_counts_padding_still_gets_torchs_own_gradient():
    torch.manual_seed(0)
    x, y, module = torch.rand(5, 2).double(), torch.arange(5) % 4, Tokens(2).double()
    keys = {"rounds": 1, "cohort_size": 1, "local_lr": 1, "clip_norm": 1e9, "noise_multiplier": 0}
    trained = fedbound.train((x, y, ["a"] * 5), module, test_fraction=0, dtype="float64", **keys)
    nn.functional.cross_entropy(module(x), y).backward()
    expected = module.table.weight - module.table.weight.grad
    torch.testing.assert_close(trained.model.table.weight, expected, rtol=1e-12, atol=0)

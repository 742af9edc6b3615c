"""What a run says of its ε."""

import html

import pytest
import tomli_w
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import fedbound

from builders import command, digits, separable
from source_files import noted, visits
from stored_runs import summary


def shown_everywhere(tmp_path, data=(), **keys):
    """The terminal's, the summary's and the report's words."""
    visits(rare=True).to_csv(tmp_path / "rows.csv", index=False)
    tables = digits(measure_every=0, **keys) | {"data": {"source": "rows.csv", **dict(data)}}
    (tmp_path / "run.toml").write_text(tomli_w.dumps(tables))
    terminal = command("run", tmp_path / "run.toml", "--out", tmp_path / "out").stdout
    page = html.unescape(fedbound.report(tmp_path / "out").read_text())
    return terminal, " ".join(summary(tmp_path / "out")["coverage"]), page


def test_a_private_run_says_what_is_covered(tmp_path):
    for text in shown_everywhere(tmp_path, noise_multiplier=0.01):
        assert "unit is one user, with all the rows" in text
        assert "adjacency is to add or remove one user, and δ = 1e-05" in text
        assert "Only the model is private. Losses, accuracies, the tables of clients" in text
        assert "for a noisy count of the users, which gave N = " in text
        assert "private statistics and the survey of the data" in text
        assert "with no noise" not in text
        assert "a simulation" not in text
        assert "not below 1/N" not in text


def test_a_seed_and_a_large_delta_are_warned_of(tmp_path):
    declared = {"classes": ["no", "yes", "perhaps"], "categories": {"colour": ["red", "blue"]}}
    declared |= {"decimal": ".", "feature_columns": ["x", "colour"]}
    for text in shown_everywhere(tmp_path, declared, seed=5, delta=1 / 21, sampling="fixed"):
        assert "This ε describes a simulation" in text
        assert "δ is not below 1/N" in text
        assert "adjacency is to replace one user" in text
        assert "Read from the rows with no noise: N = 21;" in text


def test_dealt_clients_are_not_called_users_and_replicates_are_not_all_covered():
    keys = {"rounds": 1, "cohort_size": 2, "local_lr": 1, "clip_norm": 1, "noise_multiplier": 1}
    trained = fedbound.train(visits(), client_column="", clients=4, replicates=2, **keys)
    assert noted(trained, "one client as dealt, not a person or a row")
    assert noted(trained, "ε covers one of the 2 replicates")
    asked = fedbound.privacy(clients=4, cohort_size=2, rounds=1, noise_multiplier=1)
    assert trained.privacy.model_dump(exclude={"coverage"}) == asked.model_dump()
    assert fedbound.train(visits(), **keys | {"noise_multiplier": 0}).privacy.coverage == []


@pytest.mark.parametrize("measure_every", [0, 1])
def test_a_running_tensorboard_follows_each_extension(tmp_path, measure_every):
    board = EventAccumulator(str(tmp_path), tensor_size_guidance={"scalars": 0})
    for rounds in 3, 5, 9:
        tables = separable(rounds=rounds, noise_multiplier=1, measure_every=measure_every)
        fedbound.run(tables, tmp_path, resume=True)
        shown = board.Reload().Tensors("2_privacy/epsilon")
        assert [event.step for event in shown] == list(range(rounds))
        last = shown[-1].tensor_proto.float_val[0]
        assert last == pytest.approx(summary(tmp_path)["epsilon"], rel=1e-6)

"""Text models, against transformers' own losses and outputs."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import fedbound
from fedbound._terminal import show_run
from fedbound.sim.models import text_network

from stored_runs import summary
from text_models import PAD, PLAIN, WORDS, bert, encoded, gpt2, padded, texts, transformers, weights

USERS = 3
ROWS = texts(12)
CLIENT = np.arange(12) % USERS
TYPES = [[int(k > 1) for k in range(len(row))] for row in ROWS]
SOME = [[word if k % 3 else -100 for k, word in enumerate(row)] for row in ROWS]
HIDDEN = [[1 if k % 3 else word for k, word in enumerate(row)] for row in ROWS]
TAGS = [[word % 3 if k else -100 for k, word in enumerate(row)] for row in ROWS]
NUMBERS = np.linspace(-1, 1, 12, dtype=np.float32)


def step(data, module, **settings):
    usual = PLAIN | {"cohort_size": USERS, "test_fraction": 0}
    data = {"client": CLIENT} | data if isinstance(data, dict) else data
    return fedbound.train(data, module, **usual | settings)


def their_step(module, batch):
    """Return the weights after a step on the users' mean loss, as transformers computes it."""
    module = copy.deepcopy(module)
    for user in range(USERS):
        own = {key: rows[user::USERS].contiguous() for key, rows in batch.items()}
        (module(**own).loss / USERS).backward()
    torch.optim.SGD(module.parameters(), PLAIN["local_lr"]).step()
    return weights(module)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "ids", "labels", "more"),
    [
        (gpt2, ROWS, padded(SOME, -100), {}),
        (lambda: bert("ForMaskedLM"), HIDDEN, padded(SOME, -100), {}),
        (
            lambda: gpt2("ForTokenClassification", num_labels=3, classifier_dropout=0.0),
            ROWS,
            padded(TAGS, -100),
            {},
        ),
        (lambda: gpt2("ForSequenceClassification", num_labels=3), ROWS, torch.arange(12) // 4, {}),
        (bert, ROWS, torch.arange(12) % 2, {"token_type_ids": padded(TYPES)}),
        (lambda: bert(num_labels=1), ROWS, torch.tensor(NUMBERS), {}),
        (
            lambda: bert(problem_type="multi_label_classification"),
            ROWS,
            (padded(ROWS)[:, :2] % 2).float(),
            {},
        ),
    ],
    ids=["causal", "masked", "tags", "last token", "pairs", "regression", "several labels"],
)
def test_a_step_follows_the_loss_of_transformers(make, ids, labels, more):
    module, batch = make(), encoded(ids) | {"labels": labels} | more
    before = weights(module)
    assert_same(weights(step(batch, module).model), their_step(module, batch))
    assert torch.equal(weights(module), before)


FORMS = {
    "ragged": {"input_ids": ROWS, "labels": ROWS},
    "no labels": {"input_ids": [torch.tensor(row) for row in ROWS]},
    "labels on padding": encoded(ROWS, width=30) | {"labels": padded(ROWS, width=30)},
    "left": encoded(ROWS, left=True) | {"labels": padded(ROWS, left=True)},
    "no mask": {"input_ids": padded(ROWS, left=True).numpy()},
    "BatchEncoding": transformers.BatchEncoding(encoded(ROWS) | {"client": CLIENT.tolist()}),
    "tuple": (padded(ROWS), padded(ROWS), CLIENT),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_texts_gives_the_same_step(form):
    expected = their_step(gpt2(), encoded(ROWS) | {"labels": padded(ROWS, -100)})
    assert_same(weights(step(FORMS[form], gpt2()).model), expected)


@pytest.mark.parametrize("ids", [encoded(ROWS, left=True), {"input_ids": padded(ROWS)}])
def test_a_classifier_on_padded_ids_gets_its_mask(ids):
    labels = {"labels": torch.arange(12) % 2}
    masked, unmasked = (
        their_step(bert(), x | labels) for x in (encoded(ROWS), {"input_ids": padded(ROWS)})
    )
    assert not torch.allclose(masked, unmasked, atol=1e-3)
    assert_same(weights(step(ids | labels, bert()).model), masked)


def test_without_a_mask_the_first_end_mark_is_not_padding():
    ended = [[*row, PAD] for row in ROWS]
    expected = their_step(gpt2(), encoded(ended) | {"labels": padded(ended, -100)})
    found = step({"input_ids": padded(ended, width=20)}, gpt2(eos_token_id=PAD))
    assert_same(weights(found.model), expected)


def test_empty_and_unlabelled_texts_count_for_nothing():
    more = {"input_ids": [*ROWS, [], [7], [7, 8]], "labels": [*ROWS, [], [7], [-100, -100]]}
    found = step(more | {"client": np.arange(15) % USERS}, gpt2())
    assert_same(weights(found.model), weights(step(FORMS["ragged"], gpt2()).model))


def test_a_causal_model_cannot_learn_random_tokens():
    ids = torch.tensor(texts(240, 16, 16))
    settings = {"rounds": 15, "local_lr": 1.0, "test_fraction": 0.25, "measure_every": 0}
    trained = step((ids, ids, np.arange(240) % USERS), gpt2(), **settings)
    assert 0.005 < trained.test_accuracy < 0.04  # one in 49, where a copier gets nearly all
    assert trained.scores["test_perplexity"] > 48


def test_perplexity_is_that_of_transformers_and_the_baseline_is_the_training_labels(
    tmp_path, capsys
):
    rows, tested = texts(300), texts(15, longest=20, seed=1)
    data = {"input_ids": rows, "client": np.arange(300) % USERS, "input_ids_test": tested}
    trained = step(data, gpt2(), out=tmp_path)
    loss = trained.model(**encoded(tested), labels=padded(tested, -100)).loss.item()
    assert trained.scores["test_perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert trained.scores.keys() == {"test_loss", "test_accuracy", "test_perplexity"}

    counts = np.bincount([word for row in rows for word in row[1:]])
    counts[PAD] = 1  # the one token that never occurs
    shares = counts[[word for row in tested for word in row[1:]]] / counts.sum()
    constant = math.exp(-np.log(shares).mean())
    assert trained.baseline["test_perplexity"] == pytest.approx(constant)
    assert summary(tmp_path)["final_test_perplexity"] == trained.scores["test_perplexity"]
    show_run(tmp_path)
    assert f"perplexity {math.exp(loss):.4g} ({constant:.4g})" in capsys.readouterr().out


def test_a_classifiers_baseline_is_not_fitted_to_its_15_test_rows():
    data = {"input_ids": ROWS, "labels": ["no"] * 9 + ["yes"] * 3}
    data |= {"input_ids_test": texts(15), "labels_test": ["yes"] * 15}
    trained = step(data, bert(), classes=["yes", "no"])
    assert trained.baseline["test_accuracy"] == 0
    assert trained.baseline["test_loss"] == pytest.approx(-math.log(3 / 12))
    chosen = trained.model(**encoded(ROWS)).logits.argmax(1)
    assert trained.predictor.predict(ROWS).tolist() == [["yes", "no"][k] for k in chosen]


@pytest.mark.parametrize("settings", [{}, {"batch_size": 3}, {"example_clip_norm": 0.1}], ids=str)
def test_a_user_with_a_long_text_changes_no_other_update(settings, monkeypatch):
    monkeypatch.setattr(text_network, "_AT_ONCE", 12_000)  # so that a user takes several passes

    def updates(rows, client):
        data, users = encoded(rows, left=True) | {"client": client}, len(set(client))
        found = step(data, gpt2(dropout=0.3), cohort_size=users, local_steps=2, **settings)
        return found.clients.set_index("client")["update_norm"].sort_index().tolist()

    names = [f"u{k}" for k in CLIENT]
    assert updates([*texts(1, 39, 39), *ROWS], ["a", *names])[1:] == updates(ROWS, names)


class Bag(nn.Module):
    """A classifier that takes no mask, so that padding would change its outputs."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 2)

    def forward(self, ids):
        return self.words(ids).mean(1)


def test_a_module_that_cannot_mask_never_sees_padding():
    trained = step(encoded(ROWS) | {"labels": np.arange(12) % 2}, Bag())
    alone = torch.cat([trained.model(torch.tensor([row])) for row in ROWS]).detach()
    np.testing.assert_allclose(trained.predictor.predict_proba(ROWS), alone.softmax(1), atol=1e-6)
    loss = nn.functional.cross_entropy(alone, torch.arange(12) % 2)
    assert trained.loss == pytest.approx(loss.item(), rel=1e-5)


def test_a_language_model_of_ones_own_is_shifted_and_may_have_its_own_loss():
    counting = [[(k + j) % 5 for j in range(2 + k % 4)] for k in range(12)]
    table = nn.Embedding(5, 5, _weight=torch.zeros(5, 5))
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    trained = step({"input_ids": counting, "labels": counting}, table, loss=loss)
    assert trained.predictor.predict([[3, 4, 0], [1]]).tolist() == [[4, 0, 1], [2, -100, -100]]


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (gpt2, {"input_ids": [r[:-1] for r in ROWS], "labels": [r[1:] for r in ROWS]}, "shifted"),
        (lambda: bert("ForMaskedLM"), FORMS["ragged"], "would learn to copy"),
        (lambda: bert("ForMaskedLM"), {"input_ids": ROWS}, "there is no 'labels'"),
        (gpt2, {"input_ids": [*ROWS[1:], [1, WORDS]]}, r"input_ids\[11\]: 50 is not between"),
        (gpt2, {"input_ids": [*ROWS[1:], [1] * 41]}, "longest text, of 41 tokens"),
        (gpt2, {"input_ids": ROWS, "labels": padded(ROWS)}, "pad both alike"),
        (gpt2, {"input_ids": ["some text"] * 12}, "as a tokenizer returns"),
        (gpt2, {"input_ids": [[1]] * 12}, "no training row has a label"),
        (gpt2, {"input_ids": ROWS, "attention_mask": ROWS}, "1 for a token"),
        (bert, {"input_ids": ROWS, "labels": np.arange(12)}, r"labels\[2\]: 2 is not between"),
        (bert, {"input_ids": ROWS, "labels": ["a", "b"] * 6}, "list them in data.classes"),
        (bert, FORMS["ragged"], "outputs for a whole text"),
        (lambda: "mlp", FORMS["ragged"], "takes no tokens"),
        (lambda: nn.Sequential(gpt2()), FORMS["tuple"], "would learn to copy"),
    ],
)
def test_what_would_train_wrongly_is_refused(make, data, message):
    with pytest.raises(fedbound.InputError, match=message):
        step(data, make())


def test_padding_that_nothing_marks_gets_a_warning():
    with pytest.warns(UserWarning, match="the rows look padded"):
        step({"input_ids": padded(ROWS)}, gpt2(pad_token_id=None))


def test_a_text_model_that_gets_a_files_arrays_is_warned_of_the_mask(tmp_path):
    np.savez(tmp_path / "ids.npz", x=padded(ROWS), y=np.arange(12) % 2, client=CLIENT)
    with pytest.warns(UserWarning, match="no attention mask"):
        step(tmp_path / "ids.npz", bert())

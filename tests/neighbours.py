"""Pairs of data sets that differ in one user, and how far apart their noiseless sums are."""

import random
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

import fedbound

from replays import cost, statistics_replayed
from source_files import png, write_leaf, write_parquet, write_tff

CLIP_NORM = 1e-4  # short enough to clip every update, which so weighs as much as one can
CLASSES, COLOURS = [0, 1, 2, 3], ["blue", "red", "rare"]
TABLES = ["frame", "csv", "csv shards", "parquet"]
READERS = [*TABLES, "arrays", "npz", "leaf", "leaf shards", "tff", "images", "own test split"]
FLAT = [reader for reader in READERS if reader not in ("tff", "images")]
STATISTICS_NOISE = 0.02
RAW_TABLES = [{}] * 3 + [
    {"statistics_noise": STATISTICS_NOISE, "scale": scale, "missing": missing}
    for scale, missing in [("private", "refuse"), ("private", "impute"), ("none", "impute")]
]


class Tokens(nn.Module):
    """Its gradient depends on how often a token occurs, in padding too."""

    def __init__(self, features):
        super().__init__()
        self.table = nn.Embedding(4, 3, scale_grad_by_freq=True)
        self.head = nn.Linear(3 * features, 4).requires_grad_(False)

    def forward(self, x):
        return self.head(self.table((4 * x.flatten(1)).long().clamp(0, 3)).flatten(1))


class Jitter(nn.Module):
    def forward(self, x):
        return x + random.gauss(0, 1)


class Coins(nn.Module):
    """Dropout by hand, from torch's generator."""

    def forward(self, x):
        return x * torch.bernoulli(x.detach() * 0 + 0.5) if self.training else x


def layers(*middle):
    return lambda n: nn.Sequential(nn.Flatten(), nn.Linear(n, 5), *middle, nn.Linear(5, 4))


MODULES = {
    "module": layers(nn.Tanh()),
    "dropout": layers(nn.Dropout()),
    "coins": layers(Coins()),
    "jitter": layers(Jitter()),
    "tokens": Tokens,
}


class Centred(fedbound.ClientRule):
    """Had it a whole block of clients, it would mix them."""

    def message(self, u, own, now):
        return u / u.norm() - u.mean()


# These hide the sum most, so a test of their own shows that it is recovered.
RESHAPED = [
    {"server_optimizer": "kingma-ba", "server_eps": 1e6, "server_beta_decay": 0.5},
    {"server_optimizer": "normalized"},
    {"projection": 1e3},
    {"error_compensation": 0.5},
]
# In one round each moves the model along the sum; Adam does so at an eps that outweighs all else.
ALGORITHMS = [
    *[{}] * 4,
    {"server_momentum": 0.9},
    {"server_optimizer": "adam", "server_betas": [0, 0], "server_eps": 1e6},
    *RESHAPED,
    {"bound": "normalize"},
    {"error_feedback": True},
    {"clip_quantile": 0.5},
    {"local_lr_schedule": {"shape": "inverse", "per": "step"}, "clip_norm_schedule": "cosine"},
    {"algorithm": fedbound.Algorithm(client=Centred())},
]
MODELS = ["logistic", "mlp", "wide", "cnn", *MODULES]


class Case(NamedTuple):
    number: int
    reader: str
    model: str
    change: str
    place: str
    settings: dict


def case(number):
    pick = random.Random(number).choice
    reader = pick(READERS)
    model = pick([m for m in MODELS if m != "cnn" or reader not in TABLES])
    engines = ["auto", "loop"] + ["batched", "vmap"] * (model not in ("jitter", "tokens"))
    settings = {
        "engine": pick(engines),
        "dtype": pick(["float32", "float64"]),
        "test_fraction": pick([0, 0.2, 0.2, 0.6]),
        "validation_fraction": pick([0, 0, 0.3]),
        "batch_size": pick([None, None, 1, 3]),
        "local_steps": pick([1, 3]),
        "blur": pick([0, 2]),
        "blur_gate": pick(["outside", "always"]),
        "sparsity": pick([0, 0, 0.6]),
        "sparsity_score": pick(["utility", "magnitude"]),
        "sampling": pick(["poisson", "fixed"]),
        "block_megabytes": pick([None, 0.002]),
        "replicates": pick([1, 1, 2]),
        "measure_every": pick([0, 0, 0, 1]),
        "seed": pick([None, 0, number]),
    }
    change = pick(["add", "remove", "replace", "replace by a stranger"])
    place = pick(["first", "middle", "last"])
    settings |= pick(ALGORITHMS)
    if reader in FLAT and settings.get("server_optimizer") != "normalized":  # which runs twice
        settings |= pick(RAW_TABLES)
    return Case(number, reader, model, change, place, settings)


def data_sets(case):
    """Each is a list of (id, x, y, colours). Only the changed user has a rare label and colour."""
    rng = np.random.default_rng(case.number)

    def user(name, rows, rare=False):
        x = rng.integers(0, 256, (rows, 6, 6), dtype=np.uint8)
        return name, x, rng.integers(0, 3 + rare, rows), rng.choice(COLOURS[: 2 + rare], rows)

    sizes = rng.choice([[3], [5], [1, 2, 3, 5, 9]][rng.integers(3)], 14)
    users = [user(10 * k + 10, rows) for k, rows in enumerate(sizes)]
    users[3] = user(40, 5)  # so that some row can be spared
    k = {"first": 0, "middle": 7, "last": len(users)}[case.place]
    before, after = users[:k], users[k:]
    one = user(10 * k + 5, rng.choice([1, 4, 8, 20]), rare=True)
    if case.change in ("add", "remove"):
        pair = [*before, *after], [*before, one, *after]
        return pair if case.change == "add" else pair[::-1]
    other = user(one[0] if case.change == "replace" else 77, rng.choice([1, 3, 6]))
    return [*before, one, *after], [*before, other, *after]


def saved(users, reader, folder, gaps):
    """The data as `train` takes it, and the settings that declare what its rows would settle."""
    folder.mkdir(parents=True)
    ids = np.repeat([u[0] for u in users], [len(u[2]) for u in users])
    x, y, colours = (np.concatenate([u[k] for u in users]) for k in (1, 2, 3))
    flat = np.where(gaps & (x < 25), np.nan, x / 255).reshape(len(x), -1)
    second = np.concatenate([np.arange(len(u[2])) % 2 for u in users]) == 1
    if reader in TABLES:
        frame = pd.DataFrame(flat).add_prefix("f").assign(colour=colours, label=y, user=ids)
        if reader == "csv":
            frame.to_csv(folder / "a.csv")
        elif reader == "parquet":
            frame.to_parquet(folder / "a.parquet")
        elif reader == "csv shards":  # most users are in both, and their ids are spelt two ways
            frame[~second].to_csv(folder / "a.csv", index=False)
            frame[second].astype({"user": float}).to_csv(folder / "b.csv", index=False, sep="\t")
        return frame if reader == "frame" else folder, {"categories": {"colour": COLOURS}}
    arrays = {"x": flat, "y": y, "client": ids}
    match reader:
        case "arrays":
            return arrays, {}
        case "own test split":  # which is empty without the changed user
            theirs = ids % 10 == 5
            return arrays | {"x_test": flat[theirs], "y_test": y[theirs]}, {}
        case "npz":
            np.savez(folder / "a.npz", **arrays)
        case "leaf" | "leaf shards":
            shards = second if reader == "leaf shards" else np.zeros_like(second)
            for shard in np.unique(shards):
                rows = {str(k): (ids == k) & (shards == shard) for k in ids}
                content = {k: (flat[own].tolist(), y[own].tolist()) for k, own in rows.items()}
                write_leaf(folder / f"{shard}.json", content)
        case "tff":
            write_tff(folder / "a.h5", {u[0]: {"pixels": u[1], "label": u[2]} for u in users})
        case "images":
            pictures = [
                np.dstack([i, i.T, i]) if c == "rare" else i
                for i, c in zip(x, colours, strict=True)
            ]
            images = [{"bytes": png(picture)} for picture in pictures]
            write_parquet(folder / "a.parquet", {"image": images, "user": ids, "label": y})
            return folder, {"image_channels": 1}
    return folder, {}


def noiseless_step(case, users, folder):
    """The start, which neighbours share, plus the cohort's sum in clip norms: [replicates, d]."""
    data, declared = saved(users, case.reader, folder, case.settings.get("missing") == "impute")
    settings = {"scale": "none"} | case.settings | declared
    # Where both data sets have the same ids, a stated seed draws the same sample from them.
    sampled = case.change == "replace" and settings["seed"] is not None and case.number % 2
    size = 9 if sampled else len(users)
    model = case.model
    if model in MODULES:
        torch.manual_seed(0)
        model = MODULES[model](36 + len(COLOURS) * (case.reader in TABLES))
    elif model != "logistic":
        model, settings["hidden"] = model.replace("wide", "mlp"), [300 if model == "wide" else 6]
    settings |= {"classes": CLASSES, "rounds": 1, "cohort_size": size, "local_lr": 0.3}
    settings |= {"clip_norm": CLIP_NORM, "noise_multiplier": 0}
    normalized = settings.get("server_optimizer") == "normalized"
    rate = size / CLIP_NORM * settings.get("server_eps", 1)
    if beta := settings.get("error_compensation"):
        rate /= beta * 0.3 * settings["local_steps"] * size / len(users)
    trained = fedbound.train(data, model, server_lr=1 if normalized else rate, **settings)
    assert len(trained.client_names) == len(users), "a user is not one client"
    assert (trained.clients["alpha"] < 1).mean() > 0.5, "too few are clipped"
    if not normalized:
        return models_of(trained)
    start = models_of(fedbound.train(data, model, server_lr=1e-30, **settings))
    lengths = torch.tensor(trained.rounds["aggregate_norm"].tolist(), dtype=torch.float64)
    return start + (models_of(trained) - start) * rate * lengths[:, None]


def models_of(trained):
    flat = [nn.utils.parameters_to_vector(model.parameters()) for model in trained.models]
    return torch.stack(flat).detach().double()


def excess(case, folder):
    """How far the statistics' sums move, or given their releases the round's, over the bound."""
    steps, tapes = [], []
    for side, users in enumerate(data_sets(case)):
        with statistics_replayed(*tapes) as tape:
            steps.append(noiseless_step(case, users, folder / f"{case.number}-{side}"))
        tapes.append(tape)
    one, other = steps
    assert bool(tape) == ("statistics_noise" in case.settings)
    assert one.shape == other.shape, "the model's shape tells the data sets apart"
    sensitivity = 1 if case.change in ("add", "remove") else 2
    moved = (one - other).norm(dim=1).max().item()
    return max(moved, cost(*tapes) * STATISTICS_NOISE) / sensitivity

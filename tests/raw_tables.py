"""A small table as users have them, and a quick private run on it."""

import numpy as np
import pandas as pd

USERS = 400
# With everyone in every round, the accountant is a closed form.
QUICK = {
    "scale": "private",
    "missing": "impute",
    "rounds": 12,
    "cohort_size": USERS,
    "local_lr": 0.3,
    "clip_norm": 0.5,
    "target_epsilon": 20,
    "noise_at": "server",
    "measure_every": 0,
}


def people(seed=0, gaps=0.03, rows=3):
    """Columns of any size. `price` is linear in them, and `label` is whether it is high."""
    rng, count = np.random.default_rng(seed), USERS * rows
    z, towns = rng.normal(size=(count, 3)), rng.choice(["Ely", "Bath", "York"], count)
    signal = z @ [1, -1, 0.5] + (towns == "Ely") + 0.2 * rng.normal(size=count)
    frame = pd.DataFrame(z * [1e-3, 1e5, 5] + [0, 3e5, 2000], columns=["dose", "income", "year"])
    frame = frame.assign(town=towns).mask(rng.random((count, 4)) < gaps)
    return frame.assign(
        price=5e4 + 1e4 * signal,
        label=np.where(signal > 0.3, "sold", "kept"),
        user=[f"person-{seed}-{k // rows}" for k in range(count)],
    )


def classifier(frame):
    return frame.drop(columns="price")


def regression(frame):
    return frame.drop(columns="label").rename(columns={"price": "target"})


def config(source, **changes):
    """The tables of a config with QUICK's keys. A change to None removes one."""
    keys = {key: value for key, value in (QUICK | changes).items() if value is not None}
    data = {
        key: keys.pop(key)
        for key in ("scale", "missing", "statistics_noise", "clients")
        if key in keys
    }
    top = {key: keys.pop(key) for key in ("seed", "measure_every", "replicates") if key in keys}
    return top | {"data": {"source": str(source)} | data, "protocol": keys}

"""The time and memory of an engineer's features, and how they grow with ten times the data.

Every measurement is taken in a process of its own, forked from one that has the imports. Times are
processor seconds, and memory is the growth of that process's peak. The data is made up.
"""

import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import inputs
import numpy as np
import pandas as pd
import tomli_w

import fedbound
from fedbound.sim.config.file import parse_config
from fedbound.sim.data.formats.tokens import Padding, read_tokens
from fedbound.sim.problems.build import build_problem

from contenders import command, peak_megabytes

Work = Callable[[], object]
_EXAMPLES = Path(__file__).parents[1] / "examples"
_LOANS = {"client_column": "customer", "label_column": "repaid"}
_PRIVATE = {"target_epsilon": 4}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def in_own_process(work: Work) -> Any:
    """Return what `work` gives in a forked process.

    Inputs are made in this way too, since memory that was freed here would hide what is measured.
    """
    forks = multiprocessing.get_context("fork")
    answers, sender = forks.Pipe(duplex=False)
    process = forks.Process(target=lambda: sender.send(work()))
    process.start()
    sender.close()
    answer = answers.recv()
    process.join()
    return answer


def cost(work: Work) -> Cost:
    def measured() -> Cost:
        before, started = resource.getrusage(resource.RUSAGE_SELF), time.process_time()
        work()
        seconds, after = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
        return Cost(seconds, peak_megabytes(after) - peak_megabytes(before))

    return in_own_process(measured)


def ready_to_train(source: Any, seed: int | None = None, **data: Any) -> Work:
    """Return all that a run does to its data before the first round. A `seed` skips the survey."""
    rows = None if isinstance(source, Path) else source
    tables = {"data": data | {"source": str(source) if rows is None else "<rows>"}}
    config = parse_config(tables | {"seed": seed, "protocol": _PRIVATE}, "benchmark")
    return partial(build_problem, config, rows=rows)


def folder_in(scratch: Path) -> Path:
    (folder := scratch / str(len(list(scratch.iterdir())))).mkdir()
    return folder


def table_of(*heads: str) -> None:
    print(f"\n| {' | '.join(heads)} |\n{'| --- ' * len(heads)}|")


def show(name: str, found: tuple[float, float], times: int = 1) -> None:
    print(f"| {name} | {found[0] / times:.3g} | {found[1]:,.0f} |", flush=True)


def formats(scratch: Path) -> None:
    def table(store: Callable[[pd.DataFrame, Path], inputs.Stored], rows: int, folder: Path) -> Any:
        return store(inputs.raw_table(rows), folder)

    cases: dict[str, tuple[Callable[[int, Path], inputs.Stored], int]] = {
        "Raw CSV, with its survey": (partial(table, inputs.as_csv), 1_000_000),
        "Raw Parquet, with its survey": (partial(table, inputs.as_parquet), 1_000_000),
        "`.npz`": (inputs.npz, 60_000),
        "IDX": (inputs.idx, 60_000),
        "LEAF": (inputs.leaf, 4_000),
        "PNG images in Parquet": (inputs.pngs, 20_000),
    }
    cases |= {"TFF": (inputs.tff, 40_000)} if find_spec("h5py") else {}
    table_of("Ready to train, from", "Rows", "Seconds", "MB", "Seconds to read it plainly")
    for name, (store, rows) in cases.items():
        source, read_plainly = in_own_process(partial(store, rows, folder_in(scratch)))
        dealt = {"seed": 0, "clients": 100} if store is inputs.idx else {}
        ours, plain = cost(ready_to_train(source, **dealt)), cost(read_plainly)
        cells = f"{rows:,} | {ours.seconds:.2f} | {ours.megabytes:,.0f} | {plain.seconds:.2f}"
        print(f"| {name} | {cells} |", flush=True)


def growth(scratch: Path) -> None:
    def raw(rows: int = 100_000, users: int = 0, categories: int = 12, **keys: Any) -> Work:
        table = inputs.raw_table(rows, users, categories)
        return ready_to_train(inputs.as_csv(table, folder_in(scratch)).source, **keys)

    def wide(columns: int) -> Work:
        source = inputs.as_csv(inputs.numbers(2_000, columns), folder_in(scratch)).source
        return ready_to_train(source, scale="private", statistics_noise=0.02)

    def arrays(columns: int) -> Work:
        x, users = np.random.default_rng(0).normal(size=(1_000, columns)), np.arange(1_000)
        rows = {"x": x, "y": users % 2, "client": users}
        return ready_to_train(rows, scale="private", statistics_noise=0.01)

    def whole_run(categories: int) -> Work:
        source = inputs.as_csv(inputs.raw_table(200_000, 0, categories), folder_in(scratch)).source
        return partial(fedbound.train, source, seed=0, progress=False, **_PRIVATE)

    def classes(count: int) -> Work:
        rng, keys = np.random.default_rng(0), {"rounds": 1, "task": "classification", "seed": 0}
        rows = (
            rng.normal(size=(50_000, 20)),
            rng.integers(count, size=50_000),
            np.arange(50_000) // 5,
        )
        return partial(fedbound.train, rows, progress=False, **keys, **_PRIVATE)

    def tokens(texts: int) -> Work:
        ids = np.random.default_rng(0).integers(1_000, size=(texts, 64), dtype=np.int32)
        return partial(read_tokens, {"input_ids": ids}, Padding(0), 1_000, "")

    cases: list[tuple[str, Callable[[int], Work], int]] = [
        ("Raw CSV: rows", raw, 100_000),
        ("Raw frame: rows", lambda rows: ready_to_train(inputs.raw_table(rows)), 50_000),
        ("Raw CSV of 300,000 rows: users", partial(raw, 300_000), 20_000),
        ("CSV of 2,000 rows, scaled privately: columns", wide, 400),
        ("Arrays of 1,000 rows, scaled privately: columns", arrays, 800),
        ("`train` on 200,000 raw rows: categories", whole_run, 100),
        ("`train` for one round, with its scores: classes", classes, 50),
        ("Tokens: texts", tokens, 70_000),
    ]
    table_of("Ten times the", "From", "Seconds", "Times the time", "MB", "Times the memory")
    for name, make, size in cases:
        small, large = (cost(in_own_process(partial(make, n))) for n in (size, 10 * size))
        print(
            f"| {name} | {size:,} | {small.seconds:.2f}, {large.seconds:.2f} | "
            f"{large.seconds / small.seconds:.1f} | {small.megabytes:,.0f}, {large.megabytes:,.0f} "
            f"| {large.megabytes / small.megabytes:.1f} |",
            flush=True,
        )


def calls(scratch: Path) -> None:
    table = in_own_process(partial(inputs.raw_table, 1_000_000))
    run, public = scratch / "run", scratch / "public"
    train = partial(fedbound.train, progress=False, **_PRIVATE)
    cases: dict[str, Work] = {
        "`train` on the loans": partial(train, _EXAMPLES / "loans.csv", **_LOANS),
        "`train` on 100,000 raw rows": partial(train, table[:100_000], out=run),
        "`release`": partial(fedbound.release, run, public),
        "`load`": partial(fedbound.load, public),
    }
    table_of("Call", "Seconds", "MB")

    for name, work in cases.items():
        show(name, cost(work))
    model = fedbound.load(public)
    show("`predict`, one row", cost(lambda: [model.predict(table[:1]) for _ in range(50)]), 50)
    show("`predict`, a million rows", cost(partial(model.predict, table)))


def commands(scratch: Path) -> None:
    protocol = {"rounds": 2_000, "cohort_size": 5_000, "local_lr": 1, "clip_norm": 0.5}
    pilot = {"data": {"source": str(_EXAMPLES / "loans.csv"), **_LOANS}}
    config = scratch / "pilot.toml"
    config.write_text(tomli_w.dumps(pilot | {"protocol": protocol | _PRIVATE}))
    table_of("Command, with its start", "Seconds on the clock", "Peak MB")
    show("`run` on the loans", command("run", _EXAMPLES / "loans.toml", "--out", scratch / "loans"))
    show("`release`", command("release", scratch / "loans", "--out", scratch / "released"))
    show(
        "`forecast --json` for 2,000,000 users, P = 5,000, T = 2,000",
        command("forecast", config, "--clients", 2_000_000, "--json"),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for module in "fedbound._jobs", "fedbound.analysis.release", "dp_accounting":
        import_module(module)
    for part in commands, formats, growth, calls:
        with TemporaryDirectory() as temporary:
            part(Path(temporary))

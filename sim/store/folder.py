"""The run folder's layout, and reading it back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field, field_validator

from fedbound.sim.config.run import Config
from fedbound.sim.config.settings import config_as_run
from fedbound.sim.data.survey.findings import Survey
from fedbound.sim.errors import InputError
from fedbound.sim.files.stored_json import read_json
from fedbound.sim.files.stored_parquet import read_parquet
from fedbound.sim.measure.catalogue import QUANTITIES
from fedbound.sim.measure.quantity import Detail, Quantity
from fedbound.sim.measure.state_sizes import sized
from fedbound.sim.noise.matrix import NoiseMatrix
from fedbound.sim.store.schema import require_whole
from fedbound.sim.store.stored_tables import RUN_FORMAT as RUN_FORMAT
from fedbound.sim.store.stored_tables import StoredTables, part_paths

STATISTICS = "statistics.json"
SCORES = tuple(
    f"{split}_{name}"
    for name in ("accuracy", "loss", "balanced_accuracy", "auc", "r2", "perplexity")
    for split in ("test", "validation")
)
_STORED_IN = {
    "every round": Detail.BASIC,
    "measured rounds": Detail.STEPS | Detail.OBJECTIVE,
    "none": Detail.VECTORS,
}


class StoredQuantity(BaseModel):
    """One that is not in the catalogue: an algorithm's state, or a user's own."""

    table: Literal["rounds", "clients"]
    meaning: str
    stored_in: Literal["every round", "measured rounds", "none"]
    noisy: bool
    chart: str
    signature: str

    @classmethod
    def of(cls, quantity: Quantity) -> "StoredQuantity":
        when = next(name for name, detail in _STORED_IN.items() if detail == quantity.detail)
        return cls.model_validate(vars(quantity) | {"stored_in": when})

    def declared(self, name: str) -> Quantity:
        known = self.model_dump(exclude={"stored_in"})
        detail = _STORED_IN[self.stored_in]
        return Quantity(name, formula=lambda _: None, detail=detail, in_every_run=True, **known)


class Summary(BaseModel):
    """summary.json. The results are null until the run ends, and ε is null if it is not private."""

    model_config = ConfigDict(allow_inf_nan=False)

    format: int = RUN_FORMAT
    status: Literal["unfinished", "complete", "diverged"]
    versions: dict[str, str]
    device: str
    gpu: str | None = None  # its model, on which the draws depend
    since_round: int = 0  # the first that ran on this device with these versions
    fingerprints: dict[str, str] = {}  # of the data, a user's model, and the key
    settings: dict[str, str] = {}  # what config.toml must still say
    clients: int = Field(ge=1, lt=2**63)
    parameters: int = Field(ge=1, lt=2**63)
    kept_share: float = Field(gt=0, le=1)
    constants: dict[str, float | None]
    stochastic: bool | None = None  # whether gradients are random
    notes: list[str] = []  # what was read, and what was left out
    sampled_curves: str = ""  # says so, if `loss` and `grad_norm` hold estimates from a sample
    algorithm: str = ""  # what sets it apart from DP-FedAvg with BLUR and LUS
    quantities: dict[str, StoredQuantity] = {}
    not_private: str = ""  # why, if it adds noise and still has no finite ε
    delta: float = Field(gt=0, lt=1)
    accountant: str
    adjacency: str
    noise_multiplier: float | None = None
    noise_matrix: NoiseMatrix | None = None  # of correlated noise
    target_epsilon: float | None = None
    statistics_noise: float | None = None
    statistics_epsilon: float | None = None  # what they would cost alone; `epsilon` includes them
    # True only for the first release, which did not write this key. Its users' draws came from
    # shared streams, so its ε is void. Such a run opens, but is neither resumed nor released.
    pooled: bool = True
    named_clients: bool | None = None  # whether the clients are the data's own users
    secret_noise: bool = False
    survey: Survey | None = None  # what a private run released of its data's layout
    taken_as_public: list[str] = []  # what a run with no survey read off the rows, besides N
    coverage: list[str] = []  # what ε covers, in words
    # Written ahead, so that no file holds a round that these two do not cover.
    rounds_done: int = Field(default=0, ge=0)
    epsilon: float | None = Field(default=None, ge=0)
    final_loss: float | None = None
    final_test_accuracy: float | None = None
    final_validation_accuracy: float | None = None
    final_test_loss: float | None = None
    final_validation_loss: float | None = None
    final_test_balanced_accuracy: float | None = None
    final_validation_balanced_accuracy: float | None = None
    final_test_auc: float | None = None
    final_validation_auc: float | None = None
    final_test_r2: float | None = None
    final_validation_r2: float | None = None
    final_test_perplexity: float | None = None
    final_validation_perplexity: float | None = None
    baseline: dict[str, float] = {}  # the same scores, for the constant fitted to the training rows

    @property
    def scores(self) -> dict[str, float]:
        """Those of SCORES that the run has."""
        every = {name: getattr(self, f"final_{name}") for name in SCORES}
        return {name: value for name, value in every.items() if value is not None}

    @property
    def declared(self) -> dict[str, Quantity]:
        """The run's quantities, by name."""
        return QUANTITIES | sized({name: q.declared(name) for name, q in self.quantities.items()})

    @field_validator("constants")
    @classmethod
    def _bounds_on_norms(cls, constants: dict[str, float | None]) -> dict[str, float | None]:
        if any(
            (value or 0) < 0 for name, value in constants.items() if name not in ("f_star", "mu")
        ):
            raise ValueError("a bound on a norm is negative")
        return constants


class StoredNames(BaseModel):
    """names.json: the source's own name for each number."""

    format: int = RUN_FORMAT
    classes: list[str]
    features: list[str]
    clients: list[str]


@dataclass(frozen=True)
class RunFolder:
    """A stored run. `rounds` and `clients` are whole tables, which stay in memory once read."""

    path: Path
    config: Config
    summary: Summary
    tables: StoredTables

    @property
    def rounds(self) -> pd.DataFrame:
        return self.tables["rounds"]

    @property
    def clients(self) -> pd.DataFrame:
        return self.tables["clients"]


def read_summary(folder: Path) -> Summary:
    if not (folder / "summary.json").is_file():
        cure = "Give the --out folder of `fedbound run`"
        if inner := min(folder.glob("*/summary.json"), default=None):
            cure = f"Give one of the runs in it, such as {inner.parent}"
        raise InputError(f"{folder} is not a run folder: it has no summary.json. {cure}.")
    return read_json(folder / "summary.json", Summary, RUN_FORMAT)


def read_run(folder: Path) -> RunFolder:
    """A run that is complete, stopped or still going."""
    before = read_summary(folder)
    if before.status == "unfinished" and not part_paths(folder, "rounds"):
        raise InputError(f"{folder} holds no finished round. Continue it with `run --resume`.")
    config = config_as_run(folder, before.settings).with_matrix(before.noise_matrix)
    if (folder / "names.json").exists():
        read_json(folder / "names.json", StoredNames, RUN_FORMAT)
    tables, rounds, owners = StoredTables.of(folder), 0, [0]
    for stretch in tables.stretches():
        parts = {name: stretch.arrow(name) for name in stretch}
        rounds = require_whole(folder, config, before.declared, parts, first=rounds)
        owners += [end or 0 for end in pc.min_max(parts["clients"]["client"]).as_py().values()]
    # The summary is read after the tables, so that its ε covers them even if the run went on.
    summary = read_summary(folder)
    if min(owners) < 0 or max(*owners, config.protocol.cohort_size - 1) >= summary.clients:
        raise InputError(f"{folder}: the clients do not match summary.json. Restore them.")
    complete = summary.status == before.status == "complete"
    if 0 < summary.rounds_done < rounds or (complete and rounds != summary.rounds_done):
        raise InputError(
            f"{folder}: the tables have {rounds} rounds and summary.json has "
            f"{summary.rounds_done}. Restore them."
        )
    return RunFolder(folder, config, summary, tables)


def read_final(folder: Path) -> pd.DataFrame:
    """Each replicate's results at the end of a complete run."""
    return read_parquet(folder / "final.parquet", RUN_FORMAT).to_pandas()

"""The schema of a config. Its descriptions are the reference in docs/configuration.md."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedbound.sim.config.data import DIGITS, Data
from fedbound.sim.config.given import Reference
from fedbound.sim.config.objective import Objective
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.section import AnyCase, Count, Number, Numeric, Section
from fedbound.sim.noise.matrix import NoiseMatrix

CONFIG_FORMAT = 1
MODEL_KINDS = ("logistic", "mlp", "cnn", "resnet18", "linear", "auto")
_TASKS = {"logistic": "classification", "linear": "regression"}


class Model(Section):
    kind: str = Field(
        default="logistic",
        description="`logistic`, `linear`, `mlp`, `cnn`, `resnet18`, or `file.py:factory`: see "
        "[models](data.md#models). `auto` is either of the first two, as the labels show, and is "
        "the default if any settings are [chosen](configuration.md#the-defaults)",
    )
    hidden: list[Annotated[int, Field(ge=1, le=16384), Numeric]] = Field(
        default=[64],
        min_length=1,
        max_length=32,
        description="the widths of an `mlp`'s hidden layers",
    )
    task: Annotated[Literal["classification", "regression"] | None, AnyCase] = Field(
        default=None, description="the [task](data.md#tasks); by default the labels show it"
    )
    loss: str | None = Field(
        default=None,
        description="`file.py:name`: [your own loss](data.md#your-own-loss)",
    )

    @property
    def is_own(self) -> bool:
        return self.kind not in MODEL_KINDS

    @property
    def stated_task(self) -> str | None:
        return _TASKS.get(self.kind, self.task)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.task not in (None, self.stated_task) and "kind" not in self.model_fields_set:
            vars(self)["kind"] = "linear"
        if self.task not in (None, self.stated_task):
            raise ValueError(f"{self.kind} is for {self.stated_task}; change kind, or remove task")
        return self

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str) -> str:
        if kind.strip().lower() in MODEL_KINDS:
            return kind.strip().lower()
        if not re.fullmatch(r".+:\s*\w+|<.+>", kind.strip()):  # <…> names a module in memory
            raise ValueError(f"should be {', '.join(MODEL_KINDS)} or file.py:factory")
        return kind.strip()


class Counterexample(Section):
    claim: str = Field(description="the id of the claim that this config breaks")
    claims_file: str | None = Field(
        default=None, description="the file that declares it, if not built in"
    )
    along: Literal["T", "Q", "N", "P", "d"] | None = Field(
        default=None, description="for an O(·) claim, the size along which its ratio grows"
    )
    earlier: list[dict[str, Any]] | None = Field(
        default=None, description="the configs of the smaller sizes"
    )


class Config(Section):
    """A run: its problem, its protocol, and how it is computed and measured."""

    format: Count = Field(
        default=CONFIG_FORMAT, ge=1, description="the version of this file format"
    )
    seed: Count = Field(
        default=0,
        ge=0,
        lt=2**63,
        description="fixes the split, the start and every draw. On your own data, leave it out for "
        "[secret noise](privacy.md#secret-noise)",
    )
    replicates: Count = Field(
        default=1,
        ge=1,
        le=10**6,
        description="independent runs on the same clients, from the same start",
    )
    device: Annotated[str, AnyCase] = Field(
        default="auto", description="`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA when usable"
    )
    dtype: Annotated[Literal["float32", "float64"], AnyCase] = Field(
        default="float32",
        description="the precision of training; measurements are stored in float64",
    )
    engine: Annotated[Literal["auto", "batched", "vmap", "loop"], AnyCase] = Field(
        default="auto", description="how clients train: see [engines](configuration.md#engines)"
    )
    block_megabytes: Number | None = Field(
        default=None,
        gt=0,
        le=1e6,
        description="the size of the blocks in which clients train; default 28, or about 1/32 of a "
        "GPU's memory",
    )
    measure_every: Count = Field(
        default=1,
        ge=0,
        description="rounds between whole-population measurements; 0 turns them off. On your own "
        "data the default [follows their cost](configuration.md#measuring)",
    )
    curve_rows: Count | None = Field(
        default=None,
        ge=0,
        description="the most rows behind a point of the [curves](configuration.md#curves) outside "
        "measured rounds; 0 for none. By default it follows their cost, or is 0 if you set "
        "`measure_every = 0`",
    )
    measure_path: bool = Field(
        default=False, description="also take exact gradients along local paths, for Eqs. 21 and 22"
    )
    quantities: Reference | None = Field(
        default=None,
        description="a Python file of [your own quantities](claims.md#your-own-quantities), for "
        "the measured rounds",
    )
    checkpoint_seconds: Number | None = Field(
        default=None,
        ge=0,
        description="the longest wait between [checkpoints](files.md#stopping-and-resuming); "
        "default 30, and 0 saves every round",
    )
    data: Data | None = None
    model: Model | None = None
    objective: Objective | None = None
    protocol: Protocol
    sweep: dict[str, Any] | None = Field(
        default=None, description="the grid of a [sweep](commands.md#sweeps); ignored by `run`"
    )
    counterexample: Counterexample | None = None

    @property
    def clients(self) -> int:
        """N. A data source that names its clients gives it only once it is read."""
        if self.objective is not None:
            return self.objective.size[0]
        assert self.data is not None
        assert self.data.clients is not None
        return self.data.clients

    @property
    def on_own_data(self) -> bool:
        return self.data is not None and self.data.source != DIGITS

    @property
    def secret(self) -> bool:
        """Whether noise and cohorts come from a secret key. The other draws still use `seed`."""
        return self.on_own_data and "seed" not in self.model_fields_set

    @property
    def private(self) -> bool:
        """Whether the run aims at a real guarantee, and so may not read its layout off the rows."""
        protocol = self.protocol
        noised = protocol.noise_multiplier != 0 and self.data and self.data.statistics_noise != 0
        never = protocol.cohorts != "uniform" or protocol.control_variates or protocol.warm_start
        return self.secret and bool(noised) and not never

    def seeded(self) -> Self:
        """The same, with its seed stated, and so repeatable."""
        return self.model_copy(update={"seed": self.seed})

    def with_matrix(self, matrix: NoiseMatrix | None) -> Self:
        """Return the config with a stored run's noise matrix, which a new choice may not repeat."""
        protocol = self.protocol.model_copy()
        protocol._stored_matrix = matrix
        return self.model_copy(update={"protocol": protocol})

    def tables(self) -> dict[str, Any]:
        """Every key with its value. A seed that was left out stays out."""
        return self.model_dump() | ({"seed": None} if self.secret else {})

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        _require_known(table.get("format"))
        return {key: value for key, value in table.items() if key != "seed" or value is not None}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_known(self.format)  # as written, it may have been 2.0, or "2"
        if (self.data is None) == (self.objective is None):
            raise ValueError("give exactly one of [data] and [objective]")
        if self.objective is not None and (lacking := self.protocol.open_keys):
            raise ValueError(f"protocol.{lacking[0]} is missing; add it")
        model = self.model or Model()
        if self.protocol.open_keys and "kind" not in model.model_fields_set:
            vars(self)["model"] = model.model_copy(update={"kind": "auto"})
        if self.objective is not None and self.model is not None:
            raise ValueError("[model] goes with [data], not with [objective]; remove it")
        if self.objective is not None and self.engine == "vmap":
            raise ValueError("engine = 'vmap' is for models on [data]; use 'batched'")
        if self.objective is not None and self.protocol.batch_size is not None:
            raise ValueError(
                "protocol.batch_size has no meaning for an [objective], which has no rows; "
                "remove it, and set objective.gradient_noise for stochastic gradients"
            )
        if self.quantities is not None and not self.measure_every:
            raise ValueError("quantities are taken in measured rounds; raise measure_every from 0")
        clients = self.data.clients if self.data is not None else self.clients
        if clients is not None:
            self.protocol.require_clients(clients, "protocol.")
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", self.device):
            raise ValueError(f"device is {self.device!r}; use 'auto', 'cpu', 'cuda' or 'cuda:N'")
        return self


def _require_known(version: Any) -> None:
    if isinstance(version, int) and version > CONFIG_FORMAT:
        raise ValueError(f"format {version} is newer than this fedbound reads; upgrade it")

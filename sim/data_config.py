"""The [data] table of a config. Its descriptions are the reference in docs/configuration.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedbound.sim.section import AnyCase, Count, Number, Section

DIGITS = "digits"
TABLE_KEYS = (
    "client_column",
    "label_column",
    "feature_columns",
    "ignore_columns",
    "category_columns",
    "decimal",
)


class Data(Section):
    source: str = Field(
        min_length=1,
        description="a file or folder, or `digits` for scikit-learn's 1,797, scaled to [0, 1]",
    )
    clients: Count | None = Field(
        default=None,
        ge=1,
        description="N, for data that does not name its clients; each gets at least one row",
    )
    partition: Annotated[Literal["iid", "dirichlet"], AnyCase] = Field(
        default="iid", description="how rows are dealt, if the data does not name its clients"
    )
    alpha: Number = Field(
        default=0.5,
        ge=1e-6,
        le=1e6,
        description="the Dirichlet concentration; smaller is more skewed",
    )
    test_fraction: Number = Field(
        default=0.2,
        ge=0,
        lt=1,
        description="the share of rows held out of a source with no test split; 0 holds out none",
    )
    validation_fraction: Number = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="the share of the training rows held out as well, to tune on",
    )
    split_seed: Count | None = Field(
        default=None,
        ge=0,
        lt=2**63,
        description="fixes which rows are held out and how the rest are dealt; default `seed`",
    )
    client_column: str | None = Field(
        default=None,
        description='the column that names each row\'s client; `""` deals the rows anew',
    )
    label_column: str | None = Field(
        default=None, description="the column of a table that holds each row's class"
    )
    feature_columns: list[str] | None = Field(
        default=None, min_length=1, description="a table's features, in order; default the rest"
    )
    ignore_columns: list[str] | None = Field(
        default=None, description="columns to leave out of the default features"
    )
    category_columns: list[str] | None = Field(
        default=None, description="columns whose values are names, though they look like numbers"
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="the decimal mark, `.` or `,`, for a table that leaves it unclear"
    )

    @field_validator("source")
    @classmethod
    def _digits_in_any_case(cls, source: str) -> str:
        return DIGITS if source.strip().lower() == DIGITS else source

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.source == DIGITS and self.clients is None:
            raise ValueError("clients is missing, and the digits do not name theirs; add it")
        return self

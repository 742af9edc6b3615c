"""The [data] table of a config. Its descriptions are the reference in docs/configuration.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedbound.sim.config.section import AnyCase, Count, Number, Section

DIGITS = "digits"
TABLE_KEYS = (
    "client_column",
    "label_column",
    "feature_columns",
    "ignore_columns",
    "category_columns",
    "categories",
    "times",
    "units",
    "decimal",
    "image_channels",
)


def _as_texts(values: Any) -> Any:
    """Numbers and truth values name classes too, and may come as a range or an array."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range):
        return values
    if len(values) > 10**5:
        raise ValueError("should have at most 100,000 values")
    return [str(value) if isinstance(value, int | float) else value for value in values]


Declared = Annotated[list[str], Field(min_length=1), BeforeValidator(_as_texts)]


class Data(Section):
    source: str = Field(
        min_length=1,
        description="a file or folder, or `digits` for scikit-learn's 1,797, scaled to [0, 1]",
    )
    clients: Count | None = Field(
        default=None,
        ge=1,
        description="N: how many clients to deal the rows to, or the public number of named users",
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
    hold_out: Annotated[Literal["rows", "users"], AnyCase] = Field(
        default="rows", description="`rows` of each user, or whole `users`: what those shares take"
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
    exact_ids: bool = Field(
        default=False,
        description="take client ids as they are spelt, so that `1` and `1.0` are two users",
    )
    classes: Declared | None = Field(
        default=None, description="the labels, in the order of the outputs; default those found"
    )
    label_column: str | None = Field(
        default=None, description="the column of a table that holds each row's label"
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
    categories: dict[str, Declared] | None = Field(
        default=None, description="by column, the values that get a feature; default those found"
    )
    times: dict[str, Literal["date", "datetime", "time", "duration"]] | None = Field(
        default=None,
        description="by column, `date`, `datetime`, `time` or `duration`; default those found",
    )
    day_first: bool | None = Field(
        default=None, description="whether 01/02/2024 is in February; default as other dates show"
    )
    units: dict[str, Declared] | None = Field(
        default=None,
        description='by column, the units of its numbers, or `""` for none; default those found',
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="the decimal mark, `.` or `,`, for a table that leaves it unclear"
    )
    image_channels: Count | None = Field(
        default=None, description="1 or 3, for encoded images; default 3 if they are in colour"
    )
    scale: Annotated[Literal["auto", "private", "none"], AnyCase] = Field(
        default="auto",
        description="`private` standardises [the features](data.md#scaling), and `auto` does so "
        "for a built-in model on raw numbers",
    )
    missing: Annotated[Literal["auto", "refuse", "impute"], AnyCase] = Field(
        default="auto",
        description="`impute` fills a feature's [gaps](data.md#gaps) with its private mean, and "
        "`auto` does so in a table that is scaled",
    )
    bounds: dict[str, tuple[Number, Number]] | None = Field(
        default=None, description="by column, a public [low, high] for those two; default found"
    )
    statistics_noise: Number | None = Field(
        default=None,
        ge=0,
        le=1e6,
        description="the noise multiplier of all that is released before the first round; default "
        "[by N and the budget](data.md#what-scaling-costs)",
    )

    @field_validator("source")
    @classmethod
    def _digits_in_any_case(cls, source: str) -> str:
        return DIGITS if source.strip().lower() == DIGITS else source

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.source == DIGITS and self.clients is None:
            raise ValueError("clients is missing, and the digits do not name theirs; add it")
        if self.image_channels not in (None, 1, 3):
            raise ValueError("image_channels should be 1 for grey or 3 for colour")
        if self.classes is not None and len(self.classes) < 2:
            raise ValueError("classes has one label; list two or more")
        if self.bounds is not None and self.scale == "none" and self.missing != "impute":
            raise ValueError('bounds has no effect with scale = "none"; remove one of them')
        for name, (low, high) in (self.bounds or {}).items():
            if not (max(-low, high) <= 1e30 and high - low >= 1e-30):
                raise ValueError(f"bounds for {name!r} should be [low, high], within ±1e30")
        worded = [*(self.category_columns or ()), *(self.categories or ())]
        typed = [*{*worded}, *(self.times or ()), *(self.units or ())]
        if twice := [name for name in typed if typed.count(name) > 1]:
            raise ValueError(f"{twice[0]!r} can be only one of categories, times and units")
        if 0 < (self.statistics_noise or 0) < 1e-6:
            raise ValueError("statistics_noise is below 1e-6; use 0 for exact statistics")
        return self

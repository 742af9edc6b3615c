"""The [objective] table: functions whose constants are known."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedbound.sim.config.section import AnyCase, Count, Number, Numeric, Section

Coordinate = Annotated[float, Field(ge=-1e30, le=1e30), Numeric]


class Objective(Section):
    shape: Annotated[Literal["huber", "cosine", "quadratic"], AnyCase] = Field(
        description="φ in f_i(x) = Σ_j w_ij φ(x_j − c_ij)"
    )
    weights: list[list[Coordinate]] | None = Field(default=None, description="w: N rows of d")
    centers: list[list[Coordinate]] | None = Field(
        default=None, description="c: N rows of d; default 0"
    )
    start: list[Coordinate] | None = Field(default=None, description="x_1; default all ones")
    gradient_noise: list[Coordinate] | None = Field(
        default=None, description="v: each gradient is ∇f_i ± v; default 0"
    )
    tensor_sizes: list[Annotated[int, Field(ge=1), Numeric]] | None = Field(
        default=None, description="splits x into tensors, each masked alone; default one tensor"
    )
    clients: Count | None = Field(
        default=None, ge=1, le=10**6, description="N of a random instance, in place of `weights`"
    )
    dimension: Count | None = Field(
        default=None, ge=1, le=10**7, description="d of a random instance"
    )
    heterogeneity: Number = Field(
        default=1.0,
        ge=0,
        le=1e6,
        description="the standard deviation of a random instance's centres",
    )

    @property
    def size(self) -> tuple[int, int]:
        """(N, d)."""
        if self.weights is not None:
            return len(self.weights), len(self.weights[0])
        assert self.clients is not None
        assert self.dimension is not None
        return self.clients, self.dimension

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights is None:
            if self.clients is None or self.dimension is None or self.centers is not None:
                raise ValueError("give weights, or just clients and dimension for a random one")
        elif self.clients is not None or self.dimension is not None:
            raise ValueError("weights already fix the size; remove clients and dimension")
        elif not self.weights or not self.weights[0]:
            raise ValueError("weights is empty; give one row of numbers for each client")
        clients, d = self.size
        if clients * d > 10**8:
            raise ValueError("clients × dimension is over the limit of 100,000,000; lower one")
        for name, rows in ("weights", self.weights), ("centers", self.centers):
            if rows is not None and (len(rows) != clients or any(len(r) != d for r in rows)):
                raise ValueError(f"{name} should be {clients} rows of {d} numbers each")
        for name, row in ("start", self.start), ("gradient_noise", self.gradient_noise):
            if row is not None and len(row) != d:
                raise ValueError(f"{name} has {len(row)} numbers; it should have d = {d}")
        if self.tensor_sizes is not None and sum(self.tensor_sizes) != d:
            raise ValueError(f"tensor_sizes should add up to d = {d}")
        return self

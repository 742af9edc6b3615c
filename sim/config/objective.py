"""The [objective] table: functions with known constants. docs/configuration.md defines them."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from fedbound.sim.config.section import AnyCase, Count, Number, Numeric, Section
from fedbound.sim.functions.shapes import SHAPES

Coordinate = Annotated[float, Field(ge=-1e30, le=1e30), Numeric]
NumberRows = list[list[Coordinate]]
Sizes = list[Annotated[int, Field(ge=1), Numeric]]
if TYPE_CHECKING:
    ShapeName = str
else:
    ShapeName = Literal[*SHAPES, "hull", "matrix"]

MOST_AXES, WORST_CONDITION = 8, 100
_MOST_PARABOLAS, _LARGEST_HESSIAN = 1000, 256
LARGEST_STATE = 1e30
_OF_ANY = {"shape", "start", "states", "tensor_sizes", "copies"}
_OF_HULLS = {"parabolas", "curvature", "minimiser"}
_OF_MATRICES = {"hessians", "pulls"}
_PLAIN = {*_OF_ANY, "weights", "centers", "gradient_noise", "clients", "dimension", "heterogeneity"}


def unevenness(copies: Any, shares: Any) -> float:
    """N·Σp_i², for the clients' weights p_i in f."""
    return float(
        np.average(np.square(shares), weights=copies) / np.average(shares, weights=copies) ** 2
    )


def _as_floats(name: str, value: Any, depth: int) -> Any:
    """Return a state's value, which is a number or lists of them up to this depth, as floats."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and depth:
        return [_as_floats(name, inner, depth - 1) for inner in value]
    if type(value) not in (int, float) or not abs(value) <= LARGEST_STATE:
        raise ValueError(
            f"{name} should be a number, a list of numbers, or rows of them, each at most "
            f"{LARGEST_STATE:g} in size"
        )
    return float(value)


class Objective(Section):
    shape: Annotated[ShapeName, AnyCase] = Field(
        description="φ in f_i(x) = Σ_j w_ij φ(x_j − c_ij), a [hull](configuration.md#hulls), or "
        "[matrices](configuration.md#matrices)"
    )
    weights: NumberRows | None = Field(default=None, description="w: a row of d for each client")
    centers: NumberRows | None = Field(default=None, description="c: as many rows; default 0")
    tilts: NumberRows | None = Field(default=None, description="b: as many rows; adds ⟨b_i, x⟩")
    ridge: Number | None = Field(default=None, ge=0, le=1e30, description="m: adds m‖x‖²/2")
    width: Number | None = Field(
        default=None, ge=1e-15, le=1e15, description="δ: φ(r) becomes δ²φ(r/δ)"
    )
    axes: NumberRows | None = Field(default=None, description="A, d by d: f_i is taken at Ax")
    copies: Sizes | None = Field(
        default=None, description="how many clients each row stands for; default 1"
    )
    shares: list[Annotated[float, Field(ge=1e-6, le=1e6), Numeric]] | None = Field(
        default=None,
        description="the relative weight in f of each row's clients; see `cohorts`. Default equal",
    )
    parabolas: list[NumberRows] | None = Field(
        default=None, description="of a hull: for each client, rows of a vertex and its height"
    )
    curvature: list[Coordinate] | None = Field(
        default=None, min_length=2, max_length=2, description="of a hull: [μ, L]"
    )
    minimiser: list[Coordinate] | None = Field(
        default=None, description="of a convex hull: x*, which a common tilt makes exact"
    )
    hessians: list[NumberRows] | None = Field(
        default=None, description="of `matrix`: each client's H_i, symmetric and d by d"
    )
    pulls: NumberRows | None = Field(
        default=None, description="of `matrix`: b_i in xᵀH_i x/2 − ⟨b_i, x⟩; default 0"
    )
    start: list[Coordinate] | None = Field(default=None, description="x_1; default all ones")
    states: dict[str, Any] | None = Field(
        default=None,
        description="the algorithm's [first states](configuration.md#first-states) by name, such "
        "as `server_momentum`; by default its own",
    )
    gradient_noise: list[Coordinate] | None = Field(
        default=None, description="v: each gradient is ∇f_i + ξv; default 0"
    )
    noise_values: list[Coordinate] | None = Field(
        default=None,
        min_length=2,
        max_length=16,
        description="those of ξ, before their mean is taken off; default −1 and 1",
    )
    noise_chances: list[Annotated[float, Field(ge=1e-9, le=1), Numeric]] | None = Field(
        default=None, description="their probabilities; default equal"
    )
    tensor_sizes: Sizes | None = Field(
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
        rows, d = self.rows
        return sum(self.copies) if self.copies else rows, d

    @property
    def rows(self) -> tuple[int, int]:
        """The kinds of client, and d."""
        if self.parabolas is not None:
            return len(self.parabolas), len(self.parabolas[0][0]) - 1
        if self.hessians is not None:
            return len(self.hessians), len(self.hessians[0])
        if self.weights is not None:
            return len(self.weights), len(self.weights[0])
        assert self.clients is not None
        assert self.dimension is not None
        return self.clients, self.dimension

    @property
    def unevenness(self) -> float:
        return unevenness(self.copies or [1] * self.rows[0], self.shares) if self.shares else 1

    @property
    def plain(self) -> bool:
        """Whether it is just Σ_j w_ij φ(x_j − c_ij) ± v, with a row for each client."""
        return self._stated <= _PLAIN - {"copies", "states"}

    @property
    def _stated(self) -> set[str]:
        return {key for key, value in self if value != type(self).model_fields[key].default}

    @field_validator("states")
    @classmethod
    def _numbers_only(cls, states: dict[str, Any] | None) -> dict[str, Any] | None:
        """The names and lengths depend on the algorithm, and are checked when a run is prepared."""
        if not states:
            return None
        return {name: _as_floats(name, states[name], depth=2) for name in sorted(states)}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.shape == "hull":
            self._require_hull()
        elif self.shape == "matrix":
            self._require_matrices()
        elif misplaced := self._stated & _OF_MATRICES:
            raise ValueError(f'{min(misplaced)} goes with shape = "matrix"; remove it')
        elif misplaced := self._stated & _OF_HULLS:
            raise ValueError(f'{min(misplaced)} goes with shape = "hull"; remove it')
        elif self.weights is None:
            if self.clients is None or self.dimension is None or self.centers is not None:
                raise ValueError("give weights, or just clients and dimension for a random one")
        elif self.clients is not None or self.dimension is not None:
            raise ValueError("weights already fix the size; remove clients and dimension")
        elif not self.weights or not self.weights[0]:
            raise ValueError("weights is empty; give one row of numbers for each client")
        count, d = self.rows
        if self.size[0] * d > 10**8:
            raise ValueError("clients × dimension is over the limit of 100,000,000; lower one")
        for name in "weights", "centers", "tilts", "pulls", "axes":
            rows, due = getattr(self, name), d if name == "axes" else count
            if rows is not None and (len(rows) != due or any(len(r) != d for r in rows)):
                raise ValueError(f"{name} should be {due} rows of {d} numbers each")
        for name in "start", "gradient_noise", "minimiser":
            if (row := getattr(self, name)) is not None and len(row) != d:
                raise ValueError(f"{name} has {len(row)} numbers; it should have d = {d}")
        for name in "copies", "shares":
            if (row := getattr(self, name)) is not None and len(row) != count:
                raise ValueError(f"{name} should have a number for each of the {count} rows")
        if self.tensor_sizes is not None and sum(self.tensor_sizes) != d:
            raise ValueError(f"tensor_sizes should add up to d = {d}")
        if self.axes and not SHAPES[self.shape].smooth:
            raise ValueError(f'shape = "{self.shape}" has no axes; remove them')
        if self.axes and (d > MOST_AXES or not np.linalg.cond(self.axes) <= WORST_CONDITION):
            raise ValueError(
                f"axes needs d ≤ {MOST_AXES}, and a condition number of at most {WORST_CONDITION}"
            )
        if (chances := self.noise_chances) is not None and (
            len(chances) != len(self.noise_values or "±1") or abs(sum(chances) - 1) > 1e-9
        ):
            raise ValueError("noise_chances should add up to 1, with one for each of noise_values")
        return self

    def _require_matrices(self) -> None:
        if misplaced := self._stated - _OF_ANY - _OF_MATRICES:
            raise ValueError(f'shape = "matrix" has no {min(misplaced)}; remove it')
        each = self.hessians or []
        sizes = {n for matrix in each for n in (len(matrix), *map(len, matrix))}
        if len(sizes) != 1 or not 0 < min(sizes) <= _LARGEST_HESSIAN:
            raise ValueError(
                'shape = "matrix" needs hessians: for each client, d rows of d numbers, with '
                f"d ≤ {_LARGEST_HESSIAN}"
            )
        for k, matrix in enumerate(each):
            if not np.array_equal(matrix, np.transpose(matrix)):
                raise ValueError(f"hessians[{k}] is not symmetric; use (H + Hᵀ)/2")

    def _require_hull(self) -> None:
        if misplaced := self._stated - _OF_ANY - _OF_HULLS:
            raise ValueError(f"a hull has no {min(misplaced)}; remove it")
        rows = [row for client in self.parabolas or () for row in client]
        if not rows or not all(self.parabolas or ()) or len({len(row) for row in rows}) > 1:
            raise ValueError("a hull needs parabolas: for each client, rows of d + 1 numbers")
        if len(rows[0]) < 2 or max(map(len, self.parabolas or ())) > _MOST_PARABOLAS:
            raise ValueError(f"a client has at most {_MOST_PARABOLAS} parabolas, and d ≥ 1")
        low, high = self.curvature or (0, 0)
        if not -high <= low < high:
            raise ValueError("a hull needs curvature = [μ, L], with −L ≤ μ < L")
        if self.minimiser is not None and low < 0:
            raise ValueError("only a convex hull (μ ≥ 0) can state its minimiser; remove it")

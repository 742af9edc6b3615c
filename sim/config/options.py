"""The keys of [protocol] that change the algorithm. Without them it is plain DP-FedAvg."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from fedbound.sim.config.correlation import Correlation
from fedbound.sim.config.given import Reference
from fedbound.sim.config.section import AnyCase, Count, Number, Numeric, Section

SCHEDULED = "local_lr", "server_lr", "clip_norm"
Sampler = Literal["uniform", "weighted", "replacement", "cyclic", "groups", "turns"]
Factor = Annotated[float, Field(ge=1e-6, le=1e6), Numeric]
Beta = Annotated[float, Field(ge=0, lt=1), Numeric]
# Keys that matter only while another is off its default. Any other key makes a new algorithm.
_DEPENDS_ON = {
    **dict.fromkeys(("server_betas", "server_eps", "server_beta_decay"), "server_optimizer"),
    "normalize_offset": "bound",
    "projection_shape": "projection",
    **dict.fromkeys(("clip_lr", "count_noise"), "clip_quantile"),
}


class ScheduleTable(Section):
    shape: Annotated[
        Literal["constant", "linear", "cosine", "exponential", "inverse", "inverse_sqrt"], AnyCase
    ] = Field(
        default="constant", description="`linear`, `cosine` and `exponential` fall to `final`"
    )
    over: Number | None = Field(
        default=None,
        gt=0,
        description="the length of that fall, by default the run's; or the k of 1/(1 + t/k) and "
        "1/√(1 + t/k), by default 1",
    )
    final: Factor = Field(default=0.01, description="the factor from then on")
    warmup: Count = Field(default=0, ge=0, description="also times min(1, (t + 1)/warmup)")
    factors: list[Factor] = Field(
        default=[1.0], min_length=1, description="also times the t-th of these, or the last"
    )
    per: Annotated[Literal["round", "step"], AnyCase] = Field(
        default="round", description="what t counts, from 0; only `local_lr` can go by local steps"
    )

    @property
    def spans_the_run(self) -> bool:
        return self.over is None and self.shape in ("linear", "cosine", "exponential")

    @property
    def peak(self) -> float:
        falls = self.shape in ("linear", "cosine", "exponential")
        return max(self.factors) * (max(self.final, 1) if falls else 1)

    @model_validator(mode="before")
    @classmethod
    def _in_short(cls, given: Any) -> Any:
        return cls.in_full(given)

    @staticmethod
    def in_full(given: Any) -> Any:
        if isinstance(given, str):
            return {"shape": given}
        return {"factors": given} if isinstance(given, list | tuple) else given


def _schedule_of(name: str) -> Any:
    return Field(default=None, description=f"a [schedule](algorithms.md#schedules) for `{name}`")


class Options(Correlation):
    cohorts: Annotated[Literal["uniform", "weighted", "replacement", "cyclic"], AnyCase] = Field(
        default="uniform",
        description="[who takes part](algorithms.md#cohorts); only `uniform` is private",
    )
    server_momentum: Beta = Field(default=0.0, description="β of v ← βv + a")
    server_optimizer: Annotated[Literal["sgd", "adam", "kingma-ba", "normalized"], AnyCase] = Field(
        default="sgd", description="FedAdam; Adam with bias correction; steps of length η_g"
    )
    server_betas: list[Beta] = Field(
        default=[0.9, 0.99], min_length=2, max_length=2, description="either Adam's β₁ and β₂"
    )
    server_eps: Number = Field(default=1e-3, ge=1e-18, le=1e18, description="and its eps")
    server_beta_decay: Number = Field(
        default=1.0,
        gt=0,
        le=1,
        description="under `kingma-ba`, what β₁ is multiplied by each round",
    )
    projection: Number | None = Field(
        default=None, ge=1e-30, le=1e30, description="r: clamp each new model's entries to [−r, r]"
    )
    projection_shape: Annotated[Literal["box", "ball"], AnyCase] = Field(
        default="box", description="with `ball`, project the model onto ‖x‖ ≤ r instead"
    )
    example_clip_norm: Number | None = Field(
        default=None,
        ge=1e-30,
        le=1e30,
        description="clip each row's gradient to this norm, before the batch's mean",
    )
    bound: Annotated[Literal["clip", "normalize"], AnyCase] = Field(
        default="clip", description="Δ = u·min(1, S/‖u‖), or Δ = S·u/(offset + ‖u‖)"
    )
    normalize_offset: Number = Field(default=0.0, ge=0, le=1e30, description="that offset")
    error_feedback: bool = Field(
        default=False, description="each client adds what it has not sent to its next update"
    )
    error_compensation: Number = Field(
        default=0.0, ge=0, le=1e30, description="β of EF21: clients send their estimates' errors"
    )
    control_variates: bool = Field(default=False, description="SCAFFOLD, which is never private")
    warm_start: Number = Field(
        default=0.0,
        ge=-1e6,
        le=1e6,
        description="θ: those estimates or controls start at θ·∇f_i(x_1), which is never private",
    )
    clip_quantile: Number | None = Field(
        default=None, ge=0, le=1, description="adapt S, so that this share of updates is within it"
    )
    clip_lr: Number = Field(default=0.2, ge=0, le=100, description="the rate at which it adapts")
    count_noise: Number | None = Field(
        default=None,
        ge=0,
        le=1e12,
        description="the noise on their count, which must exceed σ/2; default P/20, or 0 if σ is",
    )
    local_lr_schedule: ScheduleTable | None = _schedule_of("local_lr")
    server_lr_schedule: ScheduleTable | None = _schedule_of("server_lr")
    clip_norm_schedule: ScheduleTable | None = _schedule_of("clip_norm")
    algorithm: Reference | None = Field(
        default=None, description="`file.py:name`: [your own](algorithms.md#your-own-algorithm)"
    )
    algorithm_options: dict[str, Any] | None = Field(
        default=None, description="the arguments of that name, if it is a function"
    )

    @property
    def schedules(self) -> dict[str, ScheduleTable]:
        return {name: table for name in SCHEDULED if (table := getattr(self, f"{name}_schedule"))}

    @property
    def sampler(self) -> Sampler:
        """`cohorts`, or what takes its place: cyclic Poisson "groups", or "turns" under limits."""
        return "groups" if self.grouped else "turns" if self.limited else self.cohorts

    @property
    def plain(self) -> bool:
        return not self.in_effect()

    @property
    def clients_may_remember(self) -> bool:
        """Whether clients can have a state of their own."""
        built_in = self.error_feedback or self.error_compensation or self.control_variates
        return bool(built_in or self.algorithm)

    def in_effect(self) -> dict[str, Any]:
        """The options that are not at their defaults, and matter."""
        changed = {key: value for key, value in self.options().items() if value != _DEFAULTS[key]}
        changed.pop("algorithm_options", None)  # they are part of the algorithm's own name
        return {
            key: value for key, value in changed.items() if _DEPENDS_ON.get(key, key) in changed
        }

    def numbers(self) -> dict[str, float]:
        """Every numeric option by its path, such as `server_betas.0`."""
        return {
            path: value
            for path, value in leaves(self.options())
            if isinstance(value, int | float) and not isinstance(value, bool)
        }

    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _DEFAULTS}

    @model_validator(mode="after")
    def _meaningful(self) -> "Options":
        for name, schedule in self.schedules.items():
            if schedule.per == "step" and name != "local_lr":
                raise ValueError(f"{name} is used once a round; remove its schedule's `per`")
        if self.server_beta_decay != 1 and self.server_optimizer != "kingma-ba":
            raise ValueError('server_beta_decay needs server_optimizer = "kingma-ba"; set that')
        if self.projection_shape == "ball" and self.projection is None:
            raise ValueError('projection_shape = "ball" needs its radius; set projection')
        if self.warm_start and not (self.control_variates or self.error_compensation):
            raise ValueError(
                "warm_start has no state to start; set control_variates or error_compensation"
            )
        if self.cohorts not in ("uniform", self.sampler):
            raise ValueError(
                "correlated noise and limits on participation choose their own cohorts; remove "
                f'cohorts = "{self.cohorts}"'
            )
        if self.algorithm_options is not None and self.algorithm is None:
            raise ValueError("algorithm_options has no algorithm to go to; name one")
        return self


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What nested tables and lists hold, each with its dotted path."""
    if isinstance(value, Mapping | list | tuple | ScheduleTable):
        inner = enumerate(value) if isinstance(value, list | tuple) else dict(value).items()
        for key, one in inner:
            yield from leaves(one, f"{path}.{key}" if path else str(key).strip().lower())
    else:
        yield path, value


_DEFAULTS = {key: declared.default for key, declared in Options.model_fields.items()}

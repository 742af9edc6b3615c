"""The [protocol] table. Its descriptions are the reference in docs/configuration.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from fedbound.sim.algorithm.builtin.schedule import Schedule
from fedbound.sim.config.correlation import MOST_ROUNDS
from fedbound.sim.config.options import SCHEDULED, Options
from fedbound.sim.config.section import AnyCase, Count, Number, Section
from fedbound.sim.errors import InputError
from fedbound.sim.noise.matrix import NoiseMatrix
from fedbound.sim.noise.workload import Dynamics

# On data, these keys may be left out. They are then OPEN until `recipe.py` has chosen them.
CHOOSABLE, OPEN = ("rounds", "cohort_size", "local_lr", "clip_norm"), 0


class _FedAvg(Section):
    rounds: Count = Field(default=OPEN, ge=1, le=10**6, description="T")
    cohort_size: Count = Field(
        default=OPEN, ge=1, description="P, at most N; the mean under Poisson sampling"
    )
    sampling: Annotated[Literal["poisson", "fixed"], AnyCase] = Field(
        default="poisson", description="each client with probability P/N, or exactly P of them"
    )
    local_steps: Count = Field(default=1, ge=1, le=10**4, description="Q")
    batch_size: Count | None = Field(
        default=None,
        ge=1,
        le=10**5,
        description="rows per gradient, drawn with replacement; default the full gradient",
    )
    local_lr: Number = Field(default=OPEN, ge=1e-30, le=1e30, description="η_l")
    server_lr: Number = Field(default=1.0, ge=1e-30, le=1e30, description="η_g")
    clip_norm: Number = Field(
        default=OPEN, ge=1e-30, le=1e30, description="S; a large one turns clipping off"
    )
    noise_multiplier: Number | None = Field(
        default=None, ge=0, le=1e6, description="σ: 0 (not private), or at least 1e-6"
    )
    target_epsilon: Number | None = Field(
        default=None,
        ge=1e-6,
        le=1e6,
        description="in place of `noise_multiplier`: use the least σ that keeps ε within this",
    )
    max_epsilon: Number | None = Field(
        default=None,
        ge=1e-6,
        le=1e6,
        description="with `noise_multiplier`: [stop](privacy.md#a-budget) before ε passes this",
    )
    noise_at: Annotated[Literal["clients", "server"], AnyCase] = Field(
        default="clients",
        description="who adds independent noise; the sum has the same law. The server always adds "
        "correlated noise",
    )
    delta: Number = Field(
        default=1e-5,
        gt=0,
        lt=1,
        description="the δ of every ε, at least 1e-30; beyond 10,000 users the default "
        "[falls with N](privacy.md#accounting)",
    )
    blur: Number = Field(default=0.0, ge=0, description="λ, with λη_l ≤ 1")
    blur_gate: Annotated[Literal["outside", "always"], AnyCase] = Field(
        default="outside", description="pull only when ‖u‖ > S, or always (FedProx)"
    )
    sparsity: Number = Field(
        default=0.0, ge=0, lt=1, description="the share of each tensor that LUS drops"
    )
    sparsity_score: Annotated[Literal["utility", "magnitude"], AnyCase] = Field(
        default="utility", description="keep the largest entries of g∘u, or of u"
    )


class Protocol(Options, _FedAvg):
    _stored_matrix: NoiseMatrix | None = PrivateAttr(None)

    @property
    def sigma(self) -> float:
        """The noise multiplier, which a run has once `target_epsilon` is calibrated."""
        if self.noise_multiplier is None:
            raise InputError("only a new run can have a target_epsilon; give noise_multiplier.")
        return self.noise_multiplier

    @property
    def open_keys(self) -> list[str]:
        return [key for key in CHOOSABLE if getattr(self, key) == OPEN]

    @property
    def noise_adder(self) -> Literal["clients", "server"]:
        """`noise_at`, unless the noise has a state, which only the server can keep."""
        return "server" if self.correlated else self.noise_at

    @property
    def cohorts_in_words(self) -> str:
        special = {"groups": "cyclic Poisson sampling", "turns": "taken in turn"}
        return special.get(self.sampler, f"{self.sampling} sampling")

    def schedule(self, name: str) -> Schedule:
        """Return the schedule that this protocol has for a step size or the clip norm."""
        own = self.schedules[name]
        by_step = own.per == "step"
        whole = self.rounds * (self.local_steps if by_step else 1) if own.spans_the_run else 1
        return Schedule(
            shape=own.shape,
            over=own.over or whole,
            final=own.final,
            warmup=own.warmup,
            factors=tuple(own.factors),
            by_step=by_step,
        )

    def matrix(self) -> NoiseMatrix | None:
        """Return the matrix that correlates the noise: the one stored, given or best."""
        if not self.correlated:
            return None
        if self._stored_matrix and self._stored_matrix.rounds == self.rounds:
            return self._stored_matrix
        if given := self.noise_coefficients:
            return NoiseMatrix(rounds=self.rounds, weights=tuple(c / given[0] for c in given[1:]))

        from fedbound.sim.noise.optimiser import Limits, chosen  # SciPy is slow to import

        factors = dict.fromkeys(SCHEDULED, (1.0,) * self.rounds)
        for name in self.schedules:
            own = self.schedule(name)
            stride = self.local_steps if own.by_step else 1
            factors[name] = tuple(own.at(t * stride) for t in range(self.rounds))
        adam = self.server_optimizer in ("adam", "kingma-ba")
        momentum = max(self.server_momentum, self.server_betas[0] * adam)
        return chosen(
            self.noise,
            self.buffers if self.noise == "blt" else self.band_count,
            Limits(self.separation, self.participations(self.rounds)),
            Dynamics(momentum=momentum, **factors),
        )

    @property
    def scores_by_gradient(self) -> bool:
        """Whether each client takes one more gradient, for the utility score."""
        return self.sparsity > 0 and self.sparsity_score == "utility"

    @property
    def gradients_per_client(self) -> int:
        return self.local_steps + self.scores_by_gradient

    def count_deviation(self) -> float:
        """The noise on adaptive clipping's count, which must leave the update a share of σ."""
        noise = self.cohort_size / 20 * bool(self.sigma)
        noise = noise if self.count_noise is None else self.count_noise
        if self.sigma and self.sigma >= 2 * noise:
            raise InputError(
                f"count_noise is {noise:g}{' (P/20)' * (self.count_noise is None)}, so the count "
                f"alone would cost all that σ = {self.sigma:g} allows; raise count_noise above "
                f"{self.sigma / 2:g}, such as to {2 * self.sigma:g}."
            )
        return noise

    def for_clients(self, clients: int) -> Self:
        """Return the protocol with a δ that suits this many users, unless it states its own.

        A δ of 1/N would allow publishing one user's rows. The default is the largest power of ten
        that is at most a tenth of that, and never more than 1e-5.
        """
        if "delta" in self.model_fields_set:
            return self
        digits = len(str(clients - 1))  # so that N ≤ 10**digits
        return self.model_copy(update={"delta": min(self.delta, float(f"1e-{digits + 1}"))})

    def require_clients(self, clients: int, prefix: str = "", stated: int = 0) -> None:
        """Raise InputError if the clients are too few. Turns may be planned for a `stated` N."""
        if self.cohort_size > clients:
            raise InputError(
                f"{prefix}cohort_size is {self.cohort_size} but there are only {clients} clients; "
                f"lower it to {clients} or less."
            )
        if reason := self.shortage(max(clients, stated), self.cohort_size, self.rounds):
            raise InputError(f"{reason}.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rate = self.local_lr * (self.local_lr_schedule.peak if self.local_lr_schedule else 1)
        if self.blur * rate > 1:
            raise ValueError(
                f"blur × local_lr is {self.blur * rate:g} but must be at most 1; "
                f"lower blur to {1 / rate:g} or less"
            )
        if self.noise_multiplier is None and self.target_epsilon is None:
            raise ValueError("noise_multiplier is missing; give it, or target_epsilon")
        if self.noise_multiplier is not None and self.target_epsilon is not None:
            raise ValueError("noise_multiplier and target_epsilon each fix the other; keep one")
        if self.cohorts in ("replacement", "cyclic") and self.sampling != "fixed":
            raise ValueError(f'{self.cohorts} cohorts take exactly P; set sampling = "fixed"')
        if self.grouped and self.sampling == "fixed":
            raise ValueError(
                "banded noise draws its cohorts by cyclic Poisson sampling; remove sampling, or "
                "give min_separation for cohorts of a fixed size"
            )
        if self.correlated and self.rounds > MOST_ROUNDS:
            raise ValueError(f"correlated noise is for up to {MOST_ROUNDS:,} rounds; lower rounds")
        if self.max_epsilon is not None and (self.correlated or self.limited):
            raise ValueError(
                "max_epsilon shortens a run, but correlated noise and limits on participation are "
                "planned for all of its rounds; give target_epsilon instead"
            )
        if self.max_epsilon is not None and not self.noise_multiplier:
            raise ValueError("max_epsilon goes with a noise_multiplier above 0; give one")
        if self.delta < 1e-30:
            raise ValueError("delta is too small to compute ε for; raise it to 1e-30 or more")
        if 0 < (self.noise_multiplier or 0) < 1e-6:
            raise ValueError("noise_multiplier is below 1e-6; use 0 for a run without noise")
        if (
            self.clip_quantile is not None
            and self.noise_multiplier is not None
            and self.cohort_size
        ):
            self.count_deviation()
        return self

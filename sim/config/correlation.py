"""The keys of [protocol] that correlate the noise across rounds, and that limit participation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedbound.sim.config.section import AnyCase, Count, Numeric, Section

MOST_ROUNDS = 20_000  # of a run with correlated noise, whose matrix then takes seconds to choose
_BUFFERS = 4
Coefficient = Annotated[float, Field(ge=-1e12, le=1e12), Numeric]


class Correlation(Section):
    noise: Annotated[Literal["independent", "banded", "blt"], AnyCase] = Field(
        default="independent",
        description="how the noise is [correlated across rounds](privacy.md#correlated-noise); "
        "`banded` if either of the next two keys is given",
    )
    bands: Count | None = Field(
        default=None,
        ge=1,
        le=MOST_ROUNDS,
        description="p, the bands of its matrix; default `min_separation`. Without that key, "
        "cohorts are drawn from p groups in turn",
    )
    noise_coefficients: list[Coefficient] | None = Field(
        default=None,
        min_length=1,
        max_length=MOST_ROUNDS,
        description="the first column of a Toeplitz matrix, in place of an optimised one",
    )
    buffers: Count = Field(default=_BUFFERS, ge=1, le=16, description="the buffers of `blt` noise")
    min_separation: Count | None = Field(
        default=None, ge=1, le=10**9, description="b: a client's rounds are at least this far apart"
    )
    max_participations: Count | None = Field(
        default=None, ge=1, le=10**9, description="k: and there are at most this many of them"
    )

    @property
    def correlated(self) -> bool:
        return self.noise != "independent"

    @property
    def limited(self) -> bool:
        """Whether participation is limited, so that clients take turns and are not sampled."""
        return bool(self.min_separation or self.max_participations)

    @property
    def grouped(self) -> bool:
        """Whether cohorts are drawn by cyclic Poisson sampling."""
        return self.noise == "banded" and not self.limited

    @property
    def band_count(self) -> int:
        return self.bands or len(self.noise_coefficients or ()) or self.min_separation or 1

    @property
    def separation(self) -> int:
        """The least distance between two rounds of one client."""
        return self.band_count if self.grouped else self.min_separation or 1

    def participations(self, rounds: int) -> int:
        """Return the most rounds that one client can take part in."""
        return min(-(-rounds // self.separation), self.max_participations or rounds)

    def shortage(self, clients: int, cohort_size: int, rounds: int) -> str | None:
        """Return why so many clients cannot fill the cohorts, or None if they can."""
        apart = self.separation if self.grouped else min(self.separation, rounds)
        if apart * cohort_size > clients:
            key = "bands" if self.grouped else "min_separation"
            return (
                f"{key} = {self.separation} with cohorts of {cohort_size:,} needs "
                f"{apart * cohort_size:,} clients, and there are {clients:,}; lower {key} to "
                f"{max(1, clients // cohort_size)}, or lower cohort_size"
            )
        if (needed := -(-rounds * cohort_size // clients)) > (self.max_participations or needed):
            return (
                f"{rounds:,} cohorts of {cohort_size:,} need some of the {clients:,} clients "
                f"{needed:,} times; raise max_participations to that, or lower rounds"
            )
        return None

    @field_validator("noise_coefficients", mode="before")
    @classmethod
    def _as_typed(cls, given: Any) -> Any:
        """A command line gives `1,0.5,0.375`, and a program may give an array."""
        if isinstance(given, str):
            return given.strip(" [](),").replace(",", " ").split()
        return given.tolist() if hasattr(given, "tolist") else given

    @model_validator(mode="after")
    def _one_mechanism(self) -> Self:
        coefficients = self.noise_coefficients
        if self.bands or coefficients:
            if "noise" not in self.model_fields_set:
                vars(self)["noise"] = "banded"
            if self.noise != "banded":
                key = "bands" if self.bands else "noise_coefficients"
                raise ValueError(f'{key} is for noise = "banded"; set that, or remove {key}')
        elif self.noise == "banded" and not self.min_separation:
            raise ValueError("banded noise needs its number of bands; give bands or min_separation")
        if self.buffers != _BUFFERS and self.noise != "blt":
            raise ValueError('buffers is for noise = "blt"; set that, or remove buffers')
        if self.correlated and not (self.grouped or self.min_separation):
            what = "blt noise" if self.noise == "blt" else "max_participations with banded noise"
            raise ValueError(f"{what} needs min_separation; give it, such as clients/cohort_size")
        if coefficients and len(coefficients) > self.band_count:
            raise ValueError(f"noise_coefficients has more than bands = {self.bands}; remove bands")
        if coefficients and not abs(coefficients[0]) > 1e-12 * max(map(abs, coefficients)):
            raise ValueError("noise_coefficients starts with 0, so it has no inverse; start with 1")
        return self

"""How far rounding may have moved each measurement.

A value's error follows the size of the numbers that it was computed from, which can far exceed
its own when they cancel. A claim is evaluated again on measurements shaken by this much, and
the movement of lhs − rhs is its allowance. So no claim, built in or not, states a tolerance.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from fedbound.checks.judging.evidence import Array, Evidence

SHAKES = 6  # pairs of opposite ones
_EXACT = frozenset({"cohort_size", "discarded_count", "discarded", "gate"})
# Below these a value has lost digits to underflow; in float64 its square has, inside a norm.
_UNDERFLOW = {"float32": 1e-37, "float64": 1e-150}
_POOL = 2**16 + 1


def relative_error(evidence: Evidence) -> float:
    return training_error(evidence.dtype, evidence.setting.Q)


def training_error(dtype: str, local_steps: int) -> float:
    """256 units in the last place of float64 or 16 of float32, and more over many local steps."""
    unit = max(256 * float(np.finfo(np.float64).eps), 16 * float(np.finfo(dtype).eps))
    return unit * max(1, local_steps / 16)


class _Sizes:
    """The natural size of each kind of quantity."""

    def __init__(self, evidence: Evidence):
        self.values, self.s = evidence.values, evidence.setting
        self.error = relative_error(evidence)
        self.curvature = self.s.L if math.isfinite(self.s.L) else 0

    @cached_property
    def local(self) -> Array:
        """The length of a client's path."""
        return self.s.tau * self.values["max_grad_norm"]

    @cached_property
    def largest(self) -> Array:
        """The largest gradient in the round."""
        cohort = np.fmax.reduce(self.values["max_grad_norm"], 2, keepdims=True, initial=0)
        everyone = np.fmax(cohort, self.values.get("population_max_grad_norm", 0))
        return np.fmax(everyone, self.values.get("grad_norm", 0))

    @cached_property
    def gradient(self) -> Array:
        """What gradients are made of; rounding x moves them in proportion to L‖x‖ too."""
        moved = self.curvature * self.values["model_norm"]
        return self.largest + moved + np.fmax(self.values.get("grad_scale", 0), 0)

    @cached_property
    def product(self) -> Array:
        """For the inner product of two gradients: one's error times the other."""
        return self.gradient * (self.largest + self.error * self.gradient)

    @cached_property
    def sent(self) -> Array:
        """The norm of a clipped update."""
        return np.minimum(self.s.S, self.s.tau * (self.largest + self.error * self.gradient))

    @cached_property
    def position(self) -> Array:
        return self.values["model_norm"] + self.values["step_norm"]

    @cached_property
    def loss(self) -> Array:
        slope = self.values["grad_norm"] + self.values["grad_change"]
        return self.values["loss_scale"] + slope * self.position


def _sized(size: Callable[[_Sizes], Array], names: str) -> dict[str, Callable[[_Sizes], Array]]:
    return dict.fromkeys(names.split(), size)


# Quantities not listed are norms and ratios, accurate relative to themselves.
_CANCELLING = {
    **_sized(lambda z: z.local, "update_along offset_along next_offset_along"),
    **_sized(lambda z: z.values["max_grad_norm"], "gradient_along"),
    **_sized(lambda z: z.values["masked_norm"], "clip_gap"),
    **_sized(
        lambda z: z.values["masked_norm"] * (z.values["noise_error"] / z.s.d) ** 0.5, "noise_error"
    ),
    **_sized(lambda z: z.values["update_norm"] * z.values["distortion"] ** 0.5, "distortion"),
    **_sized(lambda z: z.position, "model_along step_norm"),
    **_sized(lambda z: z.loss, "loss next_loss noiseless_loss"),
    **_sized(lambda z: z.gradient * z.values["noise_norm"], "noiseless_slope"),
    **_sized(lambda z: z.values["alpha_mean"], "alpha_spread"),
    **_sized(lambda z: z.sent, "aggregate_norm mean_update_norm"),
    **_sized(lambda z: z.sent**2, "variance"),
    **_sized(lambda z: z.s.tau * z.gradient, "unmasked_norm"),
    **_sized(lambda z: z.gradient, "grad_norm grad_change path_error path_reflection"),
    **_sized(lambda z: z.s.Q * z.gradient, "path_norm"),
    **_sized(lambda z: z.gradient * z.sent, "cohort_alignment"),
    **_sized(
        lambda z: z.s.tau * z.product,
        "unmasked_alignment uneven_alignment even_alignment spread_alignment",
    ),
    **_sized(lambda z: z.product, "clip_bias mask_bias blur_bias drift_bias"),
    **_sized(lambda z: z.product, "bias_sq spread_gradient_alignment spread_own_alignment"),
    **_sized(
        lambda z: z.s.Q * z.product, "noise_alignment path_gap_sq path_drift_sq path_decay_sq"
    ),
}


@cache
def _normal_pool() -> Array:
    return np.random.default_rng(0).standard_normal(_POOL)


class Shaker:
    """Hands out measurements moved at random by their possible rounding error."""

    def __init__(self, evidence: Evidence):
        self._evidence, self._sizes = evidence, _Sizes(evidence)
        self._radii: dict[str, Array] = {}
        self._used = 0

    def pair(self) -> tuple[Callable[[str], Array], Callable[[str], Array]]:
        """Two look-ups with opposite errors, so that a value on a threshold falls on both sides."""
        values, error = self._evidence.values, cache(self._error)
        return lambda name: values[name] + error(name), lambda name: values[name] - error(name)

    def _error(self, name: str) -> Array:
        if name not in self._radii:
            self._radii[name] = self._radius(name)
        radius = self._radii[name]
        if name == "clip_fraction":  # it jumps, and part of a jump would not cover it
            return radius
        first, self._used = self._used % _POOL, self._used + radius.size
        noise = _normal_pool().take(np.arange(first, first + radius.size), mode="wrap")
        return radius * noise.reshape(radius.shape)

    def _radius(self, name: str) -> Array:
        values, s, error = self._evidence.values, self._evidence.setting, self._sizes.error
        if name in _EXACT or (name in ("beta", "kept_share") and s.kappa == 1):
            return np.zeros((1, 1, 1, 1))
        if name == "clip_fraction":  # a count, unless rounding decides whether some update is long
            borderline = np.abs(values["masked_norm"] - s.S) <= error * s.S
            return np.where(borderline.any(2, keepdims=True), 1.0, 0.0)
        size = np.abs(values[name]) + (_CANCELLING[name](self._sizes) if name in _CANCELLING else 0)
        radius = error * size + np.where(size > 0, _UNDERFLOW[self._evidence.dtype], 0)
        if name in ("alpha", "clip_gap"):  # exactly 1 and 0 for an update that is clearly short
            return np.where(values["masked_norm"] < s.S * (1 - error), 0, radius)
        return radius

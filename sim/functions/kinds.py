"""How a shape and a class of functions are declared. docs/architecture.md has the recipe."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Formula = Callable[[Any, Any, Any], Any]  # of r, the width δ, and NumPy or torch


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A function φ(r) ≥ 0 with φ(0) = 0, which an objective applies to each coordinate.

    Args:
        value: φ, for arrays or tensors.
        slope: φ′, likewise.
        curvatures: The least and the most of φ″.
        in_words: The two formulas, for a worked example.
        bounded: Whether |φ′| ≤ δ and |φ″| ≤ 1, from which G and σ_g follow.
        search_with: Values of the search's knobs, without which it would seldom be in its class.
    """

    value: Formula
    slope: Formula
    curvatures: tuple[float, float]
    in_words: str
    bounded: bool = False
    search_with: Mapping[str, Any] = field(default_factory=dict)

    @property
    def smooth(self) -> bool:
        return math.isfinite(self.curvatures[1])


@dataclass(frozen=True)
class Constant:
    """One constant of a class, which a claim reads from `s` by its name.

    Args:
        name: Such as "L0".
        lower: Whether it is a lower bound on a curvature, as μ is. It then lies above 0 and up to
            L, and any smaller value serves too. Otherwise any larger value does.
        per_length: Whether it is the inverse of a length. Otherwise it scales as L does.
    """

    name: str
    lower: bool = False
    per_length: bool = False

    @property
    def unknown(self) -> float:
        """Its value for a function that is not known to be in the class."""
        return -math.inf if self.lower else math.inf


@dataclass(frozen=True, kw_only=True)
class FunctionClass:
    """A class of functions, with all that the search, the prover and the reports need of it.

    Args:
        name: That of its assumption in `fedbound.classes`.
        statement: The assumption in words, to follow "needs".
        constants: Those of its definition.
        definition: What they say of a function, and how those of an objective are found.
        from_curvature: Their proven values for any problem, given its L and μ. Both are arrays, and
            may be infinite.
        from_terms: Their proven values [B] for a batch of separable objectives, given its `Terms`.
        shapes: New shapes that lie in it, by their names in a config.
        curvature: For a class that is not smooth: given `s`, ‖∇f‖ at a point and a distance, how
            fast ∇f can change within that distance.
        at_each_point: For proofs: given `s`, ‖∇f‖² and f − f(x*), something that is never negative.
    """

    name: str
    statement: str
    constants: tuple[Constant, ...]
    definition: str
    from_curvature: Callable[[Any, Any], tuple[Any, ...]]
    from_terms: Callable[[Any], tuple[Any, ...]]
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    curvature: Callable[[Any, Any, Any], Any] | None = None
    at_each_point: Callable[[Any, Any, Any], Any] | None = None

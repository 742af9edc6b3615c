"""Measurements in the one shape that claims are written against."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbound.checks.judging.derived import Makers, curvature_near, derived, of_curvature
from fedbound.checks.judging.interval import Interval, of_both_ends
from fedbound.checks.judging.vector import Vector
from fedbound.sim.algorithm.rules import Release
from fedbound.sim.config.run import Config
from fedbound.sim.measure.quantity import Quantity
from fedbound.theory.setting import Setting

Array = NDArray[np.float64]
# Allows for the rounding of some values, given the size of the numbers that they were summed from.
Blur = Callable[[Array, Array], Any]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What was measured on one instance or one stored run.

    Every array has the axes [replicate, round, client, step], of length 1 where it does not
    vary. The replicates form `blocks` independent groups, each with weights that sum to 1.
    """

    setting: Setting
    values: Mapping[str, Array]  # NaN in a slot with no client, and in a round not measured
    declared: Mapping[str, Quantity]  # what could be measured; a vector's entries come first
    noised: bool  # whether any message gets noise
    present: NDArray[np.bool_]
    measured_rounds: NDArray[np.bool_]  # [round]: where more than Detail.BASIC was measured
    weights: Array  # [replicate]
    blocks: int
    enumerated: bool  # a block holds every cohort and minibatch
    dtype: str  # of training
    release: Release | None  # how the core bounds the update and adds its noise, if that is known
    precision: float = 0  # the values' relative error, if it is more than one round's rounding
    clients: NDArray[np.int64] | None = None  # [replicate, round, slot], for a stored run
    # If enumerated, the first slot of each kind of client. Slots of one kind are interchangeable,
    # and only their sum means anything in an expectation. None if slot i is client i.
    kinds: tuple[int, ...] | None = None
    instances: int = 1  # whose replicates follow each other, when a search scores many at once
    # f and ∇f at any points [instance, n, d], with the sizes of what they were summed from.
    at_points: Callable[[Array], list[Array]] | None = None
    # Intervals that hold each value, and all that it became when rerun in other arithmetic.
    reruns: Mapping[str, Interval] | None = None
    rules_draw: bool = False  # whether the algorithm's rules may
    correlated: bool = False  # whether a round's noise depends on the noise before it
    # Whether to allow for the rounding of earlier rounds, which the model and the state keep.
    carries_errors: bool = False
    # For a stored run, the length of the longest first state that its config states.
    stated_size: float = 0
    # A quantity's proven range within the shell of a given level, if the run can be traced.
    traced_range: Callable[[str, float], Interval] | None = None

    @property
    def keeps_its_slots(self) -> bool:
        """Whether every client is in every round, and always in the same slot."""
        present = self.present.hi if isinstance(self.present, Interval) else self.present
        same = self.clients is None or (self.clients == self.clients[:, :1]).all()
        return bool(self.setting.P == self.setting.N and present.all() and same)


class OutOfScope(Exception):
    """The claim says nothing about this evidence. The message gives the reason."""


class UnknownQuantity(AttributeError):
    """A claim asked for a name that is no quantity of this algorithm."""


class NotMeasured(Exception):
    """A claim asked for a quantity that the evidence lacks."""

    def __init__(self, quantity: Quantity):
        super().__init__(quantity.name)
        self.quantity, self.name, self.detail = quantity, quantity.name, quantity.detail


class Measurements:
    """A claim's view of the measured quantities, each an attribute.

    Each is a NumPy array with the axes [replicate, round, client, step], so that any two
    broadcast. A client slot that the cohort does not fill holds NaN. Vectors are a `Vector`.
    """

    def __init__(
        self,
        evidence: Evidence,
        look_up: Callable[[str], Any] | None = None,
        blur: Blur = lambda values, size: values,
    ):
        """By default a claim gets copies of the values, which its `*=` cannot then alter."""
        self._evidence, self._blur, self._averaged = evidence, blur, False
        self._look_up = look_up or (lambda name: evidence.values[name].copy())
        self._reads: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name not in (declared := self._evidence.declared):
            close = difflib.get_close_matches(name, declared, n=1)
            hint = f"did you mean {close[0]}?" if close else "docs/claims.md lists them"
            raise UnknownQuantity(f"nothing called {name} is measured; {hint}")
        if name not in self._evidence.values:
            raise NotMeasured(declared[name])
        self._reads.add(name)
        values = self._look_up(name)
        return Vector(values) if declared[name].vector else values

    def cohort_sum(self, values: Any) -> Any:
        """Return the sum of per-client values, or vectors, over each round's cohort."""
        self._reads.add("discarded")  # any quantity by client says that single clients matter
        if isinstance(values, Vector):
            return Vector(self.cohort_sum(values.entries))
        return np.where(self._evidence.present, values, 0).sum(-2, keepdims=True)

    def latest(self, values: Any, before: float = 0) -> Any:
        """Return each client's values as of its last round in a cohort; `before` until its first.

        `sum(2)` then adds over every client that is ever drawn.
        """
        self._reads.add("discarded")
        if isinstance(values, Vector):
            return Vector(self.latest(values.entries, before))
        if isinstance(values, Interval):
            return of_both_ends(self.latest, values, before)
        present = self._evidence.present
        rounds = np.arange(present.shape[1])[:, None, None]
        last = np.maximum.accumulate(np.where(present, rounds, -1), 1)
        values, places = np.broadcast_arrays(values, last.clip(min=0))
        return np.where(last < 0, before, np.take_along_axis(values, places, -3))

    def next(self, values: Any) -> Any:
        """Return each round's values as the next round has them. Use `where=m.has_next` with it.

        The last round has no next, and gets NaN. Values by client need everyone in every cohort.
        """
        if isinstance(values, Vector):
            return Vector(self.next(values.entries))
        e, values = self._evidence, values + 0 * self.has_next
        # With one slot, a client's values have the shape of the server's.
        lone = e.present.shape[2] == 1 and any(e.declared[name].by_client for name in self._reads)
        if (lone or values.shape[-2] > 1) and not e.keeps_its_slots:
            raise OutOfScope("m.next of each client needs every client in every round")
        return following(values)

    @property
    def has_next(self) -> NDArray[np.bool_]:
        """Whether a round has a next one, and both were measured."""
        measured = self._evidence.measured_rounds
        return np.append(measured[:-1] & measured[1:], False)[None, :, None, None]

    def expected(self, values: Any) -> Any:
        """Return the mean over a run's outcomes, for a bound that is not linear in expectations.

        Where the outcomes are sampled it is an estimate, and then never refutes.
        """
        if isinstance(values, Vector):
            return Vector(self.expected(values.entries))
        if isinstance(values, Interval):
            return of_both_ends(self.expected, values)
        e, values, self._averaged = self._evidence, np.asarray(values, float), True
        named = e.enumerated and e.kinds is None and e.clients is None  # slot i is client i
        if values.shape[-2] > 1 and not named:
            raise OutOfScope("m.expected of each client needs every outcome, client by client")
        weights = e.weights.reshape(e.instances, -1, 1, 1, 1)
        if values.shape[-4] == 1:
            return values
        apart = values.reshape(*values.shape[:-4], e.instances, -1, *values.shape[-3:])
        means = (apart * weights).sum(-4) / weights.sum(1)
        return means if e.instances == 1 else means.repeat(weights.shape[1], -4)

    def loss_at(self, points: Vector) -> Array:
        """Return f at any vectors, such as an averaged iterate."""
        return self._at(points)[0]

    def gap_at(self, points: Vector) -> Array:
        """Return f − f(x*) at any vectors."""
        x_star = self.x_star
        each = x_star[:1, :1] if self._evidence.instances == 1 else x_star[:, :1]
        return (self.loss_at(points) - self._at(each, same=True)[0]).clip(min=0)

    def gradient_at(self, points: Vector) -> Vector:
        """Return ∇f at any vectors."""
        return Vector(self._at(points)[1])

    def _at(self, points: Vector, same: bool = False) -> tuple[Any, Any]:
        """Return f and the entries of ∇f. `same` says that each instance has only one point.

        If the points are intervals, f's smoothness bounds how far both can be from the middle's.
        """
        if (e := self._evidence).at_points is None:
            raise NotMeasured(e.declared["x"])
        entries: Any = points.entries
        wide = isinstance(entries, Interval)
        middle = of_both_ends(np.asarray, entries).lo / 2 + entries.hi / 2 if wide else entries
        if wide:  # an unbounded one has no middle, and any point serves
            middle = np.where(np.isinf(entries.hi - entries.lo), 0, middle)
        flat = np.asarray(middle, float).reshape(entries.shape[0], e.instances, -1)
        found = e.at_points(flat[..., : 1 if same else None].transpose(1, 2, 0))
        loss, slope, loss_size, slope_size = (
            np.broadcast_to(
                np.moveaxis(np.atleast_3d(v), 2, 0), (v[0, 0].size, *flat.shape[1:])
            ).reshape(-1, *entries.shape[1:])
            for v in found
        )
        blurred = self._blur(loss[0], loss_size[0]), self._blur(slope, slope_size)
        if not wide:
            return blurred
        reach = np.linalg.norm(entries.hi - entries.lo, axis=0) / 2
        steepness = np.linalg.norm(slope, axis=0)
        turn = curvature_near(e.setting, steepness, reach) * reach
        rise = (steepness + turn / 2) * reach
        rise, turn = (np.where(np.isinf(reach), np.inf, change) for change in (rise, turn))
        return blurred[0] + Interval(-rise, rise), blurred[1] + Interval(-turn, turn)


def following(values: Any) -> Any:
    """Return [..., round, client, step] moved one round earlier, with NaN in the last."""
    return np.concatenate([values[..., 1:, :, :], values[..., :1, :, :] * np.nan], -3)


def setting_of(
    config: Config,
    clients: int,
    parameters: int,
    kept_share: float,
    constants: Mapping[str, float | None],
    algorithm: str,
    more: Makers | None = None,
) -> Setting:
    """A config in the paper's symbols. `more` gives those of its derived numbers that are known."""
    protocol = config.protocol
    known: dict[str, Any] = {name: v for name, v in constants.items() if v is not None}
    return Setting(
        N=clients,
        d=parameters,
        T=protocol.rounds,
        P=protocol.cohort_size,
        Q=protocol.local_steps,
        eta_l=protocol.local_lr,
        eta_g=protocol.server_lr,
        S=protocol.clip_norm,
        sigma=protocol.sigma,
        lam=protocol.blur,
        kappa=kept_share,
        sampling=protocol.sampling,
        gate=protocol.blur_gate,
        score=protocol.sparsity_score,
        noise_at=protocol.noise_adder,
        algorithm=algorithm,
        options=protocol.numbers(),
        unevenness=config.objective.unevenness if config.objective else 1,
        delta=protocol.delta,
        derived=derived({**of_curvature(constants), **(more or {})}),
        **known,
    )

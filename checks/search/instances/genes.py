"""The real numbers of an instance, and the moves between them.

Most are logarithms to base 2, relative to the problem's constants. So any values make a meaningful
run, and whole ones make a round one.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedbound.checks.search.instances.plans import KINDS, OWN_WEIGHTS, Plan

Genes = NDArray[np.float64]  # [instances, genes]

AXES = 4  # coordinates that differ; any more repeat the last


class _Gene(NamedTuple):
    shape: tuple[int, ...]
    low: float
    high: float
    plain: float
    centre: float  # of the draws
    spread: float


_GENES = {
    "weight": _Gene((KINDS, AXES), -2, 2, 2, 0.7, 1.6),
    "offset": _Gene((KINDS, AXES), -14, 14, 1, 0, 2),  # from the client's centre to the start
    "tilt": _Gene((KINDS, AXES), -14, 14, 0, 0, 1.5),
    "mix": _Gene((AXES, AXES), -4, 4, 0, 0, 1.2),
    "shift": _Gene((AXES,), -14, 14, 0, 0, 0.5),  # of everything, from the origin
    "direction": _Gene((AXES,), -2, 2, 2, 0, 2),  # of the gradient noise
    "ridge": _Gene((), -14, 0, -1, -4, 4),
    "pull": _Gene((), -8, 0, -8, -9, 4),  # the share of ∇f that such a start keeps; −8 for none
    "reach": _Gene((), 0, 1, 0, 0.5, 1),  # offsets go as this power of the number of steps
    "noise": _Gene((), -12, 14, 0, 0, 2.5),
    "odds": _Gene((), -16, -1, -1, -3, 2.5),  # of the gradient noise's large value
    "lean": _Gene((), 0, 8, 0, 0, 2),
    "scale": _Gene((), -24, 24, 0, 0, 8),
    "width": _Gene((), -16, 16, 0, 0, 5),
    "local": _Gene((), -16, 12, 0, -0.5, 2.5),
    "server": _Gene((), -14, 16, 0, 1, 3.5),
    "clip": _Gene((), -20, 14, 0, -1.5, 3),
    "sigma": _Gene((), -16, 14, 0, 0, 3.5),
    "blur": _Gene((), -14, 0, -1, -1.5, 2),
}
_ENDS = np.cumsum([int(np.prod(gene.shape)) for gene in _GENES.values()])
PLACES = {
    name: np.arange(end - np.prod(gene.shape, dtype=int), end).reshape(gene.shape)
    for (name, gene), end in zip(_GENES.items(), _ENDS, strict=True)
}
LOW, HIGH, PLAIN, _CENTRE, _SPREAD = np.repeat(
    np.array([gene[1:] for gene in _GENES.values()], float), np.diff([0, *_ENDS]), 0
).T
_SINGLE = np.arange(len(LOW)) >= PLACES["ridge"]
_HELD = "weight", "ridge", "local", "server", "clip", "blur"
_SIGNED = np.concatenate([PLACES[name].ravel() for name in ("offset", "tilt")])


def signed(genes: Genes) -> Genes:
    """Linear up to ±2, and then doubling at each step."""
    return np.where(np.abs(genes) <= 2, genes, np.sign(genes) * 2 ** (np.abs(genes) - 1))


def live(plan: Plan) -> NDArray[np.int64]:
    """The genes that can change the plan's instances."""
    kinds, d, pins = plan["kinds"], min(plan["d"], AXES), plan["pins"]
    random, scaled = plan["gradient_noise"], plan["scaled"]
    alike = plan["alike"]
    if alike == "cyclic":
        kinds = 1
    parts = {
        "weight": PLACES["weight"][: kinds if alike in OWN_WEIGHTS else 1, :d],
        "offset": PLACES["offset"][: 1 if alike in ("all but tilts", "centres") else kinds, :d],
        "tilt": PLACES["tilt"][: kinds * bool(plan["tilted"]), :d],
        "mix": PLACES["mix"][:d, :d][~np.eye(d, dtype=bool) & plan["coupled"]],
        "shift": PLACES["shift"][: d * scaled],
        "direction": PLACES["direction"][: d * bool(random)],
    }
    singles = {
        "ridge": plan["ridge"] and not {"mu", "L"} <= pins.keys(),
        "pull": plan["stationary"],
        "reach": plan["T"] * plan["Q"] > 1,
        "noise": random,
        "odds": random and plan["skewed"],
        "lean": random == 3 and plan["skewed"],
        "scale": scaled and "L" not in pins,
        "width": scaled,
        "local": "eta_l" not in pins,
        "server": plan["server"] and "eta_g" not in pins,
        "clip": plan["clipped"] and "S" not in pins,
        "sigma": plan["noise"] and "sigma" not in pins,
        "blur": plan["blur"] and "lam" not in pins,
    }
    chosen = [PLACES[name] for name, matters in singles.items() if matters]
    return np.concatenate([places.ravel() for places in (*parts.values(), *chosen)])


def drawn(count: int, rng: Generator) -> Genes:
    """Some are nearly plain and some wild. Corners and round values are common."""
    shape = count, len(LOW)
    genes = _CENTRE + _SPREAD * rng.standard_normal(shape) * rng.choice([0.5, 1, 1, 2], (count, 1))
    genes[:, _SIGNED] *= rng.choice([0.05, 0.3, 1, 1, 1, 2], (count, 1))
    genes = np.where(rng.random(shape) < rng.random((count, 1)) ** 2, genes.round(), genes)
    return np.where(rng.random(shape) < 0.5 * rng.random((count, 1)), PLAIN, genes).clip(LOW, HIGH)


def held(genes: Genes, rng: Generator) -> NDArray[np.int64]:
    """Gives all the instances the same value of some genes, and returns their places.

    A bound is often tight as a step or a weight goes to 0, and a search that is free to go there
    does, and finds nothing else.
    """
    share, like = rng.choice([0, 0.5, 0.9]), genes[0] if rng.random() < 0.4 else PLAIN
    names = [name for name in _HELD if rng.random() < share * (0.5 if name == "weight" else 1)]
    places = np.concatenate([PLACES[name].ravel() for name in names] or [np.zeros(0, np.int64)])
    genes[:, places] = like[places]
    return places


def rescaled(genes: Genes, factor: float) -> Genes:
    """One instance with each of its steps, its clip norm and its noise moved by that factor."""
    moves = np.eye(len(genes))[[PLACES[name] for name in ("local", "server", "clip", "sigma")]]
    moved, zoomed = np.log2(factor) * np.concatenate([-moves, moves]) + genes, genes.copy()
    zoomed[_SIGNED] += np.sign(genes[_SIGNED]) * np.log2(factor)
    return np.concatenate([moved, [zoomed]]).clip(LOW, HIGH)


def bred(elite: Genes, places: NDArray[np.int64], count: int, rng: Generator, local: bool) -> Genes:
    """Children of the best instances so far, which come best first."""

    def some(bias: float = 1) -> Genes:
        return elite[(rng.random(count) ** bias * len(elite)).astype(int)]

    def column(low: float, high: float) -> Genes:
        return 2 ** rng.uniform(low, high, (count, 1))

    parents, shape = some(3), (count, len(LOW))
    odds = np.zeros(len(LOW))
    odds[places] = np.where(_SINGLE[places], 3, 1)  # bounds are written in those
    lots = rng.exponential(size=shape) / np.maximum(odds, 1e-9)
    few = lots <= np.sort(lots)[np.arange(count), rng.choice([0, 0, 1, 1, 2, 4], count), None]
    normal = rng.standard_normal(shape)
    # The elite's own spread has the shape of the ridge that it sits on.
    along = rng.standard_normal((count, len(elite))) @ (elite - elite[0]) / len(elite) ** 0.5
    zoomed = parents.copy()
    zoomed[:, _SIGNED] *= column(-2, 2)
    jumps = [drawn(count, rng), parents.round(), -parents, np.broadcast_to(PLAIN, shape), some()]
    jump = np.choose(rng.choice([0, 0, 0, 1, 2, 3, 4], shape), jumps)
    moves = [
        elite[0] + along * column(-2, 1),
        parents + (elite[0] - some()) * column(-2, 1.5),
        parents + few * normal * column(-8 if local else -4, 0 if local else 2),
        parents + normal * _SPREAD * column(-12 if local else -7, -5 if local else -1),
        np.where(few, jump, parents),
        np.where(rng.random(shape) < 0.7, parents + (some() - some()) * column(-1, 0), parents),
        zoomed,
    ]
    shares = [4, 3, 4, 2, 1, 1, 0] if local else [3, 3, 6, 2, 6, 2, 1]
    children = np.choose(
        rng.choice(len(moves), (count, 1), p=np.divide(shares, sum(shares))), moves
    )
    return np.where(odds > 0, children, parents).clip(LOW, HIGH)

"""The quantities that only some runs have: an algorithm's state, and a user's own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fedbound.sim.algorithm.draws import RandomDraws
from fedbound.sim.algorithm.own.lifting import Lifter, as_tensor, called
from fedbound.sim.algorithm.own.signature import signature
from fedbound.sim.algorithm.rules import Tensors
from fedbound.sim.algorithm.state import initial
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.compute.norms import norm
from fedbound.sim.config.assemble import loaded
from fedbound.sim.config.given import carrying, object_of
from fedbound.sim.config.options import SCHEDULED
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.files.user_code import run_file
from fedbound.sim.measure.catalogue import QUANTITIES, VECTORS
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import ROUNDING, Detail, Quantity
from fedbound.sim.measure.shaking import shakes
from fedbound.sim.measure.views import ClientView, RoundView

_STATE, _OWN = "5_state", "6_own"
_RESERVED = "replicate round client step slot epsilon test_accuracy validation_accuracy cohort_sum"


def load_quantities(reference: str | None) -> Sequence[Quantity]:
    if reference is None:
        return ()
    found = object_of(reference) or run_file(Path(reference)).values()
    declared = list({id(q): q for q in found if isinstance(q, Quantity)}.values())
    if not declared:
        raise InputError(f"{reference} declares no quantity. Decorate a function with @quantity.")
    return declared


def with_code_loaded(config: Config) -> Config:
    """So that each of a user's files runs once."""
    own = config.quantities and carrying(config.quantities, load_quantities(config.quantities))
    return config.model_copy(update={"protocol": loaded(config.protocol), "quantities": own})


def extra_quantities(run: Simulator, own: Iterable[Quantity] = ()) -> dict[str, Quantity]:
    extra: dict[str, Quantity] = {}
    for declared in *_of_state(run), *(one for quantity in own for one in _lifted(quantity)):
        if declared.name in (*extra, *QUANTITIES, *VECTORS, *_RESERVED.split()):
            raise InputError(f"{declared.name} is already the name of a column. Rename yours.")
        extra[declared.name] = declared
    return extra


def require_measurable(run: Simulator, extra: Mapping[str, Quantity]) -> None:
    """Try a user's quantities on a first round, so that a mistake in one leaves no folder."""
    if any(quantity.signature for quantity in extra.values()):
        trial = replace(run, draws=RandomDraws(run.problem, run.method, 0, 1))
        with torch.no_grad():
            next(simulate(trial, lambda _: Detail.STEPS | Detail.OBJECTIVE, extra=extra))


def _of_state(run: Simulator) -> Iterator[Quantity]:
    """As the round starts. A vector's norm is stored, and claims can read the vector."""
    if not run.method.name:
        return
    declare, x = partial(Quantity, noisy=False, chart=_STATE), run.problem.start[None]
    for name in SCHEDULED:
        yield declare(name, f"the round's {name}", partial(_hyperparameter, name))
    for side, table, rules in (
        ("server", "rounds", run.method.server_rules),
        ("client", "clients", run.method.client_rules),
    ):
        for key, value in initial(rules, x).items():
            name, meaning, read = f"{side}_{key}", f"the {side}'s {key}", partial(_state, key)
            if value.dim() == 1:
                yield declare(name, meaning, read, table)
            else:
                yield declare(f"{name}_norm", f"the norm of {meaning}", partial(_norm, key), table)
                yield declare(name, meaning, read, table, Detail.VECTORS, chart="", size=_of_rules)


def _of_rules(sizes: Any) -> Any:
    """A rule's state may be made of gradients or of updates."""
    return sizes.largest + sizes.sent


def _hyperparameter(name: str, view: RoundView) -> Tensor:
    ones = view.x.new_ones((len(view.x), 1), dtype=torch.float64)
    return (getattr(view.now, name) * ones)[:, 0]


def _state(key: str, view: ClientView | RoundView) -> Tensor:
    by_client = isinstance(view, ClientView)
    value = (view.updates.before if isinstance(view, ClientView) else view.state.server)[key]
    return value.flatten(1 + by_client) if value.dim() > 1 + by_client else value


def _norm(key: str, view: ClientView | RoundView) -> Tensor:
    return norm(_state(key, view))


class _Vectors(SimpleNamespace):
    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(f"there is no {name} here, only {', '.join(vars(self))}")


def _lifted(own: Quantity) -> Iterator[Quantity]:
    """The quantity over a whole block or round, and how far rounding can have moved it."""
    lift, rounding = Lifter(), own.name + ROUNDING

    def of_one(mode: AbstractContextManager[Any], given: Tensors) -> Tensors:
        with mode:
            value = called(own.formula, _Vectors(**given))
        return {"": as_tensor(value, given["x"], f"the quantity {own.name}", torch.Size())}

    def formula(view: ClientView | RoundView) -> Tensor:
        shared, each = _inputs(view)
        value = lift(partial(of_one, nullcontext()), shared, each)[""]
        moved = torch.zeros_like(value)
        for shake in shakes(view.now.x, view.now.local_steps):
            inputs = shake.inputs(shared), each and shake.inputs(each)
            moved = moved.fmax((lift(partial(of_one, shake), *inputs)[""] - value).abs())
        vars(view)[rounding] = moved
        return value

    yield replace(own, formula=formula, chart=_OWN, signature=signature_of(own))
    meaning = f"how far rounding may have moved {own.name}"
    yield replace(own, name=rounding, meaning=meaning, formula=lambda view: vars(view)[rounding])


def signature_of(own: Quantity) -> str:
    """Its source, and the numbers that it names."""
    code, known = getattr(own.formula, "__code__", None), getattr(own.formula, "__globals__", {})
    cells = [cell.cell_contents for cell in getattr(own.formula, "__closure__", None) or ()]
    named = [*cells, *(known.get(name) for name in (code.co_names if code else ()))]
    return signature([own.formula], [], repr([v for v in named if isinstance(v, int | float)]))


def _inputs(view: ClientView | RoundView) -> tuple[Tensors, Any]:
    """What all of a replicate's clients share, and what each has; in float64."""
    assert view.before is not None
    rows, now = view.now.rows, view.now
    shared = {"x": view.state.x[rows], "gradient": view.before.gradient[rows]}
    ones = shared["x"].new_ones((len(shared["x"]), 1), dtype=torch.float64)
    for name in SCHEDULED:
        value = getattr(now, name)
        shared[name] = ((value.flatten(1) if isinstance(value, Tensor) else value) * ones)[:, 0]
    shared |= {f"server_{key}": value[rows] for key, value in view.state.server.items()}
    by_client = isinstance(view, ClientView)
    own = {q.name: q.formula(view).double() for q in VECTORS.values() if q.by_client == by_client}
    shared = {name: value.double() for name, value in shared.items()}
    if not isinstance(view, ClientView):
        return shared | own, None
    return shared, own | {f"client_{k}": v.double() for k, v in view.updates.before.items()}

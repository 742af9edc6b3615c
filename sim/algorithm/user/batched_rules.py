"""A user's rules, as rules over many replicates and clients."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fedbound.sim.algorithm.rules import (
    HYPERPARAMETERS,
    UPDATE,
    ClientRule,
    Now,
    Own,
    ServerRule,
    Tensors,
    Value,
    overrides,
)
from fedbound.sim.algorithm.user.asking import Asker, Call
from fedbound.sim.algorithm.user.batching import Lifter, OfOne, as_tensor, called
from fedbound.sim.errors import InputError

_HOOKS = {
    ClientRule: ("init", "direction", "message", "remember"),
    ServerRule: ("init", "clip_norm", "direction", "apply"),
}
_NOTE = "_own_"  # marks what a client's rule notes for the rest of the round


def hooks(rule: ClientRule | ServerRule) -> tuple[str, ...]:
    return _HOOKS[ClientRule if isinstance(rule, ClientRule) else ServerRule]


class _Lifted:
    """The hooks that the user left alone stay the defaults, which cost nothing."""

    def __init__(self, rule: Any, lift: Lifter, draws: bool):
        self.rule, self._lift, self.draws = rule, lift, draws
        self._kept: list[str] = []
        base = ClientRule if isinstance(rule, ClientRule) else ServerRule
        for hook in hooks(rule):
            if not overrides(rule, hook):
                setattr(self, hook, getattr(base(), hook))

    def init(self, x: Tensor) -> Tensors:
        def of_one(given: Tensors) -> Tensors:
            state = called(self.rule.init, given["x"])
            if not isinstance(state, Mapping) or not all(map(_is_name, state)):
                raise InputError(
                    f'{self._name("init")} should return a dict, such as {{"v": 0 * x}}.'
                )
            like, name = given["x"], self._name("init")
            return {k: as_tensor(v, like, f"{k} of {name}") for k, v in state.items()}

        state = self._lift(of_one, {"x": x})
        self._kept = list(state)
        return state

    def _name(self, hook: str) -> str:
        return f"{type(self.rule).__name__}.{hook}"

    def _call(
        self,
        hook: str,
        vectors: list[Tensor],
        own: Own,
        now: Now,
        result: Callable[[Any, Tensor], Tensors] | None = None,
    ) -> Tensors:
        """`hook(*vectors, own, now)` for each one, with its changes to `own`."""
        for_clients = isinstance(self, ClientRule)
        state = {k: v for k, v in vars(own).items() if k in self._kept or k.startswith(_NOTE)}
        mine = {f"own.{k}": v for k, v in state.items()}
        mine |= {f"vector.{k}": vector for k, vector in enumerate(vectors)}
        public = _tensors_of(now.map(lambda tensor: tensor[:, 0]) if for_clients else now)

        def of_one(given: Tensors, asker: Asker) -> Tensors:
            like, before = given["vector.0"], _within(given, "own")
            one = Own(**{k.removeprefix(_NOTE): v for k, v in before.items()})
            arguments = *_within(given, "vector").values(), one, self._now(now, given, asker)
            said = called(getattr(self.rule, hook), *arguments)
            what = f"what {self._name(hook)} returns"
            found = result(said, like) if result else {"": as_tensor(said, like, what, like.shape)}
            return found | self._changes(hook, one, before, like)

        def lift(function: OfOne, more: Tensors) -> Tensors:
            if for_clients:
                return self._lift(function, public, mine | more)
            return self._lift(function, public | mine | more)

        found = Call(hook, now, vectors[0].shape[: 1 + for_clients], self.draws).results(
            of_one, lift
        )
        vars(own).update(_within(found, "own"))
        return found

    def _now(self, now: Now, given: Tensors, asker: Asker) -> Now:
        numbers: dict[str, Any] = {k: given[k][0] for k in HYPERPARAMETERS if k in given}
        server, released = Own(**_within(given, "server")), _within(given, "released")
        numbers["rows"] = slice(None)  # the blocks depend on who else takes part
        numbers |= {"chance": None, "gradient_at": None, "asker": asker}
        return now._replace(x=given["x"], server=server, released=released, **numbers)

    def _changes(self, hook: str, own: Own, before: Tensors, like: Tensor) -> Tensors:
        changes = {}
        for name, value in (dict.fromkeys(self._kept) | vars(own)).items():
            what, kept = f"own.{name} after {self._name(hook)}", name in self._kept
            if not kept and isinstance(self, ServerRule):
                raise InputError(f"{self._name(hook)} sets own.{name}. Return it from init too.")
            shape = before[name].shape if kept else None
            changes[f"own.{_NOTE * (not kept)}{name}"] = as_tensor(value, like, what, shape)
        return changes


class LiftedClient(_Lifted, ClientRule):
    def __init__(self, rule: ClientRule, lift: Lifter, draws: bool, messages: list[str]):
        super().__init__(rule, lift, draws)
        self.messages = {UPDATE, *messages}

    def direction(self, g: Tensor, u: Tensor, own: Own, now: Now) -> Tensor:
        return self._call("direction", [g, u], own, now)[""]

    def message(self, u: Tensor, own: Own, now: Now) -> Tensors:
        def result(said: Any, like: Tensor) -> Tensors:
            messages, what = (
                said if isinstance(said, Mapping) else {UPDATE: said},
                self._name("message"),
            )
            if set(messages) != self.messages:
                raise InputError(
                    f"{what} sends {sorted(map(str, messages))}, but the releases are for "
                    f"{sorted(self.messages)}. Give each message a Release."
                )
            return {
                f"sent.{k}": as_tensor(
                    v, like, f"the {k} of {what}", like.shape if k == UPDATE else None
                ).reshape(-1)
                for k, v in messages.items()
            }

        return _within(self._call("message", [u], own, now, result), "sent")

    def remember(self, sent: Tensor, own: Own, now: Now) -> None:
        def result(said: Any, _: Tensor) -> Tensors:
            if said is not None:
                raise InputError(f"{self._name('remember')} should assign to `own`, not return.")
            return {"": _}

        self._call("remember", [sent], own, now, result)


class LiftedServer(_Lifted, ServerRule):
    def clip_norm(self, usual: Value, own: Own, now: Now) -> Value:
        def result(said: Any, like: Tensor) -> Tensors:
            found = as_tensor(said, like, f"what {self._name('clip_norm')} returns")
            if found.numel() != 1:
                raise InputError(f"{self._name('clip_norm')} should return one number.")
            return {"": found.reshape(1)}

        each = (usual * now.x.new_ones((len(now.x), 1)))[:, 0]
        return self._call("clip_norm", [each], Own(**vars(own)), now, result)[""]

    def direction(self, a: Tensor, own: Own, now: Now) -> Tensor:
        return self._call("direction", [a], own, now)[""]

    def apply(self, x: Tensor, a: Tensor, own: Own, now: Now) -> Tensor:
        return self._call("apply", [x, a], own, now)[""]


def _tensors_of(now: Now) -> Tensors:
    named = {name: getattr(now, name) for name in ("x", *HYPERPARAMETERS)}
    named |= {f"server.{name}": value for name, value in vars(now.server).items()}
    named |= {f"released.{name}": value for name, value in now.released.items()}
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def _within(tensors: Tensors, group: str) -> Tensors:
    return {k.partition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{group}.")}


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not name.startswith("_")

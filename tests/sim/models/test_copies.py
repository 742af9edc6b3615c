"""Whatever refers to a module in the original refers to the copy in the copy, on every Python."""

import copy
import functools
import io
import logging
import threading
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
from plain_torch import CLIENT, COUNTS, EXACT, assert_same_weights, descended
from torch import nn
from torch.nn import functional

import fedbound
from fedbound.sim.models.copies import copied

X = torch.tensor(np.random.default_rng(0).normal(size=(sum(COUNTS), 4)), dtype=torch.float32)
Y = X[:, :3].argmax(1)
PLAIN = {key: value for key, value in EXACT.items() if key != "dtype"}
Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Slotted:
    held: object


def in_a_closure(value):
    return lambda: value


def calling(function):
    @functools.wraps(function)
    def wrapper():
        return function()

    return wrapper


def recursive(module):
    def find(steps=2):
        return find(steps - 1) if steps else module

    return find


def in_an_attribute(module):
    def find():
        return find.module

    find.module = module
    return find


def by_a_helper_with_a_lock(module):
    helper = SimpleNamespace(lock=threading.Lock(), module=module)
    helper.itself = helper
    return lambda: helper.itself.module


# Each makes a function that returns the module.
FINDERS = {
    "a closure": in_a_closure,
    "a default": lambda m: lambda m=m: m,
    "a keyword's default": lambda m: lambda *, m=m: m,
    "a function's attribute": in_an_attribute,
    "a decorated closure": lambda m: calling(in_a_closure(m)),
    "a recursive closure": recursive,
    "a closure bound as a method": lambda m: MethodType(lambda _: m, 1),
    "a method in a closure": lambda m: calling(m.cpu),
    "a built-in method": lambda m: functools.partial([m].__getitem__, 0),
    "a built-in method in a closure": lambda m: calling(functools.partial({0: m}.get, 0)),
    "a partial's function": lambda m: functools.partial(in_a_closure(m)),
    "a partial's argument": lambda m: functools.partial(lambda f: f(), in_a_closure(m)),
    "a partial's keyword": lambda m: functools.partial(lambda f: f(), f=in_a_closure(m)),
    "a list in a closure": lambda m: (lambda parts: lambda: parts[0][0])([(m,)]),
    "a helper in a closure": by_a_helper_with_a_lock,
    "a cached closure": lambda m: functools.cache(in_a_closure(m)),
    "a weak reference": weakref.ref,
    "a weak reference in a closure": lambda m: (lambda ref: lambda: ref())(weakref.ref(m)),
}


@pytest.mark.parametrize("make", FINDERS.values(), ids=FINDERS)
def test_a_function_finds_the_copy(make):
    module = nn.Linear(1, 1)
    module.find = make(module)
    twin = copied(module)
    second = copied(twin)
    assert (module.find(), twin.find(), second.find()) == (module, twin, second)


def in_a_layer(layer):
    def put(function):
        made = layer()
        made.held = function
        return made

    return put, lambda made: made.held


class CopiesItself(nn.Module):
    def __deepcopy__(self, memo):
        memo[id(self)] = twin = CopiesItself()
        twin.held = copy.deepcopy(self.held, memo)
        return twin


# How to put a function into each, and how to take it out.
HOLDERS = {
    "list": (lambda f: [[0, f]], lambda held: held[0][1]),
    "tuple": (lambda f: (0, (f,)), lambda held: held[1][0]),
    "named tuple": (lambda f: Pair(0, f), lambda held: held.second),
    "dict": (lambda f: OrderedDict(a=0, b=f), lambda held: [*held.values()][1]),
    "key": (lambda f: {f: 0}, lambda held: next(iter(held))),
    "set": (lambda f: {f}, lambda held: next(iter(held))),
    "frozenset": (lambda f: frozenset({f}), lambda held: next(iter(held))),
    "deque": (lambda f: deque([f], 1), lambda held: held[0]),
    "factory": (defaultdict, lambda held: held.default_factory),
    "UserDict": (lambda f: UserDict(a=f), lambda held: held["a"]),
    "object": (lambda f: SimpleNamespace(f=f, lock=threading.Lock()), lambda held: held.f),
    "slots": (Slotted, lambda held: held.held),
    "parameter": in_a_layer(lambda: nn.Parameter(torch.ones(1))),
    "tensor": in_a_layer(lambda: torch.ones(1)),
    "parametrised": in_a_layer(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))),
    "own __deepcopy__": in_a_layer(CopiesItself),
}


@pytest.mark.parametrize(("put", "take"), HOLDERS.values(), ids=HOLDERS)
def test_a_function_finds_the_copy_wherever_it_is_held(put, take):
    module = nn.Linear(1, 1)
    module.held = put(in_a_closure(module))
    twin = copied(module)
    assert (take(module.held)(), take(twin.held)()) == (module, twin)
    assert type(twin.held) is type(module.held)


@pytest.mark.parametrize(
    "register",
    [
        "register_forward_pre_hook",
        "register_forward_hook",
        "register_full_backward_pre_hook",
        "register_full_backward_hook",
        "register_state_dict_pre_hook",
        "register_state_dict_post_hook",
        "register_load_state_dict_pre_hook",
        "register_load_state_dict_post_hook",
        "register_hook",
    ],
)
@pytest.mark.parametrize("wrap", [lambda hook: hook, functools.partial])
def test_a_hook_writes_to_the_copy(register, wrap):
    module = nn.Linear(1, 1)
    module.calls = []
    owner = module.weight if register == "register_hook" else module
    getattr(owner, register)(wrap(lambda *_: module.calls.append(1)))
    twin = copied(module)
    twin(torch.ones(1, 1, requires_grad=True)).backward()
    twin.load_state_dict(twin.state_dict())
    assert (module.calls, twin.calls) == ([], [1])


def test_closures_share_a_variable_with_each_other_and_not_with_the_original():
    module, last = nn.Linear(1, 1), None

    def keep(value):
        nonlocal last
        last = value

    module.keep, module.kept, module.unassigned = keep, lambda: last, lambda: later
    twin = copied(module)
    twin.keep("a row")
    assert (module.kept(), twin.kept()) == (None, "a row")
    later = None


def test_what_is_no_part_of_the_module_is_shared_and_left_as_it_was():
    module, entry = nn.Linear(1, 1), in_a_closure(0)
    log = [entry]
    owner = SimpleNamespace(module=module, log=log, find=in_a_closure(module))
    module.logger, module.logs = logging.getLogger("a module's"), lambda: (log, owner.log)
    twin = copied(module)
    assert ([found is log for found in twin.logs()], log) == ([True, True], [entry])
    assert (owner.module, owner.find(), twin.logger) == (module, module, module.logger)


@calling
def decorated():
    return 1


def test_a_copy_with_a_decorated_function_can_be_saved():
    module = nn.Linear(1, 1)
    module.function = decorated
    torch.save(copied(module), io.BytesIO())


class Remembering(nn.Module):
    """Its hook keeps the rows, and its lambda reads the mode and the layers."""

    def __init__(self, dropout):
        super().__init__()
        self.head, self.rows = nn.Linear(4, 3), []
        self.head.register_forward_pre_hook(lambda _, given: self.rows.append(given[0]))
        self.run = lambda x: self.head(functional.dropout(x, dropout, self.training))

    def forward(self, x):
        return self.run(x)


def test_a_module_that_names_itself_takes_torchs_steps_and_keeps_no_row():
    module = Remembering(0)
    trained = fedbound.train((X, Y, CLIENT), module, **PLAIN).model
    assert (module.rows, trained.rows) == ([], [])
    assert_same_weights(trained, descended(module, X, Y), 1e-6)


def test_a_lambdas_dropout_is_off_in_the_trained_model():
    module = Remembering(0.5)
    trained = fedbound.train((X, Y, CLIENT), module, **PLAIN).model
    assert torch.equal(trained(X), functional.linear(X, trained.head.weight, trained.head.bias))
    assert (module.training, module.rows) == (True, [])

"""Copying a module, also where `copy.deepcopy` would fail or leave it tied to the original.

`deepcopy` never copies a function, so a hook or a lambda that names the module goes on reading and
writing the original. A copy is therefore made in two steps. `deepcopy` copies what it can, and then
everything in the copy that still leads to the original is replaced by one that leads to the copy.
"""

import copy
import pickle
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn

from fedbound.sim.compute.devices import CPU, raise_if_out_of_memory
from fedbound.sim.errors import InputError

# Some items that an object holds, and a function that takes others to stand in their place.
_Holding = tuple[list[Any], Callable[..., Any]]

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_CACHED: Any = type(cache(len))  # the class of a function under `functools.lru_cache`
_NOT_ENTERED_BY_DEEPCOPY = FunctionType, BuiltinMethodType, MethodWrapperType, _CACHED
# These attributes are kept outside an object's `__dict__`, as slots are.
_FIELDS = {
    FunctionType: ("__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    defaultdict: ("default_factory",),
}


def copied(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Return a copy of a module that can be run and trained without changing the original.

    A hook, a lambda or a helper that refers to a part of the module refers to the copy's part in
    the copy. Whatever else a function refers to, such as the caller's own log or a global, is
    shared. So is a lock, a file or the like. A computed tensor is copied as its value.

    With a `device`, the copy has all its tensors there. Those include the ones in plain attributes,
    containers and closures, which `nn.Module.to` leaves behind.
    """
    try:
        with torch.no_grad():  # or a scripted module's parameters would be computed from these
            twin = _Copier(module).copy(device)
            return twin if device is None else twin.to(device)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(
            f"the model cannot be copied ({type(error).__name__}: {error}). Give it a "
            "__deepcopy__ method, or remove what cannot be copied."
        ) from error


def on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Return a function or a module as it is, or a copy if it holds tensors on another device."""
    if not any(_is_elsewhere(value, device) for value in _reached(function)[0].values()):
        return function
    holder: Any = nn.Module()
    holder.function = function
    holder = copied(holder, device)
    return holder.function


def home_of(module: nn.Module) -> torch.device:
    """Return the device of a module's first parameter or buffer."""
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), CPU)


def _is_elsewhere(value: Any, device: torch.device) -> bool:
    if not isinstance(value, Tensor) or value.is_meta:
        return False
    return value.device.type != device.type or device.index not in (None, value.device.index)


class _Copier:
    """Makes one copy. Objects are known by their ids, and are kept so that no id is reused."""

    def __init__(self, module: nn.Module):
        self._module = module
        self._hooks = [[*(p._backward_hooks or {}).values()] for p in module.parameters()]
        self._old, self._holders = _reached([module, self._hooks])  # none of these is ever changed
        self._tied: set[int] = set()  # those of them that lead to something that has been copied
        self._memo: dict[int, Any] = {}  # deepcopy's
        self._done: dict[int, tuple[Any, Any]] = {}  # an object, and what stands in its place
        self._cells: dict[int, CellType] = {}  # the copy's own variables, by the original's

    def copy(self, device: torch.device | None) -> nn.Module:
        for key, value in _reached(self._module, _NOT_ENTERED_BY_DEEPCOPY)[0].items():
            if not _can_be_copied(value):
                self._memo[key] = value
            elif isinstance(value, Tensor) and not value.is_leaf:
                self._memo[key] = value.detach().clone()
        if device is not None:
            self._move_loose_tensors(device)
        twin = copy.deepcopy(self._module, self._memo)
        self._find_tied()
        # A parameter's own deepcopy leaves out its attributes and its hooks.
        parameters = zip(twin.parameters(), self._module.parameters(), self._hooks, strict=True)
        for mine, given, hooks in parameters:
            if not nn.parameter.is_lazy(given):
                mine.requires_grad_(given.requires_grad)
                vars(mine).update({k: self._untied(v) for k, v in vars(given).items()})
                for hook in hooks if given.requires_grad else ():
                    mine.register_hook(self._untied(hook))
        return self._untied(twin)

    def _move_loose_tensors(self, device: torch.device) -> None:
        """Give each tensor that is neither a parameter nor a buffer its copy on the device."""
        registered = {*map(id, chain(self._module.parameters(), self._module.buffers()))}
        for key, value in self._old.items():
            if key not in registered and _is_elsewhere(value, device):
                moved = (
                    value.detach().to(device).requires_grad_(value.is_leaf and value.requires_grad)
                )
                is_parameter = isinstance(value, nn.Parameter)
                self._memo[key] = (
                    nn.Parameter(moved, moved.requires_grad) if is_parameter else moved
                )

    def _find_tied(self) -> None:
        """Find what leads to a part that deepcopy has copied, and mark all the rest as shared."""
        for key, value in self._old.items():
            if type(value) is weakref.ref and self._memo.get(id(part := value()), part) is not part:
                self._memo[key] = weakref.ref(self._memo[id(part)])
        waiting = [key for key, old in self._old.items() if self._memo.get(key, old) is not old]
        while waiting:
            if (key := waiting.pop()) not in self._tied:
                self._tied.add(key)
                waiting += self._holders[key]
        self._memo |= {key: old for key, old in self._old.items() if key not in self._tied}

    def _untied(self, value: Any) -> Any:
        """Return what stands for a value in the copy, with all that it holds treated likewise."""
        if type(value) in _PLAIN:
            return value
        if (key := id(value)) in self._tied and type(value) is not CellType:
            value = self._memo[key] if key in self._memo else copy.deepcopy(value, self._memo)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if _can_be_copied(value) and (wrapping := _wrapping(value)):
            return self._done.setdefault(id(value), (value, self._swap(*wrapping, value)))[1]
        new = self._function(value) if self._needs_new_function(value) else value
        self._done[id(value)] = value, new
        if id(new) not in self._old:
            for holding in _holdings(new):
                self._swap(*holding)
        return new

    def _swap(self, items: list[Any], put: Callable[..., Any], otherwise: Any = None) -> Any:
        """Call `put` with what stands for the items, unless each stands for itself."""
        new = [self._untied(item) for item in items]
        return otherwise if all(a is b for a, b in zip(new, items, strict=True)) else put(*new)

    def _needs_new_function(self, value: Any) -> bool:
        """A closure needs variables of its own even if it is not tied, since it may assign them.

        One that can be imported by its name is left as it is, so that the copy can be pickled.
        """
        if type(value) is not FunctionType or id(value) not in self._old:
            return False
        return id(value) in self._tied or (bool(value.__closure__) and not _can_be_pickled(value))

    def _function(self, old: FunctionType) -> FunctionType:
        """Return a new function that holds the same. Variables that two share stay shared."""
        cells = [self._cells.setdefault(id(c), _shallow(c)) for c in old.__closure__ or ()]
        new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, tuple(cells))
        for name in "__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__":
            setattr(new, name, getattr(old, name))
        vars(new).update(vars(old))
        return new


def _reached(
    root: Any, closed: tuple[type, ...] = ()
) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Return all that an object leads to, by id, and for each the ids of those that hold it.

    Objects of the `closed` types are not looked into, nor are those that cannot be copied.
    """
    found, holders, waiting = {id(root): root}, defaultdict(list), [root]
    while waiting:
        if type(value := waiting.pop()) in closed or not _can_be_copied(value):
            continue
        for items, _ in [wrapping] if (wrapping := _wrapping(value)) else _holdings(value):
            for item in (item for item in items if type(item) not in _PLAIN):
                holders[id(item)].append(id(value))
                if id(item) not in found:
                    found[id(item)] = item
                    waiting.append(item)
    return found, holders


def _wrapping(value: Any) -> _Holding | None:
    """For an object that cannot be changed, return its items and how to make one with others."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        base: Any = tuple if issubclass(kind, tuple) else frozenset
        return [*value], lambda *items: base.__new__(kind, items)
    if kind is MethodType:
        return [value.__func__, value.__self__], MethodType
    if kind in (BuiltinMethodType, MethodWrapperType):  # such as a list's `append`
        return [value.__self__], lambda owner: getattr(owner, value.__name__)
    if kind is _CACHED:
        return [value.__wrapped__], lambda inner: lru_cache(**value.cache_parameters())(inner)
    if issubclass(kind, Mapping) and kind is not dict and kind.__module__ == "builtins":
        return [*chain(*value.items())], lambda *items: kind(_pairs(items))  # type: ignore[call-arg]
    return None


def _holdings(value: Any) -> Iterator[_Holding]:
    """For any other object, yield its items and attributes, with how to put others in place."""
    if isinstance(value, type | ModuleType):
        return
    for table in value, getattr(value, "__dict__", None):
        if isinstance(table, dict):
            yield [*chain(*table.items())], partial(_refill, table)
    if isinstance(value, list | deque | set):
        yield [*value], partial(_refill, value)
    elif isinstance(value, partial):
        restore = value.__setstate__  # type: ignore[attr-defined]
        yield [value.func, value.args, value.keywords], lambda *new: restore((*new, vars(value)))
    elif isinstance(value, FunctionType):
        yield list(value.__closure__ or ()), lambda *_: None  # its cells are changed in place
    for field in _fields(type(value)):
        try:
            item = field.__get__(value)
        except (AttributeError, ValueError):  # it has not been assigned
            continue
        yield [item], partial(field.__set__, value)


def _fields(kind: type) -> Iterator[Any]:
    """Yield the descriptors of a class's slots, and of its attributes in `_FIELDS`."""
    for base in kind.__mro__:
        members = vars(base)
        yield from (members[name] for name in _FIELDS.get(base, ()))
        if "__slots__" in members:
            yield from (one for one in members.values() if isinstance(one, MemberDescriptorType))


def _refill(container: Any, *items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(_pairs(items))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _pairs(items: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _shallow(cell: CellType) -> CellType:
    with suppress(ValueError):  # its variable has not been assigned
        return CellType(cell.cell_contents)
    return CellType()


def _can_be_copied(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, nn.Module | FunctionType | CellType) or hasattr(kind, "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:
        return False
    return True


def _can_be_pickled(function: FunctionType) -> bool:
    try:
        pickle.dumps(function)
    except Exception:
        return False
    return True

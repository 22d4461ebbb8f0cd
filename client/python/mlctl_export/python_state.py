"""Snapshots of the Python objects that the user's code can reach, to see what a call changed."""

from __future__ import annotations

import collections
import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from mlctl_export import generators
from mlctl_export.errors import is_user_file

# Bounds that keep the walk quick beside a dataset of millions of objects.
_MOST_OBJECTS = 200_000
_MOST_ITEMS = 256
_MOST_ELEMENTS = 1 << 16

_PLAIN = (type(None), bool, int, float, complex, np.generic, itertools.count)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


class PythonState:
    """What `roots` and the user's `modules` hold, less the objects in `ignored`. Entries are named by their path."""

    def __init__(self, roots: dict[str, Any], modules: list[ModuleType], ignored: Iterable[object] = ()) -> None:
        self._roots = {**roots, **{module.__name__: module for module in modules}}
        self._module_names = {module.__name__ for module in modules}
        self._ignored = list(ignored)

    def generators(self) -> dict[str, bytes]:
        states = ((path, generators.state_of(value)) for path, value in self._walk())
        return {path: state for path, state in states if state is not None}

    def values(self) -> dict[str, object]:
        return {path: _fingerprint(value) for path, value in self._walk()}

    def _walk(self) -> Iterator[tuple[str, Any]]:
        # Holding each object keeps its id from being used again.
        seen = {id(value): value for value in self._ignored}
        queue = collections.deque(self._roots.items())
        while queue and len(seen) < _MOST_OBJECTS:
            path, value = queue.popleft()
            if isinstance(value, (*_PLAIN, str, bytes)):
                yield path, value
            elif id(value) not in seen:
                seen[id(value)] = value
                yield path, value
                queue.extend((path + step, child) for step, child in self._children(value))

    def _children(self, value: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(value, dict):
            items = itertools.islice(dict.items(value), _MOST_ITEMS)
            return [(f"[{key!r}]" if isinstance(key, (*_PLAIN, str)) else "[…]", item) for key, item in items]
        if isinstance(value, _CONTAINERS):
            return [(f"[{index}]", item) for index, item in enumerate(itertools.islice(value, _MOST_ITEMS))]
        if isinstance(value, (MethodType, BuiltinMethodType)):
            return [("", value.__self__), ("", getattr(value, "__func__", None))]
        if isinstance(value, functools.partial):
            return [("", value.func), (".args", value.args), (".keywords", value.keywords)]
        if isinstance(value, FunctionType):
            return _captured(value) if is_user_file(value.__code__.co_filename) else []
        if isinstance(value, GeneratorType):
            return _attributes(dict(value.gi_frame.f_locals)) if value.gi_frame else []
        if isinstance(value, ModuleType):
            return _attributes(vars(value)) if vars(value).get("__name__") in self._module_names else []
        if isinstance(value, type):
            if value.__module__ not in self._module_names:
                return []
            return [*_attributes(dict(vars(value))), *(("", base) for base in value.__bases__)]
        if isinstance(value, torch.nn.Module):
            own = {name: item for name, item in vars(value).items() if name not in _MODULE_INTERNALS}
            hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
            return [*_attributes({**own, **value._buffers, **value._modules}), (".hooks", hooks), ("", type(value))]
        return self._object_children(value)

    def _object_children(self, value: Any) -> list[tuple[str, Any]]:
        # Of other libraries' objects only datasets and transforms are entered: loggers, progress bars and the like
        # change all the time and mean nothing.
        kind = type(value)
        is_data = isinstance(value, (torch.utils.data.Dataset, SimpleNamespace)) or callable(value)
        if not (is_data or kind.__module__ in self._module_names):
            return []
        slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
        return [*_attributes({**getattr(value, "__dict__", {}), **slots}), ("", kind)]


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def _attributes(namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f".{name}", value) for name, value in namespace.items() if not str(name).startswith("__")]


def _captured(function: FunctionType) -> list[tuple[str, Any]]:
    found = dict(vars(function), defaults=function.__defaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return _attributes(found)


def _fingerprint(value: Any) -> object:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, (str, bytes)):
        return value
    if isinstance(value, (dict, *_CONTAINERS)):
        return len(value)
    if isinstance(value, torch.Tensor):
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_meta:
            return None
        if value.numel() > _MOST_ELEMENTS:
            return value.shape, value._version
        return value.shape, zlib.crc32(value.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes())
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.flat[:_MOST_ELEMENTS].tobytes())
    return generators.state_of(value)

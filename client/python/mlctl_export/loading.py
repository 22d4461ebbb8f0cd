"""Imports and calls the functions that a job names as `file.py:function`."""

from __future__ import annotations

import difflib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from mlctl_export import generators
from mlctl_export.errors import ExportError, is_user_file, user_code

_cached_code = importlib.machinery.SourceFileLoader.get_code


def _fresh_code(self: importlib.machinery.SourceFileLoader, fullname: str) -> CodeType | None:
    """Python trusts bytecode whose source has the same size and second, so the user's is never read or written."""
    if is_user_file(os.path.abspath(self.path)):
        return self.source_to_code(self.get_data(self.path), os.path.abspath(self.path))
    return _cached_code(self, fullname)


def decode_value(value: dict[str, Any]) -> Any:
    """The Python value of a `Value` message."""
    if "integer" in value:
        return int(value["integer"])
    if "number" in value:
        return float(value["number"])
    if "list" in value:
        return [decode_value(item) for item in value["list"].get("items", [])]
    if "mapping" in value:
        entries = value["mapping"].get("entries", [])
        return {decode_value(entry.get("key", {})): decode_value(entry.get("value", {})) for entry in entries}
    return value.get("boolean", value.get("text"))


def short_name(reference: str) -> str:
    return os.path.basename(reference)


class UserCode:
    """The user's modules for the length of one request."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._earlier = set(sys.modules)
        importlib.machinery.SourceFileLoader.get_code = _fresh_code  # type: ignore[method-assign, assignment]
        # For Pythons that the user's code starts.
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"

    def modules(self) -> list[ModuleType]:
        """The user's own modules that have been imported so far."""
        new = [module for name, module in list(sys.modules.items()) if name not in self._earlier]
        return [m for m in new if isinstance(m, ModuleType) and is_user_file(str(vars(m).get("__file__")))]

    def function(self, reference: str) -> Callable[..., Any]:
        path, colon, name = reference.rpartition(":")
        if not (colon and path and name):
            raise ExportError(f"'{reference}' should have the form file.py:function")
        module = self._import(os.path.abspath(path))
        found: Any = module
        for part in name.split("."):
            if not hasattr(found, part):
                nearest = difflib.get_close_matches(part, dir(found), n=1)
                raise ExportError(f"{path} has no '{name}'." + (f" Did you mean '{nearest[0]}'?" if nearest else ""))
            found = getattr(found, part)
        if not callable(found):
            raise ExportError(f"{short_name(reference)} should be a function, but has type {type(found).__name__}")
        function: Callable[..., Any] = found
        return function

    def call(self, reference: str, args: dict[str, Any]) -> Any:
        """Calls a function with the `Value` message `args`, on freshly seeded generators."""
        function = self.function(reference)
        keywords = decode_value(args)
        if keywords is None:
            keywords = {}
        if not isinstance(keywords, dict) or not all(isinstance(key, str) for key in keywords):
            raise ExportError(f"the args of {short_name(reference)} should be a mapping from names to values")
        if inspect.isfunction(function) or inspect.isclass(function):
            _check_arguments(short_name(reference), function, keywords)
        generators.seed_all(self._seed)
        with user_code(short_name(reference)):
            return function(**keywords)

    def _import(self, path: str) -> ModuleType:
        for module in self.modules():
            if module.__file__ == path:
                return module
        if not os.path.isfile(path):
            raise ExportError(f"{path} does not exist")
        folder, file = os.path.split(path)
        if folder not in sys.path[:1]:
            sys.path.insert(0, folder)
        sys.argv = [path]
        # Under its own name, so that a sibling which imports it gets this module and not a second copy.
        name = os.path.splitext(file)[0].replace(".", "_")
        while name in sys.modules:
            name += "_"
        loader = importlib.machinery.SourceFileLoader(name, path)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        generators.seed_all(self._seed)
        with user_code(f"importing {path}"):
            loader.exec_module(module)
        return module


def _check_arguments(name: str, function: Callable[..., Any], keywords: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise ExportError(
            f"the args do not fit {name}: {error}. It takes ({', '.join(signature.parameters)}) "
            f"and the job gives ({', '.join(keywords)})."
        ) from None

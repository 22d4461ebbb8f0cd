"""Which parameter of `forward` receives each column, and what `forward` returned."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from mlctl_export.columns import Data
from mlctl_export.errors import ExportError
from mlctl_export.tensor_file import describe

COUNTERS = ("step", "total_steps")

# The keys that every line of metrics.jsonl has already.
_RESERVED_METRICS = ("step", "round", "time", "lr", "grad_norm", "val_loss")
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


class Binding:
    """Arranges a flat list of arguments, the columns followed by the counters, into a call of `forward`."""

    def __init__(self, module: torch.nn.Module, data: Data) -> None:
        if type(module).forward is torch.nn.Module.forward and "forward" not in vars(module):
            raise ExportError(f"the model, of type {type(module).__name__}, has no forward")
        signature = inspect.signature(module.forward)
        self.names = [column.name for column in data.columns]
        self.counters = [name for name in COUNTERS if name in signature.parameters and name not in self.names]
        self._keywords = {name: index for index, name in enumerate([*self.names, *self.counters]) if name}
        self._positions: list[int] = []
        unplaced = [index for index, name in enumerate(self.names) if not name]
        for name, parameter in signature.parameters.items():
            if parameter.kind == Parameter.VAR_POSITIONAL:
                for number, index in enumerate(unplaced):
                    self.names[index] = f"{name}[{number}]"
                break
            if parameter.kind not in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
                break
            if name in self._keywords and (unplaced or parameter.kind == Parameter.POSITIONAL_ONLY):
                self._positions.append(self._keywords.pop(name))
            elif unplaced:
                self.names[unplaced[0]] = name
                self._positions.append(unplaced.pop(0))
        self._positions += unplaced
        try:
            signature.bind(*self._positions, **self._keywords)
        except TypeError as error:
            stars = {Parameter.VAR_POSITIONAL.name: "*", Parameter.VAR_KEYWORD.name: "**"}
            takes = ", ".join(stars.get(p.kind.name, "") + p.name for p in signature.parameters.values())
            raise ExportError(
                f"{data.name} does not fit the model: {error}. {type(module).__name__}.forward takes ({takes}), and "
                f"should return the loss. {data.describe()}"
            ) from None

    def call(self, module: torch.nn.Module, arguments: Sequence[torch.Tensor]) -> Any:
        keywords = {name: arguments[index] for name, index in self._keywords.items()}
        return module(*(arguments[index] for index in self._positions), **keywords)


def scalar_outputs(result: Any) -> dict[str, Any]:
    """The loss, `loss_count` if it was returned, and the metrics, by name."""
    entries = {"loss": result} if isinstance(result, torch.Tensor) else _entries(result)
    loss = entries.get("loss")
    if loss is None:
        names = [name for name, value in entries.items() if value is not None]
        what = "None" if result is None else f"a value of type {type(result).__name__}"
        raise ExportError(
            f"forward returned {what}{' with (' + ', '.join(map(str, names)) + ') but no loss' if names else ''}. It "
            "should return the mean loss as a tensor, or a mapping or object with `loss`."
            + (" A Hugging Face model returns a loss only if the data has `labels`." if "logits" in names else "")
        )
    if not (isinstance(loss, torch.Tensor) and loss.is_floating_point() and _is_scalar(loss)):
        what = describe(loss.dtype, loss.shape) if isinstance(loss, torch.Tensor) else f"of type {type(loss).__name__}"
        raise ExportError(
            f"the loss is {what}. forward should return a floating-point tensor of one element: the mean loss."
        )
    if entries.get("loss_count") is not None and not _is_scalar(entries["loss_count"]):
        raise ExportError("`loss_count` should be a number or a tensor of one element")
    scalars = {str(name): value for name, value in entries.items() if _is_scalar(value)}
    for name in _RESERVED_METRICS:
        if name in scalars:
            raise ExportError(
                f"forward returns a metric named '{name}', a name that the job's own metrics use. Rename it."
            )
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in scalars.items()}


def _entries(result: Any) -> dict[Any, Any]:
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        return dict(result._asdict())
    if dataclasses.is_dataclass(result):
        names = [field.name for field in dataclasses.fields(result)]
    else:
        names = [*getattr(result, "__dict__", ()), *getattr(result, "__slots__", ())]
    return {name: getattr(result, name, None) for name in ("loss", "loss_count", *names) if not name.startswith("_")}


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        # A symbolic size is the batch's, and comparing it would leave a guard behind.
        return not value.is_complex() and all(isinstance(size, int) and size == 1 for size in value.shape)
    return isinstance(value, (*_NUMBERS, np.integer, np.floating))

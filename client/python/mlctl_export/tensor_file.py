"""Writes safetensors files, and names dtypes as that format does."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "C128": torch.complex128,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_ALIGNMENT = 64

Array = npt.NDArray[Any]


def describe(dtype: torch.dtype, shape: Sequence[int] | None = None) -> str:
    """As messages put it: "float32 [3, 32]"."""
    return str(dtype).removeprefix("torch.") + ("" if shape is None else f" {list(shape)}")


def as_array(tensor: torch.Tensor) -> Array:
    """The same bits in NumPy, which has no bfloat16."""
    return (tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def array_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return as_array(torch.empty(0, dtype=dtype)).dtype


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class TensorFile:
    """A file whose header is written first, and whose tensors are then written in any order, whole or by rows."""

    def __init__(self, file: BinaryIO, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
        self._file = file
        self._entries = entries
        self._offsets: dict[str, int] = {}
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        # Widest first: the format allows no gaps, and this order needs none to keep every tensor aligned.
        for name, (dtype, shape) in sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize):
            self._offsets[name] = start = end
            end += math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        self._start = 8 + len(text)
        file.seek(0)
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(self._start + end)

    def write(self, name: str, values: Array, first_row: int = 0) -> None:
        self._seek(name, first_row)
        self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def read_row(self, name: str, row: int) -> bytes:
        return self._file.read(self._seek(name, row))

    def _seek(self, name: str, row: int) -> int:
        dtype, shape = self._entries[name]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._file.seek(self._start + self._offsets[name] + row * row_bytes)
        return row_bytes


def write_whole(path: str, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    with open(path, "wb") as file:
        writer = TensorFile(file, {name: Entry(t.dtype, tuple(t.shape)) for name, t in tensors.items()}, metadata)
        for name, tensor in tensors.items():
            writer.write(name, as_array(tensor))

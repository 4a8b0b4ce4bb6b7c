"""A file of `torch.save`, read without torch. Its tensors stay on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._util.dtypes import to_numpy
from lion_core._util.lazy import Stored

from . import pickles, quantized
from .files import Archive, Span, damage_in, stored

_STORAGES = {
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
}


@dataclass(frozen=True, eq=False)
class View(Stored):
    """A tensor of the file. Of a flat one, `elements(start, count)` is a part."""

    elements: Callable[[int, int], Stored]


def load(path: Path) -> Any:
    with damage_in(path):
        return load_from(Span.of(path))


def load_from(span: Span) -> Any:
    """Tensors become `Stored`, and tied ones the same object. Other objects become `Inert`."""
    archive = Archive(span)
    folder = next(iter(archive.entries), "").partition("/")[0]
    if f"{folder}/data.pkl" not in archive.entries:
        raise ValueError(f"{span.path.name} is {archive.described()}, and no file of torch.save")
    if (order := f"{folder}/byteorder") in archive.entries and archive.checked(order).size == 3:
        raise ValueError("it was written on a big-endian machine")
    views: dict[Any, Stored] = {}

    def tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        _, kind, key, *_ = storage
        if kind.name not in _STORAGES:
            return pickles.Inert()
        name, dtype = f"{folder}/data/{key}", to_numpy(_STORAGES[kind.name])
        view = _view(archive, name, dtype, offset, tuple(shape), tuple(strides))
        return views.setdefault((name, offset, shape, strides), view) if all(shape) else view

    builders: dict[str, Callable[..., Any]] = {
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_parameter": lambda data, *rest: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
        "torch._tensor._rebuild_from_type_v2": _subclass,
    }
    data = archive.checked(f"{folder}/data.pkl").bytes(pickles.LIMIT)
    return pickles.loads(data, builders, len(archive.entries))


def _subclass(build: Any, kind: Any, args: Any, attributes: Any) -> Any:
    return quantized.decoded(kind.name, args, attributes) or build(*args)


def _view(
    archive: Archive, name: str, dtype: np.dtype, offset: int, shape: Any, strides: Any
) -> Any:
    steps = [stride * dtype.itemsize for stride in strides]
    last = sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    size = last + dtype.itemsize if all(shape) else 0
    storage, start = archive.unchecked(name), offset * dtype.itemsize if size else 0
    if not 0 <= start <= start + size <= storage.size:
        raise ValueError(f"a tensor of shape {shape} was saved with {storage.size} bytes of data")
    span = storage.part(start, size)
    if math.prod(shape) * dtype.itemsize > max(size, 2**20):  # Expanded, so no parameter.
        return pickles.Inert()

    def read() -> np.ndarray:
        archive.checked(name)
        return np.ndarray(shape, dtype, span.array(), strides=steps)

    def elements(first: int, count: int) -> Stored:
        if len(shape) != 1 or not 0 <= first <= first + count <= shape[0]:
            raise ValueError(f"a tensor of shape {shape} lacks {count} elements from {first}")
        return _view(archive, name, dtype, offset + first * strides[0], (count,), strides)

    whole = stored(span.path, shape, dtype, read)
    return View(whole.shape, dtype, whole.read, elements)

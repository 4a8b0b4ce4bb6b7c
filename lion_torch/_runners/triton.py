"""Running a pass with the Triton kernel, without ever waiting for the device."""

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lion_core._backend import (
    BLOCK,
    OPTIONS,
    Function,
    Layout,
    Pass,
    Source,
    chunks,
    pass_source,
    scalar_source,
    upload_source,
)

from .._engine.capture import is_capturing
from .addresses import Addresses, Operands

_pass_source = cache(pass_source)
_scalar_source = cache(scalar_source)
_upload_source = cache(upload_source)

# A captured graph reads a runner's chunks for as long as it is replayed.
_captured: set["TritonRunner"] = set()


class TritonRunner:
    """Takes operands on one device that are dense in memory, and all in the same order."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self._tensors, self._device = len(sizes), device
        rows = torch.from_numpy(chunks(sizes, BLOCK))
        self._chunks = (rows.pin_memory() if device.type == "cuda" else rows).to(
            device, non_blocking=True
        )
        self._uploaded: dict[str, tuple[list[int], Tensor]] = {}

    def prepare(self, sweep: Pass) -> None:
        pass  # The self-check has compiled it.

    def compute(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {name: values[name] for name in function.inputs}
        numbers = {name: x for name, x in arguments.items() if not self._is_here(x)}
        words = np.array(list(map(float, numbers.values()))).view(np.int64).tolist()
        arguments |= zip(numbers, self._upload(words).view(torch.float64), strict=True)
        out = torch.empty(len(function.outputs), dtype=torch.float64, device=self._device)
        self._launch(_scalar_source(function), 1, {**arguments, "_out": out})
        return dict(zip(function.outputs, out, strict=True))

    def locate(self, operands: Operands, addresses: Addresses | None = None) -> Operands:
        return operands

    def run(self, sweep: Pass, operands: Operands, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        layout = Layout.of(sweep)
        totals = {name: self._chunks.new_zeros(self._tensors) for name in layout.totals}
        arguments = {
            "_chunks": self._chunks,
            **{name: self._addresses(name, operands[name]) for name in layout.operands},
            **{name: inputs[name].contiguous() for name in layout.earlier + layout.scalars},
        }
        if len(self._chunks):
            self._launch(_pass_source(sweep), len(self._chunks), arguments | totals)
        return totals

    def _is_here(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.device == self._device

    def _addresses(self, name: str, tensors: list[Tensor]) -> Tensor:
        addresses = list(map(Tensor.data_ptr, tensors))
        if is_capturing():  # A graph fills a table of its own, and only once it is replayed.
            _captured.add(self)
            return self._upload(addresses)
        if name not in self._uploaded or self._uploaded[name][0] != addresses:
            self._uploaded[name] = (addresses, self._upload(addresses))
        return self._uploaded[name][1]

    def _upload(self, words: list[int]) -> Tensor:
        """As a kernel's arguments, which a graph records. A copy would read host memory later."""
        width = 16 if len(words) <= 16 else 128
        padded = words + [0] * (-len(words) % width)
        out, source = self._chunks.new_empty(len(padded)), _upload_source(width)
        for start in range(0, len(padded), width):
            values = [out[start:], *padded[start : start + width]]
            self._launch(source, 1, dict(zip(source.arguments, values, strict=True)))
        return out[: len(words)]

    def _launch(self, source: Source, programs: int, arguments: Mapping[str, Any]) -> None:
        on_gpu = self._device.type == "cuda"  # Otherwise it is Triton's interpreter, in NumPy.
        with torch.cuda.device(self._device) if on_gpu else np.errstate(all="ignore"):
            values = [arguments[name] for name in source.arguments]
            jit(source)[(programs,)](*values, **OPTIONS)


@cache
def jit(source: Source) -> Any:
    """The kernel. It is never autotuned, since trial runs would repeat the update."""
    # Triton reads a function's text back through `linecache`.
    name = f"<lion-suite {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    namespace = {"__name__": __name__, "tl": tl}
    exec(compile(source.text, name, "exec"), namespace)
    return triton.jit(namespace["kernel"], do_not_specialize=source.arguments)

"""Running a schedule with Triton kernels, without ever waiting for the device."""

import hashlib
import linecache
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from lion_core._backend import EXTENTS, SCALARS, Function, Layout, Loop
from lion_core._backends.triton import (
    Source,
    kernel_source,
    launch_options,
    scalar_source,
    tables,
    upload_source,
)

from .. import capture
from .addresses import Addresses
from .runner import Inputs, KernelRunner, Values

_kernel_source = cache(kernel_source)
_scalar_source = cache(scalar_source)
_upload_source = cache(upload_source)
_WORDS_PER_LAUNCH = 128

# What captured graphs read. Nothing tells when a graph is gone, so these are kept for good.
_captured: dict[int, Any] = {}


class TritonRunner(KernelRunner):
    """The self-check has compiled its kernels. It may ask for one `tile` in all nests."""

    def __init__(self, layout: Layout, device: torch.device, tile: Any = None) -> None:
        self._tile = tile
        self._tables: dict[str, tuple[bytes, Tensor]] = {}  # Never written to again.
        extents = {EXTENTS: _copied(layout.extents, device)} if layout.extents.size else {}
        super().__init__(layout, device, extents)

    def scalars(self, function: Function, inputs: Inputs) -> Values:
        """Many rows of numbers take one copy and one launch, but a graph would not record that."""
        if not function.outputs:
            return {}
        dtype = getattr(torch, next(iter(function.outputs.values())))
        out = torch.empty(len(inputs), len(function.outputs), dtype=dtype, device=self._device)
        columns = {name: [row[name] for row in inputs] for name in function.inputs}
        held = {k: x for k, x in columns.items() if any(isinstance(y, Tensor) for y in x)}
        is_alike = all(getattr(y, "device", None) == self._device for x in held.values() for y in x)
        if len(inputs) == 1 or not is_alike or capture.is_capturing():
            for row, own in zip(inputs, out if len(inputs) > 1 else [out], strict=True):
                self._scalars_of(function, row, own)
        else:
            numbers = {name: x for name, x in columns.items() if name not in held}
            table = _copied(np.array([*numbers.values()], np.float64), self._device)
            arguments = dict(zip(numbers, table, strict=True))
            arguments |= {k: torch.stack([y.view(()) for y in x]) for k, x in held.items()}
            launch(_scalar_source(function, ()), len(inputs), {"_out": out, **arguments})
        return {SCALARS: out}

    def evaluate(self, function: Function, inputs: Inputs) -> list[Values]:
        rows = (self.scalars(function, [numbers])[SCALARS][0] for numbers in inputs)
        return [dict(zip(function.outputs, row, strict=True)) for row in rows]

    def _scalars_of(self, function: Function, row: Mapping[str, Any], out: Tensor) -> None:
        arguments = {name: row[name] for name in function.inputs}
        for name, x in arguments.items():
            if isinstance(x, Tensor) and x.device != self._device:
                arguments[name] = x.item() if x.is_cpu else x.to(self._device)
        numbers = {name: x for name, x in arguments.items() if not isinstance(x, Tensor)}
        words = np.array(list(numbers.values()), np.float64).view(np.int64).tolist()
        arguments |= zip(numbers, words, strict=True)
        launch(_scalar_source(function, tuple(numbers)), 1, {"_out": out, **arguments})

    def _memory(self, size: int, zeros: bool) -> Tensor:
        return (torch.zeros if zeros else torch.empty)(size, dtype=torch.uint8, device=self._device)

    def _prepared(self, loops: tuple[Loop, ...]) -> list[Any]:
        local = frozenset(x for x in self._schedule.operands if self._schedule.arrays[x].is_local)
        return [
            (
                _kernel_source(loop.kernel, tile, local),
                {"_tasks": _copied(tasks, self._device), "_cells": _copied(cells, self._device)},
                {own: self._layout.buffer(name) for own, name in loop.names.items()},
            )
            for loop in loops
            for tile, tasks, cells in tables(self._layout, loop, self._tile)
        ]

    def _located(self, addresses: Addresses) -> Values:
        """For each operand, a table of its tensors' addresses on the device."""
        capturing, found = capture.is_capturing(), {}
        for name, words in addresses.items():
            if name not in self._tables or self._tables[name][0] != words.tobytes():
                if capturing:  # It is filled only by a replay.
                    found[name] = written(words, self._device)
                    continue
                self._tables[name] = words.tobytes(), _copied(words, self._device)
            found[name] = self._tables[name][1]
        if capturing:
            _captured.update({id(x): x for x in (self, *found.values())})
        return found

    def _launch(self, launches: list[Any], buffers: Values) -> None:
        for source, own, names in launches:
            launch(source, len(own["_tasks"]), own | {k: buffers[x] for k, x in names.items()})


def _copied(words: Any, device: torch.device) -> Tensor:
    """From pinned memory a copy does not wait, and torch keeps that memory until it is done."""
    host = torch.from_numpy(np.ascontiguousarray(words))
    host = host.pin_memory() if device.type == "cuda" else host
    return host.to(device, non_blocking=True, copy=True)


def written(words: Any, device: torch.device) -> Tensor:
    """Passed as a kernel's arguments, which a graph records. A copy would read the host later."""
    source = _upload_source(_WORDS_PER_LAUNCH)
    rows = np.pad(words, (0, -len(words) % _WORDS_PER_LAUNCH)).reshape(-1, _WORDS_PER_LAUNCH)
    out = torch.empty(rows.shape, dtype=torch.int64, device=device)
    for part, row in zip(out, rows.tolist(), strict=True):
        launch(source, 1, dict(zip(source.arguments, [part, *row], strict=True)))
    return out.view(-1)[: len(words)]


def launch(source: Source, programs: int, arguments: Mapping[str, Any]) -> None:
    """On the current stream of the first argument's device."""
    values = [arguments[name] for name in source.arguments]
    on_gpu = values[0].is_cuda  # Otherwise it is Triton's interpreter, in NumPy.
    with torch.cuda.device(values[0].device) if on_gpu else np.errstate(all="ignore"):
        _jit(source)[(programs,)](*values, **_options(values[0].device))


@cache
def _options(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        return launch_options(32)
    target = triton.runtime.driver.active.get_current_target()
    # For AMD, older Tritons' `sqrt_rn` corrects an estimate by a residual that can underflow. It
    # then misses the nearest root of numbers below 2**-104.
    wide_root = target.backend == "hip" and TorchVersion(triton.__version__) < "3.9"
    return launch_options(target.warp_size, wide_root)


@cache
def _jit(source: Source) -> Any:
    """The kernel. It is never autotuned, since trial runs would repeat the update."""
    # Triton reads a function's text back through `linecache`.
    name = f"<lion-suite {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    namespace = {"__name__": __name__, "tl": tl}
    exec(compile(source.text, name, "exec"), namespace)
    return triton.jit(namespace["kernel"], do_not_specialize=source.arguments)

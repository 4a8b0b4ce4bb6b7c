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
from torch.torch_version import TorchVersion

from lion_core._backend import (
    CHUNK,
    Function,
    Layout,
    Pass,
    Source,
    chunks,
    launch_options,
    pass_source,
    scalar_source,
    upload_source,
)

from .._engine import capture
from .addresses import Addresses, Operands, addresses_of

_pass_source = cache(pass_source)
_scalar_source = cache(scalar_source)
_upload_source = cache(upload_source)
_WORDS_PER_LAUNCH = 128

# What captured graphs read. Nothing tells when a graph is gone, so these are kept for good.
_captured: dict[int, Tensor] = {}


class TritonRunner:
    """Takes operands on one device that are dense in memory, and all in the same order."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self._tensors, self._device = len(sizes), device
        self._chunks = _copied(chunks(sizes, CHUNK), device)
        self._tables: dict[str, tuple[bytes, Tensor]] = {}  # Never written to again.

    def prepare(self, sweep: Pass) -> None:
        pass  # The self-check has compiled it.

    def compute(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        if not function.outputs:
            return {}
        arguments = {name: values[name] for name in function.inputs}
        for name, x in arguments.items():
            if isinstance(x, Tensor) and x.device != self._device:
                arguments[name] = x.item() if x.is_cpu else x.to(self._device)
        numbers = {name: x for name, x in arguments.items() if not isinstance(x, Tensor)}
        words = np.array(list(numbers.values()), np.float64).view(np.int64).tolist()
        arguments |= zip(numbers, words, strict=True)
        out = self._chunks.new_empty(len(function.outputs), dtype=torch.float64)
        launch(_scalar_source(function, tuple(numbers)), 1, {"_out": out, **arguments})
        return dict(zip(function.outputs, out.unbind(), strict=True))

    def locate(self, operands: Operands, addresses: Addresses | None = None) -> dict[str, Tensor]:
        """For each operand, a table of its tensors' addresses on the device."""
        addresses = addresses or {name: addresses_of(x) for name, x in operands.items()}
        capturing, tables = capture.is_capturing(), {}
        for name, words in addresses.items():
            known, table = self._tables.get(name, (None, self._chunks))
            if known != words.tobytes() and capturing:  # It is filled only by a replay.
                table = written(words, self._device)
            elif known != words.tobytes():
                table = _copied(words, self._device)
                self._tables[name] = words.tobytes(), table
            tables[name] = table
        if capturing:
            _captured.update({id(x): x for x in (self._chunks, *tables.values())})
        return tables

    def run(
        self, sweep: Pass, operands: Mapping[str, Tensor], inputs: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        layout, totals = Layout.of(sweep), {}
        if layout.totals:
            zeros = self._chunks.new_zeros(len(layout.totals), self._tensors)
            totals = dict(zip(layout.totals, zeros.unbind(), strict=True))
        values = {name: inputs[name].contiguous() for name in layout.earlier + layout.scalars}
        if len(self._chunks):
            arguments = {"_chunks": self._chunks, **operands, **values, **totals}
            launch(_pass_source(sweep), len(self._chunks), arguments)
        return totals


def _copied(words: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory a copy does not wait, and torch keeps that memory until it is done."""
    host = torch.from_numpy(words)
    host = host.pin_memory() if device.type == "cuda" else host
    return host.to(device, non_blocking=True, copy=True)


def written(words: np.ndarray, device: torch.device) -> Tensor:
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

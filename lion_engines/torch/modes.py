"""Choosing how a tensor's step runs: per tensor, foreach, or fused on a CPU or with Triton."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from importlib.util import find_spec
from typing import Any, Self

from lion_core._backend import Program
from lion_core._util.checks import Optional, flag

from . import capture, self_check
from .checks import Entry
from .plan import split_of
from .runners.addresses import has_memory, is_wrapper
from .runners.choice import Mode
from .sharding import arrived, local

#: Where the kernel is Triton's. To torch, ROCm is "cuda". Tests add "cpu", for the interpreter.
TRITON_DEVICES = {"cuda"}


@dataclass(frozen=True)
class Choice:
    """How the user wants steps to run. With nothing given, fused wherever that can be.

    Attributes:
        capturable: None is for a class that shows no counts, such as torch's SGD. It can always be
            captured, and has counts on the device only if its step reads them.
    """

    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool | None = False

    def __post_init__(self) -> None:
        Optional(flag)("foreach", self.foreach)
        Optional(flag)("fused", self.fused)
        if self.foreach and self.fused:
            raise ValueError("foreach and fused cannot both be True")
        Optional(flag)("capturable", self.capturable)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        return cls(**{f.name: options[f.name] for f in fields(cls) if f.name in options})

    def mode(self, entry: Entry, program: Program) -> Mode:
        memory = local(entry.param)
        is_open = self.fused is None and self.foreach is None
        if not self.fused and any(map(is_wrapper, (memory, arrived(entry.grad, memory)))):
            return "per tensor"  # A subclass's rows cannot be joined to others.
        if memory.device.type in TRITON_DEVICES and (self.fused or is_open):
            if self.fused:
                _require(entry.path, _triton_obstacle(entry, program))
            # A function plans on every call. Within a capture, it can neither check nor upload.
            if _opaque(entry, program) or capture.is_capturing():
                return "foreach"
            split, capturable = split_of(entry.param, program) or (), self.capturable is not False
            passes = self_check.passes(entry.rule, program, memory.device, capturable, split)
            return "triton" if passes else "foreach"
        if self.fused:
            _require(entry.path, _cpu_obstacle(entry, program))
            return "fused"
        if is_open and not _cpu_obstacle(entry, program):
            return "fused"
        foreach = not memory.is_cpu if self.foreach is None else self.foreach
        return "foreach" if foreach else "per tensor"


def _require(path: str, obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"fused=True cannot update {path!r}: {obstacle}")


def _triton_obstacle(entry: Entry, program: Program) -> str | None:
    return _opaque(entry, program) or (None if _has_triton() else "Triton is not installed")


def _cpu_obstacle(entry: Entry, program: Program) -> str | None:
    if not local(entry.param).is_cpu:
        return f"there is no kernel for the device {entry.param.device}"
    return _opaque(entry, program) or _compiler_obstacle(program.generic)


def _opaque(entry: Entry, program: Program) -> str | None:
    tensors = {"data": local(entry.param), **{s: local(entry.state[s]) for s in program.slots}}
    tensors["gradient"] = arrived(entry.grad, tensors["data"])
    for name, x in tensors.items():
        if not has_memory(x):
            return f"its {name}, a {type(x).__name__}, has no plain memory"
    return None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def _compiler_obstacle(program: Program) -> str | None:
    try:
        from lion_core._backends.cpu import obstacle
    except (ImportError, OSError) as error:
        return f"it needs llvmlite, from lion-suite's 'torch' extra ({error})"
    return obstacle([program.dense(guarded=False)])

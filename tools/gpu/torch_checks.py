"""What the vectors are too small or too plain to show on a device, through torch's public API.

torch is imported only within a check, since the command's own process must not load it.
"""

import os
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks.measure import reason
from lion_conformance._harness.modes.workers import ENVIRONMENT
from lion_core import Clip, Schedule

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"

_SMALL = ((96, 300), (7, 5))
#: Enough for programs of a kernel to meet at a total, and for a tensor to be taken in pieces.
_LARGE = ((1024, 2304), (768, 771))
_RECIPE = {"schedule": Schedule("cosine", 9, warmup_steps=2), "clip": Clip(global_norm=2.0)}


class _Setting(NamedTuple):
    """One of `lion_torch`'s classes by name, or with "optim." in front a drop-in."""

    name: str
    dtype: str = "float32"
    arguments: dict[str, Any] = {}  # noqa: RUF012

    def __str__(self) -> str:
        return ", ".join([self.name, self.dtype, *self.arguments])


class _Run:
    """An optimizer whose weights and gradients are the same on any device."""

    def __init__(self, setting: _Setting, shapes: tuple[tuple[int, ...], ...], device: str) -> None:
        import torch

        import lion_torch

        self._random, dtype = torch.Generator().manual_seed(0), getattr(torch, setting.dtype)
        self.params = [self._drawn(shape).to(device, dtype).requires_grad_() for shape in shapes]
        module, _, name = setting.name.rpartition(".")
        kind = getattr(lion_torch.optim if module else lion_torch, name)
        self.optimizer = kind(self.params, lr=0.01, weight_decay=0.1, **setting.arguments)

    def feed(self, in_place: bool = False) -> None:
        for param in self.params:
            grad = self._drawn(param.shape).to(param)
            param.grad = param.grad.copy_(grad) if in_place else grad

    def step(self, steps: int) -> None:
        for _ in range(steps):
            self.feed()
            self.optimizer.step()

    def assert_equal(self, other: "_Run") -> None:
        import torch

        found, wanted = ([x.params, x.optimizer.state_dict()["state"]] for x in (self, other))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_device=False)

    def _drawn(self, shape: tuple[int, ...]) -> Any:
        import torch

        return torch.randn(shape, generator=self._random)


def captured(step: Callable[[], object]) -> Any:
    import torch

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph


def _replays_equal_steps(setting: _Setting, device: str) -> None:
    graphed, ordinary = (_Run(setting, _SMALL, device) for _ in range(2))
    graphed.step(2)
    for param in graphed.params:  # As after `zero_grad`, they have moved.
        param.grad = param.grad.clone()
    graph = captured(graphed.optimizer.step)
    for _ in range(3):
        graphed.feed(in_place=True)
        graph.replay()
    ordinary.step(5)
    graphed.assert_equal(ordinary)


def _never_waits(setting: _Setting, device: str) -> None:
    import torch

    run = _Run(setting, _SMALL, device)
    run.step(2)
    run.feed()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _equals_the_cpu(setting: _Setting, shapes: tuple[tuple[int, ...], ...], device: str) -> None:
    plain = setting._replace(arguments={**setting.arguments, "foreach": False})
    there, here = _Run(setting, shapes, device), _Run(plain, shapes, "cpu")
    there.step(2)
    here.step(2)
    there.assert_equal(here)


class _Check(NamedTuple):
    function: Callable[[str], None]
    needs_cuda: bool


def _graph(*setting: Any) -> tuple[str, _Check]:
    own = _Setting(*setting)
    return f"CUDA graph: {own}", _Check(partial(_replays_equal_steps, own), True)


def _waiting(*setting: Any) -> tuple[str, _Check]:
    own = _Setting(*setting)
    return f"No wait for the device: {own}", _Check(partial(_never_waits, own), True)


def _large(*setting: Any, shapes: Any = _LARGE) -> tuple[str, _Check]:
    own = _Setting(*setting)
    return f"Large tensors, as on the CPU: {own}", _Check(
        partial(_equals_the_cpu, own, shapes), False
    )


CHECKS = dict(
    [
        _graph("Lamb", "float32", {"capturable": True, **_RECIPE}),
        _graph("optim.AdamW", "bfloat16", {"capturable": True}),
        _graph("optim.SGD", "float32", {"momentum": 0.9}),
        _graph("Lamb", "float32", {"capturable": True, "foreach": True, **_RECIPE}),
        _graph("optim.Muon"),
        _waiting("Lamb", "float32", _RECIPE),
        _waiting("Lamb", "float32", {"foreach": True, **_RECIPE}),
        _waiting("optim.AdamW", "bfloat16"),
        _large("Lamb", "float32", _RECIPE),
        _large("optim.AdamW", "bfloat16"),
        _large("AdamW", "float32", {"slot_dtype": "int8"}),
        _large("Adafactor"),
        _large("Muon", shapes=((256, 768),)),
    ]
)


def run(name: str, device: str) -> tuple[str, str]:
    """The verdict and its cause. To fall back on plain operations or on stock's step is to fail."""
    os.environ.update(ENVIRONMENT[device])
    if CHECKS[name].needs_cuda and device != "cuda":
        return NOT_RUN, "it needs CUDA or ROCm"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", r"torch\.optim")
            warnings.filterwarnings("error" if find_spec("triton") else "ignore", "the Triton")
            CHECKS[name].function(device)
    except Exception as error:
        return FAILED, reason(error)
    return PASSED, ""

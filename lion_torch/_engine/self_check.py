"""Holding the Triton kernel against the reference, on scratch tensors, before it is trusted."""

import traceback
import warnings

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import CHUNK, FORMATS, Program, Rule, program_for, to_numpy, working

from . import capture
from .arrays import to_tensor
from .plan import Entry, plan
from .state import completed
from .step import Work, take_step

# Sizes, and offsets from an aligned address: two programs with both loops, and the narrow loop.
_TENSORS = ((CHUNK + 256 + 37, 0), (261, 1))
_STEPS = 3
_verdicts: dict[tuple[Program, torch.device, bool], bool] = {}


def passes(rule: Rule, dtype: str, grad_dtype: str, device: torch.device, capturable: bool) -> bool:
    """Whether the kernel is right for this formula on this device. Warns once for each device."""
    key = (program_for(rule, dtype, grad_dtype), device, capturable)
    if key not in _verdicts:
        try:
            _check(
                rule._alone()._with(lr=0.01, no_decay=None), dtype, grad_dtype, device, capturable
            )
            _verdicts[key] = True
        except Exception as error:  # A driver, compiler or cache can fail in any way.
            is_first = all(passed for (_, on, _), passed in _verdicts.items() if on == device)
            _verdicts[key] = False
            if is_first:
                warnings.warn(
                    f"the Triton kernel for {rule._name} in {dtype} {_failure(error, device)}. "
                    "It and any other that fails fall back on plain operations, which are slower. "
                    f"{type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return _verdicts[key]


def _failure(error: Exception, device: torch.device) -> str:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(frame.f_globals.get("__name__") == "triton.runtime.build" for frame in frames):
        return (
            "cannot be launched, since Triton needs a working C compiler and Python's headers: "
            "install gcc or clang, or set CC"
        )
    return f"failed its check on {device}"


def _check(rule: Rule, dtype: str, grad_dtype: str, device: torch.device, capturable: bool) -> None:
    from .._runners import triton

    if capturable:  # Only a capture launches this, and nothing should be compiled within one.
        words = np.array([0, 16, 2**47 + 16])
        torch.testing.assert_close(triton.written(words, device).cpu().numpy(), words)
    random = np.random.default_rng(0)

    def placed(arrays: list[np.ndarray]) -> list[Tensor]:
        return [
            to_tensor(np.concatenate([x[:offset], x])).to(device, copy=True)[offset:]
            for x, (_, offset) in zip(arrays, _TENSORS, strict=True)
        ]

    expected = _scratch(random, dtype, [])
    state = rule.init(expected)
    params = placed(expected)
    states = [completed("scratch", param, rule, {}) for param in params]
    tiny = FORMATS[working(grad_dtype)].tiny
    for step in range(_STEPS):
        edges = [0, tiny / 2, tiny, -3 * tiny, tiny**0.5]  # NaN comes last, as a norm spreads it.
        grads = _scratch(random, grad_dtype, [np.inf, np.nan] if step == _STEPS - 1 else edges)
        expected, state = rule.step(expected, grads, state)
        entries = [
            Entry("scratch", rule, param, grad, its_state)
            for param, grad, its_state in zip(params, placed(grads), states, strict=True)
        ]
        planned = plan(entries, lambda *_: "triton")
        count = capture.on_device(step, device) if capturable else step
        take_step([Work(batch, x, rule._hypers, count, count) for batch, x in planned])

        found = {"param": params} | {name: [s[name] for s in states] for name in state.slots}
        wanted = {"param": expected, **state.slots}
        torch.testing.assert_close(
            {name: [x.cpu() for x in tensors] for name, tensors in found.items()},
            {name: list(map(to_tensor, arrays)) for name, arrays in wanted.items()},
            rtol=0,
            atol=0,
            equal_nan=True,
        )


def _scratch(random: np.random.Generator, dtype: str, edges: list[float]) -> list[np.ndarray]:
    """Numbers of many sizes. The first array begins with the `edges`."""
    arrays = [random.normal(size=n) * 10.0 ** random.integers(-3, 1, n) for n, _ in _TENSORS]
    arrays[0][: len(edges)] = edges
    with np.errstate(all="ignore"):
        return [(x * (1 + 2j) if "complex" in dtype else x).astype(to_numpy(dtype)) for x in arrays]

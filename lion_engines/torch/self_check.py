"""Holding the Triton kernel against the reference, on scratch tensors, before it is trusted."""

import math
import warnings
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core import Rule
from lion_core._backend import (
    NUMPY,
    Job,
    KernelSchedule,
    Layout,
    Program,
    Shard,
    Target,
    call_on_scalars,
    run,
    step_numbers,
)
from lion_core._backends.triton import CHUNK, TILES
from lion_core._frontend import filled, slot_shape
from lion_core._util.dtypes import FORMATS, cast, working

from . import capture
from .arrays import to_tensor
from .runners.choice import target_of

_ROWS = (CHUNK + 256 + 37,), (261,)  # Two programs with both loops, and the narrow loop.
_MATRIX = (11, 40)
_verdicts: dict[tuple[Any, ...], bool] = {}


def passes(
    rule: Rule,
    program: Program,
    device: torch.device,
    capturable: bool,
    split: tuple[int, ...] = (),
) -> bool:
    """Whether the kernels are right for this formula on this device. Warns once for each device."""
    key = (device, program.generic, program.schedule(Target(), split), capturable)
    if key not in _verdicts:
        try:
            _check(program, split, rule._hypers | {"lr": 0.01}, device, capturable)
            _verdicts[key] = True
        except Exception as error:  # A driver, compiler or cache can fail in any way.
            is_first = all(passed for (on, *_), passed in _verdicts.items() if on == device)
            _verdicts[key] = False
            if is_first:
                dtype = program.outputs["param"].dtype
                warnings.warn(
                    f"the Triton kernel for {rule._alone()._name} in {dtype} "
                    f"{_failure(error, device)}. "
                    "It and any other that fails fall back on plain operations, which are slower. "
                    f"{type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return _verdicts[key]


def _failure(error: Exception, device: torch.device) -> str:
    if isinstance(error, CalledProcessError | FileNotFoundError) or "C compiler" in str(error):
        return (
            "cannot be launched, since Triton needs a working C compiler and Python's headers: "
            "install gcc or clang, or set CC"
        )
    return f"failed its check on {device}"


def _check(
    program: Program, split: tuple[int, ...], hypers: Any, device: torch.device, capturable: bool
) -> None:
    """A step with each tile, on two tensors. The second's memory is not aligned."""
    from .runners import triton

    if capturable:  # Only a capture launches this, and nothing should be compiled within one.
        words = np.array([0, 16, 2**47 + 16])
        torch.testing.assert_close(triton.written(words, device).cpu().numpy(), words)
    schedule = program.schedule(target_of("triton", device, program.multiplies), split)
    random = np.random.default_rng(0)
    shapes = [_scratch_shape(program.shape, schedule)] * 2 if program.shape else _ROWS
    layout = Layout(schedule, list(map(Shard.whole, shapes)))
    rows = [Shard.whole((math.prod(shape),)) for shape in shapes]
    hypers = hypers | call_on_scalars(NUMPY, program.shared_initial, hypers)
    program = program.generic.of_shape(shapes[0]) if program.shape else program
    dtypes = {name: x.dtype for name, x in program.outputs.items()} | {"grad": program.grad_dtype}

    def drawn(name: str, edges: list[float]) -> list[np.ndarray]:
        """Numbers of many sizes. The first array begins with the `edges`."""
        sizes = map(math.prod, shapes)
        arrays = [random.normal(size=n) * 10.0 ** random.integers(-3, 1, n) for n in sizes]
        arrays[0][: len(edges)] = edges[: len(arrays[0])]
        return [cast(x, dtypes[name]) for x in arrays]

    def placed(arrays: list[np.ndarray]) -> list[Tensor]:
        padded = (np.concatenate([x[:at], x]) for at, x in enumerate(arrays))
        return [to_tensor(x).to(device, copy=True)[at:] for at, x in enumerate(padded)]

    expected = {"param": drawn("param", [])}
    for name, start in program.initial_values(NUMPY, hypers).items():
        own = (slot_shape(program.axes.get(name), shape) for shape in shapes)
        expected[name] = [filled(shape, dtypes[name], start).ravel() for shape in own]
    found = {name: placed(arrays) for name, arrays in expected.items()}
    tiny = FORMATS[working(program.grad_dtype)].tiny
    for step, tile in enumerate(TILES):
        edges = [0, tiny / 2, tiny, -3 * tiny, tiny**0.5]  # NaN comes last, as a norm spreads it.
        grads = drawn("grad", [np.inf, np.nan] if tile == TILES[-1] else edges)
        given = {**expected, "grad": grads}
        jobs = [Job(program, {name: x[at] for name, x in given.items()}) for at in range(2)]
        results = run(NUMPY, jobs, step_numbers(NUMPY, jobs, hypers, step))
        expected = {name: [np.ravel(result[name]) for result in results] for name in expected}

        runner, tensors = triton.TritonRunner(layout, device, tile), {"grad": placed(grads)}
        count = capture.on_device(step, device) if capturable else step
        numbers = {**hypers, "count": count, "index": count}
        for totals in program.rounds.values():
            measuring = triton.TritonRunner(Layout(totals.schedule(False), rows), device)
            values = measuring.scalars(totals.scalars, [numbers])
            list(measuring.run(tensors | found, values))
            numbers |= {name: values[name] for name in totals.terms}
        list(runner.run(tensors | found, runner.scalars(program.scalars, [numbers])))
        torch.testing.assert_close(
            {name: [x.cpu() for x in own] for name, own in found.items()},
            {name: list(map(to_tensor, arrays)) for name, arrays in expected.items()},
            rtol=0,
            atol=0,
            equal_nan=True,
        )


def _scratch_shape(shape: tuple[int, ...], schedule: KernelSchedule) -> tuple[int, ...]:
    """It has room for a block, and what the schedule relies on: lengths of 1, and whole parts."""
    free = [axis for axis, n in enumerate(shape) if n != 1 or axis in schedule.split]
    lengths = [2] * (len(free) - 2) + list(_MATRIX) if len(free) > 1 else [math.prod(_MATRIX)]
    found = dict(zip(free, lengths, strict=False))
    parts = math.lcm(*(x.length.divisor for x in schedule.arrays.values()))
    return tuple(math.lcm(found.get(at, 1), math.gcd(n, parts)) for at, n in enumerate(shape))

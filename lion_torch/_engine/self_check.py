"""Holding the Triton kernel against the reference, on scratch tensors, before it is trusted."""

import warnings

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import BLOCK, Program, Rule, program_for, to_numpy

from .._porting.arrays import to_tensor
from .plan import Entry, plan
from .state import completed
from .step import Work, take_step

_SIZES = (BLOCK + 37, 5)
_STEPS = 3
_verdicts: dict[tuple[Program, torch.device], bool] = {}


def passes(rule: Rule, dtype: str, grad_dtype: str, device: torch.device) -> bool:
    """Whether the kernel is right for this formula on this device. Warns once if it is not."""
    key = (program_for(rule, dtype, grad_dtype), device)
    if key not in _verdicts:
        try:
            _check(rule._with(lr=0.01, no_decay=None), dtype, grad_dtype, device)
            _verdicts[key] = True
        except Exception as error:  # A driver, compiler or cache can fail in any way.
            _verdicts[key] = False
            warnings.warn(
                f"the Triton kernel for {rule._name} in {dtype} failed its check on {device}, "
                f"so plain operations run instead: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
    return _verdicts[key]


def _check(rule: Rule, dtype: str, grad_dtype: str, device: torch.device) -> None:
    random = np.random.default_rng(0)

    def moved(array: np.ndarray) -> Tensor:
        return to_tensor(array).to(device, copy=True)

    def scratch(kind: str) -> list[np.ndarray]:
        spread = [random.normal(size=n) * 10.0 ** random.integers(-3, 1, n) for n in _SIZES]
        return [(x * (1 + 2j) if "complex" in kind else x).astype(to_numpy(kind)) for x in spread]

    expected = scratch(dtype)
    state = rule.init(expected)
    params = [moved(array) for array in expected]
    states = [completed("scratch", param, rule, {}) for param in params]
    for step in range(_STEPS):
        grads = scratch(grad_dtype)
        expected, state = rule.step(expected, grads, state)
        entries = [
            Entry("scratch", rule, param, moved(grad), its_state)
            for param, grad, its_state in zip(params, grads, states, strict=True)
        ]
        planned = plan(entries, lambda *_: "triton")
        take_step([Work(batch, operands, rule._hypers, step, step) for batch, operands in planned])

    found = {"param": params} | {name: [s[name] for s in states] for name in state.slots}
    wanted = {name: list(map(moved, x)) for name, x in {"param": expected, **state.slots}.items()}
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)

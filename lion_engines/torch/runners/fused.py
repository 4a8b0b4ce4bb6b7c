"""Running a schedule with the fused CPU kernels."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import (
    COPIES,
    EXTENTS,
    SCALARS,
    Function,
    Layout,
    Loop,
    TaskList,
    compute_scalars,
)

from .addresses import Addresses
from .runner import KernelRunner, Values
from .threads import threads


class FusedRunner(KernelRunner):
    """Threads may share one, as in Hogwild: all that a step writes to is its own."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device, {EXTENTS: torch.from_numpy(layout.extents)})

    def scalars(self, function: Function, inputs: Mapping[str, Any]) -> Values:
        return {SCALARS: compute_scalars(function, inputs)}

    def _memory(self, size: int, zeros: bool) -> Tensor:
        """NumPy asks the system for huge pages."""
        return torch.from_numpy((np.zeros if zeros else np.empty)(size, np.uint8))

    def _prepared(self, loops: tuple[Loop, ...]) -> TaskList:
        return TaskList(self._layout, loops, torch.get_num_threads())

    def _located(self, addresses: Addresses) -> Values:
        return addresses

    def _launch(self, tasks: Any, buffers: Values) -> None:
        if COPIES in tasks.inputs:
            buffers[COPIES] = self._memory(tasks.copies, zeros=True)
        words: list[Any] = [tasks.head]
        for name in tasks.inputs + tasks.created:
            x = buffers[name]
            if name not in self._schedule.operands:
                x = (x.data_ptr() if isinstance(x, Tensor) else ctypes.addressof(x),)
            words.append(x)
        frame = np.concatenate(words)
        threads().run(tasks.worker, frame.ctypes.data, tasks.elements)

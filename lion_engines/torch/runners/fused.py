"""Running a schedule with the fused CPU kernels."""

from array import array
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import EXTENTS, SCALARS, Function, Layout, Loop
from lion_core._backends.cpu import COPIES, Scalars, TaskList

from .addresses import Addresses
from .runner import Inputs, KernelRunner, Values
from .threads import run_on_threads

_scalars = cache(Scalars)


class FusedRunner(KernelRunner):
    """Threads may share one, as in Hogwild: all that a step writes to is its own."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._scalars: Scalars | None = None
        super().__init__(layout, device, {EXTENTS: torch.from_numpy(layout.extents)})

    def scalars(self, function: Function, inputs: Inputs) -> Values:
        if self._scalars is None or self._scalars.function is not function:
            self._scalars = _scalars(function)
        return {SCALARS: self._scalars(inputs)}

    def evaluate(self, function: Function, inputs: Inputs) -> list[Values]:
        outputs = np.frombuffer(_scalars(function)(inputs), next(iter(function.outputs.values())))
        rows = outputs.reshape(len(inputs), -1).tolist()
        return [dict(zip(function.outputs, row, strict=True)) for row in rows]

    @cached_property
    def _steps_alone(self) -> list[Any]:
        """One list of tasks. Only a round runs so, and that has no call."""
        return [self._prepared(tuple(x for x in self._schedule.steps if isinstance(x, Loop)))]

    def _result(self, array: Tensor) -> Any:
        return array.item()

    def _memory(self, size: int, zeros: bool) -> Tensor:
        """NumPy asks the system for huge pages."""
        return torch.from_numpy((np.zeros if zeros else np.empty)(size, np.uint8))

    def _prepared(self, loops: tuple[Loop, ...]) -> Any:
        tasks = TaskList(self._layout, loops, torch.get_num_threads())
        names = [(x, x in self._schedule.operands) for x in tasks.inputs + tasks.created]
        return tasks, array("q", tasks.head), names

    def _located(self, addresses: Addresses) -> Values:
        return addresses

    def _launch(self, prepared: Any, buffers: Values) -> None:
        tasks, head, names = prepared
        if COPIES in tasks.inputs:
            buffers[COPIES] = self._memory(tasks.copies, zeros=True)
        frame = head[:]
        for name, is_operand in names:
            x = buffers[name]
            if is_operand:
                frame += x
            else:
                frame.append(x.buffer_info()[0] if name == SCALARS else x.data_ptr())
        run_on_threads(tasks.worker, frame.buffer_info()[0], tasks.elements)

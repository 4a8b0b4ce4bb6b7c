"""What the execution modes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import WORKSPACE, Call, Exchange, Function, Layout, Loop

from .addresses import Addresses, Operands, addresses_of
from .ops import TorchOps, compute

#: What the waves of a batch share in one step: its scalars and a workspace.
Values = dict[str, Any]
#: Sets of inputs to `Program.scalars`: numbers, or tensors of one element.
Inputs = Sequence[Mapping[str, Any]]
#: In the values of a run whose sums are complete as they are, so that it need not yield.
ALONE = "_alone"


class Part(NamedTuple):
    """A runner's part of a sum, which has a `name` if it runs over the model."""

    kind: str
    total: Tensor
    name: str | None


class Runner(ABC):
    """Runs a layout's schedule. All that can fail is done when it is made."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._schedule, self._device = layout, layout.schedule, device

    @abstractmethod
    def scalars(self, function: Function, inputs: Inputs) -> Values:
        """Run `Program.scalars`. Only a `KernelRunner` takes more than one set of inputs."""

    def evaluate(self, function: Function, inputs: Inputs) -> list[Values]:
        """The outputs of any function of scalars, as numbers or as tensors on the device."""
        return [compute(function, numbers, self._device) for numbers in inputs]

    @abstractmethod
    def run(
        self, operands: Operands, values: Values, addresses: Addresses | None = None
    ) -> Iterator[list[Part]]:
        """Yields at each exchange the sums that the caller is to complete in place.

        It adds the schedule's results to the `values`. The operands' addresses may be known.
        """

    def _parts(self, exchange: Exchange, tensors: Operands) -> list[Part]:
        return [
            Part(kind, total.view(-1), name if self._schedule.arrays[name].is_shared else None)
            for name, kind in zip(*exchange, strict=True)
            for total in tensors[name]
        ]


class KernelRunner(Runner):
    """Takes operands that are dense in memory, and all in the same order."""

    def __init__(self, layout: Layout, device: torch.device, constants: Values) -> None:
        super().__init__(layout, device)
        self._sizes = {name: size for name, size in layout.sizes.items() if size}
        self._places: dict[str, tuple[str, slice, torch.dtype]] = {}
        self._kept = constants  # And the guesses.
        for name in self._schedule.guesses:
            self._kept[name] = self._memory(8 * layout.count, zeros=True)
        self._steps = [
            step if isinstance(step, Call | Exchange) else self._prepared(step)
            for step in self._schedule.segments
        ]

    def run(
        self, operands: Operands, values: Values, addresses: Addresses | None = None
    ) -> Iterator[list[Part]]:
        addresses = addresses or {name: addresses_of(x) for name, x in operands.items()}
        buffers = {**values, **self._kept, **self._located(addresses)}
        for name, size in self._sizes.items():
            if name != WORKSPACE:
                buffers[name] = self._memory(size, zeros=True)
            elif len(values.get(name, ())) < size:
                buffers[name] = values[name] = None  # The old one is freed first.
                buffers[name] = values[name] = self._memory(size, zeros=False)
        for step in self._steps_alone if ALONE in values else self._steps:
            if isinstance(step, Exchange):
                yield self._parts(step, {x: [self._array(buffers, x)] for x in step.arrays})
            elif isinstance(step, Call):
                *args, out = (self._array(buffers, name) for name in step.arrays)
                result = step.run(TorchOps(self._device, out), args, self._layout.shards)
                if result.data_ptr() != out.data_ptr():
                    out.view(result.shape).copy_(result)
            else:
                self._launch(step, buffers)
        for guess, maximum in self._schedule.guesses.items():
            self._kept[guess] = self._array(buffers, maximum)  # Each run has new sums.
        for name in self._schedule.results:
            values[name] = self._result(self._array(buffers, name))

    @cached_property
    def _steps_alone(self) -> list[Any]:
        return [step for step in self._steps if not isinstance(step, Exchange)]

    def _array(self, buffers: Values, name: str) -> Tensor:
        if name not in self._places:
            dtype = getattr(torch, self._schedule.arrays[name].dtype)
            self._places[name] = self._layout.buffer(name), self._layout.span(name), dtype
        buffer, span, dtype = self._places[name]
        return buffers[buffer][span].view(dtype)

    def _result(self, array: Tensor) -> Any:
        return array.view(())

    @abstractmethod
    def _memory(self, size: int, zeros: bool) -> Tensor:
        """So many bytes."""

    @abstractmethod
    def _prepared(self, loops: tuple[Loop, ...]) -> Any:
        """What `_launch` takes."""

    @abstractmethod
    def _located(self, addresses: Addresses) -> Values:
        """The operands as `_launch` takes them."""

    @abstractmethod
    def _launch(self, prepared: Any, buffers: Values) -> None: ...

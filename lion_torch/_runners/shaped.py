"""Running a program on a whole tensor at a time: in fused loops, or plain operations."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import (
    Node,
    Program,
    blocks,
    call_on_scalars,
    cut_loops,
    in_digits,
)

from .._torch_private import int8_product
from .ops import TorchOps
from .plain_loops import PlainLoops
from .runner import Mode, runner_for
from .threads import threads


class FusedShaped:
    """Takes contiguous CPU tensors. Its workspace serves all tensors of a step."""

    def __init__(self, program: Program) -> None:
        self._launcher = _launcher(program, _has_int8_products())
        self._workspace: np.ndarray | None = None
        self._program, self._work = program, program.work
        for sweep in blocks.conversions(dithered=True) if program.coded else ():
            runner_for("fused", [], torch.device("cpu")).prepare(sweep)

    def run(self, operands: Mapping[str, Tensor], scalars: Mapping[str, Any]) -> None:
        """8-bit slots are decoded before the loops, and encoded after them."""
        if not (coded := self._program.coded):
            return self._run_loops(operands, scalars)
        codes = [operands[name] for name in coded]
        values = [torch.empty_like(x, dtype=torch.float32) for x in codes]
        runner = runner_for("fused", [x.numel() for x in codes], codes[0].device)
        located = runner.locate({blocks.CODES: codes, blocks.VALUES: values})
        decoding, encoding = blocks.conversions(dithered=True)
        runner.run(decoding, located, {})
        self._run_loops({**operands, **dict(zip(coded, values, strict=True))}, scalars)
        runner.run(encoding, located, {blocks.PHASE: scalars[self._program.phase]})
        return None

    def _run_loops(self, operands: Mapping[str, Tensor], scalars: Mapping[str, Any]) -> None:
        if self._workspace is None:
            self._workspace = np.empty(self._launcher.workspace_bytes, np.uint8)
        numbers = np.array(list(map(float, scalars.values())), self._work)
        first, width = numbers.ctypes.data, numbers.itemsize
        addresses = {name: first + at * width for at, name in enumerate(scalars)}
        addresses |= {name: tensor.data_ptr() for name, tensor in operands.items()}
        self._launcher.run(addresses, self._workspace, _compute, threads())


class InPasses:
    """For a program without shapes, where a rank does not hold whole blocks of its 8-bit slots."""

    def __init__(self, program: Program, mode: Mode) -> None:
        self._program, self._mode = program, mode

    def run(self, operands: Mapping[str, Tensor], scalars: Mapping[str, Any]) -> None:
        program, param = self._program, operands["param"]
        runner = runner_for(self._mode, [param.numel()], param.device, coded=True)
        rows = {name: x.detach().view(-1) for name, x in operands.items()}
        inputs = {**scalars, **{name: rows.pop(name) for name in program.axes}}
        located = runner.locate({name: [row] for name, row in rows.items()})
        for sweep in program.passes:
            inputs |= runner.run(sweep, located, inputs)
        for name, new in call_on_scalars(TorchOps(), program.small, inputs).items():
            operands[name].copy_(new.reshape(()))


def whole_runner(
    program: Program, mode: Mode, device: torch.device
) -> PlainLoops | FusedShaped | InPasses:
    if not program.shape:
        return InPasses(program, mode)
    return FusedShaped(program) if mode == "fused" else _plain(program, device.type == "mps")


@cache
def _plain(program: Program, digits: bool) -> PlainLoops:
    """Apple's GPUs have no float64, so there a product is made of its `digits`."""
    return PlainLoops(in_digits(program.graph, "int64") if digits else program.graph)


@cache
def _launcher(program: Program, digits: bool) -> Any:
    from lion_core._backend import NestLauncher

    graph = program.decoded_graph
    return NestLauncher(cut_loops(in_digits(graph, "float64") if digits else graph))


def _compute(node: Node, arrays: Sequence[np.ndarray], result: np.ndarray) -> None:
    args, out = [torch.from_numpy(x) for x in arrays], torch.from_numpy(result)
    if node.op == "digit_matmul" and node.dtype == "int32" and all(x.size for x in arrays):
        a, b = (x.mT if flipped else x for x, flipped in zip(args, node.attrs, strict=False))
        if min(*a.shape[1:], b.shape[2]) > 1:  # The strides of a lone row mislead oneDNN.
            for at in range(len(out)):
                int8_product()(a[at], b[at], out=out[at])
            return
    out.copy_(getattr(TorchOps(), node.op)(*args, *node.attrs))


@cache
def _has_int8_products() -> bool:
    """Whether torch has fast ones, and they are right. float64 gives the same values otherwise."""
    if (product := int8_product()) is None:
        return False
    digits = np.random.default_rng(0).choice([-64, -63, 1, 63, 64], (40, 200))
    x = torch.from_numpy(digits.astype(np.int8))
    return all(torch.equal(product(a, b), a.int() @ b.int()) for a, b in ((x, x.T), (x.T, x)))

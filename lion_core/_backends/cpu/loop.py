"""A kernel's code: its setup, the nest of its axes, and the parts of each row."""

from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any

from ..._compile.kernel import KNOWN, Kernel
from ..._util.dtypes import HALF
from . import x86
from .blocks import Blocks
from .building import INDEX, counting, element, least, local_memory, variable, word
from .elements import Elements, load, store
from .vector_ops import TYPES, Vector, VectorOps

_LANES = 16
_TRIED = 512  # Elements at a time. Their backups stay in the nearest cache.
_BACKUP_BYTES = 8 * _TRIED + 64  # Strides of 4096 bytes would compete for the same cache sets.


def emit(build: Any, kernel: Kernel, frame: Any, task: Any) -> None:
    """Code for one task, which is a box of a tensor's elements. On x86 it needs `x86.flushing`.

    A task holds whether it is its tensor's first, and its sizes. For each array follow the place
    of an address in the frame, the bytes from there, and the strides of the outer axes it spans.
    Sums that are single numbers are added atomically. Others must be the task's own.
    """
    words, scalar = (word(build, task, at) for at in count()), VectorOps(build, 1)
    is_first, (*heights, width) = next(words), [next(words) for _ in range(kernel.rank)]
    addresses, strides, spans = {}, {}, dict(kernel.spans)
    for name, varies in kernel.spans:
        addresses[name] = build.add(word(build, frame, next(words)), next(words))
        strides[name] = [next(words) if along else INDEX(0) for along in varies[:-1]]
    totals = {name: (kind, addresses[name]) for name, kind in kernel.sums if not any(spans[name])}

    def read(name: str) -> Vector:
        return load(scalar, addresses[name], 0, kernel.dtypes[name])

    def publish(values: Mapping[str, Vector]) -> None:
        for name, (kind, address) in totals.items():  # Integers: the order cannot matter.
            place = element(build, address, 0, TYPES[kernel.dtypes[name]])
            how = "add" if kind == "reduce_sum" else "max"
            build.atomic_rmw(how, place, values[name].value, "monotonic")

    shared = kernel.setup(scalar, {name: read(name) for name in kernel.setup.inputs})
    if KNOWN in shared:
        with build.if_then(shared[KNOWN].value):
            with build.if_then(build.icmp_signed("!=", is_first, INDEX(0))):
                publish(shared)
            build.ret_void()
    addresses |= {name: build.ptrtoint(variable(build, INDEX(0)), INDEX) for name in totals}
    with ExitStack() as nest:
        for axis, height in enumerate(heights):
            index = nest.enter_context(counting(build, INDEX(0), height, 1))
            for name in (name for name in addresses if spans[name][axis]):
                addresses[name] = build.add(addresses[name], build.mul(index, strides[name][axis]))
        shared |= {name: read(name) for name in kernel.reads if not spans[name][-1]}
        _Row(build, kernel, addresses, shared).run(width)
    publish({name: read(name) for name in totals})
    if x86.is_usable():  # So that the next task is tried again. Writing the mode is slow.
        with build.if_then(x86.has_underflowed(build), likely=False):
            x86.forget_underflow(build)


class _Row:
    def __init__(
        self, build: Any, kernel: Kernel, addresses: Mapping[str, Any], shared: dict[str, Vector]
    ) -> None:
        self._build, self._kernel, self._addresses = build, kernel, addresses
        along = {name: addresses[name] for name, spans in kernel.spans if spans[-1]}
        arguments, has_blocks = (kernel, along, shared), kernel.body.has_blocks
        self._elements = Blocks(*arguments, build) if has_blocks else Elements(*arguments)
        # Rounding to 16 bits is a long chain, and a processor overlaps more of it side by side.
        rounds = not has_blocks and not {*HALF}.isdisjoint(kernel.body.outputs.values())
        self._lanes = 2 * _LANES if rounds else _LANES

    def run(self, length: Any) -> None:
        build, start, code = self._build, INDEX(0), self._kernel.body.code
        middle = build.sub(length, self._elements.rest(build, length, self._lanes))
        if x86.is_usable() and any(step.op == "flush" and step.attrs[1] for step in code):
            start = self._run_until_underflow(middle)
        for lanes, begin, end in ((self._lanes, start, middle), (1, middle, length)):
            ops = (x86.FlushingOps if x86.is_usable() else VectorOps)(build, lanes)
            with build.if_then(build.icmp_signed("<", begin, end)):
                self._add(self._elements.run(ops, begin, end, {}))

    def _run_until_underflow(self, stop: Any) -> Any:
        """Run parts speculatively, take back the first that fails, and return its start."""
        build, ops = self._build, x86.SpeculativeOps(self._build, self._lanes)
        backups = {name: local_memory(build, _BACKUP_BYTES) for name in self._elements.overwritten}
        reached, leave = variable(build, stop), build.append_basic_block("leave")
        with counting(build, INDEX(0), stop, _TRIED) as begin:
            end = least(build, build.add(begin, INDEX(_TRIED)), stop)
            parts = self._elements.run(ops, begin, end, backups)
            with build.if_then(x86.has_underflowed(build), likely=False):
                self._elements.undo(ops, begin, end, backups)
                build.store(begin, reached)
                build.branch(leave)
            self._add(parts)
        build.branch(leave)
        build.position_at_end(leave)
        return build.load(reached)

    def _add(self, parts: dict[str, Vector]) -> None:
        ops, kinds = VectorOps(self._build, 1), dict(self._kernel.sums)
        for name, part in parts.items():
            so_far = load(ops, self._addresses[name], 0, self._kernel.dtypes[name])
            both = ops.combined(kinds[name], [so_far, ops.cast(part, so_far.dtype)])
            store(ops, self._addresses[name], 0, both)

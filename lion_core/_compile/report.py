"""A program as text, pass by pass: what `Rule.graph` prints."""

from itertools import count

from .._ir.graph import Function, Shape, sized
from .._ir.listing import listing
from .kernel import Call, KernelSchedule, Loop


class Report:
    def __init__(self, shape: Shape) -> None:
        self.lines: list[str] = []
        self._shape, self._numbers, self._passes = shape, count(), count(1)

    def add(self, scalars: Function, steps: KernelSchedule, scope: str = "") -> None:
        known: dict[str, str] = {}
        self._section("once a step", listing(scalars, self._numbers, known))
        known |= {name: str(sized(x.length, self._shape)) for name, x in steps.extents.items()}
        for step in steps.steps:
            if isinstance(step, Call):
                *args, result = step.arrays
                known[result] = f"%{next(self._numbers)}"
                call = f"{step.node.op}({', '.join(known[name] for name in args)})"
                self._section("in a library", [f"{known[result]} = {call}"])
            elif isinstance(step, Loop):
                self._loop(step, steps, known, scope)

    def add_shared(self, advance: Function) -> None:
        known: dict[str, str] = {}
        body = listing(advance, self._numbers, known)
        self._section("after the step", body + [f"{x} <- {known[x]}" for x in advance.outputs])

    def _loop(self, loop: Loop, steps: KernelSchedule, known: dict[str, str], scope: str) -> None:
        kernel, names, heading = loop.kernel, loop.names, f"pass {next(self._passes)}"
        own = {arg: known.get(name, name) for arg, name in names.items()}
        self._section(f"{heading}, for each tensor", listing(kernel.setup, self._numbers, own))
        body = listing(kernel.body, self._numbers, own)
        for arg in kernel.body.outputs:
            if kind := dict(kernel.sums).get(arg):
                known[names[arg]] = f"%{next(self._numbers)}"
                body.append(f"{known[names[arg]]} = {kind}({own[arg]})")
            elif names[arg] in (*steps.operands, *steps.results):
                body.append(f"{names[arg]} <- {own[arg]}")
            else:
                known[names[arg]] = own[arg]
        scope = scope or (f" of {sized(loop.sizes, self._shape)}" if self._shape else "")
        is_last = any(name in steps.results for name in names.values())
        self._section(f"{heading}, {'once' if is_last else f'for each element{scope}'}", body)

    def _section(self, heading: str, body: list[str]) -> None:
        self.lines += [f"{heading}:", *(f"  {line}" for line in body)] if body else []

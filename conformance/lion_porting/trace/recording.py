"""Writing a trace as its run goes on."""

import math
import tempfile
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence, ValuesView
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from lion_core import Rule
from lion_core._files.container import StrPath, checksum
from lion_core._files.mapped import remove
from lion_core._util.checks import Optional, flag, whole_number
from lion_core._util.dtypes import HALF, working
from lion_core._util.lazy import Stored
from lion_core._util.lists import one_line

from . import files
from .files import START, Entry, Held
from .sketches import Forward, Point, Sketcher, Tape, of_array

#: In bytes. A larger copy waits for the end of its step on disk.
_LARGEST_IN_MEMORY = 2**18
_SEVERAL = list, tuple, ValuesView


class Observed(NamedTuple):
    """One tensor as an adapter found it just before an update.

    Attributes:
        rule: With the live lr. None if it is not known.
        lr: For a tensor without a rule: its lr, if that is known.
        updates: Its earlier updates.
        slots: With our names and signs. Needed only while `Recording._needs_slots`.
    """

    weight: np.ndarray | Stored
    grad: np.ndarray | Stored | None
    rule: Rule | None
    lr: float | None
    updates: int
    slots: Held


def as_stock(rule: Rule, dtype: str) -> Rule:
    """Stock optimizers keep the slots of 16-bit weights in 16 bits, and round to nearest."""
    if dtype not in HALF:
        return rule
    rule = rule.replace(kahan=False, rounding="nearest")
    with suppress(ValueError):  # Prodigy refuses float16 slots.
        return rule.replace(slot_dtype=rule.slot_dtype or dtype)
    return rule


class Recording:
    """A trace that is being written. Each step is on disk when it ends, so closing is optional.

    A step takes twice the size of the trained weights. With `last`, each also holds its slots.
    Steps are updates: gradients are unscaled and accumulated, and a step that a loss scaler skips
    is left out. A resumed run goes on from its optimizer's count. If that count jumps, recording
    stops with a warning. A compiler may round a stock optimizer differently once its values are
    read.
    """

    def __init__(
        self,
        folder: StrPath,
        framework: str,
        optimizer: str,
        *,
        start: int,
        stop: int | None,
        last: int | None,
        overwrite: bool,
    ) -> None:
        """Private: use an adapter's `record`."""
        self._start = _at_least_one("start", start)
        self._stop = Optional(_at_least_one)("stop", stop) or math.inf
        self._last = Optional(_at_least_one)("last", last)
        if self._stop < self._start:
            raise ValueError(f"stop ({stop}) is before start ({start})")
        self._folder = Path(folder).absolute()
        self._run = uuid.uuid4().hex
        self._about = {"framework": framework, "optimizer": optimizer}
        self._number: int | None = None  # Of the coming step.
        self._sums: dict[str, int] = {}  # Of the step that was written last.
        self._forward = Forward()  # Of the coming step.
        self._sketcher: Sketcher = of_array
        self._send: Callable[[Tape], object] = lambda tape: self._saw(tape.points)
        self._spill: IO[bytes] | None = None
        self._closed = False
        self._undo = ExitStack()
        _clear(self._folder, flag("overwrite", overwrite))
        self._write_start(None, {})

    def observe(
        self,
        inputs: Any = None,
        output: Any = None,
        loss: Any = None,
        modules: Mapping[str, Any] | None = None,
    ) -> None:
        """Before a step, keep sketches of a forward pass that `record` cannot see by itself.

        Args:
            inputs: The batch: a tensor, or a list or dict of them.
            output: The model's, such as its logits.
            loss: The number that is differentiated.
            modules: Outputs in their order, by the names that the other run has for those modules.
        """
        tape = Tape(self._sketcher)
        inputs = inputs.values() if isinstance(inputs, Mapping) else inputs
        given = [("", "data", x) for x in (inputs if isinstance(inputs, _SEVERAL) else [inputs])]
        given += [(str(name), "output", x) for name, x in (modules or {}).items()]
        for module, role, x in [*given, ("", "output", output), ("", "loss", loss)]:
            if x is not None and not hasattr(x, "shape") and not isinstance(x, int | float):
                raise TypeError(f"the {module or role} must be a tensor, got {type(x).__name__}")
            tape.add(module, role, "", [x])
        if not self._closed:
            self._send(tape)

    def close(self) -> None:
        """Record no more steps, and leave the optimizer as it was. The run goes on."""
        self._closed = True
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # What an adapter asks, for each step: `_skips` it, or else observe it and `_add` it.

    def _on_close(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def _seek(self, count: int) -> None:
        """Comes first, where the optimizer counts its updates exactly."""
        if self._closed or self._number in (None, count + 1):
            return
        if self._number == count + 2:  # The last step is taken again: its result was dropped.
            self._number, self._sums = count + 1, {}
        else:
            self._give_up(f"the optimizer went from step {self._number} to step {count + 1}")

    def _skips(self) -> bool:
        """Whether the coming step needs no observing. If so, call `_pass` once it is taken."""
        return self._closed or not (self._number is None or self._in_window(self._number))

    def _saw(self, points: Sequence[Point]) -> None:
        if not self._skips():
            self._forward.extend(points)

    def _copy(self, array: np.ndarray) -> np.ndarray | Stored:
        """The values as they are now, until the step ends."""
        if array.nbytes <= _LARGEST_IN_MEMORY or not self._folder.is_dir():
            return np.array(array)
        file = self._spill = self._spill or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        start, shape, dtype, size = file.seek(0, 2), array.shape, array.dtype, array.nbytes
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

        def read() -> np.ndarray:
            file.seek(start)
            return np.frombuffer(file.read(size), dtype).reshape(shape)

        return Stored(shape, dtype, read)

    def _drop_step(self) -> None:
        """Let go of what was seen of the step, as when a loss scaler skips it."""
        if self._spill:
            self._spill.close()
        self._forward, self._spill = Forward(), None

    def _pass(self) -> None:
        self._drop_step()
        if self._number is not None:
            self._number += 1

    def _needs_slots(self) -> bool:
        """Under `last`, any step may become the first."""
        return not self._sums or self._last is not None

    def _add(self, count: int, tensors: Mapping[str, Observed], after: Held) -> None:
        """Take in the update that followed `count` others, by the optimizer's own count."""
        try:
            self._take(count, tensors, after)
        finally:
            self._drop_step()

    def _take(self, count: int, tensors: Mapping[str, Observed], after: Held) -> None:
        if not self._owns_folder():
            self._give_up("the folder was removed, or another recording took it over")
            return
        if self._number is None:
            self._number = count + 1
            self._write_start(count, {name: tensor.weight for name, tensor in tensors.items()})
        number, self._number = self._number, self._number + 1
        if not self._in_window(number):
            return
        try:
            self._write_step(number, count, tensors, after)
        except BaseException:  # A later step would leave a gap, and so spoil the earlier ones.
            self.close()
            raise
        if self._last is not None and number > self._last:
            remove(files.step_path(self._folder, number - self._last))

    def _give_up(self, reason: str) -> None:
        self.close()
        warnings.warn(f"recording to {one_line(self._folder)} stops: {reason}", stacklevel=2)

    def _in_window(self, number: int) -> bool:
        return self._start <= number <= self._stop

    def _owns_folder(self) -> bool:
        path = self._folder / START
        return path.is_file() and files.Start(path).run == self._run

    def _write_start(self, updates: int | None, weights: Held) -> None:
        fields = {"part": "start", "run": self._run, "updates": updates, "tensors": list(weights)}
        files.write(self._folder / START, fields | self._about, {"weights": weights})

    def _write_step(
        self, number: int, count: int, tensors: Mapping[str, Observed], after: Held
    ) -> None:
        whole = self._needs_slots()
        before, grads, slots = {}, {}, dict[str, dict[str, np.ndarray | Stored]]()
        for name, tensor in tensors.items():
            if whole or self._sums.get(f"weights/{name}") != checksum(np.asarray(tensor.weight)):
                before[name] = tensor.weight
            if tensor.grad is not None:
                grads[name] = tensor.grad
            for slot in tensor.slots if whole else ():
                slots.setdefault(slot, {})[name] = tensor.slots[slot]
        fields = {"part": "step", "run": self._run, "step": number, "whole": whole}
        fields |= files.entries_to_fields(_entries(tensors, count)) | {"slots": list(slots)}
        groups = {"before": before, "grads": grads, "weights": after}
        groups |= {f"slots/{slot}": arrays for slot, arrays in slots.items()}
        if self._forward.points:
            fields["forward"], groups["forward"] = files.forward_to_file(self._forward)
        mode = (self._folder / START).stat().st_mode  # A private trace stays private.
        self._sums = files.write(files.step_path(self._folder, number), fields, groups, mode)


def _entries(tensors: Mapping[str, Observed], count: int) -> dict[str, Entry]:
    rules = {tensor.rule for tensor in tensors.values() if tensor.rule}
    alone = {rule: rule._alone() for rule in rules}
    own = {rule: (x.replace(no_decay=None), x._next_lr(count)) for rule, x in alone.items()}
    now = cache(lambda rule, dtype: rule._at(count, working(dtype.name)))
    entries = {}
    for name, tensor in tensors.items():
        lr = tensor.lr if tensor.lr is not None and math.isfinite(tensor.lr) else None
        rule, lr = own[tensor.rule] if tensor.rule else (None, lr)
        entries[name] = Entry(rule and now(rule, tensor.weight.dtype), lr, tensor.updates)
    return entries


def _at_least_one(name: str, value: Any) -> int:
    if whole_number(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value!r}")
    return int(value)


def _clear(folder: Path, overwrite: bool) -> None:
    """Make the folder ready. Only a trace's own files are ever removed."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but a trace is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    numbers = sorted(files.step_numbers(folder), reverse=True)
    if (numbers or (folder / START).exists()) and not overwrite:
        raise FileExistsError(
            f"{folder} already holds a trace: choose another folder, or pass overwrite=True"
        )
    for number in numbers:
        remove(files.step_path(folder, number))

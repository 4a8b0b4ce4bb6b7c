"""Stepping only the rows that a sparse gradient has, where the dense step would change no other."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import Rule, is_row_local, name_of, whole_number

from .._optim import groups
from .._optim.groups import Group
from .._runners.addresses import check_storage, overlap_turns
from .._runners.runner import Runner, runner_for
from .._torch_private import guard_for
from . import state as _state
from .counts import Counts
from .memory import size_in_reals
from .modes import Choice
from .plan import Entry, State, plan
from .sharding import local
from .step import Work, take_step
from .stepper import counts_for

#: Takes a step that has been checked.
Write = Callable[[], None]

_ABSENT = torch.empty(0, device="cpu")  # It has no gradient, and keeps the others' places.


class RowStepper:
    """Takes the tensors of a group that qualify out of the dense step."""

    def __init__(self) -> None:
        self._settings: Any = None
        self._tables: dict[int, _Table | None] = {}
        self.has_seen_any = False

    def prepare(
        self,
        every: Sequence[Group],
        number: int,
        state: Mapping[Tensor, State],
        settings: tuple[Rule, Choice, dict[str, float]],
    ) -> tuple[Group | None, list[Write], dict[Tensor, State]]:
        """What is left of the group if anything is, the writes, and the states that are new."""
        group, (rule, choice, hypers) = every[number], settings
        key = (rule, choice, rule.no_decay and list(groups.names_of(group)))
        if key != self._settings:
            self._settings, self._tables = key, {}
        rest, writes, fresh, is_left = list(group["params"]), [], {}, False
        for at, param in enumerate(rest):
            if (grad := param.grad) is None:
                continue
            table = None
            if grad.is_sparse and grad.sparse_dim():
                self.has_seen_any = True
                table = self._tables.get(at)
                if at not in self._tables or (table and not table.fits(param, state.get(param))):
                    entry = self._entry(every, number, at, state, rule, choice)
                    table = None
                    if entry:
                        counts = counts_for(group, choice)()
                        table, fresh[param] = _Table(entry, choice, counts), entry.state
                        counts.adopt([entry.state], [state.get(param)], [param.device])
                    self._tables[at] = table
            if table is None:
                is_left = True
                continue
            lr, index = groups.checked_lr(group["lr"]), whole_number("updates", group["updates"])
            writes.append(table.prepare(grad, {**hypers, "lr": lr}, index))
            rest[at] = _ABSENT
        return ({**group, "params": rest} if is_left else None) if writes else group, writes, fresh

    def _entry(
        self,
        every: Sequence[Group],
        number: int,
        at: int,
        state: Mapping[Tensor, State],
        rule: Rule,
        choice: Choice,
    ) -> Entry | None:
        group = every[number]
        param, own = group["params"][at], groups.tensor_rules(rule, group)[at]
        is_plain = local(param) is param and param.ndim and param.numel() and not param.is_meta
        if choice.capturable or not is_plain or set(groups.below_zero(type(rule), group)) - {"lr"}:
            return None
        others = [p for each in every for p in each["params"]]
        others.pop(next(place for place, p in enumerate(others) if p is param))
        if not is_row_local(own, name_of(param.dtype)) or overlap_turns([*others, param])[-1]:
            return None
        path = groups.paths_of(group, number)[at]
        completed = _state.completed(path, param, own, state.get(param) or {})
        return Entry(path, own, param, param.grad, completed)


class _Table:
    """A checked parameter with its slots."""

    def __init__(self, entry: Entry, choice: Choice, counts: Counts) -> None:
        ((batch, _),) = plan([entry], choice.mode)
        self._path, self._rule, self._choice = entry.path, entry.rule, choice
        self._program, self._grad_dtype = batch.kind.program, entry.grad.dtype
        self._names = ["param", *self._program.slots]
        self._tensors = [entry.param, *(entry.state[name] for name in self._program.slots)]
        self._guard = guard_for(self._tensors)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._counts = counts
        self._kernel = None
        if batch.kind.mode == "fused" and all(map(_is_flat, self._tensors)):
            self._kernel = _RowKernel(self._names, self._tensors)

    def fits(self, param: Any, state: State | None) -> bool:
        """Whether all is as it was checked."""
        if not (state and self._guard and self._counts.are_in([state])):
            return False
        tensors: list[Any] = [param, *map(state.get, self._names[1:])]
        return (
            list(map(id, tensors)) == list(map(id, self._tensors))
            and self._guard(*tensors)
            and list(map(Tensor.data_ptr, tensors)) == self._addresses
            and (param.grad.dtype, param.grad.shape) == (self._grad_dtype, param.shape)
        )

    def prepare(self, grad: Tensor, hypers: dict[str, float], index: int) -> Write:
        rows, sums = _merged(self._path, grad)
        count = self._counts.value(0)
        if self._kernel:
            values = {**hypers, "count": count, "index": index}
            return partial(self._write_in_place, rows, sums, values)
        places = torch.as_tensor(rows, device=sums.device)
        copies = [tensor.index_select(0, places) for tensor in self._tensors]
        state = dict(zip(self._names, copies, strict=True), step=count)
        planned = plan([Entry(self._path, self._rule, copies[0], sums, state)], self._choice.mode)
        works = [Work(batch, operands, hypers, count, index) for batch, operands in planned]
        return partial(self._write_copies, works, places, copies)

    def _write_in_place(self, rows: np.ndarray, sums: Tensor, values: dict[str, Any]) -> None:
        assert self._kernel
        self._kernel.run(self._program, rows, sums, values)
        torch.autograd.graph.increment_version(self._tensors)
        self._counts.advance()

    def _write_copies(self, works: list[Work], places: Tensor, copies: list[Tensor]) -> None:
        take_step(works)
        for tensor, copy in zip(self._tensors, copies, strict=True):
            tensor.index_copy_(0, places, copy)
        self._counts.advance()


class _RowKernel:
    """The CPU kernel, to which each row is a tensor of its own. Nothing is copied."""

    def __init__(self, names: list[str], tensors: list[Tensor]) -> None:
        self._width = size_in_reals(tensors[0][0])
        self._layout = {n: (x.data_ptr(), x[0].nbytes) for n, x in zip(names, tensors, strict=True)}
        self._runners: dict[int, tuple[Runner, dict[str, np.ndarray]]] = {}
        self._idle = {name: np.zeros(self._width) for name in ("grad", *names)}

    def run(self, program: Any, rows: np.ndarray, sums: Tensor, values: dict[str, Any]) -> None:
        if not (count := len(rows)):
            return
        # A runner is for a fixed number of tensors. Those that are not needed get an idle row.
        unit = 1 << max(count.bit_length() - 4, 0)
        room = -(-count // unit) * unit
        if room not in self._runners:
            runner = runner_for("fused", [self._width] * room, sums.device)
            self._runners[room] = runner, {x: np.empty(room, np.int64) for x in self._idle}
        runner, addresses = self._runners[room]
        start, step = sums.data_ptr(), sums.nbytes // count
        addresses["grad"][:count] = np.arange(start, start + count * step, step)
        for name, (start, step) in self._layout.items():
            addresses[name][:count] = rows * step + start
        for name, idle in self._idle.items() if count < room else ():
            addresses[name][count:] = idle.ctypes.data
        runner.run(program.passes[0], addresses, runner.compute(program.scalars, values))


def _merged(path: str, grad: Tensor) -> tuple[Any, Tensor]:
    """Each row that a gradient has, once, and those rows of its dense form."""
    indices, values = grad._indices(), grad._values()
    check_storage(f"the gradient of {path!r}", values)
    if grad.is_cpu:
        every = indices.numpy()[0]
        rows: Any = np.sort(every)
        repeats = rows[1:] == rows[:-1]
    else:
        rows, repeats = indices[0].unique(), np.True_
    if len(rows) and not 0 <= rows[0] <= rows[-1] < len(grad):
        raise ValueError(f"the gradient of {path!r} has an index outside of its {len(grad)} rows")
    if len(indices) == 1 and not repeats.any() and _is_flat(values):
        return every, values
    if grad.is_cpu:
        rows = np.delete(rows, repeats.nonzero()[0])
        places = torch.from_numpy(rows.searchsorted(every)[None])
    else:
        places = torch.searchsorted(rows, indices[:1].contiguous())
    places = torch.cat([places, indices[1:]]) if len(indices) > 1 else places
    shape = (len(rows), *grad.shape[1:])  # The same sums, in the same order, as `grad.to_dense()`.
    return rows, torch.sparse_coo_tensor(places, values, shape, check_invariants=False).to_dense()


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())

"""Stepping only the rows that a sparse gradient has, where the dense step would change no other."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import SCALARS, Layout, Rule, Shard, is_row_local, name_of, whole_number
from lion_engines.torch import capture
from lion_engines.torch import state as _state
from lion_engines.torch.counts import Counts
from lion_engines.torch.memory import size_in_reals
from lion_engines.torch.modes import Choice
from lion_engines.torch.plan import Entry, State, plan
from lion_engines.torch.private import guard_for
from lion_engines.torch.runners.addresses import check_storage, has_memory, overlap_turns
from lion_engines.torch.step import Work, take_step

from . import groups
from .groups import Group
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
            table, own = None, {}
            if grad.is_sparse and grad.sparse_dim():
                self.has_seen_any = True
                table, own = self._tables.get(at), state.get(param) or {}
                if at not in self._tables or (table and not table.fits(param, grad, own)):
                    table = None
                    if entry := self._entry(every, number, at, state, rule, choice):
                        counts = counts_for(group, choice)()
                        table = _Table(entry, choice, counts)
                        counts.adopt([entry.state], [own], [param.device])
                        own = fresh[param] = entry.state
                    self._tables[at] = table
            if table is None:
                is_left = True
                continue
            lr, index = groups.checked_lr(group["lr"]), whole_number("updates", group["updates"])
            writes.append(table.prepare(param, grad, own, {**hypers, "lr": lr}, index))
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
        is_plain = param.layout == torch.strided and has_memory(param) and not param.is_meta
        is_plain = is_plain and bool(param.ndim and param.numel())
        if choice.capturable or not is_plain or set(groups.below_zero(type(rule), group)) - {"lr"}:
            return None
        others = [p for each in every for p in each["params"]]
        others.pop(next(place for place, p in enumerate(others) if p is param))
        if not is_row_local(own, name_of(param.dtype)) or overlap_turns([*others, param])[-1]:
            return None
        path = groups.paths_of(group, number)[at]
        with torch.inference_mode(False), torch.no_grad():  # Later steps write to the state.
            completed = _state.completed(path, param, own, state.get(param) or {})
        return Entry(path, own, param, param.grad, completed)


class _Table:
    """A checked parameter with its slots. The CPU kernel steps rows in place, and others a copy.

    It holds none of the tensors, so that state which is cleared or offloaded frees its memory.
    """

    def __init__(self, entry: Entry, choice: Choice, counts: Counts) -> None:
        ((batch, _),) = plan([entry], choice.mode)
        self._path, self._rule, self._choice = entry.path, entry.rule, choice
        self._program, self._compute = batch.kind.program, batch.runners.waves[0][1].scalars
        self._counts, self._shape = counts, tuple(entry.param.shape)
        self._grad = entry.grad.dtype, entry.grad.shape, entry.grad.device
        self._slots, self._what = list(self._program.slots), f"the gradient of {entry.path!r}"
        tensors = self._tensors(entry.param, entry.state)
        self._guard = guard_for(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._rows = None
        if batch.kind.mode == "fused" and all(map(_is_flat, tensors)):
            from lion_core._backend import Rows

            row = Layout(batch.kind.schedule, [Shard.whole((size_in_reals(entry.param[0]),))])
            tables = dict(zip(["param", *self._slots], self._addresses, strict=True))
            self._rows = Rows(row, len(entry.param), tables)

    def fits(self, param: Tensor, grad: Tensor, state: State) -> bool:
        """Whether all is as it was checked."""
        if not (state and self._guard and self._counts.are_in([state])):
            return False
        tensors = self._tensors(param, state)
        return (
            self._guard(*tensors)
            and list(map(Tensor.data_ptr, tensors)) == self._addresses
            and (grad.dtype, grad.shape, grad.device) == self._grad
        )

    def prepare(
        self, param: Tensor, grad: Tensor, state: State, hypers: dict[str, float], index: int
    ) -> Write:
        capture.refuse_capture("with dense gradients")
        tensors = self._tensors(param, state)
        indices, values, count = grad._indices(), grad._values(), self._counts.value(0)
        check_storage(self._what, indices)
        check_storage(self._what, values)
        if not (self._rows and grad.sparse_dim() == 1 and _is_flat(values)):
            indices, values = self._merged(indices, values)
        if self._rows:
            ids = indices.contiguous()
            self._check_range(step := self._rows.prepare(ids.numel(), ids.data_ptr()))
            scalars = self._compute(self._program.scalars, dict(hypers, count=count, index=index))
            return partial(self._write_in_place, step, scalars[SCALARS], tensors, values)
        copies = [tensor.index_select(0, indices) for tensor in tensors]
        rows = dict(zip(self._slots, copies[1:], strict=True), step=count)
        planned = plan([Entry(self._path, self._rule, copies[0], values, rows)], self._choice.mode)
        works = [Work(batch, operands, hypers, count, index) for batch, operands in planned]
        return partial(self._write_copies, works, indices, tensors, copies)

    def _tensors(self, param: Tensor, state: State) -> list[Any]:
        return [param, *map(state.get, self._slots)]

    def _merged(self, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each row that a gradient has, once, and those rows of its dense form."""
        rows, places = indices[0].unique(return_inverse=True)
        height, *rest = self._shape
        bounds = torch.tensor([height, *rest][: len(indices)], device=indices.device)[:, None]
        self._check_range(bool(((indices >= 0) & (indices < bounds)).all()))
        places, shape = torch.cat([places[None], indices[1:]]), (len(rows), *rest)
        return rows, torch.sparse_coo_tensor(
            places, values, shape, device=values.device, check_invariants=False
        ).to_dense()

    def _check_range(self, is_within: Any) -> None:
        if not is_within:
            raise ValueError(f"{self._what} has an index outside of {self._shape}")

    def _write_in_place(
        self, step: Any, scalars: Any, tensors: list[Tensor], values: Tensor
    ) -> None:
        step(values.data_ptr(), ctypes.addressof(scalars))
        torch.autograd.graph.increment_version(tensors)
        self._counts.advance()

    def _write_copies(
        self, works: list[Work], places: Tensor, tensors: list[Tensor], copies: list[Tensor]
    ) -> None:
        take_step(works)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.index_copy_(0, places, copy)
        self._counts.advance()


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())

"""Checking a group's tensors and sorting them into batches, once for as long as they stay alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import (
    Form,
    Program,
    Rule,
    check_gradient,
    check_parameter,
    check_shape,
    check_slot_dtype,
    check_slot_shape,
    name_of,
    program_for,
)

from .._runners.addresses import Addresses, Operands, Watch, check_storage, overlap_turns
from .._runners.runner import Mode, Runner, runner_for
from .._runners.shaped import whole_runner
from .._unsupported import Unsupported, unsupported
from . import sharding
from .memory import is_direct, size_in_reals

State = dict[str, Any]


class Entry(NamedTuple):
    """A parameter with a gradient, its complete state, and the rule that applies to it."""

    path: str
    rule: Rule
    param: Tensor
    grad: Tensor
    state: State


ChooseMode = Callable[[Entry, Program], Mode]


class Kind(NamedTuple):
    """What the tensors of a batch share. It sorts DTensors alike on all ranks.

    Attributes:
        distributed: They are DTensors.
        aligned: They can be `Batch.direct`. For DTensors, as far as their placements tell.
        whole: Each tensor is gathered and made contiguous in its turn, as its axes or blocks need.
        step: The number of earlier steps, if the program reads it.
        turn: Parameters that share memory are updated one after the other, as in torch.optim.
    """

    program: Program
    mode: Mode
    device: torch.device
    groups: sharding.Groups
    distributed: bool
    aligned: bool
    whole: bool
    step: int | None
    turn: int

    @property
    def by_size(self) -> bool:
        """Plain operations want equal sizes together. Ranks must agree, whatever their modes."""
        return self.mode == "foreach" or bool(self.groups)


@dataclass(frozen=True)
class Batch:
    """Tensors that one call updates. It knows their places in a list, and holds none of them.

    Attributes:
        direct: The runner takes the tensors as they are, not through `as_rows`.
    """

    kind: Kind
    places: list[int]
    sizes: tuple[int, ...]
    runner: Runner
    direct: bool
    watches: dict[str, Watch]

    def select(
        self, params: list[Tensor], grads: list[Tensor], states: list[Any]
    ) -> Operands | None:
        """The batch's operands, or None if they are no longer as they were checked."""
        if len(self.places) < len(params) or self.kind.by_size:
            params, grads, states = ([x[at] for at in self.places] for x in (params, grads, states))
        try:
            operands = _operands(self.kind.program, params, grads, states)
            for name in self.kind.program.coded:  # Each is an `Int8Slot`, unless it was replaced.
                operands[name] = list(map(attrgetter("codes"), operands[name]))
        except (AttributeError, KeyError, TypeError):
            return None
        for name, tensors in operands.items():  # One by one, while its tensors are in the cache.
            if not self.watches[name].follow(tensors):
                return None
        return operands

    def addresses(self, names: Iterable[str]) -> Addresses | None:
        """Where these operands lay when they were last selected, if their device has addresses."""
        found: Any = {name: self.watches[name].addresses for name in names}
        return None if found["param"] is None else found


def plan(
    entries: Sequence[Entry], choose: ChooseMode, earlier: Sequence[Batch] = ()
) -> list[tuple[Batch, Operands]]:
    """Check every tensor, and return the batches with their operands.

    They take over the runners of like `earlier` batches, with what those have learnt and uploaded.
    """
    places: dict[Kind, list[int]] = {}
    turns = overlap_turns([entry.param for entry in entries])
    for at, (entry, turn) in enumerate(zip(entries, turns, strict=True)):
        places.setdefault(_kind(entry, choose, turn), []).append(at)
    spare = {(batch.kind._replace(step=None), batch.sizes): batch.runner for batch in earlier}
    kinds = sorted(places, key=lambda kind: kind.turn)
    return [_batch(kind, places[kind], entries, spare) for kind in kinds]


def form_of(path: str, param: Tensor) -> Form:
    return Form(tuple(param.shape), 0, path)


def needs_whole(param: Tensor, program: Program) -> bool:
    """See `Kind.whole`."""
    return bool(program.shape or (program.coded and not sharding.holds_whole_blocks(param)))


def check_slots(path: str, param: Tensor, rule: Rule, state: State, program: Program) -> None:
    for name, dtype in program.slots.items():
        slot, what = state[name], f"slot {name!r}"
        if not isinstance(slot, Tensor):
            raise TypeError(f"{what} of {path!r} must be a tensor, got {type(slot).__name__}")
        check_slot_shape(rule, name, path, slot.shape, param.shape)
        check_slot_dtype(name, path, name_of(slot.dtype), dtype)
        if name not in program.axes and sharding.placement(slot) != sharding.placement(param):
            raise ValueError(f"{what} of {path!r} is not sharded as the parameter is")
        _check_device(what, path, slot, param)
        _check_writable(what, path, slot)


def _kind(entry: Entry, choose: ChooseMode, turn: int) -> Kind:
    path, rule, param, grad, state = entry
    dtype, grad_dtype = name_of(param.dtype), name_of(grad.dtype)
    check_parameter(path, dtype)
    _check_writable("the data", path, param)
    with unsupported():
        check_gradient(path, grad_dtype, dtype)
    check_shape("the gradient", path, grad.shape, param.shape)
    _check_device("the gradient", path, grad, param)
    check_storage(f"the gradient of {path!r}", grad)
    program = program_for(rule, dtype, grad_dtype, form_of(path, param))
    check_slots(path, param, rule, state, program)

    mode = choose(entry, program)
    groups, placement = sharding.groups_of(param), sharding.placement(param)
    if (placement is None) != (sharding.placement(grad) is None):
        raise TypeError(f"of {path!r} and its gradient, only one is a DTensor")
    if groups and turn:  # A rank with empty shards would see no turns.
        raise ValueError(f"{path!r} is sharded, and shares its memory with another parameter")
    aligned = (
        sharding.placement(grad) == placement if placement else _is_direct(entry, program, mode)
    )
    whole = needs_whole(param, program)
    step = state["step"] if program.reads("count") else None
    return Kind(program, mode, param.device, groups, bool(placement), aligned, whole, step, turn)


def _is_direct(entry: Entry, program: Program, mode: Mode) -> bool:
    slots = (entry.state[name] for name in program.slots if name not in program.axes)
    return mode in ("fused", "triton") and is_direct([entry.param, entry.grad, *slots])


def _batch(
    kind: Kind, places: list[int], entries: Sequence[Entry], spare: dict[Any, Runner]
) -> tuple[Batch, Operands]:
    if kind.by_size:
        places = sorted(places, key=lambda at: -entries[at].param.numel())
    _, _, params, grads, states = zip(*(entries[at] for at in places), strict=True)
    operands = _operands(kind.program, list(params), list(grads), states)
    sizes = tuple(map(size_in_reals, params))
    runner = spare.pop((kind._replace(step=None), sizes), None)
    runner = runner or runner_for(kind.mode, sizes, kind.device, bool(kind.program.coded))
    for sweep in kind.program.passes:
        runner.prepare(sweep)
    if kind.whole:
        whole_runner(kind.program, kind.mode, kind.device)  # Compiling may fail.
    unseen = places if kind.distributed else ()
    direct = kind.aligned and all(_is_direct(entries[at], kind.program, kind.mode) for at in unseen)
    watches = {name: Watch(tensors) for name, tensors in operands.items()}
    return Batch(kind, places, sizes, runner, direct, watches), operands


def _operands(
    program: Program, params: list[Tensor], grads: list[Tensor], states: Sequence[State]
) -> Operands:
    slots = {name: list(map(itemgetter(name), states)) for name in program.slots}
    return {"param": params, "grad": grads, **slots}


def _check_device(what: str, path: str, tensor: Tensor, param: Tensor) -> None:
    if tensor.device != param.device:
        raise ValueError(
            f"{what} of {path!r} is on {tensor.device}, but the parameter is on {param.device}"
        )


def _check_writable(what: str, path: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise Unsupported(f"{what} of {path!r} has the layout {tensor.layout}; it must be dense")
    check_storage(f"{what} of {path!r}", tensor)
    repeats = (n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and any(repeats):
        raise ValueError(f"{what} of {path!r} is expanded, so its elements share memory: clone it")

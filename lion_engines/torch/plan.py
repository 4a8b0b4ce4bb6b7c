"""Checking a group's tensors and sorting them into batches, once for as long as they stay alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import (
    Form,
    KernelSchedule,
    Layout,
    Program,
    Rule,
    Shard,
    check_gradient,
    check_parameter,
    check_shape,
    check_slot_dtype,
    check_slot_shape,
    name_of,
    norm_schedule,
    program_for,
    waves,
)

from . import sharding
from .memory import is_direct, size_in_reals
from .runners.addresses import Addresses, Operands, Watch, check_storage, overlap_turns
from .runners.choice import Mode, runner_for, target_of
from .runners.runner import Runner
from .unsupported import Unsupported, unsupported

State = dict[str, Any]


class Entry(NamedTuple):
    """A parameter with a gradient, its complete state, and the rule that applies to it."""

    path: str
    rule: Rule
    param: Tensor
    grad: Tensor
    state: State
    output_axis: int = 0


ChooseMode = Callable[[Entry, Program], Mode]


class Kind(NamedTuple):
    """What the tensors of a batch share. It sorts DTensors alike on all ranks.

    Attributes:
        distributed: They are DTensors.
        aligned: They can be `Batch.direct`. For DTensors, as far as their placements tell.
        gathered: Every rank gathers each tensor, takes the same step, and keeps its part.
        step: The number of earlier steps, if the program reads it.
        turn: Parameters that share memory are updated one after the other, as in torch.optim.
    """

    program: Program
    schedule: KernelSchedule
    mode: Mode
    device: torch.device
    groups: sharding.Groups
    distributed: bool
    aligned: bool
    gathered: bool
    step: int | None
    turn: int

    @property
    def row_major(self) -> bool:
        """Whether the order of the elements matters."""
        return bool(self.schedule.rank or self.program.coded)

    @property
    def by_size(self) -> bool:
        """Plain operations and libraries want equal sizes together. Ranks must agree."""
        return self.mode == "foreach" or bool(self.groups or self.schedule.rank)


class Runners(NamedTuple):
    """Those of a batch: one for each of its waves, and one for the global norm if it reads that."""

    waves: list[tuple[slice, Runner]]
    norm: Runner | None


@dataclass(frozen=True)
class Batch:
    """Tensors that one call updates. It knows their places in a list, and holds none of them.

    Attributes:
        direct: The runners take the tensors as they are, not through `as_rows`.
    """

    kind: Kind
    places: list[int]
    shapes: tuple[Any, ...]
    runners: Runners
    direct: bool
    watches: dict[str, Watch]

    def select(
        self, params: list[Tensor], grads: list[Tensor], states: list[Any], wrapped: bool = True
    ) -> Operands | None:
        """The batch's operands, or None if they are no longer as they were checked."""
        if len(self.places) < len(params) or self.kind.by_size:
            params, grads, states = ([x[at] for at in self.places] for x in (params, grads, states))
        try:
            operands = _operands(self.kind.program, params, grads, states)
            for name in self.kind.program.coded if wrapped else ():  # Each is an `Int8Slot`.
                operands[name] = list(map(attrgetter("codes"), operands[name]))
        except (AttributeError, KeyError, TypeError):
            return None
        for name, tensors in operands.items():  # One by one, while its tensors are in the cache.
            if not self.watches[name].follow(tensors):
                return None
        return operands

    def addresses(self) -> Addresses | None:
        """Where the operands lay when they were last selected, if their device has addresses."""
        found: Any = {name: watch.addresses for name, watch in self.watches.items()}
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
    spare = {(batch.kind._replace(step=None), batch.shapes): batch.runners for batch in earlier}
    kinds = sorted(places, key=lambda kind: kind.turn)
    return [_batch(kind, places[kind], entries, spare) for kind in kinds]


def replanned(
    batches: Sequence[Batch],
    params: list[Tensor],
    grads: list[Tensor],
    states: list[Any],
    wrapped: bool = True,
) -> list[tuple[Batch, Operands]] | None:
    """What `plan` would return, if all tensors are as they were when it made these batches."""
    planned = []
    for batch in batches:
        operands = batch.select(params, grads, states, wrapped)
        if operands is None:
            return None
        planned.append((batch, operands))
    if any(batch.watches["param"].has_moved for batch in batches):
        turns = overlap_turns(params)
        if any(turns[at] != batch.kind.turn for batch in batches for at in batch.places):
            return None
    return planned


def form_of(path: str, param: Tensor, output_axis: int = 0) -> Form:
    return Form(tuple(param.shape), output_axis, path)


def split_of(param: Tensor, program: Program) -> tuple[int, ...] | None:
    """The axes of `Program.schedule` along which ranks step their shards. None if they cannot."""
    if not sharding.groups_of(param):
        return ()
    if program.coded and not sharding.holds_whole_blocks(param):
        return None
    if not program.shape:
        return (0,)
    cuts = sharding.cuts_of(param)
    return tuple(sorted(cuts)) if cuts and program.is_shardable else None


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
    path, rule, param, grad, state, output_axis = entry
    dtype, grad_dtype = name_of(param.dtype), name_of(grad.dtype)
    check_parameter(path, dtype)
    _check_writable("the data", path, param)
    with unsupported():
        check_gradient(path, grad_dtype, dtype)
    check_shape("the gradient", path, grad.shape, param.shape)
    _check_device("the gradient", path, grad, param)
    check_storage(f"the gradient of {path!r}", grad)
    program = program_for(rule, dtype, grad_dtype, form_of(path, param, output_axis))
    check_slots(path, param, rule, state, program)

    mode = choose(entry, program)
    groups, placement = sharding.groups_of(param), sharding.placement(param)
    if (placement is None) != (sharding.placement(grad) is None):
        raise TypeError(f"of {path!r} and its gradient, only one is a DTensor")
    if groups and turn:  # A rank with empty shards would see no turns.
        raise ValueError(f"{path!r} is sharded, and shares its memory with another parameter")
    split = split_of(param, program)
    if placement:
        is_alike = sharding.placement(grad) == placement
        _check_shards(entry, program, is_alike, bool(split and program.shape))
        aligned = is_alike and split is not None
    else:
        aligned = _is_direct(entry, program, mode)
    schedule = program.schedule(target_of(mode, param.device, program.multiplies), split or ())
    step = state["step"] if program.reads("count") else None
    where = param.device, groups, bool(placement), aligned, split is None
    return Kind(program.generic, schedule, mode, *where, step, turn)


def _is_direct(entry: Entry, program: Program, mode: Mode) -> bool:
    full = [entry.state[name] for name in program.slots if name not in program.axes]
    small = [entry.state[name] for name in program.axes]
    row_major = bool(program.coded or program.outputs["param"].shape)
    return mode in ("fused", "triton") and is_direct(
        [entry.param, entry.grad, *full], small, row_major
    )


def _batch(
    kind: Kind, places: list[int], entries: Sequence[Entry], spare: dict[Any, Runners]
) -> tuple[Batch, Operands]:
    if kind.by_size:
        places = sorted(
            places, key=lambda at: (-entries[at].param.numel(), entries[at].param.shape)
        )
    _, _, params, grads, states, _ = zip(*(entries[at] for at in places), strict=True)
    operands = _operands(kind.program, list(params), list(grads), states)
    shapes = tuple((x.shape, sharding.placement(x)) for x in params)
    runners = spare.pop((kind._replace(step=None), shapes), None) or _runners(kind, params)
    unseen = places if kind.distributed else ()
    direct = kind.aligned and all(_is_direct(entries[at], kind.program, kind.mode) for at in unseen)
    watches = {name: Watch(tensors) for name, tensors in operands.items()}
    return Batch(kind, places, shapes, runners, direct, watches), operands


def _runners(kind: Kind, params: Sequence[Tensor]) -> Runners:
    schedule, program = kind.schedule, kind.program
    rows = [Shard.whole((size_in_reals(sharding.local(x)),)) for x in params]
    if schedule.rank:
        shards = [sharding.shard_of(x) if schedule.split else Shard.whole(x.shape) for x in params]
    else:
        shards = [Shard.whole((size_in_reals(x),)) for x in params] if kind.gathered else rows
    is_cached = bool(schedule.rank) and kind.device.type == "cpu"
    is_copied = kind.gathered or (kind.row_major and not all(x.is_contiguous() for x in params))
    parts = waves(
        schedule, [x.shape for x in shards], not schedule.split and (is_cached or is_copied)
    )
    layout = cache(partial(Layout, schedule))
    found = [(x, runner_for(kind.mode, layout(tuple(shards[x])), kind.device)) for x in parts]
    if not program.reads("grad_norm"):
        return Runners(found, None)
    norm = norm_schedule(program.grad_dtype, program.work, speculate=kind.mode == "fused")
    return Runners(found, runner_for(kind.mode, Layout(norm, rows), kind.device))


def _operands(
    program: Program, params: list[Tensor], grads: list[Tensor], states: Sequence[State]
) -> Operands:
    slots = {name: list(map(itemgetter(name), states)) for name in program.slots}
    return {"param": params, "grad": grads, **slots}


def _check_shards(entry: Entry, program: Program, with_grad: bool, is_placed: bool) -> None:
    """A kernel would run past the end of a shorter one."""
    held = tuple(sharding.local(entry.param).shape)
    tensors = {name: entry.state[name] for name in program.slots if name not in program.axes}
    for name, x in ({"grad": entry.grad, **tensors} if with_grad else tensors).items():
        if (own := tuple(sharding.local(x).shape)) != held:
            raise ValueError(f"this rank holds {held} of a parameter, but {own} of its {name!r}")
    if is_placed and (due := sharding.shard_of(entry.param).sizes) != held:
        raise ValueError(f"this rank holds {held} of {entry.path!r}, but its placements say {due}")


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

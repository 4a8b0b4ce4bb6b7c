"""Sorting checked tensors into batches, once for as long as they stay alike."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import KernelSchedule, Layout, Program, Round, Shard, waves
from lion_core._util.dtypes import name_of, to_numpy

from . import sharding
from .checks import Entry, check_shards, checked_program
from .memory import is_direct, size_in_reals
from .runners.addresses import Watch, overlap_turns, plain_form
from .runners.choice import Mode, runner_for, target_of
from .runners.runner import Runner

ChooseMode = Callable[[Entry, Program], Mode]


class Kind(NamedTuple):
    """What the tensors of a batch share. It sorts DTensors alike on all ranks.

    Attributes:
        distributed: They are DTensors.
        aligned: They can be `Batch.direct`. For DTensors, as far as their placements tell.
        gathered: Every rank gathers each tensor, takes the same step, and keeps its part.
        owned: Each matrix is orthogonalised by one rank. The schedule is the stage after that.
        scalars: What they all have in common, unless one call takes a set of scalars for each.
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
    owned: bool
    sparse: bool
    by_rows: bool
    scalars: Hashable
    turn: int

    @property
    def row_major(self) -> bool:
        """Whether the order of the elements matters."""
        return bool(self.schedule.rank or self.program.coded)

    def gathers_for(self, totals: Round) -> bool:
        """Whether a round needs whole tensors, to decode the blocks of an 8-bit slot."""
        return self.gathered and any(name in self.program.coded for name in totals.operands)

    @property
    def by_size(self) -> bool:
        """Plain operations and libraries want equal sizes together. Ranks must agree."""
        return self.mode == "foreach" or bool(self.groups or self.schedule.rank)


class Runners(NamedTuple):
    """Those of a batch: one for each of its waves, and those of its program's rounds.

    Attributes:
        rounds: From a round's number, and whether the model is vast, which no batch knows alone.
        staged: For a batch that is `owned`, those of its earlier stages, as they are first needed.
    """

    waves: list[tuple[slice, Runner]]
    rounds: Callable[[int, bool], Runner]
    staged: dict[Any, Any]


class Selected(NamedTuple):
    """A batch's tensors in one step. `written` has the parameters, and then each slot's tensors."""

    written: list[Tensor]
    grads: Sequence[Tensor]


class Batch:
    """Tensors that one call updates. It knows their places in a list, and holds none of them.

    Attributes:
        leaders: The place of one tensor for each set of scalars that the runners take.
        direct: The runners take the tensors as they are, not through `as_rows`.
        names: The operands that a step writes.
        path: That of the first tensor.
        key: All that its runners depend on.
        elements: Those of its parameters, on all ranks.
    """

    def __init__(
        self, kind: Kind, places: list[int], entries: Sequence[Entry], spare: dict[Any, Runners]
    ) -> None:
        """It takes its runners out of the `spare` ones, if they are there."""
        if kind.by_size:
            places.sort(key=lambda at: (-entries[at].param.numel(), entries[at].param.shape))
        program, own = kind.program, [entries[at] for at in places]
        self.kind, self.places, self.names = kind, places, ("param", *program.slots)
        self.path = own[0].path
        self._is_all = places == list(range(len(entries)))

        shared = [_scalars_of(entry, program) for entry in own]
        leaders = dict(zip(shared, places, strict=True))
        numbers = {key: number for number, key in enumerate(leaders)}
        self.leaders, sets = list(leaders.values()), tuple(numbers[key] for key in shared)
        params = [entry.param for entry in own]
        shapes = tuple((x.shape, sharding.placement(x)) for x in params)
        self.elements = sum(map(size_in_reals, params))
        self.key = kind._replace(scalars=None), shapes, sets
        self.runners = spare.pop(self.key) if self.key in spare else _runners(kind, params, sets)

        unseen = own if kind.distributed else ()
        self.direct = kind.aligned and all(_is_direct(x, program, kind.mode) for x in unseen)
        written, grads = self.first(entries)
        self.written, self.grads = Watch(self.names, written), Watch(["grad"], grads)

    def first(self, entries: Sequence[Entry]) -> Selected:
        """The tensors that it was planned for."""
        own = [entries[at] for at in self.places]
        slots = [entry.state[name] for name in self.kind.program.slots for entry in own]
        return Selected([entry.param for entry in own] + slots, [entry.grad for entry in own])

    def select(
        self, params: list[Tensor], grads: list[Tensor], states: list[Any], wrapped: bool
    ) -> Selected | None:
        """Its tensors, or None if they are no longer as they were checked.

        If `wrapped`, the 8-bit slots are `Int8Slot`s, unless a script has replaced them.
        """
        program = self.kind.program
        if not self._is_all:
            params, grads = [params[at] for at in self.places], [grads[at] for at in self.places]
            states = states and [states[at] for at in self.places]
        written = params[:]
        try:
            for name in program.slots:
                slots = map(itemgetter(name), states)
                written += [x.codes for x in slots] if wrapped and name in program.coded else slots
        except (AttributeError, KeyError, TypeError):
            return None
        is_alike = self.written.follow(written) and self.grads.follow(grads)
        return Selected(written, grads) if is_alike else None


Planned = list[tuple[Batch, Selected]]


def plan(entries: Sequence[Entry], choose: ChooseMode, earlier: Sequence[Batch] = ()) -> Planned:
    """Check every tensor, and return the batches with their tensors.

    They take over the runners of like `earlier` batches, with what those have learnt and uploaded.
    """
    places: dict[Kind, list[int]] = {}
    turns = overlap_turns([entry.param for entry in entries])
    alike: dict[
        Hashable, list[int]
    ] = {}  # A model repeats its shapes, and the checks take a while.
    for at, (entry, turn) in enumerate(zip(entries, turns, strict=True)):
        if (outline := _outline(entry, turn) or at) not in alike:
            alike[outline] = places.setdefault(_kind(entry, choose, turn), [])
        alike[outline].append(at)
    spare = {batch.key: batch.runners for batch in earlier}
    kinds = sorted(places, key=lambda kind: kind.turn)
    batches = [Batch(kind, places[kind], entries, spare) for kind in kinds]
    return [(batch, batch.first(entries)) for batch in batches]


def replanned(
    batches: Sequence[Batch],
    params: list[Tensor],
    grads: list[Tensor],
    states: list[Any],
    wrapped: bool = True,
) -> Planned | None:
    """What `plan` would return, if all tensors are as they were when it made these batches."""
    planned, has_moved = [], False
    for batch in batches:
        selected = batch.select(params, grads, states, wrapped)
        if selected is None:
            return None
        planned.append((batch, selected))
        has_moved |= batch.written.has_moved
    if has_moved:
        turns = overlap_turns(params)
        if any(turns[at] != batch.kind.turn for batch in batches for at in batch.places):
            return None
    return planned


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


def _outline(entry: Entry, turn: int) -> Hashable:
    """All that `_kind` looks at, if the tensors are ordinary ones with all their memory."""
    slots = [x for name, x in entry.state.items() if name != "step"]
    forms = tuple(map(plain_form, (entry.param, entry.grad, *slots)))
    about = id(entry.rule), turn, entry.state["step"], tuple(entry.state), entry[5:]
    return all(forms) and (about, forms)


def _kind(entry: Entry, choose: ChooseMode, turn: int) -> Kind:
    path, param, grad, program = entry.path, entry.param, entry.grad, checked_program(entry)
    mode = choose(entry, program)
    groups, placement = sharding.groups_of(param), sharding.placement(param)
    if (placement is None) != (sharding.placement(grad) is None):
        raise TypeError(f"of {path!r} and its gradient, only one is a DTensor")
    if groups and turn:  # A rank with empty shards would see no turns.
        raise ValueError(f"{path!r} is sharded, and shares its memory with another parameter")
    split, staged = split_of(param, program), program
    if split is None and (stages := program.stages):
        after = stages.after.of_shape(program.shape)
        if stages.before.of_shape(program.shape).is_shardable:
            split = split_of(param, after)
            staged = after if split else program
    if placement:
        is_alike = sharding.placement(grad) == placement
        check_shards(entry, program, is_alike, bool(split and program.shape))
        aligned = is_alike and split is not None and staged is program
    else:
        aligned = _is_direct(entry, program, mode)
    schedule = staged.schedule(target_of(mode, param.device, staged.multiplies), split or ())
    # Ranks may differ in their mode, but those that exchange anything must have the same batches.
    exchanges = groups and (program.totals or split is None or not program.is_elementwise)
    is_joined = mode in ("fused", "triton") and not exchanges
    scalars = id(param) if entry.by_rows else None if is_joined else _scalars_of(entry, program)
    where = param.device, groups, bool(placement), aligned, split is None, staged is not program
    return Kind(
        program.generic, schedule, mode, *where, grad.is_sparse, entry.by_rows, scalars, turn
    )


def _scalars_of(entry: Entry, program: Program) -> Hashable:
    """Equal for tensors whose steps have the same."""
    return entry.group, program.reads("count") and entry.state["step"]


def _is_direct(entry: Entry, program: Program, mode: Mode) -> bool:
    full = [entry.state[name] for name in program.slots if name not in program.axes]
    small = [entry.state[name] for name in program.axes]
    row_major = bool(program.coded or program.outputs["param"].shape)
    return (
        mode in ("fused", "triton")
        and all(name_of(x.dtype) == program.work and x.device == entry.param.device for x in small)
        and is_direct([entry.param, entry.grad, *full], small, row_major)
    )


def _runners(kind: Kind, params: Sequence[Tensor], sets: Sequence[int]) -> Runners:
    """`sets` has the number of each tensor's set of scalars."""
    schedule, program = kind.schedule, kind.program
    rows = [Shard.whole((size_in_reals(sharding.local(x)),)) for x in params]
    wholes = [Shard.whole((size_in_reals(x),)) for x in params]
    if schedule.rank:
        shards = [sharding.shard_of(x) if schedule.split else Shard.whole(x.shape) for x in params]
    else:
        shards = wholes if kind.gathered else rows
    is_cached = bool(schedule.rank) and kind.device.type == "cpu"
    is_copied = kind.gathered or (kind.row_major and not all(x.is_contiguous() for x in params))
    parts = waves(
        schedule, [x.shape for x in shards], not schedule.split and (is_cached or is_copied)
    )
    size = len(program.scalars.outputs) * to_numpy(program.work).itemsize
    layout, starts = cache(partial(Layout, schedule)), tuple(size * number for number in sets)
    layouts = ((x, layout(tuple(shards[x]), scalars=starts[x])) for x in parts)
    found = [(x, runner_for(kind.mode, own, kind.device)) for x, own in layouts]

    @cache
    def rounds(number: int, is_vast: bool) -> Runner:
        is_whole = kind.gathers_for(own := program.rounds[number])
        split = (0,) if kind.groups and not is_whole else ()
        cut = own.schedule(kind.mode == "fused", split, is_vast)
        sets_of = [len(own.scalars.outputs) * to_numpy(own.work).itemsize * at for at in sets]
        measured = Layout(cut, wholes if is_whole else rows, scalars=sets_of)
        return runner_for(kind.mode, measured, kind.device)

    return Runners(found, rounds, {})

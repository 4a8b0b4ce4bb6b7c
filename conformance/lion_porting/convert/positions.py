"""Which tensor each position of an optimizer's state belongs to. It takes only a sole answer."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from lion_core._util.lists import listed

Shape = tuple[int, ...]
#: The shape at each position of a group, or None where there is no state to show it.
Group = Sequence[Shape | None]
#: Where a tensor stands in its model. Of two parts, only numbers say which comes first.
Place = tuple[int | str, ...]

_MAX_STATES = 256
#: What DDP, torch.compile, FSDP and PEFT add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module|modules_to_save|default)\."
    r"|(?<=lora_magnitude_vector)\.default\.weight$|\.default$"
)


class Undecided(ValueError):
    """The names cannot be recovered."""


def by_shape(shapes: Mapping[str, Shape], groups: Sequence[Group]) -> list[list[str]]:
    """Each group's names, where each position's shape is that of one tensor alone.

    Positions without a shape must have no state, so that it does not matter which is which.
    """
    holders, wanted = defaultdict(list), Counter(x for group in groups for x in group)
    for name, own in shapes.items():
        holders[own if own in wanted else None].append(name)
    for shape, times in wanted.items():
        if len(holders[shape]) < times:
            raise Undecided("the weights do not have its shapes")
        if shape is not None and len(holders[shape]) > 1:
            raise Undecided(f"{listed(holders[shape])} have one shape")
    if None in wanted and (len(holders[None]) > wanted[None] or sum(None in x for x in groups) > 1):
        raise Undecided(
            f"it does not show whether, or in which group, {listed(holders[None])} train"
        )
    return [[holders[shape].pop(0) for shape in group] for group in groups]


def in_order(
    shapes: Mapping[str, Shape], groups: Sequence[Group], undecayed: Collection[str] = ()
) -> list[list[str]]:
    """Each group's names, where groups keep the order of `shapes` and may leave some out.

    Args:
        undecayed: Names that a trainer keeps out of its first group. They only break a tie.
    """
    found = _assignments(shapes, groups, ())
    if undecayed and (found is None or len(found) > 1):
        found = _assignments(shapes, groups, undecayed) or found
    if found is None:
        raise Undecided("too many of its tensors have equal shapes")
    if not found:
        raise Undecided("the weights, in their order, do not have its shapes")
    if len(found) > 1:
        open_ = [name for name in shapes if found[0].get(name) != found[1].get(name)]
        raise Undecided(f"shapes do not show whether, or in which group, {listed(open_)} train")
    return [[name for name in shapes if found[0].get(name) == at] for at in range(len(groups))]


def _assignments(
    shapes: Mapping[str, Shape], groups: Sequence[Group], undecayed: Collection[str]
) -> list[dict[str, int]] | None:
    """Up to two ways to give names their groups, or None if there are too many to follow."""
    places: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, group in enumerate(groups):
        for at, own in enumerate(group):
            places[own][number].append(at)
    left, total = Counter(shapes.values()), sum(map(len, groups))
    # For the positions filled so far in each group, the choices that lead there, as linked lists.
    states: dict[tuple[int, ...], list[Any]] = {(0,) * len(groups): [None]}
    for done, (name, shape) in enumerate(shapes.items(), 1):
        left[shape] -= 1
        following: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        for state, trails in states.items():
            options = [(state, trails)]
            for number, at in enumerate(state):
                fits = at < len(groups[number]) and groups[number][at] in (shape, None)
                if fits and (number or name not in undecayed):
                    moved = (*state[:number], at + 1, *state[number + 1 :])
                    options.append((moved, [(name, number, trail) for trail in trails]))
            for new, longer in options:
                needed = sum(len(x) - bisect_left(x, new[g]) for g, x in places[shape].items())
                if needed <= left[shape] and total - sum(new) <= len(shapes) - done:
                    following[new] = [*following[new], *longer][:2]
            if len(following) > _MAX_STATES:
                return None
        states = following
    return [_unlinked(trail) for trail in states.get(tuple(map(len, groups)), [])]


def _unlinked(trail: Any) -> dict[str, int]:
    found = {}
    while trail:
        name, found[name], trail = trail
    return found


def by_place(shapes: Mapping[str, Shape], places: Mapping[str, Place], group: Group) -> list[str]:
    """The names of a group that has all of these tensors, where their order is known in part."""
    if Counter(shapes.values()) != Counter(group):
        raise Undecided("the trainable weights do not have its shapes")
    queues: dict[Any, list[str]] = defaultdict(list)
    for name in sorted(shapes, key=lambda name: sortable(places[name])):
        queues[shapes[name]].append(name)
    for a, b in (pair for queue in queues.values() for pair in pairwise(queue)):
        if not _are_ordered(places[a], places[b]):
            raise Undecided(f"{a!r} and {b!r} have one shape, and their order is not saved")
    turns = {shape: iter(queue) for shape, queue in queues.items()}
    return [next(turns[shape]) for shape in group]


def by_places(
    shapes: Mapping[str, Shape],
    places: Mapping[str, Place],
    groups: Sequence[Group],
    undecayed: Collection[str] | None = None,
) -> list[list[str]]:
    """As `in_order`, where the order is known in part.

    Args:
        undecayed: The names in the second of a trainer's two groups.
    """
    holders = [set(group) for group in groups]
    held = set().union(*holders)
    names = [name for name, shape in shapes.items() if held & {shape, None}]
    names.sort(key=lambda name: sortable(places[name]))
    if all(_are_ordered(places[a], places[b]) for a, b in pairwise(names)):
        return in_order({name: shapes[name] for name in names}, groups, undecayed or ())

    def group_of(name: str) -> int:
        fitting = [at for at, own in enumerate(holders) if shapes[name] in own]
        if len(fitting) != 1 and (undecayed is None or len(groups) != 2):
            raise Undecided(f"shapes do not show in which group {name!r} trains")
        return fitting[0] if len(fitting) == 1 else int(name in (undecayed or ()))

    found = [
        by_place({name: shapes[name] for name in names if group_of(name) == at}, places, group)
        for at, group in enumerate(groups)
    ]
    if not all(is_walk([places[name] for name in own]) for own in found):
        raise Undecided("the weights, in their order, do not have its shapes")
    return found


def _are_ordered(a: Place, b: Place) -> bool:
    parts = next((x for x in zip(a, b, strict=False) if x[0] != x[1]), ("",))
    return all(isinstance(part, int) for part in parts)


def is_walk(places: Sequence[Place]) -> bool:
    """Whether each module's tensors lie together, and numbered modules in their order."""
    left: set[Place] = set()
    for a, b in pairwise(places):
        at = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
        if at is not None:
            x, y = a[at], b[at]
            if b[: at + 1] in left or (isinstance(x, int) and isinstance(y, int) and x > y):
                return False
            left.add(a[: at + 1])
    return True


def place_of(name: str) -> Place:
    return tuple(int(part) if part.isdecimal() else part for part in name.split("."))


def sortable(place: Place) -> list[tuple[bool, int | str]]:
    return [(isinstance(part, str), part) for part in place]


def spelled(names: Iterable[str], saved: Collection[str]) -> list[str | None]:
    """As the weights are called in the file, which wrappers and adapters change."""
    spellings = defaultdict(list)
    for name in saved:
        spellings[_WRAPPERS.sub("", name)].append(name)
    found = ([name] if name in saved else spellings[_WRAPPERS.sub("", name)] for name in names)
    return [own[0] if len(own) == 1 else None for own in found]


def resolved(names: Any, saved: Collection[str]) -> list[str]:
    """As `spelled`, where each must be there."""
    found = spelled(checked(names), saved)
    if None in found:
        unknown = [name for name, own in zip(names, found, strict=True) if own is None]
        raise ValueError(f"the weights lack {listed(unknown)}; they are {listed(list(saved))}")
    return checked(found)


def checked(names: Any) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError("names must be a list of parameters' names, or such a list for each group")
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"the names have {listed(twice)} twice")
    return list(names)

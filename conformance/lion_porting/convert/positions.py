"""Which tensor each position of an optimizer's state belongs to. It takes only a sole answer."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from lion_core._util.lists import listed

Shape = tuple[int, ...]
#: The shape at each position of a group, or None where there is no state to show it.
Group = Sequence[Shape | None]
#: Where a tensor stands in its model. Of two parts, only numbers say which comes first.
Place = tuple[int | str, ...]

_MAX_STATES = 256


class Undecided(ValueError):
    """The names cannot be recovered."""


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
        parts = next((x for x in zip(places[a], places[b], strict=False) if x[0] != x[1]), ("",))
        if not all(isinstance(part, int) for part in parts):
            raise Undecided(f"{a!r} and {b!r} have one shape, and their order is not saved")
    turns = {shape: iter(queue) for shape, queue in queues.items()}
    return [next(turns[shape]) for shape in group]


def sortable(place: Place) -> list[tuple[bool, int | str]]:
    return [(isinstance(part, str), part) for part in place]


def resolved(names: Any, saved: Collection[str]) -> list[str]:
    """As the weights are called in the file, which wrappers and adapters change."""

    def bare(name: str) -> str:
        return re.sub(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|default)\.", "", name)

    spellings = {bare(name): name for name in saved}
    found = [name if name in saved else spellings.get(bare(name)) for name in checked(names)]
    if None in found:
        unknown = [name for name, own in zip(names, found, strict=True) if own is None]
        raise ValueError(f"the weights lack {listed(unknown)}; they are {listed(list(saved))}")
    return list(map(str, found))


def checked(names: Any) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError("names must be a list of parameters' names, or such a list for each group")
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"the names have {listed(twice)} twice")
    return list(names)

"""Shared slots. Each group has a copy, under the slot's name: a float, or a tensor on a device."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lion_core import Rule
from lion_core._backend import NUMPY, Program, ordered
from lion_core._frontend import SharedSlots
from lion_core._util.dtypes import SUPPORTED, name_of
from lion_engines.torch.step import Work, evaluate

from .groups import Group
from .settings import Settings


def dtypes_in(groups: Sequence[Group]) -> set[str]:
    dtypes = {param.dtype for group in groups for param in group["params"]}
    return {*map(name_of, dtypes)} & {*SUPPORTED}


def start(group: Group, rule: Rule, groups: Sequence[Group]) -> None:
    """Add the slots that it lacks. What has been measured of the model comes from another group."""
    if all(name in group for name in rule._shared):
        return
    slots = SharedSlots(rule, dtypes_in([*groups, group]))
    values = {name: float(x) for name, x in slots.initial(NUMPY, rule._hypers).items()}
    (program,) = slots.programs
    measured = {*program.totals}
    for name, new in [*program.shared.items()] * len(values):  # One may read another.
        if any(x.op == "input" and x.attrs[0] in measured for x in ordered([new])):
            measured.add(name)
    alike = (x for x in groups if x is not group and x.get("rule_id") == rule._id)
    first = next(alike, {})
    values |= {name: float(first[name]) for name in measured & values.keys() & first.keys()}
    group |= {name: x for name, x in values.items() if name not in group}


def advance(
    groups: Iterable[tuple[Group, Settings]], works: Sequence[Work], totals: Mapping[str, Any]
) -> None:
    """After a step, whether or not a group had gradients in it. Most have the same numbers."""
    due: dict[Program, dict[tuple[Any, ...], tuple[dict[str, Any], list[Group]]]] = {}
    for group, settings in groups:
        for program in settings.shared.programs if settings.shared else ():
            numbers = {**settings.hypers, **totals, "lr": group["lr"]}
            numbers["count"] = numbers["index"] = group["updates"]
            for name in program.shared:
                numbers[name] = group[name]
            key = tuple(map(numbers.get, program.advance.inputs))
            due.setdefault(program, {}).setdefault(key, (numbers, []))[1].append(group)
    for program, alike in due.items():
        inputs, members = zip(*alike.values(), strict=True)
        if program.can_advance(inputs[0]):
            for own, values in zip(members, evaluate(program.advance, inputs, works), strict=True):
                for group in own:
                    _assign(group, values)


def _assign(group: Group, values: Mapping[str, Any]) -> None:
    for name, new in values.items():
        old = group[name]
        if type(new) is float or not isinstance(new, Tensor):  # The second test takes a while.
            group[name] = float(new)
        elif isinstance(old, Tensor) and (old.device, old.dtype) == (new.device, new.dtype):
            old.copy_(new)  # A captured graph reads it there.
        else:
            group[name] = new.clone()


def values_of(group: Group, rule: Rule) -> dict[str, Any]:
    """Copies, which a step does not change."""
    held = {name: group[name] for name in rule._shared}
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in held.items()}

"""An optax state, as the parts that hold its slots and counts, and the rule that it follows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from lion_core import SGD, Rule, ScheduleFreeAdamW
from lion_core._define.mismatch import check_slot_names
from lion_core._frontend import (
    Form,
    check_rule_id,
    check_slot_shape,
    hyperparameter_names,
    numbers_in,
    program_for,
    resolve,
)
from lion_core._util.checks import live
from lion_core._util.dtypes import COMPLEX, to_numpy, working
from lion_core._util.lazy import Stored
from lion_porting.snapshot import Reading


class Part(NamedTuple):
    """One of the named tuples in a state.

    Attributes:
        role: Whose it is. Where one of optax's has both, a count is for its slots' correction.
        slots: By our name or optax's field, and then by the parameter's path.
        shared: Likewise, the shared slots. Ours have their part's prefix.
        pending: The gradients that `optax.MultiSteps` has accumulated.
    """

    role: Literal["ours", "slots", "schedule", "rounding"]
    count: int | None  # type: ignore[assignment]  # It hides `tuple.count`.
    slots: Mapping[str, Mapping[str, Stored]] = {}
    pending: int = 0
    shared: Mapping[str, Stored] = {}


def count_of(parts: Sequence[Part]) -> int | None:
    """The index of the schedule, which optax keeps apart from the count of bias correction."""
    for roles in (["ours"], ["schedule"], ["slots", "rounding"]):
        if counts := [x.count for x in parts if x.role in roles and x.count is not None]:
            return max(counts)
    return None


def check_between_updates(parts: Iterable[Part]) -> None:
    if pending := max((part.pending for part in parts), default=0):
        raise ValueError(
            f"MultiSteps has accumulated {pending} gradients: save right after an update"
        )


def check_origin(rule: Rule, ids: Sequence[int]) -> None:
    """Only our states have an id. optax's own do not say what was computed."""
    for number in ids:
        check_rule_id(rule, number)
    if not ids and any(own.like != "optax" for own in rules_in(rule)):
        raise ValueError(
            "the state is optax's own, and does not say which formula made it: describe the "
            f'optimizer with a rule that has like="optax", got {rule}'
        )


def decode(
    divisions: Sequence[tuple[Rule, Sequence[Part]]],
    weights: Mapping[str, Stored],
    count: int | None,
) -> dict[str, Reading]:
    """The trained tensors, from each rule and the parts that follow it."""
    held = [_by_path(parts) for _, parts in divisions]
    claimed = {path for slots in held for path in slots}
    if strays := sorted(claimed - weights.keys()):
        raise ValueError(f"the state has slots for {strays[0]!r}, which params lacks")
    found = {}
    for (rule, parts), slots in zip(divisions, held, strict=True):
        # A tensor without slots is not trained, unless it needs none, as under plain SGD.
        shapes = {
            path: x.shape
            for path, x in weights.items()
            if path in slots
            or (path not in claimed and not (slots and _needs_slots(rule, path, x)))
        }
        rules = resolve(rule, [*shapes], [*shapes.values()])
        ours = any(part.role == "ours" for part in parts)
        for path, own in zip(shapes, rules, strict=True):
            if path in found:
                raise ValueError(f"two rules share the path {path!r}")
            if not ours and weights[path].dtype.name in COMPLEX and not isinstance(own, SGD):
                raise TypeError(
                    f"{path!r} is complex: optax takes its modulus, where a rule sees two reals"
                )
            found[path] = _reading(own, path, weights[path], slots.get(path, {}), parts, count)
    return found


def signed(array: Any, rule: Rule, slot: str, part: Part) -> Any:
    """From the part's sign to ours, or back. 8-bit codes always have ours.

    optax applies the lr together with the minus sign, so a buffer that has one has both.
    """
    has_lr = slot == "momentum_buffer" and getattr(rule._alone(), "lr_in_buffer", False)
    if part.role == "ours" or not has_lr or array.dtype == np.int8:
        return array
    if isinstance(array, Stored):
        return replace(array, read=lambda: np.asarray(-array.read()))
    return -array


def moved(rule: Rule, injected: Mapping[str, Any]) -> dict[str, tuple[str, float]]:
    """The numbers of `inject_hyperparams` that are not just the rule's own, rounded.

    By argument, the name in `rule._hypers` and the number.
    """
    numbers, names = rule._hypers, hyperparameter_names(rule)
    arrays = {key: (names.get(key, key), np.asarray(x)) for key, x in injected.items()}
    return {
        argument: (name, float(array))
        for argument, (name, array) in arrays.items()
        if name in numbers and array.dtype.type(numbers[name]) != array
    }


def with_injected(rule: Rule, injected: Mapping[str, Any]) -> Rule:
    numbers = {name: live(x) for name, x in moved(rule, injected).values()}
    settings = {}
    for name in rule._settings():
        if numbers.keys() & (usual := numbers_in(name, getattr(rule, name))):
            own = [numbers.get(key, x) for key, x in usual.items()]
            settings[name] = own if isinstance(getattr(rule, name), tuple) else own[0]
    return rule.replace(**settings)


def warms_up(rule: Rule) -> bool:
    """optax makes a schedule of Schedule-Free's `warmup_steps`."""
    return bool(getattr(rule, "warmup_steps", 0))


def looking_ahead(rule: Any, lr: Any) -> tuple[Any, dict[str, Any]]:
    """The rule, and any other function of the count that optax makes of the lr's schedule."""
    if callable(lr) and isinstance(rule, ScheduleFreeAdamW) and rule.like == "optax":
        return rule.replace(weight_lr=rule.lr), {"weight_lr": lambda count: lr(count + 1)}
    return rule, {}


def rules_in(rule: Rule) -> list[Rule]:
    return list(rule._parts.values()) or [rule]


def slot_names(rule: Rule) -> dict[str, str]:
    """Ours, by optax's. The shared slots are left out."""
    return {its: slot for slot, its in _fields(rule) if slot not in rule._shared}


def shared_fields(rule: Rule) -> dict[str, str]:
    """optax's names for the shared slots. Several may have one, which may be the count."""
    return {slot: its for slot, its in _fields(rule) if slot in rule._shared}


def _fields(rule: Rule) -> list[tuple[str, str]]:
    family = rule.dialects["optax"]._family() if "optax" in rule.dialects else ()
    return [pair for dialect in family for pair in dialect.slots.items()]


def _shared(rule: Rule, parts: Iterable[Part], dtype: np.dtype) -> dict[str, Stored]:
    """Those of a tensor's rule, each from the first part that has it."""
    found: dict[str, Any] = {}
    fields = shared_fields(rule._alone())
    for part, (slot, key) in product(parts, rule._shared_keys.items()):
        held = {"count": part.count, **part.shared} if part.role == "slots" else part.shared
        if (value := held.get(key, held.get(fields.get(slot, key)))) is not None:
            found.setdefault(slot, value)
    return {slot: Stored((), dtype, partial(np.array, x, dtype)) for slot, x in found.items()}


def _by_path(parts: Iterable[Part]) -> dict[str, dict[str, Part]]:
    found: dict[str, dict[str, Part]] = {}
    for part in parts:
        for field, arrays in part.slots.items():
            for path in arrays:
                if found.setdefault(path, {}).setdefault(field, part) is not part:
                    raise ValueError(f"the state holds slot {field!r} of {path!r} twice")
    return found


def _needs_slots(rule: Rule, path: str, weight: Stored) -> bool:
    own, form = rule._for_tensor(path, len(weight.shape)), Form(weight.shape, -1, path)
    return bool(program_for(own, weight.dtype.name, form=form).slots)


def _reading(
    rule: Rule,
    path: str,
    weight: Stored,
    held: Mapping[str, Part],
    parts: Sequence[Part],
    count: int | None,
) -> Reading:
    needed, slots = rule._slots_of(weight.shape), {}
    for field, part in held.items():
        array = part.slots[field][path]
        slot = field if part.role == "ours" else slot_names(rule._alone()).get(field, field)
        # Adafactor has an array of shape (1,) where it needs no slot.
        if slot in needed or slot == "carry" or array.shape != (1,):
            slots[slot] = signed(array, rule, slot, part)
    if rule._shared:
        slots |= _shared(rule, [*held.values(), *parts], to_numpy(working(weight.dtype.name)))
    check_slot_names(rule, slots.keys() - {"carry"}, needed)
    for slot, array in slots.items():
        check_slot_shape(rule, slot, path, array.shape, weight.shape)
    step = next((part.count for part in held.values() if part.count is not None), count)
    if step is None:  # A buffer still shows that the first step is over.
        step = int(any(np.asarray(slot).any() for slot in slots.values()))
    return Reading(rule, step, weight, slots)

"""A vector as a call of a drop-in module, which has its library's arguments and formula."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

from lion_core import Muon, Rule, ScheduleFreeAdamW
from lion_core._frontend import BUILT_IN, KERAS_CLIPS, kind_and_limit, stock_settings, to_arguments
from lion_core._util.dtypes import COMPLEX, HALF

from ..._common.targets.spelling import parameters, stock_path
from ..vectors import Vector, reference_values

#: For each library, its module of optimizers and ours.
_MODULES = {
    "torch": ("torch.optim", "lion_torch.optim"),
    "keras": ("keras.optimizers", "lion_tf.optimizers"),
    "optax": ("optax", "lion_jax.optax"),
}


class Call(NamedTuple):
    """An optimizer with its arguments, and the reference's run of the rule that they ask for."""

    build: Callable[..., Any]
    vector: Vector


def call_for(vector: Vector, library: str) -> Call | str:
    """With the vector's inputs and those of its settings that the call takes, or else why not."""
    kind, (theirs, ours) = type(vector.rule), _MODULES[library]
    path = stock_path(kind, library) if kind in BUILT_IN.values() else ""
    dtypes = {x.dtype.name for x in vector.stream.params.values()}
    try:
        stock, drop_in = resolve_name(path), resolve_name(path.replace(theirs, ours, 1))
    except (AttributeError, ValueError):  # An older library has fewer.
        stock = drop_in = None
    if drop_in is stock:
        return f"{ours} has no {kind._name}"
    if obstacle := _obstacle(vector, library, dtypes):
        return f"{ours} {obstacle}"
    added = parameters(drop_in).keys() - parameters(stock).keys()
    rule, arguments = kind(like=library, kahan=False), dict[str, Any]()
    for setting in dict.fromkeys(["lr", *vector.rule._arguments()]):
        if setting != "like" and (said := _spelled(vector.rule, setting, library, added)):
            with suppress(ValueError):  # The dialect's other settings may exclude it.
                rule = rule.replace(**{setting: getattr(vector.rule, setting)})
                arguments |= said
    if library == "keras":  # It checks more than a rule does.
        if kind is ScheduleFreeAdamW:  # Its default follows Keras's backend.
            arguments["interpolate"] = vars(rule)["interpolate"]
        try:
            stock(**{name: x for name, x in arguments.items() if name not in added})
        except ValueError as refusal:
            return f"{path} refuses the settings: {refusal}"
    if dtypes & {*HALF} and not rule.slot_dtype:
        rule = rule.replace(slot_dtype=dtypes.pop())  # As the library stores them.
    expected = reference_values(rule, vector.stream, vector.expected)
    return Call(partial(drop_in, **arguments), replace(vector, rule=rule, expected=expected))


def _obstacle(vector: Vector, library: str, dtypes: set[str]) -> str | None:
    """Where the drop-in follows its library in a way that no one rule says."""
    rule = vector.rule
    if rule._scheduled:
        return "takes no Schedule in place of a number"
    if library == "optax" and dtypes & {*COMPLEX}:
        return "leaves complex parameters to optax"
    if isinstance(rule, Muon) and any(x.ndim != 2 for x in vector.stream.params.values()):
        return "orthogonalises only matrices"
    is_by_slot = dtypes & {*HALF} and (len(dtypes) > 1 or isinstance(rule.slot_dtype, tuple))
    has_small_slots = any(slot.axes is not None for slot in rule._all_slots.values())
    if is_by_slot or (has_small_slots and dtypes != {"float32"}):
        return "gives these slots the dtypes that the library does"
    return None


def _spelled(rule: Rule, setting: str, library: str, added: set[str]) -> dict[str, Any]:
    """The arguments that ask for the rule's value of a setting, if there are any."""
    kind, value = type(rule), getattr(rule, setting)
    if setting == "clip" and library == "keras" and value:
        measure, limit = kind_and_limit(value)
        return {KERAS_CLIPS[measure]: limit}
    for choice, asked in kind.dialects[library].options.items():
        if choice == (setting, value):
            return dict(asked)
    if setting == "slot_dtype" and isinstance(value, tuple):
        value = dict(value)
    arguments = to_arguments(kind, library, {setting: value})
    is_taken = setting in ("lr", *stock_settings(kind, library)) or arguments.keys() <= added
    return arguments if is_taken else {}

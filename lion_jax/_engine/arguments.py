"""From optax's arguments, which may be traced or scheduled, to a rule and its transformation."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lion_core import Rule, Schedule, ScheduleFreeAdamW
from lion_core._frontend import (
    OPTAX_SLOT_DTYPES,
    check_rule,
    errors_spelled,
    hyperparameter_names,
    to_settings,
)
from lion_core._util.checks import DEFAULT, finite, slot_dtypes
from lion_core._util.dtypes import COMPLEX, HALF

from .transformation import Transformation
from .trees import TREES
from .unsupported import UnsupportedError

Scalar = float | jax.Array | Schedule
ScalarOrSchedule = Scalar | Callable[[Any], Any]

#: `inject_hyperparams` passes a schedule's value as an array, and rounding may leave it below 0.
_SCHEDULED = ("learning_rate", "weight_decay")
#: Numbers whose default is None.
_OPTIONAL = ("reference_lr", "beta3", "growth_rate", "alpha_warmup", "beta3_warmup", "weight_lr")

#: Stands in a rule for a number that arrives at run time. Every setting accepts it, and as it is
#: not 0, the formula and the slots are the same whatever that number turns out to be.
_PLACEHOLDER = 0.5

_REMEDY = "With optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32"


@dataclass(frozen=True, eq=False)
class Constant:
    """A number that arrives at run time, as a function of the count."""

    value: Any

    def __call__(self, count: Any) -> Any:
        return self.value


def from_rule(
    rule: Rule, *, learning_rate: ScalarOrSchedule | None = None, mask: Any = None
) -> optax.GradientTransformationExtraArgs:
    """The optax transformation that takes the same steps as `rule.step`.

    Args:
        rule: Any rule of `lion_core`.
        learning_rate: A number, a JAX scalar or an optax schedule, in place of the rule's `lr`.
            The rule's own `schedule` multiplies it.
        mask: A tree of booleans, a prefix of one, or a function from the parameters to either.
            Tensors marked False get no weight decay.
    """
    check_rule(rule)
    if learning_rate is None:
        return _pair(Transformation(rule, {}, mask))
    if is_live(learning_rate):
        live = _by_count("learning_rate", learning_rate)
        if _is_known(learning_rate):
            finite("learning_rate", learning_rate)
        return _pair(Transformation(rule, {"lr": live}, mask))
    with errors_spelled(type(rule), "optax"):
        return _pair(Transformation(rule.replace(lr=learning_rate), {}, mask))


def build(kind: type[Rule], arguments: Mapping[str, Any]) -> optax.GradientTransformationExtraArgs:
    """A factory's transformation."""
    return _pair(resolve(kind, arguments))


def resolve(kind: type[Rule], arguments: Mapping[str, Any]) -> Transformation:
    given = {name: value for name, value in arguments.items() if value is not DEFAULT}
    mask = given.pop("mask")
    one_slot = {name: given.pop(name) for name in OPTAX_SLOT_DTYPES if name in given}
    if given.get("momentum", 0) is None:
        given["momentum"] = 0.0
    if given.get("warmup_steps", 0) is None and kind is ScheduleFreeAdamW:
        given["warmup_steps"] = 0
    lr = given.get("learning_rate")
    if callable(lr) and kind is ScheduleFreeAdamW and given.get("like") == "optax":
        given.setdefault("weight_lr", lambda count: lr(count + 1))

    names = {name: name for name in _OPTIONAL} | hyperparameter_names(kind())
    rounded = [name for name in given if name in names and _has_16_bits(given[name])]
    for name in rounded:
        default = kind(like=given.get("like"))._hypers.get(names[name], 0.0)
        given[name] = _unrounded(name, given[name], default)
    live = {name: _by_count(name, x) for name, x in given.items() if name in names and is_live(x)}
    implies_lr = given.get("decay_scale", "lr") != "lr" and given.get("reference_lr") is None
    if "learning_rate" in live and implies_lr and "reference_lr" in kind._settings():
        raise ValueError("decay_scale needs reference_lr when learning_rate is not a Python number")
    known = {name: given[name] for name in live if _is_known(given[name])}
    for name in known.keys() & _SCHEDULED:
        with _declared():
            finite(name, known.pop(name))
    given |= dict.fromkeys(live, _PLACEHOLDER)
    with _declared(), errors_spelled(kind, "optax"):
        try:
            if known:
                kind(**to_settings(kind, "optax", given | known))  # Checks them.
        except ValueError as error:
            raise ValueError(f"{error}. {_REMEDY}") if rounded else error from None
        rule = kind(**to_settings(kind, "optax", given))
    for name, dtype in one_slot.items():
        rule = _with_slot_dtype(rule, name, dtype)
    return Transformation(rule, {names[name]: at for name, at in live.items()}, mask)


@contextmanager
def _declared() -> Iterator[None]:
    """Around the checks of a rule's settings."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UnsupportedError(error) from None


def _pair(transformation: Transformation) -> optax.GradientTransformationExtraArgs:
    return optax.GradientTransformationExtraArgs(transformation.init, transformation.update)


def _with_slot_dtype(rule: Rule, name: str, dtype: Any) -> Rule:
    if dtype is None:
        return rule
    if rule.slot_dtype is not None:
        raise ValueError(f"give either {name} or slot_dtype, which takes a dict by slot")
    dtype, slot = slot_dtypes(name, dtype), OPTAX_SLOT_DTYPES[name]
    return rule.replace(slot_dtype={slot: dtype}) if slot in rule.slots else rule


def is_live(value: Any) -> bool:
    """Any array counts: `inject_hyperparams` may give `init` a concrete one, `update` a tracer."""
    return callable(value) or isinstance(value, jax.Array | np.ndarray)


def _is_known(value: Any) -> bool:
    return not callable(value) and not isinstance(value, jax.core.Tracer)


def _has_16_bits(value: Any) -> bool:
    return is_live(value) and not callable(value) and TREES.dtype_of(value) in HALF


def _unrounded(name: str, value: Any, default: float) -> Any:
    """`inject_hyperparams` rounds numbers to the parameters' dtype, where 0.999 may be 1.

    If that leaves nothing of the default, this puts the default back.
    """
    rounded = float(np.asarray(default, value.dtype))
    if rounded not in (0, 1) or rounded == default or (_is_known(value) and value != rounded):
        return value
    warnings.warn(
        f"{name} has dtype {value.dtype}, which rounds its default {default} to {rounded:g}, so "
        f"{rounded:g} is taken for {default}. {_REMEDY}",
        stacklevel=2,
    )
    if _is_known(value):
        return np.array(default)
    return jnp.where(value == rounded, np.float32(default), value.astype(np.float32))


def _by_count(name: str, value: Any) -> Callable[[Any], Any]:
    if callable(value):
        return lambda count: _scalar(f"the value of the {name} schedule", value(count))
    return Constant(_scalar(name, value))


def _scalar(name: str, value: Any) -> Any:
    dtype = TREES.dtype_of(value)
    if dtype in COMPLEX:
        raise UnsupportedError(f"{name} has dtype {dtype}, but must be real. {_REMEDY}")
    if not dtype.startswith(("float", "bfloat", "int", "uint")):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if np.shape(value) != ():
        raise UnsupportedError(f"{name} must be a scalar, got shape {np.shape(value)}")
    return value.astype(np.float32) if dtype in HALF else value

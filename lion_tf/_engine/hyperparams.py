"""The hyper-parameters in a functional state, which a loop may change."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from lion_core import Rule
from lion_core._util.checks import finite, positive

from .ops import TF
from .tensors import require


@lru_cache
def with_live_decay(rule: Rule) -> Rule:
    """The rule with weight decay in its formula, where a decay of 0 changes no value."""
    return rule if "weight_decay" not in rule._absent else rule._with(weight_decay=1.0)


def hyperparams_of(rule: Rule) -> dict[str, float]:
    """Those that a state holds. A schedule's numbers stay in the rule."""
    return {name: x for name, x in rule._hypers.items() if not name.startswith("schedule_")}


def refilled(rule: Rule, hyperparams: Mapping[str, Any], was_reset: Any) -> dict[str, Any]:
    """Zeroing a state zeroes these too, so they take the rule's values again.

    What the loop has set since is kept: any tensor but 0, and any Python number.
    """
    found = dict(hyperparams)
    for name, own in hyperparams_of(rule).items():
        if name in found and not isinstance(found[name], int | float):
            value = TF.constant(found[name], "float64")
            found[name] = tf.where(was_reset & tf.equal(value, 0), np.float64(own), value)
    return found


def check_hyperparams(rule: Rule, hyperparams: Mapping[str, Any]) -> dict[str, Any]:
    """The hyper-parameters as float64 scalars. Those known before the graph runs are checked."""
    if sorted(hyperparams) != sorted(hyperparams_of(rule)):
        raise ValueError(
            f"the state has the hyperparams {sorted(hyperparams)}, "
            f"but this {rule._name} needs {sorted(hyperparams_of(rule))}"
        )
    left_out = with_live_decay(rule)._absent
    scalars = {}
    for name, value in hyperparams.items():
        known = tf.get_static_value(value)
        if known is not None:
            _check_value(rule, name, known)
        scalars[name] = tf.stop_gradient(TF.constant(value, "float64"))
        if not scalars[name].shape.is_compatible_with(()):
            raise ValueError(f"{name} must be a scalar, got shape {scalars[name].shape}")
        if name in left_out:
            require(
                tf.equal(scalars[name], 0) if known is None else known == 0,
                f"{name} must stay 0: the rule was built without it, so its formula lacks the term",
            )
    return scalars


def _check_value(rule: Rule, name: str, value: Any) -> None:
    if name in ("beta1", "beta2"):
        betas = [value if name == own else 0.0 for own in ("beta1", "beta2")]
        rule._settings()["betas"].check("betas", betas)
    elif name == "lr":
        finite(name, value)
    elif name == "clip_limit":
        positive(name, value)
    else:
        rule._settings()[name].check(name, value)

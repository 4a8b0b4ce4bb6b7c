"""The hyperparameters in a functional state, which a loop may change."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from lion_core import Rule
from lion_core._frontend import BUILT_IN, hyperparameters
from lion_core._util.checks import finite, positive
from lion_engines.tensorflow.ops import TF

from .._backends.tf_tensors import require


@lru_cache
def with_live_decay(rule: Rule) -> Rule:
    """The rule with weight decay in its formula, if we know that a decay of 0 changes no value."""
    left_out = "weight_decay" in rule._absent and rule._name in BUILT_IN
    return rule.replace(weight_decay=1.0) if left_out else rule


def hyperparams_of(rule: Rule) -> dict[str, float]:
    """Those that a state holds. A schedule's numbers stay in the rule."""
    return {name: x for name, x in rule._hypers.items() if name in _checks(rule)}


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
    """The hyperparameters as float64 scalars. Those known before the graph runs are checked."""
    if sorted(hyperparams) != sorted(hyperparams_of(rule)):
        raise ValueError(
            f"the state has the hyperparams {sorted(hyperparams)}, "
            f"but this {rule._name} needs {sorted(hyperparams_of(rule))}"
        )
    left_out = with_live_decay(rule)._absent
    scalars, checks = {}, _checks(rule)
    for name, value in hyperparams.items():
        known = tf.get_static_value(value)
        if known is not None:
            checks[name](known)
        scalars[name] = tf.stop_gradient(TF.constant(value, "float64"))
        if not scalars[name].shape.is_compatible_with(()):
            raise ValueError(f"{name} must be a scalar, got shape {scalars[name].shape}")
        if name in left_out:
            require(
                tf.equal(scalars[name], 0) if known is None else known == 0,
                f"{name} must stay 0: the rule was built without it, so its formula lacks the term",
            )
    return scalars


@lru_cache
def _checks(rule: Rule) -> dict[str, Any]:
    """The check of each hyperparameter's value, which is that of its setting."""
    parts = rule._parts.items()
    checks = {prefix + name: x for prefix, part in parts for name, x in _checks(part).items()}
    for setting, about in rule._settings().items():
        check = getattr(about.check, "given", about.check)
        for at, name in enumerate(hyperparameters(setting, getattr(rule, setting))):
            spelled = setting if name == setting else f"{setting}[{at}]"
            checks[name] = partial(getattr(check, "each", check), spelled)
    return checks | {"lr": partial(finite, "lr"), "clip_limit": partial(positive, "clip_limit")}

"""What a state must say of its rule's settings, for `eval_params` to need nothing else.

Numbers are leaves, so they may be traced, and a checkpoint's structure does not depend on them.
Other settings are JSON in a key, and are left out where they make no difference to `evaluate`.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax.numpy as jnp

from lion_core import Rule
from lion_core._frontend import STORAGE, named, program_for, reads_shapes

from .._state import State

_NUMBERS = "numbers"


def with_settings(state: State, rule: Rule, live: Mapping[str, Any]) -> State:
    if not rule._evaluates:
        return state
    (text, read), hypers = _described(rule), rule._hypers | dict(live)
    numbers = {name: jnp.array(hypers[name], float) for name in (live if read is None else read)}
    settings = ({_NUMBERS: numbers} if numbers else {}) | {text: None}
    return state._trusted((*state[:3], {rule._name: settings}), state._fault)


def settings_in(state: State) -> tuple[Rule, dict[str, Any]] | None:
    """A rule that evaluates as the state's does, and its hyperparameters."""
    ((name, settings),) = state.rule_name.items()
    if not settings:
        return None
    (text,) = settings.keys() - {_NUMBERS}
    rule = named(name)(**({} if text == "defaults" else json.loads(text)))
    return rule, rule._hypers | dict(settings.get(_NUMBERS, {}))


@lru_cache(maxsize=256)
def _described(rule: Rule) -> tuple[str, tuple[str, ...] | None]:
    """The settings as text, and the numbers that it lacks. None if it has all that are not live."""
    kind, swap, read = type(rule), rule._swap(), None
    if not (rule._parts or reads_shapes(swap)):
        with suppress(ValueError):
            plain = kind(**{name: getattr(rule, name) for name in STORAGE})
            own, usual = program_for(swap, "float32"), program_for(plain._swap(), "float32")
            if own.outputs == usual.outputs and not reads_shapes(plain._swap()):
                rule, read = plain, tuple(own.scalars.inputs.keys() & rule._hypers.keys())
    defaults, values = kind._defaults(), rule._to_dict()
    changed = {name: values[name] for name, x in defaults.items() if getattr(rule, name) != x}
    return json.dumps(changed, sort_keys=True) if changed else "defaults", read

"""The parts of an optax transformation that the probes of `identify` do not set off."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn
from unittest.mock import patch

import jax
import jax.numpy as jnp

from lion_core import Rule
from lion_core._frontend import program_for
from lion_core._util.dtypes import HALF
from lion_jax._engine.trees import TREES

from ..identify.probed import SHAPES


def parts(transformation: Any) -> Iterator[str]:
    """Those that are never translated, each in words."""
    params = _ones()
    state = transformation.init(params)
    if _reads_names(transformation):
        yield "a mask or partition that chooses tensors by name"
    if any(str(getattr(leaf, "dtype", "")) in HALF for leaf in jax.tree.leaves(state)):
        yield "a state in 16 bits, as from mu_dtype or accumulator_dtype"
    updates, _ = transformation.update(jax.tree.map(lambda x: x * jnp.nan, params), state, params)
    if not any(jnp.isnan(update).any() for update in jax.tree.leaves(updates)):
        yield "a guard against gradients that are not finite, such as apply_if_finite or zero_nans"


def parts_beyond(transformation: Any, rule: Rule) -> Iterator[str]:
    """Those that it has, and that the rule which fits the probes lacks."""
    params = _ones()
    state = transformation.init(params)
    masked = "MaskedState" in str(jax.tree.structure(state))
    if masked and rule.weight_decay and not rule.no_decay:
        yield "a mask that leaves out none of the probes' tensors"
    program = program_for(rule, "float32")
    if program.is_elementwise and not program.totals:
        updates = jax.jit(lambda *inputs: transformation.update(*inputs)[0])
        with suppress(jax.errors.JAXTypeError):  # It cannot be traced, so it is not optax's own.
            if "stablehlo.reduce(" in updates.lower(params, state, params).as_text():
                yield "a clip or norm that the probes do not reach, such as one on the updates"


def _ones() -> dict[str, jax.Array]:
    return {name: jnp.ones(shape) for name, shape in SHAPES.items()}


def _reads_names(transformation: Any) -> bool:
    path = TREES.path

    def for_messages(keys: Any) -> str:
        """lion_jax names every tensor, and chooses none by that."""
        names = (getattr(key, "key", None) for key in keys)
        return "?" if any(isinstance(x, _Nameless) for x in names) else path(keys)

    try:
        with patch.object(TREES, "path", for_messages):
            transformation.init({_Nameless(): jnp.ones((2, 2))})
    except Exception:  # It runs on named tensors, so whatever fails here needs a name.
        return True
    return False


class _Nameless:
    """A tensor's key that cannot be read."""

    def __eq__(self, other: object) -> NoReturn:
        raise LookupError

    __hash__ = object.__hash__

    def __repr__(self) -> NoReturn:
        raise LookupError

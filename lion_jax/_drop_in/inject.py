"""optax's `inject_hyperparams`, which does not let 16-bit parameters round the caller's numbers."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lion_core._util.dtypes import HALF

from .._engine.trees import TREES


@wraps(optax.inject_hyperparams, ["__doc__"])
def inject_hyperparams(
    inner_factory: Callable[..., optax.GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., optax.GradientTransformationExtraArgs]:
    static_args = static_args if isinstance(static_args, str) else tuple(static_args)
    stock = optax.inject_hyperparams(inner_factory, static_args, hyperparam_dtype)
    if hyperparam_dtype is not None:
        return stock

    @wraps(inner_factory)
    def factory(*args: Any, **kwargs: Any) -> optax.GradientTransformationExtraArgs:
        given = inspect.signature(inner_factory).bind(*args, **kwargs)
        given.apply_defaults()

        @wraps(inner_factory)
        def unrounded(**stored: Any) -> optax.GradientTransformation:
            numbers = {k: _as_given(x, given.arguments.get(k)) for k, x in stored.items()}
            return inner_factory(**numbers)

        return optax.inject_hyperparams(unrounded, static_args)(*args, **kwargs)

    return factory


def _as_given(stored: Any, given: Any) -> Any:
    """The caller's number, while the state holds its rounding. Like a float, it widens nothing."""
    if not isinstance(given, float) or TREES.dtype_of(stored) not in HALF:
        return stored
    wide = jax.lax.convert_element_type(stored, float)
    return jnp.where(stored == np.asarray(given, stored.dtype), given, wide)

"""The wrappers of optax's that would spoil a 16-bit step of ours, mended where they are.

They tell a transformation nothing of what surrounds it, and programs use them from optax itself
around our factories. Without a transformation of ours inside, they compute what they did.
"""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import optax

from lion_core._util.dtypes import HALF

from .._engine import deferral
from .._engine.trees import TREES
from . import chain, storage


def install() -> None:
    """Also under the names that a program has already imported from optax."""
    ours = {"chain": chain.chain, "named_chain": chain.named_chain}
    for name in ("apply_if_finite", "conditionally_mask", "conditionally_transform"):
        ours[name] = _conditional(getattr(optax, name))
    stock = {name: getattr(optax, name) for name in ours}
    for wrapper in ours.values():
        wrapper.__module__ = "optax"  # Where a pickle finds it, with us or without.
    for path, module in list(sys.modules.items()):
        is_private = path.startswith("optax.") and "._" in path
        if type(module) is ModuleType and not is_private:
            names = vars(module)
            names |= {name: x for name, x in ours.items() if names.get(name) is stock[name]}
    optax.MultiSteps.update = storage.keeping_dtypes()(optax.MultiSteps.update)


def _conditional(stock: Callable[..., Any]) -> Any:
    """Each has a `lax.cond` whose other branch returns the gradients, or zeros like them."""

    @wraps(stock)
    def wrapper(inner: Any, *args: Any, **kwargs: Any) -> Any:
        inner = optax.with_extra_args_support(inner)

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            steps, state = inner.update(updates, state, params, **extra)
            grads, found = TREES.present(updates), TREES.present(steps)
            narrow = {k: x.dtype for k, x in grads.items() if TREES.dtype_of(x) in HALF}
            wide = [k for k in narrow if TREES.dtype_of(found.get(k)) == "float32"]
            if wide and deferral.is_active():  # A chain has yet to round them.
                return TREES.replaced(steps, {k: found[k].astype(narrow[k]) for k in wide}), state
            if wide and chain.carries_in(state):
                raise TypeError(
                    f"optax.{stock.__name__} needs updates of the gradients' dtype, but with a "
                    "carry those of 16-bit parameters are float32: pass kahan=False, or give it "
                    "float32 gradients"
                )
            return steps, state

        return stock(optax.GradientTransformationExtraArgs(inner.init, update), *args, **kwargs)

    return wrapper

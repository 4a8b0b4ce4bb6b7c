"""A drop-in's state where optax's fields hold 8-bit codes, which optax would read as numbers.

It has one more member than optax's, so optax's `update` and every loader can tell them apart.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp

from .._checked import Checked, register
from .._engine.codes import REMEDY
from .._engine.trees import TREES
from .._state import State
from .states import is_count


class Seal(State):
    """The `State` at the end of a `CodedState`."""


class CodedState(Checked):
    """The members of optax's state, and then a `Seal`, or a bare count where none is needed."""

    @property
    def _count(self) -> Any:
        return getattr(self[-1], "_count", self[-1])

    def _check(self) -> None:
        super()._check()
        if not has_codes(self):
            raise TypeError(f"the state's int8 codes have been cast or computed with: {REMEDY}")

    def __reduce__(self) -> Any:
        return type(self), (tuple(self),), self._fault and {"_fault": self._fault}


register(Seal)
register(CodedState)


def has_codes(state: Any) -> bool:
    return any(TREES.dtype_of(leaf) == "int8" for leaf in jax.tree.leaves(state))


def sealed(members: Iterable[Any], own: State | None) -> CodedState:
    _tell_flax()
    return CodedState((*members, Seal._trusted(own) if own else jnp.zeros((), "uint32")))


def check(state: Any, expects_codes: bool) -> None:
    """Refuses a state whose codes may have been changed as if they were numbers."""
    if isinstance(state, CodedState):
        state._check()
    elif isinstance(state[-1], Seal) or (
        expects_codes and is_count(state[-1]) and has_codes(state)
    ):
        raise ValueError(
            "this state holds int8 codes, and has been taken apart: "
            "change it as a whole, with jax.tree.map or optax.tree.set"
        )


@cache
def _tell_flax() -> None:
    """flax keeps dtypes, so it may also load a state that has no seal."""
    with suppress(ImportError):
        flax = import_module("flax.serialization")

        def restored(target: CodedState, saved: dict[str, Any]) -> Any:
            if len(saved) == len(target) - 1:
                return flax.from_state_dict(target[:-1], saved)
            return CodedState(flax.from_state_dict(tuple(target), saved))

        flax.register_serialization_state(
            CodedState, lambda state: flax.to_state_dict(tuple(state)), restored
        )

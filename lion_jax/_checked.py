"""States that are looked at whenever a loader or a script rebuilds them.

A compiled step sees no values and cannot raise, and some loaders keep nothing else. So what is
wrong with the values goes into the tree's structure, where `update` finds it while it is traced.
The results of `jit` and its like are not looked at, so no step waits for the device.
"""

import weakref
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from ._engine import codes


class Checked(tuple[Any, ...]):
    """A subclass calls `register`.

    Attributes:
        _fault: Why the state cannot be used, or None.
        _is_result: Whether it has come out of `jit` or its like.
    """

    _fault: str | None = None
    _is_result = False
    _children: list[Any] | None = None

    @classmethod
    def _trusted(cls, children: Iterable[Any], fault: str | None = None) -> Self:
        state = tuple.__new__(cls, children)
        state._fault = fault
        return state

    @classmethod
    def _loaded(cls, children: Iterable[Any]) -> Self:
        state = cls._trusted(children)
        state._fault = state._find_fault()
        return state

    @classmethod
    def _rebuilt(cls, old: "Checked", children: Iterable[Any]) -> Self:
        """With the same count it has been edited, and with another it has been loaded."""
        new = cls._trusted(children, old._fault)
        if new._count is old._count:
            edited, fault = codes.after_edit(tuple(old), tuple(new))
            return cls._trusted(edited, fault or old._fault)
        return new if isinstance(new._count, jax.core.Tracer) else cls._loaded(new)

    @property
    def _count(self) -> Any:
        raise NotImplementedError

    def _find_fault(self) -> str | None:
        return None

    def _check(self) -> None:
        if self._fault:
            raise ValueError(self._fault)


class _Children(list[Any]):
    """Unlike a tuple, it can be referred to weakly."""


class _Origin:
    """A node's static data. Only the fault takes part in comparisons."""

    __slots__ = ("children", "fault", "is_result")

    def __init__(self, fault: str | None = None, is_result: bool = False, children: Any = None):
        self.fault, self.is_result, self.children = fault, is_result, children

    def __eq__(self, other: object) -> bool:
        return self.fault == getattr(other, "fault", None)

    def __hash__(self) -> int:
        return hash(self.fault)

    def __repr__(self) -> str:
        return self.fault or ""

    def __reduce__(self) -> Any:
        return _Origin, (self.fault, self.is_result)


def register(kind: type[Checked]) -> None:
    """Its children have the keys that they would have in a tuple or a named tuple."""
    names = [jax.tree_util.GetAttrKey(name) for name in getattr(kind, "_fields", ())]

    def flatten(state: Any) -> tuple[Any, _Origin]:
        if (children := state._children) is None:
            children = state._children = _Children(state)
        if state._is_result:
            is_result = type(state._count) is not jax.ShapeDtypeStruct
        else:
            is_result = isinstance(state._count, jax.core.Tracer)
        return children, _Origin(state._fault, is_result, weakref.ref(children))

    def with_keys(state: Any) -> tuple[Any, _Origin]:
        children, origin = flatten(state)
        keys = names or map(jax.tree_util.SequenceKey, range(len(state)))
        return list(zip(keys, children, strict=True)), origin

    def unflatten(origin: _Origin | None, children: Any) -> Any:
        origin = origin or _Origin()  # `jax.export` keeps no static data for a named tuple.
        new = kind._trusted(children, origin.fault)
        if old := origin.children and origin.children():
            old = kind._trusted(old, origin.fault)
            if old._count is new._count:
                return kind._rebuilt(old, new)
        # `jit` keeps the structure of a result that is gone, where a loader has its template.
        is_template = old and not isinstance(old._count, jax.core.Tracer)
        if origin.is_result and not is_template and type(new._count) is not np.ndarray:
            new._is_result = True
            return new
        return new if codes.number_in(new._count) is None else kind._loaded(new)

    jax.tree_util.register_pytree_with_keys(kind, with_keys, unflatten, flatten)

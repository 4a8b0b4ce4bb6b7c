"""Keeping 8-bit codes from being taken for numbers, by a loader that casts or by a script."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lion_core._backend import BLOCK, HEADER_BITS
from lion_core._frontend import are_codes

from .trees import TREES, placed_like

REMEDY = "load it with the slot_dtype that it was saved with, then use snapshot and restore"


def number_in(leaf: Any) -> int | None:
    """The value of an array that is one integer, if it can be read now."""
    if not _is_concrete(leaf) or leaf.shape or not jnp.issubdtype(leaf.dtype, jnp.integer):
        return None
    return int(jax.device_get(leaf))


def miscast(slots: Any) -> str | None:
    """What shows that a loader has cast codes to floats, or floats to int8, after some steps.

    Of each slot and dtype it reads one tensor: the smallest that is not all zeros.
    """
    groups = defaultdict(list)
    for keys, leaf in TREES.present(slots).items():
        if _is_concrete(leaf) and leaf.size >= BLOCK and _may_be_codes(leaf.dtype):
            groups[TREES.path(keys[:1]), leaf.dtype == np.int8].append(leaf)
    blank = []
    for (name, is_int8), leaves in groups.items():
        arrays = map(jax.device_get, sorted(leaves, key=np.size))
        array = next(filter(np.any, arrays), None)
        if array is not None and are_codes(array) != is_int8:
            found = "numbers that were cast to int8" if is_int8 else "int8 codes as floats"
            return f"slot {name!r} holds {found}: {REMEDY}"
        blank += [array is None] * is_int8
    if blank and all(blank):
        return f"the int8 slots hold only zeros, as floats do that were cast to int8: {REMEDY}"
    return None


def after_edit(old: Any, new: Any) -> tuple[Any, str | None]:
    """`new`, with what a mask has done to the scales of its codes undone, and any other fault."""
    before, after = TREES.leaves(old), TREES.leaves(new)
    mended = {}
    for keys, codes in before.items():
        edited: Any = after.get(keys)
        if edited is codes or not _is_edit_of_codes(codes, edited):
            continue
        fault = f"{TREES.path(keys[1:])!r} holds int8 codes, which can only be set to 0"
        if edited.dtype != np.int8:
            return new, fault
        if _is_concrete(codes) and _is_concrete(edited):
            was, now = jax.device_get((codes, edited))
            if not was.any() or np.array_equal(was, now):
                continue
            if np.any((now != was) & (now != 0)):
                return new, fault
            mended[keys] = placed_like(_with_headers(np, now, was), edited)
        else:
            mended[keys] = _with_headers(jnp, edited, codes)
    return TREES.replaced(new, mended) if mended else new, None


def _with_headers(xp: Any, edited: Any, codes: Any) -> Any:
    """A code of 0 with a bit of its block's header in it still stands for 0."""
    place = xp.arange(codes.size).reshape(codes.shape)
    is_header = (place % BLOCK < HEADER_BITS) & (place < codes.size - codes.size % BLOCK)
    return xp.where(is_header & (edited == 0), codes & 1, edited)


def _is_edit_of_codes(old: Any, new: Any) -> bool:
    if not all(isinstance(x, jax.Array | np.ndarray) for x in (old, new)):
        return False
    return old.dtype == np.int8 and old.shape == new.shape and old.size >= BLOCK


def _may_be_codes(dtype: Any) -> bool:
    return dtype == np.int8 or jnp.issubdtype(dtype, jnp.floating)


def _is_concrete(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
        return isinstance(leaf, np.ndarray | np.generic)
    return not leaf.is_deleted() and (leaf.is_fully_addressable or leaf.is_fully_replicated)

"""optax keeps each slot in a dtype of its own choice, so here a tensor's rule follows its state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np

from lion_core import SGD, Rule
from lion_core._frontend import Tensor
from lion_core._util.dtypes import COMPLEX, HALF, SUPPORTED
from lion_core._util.nest import Keys

from .._engine.trees import TREES, is_frozen, is_inexact_array, trained_keys
from .._engine.unsupported import UnsupportedError

#: For each tensor, the dtype of each of its slots.
Dtypes = Mapping[Keys, Mapping[str, str]]


_DTYPES_ARE_KEPT = ContextVar("dtypes_are_kept", default=False)


@contextmanager
def keeping_dtypes() -> Iterator[None]:
    """Around `MultiSteps.update`, which casts the new state to the dtypes of the old."""
    token = _DTYPES_ARE_KEPT.set(True)
    try:
        yield
    finally:
        _DTYPES_ARE_KEPT.reset(token)


def check_state_may_widen() -> None:
    if _DTYPES_ARE_KEPT.get():
        raise TypeError(
            "optax.MultiSteps would keep this state's second moments in 16 bits, which cannot hold "
            "them: load it into optimizer.init(params) with optax.tree.cast_like, or pass "
            'rounding="nearest"'
        )


def dtypes_of(slots: Mapping[str, Any]) -> Dtypes:
    found: dict[Keys, dict[str, str]] = {}
    for name, tree in slots.items():
        for keys, leaf in TREES.present(tree).items():
            found.setdefault(keys, {})[name] = TREES.dtype_of(leaf)
    return found


def too_narrow_widened(rule: Rule, slots: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a rule holds in float32, where optax has the parameter's dtype.

    They are the small slots, and second moments in float16 unless the caller has asked for that.
    """
    named = () if isinstance(rule.slot_dtype, str) else dict(rule.slot_dtype or ())
    narrow: dict[str, Any] = {}
    for name, slot in rule._all_slots.items():
        if slot.axes is not None:
            narrow[name] = HALF
        elif slot.second_moment and rule.rounding == "stochastic" and name not in named:
            narrow[name] = ["float16"]

    def of(name: str) -> Any:
        leaves = TREES.present(slots[name]).items()
        wide = {k: x.astype("float32") for k, x in leaves if TREES.dtype_of(x) in narrow[name]}
        return TREES.replaced(slots[name], wide)

    return {name: of(name) for name in narrow if name in slots}


def is_wider(one: Any, other: Any) -> bool:
    if not is_inexact_array(one) or not is_inexact_array(other):
        return False
    return np.dtype(TREES.dtype_of(one)).itemsize > np.dtype(TREES.dtype_of(other)).itemsize


def widened(update: Any, grad: Any) -> Any:
    """optax's updates are no narrower than the gradients."""
    return update.astype(TREES.dtype_of(grad)) if is_wider(grad, update) else update


def check_supported(grads: Any, params: Any, dtypes: Dtypes) -> None:
    """Raises UnsupportedError for tensors that optax may take, and no rule does."""
    arrays = TREES.leaves(grads if params is None else params)
    try:
        found = TREES.matching(arrays, grads, "the gradients")
        trained_keys(arrays, found)
    except (TypeError, ValueError) as error:  # Most of optax's never look at the parameters.
        raise UnsupportedError(error) from None
    for keys, param in arrays.items():
        if param is None or is_frozen(param) or (grad := found[keys]) is None:
            continue
        dtype, grad_dtype, path = TREES.dtype_of(param), TREES.dtype_of(grad), TREES.path(keys)
        if grad_dtype not in SUPPORTED or (grad_dtype in COMPLEX) != (dtype in COMPLEX):
            raise UnsupportedError(f"the gradient of {path!r} has dtype {grad_dtype}, not {dtype}")
        if _broadcasts(np.shape(grad), np.shape(param)):
            raise UnsupportedError(f"the gradient of {path!r} has the shape {np.shape(grad)}")
        usable = {dtype} if dtype in COMPLEX else {"int8", *HALF, "float32", dtype}
        for name, stored in dtypes.get(keys, {}).items():
            if stored in SUPPORTED and stored not in usable:
                raise UnsupportedError(f"slot {name!r} of {path!r} has dtype {stored}, not {dtype}")


def _broadcasts(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return one != other and all(a == b or 1 in (a, b) for a, b in pairs)


def rule_for(dtypes: Dtypes, tensor: Tensor) -> Rule:
    """The tensor's rule, with these slot dtypes wherever a rule can have them."""
    if tensor.dtype in COMPLEX and not isinstance(tensor.rule, SGD):
        raise UnsupportedError(
            f"parameter {tensor.path!r} is complex: optax takes its modulus, where a rule sees "
            "two reals"
        )
    program, stored = tensor.program, dtypes.get(tensor.keys, {})
    fixed = (*program.axes, *program.coded)  # Floats in the place of codes may be codes too.
    wanted = {k: x if k in fixed else stored.get(k, x) for k, x in program.slots.items()}
    if wanted == program.slots:
        return tensor.rule
    narrow = {"int8", *HALF, "float32"} - {program.work}
    free = {k: x for k, x in wanted.items() if k not in tensor.rule._first_weights}
    return _with_slot_dtype(tensor.rule, tuple(x for x in free.items() if x[1] in narrow))


@lru_cache(maxsize=256)
def _with_slot_dtype(rule: Rule, dtypes: tuple[tuple[str, str], ...]) -> Rule:
    return rule.replace(slot_dtype=dict(dtypes) or None)

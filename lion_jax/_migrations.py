"""States that a release saved, in the form that they have today."""

from typing import Any

from lion_core import Rule
from lion_core._frontend import Tensor

from ._drop_in import coded
from ._engine.trees import TREES, rule_of
from ._state import State


def with_wide_moments(tensors: list[Tensor], slots: dict[str, Any]) -> dict[str, Any]:
    """With `slot_dtype="float16"`, second moments were in float16 too."""
    found = dict(slots)
    for name in slots if (narrow := [t for t in tensors if _has_float16_slots(t)]) else ():
        old = TREES.present(slots[name])
        wide = (t.keys for t in narrow if t.program.slots.get(name) == "float32" and t.keys in old)
        new = {k: old[k].astype("float32") for k in wide if TREES.dtype_of(old[k]) == "float16"}
        found[name] = TREES.replaced(slots[name], new)
    return found


def with_seal(rule: Rule, state: Any) -> Any:
    """A drop-in's state with int8 slots had none."""
    if isinstance(state, coded.CodedState) or not (rule._has_int8 and coded.has_codes(state)):
        return state
    if isinstance(state[-1], State):
        return coded.sealed(state[:-1], state[-1])
    return coded.sealed(state, None)


def _has_float16_slots(tensor: Tensor) -> bool:
    return bool(rule_of(tensor).slot_dtype == "float16")

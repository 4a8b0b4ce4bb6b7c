"""optax keeps each slot in a dtype of its own choice, so here a tensor's rule follows its state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lion_core._backend import COMPLEX, HALF, SGD, Keys, Rule, Tensor

from .._engine.transformation import Transformation
from .._engine.trees import TREES

#: For each tensor, the dtype of each of its slots.
Dtypes = Mapping[Keys, Mapping[str, str]]


@dataclass(frozen=True, eq=False)
class AsStored(Transformation):
    dtypes: Dtypes

    def _as_stored(self, tensors: list[Tensor]) -> list[Tensor]:
        return [t._replace(rule=_rule_for(t, self.dtypes.get(t.keys, {}))) for t in tensors]


def dtypes_of(slots: Mapping[str, Any]) -> Dtypes:
    found: dict[Keys, dict[str, str]] = {}
    for name, tree in slots.items():
        for keys, leaf in TREES.leaves(tree).items():
            if leaf is not None:
                found.setdefault(keys, {})[name] = TREES.dtype_of(leaf)
    return found


def _rule_for(tensor: Tensor, dtypes: Mapping[str, str]) -> Rule:
    """The tensor's rule, with these slot dtypes wherever a rule can have them."""
    if tensor.dtype in COMPLEX and not isinstance(tensor.rule, SGD):
        raise TypeError(
            f"parameter {tensor.path!r} is complex: optax takes its modulus, where a rule sees "
            "two reals"
        )
    program = tensor.program
    wanted = {name: dtypes.get(name, x) for name, x in program.slots.items()}
    if wanted == program.slots:
        return tensor.rule
    narrow = {"int8", *HALF, "float32"} - {program.work}
    return _with_slot_dtype(tensor.rule, tuple(x for x in wanted.items() if x[1] in narrow))


@lru_cache(maxsize=256)
def _with_slot_dtype(rule: Rule, dtypes: tuple[tuple[str, str], ...]) -> Rule:
    return rule._with(slot_dtype=dict(dtypes) or None)

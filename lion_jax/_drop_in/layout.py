"""optax's own state as a transformation's layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lion_core import Rule
from lion_core._frontend import program_for
from lion_core._util.checks import MAX_COUNT
from lion_core._util.dtypes import HALF
from lion_core._util.nest import Leaves

from .. import _migrations
from .._engine.arguments import Constant
from .._engine.transformation import Layout, Opened, Slots, Transformation
from .._engine.trees import TREES, is_inexact_array
from .._state import claimed
from . import coded, states, storage
from .states import Part
from .storage import dtypes_of, is_wider, rule_for, too_narrow_widened


@dataclass(frozen=True, eq=False)
class StockLayout(Layout):
    """What our own options need beyond optax's state, such as a carry, is a `State` at its end.

    Attributes:
        stock: The transformation of optax's that makes the state.
        plain: Builds that again without its mask, schedules and arrays.
        extended: Whether the caller has given options of ours.
    """

    name: str
    stock: optax.GradientTransformation
    plain: Callable[[], optax.GradientTransformation]
    extended: bool
    _widened: dict[tuple[str, str], Mapping[str, str]] = field(default_factory=dict)

    def init(self, tx: Transformation, params: Any) -> Any:
        state = widened(tx.rule, self._as_chain(self.stock.init(params)))
        if self.extended or any(TREES.dtype_of(x) == "float16" for x in jax.tree.leaves(params)):
            state = _extended(tx, state, params)
        return self._as_stock(_counting(tx.rule, state, params))

    def open(self, tx: Transformation, state: Any, grads: Any, params: Any) -> Opened:
        rule, state = tx.rule, self._as_chain(state)
        self._check_state(tx, state)
        state = _counting(rule, _migrations.with_seal(rule, state), params)
        slots = _slots(parts := states.parts(state, rule))
        if params is None and rule.rounding == "stochastic":
            grads = self._as_their_parameters(rule, grads, parts, slots)
        if rule.slot_dtype is None:
            slots |= self._promoted(rule, slots, TREES.leaves(grads))
        storage.check_supported(grads, params, dtypes := dtypes_of(slots))
        wide = too_narrow_widened(rule, slots)
        wide_dtypes = dtypes_of(slots | wide) if wide else dtypes
        if rule.rounding == "stochastic" and wide_dtypes != dtypes:
            storage.check_state_may_widen()
        count = _count(parts)

        def closed(new: Slots) -> Any:
            for name in wide if rule.rounding == "nearest" else ():
                new[name] = jax.tree.map(_stored_as, new[name], slots[name])
            return self._as_stock(states.rebuilt(state, rule, partial(_advanced, new, count)))

        as_stored = partial(rule_for, wide_dtypes)
        return Opened(count, slots | wide, grads, closed, as_stored, _schedule_counts(parts))

    def updates(self, steps: Leaves, model: Any, grads: Any) -> tuple[Any, Leaves]:
        """As optax's, they have the gradients' tree, and no narrower dtype."""
        return grads, {k: storage.widened(steps[k], x) for k, x in TREES.present(grads).items()}

    def with_each_slot(self, tx: Transformation, state: Any, tree: Any) -> Any:
        def changes(part: Part) -> dict[str, Any]:
            shared = part.shared_keys
            if part.is_ours:
                return {"slots": {k: x if k in shared else tree for k, x in part.slots.items()}}
            return {its: tree for ours, its in part.fields.items() if ours not in shared}

        return states.rebuilt(state, tx.rule, changes)

    def _as_chain(self, state: Any) -> Any:
        return (state,) if hasattr(state, "_fields") and self._is_bare else state

    def _as_stock(self, chain: Any) -> Any:
        return chain[0] if len(chain) == 1 and self._is_bare else chain

    @cached_property
    def _is_bare(self) -> bool:
        """Whether optax's state is one named tuple, and no chain's."""
        param = jax.ShapeDtypeStruct((2, 2), "float32")
        return hasattr(jax.eval_shape(self.plain().init, param), "_fields")

    def _check_state(self, tx: Transformation, state: Any) -> None:
        parts = states.parts(state, tx.rule)
        is_chain = isinstance(state, tuple | list) and not hasattr(state, "_fields")
        if not parts or not is_chain or _lacks_a_count(tx, parts):
            raise foreign_state(self.name, [part.kind for part in parts] or type(state).__name__)
        coded.check(state, tx.rule._has_int8)
        for part in (part for part in parts if part.is_ours):
            claimed(tx.rule, part.state)

    def _as_their_parameters(self, rule: Rule, grads: Any, parts: list[Part], slots: Slots) -> Any:
        """Without the parameters, their dtype shows in the slots that optax gives it."""
        found = {}
        witnesses = [
            name
            for name, dtype in self._dtypes_after(rule, "bfloat16", "bfloat16").items()
            if dtype == "bfloat16" != self._dtypes_after(rule, "float32", "float32")[name]
        ] * (rule.slot_dtype is None)
        dtypes, counts = dtypes_of(slots), any(p.kind == "RoundingCount" for p in parts)
        for keys, grad in TREES.present(grads).items():
            seen = {x for name, x in dtypes.get(keys, {}).items() if name in witnesses}
            narrow = seen & {*HALF} or ({"bfloat16"} if counts and not slots else None)
            if narrow and is_inexact_array(grad):
                found[keys] = grad.astype(min(narrow))  # The step will ask for the parameters.
            elif seen == {"float32"} and TREES.dtype_of(grad) == "bfloat16":
                found[keys] = grad.astype("float32")
        return TREES.replaced(grads, found)

    def _promoted(self, rule: Rule, slots: Slots, grads: Leaves) -> Slots:
        """Some of optax's slots take on the dtype of a gradient that is wider than they are."""

        def promoted(name: str, slot: Any, grad: Any) -> Any:
            dtypes = self._dtypes_after(rule, TREES.dtype_of(slot), TREES.dtype_of(grad))
            return slot.astype(jnp.promote_types(slot.dtype, dtypes.get(name, slot.dtype)))

        def of(name: str, tree: Any) -> Leaves:
            narrow = {k: x for k, x in TREES.present(tree).items() if is_wider(grads.get(k), x)}
            return {keys: promoted(name, slot, grads[keys]) for keys, slot in narrow.items()}

        return {name: TREES.replaced(tree, of(name, tree)) for name, tree in slots.items()}

    def _dtypes_after(self, rule: Rule, dtype: str, grad_dtype: str) -> Mapping[str, str]:
        if (dtype, grad_dtype) not in self._widened:
            init, update = self.plain()
            param, grad = (jax.ShapeDtypeStruct((2, 2), x) for x in (dtype, grad_dtype))
            _, state = jax.eval_shape(lambda p, g: update(g, init(p), p), param, grad)
            slots = {k: x for part in states.parts(state, rule) for k, x in part.slots.items()}
            self._widened[dtype, grad_dtype] = dtypes_of(slots).get((), {})
        return self._widened[dtype, grad_dtype]


def foreign_state(name: str, found: Any) -> TypeError:
    return TypeError(
        f"state must come from the init or update of this {name}, but it holds {found}"
    )


def widened(rule: Rule, state: Any) -> Any:
    if rule.rounding == "nearest" or not _has_16_bits(state):
        return state
    return states.rebuilt(
        state, rule, lambda part: part.with_slots(part.slots | too_narrow_widened(rule, part.slots))
    )


def _extended(tx: Transformation, state: Any, params: Any) -> Any:
    """With the slots that the rule starts from, in optax's dtypes unless it names others."""
    rule = tx.rule
    theirs = _slots(parts := states.parts(state, rule))
    chosen = theirs if isinstance(rule.slot_dtype, str) else dict(rule.slot_dtype or ())
    dtypes = dtypes_of({name: tree for name, tree in theirs.items() if name not in chosen})
    own = tx.first_state(params, partial(rule_for, dtypes))
    for name in theirs.keys() & own.slots.keys():
        starts = TREES.present(own.slots.pop(name))
        theirs[name] = TREES.replaced(theirs[name], {} if name in rule._first_weights else starts)
    state = states.rebuilt(state, rule, partial(_fields, theirs))
    added = own if own.slots or _lacks_a_count(tx, parts) else None
    if rule._has_int8 and coded.has_codes((state, own)):
        return coded.sealed(state, added)
    return (*state, added) if added else state


def _counting(rule: Rule, state: Any, params: Any) -> Any:
    """With a count if it has none, and something is rounded stochastically.

    That takes the place of the last empty member, or of what a loader has made of a count there.
    """
    has_count = any(part.count_field for part in states.parts(state, rule))
    if rule.rounding == "nearest" or has_count or not _has_16_bits(state, params):
        return state
    empty = [at for at, member in enumerate(state) if not jax.tree.leaves(member)]
    return (*state[: empty[-1]], jnp.zeros((), "uint32"), *state[empty[-1] + 1 :])


def _slots(parts: list[Part]) -> Slots:
    return {name: _signed(part, name, x) for part in parts for name, x in part.slots.items()}


def _fields(slots: Slots, part: Part) -> dict[str, Any]:
    return part.with_slots({name: _signed(part, name, slots[name]) for name in part.slots})


def _signed(part: Part, name: str, tree: Any) -> Any:
    """From optax's sign to ours, or back."""
    if not states.is_negated(part, name):
        return tree
    leaves = TREES.leaves(tree)
    return TREES.replaced(tree, {k: -x for k, x in leaves.items() if is_inexact_array(x)})


def _advanced(slots: Slots, count: Any, part: Part) -> dict[str, Any]:
    fields = _fields(slots, part)
    if part.is_ours:
        count, rule_id = jnp.minimum(count + 1, MAX_COUNT), jnp.int32(part.rule._id)
        return fields | {"count": count, "rule_id": rule_id}
    if isinstance(part.state, states.RoundingCount):
        return {"count": part.state.count + 1}
    if part.kind == "ScheduleFreeState":
        fields["step_count"] = optax.safe_int32_increment(part.state.step_count)
    for name in part.count_fields:
        fields[name] = optax.safe_int32_increment(getattr(part.state, name))
    return fields


def _count(parts: list[Part]) -> Any:
    """The engine's fusion relies on a count whose value XLA does not know."""
    counting = sorted((p for p in parts if p.count_field), key=lambda p: not p.corrects_bias)
    count = counting[0].state.count if counting else jax.lax.optimization_barrier(jnp.int32(0))
    return jnp.minimum(count, MAX_COUNT).astype("int32")


def _lacks_a_count(tx: Transformation, parts: list[Part]) -> bool:
    if any(part.corrects_bias and part.count_field for part in parts):
        return False
    rule = tx.rule.replace(rounding="nearest")  # The noise can do with any count.
    program, counts = program_for(rule, "float32"), _schedule_counts(parts)
    moves = any(not isinstance(f, Constant) for k, f in tx.live.items() if k not in counts)
    return moves or program.reads("count") or program.reads("index")


def _schedule_counts(parts: list[Part]) -> dict[str, Any]:
    """optax keeps one for each schedule, which a user may set apart from the others."""
    names = {"learning_rate": "lr"}
    slow = [p.state.count_m2 for p in parts if "count_m2" in p.count_fields]
    counts = {name: count for count in slow for name in ("beta3", "alpha")}
    return counts | {names.get(name, name): p.state.count for p in parts for name in p.scheduled}


def _stored_as(new: Any, old: Any) -> Any:
    return new.astype(TREES.dtype_of(old))


def _has_16_bits(*trees: Any) -> bool:
    return any(TREES.dtype_of(leaf) in HALF for leaf in jax.tree.leaves(trees))

"""One of optax's transformations, whose state stays as it is while our engine takes the steps."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lion_core._backend import MAX_COUNT, Leaves, program_for

from .._engine.arguments import Constant
from .._engine.transformation import Transformation
from .._engine.trees import TREES, is_inexact_array
from .._porting import stock
from .._porting.stock import Part
from .._state import State, claimed
from .storage import AsStored, dtypes_of, small_ones_widened

#: What the engine and the rules raise for all that they cannot do, before anything has run.
REFUSALS = (TypeError, ValueError)


def warn_of_stock(name: str, refusal: Exception, stacklevel: int) -> None:
    message = f"optax's own code runs this {name}, so its values are optax's: {refusal}"
    warnings.warn(message, stacklevel=stacklevel + 1)


@dataclass(eq=False)
class DropIn(ABC):
    """`stock` makes the state, and takes the steps that our engine refuses.

    Attributes:
        extended: Whether the caller has given options of ours, so that `stock` cannot step in.
    """

    name: str
    stock: optax.GradientTransformationExtraArgs
    extended: bool
    _warned: bool = field(default=False, init=False)

    def init(self, params: Any) -> Any:
        return self.stock.init(params)

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        """`extra_args` are meant for other members of a chain."""
        try:
            steps, new = self._run(AsStored.update, updates, state, params)
        except REFUSALS as refusal:
            return self._by_stock(refusal, updates, state, params)
        # As optax's, they have the gradients' tree, and no narrower dtype.
        steps = TREES.leaves(steps)
        steps = {keys: _widened(steps[keys], grad) for keys, grad in TREES.present(updates).items()}
        return TREES.replaced(updates, steps), new

    def step(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        try:
            return self._run(AsStored.step, grads, state, params)
        except REFUSALS as refusal:
            updates, state = self._by_stock(refusal, grads, state, params)
        return optax.apply_updates(params, updates), state

    def _by_stock(self, refusal: Exception, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """If it is a mistake, optax raises its own error, with ours as the context."""
        if self.extended:
            raise refusal
        result = self.stock.update(grads, state, params)
        if not self._warned:
            self._warned = True
            warn_of_stock(self.name, refusal, stacklevel=3)
        return result

    @abstractmethod
    def _run(self, method: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """What a method of `Transformation` returns, with the new state in optax's form."""

    def _not_our_state(self, found: Any) -> TypeError:
        return TypeError(
            f"state must come from the init or update of this {self.name}, but it holds {found}"
        )


@dataclass(eq=False)
class OneRule(DropIn):
    """What our own options need beyond optax's state, such as a carry, is a `State` at its end.

    Attributes:
        plain: Builds `stock` again without its mask, schedules and arrays.
        ours: The same steps, on a `State`.
    """

    plain: Callable[[], optax.GradientTransformation]
    ours: Transformation
    _widened: dict[tuple[str, str], Mapping[str, str]] = field(default_factory=dict)

    def init(self, params: Any) -> Any:
        state = self.stock.init(params)
        if not self.extended:
            return state
        rule = self.ours.rule
        parts = stock.parts(state, rule)
        theirs = self._slots(parts)
        chosen = theirs if isinstance(rule.slot_dtype, str) else dict(rule.slot_dtype or ())
        dtypes = dtypes_of({name: tree for name, tree in theirs.items() if name not in chosen})
        own = AsStored(rule, self.ours.live, self.ours.mask, dtypes).init(params)
        for name in theirs.keys() & own.slots.keys():
            theirs[name] = TREES.replaced(theirs[name], TREES.present(own.slots.pop(name)))
        state = stock.rebuilt(state, rule, lambda part: self._fields(part, theirs))
        return (*state, own) if own.slots or self._lacks_a_count(parts) else state

    def _run(
        self, method: Any, grads: Any, state: Any, params: Any, settings: Any = None
    ) -> tuple[Any, Any]:
        rule = self.ours.rule
        parts = stock.parts(state, rule)
        if not parts or isinstance(state, State) or self._lacks_a_count(parts):
            raise self._not_our_state([part.kind for part in parts] or type(state).__name__)
        slots = self._slots(parts)
        if rule.slot_dtype is None:
            slots |= self._promoted(slots, TREES.leaves(grads))
        counts = _schedule_counts(parts)
        live = {
            k: partial(_at, f, counts[k]) if k in counts else f for k, f in self.ours.live.items()
        }
        ours = AsStored(rule, live, self.ours.mask, dtypes_of(slots), settings or {})
        small = small_ones_widened(rule, slots)
        result, new = method(ours, grads, self._as_ours(parts, slots | small), params)
        for name in small:
            new.slots[name] = jax.tree.map(_stored_as, new.slots[name], slots[name])

        def changes(part: Part) -> dict[str, Any]:
            fields = self._fields(part, new.slots)
            if part.is_ours:
                return fields | {"count": new.count, "rule_id": new.rule_id}
            if name := part.count_field:
                fields[name] = optax.safe_int32_increment(getattr(part.state, name))
            return fields

        return result, stock.rebuilt(state, rule, changes)

    def _slots(self, parts: list[Part]) -> dict[str, Any]:
        return {k: self._signed(part, k, x) for part in parts for k, x in part.slots.items()}

    def _fields(self, part: Part, slots: Mapping[str, Any]) -> dict[str, Any]:
        return part.with_slots({name: self._signed(part, name, slots[name]) for name in part.slots})

    def _signed(self, part: Part, name: str, tree: Any) -> Any:
        """From optax's sign to ours, or back."""
        if not stock.is_negated(part, self.ours.rule, name):
            return tree
        leaves = TREES.leaves(tree)
        return TREES.replaced(tree, {k: -x for k, x in leaves.items() if is_inexact_array(x)})

    def _as_ours(self, parts: list[Part], slots: dict[str, Any]) -> State:
        """The engine's fusion relies on a count and an id whose values XLA does not know."""
        rule = self.ours.rule
        for part in parts:
            if part.is_ours:
                claimed(rule, part.state)
        counting = sorted((p for p in parts if p.count_field), key=lambda p: not p.corrects_bias)
        count = counting[0].state.count if counting else jax.lax.optimization_barrier(jnp.int32(0))
        rule_id = jnp.where(count < 0, 0, jnp.int32(rule._id))
        return State(jnp.minimum(count, MAX_COUNT), rule_id, slots, {rule._name: None})

    def _lacks_a_count(self, parts: list[Part]) -> bool:
        if any(part.corrects_bias and part.count_field for part in parts):
            return False
        program, counts = program_for(self.ours.rule, "float32"), _schedule_counts(parts)
        moves = any(
            not isinstance(f, Constant) for k, f in self.ours.live.items() if k not in counts
        )
        return moves or program.reads("count") or program.reads("index")

    def _promoted(self, slots: dict[str, Any], grads: Leaves) -> dict[str, Any]:
        """Some of optax's slots take on the dtype of a gradient that is wider than they are."""

        def promoted(name: str, slot: Any, grad: Any) -> Any:
            dtypes = self._dtypes_after(TREES.dtype_of(slot), TREES.dtype_of(grad))
            return slot.astype(jnp.promote_types(slot.dtype, dtypes.get(name, slot.dtype)))

        def of(name: str, tree: Any) -> Leaves:
            narrow = {k: x for k, x in TREES.present(tree).items() if _is_wider(grads.get(k), x)}
            return {keys: promoted(name, slot, grads[keys]) for keys, slot in narrow.items()}

        return {name: TREES.replaced(tree, of(name, tree)) for name, tree in slots.items()}

    def _dtypes_after(self, dtype: str, grad_dtype: str) -> Mapping[str, str]:
        if (dtype, grad_dtype) not in self._widened:
            init, update = self.plain()
            param, grad = (jax.ShapeDtypeStruct((2, 2), x) for x in (dtype, grad_dtype))
            _, state = jax.eval_shape(lambda p, g: update(g, init(p), p), param, grad)
            slots = {
                k: x for part in stock.parts(state, self.ours.rule) for k, x in part.slots.items()
            }
            self._widened[dtype, grad_dtype] = dtypes_of(slots).get((), {})
        return self._widened[dtype, grad_dtype]


def _schedule_counts(parts: list[Part]) -> dict[str, Any]:
    """optax keeps one for each schedule, which a user may set apart from the others."""
    names = {"learning_rate": "lr"}
    return {names.get(name, name): p.state.count for p in parts for name in p.scheduled}


def _at(schedule: Callable[[Any], Any], count: Any, _: Any) -> Any:
    return schedule(count)


def _is_wider(one: Any, other: Any) -> bool:
    if not is_inexact_array(one) or not is_inexact_array(other):
        return False
    return np.dtype(TREES.dtype_of(one)).itemsize > np.dtype(TREES.dtype_of(other)).itemsize


def _stored_as(new: Any, old: Any) -> Any:
    return new.astype(TREES.dtype_of(old))


def _widened(update: Any, grad: Any) -> Any:
    return update.astype(TREES.dtype_of(grad)) if _is_wider(grad, update) else update

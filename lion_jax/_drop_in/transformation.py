"""One of optax's transformations, whose state stays as it is while our engine takes the steps."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lion_core._backend import HALF, MAX_COUNT, Leaves, program_for

from .._engine import callers
from .._engine.arguments import Constant
from .._engine.transformation import Transformation
from .._engine.trees import TREES, applied, is_inexact_array
from .._engine.unsupported import UnsupportedError
from .._state import State, claimed
from . import coded, states
from .states import Part
from .storage import AsStored, check_supported, dtypes_of, is_wider, too_narrow_widened, widened


def extends(own: Mapping[str, Any]) -> bool:
    """Whether those options of ours ask for something that optax does not do."""
    return own not in ({}, {"rounding": "nearest"})


def warn_of_stock(name: str, refusal: Exception, stacklevel: int) -> None:
    message = f"optax's own code runs this {name}, so its values are optax's: {refusal}"
    warnings.warn(message, stacklevel=stacklevel + 1)


@dataclass(eq=False)
class DropIn(ABC):
    """`stock` makes the state, and takes the steps that no rule supports.

    Attributes:
        extended: Whether the caller has given options of ours, so that `stock` cannot step in.
    """

    name: str
    stock: optax.GradientTransformationExtraArgs
    extended: bool
    _warned: bool = field(default=False, init=False)

    @abstractmethod
    def init(self, params: Any) -> Any: ...

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        """`extra_args` are meant for other members of a chain."""
        try:
            steps, new = self._run(AsStored.update, updates, state, params)
        except UnsupportedError as refusal:
            return self._by_stock(refusal, updates, state, params)
        # As optax's, they have the gradients' tree, and no narrower dtype.
        steps = TREES.leaves(steps)
        steps = {keys: widened(steps[keys], grad) for keys, grad in TREES.present(updates).items()}
        return TREES.replaced(updates, steps), new

    def step(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        try:
            return self._run(AsStored.step, grads, state, params)
        except UnsupportedError as refusal:
            updates, state = self._by_stock(refusal, grads, state, params)
        return applied(params, updates), state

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
        state, rule = self.widened(self.stock.init(params)), self.ours.rule
        if self.extended or any(TREES.dtype_of(x) == "float16" for x in jax.tree.leaves(params)):
            state = self._extended(state, params)
        if not jax.tree.leaves(params) and (mapped := callers.mapped_state()) is not None:
            counts = any(map(states.is_count, jax.tree.leaves(mapped)))
            return _with_count(state) if counts and not _counts(state, rule) else state
        return self._counting(state, params)

    def widened(self, state: Any) -> Any:
        rule = self.ours.rule
        if rule.rounding == "nearest" or not _has_16_bits(state):
            return state

        def changes(part: Part) -> dict[str, Any]:
            return part.with_slots(part.slots | too_narrow_widened(rule, part.slots))

        return states.rebuilt(state, rule, changes)

    def _counting(self, state: Any, params: Any) -> Any:
        """With a count if it has none, and something is rounded stochastically."""
        rule = self.ours.rule
        if rule.rounding == "nearest" or _counts(state, rule) or not _has_16_bits(state, params):
            return state
        return _with_count(state)

    def _extended(self, state: Any, params: Any) -> Any:
        """With the slots that the rule starts from, in optax's dtypes unless it names others."""
        rule = self.ours.rule
        parts = states.parts(state, rule)
        theirs = self._slots(parts)
        chosen = theirs if isinstance(rule.slot_dtype, str) else dict(rule.slot_dtype or ())
        dtypes = dtypes_of({name: tree for name, tree in theirs.items() if name not in chosen})
        own = AsStored(rule, self.ours.live, self.ours.mask, dtypes).init(params)
        for name in theirs.keys() & own.slots.keys():
            theirs[name] = TREES.replaced(theirs[name], TREES.present(own.slots.pop(name)))
        state = states.rebuilt(state, rule, lambda part: self._fields(part, theirs))
        looked_at = (state, own) if jax.tree.leaves(params) else callers.mapped_state()
        added = own if own.slots or self._lacks_a_count(parts) else None
        if rule._has_int8 and coded.has_codes(looked_at):
            return coded.sealed(state, added)
        return (*state, added) if added else state

    def _run(
        self, method: Any, grads: Any, state: Any, params: Any, settings: Any = None
    ) -> tuple[Any, Any]:
        rule = self.ours.rule
        self._check_state(state)
        state = self._counting(self._sealed(state), params)
        parts = states.parts(state, rule)
        slots = self._slots(parts)
        if params is None and rule.rounding == "stochastic":
            grads = self._as_their_parameters(grads, parts, slots)
        if rule.slot_dtype is None:
            slots |= self._promoted(slots, TREES.leaves(grads))
        check_supported(grads, params, slots)
        counts = _schedule_counts(parts)
        live = {
            k: partial(_at, f, counts[k]) if k in counts else f for k, f in self.ours.live.items()
        }
        wide = too_narrow_widened(rule, slots)
        if rule.rounding == "stochastic" and dtypes_of(slots | wide) != dtypes_of(slots):
            callers.check_state_may_widen()
        ours = AsStored(rule, live, self.ours.mask, dtypes_of(slots | wide), settings or {})
        result, new = method(ours, grads, self._as_ours(parts, slots | wide), params)
        for name in wide if rule.rounding == "nearest" else ():
            new.slots[name] = jax.tree.map(_stored_as, new.slots[name], slots[name])

        def changes(part: Part) -> dict[str, Any]:
            fields = self._fields(part, new.slots)
            if part.is_ours:
                return fields | {"count": new.count, "rule_id": new.rule_id}
            if isinstance(part.state, states.RoundingCount):
                return {"count": part.state.count + 1}
            if name := part.count_field:
                fields[name] = optax.safe_int32_increment(getattr(part.state, name))
            return fields

        return result, states.rebuilt(state, rule, changes)

    def _check_state(self, state: Any) -> None:
        parts = states.parts(state, self.ours.rule)
        is_chain = isinstance(state, tuple | list) and not hasattr(state, "_fields")
        if not parts or not is_chain or self._lacks_a_count(parts):
            raise self._not_our_state([part.kind for part in parts] or type(state).__name__)
        coded.check(state, self.ours.rule._has_int8)

    def _sealed(self, state: Any) -> Any:
        """A state with int8 slots may have been saved without a seal."""
        rule = self.ours.rule
        if isinstance(state, coded.CodedState) or not (rule._has_int8 and coded.has_codes(state)):
            return state
        if isinstance(state[-1], State):
            return coded.sealed(state[:-1], state[-1])
        return coded.sealed(state, None)

    def _as_their_parameters(self, grads: Any, parts: list[Part], slots: dict[str, Any]) -> Any:
        """Without the parameters, their dtype shows in the slots that optax gives it."""
        rule, found = self.ours.rule, {}
        witnesses = [
            name
            for name, dtype in self._dtypes_after("bfloat16", "bfloat16").items()
            if dtype == "bfloat16" != self._dtypes_after("float32", "float32")[name]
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

    def _slots(self, parts: list[Part]) -> dict[str, Any]:
        return {k: self._signed(part, k, x) for part in parts for k, x in part.slots.items()}

    def _fields(self, part: Part, slots: Mapping[str, Any]) -> dict[str, Any]:
        return part.with_slots({name: self._signed(part, name, slots[name]) for name in part.slots})

    def _signed(self, part: Part, name: str, tree: Any) -> Any:
        """From optax's sign to ours, or back."""
        if not states.is_negated(part, self.ours.rule, name):
            return tree
        leaves = TREES.leaves(tree)
        return TREES.replaced(tree, {k: -x for k, x in leaves.items() if is_inexact_array(x)})

    def _as_ours(self, parts: list[Part], slots: dict[str, Any]) -> State:
        """The engine's fusion relies on a count whose value XLA does not know."""
        rule = self.ours.rule
        for part in parts:
            if part.is_ours:
                claimed(rule, part.state)
        counting = sorted((p for p in parts if p.count_field), key=lambda p: not p.corrects_bias)
        count = counting[0].state.count if counting else jax.lax.optimization_barrier(jnp.int32(0))
        count = jnp.minimum(count, MAX_COUNT).astype("int32")
        return State._trusted((count, jnp.int32(rule._id), slots, {rule._name: None}))

    def _lacks_a_count(self, parts: list[Part]) -> bool:
        if any(part.corrects_bias and part.count_field for part in parts):
            return False
        rule = self.ours.rule._with(rounding="nearest")  # The noise can do with any count.
        program, counts = program_for(rule, "float32"), _schedule_counts(parts)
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
            narrow = {k: x for k, x in TREES.present(tree).items() if is_wider(grads.get(k), x)}
            return {keys: promoted(name, slot, grads[keys]) for keys, slot in narrow.items()}

        return {name: TREES.replaced(tree, of(name, tree)) for name, tree in slots.items()}

    def _dtypes_after(self, dtype: str, grad_dtype: str) -> Mapping[str, str]:
        if (dtype, grad_dtype) not in self._widened:
            init, update = self.plain()
            param, grad = (jax.ShapeDtypeStruct((2, 2), x) for x in (dtype, grad_dtype))
            _, state = jax.eval_shape(lambda p, g: update(g, init(p), p), param, grad)
            slots = {
                k: x for part in states.parts(state, self.ours.rule) for k, x in part.slots.items()
            }
            self._widened[dtype, grad_dtype] = dtypes_of(slots).get((), {})
        return self._widened[dtype, grad_dtype]


def _counts(state: Any, rule: Any) -> bool:
    return any(part.count_field for part in states.parts(state, rule))


def _schedule_counts(parts: list[Part]) -> dict[str, Any]:
    """optax keeps one for each schedule, which a user may set apart from the others."""
    names = {"learning_rate": "lr"}
    return {names.get(name, name): p.state.count for p in parts for name in p.scheduled}


def _at(schedule: Callable[[Any], Any], count: Any, _: Any) -> Any:
    return schedule(count)


def _stored_as(new: Any, old: Any) -> Any:
    return new.astype(TREES.dtype_of(old))


def _has_16_bits(*trees: Any) -> bool:
    return any(TREES.dtype_of(leaf) in HALF for leaf in jax.tree.leaves(trees))


def _with_count(state: Any) -> Any:
    """In the place of the last empty member, or of what a loader has made of a count there."""
    empty = [at for at, member in enumerate(state) if not jax.tree.leaves(member)]
    return (*state[: empty[-1]], jnp.zeros((), "uint32"), *state[empty[-1] + 1 :])

"""A rule as optax's `init` and `update`. Our factories and the drop-ins differ in their layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp

from lion_core import Rule
from lion_core._backend import Job
from lion_core._frontend import SharedSlots, Tensor, shared_slots
from lion_core._util.checks import MAX_COUNT
from lion_core._util.nest import Keys, Leaves
from lion_engines.jax import in_place
from lion_engines.jax.ops import JAX
from lion_engines.jax.sums import declare_sum

from .. import _migrations
from .._state import State, claimed
from . import clipping, deferral
from .deferral import rounds_to_weight
from .evaluation import with_settings
from .trees import TREES, exclude, resting_updates, trained_keys

Slots = dict[str, Any]

#: The shapes and dtypes that each transformation last made a state for, and any with its rule.
_MODELS: WeakKeyDictionary["Transformation", Any] = WeakKeyDictionary()
_MODELS_BY_RULE: dict[Rule, Any] = {}


class Opened(NamedTuple):
    """What a step needs of a state.

    Attributes:
        grads: The gradients, in the dtypes that the step is to take them in.
        closed: From the new slots to the new state.
        as_stored: From a tensor to the rule that has its slots' dtypes.
        counts: By hyperparameter, the count of a schedule that has its own.
        was_reset: Whether the state has been zeroed, so that its shared slots are to start anew.
    """

    count: Any
    slots: Slots
    grads: Any
    closed: Callable[[Slots], Any]
    as_stored: Callable[[Tensor], Rule] | None = None
    counts: Mapping[str, Any] = {}
    was_reset: Callable[[], Any] = lambda: False


class Layout:
    """Where a transformation keeps its count and slots. This one has them in a `State`."""

    def init(self, tx: "Transformation", params: Any) -> Any:
        return with_settings(tx.first_state(params), tx.rule, tx.numbers(jnp.int32(0)))

    def open(self, tx: "Transformation", state: Any, grads: Any, params: Any) -> Opened:
        given, state = state, claimed(tx.rule, state)
        count, evaluates = jnp.minimum(state.count + 1, MAX_COUNT), tx.rule._evaluates

        def closed(slots: Slots) -> State:
            new = state._trusted((count, state.rule_id, slots, state.rule_name))
            return with_settings(new, tx.rule, tx.numbers(state.count)) if evaluates else new

        return Opened(state.count, state.slots, grads, closed, was_reset=lambda: given.rule_id == 0)

    def updates(self, steps: Leaves, model: Any, grads: Any) -> tuple[Any, Leaves]:
        """The tree whose structure the updates have, and their leaves."""
        return model, steps

    def with_each_slot(self, tx: "Transformation", state: Any, tree: Any) -> Any:
        shared = SharedSlots(tx.rule, ()).names
        return state._replace(slots={k: x if k in shared else tree for k, x in state.slots.items()})


@dataclass(frozen=True, eq=False)
class Transformation:
    """A rule, with what only optax can say.

    Attributes:
        live: Functions of the count that replace the numbers of the same name in `rule._hypers`.
        mask: optax's choice of the tensors to decay, or None.
        settings: Those in which some tensors depart from the rule.
    """

    rule: Rule
    live: Mapping[str, Callable[[Any], Any]]
    mask: Any
    layout: Layout = field(default=Layout())
    settings: Mapping[Keys, Mapping[str, Any]] | None = None

    def init(self, params: Any) -> Any:
        """`optax.tree_map_params` passes a stand-in, but dtypes and shapes decide the slots."""
        if type(params).__name__ != "_ParamsPlaceholder":
            state = self.layout.init(self, params)
            _MODELS[self] = _MODELS_BY_RULE[self.rule] = jax.tree.map(_abstract, params)
            return state
        if (model := _MODELS.get(self, _MODELS_BY_RULE.get(self.rule))) is None:
            return self.layout.init(self, params)
        state = jax.eval_shape(partial(self.layout.init, replace(self, mask=None)), model)
        return self.layout.with_each_slot(self, state, params)

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        """`extra_args` are meant for other members of a chain, which hands them to all."""
        model = updates if params is None else params
        opened = self.layout.open(self, state, updates, params)
        arrays, grads, shared, moving, jobs = self._jobs(opened, params)
        jobs = deferral.for_update(moving, jobs)
        wanted = ("update",) if params is None or deferral.is_active() else ("update", "param")
        results, state = self._run(opened, shared, moving, jobs, wanted)
        steps = resting_updates(model, arrays, grads) | TREES.outputs("update", moving, results)
        tree, steps = self.layout.updates(steps, model, updates)
        for tensor, job, new in zip(moving, jobs, results, strict=True):
            param, step = job.operands["param"], steps[tensor.keys]
            # A wider sum is the new parameter only if the step was fitted to it.
            if "param" in new and (step.dtype == param.dtype or rounds_to_weight(tensor)):
                declare_sum(param, step, new["param"])
        return TREES.replaced(tree, steps), state

    def step(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """The new parameters, where `update` gives what to add to them."""
        opened = self.layout.open(self, state, grads, params)
        *_, shared, moving, jobs = self._jobs(opened, params)
        results, state = self._run(opened, shared, moving, jobs, ("param",))
        return TREES.replaced(params, TREES.outputs("param", moving, results)), state

    def first_state(self, params: Any, as_stored: Any = None) -> State:
        rule, count = self.rule, jnp.int32(0)
        tensors = exclude(rule, TREES.describe(rule, params), self.mask, params)
        hypers = rule._hypers | self.numbers(count)
        slots = TREES.initial_slots(JAX, rule, self._own(tensors, as_stored), params, hypers)
        return State._trusted((count, jnp.int32(rule._id), slots, {rule._name: None}))

    def numbers(self, count: Any) -> dict[str, Any]:
        return {name: at(count) for name, at in self.live.items()}

    def _jobs(
        self, opened: Opened, params: Any
    ) -> tuple[Leaves, Leaves, SharedSlots, list[Tensor], list[Job]]:
        """The parameters and gradients by their keys, the tensors that move, and their jobs."""
        arrays = TREES.leaves(model := opened.grads if params is None else params)
        grads = TREES.matching(arrays, opened.grads, "the gradients")
        tensors = TREES.describe(self.rule, model, trained_keys(arrays, grads))
        if params is not None or self.rule._parts:
            tensors = exclude(self.rule, tensors, self.mask, model)
        if params is None:
            self._check_params_are_unread(tensors, opened.slots)
        tensors = self._own(tensors, opened.as_stored)
        slots = _migrations.with_wide_moments(tensors, opened.slots)
        moving, jobs = TREES.jobs(self.rule, tensors, arrays, grads, slots)
        return arrays, grads, shared_slots(self.rule, tensors), moving, jobs

    def _own(self, tensors: list[Tensor], as_stored: Any) -> list[Tensor]:
        if own := self.settings:
            tensors = [t._replace(rule=t.rule.replace(**own.get(t.keys, {}))) for t in tensors]
        return [t._replace(rule=as_stored(t)) for t in tensors] if as_stored else tensors

    def _run(
        self,
        opened: Opened,
        shared: SharedSlots,
        moving: list[Tensor],
        jobs: list[Job],
        wanted: tuple[str, ...],
    ) -> tuple[list[dict[str, Any]], Any]:
        """Each job's results, and the new state."""
        live = {name: at(opened.counts.get(name, opened.count)) for name, at in self.live.items()}
        jobs, numbers = clipping.absorbed(jobs)
        starts = shared.initial(JAX, self.rule._hypers | live) if shared.names else {}
        old = {k: jnp.where(opened.was_reset(), x, opened.slots[k]) for k, x in starts.items()}
        rules, live = [t.rule for t in moving], live | numbers | old
        results, new = in_place.run(rules, jobs, opened.count, live, wanted, shared)
        return results, opened.closed(TREES.new_slots(opened.slots, moving, results, old | new))

    def _check_params_are_unread(self, tensors: list[Tensor], slots: Slots) -> None:
        remedy = "call update(gradients, state, params)"
        if "carry" in slots or any(map(rounds_to_weight, tensors)):
            raise ValueError(
                f"this {self.rule._name} reads the parameters, or 16-bit ones would lose small "
                f'steps: {remedy}, or pass kahan=False and rounding="nearest"'
            )
        if any(tensor.program.reads("param") for tensor in tensors):
            raise ValueError(
                f"this {self.rule._name} reads the parameters, as weight decay and a trust ratio "
                f"do: {remedy}"
            )


def _abstract(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf

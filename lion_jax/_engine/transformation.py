"""A rule as optax's pair of `init` and `update`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from lion_core._backend import (
    MAX_COUNT,
    Job,
    Leaves,
    Rule,
    Tensor,
)
from lion_engines.jax import in_place
from lion_engines.jax.ops import JAX
from lion_engines.jax.sums import declare_sum

from .._state import State, claimed
from . import deferral
from .deferral import rounds_to_weight
from .trees import TREES, exclude, resting_updates, trained_keys


@dataclass(frozen=True, eq=False)
class Transformation:
    """A rule, with what only optax can say.

    Attributes:
        live: Functions of the count that replace the numbers of the same name in `rule._hypers`.
        mask: optax's choice of the tensors to decay, or None.
    """

    rule: Rule
    live: Mapping[str, Callable[[Any], Any]]
    mask: Any

    def init(self, params: Any) -> State:
        rule, count = self.rule, jnp.int32(0)
        tensors = self._as_stored(exclude(rule, TREES.describe(rule, params), self.mask, params))
        slots = TREES.initial_slots(JAX, rule, tensors, params, self._hypers(count))
        return State._trusted((count, jnp.int32(rule._id), slots, {rule._name: None}))

    def update(
        self, updates: Any, state: State, params: Any = None, **extra_args: Any
    ) -> tuple[Any, State]:
        """`extra_args` are meant for other members of a chain, which hands them to all."""
        state = claimed(self.rule, state)
        model = updates if params is None else params
        arrays = TREES.leaves(model)
        grads = TREES.matching(arrays, updates, "the gradients")
        moving, jobs = self._jobs(model, arrays, grads, state, params)
        jobs = deferral.for_update(moving, jobs)
        wanted = ("update",) if params is None else ("update", "param")
        rules, hypers = [t.rule for t in moving], self._hypers(state.count)
        results = in_place.run(rules, jobs, state.count, hypers, wanted)
        for job, result in zip(jobs, results, strict=True) if params is not None else ():
            declare_sum(job.operands["param"], result["update"], result["param"])
        steps = deferral.as_handed_on(TREES.outputs("update", moving, results), grads)
        steps = resting_updates(model, arrays, grads) | steps
        return TREES.replaced(model, steps), _advanced(state, moving, results)

    def step(self, updates: Any, state: State, params: Any) -> tuple[Any, State]:
        """The new parameters, where `update` gives what to add to them."""
        state, arrays = claimed(self.rule, state), TREES.leaves(params)
        grads = TREES.matching(arrays, updates, "the gradients")
        moving, jobs = self._jobs(params, arrays, grads, state, params)
        rules, hypers = [t.rule for t in moving], self._hypers(state.count)
        results = in_place.run(rules, jobs, state.count, hypers, ("param",))
        params = TREES.replaced(params, TREES.outputs("param", moving, results))
        return params, _advanced(state, moving, results)

    def _jobs(
        self, model: Any, arrays: Leaves, grads: Leaves, state: State, params: Any
    ) -> tuple[list[Tensor], list[Job]]:
        tensors = TREES.describe(self.rule, model, trained_keys(arrays, grads))
        if params is not None or self.rule._parts:
            tensors = exclude(self.rule, tensors, self.mask, model)
        if params is None:
            self._check_params_are_unread(tensors, state)
        return TREES.jobs(self.rule, self._as_stored(tensors), arrays, grads, state.slots)

    def _as_stored(self, tensors: list[Tensor]) -> list[Tensor]:
        """A subclass may keep each tensor's slots in other dtypes than the rule's."""
        return tensors

    def _hypers(self, count: Any) -> dict[str, Any]:
        return self.rule._hypers | {name: at(count) for name, at in self.live.items()}

    def _check_params_are_unread(self, tensors: list[Tensor], state: State) -> None:
        remedy = "call update(gradients, state, params)"
        if "carry" in state.slots or any(map(rounds_to_weight, tensors)):
            raise ValueError(
                f"this {self.rule._name} reads the parameters, or 16-bit ones would lose small "
                f'steps: {remedy}, or pass kahan=False and rounding="nearest"'
            )
        if any(tensor.program.reads("param") for tensor in tensors):
            raise ValueError(
                f"this {self.rule._name} reads the parameters, as weight decay and a trust ratio "
                f"do: {remedy}"
            )


def _advanced(state: State, moving: list[Tensor], results: list[dict[str, Any]]) -> State:
    count = jnp.minimum(state.count + 1, MAX_COUNT)
    slots = TREES.new_slots(state.slots, moving, results)
    return state._trusted((count, state.rule_id, slots, state.rule_name))

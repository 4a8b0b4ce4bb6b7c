"""optax's chains, in which a 16-bit weight's step is rounded once, after the last member."""

from collections import OrderedDict
from collections.abc import Container, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lion_core._util.dtypes import HALF
from lion_core._util.nest import Keys, Leaves

from .._engine import clipping, deferral
from .._engine.trees import TREES, is_inexact_array
from .._state import State
from .states import is_count
from .storage import widened

#: `wrappers.install` replaces these names in optax.
_STOCK_CHAIN, _STOCK_NAMED_CHAIN = optax.chain, optax.named_chain


@wraps(optax.chain, ["__doc__"])
def chain(*args: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    members = list(map(clipping.watched, args))
    return _chained(_STOCK_CHAIN(*members), dict(enumerate(members)))


@wraps(optax.named_chain, ["__doc__"])
def named_chain(
    *args: tuple[str, optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    members = [(name, clipping.watched(member)) for name, member in args]
    return _chained(_STOCK_NAMED_CHAIN(*members), dict(members))


def _chained(stock: Any, members: Mapping[Any, Any]) -> optax.GradientTransformationExtraArgs:
    updates = {key: optax.with_extra_args_support(x).update for key, x in members.items()}
    return optax.GradientTransformationExtraArgs(stock.init, Chain(stock, updates).update)


@dataclass(frozen=True, eq=False)
class Chain:
    """`members` holds each one's `update`, by its place in the state."""

    stock: optax.GradientTransformationExtraArgs
    members: Mapping[Hashable, Any]
    #: By member, the tensors that it leaves unrounded. One under its own `jit` tells that once.
    _unrounded: dict[Hashable, set[Keys]] = field(default_factory=dict)

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        narrow = {k: x for k, x in TREES.present(params).items() if TREES.dtype_of(x) in HALF}
        if not narrow or deferral.is_active() or len(state) != len(self.members):
            return self.stock.update(updates, state, params, **extra_args)
        new: dict[Hashable, Any] = OrderedDict()
        pending: dict[Keys, tuple[Hashable, Any]] = {}  # The member, and the gradient that it saw.
        for at, (key, update) in enumerate(self.members.items(), 1):
            grads, own = TREES.leaves(updates), self._unrounded.setdefault(key, set())
            old = _in_float32(state[key], pending) if pending else state[key]
            with deferral.deferring(own) if at < len(self.members) else nullcontext():
                updates, new[key] = update(updates, old, params, **extra_args)
            if pending:
                new[key] = _as_stored(new[key], state[key], _count_in(new))
            # A wrapper such as `optax.flatten` gives its tensors other keys.
            for keys in (own & narrow.keys() or narrow) if own else ():
                pending.setdefault(keys, (key, grads.get(keys)))
        if pending:
            updates = _rounded(updates, narrow, pending, new)
        return updates, new if isinstance(state, Mapping) else tuple(new.values())


def _rounded(updates: Any, params: Leaves, pending: Mapping[Keys, Any], states: Any) -> Any:
    """Each member's carry is replaced in `states`."""
    steps = TREES.leaves(updates)
    for member in dict.fromkeys(key for key, _ in pending.values()):
        count, carries = _count_in(states[member]), carries_in(states[member])
        for keys, (key, grad) in pending.items():
            if key == member and is_inexact_array(grad) and steps.get(keys) is not None:
                arrays = map(jnp.asarray, (params[keys], steps[keys], grad))
                result = deferral.rounded(*arrays, count, carries.get(keys))  # type: ignore[call-arg]
                steps[keys], carries[keys] = widened(result["update"], grad), result.get("carry")
        states[member] = _with_carries(states[member], carries)
    return TREES.replaced(updates, steps)


def _count_in(state: Any) -> Any:
    """The steps before the one that has just been taken."""
    leaves = TREES.present(state).items()
    whole = {k: x for k, x in leaves if "int" in TREES.dtype_of(x) and not jnp.ndim(x)}
    counts = [x for k, x in whole.items() if is_count(x) or TREES.path(k[-1:]) == "count"]
    return jnp.max(jnp.stack([jnp.asarray(x, "int32") for x in counts or [1]])) - 1


def _is_ours(node: Any) -> bool:
    return isinstance(node, State)


def carries_in(state: Any) -> Leaves:
    trees = [x.slots.get("carry") for x in jax.tree.leaves(state, _is_ours) if _is_ours(x)]
    return {keys: carry for tree in trees for keys, carry in TREES.present(tree).items()}


def _with_carries(state: Any, carries: Leaves) -> Any:
    def replaced(node: Any) -> Any:
        if not _is_ours(node) or "carry" not in node.slots:
            return node
        old = node.slots["carry"]
        new = TREES.replaced(old, {keys: carries[keys] for keys in TREES.present(old)})
        return node._replace(slots=node.slots | {"carry": new})

    return jax.tree.map(replaced, state, is_leaf=_is_ours)


def _in_float32(state: Any, tensors: Container[Keys]) -> Any:
    """What a later member keeps for those tensors, or it would compute with it in 16 bits."""

    def of(keys: Keys, leaf: Any) -> Any:
        follows = any(keys[at:] in tensors for at in range(len(keys) + 1))
        return leaf.astype("float32") if follows and TREES.dtype_of(leaf) in HALF else leaf

    return jax.tree_util.tree_map_with_path(of, state, is_leaf=_is_ours)


def _as_stored(new: Any, old: Any, count: Any) -> Any:
    """A later member's state, in its own dtypes again."""
    before, narrowed = TREES.leaves(old), {}
    for keys, leaf in TREES.present(new).items():
        if TREES.dtype_of(before.get(keys)) in HALF and TREES.dtype_of(leaf) == "float32":
            narrowed[keys] = deferral.stored(leaf, TREES.dtype_of(before[keys]), count)
    return TREES.replaced(new, narrowed) if narrowed else new

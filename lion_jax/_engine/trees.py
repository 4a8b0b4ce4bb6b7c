"""The core's functional driver, over pytrees of JAX's arrays."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from lion_core._frontend import Driver, Tensor, apply_no_decay, conversion, slot_shape
from lion_core._util.checks import flag
from lion_core._util.dtypes import COMPLEX, HALF, SUPPORTED
from lion_core._util.nest import Keys, Leaves
from lion_engines.jax import as_reals, from_reals
from lion_engines.jax.ops import JAX


class TreeDriver(Driver):
    output_axis = -1

    def leaves(self, tree: Any) -> Leaves:
        found = jax.tree_util.tree_leaves_with_path(tree, is_leaf=_is_hole)
        return {keys: None if _is_hole(leaf) else leaf for keys, leaf in found}

    def present(self, tree: Any) -> Leaves:
        return {keys: leaf for keys, leaf in self.leaves(tree).items() if leaf is not None}

    def replaced(self, tree: Any, new: Leaves) -> Any:
        return jax.tree_util.tree_map_with_path(new.get, tree, is_leaf=_is_hole)

    def path(self, keys: Keys) -> str:
        return jax.tree_util.keystr(keys, simple=True, separator="/")

    def paths(self, tree: Any) -> dict[Keys, str]:
        """`nnx.Optimizer` gives `init` variables and `update` arrays, so "value" is in no name."""
        variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
        outer = dict(jax.tree_util.tree_leaves_with_path(tree, lambda x: isinstance(x, variable)))
        present = self.present(tree)
        return {keys: self.path(keys[:-1] if keys[:-1] in outer else keys) for keys in present}

    def dtype_of(self, leaf: Any) -> str:
        """The dtype that JAX gives a leaf, or the type of one that is no array."""
        if isinstance(leaf, int | float | complex):
            return jnp.result_type(leaf).name
        if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
            return str(jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))
        return type(leaf).__name__

    def array(self, leaf: Any, shape: tuple[int, ...]) -> Any:
        return leaf

    def full(self, tensor: Tensor, name: str, start: Any, param: Any) -> Any:
        (dtype, shape), axes = tensor.slot(name), tensor.program.axes.get(name)
        start = start if shape else jnp.copy(start)  # No two leaves may be donated as one buffer.
        if axes is not None:
            return placed_like(jnp.full(shape, start, dtype), param, axes)
        if dtype == "int8":
            values = {"values": jnp.full_like(param, start, "float32")}
            with jax.enable_x64(True):
                codes = JAX.call(conversion(encode=True), values)["codes"]
            return placed_like(codes, param)
        start = jax.lax.complex(start, start) if dtype in COMPLEX else start
        return jnp.full_like(param, start, dtype)

    def scalar(self, value: Any) -> Any:
        return jnp.copy(value)

    def as_reals(self, array: Any) -> Any:
        return as_reals(array)

    def from_reals(self, reals: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        return from_reals(reals, dtype)

    def describe(self, rule: Any, params: Any, among: Any = None) -> list[Tensor]:
        """By default all but the frozen leaves."""
        if among is None:
            among = {keys for keys, leaf in self.leaves(params).items() if not is_frozen(leaf)}
        return super().describe(rule, params, among)

    def initial_slots(
        self, ops: Any, rule: Any, tensors: list[Tensor], params: Any, hypers: Any, gap: Any = None
    ) -> dict[str, Any]:
        leaves = self.leaves(params)
        thawed = self.replaced(params, {k: gap for k, x in leaves.items() if is_frozen(x)})
        slots = super().initial_slots(ops, rule, tensors, thawed, hypers, gap)
        for name in {name for tensor in tensors for name in tensor.program.axes}:
            slots[name] = _reboxed(slots[name], name, tensors)
        return slots

    def jobs(
        self, rule: Any, tensors: list[Tensor], params: Leaves, grads: Leaves, slots: dict[str, Any]
    ) -> Any:
        carries = self.leaves(slots.get("carry"))
        for tensor in tensors:
            _check_is_whole(tensor, params[tensor.keys])
            if carries.get(tensor.keys) is None:
                continue
            if tensor.dtype not in HALF:
                raise ValueError(
                    f"{tensor.path!r} has dtype {tensor.dtype}, but its state has the carry of a "
                    "16-bit parameter. Adding the float32 update widens it, as eqx.apply_updates "
                    "does: call optax.apply_updates, or pass kahan=False"
                )
        return super().jobs(rule, tensors, params, grads, slots)


TREES = TreeDriver()


def rule_of(tensor: Tensor) -> Any:
    """Under a partition, that of the tensor's part."""
    return next(iter(tensor.rule._parts.values()), tensor.rule)


def is_inexact_array(leaf: Any) -> bool:
    """Whether a leaf is an array that a rule can update."""
    return isinstance(leaf, jax.Array | np.ndarray) and TREES.dtype_of(leaf) in SUPPORTED


def is_frozen(leaf: Any) -> bool:
    """Whether a leaf is an array that a model may hold and no rule updates: integers, float8."""
    if not hasattr(leaf, "dtype") or not hasattr(leaf, "shape"):
        return False
    return TREES.dtype_of(leaf) not in SUPPORTED


def is_no_gradient(grad: Any) -> bool:
    """`jax.grad` gives float0 for an integer."""
    return grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0


def trained_keys(arrays: Leaves, grads: Leaves) -> set[Keys]:
    """An equinox model holds functions too, whose gradient is None."""
    found = set()
    for keys, leaf in arrays.items():
        grad = grads.get(keys)
        if not is_frozen(leaf):
            found |= {keys} if grad is not None or is_inexact_array(leaf) else set()
        elif not _may_be_zeros(grad):
            raise TypeError(
                f"parameter {TREES.path(keys)!r} has dtype {TREES.dtype_of(leaf)} and a gradient, "
                f"but only {', '.join(SUPPORTED)} can be trained: make its gradient None, or "
                "leave it out with optax.partition"
            )
    return found


def resting_updates(model: Any, arrays: Leaves, grads: Leaves) -> Leaves:
    """For what has no gradient. `optax.apply_updates` wants an array for each array."""
    module = getattr(sys.modules.get("equinox"), "Module", ())  # Its own takes None.
    filtered = any(
        isinstance(node, module) for node in jax.tree.leaves(model, lambda x: isinstance(x, module))
    )

    def at_rest(leaf: Any, grad: Any) -> Any:
        if is_frozen(leaf):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return None if is_key or (filtered and grad is None) else jnp.zeros_like(leaf)
        return jnp.zeros_like(leaf) if grad is None and is_inexact_array(leaf) else None

    return {keys: at_rest(x, grads[keys]) for keys, x in arrays.items() if x is not None}


def inexact_paths(params: Any) -> dict[Keys, str]:
    leaves = TREES.leaves(params)
    return {k: path for k, path in TREES.paths(params).items() if is_inexact_array(leaves[k])}


def placed_like(array: Any, other: Any, axes: tuple[int, ...] | None = None) -> jax.Array:
    """Sharded as `other` is along those axes. What is free to move stays so, or jit recompiles."""
    if isinstance(other, jax.core.Tracer) or not getattr(other, "committed", False):
        return jnp.asarray(array)
    sharding = other.sharding
    if axes is not None and isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*_along(sharding.spec, other.ndim, axes)))
    return jax.device_put(array, sharding)


def exclude(rule: Any, tensors: list[Tensor], mask: Any, params: Any) -> list[Tensor]:
    """The tensors with their own rules, without weight decay where optax's `mask` says so."""
    return apply_no_decay(rule, tensors, masked_out(tensors, mask, params))


def masked_out(tensors: list[Tensor], mask: Any, params: Any) -> list[bool]:
    if mask is None or not tensors:
        return [False] * len(tensors)
    # A mask in the shape of an equinox model can be called too, but its leaves cannot.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    found = TREES.matching(TREES.leaves(params), mask, "mask", prefix=True)
    return [not _decays(tensor, found[tensor.keys]) for tensor in tensors]


def _reboxed(tree: Any, name: str, tensors: list[Tensor]) -> Any:
    """flax's boxes name a mesh axis for each of the parameter's. A small slot has fewer."""
    by_box = {t.keys[:-1]: t for t in tensors if name in t.program.axes}

    def is_box(node: Any) -> bool:
        return hasattr(node, "unbox") or hasattr(node, "get_metadata")

    def of(keys: Keys, box: Any) -> Any:
        if not is_box(box) or not (tensor := by_box.get(keys)):
            return box
        data = box.get_metadata() if hasattr(box, "get_metadata") else vars(box)
        for field in ("names", "out_sharding", "sharding_names"):
            if isinstance(data.get(field), tuple | PartitionSpec):
                names = _along(data[field], len(tensor.shape), tensor.program.axes[name])
                box = box.replace(**{field: names})
        return box

    return jax.tree_util.tree_map_with_path(of, tree, is_leaf=is_box)


def _along(spec: Any, rank: int, axes: tuple[int, ...]) -> tuple[Any, ...]:
    """A parameter's mesh axes, for a slot that has only those `axes`."""
    names: list[Any] = [*spec, *[None] * rank]
    return slot_shape(axes, names[:rank])


def _check_is_whole(tensor: Tensor, param: Any) -> None:
    """Inside `shard_map`, a parameter that varies along an axis of the mesh is a shard."""
    if not isinstance(param, jax.core.Tracer) or not _is_split(jax.typeof(param)):
        return
    program = tensor.program
    if not program.is_elementwise or tensor.rule._has_int8 or program.totals:
        raise ValueError(
            f"shard_map gives this {tensor.rule._name} only a shard of {tensor.path!r}, but norms, "
            "axes and int8 slots need the whole tensor: call update outside of it, or pass "
            "check_vma=False if each device has a model of its own"
        )


def _is_split(kind: Any) -> bool:
    varying = kind.mat.varying if hasattr(kind, "mat") else kind.vma
    return any(jax.lax.axis_size(axis) > 1 for axis in varying)


def _decays(tensor: Tensor, leaf: Any) -> bool:
    concrete = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
    return flag(f"the mask of {tensor.path!r}", np.asarray(leaf)[()] if concrete else leaf)


def _may_be_zeros(grad: Any) -> bool:
    """The values of a traced gradient are unknown, but no derivative is an integer."""
    if is_no_gradient(grad):
        return True
    if isinstance(grad, jax.core.Tracer):
        return not jnp.issubdtype(grad.dtype, jnp.inexact)
    return not np.any(grad)


def _is_hole(leaf: Any) -> bool:
    """Whether this stands in for a tensor that is absent, or belongs to another optimizer."""
    return leaf is None or isinstance(leaf, optax.MaskedNode)

"""The arrays of a model's trees, and what the modules of equinox and flax.nnx show of them."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lion_core._util.dtypes import to_numpy
from lion_core._util.lazy import Stored
from lion_jax._engine.trees import TREES, placed_like
from lion_porting.mapping.known import Known, in_turn
from lion_porting.snapshot import own_copy

#: By the library and the name of a module's class, or of a base.
_LAYOUTS = {
    ("equinox", "Linear"): "outputs_first",
    ("equinox", "Conv"): "outputs_first",
    ("equinox", "ConvTranspose"): "dilated",
    ("equinox", "Embedding"): "table",
    ("flax", "Linear"): "inputs_first",
    ("flax", "Conv"): "inputs_first",
    ("flax", "ConvTranspose"): "dilated",
}


class Leaf(NamedTuple):
    keys: Any
    array: Any

    @property
    def is_key(self) -> bool:
        return bool(jax.dtypes.issubdtype(self.array.dtype, jax.dtypes.prng_key))

    @property
    def stored(self) -> Stored:
        """Of a random key, its data."""
        array = jax.random.key_data(self.array) if self.is_key else self.array
        dtype = to_numpy(TREES.dtype_of(array))
        return Stored(array.shape, dtype, lambda: np.asarray(array, dtype))

    def like(self, values: Any) -> Any:
        """The leaf that takes this one's place."""
        values = own_copy(values, self.stored.dtype.name)
        if self.is_key:
            return jax.random.wrap_key_data(values, impl=jax.random.key_impl(self.array))
        return placed_like(values, self.array)


def arrays_of(tree: Any) -> dict[str, Leaf]:
    """By path, whatever their dtypes."""
    leaves, found = TREES.leaves(tree), {}
    for keys, path in TREES.paths(tree).items():
        if isinstance(leaves[keys], jax.core.Tracer):
            raise TypeError("snapshots need real values: call this outside of jax.jit")
        if isinstance(leaves[keys], jax.Array | np.ndarray | np.generic):
            if path in found:
                raise ValueError(f"two parameters share the path {path!r}")
            found[path] = Leaf(keys, leaves[keys])
    return found


def state_of(params: Any, batch_stats: Any) -> tuple[dict[str, Leaf], dict[str, Leaf]]:
    own, rest = arrays_of(params), arrays_of(batch_stats)
    if shared := sorted(own.keys() & rest.keys()):
        raise ValueError(
            f"params and batch_stats both have {shared[0]!r}: pass only the rest of the model's "
            'state as batch_stats, or put it under a key, as in {"state": batch_stats}'
        )
    return own, rest


def replaced(tree: Any, leaves: Mapping[str, Leaf], arrays: Mapping[str, Any]) -> Any:
    return TREES.replaced(tree, {leaves[n].keys: x for n, x in arrays.items() if n in leaves})


def known_of(params: Any) -> Known:
    """A tree of dicts, as linen has, shows nothing."""
    layouts: dict[str, str] = {}
    turns: dict[str, bool] = {}
    kinds = tuple(sys.modules[x].Module for x in ("equinox", "flax.nnx") if x in sys.modules)

    def modules_in(node: Any, prefix: str) -> dict[str, Any]:
        found = jax.tree_util.tree_leaves_with_path(
            node, lambda x: x is not node and isinstance(x, kinds)
        )
        return {prefix + TREES.path(k): x for k, x in found if isinstance(x, kinds)}

    def visit(node: Any, prefix: str) -> None:
        for base in type(node).__mro__:
            if kind := _LAYOUTS.get((base.__module__.split(".")[0], base.__name__)):
                name = "kernel" if base.__module__.startswith("flax") else "weight"
                layouts[prefix + name] = "adjoint" if getattr(node, "transpose_kernel", 0) else kind
        children = modules_in(node, prefix)
        if isinstance(node, kinds) and callable(node):
            attributes = {name.removeprefix(prefix).replace("/", "."): name for name in children}
            turns.update(in_turn(attributes, type(node).__call__))
        for name, child in children.items():
            visit(child, f"{name}/")

    if kinds:
        visit(params, "")
    return Known("jax", layouts, turns)

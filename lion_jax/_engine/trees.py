"""Lining up gradients, slots and masks with the parameters, by the path of each leaf."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import optax

from lion_core._util.lists import shortened

#: The keys that lead from a tree's root to one of its leaves.
Keys = tuple[Any, ...]


def is_hole(leaf: Any) -> bool:
    """Whether this stands in for a tensor that is absent, or belongs to another optimizer."""
    return leaf is None or isinstance(leaf, optax.MaskedNode)


def leaves(tree: Any) -> dict[Keys, Any]:
    """Every leaf and hole."""
    return dict(jax.tree_util.tree_leaves_with_path(tree, is_leaf=is_hole))


def replaced(tree: Any, new: Mapping[Keys, Any]) -> Any:
    """A tree of the same structure, in which the leaves that `new` lacks stay as they are."""
    return jax.tree_util.tree_map_with_path(new.get, tree, is_leaf=is_hole)


def paths(tree: Any) -> dict[Keys, str]:
    """Each leaf's name in errors and for `no_decay`, such as "layers/0/bias".

    `nnx.Optimizer` gives `init` variables and `update` bare arrays, so a variable's own key,
    "value", is no part of a name.
    """
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    outer = dict(jax.tree_util.tree_leaves_with_path(tree, lambda x: isinstance(x, variable)))
    return {keys: _path(keys[:-1] if keys[:-1] in outer else keys) for keys in leaves(tree)}


def matching(
    params: Mapping[Keys, Any], tree: Any, what: str, *, prefix: bool = False
) -> dict[Keys, Any]:
    """The leaf of `tree` for each parameter, with None for a hole.

    A hole may stand for a whole branch. With `prefix`, any leaf may.
    """
    found = leaves(tree)
    result, used, missing = {}, set(), []
    for keys, param in params.items():
        cover = next((keys[:n] for n in range(len(keys), -1, -1) if keys[:n] in found), None)
        if cover is not None and (cover == keys or prefix or is_hole(found[cover])):
            result[keys] = None if is_hole(found[cover]) else found[cover]
            used.add(cover)
        elif not is_hole(param):
            missing.append(keys)
    extra = [keys for keys, leaf in found.items() if keys not in used and not is_hole(leaf)]
    faults = [f"{_place(keys)} is missing" for keys in missing]
    faults += [f"{_place(keys)} is extra" for keys in extra]
    if faults:
        shown = ", ".join(shortened(faults))
        raise ValueError(f"the structure of {what} differs from the parameters': {shown}")
    return result


def _path(keys: Keys) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _place(keys: Keys) -> str:
    return repr(_path(keys)) if keys else "a single array"

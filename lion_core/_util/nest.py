"""Trees of tensors, walked and lined up by the key path of each leaf."""

from collections.abc import Mapping
from typing import Any

from .lists import shortened

#: The keys that lead from a tree's root to one of its leaves.
Keys = tuple[Any, ...]
Leaves = dict[Keys, Any]


class Trees:
    """Nests of dicts, lists and tuples. A framework overrides how to flatten and rebuild."""

    def children(self, tree: Any) -> Mapping[Any, Any] | None:
        """The branches by key, or None for a leaf."""
        if isinstance(tree, list | tuple):
            return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
        return tree if isinstance(tree, Mapping) else None

    def leaves(self, tree: Any) -> Leaves:
        """Every leaf, with None for a hole: a tensor or a branch that is absent."""
        if (children := self.children(tree)) is None:
            return {(): tree}
        return {(at, *keys): x for at in children for keys, x in self.leaves(children[at]).items()}

    def replaced(self, tree: Any, new: Leaves) -> Any:
        """A tree of the same structure, in which the leaves that `new` lacks stay as they are."""

        def rebuilt(nest: Any, keys: Keys) -> Any:
            if (children := self.children(nest)) is None:
                return new.get(keys, nest)
            built = {key: rebuilt(child, (*keys, key)) for key, child in children.items()}
            if isinstance(nest, Mapping):
                return built
            return type(nest)(**built) if hasattr(nest, "_fields") else type(nest)(built.values())

        return rebuilt(tree, ())

    def path(self, keys: Keys) -> str:
        return "/".join(map(str, keys))

    def paths(self, tree: Any) -> dict[Keys, str]:
        """The name of each leaf but the holes, in errors and for `no_decay`: "layers/0/bias"."""
        return {keys: self.path(keys) for keys, x in self.leaves(tree).items() if x is not None}

    def matching(self, params: Leaves, tree: Any, what: str, *, prefix: bool = False) -> Leaves:
        """The leaf of `tree` for each parameter. A hole may cover a branch; with `prefix`, any."""
        found = self.leaves(tree)
        result, used, faults = {}, set(), []
        for keys, param in params.items():
            cover = next((keys[:n] for n in range(len(keys), -1, -1) if keys[:n] in found), None)
            if cover is not None and (cover == keys or prefix or found[cover] is None):
                result[keys] = found[cover]
                used.add(cover)
            elif param is not None:
                faults.append((keys, "missing"))
        faults += [(k, "extra") for k, x in found.items() if k not in used and x is not None]
        if faults:
            lines = [f"{repr(self.path(k)) if k else 'a single array'} is {x}" for k, x in faults]
            shown = ", ".join(shortened(lines))
            raise ValueError(f"the structure of {what} differs from the parameters': {shown}")
        return result

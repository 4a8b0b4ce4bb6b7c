"""Any `tf.nest`, walked by path. None among the weights is an empty branch."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def leaves(weights: Any) -> list[tuple[str, Any]]:
    """Each weight with its path, such as "layers/0/bias"."""
    return [(_join(path), leaf) for path, leaf in _by_path(weights).items() if leaf is not None]


def matching(weights: Any, other: Any, what: str) -> list[Any]:
    """The leaf of `other` for each weight. In `other`, None may stand for a whole branch."""
    expected, found = _by_path(weights), _by_path(other)
    empty = {path for path, leaf in found.items() if leaf is None}
    missing = [path for path in expected if path not in found and empty.isdisjoint(_up(path))]
    known = {branch for path in expected for branch in _up(path)}
    extra = [path for path in found if path not in (known if path in empty else expected)]
    if missing or extra:
        faults = [f"{_join(path)!r} is missing" for path in missing]
        faults += [f"{_join(path)!r} is extra" for path in extra]
        raise ValueError(f"the structure of {what} differs from the weights': {', '.join(faults)}")
    return [found.get(path) for path, leaf in expected.items() if leaf is not None]


def rebuild(weights: Any, new_leaves: Sequence[Any]) -> Any:
    """A nest like the weights, with other leaves."""
    remaining = iter(new_leaves)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), weights)


def _by_path(nest: Any) -> dict[tuple[Any, ...], Any]:
    paths = tf.__internal__.nest.yield_flat_paths(nest)
    return dict(zip(paths, tf.nest.flatten(nest), strict=True))


def _up(path: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The path, and those of the branches that it lies in."""
    return [path[:depth] for depth in range(len(path) + 1)]


def _join(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))

"""Nests of dicts, lists and tuples, walked by path."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def _children(nest: Any) -> dict[Any, Any] | None:
    if isinstance(nest, Mapping):
        return dict(nest)
    if isinstance(nest, list | tuple):
        return dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    return None


def _join(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def leaves(nest: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as "layers/0/bias". None is a leaf."""
    children = _children(nest)
    if children is None:
        yield path, nest
    else:
        for key, child in children.items():
            yield from leaves(child, _join(path, key))


def matching(params: Any, other: Any, what: str, path: str = "") -> Iterator[Any]:
    """The leaves of `other` in the order of those of `params`. None stands for a whole branch."""
    expected, found = _children(params), _children(other)
    place = f"at {path!r}" if path else "at the top"
    if expected is None and found is None:
        yield other
    elif other is None:
        yield from (None for _ in leaves(params))
    elif expected is None or found is None:
        raise ValueError(
            f"the structure of {what} differs from the parameters' {place}: "
            f"expected {type(params).__name__}, got {type(other).__name__}"
        )
    elif expected.keys() != found.keys():
        missing = [f"{_join(path, key)!r} is missing" for key in expected if key not in found]
        extra = [f"{_join(path, key)!r} is extra" for key in found if key not in expected]
        raise ValueError(
            f"the structure of {what} differs from the parameters': {', '.join(missing + extra)}"
        )
    else:
        for key, child in expected.items():
            yield from matching(child, found[key], what, _join(path, key))


def rebuild(nest: Any, new_leaves: Iterable[Any]) -> Any:
    """A nest of the same structure, with other leaves."""
    remaining = iter(new_leaves)
    children = _children(nest)
    if children is None:
        return next(remaining)
    built = {key: rebuild(child, remaining) for key, child in children.items()}
    if isinstance(nest, Mapping):
        return built
    return type(nest)(**built) if hasattr(nest, "_fields") else type(nest)(built.values())

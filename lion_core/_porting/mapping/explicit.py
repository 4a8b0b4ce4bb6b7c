"""The user's own mapping: reading its entries, and checking the functions in them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._util.lists import listed
from .layouts import Shape


class Entry(NamedTuple):
    """No sources means that the target is skipped. Without `arrange`, the layout is worked out."""

    sources: tuple[str, ...]
    arrange: Callable[..., np.ndarray] | None


def read(mapping: Any, sources: Collection[str], targets: Collection[str]) -> dict[str, Entry]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping must be a dict by the target's names, got {mapping!r}")
    entries = {target: _entry(target, value) for target, value in mapping.items()}
    for target, entry in entries.items():
        if target not in targets:
            raise ValueError(
                f"mapping has the key {target!r}, but the target's tensors are "
                f"{listed(list(targets))}"
            )
        for source in entry.sources:
            if source not in sources:
                raise ValueError(
                    f"mapping[{target!r}] names {source!r}, but the source's tensors are "
                    f"{listed(list(sources))}"
                )
    return entries


def check_function(
    target: str, arrange: Callable[..., np.ndarray], given: Sequence[np.ndarray], shape: Shape
) -> None:
    """Refuse a function that does more than move elements: state does not scale as weights do."""
    sizes = [array.size for array in given]
    numbers = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    try:
        moved = np.asarray(
            arrange(*(n.reshape(a.shape) for n, a in zip(numbers, given, strict=True)))
        )
    except Exception as error:
        raise ValueError(f"the function of mapping[{target!r}] failed: {error!r}") from error
    if moved.shape != shape:
        raise ValueError(
            f"the function of mapping[{target!r}] returns shape {moved.shape}, "
            f"but the target has {shape}"
        )
    if not _is_selection(moved, sum(sizes)) or not _moves_alike(arrange, given, moved):
        raise ValueError(
            f"the function of mapping[{target!r}] must only move elements, each at most once: "
            "it may slice, join, flip, transpose and reshape"
        )


def _is_selection(moved: np.ndarray, size: int) -> bool:
    if moved.dtype.kind != "i" or ((moved < 0) | (moved >= size)).any():
        return False
    taken = np.zeros(size, bool)
    taken[moved] = True
    return bool(taken.sum() == moved.size)


def _moves_alike(
    arrange: Callable[..., np.ndarray], given: Sequence[np.ndarray], moved: np.ndarray
) -> bool:
    expected = np.concatenate([array.reshape(-1) for array in given])[moved]
    return np.asarray(arrange(*given)).tobytes() == expected.tobytes()


def _entry(target: str, value: Any) -> Entry:
    if value is None:
        return Entry((), None)
    if isinstance(value, str):
        return Entry((value,), None)
    if isinstance(value, tuple | list) and len(value) == 2 and callable(value[1]):
        names = [value[0]] if isinstance(value[0], str) else value[0]
        if isinstance(names, tuple | list) and names and all(isinstance(n, str) for n in names):
            return Entry(tuple(names), value[1])
    raise TypeError(
        f"mapping[{target!r}] must be a name, (name, function), (list of names, function) or None, "
        f"got {value!r}"
    )

"""The user's own mapping: reading its entries, and checking the functions in them."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core._util import strict_json
from lion_core._util.checks import refuse_unknown
from lion_core._util.lists import listed

from . import patterns
from .layouts import Shape
from .names import Words, words

#: In MiB.
_FILE_LIMIT = 16
_OPERATIONS = ("from", "concatenate", "split", "take", "transpose", "flip", "reshape")


class Entry(NamedTuple):
    """No sources means that the target is skipped. Without `arrange`, the layout is worked out.

    Attributes:
        parts: The targets that share the sources in consecutive parts, if there are several.
    """

    sources: tuple[str, ...]
    arrange: Callable[..., np.ndarray] | None
    parts: tuple[str, ...] = ()


class Entries(dict[str, Entry]):
    """A mapping that has been read, by target."""


def load(path: Path) -> dict[str, Any]:
    """A mapping's file. A pipe has no size to ask for, so this reads up to the limit."""
    with path.open("rb") as file:
        data = file.read(_FILE_LIMIT * 2**20 + 1)
    if len(data) > _FILE_LIMIT * 2**20:
        raise ValueError(f"{path} is too large for a mapping: the limit is {_FILE_LIMIT} MiB")
    if not isinstance(found := strict_json.loads(data, str(path)), dict):
        raise ValueError(f"{path} must hold an object whose keys are names of tensors")
    return found


def read(
    mapping: Any, sources: Collection[str], targets: Collection[str], loose: bool = False
) -> Entries:
    """A name outranks a pattern, and an earlier pattern a later one.

    Args:
        loose: The mapping may also be about other tensors than these targets.
    """
    if mapping is None or isinstance(mapping, Entries):
        return mapping or Entries()
    mapping = load(Path(mapping)) if isinstance(mapping, str | os.PathLike) else mapping
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping must be a dict by the target's names, got {mapping!r}")
    spellings: dict[Words, list[str]] = {}
    for source in sources:
        spellings.setdefault(words(source), []).append(source)

    def spelled(key: str, name: str) -> str:
        """A star may have stood for "kernel", where the source has "weight"."""
        alike = spellings.get(words(name), []) if patterns.is_pattern(key) else []
        if name not in sources and len(alike) != 1:
            raise ValueError(
                f"mapping[{key!r}] names {name!r}, but the source's tensors are "
                f"{listed(list(sources))}"
            )
        return name if name in sources else alike[0]

    entries = Entries()
    given = [(key, _entry(key, value)) for key, value in _turned(mapping, sources, targets).items()]
    for key, entry in sorted(given, key=lambda item: item[0] not in targets):
        if loose and key not in targets and not any(patterns.matches(key, targets)):
            continue
        for target, own in _expanded(key, entry, targets):
            if target not in entries:
                entries[target] = own._replace(sources=tuple(spelled(key, x) for x in own.sources))
    return entries


def _turned(mapping: Mapping[Any, Any], sources: Collection[str], targets: Collection[str]) -> Any:
    """A mapping of names and patterns alone may have been written for the other direction."""

    def fits(key: Any, names: Collection[str]) -> bool:
        return isinstance(key, str) and (key in names or any(patterns.matches(key, names)))

    backwards = all(fits(key, sources) and fits(value, targets) for key, value in mapping.items())
    if not backwards or any(fits(key, targets) for key in mapping):
        return mapping
    turned = {value: key for key, value in mapping.items()}
    return turned if len(turned) == len(mapping) else mapping


def _expanded(key: Any, entry: Entry, targets: Collection[str]) -> Iterator[tuple[str, Entry]]:
    is_pattern = key not in targets and isinstance(key, str) and patterns.is_pattern(key)
    found = list(patterns.matches(key, targets)) if is_pattern else [([key], [])]
    for names, stars in found or [([key], [])]:
        if missing := [name for name in names if name not in targets]:
            raise ValueError(
                f"mapping has the key {missing[0]!r}, but the target's tensors are "
                f"{listed(list(targets))}"
            )
        listed_ = [x for source in entry.sources for x in patterns.alternatives(source)]
        sources = tuple(patterns.filled(x, stars) if is_pattern else x for x in listed_)
        if entry.arrange or not sources or len(names) == 1:
            yield from ((name, Entry(sources, entry.arrange)) for name in names)
        elif len(sources) == len(names):
            yield from ((name, Entry((x,), None)) for name, x in zip(names, sources, strict=True))
        else:
            yield from ((name, Entry(sources, None, tuple(names))) for name in names)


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
    given = value.values() if isinstance(value, dict) else [value]
    if any(isinstance(x, str) and x.startswith("?") for x in given):
        raise ValueError(f'mapping[{target!r}] still has a "?": put your choice in its place')
    if isinstance(value, dict):
        refuse_unknown(f"the mapping of {target!r}", value, _OPERATIONS)
        value = value.get("from"), partial(_arranged, value)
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


def _arranged(entry: Mapping[str, Any], *arrays: np.ndarray) -> np.ndarray:
    array = np.concatenate(arrays, entry.get("concatenate", 0)) if arrays[1:] else arrays[0]
    array = array.reshape(entry["split"]) if "split" in entry else array
    if "take" in entry:
        axis, index = entry["take"]
        array = array.take(int(index), axis)
    array = array.transpose(entry["transpose"]) if "transpose" in entry else array
    array = np.flip(array, entry["flip"]) if "flip" in entry else array
    return array.reshape(entry["reshape"]) if "reshape" in entry else array

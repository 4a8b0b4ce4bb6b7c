"""Where a snapshot's tensors go in a model: the trained ones, and those without state."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lion_core._ir.dtypes import SUPPORTED
from lion_core._util.lazy import Lazy
from lion_core._util.lists import listed

from ..mapping import Link, draft, explicit, match
from ..mapping.names import Words, words
from .contents import Snapshot

Reader = Callable[[], np.ndarray]


class Other(NamedTuple):
    """A tensor of the model that the optimizer does not train.

    Attributes:
        is_weight: False for a buffer of torch's, which may be a mask that nothing need set.
    """

    trainable: bool
    dtype: str
    values: Reader
    is_weight: bool = True


class Placing(NamedTuple):
    """By the model's names: links to the trained tensors, and to `Snapshot.untrained`."""

    trained: dict[str, Link]
    untrained: dict[str, Link]
    notes: list[str]


def place(
    snap: Snapshot,
    framework: str,
    targets: Mapping[str, Reader],
    others: Mapping[str, Other],
    mapping: Any,
    weights: bool,
) -> Placing:
    """Raises ValueError, with a mapping to edit, unless each of the `targets` is settled."""
    entries = explicit.read(mapping, _names(snap.weights, snap.untrained), _names(targets, others))
    for name, entry in entries.items():
        trains = name in targets
        if any(
            source not in (snap.weights if trains else snap.untrained) for source in entry.sources
        ):
            raise ValueError(
                f"mapping[{name!r}] names {listed(list(entry.sources))}, but only "
                f"the optimizer {'here' if trains else 'of the snapshot'} trains that tensor"
            )
    same = framework == snap._header.framework
    present, own = (
        Lazy(targets),
        explicit.Entries({n: x for n, x in entries.items() if n in targets}),
    )
    found = match(
        snap.weights, present, own, verify=not weights, same_framework=same, conventions=True
    )
    try:
        found.check()
    except ValueError as error:
        hints = ["If the weights are not ported yet, pass weights=True."] * (not weights)
        if frozen := [name for name in snap.untrained if _statistic(name) is None]:
            hints.append(f"The snapshot has no state for {listed(frozen)}.")
        hints.append(
            'Settle these with mapping=: a dict like this one, or its file, without a "?".'
        )
        raise ValueError("\n".join([str(error), *hints, draft.text(found.drafts)])) from None
    if not found.links:
        raise ValueError("there is nothing to restore: no tensor would receive state")

    rest = {name: x for name, x in others.items() if name not in entries or entries[name].sources}
    untrained = _untrained(snap, found.links, rest, entries, same) if weights else {}
    missed = [
        n
        for n, x in rest.items()
        if n not in untrained and (x.trainable or (weights and x.is_weight))
    ]
    notes = _unused(snap, present, found.links, found.unused)
    if missed:
        notes.insert(
            0,
            f"{len(missed)} of the model's tensors get no {'weights' if weights else 'state'}, "
            f"since the optimizer does not train them: {listed(sorted(missed))}",
        )
    read = {source for link in untrained.values() for source in link.sources}
    waived = len(rest) < len(others)
    if lost := [
        n for n in snap.untrained if weights and _statistic(n) and n not in read and not waived
    ]:
        hint = ": pass batch_stats=" * (framework == "jax" and not others)
        notes.append(f"the snapshot's statistics {listed(lost)} go nowhere{hint}")
    return Placing(found.links, untrained, notes)


def is_statistic(name: str) -> bool:
    """Whether it is a batch norm's running mean or variance."""
    return _statistic(name) is not None


def _statistic(name: str) -> Words | None:
    return _path(name) if words(name)[-1] in ("mean", "var") else None


def _path(name: str) -> Words:
    """Without flax's collection, which is all that sets a layer's statistics apart."""
    own = words(name)
    return own[1:] if own[0] in ("params", "batch_stats") else own


def _names(*collections: Mapping[str, Any]) -> dict[str, None]:
    return {name: None for each in collections for name in each}


def _untrained(
    snap: Snapshot,
    links: Mapping[str, Link],
    others: Mapping[str, Other],
    entries: explicit.Entries,
    same: bool,
) -> dict[str, Link]:
    """Statistics follow their layer's trained tensors. What stays open is left alone."""
    targets = {name: x.values for name, x in others.items() if x.dtype in SUPPORTED}
    layers = {_path(name)[:-1]: _path(link.sources[0])[:-1] for name, link in links.items()}
    sources = {_statistic(name): name for name in snap.untrained}
    own = explicit.Entries({name: entry for name, entry in entries.items() if name in targets})
    for name in targets.keys() - own.keys():
        if (path := _statistic(name)) and path[:-1] in layers:
            source = sources.get((*layers[path[:-1]], path[-1]))
            own[name] = explicit.Entry((source,) if source else (), None)
    floats = {n: x for n, x in snap.untrained.items() if x.dtype.name in SUPPORTED}
    if not floats or not targets:
        return {}
    found = match(floats, Lazy(targets), own, verify=False, same_framework=same, conventions=True)
    found._replace(problems={n: x for n, x in found.problems.items() if n in entries}).check()
    # A buffer may be anything, so its size alone does not make it a frozen weight.
    return {
        n: x for n, x in found.links.items() if x.how != "structure" or _is_weight(x.sources[0])
    }


def _is_weight(name: str) -> bool:
    return words(name)[-1] in ("weight", "bias", "mean", "var")


def _unused(
    snap: Snapshot, present: Mapping[str, np.ndarray], links: Mapping[str, Link], unused: list[str]
) -> list[str]:
    notes = [f"the snapshot's state for {listed(unused)} goes nowhere"] if unused else []
    read, old = Counter[str](), snap.weights
    for name, link in links.items():
        read.update({} if link.whole else dict.fromkeys(link.sources, present[name].size))
    whole = {link.sources[0] for link in links.values() if link.whole}
    if cut := [name for name, n in read.items() if name not in whole and n < old[name].size]:
        notes.append(f"a part of the snapshot's state for {listed(cut)} goes nowhere")
    return notes

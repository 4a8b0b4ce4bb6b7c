"""Which of B's tensors is which of A's, and in what layout."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core._porting.mapping import Link, match
from lion_core._porting.mapping.layouts import Layout, Shape, by_shape
from lion_core._porting.trace import Trace
from lion_core._util.checks import refuse_unknown
from lion_core._util.lists import listed, shortened

from ..._common.arrays import wide
from ..._common.files import read_json
from .gaps import Arrays, epsilon, gap
from .report import Finding
from .shortlist import Shortlist, sample

#: Runs that have drifted no further apart than this can still be paired by their values.
_NEAR = 0.05
_OPERATIONS = ("from", "concatenate", "reshape", "transpose")


class Pairing(NamedTuple):
    """`finding` is set if a tensor has no partner because the weights are not the same."""

    links: dict[str, Link]
    finding: Finding | None
    notes: list[str]

    def as_a(self, arrays: Arrays) -> dict[str, np.ndarray]:
        """B's arrays, with A's names and layouts."""
        held = {n: link for n, link in self.links.items() if all(s in arrays for s in link.sources)}
        return {name: link.apply(arrays) for name, link in held.items()}

    def partners(self, side: int) -> dict[str, str]:
        """For each tensor of that side, one of the other's."""
        pairs = [(name, source) for name, link in self.links.items() for source in link.sources]
        return {pair[side]: pair[1 - side] for pair in pairs}


def pair(a: Trace, b: Trace, first: int, mapping: Mapping[str, Any]) -> Pairing:
    """Match the earliest weights that both have. `first` is the first step that both hold."""
    together = a.start.updates == b.start.updates
    ours, theirs = (t.start.weights if together else _before(t, first) for t in (a, b))
    step = (a.start.updates or 0) + 1 if together else first
    same_framework = a.start.framework == b.start.framework
    found = match(theirs, ours, mapping, verify=False, same_framework=same_framework)

    later = [trace.step(first).weights for trace in (a, b)]
    links = found.links | _by_nearness(found.problems, found.unused, (ours, theirs), later)
    links = {name: links[name] for name in ours if name in links}
    taken = {source for link in links.values() for source in link.sources}
    free = [name for name in found.unused if name not in taken]
    problems = {name: problem for name, problem in found.problems.items() if name not in links}

    strangers = _strangers(problems, free, ours, theirs)
    sizes = sum(ours[name].size for name in problems), sum(theirs[name].size for name in free)
    regrouped = sizes[0] == sizes[1] and _alike(_joined(ours, problems), _joined(theirs, free))
    if problems and (regrouped or not strangers):
        lines = [f"{name!r} {problem.split('. Map ')[0]}" for name, problem in problems.items()]
        advice = f"Left over in B: {listed(free)}. Pair them with --mapping."
        heading = "cannot tell which of B's tensors these of A are:"
        raise ValueError("\n  ".join([heading, *shortened(lines)]) + f"\n{advice}")

    finding, notes = None, _untransposed(links)
    if strangers:
        cause = "weights" if step == 1 or sizes[0] != sizes[1] else "earlier"
        message = (
            f"No tensor of B has the values that {listed(strangers)} had before step {step}. "
            f"Left over in B: {listed(free) or 'none'}."
        )
        finding = Finding(cause, step, strangers[0], message)
    elif free and None not in mapping.values():
        finding = Finding("weights", step, free[0], f"Only B trains {listed(free)}.")
    elif free:
        notes.append(f"Not compared, in B: {listed(free)}.")
    if skipped := [name for name in ours if name not in links]:
        notes.append(f"Not compared, in A: {listed(skipped)}.")
    if not links and not finding:
        raise ValueError("the mapping leaves no tensor to compare")
    return Pairing(links, finding, notes)


def read_mapping(path: Path) -> dict[str, Any]:
    """A mapping in JSON, in the form that `match` takes."""
    entries = read_json(path, "mapping")
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must hold an object whose keys are names of A's tensors")
    for name, entry in entries.items():
        if isinstance(entry, dict):
            refuse_unknown(f"the mapping of {name!r}", entry, list(_OPERATIONS))
            entries[name] = (entry.get("from"), partial(_arranged, entry))
    return entries


def _arranged(entry: Mapping[str, Any], *arrays: np.ndarray) -> np.ndarray:
    array = np.concatenate(arrays, entry.get("concatenate", 0)) if arrays[1:] else arrays[0]
    array = array.transpose(entry["transpose"]) if "transpose" in entry else array
    return array.reshape(entry["reshape"]) if "reshape" in entry else array


def _before(trace: Trace, number: int) -> Arrays:
    step = trace.step(number)
    previous = {} if step.whole or number == trace.numbers[0] else trace.step(number - 1).weights
    return {**previous, **step.before}


def _by_nearness(
    names: Iterable[str], free: list[str], earlier: tuple[Arrays, Arrays], later: list[Arrays]
) -> dict[str, Link]:
    """The one tensor and layout that is near at two times. Zeros show a layout only later on."""
    shapes = _grouped(free, lambda source: earlier[1][source].shape)

    @cache
    def shortlist(target: Shape) -> Shortlist[tuple[str, Layout]]:
        options = [
            (s, x) for shape in shapes for x in by_shape(shape, target) for s in shapes[shape]
        ]
        moved = ([x(b[s]) if s in b else None for _, b in (earlier, later)] for s, x in options)
        return Shortlist(options, (sample(*arrays) for arrays in moved))

    links, left = {}, set(free)
    for name in names:
        own = [a.get(name) for a, _ in (earlier, later)]
        fitting = []
        for source, layout in shortlist(earlier[0][name].shape).nearest(sample(*own)):
            pairs = zip(own, (earlier[1], later[1]), strict=True)
            gaps = (gap(x, layout(b[source])) for x, b in pairs if x is not None and source in b)
            if source in left and all(found.relative() <= _NEAR for found in gaps):
                fitting.append(Link((source,), layout, True, "values", False))
        if len(fitting) == 1:
            links[name] = fitting[0]
            left.remove(fitting[0].sources[0])
    return links


def _strangers(names: Iterable[str], free: list[str], ours: Arrays, theirs: Arrays) -> list[str]:
    """Those of A's tensors whose values no free tensor of B has, in any order."""
    sizes = _grouped(free, lambda source: theirs[source].size)

    @cache
    def shortlist(size: int) -> Shortlist[str]:
        sources = sizes.get(size, [])
        return Shortlist(sources, (sample(np.sort(wide(theirs[source]))) for source in sources))

    def is_stranger(name: str) -> bool:
        own = ours[name]
        near = shortlist(own.size).nearest(sample(np.sort(wide(own))))
        return not any(_alike(own, theirs[source]) for source in near)

    return list(filter(is_stranger, names))


def _grouped(names: list[str], key: Callable[[str], Any]) -> dict[Any, list[str]]:
    groups: dict[Any, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two tensors hold the same values, in any order."""
    return gap(np.sort(wide(a)), np.sort(wide(b))).relative() <= max(1e-4, epsilon(a, b))


def _joined(arrays: Arrays, names: Any) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(wide(arrays[name]) for name in names)])


def _untransposed(links: Mapping[str, Link]) -> list[str]:
    """A square matrix that was copied as it is has the right values, but is the wrong layer."""
    layouts = {n: link.arrange for n, link in links.items() if isinstance(link.arrange, Layout)}
    matrices = {n: x for n, x in layouts.items() if len(x.shape) == 2 and min(x.shape) > 1}
    kept = [name for name, x in matrices.items() if x.keeps_order and x.shape[0] == x.shape[1]]
    if kept and not all(layout.keeps_order for layout in matrices.values()):
        return [f"B has other matrices transposed, but not the square {listed(kept)}."]
    return []

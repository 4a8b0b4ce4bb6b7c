"""Which of B's tensors is which of A's, and in what layout."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core._lists import listed, shortened
from lion_core._mapping import Link, match
from lion_core._mapping.layouts import Layout, by_shape
from lion_core._settings import refuse_unknown
from lion_core._trace import Trace

from .._arrays import wide
from .gaps import Arrays, epsilon, gap
from .report import Finding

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

    links, free, problems = dict(found.links), list(found.unused), dict(found.problems)
    later = [trace.step(first).weights for trace in (a, b)]
    for name in list(problems):
        if link := _by_nearness(name, free, (ours, theirs), later):
            links[name] = link
            free.remove(link.sources[0])
            del problems[name]
    links = {name: links[name] for name in ours if name in links}

    strangers = [n for n in problems if not any(_alike(ours[n], theirs[s]) for s in free)]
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
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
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
    name: str, free: list[str], earlier: tuple[Arrays, Arrays], later: list[Arrays]
) -> Link | None:
    """The one tensor and layout that is near at two times. Zeros show a layout only later on."""
    target, fitting = earlier[0][name], []
    for source in free:
        for layout in by_shape(earlier[1][source].shape, target.shape):
            times = [(a, b) for a, b in (earlier, later) if name in a and source in b]
            if all(gap(a[name], layout(b[source])).relative() <= _NEAR for a, b in times):
                fitting.append(Link((source,), layout, True, "values", False))
    return fitting[0] if len(fitting) == 1 else None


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

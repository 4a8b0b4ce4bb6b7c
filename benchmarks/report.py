"""The results as Markdown tables."""

import math
from collections.abc import Sequence
from statistics import median, quantiles
from typing import Any

from .cases import BOUNDS, OURS, SCALING, TARGETS, Bound, Case, Target, is_eager_peer
from .running import Results
from .shapes import SHAPES

_UNITS = {
    "step": ("ms", 1e3),
    "first step": ("s", 1),
    "first step's memory": ("MB", 1e-6),
    "extra memory": ("MB", 1e-6),
}


def markdown(
    results: Results,
    targets: Sequence[Target] = TARGETS,
    bounds: Sequence[Bound] = BOUNDS,
    every_peer: bool = False,
) -> str:
    speeds = [target for target in targets if target.quantity == "step"]
    others = [target for target in targets if target.quantity != "step"]
    sections = {
        "Against the targets": _speeds(results, speeds) + _others(results, others, bounds),
        "Scaling": _scaling(results),
        "All cases": _everything(results, every_peer),
        "Not run": table(["Case", "Optimizer", "Reason"], not_run(results)),
    }
    return "".join(f"## {title}\n\n{text}" for title, text in sections.items() if text).rstrip()


def not_run(results: Results) -> list[list[str]]:
    rows = []
    for case, found in results.items():
        by_name = {"all": found} if isinstance(found, str) else found
        rows += [[str(case), name, x] for name, x in by_name.items() if isinstance(x, str)]
    return rows


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """With a blank line after it. Nothing, without rows."""
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.replace("|", "/").split()) for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells) + "\n" if rows else ""


def _measured(results: Results, case: Case) -> dict[str, dict[str, Any]]:
    found = results.get(case, {})
    contenders = {} if isinstance(found, str) else found
    return {
        n: x | {"step": median(x["times"])} for n, x in contenders.items() if isinstance(x, dict)
    }


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _shown(number: float | None, quantity: str, with_unit: bool = False) -> str:
    if number is None:
        return "not measured"
    unit, scale = _UNITS[quantity]
    text = _figure(scale * number if quantity == "step" else round(scale * number, 2))
    return f"{text} {unit}" if with_unit else text


def _pair(results: Results, target: Target) -> tuple[Any, Any]:
    """Our figure and the best of the peers'. None for one that was not measured."""
    found = {name: x[target.quantity] for name, x in _measured(results, target.case).items()}
    theirs = [x for name, x in found.items() if target.against(name) and x is not None]
    return found.get(OURS), min(theirs, default=None)


def _verdict(ours: float | None, most: float | None) -> str:
    return "not run" if ours is None or most is None else "met" if ours <= most else "**missed**"


def _speeds(results: Results, targets: Sequence[Target]) -> str:
    rows = []
    for target in (target for target in targets if target.case in results):
        ours, theirs = _pair(results, target)
        times = [_shown(ours, "step"), target.label, _shown(theirs, "step")]
        speeds = [f"{theirs / ours:.2f}x" if ours and theirs else "", f"{target.ratio:.2g}x"]
        verdict = _verdict(ours, theirs and theirs / target.ratio)
        rows.append([str(target.case), *times, *speeds, verdict])
    return table(["Case", "Ours, ms", "Against", "ms", "Our speed", "Target", ""], rows)


def _others(results: Results, targets: Sequence[Target], bounds: Sequence[Bound]) -> str:
    rows = []
    for target in (target for target in targets if target.case in results):
        case, label, _, ratio, quantity = target
        ours, theirs = _pair(results, target)
        limit = f"{1 / ratio:.2g}x {label}'s {_shown(theirs, quantity, True)}"
        verdict = _verdict(ours, theirs and theirs / ratio)
        rows.append([str(case), quantity, _shown(ours, quantity, True), limit, verdict])
    for case, quantity, most in (bound for bound in bounds if bound.case in results):
        ours = _measured(results, case).get(OURS, {}).get(quantity)
        figures = [_shown(x, quantity, True) for x in (ours, most)]
        rows.append([str(case), quantity, *figures, _verdict(ours, most)])
    return table(["Case", "Quantity", "Ours", "At most", ""], rows)


def _scaling(results: Results) -> str:
    rows = []
    for model, result in _measured(results, SCALING).items():
        shapes = SHAPES[model]
        seconds, size = result["step"], sum(map(math.prod, shapes))
        costs = [_figure(1e9 * seconds / size), _figure(1e6 * seconds / len(shapes))]
        rows.append([model, f"{size:,}", f"{len(shapes):,}", *costs])
    return table(["Shapes", "Parameters", "Tensors", "ns per parameter", "µs per tensor"], rows)


def _everything(results: Results, every_peer: bool) -> str:
    rows = []
    for case in (case for case in results if case != SCALING):
        found = _measured(results, case)
        peers = sorted(filter(is_eager_peer, found), key=lambda name: found[name]["step"])
        for name, result in found.items():
            if every_peer or name.startswith(OURS) or name in peers[:1]:
                low, middle, high = quantiles(result["times"], n=4)
                ms, *rest = (_shown(result[x], x) for x in ("step", "first step", "extra memory"))
                label = str(case) if name == OURS else ""
                rows.append([label, name, ms, f"{(high - low) / middle:.0%}", *rest])
    return table(["Case", "Optimizer", "ms", "Spread", "First step, s", "Extra MB"], rows)

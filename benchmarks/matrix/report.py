"""The matrix as Markdown tables, and as a heat map."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ..report import table
from .cells import INTERFACES, Cell

#: What the worker wrote for each cell. A pair of figures has ours first.
Results = dict[Cell, dict[str, Any]]
LEVEL = 0.95


def speeds(results: Results, quantity: str = "step") -> dict[Cell, float]:
    """Stock's time over ours, the worst first."""
    found = {cell: x[quantity][1] / x[quantity][0] for cell, x in results.items() if quantity in x}
    return dict(sorted(found.items(), key=lambda item: item[1]))


def markdown(results: Results) -> str:
    found, rows = speeds(results), []
    for cell, speed in found.items():
        ms, first, grown = (results[cell][x] for x in ("step", "first step", "first step's memory"))
        pairs = [_pair(ms, 1e3), _pair(first, 1), _pair(grown, 1e-6)]
        rows.append([*cell, f"{speed:.2f}x", *pairs])
    figures = ["Our speed", "ms: ours, stock", "First step, s", "Its MB"]
    missing = [[str(cell), x["not run"]] for cell, x in results.items() if "not run" in x]
    sections = {
        "Cells": table([*map(str.title, Cell._fields), *figures], rows),
        "Not run": table(["Cell", "Reason"], missing),
        "Summary": _summary(found, speeds(results, "first step")),
    }
    return "".join(f"## {title}\n\n{text}" for title, text in sections.items() if text).rstrip()


def _pair(figures: list[float | None], scale: float) -> str:
    return ", ".join("?" if x is None else f"{float(f'{x * scale:.3g}'):g}" for x in figures)


def _summary(found: dict[Cell, float], first: dict[Cell, float]) -> str:
    parts = {x.title: [c for c in found if c.interface == name] for name, x in INTERFACES.items()}
    rows = [
        [
            title,
            f"{geometric_mean(found[cell] for cell in cells):.2f}x",
            f"{sum(found[cell] >= LEVEL for cell in cells)} of {len(cells)}",
            f"{found[cells[0]]:.2f}x: {' '.join(cells[0][1:])}",
            f"{1 / geometric_mean(first[cell] for cell in cells):.1f}",
        ]
        for title, cells in (parts | {"All": [*found]}).items()
        if cells
    ]
    header = ["Interface", "Geometric mean", f"Cells at {LEVEL}x or more", "Worst cell"]
    return table([*header, "First step, over stock's"], rows)


def heat_map(results: Results, path: Path) -> None:
    """A square is the geometric mean of the cells that were run in it, with the worst below."""
    import numpy as np
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    found = speeds(results)
    columns = [name for name in INTERFACES if any(cell.interface == name for cell in found)]
    keys: list[Callable[[Cell], str]] = [lambda c: c.rule, lambda c: f"{c.model}, {c.dtype}"]
    labels = [sorted(set(map(key, found))) for key in keys]
    heights = [len(rows) for rows in labels]
    figure = Figure(figsize=(9, 1.6 + 0.4 * sum(heights)), layout="constrained")
    panels = figure.subplots(2, height_ratios=heights)
    for panel, key, rows in zip(panels, keys, labels, strict=True):
        squares: dict[Hashable, list[float]] = defaultdict(list)
        for cell, speed in found.items():
            squares[rows.index(key(cell)), columns.index(cell.interface)].append(speed)
        means = np.full((len(rows), len(columns)), np.nan)
        for (y, x), own in squares.items():
            means[y, x] = mean = geometric_mean(own)
            style = {"ha": "center", "color": "black" if 1 / 3.5 < mean < 3.5 else "white"}
            panel.text(x, y, f"{mean:.1f}", va="baseline", fontsize=10, **style)
            panel.text(x, y + 0.36, f"{min(own):.2f}", va="baseline", fontsize=7, **style)
        panel.imshow(means, cmap="RdBu", norm=LogNorm(1 / 8, 8), aspect="auto")
        titles = [INTERFACES[name].title.replace(" ", "\n", 1) for name in columns]
        panel.set_xticks(range(len(columns)), titles, fontsize=9)
        panel.set_yticks(range(len(rows)), rows, fontsize=9)
        panel.tick_params(top=False, labeltop=True, bottom=False, labelbottom=False, left=False)
    figure.suptitle("Stock's time over ours: the geometric mean, and below it the worst cell")
    figure.savefig(path, dpi=100)
